//! Convolutions of one tap, and their gradients, as the matrix products that they are.
//!
//! That pays on a CPU whose products the runtime takes: oneDNN copies the weights in each call, and row-major images too.

use super::convolution::{Window, declared_result};
use super::indexing::{positions, take_along};
use super::library::{contract, product_type};
use super::prelude::*;
use super::standalone::row_major;
use super::view;
use crate::eager::layout;
use crate::plan::{MIN_CPU_SIDE, Served};

pub(super) struct SingleTap<'b> {
    /// At the pixels that the taps meet.
    images: Tensor<'b>,
    /// A row for each output channel.
    weights: Tensor<'b>,
    strides: Vec<i64>,
    is_channels_last: bool,
}

impl<'b> SingleTap<'b> {
    pub fn new(x: Tensor<'b>, weight: Tensor<'b>, window: &Window) -> Option<Self> {
        may_be_products(x, weight, window).then_some(())?;
        let (shape, rank) = (weight.shape(), x.rank());
        let stride = |dim: usize| window.stride.get(dim.min(window.stride.len().max(1) - 1))?.as_const();
        let strides: Vec<i64> = (0..rank - 2).map(stride).collect::<Option<_>>()?;
        let suits = strides.iter().all(|&stride| stride > 0)
            && window.padding.iter().all(|padding| *padding == 0)
            && shape[2..].iter().all(|taps| *taps == 1)
            && shape[..2].iter().all(|channels| channels.as_const() >= Some(MIN_CPU_SIDE));
        suits.then_some(())?;
        let strided = |x, (dim, &stride): (i64, &i64)| view::slice(x, dim, None, None, stride.into());
        let images = (2..).zip(&strides).try_fold(x, strided).ok()?;
        Some(Self {
            images,
            weights: weight.reshape(&shape[..2]).ok()?,
            strides,
            is_channels_last: x.layout().strides[1] == 1,
        })
    }

    /// Whether `grad` has the type of the result.
    pub fn gives(&self, grad: Tensor) -> bool {
        let (ty, mut shape) = (grad.ty(), self.images.shape());
        shape[1] = self.weights.shape()[0].clone();
        (ty.dtype, ty.device) == (DType::F32, Device::Cpu) && ty.shape == shape
    }

    pub fn forward(&self, bias: Option<Val<'b>>) -> Result<Output<'b>> {
        with_bias(self.mix(self.weights, self.images)?, bias)
    }

    /// Of an input of this `shape`.
    pub fn input_gradient(&self, grad: Tensor<'b>, shape: &[Expr]) -> Result<Output<'b>> {
        let met = self.mix(view::transpose(self.weights, 0, 1)?, grad)?;
        if self.strides.iter().all(|&stride| stride == 1) {
            return Ok(as_result(met, 0));
        }
        let spread = |met: Val<'b>, (dim, &stride): (usize, &i64)| {
            let at = positions(met, shape[dim].clone());
            let taken = take_along(met, dim, at / stride, true);
            (at % stride).eq(0).broadcast(&taken.shape(), &[dim]).select(taken, 0.0)
        };
        Ok(Output::Fresh((2..).zip(&self.strides).fold(met.read(), spread)))
    }

    pub fn weight_gradient(&self, grad: Tensor<'b>) -> Result<Output<'b>> {
        let [grad, images] = [grad, self.images].map(|images| pixels(images, self.is_channels_last));
        let sums = multiply(view::transpose(grad?, 0, 1)?, images?)?;
        let shape = [sums.shape(), vec![Expr::ONE; self.strides.len()]].concat();
        Ok(as_result(sums.reshape(&shape)?, 1))
    }

    /// `images` with each pixel's channels multiplied by `matrix`.
    fn mix(&self, matrix: Tensor<'b>, images: Tensor<'b>) -> Result<Tensor<'b>> {
        let (mut shape, last) = (images.shape(), images.rank() as i64 - 1);
        let channels = std::mem::replace(&mut shape[1], matrix.shape()[0].clone());
        if self.is_channels_last {
            shape[1..].rotate_left(1);
            let sums = multiply(pixels(images, true)?, view::transpose(matrix, 0, 1)?)?.reshape(&shape)?;
            return view::permute(sums, [0, last].into_iter().chain(1..last).collect());
        }
        // Each image's product would read the matrix again, which may cost more than copying all the pixels in and out.
        let copied = Expr::product(&shape[2..]) * (&channels + &shape[1]);
        if shape[0] != 1 && (&channels * &shape[1] - copied * 2).is_non_negative() {
            shape.swap(0, 1);
            let sums = multiply(matrix, view::transpose(pixels(images, false)?, 0, 1)?)?;
            return view::transpose(sums.reshape(&shape)?, 0, 1);
        }
        let planes = dense(images).reshape(&[shape[0].clone(), channels, Expr::product(&shape[2..])])?;
        multiply(matrix.expand(&[&shape[..1], &matrix.shape()].concat())?, planes)?.reshape(&shape)
    }
}

/// Whether the runtime's products could do a convolution: a plain one, of a CPU's `f32` images that are not empty.
pub(super) fn may_be_products(x: Tensor, weight: Tensor, window: &Window) -> bool {
    let is_plain = |own: Tensor| (own.ty().dtype, own.ty().device, own.rank()) == (DType::F32, Device::Cpu, x.rank());
    (x.context.cpu_products != Served::None && x.rank() > 2 && is_plain(x) && is_plain(weight))
        && (!window.transposed && window.groups == 1 && x.shape()[1] == weight.shape()[1])
        && x.shape().iter().all(|extent| (extent - 1).is_non_negative())
}

/// A matrix with a row for each pixel of all the `images`. It is row-major for channels-last ones, and else column-major.
pub(super) fn pixels(images: Tensor, is_channels_last: bool) -> Result<Tensor> {
    let (shape, others) = (images.shape(), [0].into_iter().chain(2..images.rank() as i64));
    let (channels, pixels) = (shape[1].clone(), &shape[0] * Expr::product(&shape[2..]));
    if is_channels_last {
        return dense(view::permute(images, others.chain([1]).collect())?).reshape(&[pixels, channels]);
    }
    let planes = dense(view::permute(images, [1].into_iter().chain(others).collect())?);
    view::transpose(planes.reshape(&[channels, pixels])?, 0, 1)
}

/// The result of a convolution, given a view of its product as images.
pub(super) fn with_bias<'b>(sums: Tensor<'b>, bias: Option<Val<'b>>) -> Result<Output<'b>> {
    let Some(bias) = bias else { return Ok(as_result(sums, 0)) };
    let fits = (bias.dtype(), bias.device()) == (DType::F32, Device::Cpu) && bias.shape() == sums.shape()[1..2];
    sums.context.leave_to_eager_if(!fits, "eager refuses this bias")?;
    Ok(Output::Fresh(sums.read() + bias.broadcast(&sums.shape(), &[1])))
}

/// `x`, or a copy if it is not row-major.
pub(super) fn dense(x: Tensor) -> Tensor {
    if layout::is_dense_in(x.builder(), &x.ty(), &Vec::from_iter(0..x.rank())) { x } else { row_major(x, x.read()) }
}

pub(super) fn multiply<'b>(left: Tensor<'b>, right: Tensor<'b>) -> Result<Tensor<'b>> {
    Ok(contract(&[left, right], [None, None], product_type(left, right)?))
}

/// A view of a product as the result at `position`. It needs no copy if it lies as eager's does.
pub(super) fn as_result(sums: Tensor, position: usize) -> Output {
    let declared =
        declared_result(sums.context, position).and_then(|ty| ty.layout).filter(|own| own.strides.len() == sums.rank());
    Output::New(declared.map_or(sums, |layout| sums.with_idle_strides(&layout.strides)))
}
