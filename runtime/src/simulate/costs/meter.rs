//! Counting while a cluster runs.

use primfuse_dialects::{DType, Function, KernelOp, Op, OpKind, Scalar, Value};

use super::LaunchCost;
use super::instructions::{instructions, steering_values};
use super::traffic::{SECTOR_BYTES, Traffic, Weight, shared_cycles};
use crate::simulate::WARP;
use crate::simulate::cluster::{Cluster, Pointee};

/// The first iterations of a loop stand for all. This many cross a sector even a byte at a time.
const ITERATIONS: i64 = 32;
/// An addition, a comparison and a branch.
const LOOP_INSTRUCTIONS: u32 = 3;
const MAX_PIECE_BYTES: usize = 16;
/// Made-up integers are below this, as indices into even a small table are.
const MADE_UP_BOUND: u64 = 32;

/// The counts of one member of a launch, added to those of the members before it.
pub(in crate::simulate) struct Meter {
    pub(super) cost: LaunchCost,
    pub(super) traffic: Traffic,
    weight: Weight,
    threads: usize,
    /// Whether each thread of the cluster has accessed global memory.
    has_worked: Vec<bool>,
    instructions: Vec<u32>,
    steers: Vec<bool>,
}

impl Meter {
    /// Each cluster of `blocks` that runs stands for `weight` of them.
    pub(super) fn new(kernel: &Function, cost: LaunchCost, threads: usize, blocks: usize, weight: f64) -> Self {
        Self {
            cost,
            traffic: Traffic::default(),
            weight: Weight { blocks: weight, iterations: 1.0 },
            threads,
            has_worked: vec![false; threads * blocks],
            instructions: instructions(kernel),
            steers: steering_values(kernel),
        }
    }

    pub(super) fn end_cluster(&mut self) {
        let idle = self.has_worked.iter().filter(|&&worked| !worked).count();
        self.cost.idle_threads.add(idle, self.has_worked.len(), self.weight.blocks);
        self.has_worked.fill(false);
        self.traffic.end_cluster();
    }

    /// Starts a loop of `count` iterations, and returns how many of them to run.
    pub(in crate::simulate) fn enter_loop(&mut self, count: i64, active: &[usize]) -> i64 {
        self.issue(f64::from(LOOP_INSTRUCTIONS) * count.max(0) as f64, active);
        self.weight.iterations *= repeats(count);
        count.min(ITERATIONS)
    }

    pub(in crate::simulate) fn leave_loop(&mut self, count: i64) {
        self.weight.iterations /= repeats(count);
        self.traffic.evict(self.has_worked.len() / self.threads);
    }

    fn issue(&mut self, instructions: f64, active: &[usize]) {
        self.cost.instructions += instructions * (WARP * warps(active).count()) as f64 * self.weight.total();
    }
}

/// What an op does to one memory, in each thread.
#[derive(Clone, Copy)]
struct Access {
    pointer: Value,
    index: Value,
    lanes: usize,
    mask: Option<Value>,
    align: usize,
    is_write: bool,
}

fn repeats(count: i64) -> f64 {
    count.max(ITERATIONS) as f64 / ITERATIONS as f64
}

fn warps(active: &[usize]) -> impl Iterator<Item = &[usize]> {
    active.chunk_by(|a, b| a / WARP == b / WARP)
}

impl Cluster<'_> {
    /// Counts `op`, and returns whether it still has to run.
    pub(in crate::simulate) fn count(&mut self, op: &Op, active: &[usize]) -> bool {
        let Some(mut meter) = self.meter.take() else { return true };
        let result = op.results.first().copied();
        let steering = result.filter(|result| meter.steers[result.index()]);
        meter.issue(result.map_or(1, |result| meter.instructions[result.index()]).into(), active);
        let accesses = self.accesses(op);
        for &access in &accesses {
            // An op without results was counted as one instruction.
            self.count_access(&mut meter, access, result.is_none(), active);
            steering.into_iter().for_each(|result| self.make_up(result, access.index, active));
        }
        self.meter = Some(meter);
        match op.kind {
            OpKind::Kernel(KernelOp::For | KernelOp::If) => true,
            _ => accesses.is_empty() && steering.is_some(),
        }
    }

    fn accesses(&self, op: &Op) -> Vec<Access> {
        let (OpKind::Kernel(kind), &[pointer, index, ..]) = (&op.kind, &op.operands[..]) else { return Vec::new() };
        let (operand, chunk) = (|at: usize| op.operands.get(at).copied(), KernelOp::CHUNK_BYTES);
        let access = |data: Value, mask: Option<Value>, align: usize| {
            let (lanes, is_write) = (self.registers[data.index()].lanes, op.results.is_empty());
            Access { pointer, index, lanes, mask, align, is_write }
        };
        match *kind {
            KernelOp::Load { align } => vec![access(op.results[0], operand(2), align)],
            KernelOp::LoadMatrices { .. } => vec![access(op.results[0], None, chunk)],
            KernelOp::LoadPeer => vec![access(op.results[0], None, 1)],
            KernelOp::Store { align } => vec![access(op.operands[2], operand(3), align)],
            KernelOp::Atomic { .. } => vec![access(op.operands[2], operand(3), self.grid.kernel.atomic_alignment(op))],
            KernelOp::CopyAsync => {
                let lanes = chunk / self.dtype(pointer).size();
                let to = Access { pointer, index, lanes, mask: None, align: chunk, is_write: true };
                vec![
                    to,
                    Access { pointer: op.operands[2], index: op.operands[3], mask: operand(4), is_write: false, ..to },
                ]
            }
            _ => Vec::new(),
        }
    }

    /// Cuts the access into instructions as code generation does. The first may be `counted` already.
    fn count_access(&self, meter: &mut Meter, access: Access, counted: bool, active: &[usize]) {
        let Access { pointer, index, lanes, mask, align, is_write } = access;
        let lanes_of = |value: Value| self.registers[value.index()].lanes;
        let (size, is_run) = (self.dtype(pointer).size(), lanes_of(index) == 1);
        let is_whole = is_run && mask.is_none_or(|mask| lanes_of(mask) == 1);
        let widest = if is_whole { align.clamp(size, MAX_PIECE_BYTES) / size } else { 1 };
        let mut lane = 0;
        while lane < lanes {
            let width = widest.min(1 << (lanes - lane).ilog2());
            meter.issue(if counted && lane == 0 { 0.0 } else { 1.0 }, active);
            for warp in warps(active) {
                let is_on = |&&thread: &&usize| mask.is_none_or(|mask| self.integer(mask, thread, lane) != 0);
                let threads: Vec<usize> = warp.iter().filter(is_on).copied().collect();
                let addresses = |origin: u64| {
                    let step = if is_run { lane as i64 } else { 0 };
                    let element = |thread: usize| self.integer(index, thread, lane).wrapping_add(step);
                    let address =
                        |&thread: &usize| element(thread).wrapping_mul(size as i64).wrapping_add(origin as i64);
                    Vec::from_iter(threads.iter().map(address))
                };
                let weight = meter.weight;
                match self.pointee(pointer, warp[0]) {
                    Pointee::Shared(_) => {
                        let (cycles, least) = shared_cycles(&threads, &addresses(0), width * size);
                        meter.cost.bank_conflicts.add(cycles - least, cycles, weight.total());
                    }
                    Pointee::Global(slot, origin) => {
                        let (block, stream) = (warp[0] / self.threads, (slot, is_write));
                        let sectors = meter.traffic.request(block, stream, &addresses(origin), width * size, weight);
                        meter.cost.requested_bytes += sectors as f64 * SECTOR_BYTES as f64 * weight.total();
                        meter.cost.idle_lanes.add((WARP - threads.len()) * width, WARP * width, weight.total());
                        threads.iter().for_each(|&thread| meter.has_worked[thread] = true);
                    }
                }
            }
            lane += width;
        }
    }

    /// Gives a load values that depend only on their places, and are scattered as random indices are.
    fn make_up(&mut self, result: Value, index: Value, active: &[usize]) {
        const SCATTERING: u64 = 0x9e37_79b9_7f4a_7c15;
        let dtype = self.dtype(result);
        self.define(result, active, |registers, thread, lane| {
            let index = &registers[index.index()];
            let place = index.lane(thread, lane).wrapping_add(if index.lanes == 1 { lane as u64 } else { 0 });
            let number = (place.wrapping_mul(SCATTERING) >> 32) % MADE_UP_BOUND;
            Scalar::Int(if dtype == DType::Bool { 1 } else { number as i64 }).cast(dtype).to_bits(dtype)
        });
    }
}
