//! Elementwise prims on the bits that store elements, as both interpreters hold them.

use primfuse_dialects::{DType, Scalar, ScalarOp};

/// `op` on `operands`, the last of which has the dtype `operand`, as a value of the dtype `result`.
pub(crate) fn evaluate(op: ScalarOp, operands: &[u64], operand: DType, result: DType) -> u64 {
    match (op, operands) {
        // These move bits, which a detour through `f64` would not keep for every NaN.
        (ScalarOp::Bitcast, &[bits]) => bits,
        (ScalarOp::Select, &[condition, chosen, otherwise]) => {
            if condition != 0 {
                chosen
            } else {
                otherwise
            }
        }
        _ => {
            let mut scalars = [Scalar::Int(0); 3];
            scalars.iter_mut().zip(operands).for_each(|(scalar, &bits)| *scalar = Scalar::from_bits(bits, operand));
            op.evaluate(&scalars[..operands.len()], operand, result).to_bits(result)
        }
    }
}
