//! Data whose elements take turns: short records, the parts of a `cat`, and rows that lie in pieces.

use primfuse_dialects::{Combine, DType, Device, HostOp, Op, OpKind, Reduction, TensorType, Val};

use crate::harness::{Inputs, check, check_on_cpus, launches, launches_that_read_an_input, program, split};
use crate::{count, normalize, softmax, spread};

fn column(x: Val, at: i64) -> Val {
    x.slice(1, at, 1, 1)
}

#[test]
fn a_stack_of_many_fields_is_written_in_whole_vectors() {
    for (rows, fields) in [(8192, 5), (8191, 9), (4100, 16)] {
        let module = check(|i| {
            let x = i.floats(&[rows, 3]);
            let field = |at: i64| column(x, at % 3) * column(x, (at + 1) % 3) + at as f64;
            vec![i.builder.cat(&Vec::from_iter((0..fields).map(field)), 1)]
        });
        assert_eq!(module.functions.len(), 2, "{module}");
        assert!(count(&module, "kernel.shared") > 0, "{module}");
    }
}

#[test]
fn fields_of_several_widths_and_dtypes() {
    for dtype in [DType::BF16, DType::U8, DType::F64] {
        check(|i| {
            let parts = [3, 1, 2, 1, 4].map(|width| (i.floats(&[4200, width]).abs() * 9.0).to(dtype));
            vec![i.builder.cat(&parts, 1)]
        });
    }
}

#[test]
fn the_readers_of_one_record_share_a_kernel() {
    let module = check(|i| {
        let x = i.floats(&[5000, 8]);
        Vec::from_iter((0..8).map(|at| column(x, at) * 2.0))
    });
    assert_eq!(module.functions.len(), 2, "{module}");
}

#[test]
fn sums_of_two_columns() {
    check(|i| vec![i.floats(&[70_001, 2]).reduce(Reduction::Sum, &[0])]);
}

#[test]
fn sums_of_equal_parts_share_their_work() {
    for (dims, axis) in [([0, 1], 2), ([0, 2], 1)] {
        let program = program(|i| {
            let (gradient, gate) = (i.floats(&[6, 40, 48]), i.floats(&[6, 40, 48]).tanh());
            let parts = i.builder.cat(&[gradient * gate, gradient * (1.0 - gate)], axis);
            vec![parts, parts.reduce(Reduction::Sum, &dims)]
        });
        let groups = split(program);
        assert!(groups.matches("prims.tanh").count() == 1 && !groups.contains("prims.select"), "{groups}");
        check(program);
    }
}

#[test]
fn costly_sums_of_unequal_parts_get_kernels_of_their_own() {
    let cases: [(usize, [i64; 3], &[usize]); 5] = [
        (2, [96, 32, 64], &[1]),
        (2, [96, 32, 64], &[0, 1]),
        (1, [1, 7, 3], &[0, 2]),
        (1, [4, 1, 6], &[2]),
        (0, [25, 3, 1], &[1, 2]),
    ];
    for (axis, extents, dims) in cases {
        let program = program(|i| {
            let [first, second, third] = extents.map(|extent| {
                let mut shape = [36, 11, 224];
                shape[axis] = extent;
                i.of(DType::BF16, &shape)
            });
            let parts = [
                first.to(DType::F32).sin().tanh(),
                second.to(DType::F32).cos().exp(),
                third.to(DType::F32).constant(0.5),
            ];
            let whole = i.builder.cat(&parts, axis);
            vec![whole.to(DType::BF16), whole.reduce(Reduction::Sum, dims)]
        });
        let groups = split(program);
        let has_both = |group: &str| group.contains("prims.sin") && group.contains("prims.cos");
        assert!(!groups.split("group @").any(has_both), "{groups}");
        check(program);
    }
}

#[test]
fn costly_unequal_parts_get_kernels_of_their_own() {
    for (rows, widths, fields) in [(2048, [8, 64, 96], 1), (1024, [2, 24, 40], 4)] {
        let program = program(|i| {
            let [first, second, third] = widths.map(|width| i.floats(&[rows, width, fields]));
            let parts = [first, second.sin().sin().tanh(), third.cos().cos().exp()];
            vec![i.builder.cat(&parts.map(|part| part.reshape(&[rows.into(), part.extent(1) * fields])), 1)]
        });
        let groups = split(program);
        let has_both = |group: &str| group.contains("prims.sin") && group.contains("prims.cos");
        assert!(!groups.split("group @").any(has_both), "{groups}");
        check(program);
    }
}

#[test]
fn a_cpu_scatters_short_rows_whole() {
    for (samples, width) in [(1, 3), (40, 3), (40, 2)] {
        let module = check_on_cpus(|i| {
            let (rows, chosen) = (i.floats(&[samples, 301, width]), i.of(DType::I64, &[samples, 301]));
            let [sample, field] = [0, 2].map(|dim| i.builder.iota(&rows.shape(), dim, rows.device()));
            let places = [sample, chosen.broadcast(&rows.shape(), &[0, 1]), field];
            vec![i.floats(&[samples, 5, width]).scatter(rows, &places, Some(Combine::Sum))]
        });
        let scatter = module.functions.last().unwrap().to_string();
        assert_eq!(scatter.contains("blocks = 1,"), samples == 1, "{scatter}");
    }
}

#[test]
fn equal_parts_need_no_choice() {
    for width in [64, 37] {
        let module = check(|i| {
            let x = i.halves(&[300, width]);
            vec![i.builder.cat(&[x.tanh(), x.tanh().exp(), x.exp().log(), x.sin()], 1).to(DType::BF16)]
        });
        assert!(width != 64 || count(&module, "prims.select") == 0, "{module}");
    }
}

#[test]
fn rows_in_pieces_are_read_as_columns() {
    for [images, pieces, rows, length] in [[2, 300, 8, 10], [1, 1025, 6, 4], [3, 129, 16, 3]] {
        let module = check(|i| vec![normalize(i.halves(&[images, pieces, rows, length]), &[1, 3]).to(DType::BF16)]);
        assert_eq!(launches(&module), 3, "{module}");
        let module = check_on_cpus(|i| vec![normalize(i.floats(&[images, pieces, rows, length]), &[1, 3])]);
        assert_eq!(launches(&module), 3, "{module}");
    }
    check(|i| vec![i.floats(&[2, 700, 5, 3]).reduce(Reduction::ArgMax, &[1, 3])]);
}

#[test]
fn short_rows_need_no_team() {
    for (rows, length) in [(4096, 2), (4099, 3), (2500, 5), (4104, 7)] {
        let module = check(|i| {
            let x = i.halves(&[rows, length]);
            vec![softmax(x, 1).to(DType::BF16), normalize(x, &[1]).reduce(Reduction::Max, &[1])]
        });
        assert_eq!((launches(&module), count(&module, "kernel.exchange")), (1, 0), "{module}");
    }
}

#[test]
fn pairs_that_are_written_across_the_reads() {
    check(|i| {
        let x = i.floats(&[40, 72, 1]).permute(&[1, 0, 2]);
        vec![i.builder.cat(&[x.exp(), x * 2.0], 2)]
    });
}

#[test]
fn sums_down_columns_of_pairs() {
    check(|i| {
        let x = i.floats(&[9, 40, 48, 2]).tanh();
        let [low, high] = [0, 1].map(|at| x.slice(3, at, 1, 1));
        vec![i.builder.cat(&[low - high, low * high], 3).reduce(Reduction::Sum, &[1])]
    });
}

#[test]
fn a_field_waits_for_the_one_that_needs_a_reduction() {
    let module = check(|i| {
        let (x, y) = (i.floats(&[9000, 24, 1]), i.floats(&[9000, 24, 1]));
        vec![i.builder.cat(&[normalize(x, &[0]), y], 2)]
    });
    let main = module.main().unwrap();
    let reads_y = |op: &&Op| op.operands.contains(&main.body.params[1]);
    assert_eq!(main.body.ops.iter().rposition(|op| reads_y(&op)), main.body.ops.iter().rposition(is_launch), "{main}");
}

fn is_launch(op: &Op) -> bool {
    matches!(op.kind, OpKind::Host(HostOp::Launch { .. }))
}

/// Each pair of neighbours along the last of three dimensions, rotated by the angle for its place.
fn rotated<'b>(x: Val<'b>, angles: Val<'b>) -> Val<'b> {
    let pairs = x.reshape(&[x.extent(0), angles.extent(0), angles.extent(1), 2.into()]);
    let [low, high] = [0, 1].map(|at| pairs.slice(3, at, 1, 1));
    let [cos, sin] = [angles, 1.0 - angles].map(|own| own.broadcast(&low.shape(), &[1, 2]));
    x.builder.cat(&[low * cos - high * sin, low * sin + high * cos], 3).reshape(&x.shape())
}

/// Rows of twice the width of `angles`.
fn rows_for<'b>(i: &Inputs<'b>, count: i64, angles: Val<'b>) -> Val<'b> {
    let shape = [i.shape(&[count]), vec![angles.extent(0), angles.extent(1) * 2]].concat();
    i.builder.param("", TensorType::new(DType::BF16, shape, Device::Cpu).contiguous()).to(DType::F32)
}

#[test]
fn a_rotation_of_pairs_joins_the_norm_before_it() {
    for pairs in [32, 21, 300] {
        let module = check(|i| {
            let angles = i.halves(&[6, pairs]);
            vec![rotated(normalize(rows_for(i, 5, angles), &[2]), angles).to(DType::BF16)]
        });
        assert_eq!(launches(&module), 1, "{module}");
    }
}

#[test]
fn a_gate_joins_the_norm_before_it() {
    for parts in [2, 3, 4] {
        let module = check(|i| {
            let x = softmax(rows_for(i, 4, i.halves(&[5, 24])), 2);
            let length = x.extent(2).floor_div(parts);
            vec![(1..parts).fold(x.slice(2, 0, &length, 1), |all, at| all * x.slice(2, &length * at, &length, 1).exp())]
        });
        assert_eq!(launches(&module), 1, "{module}");
    }
}

#[test]
fn zeros_between_the_results_of_a_norm() {
    for dim in [1, 2] {
        let module = check(|i| {
            let x = softmax(i.floats(&[30, 24]), 1);
            let x = x.reshape(&[x.extent(0), x.extent(1), 1.into()]);
            vec![i.builder.cat(&[x.constant(0.0), x], dim), x]
        });
        assert_eq!(launches(&module), 1, "{module}");
    }
}

#[test]
fn column_sums_ride_along_with_rows_of_pairs() {
    let module = check(|i| {
        let angles = i.halves(&[40, 64]);
        let (x, gradient) = (rows_for(i, 30, angles), rotated(rows_for(i, 30, angles), angles).tanh());
        vec![(gradient * x).reduce(Reduction::Sum, &[0, 1]), gradient - spread(gradient * x, Reduction::Sum, &[2])]
    });
    assert_eq!(launches(&module), 2, "{module}");
}

#[test]
fn joined_rows_of_up_to_sixteen_are_written_out() {
    let module = check(|i| {
        let joined = i.builder.cat(&[i.halves(&[4099, 5]), i.halves(&[4099, 7])], 1);
        vec![(joined * joined).reduce(Reduction::Sum, &[1])]
    });
    assert_eq!(count(&module, "prims.select"), 0, "{module}");
}

#[test]
fn costly_parts_of_short_lines_take_turns_in_one_kernel() {
    for (lines, extents, inner) in [(1100, [3, 30, 30], 1), (1901, [1, 4, 7], 3)] {
        let module = check(|i| {
            let [first, second, third] = extents.map(|extent| i.floats(&[lines, extent, inner]));
            vec![i.builder.cat(&[first, second.sin().tanh(), third.cos().exp().tanh()], 1)]
        });
        assert_eq!(
            (launches(&module), count(&module, "prims.sin("), count(&module, "prims.cos(")),
            (1, 1, 1),
            "{module}"
        );
        assert_eq!(count(&module, "kernel.for("), 3, "{module}");
    }
}

#[test]
fn rows_of_triples_are_written_through_shared_memory() {
    let module = check(|i| {
        let parts = [(); 3].map(|()| i.halves(&[512, 28, 1]));
        let rows = i.builder.cat(&parts, 2).reshape(&[parts[0].extent(0), parts[0].extent(1) * 3]);
        vec![softmax(rows, 1).to(DType::BF16)]
    });
    assert_eq!((launches(&module), count(&module, "kernel.shared") > 0), (1, true), "{module}");
}

#[test]
fn sums_over_a_tensor_and_over_its_halves_share_one_pass() {
    let module = check(|i| {
        let (x, g) = (i.floats(&[48, 21, 32]), i.floats(&[48, 21, 32]));
        let half = x.extent(2).floor_div(2);
        let crossed = x.slice(2, 0, &half, 1) * g.slice(2, &half, &half, 1);
        vec![(x * g).reduce(Reduction::Sum, &[0, 1]), crossed.reduce(Reduction::Sum, &[0])]
    });
    assert_eq!(launches_that_read_an_input(&module), 1, "{module}");
}
