//! Copies a program, with the chosen convolutions on channels-last tensors.

use primfuse_dialects::{Builder, Expr, Function, Layout, Op, Prim, Result, TensorType, Val, Value};
use rustc_hash::FxHashMap;

use super::choice::takes_memory;
use super::convolution::{Convolution, channels_last, is_channels_last};
use crate::copies::{copy_behind, through_copy};

pub(super) fn rewrite(function: &Function, converted: &FxHashMap<usize, Convolution>) -> Result<Function> {
    let builder = Builder::new(function);
    let (vals, moved) = (builder.copy_params(function).into_iter().collect(), FxHashMap::default());
    let mut rewriter = Rewriter { function, builder: &builder, definitions: function.definitions(), vals, moved };
    for (position, op) in function.body.ops.iter().enumerate() {
        builder.set_location(&op.location);
        match converted.get(&position) {
            Some(convolution) => rewriter.convert(op, convolution),
            None => rewriter.copy(op),
        }
    }
    builder.finish(&function.body.results.iter().map(|result| rewriter.vals[result]).collect::<Vec<_>>())
}

struct Rewriter<'f, 'b> {
    function: &'f Function,
    builder: &'b Builder,
    definitions: Vec<Option<&'f Op>>,
    /// Each value, with the type that it had.
    vals: FxHashMap<Value, Val<'b>>,
    /// The results of converted convolutions, as the library returns them.
    moved: FxHashMap<Value, Val<'b>>,
}

impl<'b> Rewriter<'_, 'b> {
    fn elements(&self, value: Value) -> Val<'b> {
        *self.moved.get(&value).unwrap_or(&self.vals[&value])
    }

    fn copy(&mut self, op: &Op) {
        let takes_memory = takes_memory(self.function, op);
        let operand = |&value: &Value| if takes_memory { self.vals[&value] } else { self.elements(value) };
        let operands: Vec<Val> = op.operands.iter().map(operand).collect();
        let types = op.results.iter().map(|&result| self.function.ty(result).clone()).collect();
        let results = self.builder.op_with(op.kind.clone(), &operands, types, Vec::new());
        self.vals.extend(op.results.iter().copied().zip(results));
    }

    fn convert(&mut self, op: &Op, convolution: &Convolution) {
        let images = convolution.operands.iter().map(|&operand| as_image(self.in_channels_last(operand)));
        let others = op.operands[convolution.operands.len()..].iter().map(|operand| self.vals[operand]);
        let operands: Vec<Val> = images.chain(others).collect();
        let types = op.results.iter().map(|result| match self.function.ty(*result).as_tensor() {
            Some(ty) if convolution.results.contains(result) => {
                let shape = image_shape(&ty.shape);
                TensorType::new(ty.dtype, shape.clone(), ty.device).with_layout(channels_last(&shape)).into()
            }
            _ => self.function.ty(*result).clone(),
        });
        let has_one_dimension = self.vals[&op.operands[0]].rank() == 3;
        let kind = if has_one_dimension { convolution.with_added_dimension().into() } else { op.kind.clone() };
        let results = self.builder.op_with(kind, &operands, types.collect(), Vec::new());
        for (&result, val) in op.results.iter().zip(results) {
            let was = self.function.ty(result).as_tensor().filter(|_| convolution.results.contains(&result));
            let Some((shape, layout)) = was.and_then(|ty| Some((&ty.shape, ty.layout.as_ref()?))) else {
                self.vals.insert(result, val);
                continue;
            };
            let moved = val.as_strided(shape, channels_last(shape));
            let lies_alike = (0..shape.len()).all(|dim| shape[dim] == 1 || layout.strides[dim] == stride(moved, dim));
            let memory = if lies_alike { moved } else { moved.materialize(&layout.strides) };
            self.moved.insert(result, moved);
            self.vals.insert(result, memory.as_strided(shape, Layout { offset: Expr::ZERO, ..layout.clone() }));
        }
    }

    /// The elements of an operand, in channels-last memory.
    fn in_channels_last(&self, mut value: Value) -> Val<'b> {
        let suits = |val: Val| is_channels_last(&self.function.sizes, &val.tensor());
        while let Some(copy) = self.definitions[value.index()].filter(|op| op.kind == Prim::Materialize.into()) {
            if suits(self.vals[&value]) {
                break;
            }
            value = copy.operands[0];
        }
        let val = self.elements(value);
        if suits(val) {
            return val;
        }
        let computed = copy_behind(&self.definitions, value).and_then(|copy| {
            through_copy(self.elements(copy.operands[0]), self.function.ty(copy.results[0]).as_tensor()?, &val.tensor())
        });
        computed.unwrap_or(val).materialize(&channels_last(&val.shape()).strides)
    }
}

fn stride(val: Val, dim: usize) -> Expr {
    val.tensor().layout.as_ref().map_or(Expr::ZERO, |layout| layout.strides[dim].clone())
}

/// PyTorch makes the operands of a one-dimensional convolution row-major, so those become images of one row.
fn image_shape(shape: &[Expr]) -> Vec<Expr> {
    if shape.len() == 3 { [&shape[..2], &[Expr::ONE], &shape[2..]].concat() } else { shape.to_vec() }
}

/// A channels-last tensor, with the strides along extents of 1 by which PyTorch knows it for one.
fn as_image(val: Val) -> Val {
    let (ty, shape) = (val.tensor(), image_shape(&val.shape()));
    let mut layout = channels_last(&shape);
    for dim in (0..ty.rank()).filter(|&dim| ty.shape[dim] != 1) {
        layout.strides[if dim < 2 { dim } else { dim + shape.len() - ty.rank() }] = stride(val, dim);
    }
    layout.offset = ty.layout.as_ref().map_or(Expr::ZERO, |own| own.offset.clone());
    val.as_strided(&shape, layout)
}
