//! A nest's products by multiply-adds, with a thread's rows side by side in one vector.
//!
//! Each element of a column's factor then meets a whole vector, and no reduction crosses lanes. The rows' factors and
//! sums are kept transposed, a vector for each inner position.

use std::cell::RefCell;

use primfuse_dialects::{DType, Expr, Result, Type, Val, ensure};
use rustc_hash::FxHashMap;

use super::tiles::{Staged, find};
use super::{Finish, Products, Tiling, Vector};
use crate::group::NodeId;
use crate::group::nest::{Factor, Score};
use crate::schedule::emit::memory::{Address, Pointer};
use crate::schedule::mapping::{Counter, Lanes, Point};

/// The inner positions of one trip of a loop. A staged vector's length is a multiple of it.
const STEP: i64 = 4;

/// A factor's element, by its place among a trip's inner positions and among some columns.
type Elements<'f, 'b> = dyn Fn(usize, usize) -> Val<'b> + 'f;

pub(super) struct Vectors<'t, 'e, 'a, 'b> {
    tiling: &'t Tiling<'e, 'a, 'b>,
    dtype: DType,
    of_rows: Vec<(Factor, Pointer<'b>)>,
    of_columns: Vec<Staged<'b>>,
    sums: RefCell<FxHashMap<NodeId, Pointer<'b>>>,
}

fn padded(width: i64) -> i64 {
    (width as u64).next_multiple_of(STEP as u64) as i64
}

impl<'t, 'e, 'a, 'b> Vectors<'t, 'e, 'a, 'b> {
    pub fn new(tiling: &'t Tiling<'e, 'a, 'b>) -> Result<Self> {
        let (emitter, mapping) = (tiling.emitter, tiling.emitter.mapping);
        let has_rows =
            mapping.row.lanes.outer == 1 && mapping.row.lanes.inner * mapping.threads as i64 == tiling.tiles.rows;
        ensure!(has_rows && mapping.team.size == 1, "without tensor cores, each thread has a vector of the rows");
        let dtype = emitter.group.nodes[tiling.nest.scores[0].node].dtype;
        let chunks = (STEP / tiling.chunk(dtype)).max(1);
        let of_columns =
            tiling.nest.column_factors().into_iter().map(|factor| tiling.allocate(factor, dtype, chunks, true));
        let mut vectors =
            Self { tiling, dtype, of_rows: Vec::new(), of_columns: of_columns.collect(), sums: RefCell::default() };
        for factor in tiling.nest.row_factors() {
            let pointer = vectors.filled(factor.width, |inner| {
                let point =
                    tiling.point(Some(&vectors.row()), None, Some((inner.clone(), factor.width)), mapping.row.lanes);
                let (value, exists) =
                    (tiling.value_at(factor.node, &point), emitter.holds(&point.mask, &emitter.frame(&point)));
                exists.map_or(value, |exists| exists.select(value, 0)).to(dtype)
            });
            vectors.of_rows.push((factor, pointer));
        }
        Ok(vectors)
    }

    fn lanes(&self) -> Lanes {
        self.tiling.emitter.mapping.row.lanes
    }

    fn row(&self) -> Expr {
        self.tiling.thread() * self.lanes().inner + Counter::Lane.up_to(self.lanes().inner)
    }

    /// The columns whose scores one loop sums. On a CPU each takes two registers, and they may fill half of those.
    fn columns_in_registers(&self) -> usize {
        match self.tiling.emitter {
            emitter if emitter.is_gpu => self.tiling.tiles.columns as usize,
            emitter if emitter.vector_bytes >= 64 => 8,
            _ => 4,
        }
    }

    fn zero(&self) -> Val<'b> {
        self.tiling.emitter.builder.constant(0, Type::Vector(self.dtype, self.lanes().count()))
    }

    fn address(&self, inner: &Expr) -> Address {
        Address { index: inner * self.tiling.tiles.rows + self.row(), guard: Vec::new() }
    }

    fn load(&self, pointer: &Pointer<'b>, inner: &Expr) -> Val<'b> {
        let emitter = self.tiling.emitter;
        emitter.load(pointer, &[(&self.address(inner), &emitter.frame(&emitter.mapping.row))])[0]
    }

    fn store(&self, pointer: &Pointer<'b>, inner: &Expr, value: Val<'b>) {
        let emitter = self.tiling.emitter;
        emitter.store(pointer, &self.address(inner), value, &emitter.frame(&emitter.mapping.row));
    }

    fn for_each(&self, width: i64, body: impl FnOnce(&Expr)) {
        self.tiling
            .emitter
            .repeat(Counter::Step, &width.into(), Vec::new(), |_| (body(&Counter::Step.up_to(width)), Vec::new()).1);
    }

    /// New memory with the thread's `value` at each inner position.
    fn filled(&self, width: i64, value: impl FnOnce(&Expr) -> Val<'b>) -> Pointer<'b> {
        let pointer = self.tiling.emitter.shared(self.dtype, padded(width) * self.tiling.tiles.rows);
        self.for_each(padded(width), |inner| self.store(&pointer, inner, value(inner)));
        pointer
    }

    /// A loop over the inner positions. `body` gets a few at a time, and the factor's elements in these `columns` of the tile.
    fn along(
        &self,
        factor: Factor,
        columns: &[i64],
        initial: Vec<Val<'b>>,
        body: impl FnOnce(&[Expr], &Elements<'_, 'b>, Vec<Val<'b>>) -> Vec<Val<'b>>,
    ) -> Vec<Val<'b>> {
        let (emitter, staged, trips) =
            (self.tiling.emitter, find(&self.of_columns, factor), padded(factor.width) / STEP);
        // A CPU broadcasts from memory for nothing. A GPU pays for each access.
        let together = if emitter.is_gpu { STEP } else { 1 };
        let point = Point::new(Vec::new(), Lanes::line(together), []);
        emitter.repeat(Counter::Step, &trips.into(), initial, |carried| {
            let inner = Vec::from_iter((0..STEP).map(|offset| Counter::Step.up_to(trips) * STEP + offset));
            let loaded = RefCell::new(FxHashMap::default());
            let element = |place: usize, column: usize| {
                let (first, lane) = (place - place % together as usize, place % together as usize);
                let load = || {
                    let index = staged.index(&columns[column].into(), &(&inner[first] + Counter::Lane.up_to(together)));
                    emitter.load(&staged.pointer, &[(&Address { index, guard: Vec::new() }, &emitter.frame(&point))])[0]
                };
                loaded.borrow_mut().entry((first, column)).or_insert_with(load).pick([lane])
            };
            body(&inner, &element, carried.to_vec())
        })
    }
}

impl<'b> Products<'b> for Vectors<'_, '_, '_, 'b> {
    fn places(&self) -> (Vec<Expr>, Vec<Expr>, Lanes) {
        (vec![self.row()], (0..self.tiling.tiles.columns).map(Expr::from).collect(), self.lanes())
    }

    fn stage_columns(&self) {
        self.of_columns.iter().for_each(|staged| self.tiling.stage(staged, Expr::clone));
    }

    fn scores(&self, score: &Score) -> Vec<Val<'b>> {
        let (_, of_rows) =
            self.of_rows.iter().find(|(factor, _)| *factor == score.of_row).expect("every factor is staged");
        let all = Vec::from_iter(0..self.tiling.tiles.columns);
        let of_columns = |columns: &[i64]| {
            self.along(score.of_column, columns, vec![self.zero(); columns.len()], |inner, element, sums| {
                inner.iter().enumerate().fold(sums, |sums, (place, inner)| {
                    let rows = self.load(of_rows, inner);
                    sums.into_iter().enumerate().map(|(column, sum)| rows.fma(element(place, column), sum)).collect()
                })
            })
        };
        all.chunks(self.columns_in_registers()).flat_map(of_columns).collect()
    }

    fn zeros(&self, node: NodeId, factor: Factor) -> Vec<Val<'b>> {
        self.sums.borrow_mut().insert(node, self.filled(factor.width, |_| self.zero()));
        Vec::new()
    }

    fn add(&self, sums: &Vector<'_, 'b>, scales: Option<&[Val<'b>]>, weights: &[Val<'b>]) -> Vec<Val<'b>> {
        let pointer = &self.sums.borrow()[&sums.node];
        let weights: Vec<Val> = weights.iter().map(|weight| weight.to(self.dtype)).collect();
        let columns = Vec::from_iter(0..self.tiling.tiles.columns);
        self.along(sums.factor, &columns, Vec::new(), |inner, element, nothing| {
            // The tile's terms are summed first, so that the long sum rounds once for all of them. Each weight serves
            // all the inner positions in turn, since not all weights may fit in the registers.
            let firsts = Vec::from_iter((0..inner.len()).map(|place| weights[0] * element(place, 0)));
            let own = weights.iter().enumerate().skip(1).fold(firsts, |own, (column, weight)| {
                own.into_iter().enumerate().map(|(place, sum)| weight.fma(element(place, column), sum)).collect()
            });
            for (inner, own) in inner.iter().zip(own) {
                let old = self.load(pointer, inner);
                self.store(pointer, inner, scales.map_or_else(|| old + own, |scales| old.fma(scales[0], own)));
            }
            nothing
        })
    }

    fn for_each_result(&self, width: i64, sums: &[Vector<'_, 'b>], finish: &mut Finish<'_, 'b>) {
        self.for_each(width, |inner| {
            let values: Vec<Val> = sums.iter().map(|sum| self.load(&self.sums.borrow()[&sum.node], inner)).collect();
            finish(0, inner.clone(), self.lanes(), &values);
        });
    }
}
