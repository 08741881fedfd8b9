//! Loaded kernels, keyed by structure. Each is found in memory, or else on disk, or else compiled.

mod disk;
mod loaded;
mod progress;
mod workers;

use std::fmt::Write;
use std::sync::{Arc, PoisonError};

use primfuse_dialects::Entry;
use primfuse_dialects::plan::PlacedEntry;
use primfuse_runtime::Kernel;
use primfuse_runtime::saved::Code;

pub use self::disk::build_id;
use crate::fork::delaying_forks;
use crate::{Result, stats};

type Key = blake3::Hash;

/// The kernel of each entry. Those that must be compiled are compiled in parallel.
pub(crate) fn kernels(entries: &[PlacedEntry]) -> Result<Vec<Arc<Kernel>>> {
    in_parallel(entries.to_vec(), kernel)
}

/// The code of each entry, which is not loaded, and so may be for another machine.
pub(crate) fn code(entries: &[&PlacedEntry]) -> Result<Vec<Code>> {
    in_parallel(entries.iter().copied().cloned().collect(), |placed| {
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

fn in_parallel<T: Send + 'static>(entries: Vec<PlacedEntry>, make: fn(&PlacedEntry) -> Result<T>) -> Result<Vec<T>> {
    let results = workers::in_parallel(entries, make);
    delaying_forks(loaded::drop_idle);
    results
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
