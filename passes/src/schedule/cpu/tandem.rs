//! The slabs of a CPU's tandem, which stay in a core's own cache from one leg to the next.

use std::ops::RangeInclusive;

/// Smaller tensors are in the cache in any case.
pub(crate) const MIN_POINTS: i64 = 1 << 19;
/// Enough for the threads of a large CPU to have one each.
pub(crate) const FEWEST_SLABS: i64 = 32;
/// What the largest tensor has of each slab.
pub(crate) const SLAB_BYTES: RangeInclusive<i64> = 8 << 10..=256 << 10;
pub(crate) const BEST_BYTES: i64 = 16 << 10;
/// Threads' stacks may be small, and hold what the legs keep of a row too.
pub(crate) const MAX_STACK_BYTES: i64 = 384 << 10;

/// What a core would spend on values of so many `bytes` if they went through memory.
pub(crate) fn saved_cycles(bytes: i64) -> f64 {
    const BYTES_A_CYCLE: f64 = 4.0;
    bytes as f64 / BYTES_A_CYCLE
}
