//! Sampling an image at the points of a grid. A pixel outside the image is zero, and is never read.

use super::interpolation::cubic_weights;
use super::prelude::*;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        grid_sampler | grid_sampler_2d | grid_sampler_3d(input, grid, interpolation_mode, padding_mode, align_corners) => grid_sample;
    }
}

const BILINEAR: i64 = 0;
const NEAREST: i64 = 1;
const BICUBIC: i64 = 2;

const ZEROS: i64 = 0;
const REFLECTION: i64 = 2;

/// The width, height or depth of the image.
struct Side {
    extent: Expr,
    padding: i64,
    align_corners: bool,
    /// Whether eager runs vector code, as it does for a CPU's flat images.
    is_vectorised: bool,
}

/// A pixel's position along a side, as a whole float, and its weight unless that is 1.
type Tap<'b> = (Val<'b>, Option<Val<'b>>);

impl Side {
    /// The position, in pixels, of a point between -1 and 1. Each of eager's kernels has its own order of roundings.
    fn position<'b>(&self, point: Val<'b>) -> Val<'b> {
        let extent = self.extent.beside(point);
        match (self.align_corners, self.is_vectorised) {
            (true, _) => (point + 1.0) * ((extent - 1.0) * 0.5),
            (false, true) => (point + 1.0).fma(extent * 0.5, -0.5),
            (false, false) => (point + 1.0).fma(extent, -1.0) * 0.5,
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
    let is_known = matches!((image.rank(), mode), (4, BILINEAR..=BICUBIC) | (5, BILINEAR..=NEAREST));
    if !is_known || !(ZEROS..=REFLECTION).contains(&padding) {
        return Err(Error::unsupported("it samples in an unknown mode"));
    }
    let (builder, rank) = (image.builder, image.rank());
    let fits = grid.rank() == rank && builder.equal(&grid.extent(0), &image.extent(0));
    let fits = fits && builder.equal(&grid.extent(rank - 1), &(rank as i64 - 2).into());
    ensure!(fits, "{:?} is no grid for {:?}", grid.shape(), image.shape());
    ensure!(builder.at_most(&Expr::ONE, &Expr::product(&image.shape()[2..])), "an empty image cannot be sampled");

    let shape = [&image.shape()[..2], &grid.shape()[1..rank - 1]].concat();
    let spread =
        |each_point: Val<'b>| each_point.broadcast(&shape, &[0].into_iter().chain(2..rank).collect::<Vec<_>>());
    let is_vectorised = rank == 4 && image.device() == Device::Cpu;
    let sides: Vec<Side> =
        (2..rank).map(|dim| Side { extent: image.extent(dim), padding, align_corners, is_vectorised }).collect();
    // A point's coordinates run from the last side to the first.
    let corners = sides.iter().zip((0..rank as i64 - 2).rev()).fold(vec![Vec::new()], |corners, (side, which)| {
        let points = grid.slice(rank - 1, which, 1, 1).reshape(&grid.shape()[..rank - 1]);
        let taps = side.taps(points.to(grid.dtype().computed_as()), mode);
        corners.iter().flat_map(|corner: &Vec<Tap>| taps.iter().map(|&tap| [&corner[..], &[tap]].concat())).collect()
    });
    let term = |corner: &Vec<Tap<'b>>| {
        let is_inside = sides.iter().zip(corner).map(|(side, tap)| side.holds(tap.0)).reduce(|all, own| all & own)?;
        let outer = [0, 1].map(|dim| builder.iota(&shape, dim, image.device()));
        let inner = corner.iter().map(|tap| spread(is_inside.select(tap.0, 0.0).to(DType::I64)));
        let pixel = image.gather(&outer.into_iter().chain(inner).collect::<Vec<_>>(), true);
        let pixel = spread(is_inside).select(pixel.to(image.dtype().computed_as()), 0.0);
        let Some(weight) = corner.iter().filter_map(|tap| tap.1).reduce(|all, own| all * own) else {
            return Some(pixel);
        };
        // Scalar code skips such a corner, where vector code multiplies its zero by a weight that may be NaN.
        let skips = mode == BILINEAR && !is_vectorised;
        Some(pixel * spread(if skips { is_inside.select(weight, 0.0) } else { weight }))
    };
    Ok(corners.iter().filter_map(term).reduce(|sum, term| sum + term).unwrap_or(image).to(image.dtype()))
}
