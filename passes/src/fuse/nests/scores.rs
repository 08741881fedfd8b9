//! Follows a product's result to all that use it, with each value's index over the product's batch, rows and columns.

use indexmap::IndexMap;
use primfuse_dialects::{Atom, Expr, Function, Op, OpKind, Prim, ScalarOp, Sizes, TensorType, Value, VarKind};
use rustc_hash::FxHashSet;

use super::is_product;
use crate::copies::dense_order;
use crate::fuse::lower::reshaped_index;
use crate::group::nest::{self, BATCH, COLUMN, MAX_WIDTH, ROW};
use crate::refs::MAX_QUERIES;

/// These bound a nest's code, and the recursion that builds it.
pub(super) const MAX_OPS: usize = 256;
const MAX_EPILOGUE_OPS: usize = 32;
/// Each source has two factors on chip.
const MAX_SOURCES: usize = 2;

/// How a program's values reach each other.
pub(super) struct Flow<'f> {
    pub function: &'f Function,
    pub definitions: Vec<Option<&'f Op>>,
    sizes: Sizes,
    /// `None` stands for the caller.
    users: Vec<Vec<Option<&'f Op>>>,
    /// Whether a value is a source, or follows from one element by element.
    is_of_source: Vec<bool>,
}

impl<'f> Flow<'f> {
    pub fn new(function: &'f Function, sizes: &Sizes) -> Self {
        let count = function.types.len();
        let (users, is_of_source) = (vec![Vec::new(); count], vec![false; count]);
        let mut flow =
            Self { function, definitions: function.definitions(), sizes: sizes.clone(), users, is_of_source };
        function.body.results.iter().for_each(|result| flow.users[result.index()].push(None));
        for op in &function.body.ops {
            op.operands.iter().for_each(|operand| flow.users[operand.index()].push(Some(op)));
            let follows = keeps_elements(op) && op.operands.iter().any(|operand| flow.is_of_source[operand.index()]);
            if follows || flow.is_source(op) {
                flow.is_of_source[op.results[0].index()] = true;
            }
        }
        flow
    }

    pub fn hint(&self, size: &Expr) -> i64 {
        self.sizes.hint(size)
    }

    pub fn tensor(&self, value: Value) -> &'f TensorType {
        self.function.ty(value).as_tensor().expect("prims take and give tensors")
    }

    pub fn elements(&self, value: Value) -> i64 {
        self.hint(&self.tensor(value).numel())
    }

    pub fn sources(&self) -> impl Iterator<Item = Value> {
        self.function.body.ops.iter().filter(|op| self.is_source(op)).map(|op| op.results[0])
    }

    /// Whether `op` is a product of short sums with more than a few rows and columns.
    fn is_source(&self, op: &Op) -> bool {
        is_product(op) && {
            let ty = self.tensor(op.results[0]);
            ty.dtype.is_float()
                && self.is_width(self.depth(op))
                && self.elements(op.results[0]) > 0
                && ty.shape[ty.rank() - 2..].iter().all(|side| self.hint(side) > MAX_QUERIES)
        }
    }

    fn is_width(&self, size: &Expr) -> bool {
        (2..=MAX_WIDTH).contains(&self.hint(size))
    }

    fn depth(&self, product: &Op) -> &'f Expr {
        let left = self.tensor(product.operands[0]);
        &left.shape[left.rank() - 1]
    }

    /// The value that `factor` shows, by views, copies and conversions.
    pub fn before_widening(&self, mut factor: Value) -> Value {
        let is_copy = |op: &&Op| match op.kind {
            OpKind::Scalar { op, .. } => op == ScalarOp::Convert,
            _ => keeps_elements(op) || matches!(op.kind, OpKind::Prim(Prim::Broadcast { .. })),
        };
        while let Some(op) =
            self.definitions[factor.index()].filter(is_copy).filter(|_| !self.tensor(factor).dtype.is_half())
        {
            factor = op.operands[0];
        }
        factor
    }

    /// Whether users can compute an element of `value` from single elements of its operands.
    pub fn is_pointwise(&self, value: Value) -> bool {
        self.definitions[value.index()].is_some_and(|op| match &op.kind {
            OpKind::Prim(prim) => matches!(
                prim,
                Prim::Broadcast { .. }
                    | Prim::Permute { .. }
                    | Prim::Reshape
                    | Prim::Slice { .. }
                    | Prim::Gather { .. }
            ),
            other => matches!(other, OpKind::Scalar { .. }),
        })
    }

    /// The first values that follow from `roots` by pointwise ops.
    pub fn pointwise_from(&self, roots: impl Iterator<Item = Value>) -> FxHashSet<Value> {
        let (mut pending, mut reached) = (std::collections::VecDeque::from_iter(roots), FxHashSet::default());
        while let Some(value) = pending.pop_front().filter(|_| reached.len() < MAX_OPS) {
            let results = self.users[value.index()].iter().flatten().flat_map(|user| user.results.iter().copied());
            pending.extend(results.filter(|&result| self.is_pointwise(result) && reached.insert(result)));
        }
        reached
    }

    /// The values that `value` becomes, by elementwise ops and views, each the only use of the one before.
    pub fn epilogue(&self, value: Value, index: &[Expr], is_taken: impl Fn(Value) -> bool) -> Vec<(Value, Vec<Expr>)> {
        let next = |(value, index): &(Value, Vec<Expr>)| {
            let &[Some(user)] = &self.users[value.index()][..] else { return None };
            let is_value =
                matches!(user.kind, OpKind::Scalar { .. } | OpKind::Prim(Prim::Reshape | Prim::Permute { .. }));
            let result = *user.results.first().filter(|&&result| is_value && !is_taken(result))?;
            Some((result, self.moved(user, index, *value, result)?))
        };
        std::iter::successors(Some((value, index.to_vec())), next).skip(1).take(MAX_EPILOGUE_OPS).collect()
    }

    /// The place in `to` of the element at `index` of `from`. One is the result of `op`, and the other an operand.
    fn moved(&self, op: &Op, index: &[Expr], from: Value, to: Value) -> Option<Vec<Expr>> {
        let pick = |all: &[Expr], dims: &[usize]| dims.iter().map(|&dim| all[dim].clone()).collect::<Vec<_>>();
        let put = |picked: &[Expr], dims: &[usize]| {
            let mut all = picked.to_vec();
            dims.iter().zip(picked).for_each(|(&dim, at)| all[dim] = at.clone());
            all
        };
        let (old, new) = (self.tensor(from), self.tensor(to));
        let index = match &op.kind {
            OpKind::Prim(Prim::Permute { dims }) if to == op.results[0] => pick(index, dims),
            OpKind::Prim(Prim::Permute { dims }) => put(index, dims),
            OpKind::Prim(Prim::Reshape) => reshaped_index(index, &old.shape, &new.shape),
            OpKind::Prim(Prim::AsStrided) => {
                let is_whole = |ty: &TensorType| ty.layout.as_ref().is_some_and(|layout| layout.offset == 0);
                (is_whole(old) && is_whole(new) && old.numel() == new.numel() && old.dtype == new.dtype)
                    .then_some(())?;
                let (before, after) = (dense_order(&self.sizes, old)?, dense_order(&self.sizes, new)?);
                put(
                    &reshaped_index(&pick(index, &before), &pick(&old.shape, &before), &pick(&new.shape, &after)),
                    &after,
                )
            }
            _ => index.to_vec(),
        };
        Some(index.into_iter().map(Expr::recombined).collect())
    }
}

/// Whether each element of the result comes from one of each operand, and each of those goes to one.
fn keeps_elements(op: &Op) -> bool {
    matches!(
        op.kind,
        OpKind::Scalar { .. }
            | OpKind::Prim(Prim::Permute { .. } | Prim::Reshape | Prim::Materialize | Prim::AsStrided)
    )
}

/// An op that takes scores and gives something else.
pub(super) struct Exit<'f> {
    pub op: &'f Op,
    /// Whether it sums along the source's rows, which are then the columns of its nest.
    pub is_transposed: bool,
    /// Over the axes of its nest: the place in a product's result, or else in the scores.
    pub index: Vec<Expr>,
}

pub(super) struct Scores<'a, 'f> {
    flow: &'a Flow<'f>,
    extents: [Expr; 3],
    pub indices: IndexMap<Value, Vec<Expr>>,
    pub sources: Vec<Value>,
    pub exits: Vec<Exit<'f>>,
    /// The extents of all the inner positions.
    widths: Vec<Expr>,
}

impl<'a, 'f> Scores<'a, 'f> {
    /// The scores that `source` is among, if nothing needs them in memory, and they reach a product or are values.
    pub fn around(flow: &'a Flow<'f>, source: Value) -> Option<Self> {
        let shape = &flow.tensor(source).shape;
        let (batch, sides) = shape.split_at(shape.len() - 2);
        let extents = [Expr::product(batch), sides[0].clone(), sides[1].clone()];
        let (indices, sources, exits, widths) = Default::default();
        let mut scores = Self { flow, extents, indices, sources, exits, widths };
        let sides = vec![scores.position(ROW), scores.position(COLUMN)];
        scores.indices.insert(source, [scores.position(BATCH).unflatten(batch), sides].concat());
        let mut visited = 0;
        while let Some((&value, index)) = scores.indices.get_index(visited) {
            let index = index.clone();
            scores.visit_definition(value, &index)?;
            flow.users[value.index()].iter().try_for_each(|user| scores.visit_user((*user)?, value, &index))?;
            visited += 1;
        }
        let is_score = |value: &&Value| scores.indices.contains_key(*value);
        let takes_one =
            |exit: &Exit| exit.op.operands.iter().filter(is_score).count() == 1 && !is_score(&&exit.op.results[0]);
        let is_closed = scores.exits.iter().all(takes_one) && scores.sources.len() <= MAX_SOURCES;
        let is_wanted = |exit: &Exit| is_product(exit.op) || flow.tensor(source).layout.is_none();
        (is_closed && scores.exits.iter().any(is_wanted)).then_some(scores)
    }

    pub fn axes(&self, is_transposed: bool) -> [Expr; 3] {
        let mut axes = self.extents.clone();
        axes[ROW..].rotate_left(usize::from(is_transposed));
        axes
    }

    pub fn products(&self) -> impl Iterator<Item = &'f Op> {
        let sources = self.sources.iter().filter_map(|source| self.flow.definitions[source.index()]);
        sources.chain(self.exits.iter().map(|exit| exit.op).filter(|op| is_product(op)))
    }

    /// Pins the widths, and sends sizes of no more than `few` rows or columns back for another choice.
    pub fn guard(&self, few: i64, sizes: &mut Sizes) -> bool {
        self.extents[ROW..].iter().all(|side| !sizes.at_most(side, &few.into()))
            && self.widths.iter().all(|width| sizes.equal(width, &self.flow.hint(width).into()))
    }

    fn position(&self, axis: usize) -> Expr {
        Expr::axis(axis, &self.extents[axis])
    }

    fn include(&mut self, op: &Op, index: &[Expr], from: Value, to: Value) -> Option<()> {
        let index = self.flow.moved(op, index, from, to)?;
        (*self.indices.entry(to).or_insert_with(|| index.clone()) == index && self.indices.len() <= MAX_OPS)
            .then_some(())
    }

    fn visit_definition(&mut self, value: Value, index: &[Expr]) -> Option<()> {
        let (flow, op) = (self.flow, self.flow.definitions[value.index()]?);
        if !is_product(op) {
            let mut operands = op.operands.iter().filter(|operand| flow.is_of_source[operand.index()]);
            return operands.try_for_each(|&operand| self.include(op, index, value, operand));
        }
        self.sources.push(value);
        self.widths.push(flow.depth(op).clone());
        let (row, column) = (self.position(ROW), self.position(COLUMN));
        (index.ends_with(&[row.clone(), column.clone()]) || index.ends_with(&[column, row])).then_some(())
    }

    fn visit_user(&mut self, op: &'f Op, value: Value, index: &[Expr]) -> Option<()> {
        if keeps_elements(op) {
            return self.include(op, index, value, op.results[0]);
        }
        let mut index = index.to_vec();
        let summed = match &op.kind {
            OpKind::Prim(Prim::Reduce { kind, dims }) if !kind.is_positional() && dims.len() == 1 => {
                index[dims[0]].clone()
            }
            OpKind::Prim(Prim::Scatter { combine: Some(_) }) if op.operands[1] == value => self.position(COLUMN),
            OpKind::Prim(Prim::Contract { .. }) => {
                let side = op.operands[..2].iter().position(|&factor| factor == value)?;
                let (dim, batch) = (index.len() - 1 - side, &index[..index.len() - 2]);
                let width = &self.flow.tensor(op.results[0]).shape[dim];
                let moves = |at: &Expr| nest::moves_along(at, ROW) || nest::moves_along(at, COLUMN);
                (self.flow.is_width(width) && !batch.iter().any(moves)).then_some(())?;
                self.widths.push(width.clone());
                std::mem::replace(&mut index[dim], nest::inner(self.flow.hint(width)))
            }
            _ => return None,
        };
        let is_transposed = summed == self.position(ROW);
        (is_transposed || summed == self.position(COLUMN)).then_some(())?;
        let transpose = &mut |atom: &Atom| match atom {
            Atom::Var(var) if is_transposed && var.kind == VarKind::Axis && var.id != BATCH => {
                Some(Expr::axis(ROW + COLUMN - var.id, &var.extent))
            }
            _ => None,
        };
        let index = index.iter().map(|at| at.substitute(transpose)).collect();
        self.exits.push(Exit { op, is_transposed, index });
        Some(())
    }
}
