//! What the host works out from the sizes once for a launch, so that its threads need not each do it.

use std::cell::RefCell;

use indexmap::IndexMap;
use primfuse_dialects::{Builder, DType, Expr, Prim, Symbol, Type, Val};

/// The symbols that a kernel takes after those of its group, by their values.
#[derive(Default)]
pub(super) struct LaunchSizes(RefCell<IndexMap<Expr, Symbol>>);

impl LaunchSizes {
    /// `size`, which is over the group's symbols, as an argument.
    pub fn get<'b>(&self, builder: &'b Builder, size: &Expr, dtype: DType) -> Val<'b> {
        let further = || self.0.borrow_mut().entry(size.clone()).or_insert_with(|| declare(builder)).clone();
        let symbol = size.as_symbol().cloned().unwrap_or_else(further);
        builder.op(Prim::Size { value: symbol.into() }, &[], Type::scalar(dtype))
    }

    /// `dividend / divisor`, for an `i32` that is not negative, in three instructions where a GPU would spend twenty.
    ///
    /// With `m = 2^62 / d + 1`, and `n` and `d` up to `2^31`, `n * m` exceeds `2^62 * n / d` by less than `2^62 / d`. So its
    /// bits from 62 on are the quotient.
    pub fn divide<'b>(&self, dividend: Val<'b>, divisor: &Expr) -> Val<'b> {
        const SHIFT: i64 = 62;
        let reciprocal = Expr::from(1 << SHIFT).floor_div(divisor.maximum(1)) + 1;
        let reciprocal = self.get(dividend.builder, &reciprocal, DType::I64);
        // The masks tell LLVM that each product is of two words.
        let (word, dividend) = (i64::from(u32::MAX), dividend.to(DType::I64) & i64::from(i32::MAX));
        let high = dividend * (reciprocal >> 32 & word) + ((dividend * (reciprocal & word)) >> 32);
        (high >> (SHIFT - 32)).to(DType::I32)
    }

    pub fn values(&self) -> Vec<Expr> {
        self.0.borrow().keys().cloned().collect()
    }
}

fn declare(builder: &Builder) -> Symbol {
    let symbols = &mut builder.sizes().symbols;
    let is_free = |name: &String| symbols.iter().all(|(own, _)| *own.name != **name);
    let mut names = (symbols.len()..).map(|number| format!("n{number}"));
    let symbol = Symbol::new(&names.find(is_free).unwrap_or_default(), None);
    symbols.push((symbol.clone(), 0));
    symbol
}
