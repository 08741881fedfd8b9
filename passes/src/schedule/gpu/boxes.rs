//! Groups with no reduction in which accesses run across each other, by way of shared memory.
//!
//! A block takes a box of the domain that is long in both directions, and walks it twice. The group is computed along one
//! direction. The accesses of the other make a [`Detour`], and so run along memory too, whatever the sides' lengths.

use primfuse_dialects::{Expr, GpuTarget};

use super::{BLOCK, MAX_LANES, MAX_SPAN_BYTES, ceil_div, estimate, next_power_of_two, useful_lanes};
use crate::group::Access;
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Detour, Lanes, Mapping, Point, Sweep, below};

/// The points of a box: 24 for each thread.
const MAX_VOLUME: i64 = 24 * BLOCK;
/// A thread that takes more steps, as with narrow accesses, lives long. A box of half the volume or less is then faster than
/// its estimate says, by this factor.
const MAX_BRIEF_STEPS: usize = 16;
const SMALL_BOX_GAIN: f64 = 1.2;
/// The nodes of all of a thread's points.
const MAX_NODES: i64 = 2048;
/// Two sectors of a 16-bit dtype.
const SHORTEST_RUN: i64 = 32;
/// Runs of fewer bytes waste a part of the sectors at their ends, or of a store's line.
const MAX_RECORD_BYTES: i64 = 64;

/// The boxes for accesses that run along the last axis, and others that run `across` it.
pub(super) fn mappings(job: &Job, facts: &Facts, gpu: &GpuTarget, across: usize) -> impl Iterator<Item = Mapping> {
    let axes = job.group.axes.len();
    both_layouts(job, facts, gpu, [axes - 1, across], axes)
}

/// The boxes for accesses that all run along a short last axis, and part ways after it, as a transposition of pairs does.
pub(super) fn of_records(job: &Job, facts: &Facts, gpu: &GpuTarget) -> impl Iterator<Item = Mapping> {
    let sides = || {
        let (last, accesses) = (job.group.axes.len().checked_sub(1)?, job.main_accesses(facts));
        let (along, fields) = (last.checked_sub(1)?, job.group.axes[last].as_const()?);
        // The estimate is too kind to gathers in a box.
        (!accesses.iter().any(Access::needs_data)).then_some(())?;
        let is_short = |access: &&Access| fields * access.dtype.size() as i64 <= MAX_RECORD_BYTES;
        let across = |access: &Access| {
            let goes_on = |&axis: &usize| access.strides[last] == 1 && access.strides[axis] == fields;
            access.inner_axis_before(last).filter(|&axis| goes_on(&axis) && access.strides[along] > fields)
        };
        Some(([along, accesses.iter().filter(is_short).find_map(across)?], last))
    };
    sides().into_iter().flat_map(|(sides, last)| both_layouts(job, facts, gpu, sides, last))
}

/// The accesses of each of the two `sides` move least along it, of the axes before `end`.
fn both_layouts(
    job: &Job,
    facts: &Facts,
    gpu: &GpuTarget,
    sides: [usize; 2],
    end: usize,
) -> impl Iterator<Item = Mapping> {
    let accesses = job.main_accesses(facts);
    let directions = sides.map(|axis| Direction::of(axis, end, &accesses));
    [false, true].into_iter().filter_map(move |lies_as_detour| {
        let of_volume = |most: i64| mapping(job, facts, &directions, lies_as_detour, most);
        let (large, cycles) = (of_volume(MAX_VOLUME)?, |own: &Mapping| estimate::cycles(job, facts, gpu, own));
        let is_brief = large.sweeps[0].points.len() + large.sweeps[0].partners.len() <= MAX_BRIEF_STEPS;
        // A tandem's block takes all the boxes of its slab in any case.
        let small = (!is_brief && facts.copies() == 1).then(|| of_volume(MAX_VOLUME / 2)).flatten();
        Some(small.filter(|small| cycles(small) < SMALL_BOX_GAIN * cycles(&large)).unwrap_or(large))
    })
}

fn mapping(
    job: &Job,
    facts: &Facts,
    [along, across]: &[Option<Direction>; 2],
    lies_as_detour: bool,
    most_points: i64,
) -> Option<Mapping> {
    let axes = &job.group.axes;
    let mut choices = [(along.as_ref()?, across.as_ref()?), (across.as_ref()?, along.as_ref()?)];
    choices.sort_by_key(|(_, other)| other.accesses.len());
    let (own, other, (buffers, bytes)) = choices.into_iter().find_map(|(own, other)| {
        Some((own, other, job.group.detoured(other.accesses.iter().map(|access| access.buffer))?))
    })?;

    let most = most_points.min(MAX_SPAN_BYTES * 7 / 8 / bytes).min(MAX_NODES / job.group.nodes.len() as i64 * BLOCK);
    let sides_for = |run: i64| {
        let mut sides = vec![1; axes.len()];
        [own, other].into_iter().for_each(|direction| direction.widen(&mut sides, axes, run));
        sides
    };
    let runs = (SHORTEST_RUN.ilog2()..=MAX_VOLUME.ilog2()).map(|bits| sides_for(1 << bits));
    let sides = runs.take_while(|sides| sides.iter().product::<i64>() <= most).last()?;
    let (pitches, capacity) = if lies_as_detour { other } else { own }.pitches(&sides, axes);
    (capacity * bytes <= MAX_SPAN_BYTES).then_some(())?;

    let grid: Vec<Expr> = axes.iter().zip(&sides).map(|(extent, &side)| extent.ceil_div(side)).collect();
    let blocks = Expr::product(&grid);
    let place = Place { axes, corner: Counter::Block.up_to(&blocks).unflatten(&grid), sides, pitches };
    let sweep = Sweep { partners: place.points(other, facts), ..Sweep::once(place.points(own, facts)) };
    Some(Mapping { detour: Some(Detour { buffers, capacity }), ..Mapping::new(blocks, BLOCK, vec![sweep]) })
}

/// The accesses that run along one axis.
struct Direction {
    accesses: Vec<Access>,
    /// The axes as the largest of them has them, innermost first.
    order: Vec<usize>,
}

impl Direction {
    fn of(axis: usize, end: usize, accesses: &[Access]) -> Option<Self> {
        let accesses = Vec::from_iter(accesses.iter().filter(|own| own.inner_axis_before(end) == Some(axis)).cloned());
        let largest = accesses.first()?;
        let mut order = Vec::from_iter((0..largest.strides.len()).rev());
        order.sort_by_key(|&axis| largest.outwardness(axis));
        Some(Self { accesses, order })
    }

    /// Lengthens `sides` until about `run` elements follow each other.
    fn widen(&self, sides: &mut [i64], axes: &[Expr], run: i64) {
        let mut length = 1;
        for &axis in &self.order {
            let wanted =
                next_power_of_two(ceil_div(run, length)).max(MAX_LANES / Expr::from(length).alignment(MAX_LANES));
            let whole = axes[axis].as_const().filter(|&extent| 2 * extent <= 3 * wanted);
            sides[axis] = sides[axis].max(whole.unwrap_or(wanted));
            length *= sides[axis];
            if 4 * length >= 3 * run {
                break;
            }
        }
    }

    /// How many of the axes make up a run of the box: whole ones that follow each other in memory, and the next.
    fn run_axes(&self, sides: &[i64], axes: &[Expr]) -> usize {
        let strides = &self.accesses[0].strides;
        let goes_on =
            |pair: &&[usize]| axes[pair[0]] == sides[pair[0]] && strides[pair[1]] == strides[pair[0]] * sides[pair[0]];
        1 + self.order.windows(2).take_while(goes_on).count()
    }

    /// The strides and the size of the box in shared memory. Runs lie an odd distance apart, and so in different banks.
    fn pitches(&self, sides: &[i64], axes: &[Expr]) -> (Vec<Expr>, i64) {
        let (mut pitches, mut size) = (vec![Expr::ZERO; sides.len()], 1);
        for (position, &axis) in self.order.iter().enumerate().filter(|(_, axis)| sides[**axis] > 1) {
            size |= i64::from(position >= self.run_axes(sides, axes));
            pitches[axis] = size.into();
            size *= sides[axis];
        }
        (pitches, size)
    }
}

/// A block's part of the domain.
struct Place<'a> {
    axes: &'a [Expr],
    /// Counted in boxes.
    corner: Vec<Expr>,
    sides: Vec<i64>,
    pitches: Vec<Expr>,
}

impl Place<'_> {
    /// A thread's points, as the block walks the box in `direction`.
    fn points(&self, direction: &Direction, facts: &Facts) -> Vec<Point> {
        let (run, rest) = direction.order.split_at(direction.run_axes(&self.sides, self.axes));
        let [length, count] = [run, rest].map(|axes| axes.iter().map(|&axis| self.sides[axis]).product::<i64>());
        let thread = Counter::Thread.up_to(BLOCK);
        let widest = Expr::from(length).alignment(MAX_LANES);
        let lanes = useful_lanes(&direction.accesses, facts, widest, |lanes| self.point(run, rest, &thread, lanes, []));
        // With whole runs in each step, a thread keeps its place in them. That is worth some idle threads.
        let (vectors, all) = (length / lanes, length / lanes * count);
        let active = Some(BLOCK / vectors * vectors).filter(|&active| 4 * active >= 3 * BLOCK).unwrap_or(BLOCK);
        let step = |step: i64| {
            let number = &thread + step * active;
            self.point(run, rest, &number, lanes, [below(&thread, &active.min(all - step * active).into())])
        };
        (0..ceil_div(all, active)).map(step).collect()
    }

    /// The vector with this `number`. Both lists of axes have the innermost first.
    fn point(
        &self,
        run: &[usize],
        rest: &[usize],
        number: &Expr,
        lanes: i64,
        mask: impl IntoIterator<Item = Expr>,
    ) -> Point {
        let extents = |axes: &[usize]| Vec::from_iter(axes.iter().rev().map(|&axis| Expr::from(self.sides[axis])));
        let length = Expr::product(&extents(run));
        let (vectors, cut) = (length.floor_div(lanes), run[run.len() - 1]);
        let in_run = number.modulo(&vectors) * lanes + Counter::Lane.up_to(lanes);
        let mut local = vec![Expr::ZERO; self.axes.len()];
        for (axes, position) in [(run, in_run.clone()), (rest, number.floor_div(&vectors))] {
            axes.iter().rev().zip(position.unflatten(&extents(axes))).for_each(|(&axis, at)| local[axis] = at);
        }
        let at = |axis: usize| &self.corner[axis] * self.sides[axis] + &local[axis];
        let is_ragged = |axis: &usize| !self.axes[*axis].is_multiple_of(&self.sides[*axis].into());
        // Counted in elements, the end of a run is the same for all the lanes of an aligned vector.
        let end = &self.axes[cut] * length.floor_div(self.sides[cut]);
        let in_line = is_ragged(&cut).then(|| below(&(&self.corner[cut] * &length + in_run), &end));
        let inside = rest.iter().filter(|axis| is_ragged(axis)).map(|&axis| below(&at(axis), &self.axes[axis]));
        let mask = mask.into_iter().chain(in_line).chain(inside);
        let point = Point::new((0..self.axes.len()).map(at).collect(), Lanes::line(lanes), mask);
        Point { held_at: Expr::dot(&local, &self.pitches).recombined(), ..point }
    }
}
