//! Chooses, for each product, between generated code and the library.
//!
//! A large product is bound by arithmetic, where the library leaves little to gain. One with few rows waits for its other
//! factor, the *weights*, to come from memory. Generated code reads those once, in whatever form they are kept, and
//! takes the work before and after along.

use primfuse_dialects::{Attr, Builder, Call, Expr, Function, Op, OpKind, Prim, Result, Scalar};
use primfuse_dialects::{TensorType, Val, Value};

use super::Refusal;

/// Two tiles of the tensor cores. Beyond, arithmetic catches up with memory, and the library's larger tiles win.
const MAX_ROWS: i64 = 16;
/// Weights that the library would need written out cost it a trip through memory, which pays for this many times the
/// rows.
const COMPUTED_WEIGHTS_FACTOR: i64 = 2;

/// The program with each product in memory replaced by a call, or by a product of values. `refusals` gets the reasons.
pub(super) fn choose(function: &Function, refusals: &mut Vec<Refusal>) -> Result<Function> {
    let builder = Builder::new(function);
    let mut vals: Vec<Option<Val>> = vec![None; function.types.len()];
    builder.copy_params(function).into_iter().for_each(|(param, val)| vals[param.index()] = Some(val));
    let mut chooser = Chooser { function, definitions: function.definitions(), shown: shown(function), vals };
    for op in &function.body.ops {
        builder.set_location(&op.location);
        let operands: Vec<Val> = op.operands.iter().map(|&operand| chooser.val(operand)).collect();
        let types: Vec<_> = op.results.iter().map(|&result| function.ty(result).clone()).collect();
        let results = match (&op.kind, types.first().and_then(|ty| ty.as_tensor())) {
            (&OpKind::Prim(Prim::Contract { alpha, beta }), Some(ty)) if ty.layout.is_some() => {
                let product = Contraction { operands: &operands, alpha, beta, ty };
                vec![match chooser.factors_to_generate(op, &product) {
                    Ok(factors) => product.generated(factors),
                    Err(reason) => {
                        refusals.push(Refusal { location: op.location.clone(), reason });
                        product.in_library()
                    }
                }]
            }
            _ => builder.op_with(op.kind.clone(), &operands, types, Vec::new()),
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

struct Chooser<'f, 'b> {
    function: &'f Function,
    definitions: Vec<Option<&'f Op>>,
    shown: Vec<bool>,
    vals: Vec<Option<Val<'b>>>,
}

impl<'b> Chooser<'_, 'b> {
    fn val(&self, value: Value) -> Val<'b> {
        self.vals[value.index()].expect("a value is defined before it is used")
    }

    /// The two factors to generate the product from, or else why the library gets it.
    fn factors_to_generate(&self, op: &Op, product: &Contraction<'_, 'b>) -> Result<[Val<'b>; 2], String> {
        let mut factors = [product.operands[0], product.operands[1]];
        let (builder, rank) = (factors[0].builder, product.ty.rank());
        let sides = [&product.ty.shape[rank - 2], &product.ty.shape[rank - 1]];
        let hints = sides.map(|side| builder.sizes().hint(side));
        let few = usize::from(hints[1] < hints[0]);
        let stored = self.stored_copy(op.operands[1 - few]);
        let limit = MAX_ROWS * if stored.is_some() { COMPUTED_WEIGHTS_FACTOR } else { 1 };
        if !builder.sizes().at_most(sides[few], &limit.into()) {
            return Err(format!("with more than {limit} rows and columns, the library's product is the faster"));
        }
        factors[1 - few] =
            stored.and_then(|copy| self.through_copy(copy, factors[1 - few])).unwrap_or(factors[1 - few]);
        Ok(factors)
    }

    /// The `materialize` that `value` is a view of, if only products need it.
    fn stored_copy(&self, mut value: Value) -> Option<&Op> {
        loop {
            let op = self.definitions[value.index()]?;
            match op.kind {
                OpKind::Prim(Prim::AsStrided) => value = op.operands[0],
                OpKind::Prim(Prim::Materialize) => return (!self.shown[value.index()]).then_some(op),
                _ => return None,
            }
        }
    }

    /// The elements of `view` as a value, taken from what `copy` would have stored.
    fn through_copy(&self, copy: &Op, view: Val<'b>) -> Option<Val<'b>> {
        let (source, builder) = (self.val(copy.operands[0]), view.builder);
        let (stored, viewed) = (self.function.ty(copy.results[0]).as_tensor()?, view.tensor());
        let in_storage = source.permute(&dense_order(builder, stored)?);
        let layout = viewed.layout.as_ref()?;
        if let Some(order) =
            dense_order(builder, &viewed).filter(|_| layout.offset == 0 && viewed.numel() == stored.numel())
        {
            let shape: Vec<Expr> = order.iter().map(|&dim| viewed.shape[dim].clone()).collect();
            let back: Vec<usize> =
                (0..order.len()).filter_map(|dim| order.iter().position(|&own| own == dim)).collect();
            return Some(in_storage.reshape(&shape).permute(&back));
        }
        let along = |(dim, stride): (usize, &Expr)| builder.iota(&viewed.shape, dim, viewed.device) * stride;
        let address = layout.strides.iter().enumerate().map(along).reduce(|sum, term| sum + term)? + &layout.offset;
        Some(in_storage.reshape(&[stored.numel()]).gather(&[address], true))
    }
}

/// The dimensions from outermost to innermost, if the elements follow each other with no gaps.
fn dense_order(builder: &Builder, ty: &TensorType) -> Option<Vec<usize>> {
    let strides = &ty.layout.as_ref()?.strides;
    let mut order: Vec<usize> = (0..ty.rank()).collect();
    order.sort_by_key(|&dim| std::cmp::Reverse(builder.sizes().hint(&strides[dim])));
    let mut inner = Expr::ONE;
    for &dim in order.iter().rev().filter(|&&dim| ty.shape[dim] != 1) {
        (strides[dim] == inner).then_some(())?;
        inner = inner * &ty.shape[dim];
    }
    Some(order)
}

/// A `prims.contract` whose operands and result are in memory.
struct Contraction<'a, 'b> {
    operands: &'a [Val<'b>],
    alpha: Option<Scalar>,
    beta: Option<Scalar>,
    ty: &'a TensorType,
}

impl<'b> Contraction<'_, 'b> {
    fn generated(&self, [left, right]: [Val<'b>; 2]) -> Val<'b> {
        let scaled = |x: Val<'b>, factor: Option<Scalar>| factor.map_or(x, |factor| x * factor);
        let mut sum = scaled(left.contract(right, self.ty.dtype.computed_as()), self.alpha);
        // A NaN in an addend that is not wanted does not reach the result.
        if let Some(addend) = self.operands.get(2).filter(|_| self.beta.is_none_or(|beta| beta.as_f64() != 0.0)) {
            sum = sum + scaled(addend.to(sum.dtype()), self.beta).expand(&self.ty.shape);
        }
        sum.to(self.ty.dtype).materialize(self.ty.layout.as_ref().map_or(&[], |layout| &layout.strides))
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
