//! The lowering of a kernel's ops that both targets share.

use melior::dialect::arith::CmpiPredicate;
use primfuse_dialects::{
    Block, DType, Error, Function, GroupProduct, KernelOp, Op, OpKind, Prim, Result, Space, Type, Value, ensure,
};

use super::attributes::Linkage;
use super::builder::{MlirBuilder, Reg};
use super::locations::Locator;
use super::types::Ty;
use super::{Access, Backend, gpu_words, scalar};
use crate::select::Selection;

/// The types of a kernel's argument words: a `pointer` for each parameter, and then its symbols.
pub(super) fn argument_types(kernel: &Function, pointer: Ty) -> Vec<Ty> {
    let pointers = kernel.body.params.iter().map(|_| pointer);
    pointers.chain(kernel.sizes.symbols.iter().map(|_| Ty::I64)).collect()
}

/// Calls the function that [`build_function`] built for the body with this number.
pub(super) fn call(mlir: &MlirBuilder, number: usize, arguments: &[Reg]) {
    mlir.call(&format!("body.{number}"), arguments).effect();
}

/// Builds `kernel` as a function of `params`: its argument words, its block's number, and any that its backend adds.
/// `backend` makes the backend from those that it adds. It is returned, since it has counted what the body needs.
pub(super) fn build_function<B: Backend>(
    mlir: &MlirBuilder,
    locator: Locator,
    kernel: &Function,
    number: usize,
    params: &[Ty],
    backend: impl FnOnce(&[Reg]) -> B,
) -> Result<B> {
    let is_global = |&param: &Value| matches!(kernel.ty(param), Type::Pointer(_, Space::Global));
    ensure!(kernel.body.params.iter().all(is_global), "the parameters of a kernel must be global pointers");
    let name = format!("body.{number}");
    let signature = mlir.signature(&name, params, None);
    let signature = signature.with("linkage", mlir.linkage(Linkage::Internal)).with("always_inline", mlir.unit());
    let build = |params: &[Reg]| {
        let (pointers, rest) = params.split_at(kernel.body.params.len());
        let (symbols, rest) = rest.split_at(kernel.sizes.symbols.len());
        let (block_id, mut backend) = (rest[0], backend(&rest[1..]));
        let (regs, constant) = (vec![block_id; kernel.types.len()], constant_pointers(kernel));
        let selection = backend.computes_in_pairs().then(|| Selection::new(kernel));
        let selection = selection.as_ref();
        let mut body =
            Body { mlir, locator, backend: &mut backend, kernel, symbols, block_id, regs, constant, selection };
        body.block(&kernel.body, pointers)?;
        mlir.returns(None);
        Ok(backend)
    };
    mlir.at(locator.to_mlir(mlir.context, &kernel.location), || mlir.function(signature, build))
}

/// For each value, whether it is a parameter whose memory nothing writes while the kernel runs.
///
/// A kernel that awaits has none, because `ptxas` moves constant loads across the wait: even those of weights, which it
/// would issue only after it.
fn constant_pointers(kernel: &Function) -> Vec<bool> {
    let mut constant = vec![false; kernel.types.len()];
    let awaits = kernel.await_position().is_some();
    kernel.body.params.iter().for_each(|param| constant[param.index()] = !awaits);
    kernel.body.walk(&mut |op| {
        if !matches!(
            op.kind,
            OpKind::Kernel(
                KernelOp::Load { .. } | KernelOp::CopyAsync | KernelOp::Prefetch | KernelOp::PrefetchRange { .. }
            )
        ) {
            let yielded = op.regions.iter().flat_map(|region| &region.results);
            op.operands.iter().chain(yielded).for_each(|value| constant[value.index()] = false);
        }
    });
    constant
}

struct Body<'a, 'c> {
    mlir: &'a MlirBuilder<'c>,
    locator: Locator<'a>,
    backend: &'a mut dyn Backend,
    kernel: &'a Function,
    symbols: &'a [Reg],
    block_id: Reg,
    /// What each value has become. An entry is set before it is read.
    regs: Vec<Reg>,
    constant: Vec<bool>,
    /// Present on a GPU that has the instructions.
    selection: Option<&'a Selection>,
}

impl Body<'_, '_> {
    fn block(&mut self, block: &Block, params: &[Reg]) -> Result<Vec<Reg>> {
        self.define(&block.params, params);
        let selection = self.selection;
        for op in block.ops.iter().filter(|op| selection.is_none_or(|selection| selection.needs(op))) {
            let (mlir, location) = (self.mlir, self.locator.to_mlir(self.mlir.context, &op.location));
            let results = mlir.at(location, || self.op(op)).map_err(|error| error.at(&op.location))?;
            self.define(&op.results, &results);
        }
        Ok(self.regs(&block.results))
    }

    fn define(&mut self, values: &[Value], regs: &[Reg]) {
        values.iter().zip(regs).for_each(|(value, &reg)| self.regs[value.index()] = reg);
    }

    fn regs(&self, values: &[Value]) -> Vec<Reg> {
        values.iter().map(|value| self.regs[value.index()]).collect()
    }

    fn dtype(&self, value: Value) -> DType {
        self.kernel.ty(value).dtype().unwrap_or(DType::I64)
    }

    fn ty(&self, value: Value) -> Ty {
        Ty::of(self.dtype(value), self.kernel.ty(value).lanes())
    }

    /// The type in which a value crosses into or out of a region. Weights cross as the words that they were loaded in,
    /// or LLVM would give each lane a register.
    fn carrier(&self, ty: Ty) -> Ty {
        let bits = ty.bits() * ty.lanes;
        let is_packed = self.selection.is_some() && matches!(ty.bits(), 8 | 16) && bits.is_multiple_of(32);
        if is_packed { Ty::int(32, bits / 32) } else { ty }
    }

    fn pack(&self, regs: &[Reg]) -> Vec<Reg> {
        regs.iter().map(|&x| if self.carrier(x.ty) == x.ty { x } else { self.mlir.pack(x, 32) }).collect()
    }

    /// The reverse of [`Body::pack`], for the registers of `values`.
    fn unpack(&self, regs: &[Reg], values: &[Value]) -> Vec<Reg> {
        let unpack = |(&x, &value): (&Reg, &Value)| {
            if x.ty.is_pointer() || x.ty == self.ty(value) { x } else { self.mlir.unpack(x, self.ty(value)) }
        };
        regs.iter().zip(values).map(unpack).collect()
    }

    fn op(&mut self, op: &Op) -> Result<Vec<Reg>> {
        let mlir = self.mlir;
        let operands = self.regs(&op.operands);
        let (dtype, ty) = op.results.first().map_or((DType::I64, Ty::I64), |&x| (self.dtype(x), self.ty(x)));
        if let Some(words) = self.selection.and_then(|selection| selection.words(op)) {
            return Ok(vec![gpu_words::lower(mlir, words, &self.regs, ty)]);
        }
        let result = match &op.kind {
            &OpKind::Scalar { op: scalar, approx } => {
                let dtypes = [self.dtype(op.operands[operands.len() - 1]), dtype];
                let special = self.backend.instruction(scalar, approx, &operands, dtypes);
                special.unwrap_or_else(|| scalar::lower(mlir, self.backend, scalar, &operands, dtypes))
            }
            OpKind::Prim(Prim::Constant { value }) => mlir.constant(ty, value.to_bits(dtype)),
            OpKind::Prim(Prim::Iota { .. }) => mlir.sequence(ty, |lane| lane),
            OpKind::Prim(Prim::Size { value }) => {
                let position = self.kernel.sizes.symbols.iter().position(|(own, _)| value.as_symbol() == Some(own));
                let position = position.ok_or_else(|| Error::invalid(format!("the kernel has no symbol {value}")))?;
                mlir.resize(self.symbols[position], ty.bits(), true)
            }
            OpKind::Kernel(kind) => return self.kernel_op(kind, op, &operands, ty),
            other => return Err(Error::invalid(format!("`{}` cannot appear in a kernel", other.name()))),
        };
        Ok(vec![result])
    }

    /// `ty` is the type of the first result, if there is one.
    fn kernel_op(&mut self, kind: &KernelOp, op: &Op, operands: &[Reg], ty: Ty) -> Result<Vec<Reg>> {
        let mlir = self.mlir;
        let access = |ty: Ty, align: usize, mask_position: usize| {
            let mask = operands.get(mask_position).copied();
            Access { base: operands[0], index: operands[1], mask, ty: ty.stored(), align }
        };
        let from_memory =
            |x: Reg| if x.ty == ty { x } else { mlir.compare_integers(CmpiPredicate::Ne, x, mlir.constant(x.ty, 0)) };
        let result = match *kind {
            KernelOp::BlockId => Some(mlir.resize(self.block_id, ty.bits(), false)),
            KernelOp::ThreadId => Some(mlir.resize(self.backend.thread_id(), ty.bits(), false)),
            KernelOp::Shared { elements } => {
                Some(self.backend.shared(elements.saturating_mul(ty.stored().bits() / 8))?)
            }
            KernelOp::Load { align } => {
                Some(from_memory(self.backend.load(access(ty, align, 2), self.constant[op.operands[0].index()])))
            }
            KernelOp::LoadMatrices { transposed } => {
                Some(self.backend.load_matrices(access(ty, KernelOp::CHUNK_BYTES, 2), transposed)?)
            }
            KernelOp::CopyAsync => {
                let from = access(Ty::of(self.dtype(op.operands[0]), 1), KernelOp::CHUNK_BYTES, 4);
                self.backend.copy_async(
                    Access { mask: None, ..from },
                    Access { base: operands[2], index: operands[3], ..from },
                )?;
                None
            }
            KernelOp::AwaitCopies => {
                self.backend.await_copies();
                None
            }
            KernelOp::LoadPeer => {
                Some(from_memory(self.backend.load_peer(access(ty, ty.stored().bits() / 8, 3), operands[2])))
            }
            KernelOp::Pick { ref lanes } => {
                ensure!(!lanes.is_empty(), "a vector needs at least one lane");
                Some(mlir.pick(operands, lanes.iter().copied()))
            }
            KernelOp::LookUp => {
                let [table, places] = [operands[0], operands[1]];
                Some(self.backend.permute(table, places).unwrap_or_else(|| mlir.look_up(table, places)))
            }
            KernelOp::Exchange { xor } => Some(self.backend.exchange(operands[0], xor)?),
            KernelOp::Mma => {
                Some(self.backend.mma(operands[0], operands[1], operands[2], self.dtype(op.operands[0]))?)
            }
            KernelOp::GroupMma { .. } => {
                let product = GroupProduct::of(kind, operands, op.results.len());
                let product = product.ok_or_else(|| Error::invalid("`kernel.group_mma` lacks operands"))?;
                return self.backend.group_mma(product, self.dtype(op.operands[0]));
            }
            KernelOp::Await => {
                self.backend.await_previous()?;
                None
            }
            KernelOp::Store { align } => {
                let x = operands[2];
                self.backend.store(access(x.ty, align, 3), mlir.cast("arith.extui", x, x.ty.stored()));
                None
            }
            KernelOp::Atomic { combine } => {
                let x = operands[2];
                self.backend.atomic(access(x.ty, x.ty.bits() / 8, 3), x, combine, self.dtype(op.operands[2]))?;
                None
            }
            KernelOp::Prefetch => {
                let element = Ty::of(self.dtype(op.operands[0]), 1).stored();
                self.backend.prefetch(mlir.address(operands[0], operands[1], element));
                None
            }
            KernelOp::PrefetchRange { bytes } => {
                let element = Ty::of(self.dtype(op.operands[0]), 1).stored();
                self.backend.prefetch_range(mlir.address(operands[0], operands[1], element), bytes);
                None
            }
            KernelOp::Linger => {
                self.backend.linger();
                None
            }
            KernelOp::Barrier { cluster } => {
                self.backend.barrier(cluster);
                None
            }
            KernelOp::Assert { fault } => {
                self.backend.assert(mlir.all(operands[0]), fault, &self.locator.source(&op.location));
                None
            }
            KernelOp::For => {
                let range = [mlir.constant(operands[0].ty, 0), operands[0]];
                let results = mlir.repeat(range, &self.pack(&operands[1..]), |params| {
                    let params = self.unpack(params, &op.regions[0].params);
                    self.block(&op.regions[0], &params).map(|next| self.pack(&next))
                })?;
                return Ok(self.unpack(&results, &op.results));
            }
            KernelOp::If => {
                let types: Vec<Ty> = op.results.iter().map(|&result| self.carrier(self.ty(result))).collect();
                let results = mlir.branch(operands[0], &types, |holds| {
                    self.block(&op.regions[usize::from(!holds)], &[]).map(|results| self.pack(&results))
                })?;
                return Ok(self.unpack(&results, &op.results));
            }
        };
        Ok(result.into_iter().collect())
    }
}
