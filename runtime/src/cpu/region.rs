//! One parallel region over the blocks of all of a launch's members.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use primfuse_dialects::{Fault, Location};

use super::NativeCode;
use super::shares::Shares;
use crate::{Error, Host, Result};

/// A few blocks, or members of one block each, are not worth waking threads for until they touch this many elements.
const MIN_PARALLEL_ELEMENTS: i64 = 1 << 14;
const MAX_SERIAL_BLOCKS: i64 = 4;

/// One member of a launch.
pub(crate) struct Job<'a> {
    pub code: &'a NativeCode,
    /// The position of its arguments among the launch's words.
    pub words: Range<usize>,
    /// Its blocks, among those of the whole launch. Not empty, and next after the previous job's.
    pub blocks: Range<i64>,
}

/// Runs every block of `jobs`, and reports a fault that any of them found.
///
/// # Safety
///
/// Each job's words must be valid arguments for its code and number of blocks.
pub(crate) unsafe fn run_jobs(host: &mut impl Host, jobs: &[Job], words: &[u64], elements: i64) -> Result<()> {
    // SAFETY: the caller's promise is the same.
    let faults = unsafe { share_out(host, jobs, words, elements) };
    let found = Fault::ALL.iter().find(|fault| faults & fault.bit() != 0);
    found.map_or(Ok(()), |&fault| Err(Error::Fault(Location::default(), fault)))
}

/// As [`run_jobs`], but returns the union of the faults' bits.
unsafe fn share_out(host: &mut impl Host, jobs: &[Job], words: &[u64], elements: i64) -> u32 {
    let total = jobs.last().map_or(0, |job| job.blocks.end);
    let run = |claim: Range<i64>| {
        let first = jobs.partition_point(|job| job.blocks.end <= claim.start);
        jobs[first..].iter().take_while(|job| job.blocks.start < claim.end).fold(0, |faults, job| {
            let own = |block: i64| block.clamp(job.blocks.start, job.blocks.end) - job.blocks.start;
            // SAFETY: the caller vouches for the words, and each block is claimed once.
            faults | unsafe { job.code.run(&words[job.words.clone()], own(claim.start), own(claim.end)) }
        })
    };
    let is_small =
        total == 1 || (total <= MAX_SERIAL_BLOCKS.max(jobs.len() as i64) && elements < MIN_PARALLEL_ELEMENTS);
    let workers = if is_small { 1 } else { (host.threads() as i64).min(total) };
    if workers <= 1 {
        return run(0..total);
    }
    let (shares, faults) = (Shares::new(total, workers), AtomicU32::new(0));
    host.parallel(workers as usize, &|| {
        faults.fetch_or(shares.claims().fold(0, |faults, claim| faults | run(claim)), Ordering::Relaxed);
    });
    faults.into_inner()
}
