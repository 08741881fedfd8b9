//! How the threads of a parallel region share out its blocks.
//!
//! Each has a share of its own, at the same place in every region, so what one kernel wrote is in the cache of the core
//! that reads it in the next. A thread that is done helps with the others' shares.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};

/// More claims balance uneven blocks and busy cores better; fewer cost less.
const CLAIMS_PER_SHARE: i64 = 8;

thread_local! {
    /// The share that this thread had last. The first is for the thread that starts a region, as it is in OpenMP.
    static HOME: Cell<usize> = const { Cell::new(1) };
}

/// On cache lines of its own, so that a claim disturbs no other thread.
#[repr(align(128))]
struct Share {
    next: AtomicI64,
    end: i64,
    has_owner: AtomicBool,
}

pub(super) struct Shares {
    shares: Vec<Share>,
    claim: i64,
}

impl Shares {
    /// `0..blocks` in a share for each of `workers`. The calling thread gets the first.
    pub fn new(blocks: i64, workers: i64) -> Self {
        HOME.set(0);
        let start = |share: i64| blocks / workers * share + share.min(blocks % workers);
        let share = |share: i64| Share { next: start(share).into(), end: start(share + 1), has_owner: false.into() };
        Self { shares: (0..workers).map(share).collect(), claim: (blocks / (workers * CLAIMS_PER_SHARE)).max(1) }
    }

    /// The blocks for this thread to run. Each goes to one thread, however many ask.
    pub fn claims(&self) -> impl Iterator<Item = Range<i64>> {
        let count = self.shares.len();
        let from = move |first: usize| (first..first + count).map(move |share| share % count);
        let home = from(HOME.get()).find(|&share| !self.shares[share].has_owner.swap(true, Ordering::Relaxed));
        HOME.set(home.unwrap_or(0));
        from(HOME.get()).flat_map(move |share| std::iter::from_fn(move || self.claim_from(&self.shares[share])))
    }

    fn claim_from(&self, share: &Share) -> Option<Range<i64>> {
        // Every thread passes every share, and a load leaves a finished one in all their caches.
        let left = Some(share.end - share.next.load(Ordering::Relaxed)).filter(|&left| left > 0)?;
        // The last claims are small, so that the threads end together.
        let claim = (left / 4).clamp(1, self.claim);
        let start = share.next.fetch_add(claim, Ordering::Relaxed);
        (start < share.end).then(|| start..share.end.min(start + claim))
    }
}

#[cfg(test)]
mod tests {
    use pretty_assertions::assert_eq;

    use super::*;

    #[test]
    fn each_block_is_claimed_once_by_any_number_of_threads() {
        for (blocks, workers, threads) in [(2, 2, 1), (7, 3, 3), (1000, 7, 2), (100_003, 4, 6)] {
            let shares = Shares::new(blocks, workers);
            let mut claimed: Vec<i64> = std::thread::scope(|scope| {
                let run = || shares.claims().flatten().collect::<Vec<_>>();
                let threads: Vec<_> = (0..threads).map(|_| scope.spawn(run)).collect();
                threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
            });
            claimed.sort_unstable();
            assert_eq!(claimed, Vec::from_iter(0..blocks));
        }
    }

    #[test]
    fn a_thread_comes_back_to_its_share() {
        let first_block = |shares: &Shares| shares.claims().next().unwrap().start;
        let [earlier, later] = [Shares::new(300, 3), Shares::new(30, 3)];
        let on_another_thread = |regions: &[&Shares]| {
            std::thread::scope(|scope| scope.spawn(|| Vec::from_iter(regions.iter().copied().map(first_block))).join())
        };
        assert_eq!(on_another_thread(&[&earlier]).unwrap(), [100]);
        assert_eq!(on_another_thread(&[&earlier, &later]).unwrap(), [200, 20]);
        assert_eq!(first_block(&later), 0);
    }
}
