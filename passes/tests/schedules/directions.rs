//! Accesses that run across each other.

use primfuse_dialects::{DType, Function, HostOp, Module, Op, OpKind, Reduction, Val};

use crate::harness::{allocations, check, launches};
use crate::{count, neighbourhood, normalize, softmax};

fn has_detour(module: &Module) -> bool {
    count(module, "kernel.shared(") > 0 && count(module, "kernel.barrier(") > 0
}

fn reversed(x: Val, dim: usize) -> Val {
    x.slice(dim, x.extent(dim) - 1, x.extent(dim), -1)
}

#[test]
fn odd_sides_are_transposed_in_shared_memory() {
    for (rows, width) in [(333, 257), (1501, 75)] {
        let module = check(|i| vec![i.of(DType::BF16, &[rows, width]).permute(&[1, 0])]);
        assert!(has_detour(&module), "{module}");
    }
    check(|i| vec![i.halves(&[5, 19, 7, 9, 11]).permute(&[0, 2, 3, 4, 1]) * i.floats(&[19])]);
    check(|i| {
        let sum = i.floats(&[3, 75, 99]).permute(&[0, 2, 1]) + i.halves(&[3, 99, 75]);
        vec![sum, sum.exp().permute(&[0, 2, 1])]
    });
}

#[test]
fn short_records_are_transposed_whole() {
    let pairs = check(|i| vec![i.of(DType::BF16, &[2, 75, 99, 2]).permute(&[0, 2, 1, 3])]);
    assert!(has_detour(&pairs), "{pairs}");
    for fields in [3, 4, 6] {
        check(|i| vec![i.floats(&[2, 75, 99, fields]).permute(&[0, 2, 1, 3]) + i.halves(&[2, 99, 75, fields])]);
    }
}

#[test]
fn a_read_of_every_other_element_is_transposed_too() {
    for (rows, width) in [(256, 192), (333, 150)] {
        check(|i| {
            let x = i.floats(&[rows, width]);
            vec![x.slice(1, 1, x.extent(1).floor_div(2), 2).permute(&[1, 0])]
        });
    }
}

#[test]
fn a_short_side_goes_on_along_the_axis_that_follows_it() {
    for order in [[2, 1, 3, 0], [0, 3, 2, 1], [3, 1, 0, 2]] {
        check(|i| vec![i.of(DType::BF16, &[64, 8, 14, 14]).permute(&order)]);
        check(|i| vec![i.floats(&[24, 6, 10, 36]).permute(&order).exp()]);
    }
}

#[test]
fn short_rows_take_a_transposed_access_along() {
    for (rows, width) in [(200, 96), (333, 27), (64, 300)] {
        let written = check(|i| vec![softmax(i.halves(&[2, rows, width]), 2).permute(&[0, 2, 1]).to(DType::BF16)]);
        assert_eq!((launches(&written), has_detour(&written)), (1, true), "{written}");
        let read = check(|i| {
            let sum = i.floats(&[rows, width]) + i.halves(&[width, rows]).permute(&[1, 0]);
            vec![normalize(sum, &[1])]
        });
        assert_eq!((launches(&read), has_detour(&read)), (1, true), "{read}");
    }
}

#[test]
fn a_read_across_long_rows_is_copied_first() {
    let module = check(|i| {
        let across = i.halves(&[1100, 40]).permute(&[1, 0]);
        vec![(i.floats(&[40, 1100]) * across).reduce(Reduction::Sum, &[1])]
    });
    assert_eq!((launches(&module), allocations(&module)), (2, 2), "{module}");
}

#[test]
fn sums_down_the_columns_share_the_copy_of_a_read_across() {
    let module = check(|i| {
        let x = i.floats(&[70, 1100]) * i.halves(&[1100, 70]).permute(&[1, 0]);
        vec![normalize(x, &[1]), x.reduce(Reduction::Sum, &[0])]
    });
    // The copy, the rows, and the sum of their bins.
    assert_eq!(launches(&module), 3, "{module}");
}

#[test]
fn a_norm_over_a_middle_axis_takes_the_sums_of_its_channels_along() {
    for shape in [[3, 16, 1000], [5, 27, 332], [2, 96, 404], [4, 300, 52]] {
        let module = check(|i| {
            let (x, y) = (i.halves(&shape), i.floats(&shape));
            let scaled = normalize(x, &[1]) * y;
            vec![scaled, scaled.reduce(Reduction::Sum, &[0, 2]), y.reduce(Reduction::Sum, &[0, 2])]
        });
        let is_small = |kernel: &Function| kernel.body.params.len() <= 4 && !kernel.to_string().contains("bf16");
        assert!(launches(&module) == 2 && module.functions[2..].iter().all(is_small), "{module}");
    }
}

#[test]
fn a_wide_window_is_computed_before_it_is_transposed() {
    let module = check(|i| {
        let sums = neighbourhood(i.halves(&[2, 19, 21, 12]), [1, 2], 4).permute(&[0, 3, 1, 2]);
        vec![sums * i.floats(&[12, 1, 1]).exp()]
    });
    assert_eq!(launches(&module), 2, "{module}");
}

#[test]
fn a_flip_merges_with_the_rows_that_it_reverses() {
    for dim in [0, 1] {
        let module = check(|i| vec![reversed(softmax(i.floats(&[37, 200]), 1), dim) + i.floats(&[37, 200])]);
        assert_eq!(launches(&module), 1, "{module}");
    }
}

#[test]
fn sums_over_different_axes_share_one_pass() {
    let module = check(|i| {
        let (gradient, x) = (i.halves(&[9, 20, 400]), i.halves(&[9, 20, 400]));
        vec![(gradient * x).reduce(Reduction::Sum, &[1, 2]), gradient.reduce(Reduction::Sum, &[0, 2])]
    });
    let main = module.main().unwrap();
    let passes = main.body.ops.iter().flat_map(|op| &op.operands).filter(|&&own| own == main.body.params[0]);
    assert_eq!(passes.count(), 1, "{main}");
}

#[test]
fn a_long_reduction_takes_in_no_write_across_it() {
    let module = check(|i| {
        let (x, y) = (i.floats(&[20, 9, 70, 17]).permute(&[0, 3, 1, 2]), i.floats(&[20, 17, 9, 70]));
        let (z, w) = (i.floats(&[20, 17, 9, 70]), i.floats(&[20, 17, 9, 70]));
        vec![(x * y * z * w).reduce(Reduction::Sum, &[0, 2, 3]), (x * y.exp()).permute(&[0, 2, 3, 1])]
    });
    let main = module.main().unwrap();
    let writes = |op: &&Op| op.operands.contains(&main.body.results[1]);
    let OpKind::Host(HostOp::Launch { members }) = &main.body.ops.iter().find(writes).unwrap().kind else {
        panic!("{main}")
    };
    assert!(members.iter().all(|member| !member.function.contains("sum")), "{main}");
}
