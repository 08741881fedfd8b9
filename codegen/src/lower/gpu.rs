//! The entry point and the target-specific ops of a GPU kernel.

use std::ffi::CStr;

use melior::dialect::arith::CmpiPredicate;
use melior::ir::attribute::ArrayAttribute;
use primfuse_dialects::{
    Combine, DType, Entry, Error, Fault, Function, GpuTarget, GroupProduct, Location, Result, ScalarOp, TableLayout,
    ensure,
};

use super::attributes::Linkage;
use super::builder::{MlirBuilder, Reg};
use super::gpu_memory::{self, CLUSTER, GENERIC, GLOBAL, SHARED, inline_ptx};
use super::locations::Locator;
use super::symbols::Signature;
use super::types::Ty;
use super::{Access, Backend, Grid, body, gpu_float8, gpu_groups, scalar};
use crate::libdevice;
use crate::mlir::FixedAttribute;

const MAX_PARAMETER_BYTES: usize = 32764;

/// The global that holds all of a block's shared memory.
const SHARED_MEMORY: &str = "shared$0";

/// The llvm dialect's number for an atomic that orders no other access.
const MONOTONIC: usize = 2;

/// The operations of `llvm.atomicrmw`, by the llvm dialect's numbers.
#[derive(Clone, Copy)]
enum AtomicOp {
    Add = 1,
    Max = 7,
    Min = 8,
    FloatAdd = 11,
}

struct Gpu<'a, 'c> {
    mlir: &'a MlirBuilder<'c>,
    entry_name: &'a str,
    target: &'a GpuTarget,
    grid: Grid,
    uses_warp_groups: bool,
    shared_alignment: usize,
    /// How much of the block's shared memory this body has taken.
    shared_bytes: usize,
}

pub(super) fn build_module(mlir: &MlirBuilder, locator: Locator, entry: &Entry, target: &GpuTarget) -> Result<()> {
    let (region, outcome) = mlir.region(&[], |_| build_symbols(mlir, locator, entry, target));
    outcome.map(|()| mlir.op("gpu.module", &[]).with("sym_name", mlir.string("kernels")).region(region).effect())
}

fn build_symbols(mlir: &MlirBuilder, locator: Locator, entry: &Entry, target: &GpuTarget) -> Result<()> {
    // A block runs one body, so the bodies overlay their shared memory.
    let mut shared_bytes = 0;
    for (number, kernel) in entry.bodies.iter().enumerate() {
        let grid = Grid::of(kernel)?;
        ensure!(grid.threads % 32 == 0, "@{} was not scheduled for a GPU", kernel.name);
        ensure!(grid.cluster == 1 || target.sm >= 90, "clusters need sm_90, not sm_{}", target.sm);
        ensure!(grid.cluster == 1 || entry.table.is_none(), "a packed launch cannot have clusters");
        let params = [body::argument_types(kernel, GLOBAL), vec![Ty::I32]].concat();
        let (uses_warp_groups, shared_alignment) = (kernel.uses_warp_groups(), kernel.shared_alignment());
        ensure!(!uses_warp_groups || target.has_warp_groups, "`kernel.group_mma` needs sm_90a, not sm_{}", target.sm);
        let entry_name = &*entry.name;
        let backend =
            |_: &[Reg]| Gpu { mlir, entry_name, target, grid, uses_warp_groups, shared_alignment, shared_bytes: 0 };
        let gpu = body::build_function(mlir, locator, kernel, number, &params, backend)?;
        shared_bytes = gpu.shared_bytes.max(shared_bytes);
    }
    match entry.table {
        Some(table) => build_dispatcher(mlir, entry, table)?,
        None => build_entry_point(mlir, entry)?,
    }
    ensure!(
        shared_bytes <= target.shared_bytes() - 1024,
        "sm_{} has less than {shared_bytes} bytes of shared memory for a block",
        target.sm
    );
    if shared_bytes > 0 {
        let (linkage, bytes) =
            if entry.dynamic_shared_bytes() > 0 { (Linkage::External, 0) } else { (Linkage::Internal, shared_bytes) };
        let alignment = entry.bodies.iter().map(Function::shared_alignment).max().unwrap_or(1);
        let attributes = [("addr_space", mlir.integer(Ty::I32, 3)), ("alignment", mlir.integer(Ty::I64, alignment))];
        mlir.global(SHARED_MEMORY, linkage, bytes, &attributes);
    }
    mlir.append_declarations();
    Ok(())
}

/// The intrinsics that read a thread's and a block's number, each with a bound on its result.
///
/// The bounds let LLVM prove indices non-negative, and so divide them more cheaply. They are given to LLVM itself,
/// because MLIR's C API cannot build a range.
pub(crate) fn register_bounds(entry: &Entry) -> Result<[(&'static CStr, u32); 2]> {
    let Grid { blocks, threads, .. } = Grid::of(&entry.bodies[0])?;
    let bound = |end: Option<i64>| end.unwrap_or(i64::MAX).clamp(1, i32::MAX.into()) as u32;
    Ok([
        (c"llvm.nvvm.read.ptx.sreg.tid.x", bound(Some(threads as i64))),
        (c"llvm.nvvm.read.ptx.sreg.ctaid.x", bound(blocks.filter(|_| entry.table.is_none()))),
    ])
}

fn block_id(mlir: &MlirBuilder) -> Reg {
    mlir.op("nvvm.read.ptx.sreg.ctaid.x", &[]).result(Ty::I32)
}

fn entry_signature<'a, 'c>(mlir: &MlirBuilder<'c>, entry: &'a Entry, params: &'a [Ty]) -> Result<Signature<'a, 'c>> {
    let Grid { threads, cluster, .. } = Grid::of(&entry.bodies[0])?;
    let along_x = |count: usize| match i32::try_from(count) {
        Ok(count) => Ok(mlir.i32_array(&[count, 1, 1])),
        Err(_) => Err(Error::invalid(format!("no GPU has blocks or clusters of {count}"))),
    };
    let signature = mlir
        .signature(&entry.name, params, None)
        .with("gpu.kernel", mlir.unit())
        .with("nvvm.kernel", mlir.unit())
        .with("nvvm.maxntid", along_x(threads)?);
    Ok(if cluster > 1 { signature.with("nvvm.cluster_dim", along_x(cluster)?) } else { signature })
}

fn build_entry_point(mlir: &MlirBuilder, entry: &Entry) -> Result<()> {
    let params = body::argument_types(&entry.bodies[0], GLOBAL);
    ensure!(8 * params.len() <= MAX_PARAMETER_BYTES, "a GPU kernel cannot take {} arguments", params.len());
    mlir.function(entry_signature(mlir, entry, &params)?, |arguments| {
        body::call(mlir, 0, &[arguments, &[block_id(mlir)]].concat());
        mlir.returns(None);
    });
    Ok(())
}

/// The entry point of a packed launch, which finds its block's row of the table and runs that row's body.
fn build_dispatcher(mlir: &MlirBuilder, entry: &Entry, TableLayout { capacity, row_words }: TableLayout) -> Result<()> {
    let words = capacity.saturating_mul(row_words);
    ensure!((1..=MAX_PARAMETER_BYTES / 8).contains(&words), "a table cannot have {words} words");
    let fits = |kernel: &Function| body::argument_types(kernel, GLOBAL).len() < row_words;
    ensure!(entry.bodies.iter().all(fits), "a row of {row_words} words is too short for the arguments");
    let signature = entry_signature(mlir, entry, &[GENERIC])?.with_pointers(&[
        ("llvm.byval", mlir.array_type(Ty::I64, words)),
        ("llvm.align", mlir.integer(Ty::I64, 8)),
        ("nvvm.grid_constant", mlir.unit()),
    ]);
    mlir.function(signature, |params| {
        let table = params[0];
        let int = |value: usize| mlir.constant(Ty::I32, value as u64);
        let row_at = |word: Reg| mlir.address(table, word, Ty::I64);
        let block = block_id(mlir);

        // A binary search, unrolled and without branches, for the last row that starts at or before this block.
        let (mut word, mut rows) = (int(0), capacity);
        while rows > 1 {
            let middle = mlir.uniform("arith.addi", &[word, int(rows / 2 * row_words)]);
            let starts = mlir.load(row_at(middle), Ty::I32, 8);
            word = mlir.select(mlir.compare_integers(CmpiPredicate::Sle, starts, block), middle, word);
            rows -= rows / 2;
        }

        let row = row_at(word);
        let [first_block, chosen] = [0, 4].map(|bytes| mlir.load(mlir.offset(row, bytes), Ty::I32, 4));
        let block = mlir.uniform("arith.subi", &[block, first_block]);
        // The mask changes nothing, but tells LLVM the sign.
        let block = mlir.uniform("arith.andi", &[block, int(i32::MAX as usize)]);
        for (number, kernel) in entry.bodies.iter().enumerate() {
            let is_chosen =
                (entry.bodies.len() > 1).then(|| mlir.compare_integers(CmpiPredicate::Eq, chosen, int(number)));
            mlir.when(is_chosen, || {
                let load = |(position, ty)| mlir.load(mlir.offset(row, 8 + 8 * position), ty, 8);
                let arguments = body::argument_types(kernel, GLOBAL).into_iter().enumerate().map(load);
                body::call(mlir, number, &arguments.chain([block]).collect::<Vec<_>>());
            });
        }
        mlir.returns(None);
    });
    Ok(())
}

impl Gpu<'_, '_> {
    /// Rounds `f32` lanes to a 16-bit float, two with each instruction.
    ///
    /// LLVM's own op for this gives a vector, which it then takes apart and joins again at three times the cost.
    fn narrow(&self, x: Reg, dtype: DType) -> Reg {
        let (mlir, lanes) = (self.mlir, x.ty.lanes);
        let ptx = format!("cvt.rn.{dtype}x2.f32 $0, $1, $2;");
        let pair = |pair: &[Reg]| inline_ptx(mlir, &ptx, "=r,f,f", &[pair[pair.len() - 1], pair[0]]).result(Ty::I32);
        let words: Vec<Reg> = mlir.split(x).chunks(2).map(pair).collect();
        mlir.unpack(mlir.join(&words), Ty::int(16, lanes))
    }

    fn widen_bf16(&self, x: Reg) -> Reg {
        let (mlir, wide) = (self.mlir, self.mlir.resize(x, 32, true));
        mlir.bitcast(mlir.uniform("arith.shli", &[wide, mlir.constant(wide.ty, 16)]), Ty::of(DType::F32, x.ty.lanes))
    }

    /// The address of a C string.
    fn string(&self, text: &str) -> Reg {
        let hash = text.bytes().fold(0u64, |hash, byte| hash.wrapping_mul(0x0100_0000_01b3) ^ u64::from(byte));
        let (mlir, name, text) = (self.mlir, format!("text.{hash:x}"), format!("{text}\0"));
        mlir.global(&name, Linkage::Private, text.len(), &[("constant", mlir.unit()), ("value", mlir.string(&text))]);
        mlir.address_of(&name, GENERIC)
    }

    /// Joins `x` to the element at `address` by compare-and-swap, for the combinations that have no instruction.
    fn swap_until_joined(&self, address: Reg, x: Reg, combine: Combine, dtype: DType) {
        let (mlir, bits) = (self.mlir, Ty::int(x.ty.bits(), 1));
        mlir.retry(mlir.load(address, bits, bits.bits() / 8), |expected| {
            let joined = scalar::lower(mlir, self, combine.op(), &[mlir.bitcast(expected, x.ty), x], [dtype; 2]);
            let seen = mlir
                .op("llvm.cmpxchg", &[address, expected, mlir.bitcast(joined, bits)])
                .with("syncscope", mlir.string("device"))
                .with("success_ordering", mlir.integer(Ty::I64, MONOTONIC))
                .with("failure_ordering", mlir.integer(Ty::I64, MONOTONIC))
                .fields(&[bits, Ty::int(1, 1)], 1)[0];
            (mlir.compare_integers(CmpiPredicate::Ne, seen, expected), seen)
        });
    }
}

impl Backend for Gpu<'_, '_> {
    fn computes_in_pairs(&self) -> bool {
        self.target.has_ampere_instructions()
    }

    fn thread_id(&self) -> Reg {
        self.mlir.op("nvvm.read.ptx.sreg.tid.x", &[]).result(Ty::I32)
    }

    fn shared(&mut self, bytes: usize) -> Result<Reg> {
        let start = self.shared_bytes.next_multiple_of(self.shared_alignment);
        self.shared_bytes = start.saturating_add(bytes.max(1));
        Ok(self.mlir.offset(self.mlir.address_of(SHARED_MEMORY, SHARED), start))
    }

    fn load(&self, access: Access, constant: bool) -> Reg {
        gpu_memory::load(self.mlir, access, constant)
    }

    fn store(&self, access: Access, x: Reg) {
        gpu_memory::store(self.mlir, access, x);
    }

    fn load_matrices(&self, rows: Access, transposed: bool) -> Result<Reg> {
        Ok(gpu_memory::load_matrices(self.mlir, rows, transposed))
    }

    fn copy_async(&self, to: Access, from: Access) -> Result<()> {
        ensure!(self.target.has_ampere_instructions(), "`kernel.copy_async` needs sm_80, not sm_{}", self.target.sm);
        gpu_memory::copy_async(self.mlir, to, from);
        Ok(())
    }

    fn await_copies(&self) {
        if self.target.has_ampere_instructions() {
            inline_ptx(self.mlir, "cp.async.wait_all;", "~{memory}", &[]).flag("has_side_effects", true).effect();
        }
    }

    /// A single element is not worth an instruction: a GPU asks for ranges.
    fn prefetch(&self, _address: Reg) {}

    fn prefetch_range(&self, address: Reg, bytes: usize) {
        if self.target.sm >= 90 {
            let ptx = format!("cp.async.bulk.prefetch.L2.global [$0], {bytes};");
            inline_ptx(self.mlir, &ptx, "l", &[address]).flag("has_side_effects", true).effect();
        }
    }

    fn atomic(&self, access: Access, x: Reg, combine: Combine, dtype: DType) -> Result<()> {
        let (mlir, lanes) = (self.mlir, self.mlir.split(x));
        if lanes.len() > 1 && self.target.sm < 90 {
            return lanes.into_iter().zip(0..).try_for_each(|(lane, offset)| {
                let index = mlir.uniform("arith.addi", &[access.index, mlir.constant(access.index.ty, offset)]);
                self.atomic(Access { index, ..access }, lane, combine, dtype)
            });
        }
        let address = mlir.address(access.base, access.index, lanes[0].ty);
        if lanes.len() > 1 {
            let (ptx, operands) = ("red.global.add.v4.f32 [$0], {$1, $2, $3, $4};", [vec![address], lanes].concat());
            let add =
                || inline_ptx(mlir, ptx, "l,f,f,f,f,~{memory}", &operands).flag("has_side_effects", true).effect();
            mlir.when(access.mask, add);
            return Ok(());
        }
        let instruction = match (combine, dtype.is_float()) {
            (Combine::Sum, true) => Some(AtomicOp::FloatAdd),
            (Combine::Sum, false) => Some(AtomicOp::Add),
            (Combine::Min, false) => Some(AtomicOp::Min),
            (Combine::Max, false) => Some(AtomicOp::Max),
            _ => None,
        };
        mlir.when(access.mask, || match instruction {
            Some(op) => {
                mlir.op("llvm.atomicrmw", &[address, x])
                    .with("bin_op", mlir.integer(Ty::I64, op as usize))
                    .with("syncscope", mlir.string("device"))
                    .with("ordering", mlir.integer(Ty::I64, MONOTONIC))
                    .result(x.ty);
            }
            None => self.swap_until_joined(address, x, combine, dtype),
        });
        Ok(())
    }

    fn exchange(&self, x: Reg, xor: usize) -> Result<Reg> {
        let mlir = self.mlir;
        let [warp, xor, last_lane] = [u64::MAX, xor as u64, 31].map(|value| mlir.constant(Ty::I32, value));
        let kind = mlir.context.fixed_attribute(FixedAttribute::ButterflyShuffle);
        let shuffle_word = |word: &[Reg]| {
            mlir.op("nvvm.shfl.sync", &[warp, word[0], xor, last_lane]).with("kind", kind).result(Ty::I32)
        };
        let shuffle = |words: Reg| mlir.each_lane(&[words], shuffle_word);
        let (lane_bits, bits) = (x.ty.bits(), x.ty.bits() * x.ty.lanes);
        Ok(match lane_bits {
            32 | 64 => mlir.bitcast(shuffle(mlir.bitcast(x, Ty::int(32, bits / 32))), x.ty),
            _ if bits % 32 == 0 => mlir.unpack(shuffle(mlir.pack(x, 32)), x.ty),
            _ => mlir.resize(shuffle(mlir.resize(x, 32, false)), lane_bits, false),
        })
    }

    /// Inline PTX with side effects, which LLVM cannot sink into a branch that only some of the warp takes.
    fn mma(&self, a: Reg, b: Reg, c: Reg, dtype: DType) -> Result<Reg> {
        ensure!(self.target.has_ampere_instructions(), "`kernel.mma` needs sm_80, not sm_{}", self.target.sm);
        let mlir = self.mlir;
        let registers = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}";
        let (depth, factor) = if dtype == DType::F32 { (8, "tf32".into()) } else { (16, dtype.to_string()) };
        let ptx = format!("mma.sync.aligned.m16n8k{depth}.row.col.f32.{factor}.{factor}.f32 {registers};");
        let operands = [mlir.pack(a, 32), mlir.pack(b, 32), c].map(|x| mlir.split(x)).concat();
        let op = inline_ptx(mlir, &ptx, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", &operands).flag("has_side_effects", true);
        Ok(mlir.join(&op.fields(&[c.ty.with_lanes(1); 4], 4)))
    }

    fn group_mma(&self, product: GroupProduct<Reg>, dtype: DType) -> Result<Vec<Reg>> {
        Ok(gpu_groups::multiply(self.mlir, product, dtype))
    }

    fn await_previous(&self) -> Result<()> {
        ensure!(self.target.sm >= 90, "`kernel.await` needs sm_90, not sm_{}", self.target.sm);
        for ptx in ["griddepcontrol.wait;", "griddepcontrol.launch_dependents;"] {
            inline_ptx(self.mlir, ptx, "~{memory}", &[]).flag("has_side_effects", true).effect();
        }
        Ok(())
    }

    fn barrier(&self, cluster: bool) {
        if self.uses_warp_groups {
            gpu_groups::publish_tiles(self.mlir);
        }
        if cluster && self.grid.cluster > 1 {
            self.mlir.op("nvvm.cluster.arrive", &[]).effect();
            self.mlir.op("nvvm.cluster.wait", &[]).effect();
        } else {
            self.mlir.op("nvvm.barrier0", &[]).effect();
        }
    }

    fn linger(&self) {
        if self.grid.cluster > 1 {
            self.mlir.op("nvvm.cluster.arrive.relaxed", &[]).effect();
            self.mlir.op("nvvm.cluster.wait", &[]).effect();
        }
    }

    fn load_peer(&self, access: Access, rank: Reg) -> Reg {
        let mlir = self.mlir;
        let mut address = mlir.address(access.base, access.index, access.ty);
        if self.grid.cluster > 1 {
            address = mlir.op("nvvm.mapa", &[address, rank]).result(CLUSTER);
        }
        mlir.load(address, access.ty, access.align)
    }

    fn assert(&self, ok: Reg, fault: Fault, location: &Location) {
        let mlir = self.mlir;
        mlir.when(Some(mlir.uniform("arith.xori", &[ok, mlir.constant(ok.ty, 1)])), || {
            let (message, file) = (self.string(fault.message()), self.string(location.file.as_deref().unwrap_or("")));
            let line = mlir.constant(Ty::I32, location.line.into());
            let character_bytes = mlir.constant(Ty::I64, 1);
            let arguments = [message, file, line, self.string(self.entry_name), character_bytes];
            let (name, params) = ("__assertfail", arguments.map(|argument| argument.ty));
            let no_return = ArrayAttribute::new(mlir.context, &[mlir.string("noreturn")]);
            mlir.import(mlir.signature(name, &params, None).with("passthrough", no_return.into()));
            mlir.call(name, &arguments).effect();
        });
    }

    fn instruction(&self, op: ScalarOp, approx: bool, operands: &[Reg], [from, to]: [DType; 2]) -> Option<Reg> {
        let x = operands[operands.len() - 1];
        let name = match op {
            ScalarOp::Convert if to.is_float8() => return Some(gpu_float8::narrow(self.mlir, x, to.float8()?, approx)),
            ScalarOp::Convert if from.is_float8() => return Some(gpu_float8::widen(self.mlir, x, from.float8()?)),
            ScalarOp::Convert if to.is_half() && self.target.has_ampere_instructions() => {
                return Some(self.narrow(x, to));
            }
            ScalarOp::Convert if from == DType::BF16 => return Some(self.widen_bf16(x)),
            ScalarOp::Div if approx => "llvm.nvvm.rcp.approx.ftz.f",
            ScalarOp::Sqrt if approx => "llvm.nvvm.sqrt.approx.ftz.f",
            ScalarOp::Rsqrt if approx => "llvm.nvvm.rsqrt.approx.ftz.f",
            ScalarOp::Exp2 if approx => "llvm.nvvm.ex2.approx.ftz.f32",
            ScalarOp::Log2 if approx => "llvm.nvvm.lg2.approx.ftz.f",
            // All that libdevice's `rsqrtf` does, without the cost of linking it.
            ScalarOp::Rsqrt if from == DType::F32 => "llvm.nvvm.rsqrt.approx.f",
            _ => return None,
        };
        Some(self.mlir.each_lane(&[x], |lane| self.mlir.intrinsic(name, lane).result(lane[0].ty)))
    }

    fn call_library(&self, name: &str, operands: &[Reg]) -> Reg {
        let name = format!("{}{name}", libdevice::PREFIX);
        self.mlir.each_lane(operands, |lane| self.mlir.call_imported(&name, lane))
    }
}
