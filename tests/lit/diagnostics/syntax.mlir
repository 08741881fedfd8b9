// RUN: primfuse-opt %s --split-input-file --verify-diagnostics

func @main(%x: tensor<2xf32>) {
  %0 = prims.neg(%y) : tensor<2xf32> // expected-error {{%y is not defined}}
}

// -----

func @main(%x: tensor<2xf32>) {
  %x = prims.neg(%x) : tensor<2xf32> // expected-error {{%x is defined twice}}
}

// -----

// expected-error @+1 {{expected a dtype, found `f128`}}
func @main(%x: tensor<2xf128>) {
}

// -----

// expected-error @+1 {{expected a number or a declared size, found `n`}}
func @main(%x: tensor<(n)xf32>) {
}

// -----

func @main(%x: tensor<2xf32>) {
  %0 = prims.frobnicate(%x) : tensor<2xf32> // expected-error {{unknown op `prims.frobnicate`}}
}

// -----

func @main(%x: tensor<2xf32>) {
  %0 = prims.reduce(%x, dims = [0]) : tensor<f32> // expected-error {{missing attribute `kind`}}
}

// -----

func @main(%x: tensor<2xf32>) {
  %0 = aten.gelu(%x, approximate = "tanh) // expected-error {{this string does not end}}
}

// -----

// expected-error @+1 {{expected a name that is not a number, an index or a word of the IR, found `inf`}}
func @main[inf = 2]() {
}
