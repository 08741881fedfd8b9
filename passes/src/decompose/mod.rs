//! From aten to prims: promotion, broadcasting, aliasing and mutation become explicit.

mod dispatch;
pub(crate) mod layout;
mod lowerings;
mod memory;
mod opaque;
mod sizes;
mod view;

use std::cell::{Cell, RefCell};

pub use dispatch::has_ref;
pub use lowerings::{Argument, Lowerings};
pub(crate) use memory::Tensor;
use primfuse_dialects::{
    Attr, Builder, Call, DType, Device, Error, Function, FunctionKind, Layout, Op, OpKind, Prim, Result, TensorType,
    Type, Val, Value,
};
use rustc_hash::FxHashMap;
pub(crate) use sizes::SizeQueries;

use self::dispatch::Invocation;
use self::memory::Memory;
use self::opaque::Loans;
use self::sizes::with_modest_type;
use crate::refs::Output;

/// Replaces every aten op that has a ref or a custom lowering by prims. The others stay, opaque.
///
/// In the result, each tensor that is returned or given to an opaque op is in memory, with eager's layout and
/// aliasing; inputs are mutated by `prims.write_back` at the end; and no type is `?`.
pub fn decompose(function: &Function, lowerings: &Lowerings) -> Result<Function> {
    let context = Context::new(function, lowerings);
    let mut used = vec![false; function.types.len()];
    let uses = function.body.ops.iter().flat_map(|op| &op.operands).chain(&function.body.results);
    uses.for_each(|value| used[value.index()] = true);
    let (slots, loans) = (vec![None; function.types.len()], Loans::new(function));
    Decomposer { context: &context, function, used, slots, loans }.run()
}

/// The types, with eager's layouts, of the results of `call` on tensors of constant shapes.
pub fn infer(call: &Call, operands: &[&TensorType]) -> Result<Vec<Type>> {
    let context = Context::new(&Function::new("infer", FunctionKind::Program), &Lowerings::default());
    let param = |ty: &&TensorType| {
        let ty = if ty.layout.is_some() { (*ty).clone() } else { ty.contiguous() };
        Slot::Tensor(context.input(context.builder.param("", ty)))
    };
    let invocation = invocation(&context.builder, call, &operands.iter().map(param).collect::<Vec<_>>())?;
    let types = match invocation.clone().opaque_type(&context)? {
        Some(ty) => vec![ty],
        None => {
            let tensors = invocation.run(&context)?.into_iter().filter_map(|output| output.placed(&context));
            tensors.map(|tensor| Type::Tensor(tensor.ty())).collect()
        }
    };
    context.builder.take_error().map(|()| types)
}

/// What the refs of one function share.
pub(crate) struct Context {
    pub builder: Builder,
    pub lowerings: Lowerings,
    memory: RefCell<Memory>,
    /// The dtype that the program states for the current op's first result. It reveals PyTorch's default dtype.
    pub declared_dtype: Cell<Option<DType>>,
    /// Each device's seed for random numbers, drawn when it is first needed.
    pub seeds: RefCell<FxHashMap<Device, Value>>,
    /// How many random ops there have been. Each has a stream of its own.
    pub random_streams: Cell<u32>,
}

impl Context {
    /// Keeps the current op opaque in a case that eager refuses or alone defines, unless there is no PyTorch.
    pub fn leave_to_eager_if(&self, applies: bool, reason: &str) -> Result<()> {
        if applies && !self.lowerings.standalone { Err(Error::unsupported(reason)) } else { Ok(()) }
    }

    fn new(header: &Function, lowerings: &Lowerings) -> Self {
        let (memory, declared_dtype, seeds, random_streams) = Default::default();
        Self {
            builder: Builder::new(header),
            lowerings: lowerings.clone(),
            memory,
            declared_dtype,
            seeds,
            random_streams,
        }
    }
}

/// What a value of the aten function has become.
#[derive(Clone, Copy)]
enum Slot<'b> {
    Tensor(Tensor<'b>),
    /// A size or an object.
    Host(Val<'b>),
}

struct Decomposer<'b> {
    context: &'b Context,
    function: &'b Function,
    used: Vec<bool>,
    slots: Vec<Option<Slot<'b>>>,
    loans: Loans<'b>,
}

impl<'b> Decomposer<'b> {
    fn run(mut self) -> Result<Function> {
        let (function, builder) = (self.function, &self.context.builder);
        for (param, val) in builder.copy_params(function) {
            let is_tensor = val.ty().as_tensor().is_some();
            self.slots[param.index()] =
                Some(if is_tensor { Slot::Tensor(self.context.input(with_modest_type(val))) } else { Slot::Host(val) });
        }
        for op in &function.body.ops {
            builder.set_location(&op.location);
            let done = match &op.kind {
                OpKind::Aten(call) => self.call(op, call),
                _ => self.copy_prim(op),
            };
            done.and_then(|()| builder.take_error()).map_err(|error| error.at(&op.location))?;
        }
        let results = self.results()?;
        self.context.write_back_inputs();
        builder.finish(&results)
    }

    fn results(&self) -> Result<Vec<Val<'b>>> {
        self.loans.check_unwritten()?;
        let slots = self.function.body.results.iter().map(|&result| self.slot(result)).collect::<Result<Vec<_>>>()?;
        let mut returns: FxHashMap<usize, usize> = FxHashMap::default();
        for &slot in &slots {
            self.loans.check_returned(slot)?;
            if let Slot::Tensor(tensor) = slot {
                *returns.entry(tensor.storage_id()).or_default() += 1;
            }
        }
        let results = slots.into_iter().map(|slot| match slot {
            Slot::Tensor(tensor) => tensor.result(returns[&tensor.storage_id()] > 1),
            Slot::Host(val) => val,
        });
        Ok(results.collect())
    }

    fn slot(&self, value: Value) -> Result<Slot<'b>> {
        match self.slots[value.index()] {
            Some(Slot::Tensor(tensor)) => Ok(Slot::Tensor(tensor.current())),
            slot => slot.ok_or_else(|| Error::invalid("a value is used where it is not defined")),
        }
    }

    fn call(&mut self, op: &Op, call: &Call) -> Result<()> {
        let builder = &self.context.builder;
        let operands = op.operands.iter().map(|&operand| self.slot(operand)).collect::<Result<Vec<_>>>()?;
        operands.iter().try_for_each(|&operand| self.loans.check_read(operand))?;
        self.context.declared_dtype.set(op.results.first().and_then(|&result| self.function.ty(result).dtype()));
        let outputs = invocation(builder, call, &operands).and_then(|invocation| invocation.run(self.context));
        builder.set_approximate(false);
        match builder.take_error().and(outputs).and_then(|outputs| self.define_results(op, outputs)) {
            Err(Error::Unsupported(_, reason)) => self.keep_opaque(op, call, &operands, &reason),
            Err(error) => Err(Error::invalid(format!("in `{}`: {}", call.name, error.message()))),
            Ok(()) => Ok(()),
        }
    }

    fn define_results(&mut self, op: &Op, mut outputs: Vec<Output<'b>>) -> Result<()> {
        if op.results.is_empty() {
            return Ok(());
        }
        if outputs.len() != op.results.len() {
            outputs.retain(|output| !matches!(output, Output::Absent));
        }
        if outputs.len() != op.results.len() {
            return Err(Error::invalid(format!("there are {} results, not {}", outputs.len(), op.results.len())));
        }
        for (position, (&result, output)) in op.results.iter().zip(outputs).enumerate() {
            if self.used[result.index()] {
                self.slots[result.index()] =
                    Some(match self.annotated(output, self.function.ty(result), position > 0)? {
                        Slot::Tensor(tensor) => Slot::Tensor(tensor.with_modest_extents()?),
                        host => host,
                    });
            }
        }
        Ok(())
    }

    /// Checks a ref's result against the type that the program declares, which also gives eager's strides.
    fn annotated(&self, output: Output<'b>, declared: &Type, is_side_result: bool) -> Result<Slot<'b>> {
        let tensor = output.placed(self.context).ok_or_else(|| Error::unsupported("a result that it omits is used"))?;
        let (inferred, builder) = (tensor.ty(), &self.context.builder);
        let mismatch = || Error::unsupported(format!("its ref gives {inferred}, not {declared}"));
        let declared = match declared {
            Type::Unknown => return Ok(Slot::Tensor(tensor)),
            other => other.as_tensor().ok_or_else(mismatch)?,
        };
        if declared.device != inferred.device || builder.hints(&declared.shape) != builder.hints(&inferred.shape) {
            return Err(mismatch());
        }
        let is_view = matches!(output, Output::Alias(_));
        let tensor = match (inferred.dtype, declared.dtype) {
            (own, wanted) if own == wanted => tensor,
            // Tracing and eager disagree on the precision of some saved statistics. Later ops expect the trace's.
            (own, wanted) if own.is_float() && wanted.is_float() && is_side_result && !is_view => {
                self.context.fresh(tensor.read().to(wanted), tensor.layout())
            }
            _ => return Err(mismatch()),
        };
        Ok(Slot::Tensor(match &declared.layout {
            None => tensor,
            Some(layout) if is_view => tensor.with_idle_strides(&layout.strides),
            Some(layout) => tensor.laid_out(&builder.modest_all(&layout.strides)),
        }))
    }

    /// Carries over a prim that the program already holds.
    fn copy_prim(&mut self, op: &Op) -> Result<()> {
        let addresses_memory = matches!(op.kind, OpKind::Prim(Prim::AsStrided | Prim::WriteBack));
        let operands = op.operands.iter().enumerate().map(|(position, &operand)| {
            Ok(match self.slot(operand)? {
                Slot::Tensor(tensor) if matches!(op.kind, OpKind::Host(_)) => tensor.in_memory(),
                Slot::Tensor(tensor) if addresses_memory && position == 0 => tensor.in_memory(),
                Slot::Tensor(tensor) => tensor.read(),
                Slot::Host(val) => val,
            })
        });
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let types = op.results.iter().map(|&result| self.function.ty(result).clone()).collect();
        let results = self.context.builder.op_with(op.kind.clone(), &operands, types, Vec::new());
        for (&result, val) in op.results.iter().zip(results) {
            self.slots[result.index()] = Some(self.adopt(val));
        }
        Ok(())
    }

    /// The slot of a result that no ref made.
    fn adopt(&self, val: Val<'b>) -> Slot<'b> {
        match val.ty().as_tensor() {
            Some(tensor) if tensor.layout.is_some() => Slot::Tensor(self.context.stored(with_modest_type(val))),
            Some(tensor) => Slot::Tensor(self.context.fresh(val, Layout::contiguous(&tensor.shape))),
            None => Slot::Host(val),
        }
    }
}

/// The call, with tensors named by their handles and sizes by their values.
fn invocation<'c>(builder: &Builder, call: &'c Call, operands: &[Slot]) -> Result<Invocation<'c>> {
    let args = call.args.iter().map(|arg| resolve(builder, arg, operands)).collect::<Result<_>>()?;
    let keywords = call.keywords.iter().map(|(name, arg)| Ok((name.as_str(), resolve(builder, arg, operands)?)));
    Ok(Invocation::new(call, args, keywords.collect::<Result<_>>()?))
}

fn resolve(builder: &Builder, arg: &Attr, operands: &[Slot]) -> Result<Attr> {
    Ok(match arg {
        Attr::List(items) => {
            Attr::List(items.iter().map(|item| resolve(builder, item, operands)).collect::<Result<_>>()?)
        }
        Attr::Operand(position) => match operands.get(*position) {
            Some(Slot::Tensor(tensor)) => tensor.as_argument(),
            Some(Slot::Host(val)) => match val.ty() {
                Type::Size(size) => Attr::Int(builder.modest(&size)),
                _ => return Err(Error::unsupported("an operand is an object that only PyTorch understands")),
            },
            None => return Err(Error::invalid("an operand is missing")),
        },
        Attr::Int(size) => Attr::Int(builder.modest(size)),
        constant => constant.clone(),
    })
}
