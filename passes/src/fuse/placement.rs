//! Store or recompute: which values get a place in memory, judged by the bytes and instructions that they cost.
//!
//! Storing is only a proposal. If all the users then merge with the producer, the value stays in registers.
//!
//! Each value has a [`Recipe`]: what a user would read and compute to make it again. With `a`, `b` and `c` of one size:
//!
//! ```text
//! s = a + b + c    two users; reads three times its own bytes   stored
//! t = -a           two users; reads as much as it is            recomputed, if `a` is small
//! u = s * t        one user                                     recomputed: reads `s` and `a`
//! m = sum(u)       too long to unroll                           required
//! r = s + t + m    returned                                     stored, in the result
//! ```

use bumpalo::Bump;
use primfuse_dialects::{
    DType, Expr, Function, Op, OpKind, Prim, Reduction, ScalarOp, Target, Targets, TensorType, Value, interrupt,
};

use rustc_hash::{FxHashMap, FxHashSet};

use super::demand::{Demand, demand, is_transparent};
use super::doubts::{Doubt, Doubts, OtherWay};
use super::recipe::{Recipe, Tally};

/// Reductions up to this many elements, such as a 3 by 3 window, become plain expressions.
pub(super) const MAX_UNROLLED_REDUCTION: i64 = 9;
/// So do these, if their terms are few elements seen many times, as in overlapping windows or sums over pairs of points.
pub(super) const MAX_UNROLLED_REUSE: i64 = 32;
/// Up to this many terms, there is no doubt about it.
const SURELY_UNROLLED: f64 = 4.0;
/// The ops of all the terms of such a reduction.
const MAX_UNROLLED_OPS: f64 = 1024.0;
/// From this many terms for each element read, they are such terms.
const REUSE: f64 = 2.0;
/// The fewest reads of a chain of outer products, and the fewest of its elements for each that is read.
const OUTER_READS: f64 = 4.0;
const OUTER_REUSE: f64 = 2.0;
/// Beyond this, a `cat` is stored instead of choosing among its parts at every element.
const MAX_INLINE_PARTS: usize = 4;
/// These bound the size of a group before merging, and the recursion that builds it.
const MAX_INLINE_OPS: usize = 96;
const MAX_INLINE_READS: usize = 24;
/// Instructions an element that are worth a trip through memory to avoid repeating.
const WORTH_SHARING: f64 = 50.0;
/// The same, for a value that a broadcast would recompute many times over a large tensor.
const WORTH_HOISTING: f64 = 20.0;
/// Over a very large one, all but the cheapest values are worth it: a launch takes about as long as this many instructions.
const CHEAP: f64 = 6.0;
const GPU_LAUNCH_INSTRUCTIONS: f64 = 1e8;
const CPU_LAUNCH_INSTRUCTIONS: f64 = 2e6;
/// The instructions and the reads of all the times that overlapping windows would compute a value again.
const MAX_REPEATED_INSTRUCTIONS: f64 = 100.0;
const MAX_REPEATED_READS: f64 = 24.0;
/// The same instructions, if they are of costly ops. A CPU can do far fewer for each byte that it moves.
const MAX_REPEATED_ON_A_CPU: f64 = 30.0;
const MAX_REPEATED_WITH_AVX512: f64 = 45.0;
/// A GPU allows twice the instructions if an op takes this many on average. Its units for the costlier ones are few.
const SIMPLE_OP: f64 = 1.5;
/// So it does for the first stage of a window with up to this many reads. A tile of neighbours shares most of that.
const MAX_TILED_READS: f64 = 3.0;
/// The instructions that each further read of such a value counts as, with its guard.
const REPEATED_READ: f64 = 3.0;
/// The same for each read that a CPU looks up, as it does along an unevenly resized line.
const LOOK_UP: f64 = 6.0;
/// Within this factor of those limits, either way may be the faster.
const DOUBTFUL: f64 = 2.0;
/// Elements, from which moving a tensor takes longer than a launch.
pub(super) const LARGE_TENSOR: f64 = (1 << 18) as f64;
/// A stored value is written once and read once, so its recipe must read this many times its bytes to lose.
const ROUND_TRIP: f64 = 2.0;
/// The same where shifted users would find most of what they read again in the cache, and for a mask, whose users mostly
/// read what it is made from anyway.
const SHIFTED_ROUND_TRIP: f64 = 3.5;
/// The share of a tensor from which a slice counts as all of it.
const OVERLAPPING_SLICE: f64 = 0.9;
/// More than one use. Slices count as fractions, whose sum may be rounded up.
const SEVERAL_USES: f64 = 1.01;
/// What an op on positions alone counts as.
const POSITION_WEIGHT: f64 = 0.25;
/// Windows are several times as large as what they are made of, so they get this many times the room before they are stored.
const WINDOWS_FACTOR: f64 = 4.0;
/// The same for a value that is about to be rounded, and then takes fewer bytes.
const NARROWED_FACTOR: f64 = 1.5;
/// The share of an exact op's instructions that its approximation takes.
const APPROXIMATE_COST: f64 = 0.4;

/// The number of elements that a reduction combines, if it is to be unrolled. A result that `spreads` back over a
/// larger tensor does better as a row, and so does a lone result, which may share a launch with longer rows.
///
/// `reused_ops` are those of one term, if the terms read the same elements again and again.
fn unrolled_length(operand: &TensorType, dims: &[usize], spreads: bool, reused_ops: Option<f64>) -> Option<i64> {
    let length = Expr::product(dims.iter().map(|&dim| &operand.shape[dim])).as_const()?;
    let longest = match reused_ops {
        _ if operand.numel() == length => 1,
        Some(ops) if ops * length as f64 <= MAX_UNROLLED_OPS => MAX_UNROLLED_REUSE,
        _ if spreads => 1,
        _ => MAX_UNROLLED_REDUCTION,
    };
    (length <= longest).then_some(length)
}

/// Whether a `cat` has each part written to its place: by a group of its own, or as a field of short records.
pub(super) fn is_written_in_parts(op: &Op) -> bool {
    matches!(op.kind, OpKind::Prim(Prim::Cat { .. })) && op.operands.len() > MAX_INLINE_PARTS
}

/// How a value reaches its users.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Placement {
    /// They compute it themselves.
    Recomputed,
    /// They could, but read it from memory.
    Stored,
    /// The same, because a broadcast would have them compute it many times.
    Hoisted,
    /// The same for a cheap value, only because there are several of them.
    Shared,
    /// It is in memory, or comes from an op that needs a group of its own.
    Required,
}

/// The placement of each value, some of which are `decided` already. The users of those that are `used_once` are
/// known to end in one group.
pub(super) fn place_values(
    function: &Function,
    targets: &Targets,
    doubts: &Doubts,
    decided: &FxHashMap<Value, Placement>,
    used_once: &FxHashSet<Value>,
) -> Vec<Placement> {
    let (definitions, arena) = (function.definitions(), &Bump::new());
    let demand = demand(function, &|value| numel(function, value), &|op| is_transparent(function, &definitions, op));
    let mut placements = vec![Placement::Required; function.types.len()];
    let (recipes, is_cut) = (vec![None; placements.len()], vec![false; placements.len()]);
    let results = function.body.ops.iter().flat_map(|op| &op.results);
    let largest = results.map(|&value| numel(function, value)).fold(0.0, f64::max);
    let mut placer = Placer { function, targets, doubts, largest, definitions, demand, arena, recipes, is_cut };
    for op in &function.body.ops {
        interrupt::checkpoint();
        let &[result] = &op.results[..] else { continue };
        if let Some(&placement) = decided.get(&result) {
            placements[result.index()] = placement;
        } else if let Some(recipe) = placer.recipe(op) {
            let placement = placer.placement(op, &recipe, used_once.contains(&result));
            placements[result.index()] = placement;
            placer.is_cut[result.index()] = placer.is_too_large(result, &recipe, 1.0);
            placer.recipes[result.index()] = (placement == Placement::Recomputed).then_some(recipe);
        }
    }
    placements
}

fn numel(function: &Function, value: Value) -> f64 {
    function.ty(value).as_tensor().map_or(1.0, |ty| function.sizes.hint(&ty.numel()) as f64)
}

struct Placer<'a> {
    function: &'a Function,
    targets: &'a Targets,
    doubts: &'a Doubts,
    /// The elements of the largest value.
    largest: f64,
    definitions: Vec<Option<&'a Op>>,
    demand: Demand,
    arena: &'a Bump,
    /// Those of the values so far that are recomputed.
    recipes: Vec<Option<Recipe<'a>>>,
    /// Whether each is stored because its formula was too large.
    is_cut: Vec<bool>,
}

impl<'a> Placer<'a> {
    fn numel(&self, value: Value) -> f64 {
        numel(self.function, value)
    }

    fn bytes(&self, value: Value) -> f64 {
        self.numel(value) * self.function.ty(value).dtype().map_or(0, |dtype| dtype.size()) as f64
    }

    /// How many taps each element of `value` is reduced from, if it is the result of windows.
    fn taps(&self, value: Value) -> Option<f64> {
        let is_reduction = |op: &&Op| matches!(op.kind, OpKind::Prim(Prim::Reduce { .. }));
        let terms = self.definitions[value.index()].filter(is_reduction)?.operands[0];
        self.recipes[terms.index()]?.is_windows.then(|| self.numel(terms) / self.numel(value).max(1.0))
    }

    /// What it takes to compute the result of `op` inside its users, if that can be done.
    fn recipe(&self, op: &Op) -> Option<Recipe<'a>> {
        let result = op.results[0];
        let reused_ops = op.operands.first().and_then(|&operand| {
            let terms = self.recipes[operand.index()]?;
            // A thread that took a whole gathered row would have its loads far from its neighbours'.
            let last = self.function.ty(operand).as_tensor()?.rank().checked_sub(1);
            let is_along_rows =
                matches!(&op.kind, OpKind::Prim(Prim::Reduce { dims, .. }) if dims.last().copied() == last);
            let has_few_elements = self.numel(operand) >= LARGE_TENSOR.max(REUSE * terms.distinct);
            (terms.is_windows || has_few_elements && !(terms.gathers_rows && is_along_rows)).then(|| terms.ops.total())
        });
        let work = own_work(self.function, op, self.demand.spreads[result.index()], reused_ops)?;
        let is_long = matches!(op.kind, OpKind::Prim(Prim::Reduce { .. })) && work > SURELY_UNROLLED;
        let terms = || self.numel(op.operands[0]);
        (!(is_long && self.overrules(OtherWay::ShortReductionApart, result, terms()))).then_some(())?;
        (work <= 1.0 || !self.sums_outer_products(op)).then_some(())?;
        let mut recipe = self.recipe_of_operands(op);
        recipe.follows_cut = op.operands.iter().any(|operand| {
            let at = operand.index();
            self.demand.is_a_link[at] && self.recipes[at].map_or(self.is_cut[at], |own| own.follows_cut)
        });
        if let (OpKind::Prim(prim), false) = (&op.kind, op.operands.is_empty()) {
            self.reindex(&mut recipe, op, prim, work);
        }
        // Arithmetic on positions alone goes into addresses and guards, or is shared by neighbours.
        let is_position = recipe.is_positional();
        let is_index = is_position && self.function.ty(result).dtype().is_some_and(|dtype| !dtype.is_float());
        recipe.instructions.add(self.arena, result, if is_index { POSITION_WEIGHT * work } else { work });
        recipe.ops.add(self.arena, result, if is_position { POSITION_WEIGHT } else { 1.0 });
        Some(recipe)
    }

    /// Whether `value` is a chain of products of tensors far smaller than itself, as a convolution's terms are.
    /// A tile of their sums shares the reads, in a loop.
    fn is_outer_products(&self, value: Value, recipe: &Recipe) -> bool {
        self.definitions[value.index()].is_some_and(|op| matches!(op.kind, OpKind::Scalar { op: ScalarOp::Fma, .. }))
            && recipe.reads.total() >= OUTER_READS
            && self.numel(value) >= OUTER_REUSE * recipe.distinct
    }

    fn sums_outer_products(&self, op: &Op) -> bool {
        let is_outer =
            |&terms: &Value| self.recipes[terms.index()].is_some_and(|own| self.is_outer_products(terms, &own));
        matches!(op.kind, OpKind::Prim(Prim::Reduce { kind: Reduction::Sum, .. })) && op.operands.iter().any(is_outer)
    }

    fn recipe_of_operands(&self, op: &Op) -> Recipe<'a> {
        let (result, arena, mut recipe) = (op.results[0], self.arena, Recipe::default());
        for (position, &operand) in op.operands.iter().enumerate() {
            let read = || Recipe::read(arena, operand, self.numel(operand), self.bytes(operand));
            let mut part = self.recipes[operand.index()].unwrap_or_else(read);
            let is_cat = matches!(op.kind, OpKind::Prim(Prim::Cat { .. }));
            let distinct = if is_cat { recipe.distinct + part.distinct } else { recipe.distinct.max(part.distinct) };
            recipe.distinct = distinct.min(self.numel(result));
            recipe.is_windows |= part.is_windows;
            recipe.gathers_rows |= part.gathers_rows;
            // Operands share work only where they are needed at the same index.
            match op.kind {
                OpKind::Prim(Prim::Gather { .. }) if position == 0 => {
                    part.tallies().into_iter().for_each(|tally| tally.collapse(arena, result, 1.0));
                }
                // An element reads only one part, but the code of each is there.
                OpKind::Prim(Prim::Cat { .. }) => {
                    for (tally, own) in [(&mut recipe.ops, &mut part.ops), (&mut recipe.reads, &mut part.reads)] {
                        *tally = Tally::one(arena, result, tally.total() + std::mem::take(own).total());
                    }
                }
                _ => {}
            }
            recipe.tallies().into_iter().zip(part.tallies()).for_each(|(tally, more)| tally.include(arena, *more));
        }
        recipe
    }

    /// Makes the `recipe` of the operands one for each element of the result, of which `op` takes `work` to make one.
    fn reindex(&self, recipe: &mut Recipe<'a>, op: &Op, prim: &Prim, work: f64) {
        let (result, source, arena) = (op.results[0], op.operands[0], self.arena);
        let ratio = self.numel(result) / self.numel(source).max(1.0);
        let rank = |value: Value| self.function.ty(value).as_tensor().map_or(0, |ty| ty.rank());
        let is_position = |index: &Value| self.recipes[index.index()].is_some_and(|own| own.is_positional());
        match prim {
            Prim::Gather { .. } => {
                let indices = &op.operands[1..];
                recipe.is_windows |= rank(result) > rank(source) && indices.iter().all(is_position);
                recipe.gathers_rows |= indices.last().is_some_and(is_position) && !indices.iter().all(is_position);
            }
            Prim::Reduce { .. } => recipe.is_windows = false,
            // Taps are reduced where they are. This is some other view by positions, as `as_strided` gives.
            Prim::Broadcast { .. } if ratio > 1.0 => recipe.is_windows = false,
            _ => {}
        }
        let copies = match prim {
            Prim::Reduce { .. } => work.max(1.0),
            // All the taps of a window share its result.
            Prim::Broadcast { .. } => 1.0 / self.taps(source).map_or(1.0, |taps| taps.min(ratio).max(1.0)),
            _ => 1.0,
        };
        for tally in [&mut recipe.instructions, &mut recipe.ops, &mut recipe.reads] {
            tally.collapse(arena, result, copies);
        }
        if matches!(prim, Prim::Broadcast { .. }) && recipe.is_positional() {
            recipe.instructions.collapse(arena, result, POSITION_WEIGHT);
        }
        // Large slices of one tensor are mostly the same memory, which a kernel reads once.
        if matches!(prim, Prim::Slice { .. }) && ratio >= OVERLAPPING_SLICE {
            return;
        }
        recipe.bytes.collapse(arena, result, if copies > 1.0 { 1.0 } else { ratio.min(1.0) });
    }

    /// Whether `value` is the result of windows along one dimension, and goes on to those along the next.
    fn is_a_stage(&self, value: Value) -> bool {
        self.demand.feeds_windows[value.index()] && self.taps(value).is_some()
    }

    /// Whether `op` is the only user of a scan, and rounds it. It then joins the scan, and fewer bytes go through memory.
    fn narrows_a_scan(&self, op: &Op) -> bool {
        let (OpKind::Scalar { op: ScalarOp::Convert, .. }, &[source]) = (&op.kind, &op.operands[..]) else {
            return false;
        };
        let is_scan =
            self.definitions[source.index()].is_some_and(|op| matches!(op.kind, OpKind::Prim(Prim::Scan { .. })));
        is_scan && self.demand.is_a_link[source.index()] && self.demand.narrowed[source.index()]
    }

    fn is_too_large(&self, value: Value, recipe: &Recipe, room: f64) -> bool {
        let size = (recipe.ops.total() / MAX_INLINE_OPS as f64).max(recipe.reads.total() / MAX_INLINE_READS as f64);
        let plain = if self.demand.narrowed[value.index()] { NARROWED_FACTOR } else { 1.0 };
        size / room
            > if recipe.is_windows || self.is_a_stage(value) || self.is_outer_products(value, recipe) {
                WINDOWS_FACTOR
            } else {
                plain
            }
    }

    /// Notes a doubt about `value`, which bears on so many `elements`, and says whether to go the other `way`.
    fn overrules(&self, way: OtherWay, value: Value, elements: f64) -> bool {
        let doubt = Doubt { way, elements: elements as i64 };
        let (ty, stored) = (self.function.ty(value).as_tensor(), (way == OtherWay::Recompute).then_some(value));
        ty.is_some_and(|ty| self.doubts.overrule(doubt, stored, self.targets.of(ty.device)))
    }

    fn placement(&self, op: &Op, recipe: &Recipe, is_used_once: bool) -> Placement {
        let (result, usual) = (op.results[0], self.placement_with(op, recipe, is_used_once, 1.0));
        let (way, other, elements) = match usual {
            Placement::Recomputed => {
                (OtherWay::Store, self.placement_with(op, recipe, is_used_once, 1.0 / DOUBTFUL), self.numel(result))
            }
            // A tile may fold what comes from positions into constants, as it does the weights of a resize.
            Placement::Hoisted if recipe.is_positional() && !self.is_too_large(result, recipe, 1.0) => {
                (OtherWay::Recompute, Placement::Recomputed, self.largest)
            }
            _ => (OtherWay::Recompute, self.placement_with(op, recipe, true, DOUBTFUL), self.numel(result)),
        };
        let is_other = (other == Placement::Recomputed) != (usual == Placement::Recomputed);
        if is_other && self.overrules(way, result, elements) { other } else { usual }
    }

    /// The placement if a recomputed value may cost `room` times as much as usual.
    fn placement_with(&self, op: &Op, recipe: &Recipe, is_used_once: bool, room: f64) -> Placement {
        let is_costly = recipe.instructions.total() > WORTH_SHARING * room.max(1.0);
        let (result, demand) = (op.results[0], &self.demand);
        let (at, is_large) = (result.index(), self.numel(result) >= LARGE_TENSOR);
        let (instructions, read, own) = (recipe.instructions.total(), recipe.bytes.total(), self.bytes(result));
        // Reading one small tensor again costs less than the launch that storing might take.
        let is_mask = self.function.ty(result).dtype() == Some(DType::Bool);
        let round_trip = if demand.shifted[at] || is_mask { SHIFTED_ROUND_TRIP } else { ROUND_TRIP };
        let saves_bytes = read >= round_trip * own && (recipe.reads.total() > 1.0 || is_large);
        let device = self.function.ty(result).as_tensor().map(|ty| ty.device);
        let target = device.map(|device| self.targets.of(device));
        let on_gpu = matches!(target, Some(Target::Gpu(_)));
        let is_costly_to_repeat = |times, repeats| cost_of_repeating(recipe, times, target, repeats) > room;
        let by_windows = if self.is_a_stage(result) { Repeats::OfAStage } else { Repeats::Shifted };
        let by_users = if demand.sliced[at] || demand.shifted[at] { Repeats::Shifted } else { Repeats::InPlace };
        let times = demand.uses[at].max(if on_gpu && read >= own { demand.unmasked_uses[at] } else { 0.0 });

        let launch = if on_gpu { GPU_LAUNCH_INSTRUCTIONS } else { CPU_LAUNCH_INSTRUCTIONS };
        let worth_hoisting = demand.repeated[at] && instructions >= WORTH_HOISTING
            || instructions >= CHEAP && instructions * demand.spread_over[at] >= launch;
        let looked_up_again = (demand.enlarged[at] - 1.0) * (instructions + LOOK_UP * recipe.reads.total());
        let worth_storing = is_costly_to_repeat(demand.overlaps[at], by_windows)
            || demand.written[at] && read >= own
            || demand.multiplied[at]
            || is_large && !on_gpu && looked_up_again >= MAX_REPEATED_ON_A_CPU
            || is_large && self.narrows_a_scan(op)
            // A formula that was cut joins up again, and its end is the one value that need go through memory.
            || recipe.follows_cut && !demand.is_a_link[at] && is_large;
        let is_costly_strip = demand.is_a_strip[at] && instructions >= WORTH_HOISTING;
        let worth_sharing = demand.uses[at] > SEVERAL_USES && !self.is_a_stage(result) && (saves_bytes || is_costly)
            || is_large && is_costly_to_repeat(times, by_users);
        let may_store =
            !recipe.is_windows && !is_transparent(self.function, &self.definitions, op) && !op.operands.is_empty();
        if may_store && worth_hoisting {
            Placement::Hoisted
        } else if self.is_too_large(result, recipe, room.max(1.0))
            || is_costly_strip
            || may_store && (worth_storing || worth_sharing && is_costly)
        {
            // Costly work does better in a group of its own in any case, which may get tiles.
            Placement::Stored
        } else if may_store && worth_sharing && !is_used_once {
            Placement::Shared
        } else {
            Placement::Recomputed
        }
    }
}

/// Where a value would be computed again.
#[derive(Clone, Copy, PartialEq)]
enum Repeats {
    /// At the same index, by users that may yet merge.
    InPlace,
    Shifted,
    /// The same, as the first stage of a window.
    OfAStage,
}

/// What following `recipe` so many `times` costs, in trips through memory.
fn cost_of_repeating(recipe: &Recipe, times: f64, target: Option<&Target>, repeats: Repeats) -> f64 {
    let instructions = recipe.instructions.total();
    let is_simple = instructions <= SIMPLE_OP * recipe.ops.total();
    let is_shared_by_tiles = repeats == Repeats::OfAStage && recipe.reads.total() <= MAX_TILED_READS;
    let most = match target {
        Some(Target::Gpu(_)) if is_simple || is_shared_by_tiles => 2.0 * MAX_REPEATED_INSTRUCTIONS,
        Some(Target::Cpu(cpu)) if !is_simple && repeats != Repeats::InPlace => {
            if cpu.vector_bytes > 32 {
                MAX_REPEATED_WITH_AVX512
            } else {
                MAX_REPEATED_ON_A_CPU
            }
        }
        _ => MAX_REPEATED_INSTRUCTIONS,
    };
    let (again, further_reads) = ((times - 1.0).max(0.0), (recipe.reads.total() - 1.0).max(0.0));
    (again * (instructions + REPEATED_READ * further_reads) / most).max(again * further_reads / MAX_REPEATED_READS)
}

/// The instructions an element that an op adds to its users; `None` if it cannot be recomputed inside them.
fn own_work(function: &Function, op: &Op, spreads: bool, reused_ops: Option<f64>) -> Option<f64> {
    match &op.kind {
        OpKind::Scalar { op, approx } => Some(f64::from(op.cost()) * if *approx { APPROXIMATE_COST } else { 1.0 }),
        OpKind::Prim(
            Prim::Scan { .. }
            | Prim::Sort { .. }
            | Prim::Contract { .. }
            | Prim::Scatter { .. }
            | Prim::Materialize
            | Prim::AsStrided,
        ) => None,
        OpKind::Prim(Prim::Reduce { dims, .. }) => {
            unrolled_length(function.ty(op.operands[0]).as_tensor()?, dims, spreads, reused_ops)
                .map(|length| length as f64)
        }
        OpKind::Prim(_) => (!is_written_in_parts(op)).then_some(0.0),
        _ => None,
    }
}
