//! Values that are another with a part replaced, and how they reach memory at the cost of that part.
//!
//! Such a value has two forms. As a `cat` or a choice it fuses with its users, but storing it rewrites every element.
//! As a chain of scatters it takes a launch for each part, and fusion can then update one buffer in place.

use primfuse_dialects::{Device, Expr, OpKind, Prim, Result, Val, Value};
use rustc_hash::{FxHashMap, FxHashSet};

use super::lens::Lens;
use super::{Context, SizeQueries, Tensor};
use crate::region::Region;

/// The elements that a kernel copies in about the time of a launch.
const CPU_LAUNCH: i64 = 1 << 10;
const GPU_LAUNCH: i64 = 1 << 18;
/// A scattered element may be staged first and is written out of order, so it costs as much as this many copied ones.
const SCATTERED_COST: i64 = 4;

#[derive(Default)]
pub(super) struct Patches {
    by_result: FxHashMap<Value, Patch>,
    /// The values that have a buffer which an update may take over, each with the form in which it gets there.
    buffered: FxHashMap<Value, Value>,
}

#[derive(Clone)]
struct Patch {
    base: Value,
    lens: Lens,
    update: Value,
}

/// One step from an earlier value to a later one.
enum Step {
    Patch(Patch),
    /// All the same elements, in this shape.
    View(Lens, Vec<Expr>),
}

/// The way from a tensor to a part of it: each lens, with the shape that it shows.
type Path = Vec<(Lens, Vec<Expr>)>;

/// The new elements of a part.
struct Part {
    path: Path,
    elements: Value,
}

impl Part {
    fn place_in<'b>(&self, whole: Tensor<'b>) -> Tensor<'b> {
        self.path.iter().fold(whole, |view, (lens, shape)| view.view(lens.clone(), shape.clone()))
    }
}

impl Context {
    /// Notes that `patched` is `base` with `update` written through `lens`.
    fn note_patch(&self, patched: Val, base: Val, lens: Lens, update: Val) {
        if patched.value > base.value.max(update.value) && lens.keeps_elements() {
            let patch = Patch { base: base.value, lens, update: update.value };
            self.patches.borrow_mut().by_result.insert(patched.value, patch);
        }
    }

    /// If `value` is another with this very part replaced: that other, and the part's new elements.
    pub(super) fn latest_patch<'b>(&self, value: Val<'b>, lens: &Lens, shape: &[Expr]) -> Option<[Val<'b>; 2]> {
        let patches = self.patches.borrow();
        let patch = patches.by_result.get(&value.value).filter(|patch| patch.lens == *lens)?;
        let [base, update] = [patch.base, patch.update].map(|own| value.builder.val(own));
        (update.shape() == shape && lens.shows_a_part(shape.len())).then_some([base, update])
    }

    /// `base` with `update` written through `lens`.
    pub(super) fn patched<'b>(&self, mut base: Val<'b>, lens: Lens, update: Val<'b>) -> Result<Val<'b>> {
        // What no one has seen of an earlier write to the same part need never be written.
        if let Some([earlier, _]) =
            self.latest_patch(base, &lens, &update.shape()).filter(|_| self.builder.is_unused(base))
        {
            base = earlier;
        }
        let scatters = matches!(lens, Lens::Affine(_));
        let mut patched = lens.write(if scatters { self.for_memory(base) } else { base }, update)?;
        self.note_patch(patched, base, lens.clone(), update);
        // Parts that cross must be written in their order. As scatters, later ones can read what earlier ones left.
        let dim_of = |lens: &Lens| if let Lens::Slice { dim, .. } = lens { Some(*dim) } else { None };
        let earlier = self.patches.borrow().by_result.get(&base.value).and_then(|patch| dim_of(&patch.lens));
        if earlier.zip(dim_of(&lens)).is_some_and(|(earlier, own)| earlier != own) {
            patched = self.in_scatters(patched).unwrap_or(patched);
            self.note_patch(patched, base, lens, update);
        }
        Ok(patched)
    }

    /// Notes that the program updates the input `param`, so that its later versions may lie in its memory.
    pub fn note_updated_input(&self, param: Val) {
        self.patches.borrow_mut().buffered.insert(param.value, param.value);
    }

    /// Whether so many scatters, of so many elements in all, cost less than a copy of `whole`.
    pub fn scatters_beat_copy(&self, whole: Val, launches: usize, elements: i64) -> bool {
        let launch = if whole.device() == Device::Cpu { CPU_LAUNCH } else { GPU_LAUNCH };
        let cost = elements.saturating_mul(SCATTERED_COST).saturating_add(launch * launches as i64);
        cost <= self.builder.hint(&whole.tensor().numel())
    }

    /// The same elements as `value`, in the form that is the cheaper to put in memory.
    pub fn for_memory<'b>(&self, value: Val<'b>) -> Val<'b> {
        let form = self.in_scatters(value).unwrap_or(value);
        if value.tensor().layout.is_none() {
            self.patches.borrow_mut().buffered.insert(value.value, form.value);
        }
        form
    }

    /// `value` as scatters into an earlier version that has a buffer, if that pays.
    fn in_scatters<'b>(&self, value: Val<'b>) -> Option<Val<'b>> {
        let known = |value: Value| self.patches.borrow().buffered.get(&value).copied();
        let (root, steps) = self.history(value.value, |value| known(value).is_some() || self.is_scatter(value));
        let start = known(root).or(self.is_scatter(root).then_some(root))?;
        self.as_scatters(value.builder.val(start), &steps)
    }

    /// Makes the update of the input `target` from `old` to `new` visible to the caller, at the cost of what changed.
    pub(super) fn write_back(&self, target: Tensor, old: Value, new: Value) {
        // What passes through a buffer of its own is written back whole, so that the buffer can become the input.
        let is_scattered = |value: Value| self.patches.borrow().buffered.get(&value).is_some_and(|&form| form != value);
        let parts = self.changed_parts(old, new, |value| is_scattered(value) || self.is_scatter(value));
        let mut later = FxHashSet::default();
        let places = parts.iter().rev().map(|part| (part.place_in(target), part.elements));
        let mut writes: Vec<(Tensor, Value)> = places.filter(|(place, _)| later.insert(place.ty())).collect();
        writes.reverse();
        if writes.iter().any(|(place, _)| place.storage_id() != target.storage_id()) {
            writes = vec![(target, new)];
        } else if !self.are_apart(&writes) {
            // Each would need a temporary and a copy. One write of all that they span needs neither.
            let span = self.spanning(&parts, self.builder.val(new));
            let elements = writes.iter().map(|(place, _)| self.builder.hint(&place.ty().numel()));
            if !self.scatters_beat_copy(
                self.builder.val(span.elements),
                writes.len(),
                elements.fold(0, i64::saturating_add),
            ) {
                writes = vec![(span.place_in(target), span.elements)];
            }
        }
        for (place, elements) in writes {
            self.builder.effect(Prim::WriteBack, &[place.returned(), self.for_memory(self.builder.val(elements))]);
        }
    }

    fn are_apart(&self, writes: &[(Tensor, Value)]) -> bool {
        let region =
            |(place, _): &(Tensor, Value)| Region::new(place.layout().offset, place.shape(), place.layout().strides);
        let regions: Vec<Region> = writes.iter().map(region).collect();
        Region::are_apart(&mut Vec::from_iter(&regions), &self.builder.sizes())
    }

    /// The least slice of `whole` that holds the `parts`, if they are sliced along one dimension, or else all of it.
    fn spanning(&self, parts: &[Part], whole: Val) -> Part {
        let bounds = |part: &Part| match part.path.first()? {
            (Lens::Slice { dim, start, step }, shape) => {
                Some((*dim, start.as_const()?, (start + (&shape[*dim] - 1) * step + 1).as_const()?))
            }
            _ => None,
        };
        let joined = parts.iter().map(bounds).reduce(|all, next| {
            let ((dim, start, end), next) = (all?, next?);
            (dim == next.0).then_some((dim, start.min(next.1), end.max(next.2)))
        });
        let Some((dim, start, end)) = joined.flatten() else {
            return Part { path: Path::new(), elements: whole.value };
        };
        let slice = whole.slice(dim, start, end - start, 1);
        Part {
            path: vec![(Lens::Slice { dim, start: start.into(), step: Expr::ONE }, slice.shape())],
            elements: slice.value,
        }
    }

    /// The steps that made `value`, in order, from the first value that is no patch or view, or at which to `stop`.
    fn history(&self, mut value: Value, stop: impl Fn(Value) -> bool) -> (Value, Vec<Step>) {
        let mut steps = Vec::new();
        while !stop(value) {
            let val = self.builder.val(value);
            let patch = self.patches.borrow().by_result.get(&value).cloned();
            let (earlier, step) = match (patch, self.builder.definition(val)) {
                (Some(patch), _) => (patch.base, Step::Patch(patch)),
                (_, Some((OpKind::Prim(Prim::Reshape), of))) => (of[0].value, Step::View(Lens::Reshape, val.shape())),
                (_, Some((OpKind::Prim(Prim::Permute { dims }), of))) => {
                    (of[0].value, Step::View(Lens::Permute(dims), val.shape()))
                }
                _ => break,
            };
            steps.push(step);
            value = earlier;
        }
        steps.reverse();
        (value, steps)
    }

    /// The parts to write, in order, to turn `old` into `new`. A value that `is_whole` is not taken apart.
    fn changed_parts(&self, old: Value, new: Value, is_whole: impl Fn(Value) -> bool) -> Vec<Part> {
        let (mut parts, mut pending) = (Vec::new(), vec![(Path::new(), old, new)]);
        while let Some((path, old, new)) = pending.pop() {
            let (root, steps) = self.history(new, |value| value == old || is_whole(value));
            match (root == old).then(|| self.patches_of(old, steps)).flatten() {
                Some(patches) => {
                    let inner = patches.into_iter().rev();
                    pending.extend(inner.map(|(rest, old, new)| ([&path[..], &rest].concat(), old, new)));
                }
                None => parts.push(Part { path, elements: new }),
            }
        }
        parts
    }

    /// For each patch among the `steps` from `root`: its path, and the old and new elements there. `None` unless the
    /// views among the steps undo each other.
    fn patches_of(&self, root: Value, steps: Vec<Step>) -> Option<Vec<(Path, Value, Value)>> {
        let shape = self.builder.val(root).shape();
        let (mut views, mut patches) = (Path::new(), Vec::new());
        for step in steps {
            match step {
                Step::View(lens, shown) => {
                    let joined = views.last().and_then(|(last, _)| last.then(&lens)).inspect(|_| _ = views.pop());
                    let (lens, before) = (joined.unwrap_or(lens), views.last().map_or(&shape, |(_, shape)| shape));
                    let moves = if let Lens::Permute(dims) = &lens { !dims.is_sorted() } else { shown != *before };
                    views.extend(moves.then_some((lens, shown)));
                }
                Step::Patch(patch) => {
                    let (view, old) = self.view_of(&patch);
                    patches.push(([&views[..], &[view]].concat(), old, patch.update));
                }
            }
        }
        views.is_empty().then_some(patches)
    }

    /// What `steps` make of `start`, with a scatter for each part that they change, if that pays.
    fn as_scatters<'b>(&self, start: Val<'b>, steps: &[Step]) -> Option<Val<'b>> {
        let builder = start.builder;
        let parts_of = |step: &Step| {
            let Step::Patch(patch) = step else { return Vec::new() };
            let (view, old) = self.view_of(patch);
            let mut parts = self.changed_parts(old, patch.update, |_| false);
            parts.iter_mut().for_each(|part| part.path.insert(0, view.clone()));
            parts
        };
        let parts: Vec<Vec<Part>> = steps.iter().map(parts_of).collect();
        let sizes = parts.iter().flatten().map(|part| builder.hint(&builder.val(part.elements).tensor().numel()));
        let (count, elements) = (sizes.clone().count(), sizes.fold(0, i64::saturating_add));
        if count > 0 && !self.scatters_beat_copy(start, count, elements) {
            return None;
        }
        let scatter = |whole: Val<'b>, Part { path, elements }: &Part| {
            let shape = whole.shape();
            let along = |dim| {
                let positions = builder.iota(&shape, dim, whole.device());
                path.iter().fold(positions, |positions, (lens, shape)| lens.read(positions, shape))
            };
            whole.scatter(builder.val(*elements), &(0..shape.len()).map(along).collect::<Vec<_>>(), None)
        };
        Some(steps.iter().zip(&parts).fold(start, |whole, (step, parts)| match step {
            Step::View(lens, shape) => lens.read(whole, shape),
            Step::Patch(_) => parts.iter().fold(whole, scatter),
        }))
    }

    /// The view that a patch writes through, and the elements that were there.
    fn view_of(&self, Patch { base, lens, update }: &Patch) -> ((Lens, Vec<Expr>), Value) {
        let shape = self.builder.val(*update).shape();
        let old = lens.read(self.builder.val(*base), &shape).value;
        ((lens.clone(), shape), old)
    }

    fn is_scatter(&self, value: Value) -> bool {
        matches!(self.builder.definition(self.builder.val(value)), Some((OpKind::Prim(Prim::Scatter { .. }), _)))
    }
}
