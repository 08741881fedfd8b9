//! A nest's products on tensor cores.
//!
//! The sums of one `mma` lie in the threads as the first factor of the next does, so scores become weights where they
//! are. The order of the columns is free. Slots are given to them so that a thread's are eight in a row, and whatever
//! it reads beside them comes in full vectors.

use std::cell::OnceCell;

use primfuse_dialects::{DType, Expr, GroupProduct, KernelOp, Multiplier, Result, Type, Val, ensure};

use super::tiles::{Staged, find};
use super::{Finish, Products, Tiling, Vector};
use crate::group::NodeId;
use crate::group::nest::{Factor, Score};
use crate::schedule::emit::memory::Address;
use crate::schedule::mapping::{Counter, Lanes};

const WARP: i64 = 32;
/// The rows and columns of an `mma`.
const HEIGHT: usize = 16;
const WIDTH: usize = 8;
/// The threads that share a row, and the `mma`s across which a thread's columns are neighbours.
const QUAD: usize = 4;

pub(super) struct Fragments<'t, 'e, 'a, 'b> {
    tiling: &'t Tiling<'e, 'a, 'b>,
    of_rows: Vec<Staged<'b>>,
    of_columns: Vec<Staged<'b>>,
    /// For each of the rows' factors, its fragments if they stay in registers.
    held: Vec<OnceCell<Vec<Vec<Val<'b>>>>>,
    row_tiles: usize,
}

/// Swaps the number of a slot's `mma` in its group of four with that of its thread in the quad.
fn column_of(slot: &Expr) -> Expr {
    slot.floor_div(32) * 32 + slot.floor_div(2).modulo(4) * 8 + slot.floor_div(8).modulo(4) * 2 + slot.modulo(2)
}

/// The hardware cuts `f32` factors short. Half a unit of what remains, on average, makes that a rounding.
fn rounded(factor: Val) -> Val {
    if factor.dtype() == DType::F32 { factor * (1.0 + 0.72 / 2048.0) } else { factor }
}

impl<'t, 'e, 'a, 'b> Fragments<'t, 'e, 'a, 'b> {
    pub fn new(tiling: &'t Tiling<'e, 'a, 'b>) -> Result<Self> {
        let (mapping, tiles) = (tiling.emitter.mapping, tiling.tiles);
        let all_warps = HEIGHT as i64 * mapping.threads as i64 / WARP;
        let fits = all_warps > 0 && tiles.rows % all_warps == 0 && tiles.columns % (QUAD * WIDTH) as i64 == 0;
        let has_quads = (mapping.team.size, mapping.team.stride, mapping.row.lanes.count()) == (QUAD as i64, 1, 1);
        ensure!(fits && has_quads, "on tensor cores, warps have tiles of 16 by 32, and teams are four neighbours");
        // `ptxas` lets other values overwrite a first factor in registers that a loop's next trip still needs.
        let has_groups =
            mapping.threads.is_multiple_of(GroupProduct::THREADS) && tiles.rows == all_warps && !tiles.holds_rows;
        let fits = tiles.by == Multiplier::Warps || has_groups && tiles.columns as usize <= GroupProduct::MAX_SIDE;
        ensure!(fits, "a warp group has 64 rows, which it does not hold, and at most 256 columns");
        let allocate = |factors: Vec<Factor>, is_of_columns: bool| {
            let dtype = |factor: Factor| tiling.emitter.group.nodes[factor.node].dtype;
            factors
                .into_iter()
                .map(|factor| tiling.allocate(factor, dtype(factor), 2, is_of_columns))
                .collect::<Vec<_>>()
        };
        let (of_rows, of_columns) =
            (allocate(tiling.nest.row_factors(), false), allocate(tiling.nest.column_factors(), true));
        of_rows.iter().for_each(|staged| tiling.stage(staged, Expr::clone));
        let held = vec![OnceCell::new(); of_rows.len()];
        Ok(Self { tiling, of_rows, of_columns, held, row_tiles: (tiles.rows / all_warps) as usize })
    }

    fn lane(&self) -> Expr {
        self.tiling.thread().modulo(WARP)
    }

    fn first_row(&self, tile: usize) -> Expr {
        (self.tiling.thread().floor_div(WARP) * self.row_tiles as i64 + tile as i64) * HEIGHT as i64
    }

    /// Four matrices of 8 by 16 bytes. Each thread names a `slot`, and one of the two chunks of a `step`.
    fn load(&self, staged: &Staged<'b>, slot: Expr, step: usize, chunk: Expr, transposed: bool) -> Val<'b> {
        let (emitter, dtype) = (self.tiling.emitter, staged.pointer.val.dtype());
        let lanes = self.tiling.chunk(dtype);
        let index = emitter.scalar_index(&staged.index(&slot, &((chunk + 2 * step as i64) * lanes)));
        let ty = Type::Vector(dtype, lanes as usize);
        rounded(emitter.builder.op(KernelOp::LoadMatrices { transposed }, &[staged.pointer.val, index], ty))
    }

    fn steps(&self, staged: &Staged) -> usize {
        (staged.length / (2 * self.tiling.chunk(staged.pointer.val.dtype()))) as usize
    }

    /// The first factor of each tile of rows, for one step.
    fn row_fragments(&self, staged: &Staged<'b>, step: usize) -> Vec<Val<'b>> {
        let slot = |tile| self.first_row(tile) + self.lane().modulo(16);
        (0..self.row_tiles).map(|tile| self.load(staged, slot(tile), step, self.lane().floor_div(16), false)).collect()
    }

    /// Adds the product of each tile of `rows` with `columns` to its sum at `at`.
    fn multiply(&self, rows: &[Val<'b>], columns: Val<'b>, sums: &mut [Val<'b>], at: usize) {
        for (&row, sums) in rows.iter().zip(sums.chunks_mut(sums.len() / self.row_tiles)) {
            sums[at] = row.builder.op(KernelOp::Mma, &[row, columns, sums[at]], sums[at].ty());
        }
    }

    fn multiply_both(&self, rows: &[Val<'b>], columns: Val<'b>, sums: &mut [Val<'b>], pair: usize) {
        let half = columns.lanes() / 2;
        (0..2)
            .for_each(|side| self.multiply(rows, columns.pick(side * half..(side + 1) * half), sums, 2 * pair + side));
    }

    fn empty(&self, columns: i64) -> Vec<Val<'b>> {
        vec![
            self.tiling.emitter.builder.constant(0, Type::Vector(DType::F32, 4));
            self.row_tiles * columns as usize / WIDTH
        ]
    }

    /// The weights as the first factor of each tile of rows, from these `lanes` of the upper or lower row's `group`.
    fn weight_fragments(&self, weights: &[Val<'b>], group: usize, lanes: &[(usize, usize)]) -> Vec<Val<'b>> {
        let groups = weights.len() / (2 * self.row_tiles);
        let of_tile = |own: &[Val<'b>]| {
            let picked: Vec<_> = lanes.iter().map(|&(row, lane)| (own[row * groups + group], lane)).collect();
            self.tiling.emitter.assemble(&picked).splat(lanes.len())
        };
        weights.chunks(2 * groups).map(of_tile).collect()
    }

    fn scores_of_warp(
        &self,
        of_rows: &Staged<'b>,
        held: Option<&[Vec<Val<'b>>]>,
        of_columns: &Staged<'b>,
    ) -> Vec<Val<'b>> {
        let (columns, lane) = (self.tiling.tiles.columns, self.lane());
        let mut sums = self.empty(columns);
        for step in 0..self.steps(of_rows) {
            let rows = held.map_or_else(|| self.row_fragments(of_rows, step), |held| held[step].clone());
            for pair in 0..columns as usize / (2 * WIDTH) {
                let slot = lane.modulo(8) + lane.floor_div(16) * 8 + (2 * WIDTH * pair) as i64;
                let both = self.load(of_columns, slot, step, lane.floor_div(8).modulo(2), false);
                self.multiply_both(&rows, both, &mut sums, pair);
            }
        }
        sums
    }

    /// No instruction transposes 32-bit elements, so a thread fetches its own.
    fn add_in_tf32(&self, staged: &Staged<'b>, weights: &[Val<'b>], sums: &mut [Val<'b>]) {
        let (emitter, lane) = (self.tiling.emitter, self.lane());
        let frame = emitter.frame(&emitter.mapping.row);
        for step in 0..self.tiling.tiles.columns as usize / WIDTH {
            let first = 2 * (step % QUAD);
            let rows =
                self.weight_fragments(weights, step / QUAD, &[(0, first), (1, first), (0, first + 1), (1, first + 1)]);
            for tile in 0..staged.length as usize / WIDTH {
                let element = |side: i64| {
                    let slot = lane.modulo(4) * 2 + (step * WIDTH) as i64 + side;
                    let index = staged.index(&slot, &(lane.floor_div(4) + (tile * WIDTH) as i64));
                    (emitter.load(&staged.pointer, &[(&Address { index, guard: Vec::new() }, &frame)])[0], 0)
                };
                self.multiply(&rows, rounded(emitter.assemble(&[element(0), element(1)])), sums, tile);
            }
        }
    }
}

impl<'b> Products<'b> for Fragments<'_, '_, '_, 'b> {
    fn places(&self) -> (Vec<Expr>, Vec<Expr>, Lanes) {
        let row = |number: usize| self.first_row(number / 2) + self.lane().floor_div(4) + (number % 2 * 8) as i64;
        let column = |first: i64| self.lane().modulo(4) * 8 + Counter::Lane.up_to(8) + first;
        let columns = (0..self.tiling.tiles.columns).step_by(QUAD * WIDTH).map(column);
        ((0..2 * self.row_tiles).map(row).collect(), columns.collect(), Lanes::line(8))
    }

    fn stage_columns(&self) {
        self.of_columns.iter().for_each(|staged| self.tiling.stage(staged, column_of));
    }

    fn hold_rows(&self) {
        if self.tiling.tiles.holds_rows && self.held[0].get().is_none() {
            self.tiling.synchronize();
            for (staged, held) in self.of_rows.iter().zip(&self.held) {
                held.get_or_init(|| (0..self.steps(staged)).map(|step| self.row_fragments(staged, step)).collect());
            }
        }
    }

    fn scores(&self, score: &Score) -> Vec<Val<'b>> {
        let (of_rows, of_columns) = (find(&self.of_rows, score.of_row), find(&self.of_columns, score.of_column));
        let held =
            self.of_rows.iter().zip(&self.held).find(|(own, _)| own.factor == score.of_row).and_then(|own| own.1.get());
        let of_group = self.tiling.scores_of_group(of_rows, of_columns);
        let sums = of_group.unwrap_or_else(|| self.scores_of_warp(of_rows, held.map(Vec::as_slice), of_columns));
        let point = |tiles: &[Val<'b>], row: usize| {
            let lanes: Vec<_> = tiles.iter().flat_map(|&tile| [(tile, 2 * row), (tile, 2 * row + 1)]).collect();
            self.tiling.emitter.assemble(&lanes)
        };
        let rows = sums.chunks(sums.len() / self.row_tiles).flat_map(|own| [(own, 0), (own, 1)]);
        rows.flat_map(|(own, row)| own.chunks(QUAD).map(move |tiles| point(tiles, row))).collect()
    }

    fn zeros(&self, _: NodeId, factor: Factor) -> Vec<Val<'b>> {
        self.empty(find(&self.of_columns, factor).length)
    }

    fn add(&self, old: &Vector<'_, 'b>, scales: Option<&[Val<'b>]>, weights: &[Val<'b>]) -> Vec<Val<'b>> {
        let (staged, mut sums, lane) = (find(&self.of_columns, old.factor), old.parts.to_vec(), self.lane());
        for (sums, scales) in
            sums.chunks_mut(old.parts.len() / self.row_tiles).zip(scales.unwrap_or_default().chunks(2))
        {
            let scale = self.tiling.emitter.assemble(&[0, 0, 1, 1].map(|row| (scales[row], 0)));
            sums.iter_mut().for_each(|sum| *sum = *sum * scale);
        }
        let dtype = staged.pointer.val.dtype();
        let weights: Vec<Val> = weights.iter().map(|weight| rounded(weight.to(dtype))).collect();
        if dtype == DType::F32 {
            self.add_in_tf32(staged, &weights, &mut sums);
            return sums;
        }
        let lanes = [(0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (0, 3), (1, 2), (1, 3)];
        let of_step =
            |step| self.weight_fragments(&weights, step / 2, &lanes.map(|(row, lane)| (row, lane + step % 2 * 4)));
        let steps: Vec<_> = (0..self.tiling.tiles.columns as usize / HEIGHT).map(of_step).collect();
        if let Some(sums) = self.tiling.sums_of_group(&steps.concat(), staged, &sums) {
            return sums;
        }
        for (step, rows) in steps.iter().enumerate() {
            for pair in 0..self.steps(staged) {
                let both = self.load(staged, lane.modulo(16) + (step * HEIGHT) as i64, pair, lane.floor_div(16), true);
                self.multiply_both(rows, both, &mut sums, pair);
            }
        }
        sums
    }

    fn for_each_result(&self, width: i64, sums: &[Vector<'_, 'b>], finish: &mut Finish<'_, 'b>) {
        for row in 0..2 * self.row_tiles {
            for tile in 0..(width as usize).div_ceil(WIDTH) {
                let pair = |sum: &Vector<'_, 'b>| {
                    sum.parts[row / 2 * sum.parts.len() / self.row_tiles + tile].pick([row % 2 * 2, row % 2 * 2 + 1])
                };
                let inner = self.lane().modulo(4) * 2 + Counter::Lane.up_to(2) + (tile * WIDTH) as i64;
                finish(row, inner, Lanes::line(2), &sums.iter().map(pair).collect::<Vec<_>>());
            }
        }
    }
}
