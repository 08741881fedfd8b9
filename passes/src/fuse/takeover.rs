//! One buffer taking over the memory of another, whose contents it replaces.
//!
//! That is right if every read of the old contents comes before the write that destroys them. Readers that do not wait
//! for the first write are put before it. A read that is *late* can be *staged*: a new group copies the elements that
//! it needs beforehand. For `w[i] = f(w[i])`, whose indices may repeat:
//!
//! ```text
//! t = copy of w             s = w[i]
//! t[i] = f(w[i])     =>     w[i] = f(s)
//! ```

use primfuse_dialects::{Expr, Layout, TensorType};

use super::graph::{Graph, Home, Origin, UnitId, Work};
use crate::group::{BufferId, Copier, Group, Kind, Node, NodeId, Write};
use crate::region::Region;

pub(super) struct Takeover {
    pub new: BufferId,
    pub old: BufferId,
    /// Where `new` lies in `old`.
    pub region: Region,
}

/// The late reads of one group.
type LateReads = (UnitId, Vec<NodeId>);

impl Takeover {
    /// Stages the late reads, if all can be and together they are small.
    pub fn stage_late_reads(&self, graph: &mut Graph) {
        let Some((first, late)) = self.late_reads(graph) else { return };
        let stagings = late.iter().map(|(unit, reads)| {
            reads.iter().map(|&read| Staging::of(graph, *unit, read, first)).collect::<Option<Vec<_>>>()
        });
        let Some(stagings) = stagings.collect::<Option<Vec<_>>>() else { return };
        let staged = stagings.iter().flatten().map(|staging| graph.sizes.hint(&staging.group.rows()));
        if staged.fold(0, i64::saturating_add) <= graph.sizes.hint(&graph.buffers[self.new].ty.numel()) / 2 {
            late.iter().zip(stagings).for_each(|((unit, _), stagings)| stage(graph, *unit, stagings));
        }
    }

    /// Puts the old readers before the first write, unless a read is late.
    pub fn order_readers(&self, graph: &mut Graph) -> bool {
        let Some((first, _)) = self.late_reads(graph).filter(|(_, late)| late.is_empty()) else { return false };
        // With no late read, only the scatter that follows the first write can wait for it.
        let early = |reader: &UnitId| *reader != first && !graph.units[first].successors.contains(reader);
        let readers: Vec<UnitId> = self.old_readers(graph).filter(early).collect();
        readers.into_iter().for_each(|reader| graph.add_edge(reader, first));
        true
    }

    /// The units that may read what is overwritten.
    fn old_readers(&self, graph: &Graph) -> impl Iterator<Item = UnitId> {
        let touches = |group: &Group| group.nodes.iter().any(|node| self.touched_by(node).is_some());
        let readers = graph.resolve_all(&graph.buffers[self.old].readers).into_iter();
        readers.filter(move |&reader| graph.group(reader).is_none_or(touches))
    }

    /// The address, if `node` may read what is overwritten.
    fn touched_by<'n>(&self, node: &'n Node) -> Option<&'n Expr> {
        let Kind::Read { buffer, index, .. } = &node.kind else { return None };
        (*buffer == self.old && !self.region.excludes(index)).then_some(index)
    }

    /// The first writer, and the reads that may come too late. `None` if there is one that is no group's.
    fn late_reads(&self, graph: &Graph) -> Option<(UnitId, Vec<LateReads>)> {
        let writers = &graph.buffers[self.new].writers;
        let first = graph.resolve(*writers.first()?);
        let write = graph.group(first)?.writes.iter().find(|write| write.buffer == self.new)?;
        let changes_nothing = copied_buffer(graph, self.new, &self.region.start) == Some(self.old);
        let scatter = writers.get(1).map(|&second| graph.resolve(second));
        let scatter = scatter.filter(|unit| changes_nothing && graph.units[first].successors.contains(unit));

        let mut late = Vec::new();
        for reader in self.old_readers(graph) {
            if if reader == first { changes_nothing } else { !graph.waits_for(reader, first) } {
                continue;
            }
            let group = graph.group(reader).filter(|group| !group.is_nest())?;
            let is_in_time = match reader {
                _ if reader == first => self.reads_in_time(group, write, None),
                _ if Some(reader) == scatter => self.reads_in_time_for_scatter(graph, group),
                _ => vec![false; group.nodes.len()],
            };
            let is_late = |&id: &NodeId| !is_in_time[id] && self.touched_by(&group.nodes[id]).is_some();
            let reads: Vec<NodeId> = (0..group.nodes.len()).filter(is_late).collect();
            late.extend((!reads.is_empty()).then_some((reader, reads)));
        }
        Some((first, late))
    }

    fn reads_in_time_for_scatter(&self, graph: &Graph, group: &Group) -> Vec<bool> {
        let in_time = match &group.writes[..] {
            [write] if !group.is_reduction() => {
                Region::of_distinct(group, write, &graph.sizes).map(|own| self.reads_in_time(group, write, Some(&own)))
            }
            _ => None,
        };
        in_time.unwrap_or_else(|| vec![false; group.nodes.len()])
    }

    /// For each node, whether it reads only the element that its own thread overwrites, or none of those `written`.
    fn reads_in_time(&self, group: &Group, write: &Write, written: Option<&Region>) -> Vec<bool> {
        // A row's one writer must also be its only reader.
        let shared_roots = group.writes.iter().filter(|write| !write.per_row).flat_map(Write::inputs);
        let reductions = group.nodes.iter().filter(|node| matches!(node.kind, Kind::Reduce { .. }));
        let read_by_whole_row = group.needed_by(shared_roots.chain(reductions.flat_map(Node::inputs)), |_| false);
        let is_in_time = |(id, node): (usize, &Node)| {
            let Kind::Read { index, .. } = &node.kind else { return true };
            let index = index - &self.region.start;
            // A bin is cleared before the rows that add to it are read.
            index == write.index && write.bins.is_none() && !(write.per_row && read_by_whole_row[id])
                || written.is_some_and(|written| written.excludes(&index))
        };
        group.nodes.iter().enumerate().map(is_in_time).collect()
    }
}

/// The buffer that `buffer` starts as a copy of, with each element taken from `offset` places further on.
pub(super) fn copied_buffer(graph: &Graph, buffer: BufferId, offset: &Expr) -> Option<BufferId> {
    let group = graph.group(graph.resolve(*graph.buffers[buffer].writers.first()?))?;
    let mut writes = group.writes.iter().filter(|write| write.buffer == buffer);
    let (write, None) = (writes.next()?, writes.next()) else { return None };
    let Kind::Read { buffer: source, index, guard } = &group.nodes[write.value].kind else { return None };
    (write.combine.is_none() && guard.is_empty() && *index == &write.index + offset).then_some(*source)
}

/// Makes every use of the buffer `from` a use of `to`, from `offset` on.
pub(super) fn move_buffer(graph: &mut Graph, from: BufferId, to: BufferId, offset: &Expr) {
    let buffer = &mut graph.buffers[from];
    buffer.origin = Origin::Part { whole: to, offset: offset.clone() };
    let users = [&buffer.writers[..], &buffer.readers].concat();
    for unit in graph.resolve_all(&users) {
        if let Work::Capture(home, _) = &mut graph.units[unit].work {
            *home = Home { buffer: to, offset: &home.offset + offset, ..home.clone() };
        }
        let Some(group) = graph.group(unit) else { continue };
        let mut moved = Group::new(group.parallel_axes(), group.reduced_axes());
        Copier::new(group, &group.positions()).copy_writes(&mut moved, &mut |moved: &mut Group, _, node: &Node| {
            let Kind::Read { index, guard, .. } = Some(&node.kind).filter(|_| node.buffer() == Some(from))? else {
                return None;
            };
            Some(moved.add(Kind::Read { buffer: to, index: index + offset, guard: guard.clone() }, &[], node.dtype))
        });
        for write in moved.writes.iter_mut().filter(|write| write.buffer == from) {
            (write.buffer, write.index) = (to, &write.index + offset);
        }
        // What remains of copying a scatter's base is nothing.
        let nodes = &moved.nodes;
        moved.writes.retain(|write| {
            let unchanged = Kind::Read { buffer: write.buffer, index: write.index.clone(), guard: Vec::new() };
            write.combine.is_some() || nodes[write.value].kind != unchanged
        });
        graph.set_group(unit, moved.pruned());
    }
}

/// A group that makes one read of another ahead of time. It lacks its write.
struct Staging {
    read: NodeId,
    group: Group,
    value: NodeId,
    /// The reader's axes that it keeps.
    axes: Vec<usize>,
}

impl Staging {
    /// `None` unless all that the read needs is there before `first` runs.
    fn of(graph: &Graph, unit: UnitId, read: NodeId, first: UnitId) -> Option<Self> {
        let reader = graph.group(unit)?;
        // An index out of range is then reported before anything is overwritten.
        let checks_read = |node: &Node| matches!(node.kind, Kind::Check(_)) && node.operands[0] == read;
        let checked = reader.nodes.iter().position(checks_read).unwrap_or(read);
        let moves_with = reader.axes_of_nodes()[checked];
        let is_kept = |&axis: &usize| moves_with >> axis & 1 == 1 || !(&reader.axes[axis] - 1).is_non_negative();
        let axes: Vec<usize> = (0..reader.axes.len()).filter(is_kept).collect();
        let mut group = Group::new(&axes.iter().map(|&axis| reader.axes[axis].clone()).collect::<Vec<_>>(), &[]);
        let mut positions = vec![Expr::ZERO; reader.axes.len()];
        axes.iter().zip(group.positions()).for_each(|(&axis, position)| positions[axis] = position);
        let copies = Copier::new(reader, &positions).copy(&mut group, &[read, checked], &mut |_, _, _| None);

        let is_early =
            |&writer: &UnitId| graph.resolve(writer) != first && !graph.waits_for(graph.resolve(writer), first);
        let is_at_hand = |node: &Node| match node.kind {
            Kind::Bits(_) | Kind::Reduce { .. } | Kind::Scan(_) | Kind::Sort => false,
            Kind::Read { buffer, .. } => {
                node == &group.nodes[copies[0]] || graph.buffers[buffer].writers.iter().all(is_early)
            }
            _ => true,
        };
        group.nodes.iter().all(is_at_hand).then_some(())?;
        Some(Self { read, group, value: copies[1], axes })
    }
}

fn stage(graph: &mut Graph, unit: UnitId, stagings: Vec<Staging>) {
    let Work::Group(reader, device) = &graph.units[unit].work else { return };
    let (reader, device, location) = (reader.clone(), *device, graph.units[unit].location.clone());
    let (positions, mut staged) = (reader.positions(), Group::new(reader.parallel_axes(), reader.reduced_axes()));
    let mut copier = Copier::new(&reader, &positions);
    for Staging { read, mut group, value, axes } in stagings {
        let dtype = group.nodes[value].dtype;
        let ty = TensorType::new(dtype, group.axes.clone(), device).with_layout(Layout::contiguous(&group.axes));
        let home = graph.add_buffer(ty, Origin::Fresh);
        group.writes.push(Write::new(home.buffer, home.address(&group.positions()), value, false));
        let early = graph.add_group(group.normalized(&|size| graph.sizes.hint(size)), device, &location);
        graph.units[early].segment = graph.units[unit].segment;
        graph.add_edge(early, unit);
        graph.buffers[home.buffer].readers.push(unit);
        let index: Vec<Expr> = axes.iter().map(|&axis| positions[axis].clone()).collect();
        copier.copies[read] = Some(staged.read(home.buffer, home.address(&index), dtype));
    }
    copier.copy_writes(&mut staged, &mut |_, _, _| None);
    graph.set_group(unit, staged.pruned());
}
