//! The strides that eager gives to results and views.

use std::cmp::Ordering;
use std::sync::Arc;

use primfuse_dialects::{Attr, Builder, Expr, Layout, TensorType};

use super::SizeQueries;

/// PyTorch's `memory_format`.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum MemoryFormat {
    #[default]
    Preserve,
    Contiguous,
    ChannelsLast,
}

impl MemoryFormat {
    /// From its name, or from the number that stands for it in TorchScript.
    pub fn from_attr(attr: &Attr) -> Option<Self> {
        match attr {
            Attr::None => Some(Self::Preserve),
            Attr::Word(word) if word.starts_with("preserve") => Some(Self::Preserve),
            Attr::Word(word) if word.starts_with("contiguous") => Some(Self::Contiguous),
            Attr::Word(word) if word.starts_with("channels_last") => Some(Self::ChannelsLast),
            Attr::Int(code) => [Self::Contiguous, Self::Preserve, Self::ChannelsLast, Self::ChannelsLast]
                .get(usize::try_from(code.as_const()?).ok()?)
                .copied(),
            _ => None,
        }
    }

    /// The nesting of the dimensions, outermost first, unless the operands decide it.
    pub fn order(self, rank: usize) -> Option<Vec<usize>> {
        match self {
            Self::Preserve => None,
            Self::ChannelsLast if rank > 2 => Some([0].into_iter().chain(2..rank).chain([1]).collect()),
            _ => Some((0..rank).collect()),
        }
    }
}

pub(crate) fn strides(tensor: &TensorType) -> &[Expr] {
    tensor.layout.as_ref().map_or(&[], |layout| &layout.strides)
}

/// Whether the tensor has no gaps, with its dimensions nested in `order`.
pub(crate) fn is_dense_in(builder: &Builder, tensor: &TensorType, order: &[usize]) -> bool {
    let dense = Layout::in_order(&tensor.shape, order);
    tensor.numel() == 0
        || (tensor.shape.iter().zip(strides(tensor)).zip(&dense.strides)).all(|((extent, own), dense)| {
            own == dense || builder.equal(extent, &Expr::ONE) || builder.equal(own, dense)
        })
}

/// The dimensions by falling stride.
pub(crate) fn storage_order(builder: &Builder, tensor: &TensorType) -> Vec<usize> {
    let strides = builder.hints(strides(tensor));
    let mut order: Vec<usize> = (0..strides.len()).collect();
    order.sort_by_key(|&dim| std::cmp::Reverse(strides[dim]));
    order
}

/// The nesting of an elementwise result: the first operand with an opinion on a pair of dimensions orders it.
pub(crate) fn elementwise_order(builder: &Builder, shape: &[Expr], operands: &[Arc<TensorType>]) -> Vec<usize> {
    let (rank, extents) = (shape.len(), builder.hints(shape));
    let row_major: Vec<usize> = (0..rank).collect();
    let operands = operands.iter().filter(|operand| (1..=rank).contains(&operand.rank()));
    if operands.clone().all(|operand| operand.shape == shape && is_dense_in(builder, operand, &row_major)) {
        return row_major;
    }
    let broadcast_strides = |operand: &Arc<TensorType>| {
        let mut all = vec![0; rank - operand.rank()];
        for (extent, stride) in builder.hints(&operand.shape).into_iter().zip(builder.hints(strides(operand))) {
            all.push(if extent == extents[all.len()] { stride } else { 0 });
        }
        all
    };
    let operands: Vec<Vec<i64>> = operands.map(broadcast_strides).collect();
    let compare = |inner: usize, outer: usize| {
        let opinions = operands.iter().filter(|strides| strides[inner] != 0 && strides[outer] != 0);
        let tie = if extents[inner] > extents[outer] { Ordering::Greater } else { Ordering::Equal };
        opinions.map(|strides| strides[inner].cmp(&strides[outer]).then(tie)).find(|opinion| opinion.is_ne())
    };
    // An insertion sort, innermost first, because the comparison is only a partial order.
    let mut order: Vec<usize> = (0..rank).rev().collect();
    for next in 1..rank {
        let mut moving = next;
        for earlier in (0..next).rev() {
            match compare(order[earlier], order[moving]) {
                Some(Ordering::Greater) => order.swap(earlier, std::mem::replace(&mut moving, earlier)),
                Some(_) => break,
                None => {}
            }
        }
    }
    order.reverse();
    order
}

/// The layout of a copy that preserves the tensor's memory format.
pub(crate) fn preserved(builder: &Builder, tensor: &Arc<TensorType>) -> Layout {
    Layout::in_order(&tensor.shape, &elementwise_order(builder, &tensor.shape, std::slice::from_ref(tensor)))
}

/// Channels-last if every image among the operands is; otherwise row-major.
pub(crate) fn channel_order(builder: &Builder, rank: usize, operands: &[Arc<TensorType>]) -> Vec<usize> {
    let row_major: Vec<usize> = (0..rank).collect();
    let channels_last = MemoryFormat::ChannelsLast.order(rank).unwrap_or_default();
    let mut images = operands.iter().filter(|operand| operand.rank() == rank).peekable();
    let is_channels_last = |image: &Arc<TensorType>| {
        // The strides of dimensions of extent 1 count too: they tell how such an image came about.
        let (extents, strides) = (builder.hints(&image.shape), builder.hints(strides(image)));
        let end = |dim: usize| strides[dim].saturating_mul(extents[dim]);
        let is_nested = channels_last.windows(2).all(|pair| strides[pair[0]] >= end(pair[1]));
        is_nested && strides[1] != 0 && end(2) != strides[1] && !extents.contains(&0)
    };
    let applies = matches!(rank, 4 | 5) && images.peek().is_some() && images.all(is_channels_last);
    if applies { channels_last } else { row_major }
}

/// The strides with which `tensor` reads as `shape`, if it can without a copy.
pub(crate) fn reshaped_strides(builder: &Builder, tensor: &TensorType, shape: &[Expr]) -> Option<Vec<Expr>> {
    if tensor.shape == shape {
        return Some(strides(tensor).to_vec());
    }
    if builder.hint(&tensor.numel()) == 0 && builder.equal(&tensor.numel(), &Expr::ZERO) {
        return Some(Layout::contiguous(shape).strides);
    }
    // Runs of dimensions that are dense among themselves, as (elements, innermost stride), innermost first.
    let mut runs: Vec<(Expr, Expr)> = Vec::new();
    for (extent, stride) in tensor.shape.iter().zip(strides(tensor)).rev() {
        if builder.equal(extent, &Expr::ONE) {
            continue;
        }
        let continues = runs.last().is_some_and(|(elements, base)| builder.equal(&(elements * base), stride));
        match runs.last_mut() {
            Some((elements, _)) if continues => *elements = &*elements * extent,
            _ => runs.push((extent.clone(), stride.clone())),
        }
    }
    // A view holds wherever its own guards do. A copy also depends on where each run was found to end.
    cut_runs(builder, &runs, shape, |elements, covered| builder.hint(elements) <= builder.hint(covered))
        .or_else(|| cut_runs(builder, &runs, shape, |elements, covered| builder.at_most(elements, covered)))
}

/// The strides of `shape`, if each of its dimensions lies within one of the `runs`.
fn cut_runs(
    builder: &Builder,
    runs: &[(Expr, Expr)],
    shape: &[Expr],
    is_used_up: impl Fn(&Expr, &Expr) -> bool,
) -> Option<Vec<Expr>> {
    let mut runs = runs.iter().cloned();
    let (mut elements, mut base) = runs.next().unwrap_or((Expr::ONE, Expr::ONE));
    let (mut covered, mut strides) = (Expr::ONE, Vec::new());
    for extent in shape.iter().rev() {
        if is_used_up(&elements, &covered) && !builder.equal(extent, &Expr::ONE) {
            builder.equal(&covered, &elements).then_some(())?;
            ((elements, base), covered) = (runs.next()?, Expr::ONE);
        }
        strides.push(&covered * &base);
        covered = covered * extent;
    }
    strides.reverse();
    (runs.next().is_none() && builder.equal(&covered, &elements)).then_some(strides)
}
