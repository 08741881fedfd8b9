//! Groups in which reductions nest: each point holds sums of its own, and a row's accumulators may be vectors.
//!
//! A *nest* has three axes: a batch, rows, and the columns that it reduces. Some nodes have a fourth, the *inner*
//! position `k`. Attention, at row `m` and column `n`:
//!
//! ```text
//! s = inner(q[m, k], key[n, k])      sums over k: a score
//! w = exp(s - max(s))                pointwise ops and plain reductions, as in any group
//! out[m, k] = dot(w, v[n, k])        sums over n, for each k
//! ```

use primfuse_dialects::{Atom, Error, Expr, Result, ScalarOp, VarKind, ensure};

use super::{Group, Kind, NodeId, Reducer, Write};

pub(crate) const BATCH: usize = 0;
pub(crate) const ROW: usize = 1;
pub(crate) const COLUMN: usize = 2;
/// The largest extent of the inner position. A row's factors and sums stay on chip.
pub(crate) const MAX_WIDTH: i64 = 256;

pub(crate) fn inner(extent: i64) -> Expr {
    Expr::var(VarKind::Inner, 0, extent)
}

/// The extent of the inner position, if `expr` names it.
pub(crate) fn width_of(expr: &Expr) -> Option<i64> {
    let mut width = None;
    expr.visit(&mut |atom| match atom {
        Atom::Var(var) if var.kind == VarKind::Inner => width = var.extent.as_const(),
        _ => {}
    });
    width
}

pub(crate) fn moves_along(expr: &Expr, axis: usize) -> bool {
    expr.contains(|atom| matches!(atom, Atom::Var(var) if var.kind == VarKind::Axis && var.id == axis))
}

/// A vector for each row, or for each column, of which a tile is kept on chip.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Factor {
    pub node: NodeId,
    pub width: i64,
}

/// A product at each point.
#[derive(Clone, Copy)]
pub(crate) struct Score {
    pub node: NodeId,
    pub of_row: Factor,
    pub of_column: Factor,
}

pub(crate) struct Nest {
    pub scores: Vec<Score>,
    /// The column factor of each accumulator that is a vector.
    pub values: Vec<Factor>,
    /// For each node, the extent of the inner position if it has one.
    pub widths: Vec<Option<i64>>,
    pub allows_tf32: bool,
}

impl Group {
    pub fn is_nest(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.kind, Kind::Inner { .. }))
    }

    /// Whether anything in it has a meaning only in a nest.
    pub fn needs_nest(&self) -> bool {
        self.is_nest()
            || self.exprs().any(|expr| width_of(expr).is_some())
            || self.nodes.iter().any(|node| matches!(node.kind, Kind::Reduce { reducer: Reducer::DotExp, .. }))
    }

    /// What `node` is a conversion of, if that is a narrower float.
    pub fn before_widening(&self, node: NodeId) -> NodeId {
        let own = &self.nodes[node];
        match own.operands[..] {
            [source] if own.is_map(ScalarOp::Convert) && self.nodes[source].dtype.is_half() => source,
            _ => node,
        }
    }

    /// The writes of the rows: those of numbers, and then those of vectors of each extent.
    pub fn row_writes_by_width(&self) -> Vec<Vec<&Write>> {
        let mut writes: Vec<&Write> = self.writes.iter().filter(|write| write.per_row).collect();
        writes.sort_by_key(|write| width_of(&write.index));
        writes.chunk_by(|left, right| width_of(&left.index) == width_of(&right.index)).map(<[_]>::to_vec).collect()
    }

    pub fn as_nest(&self) -> Result<Nest> {
        ensure!((self.parallel, self.axes.len()) == (2, 3), "a nest has a batch, rows, and one reduced axis");
        ensure!(self.is_nest() && !self.is_ordered(), "a nest has an inner product, and no scan");
        let (moves, timings) = (self.axes_of_nodes(), self.timings());
        let mut nest = Nest { scores: Vec::new(), values: Vec::new(), widths: Vec::new(), allows_tf32: true };
        let mut has_score: Vec<bool> = Vec::with_capacity(self.nodes.len());
        for (id, node) in self.nodes.iter().enumerate() {
            let factor = |node: NodeId, width: i64, still_along: usize| {
                let is_plain = moves[node] >> still_along & 1 == 0 && timings[node].level == 0 && !has_score[node];
                ensure!(is_plain, "a factor of a nest depends on its row or its column, and on no sum");
                ensure!(nest.widths[node].is_none_or(|own| own == width), "inner positions differ in extent");
                ensure!(width <= MAX_WIDTH, "an inner position has an extent of at most {MAX_WIDTH}");
                Ok(Factor { node, width })
            };
            let inputs = node.inputs();
            let mut widths =
                inputs.iter().filter_map(|&input| nest.widths[input]).chain(node.exprs().filter_map(width_of));
            let mut width = widths.next();
            ensure!(widths.all(|other| Some(other) == width), "inner positions differ in extent");
            match (&node.kind, &node.operands[..]) {
                (&Kind::Inner { depth, approx }, &[left, right]) => {
                    let (of_row, of_column) = (factor(left, depth, COLUMN)?, factor(right, depth, ROW)?);
                    nest.scores.push(Score { node: id, of_row, of_column });
                    nest.allows_tf32 &= approx;
                    width = None;
                }
                (&Kind::Reduce { reducer: reducer @ (Reducer::Dot | Reducer::DotExp), part }, &[weight, value])
                    if nest.widths[weight].is_none() && width.is_some() =>
                {
                    let value = factor(value, width.unwrap_or(1), ROW)?;
                    width = width.filter(|_| part + 1 == reducer.parts());
                    nest.values.extend(width.map(|_| value));
                }
                (&Kind::Reduce { reducer, .. }, operands) => {
                    let is_scalar = match reducer {
                        Reducer::Plain(kind) => !kind.is_positional(),
                        Reducer::SumExp => operands.len() == 1,
                        _ => reducer == Reducer::Dot,
                    };
                    ensure!(is_scalar && width.is_none(), "a nest cannot have this reduction");
                }
                _ => {}
            }
            nest.widths.push(width);
            has_score.push(matches!(node.kind, Kind::Inner { .. }) || inputs.iter().any(|&input| has_score[input]));
        }
        let fits = self.writes.iter().all(|write| {
            let width = width_of(&write.index);
            let is_its_own = |&input: &NodeId| nest.widths[input].is_none_or(|own| Some(own) == width);
            let is_of_row =
                || !moves_along(&write.index, COLUMN) && write.inputs().iter().all(|&id| !timings[id].varies);
            write.bins.is_none()
                && write.inputs().iter().all(is_its_own)
                && if write.per_row { is_of_row() } else { width.is_none() }
        });
        if fits {
            Ok(nest)
        } else {
            Err(Error::invalid("a nest writes a number for each point, or a vector for each row"))
        }
    }
}

impl Nest {
    /// The distinct factors of the rows.
    pub fn row_factors(&self) -> Vec<Factor> {
        distinct(self.scores.iter().map(|score| score.of_row))
    }

    /// The distinct factors of the columns.
    pub fn column_factors(&self) -> Vec<Factor> {
        distinct(self.scores.iter().map(|score| score.of_column).chain(self.values.iter().copied()))
    }
}

fn distinct(factors: impl Iterator<Item = Factor>) -> Vec<Factor> {
    factors.fold(Vec::new(), |mut seen, factor| {
        seen.extend((!seen.contains(&factor)).then_some(factor));
        seen
    })
}
