//! Custom lowerings written in Python. `primfuse.prims` is their face; this gives it the builder.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

use primfuse::Lowerings;
use primfuse::ir::{self, Builder, Combine, DType, Device, Expr, Reduction, Scalar, ScalarOp, TensorType, Val};
use primfuse::passes::Argument;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyList};

use crate::calls::constant;
use crate::error::{Error, Result, UnsupportedError};
use crate::host::Object;
use crate::interrupt;

/// One call of a lowering.
#[derive(Clone, Copy)]
struct Scope {
    id: u64,
    builder: *const Builder,
    /// Where new tensors go: the device of the op's tensors.
    device: Device,
}

thread_local! {
    static SCOPE: Cell<Option<Scope>> = const { Cell::new(None) };
}

/// Restores the outer scope when the borrow of the builder ends.
struct Leave(Option<Scope>);

impl Drop for Leave {
    fn drop(&mut self) {
        SCOPE.set(self.0);
    }
}

/// Lowerings from a dictionary of op names and functions, each of which returns a list of nodes.
pub fn from_python(functions: &Bound<PyDict>) -> PyResult<Lowerings> {
    let mut lowerings = Lowerings::default();
    for (name, function) in functions {
        let function = function.unbind();
        lowerings.insert(&name.extract::<String>()?, move |builder, args| {
            Python::attach(|py| {
                // Python hears signals itself here, and nothing may unwind through its frames.
                ir::interrupt::unwatched(|| apply(function.bind(py), builder, args)).map_err(|raised| {
                    if !raised.is_instance_of::<PyException>(py) {
                        interrupt::stop(raised);
                    }
                    let message = format!("its lowering raised {raised}");
                    let declined = raised.is_instance_of::<UnsupportedError>(py);
                    if declined { ir::Error::unsupported(message) } else { ir::Error::invalid(message) }
                })
            })
        });
    }
    Ok(lowerings)
}

fn apply<'b>(function: &Object, builder: &'b Builder, args: &[Argument<'b>]) -> PyResult<Vec<Val<'b>>> {
    static SCOPES: AtomicU64 = AtomicU64::new(0);
    let scope = Scope { id: SCOPES.fetch_add(1, Ordering::Relaxed), builder, device: device(args) };
    let _leave = Leave(SCOPE.replace(Some(scope)));
    let results: Vec<Node> = function.call1((to_python(function.py(), args, scope.id)?,))?.extract()?;
    results.iter().map(|result| result.val(builder, scope.id)).collect()
}

fn device(args: &[Argument]) -> Device {
    let devices = args.iter().map(|arg| match arg {
        Argument::Tensor(val) => val.device(),
        Argument::List(items) => device(items),
        Argument::Constant(ir::Attr::Device(device)) => *device,
        Argument::Constant(_) => Device::Cpu,
    });
    devices.max().unwrap_or_default()
}

fn to_python<'py>(py: Python<'py>, args: &[Argument], scope: u64) -> PyResult<Object<'py>> {
    let items = args.iter().map(|arg| match arg {
        Argument::Tensor(val) => Ok(Bound::new(py, Node { scope, value: val.value })?.into_any()),
        Argument::List(items) => to_python(py, items, scope),
        Argument::Constant(attr) => constant(py, attr),
    });
    Ok(PyList::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any())
}

/// A tensor under construction. It is valid during the call of the lowering that made it.
#[pyclass(frozen, from_py_object, module = "primfuse._primfuse")]
#[derive(Clone, Copy)]
pub struct Node {
    scope: u64,
    value: ir::Value,
}

impl Node {
    fn val<'b>(&self, builder: &'b Builder, scope: u64) -> PyResult<Val<'b>> {
        if self.scope != scope {
            return Err(Error::new_err("this tensor belongs to another call of a lowering"));
        }
        Ok(builder.val(self.value))
    }
}

/// Calls `read` with the builder of the lowering that is running, and the values of `nodes`.
fn with_values<T>(nodes: &[Node], read: impl for<'b> FnOnce(&'b Builder, Scope, &[Val<'b>]) -> T) -> Result<T> {
    let scope = SCOPE.get().ok_or_else(|| Error::new_err("prims can be used only while a lowering runs"))?;
    // SAFETY: the scope is set on this thread only while `apply` borrows the builder.
    let builder = unsafe { &*scope.builder };
    let values = nodes.iter().map(|node| node.val(builder, scope.id)).collect::<PyResult<Vec<_>>>()?;
    let outcome = primfuse::catch_panic(|| Result::Ok(read(builder, scope, &values)))?;
    builder.take_error().map_err(|error| Error::new_err(error.message().to_owned()))?;
    Ok(outcome)
}

fn build(nodes: &[Node], op: impl for<'b> FnOnce(&'b Builder, Device, &[Val<'b>]) -> Val<'b>) -> Result<Node> {
    with_values(nodes, |builder, scope, values| Node {
        scope: scope.id,
        value: op(builder, scope.device, values).value,
    })
}

fn named<T>(found: Option<T>, name: &str) -> PyResult<T> {
    found.ok_or_else(|| Error::new_err(format!("prims know no `{name}`")))
}

fn exprs(sizes: &[i64]) -> Vec<Expr> {
    sizes.iter().map(|&size| size.into()).collect()
}

#[pymethods]
impl Node {
    #[getter]
    fn dtype(&self) -> Result<&'static str> {
        with_values(&[*self], |_, _, x| x[0].dtype().name())
    }

    #[getter]
    fn shape(&self) -> Result<Vec<i64>> {
        let shape = with_values(&[*self], |_, _, x| x[0].shape().iter().map(Expr::as_const).collect::<Option<_>>())?;
        Ok(shape.ok_or_else(|| UnsupportedError::new_err("a lowering in Python cannot read a symbolic shape"))?)
    }

    #[staticmethod]
    fn full(shape: Vec<i64>, value: &Object, dtype: &str) -> Result<Self> {
        let dtype = named(DType::from_name(dtype), dtype)?;
        let value = match value {
            _ if value.is_instance_of::<PyBool>() => Scalar::Bool(value.extract()?),
            _ if value.is_instance_of::<PyFloat>() => Scalar::Float(value.extract()?),
            _ => Scalar::Int(value.extract()?),
        };
        build(&[], |builder, device, _| builder.constant(value, TensorType::new(dtype, exprs(&shape), device)))
    }

    #[staticmethod]
    fn iota(shape: Vec<i64>, dim: usize) -> Result<Self> {
        build(&[], |builder, device, _| builder.iota(&exprs(&shape), dim, device))
    }

    #[staticmethod]
    fn map(op: &str, operands: Vec<Self>) -> Result<Self> {
        let op = named(ScalarOp::from_name(op), op)?;
        build(&operands, |builder, _, operands| builder.map(op, operands))
    }

    #[staticmethod]
    fn cat(parts: Vec<Self>, dim: usize) -> Result<Self> {
        build(&parts, |builder, _, parts| builder.cat(parts, dim))
    }

    fn convert(&self, dtype: &str) -> Result<Self> {
        let dtype = named(DType::from_name(dtype), dtype)?;
        build(&[*self], |_, _, x| x[0].to(dtype))
    }

    fn broadcast(&self, shape: Vec<i64>, dims: Vec<usize>) -> Result<Self> {
        build(&[*self], |_, _, x| x[0].broadcast(&exprs(&shape), &dims))
    }

    fn permute(&self, dims: Vec<usize>) -> Result<Self> {
        build(&[*self], |_, _, x| x[0].permute(&dims))
    }

    fn reshape(&self, shape: Vec<i64>) -> Result<Self> {
        build(&[*self], |_, _, x| x[0].reshape(&exprs(&shape)))
    }

    fn slice(&self, dim: usize, start: i64, length: i64, step: i64) -> Result<Self> {
        build(&[*self], |_, _, x| x[0].slice(dim, start, length, step))
    }

    fn gather(&self, indices: Vec<Self>) -> Result<Self> {
        build(&[&[*self], &indices[..]].concat(), |_, _, operands| operands[0].gather(&operands[1..], false))
    }

    fn reduce(&self, kind: &str, dims: Vec<usize>) -> Result<Self> {
        let kind = named(Reduction::from_name(kind), kind)?;
        build(&[*self], |_, _, x| x[0].reduce(kind, &dims))
    }

    fn scan(&self, combine: &str, dim: usize) -> Result<Self> {
        let combine = named(Combine::from_name(combine), combine)?;
        build(&[*self], |_, _, x| x[0].scan(combine, dim))
    }
}
