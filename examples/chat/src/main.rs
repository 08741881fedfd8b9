//! Chats with the model that `export.py` saved. No Python, PyTorch or LLVM is linked.
//!
//! Each line of the input is a turn of one conversation, and an empty line starts another.

use std::error::Error;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use primfuse_runtime::Device;
use primfuse_runtime::saved::{HostSlice, LoadedProgram, SavedProgram};
use tokenizers::Tokenizer;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const USAGE: &str = "usage: chat FOLDER [--temperature=T] [--seed=N] [--tokens=N] [--cuda] [--ids] [--time]";

/// The tokens of a conversation, and of one call, as they were exported.
const CONTEXT: usize = 2048;
const CHUNK: usize = 512;

const SYSTEM: &str = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face";
const END_OF_TURN: &str = "<|im_end|>";

struct Options {
    folder: PathBuf,
    device: Device,
    /// With 0, each token is the likeliest.
    temperature: f32,
    seed: i64,
    /// The longest answer.
    tokens: usize,
    prints_ids: bool,
    prints_times: bool,
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("chat: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<()> {
    let (start, options) = (Instant::now(), parse_options().ok_or(USAGE)?);
    let saved = SavedProgram::open(options.folder.join("model.pfx"))?;
    // SAFETY: the file holds machine code, and comes from our own export.
    let program = unsafe { saved.load(options.device) }?;
    let tokenizer = Tokenizer::from_file(options.folder.join("tokenizer.json"))?;
    if options.prints_times {
        eprintln!("load: {:.1} ms", start.elapsed().as_secs_f64() * 1e3);
    }
    let mut chat = Chat { program, options, length: 0, unread: Vec::new() };
    for line in io::stdin().lines() {
        match line?.trim() {
            "" => chat.restart()?,
            question => chat.answer(&tokenizer, question)?,
        }
    }
    Ok(())
}

fn parse_options() -> Option<Options> {
    let mut args = std::env::args().skip(1);
    let (folder, seed) =
        (args.next().filter(|folder| !folder.starts_with('-'))?.into(), RandomState::new().hash_one(0) as i64);
    let mut options = Options {
        folder,
        device: Device::Cpu,
        temperature: 0.0,
        seed,
        tokens: 256,
        prints_ids: false,
        prints_times: false,
    };
    for arg in args {
        match arg.split_once('=').unwrap_or((&arg, "")) {
            ("--temperature", value) => options.temperature = value.parse().ok()?,
            ("--seed", value) => options.seed = value.parse().ok()?,
            ("--tokens", value) => options.tokens = value.parse().ok().filter(|&tokens| tokens > 0)?,
            ("--cuda", "") => options.device = Device::Cuda(0),
            ("--ids", "") => options.prints_ids = true,
            ("--time", "") => options.prints_times = true,
            _ => return None,
        }
    }
    Some(options)
}

struct Chat {
    program: LoadedProgram,
    options: Options,
    /// The tokens in the program's cache.
    length: usize,
    /// The end of an answer that was cut short, which the program has drawn but not read.
    unread: Vec<i64>,
}

impl Chat {
    fn restart(&mut self) -> Result<()> {
        (self.length, self.unread) = (0, Vec::new());
        Ok(self.program.reset()?)
    }

    fn answer(&mut self, tokenizer: &Tokenizer, question: &str) -> Result<()> {
        let (start, before) = (Instant::now(), if self.length == 0 { SYSTEM } else { "" });
        let text = format!("{before}{END_OF_TURN}\n<|im_start|>user\n{question}{END_OF_TURN}\n<|im_start|>assistant\n");
        let mut prompt = std::mem::take(&mut self.unread);
        prompt.extend(tokenizer.encode(text, false)?.get_ids().iter().map(|&id| i64::from(id)));
        let (mut token, mut count) = (self.next_after(&prompt)?, 1);
        let (prefill, start) = (start.elapsed(), Instant::now());

        let (end, mut stream) = (tokenizer.token_to_id(END_OF_TURN).map(i64::from), tokenizer.decode_stream(true));
        while Some(token) != end {
            let piece = if self.options.prints_ids { Some(format!("{token} ")) } else { stream.step(token as u32)? };
            write!(io::stdout(), "{}", piece.unwrap_or_default())?;
            io::stdout().flush()?;
            if count == self.options.tokens {
                self.unread.push(token);
                break;
            }
            (token, count) = (self.next_after(&[token])?, count + 1);
        }
        writeln!(io::stdout())?;
        if self.options.prints_times {
            let [prefill, decoding] = [prefill, start.elapsed()].map(|time| time.as_secs_f64() * 1e3);
            eprintln!(
                "prefill: {} tokens, {prefill:.1} ms; decoding: {} tokens, {decoding:.1} ms",
                prompt.len(),
                count - 1
            );
        }
        Ok(())
    }

    /// Has the program read `tokens`, and returns the one that it draws next.
    fn next_after(&mut self, tokens: &[i64]) -> Result<i64> {
        if self.length + tokens.len() > CONTEXT {
            return Err(format!("the conversation is longer than {CONTEXT} tokens").into());
        }
        let mut drawn = 0;
        for chunk in tokens.chunks(CHUNK) {
            (self.length, self.options.seed) = (self.length + chunk.len(), self.options.seed.wrapping_add(1));
            let (shape, temperature, seed) = ([chunk.len() as i64], [self.options.temperature], [self.options.seed]);
            let inputs =
                [HostSlice::new(&shape, chunk)?, HostSlice::new(&[], &temperature)?, HostSlice::new(&[], &seed)?];
            drawn = self.program.run(&inputs)?[0].to_vec()?[0];
        }
        Ok(drawn)
    }
}
