//! Making a `.pfx` file from standalone plans. This serves the `primfuse` crate, and is not a stable interface.

use std::path::Path;

use primfuse_dialects::plan::{PlacedEntry, Region, SizeTable};
use primfuse_dialects::{self as ir, DType, Expr, Plan, Target, TensorType};
use rustc_hash::FxHashMap;

use super::container::{self, Sections, Sink};
use super::manifest::{Build, Condition, Manifest, StoredEntry, Variant};
use super::{Dimension, Extent, FileError, InputSpec, OutputSpec, SavedProgram, StateSpec, weights};
use crate::cuda::BlockShape;
use crate::{Error, Result, Tensor};

/// The value of a parameter that the file stores.
pub struct Weight {
    /// The parameter's position.
    pub param: usize,
    /// Its name in the file.
    pub name: String,
    /// Its elements, in row-major order, are what the parameter's memory holds.
    pub tensor: Tensor,
    /// Whether the function updates it, which makes it part of the state.
    pub is_updated: bool,
}

/// What all the plans of a file have in common.
pub struct Interface<'a> {
    /// The function as it is compiled, with the types of its results known.
    pub function: &'a ir::Function,
    /// One for each of the function's symbols.
    pub dimensions: Vec<Dimension>,
    /// The other parameters are the inputs.
    pub weights: Vec<Weight>,
    /// See [`SavedProgram::is_seeded`].
    pub is_seeded: bool,
    /// See [`SavedProgram::note`].
    pub note: String,
}

/// The generated code of one entry.
pub struct Code {
    /// The entry's name in the code.
    pub name: String,
    /// An ELF object or PTX.
    pub bytes: Vec<u8>,
}

/// A file that is being put together.
pub struct Writer {
    manifest: Manifest,
    /// Those of the conditions.
    sizes: SizeTable,
    /// The region of each parameter.
    params: Vec<Region>,
    weights: Vec<Tensor>,
    code: Vec<u8>,
}

impl Writer {
    /// Starts a file, or says why the function's parameters cannot be those of one.
    pub fn new(Interface { function, dimensions, weights, is_seeded, note }: Interface) -> ir::Result<Self> {
        let sizes = SizeTable::new(&function.sizes.symbols[..dimensions.len()]);
        let mut manifest = Manifest { dimensions, is_seeded, note, ..Manifest::default() };
        let mut stored: FxHashMap<usize, Weight> = weights.into_iter().map(|weight| (weight.param, weight)).collect();
        let (mut params, mut tensors) = (Vec::new(), Vec::new());
        for (position, &param) in function.body.params.iter().enumerate() {
            let Some(Weight { name, tensor, is_updated, .. }) = stored.remove(&position) else {
                params.push(Region::Input(manifest.inputs.len()));
                manifest.inputs.push(input_spec(function.param_label(position), function.ty(param), &sizes)?);
                continue;
            };
            let initial = (!is_updated || !is_zero(&tensor)).then_some(tensors.len());
            if is_updated {
                params.push(Region::State(manifest.state.len()));
                manifest.state.push(StateSpec {
                    name: name.clone(),
                    dtype: tensor.dtype(),
                    shape: tensor.shape().into(),
                    initial,
                });
            } else {
                params.push(Region::Weight(tensors.len()));
            }
            if initial.is_some() {
                manifest.weights.push(name);
                tensors.push(tensor);
            }
        }
        manifest.inputs.extend(is_seeded.then(|| InputSpec {
            name: "seed".into(),
            dtype: DType::I64,
            shape: Vec::new(),
        }));
        let given: Vec<_> =
            manifest.inputs.iter().flat_map(|input| &input.shape).filter_map(|own| own.solve(0)).collect();
        if let Some(missing) = (0..manifest.dimensions.len()).find(|&at| given.iter().all(|&(own, _)| own != at)) {
            let name = &manifest.dimensions[missing].name;
            return Err(ir::Error::unsupported(format!("cannot export: no input's shape gives the size `{name}`")));
        }
        for (position, &result) in function.body.results.iter().enumerate() {
            let refusal = || ir::Error::unsupported(format!("cannot export output {position}: it is not a tensor"));
            manifest.outputs.push(OutputSpec { dtype: function.ty(result).dtype().ok_or_else(refusal)? });
        }
        Ok(Self { manifest, sizes, params, weights: tensors, code: Vec::new() })
    }

    /// Makes calls fail unless `size` is at least zero. `text` completes "the program was exported for".
    pub fn require(&mut self, size: &Expr, text: String) -> ir::Result<()> {
        let size = self.sizes.id(size)?;
        if self.manifest.conditions.iter().all(|known| known.size != size) {
            self.manifest.conditions.push(Condition { size, text });
        }
        Ok(())
    }

    /// Where each of the function's parameters lies during a call.
    pub fn params(&self) -> &[Region] {
        &self.params
    }

    /// Where the seed lies, if there is one.
    pub fn seed(&self) -> Option<Region> {
        self.manifest.is_seeded.then(|| Region::Input(self.manifest.inputs.len() - 1))
    }

    /// Adds the program for one machine, with the best plans first. They are standalone, over [`Writer::params`] and
    /// the dimensions. Beside each is, for each of its entries, a position in `entries`.
    pub fn add_build(
        &mut self,
        target: &Target,
        entries: &[(PlacedEntry, Code)],
        plans: Vec<(Plan, Vec<usize>)>,
    ) -> Result<()> {
        let entries = entries.iter().map(|(placed, code)| self.add_entry(placed, code)).collect::<Result<_>>()?;
        let variants = plans.into_iter().map(|(plan, entries)| Variant { entries, plan }).collect();
        self.manifest.builds.push(Build { target: target.to_string(), entries, variants });
        Ok(())
    }

    /// The file, which has been checked as any other would be.
    pub fn finish(self) -> Result<SavedProgram> {
        self.write(|length, write| SavedProgram::in_memory(container::filled(length, |room| write(&mut (room, 0)))?))
    }

    /// Writes the file atomically, and never holds it whole in memory.
    pub fn save(self, path: &Path) -> Result<()> {
        self.write(|_, write| container::replace(path, write))
    }

    /// Gives `receive` the file's length, and a function that writes it.
    fn write<T>(mut self, receive: impl FnOnce(usize, &dyn Fn(&mut dyn Sink) -> Result<()>) -> Result<T>) -> Result<T> {
        self.manifest.sizes = self.sizes.into_sizes();
        self.manifest.validate(self.code.len()).map_err(FileError::malformed)?;
        let manifest = serde_json::to_vec(&self.manifest).map_err(|error| Error::invalid(error.to_string()))?;
        let weights = weights::Section::new(self.manifest.weights.iter().zip(&self.weights))?;
        let sections = Sections::with_lengths([manifest.len(), self.code.len(), weights.len()]);
        receive(sections.weights.end, &|sink| sections.write(sink, [&manifest, &self.code], |put| weights.write(put)))
    }

    fn add_entry(&mut self, placed: &PlacedEntry, Code { name, bytes }: &Code) -> Result<StoredEntry> {
        let BlockShape { threads, shared_bytes, table, awaits } = BlockShape::of(&placed.entry)?;
        let shared_bytes = if matches!(placed.target, Target::Gpu(_)) { shared_bytes } else { 0 };
        let (table, start) = (table.map(|table| (table.capacity, table.row_words)), self.code.len());
        self.code.extend_from_slice(bytes);
        Ok(StoredEntry { name: name.clone(), code: start..self.code.len(), threads, shared_bytes, table, awaits })
    }
}

/// A cache starts so, and would otherwise take up much of a file.
fn is_zero(tensor: &Tensor) -> bool {
    let mut any = 0;
    let read = tensor.for_each_piece(&mut |piece| {
        any = piece.iter().fold(any, |any, byte| any | byte);
        Ok(())
    });
    read.is_ok() && any == 0
}

fn input_spec(name: String, ty: &ir::Type, sizes: &SizeTable) -> ir::Result<InputSpec> {
    let refuse = |reason: &str| ir::Error::unsupported(format!("cannot export the input `{name}` of {ty}: {reason}"));
    let tensor: &TensorType = ty.as_tensor().ok_or_else(|| refuse("it is not a tensor"))?;
    if tensor.layout != tensor.contiguous().layout {
        return Err(refuse("it is not contiguous"));
    }
    let extent = |expr: &Expr| match expr.terms() {
        [] => Some(Extent::Fixed(expr.constant())),
        [term] if term.factors.len() == 1 && term.coefficient > 0 => {
            let dimension = sizes.symbol(&term.factors[0])?;
            Some(Extent::Dynamic { dimension, scale: term.coefficient, offset: expr.constant() })
        }
        _ => None,
    };
    let shape = tensor.shape.iter().map(extent).collect::<Option<_>>();
    let shape =
        shape.ok_or_else(|| refuse("each extent must be a constant, or a multiple of one size plus a constant"))?;
    Ok(InputSpec { name, dtype: tensor.dtype, shape })
}
