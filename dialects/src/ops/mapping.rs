//! The map dialect: how a group's domain is laid onto blocks, threads, loops and vector lanes.

use super::ops;
use crate::attr::keywords;
use crate::{Atom, Expr, VarKind};

keywords! {
    /// How far a group has come on its way to a kernel. A stage of scheduling skips the groups that are past it.
    pub enum Stage {
        /// As fusion left it.
        Fused "fused",
        /// Sums that wait for an earlier pass are rewritten not to, where that pays.
        Online "online",
        /// It is the work of exactly one kernel.
        Split "split",
        /// It ends with its mapping.
        Mapped "mapped",
    }
}

keywords! {
    /// A variable that a mapping's expressions are over. The text shows it with its extent, as in `thread[256]`.
    pub enum Counter {
        /// The block's number.
        Block "block",
        /// The thread's number in its block.
        Thread "thread",
        /// The trips of a thread's loop over rows.
        Row "row",
        /// The trips of a sweep's loop.
        Trip "trip",
        /// A vector is a small tile. This is a lane's place down it.
        OuterLane "outer_lane",
        /// A lane's place across the tile.
        Lane "lane",
        /// Which half of a double buffer a nest's code is at. No mapping names it.
        Stage "half",
        /// The trips of a nest's loop along its factors. No mapping names it either.
        Step "step",
        /// The slab that a tandem's block works on, along an outer digit of the addresses. No mapping's text names it.
        Slab "slab",
        /// The same along an inner digit.
        Slice "slice",
    }
}

keywords! {
    /// What does the products of a nest.
    pub enum Multiplier {
        /// Multiply-adds. Each thread has a vector of rows.
        Threads "threads",
        /// `kernel.mma`. Each warp has an equal share of the rows.
        Warps "warps",
        /// `kernel.group_mma`. Each warp has 16 rows.
        WarpGroups "warp_groups",
    }
}

impl Counter {
    /// The counter, as it runs through `0..extent`.
    pub fn up_to(self, extent: impl Into<Expr>) -> Expr {
        Expr::var(VarKind::Counter, self as usize, extent)
    }

    /// The counter that `atom` is.
    pub fn of(atom: &Atom) -> Option<Self> {
        let Atom::Var(var) = atom else { return None };
        Self::ALL.get(var.id).copied().filter(|_| var.kind == VarKind::Counter)
    }

    /// Whether `atom` is this counter.
    pub fn is(self, atom: &Atom) -> bool {
        Self::of(atom) == Some(self)
    }
}

ops! {
    /// An op at the end of a mapped group. A `mask` holds where none of its expressions is negative.
    pub enum MapOp {
        /// The launch's shape. A thread handles `row_trips` rows in turn, and adds them into the `bin` of each write
        /// that has bins. Values that looped passes share may be kept for rows of up to `row_cache` elements.
        Grid "grid" { blocks: Expr, threads: usize, row_trips: Option<Expr>, bin: Option<Expr>, row_cache: Option<usize> },
        /// The threads that share a row: `size` of them, `stride` apart, in each of `cluster` blocks.
        Team "team" { size: usize, stride: usize, cluster: usize },
        /// The thread's row: its position along the parallel `axes`, for a tile of `lanes`.
        Row "row" { axes: Vec<Expr>, lanes: Vec<usize>, mask: Vec<Expr> },
        /// Starts a list of points that a thread handles together, in a loop of `trips` or else once.
        Sweep "sweep" { trips: Option<Expr> },
        /// One vector of the latest sweep. `held_at` is its place in the block's copy of the held reads.
        Point "point" { axes: Vec<Expr>, lanes: Vec<usize>, mask: Vec<Expr>, held_at: Option<Expr> },
        /// Says that the group is a product on tensor cores, and that the sweeps' points are those of its wide factors.
        ///
        /// A thread has `height` wide rows, and a block `width` of those and `columns` narrow ones. Each `sharing`
        /// consecutive warps have the same rows. A step of a sweep is a point for each of the thread's rows if lanes run
        /// `along_depth`, and else one for each depth; and a partner for each 8 columns. A second mapping may follow,
        /// by which the block computes the narrow factors into shared memory, `pitch` elements apart.
        Tiles "tiles" { along_depth: bool, height: usize, width: usize, columns: usize, sharing: usize, pitch: usize },
        /// As a point, for the narrow factors or for a detour. `held_at` is its place in shared memory.
        Partner "partner" { axes: Vec<Expr>, lanes: Vec<usize>, mask: Vec<Expr>, held_at: Option<Expr> },
        /// A row that the thread finishes, from the sums at `held_at` among the block's `columns` by `width`.
        Result "result" { axes: Vec<Expr>, mask: Vec<Expr>, held_at: Expr },
        /// Says that the group is a nest, and that the row's axes are those of the block's first. The block has `rows`
        /// of them, and takes `columns` at a time. Tensor cores keep the rows' factors in registers if `holds_rows`.
        Nest "nest" { rows: usize, columns: usize, by: Multiplier, holds_rows: bool },
        /// `(pointer)`: the block moves `capacity` elements from `start` through shared memory, but no more than
        /// `remaining`.
        Span "span" { start: Expr, capacity: usize, remaining: Expr },
        /// `(pointer)`: each point of this `pass` asks ahead for `index`, which is over the group's axes.
        Prefetch "prefetch" { pass: usize, index: Expr },
        /// `(pointer, data...)`: each point of this `pass` asks for `index` as it will be `distance` further along `axis`.
        LookAhead "look_ahead" { pass: usize, index: Expr, axis: usize, distance: usize },
        /// `(pointer)`: the block starts by asking for the `length` elements from `share * length` on, if all lie before `end`.
        Stream "stream" { share: Expr, length: usize, end: Expr },
        /// `(reads...)`: shared memory keeps `capacity` elements of each from one pass to the next.
        Hold "hold" { capacity: usize },
        /// `(pointers...)`: partners access these, and each access passes through `capacity` elements of shared memory.
        Detour "detour" { capacity: usize },
    }
}
