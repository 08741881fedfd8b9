//! Convolutions where there is no PyTorch to run them, as one matrix product for each group of channels. Most of a
//! CPU's go to [`panels`] instead.
//!
//! The weights multiply the *patches*: a matrix with a row for each channel and tap, and a column for each image and
//! output. A transposed convolution multiplies first, and then each output sums the taps that reach it. Either way the
//! copy is generated code, which takes the ops before it along, and the bias joins those after.

use super::convolution::Window;
use super::overlaps::sum_taps_that_meet;
use super::panels;
use super::prelude::*;
use super::slides::Slide;
use super::standalone::{multiply, row_major};
use crate::PANEL;

pub(super) fn convolve<'b>(
    x: Tensor<'b>,
    weight: Tensor<'b>,
    bias: Option<Val<'b>>,
    window: &Window,
) -> Result<Val<'b>> {
    let (builder, dtype) = (x.builder(), x.ty().dtype);
    ensure!((3..=5).contains(&x.rank()) && weight.rank() == x.rank(), "it takes batches of one to three dimensions");
    let are_alike = weight.ty().dtype == dtype && bias.is_none_or(|bias| bias.dtype() == dtype);
    if !dtype.is_float() || !are_alike {
        return Err(Error::unsupported("it is not a convolution of floats of one dtype"));
    }
    let (groups, [first, second]) = (builder.pin(&window.groups), [0, 1].map(|dim| builder.pin(&weight.shape()[dim])));
    ensure!(groups > 0 && first % groups == 0, "{groups} groups do not divide the weights");
    let (inputs, outputs) = if window.transposed { (first, second * groups) } else { (second * groups, first) };
    ensure!(builder.equal(&x.shape()[1], &inputs.into()), "the weights take {inputs} channels, not {}", x.shape()[1]);
    let slides = (2..x.rank()).map(|dim| Slide::new(x, weight, window, dim)).collect::<Result<Vec<_>>>()?;
    let taps: i64 = slides.iter().map(|slide| slide.taps).product();
    let matrices = || weight.reshape(&[groups, first / groups, second * taps].map(Expr::from));
    let sums = if window.transposed {
        spread(x, matrices()?, &slides)?
    } else if x.ty().device == Device::Cpu
        && groups == 1
        && outputs % PANEL == 0
        && dtype != DType::F64
        && first * second > 0
    {
        panels::convolve(x.read(), weight.read(), &slides)
    } else {
        gather(x, matrices()?, &slides)?
    };
    let Some(bias) = bias else { return Ok(sums.to(dtype)) };
    ensure!(bias.shape() == [Expr::from(outputs)], "the bias must have {outputs} elements");
    Ok((sums + widened(bias).broadcast(&sums.shape(), &[1])).to(dtype))
}

/// `matrices` has, for each group, a row for each output channel.
fn gather<'b>(x: Tensor<'b>, matrices: Tensor<'b>, slides: &[Slide]) -> Result<Val<'b>> {
    let (rank, images) = (x.rank(), x.shape()[0].clone());
    let windows = Slide::all_windows(slides, x.read());
    let order: Vec<usize> = [1].into_iter().chain(rank..windows.rank()).chain([0]).chain(2..rank).collect();
    let columns: Vec<Expr> = [images].into_iter().chain(slides.iter().map(|slide| slide.outputs.clone())).collect();
    let [groups, rows, depth] = [0, 1, 2].map(|dim| matrices.shape()[dim].clone());
    // In its own shape first, so that the kernel that writes it has an axis for each.
    let patches = row_major(x, windows.permute(&order)).reshape(&[groups.clone(), depth, Expr::product(&columns)])?;
    let sums = multiply(matrices, patches, x.ty().dtype.computed_as())?;
    Ok(images_first(sums.reshape(&[vec![groups * rows], columns].concat())?.read()))
}

/// `matrices` has, for each group, a row for each input channel.
fn spread<'b>(x: Tensor<'b>, matrices: Tensor<'b>, slides: &[Slide]) -> Result<Val<'b>> {
    let [groups, depth, _] = [0, 1, 2].map(|dim| matrices.shape()[dim].clone());
    let columns = [&x.shape()[..1], &x.shape()[2..]].concat();
    let lines = row_major(x, images_first(x.read())).reshape(&[groups.clone(), depth, Expr::product(&columns)])?;
    let terms = multiply(super::view::transpose(matrices, 1, 2)?, lines, x.ty().dtype.computed_as())?;
    let taps: Vec<Expr> = slides.iter().map(|slide| slide.taps.into()).collect();
    let channels = (groups * &matrices.shape()[2]).floor_div(slides.iter().map(|slide| slide.taps).product::<i64>());
    let terms = terms.reshape(&[vec![channels], taps, columns].concat())?.read();
    // The first dimension of taps that is left is always the second, and its positions lie this far from it.
    let dim = slides.len() + 2;
    let sums = slides.iter().fold(terms, |terms, slide| sum_taps_that_meet(terms, [dim, 1], slide, &slide.outputs));
    Ok(images_first(sums))
}

/// Exchanges the channels and the images.
fn images_first(x: Val) -> Val {
    x.permute(&[1, 0].into_iter().chain(2..x.rank()).collect::<Vec<_>>())
}
