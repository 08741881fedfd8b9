//! Adding up windows where they overlap: `fold`, and the gradients of both kinds of `unfold`.
//!
//! Each element gathers the few taps that meet it, so nothing scatters and the sums fuse with what follows.

use super::indexing::coordinates;
use super::prelude::*;
use super::slides::Slide;
use super::windows::framed;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        col2im(self, output_size, kernel_size, dilation, padding, stride) =>
            |x, sides, taps, dilation, padding, stride| fold(x, sides, [taps, dilation, padding, stride]);
        unfold_backward(grad_in, input_sizes, dim, size, step) => unfold_backward;
    }
}

fn fold<'b>(x: Val<'b>, sides: Vec<Expr>, settings: [Vec<Expr>; 4]) -> Result<Val<'b>> {
    let (builder, shape) = (x.builder, x.shape());
    let fits = (2..=3).contains(&x.rank()) && settings.iter().chain([&sides]).all(|list| list.len() == 2);
    ensure!(fits, "it folds a matrix, or a batch of them, over two dimensions");
    let slide = |dim: usize| {
        let [taps, dilation, padding, stride] = settings.each_ref().map(|list| builder.pin(&list[dim]));
        ensure!(taps.min(dilation).min(stride) > 0 && padding >= 0, "its window is empty, or moves backwards");
        let outputs = (&sides[dim] + padding + padding - Expr::from(taps - 1) * dilation - 1).floor_div(stride) + 1;
        ensure!(builder.at_most(&Expr::ONE, &outputs), "the image is smaller than the window");
        Ok(Slide { inputs: sides[dim].clone(), taps, stride, padding, dilation, outputs })
    };
    let ([down, across], first) = ([slide(0)?, slide(1)?], x.rank() - 2);
    let taps = Expr::from(down.taps) * across.taps;
    let (channels, windows) = (shape[first].floor_div(&taps), &down.outputs * &across.outputs);
    let is_whole = builder.equal(&(&channels * taps), &shape[first]) && builder.equal(&windows, &shape[first + 1]);
    ensure!(is_whole, "{shape:?} does not hold these windows");
    let own = [channels, down.taps.into(), across.taps.into(), down.outputs.clone(), across.outputs.clone()];
    let terms = summable(x).reshape(&[&shape[..first], &own].concat());
    let terms = sum_taps_that_meet(terms, [first + 3, first + 1], &down, &sides[0]);
    Ok(sum_taps_that_meet(terms, [first + 3, first + 1], &across, &sides[1]).to(x.dtype()))
}

fn unfold_backward<'b>(grad: Val<'b>, shape: Vec<Expr>, dim: i64, size: Expr, step: Expr) -> Result<Val<'b>> {
    let (builder, dim) = (grad.builder, axis(dim, shape.len())?);
    let (taps, stride) = (builder.pin(&size), builder.pin(&step));
    if shape.is_empty() || taps < 1 {
        return Err(Error::unsupported("it has no windows"));
    }
    ensure!(stride > 0 && grad.rank() == shape.len() + 1, "the gradient must have a window at each step");
    let slide = Slide { inputs: shape[dim].clone(), taps, stride, padding: 0, dilation: 1, outputs: grad.extent(dim) };
    Ok(sum_taps_that_meet(summable(grad), [dim, shape.len()], &slide, &shape[dim]).to(grad.dtype()))
}

fn summable(x: Val) -> Val {
    if x.dtype() == DType::Bool { x.to(DType::I32) } else { widened(x) }
}

/// `terms` has windows along `dim`, and their taps along `taps`. For each of so many `inputs`, sums those that meet it.
pub(super) fn sum_taps_that_meet<'b>(terms: Val<'b>, [dim, taps]: [usize; 2], slide: &Slide, inputs: &Expr) -> Val<'b> {
    let (&Slide { stride, padding, dilation, .. }, zero) = (slide, Scalar::Int(0));
    // With both a stride and a dilation, the gaps between taps count as taps of zeros.
    let (spacing, apart) = if stride > 1 { (dilation, 1) } else { (1, dilation) };
    let count = (Expr::from(slide.taps - 1) * spacing + 1).ceil_div(stride);
    if dilation == 1 && terms.extent(dim).as_const().is_some_and(|outputs| Some(outputs) < count.as_const()) {
        return sum_over_all_windows(terms, [dim, taps], slide, inputs);
    }
    let before = (&count - 1) * apart;
    let length = (inputs + padding - 1).floor_div(stride) + 1 + &before;
    let padded = framed(terms, dim, [&before, &length, &length], zero);
    let padded = framed(padded, taps, [&Expr::ZERO, &(&count * stride).ceil_div(spacing), &stride.into()], zero);
    let mut shape = terms.shape();
    (shape[dim], shape[taps]) = (inputs.clone(), count);
    let mut at = coordinates(terms, &shape);
    let (input, back) = (at[dim] + padding, at[taps]);
    let in_window = input % stride + back * stride;
    (at[dim], at[taps]) = (input / stride + &before - back * apart, in_window / spacing);
    let met = padded.gather(&at, true);
    if spacing > 1 { (in_window % spacing).eq(0).select(met, 0) } else { met }.reduce(Reduction::Sum, &[taps])
}

/// The same where the windows are so few and so long that most taps which could meet an input belong to none.
fn sum_over_all_windows<'b>(terms: Val<'b>, [dim, taps]: [usize; 2], slide: &Slide, inputs: &Expr) -> Val<'b> {
    let before = (terms.extent(dim) - 1) * slide.stride;
    let length = inputs + slide.padding + &before;
    let padded = framed(terms, taps, [&before, &length, &length], Scalar::Int(0));
    let mut shape = terms.shape();
    (shape[dim], shape[taps]) = (inputs.clone(), terms.extent(dim));
    let mut at = coordinates(terms, &shape);
    (at[dim], at[taps]) = (at[taps], at[dim] + slide.padding + &before - at[taps] * slide.stride);
    padded.gather(&at, true).reduce(Reduction::Sum, &[taps])
}
