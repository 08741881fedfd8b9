//! Stencils with weights, and the sums that give those weights' gradients.

use primfuse_dialects::{DType, Module, Reduction, Val};

use crate::count;
use crate::harness::{Inputs, check, launches};

/// Each shift of `x` along two `dims` by up to `side - 1`.
fn taps(x: Val, dims: [usize; 2], side: i64) -> Vec<Val> {
    let shifted = |x, dim: usize, by: i64| Val::slice(x, dim, by, x.extent(dim) - (side - 1), 1);
    Vec::from_iter((0..side * side).map(|tap| shifted(shifted(x, dims[0], tap / side), dims[1], tap % side)))
}

/// The sums over all but the `channels` of each tap times a gradient, and of that gradient.
fn correlations<'b>(i: &Inputs<'b>, shape: [i64; 4], dims: [usize; 2], channels: usize) -> Vec<Val<'b>> {
    let (x, summed) = (i.halves(&shape), Vec::from_iter((0..4).filter(|&dim| dim != channels)));
    let gradient = taps(i.halves(&shape), dims, 3)[0];
    let products = taps(x, dims, 3).into_iter().map(|tap| tap.fma(gradient, -0.0));
    products.chain([gradient]).map(|term| term.reduce(Reduction::Sum, &summed)).collect()
}

/// Whether some multiply-add continues a sum, as those of a point with several terms do.
fn chains_products(module: &Module) -> bool {
    module.functions[1..].iter().any(|kernel| {
        let (mut products, mut chains) = (Vec::new(), false);
        kernel.body.walk(&mut |op| {
            if op.kind.name() == "prims.fma" {
                chains |= products.contains(&op.operands[2]);
                products.push(op.results[0]);
            }
        });
        chains
    })
}

#[test]
fn a_point_takes_several_terms_of_sliding_sums() {
    for height in [18, 15, 21] {
        assert!(chains_products(&check(|i| correlations(i, [7, 3, height, 35], [2, 3], 1))));
        assert!(chains_products(&check(|i| correlations(i, [3, height, 13, 24], [1, 2], 3))));
    }
}

#[test]
fn the_term_that_a_last_point_repeats_is_dropped() {
    let module = check(|i| {
        let terms = taps(i.floats(&[5, 4, 13, 42]), [2, 3], 3);
        terms.into_iter().map(|tap| tap.reduce(Reduction::Sum, &[0, 2, 3])).collect()
    });
    assert!(count(&module, "prims.select") > 0, "{module}");
}

/// A depthwise convolution of a channels-last image, with a square window of this `side`.
fn depthwise<'b>(i: &Inputs<'b>, shape: [i64; 4], side: i64) -> Val<'b> {
    let (x, weights) = (i.halves(&shape), i.halves(&[shape[3], side * side]));
    let weight = |tap: i64| weights.slice(1, tap, 1, 1).reshape(&[x.extent(3)]);
    let terms = (0..).zip(taps(x, [1, 2], side)).map(|(at, tap)| tap * weight(at).broadcast(&tap.shape(), &[3]));
    terms.reduce(|sum, term| sum + term).unwrap()
}

#[test]
fn weights_that_lie_across_the_lanes_come_from_a_table() {
    let module = check(|i| vec![depthwise(i, [64, 18, 18, 32], 3).to(DType::BF16)]);
    assert_eq!(launches(&module), 2, "{module}");
}

#[test]
fn a_window_of_one_dimension_shares_what_it_computes() {
    for length in [4100, 4099] {
        let module = check(|i| {
            let x = i.halves(&[17, length]).tanh();
            let tap = |at: i64| x.slice(1, at, x.extent(1) - 4, 1);
            vec![(1..5).fold(tap(0), |sum, at| sum + tap(at)).to(DType::BF16)]
        });
        assert!(launches(&module) <= 2, "{module}");
    }
}

/// The sum of a window of so many `taps` along the last axis, which is padded with zeros.
fn padded_window(x: Val, taps: i64) -> Val {
    let last = x.rank() - 1;
    let margin = x.slice(last, 0, taps / 2, 1).constant(0.0);
    let padded = x.builder.cat(&[margin, x, margin], last);
    let tap = |at: i64| padded.slice(last, at, x.extent(last), 1);
    (1..taps).fold(tap(0), |sum, at| tap(at).fma(at as f64, sum))
}

#[test]
fn taps_that_meet_one_element_share_its_load() {
    let module = check(|i| vec![padded_window(i.floats(&[3, 512]), 9)]);
    // A thread's own vector, and the one on each side.
    assert_eq!(count(&module, "kernel.load("), 3, "{module}");
}

#[test]
fn a_tile_is_refitted_to_an_odd_side() {
    let module = check(|i| {
        let terms = (1..).zip(taps(i.halves(&[90, 1, 18, 79]), [2, 3], 5));
        vec![terms.map(|(at, tap)| tap * f64::from(at)).reduce(|sum, term| sum + term).unwrap().tanh()]
    });
    // Tiles of four would cover 16 lines for these 14.
    assert_eq!(count(&module, "kernel.store("), 7, "{module}");
}

#[test]
fn a_window_that_is_written_across_has_its_table() {
    let module = check(|i| vec![depthwise(i, [256, 12, 12, 32], 5).permute(&[0, 3, 1, 2])]);
    // The table, and then the window in tandem with its copy.
    assert_eq!(launches(&module), 2, "{module}");
}

#[test]
fn short_sums_of_outer_products_take_tiles() {
    for (channels, outputs, height, is_last) in [(3, 12, 25, false), (2, 16, 19, true)] {
        let module = check(|i| {
            let (x, weights) = (i.floats(&[2, channels, height, 35]), i.floats(&[3, 3, channels, outputs]));
            let (rows, columns) = (x.extent(2) - 2, x.extent(3) - 2);
            let shape = [x.extent(0), weights.extent(3), rows.clone(), columns.clone(), x.extent(1)];
            let product = |sum, tap: i64| {
                let image = x.slice(2, tap / 3, &rows, 1).slice(3, tap % 3, &columns, 1).permute(&[0, 2, 3, 1]);
                let weight = weights.slice(0, tap / 3, 1, 1).slice(1, tap % 3, 1, 1).reshape(&weights.shape()[2..]);
                image.broadcast(&shape, &[0, 2, 3, 4]).fma(weight.permute(&[1, 0]).broadcast(&shape, &[1, 4]), sum)
            };
            let start = x.slice(1, 0, 1, 1).constant(-0.0).slice(2, 0, &rows, 1).slice(3, 0, &columns, 1);
            let sums = (0..9).fold(start.broadcast(&shape, &[0, 1, 2, 3]), product).reduce(Reduction::Sum, &[4]).tanh();
            vec![if is_last { sums.permute(&[0, 2, 3, 1]) } else { sums }]
        });
        let (loads, products) = (count(&module, "kernel.load("), count(&module, "prims.fma("));
        assert!(launches(&module) == 1 && products >= 36 && loads <= products, "{module}");
    }
}
