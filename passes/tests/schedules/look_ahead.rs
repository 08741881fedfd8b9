//! A CPU's kernels that work out a later point's addresses. The simulator checks the reads of indices that this takes.

use primfuse_dialects::{Combine, DType, Module, Reduction, Val};

use crate::harness::{Inputs, check_on_a_cpu};
use crate::{count, spread};

/// With rows of [`WIDTH`] in `f64`, just over the bytes from which a kernel looks ahead. Both are odd.
const ROWS: i64 = 15889;
const WIDTH: i64 = 33;

fn places<'b>(i: &Inputs<'b>, like: Val<'b>) -> [Val<'b>; 2] {
    [i.of(DType::I64, &[ROWS, 1]), i.builder.iota(&like.shape(), 1, like.device())]
}

/// A kernel's parameters are its result, its indices and then the table that it gathers from.
const TABLE: &str = "%2";
const RESULT: &str = "%0";

fn requests(module: &Module, pointer: &str) -> usize {
    count(module, &format!("kernel.prefetch({pointer},"))
}

#[test]
fn a_gather_reads_no_index_past_the_last() {
    for dynamic in [false, true] {
        let module = check_on_a_cpu(dynamic, |i| {
            let table = i.of(DType::F64, &[ROWS, WIDTH]);
            vec![table.gather(&places(i, table), false)]
        });
        assert!(requests(&module, TABLE) > 0, "{module}");
    }
}

#[test]
fn neither_do_the_passes_over_gathered_rows() {
    let module = check_on_a_cpu(false, |i| {
        let table = i.of(DType::F64, &[ROWS, WIDTH]);
        let rows = table.gather(&places(i, table), false);
        vec![rows - spread(rows, Reduction::Max, &[1])]
    });
    assert!(requests(&module, TABLE) > 0, "{module}");
}

#[test]
fn neither_do_the_chunks_of_a_split_row() {
    check_on_a_cpu(false, |i| {
        let table = i.of(DType::F64, &[ROWS * WIDTH]);
        vec![table.gather(&[i.of(DType::I64, &[ROWS * WIDTH])], false).reduce(Reduction::Sum, &[0])]
    });
}

#[test]
fn neither_does_a_scatter() {
    let module = check_on_a_cpu(false, |i| {
        let updates = i.of(DType::F64, &[ROWS, WIDTH]);
        vec![updates.constant(0.0).scatter(updates, &places(i, updates), Some(Combine::Sum))]
    });
    assert!(requests(&module, RESULT) > 0, "{module}");
}
