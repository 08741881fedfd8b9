//! Checking that every position in a manifest refers to something, so that no later lookup can fail.
//!
//! Whether the code stays inside the memory that it is given cannot be checked: that is what loading takes on trust.

use super::manifest::{Build, Factor, Kernel, Launch, Manifest, Pointer, Product, Region, Size, SizeId, Step, Variant};
use super::{Extent, FileError};
use crate::matmul::Matmul;

/// CUDA's limit on the parameters of a kernel, in words.
const MAX_TABLE_WORDS: usize = 4095;

type Checked = Result<(), FileError>;

fn require(holds: bool, problem: &str) -> Checked {
    if holds { Ok(()) } else { Err(FileError::malformed(problem)) }
}

impl Manifest {
    pub(super) fn validate(&self, code_bytes: usize) -> Checked {
        self.check_signature()?;
        for (position, size) in self.sizes.iter().enumerate() {
            let is_known = match *size {
                Size::Constant(_) => true,
                Size::Dimension(dimension) => dimension < self.dimensions.len(),
                Size::Add(a, b) | Size::Mul(a, b) | Size::Div(a, b) | Size::Mod(a, b) => a.max(b) < position,
                Size::Min(a, b) | Size::Max(a, b) => a.max(b) < position,
            };
            require(is_known, "a size depends on one that is not known before it")?;
        }
        self.check_sizes(self.conditions.iter().map(|condition| &condition.size))?;
        require(!self.builds.is_empty(), "it has code for no machine")?;
        for build in &self.builds {
            build.kernels.iter().try_for_each(|kernel| check_kernel(kernel, code_bytes))?;
            build.variants.iter().try_for_each(|variant| self.check_variant(variant, build))?;
        }
        Ok(())
    }

    fn check_signature(&self) -> Checked {
        for dimension in &self.dimensions {
            let range = dimension.min..=dimension.max.unwrap_or(i64::MAX);
            require(dimension.min >= 0 && range.contains(&dimension.example), "a dimension's range is not valid")?;
        }
        let mut is_given = vec![false; self.dimensions.len()];
        for extent in self.inputs.iter().flat_map(|input| &input.shape) {
            match *extent {
                Extent::Fixed(extent) => require(extent >= 0, "an input has a negative extent")?,
                Extent::Dynamic { dimension, scale, .. } => {
                    require(dimension < is_given.len() && scale > 0, "an input's extent is not valid")?;
                    is_given[dimension] = true;
                }
            }
        }
        require(!is_given.contains(&false), "no input gives one of the dimensions")
    }

    fn check_variant(&self, variant: &Variant, build: &Build) -> Checked {
        require(variant.outputs.len() == self.outputs.len(), "a variant has the wrong number of outputs")?;
        self.check_sizes(variant.guards.iter().chain(&variant.bounds).chain([&variant.scratch_bytes]))?;
        self.check_sizes(variant.outputs.iter().flatten())?;
        variant.steps.iter().try_for_each(|step| match step {
            Step::Launch(launch) => self.check_launch(launch, build),
            Step::Product(product) => self.check_product(product, build),
        })
    }

    fn check_launch(&self, launch: &Launch, build: &Build) -> Checked {
        require(!launch.tasks.is_empty(), "a launch has no tasks")?;
        require(launch.location.is_none_or(|at| at < self.locations.len()), "a location does not exist")?;
        for task in &launch.tasks {
            let kernel =
                build.kernels.get(task.kernel).ok_or_else(|| FileError::malformed("a kernel does not exist"))?;
            let words = task.pointers.len() + task.sizes.len();
            require(kernel.table.is_none_or(|(_, row)| words < row), "a task does not fit its kernel's table")?;
            require(!build.is_for_gpu() || task.kernel == launch.tasks[0].kernel, "a launch has several kernels")?;
            self.check_sizes(task.sizes.iter().chain([&task.blocks, &launch.elements]))?;
            task.pointers.iter().try_for_each(|pointer| self.check_pointer(pointer))?;
        }
        Ok(())
    }

    fn check_product(&self, product: &Product, build: &Build) -> Checked {
        let is_supported = Matmul::is_supported(product.dtype, product.result_dtype, build.is_for_gpu());
        require(is_supported, "a product has dtypes that its machine cannot multiply")?;
        for Factor(pointer, strides) in [&product.left, &product.right] {
            self.check_pointer(pointer)?;
            self.check_sizes(strides)?;
        }
        self.check_sizes(&product.extents)?;
        self.check_pointer(&product.result)
    }

    fn check_pointer(&self, Pointer(region, offset): &Pointer) -> Checked {
        let exists = match *region {
            Region::Input(position) => position < self.inputs.len(),
            Region::Output(position) => position < self.outputs.len(),
            Region::Weight(position) => position < self.weights.len(),
            Region::Scratch => true,
        };
        require(exists, "a step uses a tensor that does not exist")?;
        self.check_sizes([offset])
    }

    fn check_sizes<'a>(&self, ids: impl IntoIterator<Item = &'a SizeId>) -> Checked {
        require(ids.into_iter().all(|&id| id < self.sizes.len()), "a size does not exist")
    }
}

fn check_kernel(kernel: &Kernel, code_bytes: usize) -> Checked {
    require(kernel.code.start <= kernel.code.end && kernel.code.end <= code_bytes, "a kernel lies outside the code")?;
    let words = kernel.table.map_or(1, |(rows, row_words)| rows.saturating_mul(row_words));
    require((1..=MAX_TABLE_WORDS).contains(&words), "a kernel's table is empty or too large")
}
