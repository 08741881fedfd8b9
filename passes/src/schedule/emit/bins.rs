//! Writes that add up the rows that one team handles: in registers where the row is held there, and else in place.

use primfuse_dialects::{Type, Val};

use super::memory::Address;
use super::reducers::halves;
use super::{Emitter, Frame};
use crate::group::{Bins, Write};
use crate::schedule::mapping::{Counter, Lanes, Point, below};

/// The running sum of one write at one point of the row.
pub(super) struct HeldSum<'a, 'b> {
    write: &'a Write,
    point: &'a Point,
    pub total: Val<'b>,
}

impl<'a, 'b> Emitter<'a, 'b> {
    fn bin_address(&self, write: &Write, point: &Point) -> Address {
        let bins = Bins::new(self.group, write.bins.unwrap_or(1) as i64, &write.index);
        let guard = point.mask.iter().cloned().chain([below(&self.mapping.bin, &bins.count.into())]).collect();
        Address { index: &self.mapping.bin * bins.size(self.group) + point.locate(&write.index), guard }
    }

    /// The sums that a `point` adds to. Lanes that are rows share one.
    fn lanes_of_bin(&self, point: &Point) -> Lanes {
        if self.mapping.row.lanes.count() > 1 { Lanes::line(1) } else { point.lanes }
    }

    /// Sets every sum to zero.
    pub(super) fn clear_bins(&self) {
        for write in self.group.writes.iter().filter(|write| write.bins.is_some()) {
            let zero = |point: &Point| {
                self.builder
                    .constant(0, Type::Vector(self.group.nodes[write.value].dtype, self.lanes_of_bin(point).count()))
            };
            for sweep in &self.mapping.sweeps {
                let Some(trips) = &sweep.trips else {
                    self.held_sums.borrow_mut().extend(sweep.points.iter().map(|point| HeldSum {
                        write,
                        point,
                        total: zero(point),
                    }));
                    continue;
                };
                self.repeat(Counter::Trip, trips, Vec::new(), |_| {
                    sweep.points.iter().for_each(|point| self.store_bin(write, point, zero(point)));
                    Vec::new()
                });
            }
        }
    }

    pub(super) fn add_to_bin(&self, write: &Write, frame: &Frame<'_, 'b>) {
        let value = frame.value(write.value);
        let value = self.holds(&self.mapping.row.mask, frame).map_or(value, |exists| exists.select(value, 0));
        let point = Point { lanes: self.lanes_of_bin(frame.point), ..frame.point.clone() };
        let mut value = value.splat(frame.point.lanes.count());
        while value.lanes() > point.lanes.count() {
            let [low, high] = halves(value);
            value = low + high;
        }
        let mut held = self.held_sums.borrow_mut();
        match held.iter_mut().find(|sum| std::ptr::eq(sum.write, write) && std::ptr::eq(sum.point, frame.point)) {
            Some(sum) => sum.total = sum.total + value,
            None => {
                let (address, frame) = (self.bin_address(write, &point), Frame { point: &point, values: Vec::new() });
                self.store_bin(
                    write,
                    &point,
                    self.load(&self.pointers[&write.buffer], &[(&address, &frame)])[0] + value,
                );
            }
        }
    }

    pub(super) fn store_held_sums(&self) {
        self.held_sums.borrow().iter().for_each(|sum| self.store_bin(sum.write, sum.point, sum.total));
    }

    fn store_bin(&self, write: &Write, point: &Point, total: Val<'b>) {
        let point = &Point { lanes: self.lanes_of_bin(point), ..point.clone() };
        self.store(
            &self.pointers[&write.buffer],
            &self.bin_address(write, point),
            total,
            &Frame { point, values: Vec::new() },
        );
    }
}
