//! No pass follows the depth of a graph, on the stack or in the size of what it makes.

use primfuse_dialects::{FunctionKind, GpuTarget, Target, Targets, parse};
use primfuse_passes::{Pass, PassManager, plan};

/// Enough for the bounded recursion of an unoptimised build, and too little for a frame an op.
const STACK_BYTES: usize = 1 << 20;

/// Compiles a chain of `length` ops that cycles through `calls`, in which `$` is the value before.
#[track_caller]
fn check(length: usize, calls: &[&str]) {
    check_from("(%0: tensor<30x77xf32>)", length, calls);
}

/// As [`check`], for a function with this `signature`. In `calls`, `#` is the value before `$`.
#[track_caller]
fn check_from(signature: &str, length: usize, calls: &[&str]) {
    let line = |(at, call): (usize, &&str)| {
        let call = call.replace('$', &format!("%{at}")).replace('#', &format!("%{}", at.saturating_sub(1)));
        format!("%{} = aten.{call}\n", at + 1)
    };
    let body: String = calls.iter().cycle().take(length).enumerate().map(line).collect();
    let text = format!("func @chain{signature} {{\n{body}return %{length}\n}}");
    let largest_kernel = move || {
        let mut manager = PassManager::new(Targets::all(Target::Gpu(GpuTarget::typical(90))));
        let mut module = parse(&text, "chain.mlir").unwrap();
        for &pass in Pass::ALL {
            module = manager.run(pass, &module).unwrap();
        }
        plan(&module, &manager.targets).unwrap();
        let kernels = module.functions.iter().filter(|function| function.kind != FunctionKind::Program);
        kernels.map(|kernel| kernel.types.len()).max().expect("the chain makes a kernel")
    };
    let values = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(largest_kernel).unwrap().join().unwrap();
    assert!(values < 5000, "a kernel has {values} values");
}

#[test]
fn pointwise_ops() {
    check(20_000, &["sin($)", "mul($, $)", "add($, 1)"]);
}

#[test]
fn updates_in_place() {
    check(6000, &["t($)", "sin_($)"]);
}

#[test]
fn reductions() {
    check(2000, &["softmax($, 1)", "cumsum($, 0)"]);
}

/// Each reshape of a transpose uses its index twice, so composing them all would double it every time.
#[test]
fn views_whose_indices_do_not_simplify() {
    check(600, &["t($)", "reshape($, [30, 77])"]);
}

#[test]
fn shifts_that_read_a_value_twice() {
    check(600, &["roll($, [1], [1])", "sin($)"]);
}

#[test]
fn gathers_of_a_value_by_itself() {
    check_from("(%0: tensor<77xi64>)", 600, &["index($, [$])"]);
}

#[test]
fn parts_that_share_their_work() {
    check(600, &["neg($)", "cat([$, #], 1)", "slice($, 1, 0, none, 2)"]);
}

#[test]
fn lengths_whose_formulas_double() {
    let calls = ["slice($, 0, 0, none, 2)", "slice(#, 0, 1, none, 2)", "cat([#, $])"];
    check_from("[n = 77](%0: tensor<(n)xf32>)", 600, &calls);
}
