//! What a scheduler may assume about a group's sizes and pointers: true of every member of the launch, and guarded.

use primfuse_dialects::{Atom, Binary, Builder, DType, Expr, Function, Sizes, Target};

use super::STORAGE_ALIGNMENT;
use super::job::Job;
use crate::group::BufferId;

/// Leaves room for the positions that masked-off threads compute past the end.
const MAX_NARROW_INDEX: i64 = (1 << 31) - (1 << 24);

/// `expr`, which is over the symbols of `function`, with `sizes` in their place.
pub(super) fn bind(expr: &Expr, function: &Function, sizes: &[Expr]) -> Expr {
    bind_symbols(expr, &function.sizes, sizes)
}

fn bind_symbols(expr: &Expr, own: &Sizes, sizes: &[Expr]) -> Expr {
    expr.substitute(&mut |atom| {
        let Atom::Symbol(symbol) = atom else { return None };
        own.symbols.iter().position(|(own, _)| own == symbol).map(|position| sizes[position].clone())
    })
}

pub(super) struct Facts<'a> {
    members: &'a [Vec<Expr>],
    program: &'a Builder,
    largest: Sizes,
    pub target: &'a Target,
    /// In bytes, for each buffer.
    alignments: Vec<i64>,
    /// How many times the work of these members the whole launch is expected to have.
    pub launch_factor: f64,
    /// If not, as in an export, each guard multiplies the variants that must be made in advance.
    pub can_recompile: bool,
    /// In a tandem, the expected extents of the counters `slab` and `slice`, and the buffers that lie in a block's own memory.
    pub slabs: [i64; 2],
    pub on_chip: Vec<BufferId>,
    /// The threads of a block, if the barriers of another leg decide them.
    pub block: Option<i64>,
}

impl<'a> Facts<'a> {
    pub fn new(
        own: &Sizes,
        members: &'a [Vec<Expr>],
        program: &'a Builder,
        target: &'a Target,
        alignments: Vec<i64>,
    ) -> Self {
        let mut largest = own.clone();
        for (position, (_, hint)) in largest.symbols.iter_mut().enumerate() {
            *hint = members.iter().map(|sizes| program.sizes().hint(&sizes[position])).max().unwrap_or(0);
        }
        let (launch_factor, can_recompile, slabs, on_chip) = (1.0, true, [1; 2], Vec::new());
        Self {
            members,
            program,
            largest,
            target,
            alignments,
            launch_factor,
            can_recompile,
            slabs,
            on_chip,
            block: None,
        }
    }

    pub fn without_symbols(program: &'a Builder, target: &'a Target, alignments: Vec<i64>) -> Self {
        static ONE_MEMBER: [Vec<Expr>; 1] = [Vec::new()];
        Self::new(&Sizes::default(), &ONE_MEMBER, program, target, alignments)
    }

    /// How many jobs like this one a tandem is expected to do.
    pub fn copies(&self) -> i64 {
        self.slabs.iter().product()
    }

    pub fn has_ampere_instructions(&self) -> bool {
        matches!(self.target, Target::Gpu(gpu) if gpu.has_ampere_instructions())
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.target, Target::Gpu(_))
    }

    /// A CPU counts as one.
    pub fn multiprocessors(&self) -> i64 {
        if let Target::Gpu(gpu) = self.target { gpu.multiprocessors as i64 } else { 1 }
    }

    /// The expected value of `size` in the largest member. Only speed may depend on it.
    pub fn hint(&self, size: &Expr) -> i64 {
        self.largest.hint(size)
    }

    /// The least of the members' expected values of `size`. Only speed may depend on it.
    pub fn least_hint(&self, size: &Expr) -> i64 {
        self.values(size).iter().map(|value| self.program.sizes().hint(value)).min().unwrap_or(0)
    }

    /// The expected sum of `size` over the members. Only speed may depend on it.
    pub fn total(&self, size: &Expr) -> i64 {
        self.values(size).iter().map(|value| self.program.sizes().hint(value)).sum::<i64>() * self.copies()
    }

    /// As [`total`](Self::total), if the launch's other members were like these.
    pub fn launch_total(&self, size: &Expr) -> i64 {
        (self.total(size) as f64 * self.launch_factor).round() as i64
    }

    /// Whether `size <= limit` in every member. Sizes on the other side of the limit get a schedule of their own.
    pub fn at_most(&self, size: &Expr, limit: i64) -> bool {
        let values = self.values(size);
        let mut sizes = self.program.sizes();
        match values.iter().find(|value| sizes.hint(value) > limit) {
            Some(over) => sizes.at_most(over, &limit.into()),
            None => values.iter().all(|value| sizes.at_most(value, &limit.into())),
        }
    }

    /// Whether `size >= limit` in every member.
    pub fn at_least(&self, size: &Expr, limit: i64) -> bool {
        self.at_most(&(size * -1), -limit)
    }

    /// A bound on `size`: itself if it is constant, and otherwise the power of two that ends its size class.
    pub fn bound(&self, size: &Expr) -> i64 {
        const SMALLEST_CLASS: i64 = 64;
        size.as_const().unwrap_or_else(|| {
            let hint = self.values(size).iter().map(|value| self.program.sizes().hint(value)).max().unwrap_or(0);
            let class = (hint.max(SMALLEST_CLASS) as u64).next_power_of_two() as i64;
            if class > SMALLEST_CLASS {
                self.at_most(size, class / 2);
            }
            self.at_most(size, class);
            class
        })
    }

    /// Whether `factor` divides `size` in every member. Only a yes is guarded, since code for a no serves any size.
    pub fn divides(&self, factor: i64, size: &Expr) -> bool {
        let remainders: Vec<Expr> = self.values(size).iter().map(|value| value.modulo(factor)).collect();
        let mut sizes = self.program.sizes();
        remainders.iter().all(|rest| sizes.hint(rest) == 0)
            && remainders.iter().all(|rest| sizes.at_most(rest, &Expr::ZERO))
    }

    /// Whether `factor` divides `size` with no guard needed.
    pub fn always_divides(&self, factor: i64, size: &Expr) -> bool {
        self.values(size).iter().all(|value| value.modulo(factor) == 0)
    }

    /// The alignment of a buffer's first element in bytes, if the machine's vector accesses need one.
    pub fn alignment(&self, buffer: BufferId) -> Option<i64> {
        self.is_gpu().then(|| self.alignments.get(buffer).copied().unwrap_or(STORAGE_ALIGNMENT))
    }

    pub fn symbols(&self) -> impl Iterator<Item = Expr> {
        self.largest.symbols.iter().filter(|(symbol, _)| symbol.min.is_some()).map(|(symbol, _)| symbol.clone().into())
    }

    /// `i32` if every index of the job fits in it.
    pub fn index_dtype(&self, job: &Job) -> DType {
        if self.has_indices_up_to(job, MAX_NARROW_INDEX) { DType::I32 } else { DType::I64 }
    }

    /// Whether no index of the job, and nothing that is computed on the way to one, exceeds `limit` in magnitude.
    pub fn has_indices_up_to(&self, job: &Job, limit: i64) -> bool {
        // Nothing counts the points of a nest in one number.
        let group = &job.group;
        let mut bounds =
            if group.is_nest() { vec![group.rows(), group.row_length()] } else { vec![Expr::product(&group.axes)] };
        for expr in job
            .group
            .nodes
            .iter()
            .filter(|node| !matches!(node.kind, crate::group::Kind::Bits(_)))
            .flat_map(|node| node.exprs())
            .chain(job.group.writes.iter().map(|write| &write.index))
        {
            bounds.extend(magnitudes(expr));
        }
        bounds.sort();
        bounds.dedup();
        bounds.iter().all(|bound| self.at_most(bound, limit))
    }

    fn values(&self, size: &Expr) -> Vec<Expr> {
        self.members.iter().map(|sizes| bind_symbols(size, &self.largest, sizes)).collect()
    }
}

/// Bounds on the absolute values of `expr` and of all that is computed on the way to it.
pub(super) fn magnitudes(expr: &Expr) -> Vec<Expr> {
    let mut bounds = vec![magnitude(expr)];
    expr.visit(&mut |atom| {
        if let Atom::Binary(_, left, right) = atom {
            bounds.extend([magnitude(left), magnitude(right)]);
        }
    });
    bounds
}

/// A bound on the absolute value of `expr`, over sizes alone.
pub(super) fn magnitude(expr: &Expr) -> Expr {
    let of_atom = |atom: &Atom| match atom {
        Atom::Symbol(symbol) => {
            let value = Expr::from(symbol.clone());
            value.maximum(&value * -1)
        }
        Atom::Var(var) => &var.extent - 1,
        Atom::Binary(Binary::Div, dividend, divisor) if !divisor.has_vars() => magnitude(dividend).ceil_div(divisor),
        Atom::Binary(Binary::Mod, _, divisor) => magnitude(divisor),
        Atom::Binary(_, left, right) => magnitude(left).maximum(magnitude(right)),
    };
    let of_term = |term: primfuse_dialects::Term| {
        term.factors.iter().fold(Expr::from(term.coefficient.saturating_abs()), |product, atom| product * of_atom(atom))
    };
    expr.summands().map(of_term).sum()
}
