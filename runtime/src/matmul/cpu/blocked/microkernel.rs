//! The sums that the registers hold at once: a few rows, by a few vectors of columns.

use super::ahead::Ahead;
use super::vectors::{LINE, Vector, opaque, prefetch};

/// The most rows of a microkernel. Taller ones load more for each multiplication, which Intel's cores cannot keep up with.
pub(super) const HEIGHT: usize = 6;
/// How many terms ahead a panel is fetched from the second-level cache.
const PANEL_DISTANCE: usize = 8;

/// A microkernel's rows of the left factor. The terms of a line lie side by side.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub first: *const f32,
    /// Between rows, and between the lines of a row.
    pub pitches: [isize; 2],
}

pub(super) struct Sums {
    pub rows: Rows,
    /// They can be read beyond `sides`, as far as the registers reach.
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

type Registers<V, const ROWS: usize, const VECTORS: usize> = [[V; VECTORS]; ROWS];

impl Sums {
    /// Computes and stores them, a panel at a time. They have `ROWS` rows, and valid addresses. The registers take
    /// so many `VECTORS` of each panel, and no column lies beyond those.
    ///
    /// A *turn* takes a line of terms from each row, and `rate` lines from the first of `ahead` that has any left.
    #[inline(always)]
    pub unsafe fn compute<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        ahead: &mut [Ahead; 2],
        rate: usize,
    ) {
        for left in (0..self.sides[1]).step_by(V::PANEL_WIDTH) {
            let (of_panel, ahead) = (self.columns(left, V::PANEL_WIDTH), &mut ahead[usize::from(ahead[0].lines == 0)]);
            // SAFETY: these are some of the caller's sums.
            unsafe { of_panel.compute_panel::<V, ROWS, VECTORS>(ahead, rate) };
        }
    }

    /// Up to `count` of their columns, from the start of a panel.
    #[inline(always)]
    pub fn columns(&self, left: usize, count: usize) -> Self {
        let [rows, columns, depth] = self.sides;
        Self {
            panels: self.panels.wrapping_add(left * depth),
            unfinished: self.unfinished.wrapping_add(left * HEIGHT),
            result: self.result.map(|result| result.wrapping_add(left)),
            bias: self.bias.map(|bias| bias.wrapping_add(left)),
            sides: [rows, count.min(columns - left), depth],
            ..*self
        }
    }

    #[inline(always)]
    unsafe fn compute_panel<V: Vector, const ROWS: usize, const VECTORS: usize>(&self, ahead: &mut Ahead, rate: usize) {
        let mut unfetched_rows = if self.result.is_some() { ROWS } else { 0 };
        let Rows { first: mut strip, pitches: [row_pitch, line_pitch] } = self.rows;
        let (mut left, mut adds, mut panel) = (self.sides[2], self.adds, self.panels);
        let (mut cursor, rate) = (*ahead, if ahead.lines > 0 { rate } else { 0 });
        cursor.lines = cursor.lines.saturating_sub(rate * (left / LINE));
        let unfinished = self.unfinished.cast::<V>();
        // SAFETY: the caller vouches for the memory and the CPU.
        unsafe {
            while left > 0 {
                let (mut sums, terms) = ([[V::splat(0.0); VECTORS]; ROWS], left.min(self.run_terms));
                for _ in 0..terms / LINE {
                    cursor.fetch(rate);
                    if unfetched_rows > 0 {
                        unfetched_rows -= 1;
                        self.fetch_result(unfetched_rows, VECTORS * V::LANES);
                    }
                    let end = strip.add(LINE);
                    loop {
                        for term in 0..V::UNROLLED_TERMS {
                            add_term(&mut sums, strip, row_pitch, panel, term);
                        }
                        strip = opaque(strip.add(V::UNROLLED_TERMS));
                        panel = opaque(panel.add(V::UNROLLED_TERMS * V::PANEL_WIDTH));
                        if strip == end {
                            break;
                        }
                    }
                    strip = strip.wrapping_offset(line_pitch - LINE as isize);
                }
                for _ in 0..terms % LINE {
                    add_term(&mut sums, strip, row_pitch, panel, 0);
                    (strip, panel) = (opaque(strip.add(1)), opaque(panel.add(V::PANEL_WIDTH)));
                }
                if adds {
                    for (at, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
                        *sum = sum.add(unfinished.add(at).read());
                    }
                }
                (left, adds) = (left - terms, true);
                match self.result {
                    Some(result) if left == 0 => self.store(sums, result),
                    _ => unfinished.cast::<Registers<V, ROWS, VECTORS>>().write(sums),
                }
            }
        }
        *ahead = cursor;
    }

    /// The result's rows lie too far apart for the hardware to foresee, and asking for all at once would stall the core.
    /// They need not start on a line.
    #[inline(always)]
    fn fetch_result(&self, row: usize, width: usize) {
        let start = self.result.unwrap_or_default().wrapping_add(row * self.pitch);
        for line in 0..=width.div_ceil(LINE) {
            prefetch::<true>(start.wrapping_add((line * LINE).min(width - 1)));
        }
    }

    #[inline(always)]
    unsafe fn store<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        sums: Registers<V, ROWS, VECTORS>,
        result: *mut f32,
    ) {
        let ([_, columns, _], width) = (self.sides, VECTORS * V::LANES);
        // SAFETY: as for `compute`. Adding -0.0 changes no number.
        unsafe {
            if columns == width {
                let mut biases = [V::splat(-0.0); VECTORS];
                if let Some(bias) = self.bias {
                    for (at, vector) in biases.iter_mut().enumerate() {
                        *vector = V::load(bias.add(at * V::LANES));
                    }
                }
                for (row, sums) in sums.iter().enumerate() {
                    for (at, sum) in sums.iter().enumerate() {
                        sum.add(biases[at]).store(result.add(row * self.pitch + at * V::LANES));
                    }
                }
                return;
            }
            // Through memory, since sums that a loop picks from could not stay in registers.
            self.unfinished.cast::<Registers<V, ROWS, VECTORS>>().write(sums);
            store_part(self.unfinished, width, [ROWS, columns], self.bias, result, self.pitch);
        }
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
unsafe fn add_term<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &mut Registers<V, ROWS, VECTORS>,
    strip: *const f32,
    row_pitch: isize,
    panel: *const f32,
    term: usize,
) {
    for line in 0..(VECTORS * V::LANES).div_ceil(LINE) {
        prefetch::<true>(panel.wrapping_add((term + PANEL_DISTANCE) * V::PANEL_WIDTH + line * LINE));
    }
    // SAFETY: as for `compute`.
    unsafe {
        let mut columns = [V::splat(0.0); VECTORS];
        for (at, vector) in columns.iter_mut().enumerate() {
            *vector = V::load(panel.add(term * V::PANEL_WIDTH + at * V::LANES));
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            let factor = V::splat(strip.offset(row as isize * row_pitch).add(term).read());
            for (sum, vector) in sums.iter_mut().zip(columns) {
                *sum = factor.mul_add(vector, *sum);
            }
        }
    }
}
