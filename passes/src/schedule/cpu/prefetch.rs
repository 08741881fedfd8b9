//! What a CPU kernel asks for ahead of time.
//!
//! The hardware follows a few consecutive streams within a page. It cannot foresee a walk down columns, and it idles
//! while a pass works on a row that is in the cache already. The accesses that these requests leave out are for
//! [`look_ahead`](super::look_ahead).

use primfuse_dialects::{Atom, Expr, VarKind};

use crate::group::{Access, Kind, NodeId};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::{CACHE_LINE_BYTES, Prefetch};

/// Smaller tensors are likely to be in the cache.
const MIN_BYTES: i64 = 1 << 20;
/// Enough to cover the latency of memory at one core's bandwidth. Narrower elements than `f32` go as many bytes ahead.
pub(super) const STREAM_DISTANCE: i64 = 512;
/// Narrow weights go by as many bytes a second as wide ones, so their distance is in bytes.
const WEIGHTS_DISTANCE_BYTES: i64 = 8192;
const COLUMN_DISTANCE: i64 = 8;
const TRANSPOSED_DISTANCE_BYTES: i64 = 128;

/// One large access for each buffer, or for each row of a product's tile, where its addresses do not depend on data.
fn large_accesses(job: &Job, facts: &Facts) -> Vec<Access> {
    let mut accesses = job.main_accesses(facts);
    // Each row of a product's tile has only its share of the weights.
    let fewest = if job.group.has_dots() { MIN_BYTES / 2 } else { MIN_BYTES };
    accesses.retain(|access| {
        access.bytes * facts.copies() >= fewest && !access.needs_data() && !facts.on_chip.contains(&access.buffer)
    });
    accesses.sort_by_key(|access| (access.buffer, access.is_write));
    accesses.dedup_by(|next, kept| next.buffer == kept.buffer && (next.index == kept.index || !job.group.has_dots()));
    accesses
}

/// What `access` touches `distance` further along `axis`.
fn ahead(access: &Access, pass: usize, axis: usize, distance: i64) -> Prefetch {
    Prefetch { pass, buffer: access.buffer, index: shifted(&access.index, axis, distance) }
}

pub(super) fn shifted(index: &Expr, axis: usize, distance: i64) -> Expr {
    index.substitute(&mut |atom| {
        let is_axis = matches!(atom, Atom::Var(var) if var.kind == VarKind::Axis && var.id == axis);
        is_axis.then(|| Expr::from(atom.clone()) + distance)
    })
}

/// For a walk down columns, whose first pass jumps through memory.
pub(super) fn columns(job: &Job, facts: &Facts) -> Vec<Prefetch> {
    let down = job.group.axes.len() - 1;
    let moving = large_accesses(job, facts).into_iter().filter(|access| access.strides[down] != 0);
    // A strip that starts within a cache line ends in one more, and the strip before it has fetched its first.
    let to_line_ends = |access: Access| {
        let own = ahead(&access, 0, down, COLUMN_DISTANCE);
        Prefetch { index: own.index + (CACHE_LINE_BYTES / access.dtype.size()) as i64 - 1, ..own }
    };
    moving.map(to_line_ends).collect()
}

/// For tiles of `height` along the axis `across`: the next row of tiles, or for a transposed access, the next lines.
pub(super) fn tiles(job: &Job, facts: &Facts, across: usize, height: i64) -> Vec<Prefetch> {
    let distance = |access: &Access| match access.strides[across] {
        1 => TRANSPOSED_DISTANCE_BYTES / access.dtype.size() as i64,
        _ => height,
    };
    let moving = large_accesses(job, facts).into_iter().filter(|access| access.strides[across] != 0);
    moving.map(|access| ahead(&access, 0, across, distance(&access))).collect()
}

/// For a walk along the last axis. Past the end of a line it must find the next one, or else seldom get there.
pub(super) fn streams(job: &Job, facts: &Facts) -> Vec<Prefetch> {
    let Some(last) = job.group.axes.len().checked_sub(1) else { return Vec::new() };
    let length = facts.hint(&job.group.axes[last]);
    let is_long = length >= 8 * STREAM_DISTANCE;
    let is_stream = |access: &Access| {
        let goes_on = is_long || access.strides[..last].last() == Some(&length);
        access.strides[last] == 1 && goes_on
    };
    let streams = large_accesses(job, facts).into_iter().filter(is_stream);
    let distance = |access: &Access| match job.group.has_dots() {
        true => WEIGHTS_DISTANCE_BYTES / access.dtype.size() as i64,
        false => STREAM_DISTANCE * 4 / access.dtype.size().min(4) as i64,
    };
    // Beyond a line that is walked backwards, as in a scan's gradient, lies the line before it.
    let turns_back =
        |access: &Access| !is_long && ((access.backwards >> last) ^ (access.backwards >> (last - 1))) & 1 == 1;
    let prefetch = |access: Access| match turns_back(&access) {
        true => ahead(&access, 0, last - 1, distance(&access) / length.max(1) + 1),
        false => ahead(&access, 0, last, distance(&access)),
    };
    streams.map(prefetch).collect()
}

/// For a row of short lines that lie far apart, as a channel of a batch of small images is: a later line, in each pass.
pub(super) fn lines(job: &Job, facts: &Facts, passes: usize) -> Vec<Prefetch> {
    let [.., _, line] = job.group.reduced_axes() else { return Vec::new() };
    let (last, length) = (job.group.axes.len() - 1, facts.hint(line).max(1));
    let jumps =
        |access: &Access| access.strides[last] == 1 && access.strides[last - 1] > length && length < STREAM_DISTANCE;
    let (accesses, distance) = (large_accesses(job, facts), (STREAM_DISTANCE / length).min(COLUMN_DISTANCE));
    let in_passes = |access| (0..passes).map(move |pass| ahead(access, pass, last - 1, distance));
    accesses.iter().filter(|access| jumps(access)).flat_map(in_passes).collect()
}

/// For reductions along memory: the costliest pass over a cached row fetches the next row, and the place of its own
/// results if a later pass writes them.
pub(super) fn rows(job: &Job, facts: &Facts) -> Vec<Prefetch> {
    let group = &job.group;
    let cost = |&id: &NodeId| if let Kind::Map { op, .. } = group.nodes[id].kind { op.cost() } else { 1 };
    let passes = job.nodes_by_pass().into_iter().enumerate().skip(1).filter(|(_, nodes)| !nodes.is_empty());
    let Some((pass, _)) = passes.max_by_key(|(_, nodes)| nodes.iter().map(cost).sum::<u32>()) else {
        return streams(job, facts);
    };
    let next_row = job.bins().map_or(group.parallel.checked_sub(1), |bins| bins.summed_axes.last().copied());
    let Some(next_row) = next_row else { return Vec::new() };
    let writes_later = job.passes()[pass + 1..].iter().any(|later| !later.writes.is_empty());
    let is_wanted = |access: &Access| {
        access.strides.last() == Some(&1) && access.strides[next_row] != 0 && (!access.is_write || writes_later)
    };
    let wanted = large_accesses(job, facts).into_iter().filter(is_wanted);
    wanted.map(|access| ahead(&access, pass, next_row, i64::from(!access.is_write))).collect()
}
