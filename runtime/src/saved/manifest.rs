//! The manifest of a `.pfx` file: everything but its code and weights.
//!
//! These types are version 1 of the format, field by field, so they share nothing with the compiler's own plans.
//! Things refer to each other by position.

use std::ops::Range;

use primfuse_dialects::{DType, TableLayout};
use serde::{Deserialize, Serialize};

use super::{Dimension, InputSpec, OutputSpec};
use crate::cuda::BlockShape;

/// A position in [`Manifest::sizes`].
pub(super) type SizeId = usize;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub dimensions: Vec<Dimension>,
    pub inputs: Vec<InputSpec>,
    pub outputs: Vec<OutputSpec>,
    /// The names of tensors in the weights' section.
    pub weights: Vec<String>,
    /// Every integer that a call may need. Each refers only to those before it.
    pub sizes: Vec<Size>,
    /// What the dimensions must satisfy, beside their ranges.
    pub conditions: Vec<Condition>,
    /// Places in the model's source, as `file:line`.
    pub locations: Vec<String>,
    pub builds: Vec<Build>,
    /// Whatever the exporter wants back when it loads the file.
    pub note: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Size {
    Constant(i64),
    Dimension(usize),
    Add(SizeId, SizeId),
    Mul(SizeId, SizeId),
    Div(SizeId, SizeId),
    Mod(SizeId, SizeId),
    Min(SizeId, SizeId),
    Max(SizeId, SizeId),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Condition {
    /// Must not be negative.
    pub size: SizeId,
    /// What that means, for an error message.
    pub text: String,
}

/// The program for one machine.
#[derive(Serialize, Deserialize)]
pub(super) struct Build {
    pub target: String,
    pub kernels: Vec<Kernel>,
    /// A call takes the first whose guards hold.
    pub variants: Vec<Variant>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Kernel {
    pub name: String,
    /// The bytes of its ELF object or PTX, within the code's section.
    pub code: Range<usize>,
    pub threads: u32,
    pub shared_bytes: u32,
    /// The rows of a packed launch's table, and the words of each.
    pub table: Option<(usize, usize)>,
}

/// The program for one class of sizes.
#[derive(Serialize, Deserialize)]
pub(super) struct Variant {
    /// Sizes that must not be negative for this variant to be chosen.
    pub guards: Vec<SizeId>,
    /// Sizes that are negative if a view would lie outside its tensor.
    pub bounds: Vec<SizeId>,
    /// The shape of each output.
    pub outputs: Vec<Vec<SizeId>>,
    pub scratch_bytes: SizeId,
    pub steps: Vec<Step>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Step {
    Launch(Launch),
    Product(Product),
}

/// Independent kernels that run together. On a GPU they share one kernel.
#[derive(Serialize, Deserialize)]
pub(super) struct Launch {
    pub tasks: Vec<Task>,
    /// The elements of all the operands, as a measure of the work.
    pub elements: SizeId,
    pub location: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Task {
    pub kernel: usize,
    pub body: usize,
    pub blocks: SizeId,
    pub pointers: Vec<Pointer>,
    pub sizes: Vec<SizeId>,
}

/// A batch of matrix products, whose results are row-major with no gaps.
#[derive(Serialize, Deserialize)]
pub(super) struct Product {
    #[serde(with = "dtype_name")]
    pub dtype: DType,
    #[serde(with = "dtype_name")]
    pub result_dtype: DType,
    /// The batch, the rows, the columns and the depth.
    pub extents: [SizeId; 4],
    pub left: Factor,
    pub right: Factor,
    pub result: Pointer,
}

/// Where it starts, and its batch, row and column strides in elements.
#[derive(Serialize, Deserialize)]
pub(super) struct Factor(pub Pointer, pub [SizeId; 3]);

/// A region, and an offset into it in bytes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Pointer(pub Region, pub SizeId);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Region {
    Input(usize),
    Output(usize),
    Weight(usize),
    Scratch,
}

impl Manifest {
    /// The value of every size. Sums and products saturate, so that sizes too large to serve fail their guards.
    pub(super) fn evaluate(&self, dimensions: &[i64]) -> Vec<i64> {
        let mut values: Vec<i64> = Vec::with_capacity(self.sizes.len());
        for size in &self.sizes {
            values.push(match *size {
                Size::Constant(value) => value,
                Size::Dimension(position) => dimensions[position],
                Size::Add(a, b) => values[a].saturating_add(values[b]),
                Size::Mul(a, b) => values[a].saturating_mul(values[b]),
                // Only the variants that a call does not take may divide by zero.
                Size::Div(a, b) => values[a].checked_div_euclid(values[b]).unwrap_or(0),
                Size::Mod(a, b) => values[a].checked_rem_euclid(values[b]).unwrap_or(0),
                Size::Min(a, b) => values[a].min(values[b]),
                Size::Max(a, b) => values[a].max(values[b]),
            });
        }
        values
    }
}

impl Build {
    pub(super) fn is_for_gpu(&self) -> bool {
        self.target.starts_with("sm_")
    }
}

impl Kernel {
    pub(super) fn block_shape(&self) -> BlockShape {
        let table = self.table.map(|(capacity, row_words)| TableLayout { capacity, row_words });
        BlockShape { threads: self.threads, shared_bytes: self.shared_bytes, table }
    }
}

/// A dtype as the IR's text spells it.
pub(super) mod dtype_name {
    use primfuse_dialects::DType;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(dtype: &DType, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(dtype.name())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DType, D::Error> {
        let name = String::deserialize(deserializer)?;
        DType::from_name(&name).ok_or_else(|| de::Error::custom(format!("unknown dtype {name:?}")))
    }
}
