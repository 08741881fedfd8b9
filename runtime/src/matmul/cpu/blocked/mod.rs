//! Tiles of `f32` with AVX2 or AVX-512.
//!
//! A layer's weights meet only some hundred rows, so a library waits for memory while it packs them. Here the next part of
//! each factor arrives during the arithmetic on this one. A *block* of the right factor is packed into *panels*, which
//! stay in the second-level cache while *strips* of the left one pass by. A thread packs those once for all its blocks,
//! or with AVX-512 reads their rows in place.
//!
//! Each sum is joined from runs of terms that depend on the depth and the layout alone, so the threads do not change a result.

mod ahead;
mod blocks;
mod microkernel;
mod pack;
mod room;
mod vectors;

use std::arch::x86_64::{__m256, __m512};

use self::ahead::Ahead;
use self::blocks::blocks;
use self::microkernel::{HEIGHT, Rows, Sums};
use self::room::Room;
use self::vectors::{LINE, Vector};
use super::{Multiplier, Tile};

/// A multiple of the microkernels' height.
const STRIP_ROWS: usize = 24;

/// The one for this CPU, if it has the instructions.
pub(super) fn multiplier() -> Option<Multiplier<f32>> {
    /// There is a microkernel for every height, and for each of these numbers of vectors.
    macro_rules! for_vectors {
        ($features:literal, $vector:ty, [$($vectors:literal),*]) => {{
            // Inlined, its addresses would be worked out for all the loops around it, and spill.
            #[inline(never)]
            #[target_feature(enable = $features)]
            unsafe fn compute<const ROWS: usize, const VECTORS: usize>(sums: &Sums, ahead: &mut [Ahead; 2], rate: usize) {
                // SAFETY: the caller vouches for the sums, and the CPU has these vectors.
                unsafe { sums.compute::<$vector, ROWS, VECTORS>(ahead, rate) }
            }
            #[target_feature(enable = $features)]
            unsafe fn multiplier(tiles: &mut dyn Iterator<Item = Tile<f32>>) {
                const MICROKERNELS: &[[Microkernel; HEIGHT]] =
                    &[$([
                    compute::<1, $vectors>,
                    compute::<2, $vectors>,
                    compute::<3, $vectors>,
                    compute::<4, $vectors>,
                    compute::<5, $vectors>,
                    compute::<6, $vectors>,
                ]),*];
                // SAFETY: the caller vouches for the tiles, and the CPU has these vectors.
                unsafe { multiply::<$vector>(tiles, MICROKERNELS) }
            }
            multiplier as Multiplier<f32>
        }};
    }
    if is_x86_feature_detected!("avx512f") {
        return Some(for_vectors!("avx512f", __m512, [1, 2, 3, 4]));
    }
    (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"))
        .then(|| for_vectors!("avx2,fma", __m256, [1, 2]))
}

type Microkernel = unsafe fn(&Sums, &mut [Ahead; 2], usize);

/// A [`Multiplier`], given the microkernels by their vectors and their rows.
#[inline(always)]
unsafe fn multiply<V: Vector>(tiles: &mut dyn Iterator<Item = Tile<f32>>, microkernels: &[[Microkernel; HEIGHT]]) {
    let panel_width = V::PANEL_WIDTH;
    let mut blocks = tiles.flat_map(|tile| blocks::<V>(tile)).peekable();
    // The left factor whose strips are all in the room.
    let mut packed = None;
    while let Some(block) = blocks.next() {
        let (tile @ Tile { sides: [rows, columns, depth], .. }, next) = (block.tile, blocks.peek());
        let (room, packs) = (Room::for_block(&block, panel_width), !block.finds_strips_in(packed));
        if block.ends_sums() {
            packed = block.kept_factor;
        }
        let turns = |rows: usize| (rows.div_ceil(HEIGHT) * columns.div_ceil(panel_width) * (depth / LINE)).max(1);
        let mut next_block = next
            .map_or_else(Ahead::default, |next| Ahead::of(next.tile.right, [next.tile.sides[2], next.tile.sides[1]]));
        // SAFETY: the caller vouches for the tile, and a block fits its room.
        unsafe { pack::to_panels::<V>(tile.right, [depth, columns], room.panels) };

        for top in (0..rows).step_by(STRIP_ROWS) {
            let (end, strip) = (rows.min(top + STRIP_ROWS), room.strip(top));
            let next_strip = match next {
                _ if end < rows && packs => strip_ahead(tile, end),
                Some(next) if end == rows && !next.finds_strips_in(packed) => strip_ahead(next.tile, 0),
                _ => Ahead::default(),
            };
            // The next block comes as late as a line in each turn allows, so that it is still in the cache when it is due.
            let is_due = end == rows || next_block.lines > turns(rows - end);
            let share = if is_due { next_block.lines * (end - top) / (rows - top) } else { 0 };
            let rate = (next_strip.lines + share).div_ceil(turns(end - top));
            if packs && !block.is_left_in_place {
                // SAFETY: as for the block.
                unsafe { pack::to_strip::<V>(tile.left.at(top, 0), [end - top, depth], strip) };
            }

            let mut ahead = [next_strip, next_block];
            // A microkernel of one or two rows waits for its panel, so rows that are not packed are shared out evenly.
            let height =
                if block.is_left_in_place { (end - top).div_ceil((end - top).div_ceil(HEIGHT)) } else { HEIGHT };
            for (row, place) in (top..end).step_by(height).zip((top..).step_by(HEIGHT)) {
                let sums = Sums {
                    rows: if block.is_left_in_place {
                        Rows { first: tile.left.at(row, 0).first, pitches: [tile.left.strides[0], LINE as isize] }
                    } else {
                        pack::in_strip(strip, row - top, depth)
                    },
                    panels: room.panels,
                    unfinished: room.sums.wrapping_add(place * columns.next_multiple_of(panel_width)),
                    adds: block.first > 0,
                    run_terms: block.run_terms,
                    result: block.ends_sums().then_some(tile.result.wrapping_add(row * tile.pitch)),
                    pitch: tile.pitch,
                    bias: tile.bias,
                    sides: [height.min(end - row), columns, depth],
                };
                // SAFETY: these sums lie in the tile, and their factors there or in the room.
                unsafe { run::<V>(microkernels, &sums, &mut ahead, rate) };
            }
            next_block = ahead[1];
        }
    }
}

/// Computes `sums` with one microkernel for their whole panels, and a narrower one for the rest.
#[inline(always)]
unsafe fn run<V: Vector>(microkernels: &[[Microkernel; HEIGHT]], sums: &Sums, ahead: &mut [Ahead; 2], rate: usize) {
    let in_whole_panels = sums.sides[1] / V::PANEL_WIDTH * V::PANEL_WIDTH;
    for sums in [sums.columns(0, in_whole_panels), sums.columns(in_whole_panels, V::PANEL_WIDTH)] {
        if let [rows, columns @ (1..), _] = sums.sides {
            let vectors = columns.min(V::PANEL_WIDTH).div_ceil(V::LANES);
            // SAFETY: the caller vouches for the sums.
            unsafe { microkernels[vectors - 1][rows - 1](&sums, ahead, rate) };
        }
    }
}

/// The part of the left factor that becomes the strip at the row `top`.
fn strip_ahead(Tile { left, sides: [rows, _, depth], .. }: Tile<f32>, top: usize) -> Ahead {
    Ahead::of(left.at(top, 0), [STRIP_ROWS.min(rows - top), depth])
}
