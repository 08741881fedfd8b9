//! The header is current, and programs in C and C++ build against it and run.

use std::env;
use std::path::Path;

use pretty_assertions::assert_eq;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_header_is_current() {
    let (root, mut header) = (Path::new(ROOT), Vec::new());
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(root.join("src/lib.rs"))
        .generate()
        .unwrap()
        .write(&mut header);
    if env::var_os("PRIMFUSE_BLESS").is_some() {
        std::fs::write(root.join("include/pfx.h"), &header).unwrap();
    }
    assert_eq!(std::fs::read_to_string(root.join("include/pfx.h")).unwrap(), String::from_utf8(header).unwrap());
}

/// The stored files have code for x86-64.
#[cfg(target_arch = "x86_64")]
mod running {
    use std::process::Command;

    use pretty_assertions::assert_eq;

    use super::*;

    /// What the program prints to each stream, and whether it succeeds.
    fn run(compiler: &str, source: &str, file: &str, args: &[&str]) -> (String, String, bool) {
        let (folder, test) = (tempfile::tempdir().unwrap(), env::current_exe().unwrap());
        let (program, libraries) = (folder.path().join("program"), test.parent().unwrap());
        let mut build = Command::new(compiler);
        build.current_dir(ROOT).args([source, "-Wall", "-Werror", "-Iinclude", "-lpfx", "-L"]).arg(libraries);
        assert!(build.arg("-o").arg(&program).status().unwrap().success());
        let mut command = Command::new(program);
        command.current_dir(Path::new(ROOT).join("../runtime/tests/data")).env("LD_LIBRARY_PATH", libraries);
        let output = command.arg(file).args(args).output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        (out, err, output.status.success())
    }

    #[test]
    fn the_example_runs_as_c_and_as_cpp() {
        for compiler in ["cc", "c++"] {
            let printed = run(compiler, "examples/rows.c", "version1.pfx", &["1", "2", "3", "6", "5", "4"]);
            assert_eq!(printed, ("14.5\n1.5\n28.5\n0\n".into(), String::new(), true));
        }
        let refusal = "rows: this is not a .pfx file\n".into();
        assert_eq!(run("cc", "examples/rows.c", "version1.mlir", &[]), (String::new(), refusal, false));
    }

    #[test]
    fn state_and_bad_arguments() {
        assert_eq!(run("cc", "tests/state.c", "version2-state.pfx", &[]), (String::new(), String::new(), true));
    }
}
