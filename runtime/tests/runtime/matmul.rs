//! Matrix products against their definition. The elements are small integers, so every sum is exact.

use pretty_assertions::assert_eq;
use primfuse_dialects::{Attr, Call, DType, Device, Scalar};
use primfuse_runtime::{Geometry, Tensor, run_library_op};

/// Ways to lay out a batch of `rows` by `columns` matrices: row-major, column-major, and one padded matrix repeated.
fn layouts(dtype: DType, shape @ [batch, rows, columns]: [i64; 3]) -> [Tensor; 3] {
    let length = batch.max(1) * rows * (columns + 3);
    let storage = Tensor::empty(&Geometry::contiguous(dtype, Device::Cpu, &[length])).unwrap();
    storage.write_scalars((0..length).map(|at| Scalar::Int(at * at % 7 - 2))).unwrap();
    let strides = [[rows * columns, columns, 1], [rows * columns, 1, rows], [0, columns + 3, 1]];
    strides.map(|strides| storage.as_strided(&shape, &strides, 0).unwrap())
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_scalars().unwrap().into_iter().map(Scalar::as_f64).collect()
}

fn bmm(left: &Tensor, right: &Tensor) -> primfuse_runtime::Result<Tensor> {
    let call = Call::new("aten.bmm", vec![Attr::Operand(0), Attr::Operand(1)], Vec::new());
    run_library_op(&call, &[left.clone().into(), right.clone().into()])?[0].tensor().cloned()
}

#[test]
fn products_of_every_shape_and_layout_are_exact() {
    let small = [[2, 3, 4, 5], [1, 1, 9, 7], [3, 8, 1, 4], [2, 5, 6, 1], [2, 3, 4, 0], [0, 2, 2, 2]];
    let threaded = [[1, 7, 333, 300], [1, 257, 31, 90], [37, 20, 33, 29], [1, 55, 300, 530], [1, 1100, 17, 40]];
    // Wide enough that a thread keeps the left factor packed, and deep enough for several runs and blocks.
    let kept = [[1, 29, 410, 1100], [3, 14, 200, 70], [1, 13, 2350, 280]];
    // The last rows and columns take each microkernel.
    let edges = (1..=6).flat_map(|rows| (1..=4).map(move |vectors| [1, 6 + rows, 64 + 16 * vectors - rows % 2, 35]));
    let cases = small.iter().flat_map(|&shape| [DType::F32, DType::F64, DType::BF16].map(|dtype| (shape, dtype)));
    for ([batch, rows, columns, depth], dtype) in
        cases.chain(threaded.into_iter().chain(kept).chain(edges).map(|shape| (shape, DType::F32)))
    {
        for left in layouts(dtype, [batch, rows, depth]) {
            for right in layouts(dtype, [batch, depth, columns]) {
                let (a, b) = (values(&left), values(&right));
                let element = |at: i64| {
                    let (line, member, column) = (at / columns, at / (rows * columns), at % columns);
                    let term =
                        |k: i64| a[(line * depth + k) as usize] * b[((member * depth + k) * columns + column) as usize];
                    (0..depth).map(term).sum()
                };
                let expected: Vec<f64> = (0..batch * rows * columns).map(element).collect();
                assert!(values(&bmm(&left, &right).unwrap()) == expected, "{left:?} by {right:?}");
            }
        }
    }
}

#[test]
fn factors_that_do_not_fit_are_refused() {
    let [factor, ..] = layouts(DType::F32, [1, 2, 3]);
    let shown = "tensor<1x2x3xf32, contiguous>";
    assert_eq!(bmm(&factor, &factor).unwrap_err().to_string(), format!("cannot multiply {shown} by {shown} into f32"));
}
