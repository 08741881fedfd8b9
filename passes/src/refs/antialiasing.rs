//! Resizing with anti-aliasing: when an image shrinks, the filter widens to cover every input.

use super::indexing::{coordinates, take_along};
use super::prelude::*;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Channels:
        _upsample_bilinear2d_aa(self, output_size, align_corners, scales_h = None, scales_w = None) =>
            |x, sizes, corners, down, across| resize(x, sizes, corners, [down, across], Filter::Triangle);
        _upsample_bicubic2d_aa(self, output_size, align_corners, scales_h = None, scales_w = None) =>
            |x, sizes, corners, down, across| resize(x, sizes, corners, [down, across], Filter::Cubic);
    }
}

#[derive(Clone, Copy)]
enum Filter {
    Triangle,
    /// Keys' cubic, with `a = -1/2`.
    Cubic,
}

impl Filter {
    fn radius(self) -> i64 {
        match self {
            Self::Triangle => 1,
            Self::Cubic => 2,
        }
    }

    fn weight(self, distance: Val) -> Val {
        let inside = match self {
            Self::Triangle => 1.0 - distance,
            Self::Cubic => distance.lt(1.0).select(
                (distance * 1.5 - 2.5) * distance * distance + 1.0,
                (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5,
            ),
        };
        distance.lt(self.radius()).select(inside, 0.0)
    }
}

fn resize(x: Val, sizes: Vec<Expr>, corners: bool, factors: [Option<f64>; 2], filter: Filter) -> Result<Val> {
    ensure!(x.rank() == 4 && sizes.len() == 2, "it resizes a batch of images to a height and a width");
    let keeps_a_side = (0..2).any(|side| x.builder.equal(&x.extent(2 + side), &sizes[side]));
    if !matches!(x.dtype(), DType::F32 | DType::F64) || corners || keeps_a_side && factors != [None; 2] {
        return Err(Error::unsupported("eager's own choice of kernel defines it"));
    }
    ensure!(x.builder.at_most(&Expr::ONE, &(x.extent(2) * x.extent(3) * &sizes[0] * &sizes[1])), "a side is empty");
    // The height comes first, as whole lines move in vectors.
    Ok((0..2).fold(x, |x, side| resize_side(x, 2 + side, &sizes[side], factors[side], filter)))
}

fn resize_side<'b>(x: Val<'b>, dim: usize, outputs: &Expr, factor: Option<f64>, filter: Filter) -> Val<'b> {
    let inputs = x.extent(dim);
    if x.builder.equal(&inputs, outputs) {
        return x;
    }
    let widest = match factor {
        Some(factor) => (1.0 / factor).ceil() as i64,
        None => x.builder.pin(&(&inputs + outputs - 1).floor_div(outputs)),
    };
    let grid = coordinates(x, &[outputs.clone(), (2 * filter.radius() * widest.max(1) + 1).into()]);
    let output = grid[0].to(x.dtype());
    let ratio = factor.map_or_else(|| inputs.beside(output) / outputs, |factor| output.constant(1.0 / factor));
    let (centre, width) = (ratio * (output + 0.5), ratio.max(1.0));
    let support = width * filter.radius();
    let [first, end] = [centre - support, centre + support].map(|edge| (edge + 0.5).to(DType::I64));
    let source = first.max(0) + grid[1];
    let is_tap = source.lt(end.min(&inputs));
    let weights = is_tap.select(filter.weight(((source.to(x.dtype()) - centre + 0.5) * (1.0 / width)).abs()), 0.0);
    let totals = weights.reduce(Reduction::Sum, &[1]).broadcast(&weights.shape(), &[0]);
    let weights = totals.eq(0.0).select(weights, weights / totals);

    let taps = take_along(x, dim, source, true);
    let spread = |each_tap: Val<'b>| each_tap.broadcast(&taps.shape(), &[dim, dim + 1]);
    spread(is_tap).select(taps * spread(weights), 0.0).reduce(Reduction::Sum, &[dim + 1])
}
