//! A product under a mapping of tiles: the narrow factor is staged, the warps multiply, and their sums meet.

use primfuse_dialects::{DType, Error, Expr, KernelOp, Result, Type, Val, ensure};

use super::memory::{Address, Pointer};
use super::{Emitter, Frame};
use crate::group::{Kind, NodeId, Product};
use crate::schedule::facts::Facts;
use crate::schedule::mapping::{Counter, Lanes, Point, Sweep, Tiles, below};

const WARP: i64 = 32;
/// The lanes of an `mma`'s sums, the depths that a thread gives it, and the threads that share a row.
const QUAD: usize = 4;
const TILE_COLUMNS: i64 = 8;

/// A product as it is being written.
struct Multiplier<'e, 'a, 'b> {
    emitter: &'e Emitter<'a, 'b>,
    product: &'e Product,
    tiles: &'a Tiles,
    /// The narrow factors that wait in shared memory.
    staged: Vec<(NodeId, Pointer<'b>)>,
}

impl<'a, 'b> Emitter<'a, 'b> {
    pub(super) fn multiply(&self, tiles: &'a Tiles, facts: &Facts) -> Result<()> {
        let product = self.group.as_product(&|size| facts.hint(size)).filter(|product| product.dtype.is_half());
        let product = &product.ok_or_else(|| Error::invalid("only a product of 16-bit factors has tiles"))?;
        let is_direct = product.dots.iter().all(|dot| self.timings[dot.narrow].level == 0);
        ensure!(is_direct || tiles.staging.is_some(), "a factor that needs a reduction must be staged");
        let mut multiplier = Multiplier { emitter: self, product, tiles, staged: Vec::new() };
        ensure!(
            self.mapping.sweeps.iter().all(|sweep| multiplier.has_whole_steps(sweep)),
            "a sweep does not fit the tiles"
        );
        // The first weights set out before anything else, so that they arrive while the block does the rest.
        let mut first = self
            .mapping
            .sweeps
            .first()
            .filter(|sweep| sweep.trips.is_none())
            .map(|sweep| multiplier.load_weights(sweep));
        multiplier.stage(facts);
        let mut results = multiplier.load_for_results();

        let count = product.dots.len() * multiplier.row_tiles() * multiplier.column_tiles();
        let mut sums = vec![self.builder.constant(0, Type::Vector(DType::F32, QUAD)); count];
        for sweep in &self.mapping.sweeps {
            let weights = first.take();
            let add = |sums: &[Val<'b>]| {
                multiplier.add(sweep, weights.unwrap_or_else(|| multiplier.load_weights(sweep)), sums)
            };
            sums = match &sweep.trips {
                Some(trips) => self.repeat(Counter::Trip, trips, sums, add),
                None => add(&sums),
            };
        }
        let partial_sums = multiplier.share(&sums);
        for together in results.chunk_by_mut(|left, right| left.point.mask == right.point.mask) {
            multiplier.finish(&partial_sums, together);
        }
        Ok(())
    }
}

impl<'a, 'b> Multiplier<'_, 'a, 'b> {
    fn row_tiles(&self) -> usize {
        self.tiles.height as usize / 2
    }

    fn column_tiles(&self) -> usize {
        (self.tiles.columns as usize).div_ceil(TILE_COLUMNS as usize)
    }

    /// The depths that a thread takes in one step of `sweep`, and the wide points of a step.
    fn step_of(&self, sweep: &Sweep) -> (usize, usize) {
        let depth = sweep.partners.first().map_or(QUAD, |point| point.lanes.count());
        (depth, if self.tiles.along_depth { self.tiles.height as usize } else { depth })
    }

    fn has_whole_steps(&self, sweep: &Sweep) -> bool {
        let (depth, points) = self.step_of(sweep);
        let (steps, lanes) = (sweep.points.len() / points, depth * self.tiles.height as usize / points);
        depth.is_multiple_of(QUAD)
            && (sweep.points.len(), sweep.partners.len()) == (steps * points, steps * self.column_tiles())
            && sweep.points.iter().all(|point| point.lanes.count() == lanes)
            && sweep.partners.iter().all(|point| point.lanes.count() == depth)
    }

    fn frames(&self, points: &'a [Point]) -> Vec<Frame<'a, 'b>> {
        points.iter().map(|point| self.emitter.frame(point)).collect()
    }

    fn reads_among(&self, wanted: impl Fn(NodeId) -> bool) -> Vec<NodeId> {
        let nodes = &self.emitter.group.nodes;
        (0..nodes.len()).filter(|&id| matches!(nodes[id].kind, Kind::Read { .. }) && wanted(id)).collect()
    }

    fn load_weights(&self, sweep: &'a Sweep) -> Vec<Frame<'a, 'b>> {
        let (mut frames, wide) = (self.frames(&sweep.points), self.product.wide_nodes(self.emitter.group));
        self.emitter.evaluate(&mut frames, &self.reads_among(|id| wide[id]));
        frames
    }

    /// The frames of the thread's results, with what they read beside the sums.
    fn load_for_results(&self) -> Vec<Frame<'a, 'b>> {
        let (group, timings) = (self.emitter.group, &self.emitter.timings);
        let needed = group.needed_by(group.writes.iter().flat_map(|write| write.inputs()), |id| self.is_sum(id));
        let mut frames = self.frames(&self.tiles.results);
        if frames.len() == 1 {
            self.emitter.evaluate(&mut frames, &self.reads_among(|id| needed[id] && timings[id].level == 0));
        }
        frames
    }

    fn is_sum(&self, id: NodeId) -> bool {
        self.product.dots.iter().any(|dot| dot.node == id)
    }

    /// Has the whole block compute the narrow factors into shared memory, as a job of its own.
    fn stage(&mut self, facts: &Facts) {
        let (Some(mapping), outer) = (&self.tiles.staging, self.emitter) else { return };
        let staging = outer.job.staging(self.product, self.tiles.pitch);
        let mut pointers = outer.pointers.clone();
        for &(factor, buffer) in &staging.factors {
            let pointer = outer.shared(self.product.dtype, self.tiles.columns * self.tiles.pitch);
            pointers.insert(buffer, pointer.clone());
            self.staged.push((factor, pointer));
        }
        let counters = *outer.counters.borrow();
        let inner = Emitter::new(outer.builder, &staging.job, mapping, outer.sites, facts, pointers, counters);
        Emitter { launch_sizes: outer.launch_sizes.clone(), ..inner }.all_rows();
        outer.builder.effect(KernelOp::Barrier { cluster: false }, &[]);
    }

    /// A factor at a point. Both are zero past the end of the sum, since either may be infinite there.
    fn factor(&self, node: NodeId, frame: &Frame<'_, 'b>) -> Val<'b> {
        let value = frame.value(node).splat(frame.point.lanes.count());
        let is_zero_there =
            self.emitter.group.nodes[node].buffer().is_some() || self.staged.iter().any(|own| own.0 == node);
        let exists = (!is_zero_there).then(|| self.emitter.holds(&frame.point.mask, frame)).flatten();
        exists.map_or(value, |exists| exists.select(value, 0))
    }

    /// `sums`, with the products at one sweep's points added.
    fn add(&self, sweep: &'a Sweep, mut wide: Vec<Frame<'a, 'b>>, sums: &[Val<'b>]) -> Vec<Val<'b>> {
        let (emitter, mut sums, mut narrow) = (self.emitter, sums.to_vec(), self.frames(&sweep.partners));
        if self.staged.is_empty() {
            emitter.evaluate(&mut narrow, &self.product.narrow_factors());
        }
        let (depth, a_step) = self.step_of(sweep);
        for (wide, narrow) in wide.chunks_mut(a_step).zip(narrow.chunks_mut(self.column_tiles())) {
            for ((node, pointer), at) in
                self.staged.iter().flat_map(|own| (0..self.column_tiles()).map(move |at| (own, at)))
            {
                let address = Address { index: narrow[at].point.held_at.clone(), guard: narrow[at].point.mask.clone() };
                narrow[at].values[*node] = Some(emitter.load(pointer, &[(&address, &narrow[at])])[0]);
            }
            emitter.evaluate(wide, &self.product.dots.iter().map(|dot| dot.wide).collect::<Vec<_>>());
            let of_dots = sums.chunks_mut(self.row_tiles() * self.column_tiles());
            for (dot, sums) in self.product.dots.iter().zip(of_dots) {
                emitter.attribute_to(dot.node);
                let weights: Vec<Val> = wide.iter().map(|frame| self.factor(dot.wide, frame)).collect();
                let columns: Vec<Val> = narrow.iter().map(|frame| self.factor(dot.narrow, frame)).collect();
                (0..depth).step_by(QUAD).for_each(|first| self.add_tiles(&weights, &columns, first, sums));
            }
        }
        sums
    }

    /// One `mma` for each pair of tiles, on the thread's four depths from `first`.
    fn add_tiles(&self, weights: &[Val<'b>], columns: &[Val<'b>], first: usize, sums: &mut [Val<'b>]) {
        const PLACES: [(usize, usize); 8] = [(0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (0, 3), (1, 2), (1, 3)];
        for (tile, sums) in sums.chunks_mut(columns.len()).enumerate() {
            let element = |(row, depth): (usize, usize)| match (2 * tile + row, first + depth) {
                (row, depth) if self.tiles.along_depth => (weights[row], depth),
                (row, depth) => (weights[depth], row),
            };
            let rows = self.emitter.assemble(&PLACES.map(element)).splat(PLACES.len());
            for (column, sum) in columns.iter().zip(sums) {
                *sum =
                    self.emitter.builder.op(KernelOp::Mma, &[rows, column.pick(first..first + QUAD), *sum], sum.ty());
            }
        }
    }

    /// Puts the warp's sums into shared memory, as `[warp][column][row]` for each dot.
    fn share(&self, sums: &[Val<'b>]) -> Vec<Pointer<'b>> {
        let (emitter, &Tiles { height, width, columns, sharing, .. }) = (self.emitter, self.tiles);
        let thread = Counter::Thread.up_to(emitter.mapping.threads as i64);
        let (warp, quad) = (thread.floor_div(WARP).modulo(sharing), thread.floor_div(QUAD as i64).modulo(TILE_COLUMNS));
        let row = (thread.floor_div(WARP * sharing) * TILE_COLUMNS + quad) * height + Counter::Lane.up_to(height);
        let point = Point::new(Vec::new(), Lanes::line(height), []);
        let share_dot = |sums: &[Val<'b>]| {
            let buffer = emitter.shared(DType::F32, sharing * columns * width);
            for (tile, side) in (0..self.column_tiles()).flat_map(|tile| [(tile, 0), (tile, 1)]) {
                let column = thread.modulo(QUAD as i64) * 2 + tile as i64 * TILE_COLUMNS + side as i64;
                let own =
                    sums[tile..].iter().step_by(self.column_tiles()).flat_map(|&sum| [(sum, side), (sum, side + 2)]);
                let address = Address {
                    index: (&warp * columns + &column) * width + &row,
                    guard: vec![below(&column, &columns.into())],
                };
                emitter.store(
                    &buffer,
                    &address,
                    emitter.assemble(&own.collect::<Vec<_>>()),
                    &Frame { point: &point, values: Vec::new() },
                );
            }
            buffer
        };
        let buffers = sums.chunks(self.row_tiles() * self.column_tiles()).map(share_dot).collect();
        emitter.builder.effect(KernelOp::Barrier { cluster: false }, &[]);
        buffers
    }

    /// Joins the warps' sums of some results in a fixed order, and does all that follows them. They have one mask.
    fn finish(&self, partial_sums: &[Pointer<'b>], results: &mut [Frame<'a, 'b>]) {
        let (emitter, mask) = (self.emitter, &results[0].point.mask);
        emitter.only_if(mask, || {
            for (dot, buffer) in self.product.dots.iter().zip(partial_sums) {
                for result in results.iter_mut() {
                    let of_warp = |warp: i64| {
                        let index: Expr = &result.point.held_at + warp * self.tiles.columns * self.tiles.width;
                        emitter.load(buffer, &[(&Address { index, guard: Vec::new() }, result)])[0]
                    };
                    let sums = (0..self.tiles.sharing).map(of_warp).collect();
                    result.values[dot.node] = super::reducers::pairwise(sums, |left, right| left + right);
                }
            }
            let writes = &emitter.group.writes;
            emitter.evaluate(results, &writes.iter().flat_map(|write| write.inputs()).collect::<Vec<_>>());
            emitter.write_together(&Vec::from_iter(writes), results);
        });
    }
}
