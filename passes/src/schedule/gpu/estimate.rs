//! The time that a mapping would take, roughly, for choosing among several.
//!
//! One warp stands for all. Its accesses are covered with runs as the emitter will cover them, and their addresses are
//! worked out for its 32 threads. That gives the load on each resource of a multiprocessor, and the busiest one decides.

use std::array::from_fn;

use indexmap::IndexMap;
use primfuse_dialects::{Atom, Binary, DType, Expr, GpuTarget, ScalarOp, VarKind};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{SECTOR_BYTES, WARP, ceil_div};
use crate::group::{Access, BufferId, Kind, Node};
use crate::schedule::facts::{Facts, magnitude};
use crate::schedule::footprint::{Footprint, MAX_ACCESS_BYTES};
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Mapping, Point, Sweep, is_lane};

/// What a multiprocessor does in a cycle. These and the weights below are fitted to the times of an H200.
const MEMORY_BYTES: f64 = 20.0;
const INSTRUCTIONS: f64 = 5.2;
const WAVEFRONTS: f64 = 1.7;
const SECTORS: f64 = 3.4;
/// What an instruction on addresses counts as. Integers run at half the rate.
const ADDRESSING: f64 = 1.5;
/// What each doubling of a team adds to each vector of a scan: a shuffle, which runs at a quarter of the rate, and its sums.
const SCAN_STEP: f64 = 6.0;
/// The same for each state of a reduction.
const JOIN_STEP: f64 = 4.0;
/// The further sectors that one counts as if a warp writes only part of it. The cache may have to fetch the rest.
const PARTIAL_SECTOR: f64 = 1.6;
/// Stores are not joined on their way to the second-level cache. Each sends a request for every line that it touches,
/// and sends a sector again that another has written to.
const STORED_LINE: f64 = 10.0;
const REPEATED_SECTOR: f64 = 1.4;
/// The cycles from a load to its data while memory is busy, and those that each instruction adds to a warp's life.
const LATENCY: f64 = 1000.0;
const INSTRUCTION_LATENCY: f64 = 5.5;
/// The first-level cache serves one line at a time, and shared memory one word of each bank.
const LINE_BYTES: i64 = 128;
const BANKS: i64 = 32;
const REGISTERS: f64 = 65536.0;
const MAX_WARPS: f64 = 64.0;
/// What a thread needs beside its loaded data, and the share of that which it holds at once.
const BASE_REGISTERS: f64 = 28.0;
const HELD_SHARE: f64 = 0.55;
const BASE_INSTRUCTIONS: f64 = 12.0;

/// The cycles that `mapping` would take.
pub(super) fn cycles(job: &Job, facts: &Facts, gpu: &GpuTarget, mapping: &Mapping) -> f64 {
    Estimator::new(job, facts, gpu).estimate(mapping).cycles
}

/// The cycles that no mapping of `job` can beat.
pub(super) fn memory_cycles(job: &Job, facts: &Facts, gpu: &GpuTarget) -> f64 {
    memory_cycles_of(touched_bytes(job, facts).values().sum(), gpu)
}

pub(super) fn memory_cycles_of(bytes: f64, gpu: &GpuTarget) -> f64 {
    bytes / MEMORY_BYTES / gpu.multiprocessors as f64
}

/// The bytes of each buffer in memory that are read, and that are written. Accesses may overlap, but cover no more than
/// their indices span.
pub(super) fn touched_bytes(job: &Job, facts: &Facts) -> IndexMap<(BufferId, bool), f64> {
    let mut buffers: IndexMap<(BufferId, bool), (f64, f64)> = IndexMap::new();
    let accesses = job.group.accesses(&|size| facts.hint(size));
    for access in accesses.iter().filter(|access| !facts.on_chip.contains(&access.buffer)) {
        let index =
            access.index.substitute(&mut |atom| Counter::Slab.is(atom).then(|| Counter::Slab.up_to(facts.slabs[0])));
        let span = facts.hint(&magnitude(&(&index - index.constant()))).saturating_add(1);
        let (sum, widest) = buffers.entry((access.buffer, access.is_write)).or_default();
        *sum += access.bytes as f64 * facts.copies() as f64;
        *widest = widest.max(span as f64 * access.dtype.size() as f64);
    }
    buffers.into_iter().map(|(key, (sum, widest))| (key, sum.min(widest))).collect()
}

/// The cycles of work that keeps each resource busy for so long. Those that are nearly as busy as the busiest get in its way.
pub(super) fn together(limits: [f64; 5]) -> f64 {
    limits.iter().map(|limit| limit.powi(3)).sum::<f64>().cbrt()
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Traffic {
    Read(BufferId),
    Write(BufferId),
    /// Of the array with this number.
    Shared(usize),
    Spanned(BufferId),
}

/// A number for each thread of a warp.
type InWarp = [i64; WARP as usize];

/// What one warp asks of its multiprocessor.
#[derive(Default)]
struct Load {
    arithmetic: f64,
    addressing: f64,
    /// The turns of the first-level cache and of shared memory.
    wavefronts: f64,
    /// Those that cross to or from the second-level cache.
    sectors: f64,
    partial_sectors: f64,
    repeated_sectors: f64,
    stored_lines: f64,
    registers: f64,
    /// How often it waits for memory.
    waits: f64,
}

impl Load {
    fn add(&mut self, other: &Self, times: f64) {
        self.arithmetic += times * other.arithmetic;
        self.addressing += times * other.addressing;
        self.wavefronts += times * other.wavefronts;
        self.sectors += times * other.sectors;
        self.partial_sectors += times * other.partial_sectors;
        self.repeated_sectors += times * other.repeated_sectors;
        self.stored_lines += times * other.stored_lines;
        self.registers = self.registers.max(other.registers);
        self.waits += times * other.waits;
    }
}

/// What each warp of a mapping takes.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    /// The cycles of the instruction units, of the first-level cache, and of the way to the second.
    pub busy: [f64; 3],
    pub instructions: f64,
    pub waits: f64,
    pub registers: f64,
    /// Those of its block.
    pub shared_bytes: f64,
    pub partial_sectors: f64,
    pub repeated_sectors: f64,
}

impl Demand {
    /// Its cycles from start to end, if it waits for memory at least so often.
    pub fn life(&self, waits: f64) -> f64 {
        LATENCY * self.waits.max(waits) + INSTRUCTION_LATENCY * self.instructions
    }

    /// How many fit on a multiprocessor, in blocks of so many `threads`.
    pub fn resident_warps(&self, threads: i64, gpu: &GpuTarget) -> f64 {
        (REGISTERS / WARP as f64 / (BASE_REGISTERS + HELD_SHARE * self.registers))
            .min((gpu.shared_bytes() as f64 / self.shared_bytes).floor().max(1.0) * (threads as f64 / WARP as f64))
            .min(MAX_WARPS)
    }
}

/// What a mapping comes to on each multiprocessor.
pub(super) struct Estimate {
    pub cycles: f64,
    /// Those of memory, of instructions, of the first-level cache, of the way to the second, and of waiting for loads.
    pub limits: [f64; 5],
    pub partial_sectors: f64,
    pub repeated_sectors: f64,
}

pub(super) struct Estimator<'a> {
    job: &'a Job,
    facts: &'a Facts<'a>,
    gpu: &'a GpuTarget,
    moves: Vec<u128>,
    reads_memory: Vec<bool>,
    pub memory_cycles: f64,
}

impl<'a> Estimator<'a> {
    pub fn new(job: &'a Job, facts: &'a Facts, gpu: &'a GpuTarget) -> Self {
        let (moves, reads_memory) = (job.group.axes_of_nodes(), job.group.nodes_that_read());
        Self { job, facts, gpu, moves, reads_memory, memory_cycles: memory_cycles(job, facts, gpu) }
    }

    pub fn estimate(&self, mapping: &Mapping) -> Estimate {
        let demand = self.demand(mapping);
        let blocks = ceil_div(self.facts.total(&mapping.blocks), self.gpu.multiprocessors as i64) as f64;
        let (warps, life) = (blocks * (mapping.threads as f64 / WARP as f64), demand.life(1.0));
        let [instructions, wavefronts, sectors] = demand.busy.map(|cycles| warps * cycles);
        let waves = (warps / demand.resident_warps(mapping.threads as i64, self.gpu)).max(1.0);
        let limits = [self.memory_cycles, instructions, wavefronts, sectors, waves * life];
        Estimate {
            // The last warps end at different times.
            cycles: together(limits) + life / 2.0,
            limits,
            partial_sectors: warps * demand.partial_sectors,
            repeated_sectors: warps * demand.repeated_sectors,
        }
    }

    pub fn demand(&self, mapping: &Mapping) -> Demand {
        let (mut load, shared_bytes) = self.load_of_spans(mapping);
        load.addressing += BASE_INSTRUCTIONS;
        // One that is at no edge.
        let block = self.facts.hint(&mapping.blocks) / 7 * 3;
        let count = |trips: &Option<Expr>| trips.as_ref().map_or(1, |own| self.evaluate(own, block)[0]).max(0) as f64;
        let rows = count(&mapping.row_trips);
        for sweep in &mapping.sweeps {
            load.add(&self.load_of(sweep, mapping, block), rows * count(&sweep.trips));
        }
        load.arithmetic += rows * self.joins(mapping);
        let instructions = load.arithmetic + ADDRESSING * load.addressing;
        let sectors = load.sectors
            + PARTIAL_SECTOR * load.partial_sectors
            + REPEATED_SECTOR * load.repeated_sectors
            + STORED_LINE * load.stored_lines;
        let Load { waits, registers, partial_sectors, repeated_sectors, .. } = load;
        let busy = [instructions / INSTRUCTIONS, load.wavefronts / WAVEFRONTS, sectors / SECTORS];
        Demand { busy, instructions, waits, registers, shared_bytes, partial_sectors, repeated_sectors }
    }

    /// The instructions with which a thread's team joins the states of a row.
    fn joins(&self, mapping: &Mapping) -> f64 {
        let states = self.job.group.reductions().count() * mapping.row.lanes.count();
        JOIN_STEP * states as f64 * f64::from(mapping.team.size.ilog2())
    }

    /// What copying the spans asks of a warp, and the shared memory that they take in a block.
    fn load_of_spans(&self, mapping: &Mapping) -> (Load, f64) {
        let (mut load, mut shared_bytes) = (Load::default(), 0.0);
        let accesses = if mapping.spans.is_empty() { Vec::new() } else { self.job.group.accesses(&|_| 1) };
        for span in &mapping.spans {
            for is_write in [false, true] {
                let is_own = |access: &&Access| (access.buffer, access.is_write) == (span.buffer, is_write);
                let Some(access) = accesses.iter().find(is_own) else { continue };
                let bytes = (span.capacity * access.dtype.size() as i64) as f64;
                let lines = bytes / mapping.threads as f64 * WARP as f64 / LINE_BYTES as f64;
                shared_bytes += bytes;
                load.addressing += lines;
                load.wavefronts += 2.0 * lines;
                load.sectors += lines * (LINE_BYTES / SECTOR_BYTES) as f64;
                load.stored_lines += if is_write { lines } else { 0.0 };
            }
        }
        (load, shared_bytes)
    }

    fn load_of(&self, sweep: &Sweep, mapping: &Mapping, block: i64) -> Load {
        let group = &self.job.group;
        let mut footprints: IndexMap<(Traffic, DType), Footprint> = IndexMap::new();
        let (mut arrays, mut located) = (0, FxHashMap::default());
        // The taps of a window differ only in their constants.
        let mut locate = |expr: &Expr, point: &Point| {
            let key = (expr - expr.constant(), std::ptr::from_ref(point));
            &*located.entry(key).or_insert_with_key(|(own, _)| self.locate(own, point)) + expr.constant()
        };
        let mut add = |traffic: Traffic, buffer: BufferId, dtype: DType, index: &Expr, guard: &[Expr]| {
            // The points meet a span in shared memory.
            let is_spanned =
                self.facts.on_chip.contains(&buffer) || mapping.spans.iter().any(|span| span.buffer == buffer);
            let traffic = if is_spanned { Traffic::Spanned(buffer) } else { traffic };
            let is_detoured = mapping.detour.as_ref().is_some_and(|detour| detour.buffers.contains(&buffer));
            for point in if is_detoured { &sweep.partners } else { &sweep.points } {
                let is_safe =
                    matches!(traffic, Traffic::Read(_)) && self.job.may_read_unmasked(buffer, index, guard, point);
                let mask = if is_safe { &[][..] } else { &point.mask };
                let guard: Vec<Expr> = guard.iter().map(|own| locate(own, point)).chain(mask.to_vec()).collect();
                footprints.entry((traffic, dtype)).or_default().add(&locate(index, point), &guard, point.lanes);
            }
            for points in [&sweep.points, &sweep.partners].into_iter().filter(|_| is_detoured) {
                let footprint = footprints.entry((Traffic::Shared(arrays), dtype)).or_default();
                points.iter().for_each(|point| _ = footprint.add(&point.held_at, &point.mask, point.lanes));
                arrays += 1;
            }
        };
        for node in &group.nodes {
            if let Kind::Read { buffer, index, guard } = &node.kind {
                add(Traffic::Read(*buffer), *buffer, node.dtype, index, guard);
            }
        }
        for write in group.writes.iter().filter(|write| !write.per_row && write.bins.is_none()) {
            add(Traffic::Write(write.buffer), write.buffer, group.nodes[write.value].dtype, &write.index, &[]);
        }

        let scans = group.nodes.iter().filter(|node| matches!(node.kind, Kind::Scan(_))).count();
        let scan_steps = (scans * sweep.points.len()) as f64 * f64::from(mapping.team.size.ilog2());
        let mut load = Load { arithmetic: self.arithmetic(&sweep.points) + SCAN_STEP * scan_steps, ..Load::default() };
        let mut shared_work = FxHashSet::default();
        for (&(traffic, dtype), footprint) in &footprints {
            self.add_accesses(&mut load, traffic, dtype, footprint, block);
            for anchor in footprint.anchors() {
                for expr in anchor.guard.iter().chain([&anchor.base]) {
                    if shared_work.insert(expr.clone()) {
                        load.addressing += 1.0 + expr.terms().len() as f64 / 2.0;
                    }
                    expr.visit(&mut |atom| {
                        if let Atom::Binary(op, _, right) = atom
                            && shared_work.insert(atom.clone().into())
                        {
                            load.addressing += index_instructions(*op, right);
                        }
                    });
                }
            }
        }
        load
    }

    fn add_accesses(&self, load: &mut Load, traffic: Traffic, dtype: DType, footprint: &Footprint, block: i64) {
        let (size, mut bases, mut read) = (dtype.size() as i64, FxHashMap::default(), FxHashSet::default());
        let mut written: FxHashMap<i64, i64> = FxHashMap::default();
        let alignment = match traffic {
            Traffic::Read(buffer) | Traffic::Write(buffer) => self.facts.alignment(buffer),
            Traffic::Shared(_) | Traffic::Spanned(_) => Some(MAX_ACCESS_BYTES),
        };
        for run in footprint.runs(dtype, alignment) {
            let bases: &InWarp =
                bases.entry(run.first.0).or_insert_with(|| self.evaluate(&footprint.anchor(&run).base, block));
            let units = |bytes: i64| {
                let mut units =
                    Vec::from_iter(bases.iter().map(|base| (base + run.first.1).wrapping_mul(size) / bytes));
                units.sort_unstable();
                units.dedup();
                units
            };
            // Narrow elements are also put together, or taken apart.
            load.addressing += if run.length * size < 4 { 1.5 } else { 1.0 };
            load.wavefronts += if let Traffic::Shared(_) | Traffic::Spanned(_) = traffic {
                let (width, mut banks) = ((run.length * size).max(4), [0; BANKS as usize]);
                units(width).iter().for_each(|unit| banks[unit.rem_euclid(4 * BANKS / width) as usize] += 1);
                banks.into_iter().max().unwrap_or(1) as f64
            } else {
                units(LINE_BYTES).len() as f64
            };
            match traffic {
                Traffic::Read(_) => {
                    read.extend(units(SECTOR_BYTES));
                    (load.registers, load.waits) = (load.registers + ceil_div(run.length * size, 4) as f64, 1.0);
                }
                Traffic::Write(_) => {
                    load.stored_lines += units(LINE_BYTES).len() as f64;
                    load.repeated_sectors += units(SECTOR_BYTES).len() as f64;
                    for piece in units(run.length * size) {
                        *written.entry(piece * run.length * size / SECTOR_BYTES).or_insert(0) += run.length * size;
                    }
                }
                Traffic::Shared(_) | Traffic::Spanned(_) => {}
            }
        }
        load.sectors += (read.len() + written.len()) as f64;
        load.partial_sectors += written.values().filter(|&&bytes| bytes < SECTOR_BYTES).count() as f64;
        load.repeated_sectors -= written.len() as f64;
    }

    /// The instructions of the group's own ops, of which those at equal positions are done once.
    fn arithmetic(&self, points: &[Point]) -> f64 {
        let mut copies: FxHashMap<u128, f64> = FxHashMap::default();
        let count = |moves: u128| {
            let positions = |point: &Point| {
                let moving = point.axes.iter().enumerate().filter(|(axis, _)| moves >> axis & 1 == 1);
                let own: Vec<Expr> = moving.map(|(_, position)| position.clone()).collect();
                let lanes = if own.iter().any(|position| position.contains(is_lane)) { point.lanes.count() } else { 1 };
                (own, lanes)
            };
            points.iter().map(positions).collect::<FxHashSet<_>>().iter().map(|(_, lanes)| *lanes as f64).sum()
        };
        let nodes = self.job.group.nodes.iter().zip(&self.moves);
        nodes.map(|(node, &moves)| instructions(node) * *copies.entry(moves).or_insert_with(|| count(moves))).sum()
    }

    /// `expr` at `point`. An index from memory jumps about, and one that is worked out from positions follows them.
    fn locate(&self, expr: &Expr, point: &Point) -> Expr {
        const JUMP: i64 = 7919;
        let axes = &self.job.group.axes;
        point.locate(&expr.substitute(&mut |atom| {
            let Atom::Var(var) = atom else { return None };
            (var.kind == VarKind::Data).then_some(())?;
            let moving = (0..axes.len()).filter(|axis| self.moves[var.id] >> axis & 1 == 1);
            let (position, extent): (Expr, _) =
                (moving.clone().map(|axis| Expr::axis(axis, &axes[axis])).sum(), &var.extent);
            let reach: i64 = moving.map(|axis| self.facts.hint(&axes[axis])).sum();
            Some(match self.reads_memory[var.id] {
                true => (position * JUMP).modulo(self.facts.hint(extent).max(1)),
                false => (position * self.facts.hint(extent)).floor_div(reach + 1),
            })
        }))
    }

    /// The values in the first warp of a `block`, in its first trip.
    fn evaluate(&self, expr: &Expr, block: i64) -> InWarp {
        let each = |left: InWarp, right: InWarp, op: fn(i64, i64) -> i64| from_fn(|at| op(left[at], right[at]));
        let of_atom = |atom: &Atom| match (Counter::of(atom), atom) {
            (Some(Counter::Thread), _) => from_fn(|at| at as i64),
            (Some(Counter::Block), _) => [block; _],
            (_, Atom::Binary(op, left, right)) => {
                let apply: fn(i64, i64) -> i64 = match op {
                    Binary::Div => |a, b| a.div_euclid(b.max(1)),
                    Binary::Mod => |a, b| a.rem_euclid(b.max(1)),
                    Binary::Min => i64::min,
                    Binary::Max => i64::max,
                };
                each(self.evaluate(left, block), self.evaluate(right, block), apply)
            }
            _ => [self.facts.hint(&atom.clone().into()); _],
        };
        expr.terms().iter().fold([expr.constant(); _], |sum, term| {
            let product = |own, atom| each(own, of_atom(atom), i64::wrapping_mul);
            each(sum, term.factors.iter().fold([term.coefficient; _], product), i64::wrapping_add)
        })
    }
}

fn instructions(node: &Node) -> f64 {
    match node.kind {
        // Those between 16 and 32 bits go two at a time, or not at all.
        Kind::Map { op: ScalarOp::Convert, .. } => 0.5,
        Kind::Map { op, approx: true } => f64::from(op.cost()) / 2.0,
        Kind::Map { op, .. } => op.cost().into(),
        Kind::Constant(_) | Kind::Bits(_) | Kind::Read { .. } => 0.0,
        _ => 1.0,
    }
}

fn index_instructions(op: Binary, right: &Expr) -> f64 {
    match (op, right.as_const()) {
        (Binary::Div | Binary::Mod, None) => 4.0,
        (Binary::Div | Binary::Mod, Some(divisor)) if divisor.count_ones() > 1 => 2.5,
        _ => 1.0,
    }
}
