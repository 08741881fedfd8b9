//! Reductions that would each take a pass over the same data, and take one together.

use primfuse_dialects::{DType, Reduction, Val};

use crate::harness::{allocations, check, launches, launches_that_read_an_input, program, split};
use crate::spread;

fn sum<'b>(x: Val<'b>, dims: &[usize]) -> Val<'b> {
    x.reduce(Reduction::Sum, dims)
}

#[test]
fn sums_with_no_axis_in_common_become_rows_and_columns() {
    for width in [32, 197] {
        let module = check(|i| {
            let (g, x) = (i.floats(&[40, 24, width]), i.floats(&[40, 24, width]));
            vec![sum(g * x, &[0, 1]), sum(g * x.exp(), &[1, 2]), sum(g, &[0, 2]), g * 2.0]
        });
        assert_eq!(launches_that_read_an_input(&module), 1, "{module}");
    }
}

#[test]
fn a_long_row_is_summed_in_pieces_beside_the_columns() {
    for (width, passes) in [(9000, 1), (29 * 293, 1), (8209, 2)] {
        let module = check(|i| {
            let (g, x) = (i.floats(&[24, width]), i.floats(&[24, width]));
            vec![sum(g, &[1]), sum(g * x, &[0])]
        });
        assert_eq!(launches_that_read_an_input(&module), passes, "{module}");
    }
}

#[test]
fn rows_are_folded_to_meet_the_columns_of_their_halves() {
    let module = check(|i| {
        let (g, x) = (i.floats(&[96, 8, 64]), i.floats(&[96, 8, 64]));
        let half = g.extent(2).floor_div(2);
        let crossed = g.slice(2, 0, &half, 1) * x.slice(2, &half, &half, 1) + g.slice(2, &half, &half, 1);
        vec![sum(g, &[1, 2]), sum(crossed, &[0])]
    });
    assert_eq!(launches_that_read_an_input(&module), 1, "{module}");
}

#[test]
fn a_lone_bin_is_the_result() {
    let module = check(|i| {
        let x = i.floats(&[130, 12, 112]);
        let centred = x - spread(x, Reduction::Max, &[2]);
        vec![centred, sum(centred, &[1])]
    });
    assert_eq!((launches(&module), allocations(&module)), (1, 2), "{module}");
}

#[test]
fn a_small_value_does_not_keep_columns_from_their_rows() {
    let module = check(|i| {
        let (g, x, scale) = (i.floats(&[1024, 264]), i.floats(&[1024, 264]), i.floats(&[264]));
        let factor = (scale.exp() + 1.0).log().tanh();
        let scaled = g * factor.broadcast(&g.shape(), &[1]);
        let columns = sum(g * x, &[0]) * factor + sum(scaled * x, &[0]);
        vec![columns, scaled - spread(scaled * x, Reduction::Sum, &[1])]
    });
    let main = &module.main().unwrap().body;
    assert_eq!(main.ops.iter().filter(|op| op.operands.contains(&main.params[0])).count(), 1, "{module}");
}

#[test]
fn ties_are_counted_while_the_extremum_is_found() {
    for (kind, name) in [(Reduction::Max, "max_ties"), (Reduction::Min, "min_ties")] {
        for (shape, dim) in [([2, 40_001], 1), ([9000, 12], 0)] {
            for dtype in [DType::BF16, DType::I32] {
                let ties = program(move |i| {
                    let x = i.of(dtype, &shape).to(dtype.computed_as());
                    let extremum = x.reduce(kind, &[dim]).to(dtype);
                    let is_tied = x.eq(extremum.broadcast(&x.shape(), &[1 - dim]).to(x.dtype()));
                    vec![extremum, sum(is_tied.to(DType::I64), &[dim])]
                });
                assert!(split(ties).contains(name));
                assert_eq!(launches_that_read_an_input(&check(ties)), 1);
            }
        }
    }
}

#[test]
fn what_equals_a_rounded_extremum_is_no_tie() {
    let near = program(|i| {
        let x = i.floats(&[2, 40_000]);
        let rounded = spread(x, Reduction::Max, &[1]).to(DType::BF16).to(DType::F32);
        vec![sum(x.eq(rounded).to(DType::I64), &[1])]
    });
    assert!(!split(near).contains("ties"));
    check(near);
}

#[test]
fn sums_on_both_sides_of_a_flip_share_their_first_step() {
    let module = check(|i| {
        let x = i.floats(&[32, 24, 128]);
        let flipped = x.slice(2, x.extent(2) - 1, x.extent(2), -1);
        vec![(x * x).reduce(Reduction::Sum, &[0, 2]), flipped.abs().reduce(Reduction::Sum, &[0, 1])]
    });
    assert_eq!(launches_that_read_an_input(&module), 1, "{module}");
}
