//! How the weights of a convolution move over its input.

use super::convolution::Window;
use super::prelude::*;
use super::windows::{Sliding, Windows};

/// Along one dimension.
const MAX_TAPS: i64 = 49;
/// Each phase of a stride has code of its own in the input's gradient.
const MAX_STRIDE: i64 = 4;

/// One spatial dimension.
pub(super) struct Slide {
    pub inputs: Expr,
    pub outputs: Expr,
    pub taps: i64,
    pub stride: i64,
    pub padding: i64,
    pub dilation: i64,
}

impl Slide {
    pub fn new(x: Tensor, weight: Tensor, window: &Window, dim: usize) -> Result<Self> {
        let (builder, inputs) = (x.builder(), &x.shape()[dim]);
        let setting = |list: &[Expr]| {
            let own = if list.len() == 1 { list.first() } else { list.get(dim - 2) };
            own.map(|size| builder.pin(size)).ok_or_else(|| Error::invalid("a setting lacks a dimension"))
        };
        let (stride, padding, dilation) =
            (setting(&window.stride)?, setting(&window.padding)?, setting(&window.dilation)?);
        let taps = builder.pin(&weight.shape()[dim]);
        ensure!(stride.min(dilation).min(taps) > 0 && padding >= 0, "its window is empty, or moves backwards");
        let reach = Expr::from(taps - 1) * dilation + 1;
        let outputs = match window.transposed {
            true => {
                let extra = setting(&window.output_padding)?;
                ensure!(
                    (0..stride.max(dilation)).contains(&extra),
                    "its output padding must be under a stride or a dilation"
                );
                (inputs - 1) * stride + reach - padding - padding + extra
            }
            false => (inputs + padding + padding - reach).floor_div(stride) + 1,
        };
        ensure!(builder.at_most(&Expr::ONE, &outputs), "the input is smaller than the window");
        Ok(Self { inputs: inputs.clone(), taps, stride, padding, dilation, outputs })
    }

    /// Those of a convolution whose taps are to be written out. `None` if eager refuses it, or if it is too wide or sparse.
    pub fn all(x: Tensor, weight: Tensor, window: &Window) -> Option<Vec<Self>> {
        let lists = [&window.stride, &window.padding, &window.dilation];
        lists.iter().all(|list| list.len() == 1 || list.len() + 2 == x.rank()).then_some(())?;
        let is_usual = |slide: &Self| {
            slide.stride <= MAX_STRIDE && slide.taps <= MAX_TAPS && x.builder().at_most(&Expr::ONE, &slide.inputs)
        };
        (2..x.rank()).map(|dim| Self::new(x, weight, window, dim).ok().filter(is_usual)).collect()
    }

    /// The slide of the convolution that a transposed one is the gradient of.
    pub fn reversed(self) -> Self {
        Self { inputs: self.outputs, outputs: self.inputs, ..self }
    }

    /// The images `x` with a window for each output, whose taps lie along new last dimensions.
    pub fn all_windows<'b>(slides: &[Self], x: Val<'b>) -> Val<'b> {
        (2..).zip(slides).fold(x, |x, (dim, slide)| slide.windows().taps_of(x, dim, Scalar::Int(0)))
    }

    /// For each of the padded `views` and each tap along `dim`, the element that the tap meets at every output.
    pub fn taps_of_each<'b>(&self, views: Vec<Val<'b>>, dim: usize) -> Vec<Val<'b>> {
        let tap = |view: Val<'b>, tap: i64| view.slice(dim, tap * self.dilation, &self.outputs, self.stride);
        views.into_iter().flat_map(|view| (0..self.taps).map(move |at| tap(view, at))).collect()
    }

    pub fn windows(&self) -> Windows {
        let sliding = Some(Sliding { stride: self.stride.into(), padding: self.padding, dilation: self.dilation });
        Windows { inputs: self.inputs.clone(), outputs: self.outputs.clone(), taps: self.taps.into(), sliding }
    }

    /// The inputs of one phase, which are a stride apart.
    pub fn phase_length(&self) -> Expr {
        self.inputs.ceil_div(self.stride)
    }

    /// No output that an input of a phase meets is further from that input's own number.
    pub fn margin(&self) -> i64 {
        (self.padding + self.stride + self.taps * self.dilation) / self.stride
    }
}
