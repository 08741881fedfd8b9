//! Which accesses to one element are ordered, and which race.

/// One thread's access to one element.
#[derive(Clone, Copy)]
pub(super) struct Access {
    /// The block's number among all those of the launch, members included.
    pub block: u32,
    pub thread: u16,
    /// The number of barriers that its cluster had run by then.
    pub time: u32,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Read,
    Write,
    /// A write whose index depends on data. Which of two such writes to one place wins is open.
    Scatter,
    Atomic,
    /// The start of an asynchronous copy into the element.
    Copy,
}

impl Kind {
    pub(super) fn noun(self) -> &'static str {
        match self {
            Self::Read => "a read",
            Self::Write | Self::Scatter | Self::Copy => "a write",
            Self::Atomic => "an atomic update",
        }
    }
}

/// The barriers that the running cluster has passed.
#[derive(Default)]
pub(super) struct Clock {
    /// The number of its first block, as in [`Access::block`]. Lower numbers belong to other clusters.
    pub first_block: u32,
    pub now: u32,
    /// For each of its blocks, the time of its last barrier.
    pub block_barriers: Vec<u32>,
    pub cluster_barrier: u32,
}

impl Clock {
    pub(super) fn new(first_block: u32, blocks: usize) -> Self {
        Self { first_block, block_barriers: vec![0; blocks], ..Self::default() }
    }

    /// Whether `earlier` is sure to happen before `current`, which is happening now.
    fn orders(&self, earlier: Access, current: Access) -> bool {
        match self.distance(earlier, current) {
            Distance::Thread => true,
            Distance::Block => earlier.time < self.block_barriers[(current.block - self.first_block) as usize],
            Distance::Cluster => earlier.time < self.cluster_barrier,
            Distance::Launch => false,
        }
    }

    fn distance(&self, earlier: Access, current: Access) -> Distance {
        match (earlier.block == current.block, earlier.thread == current.thread) {
            (true, true) => Distance::Thread,
            (true, false) => Distance::Block,
            _ if earlier.block >= self.first_block => Distance::Cluster,
            _ => Distance::Launch,
        }
    }
}

/// The smallest unit that two accesses both belong to.
#[derive(PartialEq, PartialOrd)]
enum Distance {
    Thread,
    Block,
    Cluster,
    Launch,
}

/// The accesses to one element that a later one might race with.
#[derive(Clone, Copy, Default)]
pub(super) struct History {
    write: Option<Access>,
    read: Option<Access>,
    /// Of the earlier reads, the one that takes the widest barrier to order.
    far_read: Option<Access>,
}

impl History {
    /// Moves the last write to the time of `write`. Nothing has touched the element in between.
    pub(super) fn land(&mut self, write: Access) {
        self.write = Some(write);
    }

    /// Records `access`, and returns an earlier one that it races with. A write that leaves the bits `unchanged` does
    /// not race with the write that put them there.
    pub(super) fn record(&mut self, access: Access, unchanged: bool, clock: &Clock) -> Option<Access> {
        let unordered = |earlier: Option<Access>| earlier.filter(|&earlier| !clock.orders(earlier, access));
        let write = unordered(self.write).filter(|write| match (write.kind, access.kind) {
            (Kind::Atomic, Kind::Atomic) | (Kind::Scatter, Kind::Scatter) => false,
            (Kind::Atomic, _) | (_, Kind::Atomic | Kind::Read | Kind::Copy) => true,
            _ => !unchanged,
        });
        let (read, far_read) = (unordered(self.read), unordered(self.far_read));
        if access.kind == Kind::Read {
            let distance = |earlier: Option<Access>| earlier.map(|earlier| clock.distance(earlier, access));
            self.far_read = if distance(read) >= distance(far_read) { read } else { far_read };
            self.read = Some(access);
            return write;
        }
        self.write = Some(access);
        write.or(read).or(far_read)
    }
}
