//! Write-backs: straight into the input where no thread can still need the old value, and by a copy otherwise.

use primfuse_dialects::{Expr, OpKind};
use rustc_hash::{FxHashMap, FxHashSet};

use super::graph::{Graph, WriteBack};
use super::takeover::{Takeover, move_buffer};
use crate::group::{BufferId, Group, Write};
use crate::region::Region;

pub(super) fn resolve_write_backs(graph: &mut Graph) {
    let write_backs = std::mem::take(&mut graph.write_backs);
    let takeovers: Vec<Takeover> = write_backs.iter().map(|write_back| takeover(graph, write_back)).collect();
    let mut by_input: FxHashMap<BufferId, Vec<&Region>> = FxHashMap::default();
    takeovers.iter().for_each(|takeover| by_input.entry(takeover.old).or_default().push(&takeover.region));
    let lent = lent_buffers(graph);
    by_input.retain(|input, regions| !lent.contains(input) && are_independent(graph, *input, regions));
    // Until the first of them moves into its input, every read of an input is of its old contents.
    for takeover in takeovers.iter().filter(|takeover| by_input.contains_key(&takeover.old)) {
        takeover.stage_late_reads(graph);
    }
    let mut copies = Vec::new();
    for (write_back, takeover) in write_backs.iter().zip(&takeovers) {
        if lent.contains(&takeover.old) {
            graph.buffers[takeover.old].readers = (0..graph.units.len()).collect();
        }
        if by_input.contains_key(&takeover.old) && takeover.order_readers(graph) {
            move_buffer(graph, takeover.new, takeover.old, &takeover.region.start);
        } else {
            copies.push(write_back);
        }
    }
    copies.into_iter().for_each(|write_back| add_copy(graph, write_back));
}

fn takeover(graph: &Graph, WriteBack { source, target, .. }: &WriteBack) -> Takeover {
    let region = Region::new(target.offset.clone(), graph.buffers[*source].ty.shape.clone(), target.strides.clone());
    Takeover { new: *source, old: target.buffer, region }
}

/// Whether the updates of one input lie apart, as the layers' parts of one cache do, so that their order is free.
fn are_independent(graph: &Graph, input: BufferId, updates: &mut [&Region]) -> bool {
    /// Each update is held against each reader.
    const MAX_PAIRS: usize = 1 << 18;
    updates.len() == 1
        || updates.len() * graph.buffers[input].readers.len() <= MAX_PAIRS && Region::are_apart(updates, &graph.sizes)
}

/// The buffers of which an opaque op may have returned a view. Any later unit may read through that.
fn lent_buffers(graph: &Graph) -> FxHashSet<BufferId> {
    let mut lent = FxHashSet::default();
    for op in &graph.function.body.ops {
        let OpKind::Aten(call) = &op.kind else { continue };
        let Some(effects) = &call.effects else { continue };
        let bases = (0..op.results.len()).filter_map(|result| effects.viewed_by(result));
        lent.extend(bases.filter_map(|base| Some(graph.homes[op.operands[base].index()].as_ref()?.buffer)));
    }
    lent
}

fn add_copy(graph: &mut Graph, WriteBack { source, target, location }: &WriteBack) {
    let ty = graph.buffers[*source].ty.clone();
    if ty.numel() == 0 {
        return;
    }
    let mut group = Group::new(&ty.shape, &[]);
    let index = Expr::dot(&group.positions(), &target.strides);
    let value = group.read(*source, index.clone(), ty.dtype);
    group.writes.push(Write::new(target.buffer, index + &target.offset, value, false));
    let copy = graph.add_group(group.normalized(&|size| graph.sizes.hint(size)), ty.device, location);
    // Any later copy to this input follows this one, and so the readers too.
    for reader in std::mem::take(&mut graph.buffers[target.buffer].readers) {
        graph.add_edge(graph.resolve(reader), copy);
    }
}
