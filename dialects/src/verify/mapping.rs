//! The rules of the map dialect. They make a mapping one that code can be written for. Whether it covers its domain,
//! and only once, is for the simulator to find.

use super::Signature;
use super::kernel::is_over;
use crate::{
    Atom, Counter, DType, Error, Expr, Function, GroupOp, KernelOp, MapOp, Op, OpKind, Result, Space, Type, ensure,
    limits,
};

const MAX_THREADS: usize = 1024;
const MAX_CLUSTER: usize = 16;
const WARP: usize = 32;
/// More elements than the memory of any block holds.
const MAX_CAPACITY: usize = 1 << 20;

pub(super) fn check_op(signature: &Signature, op: &MapOp, axes: &[Expr]) -> Result<()> {
    let is_tile = |lanes: &[usize]| matches!(lanes, &[outer, inner] if (1..=limits::LANES).contains(&outer.saturating_mul(inner)));
    let is_room = |capacity: &usize| (1..=MAX_CAPACITY).contains(capacity);
    let holds = match (op, &signature.operands[..]) {
        (MapOp::Grid { threads, row_cache, .. }, []) => {
            let is_block = *threads == 1 || threads.is_multiple_of(WARP) && (1..=MAX_THREADS).contains(threads);
            is_block && row_cache.is_none_or(|length| length <= MAX_CAPACITY)
        }
        (&MapOp::Team { size, stride, cluster }, []) => {
            size.is_power_of_two() && stride.is_power_of_two() && stride <= WARP && (1..=MAX_CLUSTER).contains(&cluster)
        }
        (MapOp::Row { lanes, .. } | MapOp::Point { lanes, .. } | MapOp::Partner { lanes, .. }, []) => is_tile(lanes),
        (&MapOp::Tiles { height, width, columns, sharing, pitch, .. }, []) => {
            let sides_fit = [height, width, columns, sharing].iter().all(|side| (1..=MAX_THREADS).contains(side));
            sides_fit && height.is_multiple_of(2) && pitch <= MAX_CAPACITY
        }
        (MapOp::Nest { rows, columns, .. }, []) => [rows, columns].iter().all(|side| (1..=MAX_THREADS).contains(side)),
        (MapOp::Sweep { .. } | MapOp::Result { .. }, []) => true,
        (MapOp::Span { capacity, .. }, [Type::Pointer(_, Space::Global)]) => is_room(capacity),
        (MapOp::Prefetch { index, .. }, [Type::Pointer(_, Space::Global)]) => is_over(index, axes, 0),
        (MapOp::LookAhead { index, axis, distance, .. }, [Type::Pointer(_, Space::Global), data @ ..]) => {
            let is_near = *axis < axes.len() && *distance <= MAX_CAPACITY;
            is_near && data.iter().all(|ty| **ty == Type::scalar(DType::I64)) && is_over(index, axes, data.len())
        }
        (MapOp::Stream { length, .. }, [Type::Pointer(dtype, Space::Global)]) => {
            KernelOp::is_range(length.saturating_mul(dtype.size()))
        }
        (MapOp::Hold { capacity }, reads) => {
            capacity <= &MAX_CAPACITY && reads.iter().all(|read| matches!(read, Type::Vector(_, 1)))
        }
        (MapOp::Detour { capacity }, pointers) => {
            is_room(capacity) && pointers.iter().all(|pointer| matches!(pointer, Type::Pointer(_, Space::Global)))
        }
        _ => false,
    };
    signature.require(holds && signature.results.is_empty(), "needs other operands or attributes")
}

/// Checks that the ops come in their order, and that each expression names only the counters that run around it.
pub(super) fn check_mapping(group: &Function, parallel: usize, reduced: usize) -> Result<()> {
    /// A staged factor has one axis for the batch, and one for its rows.
    const STAGED_AXES: usize = 2;
    let ops: Vec<(&MapOp, &Op)> = group
        .body
        .ops
        .iter()
        .filter_map(|op| if let OpKind::Map(own) = &op.kind { Some((&**own, op)) } else { None })
        .collect();
    let has_tiles = ops.iter().any(|(own, _)| matches!(own, MapOp::Tiles { .. }));
    let second_grid = (1..ops.len()).find(|&at| has_tiles && matches!(ops[at].0, MapOp::Grid { .. }));
    let (own, staging) = ops.split_at(second_grid.unwrap_or(ops.len()));
    check_ops(group, own, [if reduced == 0 || has_tiles { 0 } else { parallel }, parallel, reduced])?;
    if staging.is_empty() { Ok(()) } else { check_ops(group, staging, [STAGED_AXES, STAGED_AXES, reduced]) }
}

fn check_ops(group: &Function, ops: &[(&MapOp, &Op)], [row_axes, parallel, reduced]: [usize; 3]) -> Result<()> {
    use Counter::*;
    let mut ops = ops.iter().copied();
    let (
        Some((MapOp::Grid { blocks, threads, row_trips, bin, .. }, grid)),
        Some((MapOp::Team { size, stride, .. }, team)),
        Some((MapOp::Row { axes, lanes: row_lanes, mask }, row)),
    ) = (ops.next(), ops.next(), ops.next())
    else {
        return Err(Error::invalid("a mapping starts with `map.grid`, `map.team` and `map.row`"));
    };
    let in_row =
        |more: &[Counter]| [&[Block, Thread][..], row_trips.as_ref().map_or(&[][..], |_| &[Row]), more].concat();
    let points_are_vectors = |lanes: &[usize]| {
        let count: usize = lanes.iter().fold(1, |count, &side| count.saturating_mul(side));
        reduced == 0 || count.is_power_of_two() && (row_lanes == &[1, 1] || lanes == row_lanes)
    };

    let check_grid = || {
        only_names([blocks], &[])?;
        only_names(row_trips.iter().chain(bin), &[Block, Thread])
    };
    check_grid().map_err(|error| error.at(&grid.location))?;
    let check_team = || -> Result<()> {
        ensure!(threads.is_multiple_of(size.saturating_mul(*stride)), "a block holds whole teams");
        Ok(())
    };
    check_team().map_err(|error| error.at(&team.location))?;
    let check_row = || {
        ensure!(axes.len() == row_axes, "this group's row has {row_axes} axes");
        only_names(axes.iter().chain(mask), &in_row(&[OuterLane, Lane]))
    };
    check_row().map_err(|error| error.at(&row.location))?;

    let definitions = group.definitions();
    let mut looped = None;
    for (own, op) in ops {
        let mut check = || match own {
            MapOp::Sweep { trips } => {
                looped = Some(trips.is_some());
                only_names(trips, &in_row(&[]))
            }
            MapOp::Point { axes, lanes, mask, held_at } | MapOp::Partner { axes, lanes, mask, held_at } => {
                ensure!(looped.is_some(), "a point belongs to a `map.sweep`");
                ensure!(axes.len() == parallel + reduced, "this group's points have {} axes", parallel + reduced);
                ensure!(points_are_vectors(lanes), "a reduction's lanes are a power of two, or else those of its row");
                let counters = if looped == Some(true) { &[Trip, OuterLane, Lane][..] } else { &[OuterLane, Lane] };
                only_names(axes.iter().chain(mask).chain(held_at), &in_row(counters))
            }
            MapOp::Span { start, remaining, .. } => only_names([start, remaining], &[Block]),
            MapOp::Stream { share, end, .. } => only_names([share, end], &[Block]),
            MapOp::Result { axes, mask, held_at } => {
                only_names(axes.iter().chain(mask).chain([held_at]), &[Block, Thread])
            }
            MapOp::Prefetch { .. } | MapOp::LookAhead { .. } | MapOp::Tiles { .. } | MapOp::Nest { .. } => Ok(()),
            MapOp::Hold { .. } => {
                let is_read = |op: &Op| matches!(op.kind, OpKind::Group(GroupOp::Read { .. }));
                ensure!(
                    op.operands.iter().all(|held| definitions[held.index()].is_some_and(is_read)),
                    "only reads are held"
                );
                Ok(())
            }
            MapOp::Detour { .. } => Ok(()),
            MapOp::Grid { .. } | MapOp::Team { .. } | MapOp::Row { .. } => {
                Err(Error::invalid(format!("a mapping has one `{}`", op.kind.name())))
            }
        };
        check().map_err(|error| error.at(&op.location))?;
    }
    Ok(())
}

fn only_names<'e>(exprs: impl IntoIterator<Item = &'e Expr>, counters: &[Counter]) -> Result<()> {
    let is_foreign =
        |atom: &Atom| matches!(atom, Atom::Var(_)) && Counter::of(atom).is_none_or(|own| !counters.contains(&own));
    for expr in exprs {
        ensure!(!expr.contains(is_foreign), "{expr} names a variable that has no value here");
    }
    Ok(())
}
