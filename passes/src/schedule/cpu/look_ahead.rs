//! The accesses that no one distance in memory foretells, so that a kernel works out where a later point will make them.
//!
//! They are gathers and scatters, strided and masked reads, and the many short streams of a tile. The hardware follows
//! these badly, and a kernel that waits for them takes several times as long.

use primfuse_dialects::{Atom, Expr, VarKind};

use super::prefetch::{STREAM_DISTANCE, shifted};
use crate::group::Access;
use crate::schedule::facts::{Facts, magnitude};
use crate::schedule::job::Job;
use crate::schedule::mapping::{CACHE_LINE_BYTES, LookAhead, Prefetch};

/// Smaller tensors are likely to be in the last cache, where the requests cost more than they save.
const MIN_BYTES: i64 = 4 << 20;
/// No point asks for the first ones of an axis, so the axis must be this many times as long as the distance.
const MIN_DISTANCES: i64 = 8;
/// Each takes instructions at every point.
const MAX_STREAMS: usize = 16;
/// The hardware follows so many lines of a tile by itself.
const FEW_LINES: i64 = 4;
const TILE_DISTANCE_BYTES: i64 = 256;

/// For a walk through the axes in order: the large accesses that the `streams` do not cover.
pub(super) fn later_points(job: &Job, facts: &Facts, streams: &[Prefetch]) -> Vec<LookAhead> {
    let Some((axis, distance)) = way_ahead(job, facts).filter(|_| !job.group.has_dots()) else { return Vec::new() };
    // Asking for the places of a tile's stores gains nothing.
    let is_wanted = |access: &Access| {
        access.strides[axis] != 0 && (!access.is_write || access.needs_data()) && job.can_foresee(&access.index)
    };
    let accesses = Vec::from_iter(large_accesses(job, facts).into_iter().filter(is_wanted));
    let leading = leading(job, &accesses, axis);
    let is_covered = |access: &Access| {
        let is_alone = leading.iter().filter(|other| other.buffer == access.buffer).count() == 1;
        is_alone && streams.iter().any(|stream| stream.buffer == access.buffer)
    };
    let wanted = leading.iter().filter(|access| !is_covered(access)).take(MAX_STREAMS);
    wanted.map(|access| look(access, axis, distance)).collect()
}

/// For tiles over the last axis and the one `across` it: the accesses whose lines lie apart. A long line is followed, and
/// from a short one the look goes to the next planes.
pub(super) fn later_tiles(job: &Job, facts: &Facts, across: usize) -> Vec<LookAhead> {
    let (along, extent) = (job.group.axes.len() - 1, |axis: usize| facts.hint(&job.group.axes[axis]));
    let next_plane = (0..along).rfind(|&axis| axis != across);
    let ahead = |access: &Access| {
        let step = |axis: usize| access.strides[axis].saturating_mul(access.dtype.size() as i64);
        let [line, other] = if step(across) < step(along) { [across, along] } else { [along, across] };
        let line_bytes = step(line).saturating_mul(extent(line));
        (line_bytes > 0 && step(other) > line_bytes && extent(other) > FEW_LINES && !access.needs_data())
            .then_some(())?;
        let axis = if line_bytes > 2 * TILE_DISTANCE_BYTES { line } else { next_plane.filter(|&own| step(own) > 0)? };
        Some(look(access, axis, (TILE_DISTANCE_BYTES - 1) / step(axis) + 1))
    };
    large_accesses(job, facts).iter().filter_map(ahead).take(MAX_STREAMS).collect()
}

fn look(access: &Access, axis: usize, distance: i64) -> LookAhead {
    LookAhead { pass: 0, buffer: access.buffer, index: access.index.clone(), axis, distance }
}

/// Those of the buffers that are large, and of which much is touched.
fn large_accesses(job: &Job, facts: &Facts) -> Vec<Access> {
    let all = job.main_accesses(facts);
    let is_large = |access: &&Access| {
        let alike = all.iter().filter(|other| other.buffer == access.buffer);
        let touched = alike.fold(0, |bytes, other| other.bytes.saturating_add(bytes)).saturating_mul(facts.copies());
        let reach = facts.hint(&magnitude(&access.index)).saturating_mul(access.dtype.size() as i64);
        touched.min(reach) >= MIN_BYTES && !facts.on_chip.contains(&access.buffer)
    };
    all.iter().filter(is_large).cloned().collect()
}

/// The innermost axis that has room for the look ahead, and the distance along it.
fn way_ahead(job: &Job, facts: &Facts) -> Option<(usize, i64)> {
    let axes = &job.group.axes;
    let points_from = |axis: usize| facts.hint(&Expr::product(&axes[axis..])).max(1);
    let axis = (0..axes.len()).rfind(|&axis| points_from(axis) >= MIN_DISTANCES * STREAM_DISTANCE)?;
    Some((axis, (STREAM_DISTANCE - 1) / points_from(axis + 1) + 1))
}

/// One access for each stream through memory: of a window's taps, those that come to a cache line first, as the walk
/// goes along the axes from `outermost` on.
fn leading<'a>(job: &Job, accesses: &'a [Access], outermost: usize) -> Vec<&'a Access> {
    let group = &job.group;
    let (moves, reads, last) = (group.axes_of_nodes(), group.nodes_that_read(), group.axes.len() - 1);
    // The places along a line that come from positions, as a resizing's do, lie side by side.
    let is_near = |atom: &Atom| matches!(atom, Atom::Var(var) if var.kind == VarKind::Data && !reads[var.id] && moves[var.id] >> last == 1);
    let roughly = |index: &Expr| index.substitute(&mut |atom| is_near(atom).then_some(Expr::ZERO));
    let meets = |access: &Access, index: &Expr, (other, own): &(&Access, Expr)| {
        let line = (CACHE_LINE_BYTES / access.dtype.size()) as i64;
        access.buffer == other.buffer && (index - own).as_const().is_some_and(|apart| apart.abs() < line)
    };
    let mut distinct: Vec<(&Access, Expr)> = Vec::new();
    for access in accesses {
        let index = roughly(&access.index);
        if !distinct.iter().any(|other| meets(access, &index, other)) {
            distinct.push((access, index));
        }
    }
    let follows = |(access, index): &(&Access, Expr)| {
        let mut later = (outermost..last).map(|axis| shifted(index, axis, 1));
        later.any(|later| distinct.iter().any(|other| other.1 != *index && meets(access, &later, other)))
    };
    distinct.iter().filter(|own| !follows(own)).map(|(access, _)| *access).collect()
}
