//! A position in text, with the tokens that the parser asks for.

use std::sync::Arc;

use crate::{Error, Location, Result, interrupt, limits};

/// What Python allows in a name, and the dot.
pub(super) fn is_name_char(c: char) -> bool {
    unicode_ident::is_xid_continue(c) || c == '.'
}

/// A reader of tokens, for the IR's text and for others like it.
pub struct Cursor<'t> {
    rest: &'t str,
    location: Location,
    nesting: usize,
    comments: &'static [&'static str],
}

impl AsMut<Self> for Cursor<'_> {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}

impl<'t> Cursor<'t> {
    /// Starts at the first token. `file` names the text in errors, and each of `comments` starts a comment that runs to
    /// the end of the line.
    pub fn new(text: &'t str, file: &str, comments: &'static [&'static str]) -> Result<Self> {
        let location = Location { file: Some(Arc::from(file)), line: 1, column: 1, node: None };
        let mut cursor = Self { rest: text.strip_prefix('\u{feff}').unwrap_or(text), location, nesting: 0, comments };
        if text.len() > limits::TEXT_BYTES {
            return Err(cursor.error(format!("a program's text is at most {} MiB long", limits::TEXT_BYTES >> 20)));
        }
        cursor.advance(0);
        Ok(cursor)
    }

    /// The text from the next token on.
    pub fn rest(&self) -> &'t str {
        self.rest
    }

    /// Where the next token starts.
    pub fn location(&self) -> Location {
        self.location.clone()
    }

    /// Takes `length` bytes, then any blanks and comments.
    pub fn advance(&mut self, length: usize) -> &'t str {
        interrupt::checkpoint();
        let (token, mut after) = self.rest.split_at(length);
        after = after.trim_start();
        while self.comments.iter().any(|comment| after.starts_with(comment)) {
            after = after[after.find(['\n', '\r']).unwrap_or(after.len())..].trim_start();
        }
        for (position, c) in self.rest[..self.rest.len() - after.len()].char_indices() {
            self.location.column += 1;
            if c == '\n' || c == '\r' && !self.rest[position..].starts_with("\r\n") {
                (self.location.line, self.location.column) = (self.location.line + 1, 1);
            }
        }
        self.rest = after;
        token
    }

    /// The name at the cursor, which may be empty.
    pub fn peek_name(&self) -> &'t str {
        &self.rest[..self.rest.find(|c| !is_name_char(c)).unwrap_or(self.rest.len())]
    }

    /// Takes a name. `what` says what it should be the name of.
    pub fn name(&mut self, what: &str) -> Result<&'t str> {
        match self.peek_name() {
            "" => Err(self.expected(what)),
            name => Ok(self.advance(name.len())),
        }
    }

    /// Takes `token` if it is next. A word matches only a whole name.
    pub fn eat(&mut self, token: &str) -> bool {
        let found =
            if token.starts_with(is_name_char) { self.peek_name() == token } else { self.rest.starts_with(token) };
        if found {
            self.advance(token.len());
        }
        found
    }

    /// Takes `token`, which must be next.
    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    /// Digits, read as an integer. 2^63 wraps, so that the lowest integer can be written with a minus sign.
    pub fn digits(&mut self) -> Result<i64> {
        let length = self.rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(self.rest.len());
        match self.rest[..length].parse::<u64>() {
            Ok(value) if value <= 1 << 63 => {
                self.advance(length);
                Ok(value as i64)
            }
            _ => Err(self.expected("a 64-bit integer")),
        }
    }

    /// Digits, perhaps after a minus sign.
    pub fn integer(&mut self) -> Result<i64> {
        if self.eat("-") { Ok(self.digits()?.wrapping_neg()) } else { self.digits() }
    }

    /// Takes `open`, then items separated by commas, then `close`. `reader` is whatever holds the cursor.
    pub fn list<R: AsMut<Self>, T>(
        reader: &mut R,
        open: &str,
        close: &str,
        mut item: impl FnMut(&mut R) -> Result<T>,
    ) -> Result<Vec<T>> {
        reader.as_mut().expect(open)?;
        reader.as_mut().enter()?;
        let mut items = Vec::new();
        while !reader.as_mut().eat(close) {
            if !items.is_empty() && !reader.as_mut().eat(",") {
                return Err(reader.as_mut().expected(&format!("`,` or `{close}`")));
            }
            items.push(item(reader)?);
        }
        reader.as_mut().leave();
        Ok(items)
    }

    /// Goes one level deeper, within the limit on nesting.
    pub(super) fn enter(&mut self) -> Result<()> {
        self.nesting += 1;
        if self.nesting > limits::NESTING {
            Err(self.error(format!("nested more than {} deep", limits::NESTING)))
        } else {
            Ok(())
        }
    }

    /// Undoes [`Cursor::enter`].
    pub(super) fn leave(&mut self) {
        self.nesting -= 1;
    }

    /// An error at the next token.
    pub fn error(&self, message: impl Into<String>) -> Error {
        Error::Syntax(self.location(), message.into())
    }

    /// The error that the next token is not `what`.
    pub fn expected(&self, what: &str) -> Error {
        let found = match (self.peek_name(), self.rest.chars().next()) {
            (_, None) => "the end of the file".into(),
            ("", Some(c)) => format!("`{}`", c.escape_debug()),
            (name, _) => format!("`{}`", name.chars().take(40).collect::<String>()),
        };
        self.error(format!("expected {what}, found {found}"))
    }
}
