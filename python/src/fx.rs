//! Reads the plain data that `primfuse._graphs.description` makes of an FX graph.

use std::collections::HashMap;

use primfuse::ir::{
    Attr, Binary, Call, DType, Device, Effects, Expr, Function, FunctionKind, Layout, Location, Op, Prim, Scalar,
    Symbol, TensorType, Type, Value,
};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyFloat, PyInt, PyList, PyString, PyTuple};
use smallvec::SmallVec;

use crate::error::Error;
use crate::host::Object;

/// `primfuse._graphs.description.Graph`.
#[derive(FromPyObject)]
pub struct Graph<'py> {
    symbols: Vec<(String, Option<i64>, i64)>,
    labels: HashMap<String, String>,
    guards: Vec<Object<'py>>,
    types: Vec<Object<'py>>,
    params: Vec<(String, u32)>,
    pub constants: Vec<Py<PyAny>>,
    calls: Vec<Node<'py>>,
    results: Vec<Object<'py>>,
}

/// `primfuse._graphs.description.Call`.
#[derive(FromPyObject)]
struct Node<'py> {
    name: String,
    args: Vec<Object<'py>>,
    keywords: Vec<(String, Object<'py>)>,
    results: Vec<u32>,
    effects: Option<(Vec<u32>, Vec<Option<u32>>)>,
    node: String,
    source: Option<(String, u32)>,
}

impl Graph<'_> {
    pub fn function(&self) -> PyResult<Function> {
        let mut function = Function::new("main", FunctionKind::Program);
        let mut reader = Reader::default();
        for (name, min, hint) in &self.symbols {
            let symbol = Symbol::new(self.labels.get(name).unwrap_or(name), *min);
            reader.symbols.insert(name.clone(), symbol.clone());
            function.sizes.symbols.push((symbol, *hint));
        }
        function.sizes.guards = self.guards.iter().map(|guard| reader.expr(guard)).collect::<PyResult<_>>()?;
        function.types = self.types.iter().map(|ty| reader.ty(ty)).collect::<PyResult<_>>()?;
        (function.param_names, function.body.params) =
            self.params.iter().map(|(name, value)| (name.clone(), Value(*value))).unzip();
        function.body.ops = self.calls.iter().map(|node| reader.op(node)).collect::<PyResult<_>>()?;
        for result in &self.results {
            let mut values = SmallVec::new();
            if let Attr::Int(value) = reader.attr(result, &mut values)? {
                values.push(function.new_value(Type::Size(value.clone())));
                let (operands, regions, location) = Default::default();
                let (kind, results) = (Prim::Size { value }.into(), values[..].into());
                function.body.ops.push(Op { kind, operands, results, regions, location });
            }
            function.body.results.extend(values);
        }
        Ok(function)
    }
}

/// Reads the parts of a graph that may mention its symbols.
#[derive(Default)]
pub struct Reader {
    symbols: HashMap<String, Symbol>,
}

impl Reader {
    fn op(&self, node: &Node) -> PyResult<Op> {
        let mut operands = SmallVec::new();
        let args = node.args.iter().map(|arg| self.attr(arg, &mut operands)).collect::<PyResult<_>>()?;
        let keywords = node.keywords.iter().map(|(name, arg)| Ok((name.clone(), self.attr(arg, &mut operands)?)));
        let mut call = Call::new(node.name.as_str(), args, keywords.collect::<PyResult<_>>()?);
        let position = |value: &u32| operands.iter().position(|operand| *operand == Value(*value));
        call.effects = node.effects.as_ref().map(|(writes, aliases)| Effects {
            writes: writes.iter().filter_map(position).collect(),
            aliases: aliases.iter().map(|base| base.as_ref().and_then(position)).collect(),
        });
        let (file, line) = node.source.as_ref().map_or((None, 0), |(file, line)| (Some(file.as_str().into()), *line));
        let location = Location { file, line, column: 0, node: Some(node.node.as_str().into()) };
        let results = node.results.iter().copied().map(Value).collect();
        Ok(Op { kind: call.into(), operands, results, regions: Vec::new(), location })
    }

    /// Reads an argument, and appends the values in it to `operands`.
    fn attr(&self, arg: &Object, operands: &mut SmallVec<[Value; 3]>) -> PyResult<Attr> {
        Ok(if arg.is_none() {
            Attr::None
        } else if arg.is_instance_of::<PyBool>() {
            Attr::Bool(arg.extract()?)
        } else if arg.is_instance_of::<PyInt>() {
            Attr::Int(arg.extract::<i64>()?.into())
        } else if arg.is_instance_of::<PyFloat>() {
            Attr::Float(Scalar::Float(arg.extract()?))
        } else if let Ok(number) = arg.cast::<PyComplex>() {
            Attr::Complex([number.real().into(), number.imag().into()].into())
        } else if arg.is_instance_of::<PyString>() {
            Attr::Str(arg.extract()?)
        } else if let Ok(items) = arg.cast::<PyList>() {
            Attr::List(items.iter().map(|item| self.attr(&item, operands)).collect::<PyResult<_>>()?)
        } else {
            let (tag, payload): (String, Object) = arg.extract()?;
            match tag.as_str() {
                "value" => {
                    operands.push(Value(payload.extract()?));
                    Attr::Operand(operands.len() - 1)
                }
                "size" => Attr::Int(self.expr(&payload)?),
                "word" => Attr::Word(payload.extract()?),
                "device" => Attr::Device(device(payload.extract()?)),
                _ => return Err(malformed(arg)),
            }
        })
    }

    /// Reads a `primfuse._graphs.description.Type`.
    pub fn ty(&self, ty: &Object) -> PyResult<Type> {
        if ty.is_none() {
            return Ok(Type::Object);
        }
        // An expression that is a tuple is a plain one.
        if !ty.is_instance_of::<PyTuple>() || ty.is_exact_instance_of::<PyTuple>() {
            return Ok(Type::Size(self.expr(ty)?));
        }
        let (dtype, cuda, shape, strides, offset): (String, _, Vec<Object>, Vec<Object>, Object) = ty.extract()?;
        let exprs = |sizes: &[Object]| sizes.iter().map(|size| self.expr(size)).collect::<PyResult<Vec<_>>>();
        let dtype = DType::from_name(&dtype).ok_or_else(|| malformed(ty))?;
        let layout = Some(Layout { strides: exprs(&strides)?, offset: self.expr(&offset)? });
        Ok(TensorType { dtype, shape: exprs(&shape)?, device: device(cuda), layout }.into())
    }

    fn expr(&self, expr: &Object) -> PyResult<Expr> {
        if expr.is_instance_of::<PyInt>() {
            return Ok(expr.extract::<i64>()?.into());
        }
        let Ok(parts) = expr.cast::<PyTuple>() else {
            let symbol = self.symbols.get(&expr.extract::<String>()?);
            return symbol.map(|symbol| symbol.clone().into()).ok_or_else(|| malformed(expr));
        };
        let apply: fn(Expr, Expr) -> Expr = match parts.get_item(0)?.extract::<String>()?.as_str() {
            "add" => |left, right| left + right,
            "mul" => |left, right| left * right,
            "div" => |left, right| Expr::binary(Binary::Div, &left, &right),
            "mod" => |left, right| Expr::binary(Binary::Mod, &left, &right),
            "min" => |left, right| Expr::binary(Binary::Min, &left, &right),
            "max" => |left, right| Expr::binary(Binary::Max, &left, &right),
            _ => return Err(malformed(expr)),
        };
        let operands: Vec<Expr> = parts.iter().skip(1).map(|part| self.expr(&part)).collect::<PyResult<_>>()?;
        operands.into_iter().reduce(apply).ok_or_else(|| malformed(expr))
    }
}

fn device(cuda: Option<u8>) -> Device {
    cuda.map_or(Device::Cpu, Device::Cuda)
}

fn malformed(part: &Object) -> PyErr {
    Error::new_err(format!("the description of a graph cannot hold {part}"))
}
