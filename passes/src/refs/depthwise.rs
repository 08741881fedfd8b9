//! Convolutions in which each result has one input channel, and their gradients. So few weights leave memory to bound them.
//!
//! Each is a [`Stencil`] over the channels of the result. A transposed one is that stencil's gradient.

use super::convolution::Window;
use super::prelude::*;
use super::slides::Slide;
use super::stencils::Stencil;

/// Up to a window of 7 by 7. Beyond, arithmetic takes far longer than memory, and the library's tiles win.
const MAX_TAPS: i64 = 49;
/// The results of each input channel, which each read it anew.
const MAX_RESULTS: i64 = 4;

pub(super) struct Depthwise<'b> {
    x: Val<'b>,
    weight_shape: Vec<Expr>,
    stencil: Stencil<'b>,
    results: i64,
    is_transposed: bool,
}

impl<'b> Depthwise<'b> {
    /// `None` if the convolution is of another kind, is one that eager refuses, or is better left to the library.
    pub fn new(x: Tensor<'b>, weight: Tensor<'b>, window: &Window) -> Option<Self> {
        let (builder, (own, theirs)) = (x.builder(), (x.ty(), weight.ty()));
        let fits = (3..=5).contains(&own.rank())
            && (own.dtype, own.device, own.rank()) == (theirs.dtype, theirs.device, theirs.rank())
            && own.dtype.is_float()
            && builder.equal(&window.groups, &own.shape[1])
            && builder.at_most(&Expr::ONE, &window.groups);
        fits.then_some(())?;
        let has_results = |&results: &i64| {
            let sides = if window.transposed { [Expr::ONE, results.into()] } else { [results.into(), Expr::ONE] };
            builder.equal(&theirs.shape[0], &(&own.shape[1] * &sides[0])) && builder.equal(&theirs.shape[1], &sides[1])
        };
        let results = (1..=MAX_RESULTS).find(has_results)?;
        let slides = Slide::all(x, weight, window)?;
        let taps = slides.iter().map(|slide| slide.taps).product::<i64>();
        // A pixel of three channels neither fills a CPU's vector nor divides it, so with a stride each tap is a gather.
        let has_rgb_pixels = x.layout().strides[1] == 1 && own.shape[1] == 3;
        let library_wins =
            has_rgb_pixels && own.device == Device::Cpu && slides.last()?.stride > 1 && !x.context.standalone;
        (taps <= MAX_TAPS && !library_wins).then_some(())?;
        let slides = if window.transposed { slides.into_iter().map(Slide::reversed).collect() } else { slides };
        let stencil = Stencil { weight: weight.read().reshape(&[&own.shape[1] * results, taps.into()]), slides };
        Some(Self {
            x: x.read(),
            weight_shape: theirs.shape.clone(),
            stencil,
            results,
            is_transposed: window.transposed,
        })
    }

    fn channels(&self) -> Expr {
        self.stencil.weight.extent(0)
    }

    /// Whether `y` has the dtype, device and shape of the result.
    pub fn gives(&self, y: Val) -> bool {
        let side = |slide: &Slide| if self.is_transposed { slide.inputs.clone() } else { slide.outputs.clone() };
        let shape = [self.x.extent(0), self.channels()].into_iter().chain(self.stencil.slides.iter().map(side));
        (y.dtype(), y.device(), y.rank()) == (self.x.dtype(), self.x.device(), self.x.rank())
            && shape.zip(y.shape()).all(|(own, theirs)| y.builder.equal(&own, &theirs))
    }

    /// Whether `bias` has one element for each channel.
    pub fn takes(&self, bias: Val) -> bool {
        (bias.dtype(), bias.device(), bias.rank()) == (self.x.dtype(), self.x.device(), 1)
            && bias.builder.equal(&bias.extent(0), &self.channels())
    }

    /// Whether a CPU's library wins the forward pass over `x`. With a stride, each tap along a short line is two masked loads
    /// and a shuffle, which many taps repeat for longer than the library takes to reorder the image.
    pub fn is_slower_forward(&self, x: Tensor) -> bool {
        const MANY_TAPS: i64 = 36;
        const SHORT_LINE: i64 = 32;
        let is_short = |slide: &Slide| slide.stride > 1 && slide.outputs.as_const().is_some_and(|own| own < SHORT_LINE);
        (self.x.device(), self.x.dtype(), self.x.rank()) == (Device::Cpu, DType::F32, 4)
            && !(self.is_transposed || x.context.standalone || x.layout().strides[1] == 1)
            && self.stencil.slides.iter().map(|slide| slide.taps).product::<i64>() >= MANY_TAPS
            && self.stencil.slides.last().is_some_and(is_short)
    }

    pub fn forward(&self, bias: Option<Val<'b>>) -> Val<'b> {
        if !self.is_transposed {
            return self.stencil.forward(self.repeated(), bias).to(self.x.dtype());
        }
        let sums = self.stencil.input_gradient(self.repeated());
        bias.map_or(sums, |bias| sums + widened(bias).broadcast(&sums.shape(), &[1])).to(self.x.dtype())
    }

    pub fn input_gradient(&self, grad: Val<'b>) -> Val<'b> {
        let sums =
            if self.is_transposed { self.stencil.forward(grad, None) } else { self.stencil.input_gradient(grad) };
        let sums = if self.results > 1 { sums.reshape(&self.by_results()).reduce(Reduction::Sum, &[2]) } else { sums };
        sums.to(self.x.dtype())
    }

    pub fn weight_gradient(&self, grad: Val<'b>) -> Val<'b> {
        let [windows, factor] = if self.is_transposed { [grad, self.repeated()] } else { [self.repeated(), grad] };
        self.stencil.weight_gradient(windows, factor).reshape(&self.weight_shape)
    }

    /// The shape of the input, with a dimension for each channel's results.
    fn by_results(&self) -> Vec<Expr> {
        let mut shape = self.x.shape();
        shape.insert(2, self.results.into());
        shape
    }

    /// The input, with a channel for each of the result's.
    fn repeated(&self) -> Val<'b> {
        if self.results == 1 {
            return self.x;
        }
        let (mut shape, dims) = (self.x.shape(), Vec::from_iter((0..=self.x.rank()).filter(|&dim| dim != 2)));
        shape[1] = self.channels();
        self.x.broadcast(&self.by_results(), &dims).reshape(&shape)
    }
}
