//! What it takes to compute a value again, with each shared subexpression counted once.

use bumpalo::Bump;
use bumpalo::collections::Vec as ArenaVec;
use primfuse_dialects::Value;

/// Weights by the value that they stem from, so that a shared subexpression counts once.
///
/// They lie in an arena, sorted by value, and a recipe shares those of its operand until it changes them.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally<'a>(&'a [(Value, f64)]);

impl<'a> Tally<'a> {
    pub fn one(arena: &'a Bump, value: Value, weight: f64) -> Self {
        Self(arena.alloc([(value, weight)]))
    }

    pub fn total(self) -> f64 {
        self.0.iter().map(|(_, weight)| weight).sum()
    }

    pub fn include(&mut self, arena: &'a Bump, other: Self) {
        if self.0.is_empty() {
            *self = other;
        } else if !other.0.is_empty() && !std::ptr::eq(self.0, other.0) {
            let mut all = ArenaVec::with_capacity_in(self.0.len() + other.0.len(), arena);
            all.extend_from_slices_copy(&[self.0, other.0]);
            all.sort_by_key(|(value, _)| *value);
            all.dedup_by_key(|(value, _)| *value);
            self.0 = all.into_bump_slice();
        }
    }

    /// The whole tally under one name: what lies behind a view is not shared with other views of it.
    pub fn collapse(&mut self, arena: &'a Bump, value: Value, scale: f64) {
        *self = Self::one(arena, value, self.total() * scale);
    }

    /// Adds to the weight of `value`, which is the latest.
    pub fn add(&mut self, arena: &'a Bump, value: Value, weight: f64) {
        let (earlier, own) = match self.0.split_last() {
            Some((&(last, own), earlier)) if last == value => (earlier, own),
            _ => (self.0, 0.0),
        };
        let entry = |at: usize| earlier.get(at).copied().unwrap_or((value, own + weight));
        self.0 = arena.alloc_slice_fill_with(earlier.len() + 1, entry);
    }
}

/// What recomputing a value takes.
#[derive(Clone, Copy, Default)]
pub(super) struct Recipe<'a> {
    pub instructions: Tally<'a>,
    pub ops: Tally<'a>,
    pub reads: Tally<'a>,
    pub bytes: Tally<'a>,
    /// The most elements that one of its reads touches.
    pub distinct: f64,
    /// Whether it lays windows out along dimensions of their own, which a reduction has yet to remove.
    pub is_windows: bool,
    /// Whether it gathers whole rows of a table by indices from memory.
    pub gathers_rows: bool,
    /// Whether it goes on with a chain of elementwise ops that was cut for its size.
    pub follows_cut: bool,
}

impl<'a> Recipe<'a> {
    /// Reading `value` from memory.
    pub fn read(arena: &'a Bump, value: Value, elements: f64, bytes: f64) -> Self {
        let (reads, bytes) = (Tally::one(arena, value, 1.0), Tally::one(arena, value, bytes));
        Self { reads, bytes, distinct: elements, ..Self::default() }
    }

    /// Whether it reads nothing, and so depends on positions alone.
    pub fn is_positional(&self) -> bool {
        self.reads.0.is_empty()
    }

    pub fn tallies(&mut self) -> [&mut Tally<'a>; 4] {
        [&mut self.instructions, &mut self.ops, &mut self.reads, &mut self.bytes]
    }
}
