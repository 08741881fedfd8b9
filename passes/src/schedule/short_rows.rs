//! Rows so short that a GPU's thread should take several. Their reductions are written out, and what is left is pointwise.
//!
//! A row then is a record to the pointwise scheduler, which gives a thread as many as fill its vectors.

use std::slice::from_ref;

use super::facts::Facts;
use super::gpu::wins_a_trial;
use super::job::Job;
use crate::group::{Access, Kind, Node, SECTOR_BYTES};

const MAX_LENGTH: i64 = 8;
/// The guards of a joined or padded row fold away when it is written out, and otherwise keep its reads from being vectors.
const MAX_GUARDED_LENGTH: i64 = 16;
/// Up to this length, and twice the nodes, it may still pay.
const MAX_TRIED_LENGTH: i64 = 20;
const MAX_NODES: i64 = 640;
/// For each multiprocessor. With fewer, sharing a row between threads shortens the launch.
const MIN_ROWS: i64 = 1 << 11;

pub(super) fn with_rows_written_out(job: &Job, facts: &Facts) -> Option<Job> {
    let group = &job.group;
    (facts.is_gpu() && group.is_reduction() && !job.accumulates_in_memory() && job.remaining.is_none()).then_some(())?;
    let is_guarded = |node: &Node| matches!(&node.kind, Kind::Read { guard, .. } if !guard.is_empty());
    let longest = if group.nodes.iter().any(is_guarded) { MAX_GUARDED_LENGTH } else { MAX_LENGTH };
    let length = group.row_length().as_const().filter(|length| (1..=MAX_TRIED_LENGTH).contains(length))?;
    let nodes = group.nodes.len() as i64 * length;
    let is_sure = length <= longest && nodes <= MAX_NODES;
    let may_pay = is_sure || nodes <= 2 * MAX_NODES && job.is_worth_a_trial(facts);
    (may_pay && facts.hint(&group.rows()) >= MIN_ROWS * facts.multiprocessors() && !job.is_columnwise(facts))
        .then_some(())?;

    let flat = group.with_rows_written_out()?;
    // A detour orders the rows for the accesses that cross them, so a row must fill the sectors of the others.
    let fills_sectors = |access: &Access| length * access.dtype.size() as i64 >= SECTOR_BYTES / 2;
    Some(Job::new(flat.normalized(&|size| facts.hint(size)).coalesced()))
        .filter(|flat| flat.transposed_axis(facts).is_none() || !job.main_accesses(facts).iter().any(fills_sectors))
        .filter(|flat| is_sure || wins_a_trial(from_ref(flat), from_ref(job), facts))
}
