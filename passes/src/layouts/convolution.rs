//! A call of the library's convolution or of its gradients, and the copies that the library makes around it.

use primfuse_dialects::{Attr, Call, DType, Device, Expr, Function, Layout, Op, OpKind, Sizes, TensorType, Value};

use crate::ConvolutionLibrary;

/// The bytes of channels that the fast kernels load at once. The library pads a copy of an image with other counts.
const ALIGNMENT: i64 = 16;
/// With fewer channels or multiplications, cuDNN may keep all of `f32`'s precision for row-major images alone.
const FEWEST_TF32_CHANNELS: i64 = 32;
const FEWEST_TF32_MULTIPLICATIONS: f64 = (1 << 28) as f64;
/// On a CPU, a smaller result does not repay the launches that convert it, and one of fewer channels comes no faster.
const FEWEST_CPU_ELEMENTS: i64 = 1 << 16;
const FEWEST_CPU_CHANNELS: i64 = 8;
/// How many times as long as a generated kernel oneDNN takes to convert an image.
const CPU_LIBRARY_SLOWNESS: f64 = 2.0;

/// The stride, padding, dilation and output padding: where each lies in the window's arguments, and its idle value.
const WINDOW_LISTS: [(usize, i64); 4] = [(0, 1), (1, 0), (2, 1), (4, 0)];
const TRANSPOSED: usize = 3;
const GROUPS: usize = 5;

pub(super) struct Convolution<'f> {
    function: &'f Function,
    call: &'f Call,
    /// The first operands: a gradient if this is a backward call, the input, and the weights.
    pub operands: &'f [Value],
    /// The results that have the operands' rank.
    pub results: Vec<Value>,
}

impl<'f> Convolution<'f> {
    pub fn of(function: &'f Function, op: &'f Op) -> Option<Self> {
        let OpKind::Aten(call) = &op.kind else { return None };
        let (count, arguments) = match call.name.strip_suffix(".default").unwrap_or(&call.name) {
            "aten.convolution" => (2, 9),
            "aten.convolution_backward" => (3, 11),
            _ => return None,
        };
        let is_plain = call.args.len() == arguments
            && call.keywords.is_empty()
            && call.effects.is_none()
            && (0..count).all(|position| call.args[position] == Attr::Operand(position));
        let operands = op.operands.get(..count).filter(|_| is_plain)?;
        let first = function.ty(operands[0]).as_tensor().filter(|ty| (3..=5).contains(&ty.rank()))?;
        let is_alike = |value: &Value| {
            function.ty(*value).as_tensor().is_some_and(|ty| {
                (ty.dtype, ty.device, ty.rank()) == (first.dtype, first.device, first.rank()) && ty.layout.is_some()
            })
        };
        let results: Vec<Value> = op.results.iter().take(count - 1).copied().filter(is_alike).collect();
        let this = Self { function, call, operands, results };
        let has_lists = WINDOW_LISTS.iter().all(|(at, _)| matches!(this.window()[*at], Attr::List(_)));
        (has_lists && operands.iter().all(is_alike) && !this.results.is_empty()).then_some(this)
    }

    /// Its operands and results, with their types.
    pub fn tensors(&self) -> impl Iterator<Item = (Value, &'f TensorType)> {
        let values = self.operands.iter().chain(&self.results);
        values.filter_map(|&value| Some((value, &**self.function.ty(value).as_tensor()?)))
    }

    /// Whether the library is at least as fast and as accurate on channels-last.
    pub fn suits_channels_last(&self, library: ConvolutionLibrary, rounded: &[Vec<i64>]) -> bool {
        let (weights, sizes) = (self.weights(), &self.function.sizes);
        if is_one_dnn(library, weights) {
            return self.enlarges_images();
        }
        let channels = [0, 1].map(|dim| sizes.hint(&weights.shape[dim]));
        let is_depthwise = self.groups() > 1 && channels[1] == 1;
        let takes_tf32 = || {
            let pixels = |(_, ty): (Value, &TensorType)| sizes.hint(&(&ty.shape[0] * Expr::product(&ty.shape[2..])));
            let images = self.tensors().enumerate().filter(|(at, _)| *at != self.operands.len() - 1).take(2);
            let fewest_pixels = images.map(|(_, image)| pixels(image)).min().unwrap_or(0);
            let multiplications = fewest_pixels as f64 * sizes.hint(&weights.numel()) as f64;
            let was_seen_to_round = || self.numbers().is_some_and(|own| rounded.contains(&own));
            library.allows_tf32
                && self.groups() == 1
                && multiplications >= FEWEST_TF32_MULTIPLICATIONS
                && (!is_tf32_in_doubt(channels, multiplications) || was_seen_to_round())
        };
        library.is_cudnn(weights.device)
            && !is_depthwise
            && self.tensors().all(|(_, ty)| sizes.hint(&ty.numel()) > 0)
            && (weights.dtype.is_half() || weights.dtype == DType::F32 && takes_tf32())
    }

    /// The shapes of the operands and then the numbers of the window, if all are constant.
    fn numbers(&self) -> Option<Vec<i64>> {
        let shapes = self.tensors().take(self.operands.len()).flat_map(|(_, ty)| ty.shape.iter().map(Expr::as_const));
        let items = |attr: &'f Attr| if let Attr::List(items) = attr { &items[..] } else { std::slice::from_ref(attr) };
        shapes.chain(self.window().iter().flat_map(items).map(|item| Some(item.as_scalar()?.as_i64()))).collect()
    }

    /// Whether it is a forward, transposed and strided convolution of a batch of `f32` images, with one group.
    fn enlarges_images(&self) -> bool {
        let (weights, sizes) = (self.weights(), &self.function.sizes);
        let is_large = |(_, ty): (Value, &TensorType)| sizes.hint(&ty.numel()) >= FEWEST_CPU_ELEMENTS;
        (self.operands.len(), weights.dtype, weights.rank(), self.groups()) == (2, DType::F32, 4, 1)
            && self.window()[TRANSPOSED] == Attr::Bool(true)
            && !self.has_unit_strides()
            && sizes.hint(&weights.shape[1]) >= FEWEST_CPU_CHANNELS
            && self.tensors().last().is_some_and(is_large)
    }

    fn has_unit_strides(&self) -> bool {
        matches!(&self.window()[0], Attr::List(strides) if strides.iter().all(|size| *size == Attr::Int(Expr::ONE)))
    }

    /// The bytes that the library reads and writes to convert the tensors, as they are laid out now.
    pub fn bytes_converted(&self, library: ConvolutionLibrary) -> f64 {
        let sizes = &self.function.sizes;
        // oneDNN rearranges the weights from either layout.
        if is_one_dnn(library, self.weights()) {
            let images =
                self.tensors().filter(|(value, ty)| *value != self.operands[1] && !is_channels_last(sizes, ty));
            return images.map(|(_, ty)| 2.0 * CPU_LIBRARY_SLOWNESS * bytes(sizes, ty)).sum();
        }
        // One channels-last operand makes PyTorch convert the others. It takes no notice of that in one dimension.
        let decides =
            |(_, ty): (Value, &TensorType)| ty.rank() > 3 && is_channels_last(sizes, ty) && !is_flat(sizes, ty);
        let is_begun = self.tensors().take(self.operands.len()).skip(self.operands.len() - 2).any(decides);
        // The library has kernels that take row-major images as they are, for groups and for a plain matrix product.
        let is_product = self.weights().shape[2..].iter().all(|extent| *extent == 1)
            && self.has_unit_strides()
            && self.window()[TRANSPOSED] == Attr::Bool(false);
        let is_converted = |ty: &TensorType| {
            let is_aligned = sizes.hint(&ty.shape[1]).saturating_mul(ty.dtype.size() as i64) % ALIGNMENT == 0;
            !is_channels_last(sizes, ty) && (is_begun || is_aligned && !is_product && self.groups() == 1)
        };
        // A gradient is converted anew for each result.
        let times = |position: usize| if position == 0 { self.results.len() } else { 1 } as f64;
        let converted = self.tensors().enumerate().filter(|(_, (_, ty))| is_converted(ty));
        converted.map(|(position, (_, ty))| 2.0 * bytes(sizes, ty) * times(position)).sum()
    }

    /// The call for operands with one more spatial dimension, of extent 1, before the others.
    pub fn with_added_dimension(&self) -> Call {
        let mut call = self.call.clone();
        for (position, idle) in WINDOW_LISTS {
            if let Attr::List(sizes) = &mut call.args[self.operands.len() + 1 + position] {
                sizes.insert(0, Attr::Int(idle.into()));
            }
        }
        call
    }

    fn window(&self) -> &'f [Attr] {
        &self.call.args[self.operands.len() + 1..]
    }

    fn weights(&self) -> &'f TensorType {
        self.tensors().nth(self.operands.len() - 1).expect("the operands are tensors").1
    }

    fn groups(&self) -> i64 {
        if let Attr::Int(groups) = &self.window()[GROUPS] { self.function.sizes.hint(groups) } else { 1 }
    }
}

/// Whether an `f32` convolution with one group is large enough to gain by channels-last, but has such `channels` that
/// cuDNN may or may not round it to TF32 in eager.
pub fn is_tf32_in_doubt(channels: [i64; 2], multiplications: f64) -> bool {
    let is_ample = |count: i64| count >= FEWEST_TF32_CHANNELS && count % (ALIGNMENT / 4) == 0;
    multiplications >= FEWEST_TF32_MULTIPLICATIONS && !channels.into_iter().all(is_ample)
}

/// Whether the CPU's library gets a tensor of this type.
pub(super) fn is_one_dnn(library: ConvolutionLibrary, ty: &TensorType) -> bool {
    ty.device == Device::Cpu && !library.is_simulated
}

pub(super) fn bytes(sizes: &Sizes, ty: &TensorType) -> f64 {
    sizes.hint(&ty.numel()) as f64 * ty.dtype.size() as f64
}

pub(crate) fn channels_last(shape: &[Expr]) -> Layout {
    Layout::in_order(shape, &[0].into_iter().chain(2..shape.len()).chain([1]).collect::<Vec<_>>())
}

/// The strides that move along something, under the hints.
pub(super) fn moving_strides(sizes: &Sizes, shape: &[Expr], layout: &Layout) -> Vec<i64> {
    let moving = shape.iter().zip(&layout.strides).filter(|(extent, _)| **extent != 1);
    moving.map(|(_, stride)| sizes.hint(stride)).collect()
}

pub(super) fn is_channels_last(sizes: &Sizes, ty: &TensorType) -> bool {
    let wanted = moving_strides(sizes, &ty.shape, &channels_last(&ty.shape));
    ty.layout.as_ref().is_some_and(|own| moving_strides(sizes, &ty.shape, own) == wanted)
}

/// Whether the two layouts are one, as with a single channel or a single pixel.
pub(super) fn is_flat(sizes: &Sizes, ty: &TensorType) -> bool {
    is_channels_last(sizes, &ty.contiguous())
}
