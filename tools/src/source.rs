//! Reading IR text as editors and shells save it, and quoting it in diagnostics.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use primfuse::ir::{Location, limits};

use crate::{Failure, Result, note};

const MAX_BYTES: u64 = limits::TEXT_BYTES as u64;

/// How much of a long line to quote on each side of the caret, in characters.
const CONTEXT: usize = 100;

pub(crate) struct Source {
    pub name: String,
    pub text: String,
}

impl Source {
    /// Reads a file, or standard input for `-`.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let (mut bytes, is_stdin) = (Vec::new(), path == Path::new("-"));
        let read = if is_stdin {
            io::stdin().take(MAX_BYTES + 1).read_to_end(&mut bytes)
        } else {
            File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        };
        if read.map_err(|error| Failure::in_file(path, format!("cannot read this file: {error}")))? as u64 > MAX_BYTES {
            return Err(Failure::in_file(path, format!("a program's text is at most {} MiB long", MAX_BYTES >> 20)));
        }
        let name = if is_stdin { "<stdin>".into() } else { path.to_string_lossy().into() };
        Ok(Self { name, text: decode(&bytes).replace("\r\n", "\n").replace('\r', "\n") })
    }

    /// Prints `failure` with the line that it points to.
    pub(crate) fn report(&self, failure: Failure) -> Failure {
        let Failure::At(location, _) = &failure else { return failure };
        note(format_args!("{failure}{}", self.quote(location).unwrap_or_default()));
        Failure::Reported
    }

    fn quote(&self, location: &Location) -> Option<String> {
        location.file.as_deref().filter(|&file| file == self.name)?;
        let line = self.text.split('\n').nth((location.line as usize).checked_sub(1)?)?;
        let column = (location.column as usize).checked_sub(1)?;
        let shown = line.chars().take(column + CONTEXT).skip(column.saturating_sub(CONTEXT));
        let shown: String =
            shown.map(|letter| if letter.is_control() && letter != '\t' { '\u{fffd}' } else { letter }).collect();
        let indent: String =
            shown.chars().take(column.min(CONTEXT)).map(|letter| if letter == '\t' { '\t' } else { ' ' }).collect();
        Some(format!("\n{shown}\n{indent}^"))
    }
}

/// UTF-8, or the UTF-16 that Windows shells write. Stray bytes are harmless in comments, and errors elsewhere.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |units: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&units.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, units @ ..] => utf16(units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => utf16(units, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, text @ ..] | text => String::from_utf8_lossy(text).into(),
    }
}
