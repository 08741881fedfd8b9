//! A line on the terminal while a long compilation runs.

use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use crate::fork::delaying_forks;

const QUIET_PERIOD: Duration = Duration::from_secs(2);
const CLEAR_LINE: &str = "\r\x1b[K";

pub(super) struct Progress {
    start: Instant,
    total: usize,
    done: usize,
    shown: bool,
}

impl Progress {
    pub fn new(total: usize) -> Self {
        Self { start: Instant::now(), total, done: 0, shown: false }
    }

    pub fn advance(&mut self) {
        self.done += 1;
        if self.start.elapsed() > QUIET_PERIOD && stderr().is_terminal() {
            self.shown = true;
            show(format_args!("primfuse: compiled {} of {} kernels", self.done, self.total));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.shown {
            show("");
        }
    }
}

fn show(line: impl Display) {
    let _ = delaying_forks(|| write!(stderr().lock(), "{CLEAR_LINE}{line}"));
}
