//! Saved programs: `.pfx` files, which hold a model's plan, machine code and weights.
//!
//! ```no_run
//! use primfuse_runtime::Device;
//! use primfuse_runtime::saved::{HostSlice, SavedProgram};
//!
//! let saved = SavedProgram::open("model.pfx")?;
//! // SAFETY: the file comes from our own export.
//! let program = unsafe { saved.load(Device::Cpu) }?;
//! let outputs = program.run(&[HostSlice::new(&[2, 3], &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?])?;
//! println!("{:?}", outputs[0].to_vec::<f32>()?);
//! # Ok::<(), primfuse_runtime::Error>(())
//! ```
//!
//! A [`SavedProgram`] is checked data, and reading one runs nothing. A [`LoadedProgram`] is ready on one device. A
//! [`PreparedCall`] is one for given shapes, and runs on the caller's own memory and stream.

mod builds;
mod call;
mod container;
mod describe;
mod error;
mod loaded;
mod manifest;
mod signature;
mod state;
mod validate;
mod variants;
mod version1;
mod weights;
mod write;

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

pub use self::call::PreparedCall;
use self::container::{HEADER_BYTES, Sections};
pub use self::error::FileError;
pub use self::loaded::{HostSlice, LoadedProgram};
use self::manifest::Manifest;
pub use self::signature::{Dimension, Extent, InputSpec, OutputSpec, StateSpec};
#[doc(hidden)]
pub use self::write::{Code, Interface, Weight, Writer};
use crate::Result;

/// The bytes that every `.pfx` file starts with.
pub const MAGIC: [u8; 8] = *b"\x89PFX\r\n\x1a\n";

/// The version of the format that this release writes, and the newest that it reads.
pub const FORMAT_VERSION: u64 = 2;

/// A smaller file is copied, which costs little and leaves a running program safe from whatever happens to it.
const MIN_MAPPED_BYTES: usize = 16 << 20;

/// The checked contents of a `.pfx` file. Clones share them, and [`Display`](std::fmt::Display) describes them.
#[derive(Clone)]
pub struct SavedProgram(Arc<Contents>);

struct Contents {
    file: Mmap,
    version: u64,
    manifest: Manifest,
    code: Range<usize>,
    /// Where each of the manifest's weights lies in the file.
    weights: Vec<Range<usize>>,
}

impl SavedProgram {
    /// Reads and checks a file. None of its code runs.
    ///
    /// A file of 16 MiB or more is mapped, so processes share its weights. As with a shared library, do not write into
    /// it while it is open. Replacing it, as an export does, is safe.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let failure = |error: io::Error| FileError::Io(format!("cannot read {}: {error}", path.as_ref().display()));
        let (file, mut header) = (File::open(&path).map_err(failure)?, Vec::new());
        (&file).take(HEADER_BYTES as u64).read_to_end(&mut header).map_err(failure)?;
        let length = (file.metadata().map_err(failure)?.len() as usize).max(header.len());
        Sections::read(&header, length)?;
        // SAFETY: the file is not written while it is open, as the documentation asks.
        let bytes = match (length >= MIN_MAPPED_BYTES).then(|| unsafe { Mmap::map(&file) }) {
            Some(Ok(mapped)) => mapped,
            _ => container::filled(length, |bytes| Ok(header.chain(file).read_exact(bytes).map_err(failure)?))?,
        };
        Self::in_memory(bytes)
    }

    /// Copies and checks the contents of a file. None of its code runs, and no bytes can cause a panic.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Sections::read(bytes, bytes.len())?;
        let copy = container::filled(bytes.len(), |copy| {
            copy.copy_from_slice(bytes);
            Ok(())
        });
        Self::in_memory(copy?)
    }

    fn in_memory(file: Mmap) -> Result<Self> {
        let Sections { version, manifest, code, weights } = Sections::read(&file, file.len())?;
        container::verify_checksum(&file)?;
        let manifest = Manifest::read(version, &file[manifest])?;
        manifest.validate(code.len()).map_err(FileError::malformed)?;
        let located = weights::locate(&file[weights.clone()], &manifest.weights)?;
        let weights: Vec<_> =
            located.iter().map(|bytes| weights.start + bytes.start..weights.start + bytes.end).collect();
        manifest.validate_state(&weights).map_err(FileError::malformed)?;
        Ok(Self(Arc::new(Contents { file, version, manifest, code, weights })))
    }

    /// The bytes of the manifest's weight at `position`.
    fn weight(&self, position: usize) -> &[u8] {
        &self.0.file[self.0.weights[position].clone()]
    }

    /// The contents of the file, in the version of the format that it was written in.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.file
    }

    /// Writes the file atomically: `path` holds either what it held before, or the whole program.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        container::replace(path.as_ref(), |file| {
            container::pieces(self.as_bytes()).try_for_each(|piece| file.put(piece))
        })
    }

    /// The inputs, in the order in which a call takes them.
    pub fn inputs(&self) -> &[InputSpec] {
        &self.0.manifest.inputs
    }

    /// The outputs, in the order in which a call returns them.
    pub fn outputs(&self) -> &[OutputSpec] {
        &self.0.manifest.outputs
    }

    /// The tensors that calls update, and that last from one to the next.
    pub fn state(&self) -> &[StateSpec] {
        &self.0.manifest.state
    }

    /// Whether it draws random numbers. Its last input is then their seed: any `i64`, with no dimensions.
    pub fn is_seeded(&self) -> bool {
        self.0.manifest.is_seeded
    }

    /// The sizes that may differ from call to call.
    pub fn dimensions(&self) -> &[Dimension] {
        &self.0.manifest.dimensions
    }

    /// The machines that it has code for, such as `x86-64-v3` and `sm_90`.
    pub fn targets(&self) -> impl Iterator<Item = &str> {
        self.0.manifest.builds.iter().map(|build| build.target.as_str())
    }

    /// What the exporter asked to have kept. `primfuse.export` notes how the arguments and results are nested.
    pub fn note(&self) -> &str {
        &self.0.manifest.note
    }
}

impl std::fmt::Debug for SavedProgram {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let targets: Vec<&str> = self.targets().collect();
        f.debug_struct("SavedProgram")
            .field("inputs", &self.inputs())
            .field("targets", &targets)
            .finish_non_exhaustive()
    }
}
