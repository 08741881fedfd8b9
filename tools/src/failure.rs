//! What stops a tool, and writing to the standard streams without panicking when one is closed.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use primfuse::ir::Location;
use primfuse::{codegen, ir, runtime};

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{}error: {}", if .0.is_known() { format!("{}: ", .0) } else { String::new() }, abridged(.1))]
    At(Location, String),
    #[error("error: see above")]
    Reported,
    /// The reader of the output, such as `head`, has seen enough.
    #[error("error: the output was closed")]
    ClosedPipe,
}

impl Failure {
    pub(crate) fn new(message: impl Display) -> Self {
        let message = message.to_string();
        Self::At(Location::default(), message.strip_prefix("error: ").unwrap_or(&message).into())
    }

    pub(crate) fn in_file(path: &Path, message: impl Display) -> Self {
        Self::At(Location { file: Some(path.to_string_lossy().into()), ..Location::default() }, message.to_string())
    }
}

impl From<primfuse::Error> for Failure {
    fn from(error: primfuse::Error) -> Self {
        Self::new(error)
    }
}

impl From<ir::Error> for Failure {
    fn from(error: ir::Error) -> Self {
        Self::At(error.location().clone(), error.message().into())
    }
}

impl From<runtime::Error> for Failure {
    fn from(error: runtime::Error) -> Self {
        let (location, error) = error.split_location();
        Self::At(location, error.to_string())
    }
}

impl From<codegen::Error> for Failure {
    fn from(error: codegen::Error) -> Self {
        if let codegen::Error::Kernel(error) = error { error.into() } else { Self::new(error) }
    }
}

/// `message`, without its middle if it quotes a vast type or header.
fn abridged(message: &str) -> String {
    const KEPT_AT_EACH_END: usize = 500;
    let mut positions = message.char_indices().map(|(position, _)| position);
    match (positions.nth(KEPT_AT_EACH_END), positions.nth_back(KEPT_AT_EACH_END)) {
        (Some(from), Some(to)) => format!("{} ... {}", &message[..from], &message[to..]),
        _ => message.into(),
    }
}

/// The first few of `names`, and how many more there are.
pub(crate) fn some_of(names: &[String]) -> String {
    const SHOWN: usize = 8;
    match names.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// Writes `text` to standard output.
pub(crate) fn print(text: impl Display) -> Result<()> {
    let mut output = io::stdout().lock();
    write!(output, "{text}").and_then(|()| output.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::ClosedPipe,
        _ => Failure::new(format!("cannot write the output: {error}")),
    })
}

/// Writes a line to standard error, if that is open.
pub(crate) fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Writes `bytes` to the file at `path`.
pub(crate) fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    std::fs::write(path, bytes).map_err(|error| Failure::in_file(path, format!("cannot write this file: {error}")))
}
