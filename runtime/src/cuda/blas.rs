//! Matrix products on a GPU, through cuBLASLt.

use std::cell::RefCell;
use std::rc::Rc;

use primfuse_dialects::DType;
use rustc_hash::FxHashMap;

use super::Stream;
use super::blas_algorithm::{Addresses, Algorithm, Handle, Matrices, Problem};
use super::context::Context;
use super::driver;
use crate::matmul::{Factor, Matmul};
use crate::{Error, Result};

/// The memory that a saved program's products may use for partial sums.
pub(crate) const WORKSPACE_BYTES: usize = 4 << 20;

/// Many of the library's kernels take the batch as a dimension of their grid that ends at 65,535.
const MAX_BATCH: i64 = 1 << 15;

/// Dynamic sizes pose new problems without end, so a thread starts afresh when it has this many.
const MAX_ALGORITHMS: usize = 4096;

/// What the choice of an algorithm depends on, beside the matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Terms {
    pub ordinal: u8,
    /// The most that it may ask for.
    pub workspace_bytes: usize,
    pub allows_tf32: bool,
}

/// Opens cuBLASLt for a GPU, so that its absence shows before anything runs.
#[doc(hidden)]
pub fn prepare_blas(ordinal: u8) -> Result<()> {
    Handle::of(ordinal).map(drop)
}

/// Queues `matmul` on `stream`. Sums have at least 32 bits, and their order is fixed.
///
/// # Safety
///
/// Its addresses must be valid on the GPU for its shapes and strides, and `stream` must belong to that GPU. `workspace`
/// must answer a number of bytes with a multiple of 256 that has as many behind it.
pub(crate) unsafe fn multiply<E: From<Error>>(
    matmul: &Matmul,
    terms: Terms,
    stream: Stream,
    mut workspace: impl FnMut(usize) -> Result<u64, E>,
) -> Result<(), E> {
    if matmul.result_bytes() == 0 {
        return Ok(());
    }
    let context = Context::of(terms.ordinal)?;
    if matmul.depth == 0 {
        let _current = context.enter()?;
        // SAFETY: the caller vouches for the result and the stream.
        let cleared = unsafe { driver::cuMemsetD8Async(matmul.result, 0, matmul.result_bytes(), stream.0.cast()) };
        return Ok(cleared.describe("multiplying matrices")?);
    }
    let Matmul { rows, columns, depth, bias, .. } = *matmul;
    let result = Factor { address: matmul.result, batch_stride: rows * columns, row_stride: columns, column_stride: 1 };
    // The library's matrices are column-major, so it computes the transpose: right' times left'.
    let factors = [matmul.right, matmul.left, result];
    let matrices = [
        transpose_of(matmul.right, matmul.dtype, depth, columns)?,
        transpose_of(matmul.left, matmul.dtype, rows, depth)?,
        transpose_of(result, matmul.result_dtype, rows, columns)?,
    ];
    for first in (0..matmul.batch).step_by(MAX_BATCH as usize) {
        let count = MAX_BATCH.min(matmul.batch - first);
        let steps = matrices.map(|own| if count > 1 { own.batch_stride as u64 * own.dtype.size() as u64 } else { 0 });
        let skipped = |at: usize| (first * matrices[at].batch_stride) as u64 * matrices[at].dtype.size() as u64;
        let starts = [0, 1, 2].map(|at| factors[at].address + skipped(at));
        // The library has no question about the bias, and takes it to be as aligned as the result.
        let alignments = [starts[0] | steps[0], starts[1] | steps[1], starts[2] | steps[2] | bias.unwrap_or(0)];
        let alignments = alignments.map(|bits| 1 << (bits | 256).trailing_zeros());
        let problem = Problem { matrices, count: count as i32, alignments, has_bias: bias.is_some(), terms };
        let algorithm = algorithm_for(&problem, bias)?;
        // The host may change the current context as it allocates.
        let workspace = if algorithm.workspace_bytes() > 0 { workspace(algorithm.workspace_bytes())? } else { 0 };
        let _current = context.enter()?;
        // SAFETY: these members lie inside the batch, for which the caller vouches, and are aligned as was said.
        unsafe { algorithm.run(Addresses { matrices: starts, bias, workspace }, stream) }?;
    }
    Ok(())
}

/// Choosing takes several times as long as a launch. Each thread has its own, since a run sets the bias's address.
fn algorithm_for(problem: &Problem, bias: Option<u64>) -> Result<Rc<Algorithm>> {
    thread_local!(static CHOSEN: RefCell<FxHashMap<Problem, Rc<Algorithm>>> = RefCell::default());
    CHOSEN.with_borrow_mut(|chosen| {
        if let Some(algorithm) = chosen.get(problem) {
            return Ok(algorithm.clone());
        }
        if chosen.len() >= MAX_ALGORITHMS {
            chosen.clear();
        }
        let algorithm = Rc::new(Algorithm::choose(problem, bias)?);
        chosen.insert(*problem, algorithm.clone());
        Ok(algorithm)
    })
}

fn transpose_of(factor: Factor, dtype: DType, rows: i64, columns: i64) -> Result<Matrices> {
    let Factor { batch_stride, row_stride, column_stride, .. } = factor;
    // The stride of an extent of 1 is arbitrary, but the library checks it all the same.
    let along = |(length, step): (i64, i64), (lines, line_stride): (i64, i64), transposed| {
        let column_stride = if lines == 1 { length } else { line_stride };
        let stored = Matrices { dtype, rows: length, columns: lines, column_stride, batch_stride, transposed };
        ((step == 1 || length == 1) && column_stride >= length).then_some(stored)
    };
    let (down, across) = ((rows, row_stride), (columns, column_stride));
    along(across, down, false).or(along(down, across, true)).ok_or_else(|| {
        Error::invalid(format!("cuBLASLt cannot take a matrix with the strides [{row_stride}, {column_stride}]"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_described_is_the_transpose_of_the_factor() {
        let layouts = [([3, 5], [5, 1]), ([3, 5], [1, 4]), ([1, 5], [0, 1]), ([1, 5], [9, 2]), ([3, 1], [7, 0])];
        for ([rows, columns], [row_stride, column_stride]) in layouts {
            let factor = Factor { address: 0, batch_stride: 0, row_stride, column_stride };
            let stored = transpose_of(factor, DType::F32, rows, columns).unwrap();
            assert!(stored.column_stride >= stored.rows && stored.rows * stored.columns == rows * columns);
            for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
                let (down, across) = if stored.transposed { (row, column) } else { (column, row) };
                assert!(down < stored.rows && across < stored.columns);
                assert_eq!(down + across * stored.column_stride, row * row_stride + column * column_stride);
            }
        }
    }
}
