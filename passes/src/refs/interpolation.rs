//! Resizing images: nearest, linear and cubic interpolation, one dimension after another.

use primfuse_dialects::Builder;

use super::indexing::{add_along, positions, take_along};
use super::prelude::*;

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

/// One dimension's change of size.
struct Stretch {
    dim: usize,
    inputs: Expr,
    outputs: Expr,
    /// The factor that the user gave, which the sizes only approximate.
    factor: Option<f64>,
}

/// For each output along a dimension, an input that it draws on, and its weight unless that is 1.
type Tap<'b> = (Val<'b>, Option<Val<'b>>);

impl Stretch {
    /// How many outputs repeat each input, if that is a constant.
    fn whole_factor(&self) -> Option<i64> {
        let factor = self.outputs.floor_div(&self.inputs).as_const()?;
        let is_exact = &self.inputs * factor == self.outputs && self.factor.is_none_or(|given| given == factor as f64);
        (is_exact && factor > 0 && (factor as u64).is_power_of_two()).then_some(factor)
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

    fn taps<'b>(&self, beside: Val<'b>, method: Method) -> Vec<Tap<'b>> {
        let output = positions(beside, self.outputs.clone());
        let at = output.to(if beside.dtype() == DType::F64 { DType::F64 } else { DType::F32 });
        let ratio =
            self.factor.map_or_else(|| self.inputs.beside(at) / &self.outputs, |factor| at.constant(1.0 / factor));
        let source = |align_corners| match align_corners {
            true => at * ((&self.inputs - 1).beside(at) / &(&self.outputs - 1).maximum(1)),
            false => (at + 0.5).fma(ratio, -0.5),
        };
        let weighted = |source: Val<'b>, first: i64, weights: &[Val<'b>]| {
            (first..).zip(weights).map(|(step, &weight)| (source.floor().to(DType::I64) + step, Some(weight))).collect()
        };
        match (method, self.whole_factor()) {
            (Method::Nearest { .. }, Some(factor)) => vec![(output / factor, None)],
            (Method::Nearest { offset }, None) => vec![(((at + offset) * ratio).to(DType::I64), None)],
            // The CPU's kernels read the one pixel twice then, so that an infinity becomes NaN.
            (Method::Linear { .. }, _)
                if beside.device() == Device::Cpu && beside.builder.equal(&self.inputs, &self.outputs) =>
            {
                vec![(output, None), (output, Some(at.constant(0.0)))]
            }
            (Method::Linear { align_corners }, _) => {
                let source = source(align_corners).max(0.0);
                let beyond = source - source.floor();
                weighted(source, 0, &[1.0 - beyond, beyond])
            }
            (Method::Cubic { align_corners }, _) => {
                let source = source(align_corners);
                weighted(source, -1, &cubic_weights(source - source.floor()))
            }
        }
    }
}

/// Keys' cubic convolution kernel at the four inputs around a point that lies `beyond` the second.
pub(super) fn cubic_weights(beyond: Val) -> [Val; 4] {
    const SHARPNESS: f64 = -0.75;
    let near = |gap| Val::fma(gap, SHARPNESS + 2.0, -(SHARPNESS + 3.0)).fma(gap * gap, 1.0);
    let far = |gap| Val::fma(gap - 5.0, gap, 8.0).fma(gap, -4.0) * SHARPNESS;
    [far(beyond + 1.0), near(beyond), near(1.0 - beyond), far(2.0 - beyond)]
}

/// The stretches of the dimensions after the batch and the channels, last first.
fn stretches(inputs: &[Expr], outputs: &[Expr], factors: &[f64]) -> Result<Vec<Stretch>> {
    ensure!(inputs.len() == outputs.len() + 2, "each dimension after the channels needs an output size");
    if !factors.is_empty() && factors.len() != outputs.len() {
        return Err(Error::unsupported("only some dimensions have a scale"));
    }
    let stretch = |dim: usize| Stretch {
        dim,
        inputs: inputs[dim].clone(),
        outputs: outputs[dim - 2].clone(),
        factor: factors.get(dim - 2).copied().filter(|factor| *factor > 0.0),
    };
    Ok((2..inputs.len()).rev().map(stretch).collect())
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
    for mut stretch in stretches(&x.shape(), &outputs, &factors)? {
        settle_factor(context, &mut stretch, method)?;
        let dim = stretch.dim;
        let terms = stretch
            .taps(x, method)
            .into_iter()
            .map(|(input, weight)| scaled(take_along(image, dim, input, true), dim, weight));
        image = terms.reduce(|sum, term| sum + term).unwrap_or(image);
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
    for mut stretch in stretches(&inputs, grad.shape().get(2..).unwrap_or_default(), &factors.concat())? {
        settle_factor(context, &mut stretch, method)?;
        let (dim, mut shape) = (stretch.dim, image.shape());
        shape[dim] = stretch.inputs.clone();
        if let (Method::Nearest { .. }, Some(factor)) = (method, stretch.whole_factor()) {
            shape.insert(dim + 1, factor.into());
            image = image.reshape(&shape).reduce(Reduction::Sum, &[dim + 1]);
            continue;
        }
        let is_nearest_on_gpu = matches!(method, Method::Nearest { .. }) && grad.device() != Device::Cpu;
        context.leave_to_eager_if(is_nearest_on_gpu, "eager rounds the positions of this gradient in its own way")?;
        let zeros = grad.builder.constant(0, TensorType::new(image.dtype(), shape, grad.device()));
        image = stretch.taps(grad, method).into_iter().try_fold(zeros, |sum, (input, weight)| {
            add_along(context, sum, dim, input.max(0).min(&(&stretch.inputs - 1)), scaled(image, dim, weight))
        })?;
    }
    Ok(image.to(grad.dtype()))
}
