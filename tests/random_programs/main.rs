//! Searches for miscompilations: seeded random programs must give the prims interpreter's results after
//! simplification, as CPU code, and in the GPU simulator.
//!
//! `PRIMFUSE_SEEDS=1000..5000 cargo test --test random_programs` searches other seeds.

mod check;
mod generate;
mod program;

use check::{Stage, check};

const DEFAULT_SEEDS: std::ops::Range<u64> = 0..100;

fn search(stage: Stage) {
    let seeds = std::env::var("PRIMFUSE_SEEDS").map_or(DEFAULT_SEEDS, |range| {
        let (start, end) = range.split_once("..").expect("PRIMFUSE_SEEDS is START..END");
        start.parse().unwrap()..end.parse().unwrap()
    });
    let mut failed = Vec::new();
    for seed in seeds {
        let program = generate::program(seed);
        match check(&program, stage) {
            Ok(0) => println!("// seed {seed}: the interpreter cannot run this\n{program}"),
            Ok(_) => continue,
            Err(_) => {
                let smallest = program.shrink(|candidate| check(candidate, stage).is_err());
                println!("// seed {seed}, {stage:?}: {}\n{smallest}", check(&smallest, stage).unwrap_err());
            }
        }
        failed.push(seed);
    }
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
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
fn a_planted_fault_is_found_and_shrunk() {
    let fails = |program: &program::Program| check(program, Stage::Sabotaged).is_err();
    let found = DEFAULT_SEEDS.map(generate::program).find(|program| program.lines.len() > 5 && fails(program));
    let smallest = found.expect("no program exposes the fault").shrink(fails);
    assert!(smallest.lines.len() <= 3, "{smallest}");
}
