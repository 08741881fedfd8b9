//! Taking matrix products from the host, for the runtime to run.

mod operands;
mod single_taps;

use primfuse_dialects::plan::{
    Factor, OpaqueCall, Pointer, Product, ProductCall, Region, SizeTable, Slot, SlotId, Step,
};
use primfuse_dialects::{Device, Error, Expr, Plan, Result, Sizes};
use rustc_hash::FxHashMap;

use self::operands::{Operand, Operands};
use super::{buffer, is_row_major, lifetimes};

/// With fewer terms or columns, the runtime's wide tiles lose to PyTorch's library.
pub(crate) const MIN_CPU_SIDE: i64 = 64;

/// Replaces each call of `aten.mm` or `aten.bmm` with an allocation and a [`Step::Product`].
pub fn take_products(plan: Plan) -> Result<Plan> {
    let choose = |opaque: &OpaqueCall| {
        let is_bare = ProductCall::recognize(&opaque.call).is_some() && opaque.binding.solutions.is_empty();
        let operands = Operands::of(&plan, opaque).filter(|operands| is_row_major(&operands.result.ty));
        let unsuited = || Error::invalid("a product's tensors are not in memory as it needs them").at(&opaque.location);
        is_bare.then(|| Ok(vec![operands.ok_or_else(unsuited)?])).transpose()
    };
    let chosen = plan.calls.iter().map(choose).collect::<Result<Vec<_>>>()?;
    take(plan, &chosen)
}

/// Which of a device's products the runtime is to take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Served {
    /// The host multiplies.
    #[default]
    None,
    /// Those that a library which is tuned for the CPU loses, by waiting for memory.
    Lopsided,
    /// Wherever its tiles fit.
    All,
}

/// The plan in which the runtime multiplies what it `serves`, wherever it provably can, with or without a bias. `None`
/// if that is nowhere. Slots and calls keep their numbers.
pub fn take_suitable_products(plan: &Plan, serves: impl Fn(Device) -> Served) -> Result<Option<Plan>> {
    let example = Sizes { symbols: plan.symbols.clone(), guards: Vec::new() };
    let choose = |opaque: &OpaqueCall| {
        let products = Operands::of(plan, opaque).map(|operands| vec![operands]);
        let products = products.or_else(|| single_taps::products(plan, opaque, &example))?;
        products.iter().all(|operands| operands.suit(&example, &serves)).then_some(products)
    };
    let chosen: Vec<_> = plan.calls.iter().map(choose).collect();
    chosen.iter().any(Option::is_some).then(|| take(plan.clone(), &chosen)).transpose()
}

/// `chosen` has, for each call, the products that take its place.
fn take(mut plan: Plan, chosen: &[Option<Vec<Operands>>]) -> Result<Plan> {
    let (mut sizes, mut views) = (SizeTable::of(&plan), FxHashMap::default());
    let mut is_shown = vec![false; plan.slots.len()];
    for step in std::mem::take(&mut plan.steps) {
        match step {
            Step::Call(index) => {
                if let Some(products) = &chosen[index] {
                    let mut builder = ProductBuilder { plan: &mut plan, sizes: &mut sizes, views: &views };
                    let added = products.iter().try_for_each(|operands| builder.add(operands));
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

struct ProductBuilder<'a> {
    plan: &'a mut Plan,
    sizes: &'a mut SizeTable,
    /// The base of each view so far, and the offset of its [`Step::View`].
    views: &'a FxHashMap<SlotId, (SlotId, Expr)>,
}

impl ProductBuilder<'_> {
    fn add(&mut self, Operands { left, right, bias, result }: &Operands) -> Result<()> {
        let [batch, rows, columns] = self.last_three(&result.ty.shape, Expr::ONE)?;
        let [_, _, depth] = self.last_three(&left.ty.shape, Expr::ONE)?;
        let (dtype, result_dtype) = (left.ty.dtype, result.ty.dtype);
        let (left, right) = (self.factor(left)?, self.factor(right)?);
        self.plan.steps.push(Step::Allocate(result.slot));
        let result = self.pointer(result.slot)?;
        let bias = bias.as_ref().map(|bias| self.pointer(bias.slot)).transpose()?;
        let product = Product { dtype, result_dtype, batch, rows, columns, depth, left, right, result, bias };
        self.plan.steps.push(Step::Product(product.into()));
        Ok(())
    }

    fn factor(&mut self, operand: &Operand) -> Result<Factor> {
        Ok(Factor { start: self.pointer(operand.slot)?, strides: self.last_three(operand.strides(), Expr::ZERO)? })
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
