//! Loaded kernels, keyed by structure. Each is found in memory, or else on disk, or else compiled.
//!
//! The code on disk has no source lines. It gets those of the entry that asks for it, so they are never stale.

mod disk;
mod loaded;
mod progress;
#[cfg(test)]
mod tests;
mod workers;

use std::fmt::Write;
use std::sync::{Arc, PoisonError};

use primfuse_codegen::{Format, compile_numbered, emit, quoted_locations, resolve_lines};
use primfuse_dialects::plan::PlacedEntry;
use primfuse_dialects::{Block, Entry, Location, Plan};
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

/// The code of each entry, which is not loaded, and so may be for another machine. It names no folder of this one.
pub(crate) fn code(entries: &[&PlacedEntry]) -> Result<Vec<Code>> {
    in_parallel(entries.iter().map(|&placed| without_folders(placed)).collect(), |placed| {
        let key = disk_key(placed, &key(placed));
        let (name, bytes) = match read(placed, &key) {
            Some(found) => {
                stats::CACHE_HITS.add(1);
                found
            }
            None => (placed.entry.name.to_string(), compile(placed, &key)?),
        };
        Ok(Code { name, bytes })
    })
}

/// One kernel as the disk has it: its key, its name and its code.
pub type KeptKernel = ([u8; blake3::OUT_LEN], String, Vec<u8>);

/// What the disk has of a plan's kernels, for [`keep_kernels`] to put on another.
pub fn kept_kernels(plan: &Plan) -> Vec<KeptKernel> {
    let keys = plan.entries.iter().map(|placed| disk_key(placed, &key(placed)));
    keys.filter_map(|key| disk::read(&key).map(|(name, code)| (key.into(), name, code))).collect()
}

/// Their keys hold their build and their target, so those of another are never found.
pub fn keep_kernels(kernels: &[KeptKernel]) {
    let missing = kernels.iter().filter(|(key, ..)| disk::read(&(*key).into()).is_none());
    missing.for_each(|(key, name, code)| disk::write(&(*key).into(), name, code));
}

fn without_folders(placed: &PlacedEntry) -> PlacedEntry {
    fn strip(location: &mut Location) {
        location.file = location.file.as_deref().and_then(|file| file.rsplit('/').next()).map(Arc::from);
    }
    fn strip_block(block: &mut Block) {
        for op in &mut block.ops {
            strip(&mut op.location);
            op.regions.iter_mut().for_each(strip_block);
        }
    }
    let mut placed = placed.clone();
    for body in &mut placed.entry.bodies {
        strip(&mut body.location);
        strip_block(&mut body.body);
    }
    placed
}

/// The MLIR of each entry. It is not kept, but is built on the workers too, where MLIR's locks are safe from forks.
pub(crate) fn mlir(entries: &[PlacedEntry]) -> Result<Vec<String>> {
    workers::in_parallel(entries.to_vec(), |placed| Ok(emit(&placed.entry, &placed.target, Format::Mlir)?))
}

fn in_parallel<T: Send + 'static>(entries: Vec<PlacedEntry>, make: fn(&PlacedEntry) -> Result<T>) -> Result<Vec<T>> {
    let results = workers::in_parallel(entries, make);
    delaying_forks(loaded::drop_idle);
    results
}

fn kernel(placed: &PlacedEntry) -> Result<Arc<Kernel>> {
    let key = key(placed);
    let cell = loaded::cell(key, placed.device);
    let mut loaded = cell.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(kernel) = &*loaded {
        stats::CACHE_HITS.add(1);
        return Ok(kernel.clone());
    }
    Ok(loaded.insert(Arc::new(load(placed, &disk_key(placed, &key))?)).clone())
}

fn load(placed: &PlacedEntry, key: &Key) -> Result<Kernel> {
    if let Some((name, code)) = read(placed, key) {
        let renamed = PlacedEntry { entry: Entry { name: name.into(), ..placed.entry.clone() }, ..placed.clone() };
        if let Ok(kernel) = Kernel::load(&renamed, &code) {
            stats::CACHE_HITS.add(1);
            return Ok(kernel);
        }
    }
    Ok(Kernel::load(placed, &compile(placed, key)?)?)
}

/// The name and the code that the disk has for an entry.
fn read(PlacedEntry { entry, target, .. }: &PlacedEntry, key: &Key) -> Option<(String, Vec<u8>)> {
    disk::read(key).map(|(name, code)| (name, resolve_lines(code, entry, target)))
}

fn compile(PlacedEntry { entry, target, .. }: &PlacedEntry, key: &Key) -> Result<Vec<u8>> {
    let code = compile_numbered(entry, target)?;
    stats::KERNELS_COMPILED.add(1);
    disk::write(key, &entry.name, &code);
    Ok(resolve_lines(code, entry, target))
}

/// Adds to `key` the lines that a GPU's assertions print, so that no process prints those of an older script.
fn disk_key(PlacedEntry { entry, target, .. }: &PlacedEntry, key: &Key) -> Key {
    let quoted: Vec<_> = quoted_locations(entry, target).iter().map(|at| (&at.file, at.line)).collect();
    blake3::keyed_hash(key.as_bytes(), format!("{quoted:?}").as_bytes())
}

/// Covers all that a kernel computes. Options are already in its text; names, locations and hints are left out.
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
