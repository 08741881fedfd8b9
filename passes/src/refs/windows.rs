//! Windows along one dimension: the elements that each holds, and the windows that hold each element.
//!
//! Sliding windows read from a padded tensor rather than at clamped positions. Their addresses then stay affine, so
//! neighbours share loads, and the padding becomes guards that fold away in the interior.

use super::indexing::coordinates;
use super::movement::pad_along;
use super::prelude::*;

pub(super) struct Windows {
    pub inputs: Expr,
    pub outputs: Expr,
    /// The most elements that a window holds.
    pub taps: Expr,
    /// `None` if the windows are adaptive, and of unequal size.
    pub sliding: Option<Sliding>,
}

pub(super) struct Sliding {
    pub stride: Expr,
    pub padding: i64,
    pub dilation: i64,
}

/// `length` elements of `x` along `dim`, of which the first `before` and up to `after` at the end lie `outside`.
pub(super) fn framed<'b>(x: Val<'b>, dim: usize, [before, length, after]: [&Expr; 3], outside: Scalar) -> Val<'b> {
    let ends_inside = (before + x.extent(dim) - length).is_non_negative();
    pad_along(x, dim, before, if ends_inside { &Expr::ZERO } else { after }, outside).slice(dim, 0, length, 1)
}

/// The places of a tensor `x`, with `outer` positions along `dim`, and `inner` choices for each along a new last dimension.
struct Choices<'b> {
    dim: usize,
    at: Vec<Val<'b>>,
    choice: Val<'b>,
}

impl<'b> Choices<'b> {
    fn new(x: Val<'b>, dim: usize, outer: &Expr, inner: &Expr) -> Self {
        let mut shape = x.shape();
        shape[dim] = outer.clone();
        shape.push(inner.clone());
        let mut at = coordinates(x, &shape);
        Self { dim, choice: at.remove(x.rank()), at }
    }

    fn position(&self) -> Val<'b> {
        self.at[self.dim]
    }

    /// The elements of `source`, which differs from `x` only along `dim`, at `positions`.
    fn take(&self, source: Val<'b>, positions: Val<'b>) -> Val<'b> {
        let mut at = self.at.clone();
        at[self.dim] = positions;
        source.gather(&at, true)
    }
}

impl Windows {
    /// Those of adaptive pooling. With one input left over, each takes the first of the next window, so they still slide.
    pub fn adaptive(inputs: Expr, outputs: Expr) -> Self {
        let (stride, left_over) = (inputs.floor_div(&outputs), inputs.modulo(&outputs).as_const());
        match left_over.filter(|&own| own == 0 || own == 1 && (&stride - 1).is_non_negative()) {
            Some(own) => Self {
                inputs,
                outputs,
                taps: &stride + own,
                sliding: Some(Sliding { stride, padding: 0, dilation: 1 }),
            },
            None => Self { taps: most_met(&inputs, &outputs).minimum(&inputs), inputs, outputs, sliding: None },
        }
    }

    /// The distance from the first element of a sliding window to just past its last.
    fn reach(&self, sliding: &Sliding) -> Expr {
        (&self.taps - 1) * sliding.dilation + 1
    }

    /// Whether a good part of each window is in the next one too.
    pub fn overlap(&self) -> bool {
        let shares_a_quarter = |sliding: &Sliding| (&self.taps * 3 - &sliding.stride * 4).is_non_negative();
        self.sliding.as_ref().is_some_and(shares_a_quarter) && self.outputs != 1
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

    /// How many elements count towards the average of the window of `output`.
    pub fn count<'b>(&self, output: Val<'b>, with_padding: bool) -> Val<'b> {
        let [start, end] = self.bounds(output);
        let margin = self.sliding.as_ref().filter(|_| with_padding).map_or(0, |sliding| sliding.padding);
        let are_whole = self.sliding.as_ref().is_some_and(|sliding| {
            let end = (&self.outputs - 1) * &sliding.stride + self.reach(sliding) - sliding.padding;
            margin == sliding.padding && (&self.inputs + margin - end).is_non_negative()
        });
        if are_whole { self.taps.beside(output) } else { end.min(&(&self.inputs + margin)) - start.max(-margin) }
    }

    /// `x` with a window for each position along `dim`, whose taps lie along a new last dimension.
    pub fn taps_of<'b>(&self, x: Val<'b>, dim: usize, outside: Scalar) -> Val<'b> {
        let taps = Choices::new(x, dim, &self.outputs, &self.taps);
        let Some(sliding @ Sliding { stride, padding, dilation }) = &self.sliding else {
            let [start, end] = self.bounds(taps.position());
            let length = ((&self.outputs - 1) * &self.inputs).floor_div(&self.outputs) + &self.taps;
            // No window reaches the padding, and zeros cost a read nothing more.
            let padded = framed(x, dim, [&Expr::ZERO, &length, &self.taps], Scalar::Int(0));
            return (start + taps.choice).lt(end).select(taps.take(padded, start + taps.choice), outside);
        };
        let length = (&self.outputs - 1) * stride + self.reach(sliding);
        let padded = framed(x, dim, [&(*padding).into(), &length, &(stride + *padding)], outside);
        taps.take(padded, taps.position() * stride + taps.choice * *dilation)
    }

    /// The transpose of [`Self::taps_of`]: for each input along `dim`, the elements of `y` whose windows span it.
    pub fn spanning<'b>(&self, y: Val<'b>, dim: usize, outside: Scalar) -> Val<'b> {
        let Some(sliding @ Sliding { stride, padding, dilation }) = &self.sliding else {
            let windows = Choices::new(y, dim, &self.inputs, &most_met(&self.outputs, &self.inputs));
            let (input, output) =
                (windows.position(), windows.position() * &self.outputs / &self.inputs + windows.choice);
            let [start, end] = self.bounds(output);
            let holds_input = output.lt(&self.outputs) & start.le(input) & input.lt(end);
            return holds_input.select(windows.take(y, output), outside);
        };
        if let Some(stride) = stride.as_const().filter(|&stride| stride > 1 && *dilation > 1) {
            return self.spanning_with_gaps(y, dim, outside, [stride, *padding, *dilation]);
        }
        let reach = self.reach(sliding);
        let (count, step) = if *stride == 1 { (self.taps.clone(), *dilation) } else { (reach.ceil_div(stride), 1) };
        let windows = Choices::new(y, dim, &self.inputs, &count);
        let (input, back, before) = (windows.position() + *padding, windows.choice * step, (&count - 1) * step);
        let length = (&self.inputs + *padding - 1).floor_div(stride) + 1 + &before;
        let padded = framed(y, dim, [&before, &length, &(&count * step + 1)], outside);
        let taken = windows.take(padded, input / stride + &before - back);
        if reach.is_multiple_of(stride) {
            taken
        } else {
            (input % stride + back * stride).lt(&reach).select(taken, outside)
        }
    }

    /// The same with both a stride and a dilation. Most windows that span an input then have it in a gap, and are left out.
    fn spanning_with_gaps<'b>(&self, y: Val<'b>, dim: usize, outside: Scalar, settings: [i64; 3]) -> Val<'b> {
        let [stride, padding, dilation] = settings;
        // The taps that meet one input are a `period` apart, and the first follows from the input's place in the stride.
        let (common, _, factor) = bezout(stride, dilation);
        let period = stride / common;
        let count = self.taps.ceil_div(period);
        let windows = Choices::new(y, dim, &self.inputs, &count);
        let input = windows.position() + padding;
        let tap = input % stride / common * factor.rem_euclid(period) % period + windows.choice * period;
        let before = ((&count * period - 1) * dilation).floor_div(stride);
        let length = (&self.inputs + padding - 1).floor_div(stride) + 1 + &before;
        let padded = framed(y, dim, [&before, &length, &length], outside);
        let taken = windows.take(padded, input / stride + &before - tap * dilation / stride);
        ((input % common).eq(0) & tap.lt(&self.taps)).select(taken, outside)
    }
}

/// The most of so many `cells` of a line that one of its equal `parts` can touch.
fn most_met(cells: &Expr, parts: &Expr) -> Expr {
    // A part starts a multiple of this far into a cell, in units of which a cell has `parts`.
    let step = cells.as_const().zip(parts.as_const()).map_or(1, |(cells, parts)| bezout(cells, parts).0);
    (cells - step).ceil_div(parts) + 1
}

/// The greatest common divisor of `left` and `right`, and the factors by which they add up to it.
fn bezout(left: i64, right: i64) -> (i64, i64, i64) {
    if right == 0 {
        return (left, 1, 0);
    }
    let (common, first, second) = bezout(right, left % right);
    (common, second, first - left / right * second)
}
