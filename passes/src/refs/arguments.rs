//! How refs receive their arguments and hand back their results.

use primfuse_dialects::{Attr, DType, Device, Error, Expr, Layout, Prim, Result, Scalar, Type, Val};

use super::promotion::Operand;
use crate::eager::layout::MemoryFormat;
use crate::eager::{Context, SizeQueries, Tensor};

/// The bound arguments of a call, to be taken in order.
pub(crate) struct Arguments<'b, 'a> {
    context: &'b Context,
    rest: std::slice::Iter<'a, Attr>,
}

impl<'b, 'a> Arguments<'b, 'a> {
    pub fn new(context: &'b Context, args: &'a [Attr]) -> Self {
        Self { context, rest: args.iter() }
    }

    pub(super) fn take<T: Parameter<'b>>(&mut self, name: &str) -> Result<T> {
        T::take(self).ok_or_else(|| unusable(name))
    }
}

fn unusable(name: &str) -> Error {
    Error::unsupported(format!("its ref does not take such a `{name}`"))
}

/// The type of a ref's parameter.
pub(super) trait Parameter<'b>: Sized {
    fn take(args: &mut Arguments<'b, '_>) -> Option<Self>;
}

/// A parameter that is read from one argument.
pub(super) trait FromAttr<'b>: Sized {
    fn from_attr(context: &'b Context, attr: &Attr) -> Option<Self>;
}

impl<'b, T: FromAttr<'b>> Parameter<'b> for T {
    fn take(args: &mut Arguments<'b, '_>) -> Option<Self> {
        T::from_attr(args.context, args.rest.next()?)
    }
}

impl<'b> Parameter<'b> for &'b Context {
    fn take(args: &mut Arguments<'b, '_>) -> Option<Self> {
        Some(args.context)
    }
}

/// What a factory is asked for. Sparse layouts and pinned memory are left to PyTorch.
#[derive(Clone, Copy, Default)]
pub(super) struct Options {
    pub dtype: Option<DType>,
    pub device: Option<Device>,
}

impl Parameter<'_> for Options {
    fn take(args: &mut Arguments) -> Option<Self> {
        let declared = args.context.declared_types.borrow().first().and_then(Type::dtype);
        let dtype = <Option<DType> as Parameter>::take(args)?.or(declared);
        let is_strided = match args.rest.next()? {
            Attr::Word(word) => word == "strided",
            Attr::Int(code) => *code == 0,
            other => *other == Attr::None,
        };
        let device = Parameter::take(args)?;
        let pinned: Option<bool> = Parameter::take(args)?;
        (is_strided && pinned != Some(true)).then_some(Self { dtype, device })
    }
}

/// The dtype that an argument names, by a word or by TorchScript's number.
pub(crate) fn named_dtype(attr: &Attr) -> Option<DType> {
    match attr {
        Attr::Int(code) => DType::from_c10(code.as_const()?),
        _ => attr.as_dtype(),
    }
}

/// An argument that does not affect the values of the results.
pub(super) struct Ignored;

macro_rules! from_attr {
    ($($ty:ty => |$context:pat_param, $attr:ident| $read:expr;)*) => {$(
        impl<'b> FromAttr<'b> for $ty {
            fn from_attr($context: &'b Context, $attr: &Attr) -> Option<Self> {
                $read
            }
        }
    )*};
}

from_attr! {
    Ignored => |_, _attr| Some(Ignored);
    // Only `None`, as a `generator` must be.
    () => |_, attr| (*attr == Attr::None).then_some(());
    bool => |_, attr| if let Attr::Bool(value) = attr { Some(*value) } else { None };
    Expr => |_, attr| if let Attr::Int(value) = attr { Some(value.clone()) } else { None };
    // A symbolic integer where the ref needs a constant is pinned by a guard.
    i64 => |context, attr| Expr::from_attr(context, attr).map(|value| context.builder.pin(&value));
    f64 => |_, attr| attr.as_scalar().map(Scalar::as_f64);
    Scalar => |_, attr| attr.as_scalar();
    String => |_, attr| if let Attr::Str(text) = attr { Some(text.clone()) } else { None };
    Device => |_, attr| if let Attr::Device(device) = attr { Some(*device) } else { None };
    MemoryFormat => |_, attr| MemoryFormat::from_attr(attr);
    DType => |_, attr| named_dtype(attr);
    Tensor<'b> => |context, attr| if let Attr::Operand(id) = attr { Some(context.tensor(*id)) } else { None };
    Val<'b> => |context, attr| Tensor::from_attr(context, attr).map(Tensor::read);
    Operand<'b> => |context, attr| match (attr, attr.as_scalar()) {
        (_, Some(number)) => Some(Operand::Number(&context.builder, number)),
        (Attr::Complex(parts), _) => Some(Operand::Complex(&context.builder, **parts)),
        (Attr::Int(size), _) => {
            Some(Operand::Size(context.builder.op(Prim::Size { value: size.clone() }, &[], Type::Size(size.clone()))))
        }
        _ => Val::from_attr(context, attr).map(Operand::Tensor),
    };
}

impl<'b, T: FromAttr<'b>> FromAttr<'b> for Option<T> {
    fn from_attr(context: &'b Context, attr: &Attr) -> Option<Self> {
        if *attr == Attr::None { Some(None) } else { T::from_attr(context, attr).map(Some) }
    }
}

/// A lone number counts as a list of one, and `None` as an empty list.
impl<'b, T: FromAttr<'b>> FromAttr<'b> for Vec<T> {
    fn from_attr(context: &'b Context, attr: &Attr) -> Option<Self> {
        match attr {
            Attr::List(items) => items.iter().map(|item| T::from_attr(context, item)).collect(),
            Attr::Int(_) | Attr::Float(_) => Some(vec![T::from_attr(context, attr)?]),
            Attr::None => Some(Vec::new()),
            _ => None,
        }
    }
}

/// One result of a ref.
#[derive(Clone, Copy)]
pub(crate) enum Output<'b> {
    /// Computed, and yet to be given a storage.
    Fresh(Val<'b>),
    /// Computed, with a storage of its own.
    New(Tensor<'b>),
    /// An argument, or a view of one.
    Alias(Tensor<'b>),
    /// `None`, as for a gradient that was not asked for.
    Absent,
}

impl<'b> Output<'b> {
    /// The tensor, in a row-major storage if it has none yet.
    pub fn placed(self, context: &'b Context) -> Option<Tensor<'b>> {
        match self {
            Self::Fresh(val) => Some(context.fresh(val, Layout::contiguous(&val.shape()))),
            Self::New(tensor) | Self::Alias(tensor) => Some(tensor),
            Self::Absent => None,
        }
    }
}

/// What a ref may return.
pub(super) trait Outputs<'b> {
    fn append_to(self, outputs: &mut Vec<Output<'b>>) -> Result<()>;
}

pub(super) fn outputs<'b>(returned: impl Outputs<'b>) -> Result<Vec<Output<'b>>> {
    let mut outputs = Vec::new();
    returned.append_to(&mut outputs).map(|()| outputs)
}

impl<'b> Outputs<'b> for Output<'b> {
    fn append_to(self, outputs: &mut Vec<Output<'b>>) -> Result<()> {
        outputs.push(self);
        Ok(())
    }
}

impl<'b> Outputs<'b> for Val<'b> {
    fn append_to(self, outputs: &mut Vec<Output<'b>>) -> Result<()> {
        Output::Fresh(self).append_to(outputs)
    }
}

impl<'b> Outputs<'b> for Tensor<'b> {
    fn append_to(self, outputs: &mut Vec<Output<'b>>) -> Result<()> {
        Output::Alias(self).append_to(outputs)
    }
}

impl<'b> Outputs<'b> for Option<Val<'b>> {
    fn append_to(self, outputs: &mut Vec<Output<'b>>) -> Result<()> {
        self.map_or(Output::Absent, Output::Fresh).append_to(outputs)
    }
}

impl<'b, T: Outputs<'b>> Outputs<'b> for Result<T> {
    fn append_to(self, outputs: &mut Vec<Output<'b>>) -> Result<()> {
        self?.append_to(outputs)
    }
}

impl<'b, T: Outputs<'b>> Outputs<'b> for Vec<T> {
    fn append_to(self, outputs: &mut Vec<Output<'b>>) -> Result<()> {
        self.into_iter().try_for_each(|item| item.append_to(outputs))
    }
}

impl<'b, T: Outputs<'b>, const N: usize> Outputs<'b> for [T; N] {
    fn append_to(self, outputs: &mut Vec<Output<'b>>) -> Result<()> {
        Vec::from(self).append_to(outputs)
    }
}
