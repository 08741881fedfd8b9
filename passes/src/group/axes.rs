//! The order and number of a group's axes, chosen so that its accesses are affine and follow memory.

use primfuse_dialects::{Atom, Binary, DType, Expr, VarKind};
use smallvec::SmallVec;

use super::copy::undivided;
use super::{BufferId, Group, Kind, Node};

/// The value that a size is expected to have.
pub(crate) type Hint<'a> = &'a dyn Fn(&Expr) -> i64;

/// An access with this many times fewer bytes than a group's largest has no say in how the group is laid out.
pub(crate) const MINOR_ACCESS: i64 = 8;
/// An axis of at most this extent is too short for a vector.
const MAX_SHORT_AXIS: i64 = 7;
/// The most lines that an access may take in turns, and still count as running along them.
const MAX_TURNS: i64 = 3;
/// Scattered writes cost more than scattered reads.
const WRITE_WEIGHT: f64 = 1.5;

/// A read or write, measured under the hints.
#[derive(Clone, Debug)]
pub(crate) struct Access {
    pub buffer: BufferId,
    pub index: Expr,
    pub dtype: DType,
    pub is_write: bool,
    /// How far one step along each axis moves it, in elements.
    pub strides: SmallVec<[i64; 4]>,
    /// One bit for each axis along which it moves to lower addresses.
    pub backwards: u128,
    /// The distinct bytes that it touches.
    pub bytes: i64,
}

impl Access {
    /// Whether its index depends on the value of a node.
    pub fn needs_data(&self) -> bool {
        self.index.contains(|atom| matches!(atom, Atom::Var(var) if var.kind == VarKind::Data))
    }

    /// Its say in the order of the axes.
    fn weight(&self) -> f64 {
        self.bytes as f64 * if self.is_write { WRITE_WEIGHT } else { 1.0 }
    }

    /// Orders axes from the innermost to the outermost. Those along which it stays come last.
    pub fn outwardness(&self, axis: usize) -> i64 {
        if self.strides[axis] == 0 { i64::MAX } else { self.strides[axis] }
    }

    /// The axis along which it moves least.
    pub fn inner_axis(&self) -> Option<usize> {
        self.inner_axis_before(self.strides.len())
    }

    /// The same, of the axes before `end`.
    pub fn inner_axis_before(&self, end: usize) -> Option<usize> {
        (0..end).rev().filter(|&axis| self.strides[axis] != 0).min_by_key(|&axis| self.strides[axis])
    }
}

impl Group {
    pub fn accesses(&self, hint: Hint) -> Vec<Access> {
        let (moves_with, reads_memory) = (&self.axes_of_nodes(), &self.nodes_that_read());
        let measure = |buffer: BufferId, index: &Expr, dtype: DType, is_write: bool| {
            let has_divisions = divisions(index) > 0;
            let stride = |axis: usize| {
                let leaf = |step: i64| {
                    move |atom: &Atom| match atom {
                        Atom::Var(var) if var.kind == VarKind::Axis => Some(if var.id == axis { step } else { 0 }),
                        Atom::Var(var) if var.kind != VarKind::Data || moves_with[var.id] >> axis & 1 == 0 => Some(0),
                        // An index from memory is assumed to jump far, and one worked out from positions to follow them.
                        Atom::Var(var) => Some(if reads_memory[var.id] {
                            step * (hint(&var.extent) / 2).clamp(2, 1 << 12)
                        } else {
                            step
                        }),
                        _ => Some(hint(&atom.clone().into())),
                    }
                };
                let at = |step: i64| index.evaluate(&leaf(step)).unwrap_or(0);
                let (first, last) = (at(0), hint(&self.axes[axis]).max(2) - 1);
                // A wrap may make one step a jump, and a division or a clamp may hide the first few.
                let (next, end) = (at(1), at(last));
                let steps = [next.abs_diff(first), if last > 1 { at(2).abs_diff(next) } else { 0 }];
                let step = if steps[0] == 0 {
                    end.abs_diff(first).div_ceil(last as u64)
                } else {
                    steps.into_iter().filter(|&step| step != 0).min().unwrap_or(0)
                };
                // Steps may take turns between a few lines, along each of which they creep.
                let returns = (2..=MAX_TURNS.min(last)).map(|turns| at(turns).abs_diff(first)).filter(|&own| own != 0);
                let step = if step > 1 && has_divisions { returns.fold(step, u64::min) } else { step };
                (step as i64, next < first && end < first)
            };
            let (strides, falls): (SmallVec<[i64; 4]>, SmallVec<[bool; 8]>) = (0..self.axes.len()).map(stride).unzip();
            let backwards = falls.iter().rev().fold(0, |bits, &falls| bits << 1 | u128::from(falls));
            let extents = self.axes.iter().zip(&strides).filter(|(_, stride)| **stride != 0);
            let bytes = extents.fold(dtype.size() as i64, |bytes, (extent, _)| bytes.saturating_mul(hint(extent)));
            Access { buffer, index: index.clone(), dtype, is_write, strides, backwards, bytes }
        };
        let writes =
            self.writes.iter().map(|write| measure(write.buffer, &write.index, self.nodes[write.value].dtype, true));
        let reads = self.nodes.iter().filter_map(|node| match &node.kind {
            Kind::Read { buffer, index, .. } => Some(measure(*buffer, index, node.dtype, false)),
            _ => None,
        });
        writes.chain(reads).collect()
    }

    /// The accesses that carry a real share of the traffic, largest first.
    pub fn main_accesses(&self, hint: Hint) -> Vec<Access> {
        let mut accesses = self.accesses(hint);
        accesses.sort_by_key(|access| std::cmp::Reverse(access.bytes));
        let largest = accesses.first().map_or(0, |access| access.bytes);
        accesses.retain(|access| access.bytes >= largest / MINOR_ACCESS);
        accesses
    }

    /// The axes from outermost to innermost in memory, by a vote of the accesses. Reduced axes stay last.
    pub fn memory_order(&self, hint: Hint) -> Vec<usize> {
        let accesses = self.accesses(hint);
        let belongs_outside = |axis: usize, other: usize| {
            let moving = accesses.iter().filter(|access| access.strides[axis] != 0 && access.strides[other] != 0);
            let vote = |access: &Access| (access.strides[axis] - access.strides[other]).signum() as f64;
            moving.map(|access| access.weight() * vote(access)).sum::<f64>()
        };
        let largest = accesses.iter().map(|access| access.bytes).max().unwrap_or(0);
        let main = Vec::from_iter(accesses.iter().filter(|access| access.bytes >= largest / MINOR_ACCESS));
        // A short axis on which no large access has a say, as the phases of a stride are, stays with the one before it.
        let is_a_digit = |axis: usize| {
            !self.is_reduction()
                && self.axes[axis].as_const().is_some_and(|extent| (2..=MAX_SHORT_AXIS).contains(&extent))
                && main.iter().all(|access| access.strides[axis] == 0)
        };
        let mut order: Vec<usize> = Vec::new();
        for axis in 0..self.axes.len() {
            if let Some(before) = order.iter().position(|&own| own + 1 == axis).filter(|_| is_a_digit(axis)) {
                order.insert(before + 1, axis);
                continue;
            }
            let floor = if axis < self.parallel {
                0
            } else if self.is_ordered() {
                axis
            } else {
                self.parallel
            };
            let candidates = (floor..order.len()).rev().map(|place| (place, belongs_outside(axis, order[place])));
            let place = candidates.take_while(|(_, vote)| *vote >= 0.0).filter(|(_, vote)| *vote > 0.0).last();
            order.insert(place.map_or(order.len(), |(place, _)| place), axis);
        }
        if let Some(inner) = self.better_inner_axis(&order, &main) {
            order.retain(|&axis| axis != inner);
            order.insert(self.parallel - 1, inner);
        }
        order
    }

    /// Votes on pairs of axes may leave a parallel one last along which accesses move, but none runs.
    fn better_inner_axis(&self, order: &[usize], accesses: &[&Access]) -> Option<usize> {
        let all = Vec::from_iter(order.iter().rev().copied().filter(|&axis| self.axes[axis] != 1));
        let inner = |access: &Access| all.iter().copied().min_by_key(|&axis| access.outwardness(axis));
        let axes = Vec::from_iter(all.iter().copied().filter(|&axis| axis < self.parallel));
        let runs_across_rows = |access: &&Access| inner(access).is_some_and(|axis| axis < self.parallel);
        let last = *axes.first().filter(|_| accesses.iter().all(runs_across_rows))?;
        let mut moving = accesses.iter().filter(|access| access.strides[last] != 0).peekable();
        (moving.peek().is_some() && moving.all(|access| inner(access) != Some(last))).then_some(())?;
        let served =
            |axis: usize| accesses.iter().filter(|own| inner(own) == Some(axis)).map(|own| own.weight()).sum::<f64>();
        axes.iter().copied().max_by(|&left, &right| served(left).total_cmp(&served(right)))
    }

    /// With axes split where that removes a division, sorted into memory order, and none of extent 1. A nest keeps its own.
    pub fn normalized(&self, hint: Hint) -> Self {
        let mut group = self.pruned();
        if group.is_nest() {
            return group;
        }
        group = group.without_divisions();
        let mut order = group.memory_order(hint);
        order.retain(|&axis| group.axes[axis] != 1);
        if order.iter().copied().eq(0..group.axes.len()) {
            return group;
        }
        let extents: Vec<Expr> = order.iter().map(|&axis| group.axes[axis].clone()).collect();
        let (parallel, reduced) = extents.split_at(order.iter().filter(|&&axis| axis < group.parallel).count());
        let mut positions = vec![Expr::ZERO; group.axes.len()];
        order.iter().enumerate().for_each(|(place, &axis)| positions[axis] = Expr::axis(place, &extents[place]));
        group.remapped(Self::new(parallel, reduced), &positions)
    }

    /// With axes split where that removes a division.
    pub fn without_divisions(mut self) -> Self {
        while let Some((axis, inner)) = self.helpful_split() {
            self = self.split_axis(axis, &inner);
        }
        self
    }

    /// With neighbouring axes joined wherever no expression tells them apart.
    pub fn coalesced(self) -> Self {
        self.coalesced_from(0)
    }

    /// The same, but for the axes before `first`.
    pub fn coalesced_from(mut self, first: usize) -> Self {
        for inner in (first + 1..self.axes.len()).rev() {
            if inner == self.parallel || self.is_nest() {
                continue;
            }
            let mut joined = Self { axes: self.axes.clone(), parallel: self.parallel, ..Self::default() };
            joined.axes[inner - 1] = &self.axes[inner - 1] * joined.axes.remove(inner);
            joined.parallel -= usize::from(inner < self.parallel);
            let mut positions = joined.positions();
            let parts = positions[inner - 1].unflatten(&self.axes[inner - 1..=inner]);
            positions.splice(inner - 1..inner, parts);
            let copier = super::Copier::new(&self, &positions);
            // A guard on the outer axis alone keeps a long inner one apart, so that tiles can run along the outer.
            let is_short = self.axes[inner].as_const().is_some_and(|extent| extent <= MAX_SHORT_AXIS);
            let stays_simple = |expr: &Expr, is_guard: bool| {
                let copy = copier.expr(expr);
                divisions(&if is_guard && is_short { undivided(copy) } else { copy }) <= divisions(expr)
            };
            let is_simple =
                |node: &Node| node.exprs().enumerate().all(|(at, expr)| stays_simple(expr, node.is_guard(at)));
            if self.nodes.iter().all(is_simple) && self.writes.iter().all(|write| stays_simple(&write.index, false)) {
                self = self.remapped(joined, &positions);
            }
        }
        self
    }

    /// With `axis` as two, the second of extent `inner`, which divides its own.
    pub fn split_axis(&self, axis: usize, inner: &Expr) -> Self {
        let mut split = Self { axes: self.axes.clone(), parallel: self.parallel, ..Self::default() };
        split.axes.splice(axis..=axis, [self.axes[axis].floor_div(inner), inner.clone()]);
        split.parallel += usize::from(axis < self.parallel);
        let mut positions = split.positions();
        positions[axis] = &positions[axis] * inner + positions.remove(axis + 1);
        self.remapped(split, &positions)
    }

    fn helpful_split(&self) -> Option<(usize, Expr)> {
        const MAX_AXES: usize = 16;
        let mut found = None;
        for expr in self.exprs().filter(|_| self.axes.len() < MAX_AXES) {
            expr.visit(&mut |atom| {
                let Atom::Binary(Binary::Div | Binary::Mod, dividend, divisor) = atom else { return };
                let splits = dividend.terms().iter().filter_map(|term| {
                    let axis = term.factors.iter().find_map(|atom| match atom {
                        Atom::Var(var) if var.kind == VarKind::Axis => Some(var),
                        _ => None,
                    })?;
                    let scale = Expr::from(term.clone()).exact_div(&Expr::axis(axis.id, &axis.extent))?;
                    let inner =
                        divisor.exact_div(&scale).filter(|inner| !inner.has_vars() && inner.is_non_negative())?;
                    let proper = inner != 1 && inner != axis.extent && axis.extent.is_multiple_of(&inner);
                    proper.then_some((axis.id, inner))
                });
                found = found.take().or({ splits }.next());
            });
        }
        found
    }

    /// For each node, whether its value depends on some read.
    pub fn nodes_that_read(&self) -> Vec<bool> {
        self.nodes_that_read_from(|_| true)
    }

    /// The same, for the buffers that are `chosen`.
    pub fn nodes_that_read_from(&self, chosen: impl Fn(BufferId) -> bool) -> Vec<bool> {
        let mut reads: Vec<bool> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            reads.push(node.buffer().is_some_and(&chosen) || node.inputs().iter().any(|&input| reads[input]));
        }
        reads
    }

    /// For each node, one bit for each axis along which it may change.
    pub fn axes_of_nodes(&self) -> Vec<u128> {
        let mut masks: Vec<u128> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            let mut mask = node.inputs().iter().fold(0, |mask, &input| mask | masks[input]);
            for expr in node.exprs() {
                expr.visit(&mut |atom| match atom {
                    Atom::Var(var) if var.kind == VarKind::Axis => mask |= 1 << var.id,
                    _ => {}
                });
            }
            masks.push(if matches!(node.kind, Kind::Reduce { .. }) { mask & ((1 << self.parallel) - 1) } else { mask });
        }
        masks
    }
}

fn divisions(expr: &Expr) -> usize {
    let mut count = 0;
    expr.visit(&mut |atom| {
        count +=
            usize::from(matches!(atom, Atom::Binary(Binary::Div | Binary::Mod, dividend, _) if dividend.has_vars()));
    });
    count
}
