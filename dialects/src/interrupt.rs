//! Stopping a long compilation from outside, as on Ctrl-C.
//!
//! Work calls [`checkpoint`] as it goes, and now and then that asks whoever is [`watching`] the thread. Stopping
//! unwinds the stack, so no pass has an error to pass on, and none can take it for a failure to compile.

use std::any::Any;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};

/// The time between two questions to the watcher, which may have to wait for a lock to answer.
pub const PERIOD: Duration = Duration::from_millis(50);
const CHECKPOINTS_A_CLOCK_READING: u32 = 32;

/// Why work was stopped, in the watcher's own terms. It is the payload of the unwinding.
pub struct Interruption(pub Box<dyn Any + Send>);

/// Says whether the work on this thread may go on.
pub type Watcher = fn() -> Result<(), Interruption>;

thread_local! {
    /// The watcher, and when it was last asked.
    static WATCH: Cell<Option<(Watcher, Instant)>> = const { Cell::new(None) };
    static CHECKPOINTS: Cell<u32> = const { Cell::new(0) };
}

/// Runs `work` until it ends or `watcher` stops it.
pub fn watching<T>(watcher: Watcher, work: impl FnOnce() -> T) -> Result<T, Interruption> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| with_watch(Some((watcher, Instant::now())), work)));
    outcome.map_err(|payload| *payload.downcast().unwrap_or_else(|other| panic::resume_unwind(other)))
}

/// Runs `work` without asking the watcher, as while it holds a lock that the watcher may need.
pub fn unwatched<T>(work: impl FnOnce() -> T) -> T {
    with_watch(None, work)
}

fn with_watch<T>(watch: Option<(Watcher, Instant)>, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<(Watcher, Instant)>);
    impl Drop for Restore {
        fn drop(&mut self) {
            WATCH.set(self.0);
        }
    }
    let _restore = Restore(WATCH.replace(watch));
    work()
}

/// A place to stop, cheap enough for any loop.
#[inline]
pub fn checkpoint() {
    if CHECKPOINTS.replace(CHECKPOINTS.get().wrapping_add(1)).is_multiple_of(CHECKPOINTS_A_CLOCK_READING) {
        poll();
    }
}

/// A place to stop, for a loop whose trips are long.
pub fn poll() {
    if let Some((watcher, asked)) = WATCH.get()
        && asked.elapsed() >= PERIOD
    {
        unwatched(watcher).unwrap_or_else(|interruption| stop(interruption));
        WATCH.set(Some((watcher, Instant::now())));
    }
}

/// Unwinds to the innermost [`watching`].
pub fn stop(interruption: Interruption) -> ! {
    panic::resume_unwind(Box::new(interruption))
}
