//! From aten to prims: promotion, broadcasting, aliasing and mutation become explicit.

mod complex;
mod dispatch;
mod lowerings;
mod opaque;
mod spelling;

pub use dispatch::has_ref;
pub use lowerings::{Argument, Lowerings};
pub use opaque::KeptCall;
use primfuse_dialects::{
    Attr, Builder, Call, Error, Function, FunctionKind, Layout, Op, OpKind, Prim, Result, TensorType, Type, Val, Value,
};
use rustc_hash::FxHashMap;

use self::dispatch::Invocation;
use self::opaque::Loans;
use self::spelling::Spelling;
use crate::eager::{Context, SizeQueries, Tensor, with_modest_type};
use crate::refs::Output;

/// Replaces every aten op that has a ref or a custom lowering by prims. The others stay, opaque.
///
/// In the result, each tensor that is returned or given to an opaque op is in memory, with eager's layout and
/// aliasing; inputs are mutated by `prims.write_back` at the end; no type is `?`; and what is complex is only memory,
/// whose parts the prims work on.
pub fn decompose(function: &Function, lowerings: &Lowerings) -> Result<Function> {
    decompose_noting(function, lowerings, &mut Vec::new())
}

/// As [`decompose`]. `kept` gets each call that stays, with the reason.
pub(crate) fn decompose_noting(
    function: &Function,
    lowerings: &Lowerings,
    kept: &mut Vec<KeptCall>,
) -> Result<Function> {
    let earlier = kept.len();
    let decomposed = decompose_once(function, lowerings, &Spelling::default(), kept)?;
    let Some(spelling) = Spelling::find(function, &decomposed.sizes, !lowerings.standalone) else {
        return complex::split(decomposed);
    };
    kept.truncate(earlier);
    complex::split(decompose_once(&spelling.respelt(function), lowerings, &spelling, kept)?)
}

fn decompose_once(
    function: &Function,
    lowerings: &Lowerings,
    spelling: &Spelling,
    kept: &mut Vec<KeptCall>,
) -> Result<Function> {
    let mut context = Context::new(function);
    (context.standalone, context.deterministic) = (lowerings.standalone, lowerings.deterministic);
    (context.convolutions, context.eager_random) = (lowerings.convolutions, lowerings.eager_random);
    context.cpu_products = lowerings.cpu_products;
    let mut used = vec![false; function.types.len()];
    let uses = function.body.ops.iter().flat_map(|op| &op.operands).chain(&function.body.results);
    uses.for_each(|value| used[value.index()] = true);
    let (counterparts, loans) = (vec![None; function.types.len()], Loans::new(function));
    Decomposer { context: &context, lowerings, function, used, counterparts, loans }.run(spelling, kept)
}

/// The types, with eager's layouts, of the results of `call` on tensors of constant shapes.
pub fn infer(call: &Call, operands: &[&TensorType]) -> Result<Vec<Type>> {
    let (context, lowerings) = (Context::new(&Function::new("infer", FunctionKind::Program)), Lowerings::default());
    let param = |ty: &&TensorType| {
        let ty = if ty.layout.is_some() { (*ty).clone() } else { ty.contiguous() };
        Counterpart::Tensor(context.input(context.builder.param("", ty)))
    };
    let invocation = invocation(&context.builder, &lowerings, call, &operands.iter().map(param).collect::<Vec<_>>())?;
    let types = match invocation.clone().opaque_type(&context)? {
        Some(ty) => vec![ty],
        None => {
            let tensors = invocation.run(&context)?.into_iter().filter_map(|output| output.placed(&context));
            tensors.map(|tensor| Type::Tensor(tensor.ty())).collect()
        }
    };
    context.builder.take_error().map(|()| types)
}

/// What a value of the aten function has become.
#[derive(Clone, Copy)]
enum Counterpart<'b> {
    Tensor(Tensor<'b>),
    /// A size or an object.
    Host(Val<'b>),
}

struct Decomposer<'b> {
    context: &'b Context,
    lowerings: &'b Lowerings,
    function: &'b Function,
    used: Vec<bool>,
    counterparts: Vec<Option<Counterpart<'b>>>,
    loans: Loans<'b>,
}

impl<'b> Decomposer<'b> {
    fn run(mut self, spelling: &Spelling, kept: &mut Vec<KeptCall>) -> Result<Function> {
        let (function, builder) = (self.function, &self.context.builder);
        let mut params_of_views = FxHashMap::default();
        for (param, val) in builder.copy_params(function) {
            let is_tensor = val.ty().as_tensor().is_some();
            self.counterparts[param.index()] = Some(if is_tensor {
                let (whole, val) = (val, with_modest_type(spelling.view(val)));
                params_of_views.insert(val.value, whole);
                if self.loans.written.contains(&param) {
                    self.context.note_updated_input(val);
                }
                Counterpart::Tensor(self.context.input(val))
            } else {
                Counterpart::Host(val)
            });
        }
        for op in &function.body.ops {
            builder.set_location(&op.location);
            let done = match &op.kind {
                OpKind::Aten(call) => self.call(op, call, kept),
                _ => self.copy_prim(op),
            };
            done.and_then(|()| builder.take_error()).map_err(|error| error.at(&op.location))?;
        }
        // An input that is returned stays the same object, however its sizes are spelt.
        let as_given = |result: Val<'b>| params_of_views.get(&result.value).copied().unwrap_or(result);
        let results = Vec::from_iter(self.results()?.into_iter().map(as_given));
        self.context.write_back_inputs();
        builder.finish(&results)
    }

    fn results(&self) -> Result<Vec<Val<'b>>> {
        self.loans.check_unwritten()?;
        let counterparts =
            self.function.body.results.iter().map(|&result| self.counterpart(result)).collect::<Result<Vec<_>>>()?;
        counterparts.iter().try_for_each(|&counterpart| self.loans.check_returned(counterpart))?;
        let results = counterparts.into_iter().map(|counterpart| match counterpart {
            Counterpart::Tensor(tensor) => tensor.result(),
            Counterpart::Host(val) => val,
        });
        Ok(results.collect())
    }

    fn counterpart(&self, value: Value) -> Result<Counterpart<'b>> {
        match self.counterparts[value.index()] {
            Some(Counterpart::Tensor(tensor)) => Ok(Counterpart::Tensor(tensor.current())),
            counterpart => counterpart.ok_or_else(|| Error::invalid("a value is used where it is not defined")),
        }
    }

    fn call(&mut self, op: &Op, call: &Call, kept: &mut Vec<KeptCall>) -> Result<()> {
        let builder = &self.context.builder;
        let operands = op.operands.iter().map(|&operand| self.counterpart(operand)).collect::<Result<Vec<_>>>()?;
        operands.iter().try_for_each(|&operand| self.loans.check_read(operand))?;
        self.context
            .declared_types
            .replace(op.results.iter().map(|&result| self.function.ty(result).clone()).collect());
        self.context.used_results.replace(op.results.iter().map(|result| self.used[result.index()]).collect());
        let outputs =
            invocation(builder, self.lowerings, call, &operands).and_then(|invocation| invocation.run(self.context));
        builder.set_approximate(false);
        match builder.take_error().and(outputs).and_then(|outputs| self.define_results(op, outputs)) {
            Err(Error::Unsupported(_, reason)) => {
                self.keep_opaque(op, call, &operands, &reason)?;
                kept.push(KeptCall {
                    name: call.name.clone(),
                    location: op.location.clone(),
                    reason: reason.to_string(),
                });
                Ok(())
            }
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
                self.counterparts[result.index()] =
                    Some(match self.annotated(output, self.function.ty(result), position > 0)? {
                        Counterpart::Tensor(tensor) => Counterpart::Tensor(tensor.with_modest_extents()?),
                        host => host,
                    });
            }
        }
        Ok(())
    }

    /// Checks a ref's result against the type that the program declares, which also gives eager's strides.
    fn annotated(&self, output: Output<'b>, declared: &Type, is_side_result: bool) -> Result<Counterpart<'b>> {
        let tensor = output.placed(self.context).ok_or_else(|| Error::unsupported("a result that it omits is used"))?;
        let (inferred, builder) = (tensor.ty(), &self.context.builder);
        let mismatch = || Error::unsupported(format!("its ref gives {inferred}, not {declared}"));
        let declared = match declared {
            Type::Unknown => return Ok(Counterpart::Tensor(tensor)),
            // No tensor type says that a view is conjugated or negated.
            Type::Object if tensor.is_lazy() => return Ok(Counterpart::Tensor(tensor)),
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
        Ok(Counterpart::Tensor(match &declared.layout {
            None => tensor,
            Some(layout) if is_view => tensor.with_idle_strides(&layout.strides),
            Some(layout) => tensor.laid_out(&builder.modest_all(&layout.strides)),
        }))
    }

    /// Carries over a prim that the program already holds.
    fn copy_prim(&mut self, op: &Op) -> Result<()> {
        let addresses_memory = matches!(op.kind, OpKind::Prim(Prim::AsStrided | Prim::WriteBack));
        let is_stored = |result: &Value| self.function.ty(*result).as_tensor().is_some_and(|ty| ty.layout.is_some());
        let takes_memory = match op.kind {
            OpKind::Prim(Prim::Contract { .. }) => op.results.iter().all(is_stored),
            _ => matches!(op.kind, OpKind::Host(_)),
        };
        let operands = op.operands.iter().enumerate().map(|(position, &operand)| {
            Ok(match self.counterpart(operand)? {
                Counterpart::Tensor(tensor) if takes_memory => tensor.in_memory(),
                Counterpart::Tensor(tensor) if addresses_memory && position == 0 => tensor.in_memory(),
                Counterpart::Tensor(tensor) => tensor.read(),
                Counterpart::Host(val) => val,
            })
        });
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let types = op.results.iter().map(|&result| self.function.ty(result).clone()).collect();
        let results = self.context.builder.op_with(op.kind.clone(), &operands, types, Vec::new());
        for (&result, val) in op.results.iter().zip(results) {
            self.counterparts[result.index()] = Some(self.adopt(val));
        }
        Ok(())
    }

    /// The counterpart of a result that no ref made.
    fn adopt(&self, val: Val<'b>) -> Counterpart<'b> {
        match val.ty().as_tensor() {
            Some(tensor) if tensor.layout.is_some() => Counterpart::Tensor(self.context.stored(with_modest_type(val))),
            Some(tensor) => Counterpart::Tensor(self.context.fresh(val, Layout::contiguous(&tensor.shape))),
            None => Counterpart::Host(val),
        }
    }
}

/// The call, with tensors named by their handles and sizes by their values.
fn invocation<'c>(
    builder: &Builder,
    lowerings: &'c Lowerings,
    call: &'c Call,
    operands: &[Counterpart],
) -> Result<Invocation<'c>> {
    let args = call.args.iter().map(|arg| resolve(builder, arg, operands)).collect::<Result<_>>()?;
    let keywords = call.keywords.iter().map(|(name, arg)| Ok((name.as_str(), resolve(builder, arg, operands)?)));
    Ok(Invocation::new(lowerings, call, args, keywords.collect::<Result<_>>()?))
}

fn resolve(builder: &Builder, arg: &Attr, operands: &[Counterpart]) -> Result<Attr> {
    Ok(match arg {
        Attr::List(items) => {
            Attr::List(items.iter().map(|item| resolve(builder, item, operands)).collect::<Result<_>>()?)
        }
        Attr::Operand(position) => match operands.get(*position) {
            Some(Counterpart::Tensor(tensor)) => tensor.as_argument(),
            Some(Counterpart::Host(val)) => match val.ty() {
                Type::Size(size) => Attr::Int(builder.modest(&size)),
                _ => return Err(Error::unsupported("an operand is an object that only PyTorch understands")),
            },
            None => return Err(Error::invalid("an operand is missing")),
        },
        Attr::Int(size) => Attr::Int(builder.modest(size)),
        constant => constant.clone(),
    })
}
