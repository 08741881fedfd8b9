//! Products whose one factor lies in *panels*: for each [`PANEL`] columns, all their terms one after the other.
//!
//! Nothing has to be packed then, so generated code keeps pace with a library at any size. The other factor is read an
//! element at a time, from anywhere, and what follows the sums is done while the registers hold them.
//!
//! A *band* of panels stays in the second-level cache while all the rows pass by, and meanwhile the next is fetched.

use primfuse_dialects::{CpuTarget, DType, Expr, Layout};

use super::loops::deal_rows;
use crate::PANEL;
use crate::group::{Access, Copier, Group, Kind, Product};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Lanes, Mapping, Point, Prefetch, Sweep};

const BAND_BYTES: i64 = 128 << 10;
/// Enough terms to be worth handing to a thread.
const BLOCK_TERMS: i64 = 1 << 11;
/// Each line of a window gets a loop of its own, up to so many. Then no loop divides.
const MAX_LOOPS: i64 = 9;
/// The axes of a tiled job: its bands, its tiles of rows, the panels of a band, and the lanes.
const TILED_AXES: usize = 4;

pub(super) struct Panels {
    product: Product,
    lane_axis: usize,
    /// Those of the panels.
    reads: Vec<Access>,
}

impl Panels {
    pub fn find(job: &Job, facts: &Facts) -> Option<Self> {
        let (group, hint) = (&job.group, |size: &Expr| facts.hint(size));
        let product = group.as_product(&hint).filter(|own| own.dtype == DType::F32 && own.batch.is_empty())?;
        (job.remaining.is_none() && !job.accumulates_in_memory()).then_some(())?;
        let is_panel = |access: &Access| !access.is_write && access.strides.last() == Some(&PANEL);
        let reads: Vec<Access> = group.accesses(&hint).into_iter().filter(is_panel).collect();
        let is_lanes = |&axis: &usize| group.axes[axis] == PANEL && reads.iter().all(|read| read.strides[axis] == 1);
        let lane_axis = (0..group.parallel).find(is_lanes).filter(|_| !reads.is_empty())?;
        let (moves, timings) = (group.axes_of_nodes(), group.timings());
        let suits = |factor: usize| match moves[factor] >> lane_axis & 1 {
            1 => timings[factor].level == 0,
            _ => matches!(&group.nodes[factor].kind, Kind::Read { guard, .. } if guard.is_empty()),
        };
        let all_suit = product.dots.iter().all(|dot| suits(dot.wide) && suits(dot.narrow));
        all_suit.then_some(Self { product, lane_axis, reads })
    }

    /// The job with a tile of rows and panels at each point, as many as the registers hold.
    pub fn tiled(&self, job: &Job, facts: &Facts, cpu: &CpuTarget) -> Job {
        let (group, Product { many, few, dots, .. }) = (&job.group, &self.product);
        let (row_axes, column_axes) = if many.contains(&self.lane_axis) { (few, many) } else { (many, few) };
        let panel_axes = Vec::from_iter(column_axes.iter().copied().filter(|&axis| axis != self.lane_axis));
        let (rows, panels) = (group.count(row_axes), group.count(&panel_axes));

        // Three quarters of the registers hold sums. Fewer rows may leave less of the last tile idle.
        let sums = if cpu.vector_bytes == 64 { 24 } else { 12 * cpu.vector_bytes as i64 / (4 * PANEL) };
        let sums = (sums / dots.len() as i64).max(1);
        let width = panels.alignment(1 << (sums / 6).max(1).ilog2());
        let (count, tallest) = (facts.hint(&rows).max(1) as u64, (sums / width).min(8) as u64);
        let heights = [tallest, tallest - tallest / 6].map(|height| height.min(count));
        let height = heights.into_iter().min_by_key(|&height| count.next_multiple_of(height) * (height + 24) / height);
        let height = height.unwrap_or(1) as i64;

        let across = panels.floor_div(width);
        let bytes = facts.hint(&group.row_length()).max(1) * width * PANEL * 4 * dots.len() as i64;
        let divides = |band: &i64| across.is_multiple_of(&(*band).into());
        let band = (1..=(BAND_BYTES / bytes).min(facts.hint(&across))).rev().find(divides).unwrap_or(1);
        let axes = [across.floor_div(band), rows.ceil_div(height), band.into(), PANEL.into()];
        let mut tiled = Group::new(&axes, group.reduced_axes());
        let own = tiled.positions();
        for (down, along) in (0..height).flat_map(|down| (0..width).map(move |along| (down, along))) {
            // Past the end, a tile repeats its last row, and writes the same value to the same place.
            let row = (&own[1] * height + down).minimum(&rows - 1);
            let panel = (&own[0] * band + &own[2]) * width + along;
            let mut positions = [vec![own[3].clone(); group.parallel], own[TILED_AXES..].to_vec()].concat();
            for (axes, position) in [(row_axes, row), (&panel_axes, panel)] {
                let parts = position.unflatten(&group.extents(axes));
                axes.iter().zip(parts).for_each(|(&axis, at)| positions[axis] = at);
            }
            Copier::new(group, &positions).copy_writes(&mut tiled, &mut |_, _, _| None);
        }
        Job::new(tiled.pruned().coalesced_from(TILED_AXES))
    }

    /// The mapping of a job that is [`tiled`](Self::tiled).
    pub fn map(&self, job: &Job, facts: &Facts) -> Option<Mapping> {
        let group = &job.group;
        (group.parallel == TILED_AXES && self.lane_axis == TILED_AXES - 1).then_some(())?;
        let (tiles, terms) = (&group.axes[..self.lane_axis], group.row_length());
        let each = BLOCK_TERMS / facts.hint(&terms).max(1);
        let (blocks, row_trips, number) = deal_rows(&Expr::product(tiles), Some(each));
        let position = [number.unflatten(tiles), vec![Counter::Lane.up_to(PANEL)]].concat();
        let row = Point::new(position, Lanes::line(PANEL), []);

        let (_, outer) = group.reduced_axes().split_last()?;
        let loops = Expr::product(outer).as_const().filter(|loops| (1..=MAX_LOOPS).contains(loops)).unwrap_or(1);
        let trips = terms.exact_div(&loops.into())?;
        let sweep = |number: i64| {
            let term = &trips * number + Counter::Trip.up_to(&trips);
            Sweep::repeated(trips.clone(), vec![Point::in_row(group, &row, &term, row.lanes, [])])
        };
        let (sweeps, prefetches) = ((0..loops).map(sweep).collect(), self.prefetches(group, facts));
        Some(Mapping { row_trips: Some(row_trips), row, prefetches, ..Mapping::new(blocks, 1, sweeps) })
    }

    /// Each tile of rows fetches a slice of the panel that takes this one's place in the next band.
    fn prefetches(&self, group: &Group, facts: &Facts) -> Vec<Prefetch> {
        let own = group.positions();
        let slices = 1 << facts.hint(&group.axes[1]).clamp(1, PANEL).ilog2();
        let term = Expr::dot(&own[TILED_AXES..], &Layout::contiguous(group.reduced_axes()).strides);
        let within = (own[1].modulo(slices) * group.row_length() + term) * (PANEL / slices);
        let mut start = vec![Expr::ZERO; own.len()];
        (start[0], start[2]) = (&own[0] + 1, own[2].clone());
        let start = Point::new(start, Lanes::line(1), []);
        let ahead =
            |read: &Access| Prefetch { pass: 0, buffer: read.buffer, index: start.locate(&read.index) + &within };
        let is_direct = |read: &&Access| read.strides[0] != 0 && !read.needs_data();
        self.reads.iter().filter(is_direct).map(ahead).collect()
    }
}
