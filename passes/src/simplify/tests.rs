//! Each rule by itself against the interpreter, so a new rule is covered without a new test. What the rules add up
//! to is tested in `tests/lit/simplify`.

use std::collections::BTreeMap;

use primfuse_dialects::{
    Builder, DType, Device, Expr, Fault, Function, FunctionKind, Module, Prim, Scalar, ScalarOp, TensorType, Val,
};
use primfuse_runtime::{Argument, Geometry, Tensor, interpret, run_library_op};

use super::pattern::Pattern;
use super::rules::{self, Accuracy, Form, RuleSet};
use super::{simplify, simplify_with};

/// Edge values, or for a rule that is only algebraic, ordinary ones.
fn values(dtype: DType, accuracy: Accuracy) -> Vec<Scalar> {
    let floats = [0.0, 1e-45, 3e-39, 0.3, 1.0, 4.0, 1e13, 3e38, f64::INFINITY];
    let values: Vec<Scalar> = match dtype.int_range() {
        _ if accuracy == Accuracy::Algebraic => [1, 2, 3, 7].map(Scalar::Int).into(),
        Some((lowest, highest)) => [0, 1, -1, 2, -3, 100, 259, lowest as i64, highest as i64].map(Scalar::Int).into(),
        None => floats.into_iter().flat_map(|x| [x, -x]).chain([f64::NAN]).map(Scalar::Float).collect(),
    };
    values.into_iter().map(|value| value.cast(dtype)).collect()
}

fn tensor(dtype: DType, shape: &[i64]) -> TensorType {
    TensorType::new(dtype, shape.iter().map(|&extent| Expr::from(extent)).collect::<Vec<_>>(), Device::Cpu)
}

fn builder() -> Builder {
    Builder::new(&Function::new("main", FunctionKind::Program))
}

fn text(program: &Function) -> String {
    Module::from(program.clone()).to_string()
}

/// The elements of the results, with each parameter counting through its values like a digit of a number.
fn evaluate(program: &Function, accuracy: Accuracy) -> Vec<(Scalar, DType)> {
    let mut period = 1;
    let input = |&param| {
        let ty = program.ty(param).as_tensor().unwrap();
        let (values, shape) = (values(ty.dtype, accuracy), Vec::from_iter(ty.shape.iter().filter_map(Expr::as_const)));
        let tensor = Tensor::empty(&Geometry::contiguous(ty.dtype, Device::Cpu, &shape)).unwrap();
        let length = shape.iter().product::<i64>() as usize;
        tensor.write_scalars((0..length).map(|at| values[at / period % values.len()])).unwrap();
        period *= values.len();
        Argument::Tensor(tensor)
    };
    let inputs: Vec<Argument> = program.body.params.iter().map(input).collect();
    let elements = |result| {
        let Argument::Tensor(tensor) = result else { panic!("a result is not a tensor") };
        tensor.to_scalars().unwrap().into_iter().map(move |element| (element, tensor.dtype()))
    };
    interpret(program, &inputs, &mut run_library_op).unwrap().into_iter().flat_map(elements).collect()
}

/// Checks that `rules` keep the results of `program`, and says whether they changed it.
fn check(program: &Function, rules: &RuleSet, accuracy: Accuracy) -> bool {
    let simplified = simplify_with(program, rules).unwrap();
    let (before, after) = (text(program), text(&simplified));
    if before == after {
        return false;
    }
    let (expected, actual) = (evaluate(program, accuracy), evaluate(&simplified, accuracy));
    assert_eq!(expected.len(), actual.len());
    for (at, ((expected, dtype), (actual, _))) in expected.into_iter().zip(actual).enumerate() {
        let is_near = match accuracy {
            Accuracy::Exact => false,
            Accuracy::Rounded => actual.to_bits(dtype).abs_diff(expected.to_bits(dtype)) <= 2,
            Accuracy::Algebraic => (actual.as_f64() - expected.as_f64()).abs() <= 1e-6 * expected.as_f64().abs(),
        };
        assert!(actual == expected || is_near, "element {at} was {expected} in\n{before}and is {actual} in\n{after}");
    }
    true
}

/// Builds a pattern on every combination of its tensors' values.
struct Instance<'b, 'c> {
    builder: &'b Builder,
    ty: TensorType,
    constants: &'c [Scalar],
    variables: BTreeMap<&'static str, Val<'b>>,
}

impl<'b> Instance<'b, '_> {
    fn build(&mut self, pattern: &Pattern, dtype: DType) -> Val<'b> {
        let (builder, ty) = (self.builder, TensorType { dtype, ..self.ty.clone() });
        match *pattern {
            Pattern::Number(value) => builder.constant(value, ty),
            Pattern::Variable(name) => {
                let constant = self.constants[self.variables.len() % self.constants.len()];
                let new = || {
                    if name.starts_with('#') {
                        builder.constant(constant, ty)
                    } else {
                        builder.param("", ty.contiguous())
                    }
                };
                *self.variables.entry(name).or_insert_with(new)
            }
            Pattern::Op(op, ref patterns) => {
                let dtype_at = |position| if op == ScalarOp::Select && position == 0 { DType::Bool } else { dtype };
                let operands = patterns.iter().enumerate().map(|(at, pattern)| self.build(pattern, dtype_at(at)));
                builder.map(op, &operands.collect::<Vec<_>>())
            }
        }
    }
}

fn instances(pattern: &Pattern, dtype: DType, accuracy: Accuracy) -> Vec<Function> {
    let values = values(dtype, accuracy);
    let names = format!("{pattern:?}");
    let tensors = ["?x", "?y", "?z", "?if"].iter().filter(|name| names.contains(**name)).count();
    let length = values.len().pow(tensors.min(3) as u32) * if tensors > 3 { 9 } else { 1 };
    let instance = |constants: &[Scalar]| {
        let (builder, ty) = (builder(), tensor(dtype, &[length as i64]));
        let result = Instance { builder: &builder, ty, constants, variables: BTreeMap::new() }.build(pattern, dtype);
        builder.finish(&[result]).ok()
    };
    values.windows(2).take(if names.contains('#') { values.len() } else { 1 }).filter_map(instance).collect()
}

/// A short chain of views, conversions and arithmetic, drawn by `seed`.
fn random_program(seed: u64) -> Function {
    let mut state = seed;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % bound
    };
    let builder = builder();
    let first = DType::GENERAL[below(DType::GENERAL.len())];
    let mut x = builder.param("", tensor(first, [&[19][..], &[2, 3], &[4, 1, 5]][below(3)]).contiguous());
    let mut kind = 0;
    for _ in 0..6 {
        let (shape, dim, dtype) = (x.shape(), below(x.rank()), DType::GENERAL[below(DType::GENERAL.len())]);
        let extent = shape[dim].as_const().unwrap() as usize;
        let widened = |extent: i64| [&shape[..dim], &[extent.into()], &shape[dim..]].concat();
        let unchanged = |prim: Prim| builder.op(prim, &[x], x.ty().mapped(x.dtype()));
        kind = if below(4) == 0 { kind } else { below(15) };
        x = match kind {
            0 => x.broadcast(&widened(2), &Vec::from_iter((0..shape.len()).map(|own| own + usize::from(own >= dim)))),
            1 => x.reshape(&widened(1)).expand(&widened(3)),
            2 => x.reshape(&[Expr::product(&shape)]),
            3 => x.permute(&Vec::from_iter((dim..shape.len()).chain(0..dim))),
            4 => x.slice(dim, below(extent.div_ceil(2)) as i64, extent.div_ceil(2) as i64, 1),
            5 => x.slice(dim, extent as i64 - 1, extent.div_ceil(2) as i64, -2),
            6 => builder.cat(&[x, x.constant(1)], dim).slice(dim, below(extent + 1) as i64, extent as i64, 1),
            7 => unchanged([Prim::Reshape, Prim::Cat { dim }][below(2)].clone()),
            8 => builder.op(ScalarOp::Convert, &[x], x.ty().mapped(dtype)),
            9 => x.to(DType::F64).reshape(&widened(1)).to(x.dtype()),
            10 => x.to(DType::F32).bitcast(DType::I32).bitcast(DType::F32),
            11 => {
                let wide = x.dtype().computed_as();
                x.to(wide).max(x.constant(2).to(wide)).to(x.dtype()).to(wide)
            }
            12 => x.check(x.constant(true).to(DType::Bool).constant(true), Fault::Domain),
            13 => {
                let position = builder.iota(&shape, dim, Device::Cpu) * (below(4) as i64 - 1) + (below(5) as i64 - 2);
                let position =
                    [position, position.abs(), position / 2, position % 3, position.max(0), -position][below(6)];
                position.lt(0).select(x.constant(1), x)
            }
            _ => {
                let size = builder.op(Prim::Size { value: 3.into() }, &[], tensor(DType::I64, &[]));
                x.to(DType::I64) - size.expand(&shape) * builder.constant(2, tensor(DType::I64, &[]))
            }
        };
    }
    builder.finish(&[x]).unwrap()
}

#[test]
fn each_rule_pays_off_somewhere_and_keeps_results_everywhere() {
    let random: Vec<Function> = (0..1000).map(random_program).collect();
    for rule in rules::all() {
        let programs = match &rule.form {
            Form::Patterns { from, .. } => &DType::ALL
                .iter()
                .filter(|dtype| !dtype.is_complex())
                .flat_map(|&dtype| instances(from, dtype, rule.accuracy))
                .collect(),
            Form::Function(_) => &random,
        };
        // A pattern leaves arithmetic on its constants to folding, which finds none in the pattern's own instances.
        let folds = |other: &&rules::Rule| other.name == "fold" && matches!(rule.form, Form::Patterns { .. });
        let alone = RuleSet::new(rules::all().iter().filter(folds).chain([rule]));
        let changed = programs.iter().filter(|program| check(program, &alone, rule.accuracy)).count();
        assert!(changed > 0, "the rule `{}` changed nothing", rule.name);
    }
}

#[test]
fn the_rules_together_keep_results() {
    let exact = RuleSet::new(rules::all().iter().filter(|rule| rule.accuracy == Accuracy::Exact));
    let changed = (1000..2000).filter(|&seed| check(&random_program(seed), &exact, Accuracy::Exact)).count();
    assert!(changed > 500, "only {changed} programs changed");
}

#[test]
fn long_chains_collapse_and_shared_ones_stay_shared() {
    const LINKS: i64 = 5000;
    let builder = builder();
    let x = builder.param("x", tensor(DType::I64, &[2, 3, 4]).contiguous());
    let rotated = (0..3 * LINKS).fold(x, |x, _| x.permute(&[1, 2, 0]));
    let counted = (0..LINKS).fold(rotated, |x, _| x + 1);
    let row = builder.param("row", tensor(DType::I64, &[4]).contiguous()).expand(&x.shape());
    let squared = (0..LINKS).fold(row, |x, _| x * x);
    let simplified = simplify(&builder.finish(&[counted, squared]).unwrap(), false).unwrap();
    let on_whole = |op: &&primfuse_dialects::Op| simplified.ty(op.results[0]).as_tensor().unwrap().rank() == 3;
    let whole: Vec<_> = simplified.body.ops.iter().filter(on_whole).map(|op| op.kind.name()).collect();
    assert_eq!(whole, ["prims.constant", "prims.add", "prims.broadcast"]);
    assert_eq!(simplified.body.ops.len(), 3 + LINKS as usize);
}
