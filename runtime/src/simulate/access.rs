//! Loads, stores and atomics.

use primfuse_dialects::{Combine, Op, Value};

use super::cluster::{Cluster, Pointee};
use super::memory::{Memory, Violation};
use super::races::{Access, Clock, Kind};
use crate::{Error, Result, bits};

/// What one thread accesses, for all of its lanes.
#[derive(Clone, Copy)]
struct Request {
    thread: usize,
    /// The block of the cluster whose shared memory it is.
    rank: usize,
    lanes: usize,
    mask: Option<Value>,
    align: usize,
    kind: Kind,
}

/// The element that lies `step` after the one at `first`, whose address must be a multiple of `align`.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub pointer: Value,
    /// The block of the cluster whose shared memory it is.
    pub rank: usize,
    pub first: i64,
    pub step: usize,
    pub align: usize,
}

impl<'a> Cluster<'a> {
    pub(super) fn load(&mut self, op: &Op, align: usize, active: &[usize]) -> Result<()> {
        let (lanes, mask) = (self.registers[op.results[0].index()].lanes, op.operands.get(2).copied());
        active.iter().try_for_each(|&thread| {
            self.access(op, Request { thread, rank: thread / self.threads, lanes, mask, align, kind: Kind::Read }, None)
        })
    }

    pub(super) fn load_peer(&mut self, op: &'a Op, active: &[usize]) -> Result<()> {
        for &thread in active {
            let rank = self.integer(op.operands[2], thread, 0);
            let Some(rank) = usize::try_from(rank).ok().filter(|&rank| rank < self.blocks) else {
                return Err(self.report(op, thread, &format!("names block {rank} of a cluster of {}", self.blocks)));
            };
            if rank != thread / self.threads {
                self.open_peer_read = Some((op, thread));
            }
            self.access(op, Request { thread, rank, lanes: 1, mask: None, align: 1, kind: Kind::Read }, None)?;
        }
        Ok(())
    }

    pub(super) fn store(&mut self, op: &Op, align: usize, combine: Option<Combine>, active: &[usize]) -> Result<()> {
        let (lanes, mask) = (self.registers[op.operands[2].index()].lanes, op.operands.get(3).copied());
        let kind = match combine {
            Some(_) => Kind::Atomic,
            None if self.data_dependent[op.operands[1].index()] => Kind::Scatter,
            None => Kind::Write,
        };
        active.iter().try_for_each(|&thread| {
            self.access(op, Request { thread, rank: thread / self.threads, lanes, mask, align, kind }, combine)
        })
    }

    fn access(&mut self, op: &Op, request: Request, combine: Option<Combine>) -> Result<()> {
        let Request { thread, rank, lanes, mask, align, kind } = request;
        let (pointer, index, dtype) = (op.operands[0], op.operands[1], self.dtype(op.operands[0]));
        let is_run = self.registers[index.index()].lanes == 1;
        for lane in 0..lanes {
            let mut loaded = 0;
            if mask.is_none_or(|mask| self.registers[mask.index()].lane(thread, lane) != 0) {
                let (step, align) = if is_run { (lane, align) } else { (0, 1) };
                let place = Place { pointer, rank, first: self.integer(index, thread, lane), step, align };
                let x = (kind != Kind::Read).then(|| self.registers[op.operands[2].index()].lane(thread, lane));
                loaded = self.touch(op, thread, place, kind, |old| match (x, combine) {
                    (None, _) => old,
                    (Some(x), Some(combine)) => bits::evaluate(combine.op(), &[old, x], dtype, dtype),
                    (Some(x), None) => x,
                })?;
            }
            if kind == Kind::Read {
                self.registers[op.results[0].index()].bits[thread * lanes + lane] = loaded;
            }
        }
        Ok(())
    }

    /// An access by `thread` that happens now.
    pub(super) fn stamp(&self, thread: usize, kind: Kind) -> Access {
        let block = self.clock.first_block + (thread / self.threads) as u32;
        Access { block, thread: (thread % self.threads) as u16, time: self.clock.now, kind }
    }

    pub(super) fn pointee(&self, pointer: Value, thread: usize) -> Pointee {
        self.pointees[self.registers[pointer.index()].bits[thread] as usize]
    }

    /// Has `thread` access one element, as [`Memory::access`](super::memory::Memory::access) does.
    pub(super) fn touch(
        &mut self,
        op: &Op,
        thread: usize,
        place: Place,
        kind: Kind,
        update: impl FnOnce(u64) -> u64,
    ) -> Result<u64> {
        let access = self.stamp(thread, kind);
        self.at_place(op, thread, place, |memory, position, clock| memory.access(position, access, clock, update))
    }

    /// What `visit` makes of an element's memory and its position there, once its alignment is checked.
    pub(super) fn at_place<T>(
        &mut self,
        op: &Op,
        thread: usize,
        Place { pointer, rank, first, step, align }: Place,
        visit: impl FnOnce(&mut Memory, i64, &Clock) -> std::result::Result<T, Violation>,
    ) -> Result<T> {
        let pointee = self.pointee(pointer, thread);
        let (memory, origin) = match pointee {
            Pointee::Shared(position) => (&mut self.shared[position + rank], 0),
            Pointee::Global(slot, address) => {
                let memory = self.simulation.tensors.get_mut(&slot);
                let memory = memory.ok_or_else(|| Error::invalid("a launch uses a tensor that is gone"))?;
                let origin = memory.position(address);
                (memory, origin)
            }
        };
        let index = first.wrapping_add(step as i64);
        (memory.check_alignment(origin.wrapping_add(first), align))
            .and_then(|()| visit(memory, origin.wrapping_add(index), &self.clock))
            .map_err(|violation| self.report(op, thread, &self.explain(violation, pointer, pointee, index, origin)))
    }

    /// `index` counts from the pointer, which lies at `origin` in its memory.
    fn explain(&self, violation: Violation, pointer: Value, pointee: Pointee, index: i64, origin: i64) -> String {
        let parameter = self.grid.kernel.body.params.iter().position(|&param| param == pointer);
        let element = match (pointee, parameter) {
            (Pointee::Shared(_), _) => format!("element {index} of shared memory"),
            (_, Some(position)) => format!("element {index} of parameter {position}"),
            (_, None) => format!("element {index} of global memory"),
        };
        match violation {
            Violation::OutOfBounds(bounds) => {
                format!("is out of bounds: {element} is not in {}..{}", bounds.start - origin, bounds.end - origin)
            }
            Violation::Misaligned(align) => format!("is misaligned: {element} is not on a {align}-byte boundary"),
            Violation::Unwritten => format!("reads unwritten memory: {element}"),
            Violation::InFlight => format!("touches {element}, which a copy that has not been awaited is filling"),
            Violation::Race(earlier) => {
                let block = self.first_block + i64::from(earlier.block) - i64::from(self.clock.first_block);
                let who = if block < 0 {
                    "another member".into()
                } else {
                    format!("block {block}, thread {}", earlier.thread)
                };
                format!("races on {element} with {} by {who}", earlier.kind.noun())
            }
        }
    }
}
