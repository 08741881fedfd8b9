//! Generated code, kept between processes.
//!
//! A file holds a checksum, then the kernel's name, a newline and its code. It appears by renaming, so any number of
//! processes may share the folder. Whatever goes wrong here costs a recompilation and nothing else.

use std::ffi::{CStr, OsStr};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::SystemTime;
use std::{env, mem};

use super::Key;

/// Each of the 256 folders is bounded alone, so that a write looks at few files: 512 MiB in all.
const SHARD_BYTES: u64 = 2 << 20;

/// Tells this build of the compiler from others, by the size and age of the file that holds its code.
pub fn build_id() -> Option<&'static str> {
    static ID: LazyLock<Option<String>> = LazyLock::new(|| {
        let file =
            own_file().and_then(|path| path.metadata().ok()).or_else(|| env::current_exe().ok()?.metadata().ok())?;
        Some(format!("{}-{}-{}.{}", env!("CARGO_PKG_VERSION"), file.size(), file.mtime(), file.mtime_nsec()))
    });
    ID.as_deref()
}

/// The shared library or program that this function was loaded from.
fn own_file() -> Option<PathBuf> {
    // SAFETY: the struct holds only pointers, for which zero is valid; a successful call leaves a C string in it.
    let name = unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        let found = libc::dladdr(own_file as *const _, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| CStr::from_ptr(info.dli_fname))?
    };
    Some(OsStr::from_bytes(name.to_bytes()).into())
}

fn path(key: &Key) -> Option<PathBuf> {
    build_id()?;
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let root = variable("PRIMFUSE_CACHE_DIR").or_else(|| Some(user_cache()?.join("primfuse")))?;
    let hex = key.to_hex();
    Some(root.join("kernels").join(&hex[..2]).join(&hex[2..]))
}

fn checksum(key: &Key, contents: &[u8]) -> blake3::Hash {
    blake3::keyed_hash(key.as_bytes(), contents)
}

/// The name and the code that were written for `key`.
pub(super) fn read(key: &Key) -> Option<(String, Vec<u8>)> {
    let path = path(key)?;
    let bytes = fs::read(&path).ok()?;
    let (sum, contents) = bytes.split_at_checked(blake3::OUT_LEN)?;
    if checksum(key, contents) != *sum {
        return None;
    }
    // The age of a file is that of its last use.
    let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
    let newline = contents.iter().position(|&byte| byte == b'\n')?;
    Some((String::from_utf8(contents[..newline].into()).ok()?, contents[newline + 1..].into()))
}

pub(super) fn write(key: &Key, name: &str, code: &[u8]) {
    let Some(path) = path(key) else { return };
    let contents = [name.as_bytes(), b"\n", code].concat();
    let _ = store(&path, &[checksum(key, &contents).as_bytes(), &contents[..]].concat());
}

fn store(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let shard = path.parent().ok_or(io::ErrorKind::NotFound)?;
    // Private, since what is read from here is run.
    DirBuilder::new().recursive(true).mode(0o700).create(shard)?;
    evict(shard, SHARD_BYTES.saturating_sub(bytes.len() as u64))?;
    let mut file = tempfile::NamedTempFile::new_in(shard)?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

/// Removes the files that were used longest ago, until the rest take at most `budget` bytes.
fn evict(shard: &Path, budget: u64) -> io::Result<()> {
    let describe = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), entry.path()))
    };
    let mut files: Vec<_> = shard.read_dir()?.flatten().filter_map(describe).collect();
    files.sort_unstable();
    let mut kept = 0;
    for (_, bytes, path) in files.into_iter().rev() {
        kept += bytes;
        if kept > budget {
            // Another process may have been first.
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_shard_drops_what_was_used_longest_ago() {
        let shard = tempfile::tempdir().unwrap();
        let third = vec![0; SHARD_BYTES as usize / 3];
        for (name, age) in [("recent", 1), ("oldest", 30), ("old", 20), ("new", 0)] {
            let path = shard.path().join(name);
            store(&path, &third).unwrap();
            File::open(path).unwrap().set_modified(SystemTime::now() - std::time::Duration::from_secs(age)).unwrap();
        }
        let kept = ["new", "recent", "old", "oldest"].map(|name| shard.path().join(name).exists());
        assert_eq!(kept, [true, true, true, false]);
    }
}
