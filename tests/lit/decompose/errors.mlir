// RUN: primfuse-opt %s --decompose --split-input-file --verify-diagnostics

func @shapes(%x: tensor<3xf32, contiguous>, %y: tensor<4xf32, contiguous>) {
  // expected-error @below {{the shapes [3] and [4] do not broadcast}}
  %0 = aten.add(%x, %y) : ?
  return %0
}

// -----

func @dimension(%x: tensor<3xf32, contiguous>) {
  // expected-error @below {{a tensor of rank 1 has no dimension 2}}
  %0 = aten.softmax(%x, 2) : ?
  return %0
}

// -----

func @overlap(%x: tensor<1xf32, contiguous>) {
  %0 = aten.expand(%x, [4]) : ?
  // expected-error @below {{several elements of the updated tensor share one place in memory}}
  %1 = aten.add_(%0, 1) : ?
  return %1
}

// -----

func @untyped(%x: tensor<3xf32, contiguous>) {
  // expected-error @below {{it has no ref, and the types of its results are not known}}
  %0 = mine.secret(%x) : ?
  return %0
}

// -----

func @reflection(%x: tensor<4x2xf32>) {
  // expected-error @below {{a reflection must be shorter than its dimension}}
  %0 = aten.reflection_pad1d(%x, [2, 1])
  return %0
}

// -----

func @unflatten(%x: tensor<0x7xf32>) {
  // expected-error @below {{an extent of 7 cannot be split into [2, 3]}}
  %0 = aten.unflatten(%x, 1, [2, -1])
  return %0
}
