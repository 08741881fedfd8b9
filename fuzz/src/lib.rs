//! What the targets share.

use primfuse_dialects::{Module, parse};

/// Panics unless `module` prints as text that parses, verifies and prints the same again.
pub fn check_round_trip(module: &Module) {
    let text = module.to_string();
    let reread = parse(&text, "printed").unwrap_or_else(|error| panic!("{error}\n{text}"));
    assert_eq!(reread.to_string(), text);
}
