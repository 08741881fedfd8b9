//! Text of each dialect prints back as it was read.

use pretty_assertions::assert_eq;
use primfuse_dialects::parse;

#[track_caller]
fn check(text: &str) {
    assert_eq!(parse(text, "test.mlir").unwrap().to_string(), text);
}

#[test]
fn aten_and_prims() {
    check(
        r#"func @main[n = 8 from 2](%x: tensor<(n)x4xbf16, cuda:0, strides [1, n], offset 4>, %k: size<n>) guards[-n + 64] {
  %0 = aten.gelu(%x, approximate = "tanh") : ?
  %1, %2 = aten.anything.overload([%x, %0], [2*n + 1, -1], none, -inf, 1e-6, f32, cuda:1, true) : object, tensor<f32>
  %3 = prims.convert(%x) : tensor<(n)x4xf32, cuda:0>
  %4 = prims.exp(%3, approx = true) : tensor<(n)x4xf32, cuda:0>
  %5 = prims.reduce(%4, kind = max, dims = [1]) : tensor<(n)xf32, cuda:0>
  %6 = prims.materialize(%5) : tensor<(n)xf32, cuda:0, contiguous>
  return %6, %1
}
"#,
    );
}

#[test]
fn groups_and_kernels() {
    check(
        r#"func @main(%x: tensor<4x8xf32, contiguous>) {
  %0 = kernel.alloc() : tensor<4xf32, contiguous>
  kernel.launch(%x, %0, members = [[@rows, 4]])
  return %0
}

group @rows[n = 4](%0: ptr<f32>, %1: ptr<f32>) domain(parallel = [n], reduced = [8]) {
  %2 = kernel.read(%0, index = 8*i0[n] + i1[8], guard = [i1[8] - 2]) : f32
  %3 = kernel.reduce(%2, kind = sum) : f32
  kernel.write(%1, %3, index = i0[n], per_row = true)
}

kernel @loop(%0: ptr<f32>) grid(blocks = 4, threads = 32, cluster = 1) {
  %1 = kernel.thread_id() : i32
  %2 = prims.constant(value = nan) : vector<4xf32>
  %3 = kernel.for(%1, %2) : vector<4xf32> (%4: i32, %5: vector<4xf32>) {
    %6 = kernel.load(%0, %4, align = 4) : vector<4xf32>
    yield %6
  }
}
"#,
    );
}

#[test]
fn an_error_names_its_line_and_column() {
    let error = parse("func @f(%x: tensor<2xf32>) {\r\n  %0 = prims.neg(%y)\r\n}", "f.mlir").unwrap_err();
    assert_eq!(error.to_string(), "f.mlir:2:18: error: %y is not defined");
}
