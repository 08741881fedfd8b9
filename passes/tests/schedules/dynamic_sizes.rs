//! Sizes that are known only at launch.

use primfuse_dialects::{DType, Reduction};

use crate::harness::{check_dynamic, check_on_cpus};
use crate::{count, neighbourhood};

#[test]
fn a_gpu_divides_by_a_size_without_a_division() {
    let module = check_dynamic(|i| vec![i.floats(&[9, 5, 13, 7]) * i.floats(&[5, 1, 1]) + i.floats(&[7])]);
    assert_eq!(count(&module, "prims.div(") + count(&module, "prims.rem("), 0, "{module}");
}

#[test]
fn a_position_below_zero_wraps_around() {
    check_dynamic(|i| {
        let x = i.floats(&[11, 23]);
        let [row, column] = [0, 1].map(|dim| i.builder.iota(&x.shape(), dim, x.device()));
        let wrapped = (column - row * 3 + &(x.extent(1) * 2)) % &x.extent(1);
        vec![x.gather(&[row, wrapped], true)]
    });
}

#[test]
fn half_a_vector_of_alignment_is_used() {
    let module = check_dynamic(|i| vec![(i.halves(&[301, 28]) * i.halves(&[28])).to(DType::BF16)]);
    assert_eq!(count(&module, "align = 2)"), 0, "{module}");
}

#[test]
fn long_rows_of_odd_lines_move_in_vectors() {
    let module = check_dynamic(|i| vec![i.halves(&[30, 3, 25, 31]).reduce(Reduction::Sum, &[0, 2, 3])]);
    assert!(count(&module, "align = 16) : vector<8xbf16>") > 0, "{module}");
}

#[test]
fn windows_on_odd_lines() {
    for width in [3, 9, 57, 301] {
        check_dynamic(|i| vec![neighbourhood(i.halves(&[9, 61, width]), [1, 2], 3).to(DType::BF16)]);
    }
}

#[test]
fn a_cpu_cuts_a_long_row_between_its_lines() {
    for [planes, height, width] in [[3, 61, 301], [23, 45, 57]] {
        check_on_cpus(|i| {
            let weighted = i.floats(&[planes, height, width]) * i.floats(&[planes, 1, 1]) * i.floats(&[width]);
            vec![weighted.reduce(Reduction::Sum, &[0, 1, 2])]
        });
    }
}
