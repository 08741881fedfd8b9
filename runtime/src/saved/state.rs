//! The tensors that a loaded program updates, and keeps from one call to the next.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::MmapMut;
use primfuse_dialects::Device;
use primfuse_dialects::plan::BUFFER_ALIGNMENT;

use super::{SavedProgram, container};
use crate::Result;
use crate::cuda::{self, DeviceMemory, Stream, Tail};

pub(super) struct State {
    /// That of each tensor. They never change, so a CUDA graph may hold them.
    pub addresses: Vec<u64>,
    /// Locked for the length of a call.
    block: Mutex<Block>,
    /// The addresses of all the tensors.
    span: Range<u64>,
}

enum Block {
    Host(MmapMut),
    Gpu { ordinal: u8, calls: Tail, _memory: DeviceMemory },
}

impl State {
    /// Zeros, with room for the state of `saved`.
    fn allocate(saved: &SavedProgram, device: Device) -> Result<Self> {
        let padded = saved.state().iter().map(|spec| spec.bytes().next_multiple_of(BUFFER_ALIGNMENT));
        let bytes = padded.clone().fold(0, usize::saturating_add);
        let (start, block) = match device {
            Device::Cpu => {
                let mut memory = container::pages(bytes)?;
                (memory.as_mut_ptr() as u64, Block::Host(memory))
            }
            Device::Cuda(ordinal) => {
                let memory = DeviceMemory::allocate(ordinal, bytes.saturating_add(BUFFER_ALIGNMENT))?;
                let start = memory.address.next_multiple_of(BUFFER_ALIGNMENT as u64);
                // SAFETY: the allocation has room.
                unsafe { cuda::clear(ordinal, start, bytes) }?;
                (start, Block::Gpu { ordinal, calls: Tail::new(ordinal)?, _memory: memory })
            }
        };
        let addresses = padded.scan(start, |next, bytes| Some(std::mem::replace(next, *next + bytes as u64))).collect();
        Ok(Self { addresses, block: Mutex::new(block), span: start..start + bytes as u64 })
    }

    /// As it was exported. `None` if the program has no state.
    pub fn new(saved: &SavedProgram, device: Device) -> Result<Option<Self>> {
        if saved.state().is_empty() {
            return Ok(None);
        }
        let state = Self::allocate(saved, device)?;
        state.fill(&mut state.at_rest(), saved)?;
        Ok(Some(state))
    }

    pub fn reset(&self, saved: &SavedProgram) -> Result<()> {
        let mut block = self.at_rest();
        match &mut *block {
            Block::Host(memory) => memory.fill(0),
            // SAFETY: the span is this block's, and no call is using it.
            Block::Gpu { ordinal, .. } => unsafe { cuda::clear(*ordinal, self.span.start, self.bytes()) }?,
        }
        self.fill(&mut block, saved)
    }

    pub fn duplicate(&self, saved: &SavedProgram, device: Device) -> Result<Self> {
        let (copy, block) = (Self::allocate(saved, device)?, self.at_rest());
        match (&mut *copy.at_rest(), &*block) {
            (Block::Host(to), Block::Host(from)) => to.copy_from_slice(from),
            (&mut Block::Gpu { ordinal, .. }, _) | (_, &Block::Gpu { ordinal, .. }) => {
                // SAFETY: both spans have these bytes on this GPU, and no call is using either.
                unsafe { cuda::copy(ordinal, copy.span.start, self.span.start, self.bytes()) }?;
                cuda::finish_uploads(ordinal)?;
            }
        }
        Ok(copy)
    }

    /// Runs `call` after every earlier one.
    ///
    /// # Safety
    ///
    /// On a GPU, `stream` must belong to it, and be where `call` queues its work.
    pub unsafe fn in_turn<T>(&self, stream: Stream, call: impl FnOnce() -> T) -> Result<T> {
        let block = self.block.lock().unwrap_or_else(PoisonError::into_inner);
        let Block::Gpu { calls, .. } = &*block else { return Ok(call()) };
        // SAFETY: the caller vouches for the stream.
        unsafe {
            calls.precede(stream)?;
            let outcome = call();
            calls.follow(stream).map(|()| outcome)
        }
    }

    /// Writes the exported elements into a block of zeros.
    fn fill(&self, block: &mut Block, saved: &SavedProgram) -> Result<()> {
        let stored = saved.state().iter().zip(&self.addresses);
        for (bytes, &address) in stored.filter_map(|(spec, address)| Some((saved.weight(spec.initial?), address))) {
            match block {
                Block::Host(memory) => {
                    memory[(address - self.span.start) as usize..][..bytes.len()].copy_from_slice(bytes)
                }
                // SAFETY: the tensor has as many bytes, which was checked when the file was read.
                Block::Gpu { ordinal, .. } => unsafe { cuda::upload(*ordinal, address, bytes) }?,
            }
        }
        if let Block::Gpu { ordinal, .. } = block { cuda::finish_uploads(*ordinal) } else { Ok(()) }
    }

    /// The block, once every call is done with it.
    fn at_rest(&self) -> MutexGuard<'_, Block> {
        let block = self.block.lock().unwrap_or_else(PoisonError::into_inner);
        if let Block::Gpu { calls, .. } = &*block {
            calls.wait();
        }
        block
    }

    fn bytes(&self) -> usize {
        (self.span.end - self.span.start) as usize
    }
}

impl Drop for State {
    fn drop(&mut self) {
        drop(self.at_rest());
    }
}
