//! Checking that every position in a manifest refers to something, so that no later lookup can fail.

use std::ops::Range;

use super::Extent;
use super::manifest::{Build, Manifest, StoredEntry, Variant};
use crate::execute::validate::{Checked, EntryShape, Lender, Surroundings, require, validate, validate_sizes};

/// CUDA's limit on the parameters of a kernel, in words.
const MAX_TABLE_WORDS: usize = 4095;

impl Manifest {
    pub(super) fn validate(&self, code_bytes: usize) -> Checked {
        self.check_signature()?;
        validate_sizes(&self.sizes, self.dimensions.len())?;
        require(self.conditions.iter().all(|condition| condition.size < self.sizes.len()), "a size does not exist")?;
        require(!self.builds.is_empty(), "it has code for no machine")?;
        for build in &self.builds {
            build.entries.iter().try_for_each(|entry| check_entry(entry, code_bytes))?;
            build.variants.iter().try_for_each(|variant| self.check_variant(variant, build))?;
        }
        Ok(())
    }

    /// `weights` are where the weights lie.
    pub(super) fn validate_state(&self, weights: &[Range<usize>]) -> Checked {
        self.state.iter().try_for_each(|spec| {
            require(spec.shape.iter().all(|&extent| extent >= 0), "the state has a negative extent")?;
            let fits = |at: usize| weights.get(at).is_some_and(|bytes| bytes.len() == spec.bytes());
            require(spec.initial.is_none_or(fits), "the state does not fit its first elements")
        })
    }

    fn check_signature(&self) -> Checked {
        require(!self.is_seeded || !self.inputs.is_empty(), "its seed is missing")?;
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

    fn check_variant(&self, Variant { entries, plan }: &Variant, build: &Build) -> Checked {
        require(plan.output_shapes.len() == self.outputs.len(), "a variant has the wrong number of outputs")?;
        let for_gpu = build.is_for_gpu();
        let shape = |&at: &usize| Some(EntryShape { for_gpu, table: build.entries.get(at)?.block_shape().table });
        let entries = entries.iter().map(shape).collect::<Option<_>>().ok_or("a kernel does not exist")?;
        let lender =
            Lender { inputs: self.inputs.len(), weights: self.weights.len(), state: self.state.len(), on_gpu: for_gpu };
        validate(plan, &Surroundings { symbols: self.dimensions.len(), entries, lender: Some(lender) })
    }
}

fn check_entry(entry: &StoredEntry, code_bytes: usize) -> Checked {
    require(entry.code.start <= entry.code.end && entry.code.end <= code_bytes, "a kernel lies outside the code")?;
    let words = entry.table.map_or(1, |(rows, row_words)| rows.saturating_mul(row_words));
    require((1..=MAX_TABLE_WORDS).contains(&words), "a kernel's table is empty or too large")
}
