//! Fusion: from prims to launches of groups.
//!
//! 0. `nests` finds products that feed products, as in attention. `library` chooses which of the others to generate, and
//!    makes calls of the rest. `partial_sums` gives sums over different axes a first step in common, and
//!    `padded_sums` gives those of a tensor that is padded the points of the padding's kernel. `tied_sums` scatters terms straight
//!    into the product that they are added to.
//! 1. `placement` chooses the values that are worth a place in memory. The rest are recomputed by their users.
//! 2. `lower` turns each of those into a group of its own, with views composed into the indices of its reads.
//! 3. `merge` joins groups that touch the same elements at the same points, which removes most of that memory again.
//!    `column_sums` then moves sums across rows into the kernels that hold those rows, and `epilogue` and `prologue`
//!    join a product with the work after and before it. `moved_rows` gives a reduction to a user that reorders its rows.
//! 4. `versions` lets a scatter update its base, and `in_place` a write-back its input, if no one needs the old value.
//!    `overwrite` does the same for a new result, with an operand that dies there.
//! 5. `pack` orders the units and lets independent groups share a launch, and `emit` writes the program.
//!
//! Where a rule for a GPU's large tensors is unsure, `doubts` repeats steps 1 to 5 the other way, and keeps the faster form.

mod column_sums;
mod demand;
mod doubts;
mod emit;
mod enlarged;
mod epilogue;
mod folding;
mod formulas;
mod graph;
mod hidden;
mod in_place;
mod join;
mod library;
mod lower;
mod merge;
mod moved_rows;
mod names;
mod nests;
mod outline;
mod overwrite;
mod pack;
mod padded_sums;
mod partial_sums;
mod placement;
mod private;
mod product_limits;
mod prologue;
mod rebase;
mod recipe;
mod reuse;
mod rolls;
mod roots;
mod sharing;
mod takeover;
mod tied_sums;
mod turns;
mod versions;

use primfuse_dialects::{Function, Location, Module, OpKind, Prim, Result, Targets};

use self::graph::Graph;

/// A program whose prims have become launches.
#[derive(Clone, Debug)]
pub struct Fused {
    /// The program and its groups.
    pub module: Module,
    /// Why the remaining groups stayed apart.
    pub refusals: Vec<Refusal>,
}

/// A value that goes through memory from one group to the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The op that could not join its producer.
    pub location: Location,
    /// That producer. A product that stays with the library has none.
    pub producer: Option<Location>,
    /// A step that needs the producer and that the op needs, if that is the reason.
    pub between: Option<Location>,
    /// Why not.
    pub reason: String,
}

/// Fuses a program of prims and opaque ops, for the machines of `targets`.
///
/// `donated_inputs` are the positions, in rising order, of the parameters that the program may overwrite.
pub fn fuse(function: &Function, targets: &Targets, donated_inputs: &[usize]) -> Result<Fused> {
    fuse_with(function, targets, donated_inputs, false)
}

/// As [`fuse`], with a say on whether the `f32` products of nests may round their factors to TF32.
pub(crate) fn fuse_with(
    function: &Function,
    targets: &Targets,
    donated_inputs: &[usize],
    allows_tf32: bool,
) -> Result<Fused> {
    let mut refusals = Vec::new();
    let has_products = function.body.ops.iter().any(|op| matches!(op.kind, OpKind::Prim(Prim::Contract { .. })));
    let tied = has_products.then(|| tied_sums::with_tied_sums(function)).flatten();
    let function = tied.as_ref().unwrap_or(function);
    let chosen = has_products.then(|| library::choose(function, targets, allows_tf32, &mut refusals)).transpose()?;
    let function = reuse::reuse_copies(chosen.as_ref().unwrap_or(function));
    let function = partial_sums::with_common_first_steps(padded_sums::with_padded_sums(function), targets);
    let mut fused = doubts::fastest(function.body.ops.len(), targets, |doubts| {
        into_launches(roots::build_graph(&function, targets, allows_tf32, doubts)?, has_products, donated_inputs)
    })?;
    fused.refusals.splice(..0, refusals);
    Ok(fused)
}

/// The steps that follow merging.
fn into_launches(mut graph: Graph, has_products: bool, donated_inputs: &[usize]) -> Result<Fused> {
    let targets = graph.targets;
    if has_products {
        graph.remove_dead_writes();
        epilogue::move_products_to_users(&mut graph);
        prologue::inline_prologues(&mut graph, targets);
    }
    column_sums::fold_column_sums(&mut graph, targets);
    moved_rows::move_rows_to_users(&mut graph);
    graph.remove_dead_writes();
    graph.settle_doubts();
    versions::share_buffers_of_versions(&mut graph);
    in_place::resolve_write_backs(&mut graph);
    overwrite::overwrite_dead_operands(&mut graph, donated_inputs);
    let launches = pack::order_and_pack(&graph, targets);
    let module = emit::emit(&graph, launches)?;
    // A producer may have joined its users in another way since, or have turned out to be needless.
    let remains = |producer| graph.group(graph.resolve(producer)).is_some_and(|group| !group.writes.is_empty());
    let refusals =
        graph.refusals.iter().filter(|(producer, _)| remains(*producer)).map(|(_, own)| own.clone()).collect();
    Ok(Fused { module, refusals })
}
