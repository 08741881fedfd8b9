//! Version 1 of the manifest, and its conversion to the current one. Do not change what these types read.
//!
//! It had one table of sizes and one of locations for the whole file, and its launches named the build's entries
//! directly. The parts that have not changed since are read as the current types.

use std::sync::Arc;

use primfuse_dialects::plan::{self, Binding, Reference, SizeTable, Step, spelling};
use primfuse_dialects::{DType, Location, Plan};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::manifest::{self, Condition, StoredEntry};
use super::{Dimension, InputSpec, OutputSpec};
use crate::execute::validate::{require, validate_sizes};

/// Each variant gets a copy of the sizes that it uses, so a small file could ask for a great many. An export of 256
/// variants for each of several targets stays far below this.
const MAX_COPIED_SIZES: usize = 1 << 24;

/// A position in [`Manifest::sizes`].
type SizeId = usize;

type Converted<T> = Result<T, &'static str>;

#[derive(Deserialize)]
pub(super) struct Manifest {
    dimensions: Vec<Dimension>,
    inputs: Vec<InputSpec>,
    outputs: Vec<OutputSpec>,
    weights: Vec<String>,
    sizes: Vec<Size>,
    conditions: Vec<Condition>,
    /// Places in the model's source, as `file:line`.
    locations: Vec<String>,
    builds: Vec<Build>,
    note: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Size {
    Constant(i64),
    Dimension(usize),
    Add(SizeId, SizeId),
    Mul(SizeId, SizeId),
    Div(SizeId, SizeId),
    Mod(SizeId, SizeId),
    Min(SizeId, SizeId),
    Max(SizeId, SizeId),
}

#[derive(Deserialize)]
struct Build {
    target: String,
    #[serde(rename = "kernels")]
    entries: Vec<StoredEntry>,
    variants: Vec<Variant>,
}

#[derive(Deserialize)]
struct Variant {
    guards: Vec<SizeId>,
    bounds: Vec<SizeId>,
    /// The shape of each.
    outputs: Vec<Vec<SizeId>>,
    scratch_bytes: SizeId,
    steps: Vec<Work>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Work {
    Launch(Launch),
    Product(Product),
}

#[derive(Deserialize)]
struct Launch {
    #[serde(rename = "tasks")]
    invocations: Vec<Invocation>,
    elements: SizeId,
    location: Option<usize>,
}

#[derive(Deserialize)]
struct Invocation {
    /// A position among the build's.
    #[serde(rename = "kernel")]
    entry: usize,
    body: usize,
    blocks: SizeId,
    pointers: Vec<Pointer>,
    sizes: Vec<SizeId>,
}

#[derive(Deserialize)]
struct Product {
    #[serde(with = "spelling::dtype")]
    dtype: DType,
    #[serde(with = "spelling::dtype")]
    result_dtype: DType,
    /// The batch, the rows, the columns and the depth.
    extents: [SizeId; 4],
    left: Factor,
    right: Factor,
    result: Pointer,
}

/// Where it starts, and its batch, row and column strides in elements.
#[derive(Deserialize)]
struct Factor(Pointer, [SizeId; 3]);

/// A region, and an offset into it in bytes.
#[derive(Deserialize)]
struct Pointer(Region, SizeId);

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Region {
    Input(usize),
    Output(usize),
    Weight(usize),
    Scratch,
}

/// The same program in the current format. Only what the conversion itself follows is checked here.
pub(super) fn convert(old: Manifest) -> Converted<manifest::Manifest> {
    let Manifest { dimensions, inputs, outputs, weights, sizes, mut conditions, locations, builds, note } = old;
    let sizes: Vec<plan::Size> = sizes.into_iter().map(Into::into).collect();
    validate_sizes(&sizes, dimensions.len())?;
    let locations = locations.into_iter().map(Into::into).collect();
    let mut converter = Converter { sizes, locations, ..Converter::default() };
    conditions.iter_mut().try_for_each(|condition| converter.copy(&mut condition.size))?;
    let sizes = converter.take_table();
    let builds = builds.into_iter().map(|Build { target, entries, variants }| {
        let variants = variants.into_iter().map(|variant| converter.variant(variant)).collect::<Converted<_>>()?;
        Ok(manifest::Build { target, entries, variants })
    });
    let builds = builds.collect::<Converted<_>>()?;
    Ok(manifest::Manifest {
        dimensions,
        inputs,
        outputs,
        weights,
        sizes,
        conditions,
        builds,
        note,
        ..Default::default()
    })
}

#[derive(Default)]
struct Converter {
    /// The file's one table.
    sizes: Vec<plan::Size>,
    locations: Vec<Arc<str>>,
    /// The table that is being made, and where each size of the file's that it has so far lies in it.
    table: SizeTable,
    copies: FxHashMap<SizeId, plan::SizeId>,
    copied: usize,
}

impl Converter {
    fn variant(&mut self, old: Variant) -> Converted<manifest::Variant> {
        let Variant { mut guards, mut bounds, outputs: mut output_shapes, mut scratch_bytes, steps } = old;
        // The guards come first, as in any saved plan.
        let sizes = guards.iter_mut().chain(&mut bounds).chain(output_shapes.iter_mut().flatten());
        sizes.chain([&mut scratch_bytes]).try_for_each(|size| self.copy(size))?;
        let (mut entries, mut positions) = (Vec::new(), FxHashMap::default());
        let mut own_entry = |entry| {
            *positions.entry(entry).or_insert_with(|| {
                entries.push(entry);
                entries.len() - 1
            })
        };
        let steps = steps.into_iter().map(|work| self.step(work, &mut own_entry)).collect::<Converted<_>>()?;
        let (sizes, binding) = (self.take_table(), Binding { guards, ..Binding::default() });
        let scratch_bytes = Some(scratch_bytes);
        let plan = Plan { sizes, binding, bounds, output_shapes, scratch_bytes, steps, ..Plan::default() };
        Ok(manifest::Variant { entries, plan })
    }

    fn step(&mut self, work: Work, own_entry: &mut impl FnMut(usize) -> usize) -> Converted<Step> {
        let mut step = match work {
            Work::Launch(Launch { invocations, elements, location }) => {
                let file = location.map(|at| self.locations.get(at).cloned().ok_or("a location does not exist"));
                let location = Location { file: file.transpose()?, ..Location::default() };
                let invocations = invocations.into_iter().map(|Invocation { entry, body, blocks, pointers, sizes }| {
                    let pointers = pointers.into_iter().map(Into::into).collect();
                    plan::Invocation { entry: own_entry(entry), body, blocks, pointers, sizes }
                });
                Step::Launch(plan::Launch { invocations: invocations.collect(), elements, location })
            }
            Work::Product(Product { dtype, result_dtype, extents, left, right, result }) => {
                let ([batch, rows, columns, depth], result) = (extents, result.into());
                let [left, right] =
                    [left, right].map(|Factor(start, strides)| plan::Factor { start: start.into(), strides });
                let product =
                    plan::Product { dtype, result_dtype, batch, rows, columns, depth, left, right, result, bias: None };
                Step::Product(product.into())
            }
        };
        for reference in step.references() {
            if let Reference::Size(size) | Reference::Pointer(plan::Pointer { offset: size, .. }) = reference {
                self.copy(size)?;
            }
        }
        Ok(step)
    }

    /// Copies a size and those that it needs to the new table, and makes `id` refer to the copy. It does not recurse,
    /// since a chain of sizes may be as long as the file.
    fn copy(&mut self, id: &mut SizeId) -> Converted<()> {
        require(*id < self.sizes.len(), "a size does not exist")?;
        let mut pending = Vec::from_iter((!self.copies.contains_key(id)).then_some(*id));
        while let Some(&next) = pending.last() {
            let mut size = self.sizes[next];
            if let Some(missing) = size.operands().find(|operand| !self.copies.contains_key(operand)) {
                pending.push(missing);
                continue;
            }
            size.operands_mut().into_iter().flatten().for_each(|operand| *operand = self.copies[operand]);
            self.copies.insert(next, self.table.intern(size));
            self.copied += 1;
            pending.pop();
        }
        *id = self.copies[id];
        require(self.copied <= MAX_COPIED_SIZES, "its variants need too many sizes")
    }

    fn take_table(&mut self) -> Vec<plan::Size> {
        self.copies = FxHashMap::default();
        std::mem::take(&mut self.table).into_sizes()
    }
}

impl From<Size> for plan::Size {
    fn from(size: Size) -> Self {
        match size {
            Size::Constant(value) => Self::Constant(value),
            Size::Dimension(position) => Self::Symbol(position),
            Size::Add(a, b) => Self::Add(a, b),
            Size::Mul(a, b) => Self::Mul(a, b),
            Size::Div(a, b) => Self::Div(a, b),
            Size::Mod(a, b) => Self::Mod(a, b),
            Size::Min(a, b) => Self::Min(a, b),
            Size::Max(a, b) => Self::Max(a, b),
        }
    }
}

impl From<Pointer> for plan::Pointer {
    fn from(Pointer(region, offset): Pointer) -> Self {
        let region = match region {
            Region::Input(position) => plan::Region::Input(position),
            Region::Output(position) => plan::Region::Output(position),
            Region::Weight(position) => plan::Region::Weight(position),
            Region::Scratch => plan::Region::Scratch,
        };
        Self { region, offset }
    }
}

#[cfg(test)]
mod tests {
    use pretty_assertions::assert_eq;
    use serde_json::{Value, json};

    use super::*;
    use crate::execute::Sizes;
    use crate::saved::SavedProgram;

    /// All that each variant of each build says when its dimension is `n`, with values in the place of sizes.
    fn meaning(file: &[u8], n: i64) -> Vec<Value> {
        let saved = SavedProgram::from_bytes(file).unwrap();
        let of_variant = |build: &manifest::Build, manifest::Variant { entries, plan }: &manifest::Variant| {
            let (sizes, mut steps) = (Sizes::evaluate(&plan.sizes, &[n]), plan.steps.clone());
            for reference in steps.iter_mut().flat_map(Step::references) {
                if let Reference::Size(size) | Reference::Pointer(plan::Pointer { offset: size, .. }) = reference {
                    *size = sizes[*size] as usize;
                }
            }
            let lists = [&plan.binding.guards[..], &plan.bounds, plan.scratch_bytes.as_slice()];
            let lists = lists.into_iter().chain(plan.output_shapes.iter().map(Vec::as_slice));
            let values: Vec<Vec<i64>> = lists.map(|ids| sizes.of(ids).collect()).collect();
            json!([build.target, Vec::from_iter(entries.iter().map(|&at| &build.entries[at])), values, steps])
        };
        let builds = saved.0.manifest.builds.iter();
        builds.flat_map(|build| build.variants.iter().map(move |variant| of_variant(build, variant))).collect()
    }

    /// This reaches the GPU's build without a GPU.
    #[test]
    fn a_converted_file_means_what_its_successor_does() {
        let old = include_bytes!("../../tests/data/version1-branches.pfx");
        let new = include_bytes!("../../tests/data/version2.pfx");
        (1..=24).for_each(|n| assert_eq!(meaning(old, n), meaning(new, n)));
    }
}
