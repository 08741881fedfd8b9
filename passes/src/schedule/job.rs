//! The work of one kernel, and the passes over each row that it takes.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use primfuse_dialects::{Atom, DType, Expr, Layout, VarKind};
use smallvec::SmallVec;

use super::facts::Facts;
use super::gpu::is_worth_a_trial;
use super::mapping::Point;
use crate::group::nest::moves_along;
use crate::group::{
    Access, Bins, BufferId, Copier, Group, Kind, NodeId, Product, Reducer, SECTOR_BYTES, Write, data_of,
};

#[derive(Clone)]
pub(super) struct Job {
    pub group: Group,
    /// For a chunk of a split row: how much of the row is left from the chunk's start, over the parallel axes.
    pub remaining: Option<Expr>,
}

/// The job that computes a product's narrow factors, over one axis for the batch and one for the rows.
pub(super) struct Staging {
    pub job: Job,
    /// Each factor, and the new buffer that it goes to.
    pub factors: Vec<(NodeId, BufferId)>,
}

/// One reducer over one input, with the nodes that hold the parts of its result.
pub(super) struct Accumulator {
    pub reducer: Reducer,
    pub operands: SmallVec<[NodeId; 3]>,
    pub parts: Vec<(usize, NodeId)>,
}

/// What happens at each element in one pass over a row.
#[derive(Default)]
pub(super) struct Pass<'t> {
    pub accumulators: Vec<Accumulator>,
    pub writes: Vec<&'t Write>,
}

impl Pass<'_> {
    pub fn roots(&self) -> Vec<NodeId> {
        let absorbed = self.accumulators.iter().flat_map(|accumulator| accumulator.operands.clone());
        absorbed.chain(self.writes.iter().flat_map(|write| write.inputs())).collect()
    }
}

/// Whether several passes over a row of `group` need the same scan.
pub(crate) fn scans_again(group: &Group) -> bool {
    let is_scan = |id: &NodeId| matches!(group.nodes[*id].kind, Kind::Scan(_));
    let runs = Job::new(group.clone()).nodes_by_pass().into_iter().flatten().filter(is_scan).count();
    runs > (0..group.nodes.len()).filter(is_scan).count()
}

impl Job {
    pub fn new(group: Group) -> Self {
        Self { group, remaining: None }
    }

    /// The rows of each staged factor are `pitch` elements apart.
    pub fn staging(&self, product: &Product, pitch: i64) -> Staging {
        let group = &self.group;
        let mut staged = Group::new(&[group.count(&product.batch), group.count(&product.few)], group.reduced_axes());
        let own = staged.positions();
        let positions = [product.place(group, &own[0], &Expr::ZERO, &own[1]), own[2..].to_vec()].concat();
        let index = &own[1] * pitch + Expr::dot(&own[2..], &Layout::contiguous(group.reduced_axes()).strides);
        let buffers = group.read_buffers().chain(group.writes.iter().map(|write| write.buffer));
        let factors: Vec<_> = product.narrow_factors().into_iter().zip(buffers.max().unwrap_or(0) + 1..).collect();
        let values = Copier::new(group, &positions).copy(&mut staged, &product.narrow_factors(), &mut |_, _, _| None);
        let write = |(&(_, buffer), value)| Write::new(buffer, index.clone(), value, false);
        staged.writes = factors.iter().zip(values).map(write).collect();
        Staging { job: Self::new(staged), factors }
    }

    /// The length of the thread's `row`, which may be cut short in the last chunk of a split.
    pub fn length_of(&self, row: &Point) -> Expr {
        let whole = self.group.row_length();
        self.remaining.as_ref().map_or(whole.clone(), |remaining| row.locate(remaining).minimum(whole))
    }

    /// The first of the last parallel axes along which rows are equally long. Only such rows can share a vector.
    pub fn first_even_axis(&self) -> usize {
        let shortens = |&axis: &usize| self.remaining.as_ref().is_some_and(|remaining| moves_along(remaining, axis));
        (0..self.group.parallel).rfind(shortens).map_or(0, |axis| axis + 1)
    }

    /// The passes, by level. Some may be empty.
    pub fn passes(&self) -> Vec<Pass<'_>> {
        let timings = self.group.timings();
        let levels = timings.iter().map(|timing| timing.level).max().unwrap_or(0);
        let mut passes: Vec<Pass> = (0..=levels).map(|_| Pass::default()).collect();
        for (id, node) in self.group.nodes.iter().enumerate() {
            let Kind::Reduce { reducer, part } = node.kind else { continue };
            let accumulators = &mut passes[timings[id].level - 1].accumulators;
            match accumulators.iter_mut().find(|other| other.reducer == reducer && other.operands == node.operands) {
                Some(accumulator) => accumulator.parts.push((part, id)),
                None => {
                    accumulators.push(Accumulator { reducer, operands: node.operands.clone(), parts: vec![(part, id)] })
                }
            }
        }
        for write in self.group.writes.iter().filter(|write| !write.per_row) {
            passes[self.group.write_level(write, &timings)].writes.push(write);
        }
        passes
    }

    /// For each pass, the nodes that it evaluates at each element.
    pub fn nodes_by_pass(&self) -> Vec<Vec<NodeId>> {
        let timings = self.group.timings();
        let evaluated = |pass: &Pass| {
            let needed = self.group.needed_by(pass.roots(), |id| !timings[id].varies);
            (0..needed.len()).filter(|&id| needed[id] && timings[id].varies).collect()
        };
        self.passes().iter().map(evaluated).collect()
    }

    /// The large reads that more than one pass needs, which should stay on chip.
    pub fn rereads(&self, facts: &Facts) -> Vec<NodeId> {
        let (accesses, by_pass) = (self.main_accesses(facts), self.nodes_by_pass());
        let is_large = |id: &NodeId| matches!(self.group.nodes[*id].kind, Kind::Read { buffer, .. } if accesses.iter().any(|access| access.buffer == buffer));
        (0..self.group.nodes.len())
            .filter(is_large)
            .filter(|id| by_pass.iter().filter(|nodes| nodes.contains(id)).count() > 1)
            .collect()
    }

    /// The reads and the instructions at one element of a row, in the pass that has the most of each.
    pub fn element_cost(&self) -> (i64, i64) {
        let of_pass = |nodes: &Vec<NodeId>| {
            let kinds = || nodes.iter().map(|&id| &self.group.nodes[id].kind);
            let instructions = nodes.iter().map(|&id| i64::from(self.group.nodes[id].cost())).sum::<i64>();
            (kinds().filter(|kind| matches!(kind, Kind::Read { .. })).count() as i64, instructions)
        };
        self.nodes_by_pass().iter().map(of_pass).fold((0, 0), |most, own| (most.0.max(own.0), most.1.max(own.1)))
    }

    /// The values that a thread keeps for each row, in the pass that has the most.
    pub fn state_size(&self) -> i64 {
        let of_pass = |pass: &Pass| pass.accumulators.iter().map(|own| own.reducer.parts() as i64).sum();
        self.passes().iter().map(of_pass).max().unwrap_or(0)
    }

    /// The values that differ between rows and that the elements of one need, in the pass that has the most.
    pub fn row_values(&self) -> i64 {
        let (timings, moves) = (self.group.timings(), self.group.axes_of_nodes());
        let of_pass = |pass: &Pass| {
            let needed = self.group.needed_by(pass.roots(), |id| !timings[id].varies);
            (0..needed.len()).filter(|&id| needed[id] && !timings[id].varies && moves[id] != 0).count() as i64
        };
        self.passes().iter().map(of_pass).max().unwrap_or(0)
    }

    pub fn is_worth_a_trial(&self, facts: &Facts) -> bool {
        is_worth_a_trial(facts.hint(&Expr::product(&self.group.axes)), facts.target)
    }

    pub fn main_accesses(&self, facts: &Facts) -> Vec<Access> {
        self.group.main_accesses(&|size| facts.hint(size))
    }

    /// Whether memory runs along a parallel axis of a reduction, so that neighbouring rows should go together.
    pub fn is_columnwise(&self, facts: &Facts) -> bool {
        self.first_even_axis() < self.group.parallel
            && (facts.is_gpu() || self.bins().is_none())
            && self.group.is_columnwise(&|size| facts.hint(size))
    }

    /// For a columnwise reduction: how many of the last parallel axes lie between one element of a row and the next.
    pub fn inner_axes(&self, facts: &Facts) -> usize {
        let parallel = self.group.parallel;
        let step = |access: &Access| access.strides[parallel..].iter().copied().filter(|&stride| stride != 0).min();
        let accesses = self.main_accesses(facts);
        let count = |access: &Access| {
            step(access)
                .map(|step| access.strides[..parallel].iter().rev().take_while(|&&stride| stride < step).count())
        };
        accesses.iter().filter_map(count).max().unwrap_or(0).max(1).min(parallel)
    }

    /// The bytes of each large buffer, counted once.
    pub fn bytes_moved(&self, facts: &Facts) -> f64 {
        let mut accesses = self.main_accesses(facts);
        accesses.sort_by_key(|access| (access.buffer, access.is_write));
        accesses.dedup_by_key(|access| (access.buffer, access.is_write));
        accesses.iter().map(|access| access.bytes as f64).sum()
    }

    /// Whether a read at `point` is one that some point of the domain makes, even where the point's mask fails.
    pub fn may_read_unmasked(&self, buffer: BufferId, index: &Expr, guard: &[Expr], point: &Point) -> bool {
        let is_unsafe = |atom: &Atom| match atom {
            Atom::Var(var) if var.kind != VarKind::Counter => {
                var.kind != VarKind::Axis || !point.axes.get(var.id).is_some_and(|at| at.is_within(&var.extent))
            }
            _ => false,
        };
        !point.mask.is_empty()
            && !self.group.is_reduction()
            && self.group.writes.iter().all(|write| write.buffer != buffer)
            && !guard.iter().chain([index]).any(|expr| expr.contains(is_unsafe))
    }

    /// Whether the data of `index` may be worked out early for any point within the axes: that is safe, and has no effect.
    pub fn can_foresee(&self, index: &Expr) -> bool {
        let group = &self.group;
        let is_plain = |id: NodeId| match group.nodes[id].kind {
            // The last chunk of a split row ends before its axis does.
            Kind::Read { buffer, .. } => {
                self.remaining.is_none() && group.writes.iter().all(|own| own.buffer != buffer)
            }
            Kind::Constant(_) | Kind::Bits(_) | Kind::Index(_) | Kind::Holds(_) | Kind::Map { .. } => true,
            Kind::Check(_) | Kind::Reduce { .. } | Kind::Inner { .. } | Kind::Scan(_) | Kind::Sort => false,
        };
        let needed = group.needed_by(data_of(index), |_| false);
        (0..needed.len()).filter(|&id| needed[id]).all(is_plain)
    }

    /// The innermost axis of a large access, where that is not the innermost axis of the group.
    pub fn transposed_axis(&self, facts: &Facts) -> Option<usize> {
        let last = self.group.axes.len().checked_sub(1)?;
        let accesses = self.main_accesses(facts);
        let is_paired = |write: &Access| {
            accesses
                .iter()
                .any(|other| other.buffer == write.buffer && other.is_write && &other.index - &write.index == 1)
        };
        let is_alone = |read: &Access| accesses.iter().filter(|other| other.buffer == read.buffer).count() == 1;
        let across = |access: &Access| {
            // A read of every other element still uses half of each sector, where across it would use one element.
            let skips = facts.is_gpu() && !access.is_write && access.strides[last] >= SECTOR_BYTES && is_alone(access);
            let step = if skips || access.is_write && is_paired(access) { 2 } else { 1 };
            access
                .inner_axis()
                .filter(|&axis| access.strides[axis] <= step && access.strides[last] > access.strides[axis])
        };
        accesses.iter().find_map(across)
    }

    /// Large buffers that are accessed only in the group's own order, with no gaps. An element of each fits in `bytes`.
    pub fn dense_buffers(&self, facts: &Facts, bytes: i64) -> Vec<BufferId> {
        self.dense_records(facts, bytes, 1..=1).into_iter().map(|(buffer, _)| buffer).collect()
    }

    /// The same where each point has a record of consecutive elements, with the length of that: one of `lengths`.
    pub fn dense_records(&self, facts: &Facts, mut bytes: i64, lengths: RangeInclusive<i64>) -> Vec<(BufferId, i64)> {
        let group = &self.group;
        let dense = Expr::dot(&group.positions(), &Layout::contiguous(&group.axes).strides);
        let all = group.accesses(&|size| facts.hint(size));
        let is_guarded = |buffer| {
            group.nodes.iter().any(
                |node| matches!(&node.kind, Kind::Read { buffer: own, guard, .. } if *own == buffer && !guard.is_empty()),
            )
        };
        let record_length = |buffer| {
            let own = || all.iter().filter(move |access| access.buffer == buffer);
            let length = own().map(|access| access.index.constant() + 1).max().filter(|own| lengths.contains(own))?;
            let is_field = |access: &Access| {
                access.index.constant() >= 0 && &access.index - access.index.constant() == &dense * length
            };
            // Whole records are moved, so a field that is left alone would be overwritten.
            let written: BTreeSet<i64> =
                own().filter(|access| access.is_write).map(|access| access.index.constant()).collect();
            let is_whole = written.is_empty() || written.len() as i64 == length;
            (own().all(is_field) && is_whole && !is_guarded(buffer)).then_some(length)
        };
        let mut records: Vec<(BufferId, i64)> = Vec::new();
        for access in self.main_accesses(facts) {
            if records.iter().all(|(buffer, _)| *buffer != access.buffer)
                && let Some(length) = record_length(access.buffer)
                && length * access.dtype.size() as i64 <= bytes
            {
                records.push((access.buffer, length));
                bytes -= length * access.dtype.size() as i64;
            }
        }
        records
    }

    /// Whether some write joins with what is in memory, so that threads may meet there.
    pub fn accumulates_in_memory(&self) -> bool {
        self.group.writes.iter().any(|write| write.combine.is_some())
    }

    /// Whether it overwrites something that it reads, and so must not visit a point twice.
    pub fn updates_in_place(&self) -> bool {
        self.group.writes.iter().any(|write| self.group.read_buffers().any(|read| read == write.buffer))
    }

    pub fn bins(&self) -> Option<Bins> {
        self.group.bins()
    }

    pub fn computes_in(&self, dtype: DType) -> bool {
        self.group
            .nodes
            .iter()
            .any(|node| node.dtype == dtype && matches!(node.kind, Kind::Map { .. } | Kind::Read { .. }))
    }

    /// With each symbol that decides the alignment of `accesses` written as a multiple of `lanes` or of half as many, where it is one.
    pub fn with_aligned_symbols(self, facts: &Facts, accesses: &[Access], lanes: i64) -> Self {
        let decides = |symbol: &Expr| {
            let terms = accesses.iter().flat_map(|access| access.index.terms());
            let mut unaligned = terms.filter(|term| term.coefficient % lanes != 0).flat_map(|term| &term.factors);
            unaligned.any(|atom| matches!(atom, Atom::Symbol(_)) && Some(atom) == symbol.as_atom())
        };
        let alignment = |symbol: &Expr| {
            let is_multiple = |&own: &i64| {
                own > 1 && (facts.always_divides(own, symbol) || decides(symbol) && facts.divides(own, symbol))
            };
            [lanes, lanes / 2].into_iter().find(is_multiple)
        };
        let as_multiple = |symbol: Expr| alignment(&symbol).map(|own| (symbol.clone(), symbol.floor_div(own) * own));
        let multiples = Vec::from_iter(facts.symbols().filter_map(as_multiple));
        if multiples.is_empty() { self } else { self.with_symbols(&multiples) }
    }

    /// With the first of each pair, a symbol, replaced by the second, which must be equal to it.
    pub fn with_symbols(&self, symbols: &[(Expr, Expr)]) -> Self {
        let rewrite = Copier::new(&self.group, &[]).with_symbols(symbols);
        let mut group = Group {
            axes: self.group.axes.iter().map(|extent| rewrite.expr(extent)).collect(),
            parallel: self.group.parallel,
            ..Group::default()
        };
        let positions = group.positions();
        let mut copier = Copier::new(&self.group, &positions).with_symbols(symbols);
        copier.copy_writes(&mut group, &mut |_, _, _| None);
        Self { remaining: self.remaining.as_ref().map(|remaining| copier.expr(remaining)), group }
    }
}
