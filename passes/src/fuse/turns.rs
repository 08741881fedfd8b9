//! Values whose neighbouring elements take turns between a few formulas, as the parts of complex numbers do.
//!
//! With a point for each element, every point of `stack([re, im], -1)` holds both formulas and chooses between them, and
//! what they share is needed at two points. With a point for each *turn* there is no choice, and the group merges as any
//! pointwise one does.

use primfuse_dialects::{Expr, Function, OpKind, Prim, Sizes, TensorType, Value};

use super::lower::Values;
use crate::group::SECTOR_BYTES;

const MAX_SIDES: usize = 4;
/// The formulas of longer records would make too large a kernel.
const MAX_FIELDS: i64 = 16;
/// On a GPU that is the lesser evil where a part would fill no sector. A block's records must fit its shared memory.
const MAX_GPU_FIELDS: i64 = 80;
const MAX_GPU_BYTES: i64 = 320;
/// The parts of fewer do better to join the kernels that make them.
const MIN_RECORDS: i64 = 64;
/// How many values one question may look at.
const MAX_VISITS: usize = 16;

/// The elements of each turn along the last dimension of `value`, which is computed here if it `is_computed`.
pub(super) fn sides(function: &Function, values: &Values, value: Value, is_computed: bool) -> Option<i64> {
    let last_extent = |value: Value| function.ty(value).as_tensor()?.shape.last();
    let mut pending = Vec::from_iter((is_computed || !values.is_stored(value)).then_some(value));
    for _ in 0..MAX_VISITS {
        let op = values.definitions[pending.pop()?.index()]?;
        match op.kind {
            OpKind::Prim(Prim::Cat { .. }) if (2..=MAX_SIDES).contains(&op.operands.len()) => {
                let sides = Expr::from(op.operands.len() as i64);
                if op.operands.iter().all(|&part| last_extent(part) == Some(&Expr::ONE))
                    && last_extent(op.results[0]) == Some(&sides)
                {
                    return last_extent(value)?.exact_div(&sides).and(sides.as_const());
                }
            }
            OpKind::Scalar { .. } | OpKind::Prim(Prim::Reshape) => {
                pending.extend(op.operands.iter().filter(|&&operand| !values.is_stored(operand)));
            }
            _ => {}
        }
    }
    None
}

/// The elements of each turn of a `cat` of many parts along `dim`, if it makes many short records of them. A part by itself
/// would write a little of every line of memory.
pub(super) fn fields(
    sizes: &Sizes,
    ty: &TensorType,
    strides: &[Expr],
    [dim, parts]: [usize; 2],
    on_gpu: bool,
) -> Option<i64> {
    let fields = ty.shape[dim].as_const().filter(|&fields| strides[dim] == 1 && fields > 0)?;
    let bytes = fields.saturating_mul(ty.dtype.size() as i64);
    let is_wide_but_due =
        on_gpu && fields <= MAX_GPU_FIELDS && bytes <= MAX_GPU_BYTES && bytes < SECTOR_BYTES * parts as i64;
    ((fields <= MAX_FIELDS || is_wide_but_due) && sizes.hint(&ty.numel()) >= MIN_RECORDS * fields).then_some(fields)
}
