//! Blocks that ask for a later block's operands. The simulator checks that each request lies in its buffer.

use primfuse_dialects::{DType, Module, Val};

use crate::harness::{Inputs, check, check_dynamic, check_on_small_gpu};
use crate::{count, neighbourhood};

fn requests(module: &Module) -> usize {
    count(module, "kernel.prefetch_range")
}

fn filtered(x: Val) -> Val {
    neighbourhood(x, [1, 2], 5).tanh().to(DType::BF16)
}

/// Only its batch is symbolic, if anything is.
fn planes<'b>(i: &Inputs<'b>, batch: i64, side: i64) -> Val<'b> {
    let shape = [i.shape(&[batch]), vec![side.into(); 2]].concat();
    i.shaped(DType::BF16, shape).to(DType::F32)
}

#[test]
fn a_window_streams_its_image() {
    for (batch, side) in [(64, 32), (67, 35), (301, 17)] {
        let module = check(|i| vec![filtered(i.halves(&[batch, side, side]))]);
        assert_eq!(requests(&module), 1, "{module}");
    }
}

#[test]
fn a_symbolic_batch_leaves_each_share_as_it_is() {
    let module = check_dynamic(|i| vec![filtered(planes(i, 128, 32))]);
    assert_eq!(requests(&module), 1, "{module}");
}

#[test]
fn nothing_is_streamed_that_memory_bounds_or_that_is_read_in_another_order() {
    let plain = check_on_small_gpu(|i| vec![i.floats(&[64, 1024]) * 2.0]);
    let backwards = check_on_small_gpu(|i| {
        let x = i.halves(&[64, 32, 32]);
        vec![filtered(x.slice(0, x.extent(0) - 1, x.extent(0), -1))]
    });
    assert_eq!([&plain, &backwards].map(requests), [0, 0], "{plain}{backwards}");
}
