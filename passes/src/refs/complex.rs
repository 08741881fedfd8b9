//! The ops that make complex tensors, and those that mean something else on them than on real ones.
//!
//! Most ops need no row here: their refs build the same prims on either, and `dtypes` lists them.

use super::prelude::*;
use super::reduction::{self, Axes};
use super::unary::is_infinite;
use super::{arithmetic, view};

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Elementwise:
        complex(real, imag) => |re, im| from_reals(re, im, Val::complex);
        polar(abs, angle) => |length, angle| {
            from_reals(length, angle, |length, angle| (length * angle.cos()).complex(length * angle.sin()))
        };
        view_as_complex(self) => as_complex;
        _neg_view(self) => Tensor::negated;
    }
    rows! { table, complex, Elementwise:
        view_as_real(self) => as_real;
        real(self) => |z| view::select(as_real(without_conjugation(z))?, -1, Expr::ZERO);
        imag(self) => |z: Tensor<'b>| {
            let stored = view::select(as_real(without_conjugation(z))?, -1, Expr::ONE)?;
            Result::Ok(if z.signs().is_conjugated { stored.negated() } else { stored })
        };
        conj | _conj(self) => Tensor::conjugated;
        conj_physical | _conj_physical(self) => Val::conj;

        abs | absolute(self) => magnitude;
        sgn(self) => |z: Val<'b>| {
            let length = magnitude(z);
            (z.real() / length).complex(z.imag() / length).replace_where(length.eq(0), 0)
        };
        isnan(self) => |z: Val<'b>| z.ne(z);
        isinf(self) => |z: Val<'b>| is_infinite(z.real()) | is_infinite(z.imag());
        isfinite(self) => |z: Val<'b>| z.real().abs().max(z.imag().abs()).lt(f64::INFINITY);
        isreal(self) => |z: Val<'b>| z.imag().eq(0);
        pow(self, exponent) => power;
        lerp(self, end, weight) => lerp;
    }
    rows! { table, complex, Contiguous:
        angle(self) => |z: Val<'b>| z.imag().atan2(z.real());
        dot | mv(self, other) => dot;
        vdot(self, other) => |z: Val<'b>, w| dot(z.conj(), w);
        linalg_vector_norm(self, ord = 2, dim = None, keepdim = false; dtype = None) => norm;
        var(self, dim = None; correction = None, keepdim = false) => spread(|variance, _| vec![variance]);
        std(self, dim = None; correction = None, keepdim = false) => spread(|variance, _| vec![variance.sqrt()]);
        var_mean(self, dim = None; correction = None, keepdim = false) => spread(|variance, mean| vec![variance, mean]);
        std_mean(self, dim = None; correction = None, keepdim = false) =>
            spread(|variance, mean| vec![variance.sqrt(), mean]);
    }
}

fn from_reals<'b>(a: Val<'b>, b: Val<'b>, join: fn(Val<'b>, Val<'b>) -> Val<'b>) -> Result<Val<'b>> {
    if a.dtype() != b.dtype() || a.dtype().complex().part() != a.dtype() {
        return Err(Error::unsupported("its operands are not both `f32` or both `f64`"));
    }
    Ok(join(a, b))
}

fn without_conjugation(z: Tensor) -> Tensor {
    if z.signs().is_conjugated { z.conjugated() } else { z }
}

pub(super) fn as_real(z: Tensor) -> Result<Tensor> {
    ensure!(!z.signs().is_conjugated, "the parts of a conjugated view are not in memory; use `resolve_conj` first");
    Ok(z.in_pairs())
}

pub(super) fn as_complex(x: Tensor) -> Result<Tensor> {
    let dtype = x.ty().dtype;
    let has_pairs = x.shape().last().is_some_and(|last| x.builder().equal(last, &2.into()));
    if dtype.complex().part() != dtype || !has_pairs || !view::has_dense_groups(x, 2) {
        return Err(Error::unsupported("its operand does not lie as complex numbers do"));
    }
    Ok(x.as_complex())
}

fn magnitude(z: Val) -> Val {
    z.real().hypot(z.imag())
}

/// Eager's other powers are `exp(w * log(z))`, whose error follows the last bits of its own logarithm.
fn power(z: Val, exponent: f64) -> Result<Val> {
    if ![0.0, 1.0, 2.0, 3.0, 0.5, -0.5, -1.0, -2.0].contains(&exponent) {
        return Err(Error::unsupported("it is a general power of a complex number"));
    }
    Ok(arithmetic::float_power(z, exponent))
}

fn lerp<'b>(start: Operand<'b>, end: Operand<'b>, weight: Operand<'b>) -> Val<'b> {
    let [a, b, w] = promoted([start, end, weight], result_type(&[start, end, weight]));
    let near_start = magnitude(w).lt(0.5);
    near_start.select(w, w - 1.0).fma(b - a, near_start.select(a, b))
}

/// The sums of products of each row of `z` with the vector `w`.
fn dot<'b>(z: Val<'b>, w: Val<'b>) -> Result<Val<'b>> {
    let fits = z.rank() > 0 && w.rank() == 1 && z.builder.equal(&z.extent(z.rank() - 1), &w.extent(0));
    if !fits || z.dtype() != w.dtype() {
        return Err(Error::unsupported("eager refuses these factors"));
    }
    reduction::sum(z * w, vec![-1], false, None)
}

fn norm(z: Val, order: Option<f64>, dims: Vec<i64>, keepdim: bool, dtype: Option<DType>) -> Result<Val> {
    let z = z.to(dtype.unwrap_or(z.dtype()));
    if order.is_some_and(|order| order != 2.0) {
        return reduction::norm(magnitude(z), order, dims, keepdim, None);
    }
    let axes = Axes::new(z, &dims)?;
    Ok(axes.keep(axes.sum(z.real().fma(z.real(), z.imag() * z.imag())).sqrt(), keepdim))
}

/// A function of the variance, which is the sum of those of the parts, and the mean.
fn spread<'b>(
    measure: reduction::Measure<'b>,
) -> impl Fn(Val<'b>, Vec<i64>, Option<Scalar>, bool) -> Result<Vec<Val<'b>>> {
    move |z, dims, correction, keepdim| {
        let moments =
            |part| reduction::spread(|variance, mean| vec![variance, mean])(part, dims.clone(), correction, keepdim);
        let (re, im) = (moments(z.real())?, moments(z.imag())?);
        Ok(measure(re[0] + im[0], re[1].complex(im[1])))
    }
}
