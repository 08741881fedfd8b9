//! The registers and control flow of one cluster's threads.

use primfuse_dialects::plan::SlotId;
use primfuse_dialects::{Block, DType, Fault, KernelOp, Op, OpKind, Prim, Scalar, ScalarOp, Target, Value};

use super::chunks::PendingCopy;
use super::costs::Meter;
use super::memory::Memory;
use super::races::Clock;
use super::{Grid, Simulation, WARP, hazard, mark_data_dependent, mma};
use crate::tensor::zeros;
use crate::{Error, Result, bits};

/// What a pointer addresses. A register holds a pointer as its position in [`Cluster::pointees`].
#[derive(Clone, Copy)]
pub(super) enum Pointee {
    /// The tensor in this slot, from this address on.
    Global(SlotId, u64),
    /// One memory for each block, from this position of [`Cluster::shared`] on.
    Shared(usize),
}

/// The bits of each lane of one value, for each thread.
#[derive(Default)]
pub(super) struct Register {
    pub lanes: usize,
    pub bits: Vec<u64>,
}

impl Register {
    /// A scalar serves as every lane.
    pub(super) fn lane(&self, thread: usize, lane: usize) -> u64 {
        if self.lanes == 1 { self.bits[thread] } else { self.bits[thread * self.lanes + lane] }
    }
}

/// Runs a grid's clusters, one after another. Threads are numbered through the whole cluster.
pub(super) struct Cluster<'a> {
    pub simulation: &'a mut Simulation,
    pub grid: &'a Grid<'a>,
    pub threads: usize,
    pub blocks: usize,
    /// The `block_id` of its first block.
    pub first_block: i64,
    pub registers: Vec<Register>,
    pub data_dependent: Vec<bool>,
    pub pointees: Vec<Pointee>,
    pub shared: Vec<Memory>,
    /// For each thread, the copies that it has not awaited.
    pub copies: Vec<Vec<PendingCopy>>,
    pub clock: Clock,
    /// A `load_peer` from another block that no cluster barrier has followed yet, and its thread.
    pub open_peer_read: Option<(&'a Op, usize)>,
    /// Present if the cluster runs to be counted, and has no memory.
    pub meter: Option<Meter>,
}

impl<'a> Cluster<'a> {
    pub(super) fn new(
        simulation: &'a mut Simulation,
        grid: &'a Grid<'a>,
        threads: usize,
        blocks: usize,
    ) -> Result<Self> {
        let kernel = grid.kernel;
        let register = |lanes: usize| Ok(Register { lanes, bits: zeros(lanes * threads * blocks)? });
        let mut registers = kernel.types.iter().map(|ty| register(ty.lanes())).collect::<Result<Vec<_>>>()?;
        for (position, param) in kernel.body.params.iter().enumerate() {
            registers[param.index()].bits.fill(position as u64);
        }
        let pointees =
            grid.slots.iter().zip(grid.words).map(|(&slot, &address)| Pointee::Global(slot, address)).collect();
        let mut data_dependent = vec![false; kernel.types.len()];
        mark_data_dependent(&kernel.body, &mut data_dependent);
        let (first_block, shared, clock, open_peer_read) = Default::default();
        Ok(Self {
            simulation,
            grid,
            threads,
            blocks,
            first_block,
            registers,
            data_dependent,
            pointees,
            shared,
            copies: zeros(threads * blocks)?,
            clock,
            open_peer_read,
            meter: None,
        })
    }

    pub(super) fn run(&mut self, first_block: i64) -> Result<()> {
        self.first_block = first_block;
        self.clock = Clock::new(self.simulation.blocks_run, self.blocks);
        self.simulation.blocks_run += self.blocks as u32;
        self.pointees.truncate(self.grid.slots.len());
        self.shared.clear();
        self.copies.iter_mut().for_each(Vec::clear);
        let everyone: Vec<usize> = (0..self.threads * self.blocks).collect();
        self.run_block(&self.grid.kernel.body, &everyone)?;
        match self.open_peer_read {
            Some((op, thread)) => {
                Err(self.report(op, thread, "reads a block that may have exited: no cluster barrier follows"))
            }
            None => Ok(()),
        }
    }

    /// Runs `block` for the `active` threads, which are in rising order.
    fn run_block(&mut self, block: &'a Block, active: &[usize]) -> Result<()> {
        if active.is_empty() { Ok(()) } else { block.ops.iter().try_for_each(|op| self.step(op, active)) }
    }

    fn step(&mut self, op: &'a Op, active: &[usize]) -> Result<()> {
        if self.meter.is_some() && !self.count(op, active) {
            return Ok(());
        }
        match &op.kind {
            OpKind::Scalar { op: scalar, .. } => self.map(op, *scalar, active),
            OpKind::Prim(Prim::Constant { value }) => self.generate(op, active, |_, _| *value),
            OpKind::Prim(Prim::Iota { .. }) => self.generate(op, active, |_, lane| Scalar::Int(lane as i64)),
            OpKind::Prim(Prim::Size { value }) => {
                let mut symbols = self.grid.kernel.sizes.symbols.iter().zip(&self.grid.words[self.grid.slots.len()..]);
                let word = symbols.find(|((symbol, _), _)| Some(symbol) == value.as_symbol()).map(|(_, &word)| word);
                let word = word.ok_or_else(|| self.report(op, active[0], "reads a symbol that the kernel lacks"))?;
                self.generate(op, active, |_, _| Scalar::Int(word as i64));
            }
            OpKind::Kernel(kind) => return self.step_kernel_op(op, kind, active),
            _ => return Err(self.report(op, active[0], "cannot run in a kernel")),
        }
        Ok(())
    }

    fn step_kernel_op(&mut self, op: &'a Op, kind: &KernelOp, active: &[usize]) -> Result<()> {
        let (threads, first_block) = (self.threads, self.first_block);
        match *kind {
            KernelOp::BlockId => {
                self.generate(op, active, |thread, _| Scalar::Int(first_block + (thread / threads) as i64))
            }
            KernelOp::ThreadId => self.generate(op, active, |thread, _| Scalar::Int((thread % threads) as i64)),
            KernelOp::Shared { elements } => self.declare_shared(op, elements)?,
            KernelOp::Load { align } => self.load(op, align, active)?,
            KernelOp::Store { align } => self.store(op, align, None, active)?,
            KernelOp::Atomic { combine } => {
                self.store(op, self.grid.kernel.atomic_alignment(op), Some(combine), active)?
            }
            KernelOp::Prefetch | KernelOp::Await => {}
            KernelOp::LoadMatrices { transposed } => self.load_matrices(op, transposed, active)?,
            KernelOp::PrefetchRange { bytes } => self.prefetch_range(op, bytes, active)?,
            KernelOp::CopyAsync => self.copy_async(op, active)?,
            KernelOp::AwaitCopies => self.await_copies(active),
            KernelOp::LoadPeer => self.load_peer(op, active)?,
            KernelOp::Pick { ref lanes } => self.pick(op, lanes, active),
            KernelOp::LookUp => {
                let [table, places] = [0, 1].map(|at| op.operands[at].index());
                let lanes = self.registers[table].lanes;
                self.define(op.results[0], active, |registers, thread, lane| {
                    registers[table].lane(thread, registers[places].lane(thread, lane) as usize % lanes)
                });
            }
            KernelOp::Exchange { xor } => {
                self.require_all(op, active, WARP, "warp")?;
                let x = op.operands[0].index();
                self.define(op.results[0], active, |registers, thread, lane| registers[x].lane(thread ^ xor, lane));
            }
            KernelOp::Mma => {
                self.require_all(op, active, WARP, "warp")?;
                let (dtype, operands) = (self.dtype(op.operands[0]), [0, 1, 2].map(|at| op.operands[at].index()));
                for warp in active.chunks(WARP) {
                    let sums = mma::result(operands.map(|operand| &self.registers[operand]), dtype, warp[0]);
                    self.define(op.results[0], warp, |_, thread, lane| sums[thread % WARP][lane].to_bits().into());
                }
            }
            KernelOp::GroupMma { .. } => self.group_mma(op, kind, active)?,
            KernelOp::Linger => {
                self.require_all(op, active, self.threads * self.blocks, "cluster")?;
                self.open_peer_read = None;
            }
            KernelOp::Barrier { cluster } => self.barrier(op, cluster, active)?,
            KernelOp::Assert { fault } => self.assert(op, fault, active)?,
            KernelOp::For => self.repeat(op, active)?,
            KernelOp::If => self.branch(op, active)?,
        }
        Ok(())
    }

    /// Sets each lane of `value` in the active threads, from the other registers, the thread and the lane.
    pub(super) fn define(&mut self, value: Value, active: &[usize], bits: impl Fn(&[Register], usize, usize) -> u64) {
        let mut register = std::mem::take(&mut self.registers[value.index()]);
        for &thread in active {
            for lane in 0..register.lanes {
                register.bits[thread * register.lanes + lane] = bits(&self.registers, thread, lane);
            }
        }
        self.registers[value.index()] = register;
    }

    fn generate(&mut self, op: &Op, active: &[usize], value: impl Fn(usize, usize) -> Scalar) {
        let dtype = self.dtype(op.results[0]);
        self.define(op.results[0], active, |_, thread, lane| value(thread, lane).to_bits(dtype));
    }

    fn copy(&mut self, sources: &[Value], targets: &[Value], active: &[usize]) {
        for (source, &target) in sources.iter().zip(targets) {
            self.define(target, active, |registers, thread, lane| registers[source.index()].lane(thread, lane));
        }
    }

    fn map(&mut self, op: &Op, scalar: ScalarOp, active: &[usize]) {
        let arity = op.operands.len();
        let operands = [0, 1, 2].map(|position| op.operands[position.min(arity - 1)]);
        let (operand, result) = (self.dtype(operands[2]), self.dtype(op.results[0]));
        self.define(op.results[0], active, |registers, thread, lane| {
            let elements = operands.map(|value| registers[value.index()].lane(thread, lane));
            bits::evaluate(scalar, &elements[..arity], operand, result)
        });
    }

    fn pick(&mut self, op: &Op, lanes: &[usize], active: &[usize]) {
        let lanes_of = |part: &Value| std::iter::repeat(part.index()).zip(0..self.registers[part.index()].lanes);
        let end_to_end: Vec<(usize, usize)> = op.operands.iter().flat_map(lanes_of).collect();
        self.define(op.results[0], active, |registers, thread, lane| {
            let (part, own_lane) = end_to_end[lanes[lane]];
            registers[part].lane(thread, own_lane)
        });
    }

    fn declare_shared(&mut self, op: &Op, elements: usize) -> Result<()> {
        self.registers[op.results[0].index()].bits.fill(self.pointees.len() as u64);
        self.pointees.push(Pointee::Shared(self.shared.len()));
        for _ in 0..self.blocks {
            self.shared.push(Memory::shared(elements, self.dtype(op.results[0]).size())?);
        }
        Ok(())
    }

    fn barrier(&mut self, op: &Op, whole_cluster: bool, active: &[usize]) -> Result<()> {
        self.clock.now += 1;
        if whole_cluster {
            self.require_all(op, active, self.threads * self.blocks, "cluster")?;
            (self.clock.cluster_barrier, self.open_peer_read) = (self.clock.now, None);
        } else {
            self.require_all(op, active, self.threads, "block")?;
        }
        for thread in active.iter().step_by(self.threads) {
            self.clock.block_barriers[thread / self.threads] = self.clock.now;
        }
        Ok(())
    }

    /// Checks that of each `size` consecutive threads, all or none are active.
    pub(super) fn require_all(&self, op: &Op, active: &[usize], size: usize, unit: &str) -> Result<()> {
        match active.chunk_by(|a, b| a / size == b / size).find(|together| together.len() < size) {
            Some(few) => Err(self.report(
                op,
                few[0],
                &format!("is divergent: {} of the {unit}'s {size} threads reach it", few.len()),
            )),
            None => Ok(()),
        }
    }

    fn assert(&mut self, op: &Op, fault: Fault, active: &[usize]) -> Result<()> {
        let ok = &self.registers[op.operands[0].index()];
        if active.iter().any(|&thread| (0..ok.lanes).any(|lane| ok.lane(thread, lane) == 0)) {
            if let Target::Gpu(_) = self.grid.target {
                return Err(Error::Fault(op.location.clone(), fault));
            }
            self.simulation.fault.get_or_insert(fault);
        }
        Ok(())
    }

    fn repeat(&mut self, op: &'a Op, active: &[usize]) -> Result<()> {
        let (body, count, mut running) = (&op.regions[0], op.operands[0], active.to_vec());
        let dtype = self.dtype(count);
        // The results hold the carried values between iterations, so that yields may permute the parameters.
        self.copy(&op.operands[1..], &op.results, active);
        let longest = active.iter().map(|&thread| self.integer(count, thread, 0)).max().unwrap_or(0);
        let limit = self.meter.as_mut().map_or(longest, |meter| meter.enter_loop(longest, active));
        for iteration in 0..limit {
            running.retain(|&thread| iteration < self.integer(count, thread, 0));
            self.define(body.params[0], &running, |_, _, _| Scalar::Int(iteration).to_bits(dtype));
            self.copy(&op.results, &body.params[1..], &running);
            self.run_block(body, &running)?;
            self.copy(&body.results, &op.results, &running);
        }
        self.meter.iter_mut().for_each(|meter| meter.leave_loop(longest));
        Ok(())
    }

    fn branch(&mut self, op: &'a Op, active: &[usize]) -> Result<()> {
        let condition = &self.registers[op.operands[0].index()];
        let (taken, others): (Vec<usize>, Vec<usize>) = active.iter().partition(|&&thread| condition.bits[thread] != 0);
        for (region, threads) in op.regions.iter().zip([taken, others]) {
            self.run_block(region, &threads)?;
            self.copy(&region.results, &op.results, &threads);
        }
        Ok(())
    }

    pub(super) fn dtype(&self, value: Value) -> DType {
        self.grid.kernel.ty(value).dtype().unwrap_or(DType::I64)
    }

    pub(super) fn integer(&self, value: Value, thread: usize, lane: usize) -> i64 {
        Scalar::from_bits(self.registers[value.index()].lane(thread, lane), self.dtype(value)).as_i64()
    }

    pub(super) fn report(&self, op: &Op, thread: usize, problem: &str) -> Error {
        let (block, thread) = (self.first_block + (thread / self.threads) as i64, thread % self.threads);
        hazard(
            self.grid.kernel,
            &op.location,
            format!("`{}` in block {block}, thread {thread} {problem}", op.kind.name()),
        )
    }
}
