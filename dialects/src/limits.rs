//! The most that a program may ask for. Each limit lies far above what models bring, and is checked before the work
//! that it bounds.

use crate::{Expr, Result, ensure};

/// The length of a program's text.
pub const TEXT_BYTES: usize = 256 << 20;
/// The depth of brackets and regions in text, which keeps the parsers far from the end of any thread's stack.
pub const NESTING: usize = 64;
/// The ops of a program as it is given, and the results of one op.
pub const OPS: usize = 1_000_000;
/// The symbols of a function.
pub const SYMBOLS: usize = 10_000;
/// The dimensions of a tensor, as in PyTorch.
pub const RANK: usize = 64;
/// The elements of a tensor, and the distance that one of its strides spans.
pub const ELEMENTS: i64 = 1 << 48;
/// The length of a row that a kernel sorts, which a warp has to hold in its registers.
pub const SORTED: i64 = 1024;
/// The lanes of a vector.
pub const LANES: usize = 1024;
/// The terms of an [`Expr`]. Products of sums multiply out, so a short text could stand for a vast polynomial.
pub const TERMS: usize = 1024;
/// The factors in all the terms of a product that is multiplied out, nested ones included.
pub const FACTORS: usize = 1 << 16;

/// Refuses a program of more than [`OPS`] ops.
pub fn check_ops(count: usize) -> Result<()> {
    ensure!(count <= OPS, "a program has at most {OPS} ops");
    Ok(())
}

/// Refuses a shape whose rank, or whose product as a polynomial, is too large to work with.
pub fn check_shape(shape: &[Expr]) -> Result<()> {
    ensure!(shape.len() <= RANK, "a tensor has at most {RANK} dimensions");
    check_terms(shape.iter().map(Expr::width).fold(1, usize::saturating_mul))
}

pub(crate) fn check_terms(count: usize) -> Result<()> {
    ensure!(count <= TERMS, "an expression has at most {TERMS} terms");
    Ok(())
}

pub(crate) fn check_atoms(count: usize) -> Result<()> {
    ensure!(count <= FACTORS, "a product has at most {FACTORS} factors in all its terms");
    Ok(())
}
