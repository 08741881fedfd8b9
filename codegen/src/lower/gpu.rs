//! The entry point and the target-specific ops of a GPU kernel.

use primfuse_dialects::{
    Combine, DType, Entry, Fault, Function, GpuTarget, Location, Result, ScalarOp, TableLayout, ensure,
};

use super::gpu_memory::{self, CLUSTER, GENERIC, GLOBAL, SHARED};
use super::writer::{Reg, Ty, Writer, list, types};
use super::{Access, Backend, Grid, body, scalar};
use crate::libdevice;

const MAX_PARAMETER_BYTES: usize = 32764;

struct Gpu<'w> {
    writer: &'w Writer,
    entry_name: &'w str,
    grid: Grid,
    /// How much of the block's shared memory this body has taken.
    shared_bytes: usize,
}

pub(super) fn write_module(writer: &Writer, entry: &Entry, target: &GpuTarget) -> Result<()> {
    writer.nest("module attributes {gpu.container_module}", || {
        writer.nest("gpu.module @kernels", || {
            // A block runs one body, so the bodies overlay their shared memory.
            let mut shared_bytes = 0;
            for (number, kernel) in entry.bodies.iter().enumerate() {
                let grid = Grid::of(kernel)?;
                ensure!(grid.threads % 32 == 0, "@{} was not scheduled for a GPU", kernel.name);
                ensure!(grid.cluster == 1 || target.sm >= 90, "clusters need sm_90, not sm_{}", target.sm);
                ensure!(grid.cluster == 1 || entry.table.is_none(), "a packed launch cannot have clusters");
                let mut params = fresh_arguments(writer, kernel);
                params.push(writer.fresh(Ty::I32));
                let mut gpu = Gpu { writer, entry_name: &entry.name, grid, shared_bytes: 0 };
                body::write_function(writer, &mut gpu, kernel, number, &params)?;
                shared_bytes = gpu.shared_bytes.max(shared_bytes);
            }
            match entry.table {
                Some(table) => write_dispatcher(writer, entry, table)?,
                None => write_entry_point(writer, entry)?,
            }
            ensure!(
                shared_bytes <= target.shared_bytes() - 1024,
                "sm_{} has less than {shared_bytes} bytes of shared memory for a block",
                target.sm
            );
            if shared_bytes > 0 {
                let (linkage, bytes) =
                    if entry.dynamic_shared_bytes() > 0 { ("external", 0) } else { ("internal", shared_bytes) };
                let attributes = "{addr_space = 3 : i32, alignment = 16}";
                writer.declare(format!(
                    "llvm.mlir.global {linkage} @shared$0() {attributes} : !llvm.array<{bytes} x i8>"
                ));
            }
            writer.write_declarations();
            Ok(())
        })
    })
}

fn fresh_arguments(writer: &Writer, kernel: &Function) -> Vec<Reg> {
    body::argument_types(kernel, GLOBAL).into_iter().map(|ty| writer.fresh(ty)).collect()
}

fn kernel_header(name: &str, params: &str, Grid { threads, cluster, .. }: Grid) -> String {
    let cluster = if cluster > 1 { format!(", nvvm.cluster_dim = array<i32: {cluster}, 1, 1>") } else { String::new() };
    let attributes = format!("gpu.kernel, nvvm.kernel, nvvm.maxntid = array<i32: {threads}, 1, 1>{cluster}");
    format!("llvm.func @{name}({params}) attributes {{{attributes}}}")
}

/// Reads a special register. Its range lets LLVM prove indices non-negative, and so divide them more cheaply.
fn special_register(writer: &Writer, name: &str, end: Option<i64>) -> Reg {
    let end = end.unwrap_or(i64::MAX).clamp(1, i32::MAX.into());
    writer.op(Ty::I32, format_args!("nvvm.read.ptx.sreg.{name} range <i32, 0, {end}> : i32"))
}

fn write_entry_point(writer: &Writer, entry: &Entry) -> Result<()> {
    let grid = Grid::of(&entry.bodies[0])?;
    let mut arguments = fresh_arguments(writer, &entry.bodies[0]);
    ensure!(8 * arguments.len() <= MAX_PARAMETER_BYTES, "a GPU kernel cannot take {} arguments", arguments.len());
    writer.nest(kernel_header(&entry.name, &body::parameter_list(&arguments), grid), || {
        arguments.push(special_register(writer, "ctaid.x", grid.blocks));
        body::call(writer, 0, &arguments);
        writer.line("llvm.return");
    });
    Ok(())
}

/// The entry point of a packed launch, which finds its block's row of the table and runs that row's body.
fn write_dispatcher(writer: &Writer, entry: &Entry, TableLayout { capacity, row_words }: TableLayout) -> Result<()> {
    let words = capacity.saturating_mul(row_words);
    ensure!((1..=MAX_PARAMETER_BYTES / 8).contains(&words), "a table cannot have {words} words");
    let fits = |kernel: &Function| body::argument_types(kernel, GLOBAL).len() < row_words;
    ensure!(entry.bodies.iter().all(fits), "a row of {row_words} words is too short for the arguments");
    let table = writer.fresh(GENERIC);
    let param =
        format!("{table}: {GENERIC} {{llvm.byval = !llvm.array<{words} x i64>, llvm.align = 8, nvvm.grid_constant}}");
    writer.nest(kernel_header(&entry.name, &param, Grid::of(&entry.bodies[0])?), || {
        let int = |value: usize| writer.constant(Ty::I32, value as u64);
        let row_at = |word: Reg| writer.address(table, word, Ty::I64);
        let block = special_register(writer, "ctaid.x", None);

        // A binary search, unrolled and without branches, for the last row that starts at or before this block.
        let (mut word, mut rows) = (int(0), capacity);
        while rows > 1 {
            let middle = writer.uniform("arith.addi", &[word, int(rows / 2 * row_words)]);
            let starts = writer.load(row_at(middle), Ty::I32, 8);
            word = writer.select(writer.compare("arith.cmpi sle", starts, block), middle, word);
            rows -= rows / 2;
        }

        let row = row_at(word);
        let [first_block, chosen] = [0, 4].map(|bytes| writer.load(writer.offset(row, bytes), Ty::I32, 4));
        let block = writer.uniform("arith.subi", &[block, first_block]);
        // The mask changes nothing, but tells LLVM the sign.
        let block = writer.uniform("arith.andi", &[block, int(i32::MAX as usize)]);
        for (number, kernel) in entry.bodies.iter().enumerate() {
            let is_chosen = (entry.bodies.len() > 1).then(|| writer.compare("arith.cmpi eq", chosen, int(number)));
            writer.when(is_chosen, || {
                let load = |(position, ty)| writer.load(writer.offset(row, 8 + 8 * position), ty, 8);
                let arguments = body::argument_types(kernel, GLOBAL).into_iter().enumerate().map(load);
                body::call(writer, number, &arguments.chain([block]).collect::<Vec<_>>());
            });
        }
        writer.line("llvm.return");
    });
    Ok(())
}

impl Gpu<'_> {
    /// Rounds `f32` lanes to a 16-bit float, two with each instruction.
    ///
    /// LLVM's own op for this gives a vector, which it then takes apart and joins again at three times the cost.
    fn narrow(&self, x: Reg, dtype: DType) -> Reg {
        let (writer, lanes) = (self.writer, x.ty.lanes);
        let pair = |pair: &[Reg]| {
            let ptx = format!("\"cvt.rn.{dtype}x2.f32 $0, $1, $2;\", \"=r,f,f\"");
            writer.op(
                Ty::I32,
                format_args!("llvm.inline_asm {ptx} {}, {} : (f32, f32) -> i32", pair[pair.len() - 1], pair[0]),
            )
        };
        let words: Vec<Reg> = writer.split(x).chunks(2).map(pair).collect();
        writer.unpack(writer.join(&words), Ty::int(16, lanes))
    }

    /// The address of a C string.
    fn string(&self, text: &str) -> Reg {
        let hash = text.bytes().fold(0u64, |hash, byte| hash.wrapping_mul(0x0100_0000_01b3) ^ u64::from(byte));
        let escape = |byte: u8| match byte {
            b' ' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => char::from(byte).to_string(),
            _ => format!("\\{byte:02X}"),
        };
        let escaped: String = text.bytes().chain([0]).map(escape).collect();
        self.writer.declare(format!("llvm.mlir.global private constant @text.{hash:x}(\"{escaped}\")"));
        self.writer.op(GENERIC, format_args!("llvm.mlir.addressof @text.{hash:x} : {GENERIC}"))
    }

    /// Joins `x` to the element at `address` by compare-and-swap, for the combinations that have no instruction.
    fn swap_until_joined(&self, address: Reg, x: Reg, combine: Combine, dtype: DType) {
        let (writer, bits) = (self.writer, Ty::int(x.ty.bits(), 1));
        let first = writer.load(address, bits, bits.bits() / 8);
        let [last, expected, retry] = [(); 3].map(|()| writer.fresh(bits));
        writer.nest(format_args!("{last} = scf.while ({expected} = {first}) : ({bits}) -> {bits}"), || {
            let joined = scalar::lower(writer, self, combine.op(), &[writer.bitcast(expected, x.ty), x], [dtype; 2]);
            let operands = list([address, expected, writer.bitcast(joined, bits)]);
            let ordering = "syncscope(\"device\") monotonic monotonic";
            let outcome = writer.op(bits, format_args!("llvm.cmpxchg {operands} {ordering} : {}, {bits}", address.ty));
            let seen = writer.op(bits, format_args!("llvm.extractvalue {outcome}[0] : !llvm.struct<({bits}, i1)>"));
            let failed = writer.compare("arith.cmpi ne", seen, expected);
            writer.line(format_args!("scf.condition({failed}) {seen} : {bits}"));
        });
        writer.nest("do", || {
            writer.line(format_args!("^retry({retry}: {bits}):"));
            writer.yields(&[retry]);
        });
    }
}

impl Backend for Gpu<'_> {
    fn thread_id(&self) -> Reg {
        special_register(self.writer, "tid.x", Some(self.grid.threads as i64))
    }

    fn shared(&mut self, bytes: usize) -> Result<Reg> {
        let start = self.shared_bytes.next_multiple_of(16);
        self.shared_bytes = start.saturating_add(bytes.max(1));

        let base = self.writer.op(SHARED, format_args!("llvm.mlir.addressof @shared$0 : {SHARED}"));
        Ok(self.writer.offset(base, start))
    }

    fn load(&self, access: Access, constant: bool) -> Reg {
        gpu_memory::load(self.writer, access, constant)
    }

    fn store(&self, access: Access, x: Reg) {
        gpu_memory::store(self.writer, access, x);
    }

    /// Other warps hide a GPU's latency.
    fn prefetch(&self, _address: Reg) {}

    fn atomic(&self, access: Access, x: Reg, combine: Combine, dtype: DType) -> Result<()> {
        let writer = self.writer;
        let address = writer.address(access.base, access.index, x.ty);
        let instruction = match (combine, dtype.is_float()) {
            (Combine::Sum, true) => Some("fadd"),
            (Combine::Sum, false) => Some("add"),
            (Combine::Min, false) => Some("min"),
            (Combine::Max, false) => Some("max"),
            _ => None,
        };
        writer.when(access.mask, || match instruction {
            Some(name) => {
                let rest = format!("syncscope(\"device\") monotonic : {}", types(&[address, x]));
                writer.op(x.ty, format_args!("llvm.atomicrmw {name} {address}, {x} {rest}"));
            }
            None => self.swap_until_joined(address, x, combine, dtype),
        });
        Ok(())
    }

    fn exchange(&self, x: Reg, xor: usize) -> Result<Reg> {
        let writer = self.writer;
        let [warp, xor, last_lane] = [u64::MAX, xor as u64, 31].map(|value| writer.constant(Ty::I32, value));
        let shuffle = |words: Reg| {
            writer.each_lane(&[words], |word| {
                let operands = list([warp, word[0], xor, last_lane]);
                writer.op(Ty::I32, format_args!("nvvm.shfl.sync bfly {operands} : i32 -> i32"))
            })
        };
        let (lane_bits, bits) = (x.ty.bits(), x.ty.bits() * x.ty.lanes);
        Ok(match lane_bits {
            32 | 64 => writer.bitcast(shuffle(writer.bitcast(x, Ty::int(32, bits / 32))), x.ty),
            _ if bits % 32 == 0 => writer.unpack(shuffle(writer.pack(x, 32)), x.ty),
            _ => writer.resize(shuffle(writer.resize(x, 32, false)), lane_bits, false),
        })
    }

    fn barrier(&self, cluster: bool) {
        if cluster && self.grid.cluster > 1 {
            self.writer.line("nvvm.cluster.arrive");
            self.writer.line("nvvm.cluster.wait");
        } else {
            self.writer.line("nvvm.barrier0");
        }
    }

    fn linger(&self) {
        if self.grid.cluster > 1 {
            self.writer.line("nvvm.cluster.arrive.relaxed");
            self.writer.line("nvvm.cluster.wait");
        }
    }

    fn load_peer(&self, access: Access, rank: Reg) -> Reg {
        let writer = self.writer;
        let mut address = writer.address(access.base, access.index, access.ty);
        if self.grid.cluster > 1 {
            address = writer.op(CLUSTER, format_args!("nvvm.mapa {address}, {rank} : {SHARED} -> {CLUSTER}"));
        }
        writer.load(address, access.ty, access.align)
    }

    fn assert(&self, ok: Reg, fault: Fault, location: &Location) {
        let writer = self.writer;
        writer.when(Some(writer.uniform("arith.xori", &[ok, writer.constant(ok.ty, 1)])), || {
            let (message, file) = (self.string(fault.message()), self.string(location.file.as_deref().unwrap_or("")));
            let line = writer.constant(Ty::I32, location.line.into());
            let character_bytes = writer.constant(Ty::I64, 1);
            let arguments = [message, file, line, self.string(self.entry_name), character_bytes];
            let types = types(&arguments);
            writer.declare(format!("llvm.func @__assertfail({types}) attributes {{passthrough = [\"noreturn\"]}}"));
            writer.line(format_args!("llvm.call @__assertfail({}) : ({types}) -> ()", list(arguments)));
        });
    }

    fn instruction(&self, op: ScalarOp, approx: bool, operands: &[Reg], [from, to]: [DType; 2]) -> Option<Reg> {
        let x = operands[operands.len() - 1];
        let name = match op {
            ScalarOp::Convert if to.is_half() => return Some(self.narrow(x, to)),
            ScalarOp::Div if approx => "llvm.nvvm.rcp.approx.ftz.f",
            ScalarOp::Sqrt if approx => "llvm.nvvm.sqrt.approx.ftz.f",
            ScalarOp::Rsqrt if approx => "llvm.nvvm.rsqrt.approx.ftz.f",
            ScalarOp::Exp2 if approx => "llvm.nvvm.ex2.approx.ftz.f32",
            // All that libdevice's `rsqrtf` does, without the cost of linking it.
            ScalarOp::Rsqrt if from == DType::F32 => "llvm.nvvm.rsqrt.approx.f",
            _ => return None,
        };
        Some(self.writer.each_lane(&[x], |lane| self.writer.intrinsic(name, lane, lane[0].ty)))
    }

    fn call_library(&self, name: &str, operands: &[Reg]) -> Reg {
        let name = format!("{}{name}", libdevice::PREFIX);
        self.writer.each_lane(operands, |lane| self.writer.call(&name, lane, lane[0].ty))
    }
}
