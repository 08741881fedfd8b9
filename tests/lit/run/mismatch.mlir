// RUN: not primfuse-run %s --device=sim --check 2>&1 | FileCheck %s

// The interpreter sums in f64, so it keeps the 1 that every order of f32 additions loses.
// CHECK: error: check failed: output 0 has 0.0 at element 0, but should have 1.0
func @main() {
  %large = prims.constant(value = 1e10) : tensor<1xf32>
  %one = prims.constant(value = 1.0) : tensor<1xf32>
  %negated = prims.neg(%large) : tensor<1xf32>
  %terms = prims.cat(%large, %one, %negated, dim = 0) : tensor<3xf32>
  %sums = prims.scan(%terms, combine = sum, dim = 0) : tensor<3xf32>
  %last = prims.slice(%sums, starts = [2], steps = [1]) : tensor<1xf32>
  return %last
}
