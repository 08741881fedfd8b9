//! Every scheduler, at sizes on both sides of its thresholds, with every access checked by the simulator.

mod cpu;
mod directions;
mod dynamic_sizes;
mod harness;
mod look_ahead;
mod odd_sizes;
mod records;
mod scans;
mod shared_passes;
mod sorts;
mod streams;
mod strips;
mod tandems;
mod trials;
mod windows;

use harness::{allocations, check, launches};
use primfuse_dialects::{
    Combine, DType, Expr, GpuTarget, KernelOp, Module, OpKind, Prim, Reduction, Target, Targets, TensorType, Val,
};

/// The reduction over `dims`, broadcast back to the shape of `x`.
fn spread<'b>(x: Val<'b>, kind: Reduction, dims: &[usize]) -> Val<'b> {
    let kept: Vec<usize> = (0..x.rank()).filter(|dim| !dims.contains(dim)).collect();
    x.reduce(kind, dims).broadcast(&x.shape(), &kept)
}

fn softmax(x: Val, dim: usize) -> Val {
    let weights = (x - spread(x, Reduction::Max, &[dim])).exp();
    weights / spread(weights, Reduction::Sum, &[dim])
}

fn normalize<'b>(x: Val<'b>, dims: &[usize]) -> Val<'b> {
    let count = Expr::product(&dims.iter().map(|&dim| x.extent(dim)).collect::<Vec<_>>());
    let centred = x - spread(x, Reduction::Sum, dims) / &count;
    centred * (spread(centred * centred, Reduction::Sum, dims) / &count + 1e-5).rsqrt()
}

#[track_caller]
/// Of global memory.
fn assert_only_wide_loads(module: &Module) {
    let mut alignments = Vec::new();
    for kernel in &module.functions[1..] {
        kernel.body.walk(&mut |op| match op.kind {
            OpKind::Kernel(KernelOp::Load { align }) if kernel.body.params.contains(&op.operands[0]) => {
                alignments.push(align)
            }
            _ => {}
        });
    }
    assert!(!alignments.is_empty() && alignments.iter().all(|&align| align == 16), "{module}");
}

#[test]
fn pointwise_with_broadcasts() {
    for (rows, width) in [(1, 1), (3, 5), (7, 49), (40, 64), (2, 40001), (300, 520)] {
        let module =
            check(|i| vec![((i.halves(&[rows, width]) + i.halves(&[width])) * i.floats(&[rows, 1])).to(DType::BF16)]);
        assert_eq!(launches(&module), 1);
    }
}

#[test]
fn slices_cats_and_flips_stay_wide() {
    assert_only_wide_loads(&check(|i| {
        let x = i.halves(&[3, 6, 4, 32]).permute(&[0, 2, 1, 3]);
        let half = x.extent(3).floor_div(2);
        let rotated = i.builder.cat(&[-x.slice(3, &half, x.extent(3) - &half, 1), x.slice(3, 0, &half, 1)], 3);
        vec![(rotated * i.halves(&[6, 32]) + x.slice(3, x.extent(3) - 1, x.extent(3), -1)).to(DType::BF16)]
    }));
}

#[test]
fn strided_pairs_share_their_loads() {
    assert_only_wide_loads(&check(|i| {
        let x = i.halves(&[5, 64]);
        let half = x.extent(1).floor_div(2);
        vec![(x.slice(1, 0, &half, 2) * x.slice(1, 1, &half, 2)).to(DType::BF16)]
    }));
}

#[test]
fn padding_at_odd_edges() {
    check(|i| {
        let x = i.floats(&[9, 21]);
        let edge = x.slice(1, 0, 1, 1).constant(-1.0);
        let wide = i.builder.cat(&[edge, x.exp(), edge], 1);
        vec![i.builder.cat(&[wide.slice(0, 0, 2, 1).constant(2.0), wide], 0)]
    });
}

#[test]
fn transposes() {
    for (rows, width) in [(3, 64), (64, 3), (37, 45), (72, 264), (144, 272), (256, 128)] {
        let module =
            check(|i| vec![(i.halves(&[rows, width]) + i.halves(&[width, rows]).permute(&[1, 0])).to(DType::BF16)]);
        assert_eq!(launches(&module), 1);
        if width == 128 {
            assert_only_wide_loads(&module);
        }
    }
    check(|i| vec![i.of(DType::U8, &[2, 6, 8, 3]).permute(&[0, 3, 1, 2]).to(DType::F32) / i.floats(&[3, 1, 1])]);
}

#[test]
fn rows_are_one_kernel() {
    for (rows, width) in [
        (5, 4),
        (70, 10),
        (131, 49),
        (9, 64),
        (11, 197),
        (6, 768),
        (5, 1001),
        (3, 8200),
        (2, 20000),
        (3, 17001),
        (2, 140000),
    ] {
        let module = check(|i| vec![softmax(i.halves(&[rows, width]), 1).to(DType::BF16)]);
        assert_eq!(launches(&module), 1, "{rows} x {width}");
        let module = check(|i| vec![normalize(i.halves(&[rows, width]) + i.floats(&[width]), &[1])]);
        assert_eq!(launches(&module), 1, "{rows} x {width}");
    }
}

#[test]
fn long_rows_are_split() {
    check(|i| vec![softmax(i.halves(&[1, 450001]), 1)]);
    check(|i| vec![normalize(i.floats(&[270336]), &[0])]);
    assert_eq!(launches(&check(|i| vec![i.halves(&[300, 301]).reduce(Reduction::Sum, &[0, 1])])), 2);
}

#[test]
fn columns() {
    for (length, width) in [(10, 7), (33, 64), (700, 40), (5000, 3), (4500, 256)] {
        check(|i| vec![i.halves(&[length, width]).reduce(Reduction::Sum, &[0])]);
    }
    for (length, width) in [(20, 24), (100, 9), (4200, 40)] {
        check(|i| vec![normalize(i.halves(&[length, width]), &[0]), softmax(i.floats(&[2, length, width]), 1)]);
    }
}

#[test]
fn column_sums_ride_along_with_rows() {
    for (rows, width) in [(770, 64), (197, 301), (256, 1024)] {
        let module = check(|i| {
            let (x, gradient) = (i.halves(&[rows, width]), i.halves(&[rows, width]));
            let across_rows =
                [gradient * normalize(x, &[1]), gradient].map(|summand| summand.reduce(Reduction::Sum, &[0]));
            [&[gradient - spread(gradient * x, Reduction::Sum, &[1])][..], &across_rows].concat()
        });
        let main = module.main().unwrap();
        let uses_gradient = |op: &&primfuse_dialects::Op| op.operands.contains(&main.body.params[1]);
        assert_eq!((main.body.ops.iter().filter(uses_gradient).count(), launches(&module)), (1, 2), "{main}");
    }
}

#[test]
fn column_sums_ride_along_when_they_took_in_what_the_rows_need() {
    let module = check(|i| {
        let [x, result, gradient] = [(); 3].map(|()| i.halves(&[770, 64]));
        let gradient = gradient * (1.0 - result * result) * x.exp();
        vec![(gradient * x).reduce(Reduction::Sum, &[0]), gradient - spread(gradient * x, Reduction::Sum, &[1])]
    });
    assert_eq!(launches(&module), 2, "{module}");
}

#[test]
fn several_reduced_axes() {
    assert_eq!(launches(&check(|i| vec![normalize(i.halves(&[6, 5, 4, 8]), &[0, 2, 3]).max(0.0)])), 1);
    assert_eq!(launches(&check(|i| vec![normalize(i.halves(&[6, 5, 7, 9]), &[0, 2, 3])])), 1);
}

#[test]
fn a_reduction_fuses_through_reshapes() {
    let module = check(|i| {
        let x = i.halves(&[3, 8, 5, 16]);
        let (shape, rest) = (x.shape(), x.extent(2) * x.extent(3));
        let groups = x.reshape(&[shape[0].clone(), 2.into(), shape[1].floor_div(2), rest]);
        vec![normalize(groups, &[2, 3]).reshape(&shape) * i.halves(&[8, 1, 1])]
    });
    assert_eq!((launches(&module), allocations(&module)), (1, 1));
}

#[test]
fn positions_of_the_first_extreme() {
    for shape in [[4, 3], [5, 100], [300, 33], [2, 70001]] {
        for dims in [&[0][..], &[1], &[0, 1]] {
            check(|i| {
                let x = i.of(DType::I32, &shape);
                vec![x.reduce(Reduction::ArgMax, dims), (x.to(DType::F32) - 1.0).sqrt().reduce(Reduction::ArgMin, dims)]
            });
        }
    }
}

#[test]
fn library_calls_share_equal_copies() {
    let text = "func @main(%x: tensor<4x4xf32>, %w: tensor<4x4xbf16>) {
      %half = prims.convert(%x) : tensor<4x4xbf16>
      %a = prims.materialize(%half) : tensor<4x4xbf16, contiguous>
      %b = prims.materialize(%half) : tensor<4x4xbf16, contiguous>
      %c = prims.materialize(%half) : tensor<4x4xbf16, contiguous>
      %v = prims.materialize(%w) : tensor<4x4xbf16, contiguous>
      %0 = aten.mm(%b, %v) : tensor<4x4xbf16, contiguous>
      return %a, %c, %0
    }";
    let program = primfuse_dialects::parse(text, "test").unwrap();
    let targets = Targets::all(Target::Gpu(GpuTarget::default()));
    assert_eq!(allocations(&primfuse_passes::fuse(program.main().unwrap(), &targets, &[]).unwrap().module), 2);
}

#[test]
fn a_lone_row_is_split_if_its_formula_is_long() {
    let total = |costly: bool| {
        launches(&check(|i| {
            let x = i.floats(&[16_000]);
            vec![if costly { x.sin().tanh().exp() } else { x }.reduce(Reduction::Sum, &[0])]
        }))
    };
    assert_eq!((total(false), total(true)), (1, 2));
}

#[test]
fn gathers_fuse_with_their_neighbours() {
    let module = check(|i| {
        let (table, ids) = (i.halves(&[5, 64]), i.of(DType::I64, &[13, 1]));
        let shape = [ids.extent(0), table.extent(1)];
        vec![normalize(table.gather(&[ids, i.builder.iota(&shape, 1, table.device())], false), &[1])]
    });
    assert_eq!(launches(&module), 1);
    let module = check(|i| {
        let (logits, targets) = (i.halves(&[12, 301]), i.of(DType::I64, &[12]));
        vec![softmax(logits, 1).gather(&[i.builder.iota(&targets.shape(), 0, logits.device()), targets], false)]
    });
    assert_eq!((launches(&module), allocations(&module)), (1, 1));
    check(|i| vec![i.floats(&[5]).gather(&[i.of(DType::I64, &[99])], false)]);
}

#[test]
fn scatters() {
    check(|i| {
        let updates = i.floats(&[30, 19]);
        let column = i.builder.iota(&updates.shape(), 1, updates.device());
        vec![i.floats(&[5, 19]).scatter(updates, &[i.of(DType::I64, &[30, 1]), column], Some(Combine::Sum)) + 1.0]
    });
}

#[test]
fn lists_update_in_place_in_one_launch() {
    let module = check(|i| {
        for (position, shape) in [&[7, 9][..], &[1], &[3000], &[0], &[64, 40]].into_iter().enumerate() {
            let (parameter, gradient, mean) = (i.floats(shape), i.floats(shape), i.floats(shape));
            let new_mean = mean * 0.9 + gradient;
            i.builder.effect(Prim::WriteBack, &[mean, new_mean]);
            i.builder.effect(Prim::WriteBack, &[parameter, parameter - new_mean * (position as f64 + 0.5)]);
        }
        Vec::new()
    });
    assert_eq!((launches(&module), allocations(&module), module.functions.len()), (1, 0, 3));
}

#[test]
fn a_write_back_waits_for_readers_of_the_old_value() {
    let module = check(|i| {
        let x = i.floats(&[30, 70]);
        i.builder.effect(Prim::WriteBack, &[x, x + x.slice(1, x.extent(1) - 1, x.extent(1), -1)]);
        Vec::new()
    });
    assert_eq!(launches(&module), 2);
    check(|i| {
        let (x, y, mean) = (i.floats(&[30, 70]), i.floats(&[30, 70]), i.floats(&[30]));
        i.builder.effect(Prim::WriteBack, &[x, y]);
        i.builder.effect(Prim::WriteBack, &[y, softmax(x, 1)]);
        i.builder.effect(Prim::WriteBack, &[mean, mean + x.reduce(Reduction::Sum, &[1])]);
        vec![x.reduce(Reduction::Max, &[0])]
    });
}

#[test]
fn a_list_of_norms_takes_three_launches() {
    let module = check(|i| {
        let norm = |length: i64| {
            let x = i.floats(&[length]);
            (x * x).reduce(Reduction::Sum, &[0]).sqrt().reshape(&[Expr::ONE])
        };
        let norms: Vec<Val> = [77, 40000, 768, 33, 1000, 20, 21, 22, 23, 24].map(norm).into();
        vec![i.builder.cat(&norms, 0).reduce(Reduction::Sum, &[0])]
    });
    assert_eq!(launches(&module), 3);
}

/// `rows` times the transpose of `weights`, both rounded to 16 bits.
fn product<'b>(rows: Val<'b>, weights: Val<'b>) -> Val<'b> {
    rows.to(DType::BF16).contract(weights.to(DType::BF16).permute(&[1, 0]), DType::F32)
}

#[test]
fn products_of_few_rows_in_either_layout() {
    for (rows, depth, columns) in [(1, 64, 16), (3, 1100, 41), (9, 136, 72), (30, 48, 50), (2, 9001, 8)] {
        let along = check(|inputs| vec![product(inputs.halves(&[rows, depth]), inputs.halves(&[columns, depth]))]);
        assert!(along.to_string().contains("kernel.mma"), "{along}");
        check(|inputs| vec![product(inputs.halves(&[rows, depth]), inputs.halves(&[depth, columns]).permute(&[1, 0]))]);
        check(|inputs| vec![inputs.floats(&[rows, depth]).contract(inputs.floats(&[depth, columns]), DType::F32)]);
    }
}

#[test]
fn products_with_a_factor_in_panels() {
    for (rows, depth, panels) in [(1, 40, 3), (49, 33, 4), (20, 700, 8), (100, 12, 1)] {
        check(|inputs| {
            let x = inputs.floats(&[rows, depth]);
            let shape = [panels.into(), x.extent(1), primfuse_passes::PANEL.into()];
            let weights =
                inputs.builder.param("", TensorType::new(DType::BF16, shape.to_vec(), x.device()).contiguous());
            let left = x.broadcast(&[panels.into(), x.extent(0), x.extent(1)], &[1, 2]);
            vec![left.contract(weights.to(DType::F32), DType::F32).permute(&[1, 0, 2]).max(0.0)]
        });
    }
}

#[test]
fn a_reduction_before_a_product_joins_it() {
    for (rows, depth) in [(1, 128), (3, 300), (16, 72)] {
        let module = check(|inputs| {
            let x = inputs.halves(&[rows, depth]);
            vec![product(x - spread(x, Reduction::Max, &[1]), inputs.halves(&[24, depth]))]
        });
        assert_eq!(launches(&module), 1, "{module}");
    }
}

/// The sum of `x` at `side` by `side` neighbours along `dims`, with zeros outside.
fn neighbourhood<'b>(x: Val<'b>, dims: [usize; 2], side: i64) -> Val<'b> {
    let padded = dims.iter().fold(x, |x, &dim| {
        let edge = x.slice(dim, 0, 1, 1).constant(0.0);
        x.builder.cat(&[edge, x, edge], dim)
    });
    let shifted = |x: Val<'b>, dim: usize, by: i64| x.slice(dim, by, x.extent(dim) - side + 1, 1);
    let taps =
        (0..side * side).map(|tap| shifted(shifted(padded, dims[0], tap / side), dims[1], tap % side) * tap as f64);
    taps.reduce(|sum, tap| sum + tap).unwrap()
}

fn count(module: &Module, op: &str) -> usize {
    module.to_string().matches(op).count()
}

#[test]
fn neighbours_share_their_reads() {
    let module = check(|i| vec![neighbourhood(i.floats(&[4, 36, 32, 32]), [1, 2], 3)]);
    assert!(count(&module, "kernel.load(") < 5 * count(&module, "kernel.store("), "{module}");
    for shape in [[3, 131, 203], [70, 37, 24], [300, 19, 6]] {
        check(|i| vec![neighbourhood(i.halves(&shape), [1, 2], 3).to(DType::BF16)]);
    }
    check(|i| vec![neighbourhood(i.floats(&[45, 47, 3, 12]), [0, 1], 4)]);
}

#[test]
fn a_tile_that_overwrites_its_operand_visits_no_point_twice() {
    check(|i| {
        let (x, y) = (i.floats(&[2, 131, 256]), i.floats(&[2, 131, 256]));
        i.builder.effect(Prim::WriteBack, &[y, y + neighbourhood(x, [1, 2], 3)]);
        Vec::new()
    });
}

#[test]
fn sums_over_pairs_store_nothing_for_each_pair() {
    let module = check(|i| {
        let points = i.floats(&[331, 3]);
        let shape = [points.extent(0), points.extent(0), points.extent(1)];
        let gaps = points.broadcast(&shape, &[1, 2]) - points.broadcast(&shape, &[0, 2]);
        vec![(gaps * (spread(gaps * gaps, Reduction::Sum, &[2]) + 0.5).rsqrt()).reduce(Reduction::Sum, &[1])]
    });
    assert_eq!((launches(&module), allocations(&module)), (1, 1));
}

#[test]
fn transposes_with_a_short_or_an_odd_side() {
    for side in [2, 3] {
        let module = check(|i| vec![i.of(DType::BF16, &[9, side, side, 24, 40]).permute(&[0, 3, 1, 4, 2])]);
        assert_only_wide_loads(&module);
    }
    let module =
        check(|i| vec![i.of(DType::BF16, &[3, 197, 24]).permute(&[0, 2, 1]).to(DType::F32).exp().to(DType::BF16)]);
    assert_eq!(count(&module, "kernel.shared("), 1);
    check(|i| vec![i.halves(&[5, 49, 40]).permute(&[0, 2, 1]) + i.floats(&[5, 40, 49])]);
    check(|i| vec![i.of(DType::BF16, &[3, 8, 104]).permute(&[0, 2, 1])]);
}

#[test]
fn a_norm_over_a_middle_axis_reads_its_input_once() {
    for (length, width) in [(33, 40), (96, 64), (150, 33), (1000, 48)] {
        let module = check(|i| vec![softmax(i.halves(&[2, length, width]), 1).to(DType::BF16)]);
        assert_eq!((launches(&module), count(&module, "kernel.for(")), (1, 0), "{length} x {width}");
    }
}

#[test]
fn rows_that_are_made_of_odd_lines() {
    for line in [5, 14, 49] {
        check(|i| vec![normalize(i.floats(&[9, 4, line]), &[0, 2])]);
        check(|i| vec![i.floats(&[9, 4, line]).reduce(Reduction::ArgMax, &[0, 2])]);
    }
}
