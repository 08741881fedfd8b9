//! Short sums of products whose factors each ignore some axis, as a convolution of few channels is.
//!
//! A thread has lanes along the axis that only the weights follow, and a tile along one that only the data does. Each read
//! then serves a whole side, and arithmetic is what the kernel waits for. Neighbouring threads take neighbouring data.

use primfuse_dialects::{Expr, ScalarOp};

use super::MAX_LANES;
use crate::group::{Access, Group, Hint};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Lanes, Mapping, Point, Sweep, below};
use crate::schedule::neighbours::{even_side, tiled_with};

const MAX_TERMS: i64 = 256;
/// The sums of each lane, where memory takes about as long as they do, and from so many products on.
const SIDES: [i64; 2] = [4, 8];
const MANY_PRODUCTS: i64 = 48;
/// Larger tiles take LLVM too long.
const MAX_NODES: i64 = 640;
const THREADS: i64 = 128;
/// For each multiprocessor: the threads that a tile must leave, and the sums that are worth a thread each.
const MIN_THREADS: i64 = 512;
const MIN_SUMS: i64 = 256;

/// The parallel axes of a group of this kind.
pub(super) struct Axes {
    /// Those that the data follows, outermost first.
    of_data: Vec<usize>,
    /// The others, of which the lanes take the last.
    of_weights: Vec<usize>,
}

impl Axes {
    pub fn find(job: &Job, facts: &Facts) -> Option<Self> {
        let axes = Self::of(&job.group, &|size| facts.hint(size)).filter(|_| job.remaining.is_none())?;
        let sums = facts.total(&job.group.rows()).saturating_mul(job.state_size());
        (facts.is_gpu() && sums >= MIN_SUMS * facts.multiprocessors()).then_some(axes)
    }

    fn of(group: &Group, hint: Hint) -> Option<Self> {
        has_short_sums(group).then_some(())?;
        let mut factors = group.accesses(hint);
        factors.retain(|access| access.strides[group.parallel..].iter().any(|&stride| stride != 0));
        let data = factors.iter().max_by_key(|access| access.bytes).filter(|data| !data.needs_data())?;
        let (mut of_data, of_weights): (Vec<usize>, Vec<usize>) =
            (0..group.parallel).partition(|&axis| data.strides[axis] != 0);
        of_data.sort_by_key(|&axis| std::cmp::Reverse(data.strides[axis]));
        let is_a_factor =
            |access: &Access| access.buffer == data.buffer || of_data.iter().all(|&axis| access.strides[axis] == 0);
        let has_both = !of_data.is_empty() && !of_weights.is_empty();
        (has_both && factors.iter().all(is_a_factor)).then_some(Self { of_data, of_weights })
    }

    fn across(&self) -> usize {
        self.of_weights[self.of_weights.len() - 1]
    }
}

/// Whether `group` makes short sums of chains of products, and only writes what follows from them.
fn has_short_sums(group: &Group) -> bool {
    let is_a_chain = |sum: usize| group.nodes[group.nodes[sum].operands[0]].is_map(ScalarOp::Fma);
    group.reductions().all(is_a_chain)
        && group.has_only_plain_sums()
        && group.writes.iter().all(|write| write.per_row && write.combine.is_none())
        && group.row_length().as_const().is_some_and(|length| length <= MAX_TERMS)
}

/// Whether `group` is of this kind. Its writes may then run along the weights as well as along the data.
pub(crate) fn has_tiles_of_sums(group: &Group, hint: Hint) -> bool {
    Axes::of(group, hint).is_some()
}

pub(in crate::schedule) fn with_tiles_of_sums(job: &Job, facts: &Facts) -> Option<Job> {
    let (group, axes) = (&job.group, Axes::find(job, facts)?);
    let of_term = group.nodes.iter().filter(|node| node.is_map(ScalarOp::Fma)).count() as i64;
    let longest = SIDES[usize::from(of_term * facts.hint(&group.row_length()) >= MANY_PRODUCTS)];
    let most = (longest / job.state_size())
        .min(MAX_NODES / group.nodes.len() as i64)
        .min(facts.total(&group.rows()) / (MAX_LANES * MIN_THREADS * facts.multiprocessors()));
    let mut sides = vec![1; group.parallel];
    if let [.., down, _] = axes.of_data[..] {
        sides[down] = side(job, down, most, facts);
    }
    Some(Job::new(tiled_with(group, &sides, true, facts)))
}

/// The longest side along `axis`, up to `most`. An update in place must not visit a point twice.
fn side(job: &Job, axis: usize, most: i64, facts: &Facts) -> i64 {
    let extent = &job.group.axes[axis];
    if job.updates_in_place() {
        return (2..=most).rev().find(|&side| facts.always_divides(side, extent)).unwrap_or(1);
    }
    let is_long = || most > 1 && facts.at_least(extent, most);
    extent.as_const().map_or_else(|| if is_long() { most } else { 1 }, |extent| even_side(extent, most).max(1))
}

/// Each thread has whole sums, and takes one term of all of them in each trip.
pub(super) fn map(job: &Job, axes: &Axes, facts: &Facts) -> Mapping {
    let (group, across) = (&job.group, axes.across());
    let lanes = group.axes[across].alignment(MAX_LANES);
    // The threads that read the same data follow each other closely, so that it comes from the cache. Where the results lie
    // along the weights, they are neighbours.
    let write = job.main_accesses(facts).into_iter().find(|access| access.is_write);
    let inner = if write.is_some_and(|write| write.inner_axis() == Some(across)) { 0 } else { 2 };
    let (outer, inner) = axes.of_data.split_at(axes.of_data.len().saturating_sub(inner));
    let order = [outer, &axes.of_weights, inner].concat();
    let count = |&axis: &usize| group.axes[axis].floor_div(if axis == across { lanes } else { 1 });
    let counts = Vec::from_iter(order.iter().map(count));

    let (total, mut position) = (Expr::product(&counts), vec![Expr::ZERO; group.parallel]);
    let blocks = total.ceil_div(THREADS);
    let number = Counter::Block.up_to(&blocks) * THREADS + Counter::Thread.up_to(THREADS);
    order.iter().zip(number.unflatten(&counts)).for_each(|(&axis, at)| position[axis] = at);
    position[across] = &position[across] * lanes + Counter::Lane.up_to(lanes);
    let row = Point::new(position, Lanes::line(lanes), [below(&number, &total)]);
    let term = Point::in_row(group, &row, &Counter::Trip.up_to(group.row_length()), row.lanes, []);
    Mapping { row, ..Mapping::new(blocks, THREADS, vec![Sweep::repeated(group.row_length(), vec![term])]) }
}
