//! Accesses that run across the short rows of a reduction, as the result of a norm does if it is then transposed.
//!
//! A block takes rows that are neighbours in those accesses, which make a [`Detour`] with threads side by side across them.
//! Long rows that are read once are cut into chunks that are short enough.

use primfuse_dialects::{Expr, Layout};

use super::{BLOCK, MAX_LANES, MAX_SPAN_BYTES, SECTOR_BYTES, ceil_div, useful_lanes};
use crate::group::{Access, BufferId, Group, Hint};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Detour, Lanes, Mapping, Point, Sweep, Team, below};
use crate::schedule::relay::is_relayed;
use crate::schedule::split::{Chunks, Scratch, split};

/// The longest row that is worth holding so.
const MAX_CROSSED_LENGTH: i64 = 1024;
/// The chunks of longer rows, of which a block holds enough in any dtype.
const CHUNK: i64 = 256;
/// The rows that give each access whole cache lines.
const ENOUGH_ROWS: i64 = 32;

/// Whether a GPU can serve both directions of a reduction's accesses.
pub(crate) fn serves_two_directions(group: &Group, hint: Hint) -> bool {
    Crossing::in_group(group, hint).is_some()
}

/// The jobs that do the work of a reduction whose long rows are crossed, if it takes one pass over them.
pub(in crate::schedule) fn in_crossed_chunks(job: &Job, facts: &Facts, scratch: &mut Scratch) -> Option<Vec<Job>> {
    let (group, passes) = (&job.group, job.passes());
    let is_one_pass = passes.iter().skip(1).all(|pass| pass.roots().is_empty());
    let is_plain = is_one_pass && !group.is_ordered() && !group.has_dots() && job.bins().is_none();
    (facts.is_gpu() && is_plain && is_relayed(job, facts) && !job.is_columnwise(facts)).then_some(())?;
    // Windows would read each tile several times, and a chunk across lines would divide at every element.
    let is_repeated = |access: &Access| access.inner_axis() < Some(group.parallel) && access.strides.contains(&0);
    let moves_along_rows = |access: &&Access| access.strides[group.parallel..].iter().any(|&stride| stride != 0);
    let line = group.reduced_axes().last()?;
    (!job.main_accesses(facts).iter().filter(moves_along_rows).any(is_repeated)).then_some(())?;
    let mut whole_vectors = (CHUNK / 2..=CHUNK).rev().step_by(MAX_LANES as usize);
    let length = whole_vectors.find(|&length| line.is_multiple_of(&length.into()));
    let whole_line = line.as_const().filter(|&line| line >= CHUNK / 4);
    let length = length.or(if group.reduced_axes().len() == 1 { Some(CHUNK) } else { whole_line })?;
    let mut own = scratch.clone();
    let jobs = split(job, Chunks::along(length), facts, &mut own);
    (!facts.at_most(&group.row_length(), CHUNK) && Crossing::find(&jobs[0], facts).is_some()).then(|| {
        *scratch = own;
        jobs
    })
}

pub(super) struct Crossing {
    accesses: Vec<Access>,
    pub buffers: Vec<BufferId>,
    /// The parallel axes as those accesses have them, outermost first.
    order: Vec<usize>,
    length: i64,
    /// How many rows fit in shared memory: a power of two.
    most_rows: i64,
}

impl Crossing {
    pub fn find(job: &Job, facts: &Facts) -> Option<Self> {
        Self::in_group(&job.group, &|size| facts.hint(size))
    }

    fn in_group(group: &Group, hint: Hint) -> Option<Self> {
        let length = group.row_length().as_const().filter(|length| (1..=MAX_CROSSED_LENGTH).contains(length))?;
        let crosses = |access: &Access| {
            let (across, along) = access.strides.split_at(group.parallel);
            across.contains(&1) && along.iter().all(|&stride| stride * access.dtype.size() as i64 >= SECTOR_BYTES)
        };
        let accesses: Vec<Access> = group.main_accesses(hint).into_iter().filter(crosses).collect();
        let is_plain =
            || group.writes.iter().all(|write| write.bins.is_none()) && !group.has_dots() && !group.is_columnwise(hint);
        let largest = accesses.first().filter(|_| is_plain())?;
        let (buffers, bytes) = group.detoured(accesses.iter().map(|access| access.buffer))?;
        let most_rows = 1 << (MAX_SPAN_BYTES / (bytes * length) - 1).max(1).ilog2();
        (most_rows * accesses[0].dtype.size() as i64 >= SECTOR_BYTES).then_some(())?;
        let mut order = Vec::from_iter(0..group.parallel);
        order.sort_by_key(|&axis| std::cmp::Reverse(largest.outwardness(axis)));
        Some(Self { accesses, buffers, order, length, most_rows })
    }

    /// The team and the threads of a block, for rows that would have `team` to themselves.
    pub fn block(&self, team: Team) -> (Team, i64) {
        let rows = (BLOCK / team.size).max(ENOUGH_ROWS).min(self.most_rows);
        let size = team.size.min(2 * BLOCK / rows).max(BLOCK / 2 / rows).max(1);
        (Team { size, ..Team::ALONE }, size * rows)
    }

    /// The position of the row with this `number`.
    pub fn row(&self, job: &Job, number: &Expr) -> Vec<Expr> {
        job.group.row_at(&[(&self.order, number)])
    }

    /// `mapping`, whose teams take consecutive rows, with the detour.
    pub fn detour(&self, job: &Job, facts: &Facts, mut mapping: Mapping) -> Mapping {
        let (group, threads) = (&job.group, mapping.threads as i64);
        let (rows, thread) = (threads / mapping.team.size, Counter::Thread.up_to(threads));
        // An odd distance puts the elements of a row in different banks.
        let held_at = |row: &Expr, position: &Expr| position * (rows + 1) + row;
        let strides = Layout::contiguous(group.reduced_axes()).strides;
        for point in mapping.sweeps.iter_mut().flat_map(|sweep| &mut sweep.points) {
            let position = Expr::dot(&point.axes[group.parallel..], &strides).recombined();
            point.held_at = held_at(&thread.floor_div(mapping.team.size), &position);
        }

        let partner = |number: &Expr, lanes: i64| {
            let (own, position) =
                (number.modulo(rows / lanes) * lanes + Counter::Lane.up_to(lanes), number.floor_div(rows / lanes));
            let row = Counter::Block.up_to(&mapping.blocks) * rows + &own;
            let end = job.length_of(&Point::new(self.row(job, &row), Lanes::line(lanes), []));
            let mask = [below(&row, &group.rows()), below(&position, &end)];
            let axes = [self.row(job, &row), position.unflatten(group.reduced_axes())].concat();
            Point { held_at: held_at(&own, &position), ..Point::new(axes, Lanes::line(lanes), mask) }
        };
        let lanes = useful_lanes(&self.accesses, facts, rows.min(MAX_LANES), |lanes| partner(&thread, lanes));
        let steps = 0..ceil_div(rows / lanes * self.length, threads);
        let partners = steps.map(|step| partner(&(&thread + step * threads), lanes)).collect();
        mapping.sweeps.push(Sweep { partners, ..Sweep::once(Vec::new()) });
        Mapping {
            detour: Some(Detour { buffers: self.buffers.clone(), capacity: (rows + 1) * self.length }),
            ..mapping
        }
    }
}
