//! Dense row-major arrays, and what each prim makes of them.

use primfuse_dialects::{Combine, DType, Fault, Location, Reduction, Scalar};

use crate::tensor::zeros;
use crate::{Dims, Error, Result, Tensor};

/// A tensor's value, apart from any memory.
#[derive(Clone)]
pub(super) struct Array {
    pub dtype: DType,
    pub shape: Dims,
    /// The bits of each element, in row-major order.
    pub bits: Vec<u64>,
}

pub(super) fn fault(fault: Fault) -> Error {
    Error::Fault(Location::default(), fault)
}

/// The row-major position of `index`, which must lie inside `shape`.
fn flatten(index: impl IntoIterator<Item = i64>, shape: &[i64]) -> Result<usize> {
    index.into_iter().zip(shape).try_fold(0, |flat, (index, &extent)| {
        if (0..extent).contains(&index) {
            Ok(flat * extent as usize + index as usize)
        } else {
            Err(fault(Fault::Index))
        }
    })
}

/// Calls `visit` with the row-major position and the index of each element of `shape`, in order.
fn for_each_index(shape: &[i64], mut visit: impl FnMut(usize, &[i64]) -> Result<()>) -> Result<()> {
    let mut index = Dims::from_elem(0, shape.len());
    for flat in 0..numel(shape) {
        visit(flat, &index)?;
        for (position, &extent) in index.iter_mut().zip(shape).rev() {
            *position = (*position + 1) % extent;
            if *position != 0 {
                break;
            }
        }
    }
    Ok(())
}

fn numel(shape: &[i64]) -> usize {
    shape.iter().fold(1, |product, &extent| product.saturating_mul(extent.max(0) as usize))
}

impl Array {
    pub(super) fn read(tensor: &Tensor) -> Result<Self> {
        Ok(Self { dtype: tensor.dtype(), shape: tensor.shape().into(), bits: tensor.to_bits()? })
    }

    /// The array whose elements `element` gives from their row-major position and their index.
    pub(super) fn build(
        dtype: DType,
        shape: &[i64],
        mut element: impl FnMut(usize, &[i64]) -> Result<u64>,
    ) -> Result<Self> {
        let mut bits = zeros(numel(shape))?;
        for_each_index(shape, |flat, index| element(flat, index).map(|value| bits[flat] = value))?;
        Ok(Self { dtype, shape: shape.into(), bits })
    }

    pub(super) fn at(&self, index: impl IntoIterator<Item = i64>) -> Result<u64> {
        Ok(self.bits[flatten(index, &self.shape)?])
    }

    pub(super) fn reshape(&self, shape: &[i64]) -> Result<Self> {
        if numel(shape) != self.bits.len() {
            return Err(Error::invalid(format!("cannot reshape {:?} to {shape:?}", self.shape)));
        }
        Ok(Self { shape: shape.into(), ..self.clone() })
    }

    pub(super) fn cat(parts: &[&Self], dim: usize, shape: &[i64]) -> Result<Self> {
        let owners: Vec<(&Self, i64)> =
            parts.iter().flat_map(|&part| (0..part.shape[dim]).map(move |at| (part, at))).collect();
        Self::build(parts[0].dtype, shape, |_, index| {
            let &(part, own) = owners.get(index[dim] as usize).ok_or_else(|| fault(Fault::Index))?;
            part.at(index.iter().enumerate().map(|(other, &position)| if other == dim { own } else { position }))
        })
    }

    pub(super) fn gather(&self, indices: &[&Self], clamp: bool, shape: &[i64]) -> Result<Self> {
        Self::build(self.dtype, shape, |flat, _| {
            if clamp && self.bits.is_empty() {
                return Ok(0);
            }
            let index = indices.iter().map(|index| index.bits[flat] as i64).zip(&self.shape);
            self.at(index.map(|(index, extent)| if clamp { index.clamp(0, extent - 1) } else { index }))
        })
    }

    pub(super) fn scatter(&self, updates: &Self, indices: &[&Self], combine: Option<Combine>) -> Result<Self> {
        let target = |flat: usize| flatten(indices.iter().map(|index| index.bits[flat] as i64), &self.shape);
        let Some(combine) = combine else {
            let mut result = self.clone();
            for (flat, &update) in updates.bits.iter().enumerate() {
                result.bits[target(flat)?] = update;
            }
            return Ok(result);
        };
        let mut totals: Vec<Scalar> = (0..self.bits.len()).map(|flat| self.scalar(flat)).collect();
        for flat in 0..updates.bits.len() {
            self.join(combine, &mut totals[target(flat)?], updates.scalar(flat));
        }
        Self::build(self.dtype, &self.shape, |flat, _| Ok(totals[flat].to_bits(self.dtype)))
    }

    pub(super) fn reduce(&self, kind: Reduction, dims: &[usize], shape: &[i64]) -> Result<Self> {
        let mut totals = vec![kind.combine().identity(self.dtype); numel(shape)];
        let (mut seen, mut winners) = (vec![0; totals.len()], vec![0; totals.len()]);
        for_each_index(&self.shape, |flat, index| {
            let row = flatten((0..index.len()).filter(|dim| !dims.contains(dim)).map(|dim| index[dim]), shape)?;
            let before = totals[row];
            self.join(kind.combine(), &mut totals[row], self.scalar(flat));
            if !ties(before, totals[row]) {
                winners[row] = seen[row];
            }
            seen[row] += 1;
            Ok(())
        })?;
        if kind.is_positional() {
            return Self::build(DType::I64, shape, |row, _| Ok(winners[row]));
        }
        Self::build(self.dtype, shape, |row, _| Ok(totals[row].to_bits(self.dtype)))
    }

    pub(super) fn contract(
        &self,
        right: &Self,
        addend: Option<&Self>,
        scales: [Option<Scalar>; 2],
        dtype: DType,
        shape: &[i64],
    ) -> Result<Self> {
        let ([alpha, beta], last) = (scales.map(|scale| scale.map_or(1.0, Scalar::as_f64)), shape.len() - 1);
        let (depth, columns) = (self.shape[last] as usize, shape[last] as usize);
        Self::build(dtype, shape, |flat, index| {
            let (row, matrix) = (flat / columns, flat / columns / shape[last - 1] as usize);
            let term = |at: usize| {
                self.scalar(row * depth + at).as_f64()
                    * right.scalar((matrix * depth + at) * columns + flat % columns).as_f64()
            };
            let mut sum = alpha * (0..depth).map(term).fold(0.0, |sum, term| sum + term);
            if let Some(addend) = addend.filter(|_| beta != 0.0) {
                let own = index[index.len() - addend.shape.len()..].iter().zip(&addend.shape);
                sum += beta
                    * addend.scalar(flatten(own.map(|(&at, &extent)| at.min(extent - 1)), &addend.shape)?).as_f64();
            }
            // Sums of `i8` products are exact in an `f64`.
            Ok(if dtype.is_float() { Scalar::Float(sum) } else { Scalar::Int(sum as i64) }.to_bits(dtype))
        })
    }

    pub(super) fn scan(&self, combine: Combine, dim: usize) -> Result<Self> {
        let inner = numel(&self.shape[dim + 1..]);
        let mut totals = Vec::with_capacity(self.bits.len());
        Self::build(self.dtype, &self.shape, |flat, index| {
            let mut total = if index[dim] == 0 { combine.identity(self.dtype) } else { totals[flat - inner] };
            self.join(combine, &mut total, self.scalar(flat));
            totals.push(total);
            Ok(total.to_bits(self.dtype))
        })
    }

    pub(super) fn sort(&self, dim: usize) -> Result<Self> {
        let (length, inner, mut bits) = (self.shape[dim] as usize, numel(&self.shape[dim + 1..]), self.bits.clone());
        for first in (0..bits.len()).filter(|flat| flat / inner % length == 0) {
            let places = || (first..).step_by(inner).take(length);
            let mut row = Vec::from_iter(places());
            row.sort_by_key(|&flat| self.scalar(flat).as_i64());
            places().zip(row).for_each(|(to, from)| bits[to] = self.bits[from]);
        }
        Self::build(self.dtype, &self.shape, |flat, _| Ok(bits[flat]))
    }

    fn scalar(&self, flat: usize) -> Scalar {
        Scalar::from_bits(self.bits[flat], self.dtype)
    }

    /// Joins `next` to `total`, in `f64` for floats, so that the order of a sum hardly matters.
    fn join(&self, combine: Combine, total: &mut Scalar, next: Scalar) {
        let dtype = if self.dtype.is_float() { DType::F64 } else { self.dtype };
        *total = combine.op().evaluate(&[*total, next], dtype, dtype);
    }
}

/// Whether neither would take the lead from the other: NaNs tie, and so do the two zeros.
fn ties(a: Scalar, b: Scalar) -> bool {
    a == b || matches!((a, b), (Scalar::Float(a), Scalar::Float(b)) if a == b)
}
