//! The one op of the aten dialect: a call by name.

use std::fmt;
use std::sync::Arc;

use super::take_field;
use crate::attr::Field;
use crate::{Attr, Result, ensure};

/// A call of one of PyTorch's operators, or of one that a user registered with PyTorch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    /// `namespace.name` or `namespace.name.overload`. PyTorch's own prims have the namespace `torch_prims`.
    pub name: Arc<str>,
    /// The positional arguments; tensors are [`Attr::Operand`].
    pub args: Vec<Attr>,
    /// The keyword arguments.
    pub keywords: Vec<(String, Attr)>,
    /// What the operator's schema says. Without one, PyTorch's naming conventions decide.
    pub effects: Option<Effects>,
}

impl Call {
    /// A call with no known schema.
    pub fn new(name: impl Into<Arc<str>>, args: Vec<Attr>, keywords: Vec<(String, Attr)>) -> Self {
        Self { name: name.into(), args, keywords, effects: None }
    }

    /// Makes each result that stands for a written operand that operand, whether or not the operator returned it.
    pub fn complete_results<T: Clone>(&self, operands: &[T], results: &mut Vec<T>) {
        let Some(effects) = self.effects.as_ref().filter(|effects| !effects.writes.is_empty()) else { return };
        for position in 0..effects.aliases.len() {
            match effects.updated_by(position).and_then(|operand| operands.get(operand)) {
                Some(operand) if position < results.len() => results[position] = operand.clone(),
                Some(operand) if position == results.len() => results.push(operand.clone()),
                _ => {}
            }
        }
    }
}

/// What a call does to the memory of its operands, which are named by position.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Effects {
    /// The operands that it overwrites.
    pub writes: Vec<usize>,
    /// For each result, the operand that it may be a view of. Results beyond the list have memory of their own.
    pub aliases: Vec<Option<usize>>,
}

impl Effects {
    /// The written operand that the result at `position` is.
    pub fn updated_by(&self, position: usize) -> Option<usize> {
        self.aliased_by(position).filter(|operand| self.writes.contains(operand))
    }

    /// The operand, only read, that the result at `position` may be a view of.
    pub fn viewed_by(&self, position: usize) -> Option<usize> {
        self.aliased_by(position).filter(|operand| !self.writes.contains(operand))
    }

    fn aliased_by(&self, position: usize) -> Option<usize> {
        self.aliases.get(position).copied().flatten()
    }

    pub(crate) fn from_text(mut attrs: Vec<(String, Attr)>) -> Result<Self> {
        let effects = Self { writes: take_field(&mut attrs, "writes")?, aliases: take_field(&mut attrs, "aliases")? };
        ensure!(attrs.is_empty(), "the effects of a call are `writes` and `aliases`, not `{}`", attrs[0].0);
        Ok(effects)
    }

    pub(crate) fn check(&self, operands: usize, results: usize) -> Result<()> {
        let mut named = self.writes.iter().chain(self.aliases.iter().flatten());
        ensure!(named.all(|&operand| operand < operands), "the effects name an operand that the call lacks");
        ensure!(self.aliases.len() <= results, "the effects name a result that the call lacks");
        Ok(())
    }
}

impl fmt::Display for Effects {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let writes = (!self.writes.is_empty()).then(|| format!("writes = {}", self.writes.to_attr()));
        let aliases = (!self.aliases.is_empty()).then(|| format!("aliases = {}", self.aliases.to_attr()));
        write!(f, "effects({})", writes.into_iter().chain(aliases).collect::<Vec<_>>().join(", "))
    }
}
