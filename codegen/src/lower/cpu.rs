//! The entry point and the target-specific ops of a CPU kernel.

use std::convert::Infallible;

use primfuse_dialects::{Combine, DType, Entry, Error, Fault, Location, Result, ScalarOp, ensure};

use super::writer::{Reg, Ty, Writer, list, types};
use super::{Access, Backend, Grid, body};

const POINTER: Ty = Ty::pointer(0);

/// A kernel runs on threads that others created, and must fit in their stacks.
const MAX_STACK_BYTES: usize = 1 << 20;

struct Cpu<'w> {
    writer: &'w Writer,
    /// The address of the union of the faults so far.
    faults: Reg,
    stack_bytes: usize,
}

pub(super) fn write_module(writer: &Writer, entry: &Entry) -> Result<()> {
    let kernel = &entry.bodies[0];
    let Grid { threads, cluster, .. } = Grid::of(kernel)?;
    ensure!(threads == 1 && cluster == 1 && entry.table.is_none(), "@{} was scheduled for a GPU", kernel.name);
    let arguments = body::argument_types(kernel, POINTER);
    writer.nest("module", || {
        let params: Vec<Reg> = arguments.iter().chain(&[Ty::I64, POINTER]).map(|&ty| writer.fresh(ty)).collect();
        let mut cpu = Cpu { writer, faults: params[params.len() - 1], stack_bytes: 0 };
        body::write_function(writer, &mut cpu, kernel, 0, &params)?;
        write_entry_point(writer, &entry.name, &arguments);
        writer.write_declarations();
        Ok(())
    })
}

fn write_entry_point(writer: &Writer, name: &str, arguments: &[Ty]) {
    let params @ [words, first, end] = [POINTER, Ty::I64, Ty::I64].map(|ty| writer.fresh(ty));
    writer.nest(
        format!("llvm.func @{name}({}) -> i32 attributes {{no_unwind}}", body::parameter_list(&params)),
        || {
            let word = |(position, &ty)| writer.load(writer.offset(words, 8 * position), ty, 8);
            let arguments: Vec<Reg> = arguments.iter().enumerate().map(word).collect();
            let faults = allocate(writer, 4, 4);
            writer.store(faults, writer.constant(Ty::I32, 0), 4);
            let Ok(_) = writer.repeat::<Infallible>([first, end], &[], |block| {
                body::call(writer, 0, &[&arguments[..], &[block[0], faults]].concat());
                Ok(Vec::new())
            });
            writer.line(format_args!("llvm.return {} : i32", writer.load(faults, Ty::I32, 4)));
        },
    );
}

fn allocate(writer: &Writer, bytes: usize, align: usize) -> Reg {
    let one = writer.constant(Ty::I32, 1);
    writer.op(
        POINTER,
        format_args!("llvm.alloca {one} x !llvm.array<{bytes} x i8> {{alignment = {align}}} : (i32) -> {POINTER}"),
    )
}

impl Cpu<'_> {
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
        self.writer.line(format_args!("llvm.call_intrinsic \"llvm.prefetch\"({}) : ({}) -> ()", list(operands), types(&operands)));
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

    /// The loader strips this. It lets a kernel be named `exp`, and keeps LLVM from rewriting the calls.
    fn library_prefix(&self) -> &'static str {
        "libm."
    }
}
