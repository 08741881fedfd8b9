//! Marshalling a launch's arguments as [`Entry`](primfuse_dialects::Entry) lays them out.

use primfuse_dialects::TableLayout;
use primfuse_dialects::plan::Invocation;
use smallvec::SmallVec;

use super::{Frame, malformed};
use crate::cpu::Job;
use crate::kernel::Code;
use crate::{Error, Host, Result};

/// The most blocks in a grid. It is also the first block of a table's unused rows, which no block reaches.
const MAX_BLOCKS: i64 = i32::MAX as i64;

impl<'a, H: Host> Frame<'a, H> {
    /// The jobs of one parallel region on the CPU, whose arguments this leaves in `words`.
    pub(super) fn jobs(&mut self, invocations: &[Invocation]) -> Result<SmallVec<[Job<'a>; 2]>> {
        let mut jobs = SmallVec::<[Job; 2]>::with_capacity(invocations.len());
        self.words.clear();
        for invocation in invocations {
            let (first_word, first_block) = (self.words.len(), jobs.last().map_or(0, |job| job.blocks.end));
            let blocks = first_block..first_block.saturating_add(self.sizes[invocation.blocks]);
            if !blocks.is_empty() {
                let Code::Native(code) = &self.kernels[invocation.entry].0 else { return Err(malformed()) };
                self.push_arguments(invocation);
                jobs.push(Job { code, words: first_word..self.words.len(), blocks });
            }
        }
        Ok(jobs)
    }

    /// Takes as many invocations as one GPU launch serves, leaves its arguments in `words`, and returns its blocks.
    pub(super) fn next_grid(
        &mut self,
        remaining: &mut &[Invocation],
        table: Option<TableLayout>,
    ) -> Result<Option<u32>> {
        let (mut rows, mut total) = (0, 0);
        self.words.clear();
        while let Some((invocation, later)) = remaining.split_first() {
            let blocks = self.sizes[invocation.blocks];
            if blocks > MAX_BLOCKS {
                return Err(Error::invalid(format!("a kernel needs {blocks} blocks, more than a GPU can launch")));
            }
            if rows == table.map_or(1, |table| table.capacity) || total + blocks > MAX_BLOCKS {
                break;
            }
            *remaining = later;
            if blocks <= 0 {
                continue;
            }
            if let Some(table) = table {
                self.words.resize(rows * table.row_words, 0);
                self.words.push(total as u64 | (invocation.body as u64) << 32);
            }
            self.push_arguments(invocation);
            (rows, total) = (rows + 1, total + blocks);
        }
        if let Some(table) = table {
            self.words.resize(table.capacity * table.row_words, 0);
            self.words.chunks_mut(table.row_words).skip(rows).for_each(|unused| unused[0] = MAX_BLOCKS as u64);
        }
        Ok((rows > 0).then_some(total as u32))
    }

    /// Appends the invocation's addresses to `words`, then its sizes.
    fn push_arguments(&mut self, invocation: &Invocation) {
        let mut words = std::mem::take(&mut self.words);
        words.extend(invocation.pointers.iter().map(|&pointer| self.address(pointer)));
        words.extend(self.sizes.of(&invocation.sizes).map(|size| size as u64));
        self.words = words;
    }
}
