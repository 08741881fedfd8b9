//! The text of an expression.

use std::fmt;

use super::{Atom, Binary, Expr, VarKind};
use crate::Counter;

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Symbol(symbol) => f.write_str(&symbol.name),
            Self::Var(var) => match Counter::of(self) {
                Some(counter) => write!(f, "{counter}[{}]", var.extent),
                None => {
                    let prefix = VarKind::PREFIXES.iter().find(|(_, kind)| *kind == var.kind).map_or('?', |own| own.0);
                    write!(f, "{prefix}{}[{}]", var.id, var.extent)
                }
            },
            Self::Binary(op, left, right) => {
                let name = match op {
                    Binary::Div => "div",
                    Binary::Mod => "mod",
                    Binary::Min => "min",
                    Binary::Max => "max",
                };
                write!(f, "{name}({left}, {right})")
            }
        }
    }
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(value) = self.as_const() {
            return write!(f, "{value}");
        }
        for (position, term) in self.summands().enumerate() {
            f.write_str(match (position, term.coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let magnitude = term.coefficient.unsigned_abs();
            let scale = (magnitude != 1 || term.factors.is_empty()).then(|| magnitude.to_string());
            let factors: Vec<String> = scale.into_iter().chain(term.factors.iter().map(Atom::to_string)).collect();
            f.write_str(&factors.join("*"))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
