//! Patterns over the elementwise prims, written as s-expressions.
//!
//! `?x` is any tensor, `#c` is any constant, and `1` or `true` is that constant in its neighbours' dtype. A
//! commutative op matches its operands in either order, so the e-graph never has to hold both.

use egg::Id;
use primfuse_dialects::{DType, OpKind, Scalar, ScalarOp};
use smallvec::SmallVec;

use super::graph::{Graph, Node, with_dtype};

#[derive(Debug)]
pub enum Pattern {
    /// Its name starts with `?`, or with `#` if it must be constant.
    Variable(&'static str),
    Number(Scalar),
    Op(ScalarOp, Vec<Pattern>),
}

/// The class that each variable has matched.
#[derive(Clone, Default)]
pub struct Bindings(SmallVec<[(&'static str, Id); 4]>);

impl Bindings {
    pub fn get(&self, name: &str) -> Option<Id> {
        self.0.iter().find(|(own, _)| *own == name).map(|&(_, id)| id)
    }
}

impl Pattern {
    /// Reads a pattern. They are all literals in the tables of rules, so a malformed one fails the first test.
    pub fn parse(mut text: &'static str) -> Self {
        let pattern = Self::take(&mut text);
        assert!(text.is_empty(), "`{text}` follows a pattern");
        pattern
    }

    fn take(text: &mut &'static str) -> Self {
        let (word, rest) = text.split_at(text.find([' ', ')']).unwrap_or(text.len()));
        *text = rest.trim_start();
        if let Some(name) = word.strip_prefix('(') {
            let op = ScalarOp::from_name(name).expect("a pattern names an elementwise prim");
            let operands = (0..op.arity()).map(|_| Self::take(text)).collect();
            *text = text.strip_prefix(')').expect("a pattern gives each op its operands").trim_start();
            return Self::Op(op, operands);
        }
        let number = (word.parse().map(Scalar::Bool).ok())
            .or(word.parse().map(Scalar::Int).ok())
            .or(word.parse().map(Scalar::Float).ok());
        number.map_or(Self::Variable(word), Self::Number)
    }

    /// Each way in which `node` has this form.
    pub fn match_node(&self, graph: &Graph, node: &Node, bindings: &Bindings) -> Vec<Bindings> {
        use ScalarOp::*;
        let (Self::Op(op, patterns), operands) = (self, &node.operands[..]) else { return Vec::new() };
        if node.scalar_op() != Some(*op) {
            return Vec::new();
        }
        let in_order = |operands: &[Id]| {
            let mut found = patterns[0].match_class(graph, operands[0], bindings);
            for (pattern, &operand) in patterns.iter().zip(operands).skip(1) {
                found = found.iter().flat_map(|bindings| pattern.match_class(graph, operand, bindings)).collect();
            }
            found
        };
        let mut found = in_order(operands);
        if matches!(op, Add | Mul | Min | Max | And | Or | Xor | Eq | Ne) {
            found.extend(in_order(&[operands[1], operands[0]]));
        }
        found
    }

    fn match_class(&self, graph: &Graph, id: Id, bindings: &Bindings) -> Vec<Bindings> {
        let holds = match *self {
            Self::Op(..) if graph.constant(id).is_some() => false,
            Self::Op(..) => {
                return graph.alternatives(id).flat_map(|node| self.match_node(graph, node, bindings)).collect();
            }
            Self::Number(value) => graph.constant(id).is_some_and(|own| own == value.cast(graph.node(id).ty.dtype)),
            Self::Variable(name) if name.starts_with('#') && graph.constant(id).is_none() => false,
            Self::Variable(name) => match bindings.get(name) {
                Some(bound) => bound == graph.class(id),
                None => return vec![Bindings(bindings.0.iter().copied().chain([(name, graph.class(id))]).collect())],
            },
        };
        if holds { vec![bindings.clone()] } else { Vec::new() }
    }

    /// Adds this pattern as a replacement for `root`, whose shape and `approx` mark it takes. A bare number gets `dtype`.
    pub fn instantiate(&self, graph: &mut Graph, bindings: &Bindings, root: &Node, dtype: DType) -> Option<Id> {
        let (op, patterns) = match self {
            Self::Variable(name) => return bindings.get(name),
            Self::Number(value) => return Some(graph.add_constant(*value, &with_dtype(&root.ty, dtype))),
            Self::Op(op, patterns) => (*op, patterns),
        };
        // Operands follow the last one, so a number must not come last in a comparison.
        let (mut operands, mut peer) = (Vec::new(), dtype);
        for pattern in patterns.iter().rev() {
            let operand = pattern.instantiate(graph, bindings, root, peer)?;
            peer = graph.node(operand).ty.dtype;
            operands.insert(0, operand);
        }
        let dtypes: Vec<DType> = operands.iter().map(|&operand| graph.node(operand).ty.dtype).collect();
        let ty = with_dtype(&root.ty, op.result_dtype(&dtypes, dtype).ok()?);
        let approx = op.has_approximation() && matches!(root.kind(), Some(OpKind::Scalar { approx: true, .. }));
        Some(graph.add(OpKind::Scalar { op, approx }, &operands, &ty))
    }
}
