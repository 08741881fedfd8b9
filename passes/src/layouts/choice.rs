//! Which convolutions become channels-last.
//!
//! A kernel that reads two layouts is slow, above all a reduction. So the convolutions of a *region*, which generated
//! code connects, decide together: they convert if that moves fewer bytes, in the library's copies and in ours.

use primfuse_dialects::{Function, Layout, Op, OpKind, Prim, TensorType, Value};
use rustc_hash::{FxHashMap, FxHashSet};

use super::convolution::{Convolution, bytes, channels_last, is_flat, moving_strides};
use crate::ConvolutionLibrary;

/// Elements that are wanted in memory, and the strides that move along them there.
type Placing = (Value, Vec<i64>);

/// A region, by one of its values.
type Region = usize;

pub(super) struct Choice<'f> {
    function: &'f Function,
    definitions: Vec<Option<&'f Op>>,
    /// For each value, another of its region. These lead to the one that stands for it.
    links: Vec<usize>,
    /// What the caller and other opaque ops see, and in which layouts.
    observed: FxHashMap<Value, FxHashSet<Vec<i64>>>,
    /// The region, rank, batch and channels of each tensor of the converted convolutions.
    images: FxHashSet<(Region, usize, [i64; 2])>,
    /// By the position of their ops.
    pub converted: FxHashMap<usize, Convolution<'f>>,
}

impl<'f> Choice<'f> {
    /// The results at the positions `saved` may have any layout.
    pub fn new(function: &'f Function, library: ConvolutionLibrary, rounded: &[Vec<i64>], saved: &[usize]) -> Self {
        let suited = |(position, op)| {
            Some((position, Convolution::of(function, op).filter(|own| own.suits_channels_last(library, rounded))?))
        };
        let converted = function.body.ops.iter().enumerate().filter_map(suited).collect();
        let (definitions, links, observed, images) = Default::default();
        let mut this = Self { function, definitions, links, observed, images, converted };
        if !this.converted.is_empty() {
            this.definitions = function.definitions();
            this.find_regions();
            this.find_observed(saved);
            this.keep_those_that_pay(library);
        }
        this
    }

    /// Whether `result` is an image among converted ones, which nothing else needs in the layout that it has.
    pub fn follows(&self, result: Value) -> bool {
        let Some(ty) = self.tensor(result).filter(|ty| !self.converted.is_empty() && ty.rank() > 2) else {
            return false;
        };
        let is_observed =
            |(source, strides): Placing| self.observed.get(&source).is_some_and(|all| all.contains(&strides));
        self.images.contains(&self.image(result, ty))
            && !is_flat(&self.function.sizes, ty)
            && !self.placing(result, ty.layout.as_ref()).is_some_and(is_observed)
    }

    fn find_regions(&mut self) {
        self.links = (0..self.function.types.len()).collect();
        for (position, op) in self.function.body.ops.iter().enumerate() {
            let values: Vec<Value> = match self.converted.get(&position) {
                Some(convolution) => convolution.tensors().map(|(value, _)| value).collect(),
                None if matches!(op.kind, OpKind::Aten(_) | OpKind::Prim(Prim::Contract { .. })) => continue,
                None => op.operands.iter().chain(&op.results).copied().collect(),
            };
            // Equal constants are one value throughout the program, and connect nothing.
            let is_constant = |value: &Value| self.definitions[value.index()].is_some_and(|op| op.operands.is_empty());
            let regions: Vec<Region> =
                values.iter().filter(|own| !is_constant(own)).map(|&own| self.region(own)).collect();
            let Some(&first) = regions.iter().min() else { continue };
            regions.into_iter().for_each(|region| self.links[region] = first);
        }
        for value in 0..self.links.len() {
            self.links[value] = self.links[self.links[value]];
        }
    }

    fn find_observed(&mut self, saved: &[usize]) {
        let (body, saved) = (&self.function.body, FxHashSet::from_iter(saved));
        let mut is_seen = vec![false; self.function.types.len()];
        let shown = body.results.iter().enumerate().filter(|(position, _)| !saved.contains(position));
        shown.for_each(|(_, result)| is_seen[result.index()] = true);
        for (position, op) in body.ops.iter().enumerate().rev() {
            let is_unseen_view = op.kind == Prim::AsStrided.into() && !is_seen[op.results[0].index()];
            if takes_memory(self.function, op) && !is_unseen_view {
                let converted = self.converted.get(&position).map_or(0, |convolution| convolution.operands.len());
                op.operands[converted..].iter().for_each(|operand| is_seen[operand.index()] = true);
            }
        }
        for value in (0..is_seen.len() as u32).map(Value).filter(|value| is_seen[value.index()]) {
            if let Some((source, strides)) = self.tensor(value).and_then(|ty| self.placing(value, ty.layout.as_ref())) {
                self.observed.entry(source).or_default().insert(strides);
            }
        }
    }

    fn keep_those_that_pay(&mut self, library: ConvolutionLibrary) {
        let mut positions: Vec<usize> = self.converted.keys().copied().collect();
        positions.sort_unstable();
        let mut regions: FxHashMap<Region, Vec<usize>> = FxHashMap::default();
        for position in positions {
            regions.entry(self.region(self.converted[&position].results[0])).or_default().push(position);
        }
        for positions in regions.into_values() {
            let convolutions: Vec<&Convolution> = positions.iter().map(|position| &self.converted[position]).collect();
            let in_library: f64 = convolutions.iter().map(|convolution| convolution.bytes_converted(library)).sum();
            let as_is = in_library + self.bytes_copied(&convolutions, |ty| ty.layout.clone());
            if self.bytes_copied(&convolutions, |ty| Some(channels_last(&ty.shape))) < as_is {
                let tensors = convolutions.iter().flat_map(|convolution| convolution.tensors());
                let images: Vec<_> = tensors.map(|(value, ty)| self.image(value, ty)).collect();
                self.images.extend(images);
            } else {
                positions.iter().for_each(|position| _ = self.converted.remove(position));
            }
        }
    }

    /// The bytes that generated code moves to have these convolutions' tensors in `layout`, and also as observed.
    fn bytes_copied(&self, convolutions: &[&Convolution], layout: impl Fn(&TensorType) -> Option<Layout>) -> f64 {
        let mut wanted: FxHashMap<Value, FxHashSet<Vec<i64>>> = FxHashMap::default();
        for (value, ty) in convolutions.iter().flat_map(|convolution| convolution.tensors()) {
            let Some((source, strides)) = self.placing(value, layout(ty).as_ref()) else { continue };
            wanted
                .entry(source)
                .or_insert_with(|| self.observed.get(&source).cloned().unwrap_or_default())
                .insert(strides);
        }
        let results: FxHashSet<&Value> = convolutions.iter().flat_map(|convolution| &convolution.results).collect();
        let moved = |(source, layouts): (&Value, &FxHashSet<Vec<i64>>)| {
            let ty = self.tensor(*source)?;
            let passes = match self.placing(*source, ty.layout.as_ref()) {
                _ if results.contains(source) => 2 * (layouts.len() - 1),
                Some((_, own)) if !self.is_view_of_copy(*source) => {
                    2 * layouts.iter().filter(|one| **one != own).count()
                }
                // The kernel that computes it writes each layout.
                _ => layouts.len(),
            };
            Some(passes as f64 * bytes(&self.function.sizes, ty))
        };
        wanted.iter().filter_map(moved).sum()
    }

    /// The elements that `value` holds, whichever copy of them it is, in `layout`.
    fn placing(&self, mut value: Value, layout: Option<&Layout>) -> Option<Placing> {
        let strides = moving_strides(&self.function.sizes, &self.tensor(value)?.shape, layout?);
        while let Some(copy) = self.definitions[value.index()].filter(|op| op.kind == Prim::Materialize.into()) {
            value = copy.operands[0];
        }
        Some((value, strides))
    }

    fn is_view_of_copy(&self, value: Value) -> bool {
        crate::copies::copy_behind(&self.definitions, value).is_some()
    }

    fn image(&self, value: Value, ty: &TensorType) -> (Region, usize, [i64; 2]) {
        (self.region(value), ty.rank(), [0, 1].map(|dim| self.function.sizes.hint(&ty.shape[dim])))
    }

    fn region(&self, value: Value) -> Region {
        let mut region = value.index();
        while self.links[region] != region {
            region = self.links[region];
        }
        region
    }

    fn tensor(&self, value: Value) -> Option<&'f TensorType> {
        self.function.ty(value).as_tensor().map(|ty| &**ty)
    }
}

/// Whether an op needs its operands where they lie, and not only their elements.
pub(super) fn takes_memory(function: &Function, op: &Op) -> bool {
    match op.kind {
        OpKind::Prim(Prim::Contract { .. }) => {
            function.ty(op.results[0]).as_tensor().is_some_and(|ty| ty.layout.is_some())
        }
        OpKind::Prim(Prim::AsStrided) | OpKind::Aten(_) | OpKind::Host(_) => true,
        _ => false,
    }
}
