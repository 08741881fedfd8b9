//! The sums that the registers hold at once: a few rows, by two vectors of columns.

use super::ahead::Ahead;
use super::vectors::{LINE, Vector, opaque, prefetch};

/// How many terms ahead a panel is fetched from the second-level cache.
const PANEL_DISTANCE: usize = 8;
const UNROLLED_TERMS: usize = 4;

pub(super) struct Sums {
    /// Rows of the packed strip, and the packed panels. Both can be read beyond `sides`, as far as the registers reach.
    pub strip: *const f32,
    pub panels: *const f32,
    /// A place for all the registers of each panel, and whether it holds the sums of earlier terms.
    pub unfinished: *mut f32,
    pub adds: bool,
    pub run_terms: usize,
    /// If these are the last terms: the result, whose rows are `pitch` apart, and its bias.
    pub result: Option<*mut f32>,
    pub pitch: usize,
    pub bias: Option<*const f32>,
    pub sides: [usize; 3],
}

type Registers<V, const ROWS: usize> = [[V; 2]; ROWS];

impl Sums {
    /// Computes and stores them, a panel at a time. They have up to `ROWS` rows, of `TALL` that lie together, and valid
    /// addresses.
    ///
    /// A *turn* takes a line of terms from each row, and `rate` lines from the first of `ahead` that has any left.
    #[inline(always)]
    pub unsafe fn compute<V: Vector, const ROWS: usize, const TALL: usize>(&self, ahead: &mut [Ahead; 2], rate: usize) {
        let ([rows, columns, depth], width) = (self.sides, 2 * V::LANES);
        for left in (0..columns).step_by(width) {
            let of_panel = Self {
                panels: self.panels.wrapping_add(left * depth),
                unfinished: self.unfinished.wrapping_add(left * TALL),
                result: self.result.map(|result| result.wrapping_add(left)),
                bias: self.bias.map(|bias| bias.wrapping_add(left)),
                sides: [rows, width.min(columns - left), depth],
                ..*self
            };
            // SAFETY: these are some of the caller's sums.
            unsafe { of_panel.compute_panel::<V, ROWS, TALL>(&mut ahead[usize::from(ahead[0].lines == 0)], rate) };
        }
    }

    #[inline(always)]
    unsafe fn compute_panel<V: Vector, const ROWS: usize, const TALL: usize>(&self, ahead: &mut Ahead, rate: usize) {
        // The result's rows lie too far apart for the hardware to foresee. They need not start on a line.
        if let Some(result) = self.result {
            for row in 0..ROWS {
                for line in 0..=2 * V::LANES / LINE {
                    prefetch::<true>(result.wrapping_add(row * self.pitch + (line * LINE).min(2 * V::LANES - 1)));
                }
            }
        }
        let (mut left, mut adds, mut strip, mut panel) = (self.sides[2], self.adds, self.strip, self.panels);
        let (mut cursor, rate) = (*ahead, if ahead.lines > 0 { rate } else { 0 });
        cursor.lines = cursor.lines.saturating_sub(rate * (left / LINE));
        let unfinished = self.unfinished.cast::<V>();
        // SAFETY: the caller vouches for the memory and the CPU.
        unsafe {
            while left > 0 {
                let (mut sums, terms) = ([[V::splat(0.0); 2]; ROWS], left.min(self.run_terms));
                for _ in 0..terms / LINE {
                    cursor.fetch(rate);
                    for _ in 0..LINE / UNROLLED_TERMS {
                        for term in 0..UNROLLED_TERMS {
                            add_term(&mut sums, strip, panel, term);
                        }
                        (strip, panel) =
                            (opaque(strip.add(UNROLLED_TERMS)), opaque(panel.add(UNROLLED_TERMS * 2 * V::LANES)));
                    }
                    strip = strip.add((TALL - 1) * LINE);
                }
                for _ in 0..terms % LINE {
                    add_term(&mut sums, strip, panel, 0);
                    (strip, panel) = (opaque(strip.add(1)), opaque(panel.add(2 * V::LANES)));
                }
                if adds {
                    for (at, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
                        *sum = sum.add(unfinished.add(at).read());
                    }
                }
                (left, adds) = (left - terms, true);
                match self.result {
                    Some(result) if left == 0 => self.store(sums, result),
                    _ => unfinished.cast::<Registers<V, ROWS>>().write(sums),
                }
            }
        }
        *ahead = cursor;
    }

    #[inline(always)]
    unsafe fn store<V: Vector, const ROWS: usize>(&self, sums: Registers<V, ROWS>, result: *mut f32) {
        let [rows, columns, _] = self.sides;
        // SAFETY: as for `compute`. Adding -0.0 changes no number.
        unsafe {
            if rows == ROWS && columns == 2 * V::LANES {
                let (low_bias, high_bias) = (self.bias_at::<V>(0), self.bias_at::<V>(V::LANES));
                for (row, [low, high]) in sums.iter().enumerate() {
                    low.add(low_bias).store(result.add(row * self.pitch));
                    high.add(high_bias).store(result.add(row * self.pitch + V::LANES));
                }
                return;
            }
            // Through memory, since sums that a loop picks from could not stay in registers.
            self.unfinished.cast::<Registers<V, ROWS>>().write(sums);
            store_part(self.unfinished, 2 * V::LANES, [rows, columns], self.bias, result, self.pitch);
        }
    }

    #[inline(always)]
    unsafe fn bias_at<V: Vector>(&self, column: usize) -> V {
        // SAFETY: as for `compute`.
        unsafe { if let Some(bias) = self.bias { V::load(bias.add(column)) } else { V::splat(-0.0) } }
    }
}

/// Stores so many rows and columns of `sums`, whose rows have this `width`. Inlined, it would slow down whole panels.
#[inline(never)]
unsafe fn store_part(
    sums: *const f32,
    width: usize,
    [rows, columns]: [usize; 2],
    bias: Option<*const f32>,
    result: *mut f32,
    pitch: usize,
) {
    for row in 0..rows {
        for column in 0..columns {
            // SAFETY: as for `compute`.
            unsafe {
                let sum = sums.add(row * width + column).read();
                result.add(row * pitch + column).write(bias.map_or(sum, |bias| sum + bias.add(column).read()));
            }
        }
    }
}

/// Adds a `term`, counted from where `strip` and `panel` point.
#[inline(always)]
unsafe fn add_term<V: Vector, const ROWS: usize>(
    sums: &mut Registers<V, ROWS>,
    strip: *const f32,
    panel: *const f32,
    term: usize,
) {
    for line in 0..2 * V::LANES / LINE {
        prefetch::<true>(panel.wrapping_add((term + PANEL_DISTANCE) * 2 * V::LANES + line * LINE));
    }
    // SAFETY: as for `compute`.
    unsafe {
        let columns = panel.add(term * 2 * V::LANES);
        let (low, high) = (V::load(columns), V::load(columns.add(V::LANES)));
        for (row, sums) in sums.iter_mut().enumerate() {
            let factor = V::splat(strip.add(row * LINE + term).read());
            *sums = [factor.mul_add(low, sums[0]), factor.mul_add(high, sums[1])];
        }
    }
}
