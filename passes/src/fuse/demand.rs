//! What the users of each value ask of it, found in one walk from the results back.

use std::cmp::Ordering;

use primfuse_dialects::{Function, Op, OpKind, Prim, ScalarOp, Value};

use super::enlarged::times_enlarged;
use super::placement::{LARGE_TENSOR, MAX_UNROLLED_REUSE};

/// From this factor on, a broadcast or a gather counts as repeating its operand.
const MANY_REPEATS: f64 = 8.0;

/// Views, padding and widening conversions: their operand is always the better thing to store.
pub(super) fn is_transparent(function: &Function, definitions: &[Option<&Op>], op: &Op) -> bool {
    let is_constant = |value: &&Value| {
        definitions[value.index()].is_some_and(|op| matches!(op.kind, OpKind::Prim(Prim::Constant { .. })))
    };
    match &op.kind {
        OpKind::Prim(Prim::Cat { .. }) => op.operands.iter().filter(is_constant).count() + 1 == op.operands.len(),
        OpKind::Prim(prim) => {
            matches!(prim, Prim::Broadcast { .. } | Prim::Permute { .. } | Prim::Reshape | Prim::Slice { .. })
        }
        OpKind::Scalar { op: ScalarOp::Convert, .. } => change_of_width(function, op).is_gt(),
        _ => false,
    }
}

/// How the bytes of an element of a conversion's result compare with those of its operand.
fn change_of_width(function: &Function, conversion: &Op) -> Ordering {
    let size = |value: Value| function.ty(value).dtype().map(|dtype| dtype.size());
    size(conversion.results[0]).cmp(&size(conversion.operands[0]))
}

pub(super) struct Demand {
    /// How many times each value would be computed in full.
    pub uses: Vec<f64>,
    /// The same on a machine that also computes it where padding hides it, as a GPU's lanes do.
    pub unmasked_uses: Vec<f64>,
    /// Whether each of its elements would be recomputed many times over a large tensor.
    pub repeated: Vec<bool>,
    /// The most elements that a broadcast along the last dimension makes of it, so that each lane would compute its own.
    pub spread_over: Vec<f64>,
    /// Whether users read it at shifted places. They cannot merge with it, and find each other's reads in the cache.
    pub shifted: Vec<bool>,
    /// Whether users read slices of it, strided ones too.
    pub sliced: Vec<bool>,
    /// How many times a gather takes each of its elements, as overlapping windows do.
    pub overlaps: Vec<f64>,
    /// The same for all the gathers of a resizing that [enlarges](super::enlarged) it unevenly.
    pub enlarged: Vec<f64>,
    /// Whether it reaches such a gather by way of elementwise ops and views.
    pub feeds_windows: Vec<bool>,
    /// Whether it reaches a broadcast by way of elementwise ops and views.
    pub spreads: Vec<bool>,
    /// Whether it has to be written to memory in any case.
    pub written: Vec<bool>,
    /// Whether it is a product's smaller factor, each element of which meets many of the other.
    pub multiplied: Vec<bool>,
    /// Whether it goes on, by way of views, to a conversion into fewer bytes.
    pub narrowed: Vec<bool>,
    /// Whether padding makes a large tensor of it, most of whose points would compute it only to discard it.
    pub is_a_strip: Vec<bool>,
    /// Whether an elementwise op is its only user, perhaps after a widening.
    pub is_a_link: Vec<bool>,
}

pub(super) fn demand(
    function: &Function,
    numel: &impl Fn(Value) -> f64,
    is_transparent: &impl Fn(&Op) -> bool,
) -> Demand {
    let (count, definitions) = (function.types.len(), function.definitions());
    let mut demand = Demand {
        uses: vec![0.0; count],
        unmasked_uses: vec![0.0; count],
        repeated: vec![false; count],
        spread_over: vec![0.0; count],
        shifted: vec![false; count],
        sliced: vec![false; count],
        overlaps: vec![0.0; count],
        enlarged: times_enlarged(function, numel, is_transparent),
        feeds_windows: vec![false; count],
        spreads: vec![false; count],
        written: vec![false; count],
        multiplied: vec![false; count],
        narrowed: vec![false; count],
        is_a_strip: vec![false; count],
        is_a_link: vec![false; count],
    };
    // The users of each value that are not transparent, also by way of those that are.
    let mut users = vec![0.0_f64; count];
    // For the terms of windows along one dimension: the elements of their result, and how often the next takes each.
    let mut next_stage = vec![(0.0, 1.0); count];
    for op in function.body.ops.iter().rev() {
        if let (OpKind::Prim(Prim::Materialize | Prim::WriteBack), Some(source)) = (&op.kind, op.operands.last()) {
            demand.written[source.index()] = true;
        }
        if let (OpKind::Prim(Prim::Contract { .. }), &[left, right]) = (&op.kind, &op.operands[..]) {
            let sides = function.ty(op.results[0]).as_tensor().map_or(&[][..], |ty| &ty.shape[ty.rank() - 2..]);
            let is_left = sides.is_sorted_by_key(|side| function.sizes.hint(side));
            // A product that sees a select of zeros can skip them.
            let factor = if is_left { left } else { right };
            demand.multiplied[unmasked(&definitions, factor).unwrap_or(factor).index()] = true;
        }
        let transparent = is_transparent(op);
        for (position, &operand) in op.operands.iter().enumerate() {
            let ratio = op.results.first().map_or(1.0, |&result| numel(result) / numel(operand).max(1.0));
            let is_far_larger = || ratio >= MANY_REPEATS && numel(op.results[0]) >= LARGE_TENSOR;
            if matches!(op.kind, OpKind::Prim(Prim::Broadcast { .. } | Prim::Gather { .. })) {
                demand.repeated[operand.index()] |= is_far_larger();
            }
            if op.operands[..position].last() != Some(&operand) {
                demand.is_a_link[operand.index()] = users[operand.index()] == 0.0
                    && matches!(op.kind, OpKind::Scalar { .. })
                    && (!transparent || demand.is_a_link[op.results[0].index()]);
            }
            if let OpKind::Prim(Prim::Broadcast { dims }) = &op.kind {
                let extents = |value: Value| function.ty(value).as_tensor().map_or(&[][..], |ty| &ty.shape);
                let (own, all) = (extents(operand), extents(op.results[0]));
                if ratio >= MANY_REPEATS
                    && dims.last().is_some_and(|last| last + 1 == all.len())
                    && own.last() == all.last()
                {
                    demand.spread_over[operand.index()] = demand.spread_over[operand.index()].max(numel(op.results[0]));
                }
            }
            demand.shifted[operand.index()] |= match op.kind {
                OpKind::Prim(Prim::Slice { .. }) => ratio > 0.5 && ratio < 1.0,
                OpKind::Prim(Prim::Gather { clamp }) => clamp && position == 0,
                _ => false,
            };
            demand.sliced[operand.index()] |= matches!(op.kind, OpKind::Prim(Prim::Slice { .. }))
                || transparent && demand.sliced[op.results[0].index()];
            demand.narrowed[operand.index()] |= match op.kind {
                OpKind::Scalar { op: ScalarOp::Convert, .. } => change_of_width(function, op).is_lt(),
                _ => transparent && demand.narrowed[op.results[0].index()],
            };
            let is_source = position == 0 && matches!(op.kind, OpKind::Prim(Prim::Gather { .. }));
            if is_source || transparent {
                let overlaps = if is_source {
                    // Of a stage that enlarges, the source is the better thing to store.
                    let (elements, again) = next_stage[op.results[0].index()];
                    (ratio * if elements > numel(operand) { again } else { 1.0 }).min(MAX_UNROLLED_REUSE as f64)
                } else {
                    demand.overlaps[op.results[0].index()]
                };
                demand.overlaps[operand.index()] = demand.overlaps[operand.index()].max(overlaps);
                demand.feeds_windows[operand.index()] |= overlaps > 1.0;
            }
            if let (OpKind::Prim(Prim::Reduce { .. }), &[result]) = (&op.kind, &op.results[..]) {
                next_stage[operand.index()] = (numel(result), demand.overlaps[result.index()].max(1.0));
            }
            if transparent || matches!(op.kind, OpKind::Scalar { .. }) {
                next_stage[operand.index()] = next_stage[op.results[0].index()];
                demand.feeds_windows[operand.index()] |= demand.feeds_windows[op.results[0].index()];
                let is_broadcast = ratio > 1.0 && matches!(op.kind, OpKind::Prim(Prim::Broadcast { .. }));
                demand.spreads[operand.index()] |= is_broadcast || demand.spreads[op.results[0].index()];
            }
            if transparent {
                let result = op.results[0].index();
                // A slice of a padded value is a smaller share of that than of the value.
                let is_padding = matches!(op.kind, OpKind::Prim(Prim::Cat { .. }));
                let inside = if is_padding { (demand.uses[result] * ratio).min(users[result]).floor() } else { 0.0 };
                demand.uses[operand.index()] += inside.max(demand.uses[result] * ratio.min(1.0));
                demand.is_a_strip[operand.index()] |= is_padding && is_far_larger();
                demand.unmasked_uses[operand.index()] +=
                    demand.unmasked_uses[result] * if is_padding { ratio } else { ratio.min(1.0) };
                users[operand.index()] += users[result];
                demand.repeated[operand.index()] |= demand.repeated[result];
                demand.shifted[operand.index()] |= demand.shifted[result];
                demand.spread_over[operand.index()] =
                    demand.spread_over[operand.index()].max(demand.spread_over[result]);
                demand.multiplied[operand.index()] |= demand.multiplied[result];
                demand.written[operand.index()] |= demand.written[result] && op.kind == Prim::Reshape.into();
            } else if op.operands[..position].last() != Some(&operand) {
                demand.uses[operand.index()] += 1.0;
                demand.unmasked_uses[operand.index()] += 1.0;
                users[operand.index()] += 1.0;
            }
        }
    }
    demand
}

/// For each value, how often an op or the program's results name it.
pub(super) fn use_counts(function: &Function) -> Vec<usize> {
    let mut uses = vec![0; function.types.len()];
    let operands = function.body.ops.iter().flat_map(|op| &op.operands);
    operands.chain(&function.body.results).for_each(|value| uses[value.index()] += 1);
    uses
}

/// What `value` is where a select does not make it zero.
fn unmasked(definitions: &[Option<&Op>], value: Value) -> Option<Value> {
    let select =
        definitions[value.index()].filter(|op| matches!(op.kind, OpKind::Scalar { op: ScalarOp::Select, .. }))?;
    let otherwise = &definitions[select.operands[2].index()]?.kind;
    matches!(otherwise, OpKind::Prim(Prim::Constant { value }) if value.as_f64() == 0.0).then(|| select.operands[1])
}
