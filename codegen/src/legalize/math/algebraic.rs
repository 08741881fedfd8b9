//! `hypot` and the remainder, which need no approximation.

use primfuse_dialects::{ScalarOp, Val};

use super::{Format, calling_library_where};

pub fn hypot<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let (a, b) = (x.abs(), y.abs());
    let (long, short) = (a.lt(b).select(b, a), a.lt(b).select(a, b));
    // Outside these bounds, a power of two brings the sides to where their squares are normal.
    let (bound, shrink, grow) = Format::of(x).choose((40, -70, 100), (400, -600, 700));
    let (is_huge, is_tiny) = (long.gt(2f64.powi(bound)), long.lt(2f64.powi(-bound)));
    let scale = |sign: i32| {
        let [shrink, grow] = [shrink, grow].map(|power| x.constant(2f64.powi(sign * power)));
        is_huge.select(shrink, is_tiny.select(grow, 1.0))
    };
    let (long, short) = (long * scale(1), short * scale(1));
    let length = long.fma(long, short * short).sqrt() * scale(-1);
    length.replace_where(a.eq(f64::INFINITY) | b.eq(f64::INFINITY), f64::INFINITY)
}

/// C's `fmod`, exactly. While the quotient's whole part fits the mantissa, rounding can only make it one too large.
pub fn remainder<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let (a, b) = (x.abs(), y.abs());
    let whole = (a / b).trunc();
    let rest = whole.fma(-b, a);
    let rest = rest.lt(0.0).select((whole - 1.0).fma(-b, a), rest);
    let is_huge = whole.gt((1i64 << Format::of(x).mantissa_bits) as f64) & b.ne(0.0);
    calling_library_where(is_huge, ScalarOp::Rem, &[x, y], a.lt(b).select(a, rest).copysign(x))
}
