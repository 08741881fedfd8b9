//! Tiles of `f32` with AVX2 or AVX-512.
//!
//! A layer's weights meet only some hundred rows, so a library waits for memory while it packs them. Here the next part of
//! each factor arrives during the arithmetic on this one. A *block* of the right factor is packed into *panels*, which
//! stay in the second-level cache while *strips* of the left one pass by. A thread packs those once for all its blocks.
//!
//! Each sum is joined from runs of terms that depend on the depth alone, so the threads do not change a result.

mod ahead;
mod blocks;
mod microkernel;
mod pack;
mod room;
mod vectors;

use std::arch::x86_64::{__m256, __m512};

use self::ahead::Ahead;
use self::blocks::blocks;
use self::microkernel::Sums;
use self::room::Room;
use self::vectors::{LINE, Vector};
use super::{Multiplier, Tile};

/// A multiple of every microkernel's height.
const STRIP_ROWS: usize = 24;

/// The one for this CPU, if it has the instructions.
pub(super) fn multiplier() -> Option<Multiplier<f32>> {
    /// Microkernels have so many rows: the first number, or at the end of a tile one of the others.
    macro_rules! for_vectors {
        ($features:literal, $vector:ty, [$tall:literal, $middle:literal, $short:literal]) => {{
            // Inlined, its addresses would be worked out for all the loops around it, and spill.
            #[inline(never)]
            #[target_feature(enable = $features)]
            unsafe fn compute<const ROWS: usize>(sums: &Sums, ahead: &mut [Ahead; 2], rate: usize) {
                // SAFETY: the caller vouches for the sums, and the CPU has these vectors.
                unsafe { sums.compute::<$vector, ROWS, $tall>(ahead, rate) }
            }
            #[target_feature(enable = $features)]
            unsafe fn multiplier(tiles: &mut dyn Iterator<Item = Tile<f32>>) {
                let for_rows = |rows: usize| match rows {
                    ..=$short => compute::<$short> as Microkernel,
                    _ if rows <= $middle => compute::<$middle>,
                    _ => compute::<$tall>,
                };
                // SAFETY: the caller vouches for the tiles, and the CPU has these vectors.
                unsafe { multiply::<$vector, $tall>(tiles, for_rows) }
            }
            multiplier as Multiplier<f32>
        }};
    }
    if is_x86_feature_detected!("avx512f") {
        return Some(for_vectors!("avx512f", __m512, [12, 8, 4]));
    }
    (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"))
        .then(|| for_vectors!("avx2,fma", __m256, [6, 4, 2]))
}

type Microkernel = unsafe fn(&Sums, &mut [Ahead; 2], usize);

/// A [`Multiplier`], given the microkernel for each number of rows up to `TALL`.
#[inline(always)]
unsafe fn multiply<V: Vector, const TALL: usize>(
    tiles: &mut dyn Iterator<Item = Tile<f32>>,
    microkernel: impl Fn(usize) -> Microkernel,
) {
    let panel_width = 2 * V::LANES;
    let mut blocks = tiles.flat_map(|tile| blocks(tile, panel_width)).peekable();
    // The left factor whose strips are all in the room.
    let mut packed = None;
    while let Some(block) = blocks.next() {
        let (tile @ Tile { sides: [rows, columns, depth], .. }, next) = (block.tile, blocks.peek());
        let (room, packs) = (Room::for_block(&block, panel_width), !block.finds_strips_in(packed));
        if block.ends_sums() {
            packed = block.kept_factor;
        }
        let turns = |rows: usize| (rows.div_ceil(TALL) * columns.div_ceil(panel_width) * (depth / LINE)).max(1);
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
            if packs {
                // SAFETY: as for the block.
                unsafe { pack::to_strip::<V, TALL>(tile.left.at(top, 0), [end - top, depth], strip) };
            }

            let mut ahead = [next_strip, next_block];
            for row in (top..end).step_by(TALL) {
                let sums = Sums {
                    strip: strip.wrapping_add((row - top) * depth.next_multiple_of(LINE)),
                    panels: room.panels,
                    unfinished: room.sums.wrapping_add(row * columns.next_multiple_of(panel_width)),
                    adds: block.first > 0,
                    run_terms: block.run_terms,
                    result: block.ends_sums().then_some(tile.result.wrapping_add(row * tile.pitch)),
                    pitch: tile.pitch,
                    bias: tile.bias,
                    sides: [TALL.min(end - row), columns, depth],
                };
                // SAFETY: these sums lie in the tile, and their factors in the room.
                unsafe { microkernel(sums.sides[0])(&sums, &mut ahead, rate) };
            }
            next_block = ahead[1];
        }
    }
}

/// The part of the left factor that becomes the strip at the row `top`.
fn strip_ahead(Tile { left, sides: [rows, _, depth], .. }: Tile<f32>, top: usize) -> Ahead {
    Ahead::of(left.at(top, 0), [STRIP_ROWS.min(rows - top), depth])
}
