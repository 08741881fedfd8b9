//! A saved program's interface and contents, for people.

use std::collections::BTreeSet;
use std::fmt;

use super::SavedProgram;

/// One line for each input, range, output, tensor of the state and target, and then the sizes of the file's parts.
impl fmt::Display for SavedProgram {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let manifest = &self.0.manifest;
        writeln!(f, "format: {}", self.0.version)?;
        for input in self.inputs() {
            writeln!(f, "input {}: {}", input.name, manifest.describe(input, |_| None))?;
        }
        for dimension in self.dimensions() {
            writeln!(f, "range: {dimension}, exported at {}", dimension.example)?;
        }
        let conditions: BTreeSet<&str> = manifest.conditions.iter().map(|condition| &*condition.text).collect();
        conditions.iter().try_for_each(|text| writeln!(f, "condition: {text}"))?;
        for (position, output) in self.outputs().iter().enumerate() {
            writeln!(f, "output {position}: {}{}", output.dtype, self.example_shape(position))?;
        }
        self.state().iter().try_for_each(|own| writeln!(f, "state {}: {}{:?}", own.name, own.dtype, own.shape))?;
        for build in &manifest.builds {
            let (variants, kernels) = (build.variants.len(), build.entries.len());
            let code = Bytes(build.entries.iter().map(|entry| entry.code.len()).sum());
            writeln!(f, "target {}: variants {variants}, kernels {kernels}, code {code}", build.target)?;
        }
        let weights = Bytes(self.0.weights.iter().map(|bytes| bytes.len()).fold(0, usize::saturating_add));
        let state = Bytes(self.state().iter().map(|own| own.bytes()).fold(0, usize::saturating_add));
        writeln!(f, "size: file {}, weights {weights}, state {state}", Bytes(self.as_bytes().len()))
    }
}

impl SavedProgram {
    /// That of an output for the inputs that the program was exported with, which its first variant serves.
    fn example_shape(&self, output: usize) -> String {
        let Some(variant) = self.0.manifest.builds[0].variants.first() else { return String::new() };
        let example: Vec<i64> = self.dimensions().iter().map(|dimension| dimension.example).collect();
        let sizes = crate::execute::Sizes::evaluate(&variant.plan.sizes, &example);
        let shape: Vec<i64> = sizes.of(&variant.plan.output_shapes[output]).collect();
        format!("{shape:?}{}", if example.is_empty() { "" } else { " as exported" })
    }
}

struct Bytes(usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")].into_iter().find(|&(unit, _)| self.0 as f64 >= unit) {
            Some((unit, name)) => write!(f, "{:.1} {name}", self.0 as f64 / unit),
            None => write!(f, "{} B", self.0),
        }
    }
}
