//! Ops that find their indices by searching or counting.

use super::indexing::{coordinates, scattered};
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
        one_hot(self, num_classes = -1) => one_hot;
    }
}

/// A binary search along the last dimension of `sorted`, unrolled into one probe for each bit of its length.
fn search<'b>(sorted: Val<'b>, x: Operand<'b>, narrow: bool, right: bool, sorter: Option<Val<'b>>) -> Result<Val<'b>> {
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
    if source.tensor().numel() == 0 {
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

fn one_hot(x: Val, classes: Expr) -> Result<Val> {
    if classes == -1 {
        return Err(Error::unsupported("the number of classes depends on data"));
    }
    let shape = [x.shape(), vec![classes.clone()]].concat();
    let labels = x.check(x.ge(0) & x.lt(&classes), Fault::Domain).broadcast(&shape, &(0..x.rank()).collect::<Vec<_>>());
    Ok(labels.eq(x.builder.iota(&shape, x.rank(), x.device())).to(DType::I64))
}
