//! The entry point and the target-specific ops of a CPU kernel.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;

use primfuse_dialects::{Combine, CpuTarget, DType, Entry, Error, Fault, Location, Result, ScalarOp, ensure};

use super::attributes::Linkage;
use super::builder::{MlirBuilder, Reg};
use super::locations::Locator;
use super::types::{Element, Ty};
use super::{Access, Backend, Grid, body};

const POINTER: Ty = Ty::pointer(0);
const BOOL: Ty = Ty::int(1, 1);

/// A kernel runs on threads that others created, and must fit in their stacks.
const MAX_STACK_BYTES: usize = 1 << 20;

/// The loader strips this. It lets a kernel be named `exp`, and keeps LLVM from rewriting the calls.
const LIBRARY_PREFIX: &str = "libm.";

struct Cpu<'a, 'c> {
    mlir: &'a MlirBuilder<'c>,
    /// The address of the union of the faults so far.
    faults: Reg,
    stack_bytes: usize,
    vector_bytes: usize,
    /// Memory in which a masked access that has no instruction handles its lanes, and how much of it is needed.
    spill: Reg,
    spill_bytes: Cell<usize>,
    /// The same for the zeros that a load reads where its mask fails.
    zeros: Reg,
    zero_bytes: Cell<usize>,
    /// True, which LLVM cannot tell.
    opaque_true: Reg,
    /// The operand types of each function of the math library that is called on vectors, by its name and lanes.
    vector_functions: RefCell<BTreeMap<(String, usize), Vec<Ty>>>,
}

pub(super) fn build_module(mlir: &MlirBuilder, locator: Locator, entry: &Entry, target: &CpuTarget) -> Result<()> {
    let kernel = &entry.bodies[0];
    let Grid { threads, cluster, .. } = Grid::of(kernel)?;
    ensure!(threads == 1 && cluster == 1 && entry.table.is_none(), "@{} was scheduled for a GPU", kernel.name);
    let arguments = body::argument_types(kernel, POINTER);
    let params = [&arguments[..], &[Ty::I64, POINTER, POINTER, POINTER, BOOL]].concat();
    let cpu = body::build_function(mlir, locator, kernel, 0, &params, |added| {
        let (vector_bytes, [faults, spill, zeros, opaque_true]) =
            (target.vector_bytes, std::array::from_fn(|at| added[at]));
        let (spill_bytes, zero_bytes, vector_functions) = Default::default();
        Cpu {
            mlir,
            faults,
            stack_bytes: 0,
            vector_bytes,
            spill,
            spill_bytes,
            zeros,
            zero_bytes,
            opaque_true,
            vector_functions,
        }
    })?;
    build_entry_point(mlir, &entry.name, &arguments, cpu.spill_bytes.get(), cpu.zero_bytes.get());
    for ((name, _), operands) in cpu.vector_functions.take() {
        build_vector_function(mlir, &name, &operands);
    }
    mlir.append_declarations();
    Ok(())
}

fn build_entry_point(mlir: &MlirBuilder, name: &str, arguments: &[Ty], spill_bytes: usize, zero_bytes: usize) {
    let signature = mlir.signature(name, &[POINTER, Ty::I64, Ty::I64], Some(Ty::I32)).with("no_unwind", mlir.unit());
    mlir.function(signature, |params| {
        let (words, blocks) = (params[0], [params[1], params[2]]);
        let word = |(position, &ty)| mlir.load(mlir.offset(words, 8 * position), ty, 8);
        let arguments: Vec<Reg> = arguments.iter().enumerate().map(word).collect();
        let (faults, spill) = (allocate(mlir, 4, 4), allocate(mlir, spill_bytes, 1));
        mlir.store(faults, mlir.constant(Ty::I32, 0), 4);
        let zeros = allocate(mlir, zero_bytes.max(1), 64);
        mlir.store(zeros, mlir.constant(Ty::int(8, zero_bytes.max(1)), 0), 1);
        let flag = allocate(mlir, 1, 1);
        mlir.store(flag, mlir.constant(BOOL, 1), 1);
        let opaque_true = mlir.aligned("llvm.load", &[flag], 1).with("volatile_", mlir.unit()).result(BOOL);
        let Ok(_) = mlir.repeat::<Infallible>(blocks, &[], |block| {
            body::call(mlir, 0, &[&arguments[..], &[block[0], faults, spill, zeros, opaque_true]].concat());
            Ok(Vec::new())
        });
        mlir.returns(Some(mlir.load(faults, Ty::I32, 4)));
    });
}

fn build_vector_function(mlir: &MlirBuilder, name: &str, operands: &[Ty]) {
    let (own_name, imported) = (format!("{name}.{}", operands[0].lanes), format!("{LIBRARY_PREFIX}{name}"));
    let signature = mlir
        .signature(&own_name, operands, Some(operands[0]))
        .with("linkage", mlir.linkage(Linkage::Internal))
        .with("no_inline", mlir.unit())
        .with("no_unwind", mlir.unit());
    mlir.function(signature, |params| {
        mlir.returns(Some(mlir.each_lane(params, |lane| mlir.call_imported(&imported, lane))));
    });
}

fn allocate(mlir: &MlirBuilder, bytes: usize, align: usize) -> Reg {
    let one = mlir.constant(Ty::I32, 1);
    mlir.aligned("llvm.alloca", &[one], align).with("elem_type", mlir.array_type(Ty::I8, bytes)).result(POINTER)
}

impl Cpu<'_, '_> {
    /// The mask of a consecutive access that the machine cannot mask by lane. AVX2 can for 32 bits and more.
    fn unsupported_mask(&self, Access { index, mask, ty, .. }: Access) -> Option<Reg> {
        let is_supported = self.vector_bytes == 64 || self.vector_bytes == 32 && ty.bits() >= 32;
        mask.filter(|mask| index.ty.lanes == 1 && mask.ty.lanes > 1 && !is_supported)
    }

    /// Copies the lanes of a `ty` that `mask` selects. Outside its part of a `cat`, a read has none.
    fn copy_lanes(&self, from: Reg, to: Reg, mask: Reg, ty: Ty) {
        self.mlir.when(Some(self.mlir.any(mask)), || self.copy_each_lane(from, to, mask, ty));
    }

    /// In a loop, since LLVM would write out a branch for each.
    fn copy_each_lane(&self, from: Reg, to: Reg, mask: Reg, ty: Ty) {
        let (mlir, element, data_bytes) = (self.mlir, ty.with_lanes(1), ty.lanes * ty.bits() / 8);
        self.spill_bytes.set(self.spill_bytes.get().max(data_bytes + ty.lanes));
        let flags = mlir.offset(self.spill, data_bytes);
        mlir.store(flags, mlir.resize(mask, 8, true), 1);
        let range = [0, ty.lanes as u64].map(|lane| mlir.constant(Ty::I64, lane));
        let Ok(_) = mlir.repeat::<Infallible>(range, &[], |lane| {
            let [from, to] = [from, to].map(|base| mlir.address(base, lane[0], element));
            let is_selected = mlir.resize(mlir.load(mlir.address(flags, lane[0], Ty::I8), Ty::I8, 1), 1, false);
            mlir.when(Some(is_selected), || mlir.store(to, mlir.load(from, element, 1), 1));
            Ok(Vec::new())
        });
    }

    /// A masked load, by the instruction's own intrinsic for each register. Given `llvm.masked.load`, LLVM 22 loads the
    /// whole of any register whose mask it finds, only while it selects instructions, to be all false.
    fn load_with_avx2(&self, address: Reg, mask: Reg, ty: Ty) -> Reg {
        let (mlir, bits) = (self.mlir, ty.bits());
        let register = Ty::int(bits, 256 / bits);
        let name = if bits == 32 { "llvm.x86.avx2.maskload.d.256" } else { "llvm.x86.avx2.maskload.q.256" };
        let load = |first: usize| {
            let lanes = (first..first + register.lanes).map(|lane| lane.min(ty.lanes));
            let own = mlir.pick(&[mask, mlir.constant(Ty::int(1, 1), 0)], lanes);
            // Only the sign is set, since LLVM takes an extended mask for a reason to go back to the generic load.
            let signs = mlir.select(own, mlir.constant(register, 1 << (bits - 1)), mlir.constant(register, 0));
            mlir.intrinsic(name, &[mlir.offset(address, first * bits / 8), signs]).result(register)
        };
        let registers = Vec::from_iter((0..ty.lanes).step_by(register.lanes).map(load));
        mlir.bitcast(mlir.pick(&registers, 0..ty.lanes), ty)
    }

    /// The `mask` of a consecutive store of a `ty`. With AVX-512, LLVM 22 joins such a store with the narrowing of its integers.
    /// If it then finds that only one lane of a register is set, it stores that lane at its old width, over what follows.
    fn mask_of_store(&self, mask: Reg, ty: Ty) -> Reg {
        let may_narrow = self.vector_bytes == 64 && matches!(ty.element, Element::Int(..64));
        if may_narrow {
            self.mlir.uniform("arith.andi", &[mask, self.mlir.splat(self.opaque_true, ty.lanes)])
        } else {
            mask
        }
    }

    /// The address and the mask of an access with an index or a mask for each lane, and the alignment it can claim.
    fn lanewise(&self, access: Access) -> Option<(Reg, Reg, usize)> {
        let (mlir, Access { base, index, mask, ty, align }) = (self.mlir, access);
        if index.ty.lanes == 1 && mask.is_none_or(|mask| mask.ty.lanes == 1) {
            return None;
        }
        let mask = mask.map_or_else(|| mlir.constant(Ty::int(1, ty.lanes), 1), |mask| mlir.splat(mask, ty.lanes));
        Some((mlir.address(base, index, ty), mask, if index.ty.lanes == 1 { align } else { ty.bits() / 8 }))
    }
}

impl Backend for Cpu<'_, '_> {
    fn thread_id(&self) -> Reg {
        self.mlir.constant(Ty::I32, 0)
    }

    fn shared(&mut self, bytes: usize) -> Result<Reg> {
        self.stack_bytes = self.stack_bytes.saturating_add(bytes);
        ensure!(self.stack_bytes <= MAX_STACK_BYTES, "a CPU kernel has at most {MAX_STACK_BYTES} bytes of its own");
        Ok(allocate(self.mlir, bytes, 64))
    }

    fn load(&self, access: Access, _constant: bool) -> Reg {
        let (mlir, ty) = (self.mlir, access.ty);
        if let Some(mask) = self.unsupported_mask(access) {
            let address = mlir.address(access.base, access.index, ty);
            let Ok(loaded) = mlir.branch::<Infallible>(mlir.all(mask), &[ty], |is_whole| {
                if !is_whole {
                    mlir.store(self.spill, mlir.constant(ty, 0), 1);
                    self.copy_lanes(address, self.spill, mask, ty);
                }
                Ok(vec![mlir.load(if is_whole { address } else { self.spill }, ty, 1)])
            });
            return loaded[0];
        }
        if let Some((address, mask, align)) = self.lanewise(access) {
            if self.vector_bytes == 32 && address.ty.lanes == 1 {
                return self.load_with_avx2(address, mask, ty);
            }
            let name = if address.ty.lanes == 1 { "llvm.intr.masked.load" } else { "llvm.intr.masked.gather" };
            let operands = [address, mask, mlir.constant(ty, 0)];
            return mlir.op(name, &operands).with("alignment", mlir.integer(Ty::I32, align)).result(ty);
        }
        let address = mlir.address(access.base, access.index, ty);
        let Some(mask) = access.mask else { return mlir.load(address, ty, access.align) };
        // Choosing the address takes no branch, of which a padded window would have dozens.
        self.zero_bytes.set(self.zero_bytes.get().max(ty.lanes * ty.bits().div_ceil(8)));
        mlir.load(mlir.select(mask, address, self.zeros), ty, 1)
    }

    fn store(&self, access: Access, x: Reg) {
        let mlir = self.mlir;
        if let Some(mask) = self.unsupported_mask(access) {
            let address = mlir.address(access.base, access.index, x.ty);
            let Ok(_) = mlir.branch::<Infallible>(mlir.all(mask), &[], |is_whole| {
                mlir.store(if is_whole { address } else { self.spill }, x, 1);
                if !is_whole {
                    self.copy_lanes(self.spill, address, mask, x.ty);
                }
                Ok(Vec::new())
            });
            return;
        }
        let Some((address, mask, align)) = self.lanewise(access) else {
            let address = mlir.address(access.base, access.index, x.ty);
            return mlir.when(access.mask, || mlir.store(address, x, access.align));
        };
        let (name, mask) = match address.ty.lanes {
            1 => ("llvm.intr.masked.store", self.mask_of_store(mask, x.ty)),
            _ => ("llvm.intr.masked.scatter", mask),
        };
        mlir.op(name, &[x, address, mask]).with("alignment", mlir.integer(Ty::I32, align)).effect();
    }

    fn load_matrices(&self, _: Access, _: bool) -> Result<Reg> {
        Err(Error::invalid("`kernel.load_matrices` needs a GPU"))
    }

    fn copy_async(&self, _: Access, _: Access) -> Result<()> {
        Err(Error::invalid("`kernel.copy_async` needs a GPU"))
    }

    fn prefetch(&self, address: Reg) {
        let [reading, second_level, data] = [0, 2, 1].map(|flag| self.mlir.constant(Ty::I32, flag));
        self.mlir.intrinsic("llvm.prefetch", &[address, reading, second_level, data]).effect();
    }

    fn atomic(&self, _: Access, _: Reg, _: Combine, _: DType) -> Result<()> {
        Err(Error::invalid("an atomic on a CPU must be legalised to a load and a store"))
    }

    fn permute(&self, table: Reg, places: Reg) -> Option<Reg> {
        let (mlir, Ty { lanes, .. }, bits) = (self.mlir, table.ty, table.ty.bits());
        let name = match lanes {
            _ if bits > 32 || 4 * lanes > self.vector_bytes => return None,
            8 => "llvm.x86.avx2.permd",
            16 => "llvm.x86.avx512.permvar.si.512",
            _ => return None,
        };
        let words = mlir.resize(mlir.bitcast(table, Ty::int(bits, lanes)), 32, false);
        let found = mlir.intrinsic(name, &[words, places]).result(words.ty);
        Some(mlir.bitcast(mlir.resize(found, bits, false), table.ty))
    }

    fn exchange(&self, x: Reg, xor: usize) -> Result<Reg> {
        ensure!(xor == 0, "a CPU kernel has no other thread to exchange with");
        Ok(x)
    }

    fn mma(&self, _: Reg, _: Reg, _: Reg, _: DType) -> Result<Reg> {
        Err(Error::invalid("`kernel.mma` needs a GPU's tensor cores"))
    }

    fn await_previous(&self) -> Result<()> {
        Err(Error::invalid("`kernel.await` needs sm_90, not a CPU"))
    }

    fn barrier(&self, _cluster: bool) {}

    fn load_peer(&self, access: Access, _rank: Reg) -> Reg {
        self.load(access, false)
    }

    fn assert(&self, ok: Reg, fault: Fault, _: &Location) {
        let mlir = self.mlir;
        let bit = mlir.select(ok, mlir.constant(Ty::I32, 0), mlir.constant(Ty::I32, fault.bit().into()));
        mlir.store(self.faults, mlir.uniform("arith.ori", &[mlir.load(self.faults, Ty::I32, 4), bit]), 4);
    }

    fn instruction(&self, _: ScalarOp, _: bool, _: &[Reg], _: [DType; 2]) -> Option<Reg> {
        None
    }

    /// Vector registers are saved around every call, which LLVM takes long to work out. So the calls for the lanes of a
    /// vector are built once, in a function of their own.
    fn call_library(&self, name: &str, operands: &[Reg]) -> Reg {
        let (mlir, ty) = (self.mlir, operands[0].ty);
        if ty.lanes == 1 {
            return mlir.call_imported(&format!("{LIBRARY_PREFIX}{name}"), operands);
        }
        let name_and_lanes = (name.to_owned(), ty.lanes);
        self.vector_functions.borrow_mut().insert(name_and_lanes, operands.iter().map(|operand| operand.ty).collect());
        mlir.call(&format!("{name}.{}", ty.lanes), operands).result(ty)
    }
}
