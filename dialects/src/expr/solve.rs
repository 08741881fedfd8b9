//! Finding a symbol from the value of an expression that holds it.

use crate::{Atom, Expr, Symbol};

/// An expression written as `scale * symbol + rest`, where neither part holds the symbol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Linear {
    /// The unknown.
    pub symbol: Symbol,
    /// Its factor.
    pub scale: Expr,
    /// The other terms.
    pub rest: Expr,
}

impl Expr {
    /// The expression as a function of its one symbol that is not `known`, if it has exactly one and is linear in it.
    pub fn linear_in_unknown(&self, known: impl Fn(&Symbol) -> bool) -> Option<Linear> {
        let is_unknown = |atom: &Atom| matches!(atom, Atom::Symbol(symbol) if !known(symbol));
        let unknown = self.terms().iter().flat_map(|term| &term.factors).find(|atom| is_unknown(atom))?;
        let Atom::Symbol(symbol) = unknown else { return None };
        let (mut scale, mut rest) = (Vec::new(), Vec::new());
        for mut term in self.summands() {
            if let Some(position) = term.factors.iter().position(|atom| atom == unknown) {
                term.factors.remove(position);
                scale.push(term);
            } else {
                rest.push(term);
            }
        }
        let (scale, rest) = (Self::from_terms(scale), Self::from_terms(rest));
        let solvable = !scale.contains(is_unknown) && !rest.contains(is_unknown);
        solvable.then(|| Linear { symbol: symbol.clone(), scale, rest })
    }
}
