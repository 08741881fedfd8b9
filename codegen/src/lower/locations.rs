//! The MLIR location of each op.

use melior::Context;
use melior::ir;
use primfuse_dialects::{Error, Location};

use crate::lines::{NUMBERED_FILE, Numbering};

/// What the locations of a module say.
#[derive(Clone, Copy)]
pub(crate) enum Lines {
    /// The user's file, line and FX node.
    Source,
    /// Each op's number, as its line.
    Numbers,
}

/// Reads the locations of a numbered entry.
#[derive(Clone, Copy)]
pub(super) struct Locator<'a> {
    pub numbering: &'a Numbering,
    pub lines: Lines,
}

impl Locator<'_> {
    pub fn source(&self, numbered: &Location) -> Location {
        self.numbering.source(numbered.line).cloned().unwrap_or_default()
    }

    pub fn to_mlir<'c>(self, context: &'c Context, numbered: &Location) -> ir::Location<'c> {
        if let Lines::Numbers = self.lines {
            return ir::Location::new(context, NUMBERED_FILE, numbered.line as usize, 0);
        }
        let Location { file, line, column, node } = self.source(numbered);
        let in_file = file.map(|file| ir::Location::new(context, &file, line as usize, column as usize));
        let in_file = in_file.unwrap_or_else(|| ir::Location::unknown(context));
        node.map_or(in_file, |node| ir::Location::name(context, &node, in_file))
    }

    /// `error`, pointing to the source instead of a number.
    pub fn restore(&self, mut error: Error) -> Error {
        let (Error::Syntax(location, _) | Error::Invalid(location, _) | Error::Unsupported(location, _)) = &mut error;
        *location = self.source(location);
        error
    }
}
