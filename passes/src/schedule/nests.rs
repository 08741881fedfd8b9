//! The tiles of a nest, on either machine. A block has some rows of one batch, and walks over their columns.

use primfuse_dialects::{Atom, Binary, CpuTarget, DType, Expr, GpuTarget, GroupProduct, Multiplier, Result, Target};

use super::facts::Facts;
use super::job::Job;
use super::mapping::{Counter, Lanes, Mapping, NestTiles, Point, Team};
use super::split::{Scratch, split_nest};
use super::visibility::Visibility;
use crate::group::nest::{BATCH, COLUMN, Factor, Nest, ROW, moves_along};
use crate::group::{Copier, Group, Kind};

const WARP: i64 = 32;
const WARPS: i64 = 4;
/// The rows and columns of a block whose warps multiply, the fastest first. A warp with two tiles of rows reads each column
/// from shared memory half as often for its products.
const WARP_TILES: [[i64; 2]; 4] = [[128, 64], [128, 32], [64, 64], [64, 32]];
/// Of a thread's 255, those for fragments. Addresses and the pointwise ops need the rest.
const FRAGMENT_REGISTERS: i64 = 192;
/// What the driver keeps of a multiprocessor's shared memory for each block.
const RESERVED_BYTES: i64 = 1 << 10;

pub(super) fn map(job: &Job, facts: &Facts) -> Result<Mapping> {
    let (group, nest) = (&job.group, job.group.as_nest()?);
    let (tiles, threads, lanes) = match facts.target {
        Target::Cpu(cpu) => vector_tiles(group, &nest, cpu),
        Target::Gpu(gpu) => group_tiles(group, &nest, gpu)
            .or_else(|| warp_tiles(group, &nest, facts, gpu))
            .unwrap_or_else(|| thread_tiles(group, &nest, gpu)),
    };
    let row_tiles = group.axes[ROW].ceil_div(tiles.rows);
    let blocks = &group.axes[BATCH] * &row_tiles;
    // A CPU's joins in memory are not atomic.
    let is_serial = !facts.is_gpu() && job.accumulates_in_memory();
    let block = if is_serial { Counter::Row } else { Counter::Block }.up_to(&blocks);
    let (batch, row_tile) = (in_order_of_sharing(group, &block.floor_div(&row_tiles)), block.modulo(&row_tiles));
    // The blocks with the most to do go first, so that short ones fill the last wave.
    let row_tile = if sees_more_in_later_rows(group, &tiles) { row_tiles - 1 - row_tile } else { row_tile };
    let mut mapping = Mapping::new(if is_serial { Expr::ONE } else { blocks.clone() }, threads, Vec::new());
    mapping.row_trips = is_serial.then_some(blocks);
    mapping.row = Point::new(vec![batch, row_tile * tiles.rows], Lanes::line(lanes), []);
    mapping.team = Team { size: if tiles.by == Multiplier::Threads { 1 } else { 4 }, ..Team::ALONE };
    mapping.nest = Some(tiles);
    Ok(mapping)
}

/// The job with batches that have the same columns, as grouped heads do, joined into one, if their rows are few.
pub(super) fn with_batches_as_rows(job: &Job, facts: &Facts) -> Option<Job> {
    let (group, batch) = (&job.group, Expr::axis(BATCH, &job.group.axes[BATCH]));
    let rows = group.axes[ROW].as_const().filter(|&rows| rows < GroupProduct::ROWS as i64)?;
    let (factor, mut sharing) = (group.as_nest().ok()?.scores[0].of_column.node, i64::MAX);
    let needed = group.needed_by([factor], |_| false);
    for expr in group.nodes.iter().zip(needed).filter(|(_, needed)| *needed).flat_map(|(node, _)| node.exprs()) {
        expr.visit(&mut |atom| match atom {
            Atom::Binary(Binary::Div, dividend, divisor) if *dividend == batch => {
                sharing = sharing.min(divisor.as_const().unwrap_or(sharing));
            }
            _ => {}
        });
    }
    let batches = group.axes[BATCH].exact_div(&sharing.into()).filter(|_| sharing <= facts.hint(&group.axes[BATCH]))?;
    let mut joined = Group::new(&[batches, (sharing * rows).into()], group.reduced_axes());
    let own = joined.positions();
    let positions = [&own[BATCH] * sharing + own[ROW].floor_div(rows), own[ROW].modulo(rows), own[COLUMN].clone()];
    Copier::new(group, &positions).copy_writes(&mut joined, &mut |_, _, _| None);
    joined.as_nest().is_ok().then(|| Job::new(joined))
}

/// The jobs that share the columns of `job` out among blocks, if its rows are too few to fill the machine.
pub(super) fn split_up(job: &Job, facts: &Facts, scratch: &mut Scratch) -> Option<Vec<Job>> {
    /// Chunks are multiples of this, and so of the usual sides of a block mask.
    const MIN_CHUNK: i64 = 256;
    const BLOCKS_A_MULTIPROCESSOR: i64 = 2;
    const CPU_BLOCKS: i64 = 16;
    let (group, passes) = (&job.group, job.passes());
    let (rows, enough) = match facts.target {
        Target::Gpu(gpu) => (GroupProduct::ROWS as i64, BLOCKS_A_MULTIPROCESSOR * gpu.multiprocessors as i64),
        Target::Cpu(cpu) => (cpu.vector_bytes as i64 / 2, CPU_BLOCKS),
    };
    let blocks = &group.axes[BATCH] * group.axes[ROW].ceil_div(rows);
    let is_one_pass = passes.len() == 2 && group.writes.iter().all(|write| write.per_row && write.combine.is_none());
    (is_one_pass && facts.at_least(&group.axes[COLUMN], 4 * MIN_CHUNK) && facts.at_most(&blocks, enough / 2)).then(
        || {
            let chunk = facts.hint(&group.axes[COLUMN]).saturating_mul(facts.hint(&blocks)) / enough;
            split_nest(job, ((chunk / MIN_CHUNK).max(1)) * MIN_CHUNK, scratch)
        },
    )
}

/// Whether the factors may be taken as they are.
pub(super) fn can_multiply(by: Multiplier, group: &Group, nest: &Nest) -> bool {
    nest.column_factors().into_iter().map(|factor| group.nodes[factor.node].dtype).all(|dtype| match by {
        Multiplier::Threads => true,
        Multiplier::Warps => dtype.is_half() || dtype == DType::F32 && nest.allows_tf32,
        Multiplier::WarpGroups => dtype.is_half(),
    })
}

fn bytes(group: &Group, factors: &[Factor]) -> i64 {
    factors.iter().map(|factor| factor.width * group.nodes[factor.node].dtype.size() as i64).sum()
}

fn widths(factors: &[Factor]) -> i64 {
    factors.iter().map(|factor| factor.width).sum()
}

/// One warp group a block. Several small blocks drift apart on a multiprocessor, so that one multiplies while another
/// takes exponentials; the groups of one block would meet at every barrier.
fn group_tiles(group: &Group, nest: &Nest, gpu: &GpuTarget) -> Option<(NestTiles, i64, i64)> {
    let (rows, by) = (GroupProduct::ROWS as i64, Multiplier::WarpGroups);
    let sides = [[rows, 64], [rows, 32]].into_iter().find(|&sides| fits_on_chip(group, nest, gpu, sides));
    let [_, columns] = sides.filter(|_| gpu.has_warp_groups && can_multiply(by, group, nest))?;
    Some((NestTiles { rows, columns, by, holds_rows: false }, GroupProduct::THREADS as i64, 1))
}

fn fits_on_chip(group: &Group, nest: &Nest, gpu: &GpuTarget, [rows, columns]: [i64; 2]) -> bool {
    /// An upper bound on what pads each row of a factor in shared memory.
    const PADDING_BYTES: i64 = 48;
    let padded = |factors: &[Factor]| bytes(group, factors) + PADDING_BYTES * factors.len() as i64;
    let tiles = rows * padded(&nest.row_factors()) + 2 * columns * padded(&nest.column_factors());
    tiles + RESERVED_BYTES <= gpu.shared_bytes() as i64
}

fn warp_tiles(group: &Group, nest: &Nest, facts: &Facts, gpu: &GpuTarget) -> Option<(NestTiles, i64, i64)> {
    (gpu.has_ampere_instructions() && can_multiply(Multiplier::Warps, group, nest)).then_some(())?;
    let (threads, of_rows) = (WARPS * WARP, nest.row_factors());
    let registers = |[rows, columns]: [i64; 2], holds_rows: bool| {
        let point =
            4 * nest.scores.len() as i64 + score_reads(group).map(|(dtype, _)| dtype.size() as i64).sum::<i64>();
        let row = 4 * widths(&nest.values) + columns * point + if holds_rows { bytes(group, &of_rows) } else { 0 };
        rows * row / (4 * threads)
    };
    let [batch, all_rows] = [BATCH, ROW].map(|axis| facts.hint(&group.axes[axis]));
    let blocks = |rows: i64| batch.saturating_mul((all_rows + rows - 1) / rows);
    let can_skip = |[rows, columns]: [i64; 2]| Visibility::of_tiles(&mut group.clone(), rows, columns).any.is_some();
    let fitting = WARP_TILES.into_iter().filter(|&sides| fits_on_chip(group, nest, gpu, sides));
    let sides = fitting.min_by_key(|&sides| {
        let spills = (registers(sides, false) - FRAGMENT_REGISTERS).max(0);
        // Taller tiles must not leave multiprocessors idle, nor many of their own rows.
        let is_too_tall =
            sides[0] > 64 && (blocks(128) < 2 * gpu.multiprocessors as i64 || 8 * blocks(128) > 5 * blocks(64));
        (spills, !can_skip(sides), is_too_tall)
    })?;
    let holds_rows = registers(sides, true) < FRAGMENT_REGISTERS;
    Some((NestTiles { rows: sides[0], columns: sides[1], by: Multiplier::Warps, holds_rows }, threads, 1))
}

/// A GPU without its tensor cores: each thread has a row or two, whose factors and sums lie in shared memory.
fn thread_tiles(group: &Group, nest: &Nest, gpu: &GpuTarget) -> (NestTiles, i64, i64) {
    const COLUMNS: i64 = 16;
    let element = group.nodes[nest.scores[0].node].dtype.size() as i64;
    let row = element * (widths(&nest.row_factors()) + widths(&nest.values));
    let room = gpu.shared_bytes() as i64 / 2 - RESERVED_BYTES - 2 * COLUMNS * element * widths(&nest.column_factors());
    let rows = [128, 64].into_iter().find(|rows| rows * row <= room).unwrap_or(WARP);
    let (threads, columns) = ((rows / 2).max(WARP), if room < rows * row { COLUMNS / 4 } else { COLUMNS });
    (NestTiles { rows, columns, by: Multiplier::Threads, holds_rows: false }, threads, rows / threads)
}

/// Two vectors of rows. More columns would rescale the sums less often, but gain nothing for their longer code.
fn vector_tiles(group: &Group, nest: &Nest, cpu: &CpuTarget) -> (NestTiles, i64, i64) {
    let rows = 2 * (cpu.vector_bytes / group.nodes[nest.scores[0].node].dtype.size()) as i64;
    (NestTiles { rows, columns: 8, by: Multiplier::Threads, holds_rows: false }, 1, rows)
}

/// The dtype and the index of each read that has an element for every row and column, such as a bias.
fn score_reads(group: &Group) -> impl Iterator<Item = (DType, &Expr)> {
    let is_linear_in = |index: &Expr, axis: usize| {
        let position = Expr::axis(axis, &group.axes[axis]);
        index.terms().iter().any(|term| term.factors.iter().any(|atom| Some(atom) == position.as_atom()))
    };
    group.nodes.iter().filter_map(move |node| match &node.kind {
        Kind::Read { index, .. } if is_linear_in(index, ROW) && is_linear_in(index, COLUMN) => {
            Some((node.dtype, index))
        }
        _ => None,
    })
}

/// The batch to take in this `turn`. Those that read the same bias follow each other, while it is in the cache.
fn in_order_of_sharing(group: &Group, turn: &Expr) -> Expr {
    let (batch, mut period) = (Expr::axis(BATCH, &group.axes[BATCH]), None);
    for (_, index) in score_reads(group) {
        index.visit(&mut |atom| match atom {
            Atom::Binary(Binary::Mod, dividend, divisor) if *dividend == batch => period = Some(divisor.clone()),
            _ => {}
        });
    }
    let Some((sharing, period)) = period.and_then(|period| Some((group.axes[BATCH].exact_div(&period)?, period)))
    else {
        return turn.clone();
    };
    turn.modulo(&sharing) * period + turn.floor_div(sharing)
}

/// Whether the masks bound the columns only from above, by something that grows with the row, as a causal mask does.
fn sees_more_in_later_rows(group: &Group, tiles: &NestTiles) -> bool {
    let mut tested = group.clone();
    Visibility::of_tiles(&mut tested, tiles.rows, tiles.columns).any.is_some() && {
        let guards =
            group.nodes.iter().filter(|node| matches!(node.kind, Kind::Holds(_))).flat_map(|node| node.exprs());
        let terms = guards.filter(|guard| moves_along(guard, COLUMN)).flat_map(|guard| guard.terms());
        let mut of_rows = terms.filter(|term| moves_along(&(*term).clone().into(), ROW));
        of_rows.any(|term| term.coefficient > 0)
    }
}
