//! Mistakes that a compiler could make, planted between its passes. The search must find and shrink each.

use primfuse::ir::{Block, DType, FunctionKind, KernelOp, Module, Op, OpKind, ScalarOp, Type};
use primfuse::passes::{Pass, simplify};
use primfuse_random_programs::Program;

use crate::check::{Stage, Subject, Tamper};

const INDEX: Type = Type::Vector(DType::I32, 1);

/// Checks that the first failure shrinks to a few ops, and is reported as one of `symptoms`.
#[track_caller]
fn check(stage: Stage, tamper: Tamper, symptoms: &[&str]) {
    let subject = Subject(stage, tamper);
    let found = (0..500).map(Program::random).find(|program| subject.check(program).is_err());
    let test = subject.report(found.expect("no program exposes the fault"));
    assert!(symptoms.iter().any(|symptom| test.contains(symptom)), "{test}");
    assert!(test.contains("// RUN: primfuse-run") && test.matches("aten.").count() <= 3, "{test}");
    primfuse::parse(&test, "shrunk.mlir").unwrap();
}

fn in_kernels(module: &mut Module, change: fn(&mut Block, &[Type])) {
    fn visit(block: &mut Block, types: &[Type], change: fn(&mut Block, &[Type])) {
        change(block, types);
        block.ops.iter_mut().flat_map(|op| &mut op.regions).for_each(|region| visit(region, types, change));
    }
    let kernels = module.functions.iter_mut().filter(|function| matches!(function.kind, FunctionKind::Kernel { .. }));
    kernels.for_each(|kernel| visit(&mut kernel.body, &kernel.types, change));
}

#[test]
fn a_mask_that_is_off_by_one() {
    fn narrow_masks(block: &mut Block, types: &[Type]) {
        let is_mask = |op: &&mut Op| op.kind == ScalarOp::Le.into() && types[op.operands[0].index()] == INDEX;
        block.ops.iter_mut().filter(is_mask).for_each(|op| op.kind = ScalarOp::Lt.into());
    }
    check(Stage::Simulator, |_, module| in_kernels(module, narrow_masks), &["at element", "unwritten"]);
}

#[test]
fn a_missing_barrier() {
    fn drop_barriers(block: &mut Block, _: &[Type]) {
        block.ops.retain(|op| !matches!(op.kind, OpKind::Kernel(KernelOp::Barrier { .. })));
    }
    check(Stage::Simulator, |_, module| in_kernels(module, drop_barriers), &["races"]);
}

/// The rules of `fast_math` are unsound by design.
#[test]
fn an_unsound_rule() {
    fn use_fast_math(pass: Pass, module: &mut Module) {
        assert_eq!(pass, Pass::Simplify);
        *module = simplify(module.main().unwrap(), true).unwrap().into();
    }
    check(Stage::Simplified, use_fast_math, &["at element"]);
}
