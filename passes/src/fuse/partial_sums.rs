//! Reductions of the same data over different axes, as the gradients of several broadcast operands are.
//!
//! Each would be a pass over that data. If they have axes in common, all reduce those first, which one kernel can do, and
//! the rest of each is small:
//!
//! ```text
//! sum(g * x, [1, 2])  =>  sum(sum(g * x, [2]), [1])
//! sum(g, [0, 2])      =>  sum(sum(g, [2]), [0])
//! ```
//!
//! If no axis is common to all, some may still share the last axes, and the rest some others. The first steps of those are
//! then rows and [columns](super::column_sums), which also take one pass.

use std::collections::{BTreeMap, BTreeSet};

use primfuse_dialects::{Expr, Function, Op, OpKind, Prim, Reduction, Sizes, Target, Targets, TensorType, Value};

use super::column_sums::{ROW_LENGTHS, VECTOR_ELEMENTS, suits_bins};
use super::demand::{demand, is_transparent};
use super::folding::MAX_FOLDED_PARTS;

/// With fewer elements, a pass costs less than the launch that finishes a sum. A GPU has so many for each multiprocessor.
const MIN_CPU_ELEMENTS: i64 = 1 << 16;
const MIN_GPU_ELEMENTS: i64 = 1 << 13;
/// A first step over fewer elements would leave too much to write.
const MIN_COMMON_LENGTH: i64 = 16;

/// The sums down columns that a kernel of rows has the registers for.
const MAX_COLUMN_SUMS: usize = 6;
/// A row that is too long for that kernel is cut into pieces of about this length.
const BEST_PIECE: i64 = 1024;
const SHORTEST_PIECE: i64 = 256;

type Dims = BTreeSet<usize>;

/// What a reduction does first.
#[derive(Clone)]
enum FirstStep {
    Over(Dims),
    /// Over pieces of the last dimension, of this length.
    OverPieces(i64),
}

type FirstSteps = BTreeMap<Value, FirstStep>;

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

pub(super) fn with_common_first_steps(function: Function, targets: &Targets) -> Function {
    let all = clusters(&function, targets, true);
    let first_steps = all.iter().filter_map(|cluster| cluster.as_rows_and_columns(&function.sizes)).flatten().collect();
    // Reductions of one shape have more in common, so they choose before those of its parts do.
    [false, true].into_iter().fold(in_two_steps(function, &first_steps), |function, across_cuts| {
        let chosen =
            clusters(&function, targets, across_cuts).into_iter().filter(|own| own.moved.is_empty() != across_cuts);
        let first_steps = chosen.flat_map(|cluster| cluster.over_common_dims(&function.sizes)).collect();
        in_two_steps(function, &first_steps)
    })
}

impl Cluster<'_> {
    fn length(&self, dims: &Dims, sizes: &Sizes) -> i64 {
        sizes.hint(&Expr::product(dims.iter().map(|&dim| &self.shape[dim])))
    }

    /// What all the `sets` have, if that is worth a first step.
    fn common<'d>(&self, sets: impl Iterator<Item = &'d Dims>, sizes: &Sizes) -> Option<Dims> {
        let common = &sets.cloned().reduce(|left, right| &left & &right)? - &self.moved;
        (self.length(&common, sizes) >= MIN_COMMON_LENGTH).then_some(common)
    }

    fn as_rows_and_columns(&self, sizes: &Sizes) -> Option<FirstSteps> {
        let is_free = self.sets.values().all(|alike| !alike.is_fixed);
        (is_free && self.common(self.sets.keys(), sizes).is_none()).then_some(())?;
        let long = Vec::from_iter((0..self.shape.len()).filter(|&dim| self.shape[dim] != 1));
        (1..long.len()).find_map(|first| {
            let row = Dims::from_iter(long[first..].iter().copied());
            let (rows, columns): (Vec<_>, Vec<_>) = self.sets.iter().partition(|(dims, _)| dims.is_superset(&row));
            let column = self.common(columns.iter().map(|(dims, _)| *dims), sizes)?;
            let sums: usize = columns.iter().map(|(_, alike)| alike.results.len()).sum();
            let are_columns = columns.iter().all(|(dims, _)| dims.is_disjoint(&row));
            (!rows.is_empty() && are_columns && sums <= MAX_COLUMN_SUMS).then_some(())?;
            let along_rows = match Expr::product(row.iter().map(|&dim| &self.shape[dim])).as_const()? {
                length if suits_bins(length) => FirstStep::Over(row),
                length if long[first] + 1 == self.shape.len() => FirstStep::OverPieces(piece_of(length)?),
                _ => return None,
            };
            let sides = [(rows, along_rows), (columns, FirstStep::Over(column))];
            Some(
                sides
                    .iter()
                    .flat_map(|(sets, step)| sets.iter().flat_map(|(dims, alike)| alike.starting_with(dims, step)))
                    .collect(),
            )
        })
    }

    fn over_common_dims(mut self, sizes: &Sizes) -> FirstSteps {
        let (mut sets, rank, mut first_steps) = (std::mem::take(&mut self.sets), self.shape.len(), FirstSteps::new());
        // Sums down the columns of rows that are summed too have a better way to share the pass.
        let is_row = |dims: &&Dims| {
            ROW_LENGTHS.contains(&self.length(dims, sizes)) && dims.first() == Some(&(rank - dims.len()))
        };
        let columns = |rows: &Dims| (0..rank - rows.len()).filter(|&dim| self.shape[dim] != 1).collect::<Dims>();
        for dims in Vec::from_iter(sets.keys().filter(is_row).map(columns)) {
            sets.remove(&dims);
        }
        loop {
            let joins = |common: &Dims, dims: &Dims, alike: &Alike| {
                dims == common || !alike.is_fixed && dims.is_superset(common)
            };
            let served = |common: &Dims| sets.iter().filter(|(dims, alike)| joins(common, dims, alike)).count();
            let pairs = sets.keys().flat_map(|left| sets.keys().map(move |right| [left, right]));
            let commons =
                pairs.filter_map(|pair| self.common(pair.into_iter(), sizes)).filter(|common| served(common) > 1);
            let Some(common) = commons.max_by_key(|common| (served(common), self.length(common, sizes))) else {
                return first_steps;
            };
            let joined: BTreeMap<Dims, Alike>;
            (joined, sets) = sets.into_iter().partition(|(dims, alike)| joins(&common, dims, alike));
            let step = FirstStep::Over(common);
            first_steps.extend(joined.iter().flat_map(|(dims, alike)| alike.starting_with(dims, &step)));
        }
    }
}

impl Alike {
    /// Each result with `step`, unless that is all of its own `dims`.
    fn starting_with(&self, dims: &Dims, step: &FirstStep) -> impl Iterator<Item = (Value, FirstStep)> {
        let is_whole = matches!(step, FirstStep::Over(own) if own == dims);
        self.results.iter().filter(move |_| !is_whole).map(|&result| (result, step.clone()))
    }
}

/// A divisor of `length` that makes good rows: whole vectors if it can, and then near the best length.
fn piece_of(length: i64) -> Option<i64> {
    let pieces = (SHORTEST_PIECE..=*ROW_LENGTHS.end()).filter(|piece| length % piece == 0);
    pieces.min_by_key(|&piece| (-Expr::from(piece).alignment(VECTOR_ELEMENTS), piece.abs_diff(BEST_PIECE)))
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
    if reductions.clone().nth(1).is_none() {
        return Vec::new();
    }
    let definitions = function.definitions();
    let is_data = |value: &&Value| {
        !definitions[value.index()]
            .is_some_and(|op| matches!(op.kind, OpKind::Prim(Prim::Broadcast { .. } | Prim::Constant { .. })))
    };
    let mut leaders = Vec::from_iter(0..function.types.len());
    let keeps_dims = |op: &&Op| matches!(op.kind, OpKind::Scalar { .. }) || is_flip(function, op);
    for op in function.body.ops.iter().filter(keeps_dims).chain(cuts.clone().map(|(op, _)| op)) {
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
    clusters.into_values().collect()
}

fn is_flip(function: &Function, op: &Op) -> bool {
    let shape = |value: Value| function.ty(value).as_tensor().map(|ty| &ty.shape);
    matches!(op.kind, OpKind::Prim(Prim::Slice { .. })) && shape(op.operands[0]) == shape(op.results[0])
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

fn in_two_steps(mut function: Function, first_steps: &FirstSteps) -> Function {
    for mut op in std::mem::take(&mut function.body.ops) {
        if let (Some(first), OpKind::Prim(Prim::Reduce { kind, dims })) =
            (op.results.first().and_then(|own| first_steps.get(own)), op.kind.clone())
            && let Some(TensorType { dtype, mut shape, device, .. }) =
                function.ty(op.operands[0]).as_tensor().map(|ty| (**ty).clone())
        {
            let mut insert = |prim: Prim, shape: Vec<Expr>| {
                let result = function.new_value(TensorType::new(dtype, shape, device).into());
                function.body.ops.push(Op { kind: prim.into(), results: [result].into(), ..op.clone() });
                op.operands[0] = result;
            };
            let first = match first {
                FirstStep::Over(dims) => dims.clone(),
                &FirstStep::OverPieces(piece) => {
                    let pieces = shape.pop().unwrap_or_default().floor_div(piece);
                    shape.extend([pieces, piece.into()]);
                    insert(Prim::Reshape, shape.clone());
                    Dims::from([shape.len() - 1])
                }
            };
            let kept = Vec::from_iter((0..shape.len()).filter(|dim| !first.contains(dim)));
            insert(
                Prim::Reduce { kind, dims: first.into_iter().collect() },
                kept.iter().map(|&dim| shape[dim].clone()).collect(),
            );
            op.kind =
                Prim::Reduce { kind, dims: (0..kept.len()).filter(|&at| dims.contains(&kept[at])).collect() }.into();
        }
        function.body.ops.push(op);
    }
    function
}
