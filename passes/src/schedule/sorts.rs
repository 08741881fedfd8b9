//! Mappings for groups that sort. A row stays in registers: those of a part of a warp, or of a CPU's thread.

use primfuse_dialects::{Expr, Result, Target, ensure, limits};

use super::cpu;
use super::facts::Facts;
use super::gpu::{MAX_SPAN_BYTES, SMALL_BLOCK, WARP, ceil_div, next_power_of_two};
use super::job::Job;
use super::mapping::{Counter, Lanes, Mapping, Point, Span, Sweep, Team, below};

/// The lanes' bits of a place take part in the most steps, and need no shuffle.
const LANES: i64 = 4;
/// The keys of a GPU's thread, along memory and across it. More leave fewer steps to shuffles, but take longer to compile.
const KEYS_A_THREAD: [i64; 2] = [16, 32];

pub(super) fn map(job: &Job, facts: &Facts) -> Result<Mapping> {
    let length = job.group.row_length();
    ensure!(facts.at_most(&length, limits::SORTED), "a sort takes rows of up to {} elements", limits::SORTED);
    let longest = facts.bound(&length).max(1);
    Ok(match facts.target {
        Target::Cpu(cpu) => cpu::held_rows(job, facts, cpu, longest),
        Target::Gpu(_) if job.is_columnwise(facts) => columns(job, longest),
        Target::Gpu(_) => rows(job, facts, longest),
    })
}

/// Whether the emitter can sort under `mapping`, which a user may have written.
pub(super) fn holds_rows(mapping: &Mapping) -> bool {
    let (Team { size, stride, cluster }, row_lanes) = (mapping.team, mapping.row.lanes.count());
    let [Sweep { trips: None, points, .. }] = &mapping.sweeps[..] else { return false };
    let Some(lanes) = points.first().map(|point| point.lanes.count()) else { return false };
    points.iter().all(|point| point.lanes.count() == lanes)
        && (lanes == row_lanes || row_lanes == 1 && lanes.is_power_of_two())
        && (stride == 1 || points.len().is_power_of_two())
        && size * stride <= WARP
        && cluster == 1
}

fn rows(job: &Job, facts: &Facts, longest: i64) -> Mapping {
    let (group, length, places) = (&job.group, job.group.row_length(), next_power_of_two(longest));
    let has_few_rows = facts.total(&group.rows()) * places < KEYS_A_THREAD[0] * SMALL_BLOCK * facts.multiprocessors();
    // Two threads fill a sector.
    let size = (places / if has_few_rows { LANES } else { KEYS_A_THREAD[0] }).clamp(2, WARP);
    let (teams, thread) = (SMALL_BLOCK / size, Counter::Thread.up_to(SMALL_BLOCK));
    let blocks = group.rows().ceil_div(teams);
    let first_row = Counter::Block.up_to(&blocks) * teams;
    let row = numbered_row(job, &(&first_row + thread.floor_div(size)));
    let point = |turn: i64| {
        let position = (thread.modulo(size) + turn * size) * LANES + Counter::Lane.up_to(LANES);
        Point::in_row(group, &row, &position, Lanes::line(LANES), [below(&position, &length)])
    };
    let sweeps = vec![Sweep::once((0..ceil_div(longest, size * LANES)).map(point).collect())];

    // The lanes of unaligned rows are accesses of their own, which only shared memory serves well.
    let is_unaligned = length == longest && longest % LANES != 0;
    let spanned = if is_unaligned { job.dense_buffers(facts, MAX_SPAN_BYTES / (teams * longest)) } else { Vec::new() };
    let span = |buffer| Span {
        buffer,
        start: &first_row * longest,
        capacity: teams * longest,
        remaining: (group.rows() - &first_row) * longest,
    };
    let (team, spans) = (Team { size, ..Team::ALONE }, spanned.into_iter().map(span).collect());
    Mapping { team, row, spans, ..Mapping::new(blocks, SMALL_BLOCK, sweeps) }
}

/// Neighbouring threads take neighbouring rows, and each member of a team one stretch of its own.
fn columns(job: &Job, longest: i64) -> Mapping {
    let (group, places) = (&job.group, next_power_of_two(longest));
    let size = (places / KEYS_A_THREAD[1]).clamp(1, WARP / 2);
    let (stride, thread) = (if size == 1 { 1 } else { WARP / size }, Counter::Thread.up_to(SMALL_BLOCK));
    let blocks = group.rows().ceil_div(SMALL_BLOCK / size);
    let in_block = thread.floor_div(size * stride) * stride + thread.modulo(stride);
    let row = numbered_row(job, &(Counter::Block.up_to(&blocks) * (SMALL_BLOCK / size) + in_block));
    let stretch = if size == 1 { longest } else { places / size };
    let point = |step: i64| {
        let position = thread.floor_div(stride).modulo(size) * stretch + step;
        Point::in_row(group, &row, &position, row.lanes, [below(&position, &group.row_length())])
    };
    let sweeps = vec![Sweep::once((0..stretch).map(point).collect())];
    Mapping { team: Team { size, stride, cluster: 1 }, row, ..Mapping::new(blocks, SMALL_BLOCK, sweeps) }
}

fn numbered_row(job: &Job, number: &Expr) -> Point {
    Point::new(number.unflatten(job.group.parallel_axes()), Lanes::line(1), [below(number, &job.group.rows())])
}
