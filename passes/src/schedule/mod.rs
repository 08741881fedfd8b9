//! Scheduling: from groups to kernels, in four stages. A group prints and parses after each.
//!
//! 1. `online` removes passes over rows that are too long to hold.
//! 2. `split` cuts rows into chunks where whole ones would leave the machine idle. A group becomes several.
//!    Before that, `jam` joins the rows of a product into register tiles, `sliding` the terms of windowed sums, and
//!    `neighbours` the points of other groups. `short_rows` writes out the shortest reductions, and `phases`
//!    the formulas that take turns along a row. On a CPU, short lines of a long formula go together too.
//!    After it, a CPU's symbols are spelt so that the parts of a line are provably long.
//!    Work that runs across a group's direction in memory, or that many points share, may get a kernel of its own.
//! 3. A scheduler (`gpu`, `cpu`, `nests` or `sorts`) chooses a [`Mapping`](mapping::Mapping). It also says where the first two pay.
//! 4. `emit` writes the code, for every mapping of either machine.
//!
//! After the second stage, large groups that follow each other may become one kernel, a `tandem`. Those are mapped
//! only as that is written. Last, `overlap` lets short kernels start before the launch before them has ended.

mod alignments;
mod apart;
mod cpu;
mod emit;
mod facts;
mod footprint;
mod gpu;
mod hoist;
mod jam;
mod job;
mod mapping;
mod neighbours;
mod nests;
mod online;
mod overlap;
mod parts;
mod phases;
mod program;
mod relay;
mod repeated_terms;
mod short_rows;
mod sliding;
mod sorts;
mod split;
mod stages;
mod tables;
mod tandem;
mod visibility;

pub(crate) use gpu::columns::holds_columns;
pub(crate) use gpu::crossing::serves_two_directions;
pub(crate) use gpu::is_worth_a_trial;
pub(crate) use gpu::outer::has_tiles_of_sums;
pub(crate) use gpu::tiles::{MAX_STAGED_ELEMENTS, MAX_STAGED_ROWS, TILE_ROWS, blocks_a_matrix, staged_rows};
pub(crate) use job::scans_again;
pub use overlap::overlap;
use primfuse_dialects::Stage;
pub(crate) use program::cycles_saved_by_tandems;
pub use program::schedule;
pub(crate) use relay::may_relay;
pub(crate) use stages::estimated_cycles;
pub use tandem::TANDEM_JOINT;

/// The alignment in bytes of every allocation and opaque result, and of the inputs not listed as misaligned.
pub(crate) const STORAGE_ALIGNMENT: i64 = 16;

/// How much of scheduling to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scheduling {
    /// The one stage that ends here. The groups then count as past the earlier ones.
    Only(Stage),
    /// Every stage that a group has still to pass.
    ToKernels,
}

impl Scheduling {
    fn includes(self, stage: Stage) -> bool {
        self == Self::ToKernels || self == Self::Only(stage)
    }
}
