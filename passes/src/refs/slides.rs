//! How the weights of a generated convolution move over its input.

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
    /// `None` if eager refuses the window, or if it is too wide or too sparse.
    pub fn all(x: Tensor, weight: Tensor, window: &Window) -> Option<Vec<Self>> {
        let (builder, own, theirs) = (x.builder(), x.ty(), weight.ty());
        let slide = |dim: usize| {
            let setting = |list: &[Expr]| match list {
                [only] => Some(builder.pin(only)),
                _ => list.get(dim - 2).filter(|_| list.len() + 2 == own.rank()).map(|size| builder.pin(size)),
            };
            let (stride, padding, dilation) =
                (setting(&window.stride)?, setting(&window.padding)?, setting(&window.dilation)?);
            let (inputs, taps) = (own.shape[dim].clone(), builder.pin(&theirs.shape[dim]));
            let is_usual =
                (1..=MAX_STRIDE).contains(&stride) && (1..=MAX_TAPS).contains(&taps) && padding >= 0 && dilation > 0;
            is_usual.then_some(())?;
            let room = &inputs + padding + padding - Expr::from(taps - 1) * dilation - 1;
            let has_outputs = builder.at_most(&Expr::ZERO, &room) && builder.at_most(&Expr::ONE, &inputs);
            has_outputs.then(|| Self { inputs, outputs: room.floor_div(stride) + 1, taps, stride, padding, dilation })
        };
        (2..own.rank()).map(slide).collect()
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
