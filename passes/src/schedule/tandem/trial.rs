//! The search for the best slabs of some groups that follow each other.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::rc::Rc;

use primfuse_dialects::{Builder, DType, Expr, Function, GpuTarget, Target};
use rustc_hash::FxHashMap;

use super::slabs::{Cut, Digit, accesses, digits_of, place_in_slab, slab_elements, stride_along, within_slabs};
use super::{Leg, Tandem};
use crate::group::{BufferId, Group, SECTOR_BYTES};
use crate::schedule::facts::Facts;
use crate::schedule::gpu;
use crate::schedule::job::Job;
use crate::schedule::mapping::Counter;

/// What the largest tensor has of each slab. With less, a block is mostly barriers, and with more it has few neighbours.
const SLAB_BYTES: RangeInclusive<i64> = 2 << 10..=100 << 10;
/// For each multiprocessor.
const FEWEST_SLABS: i64 = 4;

static ONE_MEMBER: [Vec<Expr>; 1] = [Vec::new()];

/// Groups whose buffers are numbered together. Equal runs make the same tandem.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Run<'m> {
    /// Each group's name, with the number of each of its buffers.
    pub groups: Vec<(&'m str, Vec<usize>)>,
    /// For each buffer, its alignment and whether nothing else sees it.
    pub buffers: Vec<(i64, bool)>,
    pub target: &'m Target,
}

pub(super) struct Trial<'m, 'r> {
    run: &'r Run<'m>,
    gpu: &'m GpuTarget,
    program: &'m Builder,
    functions: Vec<&'m Function>,
    groups: Vec<Group>,
    /// The buffers that one group writes and another touches, with their dtypes and the elements that are written.
    links: BTreeMap<usize, (DType, i64)>,
}

/// A run's groups, each for one slab.
struct Slabs {
    /// The extents of the two counters.
    count: [i64; 2],
    groups: Vec<Group>,
    /// Those of each link.
    digits: BTreeMap<usize, Vec<Digit>>,
}

impl<'m, 'r> Trial<'m, 'r> {
    pub fn new(run: &'r Run<'m>, all: &FxHashMap<&str, &'m Function>, program: &'m Builder) -> Option<Self> {
        let Target::Gpu(gpu) = run.target else { return None };
        let functions = Vec::from_iter(run.groups.iter().map(|(name, _)| all[name]));
        let groups: Vec<Group> =
            functions.iter().map(|own| Some(Group::from_function(own).ok()?.0)).collect::<Option<_>>()?;
        let is_plain = |group: &Group| {
            !(group.needs_nest() || group.has_dots() || group.has_sort())
                && group.writes.iter().all(|write| write.combine.is_none())
        };
        groups.iter().all(is_plain).then_some(())?;
        let mut links = BTreeMap::new();
        for (group, (_, buffers)) in groups.iter().zip(&run.groups) {
            for write in &group.writes {
                let buffer = buffers[write.buffer];
                if run.groups.iter().filter(|(_, others)| others.contains(&buffer)).count() > 1 {
                    let (_, elements) = links.entry(buffer).or_insert((group.nodes[write.value].dtype, 0));
                    *elements = (1 - (&write.index * -1).lower_bound()?.as_const()?).max(*elements);
                }
            }
        }
        Some(Self { run, gpu, program, functions, groups, links })
    }

    /// The tandem with the best slabs, if there are any, and the cycles that it saves.
    pub fn fastest(&self) -> Option<(f64, Rc<Tandem<'m>>)> {
        let timed = self.slabs_of_each_size().into_iter().filter_map(|slabs| self.tandem(slabs));
        let (cycles, tandem) = timed.min_by(|left, right| left.0.total_cmp(&right.0))?;
        let alone = |leg: usize| gpu::launch_cycles(&[Job::new(self.groups[leg].clone())], &self.facts(leg));
        let apart = (0..self.groups.len()).map(alone).sum::<Option<f64>>()?;
        Some((gpu::tandem::saved_cycles(&tandem, cycles, apart, self.gpu), Rc::new(tandem)))
    }

    fn facts(&self, leg: usize) -> Facts<'m> {
        let alignments = self.run.groups[leg].1.iter().map(|&buffer| self.run.buffers[buffer].0).collect();
        Facts::new(self.functions[leg], &ONE_MEMBER, self.program, self.run.target, alignments)
    }

    /// The links of one group, as its own buffers and as the run's.
    fn links_of(&self, leg: usize) -> impl Iterator<Item = (BufferId, usize)> {
        self.run.groups[leg].1.iter().copied().enumerate().filter(|(_, buffer)| self.links.contains_key(buffer))
    }

    /// A way to cut the run for each power of two of a slab's size: into whole samples, or else into slices of them.
    fn slabs_of_each_size(&self) -> Vec<Slabs> {
        let Some((_, link)) = self.links_of(0).max_by_key(|(_, link)| self.links[link].1) else { return Vec::new() };
        let largest =
            |group: &Group| group.accesses(&|size| size.as_const().unwrap_or(0)).iter().map(|own| own.bytes).max();
        let linked = self.links.values().map(|(dtype, elements)| dtype.size() as i64 * elements);
        let bytes = self.groups.iter().filter_map(largest).chain(linked).max().unwrap_or(0);
        let fewest = (bytes / SLAB_BYTES.end()).max(FEWEST_SLABS * self.gpu.multiprocessors as i64);
        let (counts, elements) = (fewest..=bytes / SLAB_BYTES.start(), self.links[&link].1);
        let whole = |count: i64| vec![Digit { counter: Counter::Slab, stride: elements / count, extent: count }];
        let mut by_size: BTreeMap<u32, Slabs> = BTreeMap::new();
        for digits in divisors(elements, &counts).map(whole).chain(self.sliced(link, &counts)) {
            let size = (bytes / digits.iter().map(|digit| digit.extent).product::<i64>()).ilog2();
            if !by_size.contains_key(&size) {
                by_size.extend(self.cut(link, digits).map(|slabs| (size, slabs)));
            }
        }
        by_size.into_values().collect()
    }

    /// Cuts of `link` across an inner axis too, such as the channels of a channels-last image, that leave whole sectors.
    fn sliced(&self, link: usize, counts: &RangeInclusive<i64>) -> Vec<Vec<Digit>> {
        let (dtype, elements) = self.links[&link];
        // The strides at which some group's axes begin and end.
        let mut bounds = BTreeSet::from([elements]);
        for (leg, group) in self.groups.iter().enumerate() {
            let own = self.links_of(leg).filter(|&(_, buffer)| buffer == link);
            for (address, _) in own.filter_map(|(own, _)| accesses(group, own).next()) {
                for (position, extent) in group.positions().iter().zip(group.parallel_axes()) {
                    let (stride, extent) = (stride_along(address, position), extent.as_const().unwrap_or(1));
                    bounds.extend(stride.into_iter().flat_map(|stride| [stride, stride * extent]));
                }
            }
        }
        bounds.retain(|bound| elements % bound == 0);
        let mut ways = Vec::new();
        for &sample in &bounds {
            let slab = Digit { counter: Counter::Slab, stride: sample, extent: elements / sample };
            let wanted = gpu::ceil_div(*counts.start(), slab.extent).max(2)..=counts.end() / slab.extent;
            for &line in bounds.range(..sample).filter(|&&line| sample % line == 0) {
                let fills_sectors = |count: &i64| line / count * dtype.size() as i64 % SECTOR_BYTES == 0;
                ways.extend(divisors(line, &wanted).filter(fills_sectors).map(|count| {
                    let slice = Digit { counter: Counter::Slice, stride: line / count, extent: count };
                    Vec::from_iter([slab.clone(), slice].into_iter().filter(|digit| digit.extent > 1))
                }));
            }
        }
        ways
    }

    /// Cuts each group along a link whose digits are known, starting with those of the `first`.
    fn cut(&self, first: usize, wanted: Vec<Digit>) -> Option<Slabs> {
        let (mut digits, mut groups) = (BTreeMap::from([(first, wanted.clone())]), Vec::new());
        let cut_of = |leg: usize, digits: &BTreeMap<usize, Vec<Digit>>| {
            let group = &self.groups[leg];
            self.links_of(leg)
                .find_map(|(own, link)| Cut::along(group, accesses(group, own).next()?.0, digits.get(&link)?))
        };
        // Most cuts fail here, before any group is copied.
        cut_of(1, &digits)?;
        for (leg, whole) in self.groups.iter().enumerate() {
            let group = cut_of(leg, &digits)?.apply(whole);
            for (own, link) in self.links_of(leg) {
                for (address, guard) in accesses(&group, own) {
                    if !digits.contains_key(&link) {
                        digits.insert(link, digits_of(address, &wanted)?);
                    }
                    place_in_slab(address, guard, &digits[&link])?;
                }
            }
            groups.push(group);
        }
        let extent = |counter| wanted.iter().find(|digit| digit.counter == counter).map_or(1, |digit| digit.extent);
        Some(Slabs { count: [Counter::Slab, Counter::Slice].map(extent), groups, digits })
    }

    /// The tandem of these slabs, and its cycles.
    fn tandem(&self, Slabs { count, groups, digits }: Slabs) -> Option<(f64, Tandem<'m>)> {
        let private = self.links.iter().filter(|(link, _)| self.run.buffers[**link].1);
        let on_chip =
            private.map(|(&link, &(dtype, elements))| (link, (dtype, slab_elements(elements, &digits[&link]))));
        let mut tandem = Tandem { legs: Vec::new(), slabs: count, threads: 0, on_chip: on_chip.collect() };
        gpu::tandem::has_room(tandem.bytes_on_chip(), self.gpu).then_some(())?;
        for (leg, group) in groups.iter().enumerate() {
            let moved = self.links_of(leg).filter(|(_, link)| tandem.on_chip.contains_key(link));
            let moved = BTreeMap::from_iter(moved.map(|(own, link)| (own, &digits[&link][..])));
            let (job, mut facts) = (Job::new(within_slabs(group, &moved)?.coalesced()), self.facts(leg));
            (facts.slabs, facts.on_chip) = (tandem.blocks(), moved.into_keys().collect());
            let (mapping, buffers) = (gpu::map(&job, &facts, self.gpu), self.run.groups[leg].1.clone());
            tandem.legs.push(Leg { function: self.functions[leg], job, mapping, buffers, facts });
        }
        let (cycles, threads) = gpu::tandem::best_block(&tandem, self.gpu)?;
        Some((cycles, Tandem { threads, ..tandem }))
    }
}

/// Those of `number` within a range, rising.
fn divisors(number: i64, within: &RangeInclusive<i64>) -> impl Iterator<Item = i64> + use<> {
    let pairs = (1..=number.isqrt()).filter(|small| number % small == 0).flat_map(|small| [small, number / small]);
    BTreeSet::from_iter(pairs.filter(|divisor| within.contains(divisor))).into_iter()
}
