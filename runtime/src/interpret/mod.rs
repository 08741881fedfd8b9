//! The prims interpreter: the reference that generated code is tested against. It aims to be plainly right, not fast.

mod array;
mod symbols;

use std::rc::Rc;

use primfuse_dialects::{
    Call, DType, Function, Location, Module, Op, OpKind, Prim, Scalar, ScalarOp, TensorType, Type, Value,
};

use self::array::{Array, fault};
use self::symbols::Symbols;
use crate::default_host::resolve;
use crate::{Argument, Error, Geometry, OpaqueOps, Refusal, Result, Tensor, bits};

/// Runs a program of prims on `inputs`, and hands its aten ops to `opaque`.
///
/// Float reductions accumulate in `f64`, and `approx` marks are ignored. A fault is raised for any element, whether
/// or not it is used later, as in eager. Results that are not in memory are returned row-major.
pub fn interpret(program: &Function, inputs: &[Argument], opaque: &mut OpaqueOps) -> Result<Vec<Argument>> {
    let verified = primfuse_dialects::verify(&Module::from(program.clone()));
    verified.map_err(|error| Error::Invalid(error.location().clone(), error.message().into()))?;
    let mut interpreter =
        Interpreter { program, symbols: Symbols::default(), held: vec![None; program.types.len()], writes: Vec::new() };
    interpreter.admit(inputs)?;
    for (op, finished) in program.body.ops.iter().zip(last_uses(program)) {
        interpreter.run(op, opaque).map_err(|error| error.at(&op.location))?;
        finished.iter().for_each(|value| interpreter.held[value.index()] = None);
    }
    let results = interpreter.arguments(&program.body.results)?;
    for (target, array) in interpreter.writes {
        target.write_bits(&array.bits)?;
    }
    Ok(results)
}

/// For each op, the operands that nothing after it uses.
fn last_uses(program: &Function) -> Vec<Vec<Value>> {
    let mut needed = vec![false; program.types.len()];
    program.body.results.iter().for_each(|result| needed[result.index()] = true);
    let mut is_last = |operand: &Value| !std::mem::replace(&mut needed[operand.index()], true);
    let ops = program.body.ops.iter().rev();
    let mut uses: Vec<Vec<Value>> = ops.map(|op| op.operands.iter().copied().filter(&mut is_last).collect()).collect();
    uses.reverse();
    uses
}

#[derive(Clone)]
enum Held {
    /// A tensor in memory, a size or an object.
    Argument(Argument),
    /// Any other tensor.
    Array(Rc<Array>),
}

struct Interpreter<'a> {
    program: &'a Function,
    symbols: Symbols,
    held: Vec<Option<Held>>,
    /// The write-backs so far, which take effect at the end.
    writes: Vec<(Tensor, Rc<Array>)>,
}

impl<'a> Interpreter<'a> {
    fn admit(&mut self, inputs: &[Argument]) -> Result<(), Refusal> {
        let params = &self.program.body.params;
        if inputs.len() != params.len() {
            return Err(Refusal::Count { expected: params.len(), found: inputs.len() });
        }
        let types = self.types(params);
        self.symbols.learn(&types, inputs);
        for (position, (ty, input)) in types.into_iter().zip(inputs).enumerate() {
            if !self.symbols.has_shape(ty, input) || self.misplaced(ty, input).is_some() {
                let name = self.program.param_label(position);
                return Err(Refusal::Input {
                    position,
                    name,
                    expected: ty.to_string(),
                    found: input.to_string(),
                    restrided: None,
                });
            }
            self.held[params[position].index()] = Some(Held::Argument(input.clone()));
        }
        self.symbols.check_guards(&self.program.sizes)
    }

    fn run(&mut self, op: &Op, opaque: &mut OpaqueOps) -> Result<()> {
        let result = match &op.kind {
            OpKind::Aten(call) => return self.call(op, call, opaque),
            OpKind::Prim(Prim::WriteBack) => {
                self.writes.push((self.tensor(op.operands[0])?, self.array(op.operands[1])?));
                return Ok(());
            }
            OpKind::Prim(Prim::Size { value }) if matches!(self.program.ty(op.results[0]), Type::Size(_)) => {
                Held::Argument(self.symbols.value(value)?.into())
            }
            OpKind::Prim(Prim::Materialize) => {
                Held::Argument(self.store(&*self.array(op.operands[0])?, self.tensor_type(op.results[0])?)?.into())
            }
            OpKind::Prim(Prim::Contract { .. }) if self.tensor_type(op.results[0])?.layout.is_some() => {
                Held::Argument(self.store(&self.compute(op)?, self.tensor_type(op.results[0])?)?.into())
            }
            OpKind::Prim(Prim::AsStrided) => Held::Argument(self.view(op.operands[0], op.results[0])?.into()),
            OpKind::Prim(_) | OpKind::Scalar { .. } => Held::Array(self.compute(op)?.into()),
            other => return Err(not_a_prim(other)),
        };
        self.held[op.results[0].index()] = Some(result);
        Ok(())
    }

    fn compute(&self, op: &Op) -> Result<Array> {
        let mut types = op.operands.iter().chain(&op.results).map(|&value| self.program.ty(value));
        if types.any(|ty| ty.dtype().is_some_and(DType::is_complex)) {
            return Err(Error::invalid("complex numbers must be decomposed before the interpreter can run them"));
        }
        let ty = self.tensor_type(op.results[0])?;
        let (dtype, shape) = (ty.dtype, &self.symbols.values(&ty.shape)?);
        let operands = op.operands.iter().map(|&operand| self.array(operand)).collect::<Result<Vec<_>>>()?;
        let operands: Vec<&Array> = operands.iter().map(Rc::as_ref).collect();
        let filled = |value: Scalar| Array::build(dtype, shape, |_, _| Ok(value.to_bits(dtype)));
        let prim = match &op.kind {
            OpKind::Scalar { op, .. } => return map(*op, &operands, ty),
            OpKind::Prim(prim) => prim,
            other => return Err(not_a_prim(other)),
        };
        match (prim, &operands[..]) {
            (Prim::Constant { value }, []) => filled(*value),
            (Prim::Size { value }, []) => filled(self.symbols.value(value)?.into()),
            (Prim::Iota { dim }, []) => Array::build(dtype, shape, |_, index| Ok(index[*dim] as u64)),
            (Prim::Broadcast { dims }, [x]) => Array::build(dtype, shape, |_, index| {
                x.at(dims.iter().zip(&x.shape).map(|(&dim, &extent)| if extent == 1 { 0 } else { index[dim] }))
            }),
            (Prim::Permute { dims }, [x]) => {
                let mut inverse = dims.clone();
                dims.iter().enumerate().for_each(|(own, &dim)| inverse[dim] = own);
                Array::build(dtype, shape, |_, index| x.at(inverse.iter().map(|&own| index[own])))
            }
            (Prim::Reshape | Prim::Transfer, [x]) => x.reshape(shape),
            (Prim::Slice { starts, steps }, [x]) => {
                let (starts, steps) = (self.symbols.values(starts)?, self.symbols.values(steps)?);
                let source = |index: &[i64], dim: usize| starts[dim].wrapping_add(index[dim].wrapping_mul(steps[dim]));
                Array::build(dtype, shape, |_, index| x.at((0..index.len()).map(|dim| source(index, dim))))
            }
            (Prim::Cat { dim }, parts) => Array::cat(parts, *dim, shape),
            (Prim::Gather { clamp }, [x, indices @ ..]) => x.gather(indices, *clamp, shape),
            (Prim::Scatter { combine }, [base, updates, indices @ ..]) => base.scatter(updates, indices, *combine),
            (Prim::Reduce { kind, dims }, [x]) => x.reduce(*kind, dims, shape),
            (&Prim::Contract { alpha, beta }, [left, right, addend @ ..]) => {
                left.contract(right, addend.first().copied(), [alpha, beta], dtype, shape)
            }
            (Prim::Scan { combine, dim }, [x]) => x.scan(*combine, *dim),
            (Prim::Sort { dim }, [x]) => x.sort(*dim),
            (Prim::Check { fault: kind }, [_, ok]) if ok.bits.contains(&0) => Err(fault(*kind)),
            (Prim::Check { .. }, [x, _]) => x.reshape(shape),
            _ => Err(not_a_prim(&op.kind)),
        }
    }

    fn call(&mut self, op: &Op, call: &Call, opaque: &mut OpaqueOps) -> Result<()> {
        let operands = self.arguments(&op.operands)?;
        let mut results = opaque(&resolve(call, &|size| self.symbols.try_value(size)), &operands)?;
        call.complete_results(&operands, &mut results);
        let failure = |what: String| Error::Opaque(Location::default(), format!("`{}` returned {what}", call.name));
        if results.len() != op.results.len() {
            return Err(failure(format!("{} values, not {}", results.len(), op.results.len())));
        }
        self.symbols.learn(&self.types(&op.results), &results);
        for (&value, mut result) in op.results.iter().zip(results) {
            let ty = self.program.ty(value);
            if !self.symbols.has_shape(ty, &result) {
                return Err(failure(format!("{result}, not {ty}")));
            }
            if let Some((ty, tensor)) = self.misplaced(ty, &result) {
                result = self.store(&Array::read(tensor)?, ty)?.into();
            }
            self.held[value.index()] = Some(Held::Argument(result));
        }
        Ok(())
    }

    fn view(&self, source: Value, view: Value) -> Result<Tensor> {
        let (from, to) = (self.tensor_type(source)?, self.tensor_type(view)?);
        let (base, distance) = (self.tensor(source)?, self.symbols.value(&to.distance_from(from))?);
        base.view(Geometry { device: base.device(), ..self.symbols.geometry(to)? }, distance)
    }

    /// The tensor and its type, if `argument` is one whose strides are not those of `ty`.
    fn misplaced<'t>(&self, ty: &'t Type, argument: &'t Argument) -> Option<(&'t TensorType, &'t Tensor)> {
        let (ty, tensor) = (ty.as_tensor()?, argument.tensor().ok()?);
        (!self.symbols.has_layout(ty, tensor)).then_some((ty, tensor))
    }

    fn store(&self, array: &Array, ty: &TensorType) -> Result<Tensor> {
        let tensor = Tensor::empty(&self.symbols.geometry(ty)?)?;
        tensor.write_bits(&array.bits)?;
        Ok(tensor)
    }

    fn held(&self, value: Value) -> Result<&Held> {
        self.held[value.index()].as_ref().ok_or_else(|| Error::invalid("a value is used where it is not defined"))
    }

    fn array(&self, value: Value) -> Result<Rc<Array>> {
        match self.held(value)? {
            Held::Argument(argument) => Ok(Array::read(argument.tensor()?)?.into()),
            Held::Array(array) => Ok(array.clone()),
        }
    }

    fn argument(&self, value: Value) -> Result<Argument> {
        match self.held(value)? {
            Held::Argument(argument) => Ok(argument.clone()),
            Held::Array(array) => Ok(self.store(array, self.tensor_type(value)?)?.into()),
        }
    }

    fn arguments(&self, values: &[Value]) -> Result<Vec<Argument>> {
        values.iter().map(|&value| self.argument(value)).collect()
    }

    fn tensor(&self, value: Value) -> Result<Tensor> {
        self.argument(value)?.tensor().cloned()
    }

    fn tensor_type(&self, value: Value) -> Result<&'a TensorType> {
        let ty = self.program.ty(value);
        Ok(ty.as_tensor().ok_or_else(|| Error::invalid(format!("expected a tensor, found {ty}")))?)
    }

    fn types(&self, values: &[Value]) -> Vec<&'a Type> {
        values.iter().map(|&value| self.program.ty(value)).collect()
    }
}

fn map(op: ScalarOp, operands: &[&Array], result: &TensorType) -> Result<Array> {
    let last = operands[operands.len() - 1];
    Array::build(result.dtype, &last.shape, |flat, _| {
        let mut elements = [0; 3];
        elements.iter_mut().zip(operands).for_each(|(element, operand)| *element = operand.bits[flat]);
        Ok(bits::evaluate(op, &elements[..operands.len()], last.dtype, result.dtype))
    })
}

fn not_a_prim(kind: &OpKind) -> Error {
    Error::invalid(format!("the interpreter runs prims, not `{}`", kind.name()))
}
