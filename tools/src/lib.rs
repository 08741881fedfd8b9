//! `primfuse-opt` and `primfuse-run`, as functions, so that the Python wheel can offer them without more binaries.

mod failure;
mod opt;
mod run;
mod source;

use std::ffi::OsString;

use clap::Parser;

use self::failure::{Failure, Result, note};

/// Runs `primfuse-opt`, and returns its exit status. The first argument is the program's name.
pub fn opt(args: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> i32 {
    main(args, opt::main)
}

/// Runs `primfuse-run`, and returns its exit status. The first argument is the program's name.
pub fn run(args: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> i32 {
    main(args, run::main)
}

fn main<A: Parser>(args: impl IntoIterator<Item = impl Into<OsString> + Clone>, tool: fn(&A) -> Result<()>) -> i32 {
    let args = match A::try_parse_from(args) {
        Ok(args) => args,
        Err(usage) => {
            let _ = usage.print();
            return usage.use_stderr().into();
        }
    };
    match primfuse::catch_panic(|| tool(&args)) {
        Ok(()) | Err(Failure::ClosedPipe) => return 0,
        Err(Failure::Reported) => {}
        Err(failure) => note(failure),
    }
    1
}
