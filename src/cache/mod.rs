//! Loaded kernels, keyed by structure. Each is found in memory, or else on disk, or else compiled.

mod disk;
mod loaded;
mod progress;

use std::fmt::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, PoisonError};
use std::thread;

use primfuse_dialects::Entry;
use primfuse_dialects::plan::PlacedEntry;
use primfuse_runtime::Kernel;
use primfuse_runtime::saved::Code;

pub use self::disk::build_id;
use self::progress::Progress;
use crate::{Error, Result, catch_panic, stats};

/// LLVM recurses deeply on large kernels.
const WORKER_STACK_BYTES: usize = 64 << 20;

type Key = blake3::Hash;

/// The kernel of each entry. Those that must be compiled are compiled in parallel.
pub(crate) fn kernels(entries: &[PlacedEntry]) -> Result<Vec<Arc<Kernel>>> {
    in_parallel(entries, kernel)
}

/// The code of each entry, which is not loaded, and so may be for another machine.
pub(crate) fn code(entries: &[&PlacedEntry]) -> Result<Vec<Code>> {
    in_parallel(entries, |placed| {
        let key = key(placed);
        let (name, bytes) = match disk::read(&key) {
            Some(found) => {
                stats::CACHE_HITS.add(1);
                found
            }
            None => (placed.entry.name.to_string(), compile(placed, &key)?),
        };
        Ok(Code { name, bytes })
    })
}

fn in_parallel<E: Sync, T: Send + Sync>(entries: &[E], make: impl Fn(&E) -> Result<T> + Sync) -> Result<Vec<T>> {
    let results: Vec<OnceLock<Result<T>>> = entries.iter().map(|_| OnceLock::new()).collect();
    let (next, progress) = (AtomicUsize::new(0), Progress::new(entries.len()));
    let work = || {
        let claims = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for position in claims.take_while(|&position| position < entries.len()) {
            results[position].get_or_init(|| catch_panic(|| make(&entries[position])));
            progress.advance();
        }
    };
    // Threads of our own and not a pool, whose threads a forked process would wait for in vain.
    thread::scope(|scope| {
        let helpers = thread::available_parallelism().map_or(1, usize::from).min(entries.len()).saturating_sub(1);
        let spawn = || thread::Builder::new().stack_size(WORKER_STACK_BYTES).spawn_scoped(scope, work);
        // If no more threads can be had, this one does the rest.
        let _ = (0..helpers).try_for_each(|_| spawn().map(drop));
        work();
    });
    loaded::drop_idle();
    let unclaimed = || Err(Error::Internal("a kernel was left uncompiled".into()));
    results.into_iter().map(|result| result.into_inner().unwrap_or_else(unclaimed)).collect()
}

fn kernel(placed: &PlacedEntry) -> Result<Arc<Kernel>> {
    let key = key(placed);
    let cell = loaded::cell(key, placed.device);
    let mut slot = cell.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(kernel) = &*slot {
        stats::CACHE_HITS.add(1);
        return Ok(kernel.clone());
    }
    Ok(slot.insert(Arc::new(load(placed, &key)?)).clone())
}

fn load(placed: &PlacedEntry, key: &Key) -> Result<Kernel> {
    if let Some((name, code)) = disk::read(key) {
        let renamed = PlacedEntry { entry: Entry { name: name.into(), ..placed.entry.clone() }, ..placed.clone() };
        if let Ok(kernel) = Kernel::load(&renamed, &code) {
            stats::CACHE_HITS.add(1);
            return Ok(kernel);
        }
    }
    Ok(Kernel::load(placed, &compile(placed, key)?)?)
}

fn compile(placed: &PlacedEntry, key: &Key) -> Result<Vec<u8>> {
    let code = primfuse_codegen::compile(&placed.entry, &placed.target)?;
    stats::KERNELS_COMPILED.add(1);
    disk::write(key, &placed.entry.name, &code);
    Ok(code)
}

/// Covers all that generated code depends on. Options are already in the kernel's text; names and hints are left out.
pub(crate) fn key(PlacedEntry { entry, target, .. }: &PlacedEntry) -> Key {
    let mut text = format!("{target:?} {:?}\n", entry.table);
    for body in &entry.bodies {
        let mut body = body.clone();
        (body.name, body.param_names) = ("kernel".into(), Vec::new());
        body.sizes.symbols.iter_mut().for_each(|(_, hint)| *hint = 0);
        let _ = write!(text, "{body}");
    }
    blake3::Hasher::new().update(build_id().unwrap_or_default().as_bytes()).update(text.as_bytes()).finalize()
}
