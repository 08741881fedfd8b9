//! The operands of `kernel.group_mma`, and the layout of its tiles in shared memory.

use crate::{Expr, KernelOp};

/// A `kernel.group_mma`, with its operands taken apart.
///
/// `b` is a *tile* that has a *slot* for each column, along the depth; or if `transposed` one for each depth, along the
/// columns. `a` is a tile with a slot for each row, or else the first factor of an `mma` for each 16 of the depth.
/// All threads of the four warps name the same tile, whose index is a multiple of `8 * panel`.
#[derive(Clone, Copy)]
pub struct GroupProduct<'o, T> {
    /// A pointer and an index, or vectors.
    pub a: &'o [T],
    /// A pointer and an index.
    pub b: &'o [T],
    /// Empty for zeros.
    pub c: &'o [T],
    /// The terms of each sum.
    pub depth: usize,
    /// Eight for each result.
    pub columns: usize,
    /// Tiles are cut into panels of so many elements of each slot: 16, 32 or 64.
    pub panel: usize,
    /// Whether the slots of `b` run along the columns.
    pub transposed: bool,
}

impl<'o, T> GroupProduct<'o, T> {
    /// `None` unless `op` is one, with enough `operands` for so many `results`.
    pub fn of(op: &KernelOp, operands: &'o [T], results: usize) -> Option<Self> {
        let &KernelOp::GroupMma { depth, panel, transposed, adds } = op else { return None };
        let (b, rest) = operands.split_at_checked(2)?;
        let (a, c) = rest.split_at(rest.len().checked_sub(if adds { results } else { 0 })?);
        Some(Self { a, b, c, depth, columns: 8 * results, panel, transposed })
    }

    /// The slots of `b`, and the elements of each.
    pub fn sides_of_b(&self) -> [usize; 2] {
        if self.transposed { [self.depth, self.columns] } else { [self.columns, self.depth] }
    }
}

impl GroupProduct<'_, ()> {
    /// The threads that take part.
    pub const THREADS: usize = 128;
    /// The rows of `a`.
    pub const ROWS: usize = 64;
    /// The most columns, and the greatest depth.
    pub const MAX_SIDE: usize = 256;
    /// What aligns a tile of any panel.
    pub const ALIGNMENT_BYTES: usize = 1024;

    /// The place in a tile of so many `slots` of the `element` of a `slot`.
    ///
    /// Panels follow each other, and so do the slots within one. There, the number of each chunk of 16 bytes is XORed
    /// with that of the 128 bytes around it, so that no eight slots meet in a bank.
    pub fn place(slots: i64, panel: i64, slot: &Expr, element: &Expr) -> Expr {
        let (chunk, line) = (element.floor_div(8), slot.floor_div(64 / panel));
        let bit = |weight: i64| (chunk.floor_div(weight) + line.floor_div(weight)).modulo(2) * (8 * weight);
        let start = (element.floor_div(panel) * slots + slot) * panel + element.modulo(8);
        (0..(panel / 8).ilog2()).fold(start, |place, number| place + bit(1 << number))
    }
}
