//! Building an MLIR module: where the next op goes, its location, and the values so far.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};

use melior::dialect::llvm;
use melior::ir::attribute::DenseI64ArrayAttribute;
use melior::ir::operation::{OperationBuilder, OperationLike};
use melior::ir::{
    Attribute, Block, BlockLike, BlockRef, Identifier, Location, Module, Operation, OperationRef, Region, RegionLike,
    Type, Value,
};

use super::lanes::Origin;
use super::types::Ty;
use crate::mlir::Context;

/// A value of the module that is being built.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Reg {
    number: usize,
    pub ty: Ty,
}

/// Appends ops to one module. Its methods take `&self`, so that calls nest as the expressions do.
pub(super) struct MlirBuilder<'c> {
    pub context: &'c Context,
    block: Cell<BlockRef<'c, 'c>>,
    location: Cell<Location<'c>>,
    values: RefCell<Vec<Value<'c, 'c>>>,
    declarations: RefCell<BTreeMap<String, Operation<'c>>>,
    /// For each lane of the vectors that are made only of unpacked lanes.
    pub origins: RefCell<HashMap<Reg, Vec<Origin>>>,
}

impl<'c> MlirBuilder<'c> {
    /// The module of the ops that `body` builds. They have `location` unless they are given another.
    pub fn module<E>(
        context: &'c Context,
        location: Location<'c>,
        body: impl FnOnce(&Self) -> Result<(), E>,
    ) -> Result<Module<'c>, E> {
        let module = Module::new(location);
        // SAFETY: the module outlives the builder, which alone holds this reference.
        let block = unsafe { BlockRef::from_raw(module.body().to_raw()) };
        let (values, declarations, origins) = Default::default();
        body(&Self { context, block: block.into(), location: location.into(), values, declarations, origins })?;
        Ok(module)
    }

    /// A region of one block with parameters of these types, which holds the ops that `body` builds.
    pub fn region<T>(&self, params: &[Ty], body: impl FnOnce(&[Reg]) -> T) -> (Region<'c>, T) {
        let region = Region::new();
        let block = region.append_block(Block::new(&[]));
        let param = |&ty: &Ty| self.reg(block.add_argument(self.ty(ty), self.location()), ty);
        let params: Vec<Reg> = params.iter().map(param).collect();
        // SAFETY: the region outlives the reference, which is taken back below.
        let outer = self.block.replace(unsafe { BlockRef::from_raw(block.to_raw()) });
        let result = body(&params);
        self.block.set(outer);
        (region, result)
    }

    /// Gives `location` to the ops that `body` builds.
    pub fn at<T>(&self, location: Location<'c>, body: impl FnOnce() -> T) -> T {
        let outer = self.location.replace(location);
        let result = body();
        self.location.set(outer);
        result
    }

    pub fn location(&self) -> Location<'c> {
        self.location.get()
    }

    pub fn ty(&self, ty: Ty) -> Type<'c> {
        ty.to_mlir(self.context)
    }

    pub fn types(&self, types: impl IntoIterator<Item = Ty>) -> Vec<Type<'c>> {
        types.into_iter().map(|ty| self.ty(ty)).collect()
    }

    pub fn value(&self, reg: Reg) -> Value<'c, 'c> {
        self.values.borrow()[reg.number]
    }

    pub fn values(&self, regs: &[Reg]) -> Vec<Value<'c, 'c>> {
        regs.iter().map(|&reg| self.value(reg)).collect()
    }

    fn reg(&self, value: Value<'c, 'c>, ty: Ty) -> Reg {
        let mut values = self.values.borrow_mut();
        values.push(value);
        Reg { number: values.len() - 1, ty }
    }

    /// Starts the op `name`, which is appended once it is told its results.
    pub fn op<'b>(&'b self, name: &'b str, operands: &[Reg]) -> PendingOp<'b, 'c> {
        let op = OperationBuilder::new(name, self.location()).add_operands(&self.values(operands));
        PendingOp { mlir: self, op }
    }

    pub fn append(&self, op: Operation<'c>) -> OperationRef<'c, 'c> {
        self.context.count_op();
        self.block.get().append_operation(op)
    }

    /// Appends an op whose results have these types.
    pub fn results(&self, op: Operation<'c>, types: &[Ty]) -> Vec<Reg> {
        self.append(op).results().zip(types).map(|(result, &ty)| self.reg(result.into(), ty)).collect()
    }

    /// Appends an op whose one result has this type.
    pub fn result(&self, op: Operation<'c>, ty: Ty) -> Reg {
        self.results(op, &[ty])[0]
    }

    /// Notes a function or global that the module needs once.
    pub fn declare(&self, name: &str, declaration: impl FnOnce() -> Operation<'c>) {
        if !self.declarations.borrow().contains_key(name) {
            let declaration = declaration();
            self.declarations.borrow_mut().insert(name.into(), declaration);
        }
    }

    /// Appends what has been declared, in the order of the names.
    pub fn append_declarations(&self) {
        for declaration in self.declarations.take().into_values() {
            self.append(declaration);
        }
    }
}

/// An op that is still being described.
#[must_use]
pub(super) struct PendingOp<'b, 'c> {
    mlir: &'b MlirBuilder<'c>,
    op: OperationBuilder<'c>,
}

impl<'c> PendingOp<'_, 'c> {
    pub fn with(self, name: &str, attribute: Attribute<'c>) -> Self {
        Self { op: self.op.add_attributes(&[(Identifier::new(self.mlir.context, name), attribute)]), ..self }
    }

    pub fn with_all(self, attributes: &[(&str, Attribute<'c>)]) -> Self {
        attributes.iter().fold(self, |op, &(name, attribute)| op.with(name, attribute))
    }

    /// Adds a unit attribute if `is_set`.
    pub fn flag(self, name: &str, is_set: bool) -> Self {
        let unit = self.mlir.unit();
        if is_set { self.with(name, unit) } else { self }
    }

    pub fn region(self, region: Region<'c>) -> Self {
        Self { op: self.op.add_regions([region]), ..self }
    }

    /// The op, which is in no block yet.
    pub fn detached(self, results: &[Type<'c>]) -> Operation<'c> {
        self.op.add_results(results).build().expect("only the inference of result types can fail")
    }

    pub fn effect(self) {
        self.mlir.append(self.detached(&[]));
    }

    pub fn result(self, ty: Ty) -> Reg {
        let mlir = self.mlir;
        mlir.result(self.detached(&[mlir.ty(ty)]), ty)
    }

    pub fn results(self, types: &[Ty]) -> Vec<Reg> {
        let mlir = self.mlir;
        mlir.results(self.detached(&mlir.types(types.iter().copied())), types)
    }

    /// The first `count` fields of the op's one result, which is a struct of `fields`.
    pub fn fields(self, fields: &[Ty], count: usize) -> Vec<Reg> {
        let (mlir, context) = (self.mlir, self.mlir.context);
        let ty = llvm::r#type::r#struct(context, &mlir.types(fields.iter().copied()), false);
        let whole: Vec<Value> = mlir.append(self.detached(&[ty])).results().map(Value::from).collect();
        let field = |(&ty, position): (&Ty, i64)| {
            let position = DenseI64ArrayAttribute::new(context, &[position]);
            mlir.result(llvm::extract_value(context, whole[0], position, mlir.ty(ty), mlir.location()), ty)
        };
        fields[..count].iter().zip(0..).map(field).collect()
    }
}
