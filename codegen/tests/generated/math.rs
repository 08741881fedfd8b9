//! The error of the CPU's vector math across the `f32` range, against the bounds that `docs/codegen.md` states.

use primfuse_codegen::{Format, emit};
use primfuse_dialects::{DType, Entry, OpKind, Scalar, ScalarOp, Target};

use crate::harness::{Buffer, cpus, elementwise, run};

const LANES: usize = 16;

/// One in this many of all bit patterns is tried. `PRIMFUSE_MATH_STRIDE` sets a denser sweep.
fn stride() -> usize {
    std::env::var("PRIMFUSE_MATH_STRIDE").map_or(8191, |stride| stride.parse().unwrap())
}

/// Floats of every exponent, with the neighbours of the points where a formula changes or a result is special.
fn sweep() -> Vec<f32> {
    let thresholds = [0.0, f32::MIN_POSITIVE, 1e-8, 0.5, 0.625, 1.0, 18.0, 87.33655, 88.72284, 103.97208, 126.0, 128.0];
    let quarter_turns = (1..2000)
        .flat_map(|turns| [turns, 331 * turns])
        .map(|turns| (f64::from(turns) * std::f64::consts::FRAC_PI_2) as f32);
    let points = thresholds
        .into_iter()
        .chain([1.5, 2.0, 4.0, 10.2, 89.41599, 149.5, 150.0, 1048576.0, 268435456.0, f32::INFINITY])
        .chain(quarter_turns);
    let neighbours = points.flat_map(|x| [x.next_down(), x, x.next_up()]).flat_map(|x| [x, -x]);
    neighbours.chain((0..=u32::MAX).step_by(stride()).map(f32::from_bits)).collect()
}

fn kernel(target: &Target, op: ScalarOp, approx: bool) -> Entry {
    elementwise(target, &vec![DType::F32; op.arity()], LANES, |x| {
        vec![x[0].builder.op(OpKind::Scalar { op, approx }, x, x[0].ty())]
    })
}

/// Checks that no result is further from the exact one than `allowed(x, exact)`, and that special results are equal.
#[track_caller]
fn check(op: ScalarOp, approx: bool, inputs: &[Vec<f32>], allowed: impl Fn(f64, f64) -> f64) {
    let (target, length) = (cpus().next().unwrap(), inputs[0].len() / LANES * LANES);
    let mut buffers: Vec<_> =
        inputs.iter().map(|input| Buffer::new(DType::F32, input.iter().map(|&x| f64::from(x)))).collect();
    buffers.push(Buffer::zeros(DType::F32, length));
    run(&kernel(&target, op, approx), &target, &mut buffers, &[], length / LANES);
    let outcomes = (0..length).map(|at| {
        let operands = [0, inputs.len() - 1].map(|input| buffers[input].get(at));
        let (exact, actual) = (op.evaluate(&operands, DType::F64, DType::F64), buffers[inputs.len()].get(at));
        let error = match (exact.as_f64(), actual.as_f64()) {
            _ if actual == exact.cast(DType::F32) => 0.0,
            (exact, actual) if exact.is_sign_negative() != actual.is_sign_negative() || exact == 0.0 => f64::INFINITY,
            (exact, actual) => (actual - exact).abs() / allowed(operands[0].as_f64(), exact),
        };
        (if error.is_nan() { f64::INFINITY } else { error }, operands, exact, actual)
    });
    let (error, operands, exact, actual) = outcomes.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
    println!("{op}: {error:.3} of the bound, at {operands:?}");
    assert!(error <= 1.0, "{op}{operands:?} is {exact}, and {actual} is {error} times the bound away");
}

fn ulp(x: f64) -> f64 {
    (x.abs().log2().floor().max(-126.0) - 23.0).exp2()
}

#[test]
fn each_function_stays_within_its_ulps() {
    use ScalarOp::*;
    let inputs = [sweep()];
    let exponentials = [(Exp, 1.0), (Exp2, 1.0), (Expm1, 2.0), (Tanh, 2.0), (Erf, 2.0)];
    let others = [(Log, 1.0), (Log2, 1.5), (Log10, 1.5), (Log1p, 1.5), (Sin, 2.0), (Cos, 2.0)];
    let circular = [(Tan, 1.5), (Asin, 2.0), (Acos, 1.5), (Atan, 2.0)];
    let hyperbolic = [(Sinh, 2.0), (Cosh, 2.0), (Asinh, 2.0), (Acosh, 2.0), (Atanh, 2.0)];
    for (op, ulps) in [&exponentials[..], &others, &circular, &hyperbolic, &[(Erfc, 1.0)]].concat() {
        check(op, false, &inputs, |_, exact| ulps * ulp(exact));
    }
    // The C library has the negative arguments.
    check(Lgamma, false, &[inputs[0].iter().map(|x| x.abs()).collect()], |_, exact| 0.6 * ulp(exact));
}

/// Beside each of `values`, another of any size, or one that is larger or smaller by a modest factor.
fn partners(values: &[f64]) -> Vec<f64> {
    let partner = |(at, &x): (usize, &f64)| match at % 4 {
        0 => values[at * 7919 % values.len()],
        1 => x / (at % 1000) as f64,
        2 => x * (at as f64).sin() * 3.0,
        _ => x / (at as f64 * 37.3),
    };
    values.iter().enumerate().map(partner).collect()
}

#[test]
fn functions_of_two_operands_stay_within_their_ulps() {
    let first = sweep();
    let second = partners(&Vec::from_iter(first.iter().map(|&x| f64::from(x)))).iter().map(|&y| y as f32).collect();
    let inputs = [first, second];
    for (op, ulps) in [(ScalarOp::Atan2, 2.0), (ScalarOp::Hypot, 1.5), (ScalarOp::Rem, 0.0)] {
        check(op, false, &inputs, |_, exact| ulps * ulp(exact));
    }
}

#[test]
fn f64_functions_stay_near_the_c_library() {
    use ScalarOp::*;
    let target = cpus().next().unwrap();
    let every_exponent = (0..=u64::MAX).step_by(0x0001_2345_6789_abcd).map(f64::from_bits);
    let ordinary = (-80_000..80_000).flat_map(|step| [0.00933, 0.000031].map(|size| f64::from(step) * size));
    let quarter_turns = (1..2000).map(|turns| f64::from(331 * turns) * std::f64::consts::FRAC_PI_2);
    let inputs: Vec<f64> = quarter_turns.chain(ordinary).chain(every_exponent).collect();
    let bounds: [(u64, &[ScalarOp]); 4] = [
        (0, &[Rem]),
        (1, &[Exp, Exp2, Log, Log2, Hypot, Acos, Atan]),
        (2, &[Log10, Log1p, Expm1, Sin, Cos, Tan, Asin, Atan2, Sinh, Cosh, Asinh, Acosh, Atanh, Erf]),
        (4, &[Tanh, Erfc]),
    ];
    for (op, ulps) in bounds.into_iter().flat_map(|(ulps, ops)| ops.iter().map(move |&op| (op, ulps))) {
        let entry = elementwise(&target, &[DType::F64; 2], LANES, |x| vec![x[0].builder.map(op, &x[..op.arity()])]);
        let operands = [inputs.clone(), partners(&inputs), vec![0.0; inputs.len()]];
        let mut buffers = operands.map(|values| Buffer::new(DType::F64, values));
        run(&entry, &target, &mut buffers, &[], inputs.len() / LANES);
        for at in 0..inputs.len() / LANES * LANES {
            let operands = [0, op.arity() - 1].map(|input| buffers[input].get(at));
            let (expected, actual) = (op.evaluate(&operands, DType::F64, DType::F64), buffers[2].get(at));
            let distance = actual.to_bits(DType::F64).abs_diff(expected.to_bits(DType::F64));
            assert!(actual == expected || distance <= ulps, "{op}{operands:?} is {expected}, not {actual}");
        }
    }
}

#[test]
fn pow_stays_within_its_ulps() {
    let bases = sweep();
    // Exponents that spread the results over the whole range, and whole ones for the negative bases.
    let spread = bases.iter().zip((-155..135).cycle()).map(|(x, power)| (power as f32 + 0.3) / x.abs().log2());
    let exponents: Vec<f32> = spread.zip(&bases).map(|(y, &x)| if x < 0.0 { y.round() } else { y }).collect();
    check(ScalarOp::Pow, false, &[bases, exponents], |_, exact| 0.51 * ulp(exact));
}

#[test]
fn approximations_stay_within_a_relative_error() {
    let inputs = [sweep()];
    for op in [ScalarOp::Exp, ScalarOp::Exp2, ScalarOp::Tanh, ScalarOp::Erf] {
        // `exp` rounds `x log2(e)`, as CUDA's `__expf` does, and that error grows with `x`.
        let growth = |x: f64| if op == ScalarOp::Exp { (x.abs() / 8.0).max(1.0) } else { 1.0 };
        let flushed = 1.001 * f64::from(f32::MIN_POSITIVE);
        check(op, true, &inputs, |x, exact| (exact.abs() * growth(x) / f64::from(1 << 20)).max(flushed));
    }
}

#[test]
fn the_approximate_normal_distribution_stays_within_an_absolute_error() {
    let (target, inputs) = (cpus().next().unwrap(), sweep());
    let entry = elementwise(&target, &[DType::F32], LANES, |x| {
        vec![x[0].builder.op(OpKind::Scalar { op: ScalarOp::Erf, approx: true }, x, x[0].ty()).fma(0.5, 0.5)]
    });
    let length = inputs.len() / LANES * LANES;
    let mut buffers =
        [Buffer::new(DType::F32, inputs.iter().map(|&x| f64::from(x))), Buffer::zeros(DType::F32, length)];
    run(&entry, &target, &mut buffers, &[], length / LANES);
    for at in 0..length {
        let (x, actual) = (buffers[0].get(at), buffers[1].get(at).as_f64());
        let exact = 0.5 + 0.5 * ScalarOp::Erf.evaluate(&[x], DType::F64, DType::F64).as_f64();
        let is_near = (actual - exact).abs() <= 1.0 / f64::from(1 << 21) && (exact % 1.0 != 0.0 || actual == exact);
        assert!(is_near || exact.is_nan() && actual.is_nan(), "at {x} it is {exact}, not {actual}");
    }
}

#[test]
fn logarithms_of_exact_powers_are_exact() {
    let target = cpus().next().unwrap();
    for (op, base, powers) in [(ScalarOp::Log2, 2f64, -149..128), (ScalarOp::Log10, 10.0, -37..39)] {
        let powers: Vec<i32> = powers.cycle().take(20 * LANES).collect();
        for dtype in [DType::F32, DType::F64] {
            let inputs = Buffer::new(dtype, powers.iter().map(|&power| base.powf(power.into())));
            let mut buffers = [inputs, Buffer::zeros(dtype, powers.len())];
            let entry = elementwise(&target, &[dtype], LANES, |x| vec![x[0].builder.map(op, x)]);
            run(&entry, &target, &mut buffers, &[], 20);
            for (at, &power) in powers.iter().enumerate() {
                assert_eq!(buffers[1].get(at), Scalar::Float(power.into()), "{op} in {dtype}");
            }
        }
    }
}

#[test]
fn the_common_functions_call_no_library() {
    use ScalarOp::*;
    let target = cpus().next().unwrap();
    let arcs = [Asin, Acos, Atan, Atan2, Asinh, Acosh, Atanh];
    for op in
        [Exp, Exp2, Expm1, Pow, Log, Log2, Log10, Log1p, Sinh, Cosh, Tanh, Erf, Erfc, Hypot].into_iter().chain(arcs)
    {
        assert!(!emit(&kernel(&target, op, false), &target, Format::Mlir).unwrap().contains("libm"), "{op}");
    }
}
