//! Making a failing program as small as it can be.

use std::collections::BTreeSet;

use primfuse_dialects::{Atom, Expr};

use crate::facts::Facts;
use crate::program::{MIN_SIZE, Program, Spacing, symbol};

impl Program {
    /// A program that still `fails`, and has no line, input, odd layout or large size that the failure can do without.
    pub fn shrink(mut self, mut fails: impl FnMut(&Self) -> bool) -> Self {
        let is_valid = |candidate: &Self| Facts::of(candidate).is_some() && candidate.decomposed().is_ok();
        while let Some(smaller) = self.candidates().into_iter().filter(is_valid).find(&mut fails) {
            self = smaller;
        }
        self
    }

    /// Programs that are one step simpler, the largest steps first.
    fn candidates(&self) -> Vec<Self> {
        let mut candidates = Vec::new();
        let mut add = |change: &dyn Fn(&mut Self)| {
            let mut smaller = self.clone();
            change(&mut smaller);
            candidates.push(smaller);
        };
        for at in (0..self.params.len()).filter(|&at| !self.uses(&self.params[at].name)) {
            add(&|program| drop(program.params.remove(at)));
        }
        for (at, line) in self.lines.iter().enumerate().rev().filter(|(_, line)| !self.uses(&line.name)) {
            add(&|program| program.remove_line(at, &line.name));
        }
        for at in 0..self.results.len() {
            add(&|program| drop(program.results.remove(at)));
        }
        for (at, line) in self.lines.iter().enumerate().rev().filter(|(_, line)| self.uses(&line.name)) {
            line.operands.iter().for_each(|operand| add(&|program| program.remove_line(at, operand)));
        }
        for at in (0..self.params.len()).filter(|&at| self.params[at].spacing != Spacing::default()) {
            add(&|program| program.params[at].spacing = Spacing::default());
        }
        for (own, hint) in self.symbols() {
            let fixed = |atom: &Atom| matches!(atom, Atom::Symbol(other) if *other == own).then(|| hint.into());
            add(&|program| program.change_extents(|extent| extent.substitute(&mut &fixed)));
            let number = (0..self.hints.len()).find(|&number| symbol(number) == own).unwrap_or_default();
            smaller_than(hint)
                .filter(|&size| size >= MIN_SIZE)
                .for_each(|size| add(&|program| program.hints[number] = size));
        }
        let extents: BTreeSet<i64> =
            self.params.iter().flat_map(|param| &param.shape).filter_map(Expr::as_const).collect();
        for (old, new) in extents.into_iter().rev().flat_map(|old| smaller_than(old).map(move |new| (old, new))) {
            add(&|program| program.change_extents(|extent| if *extent == old { new.into() } else { extent.clone() }));
        }
        candidates
    }

    fn remove_line(&mut self, at: usize, substitute: &String) {
        let removed = self.lines.remove(at);
        let uses = self.lines.iter_mut().flat_map(|line| &mut line.operands).chain(&mut self.results);
        uses.filter(|used| **used == removed.name).for_each(|used| used.clone_from(substitute));
    }

    fn change_extents(&mut self, change: impl Fn(&Expr) -> Expr) {
        self.params.iter_mut().flat_map(|param| &mut param.shape).for_each(|extent| *extent = change(extent));
    }
}

/// About half keeps the size's parity, which often matters.
fn smaller_than(size: i64) -> impl Iterator<Item = i64> {
    [1, 2, 3, size / 4 * 2 + size % 2].into_iter().filter(move |smaller| (1..size).contains(smaller))
}
