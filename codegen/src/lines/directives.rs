//! The `.file` and `.loc` directives of PTX.

use std::fmt::Write;

use primfuse_dialects::Location;

/// The longest path that Linux opens. A much longer one overruns a buffer in NVIDIA's assembler.
const MAX_PATH_BYTES: usize = 4096;

/// Replaces the line of each `.loc` by the location that `source` gives for it, and lists the files of those.
///
/// An instruction with no known line is left under the directive before it. What LLVM adds for a debugger is dropped.
pub(super) fn rewrite<'a>(ptx: &str, source: impl Fn(u32) -> Option<&'a Location>) -> String {
    let (mut text, mut files, mut in_force) = (String::with_capacity(ptx.len()), Files::default(), None);
    for line in ptx.split_inclusive('\n') {
        let mut words = line.split_ascii_whitespace();
        match words.next().unwrap_or_default() {
            ".loc" => {
                let location = words.nth(1).and_then(|number| source(number.parse().ok()?));
                let Some(Location { file: Some(file), line: line @ 1.., column, .. }) = location else { continue };
                let Some(file) = files.number(file) else { continue };
                if in_force != Some((file, line, column)) {
                    in_force = Some((file, line, column));
                    let _ = writeln!(text, "\t.loc\t{file} {line} {column}");
                }
            }
            ".file" | ".section" => {}
            label if label.starts_with("$L__tmp") || label.starts_with("$L__func_end") => {}
            // No directive carries over from the function before.
            label if label.starts_with("$L__func_begin") => in_force = None,
            _ => text.push_str(line),
        }
    }
    for ((_, spelling), number) in files.0.iter().zip(1..) {
        let _ = writeln!(text, "\t.file\t{number} \"{spelling}\"");
    }
    text
}

/// The paths that directives refer to, each with its spelling in PTX.
#[derive(Default)]
struct Files<'a>(Vec<(&'a str, String)>);

impl<'a> Files<'a> {
    /// Counted from 1. A path that cannot be spelt has none.
    fn number(&mut self, path: &'a str) -> Option<usize> {
        if let Some(position) = self.0.iter().position(|(known, _)| *known == path) {
            return Some(position + 1);
        }
        self.0.push((path, spell(path)?));
        Some(self.0.len())
    }
}

/// A PTX string is ASCII and has no escapes, so a byte that it cannot hold is written as in a URL.
fn spell(path: &str) -> Option<String> {
    let spell_byte = |byte: u8| match byte {
        b' '..=b'~' if !matches!(byte, b'"' | b'\\') => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    let spelling: String = path.bytes().map(spell_byte).collect();
    // The assembler crashes on a path that is empty or ends in a slash.
    let ends_in_name = path.ends_with(|last| last != '/');
    (ends_in_name && spelling.len() <= MAX_PATH_BYTES).then_some(spelling)
}
