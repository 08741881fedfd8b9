//! Convolutions. Depthwise ones are generated, and on a GPU those of [few channels](FewChannels). Of the others the library
//! keeps the sums of products, and on a GPU the bias and its gradient are generated.
//!
//! There eager rounds the convolution and then adds the bias in a pass of its own, which can join the next kernel. The
//! CPU's library adds it to sums that it still holds, at no cost and with one rounding, so those calls stay whole,
//! unless they are plain products: see [`SingleTap`] and [`PatchProduct`]. A saved program has no library, and goes to [`patches`].

use primfuse_dialects::{Attr, Call, Type};

use super::depthwise::Depthwise;
use super::few_channels::FewChannels;
use super::patch_products::PatchProduct;
use super::patches;
use super::prelude::*;
use super::single_taps::SingleTap;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups) =>
            |x, weight, bias, stride, padding, dilation, transposed, output_padding, groups| {
                convolution(x, weight, bias, &Window { stride, padding, dilation, transposed, output_padding, groups })
            };
        convolution_backward(
            grad_output, input, weight, bias_sizes, stride, padding, dilation, transposed, output_padding, groups,
            output_mask
        ) => |grad, x, weight, _: Ignored, stride, padding, dilation, transposed, output_padding, groups, mask| {
            let window = Window { stride, padding, dilation, transposed, output_padding, groups };
            convolution_backward(grad, x, weight, &window, mask)
        };
    }
}

/// How the weights move over the input. Each list has one number for each spatial dimension, or one for all.
pub(super) struct Window {
    pub stride: Vec<Expr>,
    pub padding: Vec<Expr>,
    pub dilation: Vec<Expr>,
    pub transposed: bool,
    pub output_padding: Vec<Expr>,
    pub groups: Expr,
}

impl Window {
    /// Whether each channel of `x` is a group of its own.
    pub fn is_depthwise(&self, x: Tensor) -> bool {
        let builder = x.builder();
        !self.transposed && x.rank() > 2 && self.groups != 1 && builder.equal(&self.groups, &x.shape()[1])
    }

    fn arguments(&self) -> [Attr; 6] {
        let list = |sizes: &[Expr]| Attr::List(sizes.iter().cloned().map(Attr::Int).collect());
        let (transposed, groups) = (Attr::Bool(self.transposed), Attr::Int(self.groups.clone()));
        [list(&self.stride), list(&self.padding), list(&self.dilation), transposed, list(&self.output_padding), groups]
    }
}

fn convolution<'b>(x: Tensor<'b>, weight: Tensor<'b>, bias: Option<Val<'b>>, window: &Window) -> Result<Output<'b>> {
    let is_generated = |own: &Depthwise| bias.is_none_or(|bias| own.takes(bias)) && !own.is_slower_forward(x);
    if let Some(depthwise) = Depthwise::new(x, weight, window).filter(is_generated) {
        return Ok(Output::Fresh(depthwise.forward(bias)));
    }
    if let Some(few) = FewChannels::new(x, weight, window) {
        return with_bias(few.forward(), bias);
    }
    if x.context.standalone {
        return patches::convolve(x, weight, bias, window).map(Output::Fresh);
    }
    if let Some(single_tap) = SingleTap::new(x, weight, window) {
        return single_tap.forward(bias);
    }
    if let Some(product) = PatchProduct::new(x, weight, window).filter(PatchProduct::gains_forward) {
        return product.forward(bias);
    }
    check_runs_in_cudnn(&[x, weight])?;
    let bias = bias.ok_or_else(left_to_library)?;
    // PyTorch has a kernel of its own for the remaining ones, which adds the bias before it rounds.
    if window.is_depthwise(x) {
        return Err(left_to_library());
    }
    let ty = declared_result(x.context, 0).filter(|ty| ty.rank() == x.rank()).ok_or_else(left_to_library)?;
    let args = [Attr::Operand(0), Attr::Operand(1), Attr::None].into_iter().chain(window.arguments());
    let call = Call::new("aten.convolution.default", args.collect(), Vec::new());
    with_bias(x.builder().op(call, &[x.in_memory(), weight.in_memory()], ty), Some(bias))
}

/// The rounded `sums`, with the bias added as eager does on a GPU.
fn with_bias<'b>(sums: Val<'b>, bias: Option<Val<'b>>) -> Result<Output<'b>> {
    let Some(bias) = bias else { return Ok(Output::Fresh(sums)) };
    let fits = (bias.dtype(), bias.device(), bias.rank()) == (sums.dtype(), sums.device(), 1)
        && sums.builder.equal(&bias.extent(0), &sums.extent(1));
    if !fits {
        return Err(Error::unsupported("eager refuses this bias"));
    }
    Ok(Output::Fresh((widened(sums) + widened(bias).broadcast(&sums.shape(), &[1])).to(sums.dtype())))
}

fn convolution_backward<'b>(
    grad: Tensor<'b>,
    x: Tensor<'b>,
    weight: Tensor<'b>,
    window: &Window,
    mask: Vec<bool>,
) -> Result<[Output<'b>; 3]> {
    if let (Some(depthwise), &[of_input, of_weight, of_bias]) =
        (Depthwise::new(x, weight, window).filter(|own| own.gives(grad.read())), &mask[..])
    {
        let gradients = [
            of_input.then(|| depthwise.input_gradient(grad.read())),
            of_weight.then(|| depthwise.weight_gradient(grad.read())),
            of_bias.then(|| bias_gradient(grad.read())),
        ];
        return Ok(gradients.map(|gradient| gradient.map_or(Output::Absent, Output::Fresh)));
    }
    if let (Some(single_tap), &[of_input, of_weight, of_bias]) =
        (SingleTap::new(x, weight, window).filter(|own| own.gives(grad)), &mask[..])
    {
        return Ok([
            if of_input { single_tap.input_gradient(grad, &x.shape())? } else { Output::Absent },
            if of_weight { single_tap.weight_gradient(grad)? } else { Output::Absent },
            if of_bias { Output::Fresh(bias_gradient(grad.read())) } else { Output::Absent },
        ]);
    }
    if let (Some(product), &[of_input, of_weight, of_bias]) =
        (PatchProduct::new(x, weight, window).filter(|own| own.gives(grad)), &mask[..])
    {
        return Ok([
            if of_input { product.input_gradient(grad)? } else { Output::Absent },
            if of_weight { product.weight_gradient(grad)? } else { Output::Absent },
            if of_bias { Output::Fresh(bias_gradient(grad.read())) } else { Output::Absent },
        ]);
    }
    check_runs_in_cudnn(&[grad, x, weight])?;
    let (context, &[of_input, of_weight, true]) = (x.context, &mask[..]) else { return Err(left_to_library()) };
    let result_type = |position: usize| match mask[position] {
        true => declared_result(context, position).map(Type::from).ok_or_else(left_to_library),
        false => Ok(Type::Object),
    };
    let types = vec![result_type(0)?, result_type(1)?, Type::Object];
    let mut gradients = [Output::Absent; 3];
    if of_input || of_weight {
        let mask = Attr::List([of_input, of_weight, false].map(Attr::Bool).into());
        let args = (0..3).map(Attr::Operand).chain([Attr::None]).chain(window.arguments()).chain([mask]);
        let call = Call::new("aten.convolution_backward.default", args.collect(), Vec::new());
        let results = context.builder.op_with(call, &[grad, x, weight].map(Tensor::in_memory), types, Vec::new());
        for (gradient, result) in gradients.iter_mut().zip(results).filter(|(_, result)| result.ty() != Type::Object) {
            *gradient = Output::New(context.stored(result));
        }
    }
    gradients[2] = Output::Fresh(bias_gradient(grad.read()));
    Ok(gradients)
}

fn bias_gradient(grad: Val) -> Val {
    let all_but_channels: Vec<usize> = (0..grad.rank()).filter(|&dim| dim != 1).collect();
    widened(grad).reduce(Reduction::Sum, &all_but_channels).to(grad.dtype())
}

fn left_to_library() -> Error {
    Error::unsupported("it is the library's work")
}

/// Fails unless cuDNN will run the call, over batches of floats that are not empty.
fn check_runs_in_cudnn(operands: &[Tensor]) -> Result<()> {
    let (context, first) = (operands[0].context, operands[0].ty());
    let is_alike = |operand: &Tensor| {
        let ty = operand.ty();
        (ty.dtype, ty.device, ty.rank()) == (first.dtype, first.device, first.rank())
            && !context.builder.equal(&ty.numel(), &Expr::ZERO)
    };
    let is_usual = context.convolutions.is_cudnn(first.device) && first.dtype.is_float() && first.rank() > 2;
    if !context.standalone && is_usual && operands.iter().all(is_alike) { Ok(()) } else { Err(left_to_library()) }
}

/// The type that the program states for a result of the library. Its strides are checked when the call returns.
pub(super) fn declared_result(context: &Context, position: usize) -> Option<TensorType> {
    let ty = context.declared_types.borrow().get(position)?.as_tensor()?.clone();
    Some(if ty.layout.is_some() { (*ty).clone() } else { ty.contiguous() })
}
