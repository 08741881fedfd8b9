//! The steps of a program under fusion, the buffers between them, and the order that they must keep.

use std::cell::Cell;
use std::collections::BTreeSet;

use primfuse_dialects::{Device, Expr, Function, Location, Op, Sizes, Symbol, TensorType, Value, interrupt};
use rustc_hash::FxHashSet;

use super::Refusal;
use crate::group::{BufferId, Group};

pub(super) type StepId = usize;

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
    /// Steps that write or read it or its parts. They may since have merged: see [`Graph::resolve`].
    pub writers: Vec<StepId>,
    pub readers: Vec<StepId>,
    /// A step that runs after all the writers, so that a later one needs a single edge.
    complete_after: Option<StepId>,
}

impl Buffer {
    /// The steps after which it holds its latest contents.
    pub fn producers(&self) -> &[StepId] {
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
    /// Only waits for other steps.
    Join,
    /// Merged into another step.
    Merged(Cell<StepId>),
}

pub(super) struct Step<'f> {
    pub work: Work<'f>,
    pub location: Location,
    /// How many opaque ops the program runs before it.
    pub segment: usize,
    pub predecessors: BTreeSet<StepId>,
    pub successors: BTreeSet<StepId>,
}

/// A new value for an input, computed into `source` with the input's strides.
pub(super) struct WriteBack {
    pub source: BufferId,
    pub target: Home,
    pub location: Location,
}

/// Steps are numbered in program order, and a merged group takes the number of its latest part.
pub(super) struct Graph<'f> {
    pub function: &'f Function,
    pub sizes: Sizes,
    pub buffers: Vec<Buffer>,
    pub homes: Vec<Option<Home>>,
    pub steps: Vec<Step<'f>>,
    pub write_backs: Vec<WriteBack>,
    pub refusals: Vec<Refusal>,
    last_opaque: Option<StepId>,
}

impl<'f> Graph<'f> {
    pub fn new(function: &'f Function) -> Self {
        let (buffers, steps, write_backs, refusals) = Default::default();
        let (sizes, homes) = (function.sizes.clone(), vec![None; function.types.len()]);
        Self { function, sizes, buffers, homes, steps, write_backs, refusals, last_opaque: None }
    }

    /// Adds a buffer of a type with a layout, and returns the home of a value that fills it.
    pub fn add_buffer(&mut self, ty: TensorType, origin: Origin) -> Home {
        let strides = ty.layout.as_ref().map(|layout| layout.strides.clone()).unwrap_or_default();
        let (writers, readers) = Default::default();
        self.buffers.push(Buffer { ty, origin, escapes: false, writers, readers, complete_after: None });
        Home { buffer: self.buffers.len() - 1, strides, offset: Expr::ZERO }
    }

    /// The buffer that owns the storage of `buffer`.
    pub fn whole(&self, buffer: BufferId) -> BufferId {
        if let Origin::Part { whole, .. } = self.buffers[buffer].origin { whole } else { buffer }
    }

    /// Adds a step after the writers of all that it reads or overwrites.
    pub fn add_step(&mut self, work: Work<'f>, reads: &[BufferId], writes: &[BufferId], location: &Location) -> StepId {
        let step = self.steps.len();
        let segment = self.last_opaque.map_or(0, |opaque| self.steps[opaque].segment + 1);
        let previous_opaque = if matches!(work, Work::Opaque(_)) { self.last_opaque.replace(step) } else { None };
        let (predecessors, successors) = Default::default();
        self.steps.push(Step { work, location: location.clone(), segment, predecessors, successors });
        let writers = reads.iter().chain(writes).flat_map(|&buffer| self.buffers[buffer].producers());
        for before in writers.copied().chain(previous_opaque).collect::<Vec<_>>() {
            self.add_edge(self.resolve(before), step);
        }
        reads.iter().for_each(|&buffer| self.buffers[buffer].readers.push(step));
        for &buffer in writes {
            let whole = self.whole(buffer);
            self.buffers[whole].writers.push(step);
            self.buffers[whole].complete_after = (whole == buffer).then_some(step);
        }
        step
    }

    /// Stands one step between the parts of a buffer and its readers, which would otherwise need an edge for each pair.
    pub fn join_parts(&mut self, buffer: BufferId, location: &Location) {
        self.buffers[buffer].complete_after = Some(self.add_step(Work::Join, &[buffer], &[], location));
        self.buffers[buffer].readers.pop();
    }

    pub fn add_group(&mut self, group: Group, device: Device, location: &Location) -> StepId {
        let reads: BTreeSet<BufferId> = group.read_buffers().collect();
        let writes: Vec<BufferId> = group.writes.iter().map(|write| write.buffer).collect();
        self.add_step(Work::Group(group, device), &Vec::from_iter(reads), &writes, location)
    }

    pub fn add_edge(&mut self, before: StepId, after: StepId) {
        self.steps[before].successors.insert(after);
        self.steps[after].predecessors.insert(before);
    }

    /// The step that `step` has become a part of.
    pub fn resolve(&self, step: StepId) -> StepId {
        let link = |step: StepId| if let Work::Merged(into) = &self.steps[step].work { Some(into) } else { None };
        let last = std::iter::successors(Some(step), |&step| link(step).map(Cell::get)).last().unwrap_or(step);
        let mut next = step;
        while let Some(into) = link(next) {
            next = into.replace(last);
        }
        last
    }

    pub fn resolve_all(&self, steps: &[StepId]) -> BTreeSet<StepId> {
        steps.iter().map(|&step| self.resolve(step)).collect()
    }

    pub fn group(&self, step: StepId) -> Option<&Group> {
        if let Work::Group(group, _) = &self.steps[step].work { Some(group) } else { None }
    }

    pub fn set_group(&mut self, step: StepId, new: Group) {
        if let Work::Group(group, _) = &mut self.steps[step].work {
            *group = new;
        }
    }

    /// Makes `earlier` a part of `later`, which takes over its edges.
    pub fn absorb(&mut self, earlier: StepId, later: StepId) {
        self.steps[earlier].work = Work::Merged(later.into());
        for before in std::mem::take(&mut self.steps[earlier].predecessors) {
            self.steps[before].successors.remove(&earlier);
            if before != later {
                self.add_edge(before, later);
            }
        }
        for after in std::mem::take(&mut self.steps[earlier].successors) {
            self.steps[after].predecessors.remove(&earlier);
            if after != later {
                self.add_edge(later, after);
            }
        }
    }

    /// Whether `to` must wait for some other step that waits for `from`. A search that runs long answers yes.
    pub fn has_indirect_path(&self, from: StepId, to: StepId) -> bool {
        const SEARCH_LIMIT: usize = 2048;
        interrupt::checkpoint();
        if self.steps[to].predecessors.iter().all(|&before| before == from) {
            return false;
        }
        let successors = |step: StepId| self.steps[step].successors.iter().copied().take(SEARCH_LIMIT + 2);
        let mut pending: Vec<StepId> = successors(from).filter(|&step| step != to).collect();
        let mut seen: FxHashSet<StepId> = pending.iter().copied().collect();
        while let Some(step) = pending.pop() {
            if step == to || seen.len() > SEARCH_LIMIT {
                return true;
            }
            pending.extend(successors(step).filter(|&next| seen.insert(next)));
        }
        false
    }

    /// Drops the writes that only their own group used, now that it has the values in registers.
    pub fn remove_dead_writes(&mut self) {
        let mut live: Vec<bool> = self.buffers.iter().map(|buffer| buffer.escapes).collect();
        self.write_backs.iter().for_each(|write_back| live[write_back.source] = true);
        for step in &self.steps {
            match &step.work {
                Work::Group(group, _) => group.read_buffers().for_each(|buffer| live[buffer] = true),
                Work::Capture(home, _) => live[home.buffer] = true,
                Work::Opaque(_) | Work::Join | Work::Merged(_) => {}
            }
        }
        for step in 0..self.steps.len() {
            let Some(group) = self.group(step) else { continue };
            if group.writes.iter().any(|write| !live[self.whole(write.buffer)]) {
                let mut group = group.clone();
                group.writes.retain(|write| live[self.whole(write.buffer)]);
                self.set_group(step, group.pruned());
            }
        }
    }
}
