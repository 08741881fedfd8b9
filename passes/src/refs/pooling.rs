//! Max and average pooling, with sliding or adaptive windows.
//!
//! A result gathers its window. A gradient gathers from the few results whose windows hold it, so neither scatters.
//! Where windows overlap, both go one dimension at a time: the cost follows a window's sides, not its volume.

use super::indexing::{coordinates, scattered};
use super::prelude::*;
use super::reduction::Axes;
use super::windows::{Sliding, Windows};

/// Along one dimension, for the windows of a CPU's adaptive average to be summed line by line.
const MAX_UNEVEN_TAPS: i64 = 9;
/// Fewer do not repay the launch of a copy.
const MIN_REORDERED_ELEMENTS: i64 = 1 << 14;

pub(super) fn register(table: &mut Table) {
    macro_rules! pooling_rows {
        ($($rank:literal: $max:ident $indexed:ident $average:ident, $($adaptive:ident)|+, $adaptive_max:ident;)*) => {$(
            rows! { table, aten, Images($rank):
                $max(self, kernel_size, stride = None, padding = 0, dilation = 1, ceil_mode = false) =>
                    |x, size, stride, padding, dilation, ceil| {
                        Pool::sliding(x, $rank, [size, stride, padding, dilation], ceil).map(|pool| pool.max(x)[0])
                    };
                $indexed(self, kernel_size, stride = None, padding = 0, dilation = 1, ceil_mode = false) =>
                    |x, size, stride, padding, dilation, ceil| {
                        Pool::sliding(x, $rank, [size, stride, padding, dilation], ceil).map(|pool| pool.max(x))
                    };
                $average(
                    self, kernel_size, stride = None, padding = 0, ceil_mode = false, count_include_pad = true,
                    divisor_override = None
                ) => |x, size, stride, padding, ceil, padded, fixed| {
                    let pool = Pool::sliding(x, $rank, [size, stride, padding, vec![1]], ceil);
                    pool.map(|pool| pool.average(x, Divisor::new(padded, fixed)))
                };
                $($adaptive)|+(self, output_size) => |x, outputs| {
                    Pool::adaptive(x, $rank, outputs).map(|pool| pool.average(x, Divisor::Inside))
                };
                $adaptive_max(self, output_size) => |x, outputs| Pool::adaptive(x, $rank, outputs).map(|pool| pool.max(x));
            }
        )*};
    }
    pooling_rows! {
        1: max_pool1d max_pool1d_with_indices avg_pool1d, adaptive_avg_pool1d, adaptive_max_pool1d;
        2: max_pool2d max_pool2d_with_indices avg_pool2d, adaptive_avg_pool2d | _adaptive_avg_pool2d, adaptive_max_pool2d;
        3: max_pool3d max_pool3d_with_indices avg_pool3d, adaptive_avg_pool3d | _adaptive_avg_pool3d, adaptive_max_pool3d;
    }
    macro_rules! gradient_rows {
        ($($rank:literal: $max:ident $average:ident $adaptive:ident $adaptive_max:ident;)*) => {$(
            rows! { table, aten, Channels:
                $max(grad_output, self, kernel_size, stride, padding, dilation, ceil_mode, indices) =>
                    |grad, x, size, stride, padding, dilation, ceil, indices| {
                        let pool = Pool::sliding(x, $rank, [size, stride, padding, dilation], ceil);
                        pool.map(|pool| pool.sliding_max_backward(grad, indices))
                    };
                $average(grad_output, self, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override) =>
                    |grad, x, size, stride, padding, ceil, padded, fixed| {
                        let pool = Pool::sliding(x, $rank, [size, stride, padding, vec![1]], ceil);
                        pool.map(|pool| pool.average_backward(grad, Divisor::new(padded, fixed)))
                    };
                $adaptive(grad_output, self) => |grad, x| {
                    Pool::between(x, $rank, grad).map(|pool| pool.average_backward(grad, Divisor::Inside))
                };
                $adaptive_max(context, grad_output, self, indices) =>
                    |cx, grad, x, indices| Pool::between(x, $rank, grad)?.adaptive_max_backward(cx, grad, indices);
            }
        )*};
    }
    gradient_rows! {
        2: max_pool2d_with_indices_backward avg_pool2d_backward _adaptive_avg_pool2d_backward adaptive_max_pool2d_backward;
        3: max_pool3d_with_indices_backward avg_pool3d_backward _adaptive_avg_pool3d_backward adaptive_max_pool3d_backward;
    }
    rows! { table, aten, ContiguousOnGpu:
        max_unpool2d(context, self, indices, output_size) => unpool;
    }
    rows! { table, aten, Contiguous:
        max_unpool3d(context, self, indices, output_size, stride, padding) =>
            |cx, x, indices, outputs, _: Ignored, _: Ignored| unpool(cx, x, indices, outputs);
    }
}

/// What the sum of a window is divided by.
#[derive(Clone, Copy)]
enum Divisor {
    Inside,
    WithPadding,
    Fixed(i64),
}

impl Divisor {
    fn new(with_padding: bool, fixed: Option<i64>) -> Self {
        fixed.map_or(if with_padding { Self::WithPadding } else { Self::Inside }, Self::Fixed)
    }
}

/// The windows over the last dimensions of a tensor.
struct Pool {
    batch: Vec<Expr>,
    dims: Vec<Windows>,
}

impl Pool {
    fn new(x: Val, rank: usize, windows: impl Fn(usize, Expr) -> Result<Windows>) -> Result<Self> {
        ensure!(x.rank() > rank, "pooling over {rank} dimensions needs channels too");
        let mut batch = x.shape();
        let dims = batch.split_off(x.rank() - rank).into_iter().enumerate().map(|(dim, inputs)| windows(dim, inputs));
        Ok(Self { batch, dims: dims.collect::<Result<_>>()? })
    }

    /// `settings` are the sizes, strides, paddings and dilations: one for all dimensions, or one for each.
    fn sliding(x: Val, rank: usize, settings: [Vec<i64>; 4], rounds_up: bool) -> Result<Self> {
        Self::new(x, rank, |dim, inputs| {
            let [size, stride, padding, dilation] =
                settings.each_ref().map(|list| list.get(dim).or(list.first()).copied());
            let (size, stride) = (size.unwrap_or(0), stride.or(size).unwrap_or(0));
            let (padding, dilation) = (padding.unwrap_or(0), dilation.unwrap_or(1));
            ensure!(size.min(stride).min(dilation) > 0 && padding >= 0, "a window needs a positive size and stride");
            let room = &inputs + padding + padding - Expr::from(size - 1) * dilation - 1;
            let mut outputs = (room + if rounds_up { stride - 1 } else { 0 }).floor_div(stride) + 1;
            // A window must not start in the trailing padding.
            if rounds_up && x.builder.at_most(&(&inputs + padding), &((&outputs - 1) * stride)) {
                outputs = outputs - 1;
            }
            ensure!(x.builder.at_most(&Expr::ONE, &outputs), "a window of {size} does not fit in {inputs} elements");
            let sliding = Some(Sliding { stride: stride.into(), padding, dilation });
            Ok(Windows { inputs, outputs, taps: size.into(), sliding })
        })
    }

    fn adaptive(x: Val, rank: usize, outputs: Vec<Expr>) -> Result<Self> {
        ensure!(outputs.len() == 1 || outputs.len() == rank, "each pooled dimension needs an output size");
        Self::new(x, rank, |dim, inputs| {
            let outputs = outputs[dim % outputs.len()].clone();
            if x.builder.hints(&[inputs.clone(), outputs.clone()]).contains(&0) {
                return Err(Error::unsupported("it has no windows"));
            }
            Ok(Windows::adaptive(inputs, outputs))
        })
    }

    /// The adaptive windows that lead from `x` to `result`.
    fn between(x: Val, rank: usize, result: Val) -> Result<Self> {
        Self::adaptive(x, rank, result.shape().split_off(result.rank().saturating_sub(rank)))
    }

    /// Each pooled dimension of the tensor, with its windows.
    fn dims(&self) -> impl DoubleEndedIterator<Item = (usize, &Windows)> {
        self.dims.iter().enumerate().map(|(dim, windows)| (self.batch.len() + dim, windows))
    }

    /// The dimensions to reduce together, innermost first.
    fn stages(&self) -> Vec<Vec<(usize, &Windows)>> {
        match self.dims.iter().any(Windows::overlap) {
            true => self.dims().rev().map(|dim| vec![dim]).collect(),
            false => vec![self.dims().collect()],
        }
    }

    /// The dtype that holds a row-major place in one channel of the input.
    fn place_dtype(&self, beside: Val) -> DType {
        let places = Expr::product(self.dims.iter().map(|dim| &dim.inputs));
        if beside.builder.at_most(&places, &i64::from(i32::MAX).into()) { DType::I32 } else { DType::I64 }
    }

    /// Each window's maximum, and the place of its last NaN or else of its first maximum.
    fn max<'b>(&self, x: Val<'b>) -> [Val<'b>; 2] {
        let at = coordinates(x, &x.shape());
        let flat = self.dims().skip(1).fold(at[self.batch.len()], |flat, (dim, own)| flat * &own.inputs + at[dim]);
        let (mut largest, mut places) = (widened(x), flat.to(self.place_dtype(x)));
        for stage in self.stages() {
            let (values, axes) = taps(largest, &stage, Scalar::lowest(largest.dtype()));
            let (place, _) = taps(places, &stage, Scalar::highest(places.dtype()));
            largest = axes.reduce(values, Reduction::Max);
            let rank = values.eq(axes.spread(largest)).select(!place, Scalar::lowest(place.dtype()));
            let best = axes.reduce(values.is_nan().select(place, rank), Reduction::Max);
            places = best.max(!best);
        }
        [largest.to(x.dtype()), places.to(DType::I64)]
    }

    fn average<'b>(&self, x: Val<'b>, divisor: Divisor) -> Val<'b> {
        // Uneven windows divide to find each tap. A CPU's sums of a few lines at a time are written out, and do so once.
        let is_short =
            |own: &Windows| own.sliding.is_none() && own.taps.as_const().is_some_and(|taps| taps <= MAX_UNEVEN_TAPS);
        let by_lines = x.device() == Device::Cpu && self.dims.iter().all(is_short);
        let stages = if by_lines { self.dims().map(|dim| vec![dim]).collect() } else { self.stages() };
        let sums = stages.iter().fold(x, |sums, stage| {
            let (values, axes) = taps(sums, stage, Scalar::Int(0));
            axes.sum(if x.dtype().is_float() { widened(values) } else { values.to(DType::I64) })
        });
        self.divide(sums, divisor).to(x.dtype())
    }

    /// `sums`, which has one element for each window, over each window's divisor.
    fn divide<'b>(&self, sums: Val<'b>, divisor: Divisor) -> Val<'b> {
        let counts = self.dims.iter().zip(coordinates(sums, &sums.shape()).split_off(self.batch.len()));
        let counts = counts.map(|(dim, output)| dim.count(output, matches!(divisor, Divisor::WithPadding)));
        match divisor {
            Divisor::Fixed(divisor) => sums / divisor,
            _ => sums / counts.reduce(|product, count| product * count).unwrap_or(sums).to(sums.dtype()),
        }
    }

    fn sliding_max_backward<'b>(&self, grad: Tensor<'b>, places: Tensor<'b>) -> Val<'b> {
        self.max_backward(self.laid_out_like(grad, places), places.read())
    }

    /// A gradient in the format of its `places`. Where windows overlap, a CPU copies it sooner than it transposes each tap.
    fn laid_out_like<'b>(&self, grad: Tensor<'b>, places: Tensor<'b>) -> Val<'b> {
        let (values, strides) = (grad.read(), [grad, places].map(|own| own.layout().strides.clone()));
        let elements = values.tensor().numel();
        let is_large = values.builder.sizes().hint(&elements) >= MIN_REORDERED_ELEMENTS;
        let may_pay = values.device() == Device::Cpu && is_large && self.dims().any(|(_, windows)| windows.overlap());
        let [own, theirs] = strides.map(|own| [own.get(1), own.last()].map(|stride| stride == Some(&Expr::ONE)));
        let format = match (own, theirs) {
            ([false, true], [true, false]) if may_pay => MemoryFormat::ChannelsLast,
            ([true, false], [false, true]) if may_pay => MemoryFormat::Contiguous,
            _ => return values,
        };
        let order = format.order(values.rank()).unwrap_or_default();
        values.materialize(&Layout::in_order(&values.shape(), &order).strides)
    }

    /// All the windows that chose one row of the input, and differ only in the rows that they span, chose the same
    /// element of it. So their gradients can be added up, under that one place, before the next dimension is looked at.
    /// Where no window did, a gradient of 0 goes to place 0.
    fn max_backward<'b>(&self, grad: Val<'b>, places: Val<'b>) -> Val<'b> {
        let (mut sums, mut places) = (grad, places.to(self.place_dtype(grad)));
        for (dim, windows) in self.dims() {
            let [terms, place] = [sums, places].map(|x| windows.spanning(x, dim, Scalar::Int(0)));
            let (at, last) = (coordinates(terms, &terms.shape()), terms.rank() - 1);
            // A lone window has nothing to be added to, and the next dimension looks at its whole place.
            if terms.extent(last) == 1 && dim + 1 < last {
                [sums, places] = [terms, place].map(|x| x.reshape(&x.shape()[..last]));
                continue;
            }
            let outer = self.dims().skip(1).take_while(|(own, _)| *own <= dim);
            let row = outer.fold(at[self.batch.len()], |row, (own, windows)| row * &windows.inputs + at[own]);
            let width = Expr::product(self.dims().filter(|(own, _)| *own > dim).map(|(_, windows)| &windows.inputs));
            let first = (row * &width).to(place.dtype());
            let was_chosen = if width == 1 { place.eq(first) } else { place.ge(first) & place.lt(first + &width) };
            sums = was_chosen.select(widened(terms), 0.0).reduce(Reduction::Sum, &[last]);
            places = was_chosen.select(place, 0).reduce(Reduction::Max, &[last]);
        }
        sums.to(grad.dtype())
    }

    /// A CPU takes longer to find the uneven windows of each input than to clear it, and to add at the few that were chosen.
    fn adaptive_max_backward<'b>(&self, context: &Context, grad: Val<'b>, places: Val<'b>) -> Result<Val<'b>> {
        const MIN_TAPS: i64 = 16;
        let taps = grad.builder.hint(&Expr::product(self.dims.iter().map(|dim| &dim.taps)));
        if grad.device() != Device::Cpu || taps < MIN_TAPS || self.dims.iter().all(|dim| dim.sliding.is_some()) {
            return Ok(self.max_backward(grad, places));
        }
        let (mut indices, mut shape) = (coordinates(grad, &grad.shape()), grad.shape());
        let mut rest = places.to(self.place_dtype(grad));
        for (dim, windows) in self.dims().rev() {
            (indices[dim], shape[dim]) = ((rest % &windows.inputs).to(DType::I64), windows.inputs.clone());
            rest = rest / &windows.inputs;
        }
        let zeros = grad.builder.constant(0, TensorType::new(grad.dtype(), shape, grad.device()));
        scattered(context, zeros, grad, &indices, Some(Combine::Sum))
    }

    fn average_backward<'b>(&self, grad: Val<'b>, divisor: Divisor) -> Val<'b> {
        let spread = |sums: Val<'b>, (dim, windows): (usize, &Windows)| {
            windows.spanning(sums, dim, Scalar::Int(0)).reduce(Reduction::Sum, &[sums.rank()])
        };
        // Where windows overlap, each share is computed several times, and its sum is not eager's to the bit anyway.
        let shares = match widened(grad) {
            wide if self.dims.iter().any(Windows::overlap) => wide * self.divide(wide.constant(1.0), divisor),
            wide => self.divide(wide, divisor),
        };
        // The innermost goes first, so that neighbouring rows share its sums.
        self.dims().rev().fold(shares, spread).to(grad.dtype())
    }
}

/// The windows of `x` along each dimension of a `stage`, and the axes at the end along which their taps lie.
fn taps<'b>(x: Val<'b>, stage: &[(usize, &Windows)], outside: Scalar) -> (Val<'b>, Axes) {
    let taps = stage.iter().fold(x, |taps, (dim, windows)| windows.taps_of(taps, *dim, outside));
    (taps, Axes::of(taps, |dim| dim >= x.rank()))
}

fn unpool<'b>(context: &Context, x: Val<'b>, places: Val<'b>, outputs: Vec<Expr>) -> Result<Val<'b>> {
    ensure!(x.rank() > outputs.len(), "unpooling over {} dimensions needs channels too", outputs.len());
    let batch = &x.shape()[..x.rank() - outputs.len()];
    let zeros =
        x.builder.constant(0, TensorType::new(x.dtype(), [batch, &[Expr::product(&outputs)]].concat(), x.device()));
    let indices = [&coordinates(x, &x.shape())[..batch.len()], &[places]].concat();
    Ok(scattered(context, zeros, x, &indices, None)?.reshape(&[batch, &outputs].concat()))
}
