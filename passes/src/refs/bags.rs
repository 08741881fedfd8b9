//! `embedding_bag`: the rows of a table that indices name, joined within runs of those indices.

use super::indexing::{add_along, coordinates, embedding_backward, positions, scattered, take_along};
use super::prelude::*;
use super::search::search;

const MEAN: i64 = 1;
const MAX: i64 = 2;
/// Beyond this many terms, the library's loop over each bag beats scattering their sums.
const MAX_SCATTERED: i64 = 1 << 16;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        _embedding_bag | _embedding_bag_forward_only(context, weight, indices, offsets, scale_grad_by_freq = false,
            mode = 0, sparse = false, per_sample_weights = None, include_last_offset = false, padding_idx = -1) => forward;
        _embedding_bag_backward(context, grad, indices, offsets, offset2bag, bag_size, maximum_indices, num_weights,
            scale_grad_by_freq, mode, sparse, per_sample_weights, padding_idx = -1) => backward;
        _embedding_bag_per_sample_weights_backward(grad, weight, indices, offsets, offset2bag, mode, padding_idx = -1) =>
            scales_backward;
    }
}

/// Which bag each index belongs to. Gradients find that again, as eager's own record of it is sometimes empty.
struct Bags<'b> {
    count: Expr,
    indices: Val<'b>,
    owners: Val<'b>,
    /// False for the indices that name the padding row.
    is_member: Val<'b>,
}

impl<'b> Bags<'b> {
    fn new(indices: Val<'b>, offsets: Val<'b>, count: Expr, padding: i64) -> Result<Self> {
        let (builder, is_flat) = (indices.builder, indices.rank() == 1 && offsets.rank() == 1);
        let are_indices = [indices, offsets].iter().all(|x| matches!(x.dtype(), DType::I32 | DType::I64));
        if !is_flat || !are_indices || builder.at_most(&(indices.extent(0) * &count), &Expr::ZERO) {
            return Err(Error::unsupported("its ref needs flat indices and offsets, neither of them empty"));
        }
        let (indices, offsets, length) = (indices.to(DType::I64), offsets.to(DType::I64), indices.extent(0));
        let starts = offsets.slice(0, 0, &count, 1);
        let owners = search(starts, positions(indices, length.clone()).into(), false, true, None)? - 1;
        let [first, last] = [Expr::ZERO, offsets.extent(0) - 1].map(|at| offsets.slice(0, at, 1, 1));
        let owners = owners.check((first.eq(0) & last.le(&length)).expand(&owners.shape()), Fault::Domain);
        Ok(Self { count, indices, owners, is_member: indices.ne(padding) | (padding < 0) })
    }

    fn sizes(&self, context: &Context) -> Result<Val<'b>> {
        let zeros = positions(self.indices, self.count.clone()).constant(0);
        scattered(context, zeros, self.is_member, &[self.owners], Some(Combine::Sum))
    }

    /// For each bag and column, the position among the indices of the first largest of `rows`. As in eager, a NaN
    /// wins only if it comes first in its bag.
    fn winners(&self, rows: Val<'b>) -> Val<'b> {
        let (at, length) = (coordinates(rows, &rows.shape()), self.indices.extent(0));
        let (is_member, places) = (per_row(self.is_member, rows), [per_row(self.owners, rows), at[1]]);
        let join = |x: Val<'b>, combine: Combine| {
            let ty = TensorType::new(x.dtype(), [self.count.clone(), rows.extent(1)], x.device());
            x.builder.constant(combine.identity(x.dtype()), ty).scatter(x, &places, Some(combine))
        };
        let first_where = |chosen: Val<'b>| join(chosen.select(at[0], &length), Combine::Min);
        let is_first = first_where(is_member).gather(&places, true).eq(at[0]);
        let keys = rows.replace_where(rows.is_nan(), is_first.select(rows.constant(f64::INFINITY), f64::NEG_INFINITY));
        let largest = join(is_member.select(keys, f64::NEG_INFINITY), Combine::Max);
        first_where(is_member & keys.eq(largest.gather(&places, true))).min(&(&length - 1))
    }
}

/// One number for each row of `matrix`, repeated along that row.
fn per_row<'b>(x: Val<'b>, matrix: Val<'b>) -> Val<'b> {
    x.broadcast(&matrix.shape(), &[0])
}

fn require_plain_gradient(by_frequency: bool, sparse: bool) -> Result<()> {
    if by_frequency || sparse {
        Err(Error::unsupported("its gradient is sparse or scaled by frequency"))
    } else {
        Ok(())
    }
}

fn forward<'b>(
    context: &'b Context,
    table: Val<'b>,
    indices: Val<'b>,
    offsets: Val<'b>,
    by_frequency: bool,
    mode: i64,
    sparse: bool,
    scales: Option<Val<'b>>,
    has_last_offset: bool,
    padding: i64,
) -> Result<Vec<Val<'b>>> {
    require_plain_gradient(by_frequency, sparse)?;
    ensure!(table.rank() == 2 && table.dtype().is_float(), "an embedding's weight is a matrix of floats");
    ensure!(scales.is_none_or(|scales| scales.dtype() == table.dtype()), "per_sample_weights need the weight's dtype");
    let terms = indices.tensor().numel() * table.extent(1);
    let is_large = mode != MAX && !table.builder.at_most(&terms, &MAX_SCATTERED.into());
    context.leave_to_eager_if(is_large, "the library's sums are the faster")?;
    let bags = Bags::new(indices, offsets, offsets.tensor().numel() - i64::from(has_last_offset), padding)?;
    let (rows, sizes) = (widened(take_along(table, 0, bags.indices, false)), bags.sizes(context)?);
    let zeros =
        rows.builder.constant(0, TensorType::new(rows.dtype(), [bags.count.clone(), rows.extent(1)], rows.device()));
    let (joined, largest_rows) = if mode == MAX {
        let (winners, is_empty) = (bags.winners(rows), per_row(sizes.eq(0), zeros));
        let largest = rows.gather(&[winners, coordinates(rows, &zeros.shape())[1]], true);
        let no_row = if rows.device() == Device::Cpu { 0 } else { -1 };
        (is_empty.select(zeros, largest), bags.indices.gather(&[winners], true).replace_where(is_empty, no_row))
    } else {
        let terms = scales.map_or(rows, |scales| rows * per_row(widened(scales), rows));
        let sums = add_along(context, zeros, 0, bags.owners, per_row(bags.is_member, rows).select(terms, 0.0))?;
        (if mode == MEAN { sums / per_row(sizes.max(1).to(sums.dtype()), sums) } else { sums }, sizes)
    };
    // What eager keeps for backward is empty where it goes unread, and some of it has a spare element.
    let declared = context.declared_types.borrow();
    let kept = [bags.owners, sizes, largest_rows].into_iter().zip(1..).map(|(x, position)| {
        let Some(ty) = declared.get(position).and_then(|ty| ty.as_tensor()) else { return x };
        let fits = ty.rank() == x.rank();
        if fits { x.gather(&coordinates(x, &ty.shape), true).to(ty.dtype) } else { x.to(ty.dtype) }
    });
    Ok([joined.to(table.dtype())].into_iter().chain(kept).collect())
}

fn backward<'b>(
    context: &Context,
    grad: Val<'b>,
    indices: Val<'b>,
    offsets: Val<'b>,
    _owners: Ignored,
    _sizes: Ignored,
    largest_rows: Tensor<'b>,
    table_rows: Expr,
    by_frequency: bool,
    mode: i64,
    sparse: bool,
    scales: Option<Val<'b>>,
    padding: i64,
) -> Result<Val<'b>> {
    require_plain_gradient(by_frequency, sparse)?;
    ensure!(grad.rank() == 2, "the gradient has a row for each bag");
    let (bags, wide) = (Bags::new(indices, offsets, grad.extent(0), padding)?, widened(grad));
    if mode == MAX {
        let table = TensorType::new(wide.dtype(), [table_rows, grad.extent(1)], grad.device());
        let updates = wide.replace_where(per_row(bags.sizes(context)?.eq(0), wide), 0.0);
        let places = [largest_rows.read().to(DType::I64).max(0), coordinates(grad, &grad.shape())[1]];
        let zeros = grad.builder.constant(0, table);
        return Ok(scattered(context, zeros, updates, &places, Some(Combine::Sum))?.to(grad.dtype()));
    }
    let shares = if mode == MEAN { wide / per_row(bags.sizes(context)?.max(1).to(wide.dtype()), wide) } else { wide };
    let updates = take_along(shares, 0, bags.owners, true);
    let updates = scales.map_or(updates, |scales| updates * per_row(widened(scales), updates));
    Ok(embedding_backward(context, updates, bags.indices, table_rows, padding.into(), false)?.to(grad.dtype()))
}

fn scales_backward<'b>(
    grad: Val<'b>,
    table: Val<'b>,
    indices: Val<'b>,
    offsets: Val<'b>,
    _owners: Ignored,
    _mode: Ignored,
    padding: i64,
) -> Result<Val<'b>> {
    ensure!(grad.rank() == 2 && table.rank() == 2, "the gradient and the weight are matrices");
    let bags = Bags::new(indices, offsets, grad.extent(0), padding)?;
    let terms = widened(take_along(grad, 0, bags.owners, true)) * widened(take_along(table, 0, bags.indices, false));
    Ok(bags.is_member.select(terms.reduce(Reduction::Sum, &[1]), 0.0).to(grad.dtype()))
}
