//! Errors, and the places in the user's source that they point to.

use std::fmt;
use std::sync::Arc;

/// The result of anything that reads or rewrites IR.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Where an op came from: a position in IR text, or an FX node and the user's Python line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Location {
    /// The file, where one is known.
    pub file: Option<Arc<str>>,
    /// Counted from 1; 0 if unknown.
    pub line: u32,
    /// In characters, counted from 1; 0 if unknown.
    pub column: u32,
    /// The name of the FX node.
    pub node: Option<Arc<str>>,
}

impl Location {
    /// Whether this points anywhere.
    pub fn is_known(&self) -> bool {
        self.file.is_some() || self.node.is_some()
    }

    /// The op as users know it, read off its node's name: `layer_norm` for `native_layer_norm_3`.
    pub fn op(&self) -> Option<&str> {
        let name = self.node.as_deref()?;
        let name = name.rsplit_once('_').filter(|(_, count)| count.parse::<u32>().is_ok()).map_or(name, |(op, _)| op);
        let name = name.trim_start_matches('_').trim_start_matches("native_");
        let variants = ["_default", "_functional", "_no_training", "_legit", "_data", "_with_indices", "_forward"];
        let name = variants.iter().fold(name, |name, variant| name.trim_end_matches(variant));
        Some(name).filter(|name| !name.is_empty() && name.bytes().all(|own| own.is_ascii_alphanumeric() || own == b'_'))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(file) = &self.file {
            write!(f, "{file}")?;
            for number in [self.line, self.column].into_iter().take_while(|&number| number > 0) {
                write!(f, ":{number}")?;
            }
        }
        match (&self.file, &self.node) {
            (Some(_), Some(node)) => write!(f, " (node {node})"),
            (None, Some(node)) => write!(f, "node {node}"),
            _ => Ok(()),
        }
    }
}

/// Why a program was refused. Prints as `file:line:column: error: message`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The text cannot be read.
    #[error("{}error: {}", prefix(.0), .1)]
    Syntax(Location, String),
    /// The program breaks a rule of the IR or of an op.
    #[error("{}error: {}", prefix(.0), .1)]
    Invalid(Location, String),
    /// The program is valid, but primfuse cannot compile this part of it.
    #[error("{}error: {}", prefix(.0), .1)]
    Unsupported(Location, String),
}

fn prefix(location: &Location) -> String {
    if location.is_known() { format!("{location}: ") } else { String::new() }
}

impl Error {
    /// A broken rule, to be placed with [`Error::at`].
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Invalid(Location::default(), message.into())
    }

    /// A missing ability, to be placed with [`Error::at`].
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::Unsupported(Location::default(), message.into())
    }

    /// Places the error, unless it has a place already.
    pub fn at(mut self, location: &Location) -> Self {
        let (Self::Syntax(own, _) | Self::Invalid(own, _) | Self::Unsupported(own, _)) = &mut self;
        if !own.is_known() {
            *own = location.clone();
        }
        self
    }

    /// Where the error is.
    pub fn location(&self) -> &Location {
        let (Self::Syntax(location, _) | Self::Invalid(location, _) | Self::Unsupported(location, _)) = self;
        location
    }

    /// What is wrong, without the place.
    pub fn message(&self) -> &str {
        let (Self::Syntax(_, message) | Self::Invalid(_, message) | Self::Unsupported(_, message)) = self;
        message
    }
}

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::Error::invalid(format!($($message)*)).into());
        }
    };
}
