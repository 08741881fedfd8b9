//! Planning scratch memory once, for all the sizes that a variant serves.
//!
//! Buffers whose lives do not overlap share a block. A block is as large as the largest of its buffers, so the plan
//! is right for any sizes; those of the example only decide which buffers go well together.

use std::ops::RangeInclusive;

use primfuse_dialects::plan::BUFFER_ALIGNMENT;
use primfuse_dialects::{Expr, Sizes};

/// A buffer to find room for.
pub(super) struct Request {
    pub bytes: Expr,
    /// From the first step that uses it to the last.
    pub life: RangeInclusive<usize>,
}

struct Block {
    /// The distinct sizes of its buffers.
    sizes: Vec<Expr>,
    typical_bytes: i64,
    last_use: usize,
}

/// The offset of each request, and the bytes that they take together. They come in the order of their first uses.
pub(super) fn place<'r>(requests: impl IntoIterator<Item = &'r Request>, example: &Sizes) -> (Vec<Expr>, Expr) {
    let (mut blocks, mut chosen) = (Vec::<Block>::new(), Vec::new());
    for Request { bytes, life } in requests {
        let typical = example.hint(bytes);
        // The closest fit, and of those the one that is most likely to be in the cache.
        let cost = |block: &Block| {
            let (growth, waste) = ((typical - block.typical_bytes).max(0), block.typical_bytes - typical);
            (!block.sizes.contains(bytes), growth, waste, usize::MAX - block.last_use)
        };
        let free = (0..blocks.len()).filter(|&at| blocks[at].last_use < *life.start());
        let position = free.min_by_key(|&at| cost(&blocks[at])).unwrap_or_else(|| {
            blocks.push(Block { sizes: Vec::new(), typical_bytes: 0, last_use: 0 });
            blocks.len() - 1
        });
        let block = &mut blocks[position];
        if !block.sizes.contains(bytes) {
            block.sizes.push(bytes.clone());
        }
        (block.typical_bytes, block.last_use) = (block.typical_bytes.max(typical), *life.end());
        chosen.push(position);
    }
    let (mut starts, mut end, alignment) = (Vec::new(), Expr::ZERO, BUFFER_ALIGNMENT as i64);
    for block in &blocks {
        let bytes = block.sizes.iter().fold(Expr::ZERO, |largest, bytes| largest.maximum(bytes));
        starts.push(end.clone());
        end = end + bytes.ceil_div(alignment) * alignment;
    }
    (chosen.into_iter().map(|position| starts[position].clone()).collect(), end)
}
