//! Judging one run of a program by another.

use std::error::Error;

use primfuse_dialects::{DType, Scalar};
use primfuse_runtime::{Argument, Tensor, interpret, run_library_op};
use rustc_hash::FxHashMap;

use crate::Program;
use crate::facts::{Accuracy, Facts};
use crate::generate::MAX_ELEMENTS;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

impl Program {
    /// Fails with the first difference that the numerics contract does not allow. A run is the program's results, and
    /// then its inputs as it left them, whose whole storages are compared.
    pub fn compare(&self, actual: &[Argument], expected: &[Argument]) -> Result<()> {
        let [actual, expected] = [actual, expected].map(tensors);
        let names: Vec<&String> = self.results.iter().chain(self.params.iter().map(|param| &param.name)).collect();
        if actual.len() != names.len() || expected.len() != names.len() {
            return Err(format!("a run has {} tensors, not {}", actual.len(), expected.len()).into());
        }
        let facts = Facts::of(self).ok_or("the program's result is undefined")?;
        let mut scales = Scales::default();
        for (position, name) in names.iter().enumerate() {
            let pair = [actual[position], expected[position]];
            if !have_one_geometry(pair) {
                return Err(format!("{name} is {:?}, not {:?}", pair[0], pair[1]).into());
            }
            let [owner, expected_owner] = [&actual, &expected].map(|run| names[first_in_storage(run, position)]);
            if owner != expected_owner {
                return Err(format!("{name} lies in the storage of {owner}, not of {expected_owner}").into());
            }
            let is_input = position >= self.results.len();
            let [found, wanted] = pair.map(|tensor| if is_input { tensor.whole_storage() } else { tensor.clone() });
            if found.to_bytes()? == wanted.to_bytes()? {
                continue;
            }
            let slack = match facts.accuracy(name) {
                Accuracy::Exact => None,
                Accuracy::AnyZero => Some(0.0),
                Accuracy::Rounded => {
                    if scales.is_empty() {
                        scales = self.scales(&facts)?;
                    }
                    scales.get(&facts.storage(name).id).map(|scale| scale.largest * scale.precision)
                }
            };
            compare_elements(&found, &wanted, slack).map_err(|difference| format!("{name} {difference}"))?;
        }
        Ok(())
    }

    /// For each storage, the scale of all that went into it.
    fn scales(&self, facts: &Facts) -> Result<Scales> {
        let params = self.params.iter().map(|param| (&param.name, &[][..]));
        let values: Vec<_> = params.chain(self.lines.iter().map(|line| (&line.name, &line.operands[..]))).collect();
        let everything = self.returning(values.iter().map(|&(name, _)| name.clone()).collect());
        let results = interpret(&everything.decomposed()?, &self.inputs()?, &mut run_library_op)?;
        let mut scales = Scales::default();
        for ((name, operands), tensor) in values.into_iter().zip(tensors(&results)) {
            let sources = operands.iter().chain([name]).filter_map(|source| scales.get(&facts.storage(source).id));
            let scale = sources.fold(Scale::of(tensor)?, Scale::max);
            scales.insert(facts.storage(name).id, scale);
        }
        Ok(scales)
    }
}

type Scales = FxHashMap<usize, Scale>;

/// Rounding may move a result by a few ulps, in the coarsest dtype, of the largest value that it came from.
struct Scale {
    largest: f64,
    precision: f64,
}

impl Scale {
    fn of(tensor: &Tensor) -> Result<Self> {
        let precision = match tensor.dtype() {
            DType::BF16 => 3e-2,
            DType::F16 => 4e-3,
            DType::F32 => 1e-4,
            DType::F64 => 1e-11,
            _ => 0.0,
        };
        let magnitudes = tensor.to_scalars()?.into_iter().map(|value| value.as_f64().abs());
        Ok(Self { largest: magnitudes.filter(|magnitude| magnitude.is_finite()).fold(1.0, f64::max), precision })
    }

    fn max(self, other: &Self) -> Self {
        Self { largest: self.largest.max(other.largest), precision: self.precision.max(other.precision) }
    }
}

fn tensors(run: &[Argument]) -> Vec<&Tensor> {
    run.iter().filter_map(|argument| argument.tensor().ok()).collect()
}

/// The strides of empty tensors, and of dimensions of extent 1, are open.
fn have_one_geometry([actual, expected]: [&Tensor; 2]) -> bool {
    let mut dims = actual.shape().iter().zip(actual.strides().iter().zip(expected.strides()));
    (actual.dtype(), actual.shape()) == (expected.dtype(), expected.shape())
        && (actual.shape().contains(&0) || dims.all(|(&extent, (a, b))| extent == 1 || a == b))
}

fn first_in_storage(run: &[&Tensor], position: usize) -> usize {
    let storage = |tensor: &Tensor| Some(tensor.storage()).filter(|_| tensor.geometry().numel() > 0);
    let own = storage(run[position]);
    run.iter().position(|other| own.is_some() && storage(other) == own).unwrap_or(position)
}

fn compare_elements(actual: &Tensor, expected: &Tensor, slack: Option<f64>) -> Result<()> {
    // Near the end of the range, rounding or the order of a sum decides whether a result overflows.
    let top = match (actual.dtype(), slack) {
        (DType::F16, Some(slack)) if slack > 0.0 => 65504.0,
        (DType::BF16 | DType::F32, Some(slack)) if slack > 0.0 => f64::from(f32::MAX) / MAX_ELEMENTS as f64,
        _ => f64::INFINITY,
    };
    let is_close = |a: f64, b: f64| slack.is_some_and(|slack| (a.clamp(-top, top) - b.clamp(-top, top)).abs() <= slack);
    for (position, (actual, expected)) in actual.to_scalars()?.into_iter().zip(expected.to_scalars()?).enumerate() {
        if actual != expected && !matches!((actual, expected), (Scalar::Float(a), Scalar::Float(b)) if is_close(a, b)) {
            let within = slack.filter(|&slack| slack > 0.0).map(|slack| format!("within {slack:.1e} of "));
            return Err(
                format!("has {actual} at element {position}, not {}{expected}", within.unwrap_or_default()).into()
            );
        }
    }
    Ok(())
}
