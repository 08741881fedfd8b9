//! Chains of views, and work that moves below a broadcast.

use egg::Id;
use primfuse_dialects::{Expr, Prim};

use super::{Graph, Node, Rule, VIEWS, elementwise, function};
use crate::simplify::graph::with_shape;

pub fn rules() -> Vec<Rule> {
    vec![
        function("view of everything in place", VIEWS.into_iter().chain(["cat"]), identity),
        function("view of a like view", VIEWS, compose),
        function("broadcast of added ones", ["broadcast"], broadcast_reshape),
        function("permute of a broadcast", ["permute"], permute_broadcast),
        function("slice of one part", ["slice"], slice_cat),
        function("work below a broadcast", elementwise(), below_broadcast),
    ]
}

fn identity(graph: &mut Graph, node: &Node) -> Option<Id> {
    let moves_nothing = match node.prim()? {
        Prim::Permute { dims } => dims.is_sorted(),
        Prim::Slice { starts, steps } => starts.iter().all(|start| *start == 0) && steps.iter().all(|step| *step == 1),
        Prim::Cat { .. } => node.operands.len() == 1,
        _ => true,
    };
    (moves_nothing && graph.ty(node.operands[0]) == node.ty).then_some(node.operands[0])
}

/// The entries of `table` at `positions`.
fn lookup(table: &[usize], positions: &[usize]) -> Vec<usize> {
    positions.iter().map(|&position| table[position]).collect()
}

fn compose(graph: &mut Graph, node: &Node) -> Option<Id> {
    let inner = graph.defined_by(node.operands[0], node.name())?;
    let composed = match (inner.prim()?, node.prim()?) {
        (Prim::Broadcast { dims: first }, Prim::Broadcast { dims }) => Prim::Broadcast { dims: lookup(dims, first) },
        (Prim::Permute { dims: first }, Prim::Permute { dims }) => Prim::Permute { dims: lookup(first, dims) },
        (Prim::Slice { starts: origins, steps: strides }, Prim::Slice { starts, steps }) => Prim::Slice {
            starts: (0..starts.len()).map(|dim| &origins[dim] + &strides[dim] * &starts[dim]).collect(),
            steps: strides.iter().zip(steps).map(|(stride, step)| stride * step).collect(),
        },
        _ => Prim::Reshape,
    };
    Some(graph.add(composed, &inner.operands, &node.ty))
}

/// A reshape that only inserts extents of 1, as `keepdim` does, is part of the broadcast after it.
fn broadcast_reshape(graph: &mut Graph, node: &Node) -> Option<Id> {
    let (Prim::Broadcast { dims }, reshape) = (node.prim()?, graph.defined_by(node.operands[0], "reshape")?) else {
        return None;
    };
    let source = graph.ty(reshape.operands[0]);
    let mut kept = Vec::new();
    for (extent, &dim) in reshape.ty.shape.iter().zip(dims) {
        if source.shape.get(kept.len()) == Some(extent) {
            kept.push(dim);
        } else if *extent != 1 {
            return None;
        }
    }
    (kept.len() == source.rank()).then(|| graph.add(Prim::Broadcast { dims: kept }, &reshape.operands, &node.ty))
}

fn permute_broadcast(graph: &mut Graph, node: &Node) -> Option<Id> {
    let inner = graph.defined_by(node.operands[0], "broadcast")?;
    let (Prim::Broadcast { dims }, Prim::Permute { dims: order }) = (inner.prim()?, node.prim()?) else { return None };
    let dims: Vec<usize> = dims.iter().filter_map(|dim| order.iter().position(|source| source == dim)).collect();
    dims.is_sorted().then(|| graph.add(Prim::Broadcast { dims }, &inner.operands, &node.ty))
}

/// A slice that provably lies within one part of a `cat` needs only that part.
fn slice_cat(graph: &mut Graph, node: &Node) -> Option<Id> {
    const MAX_PARTS: usize = 64;
    let cat = graph.defined_by(node.operands[0], "cat")?;
    let (&Prim::Cat { dim }, Prim::Slice { starts, steps }) = (cat.prim()?, node.prim()?) else { return None };
    let (mut starts, span) = (starts.clone(), &steps[dim] * (&node.ty.shape[dim] - 1));
    for &part in cat.operands.iter().take(MAX_PARTS) {
        let extent = &graph.ty(part).shape[dim];
        if starts[dim].is_within(extent) && (&starts[dim] + &span).is_within(extent) {
            return Some(graph.add(Prim::Slice { starts, steps: steps.clone() }, &[part], &node.ty));
        }
        starts[dim] = &starts[dim] - extent;
    }
    None
}

/// An op on broadcasts, and constants, is the broadcast of that op on the largest of their sources.
fn below_broadcast(graph: &mut Graph, node: &Node) -> Option<Id> {
    let varying = node.operands.iter().filter(|&&operand| graph.constant(operand).is_none());
    let broadcasts = varying.map(|&operand| Spread::of(graph, operand)).collect::<Option<Vec<_>>>()?;
    let widest = broadcasts.iter().max_by_key(|spread| (graph.elements(spread.source), spread.dims.len()))?;
    let placements = broadcasts.iter().map(|spread| spread.dims_within(widest)).collect::<Option<Vec<_>>>()?;

    let mut sources = broadcasts.iter().zip(placements);
    let mut operands = Vec::new();
    for &operand in &node.operands {
        let ty = with_shape(&graph.ty(operand), &widest.shape);
        operands.push(match graph.constant(operand) {
            Some(value) => graph.add_constant(value, &ty),
            None => match sources.next()? {
                (spread, _) if spread.shape == widest.shape => spread.source,
                (spread, dims) => graph.add(Prim::Broadcast { dims }, &[spread.source], &ty),
            },
        });
    }
    let small = graph.add(node.kind()?.clone(), &operands, &with_shape(&node.ty, &widest.shape));
    Some(graph.add(Prim::Broadcast { dims: widest.dims.clone() }, &[small], &node.ty))
}

/// A broadcast: its source, that source's shape, and where the source's dimensions go.
struct Spread {
    source: Id,
    shape: Vec<Expr>,
    dims: Vec<usize>,
}

impl Spread {
    fn of(graph: &Graph, id: Id) -> Option<Self> {
        let node = graph.defined_by(id, "broadcast")?;
        let (Prim::Broadcast { dims }, source) = (node.prim()?, node.operands[0]) else { return None };
        Some(Self { source, shape: graph.ty(source).shape.clone(), dims: dims.clone() })
    }

    /// The `dims` that broadcast this source to the source of `wider`, if it fits there.
    fn dims_within(&self, wider: &Self) -> Option<Vec<usize>> {
        let place = |(dim, extent): (&usize, &Expr)| {
            wider.dims.iter().position(|own| own == dim).filter(|&at| *extent == 1 || *extent == wider.shape[at])
        };
        self.dims.iter().zip(&self.shape).map(place).collect()
    }
}
