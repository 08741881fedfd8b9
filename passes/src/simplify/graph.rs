//! The e-graph of prims, and the questions that rules ask of it.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use egg::{Analysis, DidMerge, EGraph, Id, Language};
use primfuse_dialects::{DType, Expr, OpKind, Prim, Scalar, ScalarOp, Sizes, TensorType, Type, Value, interrupt};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

/// How many of a class's nodes a rule looks at, so that a large class cannot make matching quadratic.
const MAX_ALTERNATIVES: usize = 16;

/// A shared value that compares by its number, which gives egg the cheap, total order that it needs.
#[derive(Debug)]
pub struct Interned<T>(usize, Arc<T>);

impl<T: Eq + Hash> Interned<T> {
    fn new(table: &mut FxHashMap<Arc<T>, usize>, value: Arc<T>) -> Self {
        let next = table.len();
        Self(*table.entry(value.clone()).or_insert(next), value)
    }
}

impl Interned<TensorType> {
    pub fn to_type(&self) -> Type {
        Type::Tensor(self.1.clone())
    }
}

impl<T> Clone for Interned<T> {
    fn clone(&self) -> Self {
        Self(self.0, self.1.clone())
    }
}

impl<T> Deref for Interned<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.1
    }
}

impl<T> Eq for Interned<T> {}

impl<T> PartialEq for Interned<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Ord for Interned<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

impl<T> PartialOrd for Interned<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> Hash for Interned<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

/// What a node computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Head {
    /// A parameter, or a result of a pinned op.
    Leaf(Value),
    /// A pure op, with its attributes and its `approx` mark.
    Op(Interned<OpKind>),
}

/// An op on classes. All the nodes of a class have one type, which has no layout.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Node {
    pub head: Head,
    pub ty: Interned<TensorType>,
    pub operands: SmallVec<[Id; 3]>,
}

impl Node {
    pub fn kind(&self) -> Option<&OpKind> {
        if let Head::Op(kind) = &self.head { Some(kind) } else { None }
    }

    pub fn prim(&self) -> Option<&Prim> {
        if let OpKind::Prim(prim) = self.kind()? { Some(prim) } else { None }
    }

    pub fn scalar_op(&self) -> Option<ScalarOp> {
        if let OpKind::Scalar { op, .. } = self.kind()? { Some(*op) } else { None }
    }

    /// The op's name without its dialect; empty for a leaf.
    pub fn name(&self) -> &'static str {
        self.scalar_op().map(ScalarOp::name).or_else(|| self.prim().map(Prim::name)).unwrap_or("")
    }

    /// Whether this only rearranges its one operand, and so becomes part of an index.
    pub fn is_view(&self) -> bool {
        matches!(self.prim(), Some(Prim::Broadcast { .. } | Prim::Permute { .. } | Prim::Reshape | Prim::Slice { .. }))
    }
}

impl Language for Node {
    type Discriminant = Head;

    fn discriminant(&self) -> Head {
        self.head.clone()
    }

    fn matches(&self, other: &Self) -> bool {
        self.head == other.head && self.ty == other.ty && self.operands.len() == other.operands.len()
    }

    fn children(&self) -> &[Id] {
        &self.operands
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.operands
    }
}

/// Knows the classes that hold one number everywhere.
struct Constants;

impl Analysis<Node> for Constants {
    type Data = Option<Scalar>;

    fn make(_: &mut EGraph<Node, Self>, node: &Node, _: Id) -> Self::Data {
        if let Prim::Constant { value } = node.prim()? { Some(*value) } else { None }
    }

    fn merge(&mut self, into: &mut Self::Data, from: Self::Data) -> DidMerge {
        egg::merge_option(into, from, |_, _| DidMerge(false, false))
    }
}

/// An e-graph. An id names the node that was added under it, and also that node's class.
pub struct Graph<'a> {
    egraph: EGraph<Node, Constants>,
    kinds: FxHashMap<Arc<OpKind>, usize>,
    types: FxHashMap<Arc<TensorType>, usize>,
    sizes: &'a Sizes,
    /// The classes that the program puts in memory, or is likely to, as far as they have arrived.
    pub stored: FxHashSet<Id>,
}

impl<'a> Graph<'a> {
    pub fn new(sizes: &'a Sizes) -> Self {
        let (kinds, types, stored) = Default::default();
        Self { egraph: EGraph::new(Constants), kinds, types, sizes, stored }
    }

    /// The number of nodes, whose ids count up from zero.
    pub fn len(&self) -> usize {
        self.egraph.nodes().len()
    }

    pub fn node(&self, id: Id) -> &Node {
        self.egraph.id_to_node(id)
    }

    /// The one id that stands for the class of `id`.
    pub fn class(&self, id: Id) -> Id {
        self.egraph.find(id)
    }

    pub fn ty(&self, id: Id) -> Interned<TensorType> {
        self.node(id).ty.clone()
    }

    /// The number of elements, under the hints.
    pub fn elements(&self, id: Id) -> u64 {
        self.node(id).ty.shape.iter().fold(1, |count, extent| count.saturating_mul(self.sizes.hint(extent) as u64))
    }

    pub fn constant(&self, id: Id) -> Option<Scalar> {
        self.egraph[id].data
    }

    /// The ways to compute the class of `id`.
    pub fn alternatives(&self, id: Id) -> impl Iterator<Item = &Node> {
        self.egraph[id].nodes.iter().take(MAX_ALTERNATIVES)
    }

    /// Of the ways to compute `id` by the op `name`, the one that reaches furthest back in a chain.
    pub fn defined_by(&self, id: Id, name: &str) -> Option<Node> {
        let reach = |node: &&Node| node.operands.first().map(|&operand| self.class(operand));
        let earlier = |node: &&Node| node.name() == name && reach(node) < Some(self.class(id));
        let mut named = self.alternatives(id).filter(|node| node.name() == name);
        self.alternatives(id).filter(earlier).min_by_key(reach).or_else(|| named.next()).cloned()
    }

    pub fn leaf(&mut self, value: Value, ty: &TensorType) -> Id {
        let ty = Interned::new(&mut self.types, TensorType::new(ty.dtype, &*ty.shape, ty.device).into());
        self.egraph.add(Node { head: Head::Leaf(value), ty, operands: SmallVec::new() })
    }

    pub fn add(&mut self, kind: impl Into<OpKind>, operands: &[Id], ty: &TensorType) -> Id {
        interrupt::checkpoint();
        let head = Head::Op(Interned::new(&mut self.kinds, kind.into().into()));
        let ty = match self.types.get_key_value(ty) {
            Some((known, &number)) => Interned(number, known.clone()),
            None => Interned::new(&mut self.types, ty.clone().into()),
        };
        let operands = operands.iter().map(|&operand| self.class(operand)).collect();
        self.egraph.add(Node { head, ty, operands })
    }

    pub fn add_constant(&mut self, value: Scalar, ty: &TensorType) -> Id {
        self.add(Prim::Constant { value: value.cast(ty.dtype) }, &[], ty)
    }

    pub fn union(&mut self, older: Id, newer: Id) {
        debug_assert_eq!(*self.ty(older), *self.ty(newer), "a rule changed a type");
        self.egraph.union(older, newer);
    }

    /// Merges the classes that unions have made equal by way of their operands.
    pub fn restore_congruence(&mut self) {
        self.egraph.rebuild();
    }
}

pub fn with_dtype(ty: &TensorType, dtype: DType) -> TensorType {
    TensorType::new(dtype, &*ty.shape, ty.device)
}

pub fn with_shape(ty: &TensorType, shape: &[Expr]) -> TensorType {
    TensorType::new(ty.dtype, shape, ty.device)
}
