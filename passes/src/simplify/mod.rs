//! Simplification by equality saturation.
//!
//! The pure ops go into one e-graph, in order. Each is saturated as it arrives: the rules run on it, and then on what
//! they add, until nothing is new or a limit is reached. Its operands are saturated already, so one pass suffices and
//! the time is linear. Everything else is *pinned*: it keeps its place, and its results are leaves of the e-graph.

mod extract;
mod graph;
mod pattern;
mod rules;
#[cfg(test)]
mod tests;

use egg::Id;
use graph::{Graph, Head};
use primfuse_dialects::{Builder, Function, FunctionKind, Op, OpKind, Prim, Result, Val, Value, ensure};
use rules::RuleSet;
use rustc_hash::FxHashSet;

/// How many times rules run on the results of rules.
const MAX_ITERATIONS: usize = 6;
/// How many nodes rules may add for one op.
const MAX_NODES_PER_OP: usize = 48;

/// Rewrites a program of prims into a cheaper one that gives the same results.
///
/// `fast_math` also allows rewrites that reassociate, drop roundings, or mistreat NaN, infinities and signed zeros.
pub fn simplify(function: &Function, fast_math: bool) -> Result<Function> {
    simplify_with(function, &RuleSet::new(rules::all().iter().filter(|rule| fast_math || !rule.needs_fast_math())))
}

fn simplify_with(function: &Function, rules: &RuleSet) -> Result<Function> {
    ensure!(function.kind == FunctionKind::Program, "only a `func` can be simplified");
    let mut function = function.clone();
    function.remove_dead_ops();
    Saturation::of(&function, rules).rebuild()
}

/// What gives values. Their order puts every class after the classes that it may be computed from.
#[derive(Clone, Copy)]
enum Definition {
    /// The class of this node.
    Node(Id),
    /// The pinned op at this position.
    Pinned(usize),
}

struct Saturation<'a> {
    function: &'a Function,
    rules: &'a RuleSet<'a>,
    graph: Graph<'a>,
    definitions: Vec<Definition>,
    /// For each tensor value, its node.
    nodes: Vec<Option<Id>>,
    /// For each node, the position of the op that it came from.
    origins: Vec<usize>,
}

impl<'a> Saturation<'a> {
    fn of(function: &'a Function, rules: &'a RuleSet) -> Self {
        let (graph, nodes) = (Graph::new(&function.sizes), vec![None; function.types.len()]);
        let mut this = Self { function, rules, graph, definitions: Vec::new(), nodes, origins: Vec::new() };
        this.add_leaves(&function.body.params);
        // Fusion often stores what is padded, for the windows over it.
        let may_store = |op: &&Op| {
            matches!(op.kind, OpKind::Prim(Prim::Materialize)) || matches!(op.kind, OpKind::Prim(Prim::Cat { .. }))
        };
        let stored =
            FxHashSet::from_iter(function.body.ops.iter().filter(may_store).flat_map(|op| op.operands.iter().copied()));
        for (position, op) in function.body.ops.iter().enumerate() {
            if this.add_pure(op).is_none() {
                this.definitions.push(Definition::Pinned(position));
                this.add_leaves(&op.results);
            }
            let classes = Vec::from_iter(this.classes(op.results.iter().filter(|result| stored.contains(result))));
            this.graph.stored.extend(classes);
            this.origins.resize(this.graph.len(), position);
        }
        this.graph.restore_congruence();
        this
    }

    fn add_leaves(&mut self, values: &[Value]) {
        for &value in values {
            self.nodes[value.index()] = self.function.ty(value).as_tensor().map(|ty| self.graph.leaf(value, ty));
            self.definitions.extend(self.nodes[value.index()].map(Definition::Node));
        }
    }

    /// Adds and saturates `op`, unless it must be pinned: it is opaque, or its result is not a tensor out of memory.
    fn add_pure(&mut self, op: &Op) -> Option<()> {
        let (OpKind::Scalar { .. } | OpKind::Prim(_), &[result]) = (&op.kind, &op.results[..]) else { return None };
        let ty = self.function.ty(result).as_tensor().filter(|ty| ty.layout.is_none())?;
        let operands = op.operands.iter().map(|operand| self.nodes[operand.index()]).collect::<Option<Vec<_>>>()?;
        let known = self.graph.len();
        let id = self.graph.add(op.kind.clone(), &operands, ty);
        if self.graph.len() > known {
            self.saturate(id, MAX_ITERATIONS, known + MAX_NODES_PER_OP);
        }
        self.nodes[result.index()] = Some(id);
        self.definitions.push(Definition::Node(id));
        Some(())
    }

    fn saturate(&mut self, id: Id, iterations: usize, max_nodes: usize) {
        let node = self.graph.node(id).clone();
        for rule in self.rules.matching(&node) {
            let known = self.graph.len();
            if iterations == 0 || known >= max_nodes || self.graph.constant(id).is_some() {
                return;
            }
            let Some(equal) = rule.apply(&mut self.graph, &node) else { continue };
            self.graph.union(equal, id);
            for added in (known..self.graph.len()).map(Id::from) {
                self.saturate(added, iterations - 1, max_nodes);
                if self.graph.class(added) != self.graph.class(id) {
                    self.definitions.push(Definition::Node(added));
                }
            }
        }
    }

    fn classes<'v>(&self, values: impl IntoIterator<Item = &'v Value>) -> impl Iterator<Item = Id> {
        values.into_iter().filter_map(|value| self.nodes[value.index()]).map(|id| self.graph.class(id))
    }

    /// The cheapest program found, with its ops in their first order.
    fn rebuild(&self) -> Result<Function> {
        let Self { function, graph, .. } = self;
        let (mut order, mut roots) = (Vec::new(), Vec::from_iter(self.classes(&function.body.results)));
        for &definition in &self.definitions {
            match definition {
                Definition::Node(id) => order.push(id),
                Definition::Pinned(position) => roots.extend(self.classes(&function.body.ops[position].operands)),
            }
        }
        let mut chosen = extract::choose(graph, &order, &roots).into_iter();

        let builder = Builder::new(function);
        let mut built = Built { of_value: vec![None; function.types.len()], of_class: vec![None; graph.len()] };
        builder.copy_params(function).into_iter().for_each(|(param, val)| built.of_value[param.index()] = Some(val));
        for &definition in &self.definitions {
            if let Definition::Pinned(position) = definition {
                let op = &function.body.ops[position];
                let operands = self.vals(&built, &op.operands);
                let types: Vec<_> = op.results.iter().map(|&result| function.ty(result).clone()).collect();
                builder.set_location(&op.location);
                let results = match &types[..] {
                    [ty] => vec![builder.op(op.kind.clone(), &operands, ty.clone())],
                    _ => builder.op_with(op.kind.clone(), &operands, types, Vec::new()),
                };
                op.results.iter().zip(results).for_each(|(old, new)| built.of_value[old.index()] = Some(new));
            } else if let Some(id) = chosen.next().flatten() {
                let (node, built_class) = (graph.node(id), |id: Id| built.of_class[usize::from(graph.class(id))]);
                built.of_class[usize::from(graph.class(id))] = match &node.head {
                    Head::Leaf(value) => built.of_value[value.index()],
                    Head::Op(kind) => {
                        let operands: Vec<Val> = node.operands.iter().copied().filter_map(built_class).collect();
                        builder.set_location(&function.body.ops[self.origins[usize::from(id)]].location);
                        Some(builder.op((**kind).clone(), &operands, node.ty.to_type()))
                    }
                };
            }
        }
        builder.finish(&self.vals(&built, &function.body.results))
    }

    fn vals<'b>(&self, built: &Built<'b>, values: &[Value]) -> Vec<Val<'b>> {
        let of_class = |value| self.classes([value]).find_map(|class| built.of_class[usize::from(class)]);
        values.iter().filter_map(|value| built.of_value[value.index()].or_else(|| of_class(value))).collect()
    }
}

/// What has been rebuilt so far: parameters and the results of pinned ops by value, and the rest by class.
struct Built<'b> {
    of_value: Vec<Option<Val<'b>>>,
    of_class: Vec<Option<Val<'b>>>,
}
