//! A line on the terminal while a long compilation runs.

use std::io::{IsTerminal, Write, stderr};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

const QUIET_PERIOD: Duration = Duration::from_secs(2);
const CLEAR_LINE: &str = "\r\x1b[K";

pub(super) struct Progress {
    start: Instant,
    total: usize,
    done: AtomicUsize,
    shown: AtomicBool,
}

impl Progress {
    pub fn new(total: usize) -> Self {
        Self { start: Instant::now(), total, done: AtomicUsize::new(0), shown: AtomicBool::new(false) }
    }

    pub fn advance(&self) {
        let done = self.done.fetch_add(1, Ordering::Relaxed) + 1;
        if self.start.elapsed() > QUIET_PERIOD && stderr().is_terminal() {
            self.shown.store(true, Ordering::Relaxed);
            let _ = write!(stderr().lock(), "{CLEAR_LINE}primfuse: compiled {done} of {} kernels", self.total);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if *self.shown.get_mut() {
            let _ = write!(stderr(), "{CLEAR_LINE}");
        }
    }
}
