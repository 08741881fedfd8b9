//! The types of the values that the lowering computes with.

use melior::Context;
use melior::dialect::llvm;
use melior::ir::Type;
use melior::ir::r#type::IntegerType;
use primfuse_dialects::DType;

/// An MLIR scalar or vector type. One lane is a scalar.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Ty {
    pub element: Element,
    pub lanes: usize,
}

/// An integer or float by its bits, or a pointer by its address space.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Element {
    Int(usize),
    Float(usize),
    Pointer(u32),
}

impl Ty {
    pub const I8: Self = Self::int(8, 1);
    pub const I32: Self = Self::int(32, 1);
    pub const I64: Self = Self::int(64, 1);

    pub const fn int(bits: usize, lanes: usize) -> Self {
        Self { element: Element::Int(bits), lanes }
    }

    pub const fn pointer(space: u32) -> Self {
        Self { element: Element::Pointer(space), lanes: 1 }
    }

    /// How `dtype` is held in registers. A narrower float is just its bits, which no back end then tries to promote.
    pub fn of(dtype: DType, lanes: usize) -> Self {
        match dtype {
            DType::Bool => Self::int(1, lanes),
            DType::F32 | DType::F64 => Self { element: Element::Float(8 * dtype.size()), lanes },
            _ => Self::int(8 * dtype.size(), lanes),
        }
    }

    /// How this type is held in memory, where a `bool` is a byte.
    pub fn stored(self) -> Self {
        if self.bits() == 1 { Self::int(8, self.lanes) } else { self }
    }

    pub fn with_lanes(self, lanes: usize) -> Self {
        Self { lanes, ..self }
    }

    /// The bits of one lane.
    pub fn bits(self) -> usize {
        match self.element {
            Element::Int(bits) | Element::Float(bits) => bits,
            Element::Pointer(_) => 64,
        }
    }

    pub fn is_pointer(self) -> bool {
        matches!(self.element, Element::Pointer(_))
    }

    pub fn to_mlir(self, context: &Context) -> Type<'_> {
        let element = match self.element {
            Element::Int(bits) => IntegerType::new(context, bits as u32).into(),
            Element::Float(16) => Type::float16(context),
            Element::Float(32) => Type::float32(context),
            Element::Float(_) => Type::float64(context),
            Element::Pointer(space) => llvm::r#type::pointer(context, space),
        };
        if self.lanes == 1 { element } else { Type::vector(&[self.lanes as u64], element) }
    }
}
