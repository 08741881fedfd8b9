//! Scans by a thread, a warp, a block, and several blocks.

use primfuse_dialects::{Combine, DType, Reduction};

use crate::harness::{check, launches};
use crate::{count, softmax};

#[test]
fn rows_of_every_length() {
    for shape in [[1, 5], [7, 300], [150, 9], [5, 2048], [1, 20001], [2, 24576], [9, 16400], [700, 8]] {
        check(|i| vec![i.floats(&shape).scan(Combine::Sum, 1), i.of(DType::I64, &shape).scan(Combine::Max, 0)]);
    }
    assert_eq!(launches(&check(|i| vec![i.halves(&[9, 300]).scan(Combine::Sum, 1).to(DType::BF16)])), 1);
}

#[test]
fn odd_rows_move_in_vectors_between_their_ends() {
    for width in [1023, 2047, 4099] {
        let module = check(|i| vec![i.halves(&[70, width]).scan(Combine::Sum, 1).to(DType::BF16)]);
        assert!(count(&module, "align = 16") > 0, "{module}");
    }
}

#[test]
fn a_block_holds_its_row_through_reductions_and_a_scan() {
    for width in [1100, 4096] {
        let module = check(|i| {
            let shares = softmax(i.floats(&[5, width]), 1).scan(Combine::Sum, 1);
            vec![softmax(shares, 1), shares.reduce(Reduction::Sum, &[1])]
        });
        assert_eq!(launches(&module), 1, "{module}");
    }
}

#[test]
fn sums_down_the_columns_of_a_scan_stay_in_registers() {
    for (rows, width) in [(700, 128), (50, 2048)] {
        let module = check(|i| {
            let totals = i.floats(&[rows, width]).scan(Combine::Sum, 1);
            vec![totals, totals.reduce(Reduction::Sum, &[0])]
        });
        // One loop over the rows, and none along them.
        assert_eq!(module.functions[1].to_string().matches("kernel.for(").count(), 1, "{module}");
    }
}
