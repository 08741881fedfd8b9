//! Groups that follow each other, the buffers that link them, and the ways to cut them all into slabs.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use primfuse_dialects::DType;

use super::batch::{Batch, with_largest_batch};
use super::slabs::{Cut, Digit, accesses, digits_of, place_in_slab, stride_along};
use crate::group::{BufferId, Group, SECTOR_BYTES};
use crate::schedule::gpu::ceil_div;
use crate::schedule::mapping::Counter;

pub(super) struct Linked<'r> {
    groups: Vec<Group>,
    /// For each group, the common number of each of its buffers.
    buffers: Vec<&'r [usize]>,
    /// The buffers that one group writes and another touches, with their dtypes and the elements that are written.
    pub links: BTreeMap<usize, (DType, i64)>,
    pub batch: Option<Batch>,
}

/// The groups, each for one slab.
pub(super) struct Slabs {
    /// The extents of the counters `slab` and `slice`.
    pub count: [i64; 2],
    pub groups: Vec<Group>,
    /// Those of each link.
    pub digits: BTreeMap<usize, Vec<Digit>>,
}

impl<'r> Linked<'r> {
    pub fn new(groups: Vec<Group>, buffers: Vec<&'r [usize]>) -> Option<Self> {
        let is_plain = |group: &Group| {
            !(group.needs_nest() || group.has_dots() || group.has_sort())
                && group.writes.iter().all(|write| write.combine.is_none())
        };
        let ((groups, batch), mut links) =
            (groups.iter().all(is_plain).then(|| with_largest_batch(groups))??, BTreeMap::new());
        for (group, own) in groups.iter().zip(&buffers) {
            for write in &group.writes {
                if buffers.iter().filter(|others| others.contains(&own[write.buffer])).count() > 1 {
                    let (_, elements) = links.entry(own[write.buffer]).or_insert((group.nodes[write.value].dtype, 0));
                    *elements = (1 - (&write.index * -1).lower_bound()?.as_const()?).max(*elements);
                }
            }
        }
        Some(Self { groups, buffers, links, batch })
    }

    pub fn linked_bytes(&self) -> impl Iterator<Item = i64> {
        self.links.values().map(|(dtype, elements)| dtype.size() as i64 * elements)
    }

    /// The links of one group, as its own buffers and by their common numbers.
    pub fn links_of(&self, leg: usize) -> impl Iterator<Item = (BufferId, usize)> {
        self.buffers[leg].iter().copied().enumerate().filter(|(_, buffer)| self.links.contains_key(buffer))
    }

    /// A way to cut the groups for each power of two among the `sizes`, which are the bytes that the largest tensor has of
    /// one slab. There are no fewer slabs than `fewest`. Whole ones are preferred to slices.
    pub fn slabs_by_size(&self, sizes: RangeInclusive<i64>, fewest: i64, may_slice: bool) -> BTreeMap<u32, Slabs> {
        let mut by_size = BTreeMap::new();
        let Some((_, link)) = self.links_of(0).max_by_key(|(_, link)| self.links[link].1) else { return by_size };
        let accesses = self.groups.iter().flat_map(|group| group.accesses(&|size| size.as_const().unwrap_or(0)));
        let bytes = accesses.map(|access| access.bytes).chain(self.linked_bytes()).max().unwrap_or(0);
        let (counts, elements) = ((bytes / sizes.end()).max(fewest)..=bytes / sizes.start(), self.links[&link].1);
        let whole = |count: i64| vec![Digit { counter: Counter::Slab, stride: elements / count, extent: count }];
        let sliced = if may_slice { self.sliced(link, &counts) } else { Vec::new() };
        for digits in divisors(elements, &counts).map(whole).chain(sliced) {
            let size = (bytes / digits.iter().map(|digit| digit.extent).product::<i64>()).ilog2();
            if !by_size.contains_key(&size) {
                by_size.extend(self.cut(link, digits).map(|slabs| (size, slabs)));
            }
        }
        by_size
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
        bounds.retain(|&bound| bound > 0 && elements % bound == 0);
        let mut ways = Vec::new();
        for &sample in &bounds {
            let slab = Digit { counter: Counter::Slab, stride: sample, extent: elements / sample };
            let wanted = ceil_div(*counts.start(), slab.extent).max(2)..=counts.end() / slab.extent;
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

    /// Cuts each group along a link whose digits are known, starting with the `wanted` ones of the `first`.
    fn cut(&self, first: usize, wanted: Vec<Digit>) -> Option<Slabs> {
        let extent = |counter| wanted.iter().find(|digit| digit.counter == counter).map_or(1, |digit| digit.extent);
        let count = [Counter::Slab, Counter::Slice].map(extent);
        let (mut digits, mut groups) = (BTreeMap::from([(first, wanted.clone())]), Vec::new());
        let cut_of = |leg: usize, digits: &BTreeMap<usize, Vec<Digit>>| {
            let group = &self.groups[leg];
            let along = |(own, link)| Cut::along(group, accesses(group, own).next()?.0, digits.get(&link)?);
            self.links_of(leg).find_map(along).filter(|cut| self.goes_by_samples(leg, cut, count[0]))
        };
        // Most cuts fail here, before any group is copied.
        let reader = (1..self.groups.len()).find(|&leg| self.links_of(leg).any(|(_, link)| link == first))?;
        cut_of(reader, &digits)?;
        for (leg, whole) in self.groups.iter().enumerate() {
            let group = cut_of(leg, &digits)?.apply(whole);
            for (own, link) in self.links_of(leg) {
                for (address, guard) in accesses(&group, own) {
                    let own = match digits.entry(link) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(new) => new.insert(digits_of(address, &wanted)?),
                    };
                    place_in_slab(address, guard, own)?;
                }
            }
            groups.push(group);
        }
        Some(Slabs { count, groups, digits })
    }

    /// Whether each sample of a batch has the next equal share of the `slabs`, so that a smaller batch has the first ones.
    fn goes_by_samples(&self, leg: usize, cut: &Cut, slabs: i64) -> bool {
        self.batch.as_ref().is_none_or(|batch| {
            let of_slab = || Counter::Slab.up_to(slabs).floor_div(slabs / batch.largest);
            slabs % batch.largest == 0 && batch.sample_at(leg, &cut.positions) == of_slab()
        })
    }
}

/// Those of `number` within a range, rising.
fn divisors(number: i64, within: &RangeInclusive<i64>) -> impl Iterator<Item = i64> + use<> {
    let pairs =
        (1..=number.max(0).isqrt()).filter(|small| number % small == 0).flat_map(|small| [small, number / small]);
    BTreeSet::from_iter(pairs.filter(|divisor| within.contains(divisor))).into_iter()
}
