//! The elementwise prims on complex numbers, in terms of their parts.
//!
//! The sign of a zero chooses the side of a branch cut. The inverse functions and `tanh` follow Kahan's "Branch Cuts for
//! Complex Elementary Functions", whose forms do not cancel.

use std::f64::consts::{LN_2, LOG2_E, LOG10_E};
use std::ops::{Add, Div, Mul};

use primfuse_dialects::{Scalar, ScalarOp, Val};

#[derive(Clone, Copy)]
pub(super) struct Complex<'b> {
    pub re: Val<'b>,
    pub im: Val<'b>,
}

impl<'b> From<[Val<'b>; 2]> for Complex<'b> {
    fn from([re, im]: [Val<'b>; 2]) -> Self {
        Self { re, im }
    }
}

/// The result of an op that takes and gives complex numbers.
pub(super) fn apply<'b>(op: ScalarOp, operands: &[Complex<'b>]) -> Option<Complex<'b>> {
    use ScalarOp::*;
    Some(match (op, operands) {
        (Add, &[z, w]) => z + w,
        (Sub, &[z, w]) => [z.re - w.re, z.im - w.im].into(),
        (Mul, &[z, w]) => z * w,
        (Div, &[z, w]) => z / w,
        (Fma, &[z, w, addend]) => z * w + addend,
        (Neg, &[z]) => z.map(|part| -part),
        (Sqrt, &[z]) => z.sqrt(),
        (Rsqrt, &[z]) => z.sqrt().reciprocal(),
        (Exp, &[z]) => z.exp(),
        (Exp2, &[z]) => z.map(|part| part * LN_2).exp(),
        (Expm1, &[z]) => z.expm1(),
        (Log, &[z]) => z.log(),
        (Log2, &[z]) => z.log().map(|part| part * LOG2_E),
        (Log10, &[z]) => z.log().map(|part| part * LOG10_E),
        (Log1p, &[z]) => z.log1p(),
        (Sinh, &[z]) => z.sinh(),
        (Cosh, &[z]) => z.cosh(),
        (Tanh, &[z]) => z.tanh(),
        (Sin, &[z]) => z.swapped().sinh().swapped(),
        (Cos, &[z]) => z.turned().cosh(),
        (Tan, &[z]) => z.swapped().tanh().swapped(),
        (Asin, &[z]) => z.asin(),
        (Acos, &[z]) => z.acos(),
        (Atan, &[z]) => z.swapped().atanh().swapped(),
        (Asinh, &[z]) => z.swapped().asin().swapped(),
        (Acosh, &[z]) => [z.acos().im.abs(), z.acos().re.copysign(z.im)].into(),
        (Atanh, &[z]) => z.atanh(),
        _ => return None,
    })
}

impl Add for Complex<'_> {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self { re: self.re + other.re, im: self.im + other.im }
    }
}

impl Mul for Complex<'_> {
    type Output = Self;
    fn mul(self, other: Self) -> Self {
        Self { re: self.re * other.re - self.im * other.im, im: self.re * other.im + self.im * other.re }
    }
}

/// By Smith's method, which scales by the divisor's larger part so that no square overflows.
impl Div for Complex<'_> {
    type Output = Self;
    fn div(self, divisor: Self) -> Self {
        let is_wide = divisor.re.abs().ge(divisor.im.abs());
        let Self { re: larger, im: smaller } = Self::select(is_wide, divisor, divisor.swapped());
        let is_zero = larger.eq(0) & is_wide;
        let ratio = (smaller / larger).replace_where(is_zero, 0);
        let scale = (1.0 / (larger + smaller * ratio)).replace_where(is_zero, f64::INFINITY);
        let (Self { re, im }, scaled) = (self, self.map(|part| part * ratio));
        let sums =
            Self::select(is_wide, [re + scaled.im, im - scaled.re].into(), [scaled.re + im, scaled.im - re].into());
        Self::select(is_zero, self, sums).map(|part| part * scale)
    }
}

impl<'b> Complex<'b> {
    pub fn map(self, function: impl Fn(Val<'b>) -> Val<'b>) -> Self {
        Self { re: function(self.re), im: function(self.im) }
    }

    fn select(condition: Val<'b>, chosen: Self, otherwise: Self) -> Self {
        Self { re: condition.select(chosen.re, otherwise.re), im: condition.select(chosen.im, otherwise.im) }
    }

    /// `i` times the conjugate, which turns an odd circular function into its hyperbolic twin.
    fn swapped(self) -> Self {
        Self { re: self.im, im: self.re }
    }

    /// `i` times this.
    fn turned(self) -> Self {
        Self { re: -self.im, im: self.re }
    }

    fn reciprocal(self) -> Self {
        Self { re: self.re.constant(1), im: self.re.constant(0) } / self
    }

    fn sqrt(self) -> Self {
        let Self { re, im } = self;
        let larger = (re.abs() * 0.5 + re.hypot(im) * 0.5).sqrt();
        let smaller = (im.abs() / (larger * 2.0)).replace_where(larger.eq(0), 0);
        let roots = Self::select(re.lt(0), [smaller, larger].into(), [larger, smaller].into());
        let roots = roots.map(|part| part.replace_where(im.abs().eq(f64::INFINITY), f64::INFINITY));
        Self { im: roots.im.copysign(im), ..roots }
    }

    fn exp(self) -> Self {
        // Just past where `exp` overflows, its product with a small sine or cosine does not.
        let is_large = self.re.gt(Scalar::largest_finite(self.re.dtype()).ln().floor());
        let factor = is_large.select(self.re * 0.5, self.re).exp();
        let turn = Self { re: self.im.cos(), im: self.im.sin() };
        turn.map(|part| times(is_large.select(factor, 1), times(factor, part)))
    }

    fn expm1(self) -> Self {
        let half_sine = (self.im * 0.5).sin();
        Self { re: self.re.expm1() * self.im.cos() - half_sine * half_sine * 2.0, im: self.re.exp() * self.im.sin() }
    }

    fn log(self) -> Self {
        let (larger, smaller) = (self.re.abs().max(self.im.abs()), self.re.abs().min(self.im.abs()));
        self.log_given((larger - 1.0).fma(larger + 1.0, smaller * smaller))
    }

    fn log1p(self) -> Self {
        Self { re: self.re + 1.0, ..self }.log_given(self.re.fma(self.re + 2.0, self.im * self.im))
    }

    /// `excess` is the squared magnitude less one, which keeps the digits that matter near the unit circle.
    fn log_given(self, excess: Val<'b>) -> Self {
        let re = excess.abs().lt(0.5).select(excess.log1p() * 0.5, self.re.hypot(self.im).log());
        Self { re, im: self.im.atan2(self.re) }
    }

    fn sinh(self) -> Self {
        Self {
            re: real(ScalarOp::Sinh, self.re) * self.im.cos(),
            im: times(real(ScalarOp::Cosh, self.re), self.im.sin()),
        }
    }

    fn cosh(self) -> Self {
        Self {
            re: real(ScalarOp::Cosh, self.re) * self.im.cos(),
            im: times(real(ScalarOp::Sinh, self.re), self.im.sin()),
        }
    }

    fn tanh(self) -> Self {
        /// From here on the real part is 1 to the last bit of an `f64`.
        const SATURATED: f64 = 20.0;
        let (sinh, tangent) = (real(ScalarOp::Sinh, self.re), self.im.tan());
        let secant_squared = tangent.fma(tangent, 1.0);
        let near = Self { re: secant_squared * sinh * sinh.fma(sinh, 1.0).sqrt(), im: tangent };
        let near = near.map(|part| part / (secant_squared * sinh).fma(sinh, 1.0));
        let decay = (self.re.abs() * -2.0).exp() * 4.0;
        let far = Self { re: sinh.constant(1).copysign(self.re), im: tangent / secant_squared * decay };
        Self::select(self.re.abs().gt(SATURATED), far, near)
    }

    /// The square roots of one less this, and of one more.
    fn roots_about_one(self) -> [Self; 2] {
        [Self { re: 1.0 - self.re, im: -self.im }.sqrt(), Self { re: self.re + 1.0, ..self }.sqrt()]
    }

    fn asin(self) -> Self {
        let [below, above] = self.roots_about_one();
        Self { re: self.re.atan2((below * above).re), im: -self.acos().im }
    }

    fn acos(self) -> Self {
        let [below, above] = self.roots_about_one();
        let im = real(ScalarOp::Asinh, above.re * below.im - above.im * below.re);
        Self { re: below.re.atan2(above.re) * 2.0, im }
    }

    fn atanh(self) -> Self {
        let (x, y) = (self.re.abs(), self.im);
        let re = (x * 4.0 / (1.0 - x).fma(1.0 - x, y * y)).log1p() * 0.25;
        Self { re: re.copysign(self.re), im: (y * 2.0).atan2((1.0 - x).fma(x + 1.0, -(y * y))) * 0.5 }
    }
}

fn real(op: ScalarOp, x: Val) -> Val {
    x.builder.map(op, &[x])
}

/// A product in which a zero `factor` prevails over a `size` that has overflowed.
fn times<'b>(size: Val<'b>, factor: Val<'b>) -> Val<'b> {
    factor.eq(0).select(size.constant(1).copysign(size), size) * factor
}
