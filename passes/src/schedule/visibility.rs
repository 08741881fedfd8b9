//! What a nest's masks say about a whole tile of points: that it adds nothing, or that they hide none of it.
//!
//! A *mask* is a condition that, with one of its values, leaves every accumulator as it is. Whether it can take a value
//! anywhere in a tile follows from its parts: those that are the same all over the tile, as an entry of a block mask is,
//! and comparisons of positions, which are at their extremes in the corners.

use primfuse_dialects::{Atom, DType, Expr, Scalar, ScalarOp, VarKind};
use rustc_hash::FxHashMap;

use super::mapping::{Counter, Lanes, Point};
use crate::group::nest::{BATCH, COLUMN, ROW};
use crate::group::{Copier, Group, Kind, NodeId, Reducer, fold_constants};

/// The nodes are to be evaluated at a tile's first point.
pub(super) struct Visibility {
    /// Each with the value at which it shows a point.
    pub masks: Vec<(NodeId, bool)>,
    /// False only if the tile is hidden.
    pub any: Option<NodeId>,
    /// True only if nothing in it is.
    pub all: Option<NodeId>,
}

impl Visibility {
    /// Adds the tests for tiles of these sides to `group`.
    pub fn of_tiles(group: &mut Group, rows: i64, columns: i64) -> Self {
        let masks = masks(group);
        let mut tile = Tile::new(group, rows, columns);
        let any = masks.iter().map(|&(mask, shows)| tile.can_be(mask, shows)).collect::<Vec<_>>();
        let hides = masks.iter().map(|&(mask, shows)| tile.can_be(mask, !shows)).collect::<Vec<_>>();
        let any = any.into_iter().reduce(|left, right| tile.both(left, right)).flatten();
        let hides = hides.into_iter().reduce(|left, right| tile.either(left, right)).flatten();
        Self { masks, any, all: hides.map(|hides| group.map(ScalarOp::Not, &[hides])) }
    }
}

fn masks(group: &Group) -> Vec<(NodeId, bool)> {
    let timings = group.timings();
    let selects = group.nodes.iter().filter(|node| node.is_map(ScalarOp::Select) && node.dtype.is_float());
    let mut conditions: Vec<NodeId> = selects.map(|node| node.operands[0]).filter(|&id| timings[id].varies).collect();
    conditions.sort_unstable();
    conditions.dedup();
    let hiding = |mask: NodeId| [false, true].into_iter().find(|&value| is_idle(group, mask, value));
    conditions.into_iter().filter_map(|mask| Some((mask, !hiding(mask)?))).collect()
}

/// Whether a point at which `condition` has `value` changes no accumulator and no memory.
fn is_idle(group: &Group, condition: NodeId, value: bool) -> bool {
    let (mut folded, positions) = (Group::new(group.parallel_axes(), group.reduced_axes()), group.positions());
    let mut copier = Copier::new(group, &positions);
    copier.copies[condition] = Some(folded.constant(value, DType::Bool));
    let mut becomes = |node: NodeId, neutral: Scalar| {
        let node = if let Kind::Check(_) = group.nodes[node].kind { group.nodes[node].operands[0] } else { node };
        let copy = copier.copy(&mut folded, &[node], &mut fold_constants)[0];
        matches!(folded.nodes[copy].kind, Kind::Constant(own) if own.as_f64() == neutral.as_f64())
    };
    let reductions = group.nodes.iter().filter_map(|node| match node.kind {
        Kind::Reduce { reducer: Reducer::Plain(kind), .. } => {
            Some((node.operands[0], Some(kind.combine().identity(node.dtype))))
        }
        Kind::Reduce { reducer: Reducer::Dot, .. } => Some((node.operands[0], Some(Scalar::Float(0.0)))),
        Kind::Reduce { .. } => Some((node.operands[0], Some(Scalar::Float(f64::NEG_INFINITY)))),
        _ => None,
    });
    let writes = group.writes.iter().filter(|write| !write.per_row);
    let writes =
        writes.map(|write| (write.value, write.combine.map(|how| how.identity(group.nodes[write.value].dtype))));
    reductions.chain(writes).all(|(node, neutral)| neutral.is_some_and(|neutral| becomes(node, neutral)))
}

/// A test of a tile; `None` if it always holds.
type Test = Option<NodeId>;

struct Tile<'g> {
    group: &'g mut Group,
    sides: [i64; 2],
    /// Any point of any tile. `Thread` and `Lane` are its place in the tile.
    point: Point,
    is_uniform: Vec<bool>,
    tests: FxHashMap<(NodeId, bool), Test>,
}

impl<'g> Tile<'g> {
    fn new(group: &'g mut Group, rows: i64, columns: i64) -> Self {
        let along = |axis: usize, side: i64, tile: Counter, within: Counter| {
            tile.up_to(group.axes[axis].ceil_div(side)) * side + within.up_to(side)
        };
        let axes = vec![
            Counter::Row.up_to(&group.axes[BATCH]),
            along(ROW, rows, Counter::Block, Counter::Thread),
            along(COLUMN, columns, Counter::Trip, Counter::Lane),
            Counter::Lane.up_to(columns),
        ];
        let (point, (is_uniform, tests)) = (Point::new(axes, Lanes::line(1), []), Default::default());
        let mut tile = Self { group, sides: [rows, columns], point, is_uniform, tests };
        for node in &tile.group.nodes {
            let is_uniform = !matches!(node.kind, Kind::Inner { .. } | Kind::Reduce { .. })
                && node.inputs().iter().all(|&input| tile.is_uniform[input])
                && node.exprs().all(|expr| tile.is_same_all_over(expr));
            tile.is_uniform.push(is_uniform);
        }
        tile
    }

    fn is_same_all_over(&self, expr: &Expr) -> bool {
        !self.point.locate(expr).contains(|atom| Counter::Thread.is(atom) || Counter::Lane.is(atom))
    }

    fn both(&mut self, left: Test, right: Test) -> Test {
        left.zip(right).map(|(left, right)| self.group.map(ScalarOp::And, &[left, right])).or(left).or(right)
    }

    fn either(&mut self, left: Test, right: Test) -> Test {
        Some(self.group.map(ScalarOp::Or, &[left?, right?]))
    }

    /// Fails only if the condition `id` has `value` nowhere in the tile.
    fn can_be(&mut self, id: NodeId, value: bool) -> Test {
        if let Some(&test) = self.tests.get(&(id, value)) {
            return test;
        }
        let node = self.group.nodes[id].clone();
        let test = match (&node.kind, &node.operands[..]) {
            _ if self.is_uniform[id] => Some(self.equals(id, value)),
            (Kind::Map { op: ScalarOp::Not, .. }, &[operand]) => self.can_be(operand, !value),
            (&Kind::Map { op: op @ (ScalarOp::And | ScalarOp::Or), .. }, &[left, right]) => {
                let (left, right) = (self.can_be(left, value), self.can_be(right, value));
                if (op == ScalarOp::And) == value { self.both(left, right) } else { self.either(left, right) }
            }
            (Kind::Holds(guard), _) if node.inputs().iter().all(|&input| self.is_uniform[input]) => {
                let corners = guard.iter().map(|expr| self.extreme(expr, value)).collect::<Option<_>>();
                let holds = corners.map(|corners| self.group.add(Kind::Holds(corners), &[], DType::Bool));
                holds.map(|holds| self.equals(holds, value))
            }
            (&Kind::Map { op: ScalarOp::Le, .. }, &[low, high]) => self.can_be_ordered([low, high], false, value),
            (&Kind::Map { op: ScalarOp::Lt, .. }, &[low, high]) => self.can_be_ordered([low, high], true, value),
            _ => None,
        };
        self.tests.insert((id, value), test);
        test
    }

    /// As [`can_be`](Self::can_be), for `low <= high`, or `low < high` if it `is_strict`.
    fn can_be_ordered(&mut self, [low, high]: [NodeId; 2], is_strict: bool, value: bool) -> Test {
        let (low, high) = (self.ends(low)?, self.ends(high)?);
        let ([least, _], [_, most]) = if value { (low, high) } else { (high, low) };
        let is_possible = self.group.map(if is_strict == value { ScalarOp::Lt } else { ScalarOp::Le }, &[least, most]);
        // The ends of a sum that wraps around inside the tile are out of order, and say nothing.
        let wrap = [low, high].map(|[first, last]| self.group.map(ScalarOp::Lt, &[last, first]));
        Some(wrap.into_iter().fold(is_possible, |any, wraps| self.group.map(ScalarOp::Or, &[any, wraps])))
    }

    /// The smallest and the largest in the tile of a sum of positions and of numbers that are the same all over it, such
    /// as the length of a cache.
    fn ends(&mut self, id: NodeId) -> Option<[NodeId; 2]> {
        let node = Some(self.group.nodes[id].clone()).filter(|node| node.dtype == DType::I64)?;
        match (&node.kind, &node.operands[..]) {
            _ if self.is_uniform[id] => Some([id, id]),
            (Kind::Index(expr), _) if node.inputs().is_empty() => {
                let corners = [self.extreme(expr, false)?, self.extreme(expr, true)?];
                Some(corners.map(|corner| self.group.add(Kind::Index(corner), &[], DType::I64)))
            }
            (&Kind::Map { op: op @ (ScalarOp::Add | ScalarOp::Sub), .. }, &[left, right]) => {
                let (left, mut right) = (self.ends(left)?, self.ends(right)?);
                if op == ScalarOp::Sub {
                    right.reverse();
                }
                Some([0, 1].map(|end| self.group.map(op, &[left[end], right[end]])))
            }
            _ => None,
        }
    }

    fn equals(&mut self, condition: NodeId, value: bool) -> NodeId {
        if value { condition } else { self.group.map(ScalarOp::Not, &[condition]) }
    }

    /// The largest or the smallest that `expr` becomes in the tile, if it changes there at a constant rate.
    fn extreme(&self, expr: &Expr, largest: bool) -> Option<Expr> {
        let reach = |term: &primfuse_dialects::Term| match &term.factors[..] {
            [Atom::Var(var)] if var.kind == VarKind::Axis && var.id != BATCH => {
                let reach = term.coefficient.checked_mul(self.sides[var.id - ROW] - 1)?;
                Some(if largest { reach.max(0) } else { reach.min(0) })
            }
            _ => self.is_same_all_over(&term.clone().into()).then_some(0),
        };
        expr.terms().iter().try_fold(expr.clone(), |extreme, term| Some(extreme + reach(term)?))
    }
}
