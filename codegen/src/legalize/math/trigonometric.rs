//! `sin` and `cos`: whole quarter turns are taken off, and choose between two polynomials and a sign.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use primfuse_dialects::{DType, KernelOp, ScalarOp, Val};

use super::{ROUNDER, polynomial};

/// `(sin(r) - r) / r^3` as a function of `r^2`, for `|r|` a little beyond `pi / 4`.
const SIN: &[f64] = &[-0.16666651, 0.008331905, -0.00019480268];
/// `(cos(r) - 1) / r^2`, likewise.
const COS: &[f64] = &[-0.5, 0.041666638, -0.0013886946, 2.4391418e-05];
/// `pi / 2` as a sum of three `f32`s.
const QUARTER_TURN: [f64; 3] = [FRAC_PI_2, -4.371139e-08, -1.7151245e-15];
/// Beyond this, three terms leave too few bits of the remainder.
const LARGEST_REDUCED: f64 = (1 << 20) as f64;

/// `op` is one of the two. A vector with a huge angle in it takes a branch to the C library for that lane's result.
pub fn sin_or_cos(op: ScalarOp, x: Val) -> Val {
    let (builder, a) = (x.builder, x.abs());
    let rounded = a.fma(FRAC_2_PI, ROUNDER);
    let r = QUARTER_TURN.iter().fold(a, |rest, &part| (rounded - ROUNDER).fma(-part, rest));
    let (sin, cos) = ((polynomial(r * r, SIN) * (r * r)).fma(r, r), polynomial(r * r, COS).fma(r * r, 1.0));

    let turns = rounded.bitcast(DType::I32);
    let (turns, flips) = match op {
        ScalarOp::Sin => (turns, (turns << 30) ^ x.bitcast(DType::I32)),
        _ => (turns + 1, (turns + 1) << 30),
    };
    let unsigned = (turns & 1).eq(0).select(sin, cos);
    let usual = (unsigned.bitcast(DType::I32) ^ (flips & i64::from(i32::MIN))).bitcast(DType::F32);

    let is_huge = a.gt(LARGEST_REDUCED);
    let mended = builder.region(Vec::new(), |_| vec![is_huge.select(builder.map(op, &[x]), usual)]);
    let regions = vec![mended, builder.region(Vec::new(), |_| vec![usual])];
    builder.op_with(KernelOp::If, &[any(is_huge)], vec![x.ty()], regions)[0]
}

fn any(mut flags: Val) -> Val {
    while flags.lanes() > 1 {
        let (lanes, half) = (flags.lanes(), flags.lanes().div_ceil(2));
        flags = flags.pick(0..half) | flags.pick(lanes - half..lanes);
    }
    flags
}
