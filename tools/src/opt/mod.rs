//! `primfuse-opt`: reads IR, runs passes, and prints IR or code, or saves a program.

mod dot;
mod expectations;
mod save;

use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::{Parser, ValueEnum};
use primfuse::codegen::{self, Format};
use primfuse::ir::plan::PlacedEntry;
use primfuse::ir::{CpuTarget, Entry, GpuTarget, Module, Target, Targets};
use primfuse::passes::{self, Pass, PassManager};

use crate::failure::{print, write_file};
use crate::source::Source;
use crate::{Failure, Result, note};

const SEPARATOR: &str = "// -----";

/// Reads primfuse's IR or TorchScript IR, runs passes on it, and prints the result.
#[derive(Parser)]
#[command(name = "primfuse-opt", bin_name = "primfuse-opt", version)]
pub(crate) struct Args {
    /// The file to read, or - for standard input
    #[arg(required_unless_present = "list_ops")]
    file: Option<PathBuf>,
    /// Replace aten ops by prims
    #[arg(long)]
    decompose: bool,
    /// Give convolutions the layout that their library is fast on
    #[arg(long)]
    layouts: bool,
    /// Rewrite the prims to their cheapest equivalent
    #[arg(long)]
    simplify: bool,
    /// Join the prims into groups, and allocate buffers
    #[arg(long)]
    fuse: bool,
    /// Remove passes over long rows, by online reductions
    #[arg(long)]
    online: bool,
    /// Cut long rows into chunks, with a group for each kernel
    #[arg(long)]
    split: bool,
    /// Lay each group onto the target's blocks, threads and vectors
    #[arg(long)]
    map: bool,
    /// Turn groups into kernels, by those of --online, --split and --map that they have not passed
    #[arg(long)]
    schedule: bool,
    /// Run these passes in this order, as in decompose,simplify
    #[arg(long, value_name = "PASSES", value_delimiter = ',', value_parser = parse_pass,
        conflicts_with_all = ["decompose", "layouts", "simplify", "fuse", "online", "split", "map", "schedule"])]
    pass_pipeline: Vec<Pass>,
    /// Write to this file, not to standard output; a name that ends in .pfx means --emit=pfx
    #[arg(short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The machine for all tensors: cpu, x86-64-v3, sm_90, ...; a .pfx file may have several [default: this CPU, and
    /// sm_90 for cuda tensors]
    #[arg(long, value_delimiter = ',')]
    target: Vec<Target>,
    /// What to print; for code, the passes that remain are run first
    #[arg(long, value_enum, default_value_t = Emit::Ir)]
    emit: Emit,
    /// Store this parameter in the .pfx file, from a .npy or .safetensors file
    #[arg(long, value_name = "NAME=FILE")]
    weight: Vec<String>,
    /// The greatest value of a symbol that the .pfx file has to serve
    #[arg(long, value_name = "NAME=SIZE")]
    max: Vec<String>,
    /// Allow rewrites that change results
    #[arg(long)]
    fast_math: bool,
    /// Say which fusions were refused, and why
    #[arg(long)]
    remarks: bool,
    /// Print the IR to standard error after each pass
    #[arg(long)]
    print_ir_after_all: bool,
    /// Print the time that each stage takes to standard error
    #[arg(long)]
    timing: bool,
    /// Treat the parts between `// -----` lines as separate files
    #[arg(long)]
    split_input_file: bool,
    /// Succeed only if the errors are those that `expected-error` comments announce
    #[arg(long)]
    verify_diagnostics: bool,
    /// List the ops that have a ref
    #[arg(long)]
    list_ops: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Emit {
    Ir,
    Mlir,
    Llvm,
    Ptx,
    Asm,
    Dot,
    Pfx,
}

fn parse_pass(name: &str) -> Result<Pass, String> {
    let names = || Pass::EACH.iter().map(|pass| pass.name()).collect::<Vec<_>>().join(", ");
    Pass::EACH
        .iter()
        .copied()
        .find(|pass| pass.name() == name.trim())
        .ok_or_else(|| format!("the passes are {}", names()))
}

pub(crate) fn main(args: &Args) -> Result<()> {
    let Some(path) = args.file.as_ref().filter(|_| !args.list_ops) else {
        return args.write(&(passes::ref_names().join("\n") + "\n"));
    };
    let source = Source::read(path)?;
    if args.saves_program() {
        return save::save(args, &source).map_err(|failure| source.report(failure));
    }
    if args.target.len() > 1 || !args.weight.is_empty() || !args.max.is_empty() {
        return Err(Failure::new("--weight, --max and several targets need --emit=pfx"));
    }
    let (mut outputs, mut failed) = (Vec::new(), false);
    for part in if args.split_input_file { split(&source.text) } else { vec![source.text.clone()] } {
        let outcome = args.process(&part, &source.name).map(|output| outputs.push(output));
        let failures = match args.verify_diagnostics {
            true => expectations::unmet(&part, &source.name, outcome.err()),
            false => outcome.err().into_iter().collect(),
        };
        for failure in failures {
            source.report(failure);
            failed = true;
        }
    }
    if !failed || !outputs.is_empty() {
        args.write(&outputs.join(&format!("{SEPARATOR}\n")))?;
    }
    if failed { Err(Failure::Reported) } else { Ok(()) }
}

/// The parts of `text`, each after as many blank lines as keep its line numbers.
fn split(text: &str) -> Vec<String> {
    let (mut parts, mut part) = (Vec::new(), String::new());
    for (number, line) in (1..).zip(text.split_inclusive('\n')) {
        if line.trim() == SEPARATOR {
            parts.push(std::mem::replace(&mut part, "\n".repeat(number)));
        } else {
            part += line;
        }
    }
    parts.push(part);
    parts
}

impl Args {
    fn saves_program(&self) -> bool {
        let is_named_so = self.output.as_ref().is_some_and(|path| path.extension() == Some("pfx".as_ref()));
        self.emit == Emit::Pfx || (self.emit == Emit::Ir && is_named_so)
    }

    fn process(&self, text: &str, file: &str) -> Result<String> {
        let mut module = self.timed("read", || passes::read(text, file))?;
        let mut manager = PassManager { fast_math: self.fast_math, ..PassManager::new(self.targets()) };
        for pass in self.pipeline(&module) {
            module = self.timed(pass.name(), || manager.run(pass, &module))?;
            if self.print_ir_after_all {
                note(format_args!("// IR after {}\n{module}", pass.name()));
            }
        }
        for refusal in manager.refusals.iter().filter(|_| self.remarks) {
            note(format_args!("{}: remark: {}", refusal.location, refusal.reason));
        }
        match self.format() {
            Some(format) => self.timed("codegen", || generate(&module, &manager.targets, format)),
            None if self.emit == Emit::Dot => Ok(dot::render(module.main()?)),
            None => Ok(module.to_string()),
        }
    }

    fn pipeline(&self, module: &Module) -> Vec<Pass> {
        let flagged = Pass::EACH.iter().zip([
            self.decompose,
            self.layouts,
            self.simplify,
            self.fuse,
            self.online,
            self.split,
            self.map,
            self.schedule,
        ]);
        let mut pipeline: Vec<Pass> = flagged.filter_map(|(&pass, chosen)| chosen.then_some(pass)).collect();
        pipeline.extend(&self.pass_pipeline);
        if self.format().is_some() {
            let last = pipeline.last().copied();
            pipeline.extend(Pass::remaining(module).iter().filter(|&&pass| Some(pass) > last));
        }
        pipeline
    }

    fn targets(&self) -> Targets {
        let gpu = Target::Gpu(GpuTarget::typical(90));
        match self.target.first() {
            Some(target) => Targets::all(target.clone()),
            None if self.emit == Emit::Ptx => Targets::all(gpu),
            None => Targets { cpu: Target::Cpu(CpuTarget::host()), cuda: gpu },
        }
    }

    fn format(&self) -> Option<Format> {
        match self.emit {
            Emit::Ir | Emit::Dot | Emit::Pfx => None,
            Emit::Mlir => Some(Format::Mlir),
            Emit::Llvm => Some(Format::Llvm),
            Emit::Ptx => Some(Format::Ptx),
            Emit::Asm => Some(Format::Asm),
        }
    }

    fn timed<T>(&self, stage: &str, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let outcome = work();
        if self.timing {
            note(format_args!("{stage:<10} {:>10.3} ms", start.elapsed().as_secs_f64() * 1e3));
        }
        outcome
    }

    fn write(&self, text: &str) -> Result<()> {
        match self.output.as_deref().filter(|&path| path != Path::new("-")) {
            Some(path) => write_file(path, text.as_bytes()),
            None => print(text),
        }
    }
}

/// One module of code for each target that the program launches on.
fn generate(module: &Module, targets: &Targets, format: Format) -> Result<String> {
    let mut placed = passes::plan(module, targets)?.entries;
    placed.sort_by_key(|placed| matches!(placed.target, Target::Gpu(_)));
    let emit = |together: &[PlacedEntry]| {
        let entries: Vec<&Entry> = together.iter().map(|placed| &placed.entry).collect();
        codegen::emit_together(&entries, &together[0].target, format)
    };
    let texts = placed.chunk_by(|a, b| a.target == b.target).map(emit).collect::<Result<Vec<_>, _>>()?;
    Ok(texts.join(&format!("{SEPARATOR}\n")))
}
