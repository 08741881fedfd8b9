//! Tiles of `f32` with AVX2 or AVX-512.
//!
//! A layer's weights meet only some hundred rows, so a library waits for memory while it packs them. Here the next part of
//! each factor arrives during the arithmetic on this one. A *block* of the right factor is packed into *panels*, which
//! stay in the second-level cache while *strips* of the left one pass by.
//!
//! Each sum is joined from runs of terms that depend on the depth alone, so the threads do not change a result.

mod ahead;
mod microkernel;
mod pack;
mod vectors;

use std::arch::x86_64::{__m256, __m512};
use std::cell::RefCell;

use self::ahead::Ahead;
use self::microkernel::Sums;
use self::vectors::{LINE, Vector};
use super::{Multiplier, Tile};

/// Two blocks are half of a small second-level cache.
const BLOCK_ELEMENTS: usize = 32 << 10;
const MAX_TERMS: usize = 256;
const STRIP_ROWS: usize = 24;
/// No power of two, so that a strip's rows do not compete for the same places in the cache.
const STRIP_PITCH: usize = MAX_TERMS + LINE;
/// The terms between two turns at prefetching.
const TURN_TERMS: usize = 32;

thread_local! {
    /// A block and a strip, from the first whole cache line on. The last microkernel may read rows beyond the strip.
    static ROOM: RefCell<Vec<f32>> = RefCell::new(vec![0.0; LINE + BLOCK_ELEMENTS + 2 * STRIP_ROWS * STRIP_PITCH]);
}

/// The one for this CPU, if it has the instructions.
pub(super) fn multiplier() -> Option<Multiplier<f32>> {
    #[target_feature(enable = "avx2,fma")]
    unsafe fn narrow(tiles: &mut dyn Iterator<Item = Tile<f32>>) {
        // SAFETY: the caller vouches for the tiles, and the CPU has these vectors.
        unsafe { multiply::<__m256, 6, 4, 2>(tiles) }
    }
    #[target_feature(enable = "avx512f")]
    unsafe fn wide(tiles: &mut dyn Iterator<Item = Tile<f32>>) {
        // SAFETY: as above.
        unsafe { multiply::<__m512, 12, 8, 4>(tiles) }
    }
    if is_x86_feature_detected!("avx512f") {
        return Some(wide);
    }
    (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(narrow)
}

/// A part of a tile whose right factor is packed at once.
struct Block {
    tile: Tile<f32>,
    /// Whether the result holds the sums of earlier terms.
    adds: bool,
}

fn blocks(tile: Tile<f32>, panel_width: usize) -> impl Iterator<Item = Block> {
    let [rows, columns, depth] = tile.sides;
    let evenly =
        |all: usize, most: usize, step: usize| all.div_ceil(all.div_ceil(most / step * step)).next_multiple_of(step);
    let terms = evenly(depth, MAX_TERMS, TURN_TERMS);
    let width = evenly(columns, BLOCK_ELEMENTS / terms, panel_width);
    let block = move |left: usize, first: usize| Block {
        adds: first > 0,
        tile: Tile {
            left: tile.left.at(0, first),
            right: tile.right.at(first, left),
            result: tile.result.wrapping_add(left),
            pitch: tile.pitch,
            bias: tile.bias.map(|bias| bias.wrapping_add(left)),
            sides: [rows, width.min(columns - left), terms.min(depth - first)],
        },
    };
    (0..columns).step_by(width).flat_map(move |left| (0..depth).step_by(terms).map(move |first| block(left, first)))
}

/// A [`Multiplier`] whose microkernels have `TALL` rows, or at the end of a tile `MIDDLE` or `SHORT`.
#[inline(always)]
unsafe fn multiply<V: Vector, const TALL: usize, const MIDDLE: usize, const SHORT: usize>(
    tiles: &mut dyn Iterator<Item = Tile<f32>>,
) {
    let room = ROOM.with_borrow_mut(|room| room.as_mut_ptr());
    let panels = room.wrapping_add(room.align_offset(4 * LINE));
    let (strip, panel_width) = (panels.wrapping_add(BLOCK_ELEMENTS), 2 * V::LANES);
    let mut blocks = tiles.flat_map(|tile| blocks(tile, panel_width)).peekable();
    while let Some(Block { tile, adds }) = blocks.next() {
        let ([rows, columns, depth], next) = (tile.sides, blocks.peek().map(|block| block.tile));
        let turns = |rows: usize| rows.div_ceil(TALL) * columns.div_ceil(panel_width) * (depth / TURN_TERMS);
        let mut ahead = [Ahead::default(); 2];
        if let Some(next) = next {
            ahead[0] = Ahead::of(next.right, [next.sides[2], next.sides[1]], turns(rows));
        }
        // SAFETY: the caller vouches for the tile, and a block fits the room.
        unsafe { pack::to_panels::<V>(tile.right, [depth, columns], panels) };

        for top in (0..rows).step_by(STRIP_ROWS) {
            let (mut row, end) = (top, rows.min(top + STRIP_ROWS));
            if let Some((next, first)) = if end < rows { Some((tile, end)) } else { next.map(|next| (next, 0)) } {
                let sides = [STRIP_ROWS.min(next.sides[0] - first), next.sides[2]];
                ahead[1] = Ahead::of(next.left.at(first, 0), sides, turns(end - top));
            }
            // SAFETY: as for the block.
            unsafe { pack::copy::<V>(tile.left.at(top, 0), [end - top, depth], strip, STRIP_PITCH) };

            while row < end {
                // Few sums would wait for each other, so the last rows are shared out evenly.
                let height = if (TALL + 1..=2 * MIDDLE).contains(&(end - row)) { MIDDLE } else { TALL.min(end - row) };
                for left in (0..columns).step_by(panel_width) {
                    let result = tile.result.wrapping_add(row * tile.pitch + left);
                    let bias = tile.bias.map(|bias| (bias.wrapping_add(left), 0));
                    let sums = Sums {
                        strip: strip.wrapping_add((row - top) * STRIP_PITCH),
                        panel: panels.wrapping_add(left * depth),
                        result,
                        pitch: tile.pitch,
                        addend: if adds { Some((result.cast_const(), tile.pitch)) } else { bias },
                        sides: [height, panel_width.min(columns - left), depth],
                    };
                    // SAFETY: these sums lie in the tile, and their factors in the room.
                    unsafe {
                        match height {
                            _ if height > MIDDLE => sums.compute::<V, TALL>(&mut ahead),
                            _ if height > SHORT => sums.compute::<V, MIDDLE>(&mut ahead),
                            _ => sums.compute::<V, SHORT>(&mut ahead),
                        }
                    }
                }
                row += height;
            }
        }
    }
}
