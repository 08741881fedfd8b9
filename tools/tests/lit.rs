//! Runs the suite in `tests/lit` with LLVM's `lit`, on the tools that cargo has just built.

use std::path::Path;
use std::process::Command;

#[test]
fn lit() {
    let llvm = Path::new(env!("MLIR_SYS_220_PREFIX")).join("bin");
    let tools = Path::new(env!("CARGO_BIN_EXE_primfuse-opt")).parent().unwrap();
    let status = Command::new(llvm.join("lit"))
        .args(["--succinct", "--verbose", "--no-progress-bar", "--show-unsupported"])
        .arg(format!("--param=tools={}", tools.display()))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/lit"))
        .status();
    assert!(status.expect("cannot start `lit`, which comes with LLVM's tools").success());
}
