//! The source lines of generated code.

use pretty_assertions::assert_eq;
use primfuse_codegen::{Format, compile, compile_numbered, emit, resolve_lines};
use primfuse_dialects::{Entry, Location};

use crate::harness::{checked_ptx, gpu, parse};

fn at(file: &str, line: u32) -> Location {
    Location { file: Some(file.into()), line, ..Location::default() }
}

/// A kernel at `function`, whose load, square root and store have these locations.
fn square_root(function: Location, locations: [Location; 3]) -> Entry {
    let mut entry = parse(
        "kernel @k(%x: ptr<f32>, %y: ptr<f32>) grid(blocks = 1, threads = 32, cluster = 1) {
          %i = kernel.thread_id() : i32
          %v = kernel.load(%x, %i, align = 4) : f32
          %w = prims.sqrt(%v) : f32
          kernel.store(%y, %i, %w, align = 4)
        }",
    );
    let kernel = &mut entry.bodies[0];
    kernel.location = function;
    let locations = [Location::default()].into_iter().chain(locations);
    kernel.body.ops.iter_mut().zip(locations).for_each(|(op, location)| op.location = location);
    entry
}

/// The `file:line` in force at the load, the square root and the store.
fn lines(ptx: &str) -> [String; 3] {
    ["ld.global", "sqrt.rn", "st.global"].map(|instruction| {
        let (_, directive) = ptx.split_once(instruction).unwrap().0.rsplit_once(".loc").unwrap();
        let words: Vec<&str> = directive.split_whitespace().collect();
        let (_, name) = ptx.split_once(&format!(".file\t{} \"", words[0])).unwrap();
        format!("{}:{}", name.split_once('"').unwrap().0, words[1])
    })
}

#[test]
fn numbered_code_serves_any_spread_of_ops_over_lines() {
    let together = square_root(at("a.py", 1), [at("a.py", 2), at("a.py", 2), at("a.py", 2)]);
    let apart = square_root(at("b.py", 10), [at("b.py", 11), at("layers.py", 70), at("b.py", 13)]);
    let numbered = compile_numbered(&together, &gpu(90)).unwrap();
    assert_eq!(numbered, compile_numbered(&apart, &gpu(90)).unwrap());
    let ptx = String::from_utf8(resolve_lines(numbered, &apart, &gpu(90))).unwrap();
    assert_eq!(lines(&ptx), ["b.py:11", "layers.py:70", "b.py:13"]);
    assert_eq!(ptx, checked_ptx(&apart, 90));
    assert_eq!(ptx.as_bytes(), compile(&apart, &gpu(90)).unwrap());
}

#[test]
fn ops_on_one_line_share_a_directive() {
    let ptx = checked_ptx(&square_root(at("a.py", 2), [at("a.py", 2), at("a.py", 2), at("a.py", 2)]), 90);
    assert_eq!(ptx.matches(".loc").count(), 1, "{ptx}");
}

#[test]
fn an_op_with_no_file_takes_the_location_of_its_function() {
    let node = Location { node: Some("sqrt_1".into()), ..Location::default() };
    let locations = [at("a.py", 2), node, Location::default()];
    assert_eq!(lines(&checked_ptx(&square_root(at("a.py", 1), locations), 90)), ["a.py:2", "a.py:1", "a.py:1"]);
}

#[test]
fn a_kernel_from_nowhere_has_no_directives() {
    let ptx = checked_ptx(&square_root(Location::default(), Default::default()), 90);
    assert!([".loc", ".file", "debug"].iter().all(|word| !ptx.contains(word)), "{ptx}");
}

#[test]
fn mlir_names_the_fx_node() {
    let node = Location { node: Some("sqrt_1".into()), ..at("a.py", 3) };
    let entry = square_root(at("a.py", 1), [at("a.py", 2), node, at("a.py", 4)]);
    let mlir = emit(&entry, &gpu(90), Format::Mlir).unwrap();
    let line = mlir.lines().find(|line| line.contains("math.sqrt")).unwrap();
    assert!(line.ends_with(r#"loc("sqrt_1"("a.py":3:0))"#), "{line}");
}

#[test]
fn a_path_that_would_crash_the_assembler_is_left_out() {
    let ptx = checked_ptx(&square_root(at("", 1), [at("folder/", 2), at(&"/é".repeat(3000), 3), at("a.py", 4)]), 90);
    assert_eq!(ptx.matches(".file").count(), 1, "{ptx}");
}

#[test]
fn any_file_name_assembles() {
    let entry = square_root(at("<stdin>", 1), [at("my \"best\".py", 2), at("a\\b\n\0\\", 3), at("/modèle//*.py", 4)]);
    assert_eq!(lines(&checked_ptx(&entry, 90)), ["my %22best%22.py:2", "a%5Cb%0A%00%5C:3", "/mod%C3%A8le//*.py:4"]);
}
