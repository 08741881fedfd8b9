//! Random aten programs. An op is kept if it decomposes, so the `moves` need not know each op's rules.

mod moves;
mod table;

use fastrand::Rng;
use primfuse_dialects::{DType, Device, Expr, OpKind, TensorType};

use self::moves::MOVES;
use crate::facts::{Accuracy, Facts};
use crate::program::{Line, MIN_SIZE, Param, Program, Spacing, symbol};

const SMALL_EXTENTS: &[i64] = &[1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 17];
const LARGE_EXTENTS: &[i64] = &[0, 31, 32, 33, 49, 64, 100, 128, 197, 256, 768, 1000, 1024, 4099, 8192, 20000, 50257];
/// Only large tensors reach the schedules for long rows, but small ones find other mistakes many times faster.
pub(crate) const MAX_ELEMENTS: i64 = 120_000;
const USUAL_MAX_ELEMENTS: i64 = 4000;

/// One seed in so many updates parts of a table.
const TABLE_PERIOD: u64 = 7;

/// The ops that may return either zero when they are given both.
const CHOOSE_A_ZERO: &[&str] =
    &["msort", "amax", "amin", "clamp", "max_pool2d", "maximum", "minimum", "relu", "scatter_reduce"];

/// What eager refuses, though primfuse would give it a meaning.
const NEED_FLOATS: &[&str] = &["avg_pool2d", "layer_norm", "log_softmax", "mean", "silu", "softmax", "softplus", "var"];
const NEED_NUMBERS: &[&str] = &[
    "abs",
    "argmax",
    "argmin",
    "floor",
    "max_pool2d",
    "neg",
    "reflection_pad1d",
    "relu",
    "replication_pad1d",
    "round",
    "rsub",
    "sub",
    "trunc",
];

#[derive(Clone)]
struct Var {
    name: String,
    ty: TensorType,
}

struct Generator {
    random: Rng,
    program: Program,
    vars: Vec<Var>,
    max_elements: i64,
}

impl Program {
    /// The program for `seed`.
    pub fn random(seed: u64) -> Self {
        let program = Self { seed, ..Self::default() };
        let max_elements = if seed.is_multiple_of(5) { MAX_ELEMENTS } else { USUAL_MAX_ELEMENTS };
        let mut generator = Generator { random: Rng::with_seed(seed), program, vars: Vec::new(), max_elements };
        let moves: Vec<_> = MOVES.iter().flat_map(|&(weight, kind)| std::iter::repeat_n(kind, weight)).collect();
        // A few are long enough to reach the limits on what one kernel holds.
        let steps = if generator.one_in(64) { 32..96 } else { 2..16 };
        let has_table = seed % TABLE_PERIOD == TABLE_PERIOD - 1;
        if has_table {
            generator.update_a_table();
        }
        for step in 0..if has_table { 0 } else { generator.random.usize(steps) } {
            let x = if step == 0 || generator.one_in(12) { generator.unrelated_input() } else { generator.recent() };
            generator.pick(&moves)(&mut generator, &x);
        }
        for var in generator.vars.clone() {
            if !generator.program.uses(&var.name) || generator.one_in(10) {
                generator.program.results.push(var.name);
            }
        }
        generator.program
    }
}

impl Generator {
    /// An earlier value or a new input that broadcasts with `x`.
    fn partner(&mut self, x: &Var) -> Var {
        let fits = |y: &&Var| {
            let mut pairs = x.ty.shape.iter().rev().zip(y.ty.shape.iter().rev());
            y.name != x.name && pairs.all(|(a, b)| a == b || *a == 1 || *b == 1)
        };
        let candidates: Vec<Var> = self.vars.iter().filter(fits).cloned().collect();
        if let Some(earlier) = self.random.choice(candidates).filter(|_| !self.one_in(3)) {
            return earlier;
        }
        let dropped = if self.one_in(3) { self.dim(x) } else { 0 };
        let extent = |extent: &Expr| if self.one_in(5) { Expr::ONE } else { extent.clone() };
        let shape = x.ty.shape[dropped..].iter().map(extent).collect();
        let dtype = if self.one_in(6) { self.pick(DType::GENERAL) } else { x.ty.dtype };
        self.input(dtype, shape)
    }

    fn unrelated_input(&mut self) -> Var {
        let (mut shape, mut elements) = (Vec::new(), 1);
        for _ in 0..self.pick(&[0, 1, 1, 2, 2, 2, 2, 3, 3, 4]) {
            let (small, large) = (self.pick(SMALL_EXTENTS), self.pick(LARGE_EXTENTS));
            let is_large = self.one_in(2) && elements * large <= self.max_elements / 2;
            let extent = if is_large { large } else { small.min(self.max_elements / elements) };
            elements *= extent.max(1);
            shape.push(if extent >= MIN_SIZE && self.one_in(4) { self.symbol(extent) } else { extent.into() });
        }
        self.random.shuffle(&mut shape);
        let dtypes = if self.one_in(2) { &[DType::F32, DType::F32, DType::BF16] } else { DType::GENERAL };
        let dtype = self.pick(dtypes);
        self.input(dtype, shape)
    }

    fn symbol(&mut self, hint: i64) -> Expr {
        self.program.hints.push(hint);
        symbol(self.program.hints.len() - 1).into()
    }

    fn input(&mut self, dtype: DType, shape: Vec<Expr>) -> Var {
        let mut order: Vec<usize> = (0..shape.len()).collect();
        self.random.shuffle(&mut order);
        let spacing = Spacing {
            expanded: order.first().copied().filter(|_| self.one_in(16)),
            order: self.one_in(4).then_some(order),
            padding: if self.one_in(6) { self.pick(&[1, 8]) } else { 0 },
            gap: self.one_in(12).into(),
            offset: self.one_in(10).into(),
        };
        let param = Param { name: format!("%x{}", self.program.params.len()), dtype, shape, spacing };
        let var = Var { name: param.name.clone(), ty: param.ty(Device::Cpu) };
        self.program.params.push(param);
        self.vars.push(var.clone());
        var
    }

    /// Positions in `0..extent`.
    fn indices(&mut self, shape: Vec<Expr>, extent: &Expr) -> Option<Var> {
        let raw = (*extent != 0).then(|| self.input(DType::I64, shape))?;
        self.exact(&format!("remainder($, {extent})"), &[&raw])
    }

    fn one_of(&mut self, calls: &[&str], operands: &[&Var]) -> Option<Var> {
        let call = self.pick(calls);
        self.exact(call, operands)
    }

    /// Appends an op that rounds at most once, unless that would make the program invalid or too large.
    fn exact(&mut self, call: &str, operands: &[&Var]) -> Option<Var> {
        let name = format!("%{}", self.program.lines.len());
        let names = operands.iter().map(|operand| operand.name.clone()).collect();
        let mut line = Line { name: name.clone(), call: call.into(), operands: names, accuracy: Accuracy::Exact };
        let is_among = |ops: &[&str]| ops.contains(&line.op().trim_end_matches('_'));
        let has = |test: fn(&TensorType) -> bool| operands.iter().any(|operand| test(&operand.ty));
        if is_among(NEED_FLOATS) && has(|ty| !ty.dtype.is_float())
            || is_among(NEED_NUMBERS) && has(|ty| ty.dtype == DType::Bool)
        {
            return None;
        }
        // Whether a 0-d operand is rounded to 16 bits first depends on the op, on its position and on the device.
        let may_round_twice = has(|ty| ty.dtype.is_half())
            && has(|ty| ty.rank() == 0)
            && operands.iter().any(|other| other.ty.dtype != operands[0].ty.dtype);
        if is_among(&["add", "mul", "sub"]) && may_round_twice {
            line.accuracy = Accuracy::Rounded;
        } else if is_among(CHOOSE_A_ZERO) {
            line.accuracy = Accuracy::AnyZero;
        }
        let mut extended = self.program.returning(vec![name.clone()]);
        extended.lines.push(line);
        let function = Facts::of(&extended).and_then(|_| extended.decomposed().ok())?;
        let ty = (**function.ty(function.body.results[0]).as_tensor()?).clone();
        let is_opaque = function.body.ops.iter().any(|op| matches!(op.kind, OpKind::Aten(_)));
        if is_opaque || function.sizes.hint(&ty.numel()) > self.max_elements {
            return None;
        }
        self.program.lines = extended.lines;
        self.vars.push(Var { name, ty });
        self.vars.last().cloned()
    }

    /// Appends one of some ops whose result is exact only if it is not a float.
    fn rounded(&mut self, calls: &[&str], operands: &[&Var]) -> Option<Var> {
        let result = self.one_of(calls, operands)?;
        if result.ty.dtype.is_float() {
            self.program.lines.last_mut()?.accuracy = Accuracy::Rounded;
        }
        Some(result)
    }

    fn require_exact(&self, vars: &[&Var]) -> Option<()> {
        let facts = Facts::of(&self.program)?;
        vars.iter().all(|var| facts.accuracy(&var.name) < Accuracy::Rounded).then_some(())
    }

    fn recent(&mut self) -> Var {
        let count = self.vars.len();
        let position = if self.one_in(3) { self.random.usize(..count) } else { count - 1 };
        self.vars[position].clone()
    }

    fn dim(&mut self, x: &Var) -> usize {
        let last = x.ty.rank().saturating_sub(1);
        if self.one_in(3) { last } else { self.random.usize(..=last) }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn one_in(&mut self, chances: usize) -> bool {
        self.random.usize(..chances) == 0
    }
}
