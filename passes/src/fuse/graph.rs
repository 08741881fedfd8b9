//! The units of a program under fusion, the buffers between them, and the order that they must keep.

use std::cell::Cell;
use std::collections::BTreeSet;

use primfuse_dialects::{Device, Expr, Function, Location, Op, Sizes, Symbol, Targets, TensorType, Value, interrupt};
use rustc_hash::FxHashSet;

use super::Refusal;
use super::doubts::{Doubt, Doubts, OtherWay};
use crate::group::{BufferId, Group};

pub(super) type UnitId = usize;

pub(super) enum Origin {
    /// A parameter or the result of an opaque op.
    Given(Value),
    /// Allocated by the program.
    Fresh,
    /// The part of another buffer that starts `offset` elements in.
    Part { whole: BufferId, offset: Expr },
}

pub(super) struct Buffer {
    pub ty: TensorType,
    pub origin: Origin,
    /// Whether an opaque op or the caller sees it.
    pub escapes: bool,
    /// Whether it is small, and some large user repeats its elements.
    pub is_hoisted: bool,
    /// Units that write or read it or its parts. They may since have merged: see [`Graph::resolve`].
    pub writers: Vec<UnitId>,
    pub readers: Vec<UnitId>,
    /// A unit that runs after all the writers, so that a later one needs a single edge.
    complete_after: Option<UnitId>,
}

impl Buffer {
    /// The units after which it holds its latest contents.
    pub fn producers(&self) -> &[UnitId] {
        if self.complete_after.is_some() { self.complete_after.as_slice() } else { &self.writers }
    }
}

/// Where a value's elements lie, counted from its buffer's first.
#[derive(Clone)]
pub(super) struct Home {
    pub buffer: BufferId,
    pub strides: Vec<Expr>,
    pub offset: Expr,
}

impl Home {
    pub fn address(&self, index: &[Expr]) -> Expr {
        Expr::dot(index, &self.strides) + &self.offset
    }
}

pub(super) enum Work<'f> {
    Group(Group, Device),
    Opaque(&'f Op),
    /// Reads the one element of a CPU tensor into a symbol.
    Capture(Home, Symbol),
    /// Only waits for other units.
    Join,
    /// Merged into another unit.
    Merged(Cell<UnitId>),
}

pub(super) struct Unit<'f> {
    pub work: Work<'f>,
    pub location: Location,
    /// How many opaque ops the program runs before it.
    pub segment: usize,
    pub predecessors: BTreeSet<UnitId>,
    pub successors: BTreeSet<UnitId>,
}

/// A new value for an input, computed into `source` with the input's strides.
pub(super) struct WriteBack {
    pub source: BufferId,
    pub target: Home,
    pub location: Location,
}

/// Units are numbered in program order, and a merged group takes the number of its latest part.
pub(super) struct Graph<'f> {
    pub function: &'f Function,
    pub targets: &'f Targets,
    pub doubts: &'f Doubts,
    pub sizes: Sizes,
    pub buffers: Vec<Buffer>,
    pub homes: Vec<Option<Home>>,
    pub units: Vec<Unit<'f>>,
    pub write_backs: Vec<WriteBack>,
    /// Each with the producer that was refused.
    pub refusals: Vec<(UnitId, Refusal)>,
    last_opaque: Option<UnitId>,
}

impl<'f> Graph<'f> {
    pub fn new(function: &'f Function, targets: &'f Targets, doubts: &'f Doubts) -> Self {
        let (buffers, units, write_backs, refusals) = Default::default();
        let (sizes, homes) = (function.sizes.clone(), vec![None; function.types.len()]);
        Self { function, targets, doubts, sizes, buffers, homes, units, write_backs, refusals, last_opaque: None }
    }

    /// Notes a doubt about the group of `unit`, and says whether to go the other `way`.
    pub fn overrules(&self, way: OtherWay, unit: UnitId) -> bool {
        let Work::Group(group, device) = &self.units[unit].work else { return false };
        let doubt = Doubt { way, elements: self.sizes.hint(&Expr::product(&group.axes)) };
        self.doubts.overrule(doubt, None, self.targets.of(*device))
    }

    /// Whether the group of `unit` takes far longer than a launch, on a GPU.
    pub fn is_worth_a_trial(&self, unit: UnitId) -> bool {
        let Work::Group(group, device) = &self.units[unit].work else { return false };
        crate::schedule::is_worth_a_trial(self.sizes.hint(&Expr::product(&group.axes)), self.targets.of(*device))
    }

    pub fn settle_doubts(&self) {
        let live = self.live_buffers();
        self.doubts
            .settle(|value| self.homes[value.index()].as_ref().is_some_and(|home| live[self.whole(home.buffer)]));
    }

    /// Adds a buffer of a type with a layout, and returns the home of a value that fills it.
    pub fn add_buffer(&mut self, ty: TensorType, origin: Origin) -> Home {
        let strides = ty.layout.as_ref().map(|layout| layout.strides.clone()).unwrap_or_default();
        let (writers, readers) = Default::default();
        self.buffers.push(Buffer {
            ty,
            origin,
            escapes: false,
            is_hoisted: false,
            writers,
            readers,
            complete_after: None,
        });
        Home { buffer: self.buffers.len() - 1, strides, offset: Expr::ZERO }
    }

    /// Whether `value` shows a buffer in another dtype than the buffer's own.
    pub fn is_retyped(&self, value: Value) -> bool {
        let home = self.homes[value.index()].as_ref();
        home.is_some_and(|home| self.function.ty(value).dtype() != Some(self.buffers[home.buffer].ty.dtype))
    }

    /// The buffer that owns the storage of `buffer`.
    pub fn whole(&self, buffer: BufferId) -> BufferId {
        if let Origin::Part { whole, .. } = self.buffers[buffer].origin { self.whole(whole) } else { buffer }
    }

    /// Adds a unit after the writers of all that it reads or overwrites.
    pub fn add_unit(&mut self, work: Work<'f>, reads: &[BufferId], writes: &[BufferId], location: &Location) -> UnitId {
        let unit = self.units.len();
        let segment = self.last_opaque.map_or(0, |opaque| self.units[opaque].segment + 1);
        let previous_opaque = if matches!(work, Work::Opaque(_)) { self.last_opaque.replace(unit) } else { None };
        let (predecessors, successors) = Default::default();
        self.units.push(Unit { work, location: location.clone(), segment, predecessors, successors });
        let writers = reads.iter().chain(writes).flat_map(|&buffer| self.buffers[buffer].producers());
        for before in writers.copied().chain(previous_opaque).collect::<Vec<_>>() {
            self.add_edge(self.resolve(before), unit);
        }
        reads.iter().for_each(|&buffer| self.buffers[buffer].readers.push(unit));
        for &buffer in writes {
            let whole = self.whole(buffer);
            self.buffers[whole].writers.push(unit);
            self.buffers[whole].complete_after = (whole == buffer).then_some(unit);
        }
        unit
    }

    /// Stands one unit between the parts of a buffer and its readers, which would otherwise need an edge for each pair.
    pub fn join_parts(&mut self, buffer: BufferId, location: &Location) {
        self.buffers[buffer].complete_after = Some(self.add_unit(Work::Join, &[buffer], &[], location));
        self.buffers[buffer].readers.pop();
    }

    pub fn add_group(&mut self, group: Group, device: Device, location: &Location) -> UnitId {
        let reads: BTreeSet<BufferId> = group.read_buffers().collect();
        let mut writes: Vec<BufferId> = group.writes.iter().map(|write| write.buffer).collect();
        writes.dedup();
        self.add_unit(Work::Group(group, device), &Vec::from_iter(reads), &writes, location)
    }

    pub fn add_edge(&mut self, before: UnitId, after: UnitId) {
        self.units[before].successors.insert(after);
        self.units[after].predecessors.insert(before);
    }

    /// The unit that `unit` has become a part of.
    pub fn resolve(&self, unit: UnitId) -> UnitId {
        let link = |unit: UnitId| if let Work::Merged(into) = &self.units[unit].work { Some(into) } else { None };
        let last = std::iter::successors(Some(unit), |&unit| link(unit).map(Cell::get)).last().unwrap_or(unit);
        let mut next = unit;
        while let Some(into) = link(next) {
            next = into.replace(last);
        }
        last
    }

    pub fn resolve_all(&self, units: &[UnitId]) -> BTreeSet<UnitId> {
        units.iter().map(|&unit| self.resolve(unit)).collect()
    }

    pub fn group(&self, unit: UnitId) -> Option<&Group> {
        if let Work::Group(group, _) = &self.units[unit].work { Some(group) } else { None }
    }

    pub fn set_group(&mut self, unit: UnitId, new: Group) {
        if let Work::Group(group, _) = &mut self.units[unit].work {
            *group = new;
        }
    }

    /// Gives each reader of the group `unit` a group that does that work itself. The unit stays, with nothing to do, and
    /// so keeps them after all that it read.
    pub fn dissolve(&mut self, unit: UnitId, readers: Vec<(UnitId, Group)>) {
        let reads: BTreeSet<BufferId> = self.group(unit).into_iter().flat_map(Group::read_buffers).collect();
        self.set_group(unit, Group::default());
        for (reader, group) in readers {
            reads.iter().for_each(|&buffer| self.buffers[buffer].readers.push(reader));
            self.set_group(reader, group);
        }
    }

    /// Makes `earlier` a part of `later`, which takes over its edges.
    pub fn absorb(&mut self, earlier: UnitId, later: UnitId) {
        self.units[earlier].work = Work::Merged(later.into());
        for before in std::mem::take(&mut self.units[earlier].predecessors) {
            self.units[before].successors.remove(&earlier);
            if before != later {
                self.add_edge(before, later);
            }
        }
        for after in std::mem::take(&mut self.units[earlier].successors) {
            self.units[after].predecessors.remove(&earlier);
            if after != later {
                self.add_edge(later, after);
            }
        }
    }

    /// Whether `later` must wait for `earlier`. A search that runs long answers yes.
    pub fn waits_for(&self, later: UnitId, earlier: UnitId) -> bool {
        self.units[earlier].successors.contains(&later) || self.has_indirect_path(earlier, later)
    }

    /// Whether `to` must wait for some other unit that waits for `from`. A search that runs long answers yes.
    pub fn has_indirect_path(&self, from: UnitId, to: UnitId) -> bool {
        const SEARCH_LIMIT: usize = 2048;
        interrupt::checkpoint();
        if self.units[to].predecessors.iter().all(|&before| before == from) {
            return false;
        }
        let successors = |unit: UnitId| self.units[unit].successors.iter().copied().take(SEARCH_LIMIT + 2);
        let mut pending: Vec<UnitId> = successors(from).filter(|&unit| unit != to).collect();
        let mut seen: FxHashSet<UnitId> = pending.iter().copied().collect();
        while let Some(unit) = pending.pop() {
            if unit == to || seen.len() > SEARCH_LIMIT {
                return true;
            }
            pending.extend(successors(unit).filter(|&next| seen.insert(next)));
        }
        false
    }

    /// For each buffer, whether anything reads it from memory.
    pub fn live_buffers(&self) -> Vec<bool> {
        let mut live: Vec<bool> = self.buffers.iter().map(|buffer| buffer.escapes).collect();
        self.write_backs.iter().for_each(|write_back| live[write_back.source] = true);
        for unit in &self.units {
            match &unit.work {
                Work::Group(group, _) => group.read_buffers().for_each(|buffer| live[buffer] = true),
                Work::Capture(home, _) => live[home.buffer] = true,
                Work::Opaque(_) | Work::Join | Work::Merged(_) => {}
            }
        }
        live
    }

    /// Drops the writes that only their own group used, now that it has the values in registers.
    pub fn remove_dead_writes(&mut self) {
        let live = self.live_buffers();
        for unit in 0..self.units.len() {
            let Some(group) = self.group(unit) else { continue };
            if group.writes.iter().any(|write| !live[self.whole(write.buffer)]) {
                let mut group = group.clone();
                group.writes.retain(|write| live[self.whole(write.buffer)]);
                self.set_group(unit, group.pruned());
            }
        }
    }
}
