//! What a call of the host multiplies, and whether the runtime's libraries can.

use std::ops::Range;
use std::sync::Arc;

use primfuse_dialects::plan::{OpaqueCall, ProductCall, SlotId};
use primfuse_dialects::{Attr, DType, Device, Expr, Plan, Sizes, TensorType};

use super::{MIN_CPU_SIDE, Served};
use crate::plan::{buffer, is_row_major};

/// The memory of a slot, as a product sees it.
#[derive(Clone)]
pub(super) struct Operand {
    pub slot: SlotId,
    pub ty: Arc<TensorType>,
}

impl Operand {
    /// The tensor in `slot`, if it has a layout.
    pub fn of(plan: &Plan, slot: SlotId) -> Option<Self> {
        let ty = buffer(plan, slot).ok()?.ty.clone();
        ty.layout.is_some().then_some(Self { slot, ty })
    }

    pub fn strides(&self) -> &[Expr] {
        self.ty.layout.as_ref().map_or(&[], |layout| &layout.strides)
    }

    /// Whether the rows of each matrix, or else its columns, have no gaps within them and do not overlap.
    fn has_dense_lines(&self) -> bool {
        let (shape, strides) = (&self.ty.shape[self.ty.rank() - 2..], &self.strides()[self.ty.rank() - 2..]);
        [(0, 1), (1, 0)].into_iter().any(|(across, along)| {
            (strides[along] == 1 || shape[along] == 1)
                && (shape[across] == 1 || (&strides[across] - &shape[along]).is_non_negative())
        })
    }
}

/// `result = left * right + bias`.
pub(super) struct Operands {
    pub left: Operand,
    pub right: Operand,
    pub bias: Option<Operand>,
    pub result: Operand,
}

impl Operands {
    /// Those of a call of `mm`, `bmm` or `addmm`.
    pub fn of(plan: &Plan, opaque: &OpaqueCall) -> Option<Self> {
        let (&[result], []) = (&opaque.results[..], &opaque.binding.solutions[..]) else { return None };
        let operand = |position: usize| Operand::of(plan, opaque.operands[position]);
        let ([left, right], bias) = match (&*opaque.call.name, &opaque.call.args[..], &opaque.call.keywords[..]) {
            ("aten.addmm.default", &[Attr::Operand(bias), Attr::Operand(left), Attr::Operand(right)], []) => {
                ([left, right], Some(operand(bias)?))
            }
            _ => (ProductCall::recognize(&opaque.call)?.factors, None),
        };
        Some(Self { left: operand(left)?, right: operand(right)?, bias, result: Operand::of(plan, result)? })
    }

    /// A call that eager would refuse fails this, and so stays to raise eager's error.
    pub fn suit(&self, example: &Sizes, serves: impl Fn(Device) -> Served) -> bool {
        let (left, right, result) = (&self.left.ty, &self.right.ty, &self.result.ty);
        let (dtype, device, rank) = (result.dtype, result.device, result.rank());
        // Those who ask for `f64` compare last bits, which only eager's own order of summation gives.
        let has_library = dtype == DType::F32 || device != Device::Cpu && dtype.is_half();
        let mut given = [&self.left, &self.right].into_iter().chain(&self.bias);
        let are_alike = given.all(|Operand { ty, .. }| (ty.dtype, ty.device) == (dtype, device));
        if !has_library || !are_alike || !matches!(rank, 2 | 3) || left.rank() != rank || !is_row_major(result) {
            return false;
        }
        let (batch, depth, columns) = (&result.shape[..rank - 2], &left.shape[rank - 1], &result.shape[rank - 1]);
        let fit = left.shape[..rank - 1] == result.shape[..rank - 1]
            && right.shape == [batch, &[depth.clone(), columns.clone()]].concat();
        // cuBLASLt adds a bias only to matrices that are not vectors.
        let takes = |bias: &Operand| {
            let is_wide = |side: &Expr| (side - 2).is_non_negative();
            (bias.ty.shape == [columns.clone()] && bias.strides()[0] == 1)
                && result.shape.iter().chain([depth]).all(is_wide)
        };
        let is_faster = device != Device::Cpu || example.hint(depth).min(example.hint(columns)) >= MIN_CPU_SIDE;
        (fit && is_faster && self.left.has_dense_lines() && self.right.has_dense_lines())
            && self.bias.iter().all(takes)
            && match serves(device) {
                Served::None => false,
                Served::Lopsided => {
                    is_lopsided([&result.shape[rank - 2], columns, depth].map(|side| example.hint(side)))
                }
                Served::All => true,
            }
    }
}

/// Whether one factor is too large for a core's cache, and each of its elements meets few of the other's.
fn is_lopsided([rows, columns, depth]: [i64; 3]) -> bool {
    const FEW: Range<i64> = 16..512;
    const MIN_ELEMENTS: i64 = 1 << 18;
    /// Threads share only the result, never a sum.
    const MIN_RESULTS: i64 = 1 << 14;
    FEW.contains(&rows.min(columns))
        && rows.max(columns).saturating_mul(depth) >= MIN_ELEMENTS
        && rows.saturating_mul(columns) >= MIN_RESULTS
}
