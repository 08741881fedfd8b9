//! Sorts by a thread and by a part of a warp, along memory and across it.

use primfuse_dialects::{Combine, DType, Reduction, Val};

use crate::harness::{Inputs, check, check_on_cpus, launches, program};

/// Of both signs, and few of them equal.
fn keys<'b>(inputs: &Inputs<'b>, dtype: DType, shape: &[i64]) -> Val<'b> {
    (inputs.floats(shape) * 1e6).to(dtype)
}

#[test]
fn rows_of_every_length() {
    for shape in [[3, 2], [300, 7], [150, 16], [90, 25], [1, 50], [40, 64], [19, 130], [5, 510], [3, 1024]] {
        for dtype in [DType::I32, DType::I64] {
            assert_eq!(launches(&check(|i| vec![keys(i, dtype, &shape).sort(1)])), 1);
        }
    }
}

#[test]
fn columns_of_every_length() {
    for shape in [[2, 5, 40], [1, 20, 131], [3, 33, 18], [2, 100, 9], [1, 700, 5]] {
        check(|i| vec![keys(i, DType::I32, &shape).sort(1)]);
    }
}

#[test]
fn a_cpu_sorts_along_its_lanes_or_across_them() {
    for (shape, dim) in [([9, 3], 1), ([9, 25], 1), ([3, 100], 1), ([20, 37], 0), ([40, 11], 0), ([5, 3], 0)] {
        check_on_cpus(|i| vec![keys(i, DType::I32, &shape).sort(dim), keys(i, DType::I64, &shape).sort(dim)]);
    }
}

#[test]
fn sums_scans_and_other_sorts_of_the_row_share_its_kernel() {
    for (shape, dim) in [([70, 45], 1), ([12, 70], 0), ([45, 70], 0)] {
        let own = program(|i| {
            let (x, y) = (keys(i, DType::I64, &shape), keys(i, DType::I64, &shape));
            let running = (x.sort(dim) - y.sort(dim)).scan(Combine::Sum, dim);
            vec![running.sort(dim), running.reduce(Reduction::Max, &[dim]), x.sort(dim).reduce(Reduction::Max, &[dim])]
        });
        assert_eq!(launches(&check(own)), 1);
        check_on_cpus(own);
    }
}
