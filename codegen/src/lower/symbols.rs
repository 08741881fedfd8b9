//! Functions and globals, and the ops that use them.

use melior::dialect::llvm;
use melior::ir::attribute::{ArrayAttribute, DictionaryAttribute, TypeAttribute};
use melior::ir::{Attribute, Identifier, Region};

use super::attributes::Linkage;
use super::builder::{MlirBuilder, PendingOp, Reg};
use super::types::Ty;

/// What is known of a function without its body.
pub(super) struct Signature<'a, 'c> {
    name: &'a str,
    params: &'a [Ty],
    result: Option<Ty>,
    attributes: Vec<(&'static str, Attribute<'c>)>,
    /// For every parameter that is a pointer.
    pointer_attributes: Vec<(&'static str, Attribute<'c>)>,
}

impl<'c> Signature<'_, 'c> {
    pub fn with(mut self, name: &'static str, attribute: Attribute<'c>) -> Self {
        self.attributes.push((name, attribute));
        self
    }

    /// Replaces what is said of each pointer, which is otherwise that it aliases no other.
    pub fn with_pointers(self, attributes: &[(&'static str, Attribute<'c>)]) -> Self {
        Self { pointer_attributes: attributes.into(), ..self }
    }
}

impl<'c> MlirBuilder<'c> {
    pub fn signature<'a>(&self, name: &'a str, params: &'a [Ty], result: Option<Ty>) -> Signature<'a, 'c> {
        let pointer_attributes = vec![("llvm.noalias", self.unit())];
        Signature { name, params, result, attributes: Vec::new(), pointer_attributes }
    }

    /// Defines a function. `body` takes its parameters, and must end with [`MlirBuilder::returns`].
    pub fn function<T>(&self, signature: Signature<'_, 'c>, body: impl FnOnce(&[Reg]) -> T) -> T {
        let (region, result) = self.region(signature.params, body);
        let named = |&(name, attribute): &(&str, _)| (Identifier::new(self.context, name), attribute);
        let of_pointer: Vec<_> = signature.pointer_attributes.iter().map(named).collect();
        let [pointer, other] = [&of_pointer[..], &[]].map(|all| DictionaryAttribute::new(self.context, all).into());
        let params: Vec<_> = signature.params.iter().map(|ty| if ty.is_pointer() { pointer } else { other }).collect();
        let params = ArrayAttribute::new(self.context, &params).into();
        self.header(&signature).with("arg_attrs", params).region(region).effect();
        result
    }

    pub fn returns(&self, result: Option<Reg>) {
        self.append(llvm::r#return(result.map(|result| self.value(result)), self.location()));
    }

    /// Declares a function that is defined elsewhere.
    pub fn import(&self, signature: Signature<'_, 'c>) {
        self.declare(signature.name, || self.header(&signature).region(Region::new()).detached(&[]));
    }

    fn header(&self, signature: &Signature<'_, 'c>) -> PendingOp<'_, 'c> {
        let result = signature.result.map_or_else(|| llvm::r#type::void(self.context), |ty| self.ty(ty));
        let ty = llvm::r#type::function(result, &self.types(signature.params.iter().copied()), false);
        self.op("llvm.func", &[])
            .with("sym_name", self.string(signature.name))
            .with("function_type", TypeAttribute::new(ty).into())
            .with_all(&signature.attributes)
    }

    /// Starts a call of a function that the module defines or imports.
    pub fn call(&self, name: &str, arguments: &[Reg]) -> PendingOp<'_, 'c> {
        self.without_bundles("llvm.call", arguments).with("callee", self.symbol(name))
    }

    /// Calls a library's function, whose result has the type of its first argument.
    pub fn call_imported(&self, name: &str, arguments: &[Reg]) -> Reg {
        let params: Vec<Ty> = arguments.iter().map(|argument| argument.ty).collect();
        self.import(self.signature(name, &params, Some(params[0])).with("no_unwind", self.unit()));
        self.call(name, arguments).result(params[0])
    }

    /// Starts a call of one of LLVM's intrinsics.
    pub fn intrinsic(&self, name: &str, arguments: &[Reg]) -> PendingOp<'_, 'c> {
        self.without_bundles("llvm.call_intrinsic", arguments).with("intrin", self.string(name))
    }

    fn without_bundles(&self, name: &'static str, arguments: &[Reg]) -> PendingOp<'_, 'c> {
        self.op(name, arguments)
            .with("operandSegmentSizes", self.i32_array(&[arguments.len() as i32, 0]))
            .with("op_bundle_sizes", self.i32_array(&[]))
    }

    /// Declares a global array of `bytes` bytes.
    pub fn global(&self, name: &str, linkage: Linkage, bytes: usize, attributes: &[(&str, Attribute<'c>)]) {
        self.declare(name, || {
            self.op("llvm.mlir.global", &[])
                .with("sym_name", self.string(name))
                .with("linkage", self.linkage(linkage))
                .with("global_type", self.array_type(Ty::I8, bytes))
                .with_all(attributes)
                .region(Region::new())
                .detached(&[])
        });
    }

    pub fn address_of(&self, global: &str, pointer: Ty) -> Reg {
        self.op("llvm.mlir.addressof", &[]).with("global_name", self.symbol(global)).result(pointer)
    }
}
