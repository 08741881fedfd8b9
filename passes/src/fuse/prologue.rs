//! Moves the work that makes a product's narrow factor, such as a norm or a softmax, into the product's kernel.
//!
//! Every block then does that work again, so this pays only while all the repeats take less time than a launch.

use primfuse_dialects::{Atom, Expr, Target, Targets};

use super::graph::{Graph, UnitId, Work};
use super::private::{private_readers, row_major, writer_of};
use crate::group::{Copier, Group, Hint, Kind, Node};
use crate::schedule::{MAX_STAGED_ELEMENTS, MAX_STAGED_ROWS, TILE_ROWS, blocks_a_matrix, staged_rows};

/// The elements that a multiprocessor works through in the time that a short kernel takes.
const REPEATS_A_MULTIPROCESSOR: i64 = 16 << 10;

pub(super) fn inline_prologues(graph: &mut Graph, targets: &Targets) {
    for producer in 0..graph.units.len() {
        if let Some(consumers) = inlined(graph, targets, producer) {
            graph.dissolve(producer, consumers);
        }
    }
}

/// Each reader of the producer's results with that work inside it, if all of them can take it.
fn inlined(graph: &mut Graph, targets: &Targets, producer: UnitId) -> Option<Vec<(UnitId, Group)>> {
    let Work::Group(group, device) = &graph.units[producer].work else { return None };
    let Target::Gpu(gpu) = targets.of(*device) else { return None };
    let readers = private_readers(graph, producer).filter(|_| gpu.has_ampere_instructions())?;
    let is_product = |&reader: &UnitId| graph.group(reader).is_some_and(Group::has_dots);
    if !readers.iter().all(is_product) || group.has_dots() || group.is_ordered() {
        return None;
    }

    let hint = |size: &Expr| graph.sizes.hint(size);
    // The work has to be done once in any case.
    let (mut consumers, mut limits, mut repeats) = (Vec::new(), Vec::new(), -hint(&Expr::product(&group.axes)));
    for reader in readers {
        let consumer = graph.group(reader)?;
        let before = consumer.as_product(&hint).filter(|product| product.dtype.is_half())?;
        let joined = substitute(group, consumer, &hint)?;
        let after = joined.as_product(&hint).filter(|after| after.many == before.many && after.few == before.few)?;
        let (rows, many) = (joined.count(&after.few), joined.count(&after.many));
        let (most_rows, factors) = (staged_rows(&rows, hint(&rows)), after.narrow_factors().len() as i64);
        (hint(&many) >= TILE_ROWS / 2 && most_rows <= MAX_STAGED_ROWS).then_some(())?;
        let elements = hint(&(&rows * joined.row_length() * joined.count(&after.batch) * factors));
        repeats = repeats.saturating_add(elements.saturating_mul(blocks_a_matrix(&joined, &after, &hint, gpu)));
        limits.extend([(rows, most_rows), (joined.row_length(), MAX_STAGED_ELEMENTS / (most_rows * factors))]);
        consumers.push((reader, joined));
    }
    let pays = repeats <= REPEATS_A_MULTIPROCESSOR * gpu.multiprocessors as i64;
    let fits = pays && limits.iter().all(|(size, limit)| hint(size) <= *limit);
    (fits && limits.iter().all(|(size, limit)| graph.sizes.at_most(size, &(*limit).into()))).then_some(consumers)
}

/// The consumer, computing what it would have read of the producer's results.
fn substitute(producer: &Group, consumer: &Group, hint: Hint) -> Option<Group> {
    let mut joined = Group::new(consumer.parallel_axes(), consumer.reduced_axes());
    let mut failed = false;
    Copier::new(consumer, &consumer.positions()).copy_writes(&mut joined, &mut |joined: &mut Group, _, node: &Node| {
        let Kind::Read { buffer, index, guard } = &node.kind else { return None };
        let mut writes = producer.writes.iter().filter(|write| write.buffer == *buffer);
        let write = writes.next()?;
        let is_plain = guard.is_empty() && !write.per_row && writes.next().is_none();
        let positions =
            writer_of(producer, write, index, hint).filter(|at| is_plain && keeps_rows(producer, at, consumer));
        failed |= positions.is_none();
        Some(Copier::new(producer, &positions?).copy(joined, &[write.value], &mut |_, _, _| None)[0])
    });
    (!failed).then_some(joined)
}

/// Whether the producer's reductions, at these `positions` over the consumer's axes, run along the consumer's own rows.
fn keeps_rows(producer: &Group, positions: &[Expr], consumer: &Group) -> bool {
    let is_reduced = |atom: &Atom| matches!(atom, Atom::Var(var) if var.id >= consumer.parallel);
    let ((rows, along), own) = (positions.split_at(producer.parallel), consumer.positions());
    !producer.is_reduction()
        || producer.row_length() == consumer.row_length()
            && rows.iter().all(|row| !row.contains(is_reduced))
            && row_major(along, producer.reduced_axes())
                == row_major(&own[consumer.parallel..], consumer.reduced_axes())
}
