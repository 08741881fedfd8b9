//! The inverse trigonometric functions: an odd polynomial for a small angle, taken from a multiple of `pi / 2`.

use std::f64::consts::FRAC_PI_2;

use primfuse_dialects::Val;

use super::trigonometric::quarter_turn;
use super::{Format, polynomial};

/// `(asin(s) - s) / s^3` as a function of `s^2`, for `|s| <= 1/2`.
const ASIN: &[f64] = &[0.16666752, 0.0749531, 0.04546902, 0.024185503, 0.042157013];
const ASIN_WIDE: &[f64] = &[
    0.16666666666665408,
    0.07500000000337058,
    0.04464285682832586,
    0.03038195913622898,
    0.022371758081308035,
    0.01735970416126162,
    0.013885242371843723,
    0.012169161731855142,
    0.006528205472406266,
    0.019527606917139926,
    -0.016223188232404335,
    0.03191152505460273,
];
/// `(atan(t) - t) / t^3` as a function of `t^2`, for `|t| <= 1`.
const ATAN: &[f64] =
    &[-0.33333153, 0.19993767, -0.14211005, 0.106657974, -0.07551761, 0.043206424, -0.016364552, 0.002919844];
const ATAN_WIDE: &[f64] = &[
    -0.33333333333333065,
    0.19999999999951082,
    -0.1428571428255703,
    0.11111111006563638,
    -0.09090906995652684,
    0.076922797607997,
    -0.0666640346077599,
    0.058805244711268745,
    -0.05253504404185024,
    0.047222762190185404,
    -0.04219062822004731,
    0.036639621128905654,
    -0.029900330829992723,
    0.021980627178167768,
    -0.013896667130206517,
    0.007193800732776916,
    -0.0028835516347455016,
    0.0008308467328138675,
    -0.00015205941695859066,
    1.3215047174320099e-05,
];

/// An angle as its first term and the far smaller rest, which are rounded together only at the end.
#[derive(Clone, Copy)]
struct Angle<'b> {
    first: Val<'b>,
    rest: Val<'b>,
}

impl<'b> Angle<'b> {
    /// `quarters * pi / 2 + factor * self`. Both are small whole numbers, so their products are exact.
    fn added_to(self, quarters: Val<'b>, factor: Val<'b>) -> Val<'b> {
        let low = quarter_turn(Format::of(quarters))[1];
        quarters.fma(FRAC_PI_2, self.first * factor) + self.rest.fma(factor, quarters * low)
    }
}

/// Whether `|x|` is beyond 1/2; and there half of `acos|x|`, and elsewhere `asin|x|`.
fn small_arc(x: Val) -> (Val, Angle) {
    let a = x.abs();
    let is_far = a.gt(0.5);
    let square = is_far.select(a.fma(-0.5, 0.5), a * a);
    let first = is_far.select(square.sqrt(), a);
    (is_far, Angle { first, rest: polynomial(square, Format::of(x).choose(ASIN, ASIN_WIDE)) * (square * first) })
}

pub fn asin(x: Val) -> Val {
    let (is_far, arc) = small_arc(x);
    is_far.select(arc.added_to(x.constant(1.0), x.constant(-2.0)), arc.first + arc.rest).copysign(x)
}

pub fn acos(x: Val) -> Val {
    let ((is_far, arc), sign) = (small_arc(x), x.constant(1.0).copysign(x));
    arc.added_to(is_far.select(1.0 - sign, 1.0), is_far.select(sign + sign, -sign))
}

fn arc_of_slope(t: Val) -> Angle {
    Angle { first: t, rest: polynomial(t * t, Format::of(t).choose(ATAN, ATAN_WIDE)) * (t * t * t) }
}

pub fn atan(x: Val) -> Val {
    let (a, one) = (x.abs(), x.constant(1.0));
    let is_steep = a.gt(1.0);
    let arc = arc_of_slope(is_steep.select(1.0 / a, a));
    is_steep.select(arc.added_to(one, -one), arc.first + arc.rest).copysign(x)
}

pub fn atan2<'b>(y: Val<'b>, x: Val<'b>) -> Val<'b> {
    let (rise, run, sign) = (y.abs(), x.abs(), x.constant(1.0).copysign(x));
    let is_steep = rise.gt(run);
    let slope = is_steep.select(run, rise) / is_steep.select(rise, run);
    // Two zeros lie on the axis, and two infinities on the diagonal.
    let slope = slope.replace_where(rise.eq(run), rise.eq(0.0).select(rise, 1.0));
    arc_of_slope(slope).added_to(is_steep.select(x.constant(1.0), 1.0 - sign), is_steep.select(-sign, sign)).copysign(y)
}
