//! Searches for miscompilations: seeded random programs must give the prims interpreter's results after
//! simplification, as CPU code of each vector width, and in the simulator of two GPUs.
//!
//! `PRIMFUSE_SEEDS=1000..5000 cargo test --test random_programs` searches other seeds.

mod check;
mod planted;

use std::ops::Range;

use pretty_assertions::assert_eq;
use primfuse::ir::{CpuTarget, DType, Device, GpuTarget, Module, Target, Targets, parse};
use primfuse::passes::{Pass, PassManager};
use primfuse_random_programs::Program;

use check::{Stage, Subject};

const DEFAULT_SEEDS: Range<u64> = 0..100;

fn seeds() -> Range<u64> {
    std::env::var("PRIMFUSE_SEEDS").map_or(DEFAULT_SEEDS, |range| {
        let (start, end) = range.split_once("..").expect("PRIMFUSE_SEEDS is START..END");
        start.parse().unwrap()..end.parse().unwrap()
    })
}

fn search(stage: Stage) {
    let subject = Subject(stage, |_, _| {});
    let failures = seeds().map(Program::random).filter(|program| subject.check(program).is_err());
    let count = failures.map(|program| println!("{}", subject.report(program))).count();
    assert_eq!(count, 0, "the failures are printed above, as lit tests");
}

#[test]
fn simplification_keeps_results() {
    search(Stage::Simplified);
}

#[test]
fn cpu_code_matches_the_interpreter() {
    search(Stage::Cpu);
}

#[test]
fn gpu_schedules_match_the_interpreter() {
    search(Stage::Simulator);
}

#[test]
fn every_stage_prints_as_text_that_prints_the_same_again() {
    let check = |module: &Module| {
        let text = module.to_string();
        assert_eq!(parse(&text, "printed").unwrap().to_string(), text);
    };
    for seed in seeds() {
        let (cpu, cuda) = (Target::Cpu(CpuTarget::host()), Target::Gpu(GpuTarget::typical(90)));
        let mut manager = PassManager::new(Targets { cpu, cuda });
        let program = Program::random(seed);
        // Eager pools integers only on the CPU.
        let is_for_cpu = seed % 2 == 0 || program.text(Device::Cpu).contains("max_pool2d");
        let mut module =
            parse(&program.text(if is_for_cpu { Device::Cpu } else { Device::Cuda(0) }), "random").unwrap();
        check(&module);
        for &pass in Pass::EACH {
            module = manager.run(pass, &module).unwrap();
            check(&module);
        }
    }
}

#[test]
fn a_hundred_seeds_reach_each_kind_of_op_shape_and_value() {
    let programs: Vec<Program> = (0..100).map(Program::random).collect();
    let text: String = programs.iter().map(|program| program.text(Device::Cpu)).collect();
    let ops = [
        "add(",
        "sum(",
        "softmax(",
        "linear(",
        "transpose(",
        "slice(",
        "cat(",
        "gather(",
        "scatter",
        "add_(",
        "copy_(",
    ];
    let types = ["<0x", "<1x", "x17x", "(n0)x", "strides [0", "strides [1, ", "offset 1"];
    let dtypes = DType::GENERAL.iter().map(|dtype| format!("x{dtype},"));
    for feature in ops.into_iter().chain(types).map(String::from).chain(dtypes) {
        assert!(text.contains(&feature), "no program has `{feature}`");
    }

    let inputs = programs.iter().flat_map(|program| program.inputs().unwrap());
    let elements: Vec<_> = inputs.filter_map(|input| input.tensor().ok()?.to_scalars().ok()).flatten().collect();
    let floats = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0].map(Into::into);
    for extreme in floats.into_iter().chain([i64::MIN.into(), i64::MAX.into()]) {
        assert!(elements.contains(&extreme), "no input holds {extreme}");
    }
}
