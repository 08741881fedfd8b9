//! Reductions of the same data over different axes, as the gradients of several broadcast operands are.
//!
//! Each would be a pass over that data. If they have axes in common, all reduce those first, which one kernel can do, and
//! the rest of each is small:
//!
//! ```text
//! sum(g * x, [1, 2])  =>  sum(sum(g * x, [2]), [1])
//! sum(g, [0, 2])      =>  sum(sum(g, [2]), [0])
//! ```

use std::collections::{BTreeMap, BTreeSet};

use primfuse_dialects::{Expr, Function, Op, OpKind, Prim, Reduction, Target, Targets, TensorType, Value};

use super::column_sums::ROW_LENGTHS;
use super::demand::{demand, is_transparent};
use super::folding::MAX_FOLDED_PARTS;

/// With fewer elements, a pass costs less than the launch that finishes a sum. A GPU has so many for each multiprocessor.
const MIN_CPU_ELEMENTS: i64 = 1 << 16;
const MIN_GPU_ELEMENTS: i64 = 1 << 13;
/// A first step over fewer elements would leave too much to write.
const MIN_COMMON_LENGTH: i64 = 16;

type Dims = BTreeSet<usize>;

/// The reductions over one set of dimensions.
#[derive(Default)]
struct Alike {
    results: Vec<Value>,
    /// Whether some result returns to the elements, as a norm's does, so that its rows must stay whole.
    is_fixed: bool,
}

/// Large reductions whose operands are connected by ops that leave most dimensions as they are.
#[derive(Default)]
struct Cluster<'f> {
    /// That of one operand. The others differ only along the `moved` dimensions.
    shape: &'f [Expr],
    /// Those along which some op between them slices or joins.
    moved: Dims,
    sets: BTreeMap<Dims, Alike>,
}

/// Reductions of one shape have more in common, so they choose before those of its parts do.
pub(super) fn with_common_first_steps(function: Function, targets: &Targets) -> Function {
    [false, true].into_iter().fold(function, |function, across_cuts| one_round(function, targets, across_cuts))
}

fn one_round(function: Function, targets: &Targets, across_cuts: bool) -> Function {
    let mut first_steps: BTreeMap<Value, Dims> = BTreeMap::new();
    for Cluster { shape, moved, mut sets } in clusters(&function, targets, across_cuts) {
        let length = |dims: &Dims| function.sizes.hint(&Expr::product(dims.iter().map(|&dim| &shape[dim])));
        // Sums down the columns of rows that are summed too have a better way to share the pass.
        let is_row =
            |dims: &&Dims| ROW_LENGTHS.contains(&length(dims)) && dims.first() == Some(&(shape.len() - dims.len()));
        let columns = |rows: &Dims| (0..shape.len() - rows.len()).filter(|&dim| shape[dim] != 1).collect::<Dims>();
        for dims in Vec::from_iter(sets.keys().filter(is_row).map(columns)) {
            sets.remove(&dims);
        }
        loop {
            let joins = |common: &Dims, dims: &Dims, alike: &Alike| {
                dims == common || !alike.is_fixed && dims.is_superset(common)
            };
            let served = |common: &Dims| sets.iter().filter(|(dims, alike)| joins(common, dims, alike)).count();
            let commons = sets.keys().flat_map(|left| sets.keys().map(move |right| left & right));
            let commons = commons.map(|common| &common - &moved);
            let commons = commons.filter(|common| length(common) >= MIN_COMMON_LENGTH && served(common) > 1);
            let Some(common) = commons.max_by_key(|common| (served(common), length(common))) else { break };
            let joined: BTreeMap<Dims, Alike>;
            (joined, sets) = sets.into_iter().partition(|(dims, alike)| joins(&common, dims, alike));
            for (dims, alike) in joined {
                first_steps
                    .extend(alike.results.into_iter().filter(|_| dims != common).map(|own| (own, common.clone())));
            }
        }
    }
    if first_steps.is_empty() { function } else { in_two_steps(function, &first_steps) }
}

fn clusters<'f>(function: &'f Function, targets: &Targets, across_cuts: bool) -> Vec<Cluster<'f>> {
    let numel = |value: Value| function.ty(value).as_tensor().map_or(1, |ty| function.sizes.hint(&ty.numel()));
    let is_large = |value: Value| match function.ty(value).as_tensor().map(|ty| targets.of(ty.device)) {
        Some(Target::Gpu(gpu)) => numel(value) >= MIN_GPU_ELEMENTS * gpu.multiprocessors as i64,
        _ => numel(value) >= MIN_CPU_ELEMENTS,
    };
    let reductions = function.body.ops.iter().filter_map(|op| match &op.kind {
        OpKind::Prim(Prim::Reduce { kind, dims }) if is_large(op.operands[0]) => Some((op, *kind, dims)),
        _ => None,
    });
    let cuts = function.body.ops.iter().filter(|_| across_cuts).filter_map(|op| Some((op, cut_dim(function, op)?)));
    if reductions.clone().nth(1).is_none() || across_cuts && cuts.clone().next().is_none() {
        return Vec::new();
    }
    let definitions = function.definitions();
    let is_data = |value: &&Value| {
        !definitions[value.index()]
            .is_some_and(|op| matches!(op.kind, OpKind::Prim(Prim::Broadcast { .. } | Prim::Constant { .. })))
    };
    let mut leaders = Vec::from_iter(0..function.types.len());
    let elementwise = function.body.ops.iter().filter(|op| matches!(op.kind, OpKind::Scalar { .. }));
    for op in elementwise.chain(cuts.clone().map(|(op, _)| op)) {
        for operand in op.operands.iter().filter(is_data) {
            let [own, other] = [op.results[0], *operand].map(|value| leader(&mut leaders, value.index()));
            leaders[own.max(other)] = own.min(other);
        }
    }

    let spreads =
        demand(function, &|value| numel(value) as f64, &|op| is_transparent(function, &definitions, op)).spreads;
    let mut clusters: BTreeMap<usize, Cluster> = BTreeMap::new();
    for (op, kind, dims) in reductions {
        let Some(ty) = function.ty(op.operands[0]).as_tensor() else { continue };
        let own = leader(&mut leaders, op.operands[0].index());
        let Cluster { sets, .. } = clusters.entry(own).or_insert(Cluster { shape: &ty.shape, ..Cluster::default() });
        let alike = sets.entry(dims.iter().copied().filter(|&dim| ty.shape[dim] != 1).collect()).or_default();
        alike.results.push(op.results[0]);
        alike.is_fixed |= kind != Reduction::Sum || spreads[op.results[0].index()];
    }
    for (op, dim) in cuts {
        clusters.entry(leader(&mut leaders, op.results[0].index())).and_modify(|own| _ = own.moved.insert(dim));
    }
    clusters.into_values().filter(|cluster| cluster.moved.is_empty() != across_cuts).collect()
}

/// The dimension along which `op` takes one of a few equal parts, or joins them, as a gate or a rotary embedding does.
fn cut_dim(function: &Function, op: &Op) -> Option<usize> {
    let (whole, parts) = match op.kind {
        OpKind::Prim(Prim::Slice { .. }) => (op.operands[0], &op.results[..]),
        OpKind::Prim(Prim::Cat { .. }) => (op.results[0], &op.operands[..]),
        _ => return None,
    };
    let [whole, part] = [whole, *parts.first()?].map(|value| function.ty(value).as_tensor().map(|ty| &ty.shape));
    let (whole, part) = whole.zip(part)?;
    let mut differing = (0..whole.len()).filter(|&dim| whole[dim] != part[dim]);
    let (Some(dim), None) = (differing.next(), differing.next()) else { return None };
    whole[dim].exact_div(&part[dim])?.as_const().is_some_and(|parts| parts <= MAX_FOLDED_PARTS).then_some(dim)
}

fn leader(leaders: &mut [usize], mut value: usize) -> usize {
    while leaders[value] != value {
        leaders[value] = leaders[leaders[value]];
        value = leaders[value];
    }
    value
}

fn in_two_steps(mut function: Function, first_steps: &BTreeMap<Value, Dims>) -> Function {
    for mut op in std::mem::take(&mut function.body.ops) {
        if let (Some(first), OpKind::Prim(Prim::Reduce { kind, dims })) =
            (op.results.first().and_then(|own| first_steps.get(own)), &op.kind)
            && let Some(ty) = function.ty(op.operands[0]).as_tensor()
        {
            let kept = Vec::from_iter((0..ty.rank()).filter(|dim| !first.contains(dim)));
            let shape = Vec::from_iter(kept.iter().map(|&dim| ty.shape[dim].clone()));
            let partial = function.new_value(TensorType::new(ty.dtype, shape, ty.device).into());
            let rest = (0..kept.len()).filter(|&at| dims.contains(&kept[at])).collect();
            let [step, last] = [first.iter().copied().collect(), rest].map(|dims| Prim::Reduce { kind: *kind, dims });
            function.body.ops.push(Op { kind: step.into(), results: [partial].into(), ..op.clone() });
            (op.kind, op.operands[0]) = (last.into(), partial);
        }
        function.body.ops.push(op);
    }
    function
}
