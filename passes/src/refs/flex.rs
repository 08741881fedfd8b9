//! The private ops in which the Python package spells `flex_attention`.

use super::indexing::coordinates;
use super::prelude::*;
use super::unary::sigmoid;

/// Up to so many comparisons, looking for each block in its row's list costs less than a second launch.
const MAX_COMPARISONS: i64 = 1 << 21;

pub(super) fn register(table: &mut Table) {
    rows! { table, primfuse, Contiguous:
        contract(a, b) => contract;
        block_levels(counts, indices, size, block_size) => block_levels;
    }
    rows! { table, primfuse, Elementwise:
        approximate(function, x) => approximate;
    }
}

/// A product of values, which fusion may keep out of memory, with the 32 or 64 bits of its sum.
fn contract<'b>(a: Val<'b>, b: Val<'b>) -> Result<Val<'b>> {
    ensure!(a.rank() >= 2 && a.rank() == b.rank(), "the factors need equal ranks of at least 2");
    ensure!(a.dtype().is_float() && a.dtype() == b.dtype(), "the factors need one floating dtype");
    let mut shape = a.shape();
    shape.remove(a.rank() - 2);
    shape.push(b.extent(a.rank() - 1));
    Ok(a.contract(b.expand(&shape), a.dtype().computed_as()))
}

/// A function of `x` whose result is on its way to 16 bits.
fn approximate(function: String, x: Val) -> Result<Val> {
    ensure!(x.dtype() == DType::F32, "only functions of f32 are approximated");
    x.builder.set_approximate(true);
    Ok(match &*function {
        "erf" => x.erf(),
        "exp" => x.exp(),
        "exp2" => x.exp2(),
        "reciprocal" => 1.0 / x,
        "rsqrt" => x.rsqrt(),
        "sigmoid" => sigmoid(x),
        "sqrt" => x.sqrt(),
        "tanh" => x.tanh(),
        _ => return Err(Error::invalid(format!("there is no approximate \"{function}\""))),
    })
}

/// For each score, the number from 1 of the last list that names its block, or else 0.
///
/// A list gives each row of blocks the first so many of its `indices`. It repeats along the batch and the heads.
fn block_levels<'b>(counts: Vec<Val<'b>>, indices: Vec<Val<'b>>, shape: Vec<Expr>, block: Vec<i64>) -> Result<Val<'b>> {
    let ([batch, heads, rows, columns], &[height @ (1..), width @ (1..)]) = (&shape[..], &block[..]) else {
        return Err(Error::invalid("scores have four dimensions, and blocks two positive sizes"));
    };
    let has_ranks = counts.iter().all(|x| x.rank() == 3) && indices.iter().all(|x| x.rank() == 4);
    ensure!(has_ranks && !counts.is_empty() && counts.len() == indices.len(), "each list needs counts and indices");
    let (beside, builder) = (counts[0], counts[0].builder);
    let needed = |dim: usize, extent: &Expr| {
        if counts.iter().chain(&indices).all(|x| x.extent(dim) == 1) { Expr::ONE } else { extent.clone() }
    };
    let outer = [needed(0, batch), needed(1, heads), (rows + (height - 1)).floor_div(height)];
    let table = TensorType::new(
        DType::I32,
        [&outer[..], &[(columns + (width - 1)).floor_div(width)]].concat(),
        beside.device(),
    );

    let list = |((&counts, &indices), level): ((&Val<'b>, &Val<'b>), i64)| {
        let at = coordinates(beside, &[&outer[..], &[indices.extent(3)]].concat());
        let read = |x: Val<'b>| {
            let at = [at[0] % &x.extent(0), at[1] % &x.extent(1), at[2], at[3]];
            x.gather(&at[..x.rank()], false).to(DType::I64)
        };
        let column = read(indices);
        let is_listed = at[3].lt(read(counts)) & column.ge(0) & column.lt(&table.shape[3]);
        (is_listed.select(column, 0), is_listed.to(DType::I32) * level)
    };
    let (named, levels): (Vec<Val>, Vec<Val>) = counts.iter().zip(&indices).zip(1..).map(list).unzip();
    let [named, levels] = [named, levels].map(|lists| builder.cat(&lists, 3));
    let pairs = [table.shape.clone(), vec![named.extent(3)]].concat();
    let dense = if builder.hint(&Expr::product(&pairs)) <= MAX_COMPARISONS {
        let [named, levels] = [named, levels].map(|x| x.broadcast(&pairs, &[0, 1, 2, 4]));
        let found = named.eq(builder.iota(&pairs, 3, table.device)).select(levels, 0);
        found.reduce(Reduction::Max, &[4]).materialize(&Layout::contiguous(&table.shape).strides)
    } else {
        let at = coordinates(beside, &named.shape());
        builder.constant(0, table).scatter(levels, &[at[0], at[1], at[2], named], Some(Combine::Max))
    };

    let at = coordinates(beside, &[&outer[..2], &shape[2..]].concat());
    Ok(dense.gather(&[at[0], at[1], at[2] / height, at[3] / width], true).expand(&shape))
}
