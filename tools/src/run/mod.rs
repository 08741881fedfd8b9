//! `primfuse-run`: compiles a program, runs it, and checks or times it.

mod bench;
mod compare;
mod costs;
mod files;
mod inputs;
mod machine;
mod saved;
pub(crate) mod stored;

use std::path::PathBuf;
use std::time::Instant;

use clap::Parser;
use primfuse::ir::{Module, Scalar, Type};
use primfuse::passes::{self, Lowerings, Pass};
use primfuse::runtime::Argument;

use self::inputs::Given;
use self::machine::{Machine, Runner};
use crate::failure::print;
use crate::source::Source;
use crate::{Failure, Result};

/// How many elements of each output to print.
const SHOWN_ELEMENTS: usize = 16;

/// Runs a .pfx file, or compiles and runs a program in primfuse's IR, at any stage, or in TorchScript IR.
#[derive(Parser)]
#[command(name = "primfuse-run", bin_name = "primfuse-run", version)]
pub(crate) struct Args {
    /// The file to read, or - for standard input
    file: PathBuf,
    /// What runs the program
    #[arg(long, value_enum, default_value_t = Machine::Auto)]
    device: Machine,
    /// An input from a .npy or .safetensors file, or an integer; the others are random
    #[arg(long, value_name = "NAME=FILE")]
    input: Vec<String>,
    /// Write the outputs to a .safetensors file, or the only one to a .npy file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Compare the outputs and the updated inputs with those of the prims interpreter
    #[arg(long)]
    check: bool,
    /// Time the compilation and the calls
    #[arg(long)]
    bench: bool,
    /// Run nothing, and print what the simulator counts for each of the GPU's launches
    #[arg(long, conflicts_with_all = ["device", "output", "check", "bench"])]
    costs: bool,
    /// Run nothing, and print a .pfx file's inputs, ranges, outputs, state, targets and sizes
    #[arg(long, conflicts_with_all = ["device", "input", "output", "check", "bench", "costs"])]
    describe: bool,
    /// The seed of the random inputs
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Draw them as the random search does: with ties, negative integers, NaN, infinities and extreme integers
    #[arg(long)]
    edge_values: bool,
}

pub(crate) fn main(args: &Args) -> Result<()> {
    let given = || args.input.iter().map(|text| Given::load(text)).collect::<Result<Vec<_>>>();
    if args.describe {
        return print(format_args!("{}", saved::open(&args.file)?));
    }
    if saved::is_saved(&args.file) {
        return run_saved(args, &given()?);
    }
    let source = Source::read(&args.file)?;
    run(args, &source, &given()?).map_err(|failure| source.report(failure))
}

fn run_saved(args: &Args, given: &[Given]) -> Result<()> {
    if args.check || args.costs {
        let option = if args.check { "--check" } else { "--costs" };
        return Err(Failure::new(format!("{option} needs the program's IR, which a .pfx file does not hold")));
    }
    let start = Instant::now();
    let program = saved::load(&args.file, args.device)?;
    let load_time = start.elapsed();
    let mut signature = saved::signature(&program);
    let chosen = inputs::assign(&signature, given)?;
    inputs::adopt_sizes(&mut signature, &chosen);
    let pristine = inputs::make(&signature, &chosen, args.seed, args.edge_values)?;
    let runner = Runner::saved(signature, program);
    let inputs = runner.place(&pristine)?;
    let outputs = runner.call(&inputs)?;
    present(args, &outputs)?;
    if args.bench {
        print(format_args!("load: {:.1} ms\n", load_time.as_secs_f64() * 1e3))?;
        bench::report(&runner, &inputs, &outputs)?;
    }
    Ok(())
}

fn run(args: &Args, source: &Source, given: &[Given]) -> Result<()> {
    let start = Instant::now();
    let mut module = read(source, given)?;
    let chosen = inputs::assign(module.main()?, given)?;
    inputs::adopt_sizes(module.main_mut()?, &chosen);
    if Pass::remaining(&module) == Pass::ALL {
        module = passes::decompose(module.main()?, &Lowerings::without_pytorch())?.into();
    } else if args.check || args.device == Machine::Reference {
        return Err(Failure::new("the prims interpreter needs a program that is not fused yet"));
    }
    if args.costs {
        return costs::report(&Runner::new(Machine::Sim, module)?.costs()?);
    }
    let runner = Runner::new(args.device, module.clone())?;
    let compile_time = start.elapsed();

    let pristine = inputs::make(module.main()?, &chosen, args.seed, args.edge_values)?;
    let inputs = runner.place(&pristine)?;
    let outputs = runner.call(&inputs)?;
    present(args, &outputs)?;
    if args.check {
        let expected = Runner::new(Machine::Reference, module.clone())?.call(&pristine)?;
        let error = compare::check(module.main()?, (&inputs, &outputs), (&pristine, &expected))?;
        print(format_args!("check: passed, with a largest relative error of {error:.1e}\n"))?;
    }
    if args.bench {
        print(format_args!("compile: {:.1} ms\n", compile_time.as_secs_f64() * 1e3))?;
        bench::report(&runner, &inputs, &outputs)?;
    }
    Ok(())
}

fn present(args: &Args, outputs: &[Argument]) -> Result<()> {
    for (position, output) in outputs.iter().enumerate() {
        print(format_args!("output {position}: {}\n", summary(output)?))?;
    }
    args.output.as_ref().map_or(Ok(()), |path| files::save(path, outputs))
}

/// The program. TorchScript IR that lacks its inputs' types takes them from the given inputs, in order.
fn read(source: &Source, given: &[Given]) -> Result<Module> {
    let read = passes::read(&source.text, &source.name);
    if read.is_ok() || given.is_empty() || !passes::is_torchscript(&source.text) {
        return Ok(read?);
    }
    let examples: Vec<Type> = given.iter().map(Given::ty).collect();
    Ok(passes::import_torchscript(&source.text, &source.name, Some(&examples))?.into())
}

fn summary(output: &Argument) -> Result<String> {
    let Argument::Tensor(tensor) = output else { return Ok(output.to_string()) };
    let show = |value: &Scalar| match *value {
        Scalar::Float(value) if tensor.dtype().size() < 8 && !value.is_nan() => format!("{:?}", value as f32),
        _ => value.to_string(),
    };
    // Only the corner that holds the first elements is read, however large the tensor is.
    let (mut corner, mut wanted) = (tensor.shape().to_vec(), SHOWN_ELEMENTS as u64);
    for extent in corner.iter_mut().rev() {
        (*extent, wanted) = ((*extent).min(wanted as i64), wanted.div_ceil((*extent).max(1) as u64));
    }
    let elements = tensor.as_strided(&corner, tensor.strides(), 0)?.to_scalars()?;
    let shown: Vec<String> = elements.iter().take(SHOWN_ELEMENTS).map(show).collect();
    let more = if tensor.geometry().numel() > SHOWN_ELEMENTS as i64 { ", ..." } else { "" };
    Ok(format!("{output} = [{}{more}]", shown.join(", ")))
}
