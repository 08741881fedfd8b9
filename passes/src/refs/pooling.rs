//! Max and average pooling, with sliding or adaptive windows.
//!
//! A result gathers its window. A gradient gathers from the few results whose windows hold it, so neither scatters.

use super::indexing::{coordinates, scattered};
use super::prelude::*;
use super::reduction::Axes;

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
                        pool.map(|pool| pool.max_backward(grad, indices))
                    };
                $average(grad_output, self, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override) =>
                    |grad, x, size, stride, padding, ceil, padded, fixed| {
                        let pool = Pool::sliding(x, $rank, [size, stride, padding, vec![1]], ceil);
                        pool.map(|pool| pool.average_backward(grad, Divisor::new(padded, fixed)))
                    };
                $adaptive(grad_output, self) => |grad, x| {
                    Pool::between(x, $rank, grad).map(|pool| pool.average_backward(grad, Divisor::Inside))
                };
                $adaptive_max(grad_output, self, indices) =>
                    |grad, x, indices| Pool::between(x, $rank, grad).map(|pool| pool.max_backward(grad, indices));
            }
        )*};
    }
    gradient_rows! {
        2: max_pool2d_with_indices_backward avg_pool2d_backward _adaptive_avg_pool2d_backward adaptive_max_pool2d_backward;
        3: max_pool3d_with_indices_backward avg_pool3d_backward _adaptive_avg_pool3d_backward adaptive_max_pool3d_backward;
    }
    rows! { table, aten, Images(2):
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

/// The windows along one dimension.
struct Windows {
    inputs: Expr,
    outputs: Expr,
    /// The most elements that a window holds.
    taps: Expr,
    /// `None` if the windows are adaptive, and of unequal size.
    sliding: Option<Sliding>,
}

struct Sliding {
    stride: Expr,
    padding: i64,
    dilation: i64,
}

impl Windows {
    /// The distance from the first element of a sliding window to just past its last.
    fn reach(&self, sliding: &Sliding) -> Expr {
        (&self.taps - 1) * sliding.dilation + 1
    }

    fn dilation(&self) -> i64 {
        self.sliding.as_ref().map_or(1, |sliding| sliding.dilation)
    }

    /// Where the window of `output` starts and ends, padding included.
    fn bounds<'b>(&self, output: Val<'b>) -> [Val<'b>; 2] {
        match &self.sliding {
            Some(sliding) => {
                let start = output * &sliding.stride - sliding.padding;
                [start, start + &self.reach(sliding)]
            }
            None => {
                [output * &self.inputs, (output + 1) * &self.inputs + &(&self.outputs - 1)].map(|x| x / &self.outputs)
            }
        }
    }

    /// Whether every tap of every window is certain to lie in the input.
    fn are_whole(&self) -> bool {
        self.sliding.as_ref().is_some_and(|sliding| {
            let end = (&self.outputs - 1) * &sliding.stride + self.reach(sliding);
            sliding.padding == 0 && (&self.inputs - end).is_non_negative()
        })
    }

    /// The input position of a tap, and of the nearest tap of the same window that lies in the input.
    fn source<'b>(&self, output: Val<'b>, tap: Val<'b>) -> [Val<'b>; 2] {
        let ([start, end], step) = (self.bounds(output), self.dilation());
        let position = start + tap * step;
        let nearest = match step {
            _ if self.are_whole() => position,
            1 if self.sliding.is_some() => position.max(0).min(&(&self.inputs - 1)),
            1 => position.min(end - 1),
            _ => {
                let (first, last) =
                    (((start * -1).max(0) + (step - 1)) / step, (start * -1 + &(&self.inputs - 1)) / step);
                start + tap.max(first).min(last) * step
            }
        };
        [position, nearest]
    }

    /// How many elements count towards the average of the window of `output`.
    fn count<'b>(&self, output: Val<'b>, with_padding: bool) -> Val<'b> {
        let [start, end] = self.bounds(output);
        let margin = self.sliding.as_ref().filter(|_| with_padding).map_or(0, |sliding| sliding.padding);
        if self.are_whole() { self.taps.beside(output) } else { end.min(&(&self.inputs + margin)) - start.max(-margin) }
    }

    /// The most windows that span one input.
    fn overlap(&self) -> Expr {
        match &self.sliding {
            Some(sliding) => self.reach(sliding).ceil_div(&sliding.stride),
            None => self.outputs.ceil_div(&self.inputs) + 1,
        }
    }

    /// The `choice`th of the outputs whose windows may span `input`, and whether its window does.
    fn spanning<'b>(&self, input: Val<'b>, choice: Val<'b>) -> [Val<'b>; 2] {
        let output = match &self.sliding {
            Some(sliding) => (input + sliding.padding) / &sliding.stride - choice,
            None => input * &self.outputs / &self.inputs + choice,
        };
        let [start, end] = self.bounds(output);
        [output, output.ge(0) & output.lt(&self.outputs) & start.le(input) & input.lt(end)]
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
            let even = inputs.modulo(&outputs) == 0;
            let taps = if even { inputs.floor_div(&outputs) } else { (inputs.ceil_div(&outputs) + 1).minimum(&inputs) };
            let sliding = even.then(|| Sliding { stride: taps.clone(), padding: 0, dilation: 1 });
            Ok(Windows { inputs, outputs, taps, sliding })
        })
    }

    /// The adaptive windows that lead from `x` to `result`.
    fn between(x: Val, rank: usize, result: Val) -> Result<Self> {
        Self::adaptive(x, rank, result.shape().split_off(result.rank().saturating_sub(rank)))
    }

    /// The coordinates of a domain made of the batch, then `outer` and then `inner` of each pooled dimension.
    fn domain<'b>(&self, beside: Val<'b>, outer: fn(&Windows) -> Expr, inner: fn(&Windows) -> Expr) -> Domain<'b> {
        let shape: Vec<Expr> =
            self.batch.iter().cloned().chain(self.dims.iter().map(outer)).chain(self.dims.iter().map(inner)).collect();
        let mut batch = coordinates(beside, &shape);
        let inner = batch.split_off(self.batch.len() + self.dims.len());
        let axes = Axes::of(inner[0], |dim| dim >= batch.len());
        Domain { outer: batch.split_off(self.batch.len()), batch, inner, axes }
    }

    /// The row-major place of `positions` in one channel of the input.
    fn flat<'b>(&self, positions: &[Val<'b>]) -> Val<'b> {
        self.dims
            .iter()
            .zip(positions)
            .skip(1)
            .fold(positions[0], |flat, (dim, &position)| flat * &dim.inputs + position)
    }

    /// Each window's maximum, and the place of its last NaN or else of its first maximum.
    fn max<'b>(&self, x: Val<'b>) -> [Val<'b>; 2] {
        let domain = self.domain(x, |dim| dim.outputs.clone(), |dim| dim.taps.clone());
        // A tap outside the input repeats one inside, which cannot change a maximum.
        let (_, nearest) = domain.locate(self, Windows::source);
        let values = widened(domain.gather(x, &nearest));
        let largest = domain.axes.reduce(values, Reduction::Max);
        let fits =
            x.builder.at_most(&Expr::product(self.dims.iter().map(|dim| &dim.inputs)), &i64::from(i32::MAX).into());
        let place = self.flat(&nearest).to(if fits { DType::I32 } else { DType::I64 });
        let rank = values.eq(domain.axes.spread(largest)).select(!place, Scalar::lowest(place.dtype()));
        let best = domain.axes.reduce(values.is_nan().select(place, rank), Reduction::Max);
        [largest.to(x.dtype()), best.max(!best).to(DType::I64)]
    }

    fn average<'b>(&self, x: Val<'b>, divisor: Divisor) -> Val<'b> {
        let domain = self.domain(x, |dim| dim.outputs.clone(), |dim| dim.taps.clone());
        let (positions, nearest) = domain.locate(self, Windows::source);
        let cut = self.dims.iter().zip(positions.iter().zip(&nearest)).filter(|(dim, _)| !dim.are_whole());
        let values = widened(domain.gather(x, &nearest));
        let values = cut.fold(values, |values, (_, (&position, &nearest))| position.eq(nearest).select(values, 0));
        let wide = if x.dtype().is_float() { values } else { values.to(DType::I64) };
        self.divide(domain.axes.sum(wide), divisor).to(x.dtype())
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

    /// For each input, the sum of `grad` over the windows that span it and that `passes` accepts.
    fn collect<'b>(&self, grad: Val<'b>, passes: impl Fn(&Domain<'b>, &[Val<'b>]) -> Option<Val<'b>>) -> Val<'b> {
        let domain = self.domain(grad, |dim| dim.inputs.clone(), Windows::overlap);
        let (outputs, spans) = domain.locate(self, Windows::spanning);
        let counted = spans[1..].iter().copied().chain(passes(&domain, &outputs)).fold(spans[0], |all, one| all & one);
        domain.axes.sum(counted.select(domain.gather(grad, &outputs), 0.0))
    }

    fn max_backward<'b>(&self, grad: Val<'b>, places: Val<'b>) -> Val<'b> {
        let was_chosen = |domain: &Domain<'b>, outputs: &[Val<'b>]| {
            Some(domain.gather(places, outputs).eq(self.flat(&domain.outer)))
        };
        self.collect(widened(grad), was_chosen).to(grad.dtype())
    }

    fn average_backward<'b>(&self, grad: Val<'b>, divisor: Divisor) -> Val<'b> {
        self.collect(self.divide(widened(grad), divisor), |_, _| None).to(grad.dtype())
    }
}

/// Coordinates over which a pooling gathers; the `inner` ones are then reduced.
struct Domain<'b> {
    batch: Vec<Val<'b>>,
    outer: Vec<Val<'b>>,
    inner: Vec<Val<'b>>,
    axes: Axes,
}

impl<'b> Domain<'b> {
    /// The two answers of `find` for the outer and inner coordinate of each pooled dimension.
    fn locate(
        &self,
        pool: &Pool,
        find: fn(&Windows, Val<'b>, Val<'b>) -> [Val<'b>; 2],
    ) -> (Vec<Val<'b>>, Vec<Val<'b>>) {
        (0..pool.dims.len())
            .map(|dim| find(&pool.dims[dim], self.outer[dim], self.inner[dim]))
            .map(<(_, _)>::from)
            .unzip()
    }

    fn gather(&self, x: Val<'b>, positions: &[Val<'b>]) -> Val<'b> {
        x.gather(&[&self.batch, positions].concat(), true)
    }
}

fn unpool<'b>(context: &Context, x: Val<'b>, places: Val<'b>, outputs: Vec<Expr>) -> Result<Val<'b>> {
    ensure!(x.rank() > outputs.len(), "unpooling over {} dimensions needs channels too", outputs.len());
    let batch = &x.shape()[..x.rank() - outputs.len()];
    let zeros =
        x.builder.constant(0, TensorType::new(x.dtype(), [batch, &[Expr::product(&outputs)]].concat(), x.device()));
    let indices = [&coordinates(x, &x.shape())[..batch.len()], &[places]].concat();
    Ok(scattered(context, zeros, x, &indices, None)?.reshape(&[batch, &outputs].concat()))
}
