//! Register tiles for products without tensor cores: one row of the new group is a small tile of the old one's rows.
//!
//! The group is copied once for each place in the tile. Equal nodes are shared, so a weight is read and widened once for
//! all the rows that it multiplies, and any scheduler of reductions can take the result.

use primfuse_dialects::{DType, Expr, ScalarOp};

use super::facts::Facts;
use super::job::Job;
use crate::group::{Copier, Group, Kind, Node, NodeId, Product, fold_constants};

/// The sums that a thread keeps at once: half of the vector registers of a CPU with the fewest.
const MAX_SUMS: i64 = 8;
/// More rows of the wide factor at once would be more streams than memory serves well.
const MAX_WIDE_ROWS: i64 = 4;

pub(super) fn with_register_tiles(job: &Job, facts: &Facts) -> Option<Job> {
    let group = &job.group;
    let product = group.as_product(&|size| facts.hint(size))?;
    group.writes.iter().all(|write| write.combine.is_none()).then_some(())?;
    let (few, many) = (group.count(&product.few), group.count(&product.many));
    let (across_memory, in_pairs) = (job.is_columnwise(facts), has_pairs(group, &product));
    // Where lanes run across the weights' rows, each sum takes several vectors.
    let room = (MAX_SUMS / (product.dots.len() as i64 * if across_memory || in_pairs { 2 } else { 1 })).max(1) as u64;
    let rows = facts.hint(&few).max(1) as u64;
    // A CPU's core gets more from memory by two streams than by one, if they are too far apart to share a page.
    let in_halves = rows == 1 && !in_pairs;
    if in_halves && !(is_one_stream(job, &product, facts) && facts.divides(2, &many)) {
        return None;
    }
    // Equal tiles waste the least on repeats of the last row.
    let width = rows.div_ceil(rows.div_ceil(room)) as i64;
    let tallest = if in_halves {
        2
    } else if across_memory {
        1
    } else {
        MAX_WIDE_ROWS
    };
    let height = (room as i64 / width).clamp(1, tallest);

    // The tiles that share their weights follow each other, unless the lanes are to run across the weights.
    let mut axes = [group.count(&product.batch), many.ceil_div(height), few.ceil_div(width)];
    let (many_axis, few_axis) = if across_memory { (2, 1) } else { (1, 2) };
    axes.swap(1, many_axis);
    let kept: Vec<Expr> = axes.iter().filter(|extent| **extent != 1).cloned().collect();
    let mut tiled = Group::new(&kept, &group.reduced_axes()[..group.reduced_axes().len() - usize::from(in_pairs)]);
    let mut own = tiled.positions().into_iter();
    let tile = axes.map(|extent| if extent == 1 { Expr::ZERO } else { own.next().unwrap_or_default() });
    let along: Vec<Expr> = own.collect();
    for (down, across) in (0..height).flat_map(|down| (0..width).map(move |across| (down, across))) {
        // Past the end, a tile repeats its last row, and writes the same value to the same place.
        let wide =
            if in_halves { &tile[many_axis] + many.ceil_div(height) * down } else { &tile[many_axis] * height + down };
        let narrow = &tile[few_axis] * width + across;
        let row = product.place(group, &tile[0], &wide.minimum(&many - 1), &narrow.minimum(&few - 1));
        let positions = |last: &[Expr]| [&row, &along, last].concat();
        if in_pairs {
            add_in_pairs(group, &product, [Expr::ZERO, Expr::ONE].map(|last| positions(&[last])), &mut tiled);
        } else {
            Copier::new(group, &positions(&[])).copy_writes(&mut tiled, &mut |_, _, _| None);
        }
    }
    Some(Job::new(tiled.pruned()))
}

/// Whether a CPU reads one large matrix along its rows.
fn is_one_stream(job: &Job, product: &Product, facts: &Facts) -> bool {
    const MIN_BYTES: i64 = 256 << 10;
    let is_large = || job.main_accesses(facts).first().is_some_and(|access| access.bytes >= MIN_BYTES);
    !facts.is_gpu() && product.dots.len() == 1 && product.batch.is_empty() && !job.is_columnwise(facts) && is_large()
}

/// Whether the sums end in an axis of two, as where two weights share a byte. Lanes would have to choose between them.
fn has_pairs(group: &Group, product: &Product) -> bool {
    let timings = group.timings();
    matches!(group.reduced_axes(), [_, .., last] if *last == 2)
        && product.dots.iter().all(|dot| timings[dot.narrow].level == 0)
}

/// Adds the group's writes to `tiled`, with each sum as that of its first and its second elements.
fn add_in_pairs(group: &Group, product: &Product, positions: [Vec<Expr>; 2], tiled: &mut Group) {
    let dots: Vec<_> = product.dots.iter().map(|dot| dot.node).collect();
    let mut simplify =
        |tiled: &mut Group, old, node: &Node| fold_constants(tiled, old, node).or_else(|| widen_first(tiled, node));
    let [firsts, seconds] = positions.each_ref().map(|at| Copier::new(group, at).copy(tiled, &dots, &mut simplify));
    let mut copier = Copier::new(group, &positions[0]);
    for ((dot, first), second) in dots.into_iter().zip(firsts).zip(seconds) {
        copier.copies[dot] = Some(tiled.map(ScalarOp::Add, &[first, second]));
    }
    copier.copy_writes(tiled, &mut |_, _, _| None);
}

/// Takes a field out of a byte after widening the byte, not before, so that both fields share the widening.
fn widen_first(group: &mut Group, node: &Node) -> Option<NodeId> {
    let field = group.nodes[*node.operands.first()?].clone();
    let Kind::Map { op: op @ (ScalarOp::And | ScalarOp::Shr), .. } = field.kind else { return None };
    (node.is_map(ScalarOp::Convert) && field.dtype == DType::U8 && node.dtype.is_float()).then_some(())?;
    let operands = [field.operands[0], field.operands[1]].map(|operand| group.convert(operand, DType::I32));
    let wide = group.map(op, &operands);
    Some(group.convert(wide, node.dtype))
}
