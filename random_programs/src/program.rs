//! A generated program, as parameters and lines of text that can be taken out one by one.

use std::fmt::Write;

use fastrand::Rng;
use primfuse_dialects::{Atom, DType, Device, Expr, Function, Layout, Result, Sizes, Symbol, TensorType, parse};
use primfuse_passes::decompose;

use crate::facts::Accuracy;

/// The least value of a symbol, as under Dynamo.
pub(crate) const MIN_SIZE: i64 = 2;

/// A function of aten ops whose result eager defines, with the sizes and the seed of its inputs.
#[derive(Clone, Default)]
pub struct Program {
    pub(crate) seed: u64,
    /// The value of each [`symbol`].
    pub(crate) hints: Vec<i64>,
    pub(crate) params: Vec<Param>,
    pub(crate) lines: Vec<Line>,
    pub(crate) results: Vec<String>,
}

#[derive(Clone)]
pub(crate) struct Param {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<Expr>,
    pub spacing: Spacing,
}

/// How a parameter's layout departs from a dense row-major one.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Spacing {
    /// The dimensions, outermost first.
    pub order: Option<Vec<usize>>,
    /// Unused elements after each innermost row.
    pub padding: i64,
    /// Unused elements after each element.
    pub gap: i64,
    pub offset: i64,
    /// A dimension with a stride of zero.
    pub expanded: Option<usize>,
}

#[derive(Clone)]
pub(crate) struct Line {
    pub name: String,
    /// An aten call, in which `$` stands for each of `operands` in turn.
    pub call: String,
    pub operands: Vec<String>,
    /// What the op itself leaves open, given the same operands.
    pub accuracy: Accuracy,
}

pub(crate) fn symbol(number: usize) -> Symbol {
    Symbol::new(&format!("n{number}"), Some(MIN_SIZE))
}

impl Param {
    pub fn ty(&self, device: Device) -> TensorType {
        let Spacing { order, padding, gap, offset, expanded } = &self.spacing;
        let order = order.clone().unwrap_or_else(|| (0..self.shape.len()).collect());
        let mut padded = self.shape.clone();
        if let Some(&innermost) = order.last() {
            padded[innermost] = &padded[innermost] + *padding;
        }
        let dense = Layout::in_order(&padded, &order).strides.into_iter().enumerate();
        let strides = dense.map(|(dim, stride)| stride * if *expanded == Some(dim) { 0 } else { gap + 1 }).collect();
        TensorType::new(self.dtype, &*self.shape, device).with_layout(Layout { strides, offset: (*offset).into() })
    }
}

impl Line {
    pub fn op(&self) -> &str {
        self.call.split(['.', '(']).next().unwrap_or_default()
    }
}

impl Program {
    /// The seed that it came from.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The IR's text, with every tensor on `device`.
    pub fn text(&self, device: Device) -> String {
        let (mut symbols, mut params) = (Vec::new(), Vec::new());
        for (Symbol { name, .. }, hint) in self.symbols() {
            symbols.push(format!("{name} = {hint} from {MIN_SIZE}"));
            // A parameter of its own makes the symbol known even where only its multiples are extents.
            params.push(format!("%{name}: size<{name}>"));
        }
        params.extend(self.params.iter().map(|param| format!("{}: {}", param.name, param.ty(device))));
        let symbols = if symbols.is_empty() { String::new() } else { format!("[{}]", symbols.join(", ")) };
        let mut text = format!("func @main{symbols}({}) {{\n", params.join(", "));
        for line in &self.lines {
            let call = line.operands.iter().fold(line.call.clone(), |call, operand| call.replacen('$', operand, 1));
            let _ = writeln!(text, "  {} = aten.{call}", line.name);
        }
        text + &format!("  return {}\n}}\n", self.results.join(", "))
    }

    /// A test for `tests/lit` that runs it on the same inputs. `device` is one of `primfuse-run`'s.
    pub fn lit_test(&self, device: &str, problem: &str) -> String {
        let requirement = if device == "cuda" { "// REQUIRES: gpu\n" } else { "" };
        let run = format!("primfuse-run %s --device={device} --check --edge-values --seed={}", self.seed);
        format!("// {}\n{requirement}// RUN: {run}\n\n{}", problem.replace('\n', " "), self.text(Device::Cpu))
    }

    /// Its prims, on the CPU.
    pub fn decomposed(&self) -> Result<Function> {
        decompose(parse(&self.text(Device::Cpu), "random.mlir")?.main()?, &Default::default())
    }

    /// The program itself and, if it has symbols, the same at nearby sizes, which one compilation should serve too.
    pub fn trials(&self) -> Vec<Self> {
        let steps: &[i64] = if self.symbols().next().is_none() { &[0] } else { &[0, 1, 8] };
        let mut random = Rng::with_seed(self.seed);
        let resized = |step: &i64| Self {
            hints: self.hints.iter().map(|hint| (hint - step * random.i64(-1..4)).max(MIN_SIZE)).collect(),
            ..self.clone()
        };
        let has_inputs = |trial: &Self| {
            let sizes = trial.sizes();
            trial.params.iter().flat_map(|param| &param.shape).all(|extent| sizes.hint(extent) >= 0)
        };
        // A longer row may be one that only PyTorch sorts.
        let sorts_too_much = |trial: &Self| {
            trial.lines.iter().any(|line| line.call.contains("sort"))
                && trial.decomposed().is_err_and(|error| error.message().contains("it orders more than"))
        };
        steps.iter().map(resized).filter(|trial| has_inputs(trial) && !sorts_too_much(trial)).collect()
    }

    /// The symbols that the parameters mention, with their values.
    pub(crate) fn symbols(&self) -> impl Iterator<Item = (Symbol, i64)> {
        self.hints.iter().enumerate().map(|(number, &hint)| (symbol(number), hint)).filter(|(symbol, _)| {
            let mut extents = self.params.iter().flat_map(|param| &param.shape);
            extents.any(|extent| extent.contains(|atom| matches!(atom, Atom::Symbol(own) if own == symbol)))
        })
    }

    pub(crate) fn sizes(&self) -> Sizes {
        Sizes { symbols: self.symbols().collect(), guards: Vec::new() }
    }

    pub(crate) fn returning(&self, results: Vec<String>) -> Self {
        Self { results, ..self.clone() }
    }

    pub(crate) fn uses(&self, name: &String) -> bool {
        self.results.contains(name) || self.lines.iter().any(|line| line.operands.contains(name))
    }
}
