// RUN: primfuse-opt %s --split-input-file --verify-diagnostics

func @prims_do_not_broadcast(%x: tensor<2xf32>, %y: tensor<f32>) {
  %0 = prims.add(%x, %y) : tensor<2xf32> // expected-error {{needs one shape and device throughout}}
}

// -----

func @prims_do_not_promote(%x: tensor<2xf32>, %y: tensor<2xf64>) {
  %0 = prims.add(%x, %y) : tensor<2xf64> // expected-error {{differ in dtype: f32 and f64}}
}

// -----

func @halves_have_no_arithmetic(%x: tensor<2xbf16>) {
  %0 = prims.exp(%x) : tensor<2xbf16> // expected-error {{`prims.exp` is not defined on bf16}}
}

// -----

func @slices_stay_inside(%x: tensor<4xf32>) {
  %0 = prims.slice(%x, starts = [1], steps = [2]) : tensor<3xf32> // expected-error {{must stay inside its operand}}
}

// -----

// expected-error @+1 {{has more than 2^48 elements}}
func @sizes_are_bounded(%x: tensor<4294967296x4294967296xf32>) {
}

// -----

// expected-error @+1 {{has a stride that is negative}}
func @strides_rise(%x: tensor<4xf32, strides [-1]>) {
}

// -----

func @launches_name_kernels(%x: tensor<4xf32>) {
  kernel.launch(%x, members = [[@missing]]) // expected-error {{no group or kernel is named @missing}}
}

// -----

func @dialects_keep_their_places() {
  %0 = kernel.thread_id() : i32 // expected-error {{cannot appear in this kind of function}}
}

// -----

kernel @awaits_once() grid(blocks = 1, threads = 32, cluster = 1) {
  kernel.await()
  kernel.await() // expected-error {{may appear only once, in the outermost block}}
}

// -----

kernel @awaits_in_every_thread() grid(blocks = 1, threads = 32, cluster = 1) {
  %count = kernel.thread_id() : i32
  kernel.for(%count) (%step: i32) {
    kernel.await() // expected-error {{may appear only once, in the outermost block}}
  }
}
