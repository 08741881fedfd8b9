// RUN: primfuse-opt %s --decompose --split-input-file --verify-diagnostics

func @main(%x: tensor<2xf32>, %y: tensor<3xf32>) {
  %0 = aten.add(%x, %y) // expected-error {{in `aten.add`}}
  return %0
}

// -----

func @main(%x: tensor<2xf32>) {
  %0 = aten.softmax(%x, 3) // expected-error {{in `aten.softmax`}}
  return %0
}

// -----

func @main(%x: tensor<2xf32>) {
  %0 = custom.unknown(%x) // expected-error {{cannot compile `custom.unknown`}}
  return %0
}
