//! The entry point and the target-specific ops of a CPU kernel.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;

use primfuse_dialects::{Combine, CpuTarget, DType, Entry, Error, Fault, Location, Result, ScalarOp, ensure};

use super::writer::{Reg, Ty, Writer, list, types};
use super::{Access, Backend, Grid, body};

const POINTER: Ty = Ty::pointer(0);

/// A kernel runs on threads that others created, and must fit in their stacks.
const MAX_STACK_BYTES: usize = 1 << 20;

/// The loader strips this. It lets a kernel be named `exp`, and keeps LLVM from rewriting the calls.
const LIBRARY_PREFIX: &str = "libm.";

struct Cpu<'w> {
    writer: &'w Writer,
    /// The address of the union of the faults so far.
    faults: Reg,
    stack_bytes: usize,
    vector_bytes: usize,
    /// Memory in which a masked access that has no instruction handles its lanes, and how much of it is needed.
    spill: Reg,
    spill_bytes: Cell<usize>,
    /// The operand types of each function of the math library that is called on vectors, by its name and lanes.
    vector_functions: RefCell<BTreeMap<(String, usize), Vec<Ty>>>,
}

pub(super) fn write_module(writer: &Writer, entry: &Entry, target: &CpuTarget) -> Result<()> {
    let kernel = &entry.bodies[0];
    let Grid { threads, cluster, .. } = Grid::of(kernel)?;
    ensure!(threads == 1 && cluster == 1 && entry.table.is_none(), "@{} was scheduled for a GPU", kernel.name);
    let arguments = body::argument_types(kernel, POINTER);
    writer.nest("module", || {
        let own @ [_block, faults, spill] = [Ty::I64, POINTER, POINTER].map(|ty| writer.fresh(ty));
        let params: Vec<Reg> = arguments.iter().map(|&ty| writer.fresh(ty)).chain(own).collect();
        let (vector_bytes, spill_bytes, vector_functions) = (target.vector_bytes, Cell::new(0), RefCell::default());
        let mut cpu = Cpu { writer, faults, stack_bytes: 0, vector_bytes, spill, spill_bytes, vector_functions };
        body::write_function(writer, &mut cpu, kernel, 0, &params)?;
        write_entry_point(writer, &entry.name, &arguments, cpu.spill_bytes.get());
        for ((name, _), operands) in cpu.vector_functions.take() {
            write_vector_function(writer, &name, &operands);
        }
        writer.write_declarations();
        Ok(())
    })
}

fn write_entry_point(writer: &Writer, name: &str, arguments: &[Ty], spill_bytes: usize) {
    let params @ [words, first, end] = [POINTER, Ty::I64, Ty::I64].map(|ty| writer.fresh(ty));
    writer.nest(
        format!("llvm.func @{name}({}) -> i32 attributes {{no_unwind}}", body::parameter_list(&params)),
        || {
            let word = |(position, &ty)| writer.load(writer.offset(words, 8 * position), ty, 8);
            let arguments: Vec<Reg> = arguments.iter().enumerate().map(word).collect();
            let (faults, spill) = (allocate(writer, 4, 4), allocate(writer, spill_bytes, 1));
            writer.store(faults, writer.constant(Ty::I32, 0), 4);
            let Ok(_) = writer.repeat::<Infallible>([first, end], &[], |block| {
                body::call(writer, 0, &[&arguments[..], &[block[0], faults, spill]].concat());
                Ok(Vec::new())
            });
            writer.line(format_args!("llvm.return {} : i32", writer.load(faults, Ty::I32, 4)));
        },
    );
}

fn write_vector_function(writer: &Writer, name: &str, operands: &[Ty]) {
    let (ty, params) = (operands[0], Vec::from_iter(operands.iter().map(|&ty| writer.fresh(ty))));
    let signature = format!("@{name}.{}({}) -> {ty}", ty.lanes, body::parameter_list(&params));
    writer.nest(format!("llvm.func internal {signature} attributes {{no_inline, no_unwind}}"), || {
        let result =
            writer.each_lane(&params, |lane| writer.call(&format!("{LIBRARY_PREFIX}{name}"), lane, lane[0].ty));
        writer.line(format_args!("llvm.return {result} : {ty}"));
    });
}

fn allocate(writer: &Writer, bytes: usize, align: usize) -> Reg {
    let one = writer.constant(Ty::I32, 1);
    writer.op(
        POINTER,
        format_args!("llvm.alloca {one} x !llvm.array<{bytes} x i8> {{alignment = {align}}} : (i32) -> {POINTER}"),
    )
}

impl Cpu<'_> {
    /// The mask of a consecutive access that the machine cannot mask by lane. AVX2 can for 32 bits and more.
    fn unsupported_mask(&self, Access { index, mask, ty, .. }: Access) -> Option<Reg> {
        let is_supported = self.vector_bytes == 64 || self.vector_bytes == 32 && ty.bits() >= 32;
        mask.filter(|mask| index.ty.lanes == 1 && mask.ty.lanes > 1 && !is_supported)
    }

    /// Copies the lanes of a `ty` that `mask` selects, in a loop. LLVM would write out a branch for each.
    fn copy_lanes(&self, from: Reg, to: Reg, mask: Reg, ty: Ty) {
        let (writer, element, data_bytes) = (self.writer, ty.with_lanes(1), ty.lanes * ty.bits() / 8);
        self.spill_bytes.set(self.spill_bytes.get().max(data_bytes + ty.lanes));
        let (flags, byte) = (writer.offset(self.spill, data_bytes), Ty::int(8, 1));
        writer.store(flags, writer.resize(mask, 8, true), 1);
        let range = [0, ty.lanes as u64].map(|lane| writer.constant(Ty::I64, lane));
        let Ok(_) = writer.repeat::<Infallible>(range, &[], |lane| {
            let [from, to] = [from, to].map(|base| writer.address(base, lane[0], element));
            let is_selected = writer.resize(writer.load(writer.address(flags, lane[0], byte), byte, 1), 1, false);
            writer.when(Some(is_selected), || writer.store(to, writer.load(from, element, 1), 1));
            Ok(Vec::new())
        });
    }

    /// The address and the mask of an access with an index or a mask for each lane, and the alignment it can claim.
    fn lanewise(&self, access: Access) -> Option<(Reg, Reg, usize)> {
        let (writer, Access { base, index, mask, ty, align }) = (self.writer, access);
        if index.ty.lanes == 1 && mask.is_none_or(|mask| mask.ty.lanes == 1) {
            return None;
        }
        let mask = mask.map_or_else(|| writer.constant(Ty::int(1, ty.lanes), 1), |mask| writer.splat(mask, ty.lanes));
        Some((writer.address(base, index, ty), mask, if index.ty.lanes == 1 { align } else { ty.bits() / 8 }))
    }
}

impl Backend for Cpu<'_> {
    fn thread_id(&self) -> Reg {
        self.writer.constant(Ty::I32, 0)
    }

    fn shared(&mut self, bytes: usize) -> Result<Reg> {
        self.stack_bytes = self.stack_bytes.saturating_add(bytes);
        ensure!(self.stack_bytes <= MAX_STACK_BYTES, "a CPU kernel has at most {MAX_STACK_BYTES} bytes of its own");
        Ok(allocate(self.writer, bytes, 64))
    }

    fn load(&self, access: Access, _constant: bool) -> Reg {
        let (writer, ty) = (self.writer, access.ty);
        if let Some(mask) = self.unsupported_mask(access) {
            let address = writer.address(access.base, access.index, ty);
            let Ok(loaded) = writer.branch::<Infallible>(writer.all(mask), &[ty], |is_whole| {
                if !is_whole {
                    writer.store(self.spill, writer.constant(ty, 0), 1);
                    self.copy_lanes(address, self.spill, mask, ty);
                }
                Ok(vec![writer.load(if is_whole { address } else { self.spill }, ty, 1)])
            });
            return loaded[0];
        }
        if let Some((address, mask, align)) = self.lanewise(access) {
            let name = if address.ty.lanes == 1 { "load" } else { "gather" };
            let operands @ [_, _, zero] = [address, mask, writer.constant(ty, 0)];
            let rest = format!("{{alignment = {align} : i32}} : ({}) -> {ty}", types(&operands));
            return writer.op(ty, format_args!("llvm.intr.masked.{name} {address}, {mask}, {zero} {rest}"));
        }
        let load = || writer.load(writer.address(access.base, access.index, ty), ty, access.align);
        let Some(mask) = access.mask else { return load() };
        let Ok(loaded) = writer
            .branch::<Infallible>(mask, &[ty], |holds| Ok(vec![if holds { load() } else { writer.constant(ty, 0) }]));
        loaded[0]
    }

    fn store(&self, access: Access, x: Reg) {
        let writer = self.writer;
        if let Some(mask) = self.unsupported_mask(access) {
            let address = writer.address(access.base, access.index, x.ty);
            let Ok(_) = writer.branch::<Infallible>(writer.all(mask), &[], |is_whole| {
                writer.store(if is_whole { address } else { self.spill }, x, 1);
                if !is_whole {
                    self.copy_lanes(self.spill, address, mask, x.ty);
                }
                Ok(Vec::new())
            });
            return;
        }
        let Some((address, mask, align)) = self.lanewise(access) else {
            let address = writer.address(access.base, access.index, x.ty);
            return writer.when(access.mask, || writer.store(address, x, access.align));
        };
        let name = if address.ty.lanes == 1 { "store" } else { "scatter" };
        let rest = format!("{{alignment = {align} : i32}} : {} into {}", types(&[x, mask]), address.ty);
        writer.line(format_args!("llvm.intr.masked.{name} {x}, {address}, {mask} {rest}"));
    }

    fn prefetch(&self, address: Reg) {
        let [reading, second_level, data] = [0, 2, 1].map(|flag| self.writer.constant(Ty::I32, flag));
        let operands = [address, reading, second_level, data];
        self.writer.line(format_args!(
            "llvm.call_intrinsic \"llvm.prefetch\"({}) : ({}) -> ()",
            list(operands),
            types(&operands)
        ));
    }

    fn atomic(&self, _: Access, _: Reg, _: Combine, _: DType) -> Result<()> {
        Err(Error::invalid("an atomic on a CPU must be legalised to a load and a store"))
    }

    fn exchange(&self, x: Reg, xor: usize) -> Result<Reg> {
        ensure!(xor == 0, "a CPU kernel has no other thread to exchange with");
        Ok(x)
    }

    fn barrier(&self, _cluster: bool) {}

    fn load_peer(&self, access: Access, _rank: Reg) -> Reg {
        self.load(access, false)
    }

    fn assert(&self, ok: Reg, fault: Fault, _: &Location) {
        let writer = self.writer;
        let bit = writer.select(ok, writer.constant(Ty::I32, 0), writer.constant(Ty::I32, fault.bit().into()));
        writer.store(self.faults, writer.uniform("arith.ori", &[writer.load(self.faults, Ty::I32, 4), bit]), 4);
    }

    fn instruction(&self, _: ScalarOp, _: bool, _: &[Reg], _: [DType; 2]) -> Option<Reg> {
        None
    }

    /// Vector registers are saved around every call, which LLVM takes long to work out. So the calls for the lanes of a
    /// vector are written once, in a function of their own.
    fn call_library(&self, name: &str, operands: &[Reg]) -> Reg {
        let (writer, ty) = (self.writer, operands[0].ty);
        if ty.lanes == 1 {
            return writer.call(&format!("{LIBRARY_PREFIX}{name}"), operands, ty);
        }
        let name_and_lanes = (name.to_owned(), ty.lanes);
        self.vector_functions.borrow_mut().insert(name_and_lanes, operands.iter().map(|operand| operand.ty).collect());
        writer
            .op(ty, format_args!("llvm.call @{name}.{}({}) : ({}) -> {ty}", ty.lanes, list(operands), types(operands)))
    }
}
