//! Groups as IR functions, and back. A function's parameter `k` is buffer `k`.

use primfuse_dialects::{Atom, Builder, DType, Error, Expr, Function, FunctionKind, GroupOp, OpKind, Prim, Result};
use primfuse_dialects::{Sizes, Space, Type, Val, VarKind};

use super::{Group, Kind, NodeId, Reducer, Write};

fn rename_data(expr: &Expr, rename: &impl Fn(usize) -> usize) -> Expr {
    expr.substitute(&mut |atom| match atom {
        Atom::Var(var) if var.kind == VarKind::Data => Some(Expr::var(var.kind, rename(var.id), &var.extent)),
        _ => None,
    })
}

impl Group {
    /// The dtype of each buffer, for a group whose buffers are numbered from zero.
    pub fn buffer_dtypes(&self) -> Vec<DType> {
        let mut dtypes = Vec::new();
        for access in self.accesses(&|_| 1) {
            dtypes.resize(dtypes.len().max(access.buffer + 1), access.dtype);
            dtypes[access.buffer] = access.dtype;
        }
        dtypes
    }

    pub fn to_function(&self, name: &str, sizes: Sizes) -> Result<Function> {
        let kind =
            FunctionKind::Group { parallel: self.parallel_axes().to_vec(), reduced: self.reduced_axes().to_vec() };
        let builder = Builder::new(&Function { sizes, ..Function::new(name, kind) });
        let pointer = |dtype| builder.param("", Type::Pointer(dtype, Space::Global));
        let pointers: Vec<Val> = self.buffer_dtypes().into_iter().map(pointer).collect();
        let mut vals: Vec<Val> = Vec::new();
        for node in &self.nodes {
            let inputs = node.inputs();
            let local =
                |expr: &Expr| rename_data(expr, &|id| inputs.iter().position(|&input| input == id).unwrap_or(0));
            let mut operands: Vec<Val> = inputs.iter().map(|&input| vals[input]).collect();
            let kind: OpKind = match &node.kind {
                Kind::Constant(value) => Prim::Constant { value: *value }.into(),
                Kind::Bits(value) => Prim::Size { value: value.clone() }.into(),
                Kind::Index(value) => GroupOp::Index { value: local(value) }.into(),
                Kind::Holds(guard) => GroupOp::Holds { guard: guard.iter().map(local).collect() }.into(),
                Kind::Read { buffer, index, guard } => {
                    operands.insert(0, pointers[*buffer]);
                    GroupOp::Read { index: local(index), guard: guard.iter().map(local).collect() }.into()
                }
                &Kind::Map { op, approx } => OpKind::Scalar { op, approx },
                &Kind::Reduce { reducer: Reducer::Plain(kind), .. } => GroupOp::Reduce { kind }.into(),
                Kind::Reduce { .. } => return Err(Error::invalid("an online reduction exists only while scheduling")),
                &Kind::Scan(combine) => GroupOp::Scan { combine }.into(),
                &Kind::Check(fault) => GroupOp::Check { fault }.into(),
            };
            vals.push(builder.op(kind, &operands, Type::scalar(node.dtype)));
        }
        for write in &self.writes {
            let inputs = write.inputs();
            let index = rename_data(&write.index, &|id| inputs[1..].iter().position(|&input| input == id).unwrap_or(0));
            let operands: Vec<Val> =
                [pointers[write.buffer]].into_iter().chain(inputs.iter().map(|&id| vals[id])).collect();
            builder.effect(
                GroupOp::Write { index, combine: write.combine, per_row: write.per_row, slots: write.slots },
                &operands,
            );
        }
        builder.finish(&[])
    }

    pub fn from_function(function: &Function) -> Result<Self> {
        let FunctionKind::Group { parallel, reduced } = &function.kind else {
            return Err(Error::invalid(format!("@{} is not a group", function.name)).at(&function.location));
        };
        let mut group = Self::new(parallel, reduced);
        // A value's id is a buffer if it is a parameter, and a node otherwise.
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
                &OpKind::Group(GroupOp::Scan { combine }) => (Kind::Scan(combine), &inputs),
                &OpKind::Group(GroupOp::Check { fault }) => (Kind::Check(fault), &inputs),
                &OpKind::Group(GroupOp::Write { ref index, combine, per_row, slots }) => {
                    group.writes.push(Write {
                        buffer: inputs[0],
                        index: global(index, 2),
                        value: inputs[1],
                        combine,
                        per_row,
                        slots,
                    });
                    continue;
                }
                other => return Err(Error::invalid(format!("`{}` cannot be scheduled", other.name())).at(&op.location)),
            };
            let dtype = function.ty(op.results[0]).dtype().unwrap_or(DType::I64);
            ids[op.results[0].index()] = group.add(kind, operands, dtype);
        }
        Ok(group)
    }
}
