//! What can be wrong with a `.pfx` file.

use super::FORMAT_VERSION;

/// Why a saved program cannot be read, written, or run on this machine.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FileError {
    /// The operating system refused. The text names the file and the cause.
    #[error("{0}")]
    Io(String),
    /// The file does not start as a `.pfx` file does.
    #[error("this is not a .pfx file")]
    NotPfx,
    /// The file is shorter than its header says.
    #[error("the .pfx file is truncated: it has {found} bytes, and needs {expected}")]
    Truncated {
        /// The least length that it could have.
        expected: usize,
        /// Its length.
        found: usize,
    },
    /// A later release wrote the file.
    #[error("the .pfx file has format version {version}, but this runtime reads {FORMAT_VERSION}: upgrade primfuse")]
    Newer {
        /// The file's format version.
        version: u64,
    },
    /// The file has changed since it was written.
    #[error("the .pfx file is damaged: its checksum does not match")]
    Checksum,
    /// The file is not what an exporter would write.
    #[error("the .pfx file is malformed: {0}")]
    Malformed(String),
    /// The file has no code that the device can run.
    #[error(
        "the program has code for {}, but this device has only the instructions of {device}: export it with that target",
        .targets.join(" and ")
    )]
    WrongMachine {
        /// What the file has code for.
        targets: Vec<String>,
        /// The target that describes the device.
        device: String,
    },
    /// The GPU has the instructions of some of the file's code, but not the shared memory.
    #[error(
        "the code for {target} needs {needed} bytes of shared memory, but this {device} has {available}: \
         export it with that target"
    )]
    TooLittleSharedMemory {
        /// The earliest that the file has code for.
        target: String,
        /// What a block of that code needs.
        needed: usize,
        /// The target that describes the GPU.
        device: String,
        /// What a block may have on it.
        available: usize,
    },
}

impl FileError {
    pub(super) fn malformed(problem: impl Into<String>) -> Self {
        Self::Malformed(problem.into())
    }
}
