//! Sums over sliding windows, with weights of their own in each channel, and the gradients of those.
//!
//! Every tap is a slice of a padded tensor. Fusion then joins what comes before and after, and the schedulers find the
//! reads that neighbouring points share. Sums stay wide, for the caller to round.

use super::movement::pad_along;
use super::prelude::*;
use super::slides::Slide;
use super::windows::framed;

/// Each sum of the weights' gradient takes a register in every lane.
const MAX_SUMS: i64 = 9;

pub(super) struct Stencil<'b> {
    /// A row of taps for each channel.
    pub weight: Val<'b>,
    pub slides: Vec<Slide>,
}

impl<'b> Stencil<'b> {
    /// For each tap of the slides from `first` on, in row-major order, the element of `x` that it meets at every output.
    fn taps(&self, x: Val<'b>, first: usize) -> Vec<Val<'b>> {
        let padded = (2..)
            .zip(&self.slides)
            .skip(first)
            .fold(x, |x, (dim, slide)| pad_along(x, dim, &slide.padding.into(), &slide.padding.into(), Scalar::Int(0)));
        (2..).zip(&self.slides).skip(first).fold(vec![padded], |views, (dim, slide)| slide.taps_of_each(views, dim))
    }

    /// `start` plus each of `terms` times the weight of its tap.
    fn weighted_sum(&self, start: Val<'b>, terms: impl IntoIterator<Item = (i64, Val<'b>)>) -> Val<'b> {
        terms.into_iter().fold(start, |sum, (tap, term)| {
            let weight = widened(self.weight).slice(1, tap, 1, 1).reshape(&[self.weight.extent(0)]);
            widened(term).fma(weight.broadcast(&term.shape(), &[1]), sum)
        })
    }

    pub fn forward(&self, x: Val<'b>, bias: Option<Val<'b>>) -> Val<'b> {
        let taps = self.taps(x, 0);
        let start = bias.map_or(widened(taps[0]).constant(0.0), |bias| widened(bias).broadcast(&taps[0].shape(), &[1]));
        self.weighted_sum(start, (0..).zip(taps))
    }

    pub fn input_gradient(&self, grad: Val<'b>) -> Val<'b> {
        let padded = (2..).zip(&self.slides).fold(grad, |grad, (dim, slide)| {
            let margin = Expr::from(slide.margin());
            framed(grad, dim, [&margin, &(slide.phase_length() + &margin * 2), &(&margin * 2)], Scalar::Int(0))
        });
        self.phases(2, padded, vec![(0, padded)])
    }

    /// The input's gradient, from the `views` of the result's that each tap meets along the dimensions before `dim`.
    /// The inputs that are a stride apart meet the same taps. `like` has the shape of the views.
    fn phases(&self, dim: usize, like: Val<'b>, views: Vec<(i64, Val<'b>)>) -> Val<'b> {
        let Some(slide) = self.slides.get(dim - 2) else {
            return self.weighted_sum(widened(like).constant(0.0), views);
        };
        let shifted = |view: Val<'b>, by: i64| view.slice(dim, slide.margin() + by, slide.phase_length(), 1);
        let phase = |phase: i64| {
            let distances = (0..slide.taps).map(|tap| (tap, phase + slide.padding - tap * slide.dilation));
            let met = distances.filter(|(_, distance)| distance % slide.stride == 0);
            let of_view = |&(outer, view): &(i64, Val<'b>)| {
                met.clone()
                    .map(move |(tap, distance)| (outer * slide.taps + tap, shifted(view, distance / slide.stride)))
            };
            self.phases(dim + 1, shifted(like, 0), views.iter().flat_map(of_view).collect())
        };
        let phases: Vec<Val> = (0..slide.stride).map(phase).collect();
        let (mut apart, mut together) = (phases[0].shape(), phases[0].shape());
        apart.insert(dim + 1, Expr::ONE);
        together[dim] = &together[dim] * slide.stride;
        let parts: Vec<Val> = phases.iter().map(|phase| phase.reshape(&apart)).collect();
        like.builder.cat(&parts, dim + 1).reshape(&together).slice(dim, 0, &slide.inputs, 1)
    }

    /// With the taps of each channel in row-major order, and the dtype of the weights.
    pub fn weight_gradient(&self, x: Val<'b>, grad: Val<'b>) -> Val<'b> {
        let counts: Vec<i64> = self.slides.iter().map(|slide| slide.taps).collect();
        // The taps of the outer dimensions of a large window are rows of the reduction, and only the others are sums.
        let outer = if counts.iter().product::<i64>() > MAX_SUMS { counts.len() - 1 } else { 0 };
        let windows = Slide::all_windows(&self.slides[..outer], x);
        let (own, summed) = (Vec::from_iter(0..grad.rank()), Vec::from_iter((0..grad.rank()).filter(|&dim| dim != 1)));
        let of_tap = |tap: Val<'b>| {
            // In this form, a scheduler may add to the product without rounding it.
            let sum =
                widened(tap).fma(widened(grad).broadcast(&tap.shape(), &own), -0.0).reduce(Reduction::Sum, &summed);
            sum.to(self.weight.dtype()).reshape(&[sum.shape(), vec![Expr::ONE]].concat())
        };
        let sums: Vec<Val> = self.taps(windows, outer).into_iter().map(of_tap).collect();
        grad.builder.cat(&sums, outer + 1)
    }
}
