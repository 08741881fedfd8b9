//! A nest: a block keeps its rows' factors on chip, and the columns' factors pass by in tiles.
//!
//! ```text
//! for each tile that the masks may show:
//!     start copying the next such tile
//!     scores     = products of the rows' factors with this tile's
//!     everything pointwise, by the emitter of all groups
//!     the rows' running maxima and sums
//!     their vectors += products of the weights with this tile's values
//! ```
//!
//! Only the two kinds of product differ between machines. They are [`Products`].

mod fragments;
mod sums;
mod tiles;
mod vectors;
mod walk;
mod warp_groups;

use primfuse_dialects::{Block, Expr, KernelOp, Multiplier, Result, ScalarOp, Val, ensure};

use super::{Emitter, Frame};
use crate::group::nest::{self, BATCH, COLUMN, Factor, Nest, ROW, Score};
use crate::group::{Kind, NodeId};
use crate::schedule::facts::Facts;
use crate::schedule::job::Pass;
use crate::schedule::mapping::{Counter, Lanes, NestTiles, Point, below};
use crate::schedule::nests::can_multiply;
use crate::schedule::visibility::Visibility;
use sums::{Parts, Sums};

/// The sums of one vector accumulator, for all the rows of a thread.
struct Vector<'s, 'b> {
    node: NodeId,
    factor: Factor,
    parts: &'s [Val<'b>],
}

/// The products of a nest. A thread's *points* are each of its rows at each of its columns, row by row.
trait Products<'b> {
    /// The thread's rows in the block, its columns in a tile, and the lanes of each of its points.
    fn places(&self) -> (Vec<Expr>, Vec<Expr>, Lanes);
    /// Starts bringing the columns' factors of tile `Trip` into the half `Stage` of their buffers.
    fn stage_columns(&self);
    /// Takes what it keeps of the rows' factors, once the first tile is on its way.
    fn hold_rows(&self) {}
    /// The product at each point.
    fn scores(&self, score: &Score) -> Vec<Val<'b>>;
    /// The parts of an empty accumulator that a loop has to carry.
    fn zeros(&self, node: NodeId, factor: Factor) -> Vec<Val<'b>>;
    /// The parts of `sums` times each row's scale, plus the points' weights times their columns' values.
    fn add(&self, sums: &Vector<'_, 'b>, scales: Option<&[Val<'b>]>, weights: &[Val<'b>]) -> Vec<Val<'b>>;
    /// Calls `finish` until it has seen all `width` inner positions of each row, with the sums that are there.
    fn for_each_result(&self, width: i64, sums: &[Vector<'_, 'b>], finish: &mut Finish<'_, 'b>);
}

/// Takes the number of one of the thread's rows, inner positions, their lanes, and a value for each accumulator.
type Finish<'f, 'b> = dyn FnMut(usize, Expr, Lanes, &[Val<'b>]) + 'f;

/// What all parts of a nest's code go by.
struct Tiling<'e, 'a, 'b> {
    emitter: &'e Emitter<'a, 'b>,
    nest: Nest,
    tiles: &'e NestTiles,
    /// Whether the rows, and the columns, end with a whole tile.
    is_whole: [bool; 2],
}

impl<'b> Tiling<'_, '_, 'b> {
    fn thread(&self) -> Expr {
        Counter::Thread.up_to(self.emitter.mapping.threads as i64)
    }

    /// The block's columns, of which the last chunk of a split has fewer.
    fn columns(&self) -> Expr {
        self.emitter.job.length_of(&self.emitter.mapping.row)
    }

    fn first_column(&self) -> Expr {
        Counter::Trip.up_to(self.emitter.group.axes[COLUMN].ceil_div(self.tiles.columns)) * self.tiles.columns
    }

    /// The point at a `row` of the block and a `column` of tile `Trip`, where it has them.
    fn point(&self, row: Option<&Expr>, column: Option<&Expr>, inner: Option<(Expr, i64)>, lanes: Lanes) -> Point {
        let (first, extents) = (&self.emitter.mapping.row.axes, [self.emitter.group.axes[ROW].clone(), self.columns()]);
        let row = row.map(|row| &first[ROW] + row);
        let column = column.map(|column| self.first_column() + column);
        let ends = [&row, &column].into_iter().zip(&extents).zip(self.is_whole).filter(|(_, is_whole)| !is_whole);
        let mut mask: Vec<Expr> = ends.filter_map(|((at, end), _)| Some(below(at.as_ref()?, end))).collect();
        mask.extend(inner.iter().map(|(at, width)| below(at, &(*width).into())));
        let axes = [Some(first[BATCH].clone()), row, column, inner.map(|(at, _)| at)];
        Point::new(axes.map(Option::unwrap_or_default).into(), lanes, mask)
    }

    fn value_at(&self, node: NodeId, point: &Point) -> Val<'b> {
        let mut frames = [self.emitter.frame(point)];
        self.emitter.evaluate(&mut frames, &[node]);
        frames[0].value(node).splat(point.lanes.count())
    }

    fn set(&self, counter: Counter, value: Val<'b>) {
        self.emitter.counters.borrow_mut()[counter as usize] = Some(value);
    }

    /// What `then` gives if `condition` holds, and else what `otherwise` gives.
    fn branch(
        &self,
        condition: Val<'b>,
        then: impl FnOnce() -> Vec<Val<'b>>,
        otherwise: impl FnOnce() -> Vec<Val<'b>>,
    ) -> Vec<Val<'b>> {
        let (builder, mut types) = (self.emitter.builder, Vec::new());
        let then = builder.region(Vec::new(), |_| {
            let results = then();
            types = results.iter().map(|result| result.ty()).collect();
            results
        });
        let regions: Vec<Block> = vec![then, builder.region(Vec::new(), |_| otherwise())];
        builder.op_with(KernelOp::If, &[condition], types, regions)
    }

    /// Waits until all the block's copies have arrived, and all its threads are done with the tile before.
    fn synchronize(&self) {
        if self.emitter.is_gpu {
            self.emitter.builder.effect(KernelOp::AwaitCopies, &[]);
            self.emitter.builder.effect(KernelOp::Barrier { cluster: false }, &[]);
        }
    }
}

impl<'b> Emitter<'_, 'b> {
    pub(super) fn nest(&self, tiles: &NestTiles, visibility: &Visibility, facts: &Facts) -> Result<()> {
        let nest = self.group.as_nest()?;
        ensure!(can_multiply(tiles.by, self.group, &nest), "{} cannot multiply these factors", tiles.by);
        ensure!(!self.is_gpu || self.mapping.row_trips.is_none(), "on a GPU, a nest's block has one tile of rows");
        match &self.mapping.row_trips {
            Some(trips) => {
                let mut outcome = Ok(());
                self.repeat(Counter::Row, trips, Vec::new(), |_| {
                    outcome = self.nested_rows(nest, tiles, visibility, facts);
                    Vec::new()
                });
                outcome
            }
            None => self.nested_rows(nest, tiles, visibility, facts),
        }
    }

    fn nested_rows(&self, nest: Nest, tiles: &NestTiles, visibility: &Visibility, facts: &Facts) -> Result<()> {
        let divides = |side: i64, axis: usize| facts.divides(side, &self.group.axes[axis]);
        let is_cut = self.job.remaining.as_ref().is_some_and(|rest| !rest.is_multiple_of(&tiles.columns.into()));
        let is_whole = [divides(tiles.rows, ROW), divides(tiles.columns, COLUMN) && !is_cut];
        let tiling = &Tiling { emitter: self, nest, tiles, is_whole };
        let products: &dyn Products = if tiles.by == Multiplier::Threads {
            &vectors::Vectors::new(tiling)?
        } else {
            &fragments::Fragments::new(tiling)?
        };
        let (rows, columns, lanes) = products.places();
        let at = |row| columns.iter().map(move |column| tiling.point(Some(row), Some(column), None, lanes));
        let points: Vec<Point> = rows.iter().flat_map(at).collect();
        let row_points: Vec<Point> =
            rows.iter().map(|row| tiling.point(Some(row), None, None, self.mapping.row.lanes)).collect();
        let block = Work { tiling, products, visibility, rows: &rows, points: &points };

        let mut row_frames: Vec<Frame> = row_points.iter().map(|point| self.frame(point)).collect();
        let (shown, mut vectors) = (tiling.shown_tiles(visibility.any), Vec::new());
        for (level, pass) in self.job.passes().iter().enumerate().filter(|(_, pass)| !pass.roots().is_empty()) {
            if level > 0 {
                tiling.synchronize();
            }
            vectors.extend(block.pass(pass, &shown, &mut row_frames));
        }
        block.finish(&mut row_frames, &vectors);
        Ok(())
    }
}

/// A thread's share of a nest.
struct Work<'w, 'e, 'a, 'b> {
    tiling: &'w Tiling<'e, 'a, 'b>,
    products: &'w dyn Products<'b>,
    visibility: &'w Visibility,
    rows: &'w [Expr],
    points: &'w [Point],
}

impl<'b> Work<'_, '_, '_, 'b> {
    /// Gives the `rows` the pass's numbers, and returns its vectors.
    fn pass(
        &self,
        pass: &Pass,
        shown: &walk::Shown<'b>,
        rows: &mut [Frame<'_, 'b>],
    ) -> Vec<(NodeId, Factor, Parts<'b>)> {
        let (emitter, sums) = (self.tiling.emitter, Sums::new(self, pass));
        let mut roots = pass.roots();
        roots.retain(|&root| self.tiling.nest.widths[root].is_none());
        let is_score = |id: NodeId| matches!(emitter.group.nodes[id].kind, Kind::Inner { .. });
        let needed = emitter.group.needed_by(roots.iter().copied(), |id| is_score(id) || emitter.is_row_value(id));
        let of_rows: Vec<NodeId> = (0..needed.len()).filter(|&id| needed[id] && emitter.is_row_value(id)).collect();
        emitter.evaluate(rows, &of_rows);

        let last = self.tiling.walk(shown, self.products, sums.initial(), &|state| {
            let mut frames: Vec<Frame> = self.points.iter().map(|point| emitter.frame(point)).collect();
            for (row, frames) in rows.iter().zip(frames.chunks_mut(self.points.len() / rows.len())) {
                frames.iter_mut().for_each(|frame| of_rows.iter().for_each(|&id| frame.values[id] = row.values[id]));
            }
            self.evaluate(&mut frames, &roots);
            frames.iter().for_each(|frame| emitter.write(&pass.writes, frame));
            sums.absorb(&frames, state)
        });
        sums.finish(&last, rows)
    }

    /// Evaluates `roots` at the thread's points of one tile.
    fn evaluate(&self, frames: &mut [Frame<'_, 'b>], roots: &[NodeId]) {
        let (emitter, nodes) = (self.tiling.emitter, &self.tiling.emitter.group.nodes);
        let shows = |id: NodeId| self.visibility.masks.iter().find(|(mask, _)| *mask == id).map(|(_, shows)| *shows);
        let is_skippable = |id: NodeId| self.visibility.all.is_some() && shows(id).is_some();
        let is_score = |id: NodeId| matches!(nodes[id].kind, Kind::Inner { .. });
        let needed_up_to = |ends: &dyn Fn(NodeId) -> bool| {
            let needed = emitter.group.needed_by(roots.iter().copied(), |id| ends(id) || emitter.is_row_value(id));
            (0..needed.len()).filter(move |&id| needed[id])
        };
        // Reads set out before the products, and arrive meanwhile.
        let always: Vec<NodeId> = needed_up_to(&|id| is_score(id) || is_skippable(id)).collect();
        let is_direct =
            |id: &NodeId| nodes[*id].buffer().is_some() && nodes[*id].inputs().is_empty() && !is_skippable(*id);
        emitter.evaluate(frames, &always.iter().copied().filter(is_direct).collect::<Vec<_>>());
        let all_shown = self.visibility.all.map(|all| self.tiling.test(all));
        let needed: Vec<NodeId> = needed_up_to(&is_score).collect();
        for score in self.tiling.nest.scores.iter().filter(|score| needed.contains(&score.node)) {
            emitter.attribute_to(score.node);
            frames
                .iter_mut()
                .zip(self.products.scores(score))
                .for_each(|(frame, own)| frame.values[score.node] = Some(own));
        }
        let values = |frames: &[Frame<'_, 'b>], id: NodeId| {
            frames.iter().map(|frame| frame.value(id).splat(frame.point.lanes.count())).collect::<Vec<_>>()
        };
        for id in always.into_iter().filter(|&id| nodes[id].is_map(ScalarOp::Select) && !emitter.is_row_value(id)) {
            let Some((all_shown, shows)) = all_shown.zip(shows(nodes[id].operands[0])) else { continue };
            let shown = nodes[id].operands[if shows { 1 } else { 2 }];
            emitter.evaluate(frames, &[shown]);
            let masked = || {
                let mut frames = frames.to_vec();
                emitter.evaluate(&mut frames, &[id]);
                values(&frames, id)
            };
            let results = self.tiling.branch(all_shown, || values(frames, shown), masked);
            frames.iter_mut().zip(results).for_each(|(frame, own)| frame.values[id] = Some(own));
        }
        emitter.evaluate(frames, roots);
    }

    /// Does the writes of the rows.
    fn finish(&self, rows: &mut [Frame<'_, 'b>], vectors: &[(NodeId, Factor, Parts<'b>)]) {
        let emitter = self.tiling.emitter;
        for writes in &emitter.group.row_writes_by_width() {
            let roots: Vec<NodeId> = writes.iter().flat_map(|write| write.inputs()).collect();
            let is_reduce = |id: NodeId| matches!(emitter.group.nodes[id].kind, Kind::Reduce { .. });
            let is_number = |id: NodeId| self.tiling.nest.widths[id].is_none();
            let needed = emitter.group.needed_by(roots.iter().copied(), |id| is_number(id) || is_reduce(id));
            emitter.evaluate(rows, &Vec::from_iter((0..needed.len()).filter(|&id| needed[id] && is_number(id))));
            let Some(width) = nest::width_of(&writes[0].index) else {
                emitter.only_if(&emitter.is_leader(), || rows.iter().for_each(|row| emitter.write(writes, row)));
                continue;
            };
            let own = vectors.iter().filter(|(node, ..)| needed[*node]);
            let sums: Vec<Vector> =
                own.map(|(node, factor, parts)| Vector { node: *node, factor: *factor, parts }).collect();
            self.products.for_each_result(width, &sums, &mut |row, inner, lanes, values| {
                let point = self.tiling.point(Some(&self.rows[row]), None, Some((inner, width)), lanes);
                let mut frames = [Frame { point: &point, values: rows[row].values.clone() }];
                sums.iter().zip(values).for_each(|(sum, &value)| frames[0].values[sum.node] = Some(value));
                emitter.evaluate(&mut frames, &roots);
                emitter.write(writes, &frames[0]);
            });
        }
    }
}
