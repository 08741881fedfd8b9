//! The manifest of a `.pfx` file: everything but its code and weights.
//!
//! These types, with the [`Plan`] in them, are the current version of the format. Things refer to each other by
//! position.

use std::ops::Range;

use primfuse_dialects::plan::{Size, SizeId};
use primfuse_dialects::{Plan, TableLayout};
use serde::{Deserialize, Serialize};

use super::{Dimension, FileError, InputSpec, OutputSpec, StateSpec, version1};
use crate::cuda::BlockShape;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Manifest {
    /// The symbols of every table of sizes.
    pub dimensions: Vec<Dimension>,
    pub inputs: Vec<InputSpec>,
    pub outputs: Vec<OutputSpec>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub state: Vec<StateSpec>,
    /// Whether the last input is the seed of random numbers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_seeded: bool,
    /// The names of tensors in the weights' section.
    pub weights: Vec<String>,
    /// Those of the conditions. Each plan has a table of its own.
    pub sizes: Vec<Size>,
    /// What the dimensions must satisfy, beside their ranges.
    pub conditions: Vec<Condition>,
    pub builds: Vec<Build>,
    /// Whatever the exporter wants back when it loads the file.
    pub note: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Condition {
    /// Must not be negative.
    pub size: SizeId,
    /// What that means, for an error message.
    pub text: String,
}

/// The program for one machine.
#[derive(Serialize, Deserialize)]
pub(super) struct Build {
    pub target: String,
    /// Those of all its variants, each once.
    pub entries: Vec<StoredEntry>,
    /// A call takes the first whose guards hold.
    pub variants: Vec<Variant>,
}

/// Where the code of an entry lies, and how to launch it.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredEntry {
    pub name: String,
    /// The bytes of its ELF object or PTX, within the code's section.
    pub code: Range<usize>,
    pub threads: u32,
    pub shared_bytes: u32,
    /// The rows of a packed launch's table, and the words of each.
    pub table: Option<(usize, usize)>,
    /// Whether a launch may start before the one before it has ended.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits: bool,
}

/// The program for one class of sizes.
#[derive(Serialize, Deserialize)]
pub(super) struct Variant {
    /// For each of the plan's entries, its position among the build's.
    pub entries: Vec<usize>,
    pub plan: Plan,
}

impl Manifest {
    /// Reads the manifest of a file of this `version`. It is not validated yet.
    pub(super) fn read(version: u64, text: &[u8]) -> Result<Self, FileError> {
        let unreadable = |error| FileError::malformed(format!("its manifest cannot be read: {error}"));
        match version {
            1 => version1::convert(serde_json::from_slice(text).map_err(unreadable)?).map_err(FileError::malformed),
            _ => serde_json::from_slice(text).map_err(unreadable),
        }
    }
}

impl Build {
    pub(super) fn is_for_gpu(&self) -> bool {
        self.target.starts_with("sm_")
    }
}

impl StoredEntry {
    pub(super) fn block_shape(&self) -> BlockShape {
        let table = self.table.map(|(capacity, row_words)| TableLayout { capacity, row_words });
        BlockShape { threads: self.threads, shared_bytes: self.shared_bytes, table, awaits: self.awaits }
    }
}

#[cfg(test)]
mod tests {
    use pretty_assertions::assert_eq;

    use super::super::container::Sections;
    use super::*;

    /// A change to the plan's types that fails this needs a new version of the format.
    #[test]
    fn the_manifest_is_written_as_the_stored_file_has_it() {
        let file = include_bytes!("../../tests/data/version2.pfx");
        let sections = Sections::read(file, file.len()).unwrap();
        assert_eq!(sections.version, super::super::FORMAT_VERSION);
        let stored = &file[sections.manifest];
        let written = serde_json::to_string(&Manifest::read(sections.version, stored).unwrap()).unwrap();
        assert_eq!(written, str::from_utf8(stored).unwrap());
    }
}
