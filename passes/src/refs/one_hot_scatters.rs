//! Scatters of a few elements into each line of a constant, as in the gradient of picking each row's label.
//!
//! Each element compares its position with its line's indices instead. That fuses with what follows, where a scatter would
//! fill a tensor, update it and have it read again.

use primfuse_dialects::{Fault, OpKind, Prim};

use super::prelude::*;

const MAX_UPDATES_A_LINE: i64 = 4;

/// `base` with `updates` at `index` along `dim`, if every line has so few. Of several at one place the last wins.
pub(super) fn by_comparing_positions<'b>(
    base: Val<'b>,
    updates: Val<'b>,
    index: Val<'b>,
    dim: usize,
    combine: Option<Combine>,
) -> Option<Val<'b>> {
    let (shape, dtype) = (base.shape(), base.dtype());
    let count = index.extent(dim).as_const().filter(|&count| count <= MAX_UPDATES_A_LINE)?;
    let suits = is_constant(base)
        && (0..shape.len()).all(|other| other == dim || index.extent(other) == shape[other])
        && (&shape[dim] - 1).is_non_negative()
        && (dtype.is_float() || combine.is_none() && DType::GENERAL.contains(&dtype));
    suits.then_some(())?;
    let (index, updates) =
        (index.check(index.ge(0) & index.lt(&shape[dim]), Fault::Index), updates.transfer(base.device()).to(dtype));
    let (positions, wide) =
        (base.builder.iota(&shape, dim, base.device()), if combine.is_some() { dtype.computed_as() } else { dtype });
    let update = |old: Val<'b>, turn: i64| {
        let [at, new] = [index, updates.to(wide)].map(|x| x.slice(dim, turn, 1, 1).expand(&shape));
        at.eq(positions).select(combine.map_or(new, |combine| base.builder.map(combine.op(), &[old, new])), old)
    };
    Some((0..count).fold(base.to(wide), update).to(dtype))
}

fn is_constant(x: Val) -> bool {
    matches!(x.builder.definition(x), Some((OpKind::Prim(Prim::Constant { .. }), _)))
}
