//! Staying usable in a process that is forked while other threads compile.
//!
//! The child has none of those threads, so a lock that one of them held would stay locked. Locks of the whole process,
//! LLVM's among them, are therefore taken inside [`delaying_forks`]. A program's own is held too long for a fork to
//! wait, and so is a [`Turn`], which a child finds free.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Once, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;
use std::{process, thread};

use primfuse_dialects::interrupt;

use crate::{Result, catch_panic};

/// Shared by the work that delays forks, and held alone by a thread that forks.
static GATE: RwLock<()> = RwLock::new(());

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
    static FORKING: RefCell<Option<RwLockWriteGuard<'static, ()>>> = const { RefCell::new(None) };
}

/// From now on, `fork` waits until the child can compile: at most for the kernels that are being generated.
pub fn prepare_for_forks() {
    extern "C" fn before() {
        // A library may start a program of its own from inside, as NVIDIA's driver does.
        if !IS_INSIDE.get() {
            let _ = FORKING.try_with(|held| held.replace(Some(GATE.write().unwrap_or_else(PoisonError::into_inner))));
        }
    }
    extern "C" fn after() {
        let _ = FORKING.try_with(RefCell::take);
    }
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // Its first use installs a hook, under a lock.
        let _: Result<()> = catch_panic(|| Ok(()));
        // SAFETY: the handlers take no arguments, and do not unwind.
        unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
    });
}

/// Waits for the kernels that an interrupted compilation has left to finish. Exiting would destroy LLVM's globals under
/// them.
pub fn wait_for_workers() {
    drop(GATE.write());
}

/// Runs `work`, during which no fork happens. It must not wait for a thread that may fork, as for Python's GIL.
pub(crate) fn delaying_forks<T>(work: impl FnOnce() -> T) -> T {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            IS_INSIDE.set(false);
        }
    }
    if IS_INSIDE.replace(true) {
        return work();
    }
    let _inside = (GATE.read().unwrap_or_else(PoisonError::into_inner), Leave);
    interrupt::unwatched(work)
}

/// Runs `work` as the whole life of this thread, and then delays forks until the thread has ended: the destructors of
/// MLIR's thread-local caches lock their contexts.
pub(crate) fn delaying_forks_at_exit(work: impl FnOnce()) {
    thread_local! {
        static EXITING: Cell<Option<RwLockReadGuard<'static, ()>>> = const { Cell::new(None) };
    }
    // What a thread uses first is destroyed last.
    EXITING.take();
    work();
    EXITING.set(Some(GATE.read().unwrap_or_else(PoisonError::into_inner)));
}

/// A lock for long work. It holds the id of the process whose thread has it, or zero.
#[derive(Default)]
pub(crate) struct Turn(AtomicU32);

impl Turn {
    /// Runs `work` once no other thread of this process does. The wait can be interrupted.
    pub fn take<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Release<'t>(&'t AtomicU32);
        impl Drop for Release<'_> {
            fn drop(&mut self) {
                self.0.store(0, Ordering::Release);
            }
        }
        while self.0.swap(process::id(), Ordering::Acquire) == process::id() {
            thread::sleep(Duration::from_millis(1));
            interrupt::poll();
        }
        let _release = Release(&self.0);
        work()
    }
}
