//! Copying nodes between groups, which is how every rewrite of a group is made.

use primfuse_dialects::{Atom, Binary, DType, Expr, Scalar, ScalarOp, VarKind};

use super::{Group, Kind, Node, NodeId, Write};

/// May replace a node as it is copied. It receives the target, the node's old id, and the node in the target's terms.
pub(crate) type Replace<'a> = dyn FnMut(&mut Group, NodeId, &Node) -> Option<NodeId> + 'a;

/// A [`Replace`] that works out what a copy has made constant, such as a choice between positions.
pub(crate) fn fold_constants(target: &mut Group, _: NodeId, node: &Node) -> Option<NodeId> {
    let constant = |id: &NodeId| if let Kind::Constant(value) = target.nodes[*id].kind { Some(value) } else { None };
    let value = match (&node.kind, &node.operands[..]) {
        (Kind::Holds(guard), _) if guard.is_empty() || guard.iter().any(Expr::is_negative) => guard.is_empty().into(),
        (Kind::Read { guard, .. }, _) if guard.iter().any(Expr::is_negative) => 0.into(),
        (Kind::Index(index), _) => index.as_const()?.into(),
        (_, [condition, then, otherwise]) if node.is_map(ScalarOp::Select) => {
            return Some(if constant(condition)?.as_bool() { *then } else { *otherwise });
        }
        (_, &[left, right]) if node.is_map(ScalarOp::And) && node.dtype == DType::Bool => {
            let (known, other) = if constant(&left).is_some() { (left, right) } else { (right, left) };
            return Some(if constant(&known)?.as_bool() { other } else { known });
        }
        // The costlier ops may round differently on the target than here.
        (&Kind::Map { op, .. }, operands @ [.., last]) if op.cost() <= 1 => {
            let values: Vec<Scalar> = operands.iter().map(constant).collect::<Option<_>>()?;
            op.evaluate(&values, target.nodes[*last].dtype, node.dtype)
        }
        _ => return None,
    };
    Some(target.constant(value, node.dtype))
}

/// The same condition, with a bound on a quotient as one on its dividend.
pub(super) fn undivided(condition: Expr) -> Expr {
    let [term] = condition.terms() else { return condition };
    let [Atom::Binary(Binary::Div, dividend, divisor)] = &term.factors[..] else { return condition };
    match (term.coefficient, divisor.as_const().filter(|&divisor| divisor > 0)) {
        (1, Some(divisor)) => dividend + Expr::from(condition.constant()) * divisor,
        (-1, Some(divisor)) => (Expr::from(condition.constant()) + 1) * divisor - 1 - dividend,
        _ => condition,
    }
}

/// Copies nodes from one group to another, changing axes and symbols on the way.
pub(crate) struct Copier<'g> {
    source: &'g Group,
    positions: &'g [Expr],
    symbols: &'g [(Expr, Expr)],
    /// The copy of each node. Setting one beforehand stands in for the node and all it needs.
    pub copies: Vec<Option<NodeId>>,
}

impl<'g> Copier<'g> {
    /// `positions` stand for the source's axes. If there is one more, it stands for a nest's inner position.
    pub fn new(source: &'g Group, positions: &'g [Expr]) -> Self {
        Self { source, positions, symbols: &[], copies: vec![None; source.nodes.len()] }
    }

    /// Also replaces the first of each pair, a symbol, by the second.
    pub fn with_symbols(self, symbols: &'g [(Expr, Expr)]) -> Self {
        Self { symbols, ..self }
    }

    pub fn expr(&self, expr: &Expr) -> Expr {
        let replace = &mut |atom: &Atom| match atom {
            Atom::Var(var) if var.kind == VarKind::Axis => Some(self.positions[var.id].clone()),
            Atom::Var(var) if var.kind == VarKind::Inner => self.positions.get(self.source.axes.len()).cloned(),
            Atom::Var(var) if var.kind == VarKind::Counter => None,
            Atom::Var(var) => Some(Expr::var(var.kind, self.copies[var.id]?, self.expr(&var.extent))),
            Atom::Symbol(_) => {
                self.symbols.iter().find(|(old, _)| old.as_atom() == Some(atom)).map(|(_, new)| new.clone())
            }
            Atom::Binary(..) => None,
        };
        expr.substitute(replace).recombined()
    }

    /// Copies `roots` and what they need, and returns their copies.
    pub fn copy(&mut self, target: &mut Group, roots: &[NodeId], replace: &mut Replace) -> Vec<NodeId> {
        if let Some(copies) = roots.iter().map(|&root| self.copies[root]).collect() {
            return copies;
        }
        let needed = self.source.needed_by(roots.iter().copied(), |id| self.copies[id].is_some());
        for id in (0..needed.len()).filter(|&id| needed[id]) {
            self.copy_node(target, id, replace);
        }
        roots.iter().filter_map(|&root| self.copies[root]).collect()
    }

    /// Copies one node, whose inputs have their copies, unless it has its own.
    pub fn copy_node(&mut self, target: &mut Group, id: NodeId, replace: &mut Replace) {
        let (node, None) = (&self.source.nodes[id], self.copies[id]) else { return };
        let guard = |guard: &[Expr]| {
            guard.iter().map(|expr| undivided(self.expr(expr))).filter(|expr| !expr.is_non_negative()).collect()
        };
        let kind = match &node.kind {
            Kind::Bits(expr) => Kind::Bits(self.expr(expr)),
            Kind::Index(expr) => Kind::Index(self.expr(expr)),
            Kind::Holds(conditions) => Kind::Holds(guard(conditions)),
            Kind::Read { buffer, index, guard: conditions } => {
                Kind::Read { buffer: *buffer, index: self.expr(index), guard: guard(conditions) }
            }
            other => other.clone(),
        };
        let operands = node.operands.iter().filter_map(|&operand| self.copies[operand]).collect();
        let node = Node { kind, operands, dtype: node.dtype, site: node.site };
        target.site = node.site;
        self.copies[id] = Some(replace(target, id, &node).unwrap_or_else(|| target.nodes.insert_full(node).0));
    }

    pub fn copy_write(&mut self, target: &mut Group, write: &Write, replace: &mut Replace) -> Write {
        let value = self.copy(target, &write.inputs(), replace)[0];
        Write { index: self.expr(&write.index), value, ..write.clone() }
    }

    pub fn copy_writes(&mut self, target: &mut Group, replace: &mut Replace) {
        let roots: Vec<NodeId> = self.source.writes.iter().flat_map(Write::inputs).collect();
        self.copy(target, &roots, replace);
        for write in &self.source.writes {
            let write = self.copy_write(target, write, replace);
            target.writes.push(write);
        }
    }
}
