//! Random aten programs. An op is kept if it decomposes, so the table below need not know each op's rules.
//!
//! Rounding differences must stay small, so a value that is not exact only flows into continuous ops.

use fastrand::Rng;
use primfuse::ir::{DType, Device, Expr, Layout, OpKind, Symbol, TensorType};

use crate::program::{Line, Program};

const SMALL_EXTENTS: &[i64] = &[1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 17];
const LARGE_EXTENTS: &[i64] = &[0, 31, 32, 33, 49, 64, 100, 128, 197, 256, 768, 1000, 1024, 4099, 8192, 20000, 50257];
const MAX_ELEMENTS: i64 = 120_000;

#[derive(Clone)]
struct Var {
    name: String,
    ty: TensorType,
    /// Whether no two of its elements share memory.
    is_writable: bool,
}

struct Generator {
    random: Rng,
    program: Program,
    vars: Vec<Var>,
}

type Move = fn(&mut Generator, &Var) -> Option<Var>;

/// Each kind of op, with how often it is tried.
const MOVES: &[(usize, Move)] = &[
    (3, Generator::unary),
    (6, Generator::binary),
    (2, Generator::discontinuous),
    (1, Generator::convert),
    (6, Generator::view),
    (2, Generator::join),
    (4, Generator::reduce),
    (2, Generator::normalize),
    (1, Generator::gather),
    (1, Generator::scatter),
    (2, Generator::update),
    (1, Generator::update_from_itself),
    (2, Generator::center),
    (1, Generator::window),
];

pub fn program(seed: u64) -> Program {
    let mut generator =
        Generator { random: Rng::with_seed(seed), program: Program { seed, ..Program::default() }, vars: Vec::new() };
    let moves: Vec<Move> = MOVES.iter().flat_map(|&(weight, kind)| std::iter::repeat_n(kind, weight)).collect();
    for step in 0..generator.random.usize(2..16) {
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

impl Generator {
    fn unary(&mut self, x: &Var) -> Option<Var> {
        match self.random.usize(..3) {
            0 => self.one_of(&["neg($)", "abs($)", "relu($)", "clone($)", "contiguous($)", "tril($)"], &[x]),
            1 => self
                .one_of(&["mul($, 2)", "add($, 1)", "mul($, 0.5)", "clamp($, -1, 1)", "pow($, 2)", "mul($, 1)"], &[x]),
            _ => {
                let call = self.pick(&["tanh($)", "sigmoid($)", "silu($)", "div($, 3)"]);
                self.rounded(call, &[x])
            }
        }
    }

    fn binary(&mut self, x: &Var) -> Option<Var> {
        let y = self.partner(x);
        let operands = if self.one_in(2) { [x, &y] } else { [&y, x] };
        self.one_of(&["add($, $)", "add($, $)", "sub($, $)", "mul($, $)", "maximum($, $)", "minimum($, $)"], &operands)
    }

    fn discontinuous(&mut self, x: &Var) -> Option<Var> {
        let y = self.partner(x);
        self.require_exact(&[x, &y])?;
        match self.random.usize(..4) {
            0 => {
                self.one_of(&["floor($)", "sign($)", "bitwise_not($)", "remainder($, 3)", "floor_divide($, -2)"], &[x])
            }
            1 => self.one_of(&["bitwise_xor($, $)", "eq($, $)", "logical_and($, $)"], &[x, &y]),
            _ => {
                let (condition, z) = (self.exact("lt($, $)", &[x, &y])?, self.partner(x));
                self.exact("where($, $, $)", &[&condition, x, &z])
            }
        }
    }

    fn convert(&mut self, x: &Var) -> Option<Var> {
        let (dtype, mut x) = (self.pick(DType::ALL), x.clone());
        if !dtype.is_float() {
            self.require_exact(&[&x])?;
        }
        if dtype.is_int() && x.ty.dtype.is_float() {
            let is_small = self.exact("lt($, 100)", &[&x])?;
            let small = self.exact("where($, $, 0.0)", &[&is_small, &x])?;
            x = self.exact("relu($)", &[&small])?;
        }
        self.exact(&format!("_to_copy($, dtype = {dtype})"), &[&x])
    }

    fn view(&mut self, x: &Var) -> Option<Var> {
        let (dim, other, start, end) =
            (self.dim(x), self.dim(x), self.random.i64(-3..4), self.pick(&[-1, 2, 9, i64::MAX]));
        let (step, factor, mut shape) = (self.pick(&[1, 1, 2, 3]), self.pick(&[2, 3, 4, 8]), x.ty.shape.clone());
        let call = match self.random.usize(..10) {
            0 | 1 => format!("transpose($, {dim}, {other})"),
            2 | 3 => format!("slice($, {dim}, {start}, {end}, {step})"),
            4 => format!("select($, {dim}, {start})"),
            5 => format!("flatten($, {}, {})", dim.min(other), dim.max(other)),
            6 => format!(
                "unflatten($, {dim}, {})",
                if self.one_in(2) { format!("[{factor}, -1]") } else { format!("[-1, {factor}]") }
            ),
            7 => format!("flip($, [{dim}])"),
            8 => {
                self.pick(&["unsqueeze($, -1)", "diagonal($)", "roll($, [2], [-1])", "repeat($, [1, 1, 2, 2])"]).into()
            }
            _ => {
                shape.insert(0, factor.into());
                format!("expand($, {shape:?})")
            }
        };
        self.exact(&call, &[x])
    }

    fn join(&mut self, x: &Var) -> Option<Var> {
        let (dim, mut shape) = (self.dim(x), x.ty.shape.clone());
        let (before, after) = (self.random.i64(-1..4), self.random.i64(0..4));
        match self.random.usize(..4) {
            0 => self.exact(&format!("constant_pad_nd($, [{before}, {after}], 1)"), &[x]),
            1 => {
                let y = self.partner(x);
                self.exact(&format!("{}([$, $], {dim})", if before < 1 { "stack" } else { "cat" }), &[x, &y])
            }
            _ => {
                *shape.get_mut(dim)? = self.pick(SMALL_EXTENTS).into();
                let y = self.input(x.ty.dtype, shape);
                self.exact(&format!("cat([$, $, $], {dim})"), &[x, &y, x])
            }
        }
    }

    fn reduce(&mut self, x: &Var) -> Option<Var> {
        let (dim, keep) = (self.dim(x), !self.one_in(3));
        let dims: Vec<usize> = (0..x.ty.rank()).filter(|&other| other == dim || self.one_in(3)).collect();
        match self.random.usize(..8) {
            0..3 => self.rounded(&format!("sum($, {dims:?}, {keep})"), &[x]),
            3 => self.rounded(&format!("mean($, {dims:?}, {keep})"), &[x]),
            4 => self.rounded(&format!("cumsum($, {dim})"), &[x]),
            5 | 6 => self.one_of(&[&format!("amax($, {dims:?}, {keep})"), &format!("amin($, {dims:?}, {keep})")], &[x]),
            _ => {
                self.require_exact(&[x])?;
                let call = format!("{}($, {dim}, {keep})", self.pick(&["argmax", "argmin", "any"]));
                self.exact(&call, &[x])
            }
        }
    }

    /// These magnify small differences in their operand.
    fn normalize(&mut self, x: &Var) -> Option<Var> {
        self.require_exact(&[x])?;
        let (dim, last) = (self.dim(x), x.ty.shape.last()?);
        let call = match self.random.usize(..5) {
            0 => format!("softmax($, {dim})"),
            1 => format!("log_softmax($, {dim})"),
            2 => format!("layer_norm($, [{last}], none, none, 0.5)"),
            3 => format!("var.correction($, [{dim}], correction = 0, keepdim = true)"),
            _ => format!("logsumexp($, [{dim}], true)"),
        };
        self.rounded(&call, &[x])
    }

    fn gather(&mut self, x: &Var) -> Option<Var> {
        let (dim, mut shape, count) = (self.dim(x), x.ty.shape.clone(), Expr::from(self.pick(SMALL_EXTENTS)));
        let extent = std::mem::replace(shape.get_mut(dim)?, count.clone());
        let (name, shape) = if self.one_in(2) { ("gather", shape) } else { ("index_select", vec![count]) };
        let indices = self.indices(shape, &extent)?;
        self.exact(&format!("{name}($, {dim}, $)"), &[x, &indices])
    }

    fn scatter(&mut self, x: &Var) -> Option<Var> {
        let dim = self.dim(x);
        let indices = self.indices(x.ty.shape.clone(), x.ty.shape.get(dim)?)?;
        if self.one_in(2) {
            return self.exact(&format!("scatter.value($, {dim}, $, 1)"), &[x, &indices]);
        }
        self.rounded(&format!("scatter_add($, {dim}, $, $)"), &[x, &indices, x])
    }

    /// An update reaches every view of its target, so it must be exact.
    fn update(&mut self, x: &Var) -> Option<Var> {
        let source = self.partner(x);
        self.require_exact(&[x, &source]).filter(|()| x.is_writable)?;
        // A float that an integer cannot hold converts to whatever the machine gives.
        let may_overflow = x.ty.dtype.is_int() && source.ty.dtype.is_float();
        let calls = ["add_($, $)", "mul_($, $)", "copy_($, $)"];
        self.one_of(if may_overflow { &calls[..2] } else { &calls }, &[x, &source])
    }

    /// Updates elements from others of the same storage, which is wrong if done in place.
    fn update_from_itself(&mut self, x: &Var) -> Option<Var> {
        self.require_exact(&[x]).filter(|()| x.is_writable)?;
        let (dim, other) = (self.dim(x), self.dim(x));
        let (target, source) = match self.random.usize(..4) {
            0 => (self.exact(&format!("slice($, {dim}, 1)"), &[x])?, format!("slice($, {dim}, 0, -1)")),
            1 => (x.clone(), format!("transpose($, {dim}, {other})")),
            2 => (x.clone(), format!("slice($, {dim}, 0, 1)")),
            _ => (x.clone(), format!("flip($, [{dim}])")),
        };
        let view = self.exact(&source, &[x])?;
        let source = self.exact("clone($)", &[&view])?;
        self.one_of(&["add_($, $)", "copy_($, $)"], &[&target, &source])
    }

    /// Joins a reduction back to the elements that it came from, and perhaps reduces again, as norms do.
    fn center(&mut self, x: &Var) -> Option<Var> {
        let reduced = self.reduce(x)?;
        let centered = self.one_of(&["sub($, $)", "maximum($, $)"], &[x, &reduced])?;
        if self.one_in(2) { self.reduce(&centered) } else { Some(centered) }
    }

    fn window(&mut self, x: &Var) -> Option<Var> {
        let (dim, size, step) = (self.dim(x), self.random.usize(1..5), self.random.usize(1..4));
        match self.random.usize(..4) {
            0 => self.exact(&format!("max_pool2d($, [{size}, 2], [{step}, 1], [0, 1])"), &[x]),
            1 => self.rounded(&format!("avg_pool2d($, [2, {size}], [1, {step}], [1, 0])"), &[x]),
            2 => self.exact(&format!("reflection_pad1d($, [{size}, {step}])"), &[x]),
            _ => self.exact(&format!("unfold($, {dim}, {size}, {step})"), &[x]),
        }
    }

    fn indices(&mut self, shape: Vec<Expr>, extent: &Expr) -> Option<Var> {
        let raw = (*extent != 0).then(|| self.input(DType::I64, shape))?;
        self.exact(&format!("remainder($, {extent})"), &[&raw])
    }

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
        let shape = x.ty.shape[dropped..]
            .iter()
            .map(|extent| if self.one_in(5) { Expr::ONE } else { extent.clone() })
            .collect();
        let dtype = if self.one_in(6) { self.pick(DType::ALL) } else { x.ty.dtype };
        self.input(dtype, shape)
    }

    fn unrelated_input(&mut self) -> Var {
        let (mut shape, mut elements) = (Vec::new(), 1);
        for _ in 0..self.pick(&[0, 1, 1, 2, 2, 2, 2, 3, 3, 4]) {
            let (small, large) = (self.pick(SMALL_EXTENTS), self.pick(LARGE_EXTENTS));
            let extent = if self.one_in(2) && elements * large <= MAX_ELEMENTS / 2 {
                large
            } else {
                small.min(MAX_ELEMENTS / elements)
            };
            elements *= extent.max(1);
            shape.push(if extent >= 2 && self.one_in(4) { self.symbol(extent) } else { extent.into() });
        }
        self.random.shuffle(&mut shape);
        let dtype =
            if self.one_in(2) { self.pick(&[DType::F32, DType::F32, DType::BF16]) } else { self.pick(DType::ALL) };
        self.input(dtype, shape)
    }

    fn symbol(&mut self, hint: i64) -> Expr {
        let name = format!("n{}", self.program.hints.len());
        self.program.hints.push(hint);
        // A parameter of its own makes the symbol known even where only its multiples are extents.
        self.program.params.push((format!("%{name}"), format!("size<{name}>")));
        Symbol::new(&name, Some(2)).into()
    }

    fn input(&mut self, dtype: DType, shape: Vec<Expr>) -> Var {
        let (mut order, mut padded): (Vec<usize>, _) = ((0..shape.len()).collect(), shape.clone());
        if self.one_in(4) {
            self.random.shuffle(&mut order);
        }
        if let Some(&innermost) = order.last().filter(|_| self.one_in(6)) {
            padded[innermost] = &shape[innermost] + self.pick(&[1, 8]);
        }
        let (step, offset) = (if self.one_in(12) { 2 } else { 1 }, i64::from(self.one_in(10)));
        let strides = Layout::in_order(&padded, &order).strides.iter().map(|stride| stride * step).collect();
        let ty = TensorType::new(dtype, shape, Device::Cpu).with_layout(Layout { strides, offset: offset.into() });
        let name = format!("%x{}", self.program.params.len());
        self.program.params.push((name.clone(), ty.to_string()));
        self.vars.push(Var { name, ty, is_writable: true });
        self.vars[self.vars.len() - 1].clone()
    }

    fn one_of(&mut self, calls: &[&str], operands: &[&Var]) -> Option<Var> {
        let call = self.pick(calls);
        self.exact(call, operands)
    }

    fn exact(&mut self, call: &str, operands: &[&Var]) -> Option<Var> {
        let (name, mut extended) = (format!("%{}", self.program.lines.len()), self.program.clone());
        let names = operands.iter().map(|operand| operand.name.clone()).collect();
        extended.lines.push(Line { name: name.clone(), call: call.into(), operands: names, is_exact: true });
        let function = extended.decomposed(std::slice::from_ref(&name)).ok()?;
        let ty = (**function.ty(function.body.results[0]).as_tensor()?).clone();
        let is_opaque = function.body.ops.iter().any(|op| matches!(op.kind, OpKind::Aten(_)));
        if is_opaque || function.sizes.hint(&ty.numel()) > MAX_ELEMENTS {
            return None;
        }
        self.program = extended;
        self.vars.push(Var {
            name,
            ty,
            is_writable: operands[0].is_writable && !["expand", "unfold"].iter().any(|op| call.starts_with(op)),
        });
        self.vars.last().cloned()
    }

    /// An op whose result is exact only if it is not a float.
    fn rounded(&mut self, call: &str, operands: &[&Var]) -> Option<Var> {
        let result = self.exact(call, operands)?;
        self.program.lines.last_mut()?.is_exact = !result.ty.dtype.is_float();
        Some(result)
    }

    fn require_exact(&self, vars: &[&Var]) -> Option<()> {
        vars.iter().all(|var| self.program.is_exact(&var.name)).then_some(())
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
