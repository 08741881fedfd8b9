//! Groups as IR functions, and back.

use std::collections::BTreeMap;

use primfuse_dialects::{Atom, Builder, DType, Error, Expr, Function, FunctionKind, GroupOp, Location, Op, OpKind};
use primfuse_dialects::{Prim, Result, Space, Stage, Type, Val, VarKind};

use super::{BufferId, Group, Kind, NodeId, Reducer, Site, Write};

pub(crate) fn rename_data(expr: &Expr, rename: &impl Fn(usize) -> usize) -> Expr {
    expr.substitute(&mut |atom| match atom {
        Atom::Var(var) if var.kind == VarKind::Data => Some(Expr::var(var.kind, rename(var.id), &var.extent)),
        _ => None,
    })
}

/// The place in the user's source of each [`Site`] of one function.
#[derive(Clone, Copy)]
pub(crate) struct Sites<'a> {
    pub definitions: &'a [Option<&'a Op>],
    pub otherwise: &'a Location,
}

impl<'a> Sites<'a> {
    pub fn locate(self, site: Site) -> &'a Location {
        let own = site.0.and_then(|value| self.definitions[value.index()]).map(|op| &op.location);
        own.filter(|location| location.is_known()).unwrap_or(self.otherwise)
    }
}

/// A group's parts as the values of a function.
pub(crate) struct Written<'b> {
    /// The buffer that each parameter takes, in rising order.
    pub buffers: Vec<BufferId>,
    pointers: Vec<Val<'b>>,
    pub nodes: Vec<Val<'b>>,
}

impl<'b> Written<'b> {
    pub fn pointer(&self, buffer: BufferId) -> Val<'b> {
        self.pointers[self.buffers.partition_point(|&other| other < buffer)]
    }
}

impl Group {
    pub fn function_kind(&self, remaining: Option<Expr>, stage: Stage) -> FunctionKind {
        let (parallel, reduced) = (self.parallel_axes().to_vec(), self.reduced_axes().to_vec());
        FunctionKind::Group { parallel, reduced, remaining, stage }
    }

    /// Adds the group's parameters and ops to an empty function of its [kind](Self::function_kind).
    pub fn write_into<'b>(&self, builder: &'b Builder, sites: Sites) -> Written<'b> {
        let reads = self.nodes.iter().filter_map(|node| Some((node.buffer()?, node.dtype)));
        let writes = self.writes.iter().map(|write| (write.buffer, self.nodes[write.value].dtype));
        let dtypes: BTreeMap<BufferId, DType> = reads.chain(writes).collect();
        let pointers = dtypes.values().map(|&dtype| builder.param("", Type::Pointer(dtype, Space::Global))).collect();
        let mut written = Written { buffers: dtypes.into_keys().collect(), pointers, nodes: Vec::new() };
        for node in &self.nodes {
            let inputs = node.inputs();
            let local =
                |expr: &Expr| rename_data(expr, &|id| inputs.iter().position(|&input| input == id).unwrap_or(0));
            let mut operands: Vec<Val> = inputs.iter().map(|&input| written.nodes[input]).collect();
            let kind: OpKind = match &node.kind {
                Kind::Constant(value) => Prim::Constant { value: *value }.into(),
                Kind::Bits(value) => Prim::Size { value: value.clone() }.into(),
                Kind::Index(value) => GroupOp::Index { value: local(value) }.into(),
                Kind::Holds(guard) => GroupOp::Holds { guard: guard.iter().map(local).collect() }.into(),
                Kind::Read { buffer, index, guard } => {
                    operands.insert(0, written.pointer(*buffer));
                    GroupOp::Read { index: local(index), guard: guard.iter().map(local).collect() }.into()
                }
                &Kind::Map { op, approx } => OpKind::Scalar { op, approx },
                &Kind::Reduce { reducer: reducer @ Reducer::Plain(kind), part } if part + 1 == reducer.parts() => {
                    GroupOp::Reduce { kind }.into()
                }
                &Kind::Reduce { reducer, part } => GroupOp::State { reducer, part }.into(),
                &Kind::Inner { depth, approx } => GroupOp::Inner { depth: depth as usize, approx }.into(),
                &Kind::Scan(combine) => GroupOp::Scan { combine }.into(),
                Kind::Sort => GroupOp::Sort.into(),
                &Kind::Check(fault) => GroupOp::Check { fault }.into(),
            };
            builder.set_location(sites.locate(node.site));
            written.nodes.push(builder.op(kind, &operands, Type::scalar(node.dtype)));
        }
        for write in &self.writes {
            let inputs = write.inputs();
            let index = rename_data(&write.index, &|id| inputs[1..].iter().position(|&input| input == id).unwrap_or(0));
            let operands: Vec<Val> =
                [written.pointer(write.buffer)].into_iter().chain(inputs.iter().map(|&id| written.nodes[id])).collect();
            builder.set_location(sites.locate(self.nodes[write.value].site));
            builder.effect(
                GroupOp::Write { index, combine: write.combine, per_row: write.per_row, bins: write.bins },
                &operands,
            );
        }
        written
    }

    /// The group of `function`, whose parameter `k` is buffer `k`, and for each value its buffer or node.
    pub fn from_function(function: &Function) -> Result<(Self, Vec<usize>)> {
        let FunctionKind::Group { parallel, reduced, .. } = &function.kind else {
            return Err(Error::invalid(format!("@{} is not a group", function.name)).at(&function.location));
        };
        let mut group = Self::new(parallel, reduced);
        let mut ids: Vec<usize> = vec![0; function.types.len()];
        function.body.params.iter().enumerate().for_each(|(buffer, param)| ids[param.index()] = buffer);
        for op in &function.body.ops {
            let inputs: Vec<NodeId> = op.operands.iter().map(|operand| ids[operand.index()]).collect();
            let global = |expr: &Expr, first_data: usize| rename_data(expr, &|id| inputs[first_data + id]);
            let (kind, operands): (Kind, &[NodeId]) = match &op.kind {
                OpKind::Prim(Prim::Constant { value }) => (Kind::Constant(*value), &[]),
                OpKind::Prim(Prim::Size { value }) => (Kind::Bits(value.clone()), &[]),
                &OpKind::Scalar { op, approx } => (Kind::Map { op, approx }, &inputs),
                OpKind::Group(GroupOp::Index { value }) => (Kind::Index(global(value, 0)), &[]),
                OpKind::Group(GroupOp::Holds { guard }) => {
                    (Kind::Holds(guard.iter().map(|e| global(e, 0)).collect()), &[])
                }
                OpKind::Group(GroupOp::Read { index, guard }) => {
                    let guard = guard.iter().map(|expr| global(expr, 1)).collect();
                    (Kind::Read { buffer: inputs[0], index: global(index, 1), guard }, &[])
                }
                &OpKind::Group(GroupOp::Reduce { kind }) => {
                    let reducer = Reducer::Plain(kind);
                    (Kind::Reduce { reducer, part: reducer.parts() - 1 }, &inputs)
                }
                &OpKind::Group(GroupOp::State { reducer, part }) => (Kind::Reduce { reducer, part }, &inputs),
                &OpKind::Group(GroupOp::Inner { depth, approx }) => {
                    (Kind::Inner { depth: depth as i64, approx }, &inputs)
                }
                &OpKind::Group(GroupOp::Scan { combine }) => (Kind::Scan(combine), &inputs),
                OpKind::Group(GroupOp::Sort) => (Kind::Sort, &inputs),
                &OpKind::Group(GroupOp::Check { fault }) => (Kind::Check(fault), &inputs),
                &OpKind::Group(GroupOp::Write { ref index, combine, per_row, bins }) => {
                    let (buffer, index, value) = (inputs[0], global(index, 2), inputs[1]);
                    group.writes.push(Write { buffer, index, value, combine, per_row, bins });
                    if bins.is_some() && !group.has_one_kind_of_bins() {
                        let problem =
                            "a group's writes with bins must agree in their number and in their parallel axes";
                        return Err(Error::invalid(problem).at(&op.location));
                    }
                    continue;
                }
                OpKind::Map(_) => continue,
                other => return Err(Error::invalid(format!("`{}` cannot be scheduled", other.name())).at(&op.location)),
            };
            let dtype = function.ty(op.results[0]).dtype().unwrap_or(DType::I64);
            group.site = Site(Some(op.results[0]));
            ids[op.results[0].index()] = group.add(kind, operands, dtype);
        }
        Ok((group, ids))
    }
}
