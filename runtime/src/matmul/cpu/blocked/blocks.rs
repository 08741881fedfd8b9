//! Cutting a tile into the parts whose right factor is packed at once.

use super::STRIP_ROWS;
use super::vectors::LINE;
use crate::matmul::cpu::Tile;

/// Two blocks are half of the second-level cache that a CPU with such panels has at least.
const ELEMENTS_A_PANEL_COLUMN: usize = 2 << 10;
/// The terms that are summed in registers, before they join the earlier ones.
const MAX_RUN_TERMS: usize = 256;
/// Memory is fastest in long pieces. So where the right factor's terms lie side by side, a block has several runs.
const MAX_RUNS: usize = 4;
/// The left factor stays packed if it has at most 5 MiB, and meets so many columns. Otherwise each block packs it again.
const MAX_KEPT_ELEMENTS: usize = 5 << 18;
const MIN_KEEPING_COLUMNS: usize = 192;

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub tile: Tile<f32>,
    /// Its first term, and how many a run and the whole sums have.
    pub first: usize,
    pub run_terms: usize,
    pub all_terms: usize,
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
pub(super) fn blocks(tile: Tile<f32>, panel_width: usize) -> impl Iterator<Item = Block> {
    let [rows, columns, depth] = tile.sides;
    let evenly =
        |all: usize, most: usize, step: usize| all.div_ceil(all.div_ceil(most / step * step)).next_multiple_of(step);
    let keeps =
        tile.columns_a_thread >= MIN_KEEPING_COLUMNS && rows.next_multiple_of(STRIP_ROWS) * depth <= MAX_KEPT_ELEMENTS;
    let run_terms = evenly(depth, MAX_RUN_TERMS, 2 * LINE);
    let terms =
        if keeps && tile.right.strides[0] == 1 { evenly(depth, MAX_RUNS * run_terms, run_terms) } else { run_terms };
    let width = evenly(columns, ELEMENTS_A_PANEL_COLUMN * panel_width / terms.max(MAX_RUN_TERMS), panel_width);
    let block = move |left: usize, first: usize| Block {
        first,
        run_terms,
        all_terms: depth,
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
