//! Attention, as two products of values and a softmax. Fusion keeps the scores out of memory.

use super::prelude::*;
use super::promotion::broadcast_shape;
use super::view;

pub(super) fn register(table: &mut Table) {
    rows! { table, standalone, Contiguous:
        scaled_dot_product_attention(
            query, key, value, attn_mask = None, dropout_p = 0.0, is_causal = false; scale = None, enable_gqa = false
        ) => attention;
    }
    // Under PyTorch, tracing picks a library's kernel unless the call is given this name.
    rows! { table, primfuse, Contiguous:
        attention(query, key, value, attn_mask, is_causal, scale, enable_gqa) =>
            |query, key, value, mask, is_causal, scale, shares_heads| {
                attention(query, key, value, mask, 0.0, is_causal, scale, shares_heads)
            };
    }
}

pub(crate) const MAX_QUERIES: i64 = 4;

/// Whether attention with so many queries, for each of so many heads that share their keys, only waits for the keys and
/// values to arrive. Its products are then generated, and read nothing that the mask hides.
pub fn has_few_queries(queries: i64, sharing_heads: i64) -> bool {
    const MAX_ROWS: i64 = 32;
    queries <= MAX_QUERIES && queries.saturating_mul(sharing_heads) <= MAX_ROWS
}

/// Whether tensor cores finish this attention sooner than the host would have called a library for it. The sides are
/// the batch, the heads, the queries, their width, the keys and the values' width.
pub fn is_brief_attention(sides @ [batch, heads, queries, width, keys, value_width]: [i64; 6]) -> bool {
    /// A few microseconds' worth, where a call of the library takes some tens.
    const MAX_MULTIPLICATIONS: i64 = 1 << 29;
    let scores = [batch, heads, queries, keys].into_iter().fold(1, i64::saturating_mul);
    is_nest(sides) && (1..=MAX_MULTIPLICATIONS / (width + value_width)).contains(&scores)
}

/// Whether the `f32` keys and values of one head stay in a CPU's second-level cache, where each tile of queries reads them
/// again. The sides are as for [`is_brief_attention`].
pub fn is_cached_attention(sides @ [batch, heads, _, width, keys, value_width]: [i64; 6]) -> bool {
    const MAX_ELEMENTS: i64 = 128 << 10;
    is_nest(sides) && batch.min(heads) > 0 && keys <= MAX_ELEMENTS / (width + value_width)
}

fn is_nest([_, _, queries, width, keys, value_width]: [i64; 6]) -> bool {
    const MIN_LENGTH: i64 = 32;
    const MAX_WIDTH: i64 = 128;
    queries.min(keys) >= MIN_LENGTH && [width, value_width].iter().all(|own| (16..=MAX_WIDTH).contains(own))
}

fn attention<'b>(
    query: Tensor<'b>,
    key: Tensor<'b>,
    value: Tensor<'b>,
    mask: Option<Tensor<'b>>,
    dropout: f64,
    is_causal: bool,
    scale: Option<f64>,
    shares_heads: bool,
) -> Result<Output<'b>> {
    if dropout != 0.0 {
        return Err(Error::unsupported("its dropout needs PyTorch's random numbers"));
    }
    let least_rank = if shares_heads { 3 } else { 2 };
    ensure!([query, key, value].iter().all(|x| x.rank() >= least_rank), "attention needs {least_rank} dimensions");
    let (builder, dtype) = (query.builder(), query.ty().dtype);
    let sharing = if shares_heads { builder.hint(&extent(query, 3)) / builder.hint(&extent(key, 3)).max(1) } else { 1 };
    let is_few = extent(query, 2).as_const().is_some_and(|queries| has_few_queries(queries, sharing));
    let [key, value] = [key, value].map(|x| if shares_heads { repeat_heads(x, &extent(query, 3)) } else { Ok(x) });
    let inputs = [query, key?, value?];
    let batch = inputs.iter().fold(Vec::new(), |joint, x| broadcast_shape(builder, &joint, &x.shape()[..x.rank() - 2]));
    let [query, key, value] = inputs.map(|x| x.expand(&[&batch, &x.shape()[x.rank() - 2..]].concat()));
    let (query, key, value) = (query?, key?, value?);

    let shape = [batch.clone(), vec![extent(query, 2), extent(key, 2)]].concat();
    let shown = mask.filter(|_| is_few).map(|mask| shown_keys(mask, &shape)).transpose()?;
    let unless_hidden = |x: Tensor<'b>| shown.map_or(x.read(), |shown| shown.select(x.read(), 0));
    // A CPU would spend its time on those zeros. With these selects it can tell that they change nothing, and skip them.
    let by_column = shown.filter(|_| query.ty().device == Device::Cpu).map(transposed);
    let where_shown = |x: Val<'b>| by_column.map_or(x, |shown| shown.select(x, 0));
    // The scores keep 32 bits, as they do in PyTorch's fused kernels.
    let scores = query.read().contract(transposed(unless_hidden(key)), dtype.computed_as());
    let scores = by_column.map_or(scores, |_| where_shown(scores).materialize(&Layout::contiguous(&shape).strides));
    let mut logits = scores * scale.unwrap_or_else(|| (builder.pin(&extent(query, 1)) as f64).sqrt().recip());
    if let Some(mask) = mask {
        logits = match mask.expand(&shape)?.read() {
            kept if kept.dtype() == DType::Bool => kept.select(logits, f64::NEG_INFINITY),
            bias => logits + bias.to(logits.dtype()),
        };
    }
    if is_causal {
        let [row, column] = [2, 1].map(|from_end| builder.iota(&shape, shape.len() - from_end, scores.device()));
        logits = row.ge(column).select(logits, f64::NEG_INFINITY);
    }
    let mixed = where_shown(probabilities(logits, dtype)).contract(unless_hidden(value), dtype.computed_as());
    Ok(Output::Fresh(mixed.to(dtype)))
}

/// The softmax of each row, rounded to `dtype`, and zeros for a row that is all hidden.
fn probabilities(logits: Val, dtype: DType) -> Val {
    let (shape, last) = (logits.shape(), logits.rank() - 1);
    let spread = |row| Val::broadcast(row, &shape, &Vec::from_iter(0..last));
    logits.builder.set_approximate(dtype.is_half());
    let largest = logits.reduce(Reduction::Max, &[last]);
    let is_hidden = largest.eq(f64::NEG_INFINITY);
    let weights = (logits - spread(largest.replace_where(is_hidden, 0.0))).exp();
    let scale = (1.0 / weights.reduce(Reduction::Sum, &[last])).replace_where(is_hidden, 0.0);
    (weights * spread(scale)).to(dtype)
}

fn transposed(x: Val) -> Val {
    let mut dims: Vec<usize> = (0..x.rank()).collect();
    dims.swap(x.rank() - 2, x.rank() - 1);
    x.permute(&dims)
}

/// Whether any query of any head sees each key, in a shape that broadcasts to that of the keys.
fn shown_keys<'b>(mask: Tensor<'b>, scores: &[Expr]) -> Result<Val<'b>> {
    let (mask, rank) = (mask.expand(scores)?, scores.len());
    let mut shown = match mask.read() {
        kept if kept.dtype() == DType::Bool => kept,
        bias => widened(bias).ne(f64::NEG_INFINITY),
    };
    let (mut shape, strides) = (scores.to_vec(), mask.layout().strides);
    for dim in rank.saturating_sub(3)..rank - 1 {
        let is_repeated = (&shape[dim] - 1).is_non_negative() && (strides[dim] == 0 || shape[dim] == 1);
        shape[dim] = Expr::ONE;
        shown =
            if is_repeated { shown.slice(dim, 0, 1, 1) } else { shown.reduce(Reduction::Max, &[dim]).reshape(&shape) };
    }
    Ok(transposed(shown))
}

/// The extent of the dimension that is `from_end` from the end, counting the last as 1.
fn extent(x: Tensor, from_end: usize) -> Expr {
    x.ty().shape[x.rank() - from_end].clone()
}

/// `x` with each head repeated, so that it has `heads`.
fn repeat_heads<'b>(x: Tensor<'b>, heads: &Expr) -> Result<Tensor<'b>> {
    let (mut grouped, mut repeated, dim) = (x.shape(), x.shape(), x.rank() - 3);
    ensure!(x.builder().hint(&grouped[dim]) > 0, "there are no heads to share");
    grouped.insert(dim + 1, heads.floor_div(&grouped[dim]));
    repeated[dim] = heads.clone();
    view::unsqueeze(x, -3)?.expand(&grouped)?.reshape(&repeated)
}
