//! Short lines that are made of costly parts, as a positional encoding's sines and cosines are.
//!
//! A block takes some whole lines, and has a loop for each part, in which only that part's formula remains. The results meet
//! in a span, and leave it in full vectors.

use primfuse_dialects::Expr;

use super::{BLOCK, MAX_SPAN_BYTES, ceil_div};
use crate::schedule::facts::Facts;
use crate::schedule::footprint::MAX_ACCESS_BYTES;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Lanes, Mapping, Point, Span, Sweep, below};
use crate::schedule::parts::costly_parts;

/// Those of a block: enough that the last trip of each loop matters little.
const POINTS: i64 = 16 * BLOCK;

pub(super) fn part_by_part(job: &Job, facts: &Facts) -> Option<Mapping> {
    let parts = costly_parts(job, facts).filter(|parts| parts.take_turns(job, facts))?;
    let (outer, inner) = job.group.axes.split_at(parts.axis);
    let (all_lines, length) = (Expr::product(outer), Expr::product(inner).as_const()?);
    // Each block's span then starts at a whole vector.
    let lines = ceil_div(POINTS / length, MAX_ACCESS_BYTES) * MAX_ACCESS_BYTES;
    let blocks = all_lines.ceil_div(lines);
    let first_line = Counter::Block.up_to(&blocks) * lines;

    let sweep = |ends: &[i64]| {
        let shape = [&[(ends[1] - ends[0]).into()], &inner[1..]].concat();
        let (length, points) = (Expr::product(&shape), Expr::product(&shape) * lines);
        let trips = points.ceil_div(BLOCK);
        let number = Counter::Trip.up_to(&trips) * BLOCK + Counter::Thread.up_to(BLOCK);
        let (line, mut within) = (&first_line + number.floor_div(&length), number.modulo(&length).unflatten(&shape));
        within[0] = &within[0] + ends[0];
        let mask = [below(&number, &points), below(&line, &all_lines)];
        Sweep::repeated(trips, vec![Point::new([line.unflatten(outer), within].concat(), Lanes::line(1), mask)])
    };
    let span = |buffer| Span {
        buffer,
        start: &first_line * length,
        capacity: lines * length,
        remaining: (&all_lines - &first_line) * length,
    };
    let mut written = job.dense_buffers(facts, MAX_SPAN_BYTES / (lines * length));
    written.retain(|buffer| job.group.writes.iter().any(|write| write.buffer == *buffer));
    // Each loop would fill in a little of the same sectors, long after the one before.
    job.main_accesses(facts).iter().all(|access| !access.is_write || written.contains(&access.buffer)).then_some(())?;
    let spans = written.into_iter().map(span);
    Some(Mapping { spans: spans.collect(), ..Mapping::new(blocks, BLOCK, parts.ends.windows(2).map(sweep).collect()) })
}
