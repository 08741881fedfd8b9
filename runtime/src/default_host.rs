//! The host that needs no framework: plain tensors, rayon's threads and the default CUDA stream.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::rc::Rc;

use primfuse_dialects::plan::{OpaqueCall, ProductCall};
use primfuse_dialects::{Attr, Call, Expr, Location};

use crate::cuda::Stream;
use crate::matmul::multiply_tensors;
use crate::{Error, Geometry, Host, Result, Tensor, TensorInfo};

/// An input or output of a program.
#[derive(Clone, Debug)]
pub enum Argument {
    /// A tensor.
    Tensor(Tensor),
    /// An integer.
    Size(i64),
    /// Something that only the opaque ops understand.
    Object(Rc<dyn Any>),
}

impl Argument {
    /// The tensor, or an error if this is something else.
    pub fn tensor(&self) -> Result<&Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            other => Err(Error::invalid(format!("expected a tensor, found {other}"))),
        }
    }
}

impl fmt::Display for Argument {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tensor(tensor) => tensor.geometry().fmt(f),
            Self::Size(size) => size.fmt(f),
            Self::Object(_) => f.write_str("an object"),
        }
    }
}

impl From<Tensor> for Argument {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<i64> for Argument {
    fn from(size: i64) -> Self {
        Self::Size(size)
    }
}

/// Runs an opaque op, whose integer arguments are all constants, on its operands.
pub type OpaqueOps<'a> = dyn FnMut(&Call, &[Argument]) -> Result<Vec<Argument>> + 'a;

/// The [`OpaqueOps`] that need no framework: they run `aten.mm` and `aten.bmm`, and refuse every other op.
pub fn run_library_op(call: &Call, operands: &[Argument]) -> Result<Vec<Argument>> {
    let Some(ProductCall { factors, result_dtype }) = ProductCall::recognize(call) else {
        return Err(Error::Opaque(
            Location::default(),
            format!("`{}` has no ref, so only PyTorch can run it", call.name),
        ));
    };
    let [left, right] =
        factors.map(|at| operands.get(at).ok_or_else(|| Error::invalid("a factor is missing"))?.tensor());
    Ok(vec![multiply_tensors(left?, right?, result_dtype)?.into()])
}

/// `call`, with each integer argument for which `value` answers made a constant.
pub(crate) fn resolve(call: &Call, value: &dyn Fn(&Expr) -> Option<i64>) -> Call {
    fn resolve_attr(attr: &mut Attr, value: &dyn Fn(&Expr) -> Option<i64>) {
        match attr {
            Attr::Int(size) => *size = value(size).map_or(size.clone(), Expr::from),
            Attr::List(items) => items.iter_mut().for_each(|item| resolve_attr(item, value)),
            _ => {}
        }
    }
    let mut call = call.clone();
    let keywords = call.keywords.iter_mut().map(|(_, attr)| attr);
    call.args.iter_mut().chain(keywords).for_each(|attr| resolve_attr(attr, value));
    call
}

/// A [`Host`] over [`Tensor`].
pub struct DefaultHost<'a> {
    opaque: Box<OpaqueOps<'a>>,
}

impl<'a> DefaultHost<'a> {
    /// A host that hands opaque ops to `opaque`. The default one has [`run_library_op`].
    pub fn with_opaque(opaque: impl FnMut(&Call, &[Argument]) -> Result<Vec<Argument>> + 'a) -> Self {
        Self { opaque: Box::new(opaque) }
    }
}

impl Default for DefaultHost<'_> {
    fn default() -> Self {
        Self::with_opaque(run_library_op)
    }
}

// SAFETY: a tensor's geometry is checked against its storage when it is made, the storage lives as long as the
// tensor, and device memory is freed in the order of the default stream.
unsafe impl Host for DefaultHost<'_> {
    type Object = Argument;
    type Error = Error;

    fn inspect(&mut self, object: &Argument) -> Result<Option<TensorInfo>> {
        let Argument::Tensor(tensor) = object else { return Ok(None) };
        Ok(Some(TensorInfo { geometry: tensor.geometry().clone(), offset: tensor.offset(), address: tensor.address() }))
    }

    fn storage(&mut self, tensor: &Argument) -> Result<Range<u64>> {
        Ok(tensor.tensor()?.storage())
    }

    fn as_size(&mut self, object: &Argument) -> Option<i64> {
        if let Argument::Size(size) = object { Some(*size) } else { None }
    }

    fn size(&mut self, value: i64) -> Result<Argument> {
        Ok(value.into())
    }

    fn allocate(&mut self, geometry: &Geometry) -> Result<(Argument, u64)> {
        let tensor = Tensor::empty(geometry)?;
        let address = tensor.address();
        Ok((tensor.into(), address))
    }

    fn view(&mut self, base: &Argument, geometry: &Geometry, offset: i64) -> Result<Argument> {
        Ok(base.tensor()?.view(Geometry { device: base.tensor()?.device(), ..geometry.clone() }, offset)?.into())
    }

    fn copy(&mut self, target: &Argument, source: &Argument) -> Result<()> {
        target.tensor()?.copy_from(source.tensor()?)
    }

    fn call(
        &mut self,
        _: usize,
        call: &OpaqueCall,
        operands: &[Argument],
        sizes: &[i64],
        results: &mut Vec<Argument>,
    ) -> Result<()> {
        let value = |size: &Expr| Some(sizes[call.sizes.iter().position(|(own, _)| own == size)?]);
        let returned = (self.opaque)(&resolve(&call.call, &value), operands);
        results.extend(returned.map_err(|error| error.at(&call.location))?);
        Ok(())
    }

    fn stream(&mut self, _: u8) -> Result<Stream> {
        Ok(Stream::DEFAULT)
    }

    fn threads(&mut self) -> usize {
        rayon::current_num_threads()
    }

    fn parallel(&mut self, workers: usize, work: &(dyn Fn() + Sync)) {
        crate::cpu::parallel(workers, work);
    }
}
