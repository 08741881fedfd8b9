//! Depthwise convolutions and their gradients, as stencils: each channel has its own few weights, so memory bounds them.
//!
//! Every tap is a slice of a padded tensor. Fusion then joins what comes before and after, and the schedulers find the
//! reads that neighbouring points share.

use super::convolution::Window;
use super::movement::pad_along;
use super::prelude::*;
use super::slides::Slide;
use super::windows::framed;

/// Up to a window of 7 by 7. Beyond, arithmetic takes far longer than memory, and the library's tiles win.
const MAX_TAPS: i64 = 49;
/// Each sum of the weights' gradient takes a register in every lane.
const MAX_SUMS: i64 = 9;

pub(super) struct Depthwise<'b> {
    x: Val<'b>,
    weight: Val<'b>,
    slides: Vec<Slide>,
}

impl<'b> Depthwise<'b> {
    /// `None` if the convolution is of another kind, is one that eager refuses, or is better left to the library.
    pub fn new(x: Tensor<'b>, weight: Tensor<'b>, window: &Window) -> Option<Self> {
        let (builder, (own, theirs)) = (x.builder(), (x.ty(), weight.ty()));
        let fits = (3..=5).contains(&own.rank())
            && (own.dtype, own.device, own.rank()) == (theirs.dtype, theirs.device, theirs.rank())
            && own.dtype.is_float()
            && window.is_depthwise(x)
            && builder.equal(&theirs.shape[0], &own.shape[1])
            && builder.equal(&theirs.shape[1], &Expr::ONE);
        fits.then_some(())?;
        let slides = Slide::all(x, weight, window)?;
        let weight = weight
            .read()
            .reshape(&[own.shape[1].clone(), slides.iter().map(|slide| slide.taps).product::<i64>().into()]);
        // A pixel of three channels neither fills a CPU's vector nor divides it, so with a stride each tap is a gather.
        let has_rgb_pixels = x.layout().strides[1] == 1 && own.shape[1] == 3;
        let library_wins =
            has_rgb_pixels && own.device == Device::Cpu && slides.last()?.stride > 1 && !x.context.standalone;
        (weight.extent(1).as_const()? <= MAX_TAPS && !library_wins).then(|| Self { x: x.read(), weight, slides })
    }

    /// Whether `y` has the dtype, device and shape of the result.
    pub fn gives(&self, y: Val) -> bool {
        let shape = self.x.shape().into_iter().take(2).chain(self.slides.iter().map(|slide| slide.outputs.clone()));
        (y.dtype(), y.device(), y.rank()) == (self.x.dtype(), self.x.device(), self.x.rank())
            && shape.zip(y.shape()).all(|(own, theirs)| y.builder.equal(&own, &theirs))
    }

    /// Whether `bias` has one element for each channel.
    pub fn takes(&self, bias: Val) -> bool {
        (bias.dtype(), bias.device(), bias.rank()) == (self.x.dtype(), self.x.device(), 1)
            && bias.builder.equal(&bias.extent(0), &self.x.extent(1))
    }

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
            let weight = widened(self.weight).slice(1, tap, 1, 1).reshape(&[self.x.extent(1)]);
            widened(term).fma(weight.broadcast(&term.shape(), &[1]), sum)
        })
    }

    pub fn forward(&self, bias: Option<Val<'b>>) -> Val<'b> {
        let taps = self.taps(self.x, 0);
        let start = bias.map_or(widened(taps[0]).constant(0.0), |bias| widened(bias).broadcast(&taps[0].shape(), &[1]));
        self.weighted_sum(start, (0..).zip(taps)).to(self.x.dtype())
    }

    pub fn input_gradient(&self, grad: Val<'b>) -> Val<'b> {
        let padded = (2..).zip(&self.slides).fold(grad, |grad, (dim, slide)| {
            let margin = Expr::from(slide.margin());
            framed(grad, dim, [&margin, &(slide.phase_length() + &margin * 2), &(&margin * 2)], Scalar::Int(0))
        });
        self.phases(2, padded, vec![(0, padded)]).to(self.x.dtype())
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

    pub fn weight_gradient(&self, grad: Val<'b>) -> Val<'b> {
        let counts: Vec<i64> = self.slides.iter().map(|slide| slide.taps).collect();
        // The taps of the outer dimensions of a large window are rows of the reduction, and only the others are sums.
        let outer = if counts.iter().product::<i64>() > MAX_SUMS { counts.len() - 1 } else { 0 };
        let windows = Slide::all_windows(&self.slides[..outer], self.x);
        let (own, summed) = (Vec::from_iter(0..grad.rank()), Vec::from_iter((0..grad.rank()).filter(|&dim| dim != 1)));
        let of_tap = |tap: Val<'b>| {
            // In this form, a scheduler may add to the product without rounding it.
            let sum =
                widened(tap).fma(widened(grad).broadcast(&tap.shape(), &own), -0.0).reduce(Reduction::Sum, &summed);
            sum.to(self.x.dtype()).reshape(&[sum.shape(), vec![Expr::ONE]].concat())
        };
        let sums: Vec<Val> = self.taps(windows, outer).into_iter().map(of_tap).collect();
        let shape: Vec<Expr> =
            [self.x.extent(1), Expr::ONE].into_iter().chain(counts.into_iter().map(Expr::from)).collect();
        grad.builder.cat(&sums, outer + 1).reshape(&shape)
    }
}
