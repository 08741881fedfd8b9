//! Reductions and scans.

use super::arithmetic::{float_power, log_add};
use super::indexing::{positions, take_along};
use super::prelude::*;
use super::search::search;
use super::unary::is_infinite;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        sum(self; dtype = None) => |x, dtype| sum(x, Vec::new(), false, dtype);
        sum(self, dim, keepdim = false; dtype = None) => sum;
        nansum(self, dim = None, keepdim = false; dtype = None) => nansum;
        prod(self; dtype = None) => |x, dtype| prod(x, Vec::new(), false, dtype);
        prod(self, dim, keepdim = false; dtype = None) => prod;
        mean(self; dtype = None) => |x, dtype| mean(x, Vec::new(), false, dtype);
        mean(self, dim, keepdim = false; dtype = None) => mean;
        amax(self, dim = None, keepdim = false) => extreme(Reduction::Max);
        amin(self, dim = None, keepdim = false) => extreme(Reduction::Min);
        argmax(self, dim = None, keepdim = false) => extreme(Reduction::ArgMax);
        argmin(self, dim = None, keepdim = false) => extreme(Reduction::ArgMin);
        max(self) => |x| extreme(Reduction::Max)(x, Vec::new(), false);
        min(self) => |x| extreme(Reduction::Min)(x, Vec::new(), false);
        max(self, dim, keepdim = false) => extremes([Reduction::Max, Reduction::ArgMax]);
        min(self, dim, keepdim = false) => extremes([Reduction::Min, Reduction::ArgMin]);
        aminmax(self; dim = None, keepdim = false) => extremes([Reduction::Min, Reduction::Max]);
        any(self, dim = None, keepdim = false) => quantifier(Reduction::Max);
        all(self, dim = None, keepdim = false) => quantifier(Reduction::Min);
        count_nonzero(self, dim = None) => |x: Val<'b>, dims| sum(x.to(DType::Bool), dims, false, None);
        logsumexp | special_logsumexp(self, dim, keepdim = false) => logsumexp;
        linalg_vector_norm(self, ord = 2, dim = None, keepdim = false; dtype = None) => norm;
        norm(self, p = 2; dtype = None) => |x, p, dtype| norm(x, p, Vec::new(), false, dtype);
        norm(self, p, dim, keepdim = false) => |x, p, dims, keepdim| norm(x, p, dims, keepdim, None);
        norm(self, p, dim, keepdim; dtype) => norm;
        linalg__powsum(self, ord = 2, dim = None, keepdim = false; dtype = None) => power_sum;
        _foreach_powsum(self, ord = 2, dtype = None) => |members: Vec<Val<'b>>, order, dtype| {
            members.into_iter().map(|x| power_sum(x, order, Vec::new(), false, dtype)).collect::<Vec<_>>()
        };

        _cdist_forward(x1, x2, p, compute_mode) => distances;
        pdist | _pdist_forward(self, p = 2) => distances_within;

        cumsum(self, dim; dtype = None) => scan(Combine::Sum);
        cumprod(self, dim; dtype = None) => scan(Combine::Prod);
        logcumsumexp | _logcumsumexp(self, dim) => logcumsumexp;
        cummax(self, dim) => running_extreme(Combine::Max);
        cummin(self, dim) => running_extreme(Combine::Min);
    }
    macro_rules! spread_rows {
        ($($name:ident => $measure:expr;)*) => {$(
            rows! { table, aten, Contiguous:
                $name(self, unbiased) => |x, unbiased: bool| spread($measure)(x, Vec::new(), Some(unbiased.into()), false);
                $name(self, dim, unbiased, keepdim = false) => |x, dims, unbiased: bool, keepdim| {
                    spread($measure)(x, dims, Some(unbiased.into()), keepdim)
                };
                $name(self, dim = None; correction = None, keepdim = false) => spread($measure);
            }
        )*};
    }
    spread_rows! {
        var => |variance, _| vec![variance];
        std => |variance, _| vec![variance.sqrt()];
        var_mean => |variance, mean| vec![variance, mean];
        std_mean => |variance, mean| vec![variance.sqrt(), mean];
    }
}

/// The dimensions of a shape that a reduction runs over.
pub(super) struct Axes {
    shape: Vec<Expr>,
    dims: Vec<usize>,
}

impl Axes {
    /// The dimensions `dims` of `x`; all of them if the list is empty.
    pub fn new(x: Val, dims: &[i64]) -> Result<Self> {
        let positions = dims.iter().map(|&dim| axis(dim, x.rank())).collect::<Result<Vec<_>>>()?;
        let axes = Self::of(x, |dim| dims.is_empty() || positions.contains(&dim));
        ensure!(axes.dims.len() >= dims.len() || x.rank() == 0, "a dimension appears twice in {dims:?}");
        Ok(axes)
    }

    /// The dimensions of `x` for which `is_reduced` holds.
    pub fn of(x: Val, is_reduced: impl Fn(usize) -> bool) -> Self {
        Self { shape: x.shape(), dims: (0..x.rank()).filter(|&dim| is_reduced(dim)).collect() }
    }

    /// How many elements each result is made of.
    pub fn count(&self) -> Expr {
        Expr::product(self.dims.iter().map(|&dim| &self.shape[dim]))
    }

    pub fn reduce<'b>(&self, x: Val<'b>, kind: Reduction) -> Val<'b> {
        match self.dims[..] {
            [] if kind.is_positional() => x.to(DType::I64).constant(0),
            [] => x,
            _ => x.reduce(kind, &self.dims),
        }
    }

    pub fn sum<'b>(&self, x: Val<'b>) -> Val<'b> {
        self.reduce(x, Reduction::Sum)
    }

    pub fn mean<'b>(&self, x: Val<'b>) -> Val<'b> {
        self.sum(x) / &self.count()
    }

    /// The mean, the deviations from it, and the sum of their squares: the form that the scheduler runs in one pass.
    pub fn moments<'b>(&self, x: Val<'b>) -> [Val<'b>; 3] {
        let mean = self.mean(x);
        let deviations = x - self.spread(mean);
        [mean, deviations, self.sum(deviations * deviations)]
    }

    /// A reduction's result, broadcast back to the whole shape.
    pub fn spread<'b>(&self, reduced: Val<'b>) -> Val<'b> {
        let kept: Vec<usize> = (0..self.shape.len()).filter(|dim| !self.dims.contains(dim)).collect();
        reduced.broadcast(&self.shape, &kept)
    }

    /// A reduction's result, with extents of 1 in place of the reduced dimensions if `keepdim`.
    pub fn keep<'b>(&self, reduced: Val<'b>, keepdim: bool) -> Val<'b> {
        let mut shape = self.shape.clone();
        self.dims.iter().for_each(|&dim| shape[dim] = Expr::ONE);
        if keepdim { reduced.reshape(&shape) } else { reduced }
    }
}

/// `x` ready to be summed or multiplied, and the dtype of the result. Integers accumulate in 64 bits.
fn accumulated(x: Val, dtype: Option<DType>) -> (Val, DType) {
    let dtype = dtype.unwrap_or(if x.dtype().is_inexact() { x.dtype() } else { DType::I64 });
    (widened(if dtype.is_inexact() { x.to(dtype) } else { x.to(dtype).to(DType::I64) }), dtype)
}

fn fold(x: Val, kind: Reduction, dims: Vec<i64>, keepdim: bool, dtype: Option<DType>) -> Result<Val> {
    let (axes, (terms, dtype)) = (Axes::new(x, &dims)?, accumulated(x, dtype));
    // A count in 32 bits takes half the registers and instructions.
    let is_count = (x.dtype(), terms.dtype()) == (DType::Bool, DType::I64);
    let fits = axes.count().as_const().is_some_and(|count| count <= i32::MAX.into());
    Ok(axes.keep(axes.reduce(if is_count && fits { x.to(DType::I32) } else { terms }, kind).to(dtype), keepdim))
}

pub(super) fn sum(x: Val, dims: Vec<i64>, keepdim: bool, dtype: Option<DType>) -> Result<Val> {
    fold(x, Reduction::Sum, dims, keepdim, dtype)
}

pub(super) fn prod(x: Val, dims: Vec<i64>, keepdim: bool, dtype: Option<DType>) -> Result<Val> {
    fold(x, Reduction::Prod, dims, keepdim, dtype)
}

fn nansum(x: Val, dims: Vec<i64>, keepdim: bool, dtype: Option<DType>) -> Result<Val> {
    sum(x.replace_where(widened(x).is_nan(), 0), dims, keepdim, dtype)
}

pub(super) fn mean(x: Val, dims: Vec<i64>, keepdim: bool, dtype: Option<DType>) -> Result<Val> {
    let (axes, dtype) = (Axes::new(x, &dims)?, dtype.unwrap_or(x.dtype()));
    ensure!(dtype.is_inexact(), "the mean is not defined on {dtype}");
    Ok(axes.keep(axes.mean(x.to(dtype.computed_as())).to(dtype), keepdim))
}

pub(super) fn extreme<'b>(kind: Reduction) -> impl Fn(Val<'b>, Vec<i64>, bool) -> Result<Val<'b>> {
    move |x, dims, keepdim| {
        let axes = Axes::new(x, &dims)?;
        ensure!(!x.builder.equal(&axes.count(), &Expr::ZERO), "there is no {kind} of no elements");
        let result = axes.reduce(widened(x), kind);
        Ok(axes.keep(if kind.is_positional() { result } else { result.to(x.dtype()) }, keepdim))
    }
}

fn extremes<'b>(kinds: [Reduction; 2]) -> impl Fn(Val<'b>, Vec<i64>, bool) -> [Result<Val<'b>>; 2] {
    move |x, dims, keepdim| kinds.map(|kind| extreme(kind)(x, dims.clone(), keepdim))
}

/// `any` or `all`, for which an empty list of dimensions means none of them.
fn quantifier<'b>(kind: Reduction) -> impl Fn(Val<'b>, Option<Vec<i64>>, bool) -> Result<Val<'b>> {
    move |x, dims, keepdim| {
        let axes = match dims {
            Some(dims) if dims.is_empty() => Axes::of(x, |_| false),
            dims => Axes::new(x, &dims.unwrap_or_default())?,
        };
        let result = axes.keep(axes.reduce(x.to(DType::Bool), kind), keepdim);
        Ok(if x.dtype() == DType::U8 { result.to(DType::U8) } else { result })
    }
}

fn logsumexp(x: Val, dims: Vec<i64>, keepdim: bool) -> Result<Val> {
    let (axes, dtype) = (Axes::new(x, &dims)?, float_type(x.dtype()));
    let x = widened(x.to(dtype));
    let largest = axes.reduce(x, Reduction::Max);
    let result = axes.sum((x - axes.spread(largest)).exp()).log() + largest;
    Ok(axes.keep(result.replace_where(is_infinite(largest), largest).to(dtype), keepdim))
}

pub(super) type Measure<'b> = fn(Val<'b>, Val<'b>) -> Vec<Val<'b>>;

/// A function of the variance and the mean.
pub(super) fn spread<'b>(
    measure: Measure<'b>,
) -> impl Fn(Val<'b>, Vec<i64>, Option<Scalar>, bool) -> Result<Vec<Val<'b>>> {
    move |x, dims, correction, keepdim| {
        ensure!(x.dtype().is_float(), "the variance is not defined on {}", x.dtype());
        let axes = Axes::new(x, &dims)?;
        let [mean, _, squares] = axes.moments(x.to(x.dtype().computed_as()));
        let freedom = (axes.count().beside(squares) - correction.unwrap_or(Scalar::Int(1))).max(0.0);
        Ok(measure(squares / freedom, mean)
            .into_iter()
            .map(|result| axes.keep(result.to(x.dtype()), keepdim))
            .collect())
    }
}

/// The sum of the magnitudes, each raised to `order`.
fn sum_of_powers<'b>(x: Val<'b>, order: f64, axes: &Axes) -> Val<'b> {
    axes.sum(if order == 2.0 { x * x } else { float_power(x.abs(), order) })
}

fn power_sum(x: Val, order: f64, dims: Vec<i64>, keepdim: bool, dtype: Option<DType>) -> Result<Val> {
    let (axes, dtype) = (Axes::new(x, &dims)?, dtype.unwrap_or(x.dtype()));
    Ok(axes.keep(sum_of_powers(widened(x.to(dtype)), order, &axes).to(dtype), keepdim))
}

pub(super) fn norm(x: Val, order: Option<f64>, dims: Vec<i64>, keepdim: bool, dtype: Option<DType>) -> Result<Val> {
    let (axes, dtype) = (Axes::new(x, &dims)?, dtype.unwrap_or(x.dtype()));
    ensure!(dtype.is_float(), "a norm is not defined on {dtype}");
    let x = x.to(dtype).to(dtype.computed_as());
    let norm = match order.unwrap_or(2.0) {
        0.0 => axes.sum(x.ne(0.0).to(x.dtype())),
        f64::INFINITY => axes.reduce(x.abs(), Reduction::Max),
        f64::NEG_INFINITY => axes.reduce(x.abs(), Reduction::Min),
        _ if axes.count() == 1 => axes.sum(x.abs()),
        order => float_power(sum_of_powers(x, order, &axes), 1.0 / order),
    };
    Ok(axes.keep(norm.to(dtype), keepdim))
}

/// The distance from each row of `a` to each row of `b`.
fn distances<'b>(a: Val<'b>, b: Val<'b>, order: f64, _method: Ignored) -> Result<Val<'b>> {
    ensure!(a.rank() >= 2 && b.rank() >= 2, "distances are between the rows of matrices");
    let spaced = |x: Val<'b>, back: usize| {
        let mut shape = x.shape();
        shape.insert(x.rank() - back, Expr::ONE);
        widened(x).reshape(&shape)
    };
    let gaps = spaced(a, 1) - spaced(b, 2);
    let distances = norm(gaps, Some(order), vec![-1], false, None)?.to(a.dtype());
    Ok(if gaps.tensor().numel() == 0 { distances.constant(0.0) } else { distances })
}

/// The distance from each row of `x` to each later one.
fn distances_within<'b>(x: Val<'b>, order: f64) -> Result<Val<'b>> {
    /// Finding each pair's rows costs more than a launch beyond this.
    const MAX_TERMS: i64 = 1 << 20;
    let is_plain = x.rank() == 2 && matches!(x.dtype(), DType::F32 | DType::F64) && order >= 0.0;
    if !is_plain {
        return Err(Error::unsupported("its ref needs rows of floats of 32 or 64 bits"));
    }
    let rows = x.extent(0);
    if x.builder.at_most(&((&rows - 1) * x.extent(1)), &Expr::ZERO) {
        return Ok(x.builder.constant(0, TensorType::new(x.dtype(), [(&rows * (&rows - 1)).floor_div(2)], x.device())));
    }
    if !x.builder.at_most(&(x.tensor().numel() * &rows), &MAX_TERMS.into()) {
        return Err(Error::unsupported("the library's kernel is the faster"));
    }
    let pairs_before = |row: Val<'b>| row * (-row + &(&rows * 2 - 1)) / 2;
    let pair = positions(x, (&rows * (&rows - 1)).floor_div(2));
    let first = search(pairs_before(positions(x, &rows - 1)), pair.into(), false, true, None)? - 1;
    let second = pair - pairs_before(first) + first + 1;
    let gaps = take_along(x, 0, first, true) - take_along(x, 0, second, true);
    // Unlike a norm, the count of differences keeps a NaN.
    if order == 0.0 {
        sum(gaps.abs().ceil().min(1.0), vec![-1], false, None)
    } else {
        norm(gaps, Some(order), vec![-1], false, None)
    }
}

fn scan<'b>(combine: Combine) -> impl Fn(Tensor<'b>, i64, Option<DType>) -> Result<Val<'b>> {
    move |x, dim, dtype| {
        x.context.leave_to_eager_if(dtype == Some(DType::Bool), "eager does not scan in bool")?;
        let (dim, (x, dtype)) = (axis(dim, x.rank())?, accumulated(x.read(), dtype));
        // Eager's CPU kernel carries a running `f32` total in `f64`.
        let carried = if dtype.part() == DType::F32 && x.device() == Device::Cpu { DType::F64 } else { x.dtype() };
        let x = x.to(x.dtype().promote(carried));
        Ok(if x.rank() == 0 { x } else { x.scan(combine, dim) }.to(dtype))
    }
}

fn logcumsumexp(x: Val, dim: i64) -> Result<Val> {
    let dim = axis(dim, x.rank())?;
    Ok(if x.rank() == 0 { x } else { running_log_sum(widened(x), dim)?.to(x.dtype()) })
}

/// No one shift keeps all the prefixes' exponentials in range, so this is no scan. Each element sums the start of its
/// own block, and joins that to the running sum of the earlier blocks, which is the same problem with fewer elements.
fn running_log_sum(x: Val, dim: usize) -> Result<Val> {
    /// Sums this short are unrolled.
    const BLOCK: i64 = 8;
    let (length, within) = (x.extent(dim), vec![dim as i64 + 1]);
    if x.builder.at_most(&length, &Expr::ONE) {
        return Ok(x);
    }
    let grid = |rows: &Expr| [0, 1].map(|axis| x.builder.iota(&[rows.clone(), BLOCK.into()], axis, x.device()));
    let [own, offset] = grid(&length);
    let source = own / BLOCK * BLOCK + offset;
    let terms = take_along(x, dim, source.min(own), true);
    let is_later = source.gt(own).broadcast(&terms.shape(), &[dim, dim + 1]);
    let in_block = logsumexp(terms.replace_where(is_later, f64::NEG_INFINITY), within.clone(), false)?;
    if x.builder.at_most(&length, &BLOCK.into()) {
        return Ok(in_block);
    }
    let [block, offset] = grid(&(&length - 1).floor_div(BLOCK));
    let totals = logsumexp(take_along(x, dim, block * BLOCK + offset, true), within, false)?;
    let block = positions(x, length) / BLOCK;
    let earlier = take_along(running_log_sum(totals, dim)?, dim, (block - 1).max(0), true);
    Ok(block.eq(0).broadcast(&x.shape(), &[dim]).select(in_block, log_add(earlier, in_block, |gap| gap.exp().log1p())))
}

/// The running extreme, and the last position at which it was met.
fn running_extreme<'b>(combine: Combine) -> impl Fn(Val<'b>, i64) -> Result<[Val<'b>; 2]> {
    move |x, dim| {
        let (dim, wide) = (axis(dim, x.rank())?, widened(x));
        if x.rank() == 0 {
            return Ok([x, x.to(DType::I64).constant(0)]);
        }
        let running = wide.scan(combine, dim);
        let positions = (wide.eq(running) | wide.is_nan()).select(x.builder.iota(&x.shape(), dim, x.device()), 0);
        Ok([running.to(x.dtype()), positions.scan(Combine::Max, dim)])
    }
}
