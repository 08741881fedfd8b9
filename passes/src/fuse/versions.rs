//! Successive versions of one tensor in one buffer.
//!
//! A scatter starts as a copy of its base. If nothing needs the base afterwards, the two share a buffer and the copy is
//! gone, so a chain of updates costs what it touches. So it is with a write-back of a value that is in memory already.

use primfuse_dialects::plan::ProductCall;
use primfuse_dialects::{Expr, Function, Op, OpKind, Prim, Value};
use rustc_hash::FxHashSet;

use super::demand::use_counts;
use super::graph::{Graph, Origin, UnitId, Work};
use super::takeover::{Takeover, copied_buffer, move_buffer};
use crate::copies::is_library_call;
use crate::group::BufferId;
use crate::region::Region;

pub(super) fn share_buffers_of_versions(graph: &mut Graph) {
    let written_back: FxHashSet<BufferId> = graph.write_backs.iter().map(|write_back| write_back.source).collect();
    let is_version = |&buffer: &BufferId| graph.buffers[buffer].writers.len() > 1 || written_back.contains(&buffer);
    let mut versions: Vec<BufferId> = (0..graph.buffers.len()).filter(is_version).collect();
    // The last version absorbs the earlier ones, so that each group is rewritten once.
    versions.sort_by_key(|&buffer| std::cmp::Reverse(graph.buffers[buffer].writers.first().copied()));
    let mut needed = &observed_buffers(graph) | &written_back;
    for new in versions {
        while let Some(old) = copied_buffer(graph, new, &Expr::ZERO).filter(|old| !needed.contains(old)) {
            if !absorb(graph, new, old) {
                if !written_back.contains(&new) {
                    continue_in_product(graph, new, old);
                }
                break;
            }
            // It now holds several versions, of which a later copy may have read any.
            needed.insert(new);
        }
    }
}

/// The buffers that the caller sees, or an op that may keep or write them.
fn observed_buffers(graph: &Graph) -> FxHashSet<BufferId> {
    let body = &graph.function.body;
    let lent = body.ops.iter().filter(|op| matches!(op.kind, OpKind::Aten(_)) && !is_library_call(op));
    let values = lent.flat_map(|op| &op.operands).chain(&body.results);
    let homes = values.filter_map(|value| graph.homes[value.index()].as_ref());
    let captured =
        graph.units.iter().filter_map(|unit| if let Work::Capture(home, _) = &unit.work { Some(home) } else { None });
    homes.chain(captured).map(|home| home.buffer).collect()
}

/// Moves `old` into `new`, which starts as a copy of it, if all its readers can come before it changes.
fn absorb(graph: &mut Graph, new: BufferId, old: BufferId) -> bool {
    let (ours, theirs) = (&graph.buffers[new], &graph.buffers[old]);
    // Each element is copied from its own address, so with equal counts the two cover the same addresses.
    let are_fresh = matches!((&ours.origin, &theirs.origin), (Origin::Fresh, Origin::Fresh));
    let Some(layout) = ours.ty.layout.as_ref().filter(|_| are_fresh && ours.ty.numel() == theirs.ty.numel()) else {
        return false;
    };
    if new == old || layout.strides.iter().zip(&ours.ty.shape).any(|(stride, extent)| *stride == 0 && *extent != 1) {
        return false;
    }
    if ours.writers.len() > 1 {
        let region = Region::new(Expr::ZERO, ours.ty.shape.clone(), layout.strides.clone());
        let takeover = Takeover { new, old, region };
        takeover.stage_late_reads(graph);
        if !takeover.order_readers(graph) {
            return false;
        }
    }
    move_buffer(graph, old, new, &Expr::ZERO);
    let writers = std::mem::take(&mut graph.buffers[old].writers);
    let readers = std::mem::take(&mut graph.buffers[old].readers);
    graph.buffers[new].writers.splice(..0, writers);
    graph.buffers[new].readers.extend(readers);
    true
}

/// Moves `new` into `old`, if that is a product which the library has allocated, and which only the copy reads.
fn continue_in_product(graph: &mut Graph, new: BufferId, old: BufferId) {
    let (ours, theirs) = (&graph.buffers[new], &graph.buffers[old]);
    let (Origin::Fresh, Origin::Given(product)) = (&ours.origin, &theirs.origin) else { return };
    let is_its_product = |unit: &UnitId| {
        matches!(graph.units[*unit].work, Work::Opaque(op @ Op { kind: OpKind::Aten(call), .. })
            if op.results[..] == [*product] && ProductCall::recognize(call).is_some())
    };
    let copy = graph.resolve(ours.writers[0]);
    let only_copies = graph.resolve_all(&theirs.readers).into_iter().eq([copy])
        && graph.group(copy).is_some_and(|group| group.writes.len() == 1);
    if ours.ty == theirs.ty && only_copies && matches!(&theirs.writers[..], [unit] if is_its_product(unit)) {
        move_buffer(graph, new, old, &Expr::ZERO);
    }
}

/// The scatters into scratch memory: their base is a constant that no one sees, as they write every place that is then
/// combined into and read.
pub(super) fn scratch_scatters(function: &Function) -> FxHashSet<Value> {
    let definitions = function.definitions();
    let uses = use_counts(function);
    let gathers = function.body.ops.iter().filter(|op| matches!(op.kind, OpKind::Prim(Prim::Gather { .. })));
    let scratch = gathers.filter_map(|gather| {
        let scatter = |value: Value, combines: bool| {
            definitions[value.index()].filter(|op| {
                matches!(op.kind, OpKind::Prim(Prim::Scatter { combine }) if combine.is_some() == combines)
                    && op.operands[2..] == gather.operands[1..]
                    && uses[value.index()] == 1
            })
        };
        let first = scatter(scatter(gather.operands[0], true)?.operands[0], false)?;
        let base = definitions[first.operands[0].index()]?;
        matches!(base.kind, OpKind::Prim(Prim::Constant { .. })).then_some(first.results[0])
    });
    scratch.collect()
}
