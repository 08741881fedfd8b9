//! The ops of the dialects.

mod call;
mod group_product;
mod kernel;
mod mapping;
mod prims;
mod scalar;

use std::borrow::Cow;
use std::sync::Arc;

pub use call::{Call, Effects};
pub use group_product::GroupProduct;
pub use kernel::{GroupOp, HostOp, KernelOp, Member, Reducer};
pub use mapping::{Counter, MapOp, Multiplier, Stage};
pub use prims::{Combine, Fault, Prim, Reduction};
pub use scalar::ScalarOp;

use crate::{Attr, Error, Result};

/// What an op does, with its attributes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum OpKind {
    /// The aten dialect. Its results are the leaves of what PyTorch returns, in order.
    Aten(Arc<Call>),
    /// An elementwise prim, on tensors of one shape or on vectors of one width.
    Scalar {
        /// The function of one element.
        op: ScalarOp,
        /// Whether an error of about 2^-20 relative, with subnormals flushed, is allowed.
        approx: bool,
    },
    /// Any other prim.
    Prim(Prim),
    /// The kernel dialect, in a program.
    Host(HostOp),
    /// The kernel dialect, in a group.
    Group(GroupOp),
    /// The map dialect, in a mapped group.
    Map(Box<MapOp>),
    /// The kernel dialect, in a kernel.
    Kernel(KernelOp),
}

impl OpKind {
    /// The name in the text.
    pub fn name(&self) -> Cow<'_, str> {
        match self {
            Self::Aten(call) => Cow::Borrowed(&call.name),
            Self::Scalar { op, .. } => format!("prims.{op}").into(),
            Self::Prim(op) => format!("prims.{}", op.name()).into(),
            Self::Host(op) => format!("kernel.{}", op.name()).into(),
            Self::Group(op) => format!("kernel.{}", op.name()).into(),
            Self::Map(op) => format!("map.{}", op.name()).into(),
            Self::Kernel(op) => format!("kernel.{}", op.name()).into(),
        }
    }

    /// Whether the op matters even if nothing uses its results. Opaque ops are assumed to.
    pub fn has_effects(&self) -> bool {
        match self {
            Self::Aten(_) | Self::Map(_) => true,
            Self::Scalar { .. } => false,
            Self::Prim(op) => matches!(op, Prim::WriteBack),
            Self::Host(op) => !matches!(op, HostOp::Alloc),
            Self::Group(op) => matches!(op, GroupOp::Write { .. }),
            Self::Kernel(op) => matches!(
                op,
                KernelOp::Store { .. }
                    | KernelOp::CopyAsync
                    | KernelOp::AwaitCopies
                    | KernelOp::Prefetch
                    | KernelOp::PrefetchRange { .. }
                    | KernelOp::Atomic { .. }
                    | KernelOp::Barrier { .. }
                    | KernelOp::Linger
                    | KernelOp::Await
                    | KernelOp::Assert { .. }
                    | KernelOp::For
                    | KernelOp::If
            ),
        }
    }

    /// Whether two such ops with equal operands and result types may be replaced by one.
    pub fn is_shareable(&self) -> bool {
        match self {
            Self::Aten(_) | Self::Host(_) | Self::Map(_) => false,
            Self::Scalar { .. } => true,
            Self::Prim(op) => !matches!(op, Prim::Materialize | Prim::WriteBack | Prim::Contract { .. }),
            Self::Group(_) => !self.has_effects(),
            Self::Kernel(op) => {
                matches!(op, KernelOp::BlockId | KernelOp::ThreadId | KernelOp::Pick { .. } | KernelOp::LookUp)
            }
        }
    }

    /// The named attributes that the text shows.
    pub(crate) fn attrs(&self) -> Vec<(&str, Attr)> {
        match self {
            Self::Aten(call) => call.keywords.iter().map(|(name, attr)| (name.as_str(), attr.clone())).collect(),
            Self::Scalar { approx, .. } => approx.then_some(("approx", Attr::Bool(true))).into_iter().collect(),
            Self::Prim(op) => op.attrs(),
            Self::Host(op) => op.attrs(),
            Self::Group(op) => op.attrs(),
            Self::Map(op) => op.attrs(),
            Self::Kernel(op) => op.attrs(),
        }
    }

    /// The op that the text spells with this name and these arguments. Outside a group, `map` may be a user's namespace.
    pub(crate) fn from_text(
        name: &str,
        args: Vec<Attr>,
        mut attrs: Vec<(String, Attr)>,
        in_group: bool,
    ) -> Result<Self> {
        if name == "kernel.write" {
            // The first release's name for `bins`.
            attrs.iter_mut().filter(|(own, _)| own == "slots").for_each(|(own, _)| *own = "bins".into());
        }
        let kind = match name.split_once('.') {
            Some(("prims", name)) => match ScalarOp::from_name(name) {
                Some(op) => Some(Self::Scalar { op, approx: take_field(&mut attrs, "approx")? }),
                None => Prim::from_text(name, &mut attrs)?.map(Self::Prim),
            },
            Some(("kernel", name)) => (HostOp::from_text(name, &mut attrs)?.map(Self::Host))
                .or(GroupOp::from_text(name, &mut attrs)?.map(Self::Group))
                .or(KernelOp::from_text(name, &mut attrs)?.map(Self::Kernel)),
            Some(("map", name)) if in_group => MapOp::from_text(name, &mut attrs)?.map(Self::from),
            Some(_) => return Ok(Call::new(name, args, attrs).into()),
            None => None,
        };
        let kind = kind.ok_or_else(|| Error::invalid(format!("unknown op `{name}`")))?;
        if let Some((unknown, _)) = attrs.first() {
            return Err(Error::invalid(format!("`{name}` has no attribute `{unknown}`")));
        }
        crate::ensure!(args.iter().all(|arg| matches!(arg, Attr::Operand(_))), "the attributes of `{name}` need names");
        Ok(kind)
    }
}

macro_rules! wrap_in_op_kind {
    ($($op:ident $variant:ident),*) => {$(
        impl From<$op> for OpKind {
            fn from(op: $op) -> Self {
                Self::$variant(op)
            }
        }
    )*};
}

wrap_in_op_kind!(Prim Prim, HostOp Host, GroupOp Group, KernelOp Kernel);

impl From<MapOp> for OpKind {
    fn from(op: MapOp) -> Self {
        Self::Map(op.into())
    }
}

impl From<ScalarOp> for OpKind {
    fn from(op: ScalarOp) -> Self {
        Self::Scalar { op, approx: false }
    }
}

impl From<Call> for OpKind {
    fn from(call: Call) -> Self {
        Self::Aten(Arc::new(call))
    }
}

pub(crate) fn take_field<T: crate::attr::Field>(attrs: &mut Vec<(String, Attr)>, name: &str) -> Result<T> {
    let Some(position) = attrs.iter().position(|(own, _)| own == name) else {
        return T::omitted().ok_or_else(|| Error::invalid(format!("missing attribute `{name}`")));
    };
    let (_, attr) = attrs.remove(position);
    T::from_attr(&attr).ok_or_else(|| Error::invalid(format!("`{attr}` is not a valid `{name}`")))
}

/// Declares ops by name and typed attributes, and derives their text from that.
macro_rules! ops {
    ($(#[$doc:meta])* pub enum $name:ident {
        $($(#[$op_doc:meta])* $op:ident $word:literal $({ $($field:ident: $ty:ty),* })?,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub enum $name {
            $($(#[$op_doc])* $op $({ $(#[doc = "Described with the op."] $field: $ty),* })?,)*
        }

        impl $name {
            /// The name of each op, with those of its attributes.
            pub const DECLARED: &[(&str, &[&str])] = &[$(($word, &[$($(stringify!($field)),*)?])),*];

            /// The name in the text, without its dialect.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$op { .. } => $word,)*
                }
            }

            pub(super) fn attrs(&self) -> Vec<(&'static str, $crate::Attr)> {
                use $crate::attr::Field;
                let mut attrs = Vec::new();
                match self {
                    $(Self::$op $({ $($field),* })? => {$($(
                        if <$ty>::omitted().as_ref() != Some($field) {
                            attrs.push((stringify!($field), $field.to_attr()));
                        }
                    )*)?})*
                }
                attrs
            }

            pub(super) fn from_text(name: &str, attrs: &mut Vec<(String, $crate::Attr)>) -> $crate::Result<Option<Self>> {
                Ok(match name {
                    $($word => Some(Self::$op $({ $($field: super::take_field(attrs, stringify!($field))?),* })?),)*
                    _ => None,
                })
            }
        }
    };
}

use ops;
