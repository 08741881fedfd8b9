//! A GPU's convolutions of few input channels, as a network's first is, generated as short sums of products.
//!
//! They leave tensor cores nearly empty, and their results are far larger than their inputs. Generated, they also take the
//! ops after them along. A few taps are written out, so that neighbouring outputs can share their reads. The channels and
//! the other taps are the terms of a sum.

use super::convolution::Window;
use super::movement::pad_along;
use super::prelude::*;
use super::slides::Slide;

const MAX_CHANNELS: i64 = 8;
/// The products for each output, in 32 bits and in 16. Beyond, the library's tensor cores win.
const MAX_PRODUCTS: [i64; 2] = [150, 81];
/// A thread takes several output channels, or it would have too little to do with each read.
const CHANNELS_TOGETHER: i64 = 4;
/// For fewer outputs, copying the weights takes longer than the library does.
const MIN_OUTPUTS: i64 = 1 << 16;
/// The taps that are written out.
const MAX_WRITTEN_OUT: i64 = 15;

pub(super) struct FewChannels<'b> {
    x: Tensor<'b>,
    weight: Val<'b>,
    slides: Vec<Slide>,
}

impl<'b> FewChannels<'b> {
    /// `None` if the convolution is of another kind, is one that eager refuses, or is better left to the library.
    pub fn new(x: Tensor<'b>, weight: Tensor<'b>, window: &Window) -> Option<Self> {
        let (builder, context, own, theirs) = (x.builder(), x.context, x.ty(), weight.ty());
        let fits = context.convolutions.is_cudnn(own.device)
            && (3..=5).contains(&own.rank())
            && (own.dtype, own.device, own.rank()) == (theirs.dtype, theirs.device, theirs.rank())
            && own.dtype.computed_as() == DType::F32
            && !window.transposed
            && window.groups == 1;
        fits.then_some(())?;
        let sizes: Vec<i64> = theirs.shape.iter().map(Expr::as_const).collect::<Option<_>>()?;
        let products = sizes[1..].iter().try_fold(1_i64, |product, &size| product.checked_mul(size))?;
        let suits = sizes[0] > CHANNELS_TOGETHER
            && sizes[0] % CHANNELS_TOGETHER == 0
            && (1..=MAX_CHANNELS).contains(&sizes[1])
            && products <= MAX_PRODUCTS[usize::from(own.dtype != DType::F32)]
            && builder.equal(&own.shape[1], &theirs.shape[1]);
        let convolution = Self { x, weight: weight.read(), slides: suits.then(|| Slide::all(x, weight, window))?? };
        let written_out: i64 = convolution.written_out().iter().map(|&dim| sizes[dim]).product();
        // A loop over single products would share nothing.
        (written_out > 1 || products <= MAX_CHANNELS).then_some(())?;
        builder.at_most(&MIN_OUTPUTS.into(), &Expr::product(&convolution.shape())).then_some(convolution)
    }

    pub fn shape(&self) -> Vec<Expr> {
        let sides = self.slides.iter().map(|slide| slide.outputs.clone());
        [self.x.shape()[0].clone(), self.weight.extent(0)].into_iter().chain(sides).collect()
    }

    pub fn forward(&self) -> Val<'b> {
        let (rank, written_out) = (self.x.rank(), self.written_out());
        let (mut images, mut looped) = (self.padded(), Vec::new());
        for (dim, slide) in (2..).zip(&self.slides).filter(|(dim, _)| !written_out.contains(dim)) {
            let inside = Slide { inputs: images.extent(dim), outputs: slide.outputs.clone(), padding: 0, ..*slide };
            images = inside.windows().taps_of(images, dim, Scalar::Int(0));
            looped.push(dim);
        }
        let taps = written_out.iter().fold(vec![images], |views, &dim| self.slides[dim - 2].taps_of_each(views, dim));

        // A term has the output's dimensions, then the input's channel and the taps that are not written out.
        let summed = Vec::from_iter([1].into_iter().chain(looped));
        let lengths = Vec::from_iter(summed.iter().map(|&dim| self.weight.extent(dim)));
        let (shape, sums) = ([self.shape(), lengths.clone()].concat(), Vec::from_iter(rank..rank + summed.len()));
        let channels_after: Vec<usize> =
            [0].into_iter().chain(2..rank).chain([1]).chain(rank..taps[0].rank()).collect();
        let but_channels = Vec::from_iter((0..shape.len()).filter(|&dim| dim != 1));

        // The weights of neighbouring output channels lie together.
        let weights = widened(self.weight).permute(&[&summed[..], &written_out, &[0]].concat());
        let weights = weights.reshape(&[Expr::product(&lengths), (taps.len() as i64).into(), self.weight.extent(0)]);
        let weights = weights.materialize(&Layout::contiguous(&weights.shape()).strides).permute(&[2, 0, 1]);
        // In this form, a scheduler may go on from the sum of the terms before.
        let start = self.x.builder().constant(-0.0, TensorType::new(DType::F32, shape.clone(), self.weight.device()));
        let term = (0..).zip(taps).fold(start, |sum, (tap, image)| {
            let weight = weights.slice(2, tap, 1, 1).reshape(&[&[self.weight.extent(0)], &lengths[..]].concat());
            let weight = weight.broadcast(&shape, &[&[1], &sums[..]].concat());
            let image = widened(image).permute(&channels_after).broadcast(&shape, &but_channels);
            image.fma(weight, sum)
        });
        term.reduce(Reduction::Sum, &sums).to(self.weight.dtype())
    }

    /// The dimensions whose taps are written out: the last two if those are few, or else the rows.
    fn written_out(&self) -> Vec<usize> {
        let (rank, mut taps) = (self.x.rank(), 1);
        let fits = |&dim: &usize| {
            let is_few = taps * self.slides[dim - 2].taps <= MAX_WRITTEN_OUT;
            taps *= if is_few { self.slides[dim - 2].taps } else { 1 };
            is_few
        };
        ((rank - 2).max(2)..rank).filter(fits).collect()
    }

    /// The images in row-major memory, so that no read needs a guard. They are small beside the result.
    fn padded(&self) -> Val<'b> {
        if self.slides.iter().all(|slide| slide.padding == 0) && self.x.layout().strides.last() == Some(&Expr::ONE) {
            return self.x.in_memory();
        }
        let padded = (2..).zip(&self.slides).fold(self.x.read(), |x, (dim, slide)| {
            pad_along(x, dim, &slide.padding.into(), &slide.padding.into(), Scalar::Int(0))
        });
        padded.materialize(&Layout::contiguous(&padded.shape()).strides)
    }
}
