//! Rows of a table that outgrows the cache, visited several times each.

use primfuse_dialects::{Combine, DType, Reduction, Val};

use crate::harness::{Inputs, check, split};

const ROWS: i64 = 700;

/// The indices of so many `visits` to whole rows of `table`.
fn visits<'b>(i: &Inputs<'b>, table: Val<'b>, visits: i64) -> Vec<Val<'b>> {
    let chosen = i.of(DType::I64, &[visits]) * 170;
    let shape = [&chosen.shape(), &table.shape()[1..]].concat();
    let within = (1..table.rank()).map(|dim| i.builder.iota(&shape, dim, table.device()));
    [chosen.broadcast(&shape, &[0])].into_iter().chain(within).collect()
}

/// Checks a program, one of whose groups has these `parallel` axes.
#[track_caller]
fn check_domain(parallel: &str, program: impl for<'b> Fn(&Inputs<'b>) -> Vec<Val<'b>>) {
    let groups = split(&program);
    assert!(groups.contains(&format!("parallel = [{parallel}]")), "{groups}");
    check(program);
}

#[test]
fn only_a_table_that_is_large_and_visited_again_is_walked_in_strips() {
    for (width, count, parallel) in [(128, 1408, "4, 1408, 32"), (128, 1024, "1024, 128"), (64, 1408, "1408, 64")] {
        check_domain(parallel, |i| {
            let table = i.floats(&[ROWS, width]);
            vec![table.gather(&visits(i, table, count), true) * 2.0]
        });
    }
}

#[test]
fn a_scatter_takes_a_few_heads_at_a_time() {
    check_domain("5, 1403, 2, 16", |i| {
        let table = i.floats(&[ROWS, 10, 16]);
        let rows = table.gather(&visits(i, table, 1403), true) * i.floats(&[1403, 10, 1]);
        vec![table.constant(0.0).scatter(rows, &visits(i, table, 1403), Some(Combine::Sum))]
    });
}

#[test]
fn sums_of_rows_are_split_into_strips() {
    check_domain("4, 1403", |i| {
        let table = i.halves(&[ROWS, 256]);
        vec![(table.gather(&visits(i, table, 1403), true) * i.floats(&[1403, 256])).reduce(Reduction::Sum, &[1])]
    });
}
