//! Marshalling a launch's arguments as [`Entry`](primfuse_dialects::Entry) lays them out.

use primfuse_dialects::TableLayout;
use smallvec::SmallVec;

use crate::cpu::{Job, NativeCode};
use crate::{Error, Result};

/// The most blocks in a grid. It is also the first block of a table's unused rows, which no block reaches.
const MAX_BLOCKS: i64 = i32::MAX as i64;

/// What one task of a launch runs.
pub(crate) struct Member {
    pub blocks: i64,
    /// A position in its entry's bodies.
    pub body: usize,
}

/// The values that one call gives to tasks of type `T`.
pub(crate) trait Arguments<T> {
    fn member(&self, task: &T) -> Member;

    /// Appends the task's addresses, then its sizes.
    fn push(&self, task: &T, words: &mut Vec<u64>);
}

/// The jobs of one parallel region on the CPU, whose arguments this leaves in `words`.
pub(crate) fn jobs<'c, T>(
    arguments: &impl Arguments<T>,
    tasks: &[T],
    words: &mut Vec<u64>,
    code: impl Fn(&T) -> Result<&'c NativeCode>,
) -> Result<SmallVec<[Job<'c>; 2]>> {
    let mut jobs = SmallVec::<[Job; 2]>::with_capacity(tasks.len());
    words.clear();
    for task in tasks {
        let (first_word, first_block) = (words.len(), jobs.last().map_or(0, |job| job.blocks.end));
        let blocks = first_block..first_block.saturating_add(arguments.member(task).blocks);
        if !blocks.is_empty() {
            arguments.push(task, words);
            jobs.push(Job { code: code(task)?, words: first_word..words.len(), blocks });
        }
    }
    Ok(jobs)
}

/// Takes as many tasks as one GPU launch serves, leaves its arguments in `words`, and returns its blocks.
pub(crate) fn next_grid<T>(
    arguments: &impl Arguments<T>,
    remaining: &mut &[T],
    table: Option<TableLayout>,
    words: &mut Vec<u64>,
) -> Result<Option<u32>> {
    let (mut rows, mut total) = (0, 0);
    words.clear();
    while let Some((task, later)) = remaining.split_first() {
        let Member { blocks, body } = arguments.member(task);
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
            words.resize(rows * table.row_words, 0);
            words.push(total as u64 | (body as u64) << 32);
        }
        arguments.push(task, words);
        (rows, total) = (rows + 1, total + blocks);
    }
    if let Some(table) = table {
        words.resize(table.capacity * table.row_words, 0);
        words.chunks_mut(table.row_words).skip(rows).for_each(|unused| unused[0] = MAX_BLOCKS as u64);
    }
    Ok((rows > 0).then_some(total as u32))
}
