//! Embeds sentences with the model that `export.py` saved. No Python, PyTorch or LLVM is linked.
//!
//! Each line of the input is a sentence, and an empty line ends a batch. Each line of the output is an embedding.

use std::error::Error;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use primfuse_runtime::Device;
use primfuse_runtime::saved::{HostSlice, LoadedProgram, SavedProgram};
use tokenizers::{Encoding, Tokenizer};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const USAGE: &str = "usage: embed FOLDER [--cuda] [--time] < SENTENCES";

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("embed: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let (folder, flags) = args.split_first().ok_or(USAGE)?;
    if folder.starts_with('-') || flags.iter().any(|flag| flag != "--cuda" && flag != "--time") {
        return Err(USAGE.into());
    }
    let has = |flag: &str| flags.iter().any(|own| own == flag);

    let saved = SavedProgram::open(Path::new(folder).join("model.pfx"))?;
    // SAFETY: the file holds machine code, and comes from our own export.
    let program = unsafe { saved.load(if has("--cuda") { Device::Cuda(0) } else { Device::Cpu }) }?;
    let tokenizer = Tokenizer::from_file(Path::new(folder).join("tokenizer.json"))?;

    let mut lines = io::stdin().lines().peekable();
    while lines.peek().is_some() {
        let sentences = lines.by_ref().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        let sentences = sentences.collect::<io::Result<Vec<_>>>()?;
        if sentences.is_empty() {
            continue;
        }
        let batch = Batch::new(&tokenizer, sentences)?;
        let embeddings = batch.embed(&program)?;
        for embedding in embeddings.chunks(embeddings.len() / batch.shape[0] as usize) {
            writeln!(io::stdout(), "{embedding:?}")?;
        }
        if has("--time") {
            eprintln!("{:?}: {:.3} ms", batch.shape, median_time(|| batch.embed(&program))?.as_secs_f64() * 1e3);
        }
    }
    Ok(())
}

/// The model's inputs: tokens padded to one length, and which of them are real.
struct Batch {
    shape: [i64; 2],
    ids: Vec<i64>,
    mask: Vec<i64>,
}

impl Batch {
    fn new(tokenizer: &Tokenizer, sentences: Vec<String>) -> Result<Self> {
        let encodings = tokenizer.encode_batch_fast(sentences, true)?;
        let joined = |field: fn(&Encoding) -> &[u32]| encodings.iter().flat_map(field).map(|&n| n.into()).collect();
        let shape = [encodings.len() as i64, encodings[0].len() as i64];
        Ok(Self { shape, ids: joined(Encoding::get_ids), mask: joined(Encoding::get_attention_mask) })
    }

    /// One row of numbers for each sentence.
    fn embed(&self, program: &LoadedProgram) -> Result<Vec<f32>> {
        let inputs = [HostSlice::new(&self.shape, &self.ids)?, HostSlice::new(&self.shape, &self.mask)?];
        Ok(program.run(&inputs)?[0].to_vec()?)
    }
}

/// Over at least a second, and at least five calls.
fn median_time<T>(call: impl Fn() -> Result<T>) -> Result<Duration> {
    let mut times = Vec::new();
    while times.len() < 5 || times.iter().sum::<Duration>() < Duration::from_secs(1) {
        let start = Instant::now();
        call()?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 2])
}
