//! The IR's text. Whatever is printed parses back to the same module.

mod cursor;
mod parse;
mod parse_types;
mod print;

pub use cursor::Cursor;
pub use parse::parse;
