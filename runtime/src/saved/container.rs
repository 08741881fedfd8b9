//! The envelope of a `.pfx` file: a header, then the manifest, the code and the weights.

use std::ops::Range;

use memmap2::MmapMut;

use super::{FORMAT_VERSION, FileError, MAGIC};
use crate::{Error, Result};

const VERSION: Range<usize> = 8..16;
/// BLAKE3 of every byte after it.
const CHECKSUM: Range<usize> = 16..48;
const LENGTHS: Range<usize> = 48..72;
pub(super) const HEADER_BYTES: usize = LENGTHS.end;

/// Each section starts at a multiple of this, so that weights can be used where they lie.
pub(super) const ALIGNMENT: usize = 64;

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

    /// Writes the header of `file`, whose sections are in place.
    pub(super) fn seal(&self, file: &mut [u8]) {
        let lengths = [&self.manifest, &self.code, &self.weights].map(|section| (section.len() as u64).to_le_bytes());
        file[..MAGIC.len()].copy_from_slice(&MAGIC);
        file[VERSION].copy_from_slice(&self.version.to_le_bytes());
        file[LENGTHS].copy_from_slice(lengths.as_flattened());
        let checksum = checksum(file);
        file[CHECKSUM].copy_from_slice(checksum.as_bytes());
    }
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
    bytes.chunks(64 << 20).inspect(|_| primfuse_dialects::interrupt::poll())
}

/// Zeroed memory that starts on a page. Huge pages are not asked for: in a virtual machine, they made loading four
/// times slower.
pub(super) fn pages(bytes: usize) -> Result<MmapMut> {
    MmapMut::map_anon(bytes).map_err(|_| Error::OutOfMemory(bytes))
}
