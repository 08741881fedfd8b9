//! Attributes: the arguments of an op that are known at compile time.

use std::fmt;

use crate::{DType, Device, Expr, Scalar};

/// An attribute as the text shows it, and an argument of an aten op.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Attr {
    /// Python's `None`.
    None,
    /// A `bool`.
    Bool(bool),
    /// An integer, constant or symbolic.
    Int(Expr),
    /// A [`Scalar::Float`].
    Float(Scalar),
    /// A complex number, as the [`Scalar::Float`] of each part.
    Complex(Box<[Scalar; 2]>),
    /// A quoted string.
    Str(String),
    /// A bare word: a dtype, a memory format such as `channels_last`, or a layout such as `strided`.
    Word(String),
    /// A device.
    Device(Device),
    /// A list.
    List(Vec<Attr>),
    /// The op's operand at this position.
    Operand(usize),
}

impl From<Scalar> for Attr {
    fn from(scalar: Scalar) -> Self {
        match scalar {
            Scalar::Bool(value) => Self::Bool(value),
            Scalar::Int(value) => Self::Int(value.into()),
            Scalar::Float(_) => Self::Float(scalar),
        }
    }
}

impl From<DType> for Attr {
    fn from(dtype: DType) -> Self {
        dtype.to_attr()
    }
}

impl Attr {
    /// The number, if this is a constant one.
    pub fn as_scalar(&self) -> Option<Scalar> {
        match self {
            Self::Bool(value) => Some(Scalar::Bool(*value)),
            Self::Int(value) => value.as_const().map(Scalar::Int),
            Self::Float(value) => Some(*value),
            _ => None,
        }
    }

    /// The dtype, if this names one.
    pub fn as_dtype(&self) -> Option<DType> {
        DType::from_attr(self)
    }

    /// The positions of the operands that this is or holds.
    pub fn operands(&self) -> Vec<usize> {
        match self {
            Self::Operand(position) => vec![*position],
            Self::List(items) => items.iter().flat_map(Self::operands).collect(),
            _ => Vec::new(),
        }
    }

    /// Prints with each operand spelt by `operand`.
    pub(crate) fn spell(&self, operand: &dyn Fn(usize) -> String) -> String {
        match self {
            Self::None => "none".into(),
            Self::Bool(value) => value.to_string(),
            Self::Int(value) => value.to_string(),
            Self::Float(value) => value.to_string(),
            Self::Complex(parts) => format!("complex({}, {})", parts[0], parts[1]),
            Self::Str(text) => format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")),
            Self::Word(word) => word.clone(),
            Self::Device(device) => device.to_string(),
            Self::List(items) => {
                format!("[{}]", items.iter().map(|item| item.spell(operand)).collect::<Vec<_>>().join(", "))
            }
            Self::Operand(position) => operand(*position),
        }
    }
}

impl fmt::Display for Attr {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.spell(&|_| "a tensor".into()))
    }
}

/// A typed field of an op, which the text holds as an [`Attr`].
pub(crate) trait Field: Sized {
    fn to_attr(&self) -> Attr;
    fn from_attr(attr: &Attr) -> Option<Self>;

    /// The value that the text leaves out.
    fn omitted() -> Option<Self> {
        None
    }
}

impl Field for bool {
    fn to_attr(&self) -> Attr {
        Attr::Bool(*self)
    }

    fn from_attr(attr: &Attr) -> Option<Self> {
        if let Attr::Bool(value) = attr { Some(*value) } else { None }
    }

    fn omitted() -> Option<Self> {
        Some(false)
    }
}

impl Field for Expr {
    fn to_attr(&self) -> Attr {
        Attr::Int(self.clone())
    }

    fn from_attr(attr: &Attr) -> Option<Self> {
        if let Attr::Int(value) = attr { Some(value.clone()) } else { None }
    }
}

impl Field for usize {
    fn to_attr(&self) -> Attr {
        Attr::Int((*self as i64).into())
    }

    fn from_attr(attr: &Attr) -> Option<Self> {
        Expr::from_attr(attr)?.as_const()?.try_into().ok()
    }
}

impl Field for Scalar {
    fn to_attr(&self) -> Attr {
        (*self).into()
    }

    fn from_attr(attr: &Attr) -> Option<Self> {
        attr.as_scalar()
    }
}

impl<T: Field> Field for Vec<T> {
    fn to_attr(&self) -> Attr {
        Attr::List(self.iter().map(T::to_attr).collect())
    }

    fn from_attr(attr: &Attr) -> Option<Self> {
        if let Attr::List(items) = attr { items.iter().map(T::from_attr).collect() } else { None }
    }

    fn omitted() -> Option<Self> {
        Some(Vec::new())
    }
}

impl<T: Field> Field for Option<T> {
    fn to_attr(&self) -> Attr {
        self.as_ref().map_or(Attr::None, T::to_attr)
    }

    fn from_attr(attr: &Attr) -> Option<Self> {
        if *attr == Attr::None { Some(None) } else { T::from_attr(attr).map(Some) }
    }

    fn omitted() -> Option<Self> {
        Some(None)
    }
}

/// Declares an enum whose variants are bare words in the text.
macro_rules! keywords {
    ($(#[$doc:meta])* pub enum $name:ident { $($(#[$variant_doc:meta])* $variant:ident $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
        }

        impl $name {
            /// Every variant, in order.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The word in the text.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }

            /// The variant with this word.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($word => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str(self.name())
            }
        }

        impl $crate::attr::Field for $name {
            fn to_attr(&self) -> $crate::Attr {
                $crate::Attr::Word(self.name().into())
            }

            fn from_attr(attr: &$crate::Attr) -> Option<Self> {
                if let $crate::Attr::Word(word) = attr { Self::from_name(word) } else { None }
            }
        }
    };
}

pub(crate) use keywords;
