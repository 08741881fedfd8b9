//! Parallel regions on rayon's threads.
//!
//! A model's regions take tens of microseconds, which is about what waking a thread does. So the task that helps with
//! one stays, and watches for the next. The caller never waits for a helper that has not joined.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

/// How long a helper waits for another region.
const PATIENCE: Duration = Duration::from_micros(200);
/// After this long a helper gives its thread back, so that the pool's other tasks are not starved.
const SHIFT: Duration = Duration::from_millis(10);
/// Then a waiting thread offers its core, which the one that it waits for may need.
const SPINS: u32 = 256;

type Work<'a> = &'a (dyn Fn() + Sync);

thread_local! {
    /// The crew that this thread leads. A region takes it out, so one inside it gets another.
    static CREW: Cell<Option<Arc<Crew>>> = const { Cell::new(None) };
}

struct Crew {
    leader: ThreadId,
    /// The tasks that are queued or running.
    helpers: AtomicUsize,
    /// How many more helpers the open region takes.
    seats: AtomicUsize,
    /// Points to the [`Work`] of that region.
    work: AtomicPtr<()>,
    /// How many of those that took a seat are done.
    done: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// Calls `work` on this thread, and on up to `workers - 1` of rayon's current pool.
pub(crate) fn parallel(workers: usize, work: Work) {
    let crew = CREW.try_with(Cell::take).ok().flatten().unwrap_or_else(Crew::new);
    crew.lead(workers.saturating_sub(1), work);
    // A thread that is ending keeps none.
    _ = CREW.try_with(|kept| kept.set(Some(crew)));
}

impl Crew {
    fn new() -> Arc<Self> {
        let [helpers, seats, done] = Default::default();
        let (work, panic) = Default::default();
        Arc::new(Self { leader: thread::current().id(), helpers, seats, work, done, panic })
    }

    fn lead(self: &Arc<Self>, seats: usize, work: Work) {
        // Before the seats open, since nothing may unwind from then until all helpers are done.
        for _ in self.helpers.load(Ordering::Relaxed)..seats {
            self.helpers.fetch_add(1, Ordering::Relaxed);
            let crew = Arc::clone(self);
            rayon::spawn(move || crew.help());
        }
        self.work.store((&raw const work).cast_mut().cast(), Ordering::Relaxed);
        self.done.store(0, Ordering::Relaxed);
        self.seats.store(seats, Ordering::Release);
        self.run(work);
        let taken = seats - self.seats.swap(0, Ordering::Relaxed);
        while !spin_until(|| self.done.load(Ordering::Acquire) == taken) {}
        let panic = self.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }

    fn help(&self) {
        let take_seat = || self.seats.fetch_update(Ordering::Acquire, Ordering::Relaxed, |s| s.checked_sub(1)).is_ok();
        let start = Instant::now();
        let mut busy = start;
        // In a busy pool the leader comes to its own tasks.
        let has_leader = thread::current().id() != self.leader;
        while has_leader && busy.elapsed() < PATIENCE && busy - start < SHIFT {
            if spin_until(take_seat) {
                // SAFETY: the leader stays in the region that this seat is of until `done` counts it.
                self.run(unsafe { *self.work.load(Ordering::Relaxed).cast::<Work>() });
                self.done.fetch_add(1, Ordering::Release);
                busy = Instant::now();
            }
        }
        self.helpers.fetch_sub(1, Ordering::Relaxed);
    }

    fn run(&self, work: Work) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(work)) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }
}

/// Whether `holds` did within a few microseconds.
fn spin_until(holds: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if holds() {
            return true;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
    false
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use pretty_assertions::assert_eq;
    use rayon::prelude::*;

    use super::*;

    fn pool(threads: usize) -> rayon::ThreadPool {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap()
    }

    /// Each item is claimed and then written, so a region that ends too early leaves some out.
    fn sum_in_a_region(workers: usize, items: usize) -> usize {
        let [next, sum] = <[AtomicUsize; 2]>::default();
        parallel(workers, &|| {
            let claims = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            sum.fetch_add(claims.take_while(|&item| item < items).sum(), Ordering::Relaxed);
        });
        sum.into_inner()
    }

    #[test]
    fn a_region_ends_when_all_its_work_has() {
        pool(4).install(|| (0..20_000).for_each(|at| assert_eq!(sum_in_a_region(1 + at % 4, 100), 4950)));
    }

    #[test]
    fn every_thread_of_a_pool_can_lead_at_once() {
        let sums: Vec<_> = pool(3).install(|| (0..3000).into_par_iter().map(|_| sum_in_a_region(3, 100)).collect());
        assert_eq!(sums, [4950; 3000]);
    }

    #[test]
    fn the_leader_works_alone_while_the_pool_is_busy() {
        let (pool, both) = (pool(2), Barrier::new(2));
        let sums = pool.broadcast(|thread| {
            let sum = (thread.index() == 0).then(|| sum_in_a_region(2, 100));
            both.wait();
            sum
        });
        assert_eq!(sums, [Some(4950), None]);
    }

    #[test]
    fn a_region_may_hold_another() {
        pool(3).install(|| (0..200).for_each(|_| parallel(3, &|| assert_eq!(sum_in_a_region(3, 100), 4950))));
    }

    #[test]
    fn a_helper_joins_and_its_panic_reaches_the_leader() {
        pool(2).install(|| {
            let leader = thread::current().id();
            let work = || if thread::current().id() == leader { thread::sleep(PATIENCE) } else { panic!("helper") };
            let panic = (0..10_000).find_map(|_| catch_unwind(|| parallel(2, &work)).err());
            assert_eq!(panic.unwrap().downcast_ref(), Some(&"helper"));
            assert_eq!(sum_in_a_region(2, 100), 4950);
        });
    }
}
