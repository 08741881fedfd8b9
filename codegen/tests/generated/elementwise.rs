//! Every elementwise op in every dtype, against its definition.

use primfuse_dialects::{DType, Entry, OpKind, Scalar, ScalarOp, Target};

use crate::harness::{Buffer, check_mlir, checked_ptx, cpus, elementwise, gpu, kernel_dtypes, run};

fn edge_values(dtype: DType) -> Vec<Scalar> {
    let magnitudes = [0.0, 5e-324, 1e-45, 1e-40, 6e-8, 1e-5, 0.1, 0.5, 1.0, 1.00390625, 1.5, 2.0, 2.5, 3.0, 7.7, 100.0];
    let large =
        [200.5, 464.0, 465.0, 65519.0, 65520.0, 16777217.0, 3e9, 1e10, 1e19, f32::MAX.into(), f64::MAX, f64::INFINITY];
    let values: Vec<Scalar> = match dtype.int_range() {
        None => {
            magnitudes.into_iter().chain(large).flat_map(|x| [x, -x]).chain([f64::NAN]).map(Scalar::Float).collect()
        }
        Some((lowest, highest)) => {
            let (lowest, highest) = (lowest as i64, highest as i64);
            let counts = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 63, 64, 100, 257, (1 << 24) + 1, highest - 1, highest];
            counts.into_iter().flat_map(|x| [x, -x]).chain([lowest]).map(Scalar::Int).collect()
        }
    };
    values.into_iter().map(|value| value.cast(dtype)).collect()
}

/// An op on operands of one dtype, with the dtype of its result.
type Case = (ScalarOp, DType);

fn cases(dtype: DType) -> Vec<Case> {
    let mut cases = Vec::new();
    for &op in ScalarOp::ALL {
        let operands = if op == ScalarOp::Select { vec![DType::Bool, dtype, dtype] } else { vec![dtype; op.arity()] };
        let results = DType::ALL.iter().filter_map(|&target| op.result_dtype(&operands, target).ok());
        cases.extend(results.filter(|result| !result.is_complex()).map(|result| (op, result)));
    }
    cases.dedup();
    cases
}

/// Which of the inputs `(a, b, c, condition)` an op takes.
fn operands<T: Copy>(op: ScalarOp, inputs: &[T]) -> Vec<T> {
    if op == ScalarOp::Select { vec![inputs[3], inputs[0], inputs[1]] } else { inputs[..op.arity()].to_vec() }
}

fn every_op(target: &Target, dtype: DType, lanes: usize, approx: bool) -> Entry {
    elementwise(target, &[dtype, dtype, dtype, DType::Bool], lanes, |inputs| {
        let apply = |(op, result): Case| {
            let kind = OpKind::Scalar { op, approx: approx && op.has_approximation() };
            inputs[0].builder.op(kind, &operands(op, inputs), inputs[0].ty().mapped(result))
        };
        cases(dtype).into_iter().map(apply).collect()
    })
}

fn agrees((op, result): Case, operands: &[Scalar], actual: Scalar, expected: Scalar) -> bool {
    use ScalarOp::*;
    let (x, got, wanted) = (operands[0].as_f64(), actual.as_f64(), expected.as_f64());
    let out_of_range = |(lowest, highest): (i128, i128)| !(x >= lowest as f64 && x < highest as f64);
    match op {
        _ if actual == expected => true,
        // The contract leaves open a float that does not fit its integer, and the bits of a NaN.
        Convert => {
            matches!(operands[0], Scalar::Float(_)) && result.is_int() && result.int_range().is_some_and(out_of_range)
        }
        Bitcast => x.is_nan(),
        // Beside its negative roots, C libraries bound only the absolute error.
        Lgamma if x < 0.0 && result == DType::F64 && (got - wanted).abs() <= f64::EPSILON => true,
        Rsqrt | Pow | Atan2 | Hypot | Exp | Exp2 | Expm1 | Log | Log2 | Log10 | Log1p | Sin | Cos | Tan | Asin
        | Acos | Atan | Sinh | Cosh | Tanh | Asinh | Acosh | Atanh | Erf | Erfc | Lgamma => {
            actual.to_bits(result).abs_diff(expected.to_bits(result)) <= 3 && got.is_finite() && wanted.is_finite()
        }
        _ => false,
    }
}

fn check(target: &Target, dtype: DType, lanes: usize) {
    let values = edge_values(dtype);
    let count = values.len();
    let length = (count * count).next_multiple_of(lanes);
    let column = |pick: &dyn Fn(usize) -> usize| Buffer::new(dtype, (0..length).map(|at| values[pick(at) % count]));
    let mut buffers = vec![column(&|at| at), column(&|at| at / count), column(&|at| 3 * at + at / count)];
    buffers.push(Buffer::new(DType::Bool, (0..length).map(|at| at % 3 == 0)));
    buffers.extend(cases(dtype).iter().map(|&(_, result)| Buffer::zeros(result, length)));
    run(&every_op(target, dtype, lanes, false), target, &mut buffers, &[], length / lanes);
    for (case @ (op, result), output) in cases(dtype).into_iter().zip(&buffers[4..]) {
        for at in 0..length {
            let operands = operands(op, &[0, 1, 2, 3].map(|input| buffers[input].get(at)));
            let (actual, expected) = (output.get(at), op.evaluate(&operands, dtype, result));
            assert!(
                agrees(case, &operands, actual, expected),
                "{op}{operands:?} from {dtype} to {result} is {expected}, but {lanes} lanes on {target:?} gave {actual}"
            );
        }
    }
}

#[test]
fn each_op_matches_its_definition() {
    for dtype in kernel_dtypes() {
        for (target, lanes) in cpus().zip([16, 12, 4]).chain(cpus().zip([1])) {
            check(&target, dtype, lanes);
        }
    }
}

#[test]
fn constant_divisors_and_shift_counts_match_their_definitions() {
    let target = cpus().next().unwrap();
    let ops = [ScalarOp::Div, ScalarOp::Rem, ScalarOp::Shl, ScalarOp::Shr];
    let cases: Vec<_> =
        ops.into_iter().flat_map(|op| [-7, -1, 0, 1, 7, 8, 32, 64].map(|y| (op, Scalar::Int(y)))).collect();
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_int() && !dtype.is_storage()) {
        let values = edge_values(dtype);
        let entry = elementwise(&target, &[dtype], 1, |x| {
            cases.iter().map(|&(op, y)| x[0].builder.map(op, &[x[0], x[0].constant(y)])).collect()
        });
        let mut buffers = vec![Buffer::new(dtype, values.clone())];
        buffers.extend(cases.iter().map(|_| Buffer::zeros(dtype, values.len())));
        run(&entry, &target, &mut buffers, &[], values.len());
        for (&(op, y), output) in cases.iter().zip(&buffers[1..]) {
            let expected: Vec<i64> =
                values.iter().map(|&x| op.evaluate(&[x, y.cast(dtype)], dtype, dtype).as_i64()).collect();
            assert_eq!(output.integers(), expected, "{op} by {y} in {dtype}");
        }
    }
}

#[test]
fn the_stock_tools_accept_each_op() {
    let cpu = cpus().next().unwrap();
    for dtype in kernel_dtypes() {
        check_mlir(&every_op(&cpu, dtype, 2, false), &cpu);
        checked_ptx(&every_op(&gpu(80), dtype, if dtype.is_storage() { 3 } else { 1 }, false), 80);
        if dtype.is_float8() {
            checked_ptx(&every_op(&gpu(89), dtype, 3, false), 89);
        }
    }
    checked_ptx(&every_op(&gpu(90), DType::F32, 2, true), 90);
}
