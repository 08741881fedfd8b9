//! Fusion groups: scalar expressions over a domain of parallel and reduced axes.
//!
//! `fuse` builds and merges groups, and `schedule` maps them onto a machine. Between the two they are IR functions.

mod axes;
mod bins;
mod copy;
mod directions;
mod fold;
mod function;
pub(crate) mod nest;
mod product;
pub(crate) mod traffic;

use std::hash::{Hash, Hasher};

use indexmap::IndexSet;
use primfuse_dialects::{Atom, Combine, DType, Expr, Fault, Reduction, Scalar, ScalarOp, Value, VarKind};
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

pub(crate) use axes::{Access, Hint, MINOR_ACCESS};
pub(crate) use bins::Bins;
pub(crate) use copy::{Copier, fold_constants};
pub(crate) use directions::SECTOR_BYTES;
pub(crate) use function::{Sites, Written, rename_data};
pub(crate) use primfuse_dialects::Reducer;
pub(crate) use product::Product;

/// A position in [`Group::nodes`]. It is also the id of a [`VarKind::Data`] variable that holds the node's value.
pub(crate) type NodeId = usize;

/// A buffer, numbered by whoever owns the group.
pub(crate) type BufferId = usize;

/// The value that a node was made for, in the function that the group came from. It leads to the user's line, and never
/// tells two nodes apart.
#[derive(Clone, Copy, Debug, Default, Eq)]
pub(crate) struct Site(pub Option<Value>);

impl PartialEq for Site {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Hash for Site {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// The kinds of [`GroupOp`](primfuse_dialects::GroupOp), with data variables named by node rather than by operand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Constant(Scalar),
    /// A symbol whose 64 bits are data rather than a size.
    Bits(Expr),
    Index(Expr),
    Holds(Vec<Expr>),
    Read {
        buffer: BufferId,
        index: Expr,
        guard: Vec<Expr>,
    },
    Map {
        op: ScalarOp,
        approx: bool,
    },
    /// One part of a reducer's final state. The operands are an element, or all the parts of a partial state.
    Reduce {
        reducer: Reducer,
        part: usize,
    },
    /// The sum of two factors' products along the inner position.
    Inner {
        depth: i64,
        approx: bool,
    },
    Scan(Combine),
    Sort,
    Check(Fault),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub kind: Kind,
    pub operands: SmallVec<[NodeId; 3]>,
    pub dtype: DType,
    pub site: Site,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Write {
    pub buffer: BufferId,
    pub index: Expr,
    pub value: NodeId,
    pub combine: Option<Combine>,
    pub per_row: bool,
    pub bins: Option<usize>,
}

/// Nodes are unique and come after their inputs. A *row* is one point of the parallel axes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Group {
    /// The extents, outermost first: the parallel axes, then the reduced ones.
    pub axes: Vec<Expr>,
    /// How many of the axes are parallel.
    pub parallel: usize,
    pub nodes: IndexSet<Node, FxBuildHasher>,
    pub writes: Vec<Write>,
    /// What new nodes are given.
    pub site: Site,
}

/// When a node can be computed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timing {
    /// Whether its value changes within a row.
    pub varies: bool,
    /// The number of passes over the row that must end first.
    pub level: usize,
}

/// The nodes whose values `expr` needs.
pub(crate) fn data_of(expr: &Expr) -> SmallVec<[NodeId; 3]> {
    let mut data = SmallVec::new();
    data_inputs(expr, &mut data);
    data
}

fn data_inputs(expr: &Expr, inputs: &mut SmallVec<[NodeId; 3]>) {
    expr.visit(&mut |atom| match atom {
        Atom::Var(var) if var.kind == VarKind::Data && !inputs.contains(&var.id) => inputs.push(var.id),
        _ => {}
    });
}

impl Node {
    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        let (first, rest): (Option<&Expr>, &[Expr]) = match &self.kind {
            Kind::Bits(expr) | Kind::Index(expr) => (Some(expr), &[]),
            Kind::Holds(guard) => (None, guard),
            Kind::Read { index, guard, .. } => (Some(index), guard),
            _ => (None, &[]),
        };
        first.into_iter().chain(rest)
    }

    /// Whether the one of its [`exprs`](Self::exprs) at `position` is a condition.
    pub fn is_guard(&self, position: usize) -> bool {
        position > 0 || matches!(self.kind, Kind::Holds(_))
    }

    /// The operands, and the nodes that its expressions name.
    pub fn inputs(&self) -> SmallVec<[NodeId; 3]> {
        let mut inputs = self.operands.clone();
        self.exprs().for_each(|expr| data_inputs(expr, &mut inputs));
        inputs
    }

    /// The buffer that it reads.
    pub fn buffer(&self) -> Option<BufferId> {
        if let Kind::Read { buffer, .. } = self.kind { Some(buffer) } else { None }
    }

    /// Its instructions, roughly. All but arithmetic counts as one.
    pub fn cost(&self) -> u32 {
        if let Kind::Map { op, .. } = self.kind { op.cost() } else { 1 }
    }

    pub fn is_map(&self, wanted: ScalarOp) -> bool {
        matches!(self.kind, Kind::Map { op, .. } if op == wanted)
    }
}

impl Write {
    pub fn new(buffer: BufferId, index: Expr, value: NodeId, per_row: bool) -> Self {
        Self { buffer, index, value, combine: None, per_row, bins: None }
    }

    /// The value, and the nodes that the index names.
    pub fn inputs(&self) -> SmallVec<[NodeId; 3]> {
        let mut inputs = SmallVec::new();
        data_inputs(&self.index, &mut inputs);
        inputs.insert(0, self.value);
        inputs
    }
}

impl Group {
    pub fn new(parallel: &[Expr], reduced: &[Expr]) -> Self {
        Self { axes: [parallel, reduced].concat(), parallel: parallel.len(), ..Self::default() }
    }

    pub fn parallel_axes(&self) -> &[Expr] {
        &self.axes[..self.parallel]
    }

    pub fn reduced_axes(&self) -> &[Expr] {
        &self.axes[self.parallel..]
    }

    pub fn is_reduction(&self) -> bool {
        self.parallel < self.axes.len()
    }

    /// Whether it has a scan or a sort, to which the order of a row's elements matters.
    pub fn is_ordered(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.kind, Kind::Scan(_) | Kind::Sort))
    }

    pub fn has_sort(&self) -> bool {
        self.nodes.iter().any(|node| node.kind == Kind::Sort)
    }

    /// Whether `node` is a product that is written `fma(a, b, -0.0)`. It belongs to the same op as its sum, and need not
    /// be rounded before it joins that.
    pub fn is_unrounded_product(&self, node: NodeId) -> bool {
        let node = &self.nodes[node];
        node.is_map(ScalarOp::Fma) && self.nodes[node.operands[2]].kind == Kind::Constant(Scalar::Float(-0.0))
    }

    pub fn reductions(&self) -> impl Iterator<Item = NodeId> {
        (0..self.nodes.len()).filter(|&id| matches!(self.nodes[id].kind, Kind::Reduce { .. }))
    }

    /// Whether one pass of float sums is all the reducing that it does, with no element waiting for them.
    pub fn has_only_plain_sums(&self) -> bool {
        let timings = self.timings();
        let plain_sum = Kind::Reduce { reducer: Reducer::Plain(Reduction::Sum), part: 0 };
        let is_plain =
            |id: NodeId| self.nodes[id].kind == plain_sum && self.nodes[id].dtype.is_float() && timings[id].level == 1;
        let is_early = |write: &Write| write.bins.is_none() && (write.per_row || timings[write.value].level == 0);
        self.reductions().next().is_some()
            && !self.is_nest()
            && !self.is_ordered()
            && self.reductions().all(is_plain)
            && self.writes.iter().all(is_early)
    }

    pub fn rows(&self) -> Expr {
        Expr::product(self.parallel_axes())
    }

    pub fn row_length(&self) -> Expr {
        Expr::product(self.reduced_axes())
    }

    /// The position along each axis.
    pub fn positions(&self) -> Vec<Expr> {
        self.axes.iter().enumerate().map(|(id, extent)| Expr::axis(id, extent)).collect()
    }

    /// The position along each parallel axis, from a row-major number over each of some lists of them.
    pub fn row_at(&self, numbers: &[(&[usize], &Expr)]) -> Vec<Expr> {
        let mut position = vec![Expr::ZERO; self.parallel];
        for (axes, number) in numbers {
            axes.iter().zip(number.unflatten(&self.extents(axes))).for_each(|(&axis, at)| position[axis] = at);
        }
        position
    }

    pub fn add(&mut self, kind: Kind, operands: &[NodeId], dtype: DType) -> NodeId {
        self.nodes.insert_full(Node { kind, operands: operands.into(), dtype, site: self.site }).0
    }

    pub fn constant(&mut self, value: impl Into<Scalar>, dtype: DType) -> NodeId {
        self.add(Kind::Constant(value.into().cast(dtype)), &[], dtype)
    }

    pub fn index(&mut self, value: Expr) -> NodeId {
        match value.as_const() {
            Some(value) => self.constant(value, DType::I64),
            None => self.add(Kind::Index(value), &[], DType::I64),
        }
    }

    pub fn read(&mut self, buffer: BufferId, index: Expr, dtype: DType) -> NodeId {
        self.add(Kind::Read { buffer, index, guard: Vec::new() }, &[], dtype)
    }

    /// An exact elementwise op, other than a conversion.
    pub fn map(&mut self, op: ScalarOp, operands: &[NodeId]) -> NodeId {
        let dtypes: Vec<DType> = operands.iter().map(|&operand| self.nodes[operand].dtype).collect();
        let dtype = op.result_dtype(&dtypes, dtypes[0]).unwrap_or(dtypes[0]);
        self.add(Kind::Map { op, approx: false }, operands, dtype)
    }

    pub fn convert(&mut self, node: NodeId, dtype: DType) -> NodeId {
        if self.nodes[node].dtype == dtype {
            node
        } else {
            self.add(Kind::Map { op: ScalarOp::Convert, approx: false }, &[node], dtype)
        }
    }

    /// The value of `dtype` whose bits the symbol `bits` holds.
    pub fn decode(&mut self, bits: Expr, dtype: DType) -> NodeId {
        let mut node = self.add(Kind::Bits(bits), &[], DType::I64);
        let integer = if dtype.is_float() { dtype.bits() } else { dtype };
        for (op, dtype) in [(ScalarOp::Convert, integer), (ScalarOp::Bitcast, dtype)] {
            if self.nodes[node].dtype != dtype {
                node = self.add(Kind::Map { op, approx: false }, &[node], dtype);
            }
        }
        node
    }

    /// The buffers that it reads, with repeats.
    pub fn read_buffers(&self) -> impl Iterator<Item = BufferId> {
        self.nodes.iter().filter_map(Node::buffer)
    }

    /// Every expression in its nodes and writes.
    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        self.nodes.iter().flat_map(Node::exprs).chain(self.writes.iter().map(|write| &write.index))
    }

    /// Marks the nodes that `roots` need, looking no further than those for which `known` holds.
    pub fn needed_by(&self, roots: impl IntoIterator<Item = NodeId>, known: impl Fn(NodeId) -> bool) -> Vec<bool> {
        let mut needed = vec![false; self.nodes.len()];
        roots.into_iter().for_each(|root| needed[root] = true);
        for id in (0..self.nodes.len()).rev() {
            if needed[id] && !known(id) {
                self.nodes[id].inputs().into_iter().for_each(|input| needed[input] = true);
            }
        }
        needed
    }

    pub fn timings(&self) -> Vec<Timing> {
        let is_reduced =
            |atom: &Atom| matches!(atom, Atom::Var(var) if var.kind == VarKind::Axis && var.id >= self.parallel);
        let mut timings: Vec<Timing> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            let inputs = node.inputs();
            let level = inputs.iter().map(|&input| timings[input].level).max().unwrap_or(0);
            timings.push(match node.kind {
                Kind::Reduce { .. } => Timing { varies: false, level: level + 1 },
                Kind::Scan(_) | Kind::Sort | Kind::Inner { .. } => Timing { varies: true, level },
                _ => {
                    let own = node.exprs().any(|expr| expr.contains(is_reduced));
                    Timing { varies: own || inputs.iter().any(|&input| timings[input].varies), level }
                }
            });
        }
        timings
    }

    /// The number of passes over the row that end before `write` happens.
    pub fn write_level(&self, write: &Write, timings: &[Timing]) -> usize {
        let of_elements = || self.writes.iter().filter(|other| !other.per_row);
        let level = |write: &Write| write.inputs().iter().map(|&input| timings[input].level).max().unwrap_or(0);
        if self.read_buffers().any(|buffer| buffer == write.buffer) {
            // A write in place waits for the last pass that has other work, which may read the old value again.
            let reducing = self.reductions().map(|id| timings[id].level - 1);
            return of_elements().map(level).chain(reducing).max().unwrap_or(0);
        }
        // The fields of a record wait for each other, or each pass would write a part of every line.
        of_elements().filter(|other| other.buffer == write.buffer).map(level).max().unwrap_or(0)
    }

    /// The group without the nodes that no write needs.
    pub fn pruned(&self) -> Self {
        self.remapped(Self::new(self.parallel_axes(), self.reduced_axes()), &self.positions())
    }

    /// This group's writes added to `target`, with each axis replaced by an expression over the axes of `target`.
    pub fn remapped(&self, mut target: Self, positions: &[Expr]) -> Self {
        Copier::new(self, positions).copy_writes(&mut target, &mut |_, _, _| None);
        target
    }
}
