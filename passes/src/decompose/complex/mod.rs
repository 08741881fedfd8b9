//! Complex numbers become pairs of reals.
//!
//! Refs build prims on complex tensors as on any others. Here each such value becomes two, its real and its imaginary
//! part: a prim that moves or sums elements is done to each, and an elementwise one has its formula. In memory the parts
//! lie side by side, so `materialize(z)` becomes
//!
//! ```text
//! %pairs = prims.materialize(cat(re, im))  : tensor<4x2xf32, contiguous>
//! %z     = prims.as_strided(%pairs)        : tensor<4xc64, contiguous>
//! ```
//!
//! and only the caller and opaque ops see `%z`. No later pass computes with a complex number.

mod formulas;

use primfuse_dialects::{Builder, DType, Error, Function, Op, OpKind, Prim, Result, ScalarOp, TensorType, Val, Value};

use self::formulas::Complex;

/// What a value has become.
#[derive(Clone, Copy)]
enum Split<'b> {
    /// It is not complex.
    Same(Val<'b>),
    Parts(Complex<'b>),
    /// Its parts lie along a last dimension. If that is in memory, `whole` is the complex view of it.
    Pairs {
        pairs: Val<'b>,
        whole: Option<Val<'b>>,
    },
}

impl<'b> Split<'b> {
    /// For a parameter, or the result of an opaque op.
    fn given(val: Val<'b>) -> Self {
        match val.ty().as_tensor().filter(|ty| ty.dtype.is_complex()) {
            Some(ty) => Self::Pairs { pairs: val.viewed_as(ty.in_pairs()), whole: Some(val) },
            None => Self::Same(val),
        }
    }

    /// A value that is not complex stands for both parts, as the indices of a gather do.
    fn parts(self) -> Complex<'b> {
        match self {
            Self::Same(val) => [val, val].into(),
            Self::Parts(parts) => parts,
            Self::Pairs { pairs, .. } => pairs.unpaired().into(),
        }
    }

    /// The value as real elements.
    fn pairs(self) -> Val<'b> {
        match self {
            Self::Same(val) | Self::Pairs { pairs: val, .. } => val,
            Self::Parts(Complex { re, im }) => re.paired_with(im),
        }
    }

    /// The value as the host sees it.
    fn whole(self) -> Result<Val<'b>> {
        match self {
            Self::Same(val) | Self::Pairs { whole: Some(val), .. } => Ok(val),
            _ => Err(Error::invalid("a complex tensor must be in memory here: pass it through `prims.materialize`")),
        }
    }
}

pub(super) fn split(function: Function) -> Result<Function> {
    let is_complex = |value: &Value| function.ty(*value).dtype().is_some_and(DType::is_complex);
    if !(0..function.types.len() as u32).any(|value| is_complex(&Value(value))) {
        return Ok(function);
    }
    let builder = Builder::new(&function);
    let mut splits = vec![None; function.types.len()];
    for (param, val) in builder.copy_params(&function) {
        splits[param.index()] = Some(Split::given(val));
    }
    for op in &function.body.ops {
        builder.set_location(&op.location);
        let operands: Vec<Split> = op.operands.iter().filter_map(|operand| splits[operand.index()]).collect();
        let results = if matches!(op.kind, OpKind::Aten(_)) || !op.operands.iter().chain(&op.results).any(is_complex) {
            let operands = operands.into_iter().map(Split::whole).collect::<Result<Vec<_>>>()?;
            let types = op.results.iter().map(|&result| function.ty(result).clone()).collect();
            builder.op_with(op.kind.clone(), &operands, types, Vec::new()).into_iter().map(Split::given).collect()
        } else {
            let ty = op.results.first().and_then(|&result| function.ty(result).as_tensor());
            Vec::from_iter(prim(&builder, op, &operands, ty.map(|ty| &**ty)).map_err(|error| error.at(&op.location))?)
        };
        op.results.iter().zip(results).for_each(|(result, split)| splits[result.index()] = Some(split));
    }
    let results = function.body.results.iter().filter_map(|result| splits[result.index()]).map(Split::whole);
    builder.finish(&results.collect::<Result<Vec<_>>>()?)
}

/// The result, if it has one of the type `ty`, of a prim that takes or gives complex numbers.
fn prim<'b>(
    builder: &'b Builder,
    op: &Op,
    operands: &[Split<'b>],
    ty: Option<&TensorType>,
) -> Result<Option<Split<'b>>> {
    let Some(ty) = ty else {
        builder.effect(op.kind.clone(), &Vec::from_iter(operands.iter().map(|operand| operand.pairs())));
        return Ok(None);
    };
    let part_type = TensorType::new(ty.dtype.part(), ty.shape.clone(), ty.device);
    let in_memory = |pairs: Val<'b>, base: Val<'b>| match ty.dtype.is_complex() {
        true => Split::Pairs { pairs, whole: Some(base.viewed_as(ty.clone())) },
        false => Split::Same(pairs),
    };
    Ok(Some(match (&op.kind, operands) {
        (&OpKind::Scalar { op, .. }, _) if op != ScalarOp::Select => elementwise(op, operands, ty.dtype)?,
        (OpKind::Prim(Prim::Constant { value }), []) => {
            Split::Parts([builder.constant(*value, part_type.clone()), builder.constant(0, part_type)].into())
        }
        (OpKind::Prim(Prim::Materialize), [x]) => {
            let pairs = builder.op(Prim::Materialize, &[x.pairs()], ty.in_pairs());
            in_memory(pairs, pairs)
        }
        (OpKind::Prim(Prim::AsStrided), [x]) => in_memory(x.pairs().viewed_as(ty.in_pairs()), x.whole()?),
        // One scatter of pairs can update its base in place, and writes the parts of a number together.
        (&OpKind::Prim(Prim::Scatter { combine }), [base, updates, indices @ ..]) => {
            let updates = updates.pairs();
            let (shape, last) = (updates.shape(), updates.rank() - 1);
            let indices = indices.iter().map(|index| index.pairs().broadcast(&shape, &Vec::from_iter(0..last)));
            let indices = Vec::from_iter(indices.chain([builder.iota(&shape, last, ty.device)]));
            Split::Pairs { pairs: base.pairs().scatter(updates, &indices, combine), whole: None }
        }
        _ => {
            let parts = Vec::from_iter(operands.iter().map(|operand| operand.parts()));
            let on = |side: fn(&Complex<'b>) -> Val<'b>| {
                builder.op(op.kind.clone(), &Vec::from_iter(parts.iter().map(side)), part_type.clone())
            };
            Split::Parts(Complex { re: on(|z| z.re), im: on(|z| z.im) })
        }
    }))
}

fn elementwise<'b>(op: ScalarOp, operands: &[Split<'b>], dtype: DType) -> Result<Split<'b>> {
    let parts = Vec::from_iter(operands.iter().map(|operand| operand.parts()));
    let converted = |part: Val<'b>| part.to(dtype.part());
    Ok(match (op, operands, &parts[..]) {
        (ScalarOp::Complex, &[Split::Same(re), Split::Same(im)], _) => Split::Parts(Complex { re, im }),
        (ScalarOp::Convert, &[Split::Same(x)], _) => Split::Parts([converted(x), converted(x).constant(0)].into()),
        (ScalarOp::Convert, _, [z]) if dtype.is_complex() => Split::Parts(z.map(converted)),
        (ScalarOp::Convert, _, [z]) if dtype == DType::Bool => Split::Same(converted(z.re) | converted(z.im)),
        (ScalarOp::Convert, _, [z]) => Split::Same(converted(z.re)),
        (ScalarOp::Imag, _, [z]) => Split::Same(z.im),
        (ScalarOp::Eq, _, [z, w]) => Split::Same(z.re.eq(w.re) & z.im.eq(w.im)),
        (ScalarOp::Ne, _, [z, w]) => Split::Same(z.re.ne(w.re) | z.im.ne(w.im)),
        _ => {
            let undefined = || Error::invalid(format!("`prims.{op}` is not defined on {dtype}"));
            Split::Parts(formulas::apply(op, &parts).ok_or_else(undefined)?)
        }
    })
}
