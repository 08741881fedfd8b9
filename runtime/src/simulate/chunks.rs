//! The ops that move 16 bytes into and out of shared memory: asynchronous copies, and loads of matrices.

use std::ops::Range;

use primfuse_dialects::{KernelOp, Op};

use super::WARP;
use super::access::Place;
use super::cluster::{Cluster, Pointee};
use super::races::Kind;
use crate::Result;

/// The destination of a copy that has not been awaited. It has its new bits already, but nothing may touch it.
#[derive(Clone)]
pub(super) struct PendingCopy {
    /// A position in [`Cluster::shared`].
    memory: usize,
    elements: Range<usize>,
}

impl Cluster<'_> {
    /// Each element counts as read by the thread that receives it.
    pub(super) fn load_matrices(&mut self, op: &Op, transposed: bool, active: &[usize]) -> Result<()> {
        self.require_all(op, active, WARP, "warp")?;
        let result = op.results[0].index();
        let lanes = self.registers[result].lanes;
        let per_word = lanes / 4;
        for &thread in active {
            for lane in 0..lanes {
                let (across, along) = (thread % WARP / 4, thread % 4 * per_word + lane % per_word);
                let (row, column) = if transposed { (along, across) } else { (across, along) };
                let giver = thread - thread % WARP + lane / per_word * 8 + row;
                let place = Place { step: column, ..self.chunk(op, 0, giver) };
                self.registers[result].bits[thread * lanes + lane] =
                    self.touch(op, thread, place, Kind::Read, |old| old)?;
            }
        }
        Ok(())
    }

    pub(super) fn copy_async(&mut self, op: &Op, active: &[usize]) -> Result<()> {
        let length = KernelOp::CHUNK_BYTES / self.dtype(op.operands[0]).size();
        for &thread in active {
            let (to, from) = (self.chunk(op, 0, thread), self.chunk(op, 2, thread));
            let reads = op.operands.get(4).is_none_or(|&mask| self.integer(mask, thread, 0) != 0);
            for step in 0..length {
                let bits =
                    if reads { self.touch(op, thread, Place { step, ..from }, Kind::Read, |old| old)? } else { 0 };
                self.touch(op, thread, Place { step, ..to }, Kind::Copy, |_| bits)?;
            }
            if let Pointee::Shared(position) = self.pointee(to.pointer, thread) {
                let first = to.first as usize;
                self.copies[thread].push(PendingCopy { memory: position + to.rank, elements: first..first + length });
            }
        }
        Ok(())
    }

    /// It moves no data that the kernel could see, so only its ends are checked.
    pub(super) fn prefetch_range(&mut self, op: &Op, bytes: usize, active: &[usize]) -> Result<()> {
        let last = bytes / self.dtype(op.operands[0]).size() - 1;
        for (&thread, step) in active.iter().flat_map(|thread| [(thread, 0), (thread, last)]) {
            let place = Place { step, ..self.chunk(op, 0, thread) };
            self.at_place(op, thread, place, |memory, position, _| memory.check_bounds(position))?;
        }
        Ok(())
    }

    pub(super) fn await_copies(&mut self, active: &[usize]) {
        for &thread in active {
            let write = self.stamp(thread, Kind::Write);
            for PendingCopy { memory, elements } in self.copies[thread].drain(..) {
                self.shared[memory].land(elements, write);
            }
        }
    }

    /// The start of the chunk that `thread` names by the operand at `position` and the next.
    fn chunk(&self, op: &Op, position: usize, thread: usize) -> Place {
        let (pointer, first) = (op.operands[position], self.integer(op.operands[position + 1], thread, 0));
        Place { pointer, rank: thread / self.threads, first, step: 0, align: KernelOp::CHUNK_BYTES }
    }
}
