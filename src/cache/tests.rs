use primfuse_dialects::{Device, GpuTarget, Target};

use super::*;

const LOAD: &str = "%i = kernel.thread_id() : i32\n%v = kernel.load(%x, %i, align = 1) : bool";

/// A kernel that starts on line `line` of `file`, and has `last` three lines below.
fn kernel_at(file: &str, line: usize, last: &str) -> PlacedEntry {
    let header = "kernel @k(%x: ptr<bool>, %y: ptr<bool>) grid(blocks = 1, threads = 32, cluster = 1)";
    let text = format!("{}{header} {{\n{LOAD}\n{last}\n}}", "\n".repeat(line - 1));
    let entry =
        Entry { name: "k".into(), bodies: primfuse_dialects::parse(&text, file).unwrap().functions, table: None };
    PlacedEntry { entry, target: Target::Gpu(GpuTarget::typical(90)), device: Device::Cuda(0) }
}

/// Checks that the cache gives what compiling would, and returns how many kernels it compiled for that.
#[track_caller]
fn compiled_for(placed: &PlacedEntry) -> u64 {
    let before = crate::stats().kernels_compiled;
    let cached = String::from_utf8(code(&[placed]).unwrap().remove(0).bytes).unwrap();
    assert!(cached.contains(placed.entry.bodies[0].location.file.as_deref().unwrap()));
    pretty_assertions::assert_eq!(cached, emit(&placed.entry, &placed.target, Format::Ptx).unwrap());
    crate::stats().kernels_compiled - before
}

#[test]
fn code_from_the_disk_has_the_lines_of_the_script_as_it_is_now() {
    let folder = tempfile::tempdir().unwrap();
    // SAFETY: no other test of this binary reads the environment outside Rust's lock.
    unsafe { std::env::set_var("PRIMFUSE_CACHE_DIR", folder.path()) };

    let store = "kernel.store(%y, %i, %v, align = 1)";
    assert_eq!(compiled_for(&kernel_at("first.py", 1, store)), 1);
    assert_eq!(compiled_for(&kernel_at("moved.py", 40, store)), 0);

    // An assertion's line is part of the code.
    let check = "kernel.assert(%v, fault = index)";
    let [first, moved] = [kernel_at("first.py", 1, check), kernel_at("first.py", 40, check)];
    assert_eq!([&first, &moved, &first].map(compiled_for), [1, 1, 0]);
    assert_eq!(key(&first), key(&moved));
}
