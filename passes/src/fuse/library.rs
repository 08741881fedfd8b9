//! Chooses, for each product, between generated code and the library.
//!
//! A large product is bound by arithmetic, where the library leaves little to gain. One with few rows waits for its other
//! factor, the *weights*, to come from memory. Generated code reads those once, in whatever form they are kept, and
//! takes the work before and after along.

use primfuse_dialects::{Attr, Builder, Call, Function, Op, OpKind, Prim, Result, Scalar};
use primfuse_dialects::{TensorType, Val, Value};

use super::Refusal;
use crate::copies::{copy_behind, through_copy};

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
        let copy = copy_behind(&self.definitions, op.operands[1 - few]);
        let stored = copy.filter(|copy| !self.shown[copy.results[0].index()]);
        let limit = MAX_ROWS * if stored.is_some() { COMPUTED_WEIGHTS_FACTOR } else { 1 };
        if !builder.sizes().at_most(sides[few], &limit.into()) {
            return Err(format!("with more than {limit} rows and columns, the library's product is the faster"));
        }
        let computed = stored.and_then(|copy| {
            through_copy(self.val(copy.operands[0]), self.function.ty(copy.results[0]).as_tensor()?, factors[1 - few])
        });
        factors[1 - few] = computed.unwrap_or(factors[1 - few]);
        Ok(factors)
    }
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
