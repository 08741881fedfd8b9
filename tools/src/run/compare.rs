//! `--check`: comparing a run with the interpreter's.

use primfuse::ir::{DType, Function, Scalar, Type};
use primfuse::runtime::{Argument, Tensor};

use crate::{Failure, Result};

/// A call's inputs, as it left them, and its outputs.
type Run<'a> = (&'a [Argument], &'a [Argument]);

/// Fails at the first element that differs by more than rounding can explain, or returns the largest error.
pub(super) fn check(program: &Function, actual: Run, expected: Run) -> Result<f64> {
    let tolerance = program.types.iter().filter_map(Type::dtype).map(tolerance).fold(0.0, f64::max);
    let inputs = program.param_names.iter().map(|name| format!("input `{name}`"));
    let names = (0..expected.1.len()).map(|position| format!("output {position}")).chain(inputs);
    let pairs = actual.1.iter().chain(actual.0).zip(expected.1.iter().chain(expected.0));
    let mut largest = 0.0;
    for (name, pair) in names.zip(pairs) {
        let outcome = match pair {
            (Argument::Tensor(a), Argument::Tensor(b)) if (a.dtype(), a.shape()) == (b.dtype(), b.shape()) => {
                compare(a, b, tolerance)?
            }
            (Argument::Size(a), Argument::Size(b)) if a == b => Ok(0.0),
            (actual, expected) => Err(format!("is {actual}, but should be {expected}")),
        };
        largest = outcome.map_err(|problem| Failure::new(format!("check failed: {name} {problem}")))?.max(largest);
    }
    Ok(largest)
}

/// The relative error that values which pass through `dtype` may pick up.
fn tolerance(dtype: DType) -> f64 {
    match dtype.part() {
        // One step of each format, which a last bit before the rounding may decide.
        DType::F8E8M0FNU => 1.0,
        DType::F8E5M2 => 0.25,
        DType::F8E4M3FN => 0.125,
        DType::BF16 => 2e-2,
        DType::F16 => 2e-3,
        DType::F32 => 1e-4,
        DType::F64 => 1e-10,
        _ => 0.0,
    }
}

/// The largest error, or a description of the first that is too large.
fn compare(actual: &Tensor, expected: &Tensor, tolerance: f64) -> Result<Result<f64, String>> {
    let (actual, expected) = (actual.to_scalars()?, expected.to_scalars()?);
    // A small element may be the difference of large ones, so its error is measured against a typical one too.
    let mut magnitudes: Vec<f64> =
        expected.iter().map(|value| value.as_f64().abs()).filter(|value| value.is_finite()).collect();
    let middle = magnitudes.len() / 2;
    let typical =
        if magnitudes.is_empty() { 0.0 } else { *magnitudes.select_nth_unstable_by(middle, f64::total_cmp).1 };
    let mut largest = 0.0;
    for (position, (&actual, &expected)) in actual.iter().zip(&expected).enumerate() {
        let error = match (actual, expected) {
            _ if actual == expected => 0.0,
            (Scalar::Float(a), Scalar::Float(b)) if a.is_finite() && b.is_finite() => {
                (a - b).abs() / b.abs().max(typical).max(f32::MIN_POSITIVE.into())
            }
            _ => f64::INFINITY,
        };
        if error > tolerance {
            return Ok(Err(format!("has {actual} at element {position}, but should have {expected}")));
        }
        largest = error.max(largest);
    }
    Ok(Ok(largest))
}
