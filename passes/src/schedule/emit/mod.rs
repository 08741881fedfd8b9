//! The one emitter: the kernel for any job under any mapping, on either machine.
//!
//! A node's *level* is the number of reductions that must end before it. Each level with work is one pass over the row,
//! which runs the mapping's sweeps. For `y = exp(x - max(x)) / sum(exp(x - max(x)))`:
//!
//! ```text
//! pass 0   at each point: load x, absorb it into the maximum     then join the lanes and the team: m
//! pass 1   at each point: e = exp(x - m), absorb it into the sum   then join: s
//! pass 2   at each point: store e / s
//! ```
//!
//! A [`Frame`] has the values of the nodes at one point. A sweep without a loop keeps its frames from pass to pass, so
//! `x` is loaded once and `e` computed once. A looped sweep starts each trip with empty frames, which `staging` fills
//! from shared memory where the mapping says so.

mod bins;
mod branches;
mod chains;
mod detours;
mod index;
mod launch_sizes;
mod loops;
mod memory;
mod near;
mod nest;
mod prefetches;
mod reads;
mod reducers;
mod scans;
mod skips;
mod sorts;
mod staging;
mod tandem;
mod team;
mod tiles;
mod writes;

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;

use indexmap::IndexMap;
use primfuse_dialects::{
    Block, Builder, Combine, DType, Expr, Function, KernelOp, Op, OpKind, Prim, Result, ScalarOp, Space, Target, Type,
    Val,
};

use super::facts::Facts;
use super::footprint::MAX_ACCESS_BYTES;
use super::job::{Job, Pass};
use super::mapping::{Counter, Mapping, Point, Sweep};
use super::visibility::Visibility;
use crate::group::{BufferId, Group, Kind, NodeId, Reducer, Sites, Timing, Write};
use launch_sizes::LaunchSizes;
use memory::Pointer;
use reducers::State;
pub(super) use tandem::emit_tandem;

/// A kernel, or a group that has come part of the way to one.
pub(super) struct Callee {
    pub function: Function,
    /// The buffer that each of its parameters takes.
    pub buffers: Vec<BufferId>,
    /// The values of the symbols that it has after those of its group.
    pub sizes: Vec<Expr>,
}

pub(super) fn emit(header: &Function, job: &Job, mapping: &Mapping, facts: &Facts, sites: Sites) -> Result<Callee> {
    let nest = mapping.nest.as_ref().map(|tiles| {
        let mut group = job.group.clone();
        (
            tiles,
            Visibility::of_tiles(&mut group, tiles.rows, tiles.columns),
            Job { group, remaining: job.remaining.clone() },
        )
    });
    let job = nest.as_ref().map_or(job, |(.., job)| job);
    let builder = Builder::new(header);
    builder.set_location(&header.location);
    let index_dtype = if facts.is_gpu() { facts.index_dtype(job) } else { DType::I64 };
    let mut pointers = IndexMap::new();
    for access in job.group.accesses(&|_| 1) {
        pointers.entry(access.buffer).or_insert_with(|| {
            let val = builder.param("", Type::Pointer(access.dtype, Space::Global));
            Pointer { val, alignment: facts.alignment(access.buffer), origin: Expr::ZERO }
        });
    }
    let buffers = pointers.keys().copied().collect();
    let mut counters = [None; Counter::ALL.len()];
    counters[Counter::Block as usize] = Some(builder.op(KernelOp::BlockId, &[], Type::scalar(index_dtype)));
    counters[Counter::Thread as usize] = Some(builder.op(KernelOp::ThreadId, &[], Type::scalar(index_dtype)));
    let mut emitter = Emitter::new(&builder, job, mapping, sites, facts, pointers, counters);
    match (&nest, &mapping.tiles) {
        (Some((tiles, visibility, _)), _) => emitter.nest(tiles, visibility, facts)?,
        (None, Some(tiles)) => emitter.multiply(tiles, facts)?,
        (None, None) => emitter.one_block(),
    }
    Ok(Callee { sizes: emitter.launch_sizes.values(), function: finish(&builder)?, buffers })
}

/// The kernel, with its shared memory first.
fn finish(builder: &Builder) -> Result<Function> {
    let mut kernel = builder.finish(&[])?;
    let mut shared = Vec::new();
    take_shared_ops(&mut kernel.body, &mut shared);
    kernel.body.ops.splice(..0, shared);
    Ok(kernel)
}

/// Emits `body`, to run only where `condition` holds, if there is one.
fn under(builder: &Builder, condition: Option<Val>, body: impl FnOnce()) {
    let Some(condition) = condition else { return body() };
    let then = builder.region(Vec::new(), |_| {
        body();
        Vec::new()
    });
    builder.op_with(KernelOp::If, &[condition], Vec::new(), vec![then, Block::default()]);
}

fn take_shared_ops(block: &mut Block, shared: &mut Vec<Op>) {
    shared.extend(block.ops.extract_if(.., |op| matches!(op.kind, OpKind::Kernel(KernelOp::Shared { .. }))));
    block.ops.iter_mut().flat_map(|op| &mut op.regions).for_each(|region| take_shared_ops(region, shared));
}

/// The value of each [`Counter`] but the lanes.
type Counters<'b> = [Option<Val<'b>>; Counter::ALL.len()];

struct Emitter<'a, 'b> {
    builder: &'b Builder,
    job: &'a Job,
    group: &'a Group,
    timings: Vec<Timing>,
    mapping: &'a Mapping,
    sites: Sites<'a>,
    facts: &'a Facts<'a>,
    is_gpu: bool,
    vector_bytes: i64,
    can_copy_asynchronously: bool,
    index_dtype: DType,
    /// Whether a CPU may work in 32 bits at symbolic sizes. That takes a guard, so it is asked only where it helps.
    has_narrow_indices: OnceCell<bool>,
    pointers: IndexMap<BufferId, Pointer<'b>>,
    counters: RefCell<Counters<'b>>,
    launch_sizes: Rc<LaunchSizes>,
    team_buffers: RefCell<Vec<Pointer<'b>>>,
    held_sums: RefCell<Vec<bins::HeldSum<'a, 'b>>>,
    /// For each value that looped passes share: the pass that computes it, and where it is kept.
    row_caches: IndexMap<NodeId, (usize, Pointer<'b>)>,
    detours: detours::Detours<'a, 'b>,
    gated: branches::Gated,
}

/// The values of the nodes at one point. Each has one lane if it is the same in all.
#[derive(Clone)]
struct Frame<'a, 'b> {
    point: &'a Point,
    values: Vec<Option<Val<'b>>>,
}

impl<'b> Frame<'_, 'b> {
    fn value(&self, node: NodeId) -> Val<'b> {
        self.values[node].expect("a node is evaluated before its users")
    }
}

/// What a pass carries from one point to the next.
struct Progress<'b> {
    accumulators: Vec<State<'b>>,
    scans: Vec<(NodeId, Combine, Val<'b>)>,
}

impl<'b> Progress<'b> {
    fn values(&mut self) -> impl Iterator<Item = &mut Val<'b>> {
        self.accumulators.iter_mut().flatten().chain(self.scans.iter_mut().map(|(_, _, carry)| carry))
    }

    fn carried(&mut self) -> Vec<Val<'b>> {
        self.values().map(|value| *value).collect()
    }

    fn resume(&mut self, carried: &[Val<'b>]) {
        self.values().zip(carried).for_each(|(value, carried)| *value = *carried);
    }

    /// What is carried after `step`, which goes on from `carried`.
    fn advanced(&mut self, carried: &[Val<'b>], step: impl FnOnce(&mut Self)) -> Vec<Val<'b>> {
        self.resume(carried);
        step(self);
        self.carried()
    }
}

impl<'a, 'b> Emitter<'a, 'b> {
    /// `counters` has the block's and the thread's number, whose dtype all indices take.
    fn new(
        builder: &'b Builder,
        job: &'a Job,
        mapping: &'a Mapping,
        sites: Sites<'a>,
        facts: &'a Facts<'a>,
        pointers: IndexMap<BufferId, Pointer<'b>>,
        counters: Counters<'b>,
    ) -> Self {
        let mut emitter = Self {
            builder,
            job,
            group: &job.group,
            timings: job.group.timings(),
            mapping,
            sites,
            facts,
            is_gpu: facts.is_gpu(),
            vector_bytes: if let Target::Cpu(cpu) = facts.target { cpu.vector_bytes as i64 } else { MAX_ACCESS_BYTES },
            can_copy_asynchronously: facts.has_ampere_instructions(),
            index_dtype: counters[Counter::Block as usize].map_or(DType::I64, Val::dtype),
            has_narrow_indices: OnceCell::new(),
            pointers,
            counters: RefCell::new(counters),
            launch_sizes: Rc::default(),
            team_buffers: RefCell::default(),
            held_sums: RefCell::default(),
            row_caches: IndexMap::new(),
            detours: Default::default(),
            gated: Default::default(),
        };
        emitter.row_caches = emitter.allocate_row_caches();
        emitter.detours = emitter.allocate_detours();
        emitter.gated = emitter.find_gated();
        emitter
    }

    fn frame<'p>(&self, point: &'p Point) -> Frame<'p, 'b> {
        Frame { point, values: vec![None; self.group.nodes.len()] }
    }

    /// Has the ops that follow point at the user's line for `node`.
    fn attribute_to(&self, node: NodeId) {
        self.builder.set_location(self.sites.locate(self.group.nodes[node].site));
    }

    fn only_if(&self, conditions: &[Expr], body: impl FnOnce()) {
        under(self.builder, self.holds(conditions, &self.frame(&self.mapping.row)), body);
    }

    fn one_block(&mut self) {
        self.start_streams();
        self.through_spans(|emitter| emitter.through_detours(Emitter::all_rows));
    }

    fn all_rows(&self) {
        self.clear_bins();
        let sums = || self.held_sums.borrow().iter().map(|sum| sum.total).collect();
        let set_sums = |totals: &[Val<'b>]| {
            self.held_sums.borrow_mut().iter_mut().zip(totals).for_each(|(sum, total)| sum.total = *total)
        };
        match &self.mapping.row_trips {
            Some(trips) => set_sums(&self.repeat(Counter::Row, trips, sums(), |carried| {
                set_sums(carried);
                self.one_row();
                sums()
            })),
            None => self.one_row(),
        }
        self.store_held_sums();
        if self.mapping.team.cluster > 1 {
            // A block's shared memory must outlive its peers' reads of it.
            self.builder.effect(KernelOp::Linger, &[]);
        }
    }

    fn one_row(&self) {
        let mut row = self.frame(&self.mapping.row);
        let new_frames = |sweep: &'a Sweep| sweep.points.iter().map(|point| self.frame(point)).collect::<Vec<_>>();
        let mut held: Vec<Vec<Frame>> = self.mapping.sweeps.iter().map(new_frames).collect();
        for (level, pass) in self.job.passes().iter().enumerate() {
            if !pass.roots().is_empty() {
                self.unless_discarded(pass, &mut row, |row| self.one_pass(level, pass, row, &mut held));
            }
        }
        let row_writes: Vec<&Write> = self.group.writes.iter().filter(|write| write.per_row).collect();
        if !row_writes.is_empty() {
            self.only_if(&self.is_leader(), || {
                let roots: Vec<NodeId> = row_writes.iter().flat_map(|write| write.inputs()).collect();
                self.evaluate(std::slice::from_mut(&mut row), &roots);
                self.write(&row_writes, &row);
            });
        }
    }

    /// `held` has the frames of each sweep.
    fn one_pass(&self, level: usize, pass: &Pass, row: &mut Frame<'a, 'b>, held: &mut [Vec<Frame<'a, 'b>>]) {
        let needed = self.group.needed_by(pass.roots(), |id| self.is_row_value(id));
        let row_values: Vec<NodeId> = (0..needed.len()).filter(|&id| needed[id] && self.is_row_value(id)).collect();
        self.evaluate(std::slice::from_mut(row), &row_values);
        let mut progress = self.initial_progress(pass, &needed);
        for (sweep, frames) in self.mapping.sweeps.iter().zip(held) {
            for frame in frames.iter_mut() {
                row_values.iter().for_each(|&id| frame.values[id] = row.values[id]);
            }
            let Some(trips) = &sweep.trips else {
                self.prefetch(level, frames);
                self.advance(pass, frames, &mut progress);
                continue;
            };
            self.sweep(trips, pass, &mut progress, |progress| {
                self.prefetch(level, frames);
                let mut frames = frames.clone();
                self.with_row_caches(level, &mut frames, |frames| self.advance_unless_zero(pass, frames, progress));
            });
        }
        let reducers: Vec<Reducer> = pass.accumulators.iter().map(|accumulator| accumulator.reducer).collect();
        for (accumulator, total) in pass.accumulators.iter().zip(self.join_row(&reducers, progress.accumulators)) {
            accumulator
                .parts
                .iter()
                .for_each(|&(part, id)| row.values[id] = Some(total[part].to(self.group.nodes[id].dtype)));
        }
    }

    fn is_row_value(&self, node: NodeId) -> bool {
        self.group.is_reduction() && !self.timings[node].varies
    }

    fn initial_progress(&self, pass: &Pass, needed: &[bool]) -> Progress<'b> {
        let scans = self.group.nodes.iter().enumerate().filter_map(|(id, node)| match node.kind {
            Kind::Scan(combine) if needed[id] => Some((
                id,
                combine,
                self.builder
                    .constant(combine.identity(node.dtype), Type::Vector(node.dtype, self.mapping.row.lanes.count())),
            )),
            _ => None,
        });
        Progress {
            accumulators: pass.accumulators.iter().map(|accumulator| self.initial_state(accumulator)).collect(),
            scans: scans.collect(),
        }
    }

    /// Does a pass's work at some points. All their loads come before any store.
    fn advance(&self, pass: &Pass, frames: &mut [Frame<'a, 'b>], progress: &mut Progress<'b>) {
        if !progress.scans.is_empty() {
            // No load could start beyond a scan's barrier.
            self.read(&self.missing(frames, &pass.roots()).0, frames);
        }
        for (id, combine, carry) in &mut progress.scans {
            if frames.first().is_some_and(|held| held.values[*id].is_none()) {
                self.evaluate(frames, &self.group.nodes[*id].operands);
                self.attribute_to(*id);
                self.scan(*id, *combine, frames, carry);
            }
        }
        if self.continue_chains(pass, frames, &mut progress.accumulators) {
            return;
        }
        self.evaluate(frames, &pass.roots());
        for (accumulator, state) in pass.accumulators.iter().zip(&mut progress.accumulators) {
            accumulator.parts.iter().for_each(|&(_, id)| self.attribute_to(id));
            self.absorb(accumulator, frames, state);
        }
        // Where each lane has a short row, only all its points together fill whole vectors of memory.
        let together = if !self.is_gpu && self.mapping.row.lanes.count() > 1 { frames.len().max(1) } else { 1 };
        frames.chunks(together).for_each(|frames| self.write_together(&pass.writes, frames));
    }

    /// Gives `roots` their values in each frame, with a GPU's loads first so that they overlap. A CPU looks ahead by
    /// itself, and has no registers to hold them in.
    fn evaluate(&self, frames: &mut [Frame<'_, 'b>], roots: &[NodeId]) {
        self.evaluate_from(0, frames, roots);
    }

    /// The same, with no [branch](branches) for the gates before `first_gate`.
    fn evaluate_from(&self, first_gate: usize, frames: &mut [Frame<'_, 'b>], roots: &[NodeId]) {
        self.evaluate_gated(frames, roots, first_gate);
        let (reads, rest) = self.missing(frames, roots);
        self.read(&reads, frames);
        let is_sort = |&id: &NodeId| self.group.nodes[id].kind == Kind::Sort;
        for nodes in rest.split_inclusive(is_sort) {
            for frame in frames.iter_mut() {
                nodes.iter().filter(|id| !is_sort(id)).for_each(|&id| self.evaluate_node(id, frame));
            }
            if let Some(&sort) = nodes.last().filter(|id| is_sort(id)) {
                self.attribute_to(sort);
                self.sort(sort, frames);
            }
        }
    }

    /// The nodes that `roots` need and the frames lack: the reads that a GPU can start at once, and the rest.
    fn missing(&self, frames: &[Frame<'_, 'b>], roots: &[NodeId]) -> (Vec<NodeId>, Vec<NodeId>) {
        let Some(first) = frames.first() else { return Default::default() };
        let needed = self.group.needed_by(roots.iter().copied(), |id| first.values[id].is_some());
        let is_direct_read = |&id: &NodeId| {
            self.is_gpu
                && matches!(self.group.nodes[id].kind, Kind::Read { .. })
                && self.group.nodes[id].inputs().iter().all(|&input| first.values[input].is_some())
        };
        (0..needed.len()).filter(|&id| needed[id] && first.values[id].is_none()).partition(is_direct_read)
    }

    fn evaluate_node(&self, id: NodeId, frame: &mut Frame<'_, 'b>) {
        self.attribute_to(id);
        let node = &self.group.nodes[id];
        let (builder, scalar) = (self.builder, Type::scalar(node.dtype));
        let operands: Vec<Val> = node.operands.iter().map(|&operand| frame.value(operand)).collect();
        frame.values[id] = Some(match &node.kind {
            Kind::Constant(value) => builder.constant(*value, scalar),
            Kind::Bits(symbol) => builder.op(Prim::Size { value: symbol.clone() }, &[], scalar),
            Kind::Index(value) => self.index_value(value, frame),
            Kind::Holds(guard) => match self.known_truth(id, frame) {
                Some(truth) => builder.constant(truth, scalar),
                None => {
                    let guard: Vec<Expr> = guard.iter().map(|condition| frame.point.locate(condition)).collect();
                    self.holds(&guard, frame).unwrap_or_else(|| builder.constant(true, scalar))
                }
            },
            // The other side may be a long formula, which then has no user.
            _ if node.is_map(ScalarOp::Select)
                && let Some(truth) = self.known_truth(node.operands[0], frame) =>
            {
                operands[if truth { 1 } else { 2 }]
            }
            Kind::Read { .. } => return self.read(&[id], std::slice::from_mut(frame)),
            &Kind::Map { op, approx } => {
                let operands = builder.broadcast_together(&operands);
                builder.op(OpKind::Scalar { op, approx }, &operands, Type::Vector(node.dtype, operands[0].lanes()))
            }
            &Kind::Check(fault) => {
                let exists = self.holds(&self.mask(frame), frame);
                builder
                    .effect(KernelOp::Assert { fault }, &[exists.map_or(operands[1], |exists| operands[1] | !exists)]);
                operands[0]
            }
            Kind::Reduce { .. } | Kind::Inner { .. } | Kind::Scan(_) | Kind::Sort => {
                unreachable!("sums, scans and sorts get their values from whole rows")
            }
        });
    }

    /// The value of a condition on positions, if the frame's point decides it.
    fn known_truth(&self, node: NodeId, frame: &Frame) -> Option<bool> {
        let Kind::Holds(guard) = &self.group.nodes[node].kind else { return None };
        let guard = Vec::from_iter(guard.iter().map(|condition| frame.point.locate(condition)));
        let fails = guard.iter().any(Expr::is_negative);
        (fails || guard.iter().all(Expr::is_non_negative)).then_some(!fails)
    }

    /// The conditions under which a frame's point exists.
    fn mask(&self, frame: &Frame) -> Vec<Expr> {
        let mut mask = self.mapping.row.mask.clone();
        mask.extend(frame.point.mask.iter().filter(|condition| !self.mapping.row.mask.contains(condition)).cloned());
        mask
    }
}
