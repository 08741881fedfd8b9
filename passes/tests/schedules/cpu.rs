//! What a CPU does in place of gathers and masks.

use primfuse_dialects::{Combine, DType, Module, Prim, Reduction, Val};

use crate::harness::{check_on_cpus, launches};
use crate::{count, neighbourhood, normalize, softmax};

/// The loads and stores that take an index for each lane.
fn gathers(module: &Module) -> usize {
    let mut found = 0;
    for kernel in &module.functions[1..] {
        kernel.body.walk(&mut |op| {
            let is_access = matches!(&*op.kind.name(), "kernel.load" | "kernel.store");
            found += usize::from(is_access && kernel.ty(op.operands[1]).lanes() > 1);
        });
    }
    found
}

/// The nearest of `x`'s columns for each of `width`, which lie `step` apart.
fn resized(x: Val, width: i64, step: f64) -> Val {
    let shape = [x.extent(0), width.into()];
    let [row, column] = [0, 1].map(|dim| x.builder.iota(&shape, dim, x.device()));
    x.gather(&[row, (column.to(DType::F32) * step).to(DType::I64)], true)
}

#[test]
fn lanes_that_lie_close_together_are_looked_up() {
    for (width, step) in [(75, 0.49), (37, 1.0), (18, 2.07), (10, 3.7)] {
        for dtype in [DType::F32, DType::BF16, DType::U8] {
            let module = check_on_cpus(|i| vec![resized(i.of(dtype, &[5, 37]), width, step)]);
            assert!(count(&module, "kernel.look_up(") > 0, "{module}");
        }
    }
    let module = check_on_cpus(|i| vec![resized(i.floats(&[5, 400]), 40, 9.9)]);
    assert_eq!(count(&module, "kernel.look_up("), 0, "{module}");
}

#[test]
fn a_look_up_reads_nothing_that_a_guard_hides() {
    let module = check_on_cpus(|i| {
        let x = i.floats(&[3, 21]);
        let margin = x.slice(1, 0, 20, 1).constant(2.0);
        vec![resized(i.builder.cat(&[margin, x, margin], 1), 100, 0.6)]
    });
    assert!(count(&module, "kernel.look_up(") > 0, "{module}");
}

#[test]
fn lanes_that_turn_out_far_apart_are_gathered() {
    let module = check_on_cpus(|i| {
        let (x, order) = (i.floats(&[6, 200]), i.of(DType::I64, &[50]));
        let shape = [x.extent(0), order.extent(0)];
        vec![x.gather(&[i.builder.iota(&shape, 0, x.device()), (order * 49).broadcast(&shape, &[1])], true)]
    });
    assert!(count(&module, "kernel.look_up(") > 0 && gathers(&module) > 0, "{module}");
}

#[test]
fn short_lines_have_vectors_of_their_own() {
    for side in [5, 7] {
        assert_eq!(gathers(&check_on_cpus(|i| vec![neighbourhood(i.floats(&[9, side, side]), [1, 2], 3)])), 0);
        assert_eq!(gathers(&check_on_cpus(|i| vec![normalize(i.floats(&[20, 4, side]), &[0, 2])])), 0);
    }
}

#[test]
fn joined_lines_of_short_pixels_are_one_line() {
    let module = check_on_cpus(|i| {
        let parts = [i.floats(&[40, 17, 17, 3]).abs(), i.floats(&[40, 17, 17, 3])];
        vec![i.builder.cat(&parts, 2).reduce(Reduction::Sum, &[1, 2, 3])]
    });
    assert_eq!(gathers(&module), 0, "{module}");
}

#[test]
fn a_rolled_line_of_short_pixels_has_parts() {
    for (width, shift) in [(150, 3), (45, 32), (16, 15)] {
        let module = check_on_cpus(|i| {
            let x = i.floats(&[4, width, 3]);
            let shape = x.shape();
            let [row, column, channel] = [0, 1, 2].map(|dim| i.builder.iota(&shape, dim, x.device()));
            vec![x.gather(&[row, (column + shift) % &shape[1], channel], true).exp()]
        });
        assert_eq!(gathers(&module), 0, "{module}");
    }
}

#[test]
fn short_rows_go_side_by_side() {
    for width in [2, 3, 5, 8] {
        let module = check_on_cpus(|i| vec![softmax(i.halves(&[101, width]), 1).to(DType::BF16)]);
        assert_eq!(count(&module, "prims.exp("), width as usize, "{module}");
        assert_eq!(gathers(&module), 0, "{module}");
        check_on_cpus(|i| {
            let x = i.floats(&[3, 37, width]);
            i.builder.effect(Prim::WriteBack, &[x, normalize(x, &[2]).scan(Combine::Sum, 2)]);
            vec![x.reduce(Reduction::ArgMax, &[2])]
        });
    }
}

#[test]
fn an_index_that_all_lanes_share_takes_no_gather() {
    for width in [7, 37, 96, 197] {
        let module = check_on_cpus(|i| {
            let (table, bags) = (i.floats(&[6, width]), i.of(DType::I64, &[9, 40]));
            let shape = [bags.extent(0), bags.extent(1), table.extent(1)];
            let places = [bags.broadcast(&shape, &[0, 1]), i.builder.iota(&shape, 2, table.device())];
            vec![table.gather(&places, true).reduce(Reduction::Sum, &[1])]
        });
        assert_eq!(gathers(&module), 0, "{module}");
    }
}

#[test]
fn short_dense_axes_share_a_strip_of_columns() {
    for width in [3, 7, 21] {
        let module = check_on_cpus(|i| {
            let x = i.floats(&[40, 19, width]);
            let scale = i.floats(&[19]).broadcast(&[x.extent(1), x.extent(2)], &[0]);
            vec![x.reduce(Reduction::Sum, &[0]) * scale]
        });
        assert!(!module.to_string().contains(&format!("vector<{width}x")), "{module}");
        assert!(module.to_string().contains("vector<64xf32>") || width == 3, "{module}");
    }
}

#[test]
fn the_last_tile_of_a_transpose_moves_back() {
    for (rows, width) in [(15, 57), (17, 21), (131, 35)] {
        let module = check_on_cpus(|i| vec![i.floats(&[2, rows, width]).permute(&[0, 2, 1]) + i.halves(&[rows])]);
        assert_eq!(gathers(&module), 0, "{module}");
        check_on_cpus(|i| {
            let sum = i.floats(&[width, rows]);
            i.builder.effect(Prim::WriteBack, &[sum, sum + i.floats(&[rows, width]).permute(&[1, 0])]);
            Vec::new()
        });
    }
}

#[test]
fn scattered_and_costly_factors_come_from_tables() {
    for channels in [3, 40] {
        let module = check_on_cpus(|i| {
            let (x, weights) = (i.floats(&[33_000 / 20 / channels + 1, 20, channels]), i.floats(&[channels, 27]));
            let weight = |tap: i64| weights.slice(1, tap, 1, 1).reshape(&[x.extent(2)]);
            vec![x * weight(2) + x.slice(1, x.extent(1) - 1, x.extent(1), -1) * weight(20).sqrt()]
        });
        assert_eq!(
            gathers(&Module { functions: vec![module.functions[0].clone(), module.functions.last().unwrap().clone()] }),
            0
        );
        assert!(channels == 3 || launches(&module) == 2, "{module}");
    }
}

#[test]
fn a_read_across_a_reduction_is_copied_first() {
    let module = check_on_cpus(|i| {
        let across = i.floats(&[1700, 40]).permute(&[1, 0]);
        vec![(i.floats(&[40, 1700]) * across).reduce(Reduction::Sum, &[1])]
    });
    assert_eq!((launches(&module), gathers(&module)), (2, 0), "{module}");
}

/// The lanes of all the `tanh` in the module's kernels.
fn lanes_of_tanh(module: &Module) -> usize {
    let mut lanes = 0;
    for kernel in &module.functions[1..] {
        kernel.body.walk(&mut |op| {
            lanes += if op.kind.name() == "prims.tanh" { kernel.ty(op.results[0]).lanes() } else { 0 };
        });
    }
    lanes
}

#[test]
fn a_long_formula_takes_several_vectors_at_once() {
    // Long lines, and short ones that a broadcast keeps apart, in numbers that no tile divides.
    for shape in [[40, 256], [41, 250], [601, 16], [333, 30]] {
        let module = check_on_cpus(|i| {
            let (x, bias) = (i.floats(&shape), i.floats(&shape[1..]));
            vec![(x + bias.broadcast(&x.shape(), &[1])).tanh().exp()]
        });
        assert_eq!(lanes_of_tanh(&module), 64, "{module}");
    }
}

#[test]
fn a_narrow_window_is_not_transposed_in_its_own_kernel() {
    let module = check_on_cpus(|i| {
        let x = i.halves(&[9, 35, 37]);
        let tap = |at: i64| x.slice(2, at, x.extent(2) - 2, 1);
        vec![(tap(0) + tap(1) * tap(2)).permute(&[0, 2, 1])]
    });
    assert_eq!(launches(&module), 2, "{module}");
}

#[test]
fn a_narrow_window_is_not_transposed_beside_another_result() {
    let module = check_on_cpus(|i| {
        let (x, y) = (i.halves(&[9, 35, 37]), i.halves(&[9, 35, 35]));
        let tap = |at: i64| x.slice(2, at, x.extent(2) - 2, 1);
        vec![tap(0) + tap(1) * tap(2) * y, y.abs().permute(&[0, 2, 1])]
    });
    assert_eq!(launches(&module), 2, "{module}");
}

#[test]
fn a_scan_in_f64_leaves_its_neighbours_their_lanes() {
    // Rows side by side, a row at a time, and columns.
    for (shape, dim) in [([300, 3], 1), ([301, 5], 1), ([40, 8], 1), ([9, 100], 1), ([50, 70], 0)] {
        let module =
            check_on_cpus(|i| vec![i.floats(&shape).to(DType::F64).scan(Combine::Sum, dim).to(DType::F32).tanh()]);
        for kernel in &module.functions[1..] {
            kernel.body.walk(&mut |op| {
                assert!(op.kind.name() != "prims.tanh" || kernel.ty(op.results[0]).lanes() >= 8, "{module}");
            });
        }
        assert!(lanes_of_tanh(&module) > 0 && gathers(&module) == 0, "{module}");
    }
}

#[test]
fn the_equal_parts_of_a_line_share_their_work() {
    for half in [16, 50] {
        let module = check_on_cpus(|i| {
            let x = i.floats(&[600, 2 * half]).tanh();
            let [low, high] = [0, half].map(|start| x.slice(1, start, half, 1));
            vec![i.builder.cat(&[low * high - high, low * high + low], 1)]
        });
        assert_eq!(count(&module, "prims.select("), 0, "{module}");
    }
}

#[test]
fn a_loop_reads_nothing_of_the_other_parts_of_a_line() {
    let module = check_on_cpus(|i| vec![i.builder.cat(&[i.halves(&[40, 100]), i.halves(&[40, 77])], 1).abs()]);
    let mut masked = 0;
    for kernel in &module.functions[1..] {
        kernel.body.walk(&mut |op| masked += usize::from(op.kind.name() == "kernel.load" && op.operands.len() > 2));
    }
    // Both sides of the border, and at most the end of the line.
    assert!(masked <= 3, "{module}");
}

#[test]
fn short_rows_of_several_passes_go_together() {
    // The last point may have fewer rows.
    for (shape, rows_together) in [([1024, 32], 4), ([1027, 49], 4), ([1024, 512], 1), ([512, 64], 1)] {
        let module = check_on_cpus(|i| {
            let x = i.floats(&shape);
            vec![x * (x * x).reduce(Reduction::Sum, &[1]).sqrt().broadcast(&x.shape(), &[0])]
        });
        assert_eq!(count(&module, "prims.sqrt("), rows_together, "{module}");
    }
}

#[test]
fn a_table_of_factors_joins_short_lines() {
    let module = check_on_cpus(|i| {
        let x = i.floats(&[1000, 8, 6]);
        vec![x * i.floats(&[8]).broadcast(&x.shape(), &[1])]
    });
    let mut masked = 0;
    module
        .functions
        .last()
        .unwrap()
        .body
        .walk(&mut |op| masked += usize::from(op.kind.name() == "kernel.store" && op.operands.len() > 3));
    assert_eq!((launches(&module), masked), (2, 0), "{module}");
}
