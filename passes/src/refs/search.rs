//! Ops that find their indices by searching or counting.

use super::indexing::{coordinates, positions, scattered};
use super::prelude::*;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, First:
        put(context, self, index, source, accumulate = false) => put;
    }
    rows! { table, aten, Contiguous:
        searchsorted(sorted_sequence, self; out_int32 = false, right = false, side = None, sorter = None) =>
            |sorted, x, narrow, right: bool, side: Option<String>, sorter| {
                search(sorted, x, narrow, right || side.as_deref() == Some("right"), sorter)
            };
        bucketize(self, boundaries; out_int32 = false, right = false) =>
            |x, sorted, narrow, right| search(sorted, x, narrow, right, None);
        masked_scatter(self, mask, source) => masked_scatter;
        repeat_interleave(repeats; output_size) => owners;
        nonzero_static(self; size, fill_value = -1) => first_nonzeros;
        segment_reduce(context, data, reduce; lengths = None, indices = None, offsets = None, axis = 0, unsafe = false,
            initial = None) => |cx, x, how, lengths, (), offsets, dim, trusts, initial| {
                reduce_segments(cx, x, how, [lengths, offsets], dim, trusts, initial)
            };
        one_hot(self, num_classes = -1) => one_hot;
    }
}

/// A binary search along the last dimension of `sorted`, unrolled into one probe for each bit of its length.
pub(super) fn search<'b>(
    sorted: Val<'b>,
    x: Operand<'b>,
    narrow: bool,
    right: bool,
    sorter: Option<Val<'b>>,
) -> Result<Val<'b>> {
    ensure!(sorted.rank() > 0, "a 0-d tensor cannot be searched");
    let (last, dtype) = (sorted.rank() - 1, result_type(&[sorted.into(), x]));
    let (length, shape) = (sorted.extent(last), x.tensor().map(Val::shape).unwrap_or_default());
    ensure!(last == 0 || shape.len() == sorted.rank(), "the values need the batch dimensions of the sequences");
    let x = widened(x.filling(&TensorType::new(dtype, &shape[..], sorted.device())));
    let element = |of: Val<'b>, at: Val<'b>| of.gather(&[&coordinates(x, &shape)[..last], &[at]].concat(), true);
    let mut found = x.to(DType::I64).constant(0);
    let steps = (0..62).map(|bit| 1 << bit).take_while(|&step| x.builder.at_most(&Expr::from(step), &length));
    for step in steps.collect::<Vec<i64>>().into_iter().rev() {
        let probe = found + (step - 1);
        let bound = widened(element(sorted, sorter.map_or(probe, |order| element(order, probe))).to(dtype));
        let lies_before = !if right { bound.gt(x) } else { bound.ge(x) };
        found = (probe.lt(&length) & lies_before).select(found + step, found);
    }
    Ok(found.to(if narrow { DType::I32 } else { DType::I64 }))
}

fn masked_scatter<'b>(x: Val<'b>, mask: Val<'b>, source: Val<'b>) -> Val<'b> {
    let joined = x.builder.broadcast_together(&[x, mask]);
    let flat = |x: Val<'b>| x.reshape(&[x.tensor().numel()]);
    let (x, mask) = (joined[0], joined[1]);
    if x.builder.at_most(&source.tensor().numel(), &Expr::ZERO) {
        return x.check(!mask, Fault::Index);
    }
    let taken = flat(mask).to(DType::I64).scan(Combine::Sum, 0).reshape(&x.shape());
    mask.select(flat(source).gather(&[(taken - 1).max(0)], false), x)
}

fn put<'b>(context: &Context, x: Val<'b>, index: Val<'b>, source: Val<'b>, accumulate: bool) -> Result<Val<'b>> {
    let (count, source) = (x.tensor().numel(), source.reshape(&index.shape()));
    let index = index.replace_where(index.lt(0), index + &count);
    Ok(scattered(context, x.reshape(&[count]), source, &[index], accumulate.then_some(Combine::Sum))?
        .reshape(&x.shape()))
}

/// Each position of `repeats` as many times as that says, which must come to `total`.
fn owners(repeats: Val, total: Expr) -> Result<Val> {
    let is_plain = repeats.rank() == 1 && matches!(repeats.dtype(), DType::I32 | DType::I64);
    if !is_plain || repeats.builder.at_most(&(repeats.extent(0) * &total), &Expr::ZERO) {
        return Err(Error::unsupported("its ref needs a vector of counts that are not all zero"));
    }
    let counts = repeats.to(DType::I64);
    let is_valid = counts.ge(0).reduce(Reduction::Min, &[0]) & counts.reduce(Reduction::Sum, &[0]).eq(&total);
    let found = search(counts.scan(Combine::Sum, 0), positions(repeats, total).into(), false, true, None)?;
    Ok(found.check(is_valid.expand(&found.shape()), Fault::Domain).to(repeats.dtype()))
}

/// The coordinates of the first `count` elements that are not zero, and then rows of `fill`.
fn first_nonzeros(x: Val, count: Expr, fill: Expr) -> Result<Val> {
    let (numel, strides) = (x.tensor().numel(), Layout::contiguous(&x.shape()).strides);
    if x.rank() == 0 || x.builder.at_most(&(&numel * &count), &Expr::ZERO) {
        return Err(Error::unsupported("it or its operand has no dimension or no element"));
    }
    let seen = x.to(DType::Bool).reshape(std::slice::from_ref(&numel)).to(DType::I64).scan(Combine::Sum, 0);
    let flat = search(seen, positions(x, count.clone()).into(), false, true, None)?.reshape(&[count, Expr::ONE]);
    let column = |dim: usize| flat.lt(&numel).select(flat / &strides[dim] % &x.extent(dim), &fill);
    Ok(x.builder.cat(&(0..x.rank()).map(column).collect::<Vec<_>>(), 1))
}

/// Reduces runs of elements along `dim`, which either their lengths or their offsets give.
fn reduce_segments<'b>(
    context: &Context,
    x: Val<'b>,
    how: String,
    runs: [Option<Val<'b>>; 2],
    dim: i64,
    trusts_lengths: bool,
    initial: Option<Scalar>,
) -> Result<Val<'b>> {
    let refusal = || Error::unsupported("its ref needs floats, and integers that cut their last dimension into runs");
    let ([Some(given), None] | [None, Some(given)]) = runs else { return Err(refusal()) };
    let (dim, builder) = (axis(dim, x.rank())?, x.builder);
    let is_plain = x.dtype().is_float() && matches!(given.dtype(), DType::I32 | DType::I64) && given.rank() == dim + 1;
    let count = is_plain.then(|| given.extent(dim) - i64::from(runs[0].is_none())).ok_or_else(refusal)?;
    let fits = (0..dim).all(|outer| builder.equal(&given.extent(outer), &x.extent(outer)));
    if !fits || builder.at_most(&(x.tensor().numel() * &count), &Expr::ZERO) {
        return Err(refusal());
    }
    let combine = match &*how {
        "sum" | "mean" => Combine::Sum,
        "prod" => Combine::Prod,
        "max" | "amax" => Combine::Max,
        "min" | "amin" => Combine::Min,
        _ => return Err(Error::invalid(format!("there is no reduction \"{how}\""))),
    };
    let given = given.to(DType::I64);
    let (ends, lengths) = match runs[0] {
        Some(_) => (given.scan(Combine::Sum, dim), given),
        None => (given.slice(dim, 1, &count, 1), given.slice(dim, 1, &count, 1) - given.slice(dim, 0, &count, 1)),
    };
    let (outer, mut shape) = (Vec::from_iter(0..=dim), x.shape());
    let at = coordinates(x, &shape[..=dim]);
    let run = search(ends, at[dim].into(), false, true, None)?;
    let (is_covered, run) = (run.lt(&count), run.min(&(&count - 1)));
    let is_member = is_covered & at[dim].ge((ends - lengths).gather(&[&at[..dim], &[run]].concat(), true));

    let (wide, mut places) = (widened(x), coordinates(x, &shape));
    let terms = is_member.broadcast(&shape, &outer).select(wide, combine.identity(wide.dtype()));
    (places[dim], shape[dim]) = (run.broadcast(&shape, &outer), count);
    let start = initial.unwrap_or(combine.identity(wide.dtype()));
    let start = builder.constant(start, TensorType::new(wide.dtype(), &shape[..], x.device()));
    let mut is_valid = lengths.ge(0) & ends.le(&x.extent(dim));
    if runs[0].is_some() && !trusts_lengths {
        is_valid = is_valid & ends.slice(dim, &shape[dim] - 1, 1, 1).eq(&x.extent(dim)).expand(&ends.shape());
    }
    let totals = scattered(context, start, terms, &places, Some(combine))?;
    let totals = totals.check(is_valid.broadcast(&shape, &outer), Fault::Index);
    let divisors = if initial.is_some() { lengths.max(1) } else { lengths }.broadcast(&shape, &outer);
    Ok(if how == "mean" { totals / divisors.to(wide.dtype()) } else { totals }.to(x.dtype()))
}

fn one_hot(x: Val, classes: Expr) -> Result<Val> {
    if classes == -1 {
        return Err(Error::unsupported("the number of classes depends on data"));
    }
    let shape = [x.shape(), vec![classes.clone()]].concat();
    let labels = x.check(x.ge(0) & x.lt(&classes), Fault::Domain).broadcast(&shape, &(0..x.rank()).collect::<Vec<_>>());
    Ok(labels.eq(x.builder.iota(&shape, x.rank(), x.device())).to(DType::I64))
}
