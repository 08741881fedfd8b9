//! Taking matrix products from the host, for the runtime to run.

use std::sync::Arc;

use primfuse_dialects::plan::{
    Factor, OpaqueCall, Pointer, Product, ProductCall, Region, SizeTable, Slot, SlotId, Step,
};
use primfuse_dialects::{Attr, DType, Device, Error, Expr, Plan, Result, Sizes, TensorType};
use rustc_hash::FxHashMap;

use super::{buffer, is_row_major, lifetimes};

/// With fewer terms or columns, the runtime's wide tiles lose to PyTorch's library.
pub(crate) const MIN_CPU_SIDE: i64 = 64;

/// Replaces each call of `aten.mm` or `aten.bmm` with an allocation and a [`Step::Product`].
pub fn take_products(plan: Plan) -> Result<Plan> {
    take(plan, |_, opaque| Operands::of(opaque).filter(|operands| operands.bias.is_none()))
}

/// The plan in which the runtime multiplies on the devices that it `serves`, wherever it provably can, with or without
/// a bias. `None` if that is nowhere. Slots and calls keep their numbers.
pub fn take_suitable_products(plan: &Plan, serves: impl Fn(Device) -> bool) -> Result<Option<Plan>> {
    let example = Sizes { symbols: plan.symbols.clone(), guards: Vec::new() };
    let choose = |plan: &Plan, opaque: &OpaqueCall| {
        Operands::of(opaque).filter(|operands| operands.types(plan).is_some_and(|types| types.suit(&example, &serves)))
    };
    plan.calls.iter().any(|opaque| choose(plan, opaque).is_some()).then(|| take(plan.clone(), choose)).transpose()
}

fn take(mut plan: Plan, choose: impl Fn(&Plan, &OpaqueCall) -> Option<Operands>) -> Result<Plan> {
    let (mut sizes, mut views) = (SizeTable::of(&plan), FxHashMap::default());
    let mut is_shown = vec![false; plan.slots.len()];
    for step in std::mem::take(&mut plan.steps) {
        match step {
            Step::Call(index) => {
                if let Some(operands) = choose(&plan, &plan.calls[index]) {
                    let added = ProductBuilder { plan: &mut plan, sizes: &mut sizes, views: &views }.add(&operands);
                    added.map_err(|error| error.at(&plan.calls[index].location))?;
                } else {
                    plan.calls[index].operands.iter().for_each(|&slot| is_shown[slot] = true);
                    plan.steps.push(step);
                }
            }
            Step::View { slot, base, offset } => {
                views.insert(slot, (base, sizes.expr(offset)));
                plan.steps.push(step);
            }
            // A product reads a view through its base, which therefore lives longer.
            Step::Free(_) => {}
            _ => plan.steps.push(step),
        }
    }
    plan.outputs.iter().for_each(|&slot| is_shown[slot] = true);
    plan.steps.retain(|step| !matches!(*step, Step::View { slot, .. } if !is_shown[slot]));
    plan.sizes = sizes.into_sizes();
    lifetimes::free_after_last_use(&mut plan);
    Ok(plan)
}

/// The slots of a call that multiplies.
struct Operands {
    factors: [SlotId; 2],
    bias: Option<SlotId>,
    result: SlotId,
}

impl Operands {
    fn of(opaque: &OpaqueCall) -> Option<Self> {
        let (&[result], []) = (&opaque.results[..], &opaque.binding.solutions[..]) else { return None };
        let (factors, bias) = match (&*opaque.call.name, &opaque.call.args[..], &opaque.call.keywords[..]) {
            ("aten.addmm.default", &[Attr::Operand(bias), Attr::Operand(left), Attr::Operand(right)], []) => {
                ([left, right], Some(opaque.operands[bias]))
            }
            _ => (ProductCall::recognize(&opaque.call)?.factors, None),
        };
        Some(Self { factors: factors.map(|position| opaque.operands[position]), bias, result })
    }

    fn types(&self, plan: &Plan) -> Option<Types> {
        let ty = |slot| buffer(plan, slot).ok().map(|buffer| buffer.ty.clone()).filter(|ty| ty.layout.is_some());
        let bias = if let Some(slot) = self.bias { Some(ty(slot)?) } else { None };
        Some(Types { left: ty(self.factors[0])?, right: ty(self.factors[1])?, bias, result: ty(self.result)? })
    }
}

/// The types of [`Operands`], all of which have layouts.
struct Types {
    left: Arc<TensorType>,
    right: Arc<TensorType>,
    bias: Option<Arc<TensorType>>,
    result: Arc<TensorType>,
}

impl Types {
    /// A call that eager would refuse fails this, and so stays to raise eager's error.
    fn suit(&self, example: &Sizes, serves: impl Fn(Device) -> bool) -> bool {
        let Self { left, right, bias, result } = self;
        let (dtype, device, rank) = (result.dtype, result.device, result.rank());
        // Those who ask for `f64` compare last bits, which only eager's own order of summation gives.
        let has_library = dtype == DType::F32 || device != Device::Cpu && dtype.is_half();
        let are_alike = [left, right].into_iter().chain(bias).all(|ty| (ty.dtype, ty.device) == (dtype, device));
        if !has_library || !are_alike || !matches!(rank, 2 | 3) || left.rank() != rank || !is_row_major(result) {
            return false;
        }
        let (batch, depth, columns) = (&result.shape[..rank - 2], &left.shape[rank - 1], &result.shape[rank - 1]);
        let fit = left.shape[..rank - 1] == result.shape[..rank - 1]
            && right.shape == [batch, &[depth.clone(), columns.clone()]].concat();
        // cuBLASLt adds a bias only to matrices that are not vectors.
        let takes = |bias: &Arc<TensorType>| {
            let is_wide = |side: &Expr| (side - 2).is_non_negative();
            bias.shape == [columns.clone()] && strides(bias)[0] == 1 && result.shape.iter().chain([depth]).all(is_wide)
        };
        let is_faster = device != Device::Cpu || example.hint(depth).min(example.hint(columns)) >= MIN_CPU_SIDE;
        fit && is_faster && has_dense_lines(left) && has_dense_lines(right) && bias.iter().all(takes) && serves(device)
    }
}

/// Whether the rows of each matrix, or else its columns, have no gaps within them and do not overlap.
fn has_dense_lines(ty: &TensorType) -> bool {
    let (shape, strides) = (&ty.shape[ty.rank() - 2..], &strides(ty)[ty.rank() - 2..]);
    [(0, 1), (1, 0)].into_iter().any(|(across, along)| {
        (strides[along] == 1 || shape[along] == 1)
            && (shape[across] == 1 || (&strides[across] - &shape[along]).is_non_negative())
    })
}

fn strides(ty: &TensorType) -> &[Expr] {
    ty.layout.as_ref().map_or(&[], |layout| &layout.strides)
}

struct ProductBuilder<'a> {
    plan: &'a mut Plan,
    sizes: &'a mut SizeTable,
    /// The base of each view so far, and the offset of its [`Step::View`].
    views: &'a FxHashMap<SlotId, (SlotId, Expr)>,
}

impl ProductBuilder<'_> {
    fn add(&mut self, operands: &Operands) -> Result<()> {
        let types = operands.types(self.plan).filter(|types| is_row_major(&types.result));
        let types = types.ok_or_else(|| Error::invalid("a product's tensors are not in memory as it needs them"))?;
        let [batch, rows, columns] = self.last_three(&types.result.shape, Expr::ONE)?;
        let [_, _, depth] = self.last_three(&types.left.shape, Expr::ONE)?;
        let mut factor = |slot, ty| -> Result<Factor> {
            Ok(Factor { start: self.pointer(slot)?, strides: self.last_three(strides(ty), Expr::ZERO)? })
        };
        let (left, right) = (factor(operands.factors[0], &types.left)?, factor(operands.factors[1], &types.right)?);
        let (dtype, result_dtype, result) = (types.left.dtype, types.result.dtype, self.pointer(operands.result)?);
        let bias = operands.bias.map(|slot| self.pointer(slot)).transpose()?;
        let product = Product { dtype, result_dtype, batch, rows, columns, depth, left, right, result, bias };
        self.plan.steps.extend([Step::Allocate(operands.result), Step::Product(product.into())]);
        Ok(())
    }

    /// The sizes of a batch of matrices, with `absent` for the batch of a single one.
    fn last_three(&mut self, sizes: &[Expr], absent: Expr) -> Result<[usize; 3]> {
        let [a, b, c] = [2, 1, 0].map(|back| self.sizes.id(sizes.iter().rev().nth(back).unwrap_or(&absent)));
        Ok([a?, b?, c?])
    }

    /// The address of the first element of the tensor in `slot`.
    fn pointer(&mut self, slot: SlotId) -> Result<Pointer> {
        let (base, units) = self.views.get(&slot).cloned().unwrap_or((slot, Expr::ZERO));
        let unit = buffer(self.plan, slot)?.ty.dtype.size().min(buffer(self.plan, base)?.ty.dtype.size());
        let offset = self.sizes.id(&(units * unit as i64))?;
        if let Slot::Tensor(buffer) = &mut self.plan.slots[base] {
            buffer.addressed = true;
        }
        Ok(Pointer { region: Region::Slot(base), offset })
    }
}
