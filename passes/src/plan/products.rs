//! Taking matrix products from the host, for the runtime to run.

use primfuse_dialects::plan::{
    Factor, OpaqueCall, Pointer, Product, ProductCall, Region, SizeTable, Slot, SlotId, Step,
};
use primfuse_dialects::{Error, Expr, Plan, Result};
use rustc_hash::FxHashMap;

use super::{buffer, is_row_major, lifetimes};

/// Replaces each call of `aten.mm` or `aten.bmm` with an allocation and a [`Step::Product`].
pub fn take_products(mut plan: Plan) -> Result<Plan> {
    let (mut sizes, mut views) = (SizeTable::of(&plan), FxHashMap::default());
    let calls = std::mem::take(&mut plan.calls);
    for step in std::mem::take(&mut plan.steps) {
        match step {
            Step::Call(index) => {
                let opaque = &calls[index];
                if let Some(call) = ProductCall::recognize(&opaque.call) {
                    let mut builder = ProductBuilder { plan: &mut plan, sizes: &mut sizes, views: &views };
                    builder.add(opaque, &call).map_err(|error| error.at(&opaque.location))?;
                } else {
                    plan.steps.push(Step::Call(plan.calls.len()));
                    plan.calls.push(opaque.clone());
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
    let mut is_shown = vec![false; plan.slots.len()];
    plan.calls.iter().flat_map(|call| &call.operands).chain(&plan.outputs).for_each(|&slot| is_shown[slot] = true);
    plan.steps.retain(|step| !matches!(*step, Step::View { slot, .. } if !is_shown[slot]));
    plan.sizes = sizes.into_sizes();
    lifetimes::free_after_last_use(&mut plan);
    Ok(plan)
}

struct ProductBuilder<'a> {
    plan: &'a mut Plan,
    sizes: &'a mut SizeTable,
    /// The base of each view so far, and the elements from that tensor's first to its own.
    views: &'a FxHashMap<SlotId, (SlotId, Expr)>,
}

impl ProductBuilder<'_> {
    fn add(&mut self, opaque: &OpaqueCall, call: &ProductCall) -> Result<()> {
        let malformed = || Error::invalid(format!("`{}` is not a bare product", opaque.call.name));
        let (&[result], []) = (&opaque.results[..], &opaque.binding.solutions[..]) else { return Err(malformed()) };
        let [left, right] = call.factors.map(|position| opaque.operands[position]);
        let (left_type, result_type) = (buffer(self.plan, left)?.ty.clone(), buffer(self.plan, result)?.ty.clone());
        if !is_row_major(&result_type) {
            return Err(malformed());
        }
        let [batch, rows, columns] = self.last_three(&result_type.shape, Expr::ONE)?;
        let [_, _, depth] = self.last_three(&left_type.shape, Expr::ONE)?;
        let [left, right] = [left, right].map(|slot| -> Result<Factor> {
            let layout = buffer(self.plan, slot)?.ty.layout.clone().ok_or_else(malformed)?;
            Ok(Factor { start: self.pointer(slot)?, strides: self.last_three(&layout.strides, Expr::ZERO)? })
        });
        let (dtype, result_dtype, left, right) = (left_type.dtype, result_type.dtype, left?, right?);
        let product =
            Product { dtype, result_dtype, batch, rows, columns, depth, left, right, result: self.pointer(result)? };
        self.plan.steps.extend([Step::Allocate(result), Step::Product(product.into())]);
        Ok(())
    }

    /// The sizes of a batch of matrices, with `absent` for the batch of a single one.
    fn last_three(&mut self, sizes: &[Expr], absent: Expr) -> Result<[usize; 3]> {
        let [a, b, c] = [2, 1, 0].map(|back| self.sizes.id(sizes.iter().rev().nth(back).unwrap_or(&absent)));
        Ok([a?, b?, c?])
    }

    /// The address of the first element of the tensor in `slot`.
    fn pointer(&mut self, slot: SlotId) -> Result<Pointer> {
        let (base, elements) = self.views.get(&slot).cloned().unwrap_or((slot, Expr::ZERO));
        let offset = self.sizes.id(&(elements * buffer(self.plan, slot)?.ty.dtype.size() as i64))?;
        if let Slot::Tensor(buffer) = &mut self.plan.slots[base] {
            buffer.addressed = true;
        }
        Ok(Pointer { region: Region::Slot(base), offset })
    }
}
