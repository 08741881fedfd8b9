// RUN: primfuse-opt %s --decompose --simplify --fuse --split-input-file | FileCheck %s

// Positions that cannot be negative need no wrapping, no rounding down and no check.
// CHECK-LABEL: group @
// CHECK-NEXT: kernel.read(%0, index = 7*n0 + 7*i0[n0] - 7*i1[n0] + mod(div(i1[n0], 3), 7))
// CHECK-NEXT: kernel.write
func @main[n = 100 from 2](%x: tensor<(2*n)x7xf32>) {
  %line = aten.arange(n)
  %column = aten.unsqueeze(%line, 1)
  %difference = aten.sub.Tensor(%column, %line)
  %distance = aten.add.Tensor(%difference, n)
  %third = aten.floor_divide(%line, 3)
  %day = aten.remainder.Scalar(%third, 7)
  %0 = aten.index.Tensor(%x, [%distance, %day])
  return %0
}

// -----

// One less, and the first is the last.
// CHECK-LABEL: group @
// CHECK: prims.select
func @main(%x: tensor<100xf32>) {
  %line = aten.arange(100)
  %before = aten.sub.Tensor(%line, 1)
  %0 = aten.index.Tensor(%x, [%before])
  return %0
}
