//! Writes the fused program: allocations, launches and opaque ops in order, and one function for each body.

use std::sync::Arc;

use primfuse_dialects::{
    Builder, Error, Expr, Function, HostOp, Layout, Member, Module, Result, Sizes, Type, Val, Value,
};
use primfuse_dialects::{DType, Op, OpKind, Prim, Stage, TensorType};
use rustc_hash::{FxHashMap, FxHashSet};

use super::graph::{Graph, Home, Origin, Work};
use super::names::kernel_name;
use super::outline::{Body, Outlined};
use super::pack::Action;
use super::rebase::elements_from;
use crate::group::{BufferId, Sites};

pub(super) fn emit(graph: &Graph, actions: Vec<Action>) -> Result<Module> {
    let function = graph.function;
    let builder = Builder::new(&Function {
        sizes: graph.sizes.clone(),
        location: function.location.clone(),
        ..Function::new(&function.name, function.kind.clone())
    });
    let mut emitter = Emitter {
        graph,
        builder: &builder,
        definitions: function.definitions(),
        values: builder.copy_params(function).into_iter().collect(),
        buffers: FxHashMap::default(),
        bodies: FxHashMap::default(),
        names: [function.name.clone()].into_iter().collect(),
        groups: Vec::new(),
    };
    for action in actions {
        let (Action::Single(unit) | Action::Launch(_, unit)) = action;
        builder.set_location(&graph.units[unit].location);
        match (action, &graph.units[unit].work) {
            (Action::Launch(members, _), _) => emitter.launch(members)?,
            (_, Work::Opaque(op)) => emitter.opaque(op)?,
            (_, Work::Capture(home, symbol)) => {
                let tensor = emitter.view(home, &[])?;
                builder.op(HostOp::Capture, &[tensor], Type::Size(symbol.clone().into()));
            }
            _ => {}
        }
    }
    let results = function.body.results.iter().map(|&result| emitter.value(result)).collect::<Result<Vec<_>>>()?;
    Ok(Module { functions: [builder.finish(&results)?].into_iter().chain(emitter.groups).collect() })
}

struct Emitter<'b, 'f> {
    graph: &'b Graph<'f>,
    builder: &'b Builder,
    definitions: Vec<Option<&'f Op>>,
    values: FxHashMap<Value, Val<'b>>,
    buffers: FxHashMap<BufferId, Val<'b>>,
    bodies: FxHashMap<Body, Arc<str>>,
    names: FxHashSet<Arc<str>>,
    groups: Vec<Function>,
}

impl<'b> Emitter<'b, '_> {
    /// The tensor that starts where `buffer` does, allocated at its first use.
    fn buffer(&mut self, buffer: BufferId) -> Result<Val<'b>> {
        if let Some(&val) = self.buffers.get(&buffer) {
            return Ok(val);
        }
        let ty = &self.graph.buffers[buffer].ty;
        let val = match &self.graph.buffers[buffer].origin {
            Origin::Given(value) => self.value(*value)?.viewed_as(ty.clone()),
            Origin::Fresh => self.builder.op(HostOp::Alloc, &[], ty.clone()),
            Origin::Part { whole, offset } => {
                let strides = ty.layout.iter().flat_map(|layout| layout.strides.clone()).collect();
                self.view(&Home { buffer: *whole, strides, offset: offset.clone() }, &ty.shape)?
            }
        };
        self.buffers.insert(buffer, val);
        Ok(val)
    }

    fn view(&mut self, home: &Home, shape: &[Expr]) -> Result<Val<'b>> {
        let base = self.buffer(home.buffer)?;
        let start = base.tensor().layout.as_ref().map_or(Expr::ZERO, |layout| layout.offset.clone());
        Ok(base.as_strided(shape, Layout { strides: home.strides.clone(), offset: start + &home.offset }))
    }

    fn value(&mut self, value: Value) -> Result<Val<'b>> {
        if let Some(&val) = self.values.get(&value) {
            return Ok(val);
        }
        let prim = self.definitions[value.index()].filter(|op| matches!(op.kind, OpKind::Prim(_)));
        match (self.graph.function.ty(value), &self.graph.homes[value.index()], prim) {
            (Type::Tensor(ty), _, Some(op)) if self.graph.is_retyped(value) => self.retyped(op.operands[0], ty),
            (Type::Tensor(ty), Some(home), Some(_)) => self.view(home, &ty.shape),
            (ty @ Type::Size(size), ..) => Ok(self.builder.op(Prim::Size { value: size.clone() }, &[], ty.clone())),
            (ty, ..) => Err(Error::invalid(format!("{ty} is used before it is computed"))),
        }
    }

    /// The view `ty` of `source`, which may have come to lie elsewhere than its type says.
    fn retyped(&mut self, source: Value, ty: &TensorType) -> Result<Val<'b>> {
        let (base, mut ty) = (self.value(source)?, ty.clone());
        if let (Some(stated), Some(layout)) = (self.graph.function.ty(source).as_tensor(), &mut ty.layout) {
            let moved_bytes = base.tensor().offset_in(DType::U8) - stated.offset_in(DType::U8);
            layout.offset = &layout.offset + moved_bytes.floor_div(ty.dtype.size() as i64);
        }
        Ok(base.viewed_as(ty))
    }

    fn opaque(&mut self, op: &Op) -> Result<()> {
        let operands = op.operands.iter().map(|&operand| self.value(operand)).collect::<Result<Vec<_>>>()?;
        let types = op.results.iter().map(|&result| self.graph.function.ty(result).clone()).collect();
        let results = self.builder.op_with(op.kind.clone(), &operands, types, Vec::new());
        self.values.extend(op.results.iter().copied().zip(results));
        Ok(())
    }

    fn launch(&mut self, outlined: Vec<Outlined>) -> Result<()> {
        let (mut members, mut operands) = (Vec::new(), Vec::new());
        for Outlined { body, buffers, sizes } in outlined {
            for (buffer, start) in buffers {
                let rest = (start > 0).then(|| elements_from(&self.graph.buffers[buffer].ty, start)).flatten();
                operands.push(match rest {
                    Some(rest) => {
                        self.view(&Home { buffer, strides: vec![Expr::ONE], offset: start.into() }, &[rest])?
                    }
                    None => self.buffer(buffer)?,
                });
            }
            members.push(Member { function: self.function_of(body, &sizes)?, sizes });
        }
        self.builder.effect(HostOp::Launch { members }, &operands);
        Ok(())
    }

    fn function_of(&mut self, body: Body, sizes: &[Expr]) -> Result<Arc<str>> {
        if let Some(name) = self.bodies.get(&body) {
            return Ok(name.clone());
        }
        let group = body.group();
        let location = self.builder.location();
        let sites = Sites { definitions: &self.definitions, otherwise: &location };
        let stem = kernel_name(&group, sites);
        let mut name: Arc<str> = stem.as_str().into();
        if self.names.contains(&name) {
            name = format!("{stem}_{}", self.groups.len()).into();
        }
        self.names.insert(name.clone());
        let symbols = body.symbols.iter().cloned().zip(sizes.iter().map(|size| self.graph.sizes.hint(size))).collect();
        let (sizes, location) = (Sizes { symbols, guards: Vec::new() }, location.clone());
        let header = Function { sizes, location, ..Function::new(&name, group.function_kind(None, Stage::Fused)) };
        let builder = Builder::new(&header);
        group.write_into(&builder, sites);
        self.groups.push(builder.finish(&[])?);
        self.bodies.insert(body, name.clone());
        Ok(name)
    }
}
