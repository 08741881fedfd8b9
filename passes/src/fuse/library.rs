//! Chooses, for each product, between generated code and the library.
//!
//! A large product is bound by arithmetic, where the library leaves little to gain. One with few rows waits for its other
//! factor, the *weights*, to come from memory. Generated code reads those once, in whatever form they are kept, and
//! takes the work before and after along. The products of [nests](super::nests) are generated at any size, and so
//! are sums of a few terms, which are elementwise work.

use primfuse_dialects::{Attr, Builder, Call, Device, Expr, Function, Layout, Op, OpKind, Prim, Result, Scalar};
use primfuse_dialects::{Target, Targets, TensorType, Val, Value};
use rustc_hash::FxHashMap;

use super::Refusal;
use super::nests::Nests;
use super::placement::MAX_UNROLLED_REDUCTION;
use super::product_limits::{FEWEST_COMPUTED_COLUMNS, Wide, is_long_outer_product};
use crate::copies::{copy_behind, through_copy};

/// So many rows of the wide factor repay a copy of the narrow one, all of which each of them meets.
const MIN_TALL_ROWS: i64 = 1024;

/// The program with each product in memory replaced by a call, or by a product of values. `refusals` gets the reasons.
pub(super) fn choose(
    function: &Function,
    targets: &Targets,
    allows_tf32: bool,
    refusals: &mut Vec<Refusal>,
) -> Result<Function> {
    let builder = Builder::new(function);
    let nests = Nests::find(function, targets, allows_tf32, &mut builder.sizes());
    let mut vals: Vec<Option<Val>> = vec![None; function.types.len()];
    builder.copy_params(function).into_iter().for_each(|(param, val)| vals[param.index()] = Some(val));
    let (definitions, shown, unstored) = (function.definitions(), shown(function), FxHashMap::default());
    let is_elementwise_only = elementwise_only(function);
    let mut chooser = Chooser { function, targets, nests, definitions, shown, is_elementwise_only, vals, unstored };
    for op in &function.body.ops {
        builder.set_location(&op.location);
        let results = match chooser.replacement(op, refusals) {
            Some(result) => vec![result],
            None => {
                let types = op.results.iter().map(|&result| function.ty(result).clone()).collect();
                builder.op_with(op.kind.clone(), &chooser.operands(op), types, Vec::new())
            }
        };
        op.results.iter().zip(results).for_each(|(old, new)| chooser.vals[old.index()] = Some(new));
    }
    builder.finish(&function.body.results.iter().map(|&result| chooser.val(result)).collect::<Vec<_>>())
}

/// For each value, whether the caller or an opaque op sees its memory, which then exists whatever the products do.
fn shown(function: &Function) -> Vec<bool> {
    let mut shown = vec![false; function.types.len()];
    function.body.results.iter().for_each(|result| shown[result.index()] = true);
    for op in function.body.ops.iter().rev() {
        let shows = match op.kind {
            OpKind::Aten(_) => true,
            OpKind::Prim(Prim::AsStrided) => shown[op.results[0].index()],
            _ => false,
        };
        op.operands.iter().for_each(|operand| shown[operand.index()] |= shows);
    }
    shown
}

/// For each value, whether only elementwise ops use it, perhaps by way of views.
fn elementwise_only(function: &Function) -> Vec<bool> {
    let mut only = vec![true; function.types.len()];
    function.body.results.iter().for_each(|result| only[result.index()] = false);
    for op in function.body.ops.iter().rev() {
        let keeps = match op.kind {
            OpKind::Scalar { .. } => true,
            OpKind::Prim(Prim::AsStrided | Prim::Reshape) => only[op.results[0].index()],
            _ => false,
        };
        op.operands.iter().for_each(|operand| only[operand.index()] &= keeps);
    }
    only
}

struct Chooser<'f, 'b> {
    function: &'f Function,
    targets: &'f Targets,
    nests: Nests,
    definitions: Vec<Option<&'f Op>>,
    shown: Vec<bool>,
    is_elementwise_only: Vec<bool>,
    vals: Vec<Option<Val<'b>>>,
    /// The results of nests as values, for the users that do not need them in memory.
    unstored: FxHashMap<Value, Val<'b>>,
}

impl<'b> Chooser<'_, 'b> {
    fn val(&self, value: Value) -> Val<'b> {
        self.vals[value.index()].expect("a value is defined before it is used")
    }

    fn operands(&self, op: &Op) -> Vec<Val<'b>> {
        let takes_values =
            matches!(op.kind, OpKind::Scalar { .. } | OpKind::Prim(Prim::Reshape | Prim::Permute { .. }));
        let unstored = |operand: &Value| self.unstored.get(operand).copied().filter(|_| takes_values);
        op.operands.iter().map(|operand| unstored(operand).unwrap_or_else(|| self.val(*operand))).collect()
    }

    /// What stands for the result of `op`, unless it stays as it is.
    fn replacement(&mut self, op: &Op, refusals: &mut Vec<Refusal>) -> Option<Val<'b>> {
        let (OpKind::Prim(prim), &[result]) = (&op.kind, &op.results[..]) else { return None };
        let (ty, is_score) = (self.function.ty(result).as_tensor()?, self.nests.scores.contains(&result));
        let (alpha, beta) = match *prim {
            Prim::Materialize if is_score => return Some(self.val(op.operands[0])),
            Prim::AsStrided if is_score => {
                return through_copy(self.val(op.operands[0]), self.function.ty(op.operands[0]).as_tensor()?, ty);
            }
            Prim::Contract { alpha, beta } => (alpha, beta),
            _ => return None,
        };
        let operands = self.operands(op);
        let product = Contraction { operands: &operands, alpha, beta, ty };
        if self.nests.products.contains(&result) {
            let value = product.as_value([0, 1].map(|side| self.computed(op.operands[side]).unwrap_or(operands[side])));
            if is_score || ty.layout.is_none() {
                return Some(value);
            }
            self.unstored.extend((!self.shown[result.index()]).then_some((result, value)));
            return Some(product.stored(value));
        }
        match self.factors_to_generate(op, &product) {
            Ok(factors) => ty.layout.is_some().then(|| product.stored(product.as_value(factors))),
            Err(reason) => {
                refusals.push(Refusal { location: op.location.clone(), producer: None, between: None, reason });
                Some(if ty.layout.is_some() { product.in_library() } else { product.of_values_in_library() })
            }
        }
    }

    /// The value that `factor` is a copy of, if nothing else needs that copy.
    fn computed(&self, factor: Value) -> Option<Val<'b>> {
        let copy = copy_behind(&self.definitions, factor).filter(|_| !self.nests.scores.contains(&factor));
        let copy = copy.filter(|copy| !self.shown[copy.results[0].index()])?;
        let [stored, viewed] = [copy.results[0], factor].map(|value| self.function.ty(value).as_tensor());
        through_copy(self.operands(copy)[0], stored?, viewed?)
    }

    /// The two factors to generate the product from, or else why the library gets it.
    fn factors_to_generate(&self, op: &Op, product: &Contraction<'_, 'b>) -> Result<[Val<'b>; 2], String> {
        let mut factors = [product.operands[0], product.operands[1]];
        let (builder, rank) = (factors[0].builder, product.ty.rank());
        let sides = [&product.ty.shape[rank - 2], &product.ty.shape[rank - 1]];
        let hints = sides.map(|side| builder.sizes().hint(side));
        let few = usize::from(hints[1] < hints[0]);
        let computed = self.computed(op.operands[1 - few]);
        let (depth, is_in_memory) = (factors[0].extent(rank - 1), product.ty.layout.is_some());
        let (target, dtype, terms) =
            (self.targets.of(product.ty.device), factors[0].dtype(), builder.sizes().hint(&depth));
        let wide = Wide {
            dtype,
            rows: is_in_memory.then_some(hints[1 - few]),
            terms,
            is_along_depth: runs_along(&factors[1 - few].tensor(), rank - 2 + few),
            is_computed: computed.is_some() && hints[1 - few] >= FEWEST_COMPUTED_COLUMNS || !is_in_memory,
        };
        let limit = wide.most_narrow_rows(target);
        let is_unrolled = depth.as_const().is_some_and(|depth| depth <= MAX_UNROLLED_REDUCTION);
        let has_library = is_in_memory || product.ty.dtype.is_float();
        if has_library && !builder.sizes().at_most(sides[few], &limit.into()) {
            let reason = format!("with more than {limit} rows and columns, the library's product is the faster");
            let is_worth_unrolling = matches!(target, Target::Gpu(_))
                && is_long_outer_product(product.ty, &depth, &builder.sizes())
                && self.is_elementwise_only[op.results[0].index()];
            return if is_unrolled || is_worth_unrolling { Ok(factors) } else { Err(reason) };
        }
        if wide.rows >= Some(MIN_TALL_ROWS) && wide.is_along_depth && !is_unrolled {
            factors[few] = along_depth(factors[few], rank - 1 - few);
        }
        factors[1 - few] = computed.unwrap_or(factors[1 - few]);
        Ok(factors)
    }
}

fn runs_along(ty: &TensorType, dim: usize) -> bool {
    ty.layout.as_ref().is_some_and(|layout| layout.strides[dim] == 1)
}

/// A copy of the `narrow` factor in which its sums run along memory, unless they do as it is.
fn along_depth(narrow: Val, depth: usize) -> Val {
    let ty = narrow.tensor();
    if ty.layout.is_none() || runs_along(&ty, depth) {
        return narrow;
    }
    let order = Vec::from_iter((0..ty.rank()).filter(|&dim| dim != depth).chain([depth]));
    narrow.materialize(&Layout::in_order(&ty.shape, &order).strides)
}

/// A `prims.contract`.
struct Contraction<'a, 'b> {
    operands: &'a [Val<'b>],
    alpha: Option<Scalar>,
    beta: Option<Scalar>,
    ty: &'a TensorType,
}

impl<'b> Contraction<'_, 'b> {
    fn as_value(&self, [left, right]: [Val<'b>; 2]) -> Val<'b> {
        let scaled = |x: Val<'b>, factor: Option<Scalar>| factor.map_or(x, |factor| x * factor);
        let mut sum = scaled(left.contract(right, self.ty.dtype.computed_as()), self.alpha);
        // A NaN in an addend that is not wanted does not reach the result.
        if let Some(addend) = self.operands.get(2).filter(|_| self.beta.is_none_or(|beta| beta.as_f64() != 0.0)) {
            sum = sum + scaled(addend.to(sum.dtype()), self.beta).expand(&self.ty.shape);
        }
        sum.to(self.ty.dtype)
    }

    fn stored(&self, value: Val<'b>) -> Val<'b> {
        value.materialize(self.ty.layout.as_ref().map_or(&[], |layout| &layout.strides))
    }

    /// The library's product of factors that have yet to be put in memory. Only a GPU's widens them itself.
    fn of_values_in_library(&self) -> Val<'b> {
        let batch = Expr::product(&self.ty.shape[..self.ty.rank() - 2]);
        let stacked = |shape: &[Expr]| [std::slice::from_ref(&batch), &shape[shape.len() - 2..]].concat();
        let in_memory = |factor: &Val<'b>| {
            let shape = stacked(&factor.shape());
            let factor = if self.ty.device == Device::Cpu { factor.to(self.ty.dtype) } else { *factor };
            factor.reshape(&shape).materialize(&Layout::contiguous(&shape).strides)
        };
        let operands: Vec<Val> = self.operands.iter().map(in_memory).collect();
        let ty = TensorType::new(self.ty.dtype, stacked(&self.ty.shape), self.ty.device).contiguous();
        Contraction { operands: &operands, ty: &ty, ..*self }.in_library().reshape(&self.ty.shape)
    }

    fn in_library(&self) -> Val<'b> {
        let (factors, addend) = self.operands.split_at(2);
        let (dtype, is_batch) = (factors[0].dtype(), self.ty.rank() == 3);
        let name = match (addend, is_batch) {
            _ if !dtype.is_float() && dtype != self.ty.dtype => "_int_mm",
            ([], false) => "mm",
            ([], true) => "bmm",
            (_, false) => "addmm",
            (_, true) => "baddbmm",
        };
        let widens = dtype.is_float() && dtype != self.ty.dtype;
        let args = (0..self.operands.len()).map(Attr::Operand).chain(widens.then(|| self.ty.dtype.into()));
        let scales = [("beta", self.beta), ("alpha", self.alpha)].into_iter();
        let keywords = scales.filter_map(|(name, scale)| Some((name.into(), scale?.into()))).collect();
        let call =
            Call::new(format!("aten.{name}.{}", if widens { "dtype" } else { "default" }), args.collect(), keywords);
        factors[0].builder.op(call, &[addend, factors].concat(), self.ty.clone())
    }
}
