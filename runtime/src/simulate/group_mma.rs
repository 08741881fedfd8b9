//! The matrix product of four warps, with factors in shared memory.

use primfuse_dialects::{DType, GroupProduct, KernelOp, Op, Scalar, Type, Value};

use super::WARP;
use super::access::Place;
use super::cluster::Cluster;
use super::races::Kind;
use crate::{Error, Result};

impl Cluster<'_> {
    /// As for an `mma`, each sum is taken in `f64` and rounded once.
    pub(super) fn group_mma(&mut self, op: &Op, kind: &KernelOp, active: &[usize]) -> Result<()> {
        let product = GroupProduct::of(kind, &op.operands, op.results.len());
        let product = product.ok_or_else(|| Error::invalid("`kernel.group_mma` lacks operands"))?;
        let GroupProduct { a, b, c, depth, panel, transposed, .. } = product;
        self.require_all(op, active, GroupProduct::THREADS, "warp group")?;
        for group in active.chunks(GroupProduct::THREADS) {
            let rows = match self.grid.kernel.ty(a[0]) {
                Type::Pointer(..) => self.tile(op, a, [GroupProduct::ROWS, depth], panel, group)?,
                _ => self.fragments(a, group[0]),
            };
            let (columns, length) = (self.tile(op, b, product.sides_of_b(), panel, group)?, product.sides_of_b()[1]);
            let [across, along] = if transposed { [1, length] } else { [length, 1] };
            for (number, &result) in op.results.iter().enumerate() {
                self.define(result, group, |registers, thread, lane| {
                    let row = (thread - group[0]) / WARP * 16 + thread % WARP / 4 + lane / 2 * 8;
                    let column = 8 * number + thread % 4 * 2 + lane % 2;
                    let terms = (0..depth).map(|at| rows[row * depth + at] * columns[column * across + at * along]);
                    let old = c.get(number).map_or(0, |old| registers[old.index()].lane(thread, lane));
                    ((terms.sum::<f64>() + Scalar::from_bits(old, DType::F32).as_f64()) as f32).to_bits().into()
                });
            }
        }
        Ok(())
    }

    /// The rows that the group which starts at thread `first` holds, one after the other.
    fn fragments(&self, steps: &[Value], first: usize) -> Vec<f64> {
        let element = |row: usize, at: usize| {
            let (step, thread) = (steps[at / 16], first + row / 16 * WARP + row % 8 * 4 + at % 8 / 2);
            let bits = self.registers[step.index()].lane(thread, at % 16 / 8 * 4 + row % 16 / 8 * 2 + at % 2);
            Scalar::from_bits(bits, self.dtype(step)).as_f64()
        };
        (0..GroupProduct::ROWS).flat_map(|row| (0..16 * steps.len()).map(move |at| element(row, at))).collect()
    }

    /// The slots one after the other. Two threads read each element, so that any write without a barrier is a race.
    fn tile(
        &mut self,
        op: &Op,
        place: &[Value],
        [slots, length]: [usize; 2],
        panel: usize,
        group: &[usize],
    ) -> Result<Vec<f64>> {
        let (pointer, first) = (place[0], self.integer(place[1], group[0], 0));
        if group.iter().any(|&thread| self.integer(place[1], thread, 0) != first) || first % (8 * panel as i64) != 0 {
            return Err(self.report(op, group[0], "needs one tile for the warp group, at a multiple of eight slots"));
        }
        let mut elements = Vec::with_capacity(slots * length);
        for (slot, element) in (0..slots).flat_map(|slot| (0..length).map(move |element| (slot, element))) {
            let plain = (element / panel * slots + slot) * panel + element % panel;
            let step = plain ^ (plain / 64 % (panel / 8) * 8);
            let place = Place { pointer, rank: group[0] / self.threads, first, step, align: 1 };
            self.touch(op, group[0], place, Kind::Read, |old| old)?;
            let bits = self.touch(op, group[group.len() - 1], place, Kind::Read, |old| old)?;
            elements.push(Scalar::from_bits(bits, self.dtype(pointer)).as_f64());
        }
        Ok(elements)
    }
}
