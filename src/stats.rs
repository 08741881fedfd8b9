//! Counts of what this process has compiled and run.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::fork::delaying_forks;

/// Counts since the process began, or since [`reset_stats`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Kernels that went through code generation.
    pub kernels_compiled: u64,
    /// Launches on a GPU, and parallel regions on the CPU.
    pub kernels_launched: u64,
    /// Kernels that a program needed and found in memory or on disk.
    pub cache_hits: u64,
    /// How often the host ran each opaque op.
    pub fallback_ops: BTreeMap<String, u64>,
}

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Ordering::Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

pub(crate) static KERNELS_COMPILED: Counter = Counter::new();
pub(crate) static KERNELS_LAUNCHED: Counter = Counter::new();
pub(crate) static CACHE_HITS: Counter = Counter::new();

fn op_counters() -> MutexGuard<'static, BTreeMap<String, Arc<Counter>>> {
    static COUNTERS: Mutex<BTreeMap<String, Arc<Counter>>> = Mutex::new(BTreeMap::new());
    COUNTERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The counter of the opaque op that users know by this name.
pub(crate) fn op_counter(name: &str) -> Arc<Counter> {
    delaying_forks(|| op_counters().entry(name.into()).or_default().clone())
}

/// The namespace of the calls in which the host only chooses among, or repeats, programs that are compiled too.
const BODIES_NAMESPACE: &str = "compiled.";

/// Whether the call of this name leaves no computing to the host.
pub fn runs_bodies(name: &str) -> bool {
    name.starts_with(BODIES_NAMESPACE)
}

/// Whether the op of this name is a product, a convolution or attention, which belong to a library by design.
pub fn is_library_work(name: &str) -> bool {
    let is_product = |word| matches!(word, "mm" | "bmm" | "addmm" | "addbmm" | "baddbmm");
    name.split(['.', '_']).any(is_product) || name.contains("convolution") || name.contains("attention")
}

/// An opaque op's name as users know it. The namespace `python` only marks how PyTorch's host makes the call.
pub fn op_label(name: &str) -> &str {
    let name = name.strip_prefix("python.").or(name.strip_prefix(BODIES_NAMESPACE)).unwrap_or(name);
    name.strip_suffix(".default").unwrap_or(name)
}

/// Counts an opaque op that a host ran for the interpreter. A [`Variant`](crate::Variant) counts its own.
pub fn count_opaque_call(name: &str) {
    if !runs_bodies(name) {
        op_counter(op_label(name)).add(1);
    }
}

/// Counts the launches of a saved program, which runs without this crate.
pub fn count_launches(launches: usize) {
    KERNELS_LAUNCHED.add(launches);
}

/// The counts so far.
pub fn stats() -> Stats {
    let counters = op_counters();
    let calls = counters.iter().map(|(name, counter)| (name.clone(), counter.get()));
    Stats {
        kernels_compiled: KERNELS_COMPILED.get(),
        kernels_launched: KERNELS_LAUNCHED.get(),
        cache_hits: CACHE_HITS.get(),
        fallback_ops: calls.filter(|&(_, count)| count > 0).collect(),
    }
}

/// Sets every count to zero. Compiled kernels stay cached.
pub fn reset_stats() {
    let counters = op_counters();
    for counter in counters.values().map(Arc::as_ref).chain([&KERNELS_COMPILED, &KERNELS_LAUNCHED, &CACHE_HITS]) {
        counter.0.store(0, Ordering::Relaxed);
    }
}
