//! Cutting a tile into the parts whose right factor is packed at once.

use super::STRIP_ROWS;
use super::vectors::{LINE, Vector};
use crate::matmul::cpu::Tile;

/// Two blocks are half of the second-level cache that a CPU with such vectors has at least.
const VECTORS_A_BLOCK: usize = 4 << 10;
/// The terms that are summed in registers, before they join the earlier ones.
const MAX_RUN_TERMS: usize = 256;
/// Memory is fastest in long pieces. So where the right factor's terms lie side by side, a block has several runs.
const MAX_RUNS: usize = 4;
/// Otherwise runs are half as long, and a block that few rows meet has only one, so that it can be wide.
const FEW_ROWS: usize = 256;
/// The left factor stays packed if it has at most 5 MiB, and meets so many columns. Otherwise each block packs it again.
const MAX_KEPT_ELEMENTS: usize = 5 << 18;
const MIN_KEEPING_COLUMNS: usize = 128;

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub tile: Tile<f32>,
    /// Its first term, and how many a run and the whole sums have.
    pub first: usize,
    pub run_terms: usize,
    pub all_terms: usize,
    /// Whether the microkernels read the left factor where it lies. Packing it then means fetching it into the cache.
    pub is_left_in_place: bool,
    /// The whole left factor, by its first element and its rows, if that is to stay packed.
    pub kept_factor: Option<(*const f32, usize)>,
}

impl Block {
    pub fn ends_sums(&self) -> bool {
        self.first + self.tile.sides[2] == self.all_terms
    }

    /// Whether its strips are among those of the factor that is `packed`.
    pub fn finds_strips_in(&self, packed: Option<(*const f32, usize)>) -> bool {
        packed.is_some() && packed == self.kept_factor
    }
}

/// All the blocks of some columns come before those of the next.
pub(super) fn blocks<V: Vector>(tile: Tile<f32>) -> impl Iterator<Item = Block> {
    let [rows, columns, depth] = tile.sides;
    let block_elements = VECTORS_A_BLOCK * V::LANES;
    let evenly =
        |all: usize, most: usize, step: usize| all.div_ceil(all.div_ceil(most / step * step)).next_multiple_of(step);
    let is_left_in_place = V::READS_ROWS_IN_PLACE && tile.left.strides[1] == 1;
    let keeps =
        tile.columns_a_thread >= MIN_KEEPING_COLUMNS && rows.next_multiple_of(STRIP_ROWS) * depth <= MAX_KEPT_ELEMENTS;
    let is_row_major = tile.right.strides[0] != 1;
    let run_terms = evenly(depth, if is_row_major { MAX_RUN_TERMS / 2 } else { MAX_RUN_TERMS }, 2 * LINE);
    let runs = match is_row_major {
        true if rows <= FEW_ROWS && tile.columns_a_thread * MAX_RUN_TERMS > block_elements => 1,
        true => 2,
        false if keeps => MAX_RUNS,
        false => 1,
    };
    let terms = evenly(depth, runs * run_terms, run_terms);
    let width = evenly(columns, block_elements / terms.max(MAX_RUN_TERMS / 2), V::PANEL_WIDTH);
    let block = move |left: usize, first: usize| Block {
        first,
        run_terms,
        all_terms: depth,
        is_left_in_place,
        kept_factor: keeps.then_some((tile.left.first, rows)),
        tile: Tile {
            left: tile.left.at(0, first),
            right: tile.right.at(first, left),
            result: tile.result.wrapping_add(left),
            bias: tile.bias.map(|bias| bias.wrapping_add(left)),
            sides: [rows, width.min(columns - left), terms.min(depth - first)],
            ..tile
        },
    };
    (0..columns).step_by(width).flat_map(move |left| (0..depth).step_by(terms).map(move |first| block(left, first)))
}
