// A channel's planes are short and of a size that is not known. Each is a chunk, so that no vector straddles two.
// RUN: primfuse-opt %s --decompose --fuse --split --target=x86-64-v3 | FileCheck %s
// CHECK: group
// CHECK-SAME: reduced = [{{n[0-9]}}]
// CHECK-NOT: div(
// CHECK: group

func @main[n = 2048 from 2, s = 49 from 2](%x: tensor<(n)x16x(s)xf32, contiguous>) {
  %0 = aten.amax(%x, [0, 2])
  return %0
}
