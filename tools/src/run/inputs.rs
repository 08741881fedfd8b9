//! A program's inputs: those that the command line gives, and random ones for the rest.

use std::collections::HashSet;
use std::path::Path;

use fastrand::Rng;
use primfuse::ir::{Category, Device, Expr, Function, Scalar, TensorType, Type};
use primfuse::runtime::{Argument, Dims, Tensor};

use super::stored::StoredTensor;
use crate::failure::some_of;
use crate::{Failure, Result};

/// Random integers stay below this, and below the inputs' extents, so that they are valid as indices.
const MAX_RANDOM_INTEGER: i64 = 100;

/// One `--input`.
pub(super) struct Given {
    name: String,
    value: Value,
}

enum Value {
    /// Read only once it is known to fit its parameter.
    Tensor(StoredTensor),
    Size(i64),
}

impl Given {
    pub(super) fn load(text: &str) -> Result<Self> {
        let Some((name, source)) = text.split_once('=') else {
            return Err(Failure::new(format!("`--input {text}` must have the form NAME=FILE")));
        };
        let name = name.trim_start_matches('%');
        let value = match source.parse::<i64>() {
            Ok(integer) => Value::Size(integer),
            Err(_) => Value::Tensor(StoredTensor::open(Path::new(source), name)?),
        };
        Ok(Self { name: name.into(), value })
    }

    pub(super) fn ty(&self) -> Type {
        match &self.value {
            Value::Tensor(tensor) => {
                let shape: Vec<Expr> = tensor.shape().iter().map(|&extent| extent.into()).collect();
                TensorType::new(tensor.dtype(), shape, Device::Cpu).into()
            }
            &Value::Size(size) => Type::Size(size.into()),
        }
    }
}

/// For each parameter, what was given for it. TorchScript's `x.1` also answers to `x`.
pub(super) fn assign<'g>(program: &Function, given: &'g [Given]) -> Result<Vec<Option<&'g Given>>> {
    let names = &program.param_names;
    let mut chosen = vec![None; names.len()];
    for input in given {
        let is_numbered = |name: &String| name.rsplit_once('.').is_some_and(|(stem, _)| stem == input.name);
        let position = names.iter().position(|name| *name == input.name).or_else(|| names.iter().position(is_numbered));
        let unknown = || Failure::new(format!("there is no input `{}`: the inputs are {}", input.name, some_of(names)));
        if chosen[position.ok_or_else(unknown)?].replace(input).is_some() {
            return Err(Failure::new(format!("the input `{}` is given twice", input.name)));
        }
    }
    Ok(chosen)
}

/// Makes the sizes of the given inputs the program's hints, so that it is compiled for them.
pub(super) fn adopt_sizes(program: &mut Function, chosen: &[Option<&Given>]) {
    let mut equations = Vec::new();
    for (&param, given) in program.body.params.iter().zip(chosen) {
        match (&program.types[param.index()], given.map(|given| &given.value)) {
            (Type::Tensor(ty), Some(Value::Tensor(tensor))) => equations.extend(ty.shape.iter().zip(tensor.shape())),
            (Type::Size(size), Some(Value::Size(value))) => equations.push((size, value)),
            _ => {}
        }
    }
    equations.sort_by_key(|(expr, _)| expr.as_symbol().is_none());
    let (sizes, mut known) = (&mut program.sizes, HashSet::new());
    for (expr, value) in equations {
        let Some(linear) = expr.linear_in_unknown(|symbol| known.contains(symbol)) else { continue };
        let solution = value.wrapping_sub(sizes.hint(&linear.rest)).checked_div(sizes.hint(&linear.scale));
        let hint = sizes.symbols.iter_mut().find(|(symbol, _)| *symbol == linear.symbol);
        if let (Some(solution), Some((symbol, hint))) = (solution, hint) {
            *hint = solution.max(symbol.min.unwrap_or(i64::MIN));
        }
        known.insert(linear.symbol);
    }
}

/// The positions of the inputs that [`make`] does not align to 16 bytes, because of their offsets.
pub(super) fn misaligned(program: &Function) -> Vec<usize> {
    let is_misaligned = |ty: &TensorType| offset(program, ty).wrapping_mul(ty.dtype.size() as i64) % 16 != 0;
    let params = &program.body.params;
    (0..params.len()).filter(|&at| program.ty(params[at]).as_tensor().is_some_and(|ty| is_misaligned(ty))).collect()
}

/// One host argument for each parameter, in the parameter's layout.
pub(super) fn make(
    program: &Function,
    chosen: &[Option<&Given>],
    seed: u64,
    edge_values: bool,
) -> Result<Vec<Argument>> {
    let types = || program.body.params.iter().map(|&param| program.ty(param));
    let extents = types().filter_map(Type::as_tensor).flat_map(|ty| hints(program, &ty.shape));
    let integers = 0..extents.filter(|&extent| extent > 1).fold(MAX_RANDOM_INTEGER, i64::min);
    let mut random = Rng::with_seed(seed);
    let mut inputs = Vec::new();
    for ((ty, name), given) in types().zip(&program.param_names).zip(chosen) {
        let mismatch = |expected: String, found: String| {
            Failure::new(format!("input `{name}` must be {expected}, but is {found}"))
        };
        inputs.push(match (ty, given) {
            (Type::Tensor(ty), None) if edge_values => {
                let tensor = allocate(program, ty)?;
                primfuse_random_programs::fill_with_edge_values(&tensor, name, seed)?;
                tensor.into()
            }
            (Type::Tensor(ty), None) => {
                let tensor = allocate(program, ty)?;
                let parts = tensor.geometry().numel() * (ty.dtype.size() / ty.dtype.part().size()) as i64;
                tensor.write_scalars((0..parts).map(|_| match ty.dtype.category() {
                    Category::Bool => Scalar::Bool(random.bool()),
                    Category::Int => Scalar::Int(random.i64(integers.clone())),
                    Category::Float | Category::Complex => Scalar::Float(4.0 * random.f64() - 2.0),
                }))?;
                tensor.into()
            }
            (Type::Tensor(ty), Some(given)) => {
                let shape: Vec<Expr> = hints(program, &ty.shape).into_iter().map(Expr::from).collect();
                let expected = Type::from(TensorType::new(ty.dtype, shape, Device::Cpu));
                let stored = match &given.value {
                    Value::Tensor(stored) if given.ty() == expected => stored,
                    _ => return Err(mismatch(expected.to_string(), given.ty().to_string())),
                };
                let tensor = allocate(program, ty)?;
                tensor.copy_from(&stored.read()?)?;
                tensor.into()
            }
            (Type::Size(size), None) => program.sizes.hint(size).into(),
            (Type::Size(_), Some(given)) => match given.value {
                Value::Size(size) => size.into(),
                Value::Tensor(_) => return Err(mismatch("an integer".into(), given.ty().to_string())),
            },
            _ => return Err(Failure::new(format!("input `{name}` is an object that only PyTorch can make"))),
        });
    }
    Ok(inputs)
}

fn allocate(program: &Function, ty: &TensorType) -> Result<Tensor> {
    Ok(Tensor::of_type(&TensorType { device: Device::Cpu, ..ty.clone() }, &program.sizes)?)
}

fn offset(program: &Function, ty: &TensorType) -> i64 {
    ty.layout.as_ref().map_or(0, |layout| program.sizes.hint(&layout.offset))
}

fn hints(program: &Function, sizes: &[Expr]) -> Dims {
    sizes.iter().map(|size| program.sizes.hint(size)).collect()
}
