//! Walks the program, giving each stored value a home and a group that fills it.

use primfuse_dialects::Value;
use primfuse_dialects::{
    Error, Expr, Fault, Function, Layout, Op, OpKind, Prim, Result, Symbol, Target, Targets, TensorType,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::doubts::Doubts;
use super::formulas::formulas;
use super::graph::{Graph, Home, Origin, UnitId, Work, WriteBack};
use super::hidden::skip_hidden_reads;
use super::lower::{Lowering, Values, interleave};
use super::merge::merge_with_neighbours;
use super::nests::{NestUnits, Nests, Outlet};
use super::placement::{MAX_UNROLLED_REDUCTION, Placement, is_written_in_parts, place_values};
use super::product_limits::is_long_outer_product;
use super::sharing::{shared_in_vain, traffic};
use super::turns;
use super::versions::scratch_scatters;
use crate::group::{BufferId, Group, Kind, Reducer, Site, Write, nest};

/// Up to this many parts, a `cat`'s readers wait for each directly, and a refused fusion can name it.
const MAX_UNJOINED_PARTS: usize = 32;

pub(super) fn build_graph<'f>(
    function: &'f Function,
    targets: &'f Targets,
    allows_tf32: bool,
    doubts: &'f Doubts,
) -> Result<Graph<'f>> {
    let (graph, placements) = build(function, targets, allows_tf32, doubts, &FxHashSet::default())?;
    let used_once = shared_in_vain(&graph, &placements);
    if used_once.is_empty() {
        return Ok(graph);
    }
    let (second, _) = build(function, targets, allows_tf32, doubts, &used_once)?;
    Ok(if traffic(&second) < traffic(&graph) { second } else { graph })
}

fn build<'f>(
    function: &'f Function,
    targets: &'f Targets,
    allows_tf32: bool,
    doubts: &'f Doubts,
    used_once: &FxHashSet<Value>,
) -> Result<(Graph<'f>, Vec<Placement>)> {
    let mut graph = Graph::new(function, targets, doubts);
    let nests = Nests::find(function, targets, allows_tf32, &mut graph.sizes);
    let placements = place_values(function, targets, doubts, &nests.placements, used_once);
    let values = Values {
        definitions: function.definitions(),
        formulas: formulas(function, &placements),
        placements,
        allows_tf32,
        captures: FxHashMap::default(),
    };
    let (destinations, filled, scratch) = (FxHashMap::default(), FxHashSet::default(), scratch_scatters(function));
    let mut roots = Roots { graph, values, nests, nest_units: NestUnits::default(), destinations, filled, scratch };
    function.body.params.iter().for_each(|&param| _ = roots.adopt(param));
    for op in &function.body.ops {
        roots.reserve_destination(op).map_err(|error| error.at(&op.location))?;
    }
    for op in &function.body.ops {
        roots.visit(op).map_err(|error| error.at(&op.location))?;
    }
    roots.escape(&function.body.results).map_err(|error| error.at(&function.location))?;
    Ok((roots.graph, roots.values.placements))
}

struct Roots<'f> {
    graph: Graph<'f>,
    values: Values<'f>,
    nests: Nests,
    nest_units: NestUnits,
    /// The home that each `materialize` or `write_back` fills, by the op's address.
    destinations: FxHashMap<*const Op, Home>,
    /// The destinations that are the home of a stored value, and so need no copy.
    filled: FxHashSet<BufferId>,
    /// The scatters whose base need not be written.
    scratch: FxHashSet<Value>,
}

impl<'f> Roots<'f> {
    fn tensor(&self, value: Value) -> Result<&'f TensorType> {
        Lowering::new(&self.graph, &self.values, Group::default()).tensor(value)
    }

    fn home(&self, value: Value) -> Result<Home> {
        self.graph.homes[value.index()].clone().ok_or_else(|| {
            let ty = self.graph.function.ty(value);
            Error::invalid(format!("{ty} must be in memory here: pass it through `prims.materialize`"))
        })
    }

    /// Gives a parameter or an opaque op's result a buffer. That of a complex tensor holds its parts.
    fn adopt(&mut self, value: Value) -> Option<BufferId> {
        let ty = self.graph.function.ty(value).as_tensor().filter(|ty| ty.layout.is_some())?;
        let home = self.graph.add_buffer(ty.in_pairs(), Origin::Given(value));
        Some(self.graph.homes[value.index()].insert(home).buffer)
    }

    /// The buffers behind `values`, which the caller or an opaque op will see.
    fn escape(&mut self, values: &[Value]) -> Result<Vec<BufferId>> {
        let mut buffers = Vec::new();
        for &value in values {
            let is_opaque = self.values.definitions[value.index()].is_some_and(|op| matches!(op.kind, OpKind::Aten(_)));
            match self.graph.function.ty(value).as_tensor() {
                Some(ty) if ty.layout.is_some() => buffers.push(self.home(value)?.buffer),
                Some(ty) if !is_opaque => {
                    return Err(Error::invalid(format!(
                        "{ty} must be in memory here: pass it through `prims.materialize`"
                    )));
                }
                _ => {}
            }
        }
        buffers.iter().for_each(|&buffer| self.graph.buffers[buffer].escapes = true);
        Ok(buffers)
    }

    /// Creates the buffer of a `materialize` or `write_back` ahead of time, so that a stored value can live there.
    fn reserve_destination(&mut self, op: &'f Op) -> Result<()> {
        let ty = match op.kind {
            OpKind::Prim(Prim::Materialize) => self.tensor(op.results[0])?,
            OpKind::Prim(Prim::WriteBack) => self.tensor(op.operands[0])?,
            _ => return Ok(()),
        };
        let strides = ty.layout.as_ref().map(|layout| layout.strides.clone()).unwrap_or_default();
        let own =
            if op.results.is_empty() { ty.with_layout(Layout { strides, offset: Expr::ZERO }) } else { ty.clone() };
        let mut home = self.graph.add_buffer(own.clone(), Origin::Fresh);
        self.destinations.insert(op, home.clone());

        let mut value = op.operands[op.operands.len() - 1];
        let mut is_earlier_version = false;
        while let Some(definition) = self.values.definitions[value.index()] {
            let ty = self.tensor(value)?;
            if self.values.is_stored(value) {
                let is_scatter = matches!(definition.kind, OpKind::Prim(Prim::Scatter { .. }));
                if ty.layout.is_some() || self.graph.homes[value.index()].is_some() || is_earlier_version && !is_scatter
                {
                    break;
                }
                // Earlier versions lie as the last does, so that they can share its buffer.
                if is_earlier_version {
                    home.buffer = self.graph.add_buffer(own.clone(), Origin::Fresh).buffer;
                }
                self.filled.insert(home.buffer);
                self.graph.homes[value.index()] = Some(home.clone());
                if !is_scatter {
                    break;
                }
                (value, is_earlier_version) = (definition.operands[0], true);
                continue;
            }
            match &definition.kind {
                OpKind::Prim(Prim::Permute { dims }) => {
                    dims.iter().zip(home.strides.clone()).for_each(|(&dim, stride)| home.strides[dim] = stride);
                }
                OpKind::Prim(Prim::Reshape) => {
                    match reshaped_strides(&ty.shape, &home.strides, &self.tensor(definition.operands[0])?.shape) {
                        Some(strides) => home.strides = strides,
                        None => break,
                    }
                }
                _ => break,
            }
            value = definition.operands[0];
        }
        Ok(())
    }

    /// Fails if one of `values` is memory in another dtype than kernels have it in.
    fn check_addressable(&self, values: &[Value]) -> Result<()> {
        let Some(&value) = values.iter().find(|&&value| self.graph.is_retyped(value)) else { return Ok(()) };
        Err(Error::invalid(format!("only the host can take this memory as {}", self.graph.function.ty(value))))
    }

    fn visit(&mut self, op: &'f Op) -> Result<()> {
        if !matches!(op.kind, OpKind::Aten(_) | OpKind::Prim(Prim::AsStrided)) {
            self.check_addressable(&op.operands)?;
        }
        match &op.kind {
            OpKind::Aten(_) => {
                let reads = self.escape(&op.operands)?;
                let writes: Vec<BufferId> = op.results.iter().filter_map(|&result| self.adopt(result)).collect();
                self.graph.add_unit(Work::Opaque(op), &reads, &writes, &op.location);
                Ok(())
            }
            OpKind::Prim(Prim::AsStrided) => {
                let (mut home, own) = (self.home(op.operands[0])?, self.tensor(op.results[0])?);
                // Of a view in another dtype, which only the host takes, just the buffer matters.
                if let Some(view) =
                    own.layout.as_ref().filter(|_| own.dtype == self.graph.buffers[home.buffer].ty.dtype)
                {
                    if !matches!(self.graph.buffers[home.buffer].origin, Origin::Given(given) if given == op.operands[0])
                    {
                        self.check_addressable(&op.operands)?;
                    }
                    let distance = own.distance_from(self.tensor(op.operands[0])?);
                    (home.strides, home.offset) = (view.strides.clone(), home.offset + distance);
                }
                self.graph.homes[op.results[0].index()] = Some(home);
                Ok(())
            }
            OpKind::Prim(Prim::Materialize | Prim::WriteBack) => {
                let home = self.destinations[&std::ptr::from_ref(op)].clone();
                if !self.filled.contains(&home.buffer) {
                    self.copy(op.operands[op.operands.len() - 1], &home, op)?;
                }
                if let Some(result) = op.results.first() {
                    self.graph.homes[result.index()] = Some(home);
                } else {
                    let (target, location) = (self.home(op.operands[0])?, op.location.clone());
                    self.graph.write_backs.push(WriteBack { source: home.buffer, target, location });
                }
                Ok(())
            }
            OpKind::Prim(_) | OpKind::Scalar { .. } => {
                if op.kind == Prim::Transfer.into() {
                    self.capture(op)?;
                }
                if self.values.is_stored(op.results[0]) { self.store(op) } else { Ok(()) }
            }
            other => Err(Error::invalid(format!("`{}` belongs to a program that is fused already", other.name()))),
        }
    }

    fn capture(&mut self, op: &'f Op) -> Result<()> {
        let source = op.operands[0];
        let home = match &self.graph.homes[source.index()] {
            Some(home) => home.clone(),
            None => {
                let home = self.graph.add_buffer(self.tensor(source)?.contiguous(), Origin::Fresh);
                self.copy(source, &home, op)?;
                home
            }
        };
        let symbol = Symbol::new(&format!("captured{}", self.values.captures.len()), None);
        self.graph.sizes.symbols.push((symbol.clone(), 0));
        let reads = [home.buffer];
        let unit = self.graph.add_unit(Work::Capture(home, symbol.clone()), &reads, &[], &op.location);
        self.values.captures.insert(op.results[0], (symbol.into(), unit));
        Ok(())
    }

    /// Adds the groups that compute a stored value.
    fn store(&mut self, op: &'f Op) -> Result<()> {
        let (value, source) = (op.results[0], op.operands.first().copied().unwrap_or(op.results[0]));
        let (ty, source_ty) = (self.tensor(value)?, self.tensor(source)?);
        if is_written_in_parts(op) || matches!(op.kind, OpKind::Prim(Prim::Scatter { .. })) {
            let mut order = Vec::from_iter(0..ty.rank());
            // A `cat` lies as its parts do, so that channels-last images stay so.
            let homes = op.operands.iter().filter_map(|part| self.graph.homes[part.index()].as_ref());
            let is_last = |part: &Home| ty.rank() > 2 && part.strides[1] == 1 && part.strides[ty.rank() - 1] != 1;
            if is_written_in_parts(op) && homes.clone().next().is_some() && homes.clone().all(is_last) {
                order[1..].rotate_left(1);
            }
            let home = self.home_in_order(value, &order)?;
            let on_gpu = matches!(self.graph.targets.of(ty.device), Target::Gpu(_));
            return match op.kind {
                OpKind::Prim(Prim::Cat { dim }) => {
                    match turns::fields(&self.graph.sizes, ty, &home.strides, [dim, op.operands.len()], on_gpu) {
                        Some(sides) => self.write_in_turns(value, &home, dim, sides, op),
                        None => self.write_parts(op, dim, &home),
                    }
                }
                _ if self.scratch.contains(&value) => {
                    self.graph.add_unit(Work::Group(Group::default(), ty.device), &[], &[home.buffer], &op.location);
                    self.scatter(op, &home)
                }
                _ => self.copy(source, &home, op).and_then(|()| self.scatter(op, &home)),
            };
        }
        if let Some(outlet) = self.nests.outlets.remove(&value) {
            return self.store_from_nest(op, &outlet);
        }
        if let OpKind::Prim(Prim::Contract { .. }) = op.kind {
            return self.contract(op);
        }
        if let Some(home) = self.graph.homes[value.index()].clone().filter(|home| !home.strides.contains(&Expr::ZERO))
            && let Some(sides) = turns::sides(self.graph.function, &self.values, value, true)
        {
            return self.write_in_turns(value, &home, ty.rank() - 1, sides, op);
        }
        let reduced_dims: &[usize] = match &op.kind {
            OpKind::Prim(Prim::Reduce { dims, .. }) if self.values.placements[value.index()] == Placement::Required => {
                dims
            }
            OpKind::Prim(Prim::Scan { dim, .. } | Prim::Sort { dim }) => std::slice::from_ref(dim),
            _ => &[],
        };
        let domain = if reduced_dims.is_empty() { &ty.shape } else { &source_ty.shape };
        let kept_dims: Vec<usize> = (0..domain.len()).filter(|dim| !reduced_dims.contains(dim)).collect();
        let extents = |dims: &[usize]| dims.iter().map(|&dim| domain[dim].clone()).collect::<Vec<_>>();
        let group = Group { site: Site(Some(value)), ..Group::new(&extents(&kept_dims), &extents(reduced_dims)) };
        let positions = group.positions();
        let (row, along) = positions.split_at(group.parallel);
        let point = interleave(row, reduced_dims, along);

        let mut lowering = Lowering::new(&self.graph, &self.values, group);
        let node = match op.kind {
            OpKind::Prim(Prim::Scan { dim, .. } | Prim::Sort { dim }) => {
                let element = lowering.element(source, &point)?;
                let kind = if let OpKind::Prim(Prim::Scan { combine, .. }) = op.kind {
                    Kind::Scan(combine)
                } else {
                    Kind::Sort
                };
                if domain[dim] == 1 { element } else { lowering.group.add(kind, &[element], ty.dtype) }
            }
            OpKind::Prim(Prim::Reduce { kind, .. }) if !reduced_dims.is_empty() => {
                let mut operands = vec![lowering.element(source, &point)?];
                if kind.is_positional() {
                    operands.push(
                        lowering.group.index(Expr::dot(along, &Layout::contiguous(&extents(reduced_dims)).strides)),
                    );
                }
                let reducer = Reducer::Plain(kind);
                lowering.group.add(Kind::Reduce { reducer, part: reducer.parts() - 1 }, &operands, ty.dtype)
            }
            _ => lowering.computed_element(value, &point)?,
        };
        let Lowering { mut group, captures, .. } = lowering;

        let per_row = ty.rank() < domain.len();
        let order = match op.kind {
            OpKind::Prim(Prim::Scan { .. } | Prim::Sort { .. }) => (0..ty.rank()).collect(),
            _ => group.memory_order(&|size| self.graph.sizes.hint(size))[..ty.rank()].to_vec(),
        };
        let home = self.home_in_order(value, &order)?;
        self.graph.buffers[home.buffer].is_hoisted = self.values.placements[value.index()] == Placement::Hoisted;
        group.writes.push(Write::new(home.buffer, home.address(if per_row { row } else { &point }), node, per_row));
        self.add_group(&group, &captures, ty, op);
        Ok(())
    }

    /// Stores a reduction of a nest's scores, or what one of their products has become.
    fn store_from_nest(&mut self, op: &'f Op, outlet: &Outlet) -> Result<()> {
        let (value, ty, mut index) = (op.results[0], self.tensor(op.results[0])?, outlet.index.clone());
        let mut lowering =
            Lowering::new(&self.graph, &self.values, Group { site: Site(Some(value)), ..outlet.group() });
        let node = if let OpKind::Prim(Prim::Reduce { kind, dims }) = &op.kind {
            let element = lowering.element(op.operands[0], &index)?;
            index.remove(dims[0]);
            lowering.group.add(Kind::Reduce { reducer: Reducer::Plain(*kind), part: 0 }, &[element], ty.dtype)
        } else {
            lowering.computed_element(value, &index)?
        };
        let Lowering { mut group, captures, .. } = lowering;
        let mut order = Vec::from_iter(0..ty.rank());
        order.sort_by_key(|&dim| nest::width_of(&index[dim]).is_some());
        let home = self.home_in_order(value, &order)?;
        group.writes.push(Write::new(home.buffer, home.address(&index), node, true));
        let unit = self.add_unit(&group, &captures, ty, op);
        self.nest_units.join(&mut self.graph, outlet, unit);
        Ok(())
    }

    fn contract(&mut self, op: &'f Op) -> Result<()> {
        let (value, ty) = (op.results[0], self.tensor(op.results[0])?);
        let depth = &self.tensor(op.operands[0])?.shape[ty.rank() - 1..];
        let is_outer = is_long_outer_product(ty, &depth[0], &self.graph.sizes);
        let unrolled = depth[0].as_const().filter(|&depth| depth <= MAX_UNROLLED_REDUCTION || is_outer);
        let group = Group::new(&ty.shape, if unrolled.is_some() { &[] } else { depth });
        let mut row = group.positions();
        let along = row.split_off(ty.rank());
        let mut lowering = Lowering::new(&self.graph, &self.values, Group { site: Site(Some(value)), ..group });
        let node = match unrolled {
            Some(depth) => lowering.unrolled_product(op, &row, depth)?,
            None => {
                let factors = lowering.factors(op, &row, &along[0])?;
                lowering.group.add(Kind::Reduce { reducer: Reducer::Dot, part: 0 }, &factors, ty.dtype)
            }
        };
        let Lowering { mut group, captures, .. } = lowering;
        let home = self.home_in_order(value, &Vec::from_iter(0..ty.rank()))?;
        group.writes.push(Write::new(home.buffer, home.address(&row), node, unrolled.is_none()));
        self.add_group(&skip_hidden_reads(&group, &|size| self.graph.sizes.hint(size)), &captures, ty, op);
        Ok(())
    }

    /// The value's home: a new buffer with its dimensions in `order`, unless it has one.
    fn home_in_order(&mut self, value: Value, order: &[usize]) -> Result<Home> {
        if self.graph.homes[value.index()].is_none() {
            let ty = self.tensor(value)?;
            let home = self.graph.add_buffer(ty.with_layout(Layout::in_order(&ty.shape, order)), Origin::Fresh);
            self.graph.homes[value.index()] = Some(home);
        }
        self.home(value)
    }

    fn copy(&mut self, value: Value, home: &Home, op: &Op) -> Result<()> {
        let ty = self.tensor(value)?;
        if let Some(sides) = turns::sides(self.graph.function, &self.values, value, false)
            && !home.strides.contains(&Expr::ZERO)
        {
            return self.write_in_turns(value, home, ty.rank() - 1, sides, op);
        }
        // Along a stride of zero every element would go to one place.
        let extent = |(extent, stride): (&Expr, &Expr)| if *stride == 0 { extent.minimum(1) } else { extent.clone() };
        let shape: Vec<Expr> = ty.shape.iter().zip(&home.strides).map(extent).collect();
        let mut lowering = Lowering::new(&self.graph, &self.values, Group::new(&shape, &[]));
        let point = lowering.group.positions();
        let node = lowering.element(value, &point)?;
        let Lowering { mut group, captures, .. } = lowering;
        group.writes.push(Write::new(home.buffer, home.address(&point), node, false));
        self.add_group(&group, &captures, ty, op);
        Ok(())
    }

    /// Computes `value` into `home`, with `sides` neighbours along `dim` at each point.
    fn write_in_turns(&mut self, value: Value, home: &Home, dim: usize, sides: i64, op: &Op) -> Result<()> {
        let ty = self.tensor(value)?;
        if ty.numel() == 0 {
            return Ok(());
        }
        let mut shape = ty.shape.clone();
        shape[dim] = shape[dim].floor_div(sides);
        let mut lowering = Lowering::new(&self.graph, &self.values, Group::new(&shape, &[]));
        for side in 0..sides {
            let mut point = lowering.group.positions();
            point[dim] = &point[dim] * sides + side;
            let node = lowering.computed_element(value, &point)?;
            lowering.group.writes.push(Write::new(home.buffer, home.address(&point), node, false));
        }
        let Lowering { group, captures, .. } = lowering;
        self.add_group(&group, &captures, ty, op);
        Ok(())
    }

    fn write_parts(&mut self, op: &Op, dim: usize, home: &Home) -> Result<()> {
        let mut offset = home.offset.clone();
        for &part in &op.operands {
            let ty = self.tensor(part)?;
            // With the offset in the pointer, parts that are computed alike share their code.
            let layout = Layout { strides: home.strides.clone(), offset: Expr::ZERO };
            let place = self
                .graph
                .add_buffer(ty.with_layout(layout), Origin::Part { whole: home.buffer, offset: offset.clone() });
            self.copy(part, &place, op)?;
            offset = offset + &ty.shape[dim] * &home.strides[dim];
        }
        if op.operands.len() > MAX_UNJOINED_PARTS {
            self.graph.join_parts(home.buffer, &op.location);
        }
        Ok(())
    }

    fn scatter(&mut self, op: &Op, home: &Home) -> Result<()> {
        let OpKind::Prim(Prim::Scatter { combine }) = op.kind else { return Ok(()) };
        let (base, updates) = (self.tensor(op.operands[0])?, self.tensor(op.operands[1])?);
        if self.graph.sizes.equal(&base.numel(), &Expr::ZERO) {
            primfuse_dialects::ensure!(
                self.graph.sizes.equal(&updates.numel(), &Expr::ZERO),
                "cannot scatter into an empty tensor"
            );
        }
        let outlet = self.nests.outlets.remove(&op.results[0]);
        let group = outlet.as_ref().map_or_else(|| Group::new(&updates.shape, &[]), Outlet::group);
        let point = outlet.map_or_else(|| group.positions(), |outlet| outlet.index);
        let mut lowering = Lowering::new(&self.graph, &self.values, group);
        let update = lowering.element(op.operands[1], &point)?;
        let (index, checks) = lowering.bounded_indices(&op.operands[2..], &point, &[], &base.shape, false)?;
        let value = lowering.checked(update, &checks, &[], Fault::Index);
        let Lowering { mut group, captures, .. } = lowering;
        group.writes.push(Write { combine, ..Write::new(home.buffer, home.address(&index), value, false) });
        self.add_group(&group, &captures, updates, op);
        Ok(())
    }

    /// Adds a group whose result has the type `ty`, and merges it where it can.
    fn add_group(&mut self, group: &Group, captures: &[UnitId], ty: &TensorType, op: &Op) {
        if ty.numel() != 0 {
            let unit = self.add_unit(group, captures, ty, op);
            merge_with_neighbours(&mut self.graph, unit);
        }
    }

    fn add_unit(&mut self, group: &Group, captures: &[UnitId], ty: &TensorType, op: &Op) -> UnitId {
        let group = group.normalized(&|size| self.graph.sizes.hint(size));
        let unit = self.graph.add_group(group, ty.device, &op.location);
        captures.iter().for_each(|&capture| self.graph.add_edge(capture, unit));
        unit
    }
}

/// The strides with which `new_shape` covers the same memory in the same row-major order, in the simple cases.
fn reshaped_strides(shape: &[Expr], strides: &[Expr], new_shape: &[Expr]) -> Option<Vec<Expr>> {
    let moving = |shape: &[Expr], strides: &[Expr]| -> (Vec<Expr>, Vec<Expr>) {
        shape.iter().cloned().zip(strides.iter().cloned()).filter(|(extent, _)| *extent != 1).unzip()
    };
    let (extents, steps) = moving(shape, strides);
    if steps == Layout::contiguous(&extents).strides {
        return Some(Layout::contiguous(new_shape).strides);
    }
    let mut steps = steps.into_iter();
    let only_ones_differ = new_shape.iter().filter(|extent| **extent != 1).eq(&extents);
    only_ones_differ.then(|| {
        new_shape.iter().map(|extent| if *extent == 1 { Expr::ONE } else { steps.next().unwrap_or_default() }).collect()
    })
}
