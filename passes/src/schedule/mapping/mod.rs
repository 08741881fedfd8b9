//! How a job's domain is laid onto blocks, threads, loops and vector lanes: all that a scheduler decides.

mod ops;

pub(super) use primfuse_dialects::Counter;
use primfuse_dialects::{Atom, Expr, Multiplier, VarKind};

use super::gpu::WARP;
use super::job::Job;
use crate::group::{BufferId, Group, NodeId};

pub(super) fn is_lane(atom: &Atom) -> bool {
    Counter::Lane.is(atom) || Counter::OuterLane.is(atom)
}

/// The extents of [`Counter::OuterLane`] and [`Counter::Lane`]: a vector is a small tile.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Lanes {
    pub outer: i64,
    pub inner: i64,
}

impl Lanes {
    pub fn line(inner: i64) -> Self {
        Self { outer: 1, inner }
    }

    pub fn count(self) -> usize {
        (self.outer * self.inner) as usize
    }
}

/// The points of the domain that one vector holds.
#[derive(Clone)]
pub(super) struct Point {
    /// The position along each axis of the job. In a nest, the inner position follows.
    pub axes: Vec<Expr>,
    pub lanes: Lanes,
    /// The point exists where none of these is negative.
    pub mask: Vec<Expr>,
    /// Its place in the block's copy of [`Mapping::held_reads`], or in the arrays of its [`Detour`].
    pub held_at: Expr,
}

impl Point {
    pub fn new(axes: Vec<Expr>, lanes: Lanes, mask: impl IntoIterator<Item = Expr>) -> Self {
        Self {
            axes,
            lanes,
            held_at: Expr::ZERO,
            mask: mask.into_iter().filter(|condition| !condition.is_non_negative()).collect(),
        }
    }

    /// The point at `position` in the row of `row`.
    pub fn in_row(
        group: &Group,
        row: &Self,
        position: &Expr,
        lanes: Lanes,
        mask: impl IntoIterator<Item = Expr>,
    ) -> Self {
        Self::new([row.axes.clone(), position.unflatten(group.reduced_axes())].concat(), lanes, mask)
    }

    /// An expression over the job's axes, at this point.
    pub fn locate(&self, expr: &Expr) -> Expr {
        let place = &mut |atom: &Atom| match atom {
            Atom::Var(var) if var.kind == VarKind::Axis => Some(self.axes.get(var.id).cloned().unwrap_or_default()),
            Atom::Var(var) if var.kind == VarKind::Inner => self.axes.last().cloned(),
            _ => None,
        };
        expr.substitute(place).recombined()
    }
}

/// The condition that `position < end`.
pub(super) fn below(position: &Expr, end: &Expr) -> Expr {
    end - position - 1
}

/// Points that a thread handles together, so that their loads overlap.
pub(super) struct Sweep {
    /// How often they repeat, counted by [`Counter::Trip`]. Without a loop, values stay in registers between passes.
    pub trips: Option<Expr>,
    pub points: Vec<Point>,
    /// Under [`Tiles`], the points of the narrow factors, and under a [`Detour`] those of its accesses.
    pub partners: Vec<Point>,
}

impl Sweep {
    pub fn once(points: Vec<Point>) -> Self {
        Self { trips: None, points, partners: Vec::new() }
    }

    pub fn repeated(trips: Expr, points: Vec<Point>) -> Self {
        Self { trips: Some(trips), ..Self::once(points) }
    }

    /// Runs once if `condition` is not negative.
    pub fn when(condition: Expr, points: Vec<Point>) -> Self {
        Self::repeated((condition + 1).minimum(1), points)
    }
}

/// The threads that share a row: `size` of them, `stride` apart, in each of `cluster` blocks. Powers of two, but for
/// `cluster`.
#[derive(Clone, Copy)]
pub(super) struct Team {
    pub size: i64,
    pub stride: i64,
    pub cluster: usize,
}

impl Team {
    pub const ALONE: Self = Self { size: 1, stride: 1, cluster: 1 };
}

/// A contiguous part of a buffer that the block moves through shared memory with wide accesses.
pub(super) struct Span {
    pub buffer: BufferId,
    pub start: Expr,
    pub capacity: i64,
    /// The elements from `start` to the end of the data.
    pub remaining: Expr,
}

/// What a CPU fetches for each request of a [`Prefetch`].
pub(super) const CACHE_LINE_BYTES: usize = 64;

/// Memory to ask for at each point of a pass, so that it has arrived when a later point needs it.
pub(super) struct Prefetch {
    pub pass: usize,
    pub buffer: BufferId,
    /// Over the job's axes.
    pub index: Expr,
}

/// The same, as an access of the point that is `distance` further along `axis`. Its index may need that point's data.
pub(super) struct LookAhead {
    pub pass: usize,
    pub buffer: BufferId,
    pub index: Expr,
    pub axis: usize,
    pub distance: i64,
}

/// A part of a buffer that the block asks the cache for as it starts: the `length` elements of that number, if they lie before `end`.
pub(super) struct Stream {
    pub buffer: BufferId,
    pub share: Expr,
    pub length: i64,
    pub end: Expr,
}

/// Reads that looped passes share, kept in shared memory with room for `capacity` elements of each.
pub(super) struct HeldReads {
    pub nodes: Vec<NodeId>,
    pub capacity: i64,
}

/// Buffers that the partners of the sweeps access, in an order of their own. Each of their reads and writes has an array of
/// `capacity` elements in shared memory, in which a point meets the partner that is `held_at` the same place.
pub(super) struct Detour {
    pub buffers: Vec<BufferId>,
    pub capacity: i64,
}

/// A product on tensor cores. [`MapOp::Tiles`](primfuse_dialects::MapOp::Tiles) describes the fields.
pub(super) struct Tiles {
    pub along_depth: bool,
    pub height: i64,
    pub width: i64,
    pub columns: i64,
    pub sharing: i64,
    pub pitch: i64,
    /// The rows that the thread finishes.
    pub results: Vec<Point>,
    pub staging: Option<Box<Mapping>>,
}

/// The tiles of a nest. [`MapOp::Nest`](primfuse_dialects::MapOp::Nest) describes the fields.
pub(super) struct NestTiles {
    pub rows: i64,
    pub columns: i64,
    pub by: Multiplier,
    pub holds_rows: bool,
}

pub(super) struct Mapping {
    pub blocks: Expr,
    pub threads: usize,
    pub team: Team,
    /// How many rows a thread handles in turn, counted by [`Counter::Row`].
    pub row_trips: Option<Expr>,
    /// The thread's row: its axes are the parallel ones. Its mask holds for the sweeps too.
    pub row: Point,
    pub sweeps: Vec<Sweep>,
    pub spans: Vec<Span>,
    pub prefetches: Vec<Prefetch>,
    pub looks_ahead: Vec<LookAhead>,
    pub streams: Vec<Stream>,
    pub held_reads: Option<HeldReads>,
    pub detour: Option<Detour>,
    /// The bin that the thread's rows are added into, by writes that have bins.
    pub bin: Expr,
    /// The row length up to which values that several looped passes need may be kept in the block's own memory.
    pub row_cache: Option<i64>,
    pub tiles: Option<Tiles>,
    pub nest: Option<NestTiles>,
}

impl Mapping {
    pub fn new(blocks: Expr, threads: i64, sweeps: Vec<Sweep>) -> Self {
        let row = Point::new(Vec::new(), Lanes::line(1), []);
        Self {
            blocks,
            threads: threads as usize,
            team: Team::ALONE,
            row_trips: None,
            row,
            sweeps,
            spans: Vec::new(),
            prefetches: Vec::new(),
            looks_ahead: Vec::new(),
            streams: Vec::new(),
            held_reads: None,
            detour: None,
            bin: Expr::ZERO,
            row_cache: None,
            tiles: None,
            nest: None,
        }
    }

    /// Whether the warps of a GPU's block wait for each other.
    pub fn has_barriers(&self) -> bool {
        let is_staged = !self.spans.is_empty() || self.detour.is_some() || self.held_reads.is_some();
        is_staged || self.team.size * self.team.stride > WARP
    }

    /// The shared memory of its spans, detours and held reads.
    pub fn shared_bytes(&self, job: &Job) -> i64 {
        let accesses = job.group.accesses(&|_| 1);
        let sizes = |buffer: BufferId| {
            accesses.iter().filter(move |own| own.buffer == buffer).map(|own| own.dtype.size() as i64)
        };
        let spans = self.spans.iter().map(|span| span.capacity * sizes(span.buffer).next().unwrap_or(0));
        let detours = self
            .detour
            .iter()
            .map(|own| own.capacity * own.buffers.iter().flat_map(|&buffer| sizes(buffer)).sum::<i64>());
        let size = |&node: &NodeId| job.group.nodes[node].dtype.size() as i64;
        let held = self.held_reads.iter().map(|own| own.capacity * own.nodes.iter().map(size).sum::<i64>());
        spans.chain(detours).chain(held).sum()
    }
}
