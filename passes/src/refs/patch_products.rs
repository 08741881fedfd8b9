//! A CPU's convolutions of small batches, and their gradients, as products of the weights and the *patches*: a matrix with
//! a row for each output pixel, and a column for each tap and channel.
//!
//! oneDNN copies the weights and their gradient in each call, and its tiles suit small images badly. That costs more than
//! writing out patches, as long as those stay in the cache.

use super::convolution::Window;
use super::overlaps::sum_taps_that_meet;
use super::prelude::*;
use super::single_taps::{as_result, dense, may_be_products, multiply, pixels, with_bias};
use super::slides::Slide;
use super::standalone::row_major;
use super::view;
use crate::plan::{MIN_CPU_SIDE, Served};

/// 32 MiB, which also bounds what the patches add to a step's peak.
const MAX_PATCH_ELEMENTS: i64 = 8 << 20;
/// Each copy that the patches make of an element must serve so many output channels.
const MIN_OUTPUTS_A_COPY: i64 = 4;
const MAX_PIXELS_AN_OUTPUT: i64 = 8;
/// Beside a library that is tuned for the CPU, patches pay only for so many output channels: forward, and for the
/// gradients of channels-last images, which oneDNN need not copy.
const MIN_TUNED_FORWARD_OUTPUTS: i64 = 512;
const MIN_TUNED_CHANNELS_LAST_OUTPUTS: i64 = 256;

pub(super) struct PatchProduct<'b> {
    images: Tensor<'b>,
    weights: Tensor<'b>,
    slides: Vec<Slide>,
    /// If not, the patches and the sums lie in memory as their transposes.
    is_channels_last: bool,
}

impl<'b> PatchProduct<'b> {
    pub fn new(images: Tensor<'b>, weights: Tensor<'b>, window: &Window) -> Option<Self> {
        let (shape, rank) = (weights.shape(), images.rank());
        let settings = window.stride.iter().chain(&window.padding).chain(&window.dilation);
        let is_static = images.shape().iter().chain(&shape).chain(settings).all(|size| size.as_const().is_some());
        (is_static && rank <= 5 && may_be_products(images, weights, window)).then_some(())?;
        let slides: Vec<Slide> =
            (2..rank).map(|dim| Slide::new(images, weights, window, dim).ok()).collect::<Option<_>>()?;
        let this = Self { images, weights, slides, is_channels_last: images.layout().strides[1] == 1 };
        let count = |shape: &[Expr]| Expr::product(shape).as_const();
        let (outputs, terms) = (count(&shape[..1])?, count(&shape[1..])?);
        let patches = count(&this.pixel_shape())?.checked_mul(terms)?;
        let suits = outputs.min(terms) >= MIN_CPU_SIDE
            && (1..=MAX_PATCH_ELEMENTS).contains(&patches)
            && patches / count(&images.shape())? <= outputs / MIN_OUTPUTS_A_COPY
            && (!this.has_tuned_rival() || !this.is_channels_last || outputs >= MIN_TUNED_CHANNELS_LAST_OUTPUTS);
        suits.then_some(this)
    }

    /// Whether the forward pass gains too. oneDNN's is fast but for its copy of the weights.
    pub fn gains_forward(&self) -> bool {
        let outputs = &self.weights.shape()[0];
        let has_few_pixels = (outputs * MAX_PIXELS_AN_OUTPUT - Expr::product(&self.pixel_shape())).is_non_negative();
        // Short rows that skip pixels are copied an element at a time.
        let copies_fast = self.is_channels_last || self.slides.last().is_some_and(|slide| slide.stride == 1);
        has_few_pixels
            && (!self.has_tuned_rival() || copies_fast && (outputs - MIN_TUNED_FORWARD_OUTPUTS).is_non_negative())
    }

    fn has_tuned_rival(&self) -> bool {
        self.images.context.cpu_products == Served::Lopsided
    }

    /// Whether `grad` has the type of the result.
    pub fn gives(&self, grad: Tensor) -> bool {
        let (ty, mut shape) = (grad.ty(), self.pixel_shape());
        shape.insert(1, self.weights.shape()[0].clone());
        (ty.dtype, ty.device) == (DType::F32, Device::Cpu) && ty.shape == shape
    }

    pub fn forward(&self, bias: Option<Val<'b>>) -> Result<Output<'b>> {
        let sums = self.by_pixel(self.patches()?, view::transpose(self.matrix()?, 0, 1)?)?;
        let sums = sums.reshape(&[&self.pixel_shape(), &self.weights.shape()[..1]].concat())?;
        with_bias(channels_first(sums)?, bias)
    }

    pub fn input_gradient(&self, grad: Tensor<'b>) -> Result<Output<'b>> {
        let (rank, terms) = (self.images.rank(), self.by_pixel(pixels(grad, self.is_channels_last)?, self.matrix()?)?);
        let terms = terms.reshape(&[self.pixel_shape(), self.term_shape()].concat())?.read();
        // The first dimension of taps that is left is always here.
        let taps = if self.is_channels_last { rank - 1 } else { rank };
        let sums = (1..).zip(&self.slides).fold(terms, |terms, (dim, slide)| {
            sum_taps_that_meet(terms, [dim, taps], slide, &self.images.shape()[dim + 1])
        });
        Ok(Output::Fresh(sums.permute(&Vec::from_iter([0, rank - 1].into_iter().chain(1..rank - 1)))))
    }

    pub fn weight_gradient(&self, grad: Tensor<'b>) -> Result<Output<'b>> {
        let sums = multiply(view::transpose(pixels(grad, self.is_channels_last)?, 0, 1)?, self.patches()?)?;
        let sums = sums.reshape(&[&self.weights.shape()[..1], &self.term_shape()].concat())?;
        Ok(as_result(if self.is_channels_last { channels_first(sums)? } else { sums }, 1))
    }

    /// What the rows of the patches are: images, and outputs along each dimension.
    fn pixel_shape(&self) -> Vec<Expr> {
        let outputs = self.slides.iter().map(|slide| slide.outputs.clone());
        [self.images.shape()[0].clone()].into_iter().chain(outputs).collect()
    }

    /// What their columns are: the taps along each dimension, with the channels after or before them.
    fn term_shape(&self) -> Vec<Expr> {
        let mut shape = self.weights.shape().split_off(1);
        shape.rotate_left(self.is_channels_last.into());
        shape
    }

    fn patches(&self) -> Result<Tensor<'b>> {
        let (rank, windows) = (self.images.rank(), Slide::all_windows(&self.slides, self.images.read()));
        let [pixels, terms] = [self.pixel_shape(), self.term_shape()].map(|shape| Expr::product(&shape));
        let (of_pixels, of_taps) = ([0].into_iter().chain(2..rank), rank..windows.rank());
        // In its own shape first, so that the kernel that writes it has an axis for each.
        let in_order = |order: Vec<usize>| row_major(self.images, windows.permute(&order));
        if self.is_channels_last {
            return in_order(of_pixels.chain(of_taps).chain([1]).collect()).reshape(&[pixels, terms]);
        }
        view::transpose(
            in_order([1].into_iter().chain(of_taps).chain(of_pixels).collect()).reshape(&[terms, pixels])?,
            0,
            1,
        )
    }

    /// The weights, with a row for each output channel.
    fn matrix(&self) -> Result<Tensor<'b>> {
        let (rank, shape) = (self.weights.rank() as i64, self.weights.shape());
        let order = if self.is_channels_last {
            [0].into_iter().chain(2..rank).chain([1]).collect()
        } else {
            (0..rank).collect()
        };
        dense(view::permute(self.weights, order)?).reshape(&[shape[0].clone(), Expr::product(&shape[1..])])
    }

    /// A product whose rows are pixels, which lies in memory as the images do.
    fn by_pixel(&self, left: Tensor<'b>, right: Tensor<'b>) -> Result<Tensor<'b>> {
        if self.is_channels_last {
            return multiply(left, right);
        }
        view::transpose(multiply(view::transpose(right, 0, 1)?, view::transpose(left, 0, 1)?)?, 0, 1)
    }
}

fn channels_first(x: Tensor) -> Result<Tensor> {
    let last = x.rank() as i64 - 1;
    view::permute(x, [0, last].into_iter().chain(1..last).collect())
}
