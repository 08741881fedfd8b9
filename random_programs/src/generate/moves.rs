//! The ways to extend a program from one of its values.
//!
//! Rounding differences must stay small, so a value that is not exact only flows into continuous ops.

use primfuse_dialects::{DType, Expr};

use super::{Generator, SMALL_EXTENTS, Var};

type Move = fn(&mut Generator, &Var) -> Option<Var>;

/// Each kind of op, with how often it is tried.
pub(super) const MOVES: &[(usize, Move)] = &[
    (3, Generator::unary),
    (6, Generator::binary),
    (3, Generator::discontinuous),
    (1, Generator::convert),
    (6, Generator::view),
    (1, Generator::shuffle),
    (2, Generator::join),
    (4, Generator::reduce),
    (2, Generator::normalize),
    (3, Generator::multiply),
    (1, Generator::gather),
    (1, Generator::scatter),
    (3, Generator::update),
    (1, Generator::update_from_itself),
    (2, Generator::center),
    (1, Generator::window),
];

impl Generator {
    fn unary(&mut self, x: &Var) -> Option<Var> {
        match self.random.usize(..3) {
            0 => self
                .one_of(&["neg($)", "abs($)", "relu($)", "clone($)", "contiguous($)", "tril($)", "triu($, 1)"], &[x]),
            1 => {
                let scalings = ["mul($, 2)", "mul($, 0.5)", "mul($, 1)", "mul($, 0)", "mul($, -1)", "pow($, 2)"];
                let shifts = ["add($, 1)", "add($, 0)", "rsub($, 0)", "clamp($, -1, 1)"];
                self.one_of(&[&scalings[..], &shifts].concat(), &[x])
            }
            _ => self.rounded(&["tanh($)", "sigmoid($)", "silu($)", "erf($)", "softplus($)", "div($, 3)"], &[x]),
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
        match self.random.usize(..6) {
            0 => self.one_of(&["floor($)", "round($)", "trunc($)", "sign($)", "bitwise_not($)", "isnan($)"], &[x]),
            1 => {
                let divisions = ["remainder($, 3)", "fmod($, 3)", "floor_divide($, -2)"];
                self.one_of(
                    &[&divisions[..], &["bitwise_left_shift($, 3)", "bitwise_right_shift($, 2)"]].concat(),
                    &[x],
                )
            }
            2 => self.one_of(&["bitwise_xor($, $)", "bitwise_or($, $)", "eq($, $)", "logical_and($, $)"], &[x, &y]),
            3 => {
                let mask = self.exact("ge($, $)", &[x, &y])?;
                self.one_of(&["masked_fill($, $, 1)", "masked_fill_($, $, 0)"], &[x, &mask])
            }
            _ => {
                let (condition, z) = (self.exact("lt($, $)", &[x, &y])?, self.partner(x));
                self.exact("where($, $, $)", &[&condition, x, &z])
            }
        }
    }

    fn convert(&mut self, x: &Var) -> Option<Var> {
        let (dtype, mut x) = (self.pick(DType::GENERAL), x.clone());
        if !dtype.is_float() {
            self.require_exact(&[&x])?;
        }
        // A float that an integer cannot hold converts to whatever the machine gives.
        if dtype.is_int() && x.ty.dtype.is_float() {
            let is_small = self.exact("lt($, 100)", &[&x])?;
            let small = self.exact("where($, $, 0.0)", &[&is_small, &x])?;
            x = self.exact("relu($)", &[&small])?;
        }
        self.exact(&format!("_to_copy($, dtype = {dtype})"), &[&x])
    }

    fn view(&mut self, x: &Var) -> Option<Var> {
        let (dim, other, start) = (self.dim(x), self.dim(x), self.random.i64(-3..4));
        let (end, step, factor) =
            (self.pick(&[-1, 2, 9, i64::MAX]), self.pick(&[1, 1, 2, 3]), self.pick(&[2, 3, 4, 8]));
        let call = match self.random.usize(..12) {
            0 | 1 => format!("transpose($, {dim}, {other})"),
            2 | 3 => format!("slice($, {dim}, {start}, {end}, {step})"),
            4 => format!("select($, {dim}, {start})"),
            5 => format!("flatten($, {}, {})", dim.min(other), dim.max(other)),
            6 => format!("unflatten($, {dim}, {:?})", self.pick(&[[factor, -1], [-1, factor]])),
            7 => format!("flip($, [{dim}])"),
            8 => self.pick(&["unsqueeze($, -1)", "unsqueeze($, 0)", "squeeze($)", "diagonal($)"]).into(),
            9 if x.ty.rank() == 0 => return None,
            9 => self.pick(&["roll($, [2], [-1])", "roll($, [-5], [0])", "repeat($, [1, 1, 2, 2])"]).into(),
            10 => {
                let mut order = Vec::from_iter(0..x.ty.rank());
                self.random.shuffle(&mut order);
                format!("permute($, {order:?})")
            }
            _ => format!("expand($, {:?})", [&[factor.into()], &x.ty.shape[..]].concat()),
        };
        self.exact(&call, &[x])
    }

    /// Views whose indices do not simplify.
    fn shuffle(&mut self, x: &Var) -> Option<Var> {
        (0..self.pick(&[1, 1, 1, 2, 4])).try_fold(x.clone(), |shuffled, _| {
            let transposed = self.exact("transpose($, 0, -1)", &[&shuffled])?;
            self.exact(&format!("reshape($, {:?})", x.ty.shape), &[&transposed])
        })
    }

    fn join(&mut self, x: &Var) -> Option<Var> {
        let (dim, mut shape) = (self.dim(x), x.ty.shape.clone());
        let (before, after) = (self.random.i64(-1..4), self.random.i64(0..4));
        match self.random.usize(..4) {
            0 => self.exact(&format!("constant_pad_nd($, [{before}, {after}], 1)"), &[x]),
            1 => {
                let y = self.partner(x);
                self.one_of(&[&format!("stack([$, $], {dim})"), &format!("cat([$, $], {dim})")], &[x, &y])
            }
            _ => {
                *shape.get_mut(dim)? = self.pick(SMALL_EXTENTS).into();
                // Few parts are chosen among by index, and many are written one by one.
                let (y, count) = (self.input(x.ty.dtype, shape), self.pick(&[3, 3, 6]));
                let parts: Vec<&Var> = [x, &y].into_iter().cycle().take(count).collect();
                self.exact(&format!("cat([{}], {dim})", vec!["$"; count].join(", ")), &parts)
            }
        }
    }

    fn reduce(&mut self, x: &Var) -> Option<Var> {
        let (dim, keep) = (self.dim(x), !self.one_in(3));
        let dims: Vec<usize> = (0..x.ty.rank()).filter(|&other| other == dim || self.one_in(3)).collect();
        let over_dims = |op: &str| format!("{op}($, {dims:?}, {keep})");
        match self.random.usize(..8) {
            0..3 => self.rounded(&[&over_dims("sum")], &[x]),
            3 if !x.ty.dtype.is_float() => self.exact(&format!("prod($, {dim}, {keep})"), &[x]),
            3 => self.rounded(&[&over_dims("mean")], &[x]),
            4 if keep => self.rounded(&[&format!("cumsum($, {dim})")], &[x]),
            4 => {
                let centred = self.less_its_maximum(x, dim)?;
                let sums = self.rounded(&[&format!("cumsum($, {dim})")], &[&centred])?;
                self.rounded(&[&format!("sum($, [{dim}])")], &[&sums])
            }
            5 if self.one_in(2) => self.sort(x, dim),
            5 | 6 => self.one_of(&[&over_dims("amax"), &over_dims("amin")], &[x]),
            _ => {
                self.require_exact(&[x])?;
                let call = format!("{}($, {dim}, {keep})", self.pick(&["argmax", "argmin", "any", "all"]));
                self.exact(&call, &[x])
            }
        }
    }

    fn sort(&mut self, x: &Var, dim: usize) -> Option<Var> {
        self.require_exact(&[x])?;
        let positions = format!("argsort.stable($, stable = true, dim = {dim}, descending = {})", self.one_in(2));
        self.one_of(&[&positions, "msort($)"], &[x])
    }

    /// A value that needs its whole row, for the work that may join such rows.
    fn less_its_maximum(&mut self, x: &Var, dim: usize) -> Option<Var> {
        let maximum = self.exact(&format!("amax($, [{dim}], true)"), &[x])?;
        self.exact("sub($, $)", &[x, &maximum])
    }

    /// A product of few rows, which is generated. `x` gives either those rows or the weights.
    fn multiply(&mut self, x: &Var) -> Option<Var> {
        const FEW_ROWS: i64 = 8;
        let depth = x.ty.shape.last().filter(|_| x.ty.dtype.is_float() && x.ty.rank() >= 2)?.clone();
        let dtype = self.pick(&[x.ty.dtype, DType::BF16, DType::F16]);
        // Rounding to 16 bits would magnify an earlier difference.
        (dtype == x.ty.dtype || self.require_exact(&[x]).is_some()).then_some(())?;
        let x = self.exact(&format!("_to_copy($, dtype = {dtype})"), &[x])?;
        let has_few_rows =
            Expr::product(&x.ty.shape[..x.ty.rank() - 1]).as_const().is_some_and(|rows| rows <= FEW_ROWS);
        let others = if has_few_rows { self.pick(&[9, 16, 40, 67]) } else { self.random.i64(1..=FEW_ROWS) };
        let stored = if self.one_in(3) { DType::I8 } else { dtype };
        let other = self.input(stored, vec![others.into(), depth]);
        let other = self.exact(&format!("to($, {dtype})"), &[&other])?;
        self.rounded(&["linear($, $)"], &[&x, &other])
    }

    /// These magnify small differences in their operand.
    fn normalize(&mut self, x: &Var) -> Option<Var> {
        self.require_exact(&[x])?;
        let (dim, last) = (self.dim(x), x.ty.shape.last()?);
        let calls: [&str; 5] = [
            &format!("softmax($, {dim})"),
            &format!("log_softmax($, {dim})"),
            &format!("layer_norm($, [{last}], none, none, 0.5)"),
            &format!("var.correction($, [{dim}], correction = 0, keepdim = true)"),
            &format!("logsumexp($, [{dim}], true)"),
        ];
        self.rounded(&calls, &[x])
    }

    fn gather(&mut self, x: &Var) -> Option<Var> {
        let (dim, mut shape, count) = (self.dim(x), x.ty.shape.clone(), Expr::from(self.pick(SMALL_EXTENTS)));
        let extent = std::mem::replace(shape.get_mut(dim)?, count.clone());
        let (name, shape) = if self.one_in(2) { ("gather", shape) } else { ("index_select", vec![count]) };
        let indices = self.indices(shape, &extent)?;
        self.exact(&format!("{name}($, {dim}, $)"), &[x, &indices])
    }

    /// Which of several writes to one place wins is open, so these write one value or combine theirs.
    fn scatter(&mut self, x: &Var) -> Option<Var> {
        let (dim, in_place) = (self.dim(x), self.pick(&["", "", "_"]));
        let indices = self.indices(x.ty.shape.clone(), x.ty.shape.get(dim)?)?;
        if self.one_in(3) {
            return self.exact(&format!("scatter{in_place}.value($, {dim}, $, 1)"), &[x, &indices]);
        }
        let source = if in_place.is_empty() { x.clone() } else { self.input(x.ty.dtype, x.ty.shape.clone()) };
        if self.one_in(3) {
            return self.exact(&format!("scatter_reduce{in_place}($, {dim}, $, $, \"amax\")"), &[x, &indices, &source]);
        }
        if in_place.is_empty() && self.one_in(2) {
            let (zeros, across) = (self.exact("zeros_like($)", &[x])?, self.dim(x));
            let source = if self.one_in(2) { self.less_its_maximum(x, across)? } else { x.clone() };
            return self.rounded(&[&format!("scatter_add($, {dim}, $, $)")], &[&zeros, &indices, &source]);
        }
        self.rounded(&[&format!("scatter_add{in_place}($, {dim}, $, $)")], &[x, &indices, &source])
    }

    fn update(&mut self, x: &Var) -> Option<Var> {
        if self.one_in(4) {
            return self.one_of(&["neg_($)", "relu_($)", "add_($, 1)", "fill_($, 1)", "zero_($)"], &[x]);
        }
        let source = self.partner(x);
        let needs_truncation = source.ty.dtype.is_float() && !x.ty.dtype.is_float();
        let calls = ["add_($, $)", "mul_($, $)", "copy_($, $)"];
        self.one_of(if needs_truncation { &calls[..2] } else { &calls }, &[x, &source])
    }

    /// Updates elements from others of the same storage, which is wrong if done in place.
    fn update_from_itself(&mut self, x: &Var) -> Option<Var> {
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
            0 | 1 if !matches!(x.ty.rank(), 3 | 4) => None,
            0 => self.exact(&format!("max_pool2d($, [{size}, 2], [{step}, 1], [0, 1])"), &[x]),
            1 => self.rounded(&[&format!("avg_pool2d($, [2, {size}], [1, {step}], [1, 0])")], &[x]),
            2 if matches!(x.ty.rank(), 2 | 3) => {
                let op = self.pick(&["reflection_pad1d", "replication_pad1d"]);
                self.exact(&format!("{op}($, [{size}, {step}])"), &[x])
            }
            _ => self.exact(&format!("unfold($, {dim}, {size}, {step})"), &[x]),
        }
    }
}
