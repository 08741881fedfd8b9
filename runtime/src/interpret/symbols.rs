//! The values of a program's symbols, as the interpreter learns them from arguments.

use primfuse_dialects::{Atom, Expr, Sizes, Symbol, TensorType, Type};
use rustc_hash::FxHashMap;

use crate::{Argument, Dims, Error, Geometry, Refusal, Result, Tensor};

#[derive(Default)]
pub(super) struct Symbols(FxHashMap<Symbol, i64>);

impl Symbols {
    pub(super) fn try_value(&self, expr: &Expr) -> Option<i64> {
        expr.evaluate(&|atom| if let Atom::Symbol(symbol) = atom { self.0.get(symbol).copied() } else { None })
    }

    pub(super) fn value(&self, expr: &Expr) -> Result<i64> {
        self.try_value(expr).ok_or_else(|| Error::invalid(format!("the inputs do not determine the size {expr}")))
    }

    pub(super) fn values(&self, exprs: &[Expr]) -> Result<Dims> {
        exprs.iter().map(|expr| self.value(expr)).collect()
    }

    /// The geometry of `ty`: row-major if it has no layout.
    pub(super) fn geometry(&self, ty: &TensorType) -> Result<Geometry> {
        let mut geometry = Geometry::contiguous(ty.dtype, ty.device, &self.values(&ty.shape)?);
        if let Some(layout) = &ty.layout {
            geometry.strides = self.values(&layout.strides)?;
        }
        Ok(geometry)
    }

    /// Binds every symbol that `arguments` of these types determine, by preference from their shapes.
    pub(super) fn learn(&mut self, types: &[&Type], arguments: &[Argument]) {
        let (mut equations, mut from_layouts) = (Vec::new(), Vec::new());
        for (ty, argument) in types.iter().zip(arguments) {
            match (ty, argument) {
                (Type::Size(size), Argument::Size(value)) => equations.push((size, *value)),
                (Type::Tensor(ty), Argument::Tensor(tensor)) => {
                    equations.extend(ty.shape.iter().zip(tensor.shape().iter().copied()));
                    if let Some(layout) = &ty.layout {
                        from_layouts.extend(layout.strides.iter().zip(tensor.strides().iter().copied()));
                        from_layouts.push((&layout.offset, tensor.offset()));
                    }
                }
                _ => {}
            }
        }
        equations.append(&mut from_layouts);
        loop {
            let known = self.0.len();
            equations.iter().for_each(|&(expr, value)| self.solve(expr, value));
            if self.0.len() == known {
                break;
            }
        }
    }

    fn solve(&mut self, expr: &Expr, value: i64) {
        if let Some(linear) = expr.linear_in_unknown(|symbol| self.0.contains_key(symbol))
            && let (Some(scale), Some(rest)) = (self.try_value(&linear.scale), self.try_value(&linear.rest))
            && let Some(solution) = value.wrapping_sub(rest).checked_div(scale)
            && linear.symbol.min.is_none_or(|min| min <= solution)
        {
            self.0.insert(linear.symbol, solution);
        }
    }

    /// Checks the guards whose symbols are known.
    pub(super) fn check_guards(&self, sizes: &Sizes) -> Result<(), Refusal> {
        let fails = |guard: &&Expr| self.try_value(guard).is_some_and(|value| value < 0);
        let Some(guard) = sizes.guards.iter().find(fails) else { return Ok(()) };
        let symbols = sizes.symbols.iter().map(|(symbol, hint)| *self.0.get(symbol).unwrap_or(hint)).collect();
        Err(Refusal::Guard { guard: guard.to_string(), symbols })
    }

    /// Whether `argument` has the type `ty`, apart from its layout.
    pub(super) fn has_shape(&self, ty: &Type, argument: &Argument) -> bool {
        match (ty, argument) {
            (Type::Tensor(ty), Argument::Tensor(tensor)) => {
                (ty.dtype, ty.device) == (tensor.dtype(), tensor.device())
                    && self.values(&ty.shape).is_ok_and(|shape| *shape == *tensor.shape())
            }
            (Type::Size(size), Argument::Size(value)) => self.try_value(size) == Some(*value),
            _ => matches!(ty, Type::Object | Type::Unknown),
        }
    }

    /// Whether each element of `tensor` lies where the layout of `ty`, if it has one, puts it.
    pub(super) fn has_layout(&self, ty: &TensorType, tensor: &Tensor) -> bool {
        let expected = ty.layout.iter().flat_map(|layout| &layout.strides).map(|stride| self.try_value(stride));
        let mut dims = expected.zip(tensor.strides()).zip(tensor.shape());
        tensor.shape().contains(&0)
            || dims.all(|((expected, &stride), &extent)| extent == 1 || expected == Some(stride))
    }
}
