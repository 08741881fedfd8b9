//! The envelope of a `.pfx` file: a header, then the manifest, the code and the weights.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use memmap2::{Mmap, MmapMut};

use super::{FORMAT_VERSION, FileError, MAGIC};
use crate::{Error, Result};

const VERSION: Range<usize> = 8..16;
/// BLAKE3 of every byte after it.
const CHECKSUM: Range<usize> = 16..48;
const LENGTHS: Range<usize> = 48..72;
pub(super) const HEADER_BYTES: usize = LENGTHS.end;

/// Each section starts at a multiple of this, so that weights can be used where they lie.
pub(super) const ALIGNMENT: usize = 64;

const PIECE_BYTES: usize = 64 << 20;

/// Where the parts of a file lie.
pub(super) struct Sections {
    /// That of the format. Only the manifest differs between versions.
    pub version: u64,
    pub manifest: Range<usize>,
    pub code: Range<usize>,
    pub weights: Range<usize>,
}

impl Sections {
    pub(super) fn with_lengths(lengths: [usize; 3]) -> Self {
        let mut end = HEADER_BYTES;
        let [manifest, code, weights] = lengths.map(|length| {
            let start = end.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
            end = start.saturating_add(length);
            start..end
        });
        Self { version: FORMAT_VERSION, manifest, code, weights }
    }

    /// Reads the `header` of a file of `length` bytes: its first [`HEADER_BYTES`], or all of a shorter one.
    pub(super) fn read(header: &[u8], length: usize) -> Result<Self, FileError> {
        if length == 0 || !header.iter().zip(MAGIC).all(|(&byte, expected)| byte == expected) {
            return Err(FileError::NotPfx);
        }
        let word = |start: usize| match header.get(start..).and_then(<[u8]>::first_chunk) {
            Some(&bytes) => Ok(u64::from_le_bytes(bytes)),
            None => Err(FileError::Truncated { expected: HEADER_BYTES, found: length }),
        };
        let version = match word(VERSION.start)? {
            version @ 1..=FORMAT_VERSION => version,
            0 => return Err(FileError::malformed("its format version is 0")),
            version => return Err(FileError::Newer { version }),
        };
        let [manifest, code, weights] = [0, 8, 16].map(|at| word(LENGTHS.start + at).map(|length| length as usize));
        let sections = Self { version, ..Self::with_lengths([manifest?, code?, weights?]) };
        match sections.weights.end {
            expected if expected > length => Err(FileError::Truncated { expected, found: length }),
            expected if expected < length => Err(FileError::malformed(format!("it goes on after byte {expected}"))),
            _ => Ok(sections),
        }
    }

    /// Writes a file with these sections to `sink`. `weights` hands over the bytes of the last.
    pub(super) fn write(
        &self,
        sink: &mut dyn Sink,
        [manifest, code]: [&[u8]; 2],
        weights: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        sink.put(&[&MAGIC[..], &self.version.to_le_bytes(), &[0; blake3::OUT_LEN]].concat())?;
        let mut hasher = blake3::Hasher::new();
        let mut put = |bytes: &[u8]| {
            hasher.update(bytes);
            sink.put(bytes)
        };
        let lengths = [&self.manifest, &self.code, &self.weights].map(|section| (section.len() as u64).to_le_bytes());
        let gap = |end: usize| &[0; ALIGNMENT][..end.next_multiple_of(ALIGNMENT) - end];
        let parts =
            [lengths.as_flattened(), gap(HEADER_BYTES), manifest, gap(self.manifest.end), code, gap(self.code.end)];
        parts.into_iter().try_for_each(&mut put)?;
        weights(&mut put)?;
        sink.amend(CHECKSUM.start, hasher.finalize().as_bytes())
    }
}

/// Where a file's bytes go.
pub(super) trait Sink {
    fn put(&mut self, bytes: &[u8]) -> Result<()>;

    /// Overwrites some that were put before.
    fn amend(&mut self, start: usize, bytes: &[u8]) -> Result<()>;
}

/// Memory with room for the whole file, and how much of it is used.
impl Sink for (&mut [u8], usize) {
    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.1 += bytes.len();
        self.amend(self.1 - bytes.len(), bytes)
    }

    fn amend(&mut self, start: usize, bytes: &[u8]) -> Result<()> {
        self.0[start..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}

/// A file that will take the place of `path`.
struct Replacement<'f> {
    file: &'f File,
    path: &'f Path,
    unsynced: usize,
}

impl Sink for Replacement<'_> {
    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| cannot_write(self.path, error))?;
        self.unsynced += bytes.len();
        // A single wait for all of a large file could not be interrupted.
        if self.unsynced >= PIECE_BYTES {
            self.unsynced = 0;
            self.file.sync_all().map_err(|error| cannot_write(self.path, error))?;
        }
        Ok(())
    }

    fn amend(&mut self, start: usize, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, start as u64).map_err(|error| cannot_write(self.path, error))
    }
}

/// Leaves at `path` either what was there before, or all that `write` gives.
pub(super) fn replace(path: &Path, write: impl FnOnce(&mut dyn Sink) -> Result<()>) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // The umask narrows these permissions, as it does for any new file.
    let file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    let file = file.map_err(|error| cannot_write(path, error))?;
    write(&mut Replacement { file: file.as_file(), path, unsynced: 0 })?;
    let kept = file.as_file().sync_all().and_then(|()| Ok(file.persist(path)?));
    kept.map(drop).map_err(|error| cannot_write(path, error))
}

fn cannot_write(path: &Path, error: io::Error) -> Error {
    FileError::Io(format!("cannot write {}: {error}", path.display())).into()
}

/// Checks a file whose [`Sections`] have been read.
pub(super) fn verify_checksum(file: &[u8]) -> Result<(), FileError> {
    if checksum(file) == file[CHECKSUM] { Ok(()) } else { Err(FileError::Checksum) }
}

fn checksum(file: &[u8]) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    pieces(&file[CHECKSUM.end..]).for_each(|piece| _ = hasher.update(piece));
    hasher.finalize()
}

/// `bytes` in pieces, between which the work on a large file can be interrupted.
pub(super) fn pieces(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.chunks(PIECE_BYTES).inspect(|_| primfuse_dialects::interrupt::poll())
}

/// Memory that starts on a page, and holds what `fill` writes.
pub(super) fn filled(bytes: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Mmap> {
    let mut memory = pages(bytes)?;
    fill(&mut memory)?;
    memory.make_read_only().map_err(|_| Error::OutOfMemory(bytes))
}

/// Zeroed memory that starts on a page. Huge pages are not asked for: in a virtual machine, they made loading four
/// times slower.
pub(super) fn pages(bytes: usize) -> Result<MmapMut> {
    MmapMut::map_anon(bytes).map_err(|_| Error::OutOfMemory(bytes))
}
