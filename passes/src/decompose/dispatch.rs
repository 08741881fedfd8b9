//! Finding the ref of a call. In-place, `_copy` and `_foreach_` ops are derived from the plain ones.

use std::sync::Arc;

use primfuse_dialects::{
    Attr, Builder, Call, DType, Device, Effects, Error, Layout, Result, Scalar, TensorType, Type, ensure,
};

use super::Lowerings;
use crate::eager::{Context, Tensor, layout};
use crate::refs::{self, Arguments, Output, Strides};

const NOT_ON_COMPLEX: &str = "its ref does not take these complex numbers";

/// A call whose tensors are handles ([`Tensor::as_argument`]).
#[derive(Clone)]
pub(super) struct Invocation<'c> {
    lowerings: &'c Lowerings,
    namespace: &'c str,
    name: &'c str,
    overload: Option<&'c str>,
    args: Vec<Attr>,
    keywords: Vec<(&'c str, Attr)>,
    /// Whether its schema says that it writes nothing, whatever its name suggests.
    is_pure: bool,
}

/// The namespace, name and overload.
fn split_name(name: &str) -> (&str, &str, Option<&str>) {
    let mut parts = name.splitn(3, '.');
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default(), parts.next())
}

/// The name of the op that computes what the in-place op `name` stores.
fn functional_name(name: &str) -> Option<&str> {
    name.strip_suffix('_').filter(|rest| !rest.ends_with('_'))
}

/// What a call with so many results does to its operands: by its schema, or else by PyTorch's naming conventions.
pub(super) fn effects(call: &Call, results: usize) -> Effects {
    call.effects.clone().unwrap_or_else(|| {
        let in_place = call.args.first().filter(|_| functional_name(split_name(&call.name).1).is_some());
        let out = call.keywords.iter().filter(|(name, _)| name == "out").map(|(_, arg)| arg);
        let writes: Vec<usize> = in_place.into_iter().chain(out).flat_map(Attr::operands).collect();
        Effects { aliases: writes.iter().take(results).copied().map(Some).collect(), writes }
    })
}

/// Whether an in-place call points its tensor at other memory, rather than writing to it.
pub(super) fn changes_storage(call: &Call) -> bool {
    matches!(split_name(&call.name), ("aten", "set_" | "resize_" | "resize_as_" | "as_strided_", _))
}

/// How an op without a ref of its own follows from another.
enum Derivation<'c> {
    Foreach(&'c str),
    InPlace(&'c str),
    ViewCopy(&'c str),
}

impl<'c> Derivation<'c> {
    fn of(name: &'c str) -> Option<Self> {
        (name.strip_prefix("_foreach_").map(Self::Foreach))
            .or(functional_name(name).map(Self::InPlace))
            .or(name.strip_suffix("_copy").map(Self::ViewCopy))
    }
}

/// Whether the op has a ref, its own or a derived one. `name` is `namespace.name`, with or without an overload.
pub fn has_ref(name: &str) -> bool {
    let name = name.replace("::", ".");
    let (namespace, mut name, _) = split_name(&name);
    while refs::rows(namespace, name).is_empty() {
        match Derivation::of(name) {
            Some(Derivation::Foreach(base) | Derivation::InPlace(base) | Derivation::ViewCopy(base)) => name = base,
            None => return false,
        }
    }
    true
}

impl<'c> Invocation<'c> {
    /// `args` and `keywords` take the place of the call's own.
    pub fn new(lowerings: &'c Lowerings, call: &'c Call, args: Vec<Attr>, keywords: Vec<(&'c str, Attr)>) -> Self {
        let (namespace, name, overload) = split_name(&call.name);
        let is_pure = call.effects.as_ref().is_some_and(|effects| effects.writes.is_empty());
        Self { lowerings, namespace, name, overload, args, keywords, is_pure }
    }

    pub fn run<'b>(&self, context: &'b Context) -> Result<Vec<Output<'b>>> {
        let (namespace, rows) = self.rows(context);
        let mut bindings = rows.iter().filter_map(|row| {
            // Without an overload, the call comes from TorchScript, which passes every argument by position.
            Some((row, row.signature.bind(&self.args, &self.keywords, self.overload.is_none())?))
        });
        if let Some(lowering) = self.lowerings.find(self.namespace, self.name, self.overload) {
            let as_given = || self.args.iter().chain(self.keywords.iter().map(|(_, arg)| arg)).cloned().collect();
            let args: Vec<Attr> = bindings.next().map_or_else(as_given, |(_, args)| args);
            let outputs = lowering.apply(context, &args)?.into_iter().map(Output::Fresh).collect();
            return Ok(lay_out(context, outputs, Strides::Elementwise, &operand_types(context, &args), None));
        }
        let mut refusal = Error::unsupported("no ref takes these arguments");
        for (row, args) in bindings {
            let operands = operand_types(context, &args);
            let asked = row.signature.position("dtype").and_then(|position| refs::named_dtype(&args[position]));
            let asked =
                Vec::from_iter(asked.into_iter().chain(args.iter().any(is_complex_number).then_some(DType::C64)));
            let is_complex = operands.iter().map(|operand| &operand.dtype).chain(&asked).any(|own| own.is_complex());
            if !matches!(namespace, refs::OPAQUE | refs::COMPLEX) && !self.is_taken_by_eager(context, &operands, &asked)
            {
                return Err(Error::unsupported(if is_complex { NOT_ON_COMPLEX } else { "eager refuses these dtypes" }));
            }
            let takes_default_float = !operands.is_empty()
                && operands.iter().all(|operand| !operand.dtype.is_inexact())
                && self.args.iter().any(|arg| matches!(arg, Attr::Float(_) | Attr::Complex(_)));
            if takes_default_float && self.lowerings.has_other_default_float {
                return Err(Error::unsupported("it computes in PyTorch's default dtype"));
            }
            match (row.build)(&mut Arguments::new(context, &args)) {
                Err(error @ Error::Unsupported(..)) => refusal = error,
                outputs => {
                    // A ref that serves real numbers too may have taken a way for which complex ones have no prim.
                    let unserved = |error| if is_complex { Error::unsupported(NOT_ON_COMPLEX) } else { error };
                    context.builder.take_error().map_err(unserved)?;
                    let format = row.signature.position("memory_format").map(|position| &args[position]);
                    let outputs = lay_out(context, outputs?, row.strides, &operands, format);
                    let fill = ["value", "fill_value"].into_iter().find_map(|name| row.signature.position(name));
                    check_fill(context, fill.and_then(|position| args[position].as_scalar()), &outputs)?;
                    return Ok(outputs);
                }
            }
        }
        match Derivation::of(self.name) {
            _ if !rows.is_empty() => Err(refusal),
            Some(Derivation::Foreach(member)) => self.foreach(context, member),
            Some(Derivation::InPlace(name)) if !self.is_pure => Self { name, ..self.clone() }.in_place(context),
            Some(Derivation::ViewCopy(name)) => {
                let copy =
                    |output: Output<'b>| output.placed(context).map_or(output, |view| Output::Fresh(view.read()));
                Ok(Self { name, ..self.clone() }.run(context)?.into_iter().map(copy).collect())
            }
            _ => Err(Error::unsupported("it has no ref")),
        }
    }

    /// The rows to try, and the namespace that they are from.
    fn rows(&self, context: &Context) -> (&'c str, &'c [refs::Row]) {
        let has_complex_operand =
            || operand_types(context, &self.args).iter().any(|operand| operand.dtype.is_complex());
        let has_rows = |namespace| self.namespace == "aten" && !refs::rows(namespace, self.name).is_empty();
        let namespace = if has_rows(refs::COMPLEX) && has_complex_operand() {
            refs::COMPLEX
        } else if context.standalone && has_rows(refs::STANDALONE) {
            refs::STANDALONE
        } else {
            self.namespace
        };
        (namespace, refs::rows(namespace, self.name))
    }

    /// `asked` are the dtypes that other arguments name or have.
    fn is_taken_by_eager(&self, context: &Context, operands: &[Arc<TensorType>], asked: &[DType]) -> bool {
        let dtypes: Vec<DType> = operands.iter().map(|operand| operand.dtype).collect();
        let takes_limited = |own: &[DType]| refs::takes_limited(self.name, own, &dtypes);
        if !takes_limited(asked) || self.namespace != "aten" {
            return takes_limited(asked) && takes_limited(&dtypes);
        }
        let takes = |device| refs::eager_takes(self.name, &dtypes, device);
        match context.standalone {
            // A saved program may have been traced on the other kind of device.
            true => takes(Device::Cpu) || takes(Device::Cuda(0)),
            false => takes(operands.iter().map(|operand| operand.device).max().unwrap_or_default()),
        }
    }

    /// The type of the one result of an op that has no ref, if a rule gives it.
    pub fn opaque_type(self, context: &Context) -> Result<Option<Type>> {
        if self.namespace != "aten" || refs::rows(refs::OPAQUE, self.name).is_empty() {
            return Ok(None);
        }
        let outputs = Self { namespace: refs::OPAQUE, ..self }.run(context)?;
        Ok(outputs.first().and_then(|output| output.placed(context)).map(|tensor| Type::Tensor(tensor.ty())))
    }

    /// Runs this functional op, and stores its result in its first argument.
    fn in_place<'b>(&self, context: &'b Context) -> Result<Vec<Output<'b>>> {
        let (Some(&Attr::Operand(target)), &[output]) = (self.args.first(), &self.run(context)?[..]) else {
            return Err(Error::unsupported("it does not update one tensor"));
        };
        let target = context.tensor(target);
        match output {
            Output::New(result) => {
                let (result, dtype) = (result.read(), target.ty().dtype);
                let produced = result.dtype();
                ensure!(produced.category() <= dtype.category(), "a result of {produced} cannot be stored as {dtype}");
                target.write(result.to(dtype))?;
            }
            Output::Alias(view) => target.rebind(view),
            _ => {}
        }
        Ok(vec![Output::Alias(target)])
    }

    /// Runs the op `member` on each position of the lists, in order.
    fn foreach<'b>(&self, context: &'b Context, member: &'c str) -> Result<Vec<Output<'b>>> {
        let lengths =
            self.args.iter().filter_map(|arg| if let Attr::List(list) = arg { Some(list.len()) } else { None });
        let count = lengths.clone().next().ok_or_else(|| Error::unsupported("it is given no list"))?;
        ensure!(lengths.into_iter().all(|length| length == count), "the lists differ in length");
        let mut outputs = Vec::with_capacity(count);
        for position in 0..count {
            let pick = |arg: &Attr| match arg {
                Attr::List(list) => Ok(list[position].clone()),
                // A tensor beside lists holds one number for all the members, or one for each.
                Attr::Operand(tensor) => {
                    let numbers = context.tensor(*tensor);
                    let count = numbers.ty().numel();
                    let at = if count == 1 { 0 } else { position as i64 };
                    Ok(numbers.reshape(&[count])?.slice(0, at, 1, 1).reshape(&[])?.as_argument())
                }
                constant => Ok(constant.clone()),
            };
            let args = self.args.iter().map(pick).collect::<Result<_>>()?;
            let keywords = self.keywords.clone();
            outputs.extend(Self { name: member, overload: None, args, keywords, ..*self }.run(context)?);
        }
        Ok(outputs)
    }
}

/// Leaves to PyTorch, which refuses it, a number that is too large for the result that it is to fill.
fn check_fill(context: &Context, value: Option<Scalar>, outputs: &[Output]) -> Result<()> {
    let (Some(value), [Output::New(result)]) = (value, outputs) else { return Ok(()) };
    context.leave_to_eager_if(!refs::eager_fills_with(value, result.ty().dtype), "its value overflows the dtype")
}

fn is_complex_number(arg: &Attr) -> bool {
    matches!(arg, Attr::Complex(_))
}

fn operand_types(context: &Context, args: &[Attr]) -> Vec<Arc<TensorType>> {
    args.iter().flat_map(Attr::operands).map(|operand| Tensor::ty(context.tensor(operand))).collect()
}

/// Gives each computed result a storage of its own, with the strides that eager would choose.
fn lay_out<'b>(
    context: &'b Context,
    outputs: Vec<Output<'b>>,
    rule: Strides,
    operands: &[Arc<TensorType>],
    format: Option<&Attr>,
) -> Vec<Output<'b>> {
    let format = format.and_then(layout::MemoryFormat::from_attr).unwrap_or_default();
    let place = |output| match output {
        Output::Fresh(val) => {
            let shape = val.shape();
            let order = format.order(shape.len()).unwrap_or_else(|| match rule {
                Strides::Contiguous => (0..shape.len()).collect(),
                Strides::Elementwise | Strides::Selection => {
                    let promoted = as_promoted(&context.builder, operands, &val.tensor(), rule);
                    layout::elementwise_order(&context.builder, &shape, &promoted)
                }
                Strides::ChannelsOnCpu if val.device() != Device::Cpu && shape.len() == operands[0].shape.len() => {
                    layout::elementwise_order(&context.builder, &shape, &operands[..1])
                }
                Strides::ContiguousOnGpu if val.device() != Device::Cpu => (0..shape.len()).collect(),
                Strides::Channels | Strides::ChannelsOnCpu | Strides::ContiguousOnGpu => {
                    layout::channel_order(&context.builder, shape.len(), operands)
                }
                Strides::Images(spatial) => {
                    let batches = if shape.len() == spatial + 2 { &operands[..1] } else { &[] };
                    layout::channel_order(&context.builder, shape.len(), batches)
                }
                Strides::First => layout::elementwise_order(&context.builder, &operands[0].shape, &operands[..1]),
            });
            Output::New(context.fresh(val, Layout::in_order(&shape, &order)))
        }
        other => other,
    };
    outputs.into_iter().map(place).collect()
}

/// The operands as eager's loop sees them. To promote one, the CPU's loops and `where` first make a dense copy of it.
fn as_promoted(
    builder: &Builder,
    operands: &[Arc<TensorType>],
    result: &TensorType,
    rule: Strides,
) -> Vec<Arc<TensorType>> {
    let selects = matches!(rule, Strides::Selection);
    let compared = operands.iter().filter(|operand| result.dtype == DType::Bool && operand.rank() > 0);
    let common = compared.map(|operand| operand.dtype).fold(result.dtype, DType::promote);
    let promoted = |(position, operand): (usize, &Arc<TensorType>)| {
        let may_be_copied = if selects { position > 0 } else { result.device == Device::Cpu };
        let is_copied = may_be_copied && operand.dtype != common;
        if is_copied { operand.with_layout(layout::preserved(builder, operand)).into() } else { operand.clone() }
    };
    operands.iter().enumerate().map(promoted).collect()
}
