//! What a TorchScript value stands for while the graph is imported.

use std::rc::Rc;

use primfuse_dialects::{Attr, DType, Error, Result, Scalar, TensorType, Val, ensure};

/// Lists may share their items, so a short text could otherwise stand for a vast one.
const MAX_ITEMS: usize = 1 << 16;
const MAX_DEPTH: usize = 32;

#[derive(Clone)]
pub(super) enum Item<'b> {
    /// A tensor, and its type with a layout if that is known.
    Tensor(Val<'b>, Option<Rc<TensorType>>),
    /// A 0-d CPU tensor whose value is known. Traces hold Python's numbers and all arithmetic on sizes in these.
    Number(Attr, DType),
    /// None, a number, a string or a device.
    Constant(Attr),
    /// A list or tuple, or the values of a dictionary.
    List(Rc<[Item<'b>]>),
    /// Something that cannot be imported, which is harmless until it is used.
    Unusable(Rc<Error>),
}

impl<'b> Item<'b> {
    pub fn list(items: impl IntoIterator<Item = Self>) -> Result<Self> {
        let list = Self::List(items.into_iter().collect());
        let (count, depth) = list.measure();
        ensure!(
            count <= MAX_ITEMS && depth <= MAX_DEPTH,
            "a list has at most {MAX_ITEMS} items, nested {MAX_DEPTH} deep"
        );
        Ok(list)
    }

    pub fn constant(value: impl Into<Scalar>) -> Self {
        Self::Constant(value.into().into())
    }

    /// The value, if this is a number or a tensor that holds a known one.
    pub fn as_scalar(&self) -> Option<Scalar> {
        match self {
            Self::Number(attr, _) | Self::Constant(attr) => attr.as_scalar(),
            _ => None,
        }
    }

    fn measure(&self) -> (usize, usize) {
        let Self::List(items) = self else { return (1, 0) };
        items.iter().map(Self::measure).fold((1, 1), |(count, depth), item| (count + item.0, depth.max(item.1 + 1)))
    }
}

impl From<Error> for Item<'_> {
    fn from(error: Error) -> Self {
        Self::Unusable(error.into())
    }
}
