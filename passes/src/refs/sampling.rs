//! Sampling an image at the points of a grid. A pixel outside the image is zero, and is never read.

use super::interpolation::cubic_weights;
use super::prelude::*;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        grid_sampler | grid_sampler_2d(input, grid, interpolation_mode, padding_mode, align_corners) => grid_sample;
    }
}

const BILINEAR: i64 = 0;
const NEAREST: i64 = 1;
const BICUBIC: i64 = 2;

const ZEROS: i64 = 0;
const REFLECTION: i64 = 2;

/// The width or the height of the image.
struct Side {
    extent: Expr,
    padding: i64,
    align_corners: bool,
}

/// A pixel's position along a side, as a whole float, and its weight unless that is 1.
type Tap<'b> = (Val<'b>, Option<Val<'b>>);

impl Side {
    /// The position, in pixels, of a point between -1 and 1. Each device has its own order of roundings.
    fn position<'b>(&self, point: Val<'b>) -> Val<'b> {
        let extent = self.extent.beside(point);
        match (self.align_corners, point.device()) {
            (true, _) => (point + 1.0) * ((extent - 1.0) * 0.5),
            (false, Device::Cpu) => (point + 1.0).fma(extent * 0.5, -0.5),
            (false, _) => (point + 1.0).fma(extent, -1.0) * 0.5,
        }
    }

    /// Brings a position inside the image, unless the padding is zeros. NaN goes to the first pixel.
    fn padded<'b>(&self, mut position: Val<'b>) -> Val<'b> {
        if self.padding == ZEROS {
            return position;
        }
        let last = (&self.extent - 1).beside(position);
        if self.padding == REFLECTION {
            let (edge, span) = if self.align_corners { (0.0, last) } else { (-0.5, last + 1.0) };
            let along = (position - edge).abs() % (span * 2.0);
            position = along.min(span * 2.0 - along) + edge;
        }
        position.gt(0.0).select(position.min(last), 0.0)
    }

    fn taps<'b>(&self, point: Val<'b>, mode: i64) -> Vec<Tap<'b>> {
        let position = self.position(point);
        match mode {
            NEAREST => vec![(self.padded(position).round(), None)],
            BILINEAR => {
                let position = self.padded(position);
                let (before, beyond) = (position.floor(), position - position.floor());
                vec![(before, Some(1.0 - beyond)), (before + 1.0, Some(beyond))]
            }
            _ => {
                let weights = (-1..).zip(cubic_weights(position - position.floor()));
                weights.map(|(step, weight)| (self.padded(position.floor() + f64::from(step)), Some(weight))).collect()
            }
        }
    }

    fn holds<'b>(&self, position: Val<'b>) -> Val<'b> {
        position.ge(0.0) & position.lt(&self.extent)
    }
}

fn grid_sample<'b>(image: Val<'b>, grid: Val<'b>, mode: i64, padding: i64, align_corners: bool) -> Result<Val<'b>> {
    if image.rank() != 4 || !(BILINEAR..=BICUBIC).contains(&mode) || !(ZEROS..=REFLECTION).contains(&padding) {
        return Err(Error::unsupported("it samples a volume, or in an unknown mode"));
    }
    let builder = image.builder;
    let fits = grid.rank() == 4 && builder.equal(&grid.extent(0), &image.extent(0));
    ensure!(fits && builder.equal(&grid.extent(3), &2.into()), "{:?} is no grid for {:?}", grid.shape(), image.shape());
    ensure!(builder.at_most(&Expr::ONE, &(image.extent(2) * image.extent(3))), "an empty image cannot be sampled");

    let shape = [image.extent(0), image.extent(1), grid.extent(1), grid.extent(2)];
    let spread = |each_point: Val<'b>| each_point.broadcast(&shape, &[0, 2, 3]);
    let [width, height] = [3, 2].map(|dim| Side { extent: image.extent(dim), padding, align_corners });
    let [columns, rows] = [(&width, 0), (&height, 1)].map(|(side, which)| {
        let points = grid.slice(3, which, 1, 1).reshape(&grid.shape()[..3]);
        side.taps(points.to(grid.dtype().computed_as()), mode)
    });
    let term = |&(row, row_weight): &Tap<'b>, &(column, column_weight): &Tap<'b>| {
        let is_inside = height.holds(row) & width.holds(column);
        let [sample, channel] = [0, 1].map(|dim| builder.iota(&shape, dim, image.device()));
        let [row, column] = [row, column].map(|position| spread(is_inside.select(position, 0.0).to(DType::I64)));
        let pixel = image.gather(&[sample, channel, row, column], true).to(image.dtype().computed_as());
        let pixel = spread(is_inside).select(pixel, 0.0);
        let Some(weight) = row_weight.zip(column_weight).map(|(down, across)| down * across) else { return pixel };
        // A GPU skips such a corner, where the CPU multiplies its zero by a weight that may be NaN.
        let skips = mode == BILINEAR && image.device() != Device::Cpu;
        pixel * spread(if skips { is_inside.select(weight, 0.0) } else { weight })
    };
    let terms = rows.iter().flat_map(|row| columns.iter().map(|column| term(row, column)));
    Ok(terms.reduce(|sum, term| sum + term).unwrap_or(image).to(image.dtype()))
}
