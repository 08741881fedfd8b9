//! Choosing the variant for a call.

use primfuse_dialects::plan::{Size, SizeId, SizeTable};

use super::manifest::Variant;
use crate::execute::Sizes;

/// The guards of a build's variants over one table. They have most sizes in common, which a call then evaluates once.
pub(super) struct Chooser {
    sizes: Vec<Size>,
    /// Those of each variant.
    guards: Vec<Vec<SizeId>>,
}

impl Chooser {
    /// The plans must be valid.
    pub(super) fn new(variants: &[Variant]) -> Self {
        let mut table = SizeTable::default();
        let guards = variants.iter().map(|Variant { plan, .. }| {
            let guards = &plan.binding.guards;
            // A standalone plan's guards stand at the start of its table, so little else comes along.
            let mut copies = Vec::new();
            for mut size in plan.sizes[..guards.iter().max().map_or(0, |last| last + 1)].iter().copied() {
                size.operands_mut().into_iter().flatten().for_each(|operand| *operand = copies[*operand]);
                copies.push(table.intern(size));
            }
            guards.iter().map(|&guard| copies[guard]).collect()
        });
        Self { guards: guards.collect(), sizes: table.into_sizes() }
    }

    /// The position of the first variant whose guards hold.
    pub(super) fn choose(&self, dimensions: &[i64]) -> Option<usize> {
        let sizes = Sizes::evaluate(&self.sizes, dimensions);
        self.guards.iter().position(|guards| sizes.first_negative(guards).is_none())
    }
}
