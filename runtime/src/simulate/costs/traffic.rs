//! How the memory system serves one instruction of one warp.

use std::collections::BTreeMap;

use primfuse_dialects::plan::SlotId;
use rustc_hash::FxHashMap;

use crate::simulate::WARP;

pub(super) const SECTOR_BYTES: i64 = 32;
const BANKS: usize = 32;
const BANK_BYTES: usize = 4;
/// What a block reads beyond this has left its multiprocessor's cache by the time that it is read again.
const CACHE_BYTES: f64 = 131072.0;

/// A tensor, and whether it is written.
pub(super) type Stream = (SlotId, bool);

/// In bytes, for the whole grid.
#[derive(Default)]
pub(super) struct Totals {
    /// Each byte counts once for each block that touches it.
    pub used: f64,
    pub moved: f64,
}

/// The traffic of global memory. A block's reads are cached, and its writes go straight through.
#[derive(Default)]
pub(in crate::simulate) struct Traffic {
    /// For each block of the cluster, the bytes of each sector that it has touched.
    touched: FxHashMap<(usize, Stream, i64), u32>,
    /// What the cluster has read, counting the iterations that were left out.
    cached_bytes: f64,
    totals: BTreeMap<Stream, Totals>,
}

/// How many times something that happens once in the sample happens in all.
#[derive(Clone, Copy)]
pub(super) struct Weight {
    pub blocks: f64,
    pub iterations: f64,
}

impl Weight {
    pub(super) fn total(self) -> f64 {
        self.blocks * self.iterations
    }
}

impl Traffic {
    /// Notes an access of `bytes` bytes at each of the `addresses`, and returns how many sectors it touches.
    pub(super) fn request(
        &mut self,
        block: usize,
        stream: Stream,
        addresses: &[i64],
        bytes: usize,
        weight: Weight,
    ) -> usize {
        let bits = |address: i64| ((1u32 << bytes) - 1) << address.rem_euclid(SECTOR_BYTES);
        let mut parts = Vec::from_iter(addresses.iter().map(|&at| (at.div_euclid(SECTOR_BYTES), bits(at))));
        parts.sort_unstable();
        let (totals, is_write, mut sectors) = (self.totals.entry(stream).or_default(), stream.1, 0);
        for sector in parts.chunk_by(|a, b| a.0 == b.0) {
            let bits = sector.iter().fold(0, |all, part| all | part.1);
            let touched = self.touched.entry((block, stream, sector[0].0)).or_default();
            if is_write || *touched == 0 {
                totals.moved += SECTOR_BYTES as f64 * weight.total();
                self.cached_bytes += if is_write { 0.0 } else { SECTOR_BYTES as f64 * weight.iterations };
            }
            totals.used += f64::from((bits & !*touched).count_ones()) * weight.total();
            *touched |= bits;
            sectors += 1;
        }
        sectors
    }

    /// Empties the caches of a cluster of `blocks`, if it has read more than they hold.
    pub(super) fn evict(&mut self, blocks: usize) {
        if self.cached_bytes > CACHE_BYTES * blocks as f64 {
            self.end_cluster();
        }
    }

    pub(super) fn end_cluster(&mut self) {
        self.touched.clear();
        self.cached_bytes = 0.0;
    }

    pub(super) fn totals(&self) -> &BTreeMap<Stream, Totals> {
        &self.totals
    }
}

/// The cycles that shared memory takes for `bytes` at each thread's address, and the least that it could.
///
/// It serves the threads in groups that ask for at most one word from each bank. Those that want one word share it.
pub(super) fn shared_cycles(threads: &[usize], addresses: &[i64], bytes: usize) -> (usize, usize) {
    let group = WARP / bytes.div_ceil(BANK_BYTES);
    let words = threads.iter().zip(addresses).map(|(thread, &address)| (thread / group, address as usize / BANK_BYTES));
    let mut words: Vec<_> = words.map(|(group, word)| (group, word % BANKS, word)).collect();
    words.sort_unstable();
    words.dedup();
    let fullest_bank = |group: &[(usize, usize, usize)]| group.chunk_by(|a, b| a.1 == b.1).map(<[_]>::len).max();
    let cycles: Vec<usize> = words.chunk_by(|a, b| a.0 == b.0).filter_map(fullest_bank).collect();
    (cycles.iter().sum(), cycles.len())
}
