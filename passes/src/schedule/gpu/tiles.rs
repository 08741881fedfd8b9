//! Products of 16-bit factors, on tensor cores. The weights go from memory straight into registers.
//!
//! An `mma` takes 16 rows of the wide factor and 8 of the narrow one. A sum may run in any order, so a thread loads 16
//! consecutive bytes of a row, whatever depths the instruction has in mind, and takes the same depths of the narrow factor.
//! For 2,048 by 2,048 `bf16` weights, a block of 16 warps has 16 rows, and with `g = thread%32/4` and `q = thread%4`:
//!
//! ```text
//! wide row = 16*block + 2*g + (0, 1)       narrow row = g
//! depth    = 128*warp + 32*step + 8*q + lane       step = 0, 1, 2, 3, unrolled
//! ```
//!
//! That is 8 loads in flight, and 8 `mma`. The warps' sums then meet in shared memory. Where memory runs across the rows
//! instead, a thread's lanes are neighbouring rows, and it loads them at four depths.

use primfuse_dialects::{Expr, GpuTarget, Target};

use super::{WARP, ceil_div, next_power_of_two, rows};
use crate::group::{Group, Hint, Product};
use crate::schedule::facts::Facts;
use crate::schedule::footprint::MAX_ACCESS_BYTES;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Lanes, Mapping, Point, Sweep, Tiles, below};

/// The wide and the narrow rows of one `mma`, and the threads that share a row of it.
pub(crate) const TILE_ROWS: i64 = 16;
const TILE_COLUMNS: i64 = 8;
const QUAD: i64 = 4;
/// A block computes the narrow factor into shared memory if that has no more rows, and no more elements, than these.
pub(crate) const MAX_STAGED_ROWS: i64 = 16;
pub(crate) const MAX_STAGED_ELEMENTS: i64 = 32 << 10;
/// A warp has at most so many tiles of narrow rows. Further rows go to other blocks.
const MAX_COLUMN_TILES: i64 = 4;
/// A thread's loads in flight where each block has a multiprocessor, and so 128 registers a thread, to itself.
const LOADS_ALONE: i64 = 16;
/// Otherwise, for weights along the sums, fewer registers let more blocks take turns, which keeps memory busier.
const LOADS_IN_COMPANY: i64 = 4;
/// The tiles of wide rows in one warp, over all the dots.
const MAX_ROW_TILES: i64 = 4;
const MAX_WARPS: i64 = 16;
const MIN_WARPS: i64 = 4;
/// The warps that fit on a multiprocessor at 64 registers a thread.
const RESIDENT_WARPS: i64 = 32;
const MAX_PARTIAL_SUMS: i64 = 8 << 10;
/// Four-bit weights fill an access with this many.
const MAX_DEPTH_LANES: i64 = 32;

/// The job as a product for tensor cores.
pub(in crate::schedule) fn product_of(job: &Job, facts: &Facts) -> Option<Product> {
    let group = &job.group;
    let product = group.as_product(&|size| facts.hint(size))?;
    let has_tiles = facts.has_ampere_instructions()
        && product.dtype.is_half()
        && facts.hint(&group.count(&product.many)) >= TILE_ROWS / 2;
    let narrow_is_direct = || {
        let timings = group.timings();
        product.dots.iter().all(|dot| timings[dot.narrow].level == 0)
    };
    (has_tiles && (narrow_is_direct() || is_staged(job, &product, facts))).then_some(product)
}

/// The narrow rows to make room for, where `rows` is expected to be `hint`.
pub(crate) fn staged_rows(rows: &Expr, hint: i64) -> i64 {
    rows.as_const().unwrap_or(ceil_div(hint, TILE_COLUMNS).saturating_mul(TILE_COLUMNS)).max(1)
}

/// The narrow rows of a block.
fn block_columns(job: &Job, product: &Product, facts: &Facts) -> i64 {
    let few = job.group.count(&product.few);
    staged_rows(&few, facts.hint(&few)).min(MAX_COLUMN_TILES * TILE_COLUMNS)
}

fn longest_staged_row(product: &Product, columns: i64) -> i64 {
    MAX_STAGED_ELEMENTS / (columns * product.narrow_factors().len() as i64)
}

/// Whether loading one narrow row beside the weights would take the registers that let more blocks share a multiprocessor.
fn competes_for_registers(job: &Job, product: &Product, facts: &Facts) -> bool {
    /// A shorter row is loaded in a single step.
    const MIN_LENGTH: i64 = 1024;
    let (group, Target::Gpu(gpu)) = (&job.group, facts.target) else { return false };
    let tiles = facts.launch_total(&(group.count(&product.batch) * group.count(&product.many))) / TILE_ROWS;
    product.few.is_empty() && tiles > gpu.multiprocessors as i64 && facts.hint(&group.row_length()) >= MIN_LENGTH
}

fn is_staged(job: &Job, product: &Product, facts: &Facts) -> bool {
    let columns = block_columns(job, product, facts);
    (product.has_prologue(&job.group) || competes_for_registers(job, product, facts))
        && job.remaining.is_none()
        && columns <= MAX_STAGED_ROWS
        && facts.at_most(&job.group.count(&product.few), columns)
        && facts.at_most(&job.group.row_length(), longest_staged_row(product, columns))
}

/// The most tiles of wide rows for a warp that leave nearly every multiprocessor a block. Each matrix has `many` rows.
fn most_row_tiles(product: &Product, many: i64, all_rows: i64, gpu: &GpuTarget) -> i64 {
    let busy = gpu.multiprocessors as i64 - gpu.multiprocessors as i64 / 8;
    let most =
        (MAX_ROW_TILES / product.dots.len() as i64).min(all_rows / (TILE_ROWS * busy)).min(ceil_div(many, TILE_ROWS));
    1 << most.max(1).ilog2()
}

/// About how many blocks a product has for each matrix of its batch.
pub(crate) fn blocks_a_matrix(group: &Group, product: &Product, hint: Hint, gpu: &GpuTarget) -> i64 {
    let (many, (_, along_depth)) = (hint(&group.count(&product.many)), product.weights(group, hint));
    let all_rows = many.saturating_mul(hint(&group.count(&product.batch)));
    ceil_div(many, TILE_ROWS * if along_depth { 1 } else { most_row_tiles(product, many, all_rows, gpu) })
}

/// How the work is dealt out.
struct Shape {
    /// Whether the weights' memory runs along the sums.
    along_depth: bool,
    /// A thread's wide rows, and the depths that it takes of each in one step.
    height: i64,
    depth: i64,
    /// The narrow rows of a block.
    columns: i64,
    /// The warps that share their rows, and the sets of those in a block.
    sharing: i64,
    side_by_side: i64,
    /// The steps whose loads are in flight together.
    unroll: i64,
}

impl Shape {
    fn choose(job: &Job, product: &Product, facts: &Facts, gpu: &GpuTarget) -> Self {
        let (group, machines) = (&job.group, gpu.multiprocessors as i64);
        let (many, length) = (facts.hint(&group.count(&product.many)), facts.hint(&group.row_length()).max(1));
        let columns = block_columns(job, product, facts);

        let (weights, along_depth) = product.weights(group, &|size| facts.hint(size));
        let elements = facts.hint(&group.count(&product.batch)).saturating_mul(many).saturating_mul(length);
        let an_access = weights.map_or(0, |access| (elements / (access.bytes / MAX_ACCESS_BYTES).max(1)).max(1));
        let lanes = next_power_of_two(an_access).clamp(QUAD, MAX_DEPTH_LANES);

        // More rows for each warp make better use of the narrow factor and of each access, while the blocks suffice.
        let dots = product.dots.len() as i64;
        let all_rows = facts.launch_total(&(group.count(&product.batch) * group.count(&product.many)));
        let wanted =
            if along_depth { ceil_div(2 * columns * lanes, TILE_ROWS * TILE_COLUMNS * dots) } else { lanes / 2 };
        let row_tiles = 1 << wanted.min(most_row_tiles(product, many, all_rows, gpu)).max(1).ilog2();
        let depth = if along_depth { lanes.min(next_power_of_two(ceil_div(length, QUAD)).max(QUAD)) } else { QUAD };

        let loads = dots * if along_depth { 2 * row_tiles } else { QUAD };
        let (steps, tiles) = (ceil_div(length, QUAD * depth), ceil_div(all_rows, TILE_ROWS * row_tiles).max(1));
        let allowed = if tiles > machines && along_depth { LOADS_IN_COMPANY } else { LOADS_ALONE };
        let in_flight = (allowed / loads).max(1);
        // Few tiles leave room for more warps, which then have fewer steps each.
        let room = (RESIDENT_WARPS * machines / tiles).clamp(MIN_WARPS, MAX_WARPS);
        let useful = ceil_div(steps, if tiles <= machines { in_flight.min(2) } else { in_flight });
        let fitting = MAX_PARTIAL_SUMS / (dots * TILE_ROWS * row_tiles * columns);
        let sharing: i64 = 1 << room.min(useful).min(fitting).max(1).ilog2();
        let side_by_side = (MIN_WARPS / sharing).max(1);
        let unroll = in_flight.min(ceil_div(steps, sharing));
        Self { along_depth, height: 2 * row_tiles, depth, columns, sharing, side_by_side, unroll }
    }

    /// The wide rows of a block.
    fn width(&self) -> i64 {
        self.side_by_side * self.height * TILE_ROWS / 2
    }

    /// The wide and narrow rows, within its block, whose sums a thread finishes. If memory runs along the narrow rows, it
    /// takes neighbours, which it can store together.
    fn results(&self, threads: i64, is_along_few: bool) -> Vec<[Expr; 2]> {
        let (thread, width) = (Counter::Thread.up_to(threads), self.width());
        if !is_along_few {
            let numbers = (0..width * self.columns).step_by(threads as usize).map(|first| &thread + first);
            return numbers.map(|number| [number.modulo(width), number.floor_div(width)]).collect();
        }
        let each = ceil_div(self.columns, ceil_div(threads, width));
        let numbers = (0..width).step_by(threads as usize).map(|first| &thread + first);
        numbers
            .flat_map(|number| (0..each).map(move |at| [number.modulo(width), number.floor_div(width) * each + at]))
            .collect()
    }
}

/// The length of the chunks to cut the sums into, if the rows alone would leave multiprocessors idle.
pub(super) fn chunk(job: &Job, product: &Product, facts: &Facts, gpu: &GpuTarget) -> Option<i64> {
    /// What one block reads in about the time of the launch that joins the chunks.
    const MIN_CHUNK: i64 = 4096;
    let group = &job.group;
    let blocks = ceil_div(facts.launch_total(&(group.count(&product.batch) * group.count(&product.many))), TILE_ROWS);
    let is_short = || facts.at_most(&group.row_length(), 2 * MIN_CHUNK);
    if 2 * blocks > gpu.multiprocessors as i64 || is_staged(job, product, facts) || is_short() {
        return None;
    }
    let chunks = ceil_div(2 * gpu.multiprocessors as i64, blocks.max(1));
    Some(next_power_of_two(facts.hint(&group.row_length()) / chunks).max(MIN_CHUNK / 2))
}

pub(super) fn map(job: &Job, product: &Product, facts: &Facts, gpu: &GpuTarget) -> Mapping {
    let (group, shape) = (&job.group, Shape::choose(job, product, facts, gpu));
    let (many, few) = (group.count(&product.many), group.count(&product.few));
    let grid = [group.count(&product.batch), many.ceil_div(shape.width()), few.ceil_div(shape.columns)];
    let (blocks, threads) = (Expr::product(&grid), WARP * shape.sharing * shape.side_by_side);
    let (corner, thread) = (Counter::Block.up_to(&blocks).unflatten(&grid), Counter::Thread.up_to(threads));
    let (batch, top, left) = (&corner[0], &corner[1] * shape.width(), &corner[2] * shape.columns);
    let (warp, quad) = (thread.floor_div(WARP).modulo(shape.sharing), thread.floor_div(QUAD).modulo(TILE_COLUMNS));
    let own_row = (thread.floor_div(WARP * shape.sharing) * TILE_COLUMNS + &quad) * shape.height;

    // Rows past the end repeat earlier ones, and their sums are never written. Whole vectors stay whole.
    let wide_row = |offset: Expr| match many.is_multiple_of(&shape.height.into()) {
        true => {
            (&top + &own_row).floor_div(shape.height).minimum(many.floor_div(shape.height) - 1) * shape.height + offset
        }
        false => (&top + &own_row + offset).minimum(&many - 1),
    };
    let narrow_row = |tile: i64| (&left + (&quad + tile * TILE_COLUMNS).minimum(shape.columns - 1)).minimum(&few - 1);
    let at = |wide: &Expr, narrow: &Expr| Point::new(product.place(group, batch, wide, narrow), Lanes::line(1), []);
    let length = job.length_of(&at(&Expr::ZERO, &Expr::ZERO));
    let staged = is_staged(job, product, facts);
    // An odd number of 16-byte units between rows spreads a warp's reads over the banks.
    let pitch = if staged {
        ceil_div(facts.bound(&group.row_length()).min(longest_staged_row(product, shape.columns)), 64) * 64
            + if shape.depth == 8 { 32 } else { 8 }
    } else {
        0
    };

    let sweep = |trips: Option<Expr>, steps: Vec<Expr>, masked: bool| {
        let mut sweep = Sweep { trips, points: Vec::new(), partners: Vec::new() };
        for step in steps {
            let first = (step * QUAD + thread.modulo(QUAD)) * shape.depth;
            let point = |row: Point, depth: Expr, lanes: i64| {
                Point::in_row(group, &row, &depth, Lanes::line(lanes), masked.then(|| below(&depth, &length)))
            };
            let run = &first + Counter::Lane.up_to(shape.depth);
            if shape.along_depth {
                let rows = (0..shape.height).map(|row| at(&wide_row(row.into()), &Expr::ZERO));
                sweep.points.extend(rows.map(|row| point(row, run.clone(), shape.depth)));
            } else {
                let rows = at(&wide_row(Counter::Lane.up_to(shape.height)), &Expr::ZERO);
                sweep.points.extend((0..shape.depth).map(|depth| point(rows.clone(), &first + depth, shape.height)));
            }
            sweep.partners.extend((0..ceil_div(shape.columns, TILE_COLUMNS)).map(narrow_row).map(|row| Point {
                held_at: if staged { &row * pitch + &run } else { Expr::ZERO },
                ..point(at(&Expr::ZERO, &row), run.clone(), shape.depth)
            }));
        }
        sweep
    };
    // In each round, a warp takes `unroll` neighbouring steps.
    let round =
        |number: Expr| (0..shape.unroll).map(|step| (&number * shape.sharing + &warp) * shape.unroll + step).collect();
    let stride = shape.sharing * shape.unroll * QUAD * shape.depth;
    let (whole, rounds) = (length.floor_div(stride).maximum(1), group.row_length().ceil_div(stride));
    let mut sweeps = vec![sweep(None, round(Expr::ZERO), true)];
    if !(&rounds - 2).is_negative() {
        sweeps.push(sweep(Some(&whole - 1), round(Counter::Trip.up_to((rounds - 1).maximum(1)) + 1), false));
        if !length.is_multiple_of(&stride.into()) {
            sweeps.push(sweep(Some((&length - &whole * stride).minimum(1)), round(whole), true));
        }
    }

    let result = |[wide, narrow]: [Expr; 2]| {
        let (held_at, in_block) = (&narrow * shape.width() + &wide, below(&narrow, &shape.columns.into()));
        let (wide, narrow) = (&top + wide, &left + narrow);
        let mask = [in_block, below(&wide, &many), below(&narrow, &few)];
        Point { held_at, ..Point::new(product.place(group, batch, &wide, &narrow), Lanes::line(1), mask) }
    };
    let write = job.main_accesses(facts).into_iter().find(|access| access.is_write);
    let is_along_few = write.and_then(|write| write.inner_axis()).is_some_and(|axis| product.few.contains(&axis));
    let tiles = Tiles {
        along_depth: shape.along_depth,
        height: shape.height,
        width: shape.width(),
        columns: shape.columns,
        sharing: shape.sharing,
        results: shape.results(threads, is_along_few).into_iter().map(result).collect(),
        pitch,
        staging: staged.then(|| {
            let staging = job.staging(product, pitch);
            rows::within_block(&staging.job, facts, &blocks, threads, batch, shape.columns).into()
        }),
    };
    Mapping { tiles: Some(tiles), ..Mapping::new(blocks, threads, sweeps) }
}
