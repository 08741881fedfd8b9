//! Sizes that no vector divides.

use primfuse_dialects::{DType, Reduction};

use crate::harness::check;
use crate::{count, neighbourhood, normalize};

#[test]
fn planes_of_an_odd_size_with_operands_of_their_own() {
    for [images, channels, side] in [[40, 3, 13], [9, 5, 57], [300, 2, 7]] {
        check(|i| {
            let (x, plane) = (i.halves(&[images, channels, side, side]), i.halves(&[side, side]));
            vec![(x * i.floats(&[channels, 1, 1]) + plane).to(DType::BF16)]
        });
    }
}

#[test]
fn lines_in_parts() {
    for widths in [[5, 40, 3], [16, 16, 33], [70, 1, 70]] {
        check(|i| {
            let parts = widths.map(|width| i.floats(&[150, width]).exp());
            vec![i.builder.cat(&parts, 1)]
        });
    }
    for width in [9, 17, 57] {
        check(|i| vec![neighbourhood(i.floats(&[7, 11, width]), [1, 2], 3)]);
    }
}

#[test]
fn columns_of_an_odd_count_move_in_vectors() {
    let module = check(|i| vec![i.halves(&[8800, 13]).reduce(Reduction::Sum, &[0])]);
    assert!(count(&module, "align = 16) : vector<8xbf16>") > 0, "{module}");
    check(|i| vec![normalize(i.halves(&[3, 9000, 6]), &[1])]);
    check(|i| vec![i.floats(&[9002, 7]).reduce(Reduction::ArgMax, &[0])]);
    check(|i| vec![normalize(i.floats(&[40, 900, 3]), &[1])]);
}

#[test]
fn long_rows_of_odd_lines_are_cut_between_lines() {
    check(|i| vec![i.floats(&[30, 2, 49, 57]).reduce(Reduction::Sum, &[0, 2, 3])]);
}
