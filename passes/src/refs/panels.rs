//! Convolutions on a CPU with no PyTorch to run them, as generated products of the images and of weights in
//! [panels](crate::PANEL).
//!
//! The images are channels-last and padded, so the product reads its windows where they lie. Each panel is one matrix of a
//! batch, and so narrow that fusion generates the product and joins the ops after it.

use super::movement::pad_along;
use super::prelude::*;
use super::slides::Slide;
use crate::PANEL;

/// The sums of a convolution with one group, whose output channels are a multiple of a panel.
pub(super) fn convolve<'b>(x: Val<'b>, weight: Val<'b>, slides: &[Slide]) -> Val<'b> {
    let (rank, channels, outputs) = (x.rank(), weight.extent(1), weight.extent(0));
    let channels_last: Vec<usize> = [0].into_iter().chain(2..rank).chain([1]).collect();
    let padded = (2..).zip(slides).fold(widened(x), |x, (dim, slide)| {
        pad_along(x, dim, &slide.padding.into(), &slide.padding.into(), Scalar::Int(0))
    });
    let images = padded.materialize(&Layout::in_order(&padded.shape(), &channels_last).strides);

    let pixels: Vec<Expr> = [x.extent(0)].into_iter().chain(slides.iter().map(|slide| slide.outputs.clone())).collect();
    let terms: Vec<Expr> = slides.iter().map(|slide| slide.taps.into()).chain([channels]).collect();
    let shape = [&pixels[..], &terms].concat();
    let at = |dim: usize| x.builder.iota(&shape, dim, x.device());
    let along = (1..).zip(slides).map(|(dim, slide)| at(dim) * slide.stride + at(rank + dim - 2) * slide.dilation);
    let indices: Vec<Val> = [at(0), at(shape.len() - 1)].into_iter().chain(along).collect();
    let (panels, [rows, depth]) = (outputs.floor_div(PANEL), [&pixels, &terms].map(Expr::product));
    let patches = images.gather(&indices, true).reshape(&[rows.clone(), depth.clone()]);

    let split = weight.reshape(&[&[panels.clone(), PANEL.into()], &weight.shape()[1..]].concat());
    let in_panels = split.permute(&panel_order(rank));
    let in_panels = in_panels.materialize(&Layout::contiguous(&in_panels.shape()).strides);
    let matrices = widened(in_panels).reshape(&[panels.clone(), depth.clone(), PANEL.into()]);
    let sums = patches.broadcast(&[panels, rows, depth], &[1, 2]).contract(matrices, DType::F32);
    let channels_first: Vec<usize> = [0, rank - 1].into_iter().chain(1..rank - 1).collect();
    sums.permute(&[1, 0, 2]).reshape(&[pixels, vec![outputs]].concat()).permute(&channels_first)
}

/// The order of a convolution's weights in panels, once the first of their `rank` dimensions is split into the panels and
/// the place in one. Weights that lie so need no copy.
pub fn panel_order(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(3..=rank).chain([2, 1]).collect()
}
