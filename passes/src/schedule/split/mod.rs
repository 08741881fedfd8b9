//! Splits rows into chunks that blocks reduce independently. Each pass becomes a kernel over the chunks and a small
//! one that joins their states in a fixed order.

mod nest;
mod pieces;

use primfuse_dialects::{DType, Expr, Layout, ScalarOp};
use rustc_hash::FxHashMap;

use super::facts::Facts;
use super::job::{Accumulator, Job, Pass};
use crate::group::{BufferId, Copier, Group, Kind, Node, NodeId, Reducer, Write};
pub(super) use nest::split_nest;
pub(super) use pieces::Pieces;

/// The buffers that a split group needs beside its own.
#[derive(Clone)]
pub(super) struct Scratch {
    first: BufferId,
    pub buffers: Vec<(DType, Expr)>,
}

impl Scratch {
    pub fn after(own_buffers: usize) -> Self {
        Self { first: own_buffers, buffers: Vec::new() }
    }

    pub fn add(&mut self, dtype: DType, elements: Expr) -> BufferId {
        self.buffers.push((dtype, elements));
        self.first + self.buffers.len() - 1
    }
}

/// How rows are cut.
#[derive(Clone)]
pub(super) struct Chunks {
    pub length: Expr,
    pub columnwise: bool,
    /// So many chunks of a column take its elements in turns, and lie side by side before the last `inner` parallel axes.
    /// A matrix of an odd width is then walked as one that is this many times as wide. The count divides the rows' length.
    pub turns: i64,
    pub inner: usize,
    /// So many of the last parallel axes lie within a chunk's memory. Their chunks run side by side.
    pub interleaved: usize,
    /// How often a value of the whole row is saved: once, or once for each position along its last axis.
    pub copies: i64,
}

impl Chunks {
    /// For rows that run along memory.
    pub fn along(length: impl Into<Expr>) -> Self {
        Self { length: length.into(), columnwise: false, turns: 1, inner: 0, interleaved: 0, copies: 1 }
    }

    /// For rows that run across it.
    pub fn down(length: i64) -> Self {
        Self { columnwise: true, ..Self::along(length) }
    }
}

/// The jobs that do the work of `job` with its rows cut into `chunks`.
pub(super) fn split(job: &Job, chunks: Chunks, facts: &Facts, scratch: &mut Scratch) -> Vec<Job> {
    let group = &job.group;
    let mut splitter = Splitter::new(group, chunks, scratch);
    let timings = group.timings();
    let passes = job.passes();
    let mut jobs = Vec::new();
    for (level, pass) in passes.iter().enumerate() {
        if pass.accumulators.is_empty() {
            jobs.extend((!pass.writes.is_empty()).then(|| splitter.pointwise(pass, facts)));
            continue;
        }
        let (partial, states) = splitter.partial(pass);
        // Later kernels read the values of a row rather than work them out again at every element.
        let later = passes[level + 1..].iter().flat_map(Pass::roots);
        let needed = group.needed_by(later, |id| !timings[id].varies);
        let is_last = level + 2 == passes.len();
        let is_reduce = |id: NodeId| matches!(group.nodes[id].kind, Kind::Reduce { .. });
        let worth_saving = |&id: &NodeId| {
            !timings[id].varies && timings[id].level == level + 1 && (needed[id] || is_reduce(id) && !is_last)
        };
        let saved: Vec<NodeId> = (0..timings.len()).filter(worth_saving).collect();
        jobs.extend([partial, splitter.finish(pass, &states, &saved, is_last)]);
    }
    jobs
}

/// The jobs of a lone scan cut into chunks: the chunks' totals, a scan of those, and each chunk's scan from there.
pub(super) fn split_scan(job: &Job, chunks: Chunks, scratch: &mut Scratch) -> Option<Vec<Job>> {
    let group = &job.group;
    let mut ordered =
        group.nodes.iter().enumerate().filter(|(_, node)| matches!(node.kind, Kind::Scan(_) | Kind::Reduce { .. }));
    let (Some((id, scan)), None) = (ordered.next(), ordered.next()) else { return None };
    let (&Kind::Scan(combine), dtype) = (&scan.kind, scan.dtype) else { return None };
    let mut splitter = Splitter::new(group, chunks, scratch);
    let totals =
        Accumulator { reducer: Reducer::Plain(combine.into()), operands: scan.operands.clone(), parts: Vec::new() };
    let (partial, states) = splitter.partial(&Pass { accumulators: vec![totals], writes: Vec::new() });
    let prefixes = splitter.scratch.add(dtype, group.rows() * &splitter.chunks);

    let mut across = Group::new(group.parallel_axes(), std::slice::from_ref(&splitter.chunks));
    let positions = across.positions();
    let index = splitter.state_index(&positions, &positions[group.parallel]);
    let total = across.read(states[0][0], index.clone(), dtype);
    let prefix = across.add(scan.kind.clone(), &[total], dtype);
    across.writes.push(Write::new(prefixes, index, prefix, false));

    let (mut within, positions, chunk) = splitter.chunked_domain();
    let (index, guard) = (splitter.state_index(&positions, &(&chunk - 1)), vec![&chunk - 1]);
    let earlier = within.add(Kind::Read { buffer: prefixes, index, guard: guard.clone() }, &[], dtype);
    let (has_earlier, nothing) =
        (within.add(Kind::Holds(guard), &[], DType::Bool), within.constant(combine.identity(dtype), dtype));
    let start = within.map(ScalarOp::Select, &[has_earlier, earlier, nothing]);
    Copier::new(group, &positions).copy_writes(&mut within, &mut |within: &mut Group, old, node: &Node| {
        let own = (old == id).then(|| within.add(node.kind.clone(), &node.operands, dtype))?;
        Some(within.map(combine.op(), &[start, own]))
    });
    Some(vec![partial, Job::new(across), splitter.chunked_job(within, &chunk)])
}

struct Splitter<'a> {
    group: &'a Group,
    cut: Chunks,
    /// How many each row has.
    chunks: Expr,
    scratch: &'a mut Scratch,
    /// The buffer of each row value that an earlier kernel has left.
    saved: FxHashMap<NodeId, BufferId>,
}

impl<'a> Splitter<'a> {
    fn new(group: &'a Group, cut: Chunks, scratch: &'a mut Scratch) -> Self {
        let chunks = group.row_length().ceil_div(&cut.length * cut.turns) * cut.turns;
        Self { group, cut, chunks, scratch, saved: FxHashMap::default() }
    }

    /// An empty group with a row for each chunk, the old axes over its own, and the chunk's number.
    fn chunked_domain(&self) -> (Group, Vec<Expr>, Expr) {
        let Chunks { ref length, columnwise, turns, inner, interleaved, .. } = self.cut;
        let chunk_axis = if columnwise { 0 } else { self.group.parallel - interleaved };
        let turn_axis = self.group.parallel - inner;
        let mut parallel = self.group.parallel_axes().to_vec();
        if turns > 1 {
            parallel.insert(turn_axis, turns.into());
        }
        parallel.insert(chunk_axis, self.chunks.floor_div(turns));
        let domain = Group::new(&parallel, std::slice::from_ref(length));
        let mut positions = domain.positions();
        let (chunk, within) = (positions.remove(chunk_axis), positions.pop().unwrap_or_default());
        let turn = if turns > 1 { positions.remove(turn_axis) } else { Expr::ZERO };
        positions.extend(((&chunk * length + within) * turns + &turn).unflatten(self.group.reduced_axes()));
        (domain, positions, chunk * turns + turn)
    }

    fn chunked_job(&self, group: Group, chunk: &Expr) -> Job {
        let (&Chunks { ref length, turns, .. }, whole) = (&self.cut, self.group.row_length());
        let is_ragged = !whole.is_multiple_of(&(length * turns));
        let remaining = is_ragged.then(|| whole.floor_div(turns) - chunk.floor_div(turns) * length);
        let group = match group.pruned() {
            group if turns > 1 => group.coalesced_from(1),
            group if is_ragged || self.cut.columnwise || group.is_ordered() || group.has_dots() => group,
            // A chunk of whole lines has them as axes again.
            group => group.without_divisions(),
        };
        Job { remaining, ..Job::new(group) }
    }

    fn row_number(&self, positions: &[Expr]) -> Expr {
        Expr::dot(&positions[..self.group.parallel], &Layout::contiguous(self.group.parallel_axes()).strides)
    }

    /// Where a chunk's state lies, so that it is written and read along the same direction as the data.
    fn state_index(&self, positions: &[Expr], chunk: &Expr) -> Expr {
        let row = self.row_number(positions);
        let Chunks { columnwise, turns, inner, .. } = self.cut;
        if !columnwise {
            return row * &self.chunks + chunk;
        }
        let (outer, line) = self.group.parallel_axes().split_at(self.group.parallel - inner);
        let lines = Expr::dot(&positions[..outer.len()], &Layout::contiguous(outer).strides) * (turns - 1);
        chunk.floor_div(turns) * turns * self.group.rows() + (lines + chunk.modulo(turns)) * Expr::product(line) + row
    }

    /// Copies nodes into `target` at `positions`, reading the row values that are saved.
    fn copier<'p>(&'p self, positions: &'p [Expr], target: &mut Group) -> Copier<'p> {
        let mut copier = Copier::new(self.group, positions);
        let mut saved: Vec<_> = self.saved.iter().collect();
        saved.sort();
        let index =
            self.row_number(positions) * self.cut.copies + positions[positions.len() - 1].modulo(self.cut.copies);
        for (&id, &buffer) in saved {
            copier.copies[id] = Some(target.read(buffer, index.clone(), self.group.nodes[id].dtype));
        }
        copier
    }

    fn pointwise(&self, pass: &Pass, facts: &Facts) -> Job {
        // The axis that runs along memory goes last.
        let (mut axes, rotation) = (self.group.axes.clone(), if self.cut.columnwise { self.group.parallel } else { 0 });
        axes.rotate_left(rotation);
        let mut target = Group::new(&axes, &[]);
        let mut positions = target.positions();
        positions.rotate_right(rotation);
        let mut copier = self.copier(&positions, &mut target);
        for write in &pass.writes {
            let write = copier.copy_write(&mut target, write, &mut keep);
            target.writes.push(write);
        }
        Job::new(target.normalized(&|size| facts.hint(size)).coalesced())
    }

    /// The kernel over the chunks, and the buffer of each part of each accumulator's state.
    fn partial(&mut self, pass: &Pass) -> (Job, Vec<Vec<BufferId>>) {
        let (mut target, positions, chunk) = self.chunked_domain();
        let elements = self.group.rows() * &self.chunks;
        let dtypes: Vec<Vec<DType>> =
            pass.accumulators.iter().map(|accumulator| self.state_dtypes(accumulator)).collect();
        let states: Vec<Vec<BufferId>> = dtypes
            .iter()
            .map(|parts| parts.iter().map(|&dtype| self.scratch.add(dtype, elements.clone())).collect())
            .collect();
        let mut copier = self.copier(&positions, &mut target);
        for ((accumulator, buffers), dtypes) in pass.accumulators.iter().zip(&states).zip(dtypes) {
            let operands = copier.copy(&mut target, &accumulator.operands, &mut keep);
            for (part, (&buffer, dtype)) in buffers.iter().zip(dtypes).enumerate() {
                let value = target.add(Kind::Reduce { reducer: accumulator.reducer, part }, &operands, dtype);
                target.writes.push(Write::new(buffer, self.state_index(&positions, &chunk), value, true));
            }
        }
        for write in &pass.writes {
            let write = copier.copy_write(&mut target, write, &mut keep);
            target.writes.push(write);
        }
        (self.chunked_job(target, &chunk), states)
    }

    /// The kernel that joins the chunks' states, saves `values`, and ends with the row's own writes if `is_last`.
    fn finish(&mut self, pass: &Pass, states: &[Vec<BufferId>], values: &[NodeId], is_last: bool) -> Job {
        let group = self.group;
        let mut target = Group::new(group.parallel_axes(), std::slice::from_ref(&self.chunks));
        let mut positions = target.positions();
        let state_index = self.state_index(&positions, &positions[group.parallel]);
        positions.resize(group.axes.len(), Expr::ZERO);
        let copies = self.cut.copies;
        let buffers: Vec<BufferId> =
            values.iter().map(|&id| self.scratch.add(group.nodes[id].dtype, group.rows() * copies)).collect();

        let mut copier = self.copier(&positions, &mut target);
        for (accumulator, state) in pass.accumulators.iter().zip(states) {
            let parts = state.iter().zip(self.state_dtypes(accumulator));
            let operands: Vec<NodeId> =
                parts.map(|(&buffer, dtype)| target.read(buffer, state_index.clone(), dtype)).collect();
            for &(part, id) in &accumulator.parts {
                copier.copies[id] = Some(target.add(
                    Kind::Reduce { reducer: accumulator.reducer, part },
                    &operands,
                    group.nodes[id].dtype,
                ));
            }
        }
        for (value, &buffer) in copier.copy(&mut target, values, &mut keep).into_iter().zip(&buffers) {
            let write = |copy: i64| Write::new(buffer, self.row_number(&positions) * copies + copy, value, true);
            target.writes.extend((0..copies).map(write));
        }
        for write in group.writes.iter().filter(|write| write.per_row && is_last) {
            let write = copier.copy_write(&mut target, write, &mut keep);
            target.writes.push(write);
        }
        self.saved.extend(values.iter().copied().zip(buffers));
        Job::new(target.pruned())
    }

    fn state_dtypes(&self, accumulator: &Accumulator) -> Vec<DType> {
        let dtype = |operand: usize| self.group.nodes[accumulator.operands[operand]].dtype;
        if let (Reducer::Dot, &[(_, sum)]) = (accumulator.reducer, &accumulator.parts[..]) {
            return vec![self.group.nodes[sum].dtype];
        }
        (0..accumulator.reducer.parts()).map(|part| dtype(part.min(accumulator.operands.len() - 1))).collect()
    }
}

fn keep(_: &mut Group, _: NodeId, _: &Node) -> Option<NodeId> {
    None
}
