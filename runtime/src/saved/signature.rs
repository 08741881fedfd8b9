//! What a saved program takes and returns.

use std::fmt;

use primfuse_dialects::DType;
use primfuse_dialects::plan::spelling;
use serde::{Deserialize, Serialize};

use super::manifest::Manifest;
use crate::Refusal;

/// A size that may differ from call to call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dimension {
    /// Its name, for messages.
    pub name: String,
    /// Its least value.
    pub min: i64,
    /// Its greatest value, if it was given one.
    pub max: Option<i64>,
    /// Its value in the example that the program was exported with.
    pub example: i64,
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.max {
            Some(max) => write!(f, "{} from {} to {max}", self.name, self.min),
            None => write!(f, "{} of at least {}", self.name, self.min),
        }
    }
}

/// The extent of one axis of an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Extent {
    /// The same in every call.
    Fixed(i64),
    /// `scale * dimension + offset`.
    Dynamic {
        /// A position in [`SavedProgram::dimensions`](super::SavedProgram::dimensions).
        dimension: usize,
        /// Positive.
        scale: i64,
        /// Any integer.
        offset: i64,
    },
}

impl Extent {
    /// The extent, given the value of each dimension.
    pub(super) fn at(self, dimensions: &[i64]) -> i64 {
        match self {
            Self::Fixed(extent) => extent,
            Self::Dynamic { dimension, scale, offset } => {
                scale.saturating_mul(dimensions[dimension]).saturating_add(offset)
            }
        }
    }

    /// The dimension that this extent depends on, and the value that gives it `extent`, rounded towards zero.
    pub(super) fn solve(self, extent: i64) -> Option<(usize, i64)> {
        let Self::Dynamic { dimension, scale, offset } = self else { return None };
        Some((dimension, extent.saturating_sub(offset).checked_div(scale)?))
    }
}

/// An input of a saved program. Its elements are row-major, with no gaps.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InputSpec {
    /// The name of its parameter.
    pub name: String,
    /// Its element type.
    #[serde(with = "spelling::dtype")]
    pub dtype: DType,
    /// One for each axis.
    pub shape: Vec<Extent>,
}

/// An output of a saved program. Its shape is known once those of the inputs are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OutputSpec {
    /// Its element type.
    #[serde(with = "spelling::dtype")]
    pub dtype: DType,
}

/// A tensor that calls update, and that lasts from one to the next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateSpec {
    /// Its name in the module.
    pub name: String,
    /// Its element type.
    #[serde(with = "spelling::dtype")]
    pub dtype: DType,
    /// The extent of each axis.
    pub shape: Vec<i64>,
    /// The weight that holds its first elements, unless they are zeros.
    pub(super) initial: Option<usize>,
}

impl StateSpec {
    pub(super) fn bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.size() as i64, |bytes, &extent| bytes.saturating_mul(extent)) as usize
    }
}

impl Manifest {
    /// The value of each dimension, if `inputs` are what the program takes.
    pub(super) fn bind(&self, inputs: &[(DType, &[i64])]) -> Result<Vec<i64>, Refusal> {
        if inputs.len() != self.inputs.len() {
            return Err(Refusal::Count { expected: self.inputs.len(), found: inputs.len() });
        }
        let mut known = vec![None; self.dimensions.len()];
        let mut values = vec![0; self.dimensions.len()];
        for (position, (spec, &(dtype, shape))) in self.inputs.iter().zip(inputs).enumerate() {
            for (dimension, value) in spec.shape.iter().zip(shape).filter_map(|(own, &extent)| own.solve(extent)) {
                if known[dimension].is_none() {
                    (known[dimension], values[dimension]) = (Some(position), value);
                }
            }
            if dtype != spec.dtype || !spec.shape.iter().map(|extent| extent.at(&values)).eq(shape.iter().copied()) {
                let earlier = |dimension: usize| known[dimension].is_some_and(|source| source < position);
                return Err(Refusal::Input {
                    position,
                    name: spec.name.clone(),
                    expected: self.describe(spec, |dimension| earlier(dimension).then(|| values[dimension])),
                    found: format!("{dtype}{shape:?}"),
                    restrided: None,
                });
            }
        }
        let mut ranges = self.dimensions.iter().zip(&values);
        match ranges.find(|&(own, value)| !(own.min..=own.max.unwrap_or(i64::MAX)).contains(value)) {
            Some((dimension, _)) => Err(self.out_of_range(dimension, &values)),
            None => Ok(values),
        }
    }

    pub(super) fn out_of_range(&self, expected: impl fmt::Display, values: &[i64]) -> Refusal {
        let found =
            self.dimensions.iter().zip(values).map(|(dimension, value)| format!("{} = {value}", dimension.name));
        Refusal::Range { expected: expected.to_string(), found: found.collect::<Vec<_>>().join(", ") }
    }

    /// As in `i64[batch = 2, length]`.
    pub(super) fn describe(&self, spec: &InputSpec, value: impl Fn(usize) -> Option<i64>) -> String {
        let extents = spec.shape.iter().map(|extent| match *extent {
            Extent::Fixed(extent) => extent.to_string(),
            Extent::Dynamic { dimension, scale, offset } => {
                let mut text = self.dimensions[dimension].name.clone();
                text = if scale == 1 { text } else { format!("{scale}*{text}") };
                text = if offset == 0 { text } else { format!("{text}{offset:+}") };
                let extent = value(dimension).map(|value| scale.saturating_mul(value).saturating_add(offset));
                extent.map_or(text.clone(), |extent| format!("{text} = {extent}"))
            }
        });
        format!("{}[{}]", spec.dtype, extents.collect::<Vec<_>>().join(", "))
    }
}
