// The difference has two users, and padding keeps it from joining them. But they join each other, so it is not stored.
// RUN: primfuse-opt %s --split-input-file --decompose --simplify --fuse | FileCheck %s
// CHECK: kernel.launch
// CHECK-NOT: kernel.launch

func @main(%x: tensor<2048x500xf32, contiguous>, %y: tensor<2048x500xf32, contiguous>) {
  %0 = aten.sub(%x, %y)
  %1 = aten.constant_pad_nd(%0, [2, 2], 0.0)
  %2 = aten.amax(%1, [1])
  %3 = aten.sum(%1, [1])
  return %2, %3
}

// -----

// The same where the users are short sums, which are written out.
// CHECK-LABEL: func @main(%x: tensor<200000x5
// CHECK: kernel.launch
// CHECK-NOT: kernel.launch

func @main(%x: tensor<200000x5xf32, contiguous>, %y: tensor<200000x5xf32, contiguous>) {
  %0 = aten.sub(%x, %y)
  %1 = aten.sum(%0, [1])
  %2 = aten.amax(%0, [1])
  return %1, %2
}
