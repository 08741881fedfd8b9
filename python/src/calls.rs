//! Opaque ops, with as much of each call as possible made ready ahead.

use primfuse::ir::plan::SizeId;
use primfuse::ir::{Attr, Call, Expr};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyComplex, PyDict, PyList, PyString, PyTuple};

use crate::error::Error;
use crate::host::Object;
use crate::torch::Torch;

/// The namespace of calls whose first argument is the Python function to call on the rest.
const PYTHON_NAMESPACE: &str = "python.";

enum Argument {
    Constant(Py<PyAny>),
    /// A position among the call's operands.
    Operand(usize),
    /// A position among the call's sizes.
    Size(usize),
    List(Vec<Argument>),
}

impl Argument {
    fn new(py: Python, attr: &Attr, sizes: &[(Expr, SizeId)]) -> PyResult<Self> {
        match attr {
            Attr::Operand(position) => return Ok(Self::Operand(*position)),
            Attr::Int(size) => {
                if let Some(position) = sizes.iter().position(|(own, _)| own == size) {
                    return Ok(Self::Size(position));
                }
            }
            Attr::List(items) => {
                let items: Vec<_> = items.iter().map(|item| Self::new(py, item, sizes)).collect::<PyResult<_>>()?;
                if !items.iter().all(|item| matches!(item, Self::Constant(_))) {
                    return Ok(Self::List(items));
                }
            }
            _ => {}
        }
        Ok(Self::Constant(constant(py, attr)?.unbind()))
    }

    fn value<'py>(&self, py: Python<'py>, operands: &[Object<'py>], sizes: &[i64]) -> PyResult<Object<'py>> {
        match self {
            Self::Constant(constant) => Ok(constant.bind(py).clone()),
            Self::Operand(position) => Ok(operands[*position].clone()),
            Self::Size(position) => sizes[*position].into_bound_py_any(py),
            Self::List(items) => {
                let list = PyList::empty(py);
                items.iter().try_for_each(|item| list.append(item.value(py, operands, sizes)?))?;
                Ok(list.into_any())
            }
        }
    }
}

pub struct PreparedCall {
    function: Argument,
    args: Vec<Argument>,
    keywords: Vec<(Py<PyString>, Argument)>,
}

impl PreparedCall {
    /// `sizes` lists the integer arguments that are not constant, in the order in which `run` gets their values.
    pub fn new(py: Python, call: &Call, sizes: &[(Expr, SizeId)]) -> PyResult<Self> {
        let argument = |attr| Argument::new(py, attr, sizes);
        let mut args: Vec<_> = call.args.iter().map(argument).collect::<PyResult<_>>()?;
        let is_python = call.name.starts_with(PYTHON_NAMESPACE) || primfuse::runs_bodies(&call.name);
        let function = if is_python && !args.is_empty() {
            args.remove(0)
        } else {
            Argument::Constant(Torch::get(py)?.module.call_method1(py, "find_operator", (&*call.name,))?)
        };
        let keywords =
            call.keywords.iter().map(|(name, attr)| Ok((PyString::intern(py, name).unbind(), argument(attr)?)));
        Ok(Self { function, args, keywords: keywords.collect::<PyResult<_>>()? })
    }

    pub fn run<'py>(&self, py: Python<'py>, operands: &[Object<'py>], sizes: &[i64]) -> PyResult<Object<'py>> {
        let value = |argument: &Argument| argument.value(py, operands, sizes);
        let args: smallvec::SmallVec<[_; 12]> = self.args.iter().map(value).collect::<PyResult<_>>()?;
        let keywords = (!self.keywords.is_empty()).then(|| PyDict::new(py));
        if let Some(keywords) = &keywords {
            self.keywords.iter().try_for_each(|(name, argument)| keywords.set_item(name, value(argument)?))?;
        }
        value(&self.function)?.call(PyTuple::new(py, args)?, keywords.as_ref())
    }
}

/// The Python value of an argument that holds no tensor and no symbol.
pub fn constant<'py>(py: Python<'py>, attr: &Attr) -> PyResult<Object<'py>> {
    let unknown = || Error::new_err(format!("PyTorch has no constant that `{attr}` stands for"));
    match attr {
        Attr::None => Ok(py.None().into_bound(py)),
        Attr::Bool(value) => value.into_bound_py_any(py),
        Attr::Int(size) => size.as_const().ok_or_else(unknown)?.into_bound_py_any(py),
        Attr::Float(value) => value.as_f64().into_bound_py_any(py),
        Attr::Complex(parts) => Ok(PyComplex::from_doubles(py, parts[0].as_f64(), parts[1].as_f64()).into_any()),
        Attr::Str(text) => text.into_bound_py_any(py),
        Attr::Word(word) => Torch::get(py)?.module.bind(py).getattr("WORDS")?.get_item(word).map_err(|_| unknown()),
        Attr::Device(device) => py.import("torch")?.call_method1("device", (device.to_string(),)),
        Attr::List(items) => {
            items.iter().map(|item| constant(py, item)).collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        Attr::Operand(_) => Err(unknown()),
    }
}

/// Appends what nested lists and tuples hold, in order.
pub fn push_leaves<'py>(tree: Object<'py>, leaves: &mut Vec<Object<'py>>) {
    if let Ok(tuple) = tree.cast::<PyTuple>() {
        tuple.iter().for_each(|branch| push_leaves(branch, leaves));
    } else if let Ok(list) = tree.cast::<PyList>() {
        list.iter().for_each(|branch| push_leaves(branch, leaves));
    } else {
        leaves.push(tree);
    }
}
