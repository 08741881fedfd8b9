//! The rewrite rules, one file for each topic.
//!
//! A rule only adds an equal node, and extraction decides whether to use it. There is no rule for commutativity or
//! for associativity in general, because they would swamp the e-graph. The tests check each rule by itself.

mod arithmetic;
mod constants;
mod conversions;
mod logic;
mod ranges;
mod views;

use std::sync::LazyLock;

use egg::Id;
use primfuse_dialects::{DType, Prim, Scalar, ScalarOp};
use rustc_hash::FxHashMap;

use super::graph::{Graph, Node};
use super::pattern::{Bindings, Pattern};

/// How near a rule's result stays to the original's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Accuracy {
    /// The same bits, but for those of a NaN.
    Exact,
    /// Within two ulps, with the same special values.
    Rounded,
    /// Equal in real arithmetic: for `fast_math` only.
    Algebraic,
}

/// Adds a node equal to the given one, if it has the right form. It adds nothing when it gives `None`.
type Rewrite = fn(&mut Graph, &Node) -> Option<Id>;

pub enum Form {
    /// For when `?x` has one of `dtypes` and `guard` holds.
    Patterns {
        from: Pattern,
        to: Pattern,
        dtypes: fn(DType) -> bool,
        guard: fn(&Match) -> bool,
    },
    Function(Rewrite),
}

pub struct Rule {
    #[cfg_attr(not(test), expect(dead_code, reason = "only a failing test needs to name a rule"))]
    pub name: &'static str,
    /// The names of the ops that it can rewrite.
    roots: Vec<&'static str>,
    pub form: Form,
    pub accuracy: Accuracy,
}

/// A pattern's match, for a guard to inspect.
pub struct Match<'a>(&'a Graph<'a>, &'a Bindings);

impl Match<'_> {
    fn constant(&self, name: &str) -> Option<(Scalar, DType)> {
        let id = self.1.get(name)?;
        Some((self.0.constant(id)?, self.0.node(id).ty.dtype))
    }

    /// Whether a variable is a reduction, or a view of one.
    fn is_reduction(&self, name: &str) -> bool {
        const MAX_VIEWS: usize = 4;
        let source = |&id: &Id| self.0.alternatives(id).find(|node| node.is_view()).map(|view| view.operands[0]);
        let mut chain = std::iter::successors(self.1.get(name), source).take(MAX_VIEWS);
        chain.any(|id| self.0.alternatives(id).any(|node| matches!(node.prim(), Some(Prim::Reduce { .. }))))
    }
}

fn any(_: DType) -> bool {
    true
}

fn floats(dtype: DType) -> bool {
    dtype.is_float()
}

fn integers(dtype: DType) -> bool {
    dtype.is_int()
}

/// The integers and `bool`.
fn bits(dtype: DType) -> bool {
    !dtype.is_float()
}

/// `from` equals `to` wherever `?x` has one of `dtypes`.
fn rule(from: &'static str, to: &'static str, dtypes: fn(DType) -> bool) -> Rule {
    let (name, from, to) = (from, Pattern::parse(from), Pattern::parse(to));
    let roots = if let Pattern::Op(op, _) = from { vec![op.name()] } else { Vec::new() };
    Rule { name, roots, form: Form::Patterns { from, to, dtypes, guard: |_| true }, accuracy: Accuracy::Exact }
}

/// A rule that patterns cannot state, because it works on attributes or types.
fn function(name: &'static str, roots: impl IntoIterator<Item = &'static str>, rewrite: Rewrite) -> Rule {
    Rule { name, roots: roots.into_iter().collect(), form: Form::Function(rewrite), accuracy: Accuracy::Exact }
}

const VIEWS: [&str; 4] = ["broadcast", "permute", "reshape", "slice"];

fn elementwise() -> impl Iterator<Item = &'static str> {
    ScalarOp::ALL.iter().map(|op| op.name())
}

impl Rule {
    fn when(mut self, condition: fn(&Match) -> bool) -> Self {
        if let Form::Patterns { guard, .. } = &mut self.form {
            *guard = condition;
        }
        self
    }

    fn rounded(self) -> Self {
        Self { accuracy: Accuracy::Rounded, ..self }
    }

    fn fast_math(self) -> Self {
        Self { accuracy: Accuracy::Algebraic, ..self }
    }

    pub fn needs_fast_math(&self) -> bool {
        self.accuracy == Accuracy::Algebraic
    }

    /// Adds what `node` equals by this rule.
    pub fn apply(&self, graph: &mut Graph, node: &Node) -> Option<Id> {
        match &self.form {
            Form::Function(rewrite) => rewrite(graph, node),
            Form::Patterns { from, to, dtypes, guard } => {
                let applies = |bindings: &Bindings| {
                    bindings.get("?x").is_some_and(|x| dtypes(graph.node(x).ty.dtype)) && guard(&Match(graph, bindings))
                };
                // The match that reaches furthest back sums up a whole chain.
                let matches = from.match_node(graph, node, &Bindings::default()).into_iter().filter(applies);
                let bindings = matches.min_by_key(|bindings| bindings.get("?x"))?;
                to.instantiate(graph, &bindings, node, node.ty.dtype)
            }
        }
    }
}

/// Every rule, in the order in which they are tried.
pub fn all() -> &'static [Rule] {
    static RULES: LazyLock<Vec<Rule>> = LazyLock::new(|| {
        let topics =
            [constants::rules, arithmetic::rules, logic::rules, conversions::rules, ranges::rules, views::rules];
        topics.into_iter().flat_map(|rules| rules()).collect()
    });
    &RULES
}

/// Some rules, by the op that they rewrite.
pub struct RuleSet<'r>(FxHashMap<&'static str, Vec<&'r Rule>>);

impl<'r> RuleSet<'r> {
    pub fn new(rules: impl IntoIterator<Item = &'r Rule>) -> Self {
        let mut by_root = FxHashMap::<_, Vec<_>>::default();
        for rule in rules {
            rule.roots.iter().for_each(|&root| by_root.entry(root).or_default().push(rule));
        }
        Self(by_root)
    }

    pub fn matching(&self, node: &Node) -> &[&'r Rule] {
        self.0.get(node.name()).map_or(&[], Vec::as_slice)
    }
}
