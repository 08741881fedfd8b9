//! From a scheduled module to the [`Plan`] that the runtime walks, and from one plan to another.

mod bodies;
mod launch;
mod lifetimes;
mod products;
mod scratch;
mod standalone;
mod symbols;
mod temporaries;
mod whole_views;

use std::ops::Range;
use std::sync::Arc;

use primfuse_dialects::plan::{Buffer, Input, OpaqueCall, Pointer, Region, SizeTable, Slot, SlotId, Step};
use primfuse_dialects::{
    Atom, Attr, Call, DType, Device, Error, Expr, Function, HostOp, Layout, Module, Op, OpKind, Plan, Prim, Result,
    Targets, TensorType, Type, Value, interrupt,
};

pub use self::bodies::{BodyOperand, place_bodies};
use self::launch::Entries;
pub(crate) use self::products::MIN_CPU_SIDE;
pub use self::products::{Served, take_products, take_suitable_products};
pub use self::standalone::{is_seed, standalone};
use self::symbols::Solver;

/// Plans the calls of a module that has been fused and scheduled for `targets`.
pub fn plan(module: &Module, targets: &Targets) -> Result<Plan> {
    let program = module.main()?;
    let mut planner = Planner {
        program,
        targets,
        entries: Entries::new(module),
        sizes: Solver::new(&program.sizes),
        slots: vec![None; program.types.len()],
        bases: (0..program.types.len() as u32).map(Value).collect(),
        plan: Plan { symbols: program.sizes.symbols.clone(), ..Plan::default() },
    };
    planner.receive_inputs().map_err(|error| error.at(&program.location))?;
    for op in &program.body.ops {
        interrupt::checkpoint();
        planner.add(op).map_err(|error| error.at(&op.location))?;
    }
    planner.finish().map_err(|error| error.at(&program.location))
}

/// The same work as `plan`, for which the host makes fewer tensors.
pub fn with_fewer_tensors(plan: Plan) -> Result<Plan> {
    temporaries::gather_temporaries(whole_views::allocate_whole_views(plan)?)
}

struct Planner<'m> {
    program: &'m Function,
    targets: &'m Targets,
    entries: Entries<'m>,
    sizes: Solver<'m>,
    /// For each value, the slot of the host's object. Views and sizes get one only when the host must see them.
    slots: Vec<Option<SlotId>>,
    /// For each value, the one whose storage it lies in.
    bases: Vec<Value>,
    plan: Plan,
}

impl<'m> Planner<'m> {
    fn receive_inputs(&mut self) -> Result<()> {
        let params = &self.program.body.params;
        self.plan.binding = self.sizes.bind(params.iter().map(|&param| self.program.ty(param)), 0)?;
        for (position, &param) in params.iter().enumerate() {
            let name = self.program.param_label(position);
            self.plan.inputs.push(Input { name, written: false });
            self.new_slot(param)?;
        }
        Ok(())
    }

    fn add(&mut self, op: &'m Op) -> Result<()> {
        match &op.kind {
            OpKind::Host(HostOp::Alloc) => {
                let slot = self.new_slot(op.results[0])?;
                self.plan.steps.push(Step::Allocate(slot));
            }
            OpKind::Host(HostOp::Launch { members }) => self.add_launch(op, members)?,
            OpKind::Host(HostOp::Capture) => {
                let (from, bytes) = (self.pointer(op.operands[0])?, self.tensor(op.operands[0])?.dtype.size());
                let (symbol, guards) = self.sizes.capture(self.program.ty(op.results[0]))?;
                self.plan.steps.push(Step::Capture { from, bytes, symbol, guards });
            }
            OpKind::Prim(Prim::AsStrided) => self.add_view(op.operands[0], op.results[0])?,
            OpKind::Prim(Prim::Size { .. }) if matches!(self.program.ty(op.results[0]), Type::Size(_)) => {}
            OpKind::Aten(call) => self.add_call(op, call)?,
            other => return Err(Error::invalid(format!("`{}` must be fused before planning", other.name()))),
        }
        Ok(())
    }

    fn add_view(&mut self, source: Value, view: Value) -> Result<()> {
        self.bases[view.index()] = self.bases[source.index()];
        let (base, offset) = self.place(view)?;
        let (unit, span) = (self.unit(view)?, span(self.tensor(view)?));
        let per_base = self.buffer(base)?.ty.dtype.size() as i64 / unit;
        let per_view = self.tensor(view)?.dtype.size() as i64 / unit;
        // An empty view covers nothing, wherever it starts.
        let first = offset * span.minimum(1);
        let (start, end) = (first.floor_div(per_base), (&first + span * per_view).ceil_div(per_base));
        let Range { start: low, end: high } = self.buffer(base)?.reach.clone();
        let (low, high) = (self.sizes.expr(low), self.sizes.expr(high));
        let reach = self.sizes.id(&low.minimum(&start))?..self.sizes.id(&high.maximum(end))?;
        let buffer = self.buffer(base)?;
        buffer.overreaches |= reach != buffer.reach;
        (buffer.reach, buffer.addressed) = (reach, true);
        Ok(())
    }

    fn add_call(&mut self, op: &Op, call: &Arc<Call>) -> Result<()> {
        let operands = op.operands.iter().map(|&operand| self.object(operand)).collect::<Result<_>>()?;
        let mut sizes = Vec::new();
        let mut attrs: Vec<&Attr> = call.args.iter().chain(call.keywords.iter().map(|(_, attr)| attr)).collect();
        while let Some(attr) = attrs.pop() {
            match attr {
                Attr::List(items) => attrs.extend(items),
                Attr::Int(size) if size.as_const().is_none() && sizes.iter().all(|(known, _)| known != size) => {
                    sizes.push((size.clone(), self.sizes.id(size)?));
                }
                _ => {}
            }
        }
        let types = op.results.iter().map(|&result| self.program.ty(result));
        let binding = self.sizes.bind(types, self.plan.slots.len())?;
        let results = op.results.iter().map(|&result| self.new_slot(result)).collect::<Result<_>>()?;
        self.plan.steps.push(Step::Call(self.plan.calls.len()));
        let (call, location) = (call.clone(), op.location.clone());
        self.plan.calls.push(OpaqueCall { call, operands, sizes, results, binding, location });
        Ok(())
    }

    fn finish(mut self) -> Result<Plan> {
        self.plan.outputs =
            self.program.body.results.iter().map(|&result| self.object(result)).collect::<Result<_>>()?;
        let mut plan = Plan { sizes: self.sizes.into_sizes(), entries: self.entries.into_entries(), ..self.plan };
        lifetimes::free_after_last_use(&mut plan);
        Ok(plan)
    }

    /// The slot of the host's object for `value`, which is made now if it is a view or a size.
    fn object(&mut self, value: Value) -> Result<SlotId> {
        if let Some(slot) = self.slots[value.index()] {
            return Ok(slot);
        }
        let slot = self.new_slot(value)?;
        let step = if let Type::Size(_) = self.program.ty(value) {
            Step::Size(slot)
        } else {
            let (base, offset) = self.place(value)?;
            Step::View { slot, base, offset: self.sizes.id(&offset)? }
        };
        self.plan.steps.push(step);
        Ok(slot)
    }

    fn new_slot(&mut self, value: Value) -> Result<SlotId> {
        let slot = match self.program.ty(value) {
            Type::Tensor(ty) => {
                let strides = ty.layout.as_ref().map_or(&[][..], |layout| &layout.strides);
                Slot::Tensor(Buffer {
                    ty: ty.clone(),
                    shape: self.sizes.ids(&ty.shape)?,
                    strides: self.sizes.ids(strides)?,
                    reach: self.sizes.id(&Expr::ZERO)?..self.sizes.id(&span(ty))?,
                    overreaches: false,
                    addressed: false,
                    alignment: 1,
                })
            }
            Type::Size(size) => Slot::Size(self.sizes.id(size)?),
            _ => Slot::Object,
        };
        self.slots[value.index()] = Some(self.plan.slots.len());
        self.plan.slots.push(slot);
        Ok(self.plan.slots.len() - 1)
    }

    /// The address of the first element of `value`.
    fn pointer(&mut self, value: Value) -> Result<Pointer> {
        let (slot, offset) = self.place(value)?;
        self.buffer(slot)?.addressed = true;
        Ok(Pointer { region: Region::Slot(slot), offset: self.sizes.id(&(offset * self.unit(value)?))? })
    }

    /// The slot whose storage `value` lies in, and the [units](Self::unit) from that tensor's first element to its own.
    fn place(&self, value: Value) -> Result<(SlotId, Expr)> {
        let base = self.bases[value.index()];
        let (from, to) = (self.tensor(base)?, self.tensor(value)?);
        match self.slots[base.index()].filter(|_| from.layout.is_some() && to.layout.is_some()) {
            Some(slot) => Ok((slot, to.distance_from(from))),
            None => Err(Error::invalid(format!("{} is not in memory", self.program.ty(value)))),
        }
    }

    /// The bytes in which the place of `value` is counted: an element of its own or of its base, whichever is smaller.
    fn unit(&self, value: Value) -> Result<i64> {
        Ok(self.tensor(value)?.dtype.size().min(self.tensor(self.bases[value.index()])?.dtype.size()) as i64)
    }

    fn tensor(&self, value: Value) -> Result<&'m TensorType> {
        let ty = self.program.ty(value);
        Ok(ty.as_tensor().ok_or_else(|| Error::invalid(format!("expected a tensor, found {ty}")))?)
    }

    fn buffer(&mut self, slot: SlotId) -> Result<&mut Buffer> {
        match &mut self.plan.slots[slot] {
            Slot::Tensor(buffer) => Ok(buffer),
            _ => Err(Error::invalid("expected a tensor")),
        }
    }
}

fn buffer(plan: &Plan, slot: SlotId) -> Result<&Buffer> {
    match &plan.slots[slot] {
        Slot::Tensor(buffer) => Ok(buffer),
        _ => Err(Error::invalid("expected a tensor")),
    }
}

/// Whether the inputs determine `size`, so that it is known before the first step.
fn is_given(plan: &Plan, size: &Expr) -> bool {
    let is_bound = |symbol| plan.binding.solutions.iter().any(|solution| plan.symbols[solution.symbol].0 == symbol);
    !size.contains(|atom| matches!(atom, Atom::Symbol(symbol) if !is_bound(symbol.clone())))
}

/// Adds a slot for so many bytes.
fn add_block(plan: &mut Plan, sizes: &mut SizeTable, bytes: Expr, device: Device) -> Result<SlotId> {
    let (zero, one, length) = (sizes.id(&Expr::ZERO)?, sizes.id(&Expr::ONE)?, sizes.id(&bytes)?);
    plan.slots.push(Slot::Tensor(Buffer {
        ty: TensorType::new(DType::U8, vec![bytes], device).contiguous().into(),
        shape: vec![length],
        strides: vec![one],
        reach: zero..length,
        overreaches: false,
        addressed: true,
        alignment: 1,
    }));
    Ok(plan.slots.len() - 1)
}

fn is_row_major(ty: &TensorType) -> bool {
    ty.layout == ty.contiguous().layout
}

/// The number of elements from a tensor's first to just past its last; zero if it has none.
fn span(ty: &TensorType) -> Expr {
    let Some(layout) = &ty.layout else { return Expr::ZERO };
    ty.shape.iter().fold(Layout::reach(&ty.shape, &layout.strides) + 1, |span, extent| span * extent.minimum(1))
}
