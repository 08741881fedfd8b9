//! Resizing images: nearest, linear and cubic interpolation, one dimension after another.

use primfuse_dialects::Builder;

use super::indexing::{add_along, coordinates, positions, take_along};
use super::prelude::*;
use super::windows::framed;

/// Up to here, a position that `f32` has rounded is off by less than half an output.
const MAX_EXTENT: i64 = 1 << 19;
/// So many times that still fits in 32 bits.
const MAX_SHRINKING: f64 = 1024.0;

pub(super) fn register(table: &mut Table) {
    macro_rules! interpolation_rows {
        ($($($forward:ident)|+, $($backward:ident)|+ $(, $corners:ident)? => $method:expr;)*) => {$(
            rows! { table, aten, Channels:
                $($forward)|+(context, self, output_size, $($corners,)? scales = None, second = None, third = None) =>
                    |cx, x, outputs, $($corners,)? a, b, c| resize(cx, x, outputs, [a, b, c], $method);
                $($backward)|+(
                    context, grad_output, output_size, input_size, $($corners,)? scales = None, second = None, third = None
                ) => |cx, grad, _: Ignored, inputs, $($corners,)? a, b, c| resize_backward(cx, grad, inputs, [a, b, c], $method);
            }
        )*};
    }
    interpolation_rows! {
        upsample_nearest1d | upsample_nearest2d | upsample_nearest3d,
        upsample_nearest1d_backward | upsample_nearest2d_backward | upsample_nearest3d_backward
            => Method::Nearest { offset: 0.0 };
        _upsample_nearest_exact1d | _upsample_nearest_exact2d | _upsample_nearest_exact3d,
        _upsample_nearest_exact1d_backward | _upsample_nearest_exact2d_backward | _upsample_nearest_exact3d_backward
            => Method::Nearest { offset: 0.5 };
        upsample_linear1d | upsample_bilinear2d | upsample_trilinear3d,
        upsample_linear1d_backward | upsample_bilinear2d_backward | upsample_trilinear3d_backward, align_corners
            => Method::Linear { align_corners };
        upsample_bicubic2d, upsample_bicubic2d_backward, align_corners => Method::Cubic { align_corners };
    }
}

#[derive(Clone, Copy)]
enum Method {
    /// The input that holds the point `offset` into each output.
    Nearest {
        offset: f64,
    },
    Linear {
        align_corners: bool,
    },
    Cubic {
        align_corners: bool,
    },
}

impl Method {
    fn aligns_corners(self) -> bool {
        matches!(self, Self::Linear { align_corners: true } | Self::Cubic { align_corners: true })
    }

    /// Where in each output its point lies.
    fn centre(self) -> f64 {
        match self {
            Self::Nearest { offset } => offset,
            _ if self.aligns_corners() => 0.0,
            _ => 0.5,
        }
    }

    /// How far below and above an input the points lie that draw on it.
    fn reach(self) -> (f64, f64) {
        match self {
            Self::Nearest { .. } => (0.0, 1.0),
            // The points before the first input move onto it, and take the second with a weight of zero.
            Self::Linear { .. } => (1.0 + self.centre(), 1.0),
            Self::Cubic { .. } => (2.0, 2.0),
        }
    }
}

/// One dimension's change of size.
struct Stretch {
    dim: usize,
    inputs: Expr,
    outputs: Expr,
    /// The factor that the user gave, which the sizes only approximate.
    factor: Option<f64>,
    /// The outputs over the inputs, if that is a whole number.
    repeats: Option<i64>,
}

/// For each output along a dimension, an input that it draws on, and its weight unless that is 1.
type Tap<'b> = (Val<'b>, Option<Val<'b>>);

impl Stretch {
    /// How many outputs there are for each input, if that is a constant.
    fn repeats(&self) -> Option<i64> {
        self.repeats.filter(|&repeats| self.factor.is_none_or(|given| given == repeats as f64))
    }

    /// The same, if floats hold its inverse exactly.
    fn whole_factor(&self) -> Option<i64> {
        self.repeats().filter(|&factor| (factor as u64).is_power_of_two())
    }

    /// How many inputs each output stands for, if that is a constant, and floats find their positions exactly.
    fn whole_divisor(&self, builder: &Builder, method: Method) -> Option<i64> {
        let [inputs, outputs] = [&self.inputs, &self.outputs].map(|size| builder.sizes().hint(size));
        let divisor = self.factor.map_or(inputs / outputs.max(1), |factor| (1.0 / factor) as i64);
        let is_exact = || match self.factor {
            Some(factor) => factor * divisor as f64 == 1.0 && builder.at_most(&(&self.outputs * divisor), &self.inputs),
            None => whole_ratio(builder, &self.inputs, &self.outputs).is_some(),
        };
        let is_whole =
            (2..=MAX_EXTENT).contains(&divisor) && (divisor as u64).is_power_of_two() && !method.aligns_corners();
        (is_whole && is_exact() && builder.at_most(&self.inputs, &MAX_EXTENT.into())).then_some(divisor)
    }

    /// Whether eager's kernels disagree on this stretch. Some ignore the factor where the size stays or doubles.
    fn is_ambiguous(&self, builder: &Builder, method: Method) -> bool {
        let ignorable = if matches!(method, Method::Nearest { .. }) { 1..=2 } else { 1..=1 };
        let hides = |factor: f64, whole: i64| {
            factor.floor() == whole as f64
                && factor.fract() != 0.0
                && builder.equal(&(&self.inputs * whole), &self.outputs)
        };
        self.factor.is_some_and(|factor| ignorable.into_iter().any(|whole| hides(factor, whole)))
    }

    /// The inputs for each output, as a float like `at`.
    fn ratio<'b>(&self, at: Val<'b>, method: Method) -> Val<'b> {
        match self.factor {
            _ if method.aligns_corners() => (&self.inputs - 1).beside(at) / &(&self.outputs - 1).maximum(1),
            Some(factor) => at.constant(1.0 / factor),
            None => self.inputs.beside(at) / &self.outputs,
        }
    }

    /// A float that is a whole position, as an integer. Those of 64 bits take a GPU several instructions for each op.
    fn as_integer<'b>(&self, position: Val<'b>) -> Val<'b> {
        let is_modest = |size: &Expr| size.as_const().is_some_and(|size| size <= MAX_EXTENT);
        let stays_near = self.factor.is_none_or(|factor| factor * MAX_SHRINKING >= 1.0);
        position.to(if is_modest(&self.inputs) && is_modest(&self.outputs) && stays_near {
            DType::I32
        } else {
            DType::I64
        })
    }

    /// The input that the point of `output` lies at or beyond, and by how much.
    fn source<'b>(&self, output: Val<'b>, float: DType, method: Method) -> [Val<'b>; 2] {
        let stops_at_edge = matches!(method, Method::Linear { .. });
        // Integers give the same as floats here, and addresses in which neighbours can be seen.
        if let Some(factor) = self.whole_factor().filter(|_| !method.aligns_corners()) {
            // Counted from three inputs before the first, so that no candidate of a gradient makes it negative.
            let halves = output * 2 + (1 + 5 * factor);
            let (input, beyond) =
                (halves / (2 * factor) - 3, (halves % (2 * factor)).to(float) * (0.5 / factor as f64));
            return if stops_at_edge { [input.max(0), input.ge(0).select(beyond, 0.0)] } else { [input, beyond] };
        }
        if let Some(divisor) = self.whole_divisor(output.builder, method) {
            return [output * divisor + (divisor / 2 - 1), output.to(float).constant(0.5)];
        }
        let (at, ratio) = (output.to(float), self.ratio(output.to(float), method));
        let point = if method.aligns_corners() { at * ratio } else { (at + 0.5).fma(ratio, -0.5) };
        let point = if stops_at_edge { point.max(0.0) } else { point };
        [self.as_integer(point.floor()), point - point.floor()]
    }

    fn taps<'b>(&self, output: Val<'b>, float: DType, method: Method) -> Vec<Tap<'b>> {
        let (at, [input, beyond]) = (output.to(float), self.source(output, float, method));
        let weighted = |first: i64, weights: &[Val<'b>]| {
            (first..).zip(weights).map(|(step, &weight)| ((input + step).to(DType::I64), Some(weight))).collect()
        };
        match (method, self.whole_factor()) {
            (Method::Nearest { .. }, Some(factor)) => vec![(output / factor, None)],
            (Method::Nearest { offset }, None) => match self.whole_divisor(output.builder, method) {
                Some(divisor) => vec![(output * divisor + (offset * divisor as f64) as i64, None)],
                None => vec![(self.as_integer((at + offset) * self.ratio(at, method)).to(DType::I64), None)],
            },
            // The CPU's kernels read the one pixel twice then, so that an infinity becomes NaN.
            (Method::Linear { .. }, _)
                if output.device() == Device::Cpu && output.builder.equal(&self.inputs, &self.outputs) =>
            {
                vec![(output, None), (output, Some(at.constant(0.0)))]
            }
            (Method::Linear { .. }, _) => weighted(0, &[1.0 - beyond, beyond]),
            (Method::Cubic { .. }, _) => weighted(-1, &cubic_weights(beyond)),
        }
    }

    /// Whether each of the `outputs` counts towards the gradient of its `input`, for nearest resizing on a GPU.
    ///
    /// Eager goes from inputs to outputs there, so its floats round otherwise than in the forward pass.
    fn claims<'b>(&self, input: Val<'b>, outputs: Val<'b>, offset: f64) -> Val<'b> {
        let (input, outputs) = (input.to(DType::F32), outputs.to(DType::F32));
        let growth = self.factor.map_or_else(|| self.outputs.beside(input) / &self.inputs, |own| input.constant(own));
        let start = |input: Val<'b>| input.fma(growth, -offset);
        start(input).le(outputs) & start(input + 1.0).gt(outputs)
    }

    /// For each input, the outputs that may draw on it, along a second dimension, if arithmetic on positions finds them.
    fn regular_candidates<'b>(&self, beside: Val<'b>, method: Method) -> Option<Val<'b>> {
        let grid = |count: i64| coordinates(beside, &[self.inputs.clone(), count.into()]);
        if let Some(factor) = self.whole_factor().filter(|_| !method.aligns_corners()) {
            let (below, above) = method.reach();
            let bound = |distance: f64| ((distance + 0.5) * factor as f64 - 0.5).ceil() as i64;
            let at = grid(bound(above) - bound(-below));
            return Some(at[0] * factor + at[1] + bound(-below));
        }
        let divisor = self.whole_divisor(beside.builder, method)?;
        // Only the four taps of a halving reach beyond an output's own inputs.
        let shared = i64::from(divisor == 2 && matches!(method, Method::Cubic { .. }));
        let at = grid(1 + shared);
        Some((at[0] + shared) / divisor + at[1] - shared)
    }

    /// For each input, the first of a run of outputs that holds all which draw on it, and the length of those runs.
    /// `None` if they cannot be bounded.
    fn runs<'b>(&self, beside: Val<'b>, float: DType, method: Method) -> Option<(Val<'b>, Expr)> {
        let (builder, (below, above)) = (beside.builder, method.reach());
        let corners = i64::from(method.aligns_corners());
        let (inputs, outputs) = (&self.inputs - corners, &self.outputs - corners);
        let [from, to] = [&inputs, &outputs].map(|size| builder.sizes().hint(size) as f64);
        let factor = self.factor.filter(|_| corners == 0);
        // Past what a factor makes of the input, any number of outputs may repeat its last element.
        let ends_in_time = |factor: f64| {
            builder.at_most(&(&outputs * MAX_EXTENT), &(&inputs * (factor * MAX_EXTENT as f64).ceil() as i64))
        };
        let quarters = (4.0 * factor.unwrap_or(to / from.max(1.0))).ceil().min(4.0 * MAX_EXTENT as f64);
        let is_bounded = builder.at_most(&Expr::ONE, &inputs)
            && builder.at_most(&self.outputs.maximum(&self.inputs), &MAX_EXTENT.into())
            && factor.is_none_or(|factor| factor <= MAX_EXTENT as f64 && ends_in_time(factor))
            && builder.at_most(&(&outputs * 4), &(&inputs * quarters as i64));
        is_bounded.then(|| {
            let longest = Expr::from(((below + above) * quarters / 4.0).round() as i64 + 2);
            let length = if builder.at_most(&longest, &self.outputs) { longest } else { self.outputs.clone() };
            let (input, centre) = (positions(beside, self.inputs.clone()).to(float), method.centre());
            let shift = if matches!(method, Method::Nearest { .. }) { 0.0 } else { centre - below };
            let first = ((input + shift) / self.ratio(input, method) - centre).floor();
            (self.as_integer(first.max(0.0).min(&(&self.outputs - &length))).to(DType::I64), length)
        })
    }

    /// For each input, the outputs that may draw on it along a second dimension, and the elements of `grad` at those.
    fn candidates<'b>(&self, grad: Val<'b>, float: DType, method: Method) -> Option<[Val<'b>; 2]> {
        if let Some(outputs) = self.regular_candidates(grad, method) {
            // With a margin that holds every candidate, affine positions need no clamp.
            let margin = outputs.extent(1);
            let padded = framed(grad, self.dim, [&margin, &(&self.outputs + &margin * 2), &margin], Scalar::Int(0));
            return Some([outputs, take_along(padded, self.dim, outputs + &margin, true)]);
        }
        // Picking one of all the runs takes one index, from which the addresses of its elements follow.
        let (first, length) = self.runs(grad, float, method)?;
        let at = coordinates(grad, &[&self.outputs - &length + 1, length.clone()]);
        let (runs, shape) = (take_along(grad, self.dim, at[0] + at[1], true), [self.inputs.clone(), length]);
        Some([first.broadcast(&shape, &[0]) + coordinates(grad, &shape)[1], take_along(runs, self.dim, first, true)])
    }
}

/// Keys' cubic convolution kernel at the four inputs around a point that lies `beyond` the second.
pub(super) fn cubic_weights(beyond: Val) -> [Val; 4] {
    const SHARPNESS: f64 = -0.75;
    let near = |gap| Val::fma(gap, SHARPNESS + 2.0, -(SHARPNESS + 3.0)).fma(gap * gap, 1.0);
    let far = |gap| Val::fma(gap - 5.0, gap, 8.0).fma(gap, -4.0) * SHARPNESS;
    [far(beyond + 1.0), near(beyond), near(1.0 - beyond), far(2.0 - beyond)]
}

/// `larger / smaller`, if that is a whole number. A doubling or more by a power of two is worth a guard, for its affine addresses.
fn whole_ratio(builder: &Builder, larger: &Expr, smaller: &Expr) -> Option<i64> {
    let ratio = builder.hint(larger) / builder.hint(smaller).max(1);
    let rest = larger - smaller * ratio;
    let is_worth_a_guard = ratio > 1 && (ratio as u64).is_power_of_two() && builder.hint(&rest) == 0;
    (ratio > 0 && (rest == 0 || is_worth_a_guard && builder.equal(&rest, &Expr::ZERO))).then_some(ratio)
}

/// The stretches of the dimensions after the batch and the channels, last first.
fn stretches(builder: &Builder, inputs: &[Expr], outputs: &[Expr], factors: &[f64]) -> Result<Vec<Stretch>> {
    ensure!(inputs.len() == outputs.len() + 2, "each dimension after the channels needs an output size");
    if !factors.is_empty() && factors.len() != outputs.len() {
        return Err(Error::unsupported("only some dimensions have a scale"));
    }
    let stretch = |dim: usize| Stretch {
        dim,
        inputs: inputs[dim].clone(),
        outputs: outputs[dim - 2].clone(),
        factor: factors.get(dim - 2).copied().filter(|factor| *factor > 0.0),
        repeats: whole_ratio(builder, &outputs[dim - 2], &inputs[dim]),
    };
    Ok((2..inputs.len()).rev().map(stretch).collect())
}

/// The dtype in which eager works out where the outputs of `image` lie.
fn position_dtype(image: Val) -> DType {
    if image.dtype() == DType::F64 { DType::F64 } else { DType::F32 }
}

fn scaled<'b>(x: Val<'b>, dim: usize, weight: Option<Val<'b>>) -> Val<'b> {
    weight.map_or(x, |weight| x * weight.broadcast(&x.shape(), &[dim]))
}

/// Leaves to PyTorch what only its own choice of kernel defines. Without PyTorch, the sizes decide.
fn settle_factor(context: &Context, stretch: &mut Stretch, method: Method) -> Result<()> {
    if stretch.is_ambiguous(&context.builder, method) {
        context.leave_to_eager_if(true, "eager's kernels disagree on this factor")?;
        stretch.factor = None;
    }
    Ok(())
}

fn resize<'b>(
    context: &Context,
    x: Val<'b>,
    mut outputs: Vec<Expr>,
    factors: [Vec<f64>; 3],
    method: Method,
) -> Result<Val<'b>> {
    let (factors, copies) = (factors.concat(), matches!(method, Method::Nearest { .. }));
    if !copies && !x.dtype().is_float() {
        return Err(Error::unsupported("eager interpolates integers in fixed point"));
    }
    if outputs.is_empty() {
        let extent = |(dim, factor): (usize, &f64)| ((x.builder.pin(&x.extent(dim + 2)) as f64 * factor) as i64).into();
        outputs = factors.iter().enumerate().map(extent).collect();
    }
    let is_kept = |(own, wanted): (&Expr, &Expr)| x.builder.equal(own, wanted);
    if !copies && x.device() != Device::Cpu && x.shape().iter().skip(2).zip(&outputs).all(is_kept) {
        return Ok(x);
    }
    let mut image = if copies { x } else { x.to(x.dtype().computed_as()) };
    for mut stretch in stretches(x.builder, &x.shape(), &outputs, &factors)? {
        settle_factor(context, &mut stretch, method)?;
        let dim = stretch.dim;
        let taps = stretch.taps(positions(x, stretch.outputs.clone()), position_dtype(x), method);
        let add = |sum: Option<Val<'b>>, (input, weight): Tap<'b>| {
            let tap = take_along(image, dim, input, true);
            Some(match sum.zip(weight) {
                Some((sum, weight)) => tap.fma(weight.broadcast(&tap.shape(), &[dim]), sum),
                None => scaled(tap, dim, weight),
            })
        };
        image = taps.into_iter().fold(None, add).unwrap_or(image);
    }
    Ok(image.to(x.dtype()))
}

fn resize_backward<'b>(
    context: &Context,
    grad: Val<'b>,
    inputs: Vec<Expr>,
    factors: [Vec<f64>; 3],
    method: Method,
) -> Result<Val<'b>> {
    let mut image = grad.to(grad.dtype().computed_as());
    let mut stretches = stretches(grad.builder, &inputs, grad.shape().get(2..).unwrap_or_default(), &factors.concat())?;
    // Terms that lie apart along a line cost a CPU far more than whole lines do, so it first sums up the lines.
    let enlarges = |stretch: &Stretch| grad.builder.hint(&stretch.outputs) > grad.builder.hint(&stretch.inputs);
    if grad.device() == Device::Cpu && stretches.iter().all(enlarges) {
        stretches.reverse();
    }
    for mut stretch in stretches {
        settle_factor(context, &mut stretch, method)?;
        let (dim, mut shape) = (stretch.dim, image.shape());
        shape[dim] = stretch.inputs.clone();
        let is_nearest = matches!(method, Method::Nearest { .. });
        let is_claimed =
            is_nearest && grad.device() != Device::Cpu && stretch.whole_divisor(grad.builder, method).is_none();
        let claims_evenly = |_: &i64| is_claimed && grad.builder.at_most(&stretch.outputs, &MAX_EXTENT.into());
        if is_nearest && let Some(factor) = stretch.whole_factor().or_else(|| stretch.repeats().filter(claims_evenly)) {
            shape.insert(dim + 1, factor.into());
            image = image.reshape(&shape).reduce(Reduction::Sum, &[dim + 1]);
            continue;
        }
        let float = if is_claimed { DType::F32 } else { position_dtype(grad) };
        let inside = |input: Val<'b>| input.max(0).min(&(&stretch.inputs - 1));
        let Some([outputs, terms]) = stretch.candidates(image, float, method) else {
            context.leave_to_eager_if(is_claimed, "eager rounds the positions of this gradient in its own way")?;
            let zeros = grad.builder.constant(0, TensorType::new(image.dtype(), shape, grad.device()));
            let mut taps = stretch.taps(positions(grad, stretch.outputs.clone()), float, method).into_iter();
            image = taps.try_fold(zeros, |sum, (input, weight)| {
                add_along(context, sum, dim, inside(input), scaled(image, dim, weight))
            })?;
            continue;
        };
        let own = coordinates(grad, &outputs.shape())[0];
        let spread = |x: Val<'b>| x.broadcast(&terms.shape(), &[dim, dim + 1]);
        if is_claimed {
            let is_own = stretch.claims(own, outputs, method.centre());
            image = spread(is_own).select(terms, 0.0).reduce(Reduction::Sum, &[dim + 1]);
            continue;
        }
        let drawn = stretch.taps(outputs, float, method).into_iter().map(|(input, weight)| {
            let is_own = inside(input).le(own) & inside(input).ge(own);
            spread(is_own).select(weight.map_or(terms, |weight| terms * spread(weight)), 0.0)
        });
        image = drawn.reduce(|sum, term| sum + term).unwrap_or(terms).reduce(Reduction::Sum, &[dim + 1]);
    }
    Ok(image.to(grad.dtype()))
}
