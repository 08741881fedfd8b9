//! The attributes that ops are built with.

use melior::dialect::llvm;
use melior::ir::Attribute;
use melior::ir::attribute::{
    DenseElementsAttribute, DenseI32ArrayAttribute, DenseI64ArrayAttribute, FlatSymbolRefAttribute, FloatAttribute,
    IntegerAttribute, StringAttribute, TypeAttribute,
};

use super::builder::MlirBuilder;
use super::types::{Element, Ty};

/// Who can see a function or a global.
#[derive(Clone, Copy)]
pub(super) enum Linkage {
    External,
    Internal,
    Private,
}

impl<'c> MlirBuilder<'c> {
    pub fn unit(&self) -> Attribute<'c> {
        Attribute::unit(self.context)
    }

    pub fn integer(&self, ty: Ty, value: usize) -> Attribute<'c> {
        self.literal(ty, value as u64)
    }

    /// A number, or a vector of equal ones, by the bits of a lane.
    pub fn literal(&self, ty: Ty, bits: u64) -> Attribute<'c> {
        let element = self.ty(ty.with_lanes(1));
        let lane = match ty.element {
            Element::Float(32) => FloatAttribute::new(self.context, element, f32::from_bits(bits as u32).into()).into(),
            Element::Float(_) => FloatAttribute::new(self.context, element, f64::from_bits(bits)).into(),
            _ => IntegerAttribute::new(element, bits as i64).into(),
        };
        if ty.lanes == 1 { lane } else { DenseElementsAttribute::splat(self.ty(ty), lane).into() }
    }

    /// An integer, or a vector of them, that has `value(lane)` in each lane.
    pub fn integers(&self, ty: Ty, value: impl Fn(usize) -> usize) -> Attribute<'c> {
        let element = self.ty(ty.with_lanes(1));
        let lanes: Vec<_> =
            (0..ty.lanes).map(|lane| IntegerAttribute::new(element, value(lane) as i64).into()).collect();
        if ty.lanes == 1 {
            return lanes[0];
        }
        DenseElementsAttribute::new(self.ty(ty), &lanes).expect("several lanes make a vector").into()
    }

    pub fn i32_array(&self, values: &[i32]) -> Attribute<'c> {
        DenseI32ArrayAttribute::new(self.context, values).into()
    }

    pub fn i64_array(&self, values: &[i64]) -> Attribute<'c> {
        DenseI64ArrayAttribute::new(self.context, values).into()
    }

    pub fn string(&self, text: &str) -> Attribute<'c> {
        StringAttribute::new(self.context, text).into()
    }

    pub fn symbol(&self, name: &str) -> Attribute<'c> {
        FlatSymbolRefAttribute::new(self.context, name).into()
    }

    /// The type of `length` elements in memory. Callers bound the length.
    pub fn array_type(&self, element: Ty, length: usize) -> Attribute<'c> {
        TypeAttribute::new(llvm::r#type::array(self.ty(element), length as u32)).into()
    }

    /// melior's own constructor formats and parses.
    pub fn linkage(&self, linkage: Linkage) -> Attribute<'c> {
        let linkage = match linkage {
            Linkage::External => mlir_sys::MlirLLVMLinkage_MlirLLVMLinkageExternal,
            Linkage::Internal => mlir_sys::MlirLLVMLinkage_MlirLLVMLinkageInternal,
            Linkage::Private => mlir_sys::MlirLLVMLinkage_MlirLLVMLinkagePrivate,
        };
        // SAFETY: the context is alive and has loaded the llvm dialect, and the result belongs to it.
        unsafe { Attribute::from_raw(mlir_sys::mlirLLVMLinkageAttrGet(self.context.to_raw(), linkage)) }
    }
}
