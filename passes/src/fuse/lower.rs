//! One element of a tensor as a scalar expression: views become index maps, and stored values become reads.

use indexmap::IndexSet;
use primfuse_dialects::{
    Atom, DType, Device, Error, Expr, Fault, Layout, Op, OpKind, Prim, Reduction, Result, Scalar, ScalarOp,
};
use primfuse_dialects::{TensorType, Value, VarKind};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::formulas::{self, MAX_ATOMS, is_modest};
use super::graph::{Graph, UnitId};
use super::placement::Placement;
use super::product_limits::MAX_ROWS;
use crate::group::{Group, Kind, NodeId, Reducer, Site, nest};

/// An index into a tensor. Where the guard fails it may be out of range, and the element is not used.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Place {
    index: Vec<Expr>,
    guard: Vec<Expr>,
}

type PlaceId = usize;

/// How many ops deep a padded value is searched for being zero by itself.
const MAX_FOLLOWED_OPS: usize = 5;

/// What the program has decided about its values so far.
pub(super) struct Values<'f> {
    pub definitions: Vec<Option<&'f Op>>,
    pub placements: Vec<Placement>,
    pub formulas: Vec<Option<Expr>>,
    /// Whether the `f32` products of nests may round their factors to TF32.
    pub allows_tf32: bool,
    /// The symbol and the unit that carry each result of `prims.transfer`.
    pub captures: FxHashMap<Value, (Expr, UnitId)>,
}

impl Values<'_> {
    /// Whether users read the value from its home.
    pub fn is_stored(&self, value: Value) -> bool {
        self.placements[value.index()] != Placement::Recomputed
    }
}

/// Builds the nodes of one group.
pub(super) struct Lowering<'a, 'f> {
    graph: &'a Graph<'f>,
    values: &'a Values<'f>,
    places: IndexSet<Place, FxBuildHasher>,
    elements: FxHashMap<(Value, PlaceId), NodeId>,
    pub group: Group,
    /// The capture units that the group needs.
    pub captures: Vec<UnitId>,
}

impl<'a, 'f> Lowering<'a, 'f> {
    pub fn new(graph: &'a Graph<'f>, values: &'a Values<'f>, group: Group) -> Self {
        Self { graph, values, places: Default::default(), elements: Default::default(), group, captures: Vec::new() }
    }

    /// The element of `value` at `index`, read if it is stored.
    pub fn element(&mut self, value: Value, index: &[Expr]) -> Result<NodeId> {
        self.element_where(value, index.to_vec(), Vec::new())
    }

    /// The element of `value` at `index`, computed even if it is stored.
    pub fn computed_element(&mut self, value: Value, index: &[Expr]) -> Result<NodeId> {
        let place = self.places.insert_full(Place { index: index.to_vec(), guard: Vec::new() }).0;
        self.compute(value, place)
    }

    /// The two elements that the product `op` multiplies at `depth`, for its result at `index`.
    pub fn factors(&mut self, op: &Op, index: &[Expr], depth: &Expr) -> Result<[NodeId; 2]> {
        let (last, depth) = (index.len() - 1, std::slice::from_ref(depth));
        let left = self.element(op.operands[0], &[&index[..last], depth].concat())?;
        Ok([left, self.element(op.operands[1], &[&index[..last - 1], depth, &index[last..]].concat())?])
    }

    /// The element at `index` of a product whose sums have a constant `length`, as a chain of multiply-adds.
    pub fn unrolled_product(&mut self, op: &Op, index: &[Expr], length: i64) -> Result<NodeId> {
        let ty = self.tensor(op.results[0])?;
        /// Below this many multiplications a matrix, eager's CPU kernel for a batch is a plain loop.
        const SMALLEST_FOR_LIBRARY: i64 = 400;
        let is_single = ty.device == Device::Cpu && self.tensor(op.operands[0])?.dtype == DType::F32;
        let volume = (Expr::product(&ty.shape[ty.rank() - 2..]) * length).as_const();
        // What follows may magnify the last bit, so it is eager's own where that is known. Elsewhere a CPU can afford
        // to be no worse than the best order, unless the product is large on both sides.
        let is_plain = is_single && ty.rank() > 2 && volume.is_some_and(|volume| volume < SMALLEST_FOR_LIBRARY);
        let is_large = ty.shape[ty.rank() - 2..].iter().all(|side| self.graph.sizes.hint(side) > 2 * MAX_ROWS);
        let dtype = if is_single && !is_plain && !is_large { DType::F64 } else { ty.dtype };
        let mut sum = self.group.constant(0, dtype);
        for depth in 0..length {
            let [left, right] = self.factors(op, index, &depth.into())?.map(|factor| self.group.convert(factor, dtype));
            sum = if dtype.is_float() && !is_plain {
                self.group.map(ScalarOp::Fma, &[left, right, sum])
            } else {
                let term = self.group.map(ScalarOp::Mul, &[left, right]);
                self.group.map(ScalarOp::Add, &[term, sum])
            };
        }
        Ok(self.group.convert(sum, ty.dtype))
    }

    /// A product in a nest: one that makes the scores, or one that sums over their columns.
    fn nested_product(&mut self, op: &Op, index: &[Expr], dtype: DType) -> Result<NodeId> {
        let last = &index[index.len() - 1];
        if index.iter().any(|at| nest::width_of(at).is_some()) {
            let mut factors = self.factors(op, index, &self.group.positions()[nest::COLUMN])?;
            factors.rotate_left(usize::from(nest::width_of(last).is_none()));
            return Ok(self.group.add(Kind::Reduce { reducer: Reducer::Dot, part: 0 }, &factors, dtype));
        }
        let depth = self.graph.sizes.hint(&self.tensor(op.operands[0])?.shape[index.len() - 1]);
        let mut factors = self.factors(op, index, &nest::inner(depth))?;
        factors.rotate_left(usize::from(nest::moves_along(last, nest::ROW)));
        // The products of 16-bit numbers are exact in 32 bits, so widening them first changes nothing.
        let narrow = factors.map(|factor| self.group.before_widening(factor));
        let [left, right] = narrow.map(|factor| self.group.nodes[factor].dtype);
        let factors = if left == right && left.computed_as() == dtype { narrow } else { factors };
        Ok(self.group.add(Kind::Inner { depth, approx: self.values.allows_tf32 }, &factors, dtype))
    }

    /// The elements of `indices` at `index`, as expressions that are safe to use on `shape` where the guard holds, with
    /// whether they were all in range. One that is not moves to the nearest end if it `clamps`.
    pub fn bounded_indices(
        &mut self,
        indices: &[Value],
        index: &[Expr],
        guard: &[Expr],
        shape: &[Expr],
        clamps: bool,
    ) -> Result<(Vec<Expr>, Vec<NodeId>)> {
        let mut checks = Vec::new();
        let bound = |(&value, extent): (&Value, &Expr)| {
            let formula = self.values.formulas[value.index()].as_ref().filter(|formula| formula.is_within(extent));
            if let Some(position) = formula.map(|formula| formulas::at(formula, index)).filter(is_modest) {
                return Ok(position);
            }
            let node = self.element_where(value, index.to_vec(), guard.to_vec())?;
            Ok(self.bounded(node, extent, clamps, &mut checks))
        };
        Ok((indices.iter().zip(shape).map(bound).collect::<Result<_>>()?, checks))
    }

    fn bounded(&mut self, index: NodeId, extent: &Expr, clamps: bool, checks: &mut Vec<NodeId>) -> Expr {
        match self.as_expr(index) {
            Some(index) if index.is_within(extent) => index,
            Some(index) => {
                checks.push(self.holds(vec![index.clone(), extent - 1 - &index]));
                index.minimum(extent - 1).maximum(0)
            }
            None => {
                let (first, last) = (self.group.index(Expr::ZERO), self.group.index(extent - 1));
                let inside = if clamps {
                    let capped = self.group.map(ScalarOp::Min, &[index, last]);
                    self.group.map(ScalarOp::Max, &[capped, first])
                } else {
                    // Any element will do after a fault, and this takes one comparison without a sign.
                    let ends = [[first, index], [index, last]].map(|pair| self.group.map(ScalarOp::Le, &pair));
                    checks.push(self.group.map(ScalarOp::And, &ends));
                    self.group.map(ScalarOp::Select, &[checks[checks.len() - 1], index, first])
                };
                Expr::var(VarKind::Data, inside, extent)
            }
        }
    }

    /// `node`, with a `fault` unless all `checks` hold or the guard fails.
    pub fn checked(&mut self, node: NodeId, checks: &[NodeId], guard: &[Expr], fault: Fault) -> NodeId {
        let Some(mut ok) = checks.iter().copied().reduce(|all, next| self.group.map(ScalarOp::And, &[all, next]))
        else {
            return node;
        };
        if !guard.is_empty() {
            let used = self.holds(guard.to_vec());
            let unused = self.group.map(ScalarOp::Not, &[used]);
            ok = self.group.map(ScalarOp::Or, &[ok, unused]);
        }
        self.group.add(Kind::Check(fault), &[node, ok], self.group.nodes[node].dtype)
    }

    pub fn tensor(&self, value: Value) -> Result<&'f TensorType> {
        let ty = self.graph.function.ty(value);
        ty.as_tensor().map(|tensor| &**tensor).ok_or_else(|| Error::invalid(format!("expected a tensor, found {ty}")))
    }

    fn element_where(&mut self, value: Value, index: Vec<Expr>, mut guard: Vec<Expr>) -> Result<NodeId> {
        guard.retain(|condition| !condition.is_non_negative());
        let place = self.places.insert_full(Place { index, guard }).0;
        self.element_at(value, place)
    }

    fn element_at(&mut self, value: Value, place: PlaceId) -> Result<NodeId> {
        if let Some(&node) = self.elements.get(&(value, place)) {
            return Ok(node);
        }
        let ty = self.tensor(value)?;
        let node = if ty.shape.contains(&Expr::ZERO) {
            self.group.constant(0, ty.dtype)
        } else if self.values.is_stored(value) {
            let Some(home) = &self.graph.homes[value.index()] else {
                return Err(Error::invalid(format!("{ty} has no layout, so it cannot be read")));
            };
            let Place { index, guard } = &self.places[place];
            // An index from data is within its extent only if that is not empty.
            let may_be_empty = |atom: &Atom| matches!(atom, Atom::Var(var) if var.kind == VarKind::Data && !(&var.extent - 1).is_non_negative());
            let is_valid = |(at, extent): (&Expr, &Expr)| at.is_within(extent) && !at.contains(may_be_empty);
            let always_valid = guard.is_empty() || index.iter().zip(&ty.shape).all(is_valid);
            let mut guard = if always_valid { Vec::new() } else { guard.clone() };
            // An expanded tensor is read outside the loop over its repeats. If there are none, it may have no memory.
            let repeats = ty.shape.iter().zip(&home.strides).filter(|(_, stride)| **stride == 0);
            guard.extend(repeats.map(|(extent, _)| extent - 1).filter(|spare| !spare.is_non_negative()));
            self.group.add(Kind::Read { buffer: home.buffer, index: home.address(index), guard }, &[], ty.dtype)
        } else {
            self.compute(value, place)?
        };
        self.elements.insert((value, place), node);
        Ok(node)
    }

    fn operands_at(&mut self, operands: &[Value], place: PlaceId) -> Result<Vec<NodeId>> {
        operands.iter().map(|&operand| self.element_at(operand, place)).collect()
    }

    fn compute(&mut self, value: Value, place: PlaceId) -> Result<NodeId> {
        let user = std::mem::replace(&mut self.group.site, Site(Some(value)));
        let node = self.apply_definition(value, place);
        self.group.site = user;
        node
    }

    fn apply_definition(&mut self, value: Value, place: PlaceId) -> Result<NodeId> {
        let ty = self.tensor(value)?;
        let op =
            self.values.definitions[value.index()].ok_or_else(|| Error::invalid("a parameter cannot be computed"))?;
        let prim = match &op.kind {
            &OpKind::Scalar { op: scalar, approx } => {
                let mut operands = self.operands_at(&op.operands, place)?;
                // Where the guard fails the operand may be anything, and a huge angle takes a branch to far longer code.
                let guard = &self.places[place].guard;
                if matches!(scalar, ScalarOp::Sin | ScalarOp::Cos | ScalarOp::Tan) && !guard.is_empty() {
                    let (used, zero) = (self.holds(guard.clone()), self.group.constant(0, ty.dtype));
                    operands[0] = self.group.map(ScalarOp::Select, &[used, operands[0], zero]);
                }
                return Ok(self
                    .index_arithmetic(scalar, &operands, ty.dtype)
                    .unwrap_or_else(|| self.group.add(Kind::Map { op: scalar, approx }, &operands, ty.dtype)));
            }
            OpKind::Prim(prim) => prim,
            other => return Err(Error::invalid(format!("`{}` cannot be fused", other.name())).at(&op.location)),
        };
        let Place { index, guard } = self.places[place].clone();
        let source = op.operands.first().copied().unwrap_or(value);
        let source_shape = &self.tensor(source)?.shape;
        let source_index: Vec<Expr> = match prim {
            Prim::Constant { value } => return Ok(self.group.constant(*value, ty.dtype)),
            Prim::Size { value } => return Ok(self.group.index(value.clone())),
            Prim::Iota { dim } => return Ok(self.group.index(index[*dim].clone())),
            Prim::Transfer => {
                let (symbol, unit) = self.values.captures[&value].clone();
                self.captures.push(unit);
                return Ok(self.group.decode(symbol, ty.dtype));
            }
            Prim::Check { fault } => {
                let operands = self.operands_at(&op.operands, place)?;
                return Ok(self.checked(operands[0], &operands[1..], &guard, *fault));
            }
            Prim::Gather { clamp } => {
                let (indices, checks) =
                    self.bounded_indices(&op.operands[1..], &index, &guard, source_shape, *clamp)?;
                let not_empty = guard.iter().cloned().chain([Expr::product(source_shape) - 1]).collect();
                let node = self.element_where(source, indices, not_empty)?;
                return Ok(if *clamp { node } else { self.checked(node, &checks, &guard, Fault::Index) });
            }
            Prim::Cat { dim } => return self.cat(&op.operands, *dim, &Place { index, guard }, ty.dtype),
            Prim::Contract { .. } => return self.nested_product(op, &index, ty.dtype),
            Prim::Reduce { kind, dims } => {
                return self.unrolled_reduction(source, *kind, dims, &Place { index, guard });
            }
            Prim::Broadcast { dims } => {
                let along =
                    |(&dim, extent): (&usize, &Expr)| if *extent == 1 { Expr::ZERO } else { index[dim].clone() };
                dims.iter().zip(source_shape).map(along).collect()
            }
            Prim::Permute { dims } => {
                let mut source_index = index.clone();
                dims.iter().zip(index).for_each(|(&dim, at)| source_index[dim] = at);
                source_index
            }
            Prim::Reshape => {
                let along = reshaped_index(&index, &ty.shape, source_shape).into_iter().zip(source_shape);
                along.map(|(at, extent)| self.named_if_large(at, extent, &guard)).collect()
            }
            Prim::Slice { starts, steps } => {
                index.iter().zip(starts).zip(steps).map(|((at, start), step)| at * step + start).collect()
            }
            _ => return Err(Error::invalid(format!("`{}` cannot be recomputed", op.kind.name())).at(&op.location)),
        };
        self.element_where(source, source_index, guard)
    }

    /// A reshape repeats its index for each dimension, so a chain of those that do not simplify would grow without
    /// bound. A large index becomes a node of its own, which later ones only name.
    fn named_if_large(&mut self, index: Expr, extent: &Expr, guard: &[Expr]) -> Expr {
        if index.atoms() <= MAX_ATOMS || !(guard.is_empty() || (extent - 1).is_non_negative()) {
            return index;
        }
        let inside = if guard.is_empty() { index } else { index.minimum(extent - 1).maximum(0) };
        Expr::var(VarKind::Data, self.group.index(inside), extent)
    }

    fn cat(&mut self, parts: &[Value], dim: usize, place: &Place, dtype: DType) -> Result<NodeId> {
        let (mut start, mut choices) = (Expr::ZERO, Vec::new());
        for (position, &part) in parts.iter().enumerate() {
            let extent = &self.tensor(part)?.shape[dim];
            let mut index = place.index.clone();
            index[dim] = &index[dim] - &start;
            start = start + extent;
            let (reached, not_passed) = (index[dim].clone(), extent - 1 - &index[dim]);
            if *extent == 0 || reached.is_negative() || not_passed.is_negative() {
                continue;
            }
            // The place's own guard already keeps the index inside the two ends.
            let edges = [(position > 0).then(|| reached.clone()), (position + 1 < parts.len()).then_some(not_passed)];
            let edges: Vec<Expr> = edges.into_iter().flatten().filter(|edge| !edge.is_non_negative()).collect();
            let node = self.element_where(part, index, [&place.guard[..], &edges].concat())?;
            choices.push((node, reached, edges));
        }
        // A read is zero where its guard fails, so padding it with zeros takes no choice.
        let is_zero = |value: Option<Scalar>| value.is_some_and(|value| value.to_bits(dtype) == 0);
        let is_padding =
            |node: NodeId| matches!(self.group.nodes[node].kind, Kind::Constant(own) if is_zero(Some(own)));
        if let [(node, _, edges)] = Vec::from_iter(choices.iter().filter(|(node, ..)| !is_padding(*node)))[..]
            && is_zero(value_beyond(&self.group, *node, edges, MAX_FOLLOWED_OPS))
        {
            return Ok(*node);
        }
        let mut choices = choices.into_iter();
        let Some((first, ..)) = choices.next() else { return Ok(self.group.constant(0, dtype)) };
        Ok(choices.fold(first, |earlier, (node, reached, _)| {
            let reached = self.holds(vec![reached]);
            self.group.map(ScalarOp::Select, &[reached, node, earlier])
        }))
    }

    fn unrolled_reduction(&mut self, source: Value, kind: Reduction, dims: &[usize], place: &Place) -> Result<NodeId> {
        let ty = self.tensor(source)?;
        let extents: Vec<Expr> = dims.iter().map(|&dim| ty.shape[dim].clone()).collect();
        let mut total = self.group.constant(kind.combine().identity(ty.dtype), ty.dtype);
        let mut best = self.group.index(Expr::ZERO);
        for position in 0..Expr::product(&extents).as_const().unwrap_or(0) {
            let index = interleave(&place.index, dims, &Expr::from(position).unflatten(&extents));
            let element = self.element_where(source, index, place.guard.clone())?;
            let previous = total;
            // A sum starts from +0, which turns a sum of negative zeros positive, as in eager.
            let starts = position == 0 && kind != Reduction::Sum;
            total = if starts { element } else { self.group.map(kind.combine().op(), &[total, element]) };
            if kind.is_positional() && position > 0 {
                let unchanged = self.group.map(ScalarOp::Eq, &[total, previous]);
                let was_nan = self.group.map(ScalarOp::Ne, &[previous, previous]);
                let keeps = self.group.map(ScalarOp::Or, &[unchanged, was_nan]);
                let here = self.group.index(position.into());
                best = self.group.map(ScalarOp::Select, &[keeps, best, here]);
            }
        }
        Ok(if kind.is_positional() { best } else { total })
    }

    fn holds(&mut self, guard: Vec<Expr>) -> NodeId {
        self.group.add(Kind::Holds(guard), &[], DType::Bool)
    }

    fn as_expr(&self, node: NodeId) -> Option<Expr> {
        match &self.group.nodes[node].kind {
            Kind::Index(expr) => Some(expr.clone()),
            &Kind::Constant(Scalar::Int(value)) if self.group.nodes[node].dtype == DType::I64 => Some(value.into()),
            _ => None,
        }
    }

    /// Integer arithmetic on positions stays symbolic.
    fn index_arithmetic(&mut self, op: ScalarOp, operands: &[NodeId], dtype: DType) -> Option<NodeId> {
        let exprs: Vec<Expr> =
            operands.iter().map(|&node| self.as_expr(node).filter(is_modest)).collect::<Option<_>>()?;
        match (op, &exprs[..]) {
            (ScalarOp::Lt, [a, b]) => Some(self.holds(vec![b - a - 1])),
            (ScalarOp::Le, [a, b]) => Some(self.holds(vec![b - a])),
            _ if dtype != DType::I64 => None,
            _ => Some(self.group.index(formulas::arithmetic(op, &exprs)?)),
        }
    }
}

/// The value of `node` wherever one of the `edges` fails, if all its reads are zero there and its ops are exact.
fn value_beyond(group: &Group, node: NodeId, edges: &[Expr], depth: usize) -> Option<Scalar> {
    use ScalarOp::*;
    let own = &group.nodes[node];
    match &own.kind {
        Kind::Constant(value) => Some(*value),
        Kind::Read { guard, .. } => {
            edges.iter().all(|edge| guard.contains(edge)).then(|| Scalar::Int(0).cast(own.dtype))
        }
        Kind::Map { op: op @ (Convert | Add | Sub | Mul | Fma | Neg | Abs | Min | Max), approx: false } => {
            let operand = |&operand: &NodeId| value_beyond(group, operand, edges, depth.checked_sub(1)?);
            let operands: Vec<Scalar> = own.operands.iter().map(operand).collect::<Option<_>>()?;
            // Which of two zeros is the larger is left open.
            let is_open =
                matches!(op, Min | Max) && operands[0] != operands[1] && operands[0].as_f64() == operands[1].as_f64();
            (!is_open).then(|| op.evaluate(&operands, group.nodes[own.operands[0]].dtype, own.dtype))
        }
        _ => None,
    }
}

/// `kept`, with each of `inserted` placed at its dimension in the rising `dims`.
pub(super) fn interleave(kept: &[Expr], dims: &[usize], inserted: &[Expr]) -> Vec<Expr> {
    let mut index = kept.to_vec();
    dims.iter().zip(inserted).for_each(|(&dim, at)| index.insert(dim, at.clone()));
    index
}

/// The index in `source` of the same element. Dimensions that the reshape leaves alone keep their own indices,
/// whose ranges may be known only through a guard.
pub(super) fn reshaped_index(index: &[Expr], shape: &[Expr], source: &[Expr]) -> Vec<Expr> {
    let mut result = Vec::new();
    let (mut from, mut end) = (0, 0);
    while end < shape.len() {
        end += 1;
        let (elements, rest) = (Expr::product(&shape[from..end]), &source[result.len()..]);
        let matching = (0..=rest.len()).find(|&count| Expr::product(&rest[..count]) == elements);
        if let Some(count) = if end == shape.len() { Some(rest.len()) } else { matching } {
            let flat = Expr::dot(&index[from..end], &Layout::contiguous(&shape[from..end]).strides);
            result.extend(flat.unflatten(&rest[..count]));
            from = end;
        }
    }
    result.resize(source.len(), Expr::ZERO);
    result
}
