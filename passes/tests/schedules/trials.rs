//! Decisions that a GPU makes by estimating both forms, once the tensors are large enough to repay that.

use primfuse_dialects::{DType, Reduction, Val};

use crate::harness::{check, launches, launches_that_read_an_input};
use crate::{count, neighbourhood, normalize, softmax};

#[test]
fn a_large_window_joins_a_reduction_if_that_is_faster() {
    for (batch, expected) in [(1, 2), (12, 1)] {
        let planes = check(|i| {
            let sums = neighbourhood(i.floats(&[batch, 16, 18, 32]), [2, 3], 3);
            vec![sums, sums.reduce(Reduction::Sum, &[2, 3])]
        });
        let channels = check(|i| vec![softmax(neighbourhood(i.floats(&[batch, 18, 20, 32]), [1, 2], 3), 3)]);
        assert_eq!([&planes, &channels].map(launches), [expected; 2], "{planes}{channels}");
    }
}

#[test]
fn longer_rows_are_written_out_if_that_is_faster() {
    for length in [10, 18] {
        let module = check(|i| vec![softmax(i.halves(&[4096, length]), 1).to(DType::BF16)]);
        assert_eq!(count(&module, "kernel.exchange"), 0, "{module}");
    }
}

#[test]
fn a_read_across_is_not_copied_if_the_cache_serves_it_better() {
    let module = check(|i| {
        let x = i.floats(&[256, 1100]) * i.floats(&[1100, 256]).permute(&[1, 0]);
        vec![normalize(x, &[1]), x.reduce(Reduction::Sum, &[0])]
    });
    assert_eq!(launches(&module), 2, "{module}");
}

#[test]
fn readers_of_neighbouring_elements_share_one_pass() {
    let module = check(|i| {
        let (x, g) = (i.floats(&[512, 256]), i.floats(&[512, 256]));
        vec![(g * rolled(x, 1)).reduce(Reduction::Sum, &[0]), rolled(g, -1) * x]
    });
    assert_eq!(launches_that_read_an_input(&module), 1, "{module}");
}

fn rolled(x: Val, by: i64) -> Val {
    let at = |dim: usize| x.builder.iota(&x.shape(), dim, x.device());
    x.gather(&[at(0), (at(1) + &(x.extent(1) + by)) % &x.extent(1)], true)
}
