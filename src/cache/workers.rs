//! Generating kernels on other threads, while the caller's only waits, and so can be interrupted.
//!
//! LLVM cannot be stopped half-way. After an interruption each worker finishes the kernel that it has, for the caches.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;

use primfuse_dialects::interrupt;
use primfuse_dialects::plan::PlacedEntry;

use super::progress::Progress;
use crate::fork::{delaying_forks, delaying_forks_at_exit};
use crate::{Error, Result, catch_panic};

/// LLVM recurses deeply on large kernels.
const STACK_BYTES: usize = 64 << 20;

struct Batch<T> {
    entries: Vec<PlacedEntry>,
    make: fn(&PlacedEntry) -> Result<T>,
    next: AtomicUsize,
}

impl<T> Batch<T> {
    fn work(&self, results: &Sender<(usize, Result<T>)>) {
        let make_next = || {
            let position = self.next.fetch_add(1, Ordering::Relaxed);
            self.entries.get(position).map(|entry| (position, catch_panic(|| (self.make)(entry))))
        };
        while delaying_forks(make_next).is_some_and(|result| results.send(result).is_ok()) {}
    }
}

/// Leaves no entry of the batch to be claimed, however the wait ends.
struct Close<'b, T>(&'b Batch<T>);

impl<T> Drop for Close<'_, T> {
    fn drop(&mut self) {
        self.0.next.store(self.0.entries.len(), Ordering::Relaxed);
    }
}

/// What `make` gives for each entry.
pub(super) fn in_parallel<T: Send + 'static>(
    entries: Vec<PlacedEntry>,
    make: fn(&PlacedEntry) -> Result<T>,
) -> Result<Vec<T>> {
    let (count, (sender, receiver)) = (entries.len(), mpsc::channel());
    let batch = Arc::new(Batch { entries, make, next: AtomicUsize::new(0) });
    let _close = Close(&batch);
    // Threads of our own and not a pool, whose threads a forked process would wait for in vain.
    let spawn = |_| {
        let (batch, sender) = (batch.clone(), sender.clone());
        thread::Builder::new()
            .stack_size(STACK_BYTES)
            .spawn(move || delaying_forks_at_exit(|| batch.work(&sender)))
            .ok()
    };
    if (0..thread::available_parallelism().map_or(1, usize::from).min(count)).map_while(spawn).count() == 0 {
        batch.work(&sender);
    }
    drop(sender);

    let (mut results, mut progress) = (Vec::from_iter((0..count).map(|_| None)), Progress::new(count));
    loop {
        match receiver.recv_timeout(interrupt::PERIOD) {
            Ok((position, result)) => {
                results[position] = Some(result);
                progress.advance();
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
        interrupt::poll();
    }
    let unclaimed = || Err(Error::Internal("a kernel was left uncompiled".into()));
    results.into_iter().map(|result| result.unwrap_or_else(unclaimed)).collect()
}
