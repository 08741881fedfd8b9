//! The sums that the registers hold at once: a few rows, by two vectors of columns.

use std::mem::MaybeUninit;

use super::ahead::Ahead;
use super::vectors::{LINE, Vector, prefetch};
use super::{STRIP_PITCH, TURN_TERMS};

/// How many terms ahead a panel is fetched from the second-level cache.
const PANEL_DISTANCE: usize = 8;

pub(super) struct Sums {
    /// Rows of the packed strip, and a packed panel. Both can be read beyond `sides`, as far as the registers reach.
    pub strip: *const f32,
    pub panel: *const f32,
    pub result: *mut f32,
    pub pitch: usize,
    /// What they are added to, and the distance between its rows.
    pub addend: Option<(*const f32, usize)>,
    pub sides: [usize; 3],
}

impl Sums {
    /// Computes and stores them, while `ahead` takes its turns. They have up to `ROWS` rows, and valid addresses.
    #[inline(always)]
    pub unsafe fn compute<V: Vector, const ROWS: usize>(&self, ahead: &mut [Ahead; 2]) {
        let depth = self.sides[2];
        // The result's rows lie too far apart for the hardware to foresee. They need not start on a line.
        for row in 0..ROWS {
            for line in 0..=2 * V::LANES / LINE {
                prefetch::<true>(self.result.wrapping_add(row * self.pitch + (line * LINE).min(2 * V::LANES - 1)));
            }
        }
        // SAFETY: the caller vouches for the memory and the CPU.
        unsafe {
            let mut sums = [[V::splat(0.0); 2]; ROWS];
            for turn in 0..depth / TURN_TERMS {
                ahead[0].take_turn();
                ahead[1].take_turn();
                for pair in 0..TURN_TERMS / 2 {
                    self.add_term(&mut sums, turn * TURN_TERMS + 2 * pair);
                    self.add_term(&mut sums, turn * TURN_TERMS + 2 * pair + 1);
                }
            }
            for term in depth / TURN_TERMS * TURN_TERMS..depth {
                self.add_term(&mut sums, term);
            }
            self.store(sums);
        }
    }

    #[inline(always)]
    unsafe fn add_term<V: Vector, const ROWS: usize>(&self, sums: &mut [[V; 2]; ROWS], term: usize) {
        for line in 0..2 * V::LANES / LINE {
            prefetch::<true>(self.panel.wrapping_add((term + PANEL_DISTANCE) * 2 * V::LANES + line * LINE));
        }
        // SAFETY: as for `compute`.
        unsafe {
            let columns = self.panel.add(term * 2 * V::LANES);
            let (low, high) = (V::load(columns), V::load(columns.add(V::LANES)));
            for (row, sums) in sums.iter_mut().enumerate() {
                let factor = V::splat(self.strip.add(row * STRIP_PITCH + term).read());
                *sums = [factor.mul_add(low, sums[0]), factor.mul_add(high, sums[1])];
            }
        }
    }

    #[inline(always)]
    unsafe fn store<V: Vector, const ROWS: usize>(&self, sums: [[V; 2]; ROWS]) {
        let [rows, columns, _] = self.sides;
        // SAFETY: as for `compute`.
        unsafe {
            if rows == ROWS && columns == 2 * V::LANES {
                for (row, [low, high]) in sums.iter().enumerate() {
                    self.store_vector(*low, row, 0);
                    self.store_vector(*high, row, V::LANES);
                }
                return;
            }
            // A copy, since sums that a loop picks from could not stay in registers.
            let mut spilled = MaybeUninit::<[[V; 2]; ROWS]>::uninit();
            let spilled = spilled.as_mut_ptr().cast::<f32>();
            for (row, [low, high]) in sums.iter().enumerate() {
                low.store(spilled.add(2 * row * V::LANES));
                high.store(spilled.add((2 * row + 1) * V::LANES));
            }
            let whole = columns / V::LANES * V::LANES;
            for row in 0..rows {
                let own = spilled.add(2 * row * V::LANES);
                for column in (0..whole).step_by(V::LANES) {
                    self.store_vector(V::load(own.add(column)), row, column);
                }
                for column in whole..columns {
                    let addend = self.addend.map_or(-0.0, |(from, pitch)| from.add(row * pitch + column).read());
                    self.result.add(row * self.pitch + column).write(own.add(column).read() + addend);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn store_vector<V: Vector>(&self, mut sums: V, row: usize, column: usize) {
        // SAFETY: as for `compute`.
        unsafe {
            if let Some((from, pitch)) = self.addend {
                sums = sums.add(V::load(from.add(row * pitch + column)));
            }
            sums.store(self.result.add(row * self.pitch + column));
        }
    }
}
