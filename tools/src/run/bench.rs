//! `--bench`: timing calls.

use std::time::{Duration, Instant};

use primfuse::runtime::Argument;

use super::machine::Runner;
use crate::Result;
use crate::failure::print;

/// Long enough that waiting for a GPU at the end of a batch hardly counts.
const BATCH_TIME: Duration = Duration::from_millis(20);
const BATCHES: usize = 15;

/// Prints the median time of a call, and the bandwidth that moving its inputs and outputs once amounts to.
pub(super) fn report(runner: &Runner, inputs: &[Argument], outputs: &[Argument]) -> Result<()> {
    let batch = |calls: u32| -> Result<Duration> {
        let start = Instant::now();
        (0..calls).try_for_each(|_| runner.start(inputs).map(drop))?;
        runner.wait().map(|()| start.elapsed())
    };
    let mut calls = 1;
    while batch(calls)? < BATCH_TIME {
        calls *= 2;
    }
    let mut times = (0..BATCHES).map(|_| batch(calls)).collect::<Result<Vec<_>>>()?;
    times.sort();
    let seconds = times[BATCHES / 2].as_secs_f64() / f64::from(calls);
    let geometries = inputs.iter().chain(outputs).filter_map(|argument| Some(argument.tensor().ok()?.geometry()));
    let bytes: i64 = geometries.map(|tensor| tensor.numel().min(tensor.span()) * tensor.dtype.size() as i64).sum();
    if let Some(launches) = runner.launches(inputs)? {
        print(format_args!("launches: {launches}\n"))?;
    }
    print(format_args!("call: {:.2} us, {:.1} GB/s\n", seconds * 1e6, bytes as f64 / seconds / 1e9))
}
