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

mod call;
mod chooser;
mod container;
mod error;
mod loaded;
mod manifest;
mod signature;
mod validate;
mod version1;
mod weights;
mod write;

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use memmap2::MmapMut;

pub use self::call::PreparedCall;
use self::container::{HEADER_BYTES, Sections};
pub use self::error::FileError;
pub use self::loaded::{HostSlice, LoadedProgram};
use self::manifest::Manifest;
pub use self::signature::{Dimension, Extent, InputSpec, OutputSpec};
#[doc(hidden)]
pub use self::write::{Code, Interface, Weight, Writer};
use crate::Result;

/// The bytes that every `.pfx` file starts with.
pub const MAGIC: [u8; 8] = *b"\x89PFX\r\n\x1a\n";

/// The version of the format that this release writes, and the newest that it reads.
pub const FORMAT_VERSION: u64 = 2;

/// The checked contents of a `.pfx` file. Clones share them.
#[derive(Clone)]
pub struct SavedProgram(Arc<Contents>);

struct Contents {
    /// A copy of the file, not a mapping, so that whatever happens to the file cannot reach a running program.
    file: MmapMut,
    manifest: Manifest,
    code: Range<usize>,
    /// Where each of the manifest's weights lies in the file.
    weights: Vec<Range<usize>>,
}

impl SavedProgram {
    /// Reads and checks a file. None of its code runs.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let failure = |error: io::Error| FileError::Io(format!("cannot read {}: {error}", path.as_ref().display()));
        let (file, mut header) = (File::open(&path).map_err(failure)?, Vec::new());
        (&file).take(HEADER_BYTES as u64).read_to_end(&mut header).map_err(failure)?;
        let length = (file.metadata().map_err(failure)?.len() as usize).max(header.len());
        let sections = Sections::read(&header, length)?;
        let mut bytes = container::pages(length)?;
        header.chain(file).read_exact(&mut bytes).map_err(failure)?;
        Self::parse(bytes, sections)
    }

    /// Copies and checks the contents of a file. None of its code runs, and no bytes can cause a panic.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let sections = Sections::read(bytes, bytes.len())?;
        let mut copy = container::pages(bytes.len())?;
        copy.copy_from_slice(bytes);
        Self::parse(copy, sections)
    }

    fn parse(file: MmapMut, Sections { version, manifest, code, weights }: Sections) -> Result<Self> {
        container::verify_checksum(&file)?;
        let manifest = Manifest::read(version, &file[manifest])?;
        manifest.validate(code.len()).map_err(FileError::malformed)?;
        let located = weights::locate(&file[weights.clone()], &manifest.weights)?;
        let weights = located.iter().map(|bytes| weights.start + bytes.start..weights.start + bytes.end).collect();
        Ok(Self(Arc::new(Contents { file, manifest, code, weights })))
    }

    /// The contents of the file, in the version of the format that it was written in.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.file
    }

    /// Writes the file atomically: `path` holds either what it held before, or the whole program.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let write = || {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
            // The umask narrows these permissions, as it does for any new file.
            let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
            for piece in container::pieces(self.as_bytes()) {
                file.write_all(piece)?;
                file.as_file().sync_all()?;
            }
            file.persist(path).map(drop).map_err(io::Error::from)
        };
        write().map_err(|error| FileError::Io(format!("cannot write {}: {error}", path.display())).into())
    }

    /// The inputs, in the order in which a call takes them.
    pub fn inputs(&self) -> &[InputSpec] {
        &self.0.manifest.inputs
    }

    /// The outputs, in the order in which a call returns them.
    pub fn outputs(&self) -> &[OutputSpec] {
        &self.0.manifest.outputs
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
