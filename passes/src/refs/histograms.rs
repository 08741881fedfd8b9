//! Counting the elements that fall into each of a row of bins.

use super::factory::spaced;
use super::indexing::scattered;
use super::prelude::*;
use super::search::search;
use super::unary::is_infinite;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        histc(context, self, bins = 100, min = 0, max = 0) => histc;
        histogram(context, self, bins; weight = None, density = false) => between_edges;
        histogram(context, self, bins = 100; range = None, weight = None, density = false) => in_equal_bins;
    }
}

/// The elements of `x` in one dimension.
fn samples<'b>(x: Val<'b>, bins: &Expr) -> Result<Val<'b>> {
    let count = x.tensor().numel();
    if !matches!(x.dtype(), DType::F32 | DType::F64) || x.builder.at_most(&(&count * bins), &Expr::ZERO) {
        return Err(Error::unsupported("its ref takes floats of 32 or 64 bits, and at least one bin"));
    }
    Ok(x.reshape(&[count]))
}

/// The ends of the `given` range, or else of the samples'. They move apart by `margin` each if they are equal.
fn ends(samples: Val, given: Option<[f64; 2]>, margin: f64) -> Result<[Val; 2]> {
    let [low, high] = match given {
        Some([low, high]) if low > high || !(high - low).is_finite() => {
            return Err(Error::unsupported("its range is reversed or not finite"));
        }
        Some(ends) => {
            ends.map(|end| samples.builder.constant(end, TensorType::new(samples.dtype(), [], samples.device())))
        }
        None => {
            let [low, high] = [Reduction::Min, Reduction::Max].map(|kind| samples.reduce(kind, &[0]));
            [low.check(!(is_infinite(low) | is_infinite(high) | low.is_nan()), Fault::Domain), high]
        }
    };
    Ok([low.eq(high).select(low - margin, low), low.eq(high).select(high + margin, high)])
}

fn totals<'b>(context: &Context, bins: Expr, bin: Val<'b>, weights: Val<'b>) -> Result<Val<'b>> {
    let bin = bin.min(&(&bins - 1)).max(0);
    let zeros = bin.builder.constant(0, TensorType::new(weights.dtype(), [bins], bin.device()));
    scattered(context, zeros, weights, &[bin], Some(Combine::Sum))
}

fn histc<'b>(context: &Context, x: Val<'b>, bins: Expr, low: f64, high: f64) -> Result<Val<'b>> {
    let x = samples(x, &bins)?;
    let [low, high] = ends(x, (low != high).then_some([low, high]), 1.0)?.map(|end| end.expand(&x.shape()));
    let is_inside = x.ge(low) & x.le(high);
    let bin = is_inside.select((x - low) * &bins / (high - low), 0.0).to(DType::I64);
    Ok(totals(context, bins, bin, is_inside.to(DType::I64))?.to(x.dtype()))
}

fn in_equal_bins<'b>(
    context: &Context,
    x: Val<'b>,
    bins: Expr,
    range: Option<Vec<f64>>,
    weights: Option<Val<'b>>,
    density: bool,
) -> Result<[Val<'b>; 2]> {
    let range = range.map(|range| range.try_into().map_err(|_| Error::invalid("a range has two ends"))).transpose()?;
    let [low, high] = ends(samples(x, &bins)?, range, 0.5)?;
    let options = Options { dtype: Some(x.dtype()), device: Some(x.device()) };
    between_edges(context, x, spaced(low.into(), high.into(), bins + 1, None, options), weights, density)
}

/// The counts and the edges. The last bin holds its upper edge too.
fn between_edges<'b>(
    context: &Context,
    x: Val<'b>,
    edges: Val<'b>,
    weights: Option<Val<'b>>,
    density: bool,
) -> Result<[Val<'b>; 2]> {
    let is_like = |own: Val| own.dtype() == x.dtype();
    let fits =
        edges.rank() == 1 && is_like(edges) && weights.is_none_or(|own| is_like(own) && own.shape() == x.shape());
    context.leave_to_eager_if(x.device() != Device::Cpu, "eager has it only on the CPU")?;
    if !fits {
        return Err(Error::unsupported("its edges or weights do not fit its elements"));
    }
    let bins = edges.extent(0) - 1;
    let x = samples(x, &bins)?;
    let edge = |at: &Expr| edges.slice(0, at, 1, 1).expand(&x.shape());
    let (is_inside, bin) =
        (x.ge(edge(&Expr::ZERO)) & x.le(edge(&bins)), search(edges, x.into(), false, true, None)? - 1);
    let weights = weights.map_or(is_inside.to(DType::I64), |own| is_inside.select(own.reshape(&x.shape()), 0.0));
    let counts = totals(context, bins.clone(), bin, weights)?.to(x.dtype());
    let widths = edges.slice(0, 1, &bins, 1) - edges.slice(0, 0, &bins, 1);
    Ok([if density { counts / counts.reduce(Reduction::Sum, &[0]).expand(&[bins]) / widths } else { counts }, edges])
}
