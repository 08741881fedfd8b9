use pretty_assertions::assert_eq;
use primfuse_dialects::{Fault, parse};
use primfuse_runtime::{Argument, Error, interpret, run_library_op};

use crate::{counting, elements, tensor};

fn run(text: &str, inputs: &[Argument]) -> Result<Vec<Argument>, Error> {
    let module = parse(text, "test.mlir").unwrap_or_else(|error| panic!("{error}"));
    interpret(module.main().unwrap(), inputs, &mut run_library_op)
}

/// Checks the `%y` that `ops` make of `%x`, which is `[[3, 1, 4], [1, 5, 5]]`.
#[track_caller]
fn check(ops: &str, expected: &[i64]) {
    let text = format!("func @main[n = 2](%x: tensor<(n)x3xi64>) {{\n{ops}\nreturn %y\n}}");
    assert_eq!(elements::<i64>(&run(&text, &[tensor(&[2, 3], &[3i64, 1, 4, 1, 5, 5])]).unwrap()[0]), expected);
}

#[test]
fn sources() {
    check("%y = prims.iota(dim = 1) : tensor<(n)x2xi64>", &[0, 1, 0, 1]);
    check("%y = prims.size(value = 3*n) : tensor<1xi64>", &[6]);
    check("%y = prims.constant(value = -1) : tensor<0x(n)xi64>", &[]);
}

#[test]
fn views() {
    check("%y = prims.permute(%x, dims = [1, 0]) : tensor<3x(n)xi64>", &[3, 1, 1, 5, 4, 5]);
    check("%y = prims.slice(%x, starts = [0, 2], steps = [1, -2]) : tensor<(n)x2xi64>", &[4, 3, 5, 1]);
    check("%y = prims.broadcast(%x, dims = [0, 2]) : tensor<(n)x2x3xi64>", &[3, 1, 4, 3, 1, 4, 1, 5, 5, 1, 5, 5]);
    check("%y = prims.as_strided(%x) : tensor<2xi64, strides [2], offset n>", &[4, 5]);
    check(
        "%zeros = prims.constant(value = 0) : tensor<(n)x1xi64>
         %y = prims.cat(%zeros, %x, dim = 1) : tensor<(n)x4xi64>",
        &[0, 3, 1, 4, 0, 1, 5, 5],
    );
}

#[test]
fn reductions_and_scans() {
    check("%y = prims.reduce(%x, kind = sum, dims = [0]) : tensor<3xi64>", &[4, 6, 9]);
    check("%y = prims.reduce(%x, kind = argmax, dims = [1]) : tensor<(n)xi64>", &[2, 1]);
    check("%y = prims.reduce(%x, kind = argmin, dims = [0, 1]) : tensor<i64>", &[1]);
    check("%y = prims.scan(%x, combine = prod, dim = 1) : tensor<(n)x3xi64>", &[3, 3, 12, 1, 5, 25]);
    check("%y = prims.scan(%x, combine = max, dim = 0) : tensor<(n)x3xi64>", &[3, 1, 4, 3, 5, 5]);
}

#[test]
fn gather_and_scatter() {
    let flat = "%flat = prims.reshape(%x) : tensor<(3*n)xi64>";
    check(&format!("{flat} %y = prims.gather(%flat, %x) : tensor<(n)x3xi64>"), &[1, 1, 5, 1, 5, 5]);
    check(&format!("{flat} %y = prims.gather(%x, %flat, %flat, clamp = true) : tensor<(3*n)xi64>"), &[5; 6]);
    check(
        &format!("{flat} %y = prims.scatter(%flat, %x, %x, combine = sum) : tensor<(3*n)xi64>"),
        &[3, 3, 4, 4, 9, 15],
    );
}

#[test]
fn floats_sum_in_f64_and_the_first_nan_wins() {
    let text = "func @main(%x: tensor<4xf32>) {
      %sum = prims.reduce(%x, kind = sum, dims = [0]) : tensor<f32>
      %top = prims.reduce(%x, kind = argmax, dims = [0]) : tensor<i64>
      return %sum, %top
    }";
    let of = |x: [f32; 4]| run(text, &[tensor(&[4], &x)]).unwrap();
    assert_eq!(elements::<f32>(&of([1e10, 1.0, 1.0, -1e10])[0]), [2.0]);
    assert_eq!(elements::<i64>(&of([9.0, f32::NAN, f32::INFINITY, f32::NAN])[1]), [1]);
    assert_eq!(elements::<i64>(&of([-1.0, -0.0, 0.0, -0.0])[1]), [1]);
}

#[test]
fn write_backs_happen_last_and_in_order() {
    let text = "func @main(%x: tensor<3xi32>) {
      %negated = prims.neg(%x) : tensor<3xi32>
      prims.write_back(%x, %negated)
      %first = prims.as_strided(%x) : tensor<1xi32, contiguous>
      %last = prims.as_strided(%x) : tensor<1xi32, contiguous, offset 2>
      prims.write_back(%first, %last)
      %old = prims.materialize(%x) : tensor<3xi32, strides [2]>
      return %old, %x
    }";
    let outputs = run(text, &[counting(3).into()]).unwrap();
    assert_eq!([elements::<i32>(&outputs[0]), elements(&outputs[1])], [[0, 1, 2], [2, -1, -2]]);
    assert_eq!(outputs[0].tensor().unwrap().strides(), [2]);
}

#[test]
fn faults_have_their_location() {
    let text = "func @main(%i: tensor<1xi64>, %ok: tensor<1xbool>) {
      %y = prims.gather(%i, %i) : tensor<1xi64>
      %z = prims.check(%y, %ok, fault = domain) : tensor<1xi64>
      return %z
    }";
    let fault = |i: i64, ok: bool| match run(text, &[tensor(&[1], &[i]), tensor(&[1], &[ok])]) {
        Err(Error::Fault(location, fault)) => Some((location.line, fault)),
        _ => None,
    };
    assert_eq!(
        [fault(0, true), fault(-1, true), fault(0, false)],
        [None, Some((2, Fault::Index)), Some((3, Fault::Domain))]
    );
}

#[test]
fn opaque_ops_go_to_the_callback() {
    let text = "func @main[found = 1](%x: tensor<6xi32>) {
      %odd = custom.odd(%x) : tensor<(found)xi32, contiguous>
      %y = prims.as_strided(%odd) : tensor<(found - 1)xi32, contiguous, offset 1>
      return %y
    }";
    let module = parse(text, "test.mlir").unwrap();
    let outputs = interpret(module.main().unwrap(), &[counting(6).into()], &mut |_, operands| {
        Ok(vec![operands[0].tensor()?.as_strided(&[3], &[2], 1)?.into()])
    });
    assert_eq!(elements::<i32>(&outputs.unwrap()[0]), [3, 5]);
    let refused = run(text, &[counting(5).into()]).unwrap_err();
    assert_eq!(refused.to_string(), "input `x` must be tensor<6xi32, contiguous>, but is tensor<5xi32, contiguous>");
}
