//! `--emit=pfx`: compiling a program ahead of time.

use std::path::Path;

use primfuse::ir::{Device, GpuTarget, Target, Type};
use primfuse::{ExportOptions, passes};

use super::Args;
use crate::run::stored::StoredTensor;
use crate::source::Source;
use crate::{Failure, Result};

pub(super) fn save(args: &Args, source: &Source) -> Result<()> {
    let path = args.output.as_deref().filter(|&path| path != Path::new("-"));
    let path = path.ok_or_else(|| Failure::new("--emit=pfx needs a file to write: give -o FILE"))?;
    if args.split_input_file || args.verify_diagnostics {
        return Err(Failure::new(
            "--emit=pfx writes one whole program: it cannot split its input or verify diagnostics",
        ));
    }
    let module = args.timed("read", || passes::read(&source.text, &source.name))?;
    let function = module.main()?;
    let mut options = ExportOptions::default();
    (options.targets, options.fast_math) = (args.target.clone(), args.fast_math);
    let mut tensors = function.types.iter().filter_map(Type::as_tensor);
    if options.targets.is_empty() && tensors.any(|tensor| tensor.device != Device::Cpu) {
        options.targets.push(Target::Gpu(GpuTarget::typical(90)));
    }
    for text in &args.weight {
        let (name, file) = assignment(text, "--weight", "NAME=FILE")?;
        options.weights.push((name.into(), StoredTensor::open(Path::new(file), name)?.read()?));
    }
    for text in &args.max {
        let (name, size) = assignment(text, "--max", "NAME=SIZE")?;
        let size = size.parse().map_err(|_| Failure::new(format!("`--max {text}` must end in an integer")))?;
        options.maxima.insert(name.into(), size);
    }
    args.timed("export", || primfuse::export_to_file(function, &options, path)).map_err(|error| match error {
        primfuse::Error::Program(located) => Failure::from(located),
        other => other.into(),
    })
}

fn assignment<'t>(text: &'t str, option: &str, form: &str) -> Result<(&'t str, &'t str)> {
    let parts = text.trim_start_matches('%').split_once('=');
    parts.ok_or_else(|| Failure::new(format!("`{option} {text}` must have the form {form}")))
}
