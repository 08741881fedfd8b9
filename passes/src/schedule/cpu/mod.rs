//! The CPU's schedulers. A block is a piece of work for one thread, large enough to be worth handing out.

mod borders;
mod chains;
mod lanes;
mod look_ahead;
mod loops;
mod panels;
mod pointwise;
mod prefetch;
mod ragged;
mod reductions;
mod stretches;
pub(super) mod tandem;

use std::ops::Range;

use primfuse_dialects::{CpuTarget, Target};

pub(super) use self::chains::{with_lines_together, with_rows_together};
use self::lanes::{has_rows_in_lanes, lane_axes, row_lanes, table_axes, vector_lanes};
use self::panels::Panels;
use self::pointwise::{line_of, lines, tiles};
pub(super) use self::reductions::held_rows;
use self::reductions::{columns, row_as_line, rows};
use super::facts::Facts;
use super::job::Job;
use super::mapping::Mapping;
use super::split::{Chunks, Pieces, Scratch, split};

/// The elements of one chunk of a split row.
const ROW_CHUNK: i64 = 1 << 15;
/// Rows of up to this many elements stay in the cache between passes.
const MAX_CACHED_LENGTH: i64 = 1 << 17;
/// With this many rows, there is no need to split them to keep the threads busy.
const MANY_ROWS: i64 = 32;
/// The rows of one chunk of a split column.
const COLUMN_CHUNK: i64 = 256;

/// Whether a reduction's rows are too long or too scattered to stay in the cache, or too few to keep the threads busy.
pub(super) fn is_long(job: &Job, facts: &Facts) -> bool {
    let group = &job.group;
    if !group.is_reduction() || group.is_ordered() || job.bins().is_some() || Panels::find(job, facts).is_some() {
        return false;
    }
    if Pieces::find(job, facts).is_some() {
        return true;
    }
    let longest = if job.is_columnwise(facts) {
        2 * COLUMN_CHUNK
    } else if facts.at_most(&group.rows(), MANY_ROWS) {
        2 * ROW_CHUNK
    } else {
        8 * MAX_CACHED_LENGTH
    };
    !facts.at_most(&group.row_length(), longest)
}

/// The jobs that do the work of `job` in chunks, where that pays.
pub(super) fn split_up(job: &Job, facts: &Facts, scratch: &mut Scratch) -> Option<Vec<Job>> {
    is_long(job, facts).then(|| {
        if let Some(pieces) = Pieces::find(job, facts) {
            return pieces.split(job, COLUMN_CHUNK, facts, scratch);
        }
        let along = || Chunks::along(ragged::whole_lines(job, facts).unwrap_or(ROW_CHUNK.into()));
        split(job, if job.is_columnwise(facts) { Chunks::down(COLUMN_CHUNK) } else { along() }, facts, scratch)
    })
}

/// The axes that the lanes of `job` will run along.
pub(super) fn axes_of_lanes(job: &Job, facts: &Facts, cpu: &CpuTarget) -> Range<usize> {
    lane_axes(job, facts, vector_lanes(job, cpu))
}

/// The axes that its tables should run along.
pub(super) fn axes_of_tables(job: &Job, facts: &Facts, cpu: &CpuTarget) -> Range<usize> {
    table_axes(job, facts, vector_lanes(job, cpu))
}

/// The job in register tiles, if it is a product with a factor in panels.
pub(super) fn with_panel_tiles(job: &Job, facts: &Facts) -> Option<Job> {
    let Target::Cpu(cpu) = facts.target else { return None };
    Some(Panels::find(job, facts)?.tiled(job, facts, cpu))
}

/// The job in a spelling from which it follows that the parts of its lines are long, if their sizes are symbolic.
pub(super) fn with_long_parts(job: &Job, facts: &Facts) -> Option<Job> {
    let Target::Cpu(cpu) = facts.target else { return None };
    facts.symbols().next().filter(|_| facts.can_recompile)?;
    let lanes = vector_lanes(job, cpu);
    let line = match job.group.is_reduction() {
        true => row_as_line(job, row_lanes(job, facts, lanes)).filter(|_| !has_rows_in_lanes(job, facts, lanes))?,
        false => job.transposed_axis(facts).is_none().then(|| line_of(job, facts, lanes))?,
    };
    line.with_long_parts(job, facts)
}

pub(super) fn map(job: &Job, facts: &Facts, cpu: &CpuTarget) -> Mapping {
    if let Some(mapping) = Panels::find(job, facts).and_then(|panels| panels.map(job, facts)) {
        return mapping;
    }
    let lanes = vector_lanes(job, cpu);
    if job.group.is_reduction() {
        if has_rows_in_lanes(job, facts, lanes) {
            columns(job, facts, lanes)
        } else {
            rows(job, facts, row_lanes(job, facts, lanes))
        }
    } else {
        job.transposed_axis(facts)
            .and_then(|across| tiles(job, facts, lanes, across))
            .unwrap_or_else(|| lines(job, facts, lanes))
    }
}
