//! Groups with buffers and symbols of their own, so that equal structure compares equal wherever it occurs.

use indexmap::IndexSet;
use primfuse_dialects::{Atom, Expr, Scalar, Symbol, VarKind};

use super::rebase::Starts;
use crate::group::{BufferId, Copier, Group, Kind, Node, NodeId, Write};

/// A group's code. Its buffers and symbols are numbered in order of first use.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Body {
    pub symbols: Vec<Symbol>,
    axes: Vec<Expr>,
    parallel: usize,
    nodes: Vec<Node>,
    writes: Vec<Write>,
}

/// A body with its arguments.
pub(super) struct Outlined {
    pub body: Body,
    /// Each with the element that its pointer starts at.
    pub buffers: Vec<(BufferId, i64)>,
    pub sizes: Vec<Expr>,
}

/// What may differ between groups that share a body.
#[derive(Clone, PartialEq)]
pub(super) enum Variable {
    OuterExtent(Expr),
    Constant(NodeId, Scalar),
}

impl Body {
    pub fn group(&self) -> Group {
        let nodes = self.nodes.iter().cloned().collect();
        Group {
            axes: self.axes.clone(),
            parallel: self.parallel,
            nodes,
            writes: self.writes.clone(),
            ..Group::default()
        }
    }
}

/// All that could become an argument, in an order that depends only on the group's structure.
pub(super) fn variables(group: &Group) -> Vec<Variable> {
    let constants = group.nodes.iter().enumerate().filter_map(|(id, node)| match node.kind {
        Kind::Constant(value) => Some(Variable::Constant(id, value)),
        _ => None,
    });
    group.axes.first().cloned().map(Variable::OuterExtent).into_iter().chain(constants).collect()
}

/// Separates a group from its arguments, with the `lifted` variables among them.
pub(super) fn outline(group: &Group, starts: &Starts, lifted: &[Variable]) -> Outlined {
    let lifts_extent = matches!(lifted.first(), Some(Variable::OuterExtent(_)));
    let (mut symbols, mut sizes): (Vec<Symbol>, Vec<Expr>) = Default::default();
    let mut argument = |value: Expr, min: Option<i64>| {
        symbols.push(Symbol::new(&format!("n{}", symbols.len()), min));
        sizes.push(value);
        Expr::from(symbols[symbols.len() - 1].clone())
    };
    let outer_extent = lifts_extent.then(|| argument(group.axes[0].clone(), Some(0)));

    let mut used: IndexSet<Symbol> = IndexSet::new();
    // Positions are not looked into: a symbol that only a lifted extent names must not become an argument.
    let mut note_symbols = |atom: &Atom| match atom {
        Atom::Symbol(symbol) => {
            used.insert(symbol.clone());
            Some(atom.clone().into())
        }
        Atom::Var(var) if var.kind == VarKind::Axis => Some(atom.clone().into()),
        _ => None,
    };
    let exprs = group.axes[usize::from(lifts_extent)..].iter().chain(group.exprs());
    for expr in exprs.filter(|expr| expr.contains(|atom| matches!(atom, Atom::Symbol(_)))) {
        expr.substitute(&mut note_symbols);
    }
    let renamed: Vec<(Expr, Expr)> =
        used.into_iter().map(|symbol| (symbol.clone().into(), argument(symbol.clone().into(), symbol.min))).collect();

    let mut own = Group { parallel: group.parallel, ..Group::default() };
    own.axes = group.axes.iter().map(|extent| Copier::new(group, &[]).with_symbols(&renamed).expr(extent)).collect();
    own.axes.splice(..usize::from(lifts_extent), outer_extent);
    let positions = own.positions();
    let mut buffers: IndexSet<BufferId> = IndexSet::new();
    Copier::new(group, &positions).with_symbols(&renamed).copy_writes(
        &mut own,
        &mut |own: &mut Group, id, node: &Node| match &node.kind {
            Kind::Read { buffer, index, guard } => {
                let kind =
                    Kind::Read { buffer: buffers.insert_full(*buffer).0, index: index.clone(), guard: guard.clone() };
                Some(own.add(kind, &[], node.dtype))
            }
            &Kind::Constant(value) if lifted.contains(&Variable::Constant(id, value)) => {
                Some(own.decode(argument((value.to_bits(node.dtype) as i64).into(), None), node.dtype))
            }
            _ => None,
        },
    );
    own.writes.iter_mut().for_each(|write| write.buffer = buffers.insert_full(write.buffer).0);
    let body = Body {
        symbols,
        axes: own.axes,
        parallel: own.parallel,
        nodes: own.nodes.into_iter().collect(),
        writes: own.writes,
    };
    let buffers = buffers.into_iter().map(|buffer| (buffer, starts.get(&buffer).copied().unwrap_or(0))).collect();
    Outlined { body, buffers, sizes }
}
