//! Modules, functions, blocks and ops: SSA, with each function's values in one arena.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::{Atom, Error, Expr, Location, OpKind, Result, Stage, Symbol, Type};

/// An index into its function's arena of values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub u32);

impl Value {
    /// The position in [`Function::types`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One operation.
#[derive(Clone, Debug)]
pub struct Op {
    /// What it does.
    pub kind: OpKind,
    /// The values it uses.
    pub operands: SmallVec<[Value; 3]>,
    /// The values it defines.
    pub results: SmallVec<[Value; 1]>,
    /// The bodies of a loop or a branch.
    pub regions: Vec<Block>,
    /// Where the user wrote it.
    pub location: Location,
}

impl Op {
    /// Calls `visit` on this op and on those nested in it, in order.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Op)) {
        visit(self);
        self.regions.iter().for_each(|region| region.walk(visit));
    }
}

/// A sequence of ops. It sees the values of the blocks around it.
#[derive(Clone, Debug, Default)]
pub struct Block {
    /// The values it receives.
    pub params: Vec<Value>,
    /// Its ops, in order.
    pub ops: Vec<Op>,
    /// The values it returns.
    pub results: Vec<Value>,
}

impl Block {
    /// Calls `visit` on every op, nested ones included, in order.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Op)) {
        self.ops.iter().for_each(|op| op.walk(visit));
    }
}

/// A function's symbols, and what has been assumed about them.
///
/// A pass that must branch on a symbolic size follows the hints and records a guard. The result is valid for all
/// sizes that pass the guards; other sizes are compiled again, as the new hints.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sizes {
    /// Each symbol, with its hint: the value it had when the function was compiled.
    pub symbols: Vec<(Symbol, i64)>,
    /// Expressions that must not be negative.
    pub guards: Vec<Expr>,
}

impl Sizes {
    /// The value of `expr` under the hints, with indices at zero.
    pub fn hint(&self, expr: &Expr) -> i64 {
        let leaf = |atom: &Atom| match atom {
            Atom::Symbol(symbol) => self.symbols.iter().find(|(own, _)| own == symbol).map(|(_, hint)| *hint),
            _ => Some(0),
        };
        expr.evaluate(&leaf).unwrap_or(0)
    }

    /// Whether `left <= right`, guarding the answer if it is not proved.
    pub fn at_most(&mut self, left: &Expr, right: &Expr) -> bool {
        let slack = right - left;
        let holds = self.hint(&slack) >= 0;
        self.assume(if holds { slack } else { -slack - 1 });
        holds
    }

    /// Whether `left == right`, guarding the answer if it is not proved.
    pub fn equal(&mut self, left: &Expr, right: &Expr) -> bool {
        if left == right {
            return true;
        }
        let distance = (left - right).maximum(right - left);
        self.at_most(&distance, &Expr::ZERO)
    }

    /// Records that `guard` must not be negative.
    pub fn assume(&mut self, guard: Expr) {
        if !guard.is_non_negative() && !self.guards.contains(&guard) {
            self.guards.push(guard);
        }
    }
}

/// Which stage a function belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum FunctionKind {
    /// Ops on whole tensors, or launches once fused.
    Program,
    /// A fusion group: scalar expressions over a domain.
    Group {
        /// The extents of the axes along which results are independent: axes `0..parallel.len()`.
        parallel: Vec<Expr>,
        /// The extents of the remaining axes, which every reduction of the group runs over.
        reduced: Vec<Expr>,
        /// For a chunk of a split row: how much of the row is left from the chunk's start, over the parallel axes.
        remaining: Option<Expr>,
        /// How far it is scheduled.
        stage: Stage,
    },
    /// The code of one thread. Its parameters are global pointers, and it also receives each of its symbols.
    Kernel {
        /// How many blocks run, over the kernel's own symbols. A multiple of `cluster`.
        blocks: Expr,
        /// Threads a block: 1 on a CPU, a multiple of 32 on a GPU.
        threads: usize,
        /// Consecutive blocks that run together and may read each other's shared memory.
        cluster: usize,
    },
}

/// A program, group or kernel.
#[derive(Clone, Debug)]
pub struct Function {
    /// Unique in its module.
    pub name: Arc<str>,
    /// Its stage.
    pub kind: FunctionKind,
    /// Its symbols.
    pub sizes: Sizes,
    /// The arena: the type of each value.
    pub types: Vec<Type>,
    /// The user's names for the first parameters.
    pub param_names: Vec<String>,
    /// Its parameters, ops and results.
    pub body: Block,
    /// Where the user wrote it.
    pub location: Location,
}

impl Function {
    /// A function with nothing in it.
    pub fn new(name: &str, kind: FunctionKind) -> Self {
        let (sizes, body, location) = Default::default();
        Self { name: name.into(), kind, sizes, types: Vec::new(), param_names: Vec::new(), body, location }
    }

    /// The type of `value`.
    pub fn ty(&self, value: Value) -> &Type {
        &self.types[value.index()]
    }

    /// What messages call the parameter at `position`: the user's name for it, or else that position.
    pub fn param_label(&self, position: usize) -> String {
        self.param_names.get(position).filter(|name| !name.is_empty()).cloned().unwrap_or_else(|| position.to_string())
    }

    /// Adds a value to the arena.
    pub fn new_value(&mut self, ty: Type) -> Value {
        self.types.push(ty);
        Value(self.types.len() as u32 - 1)
    }

    /// For each value, the op of the outermost block that defines it.
    pub fn definitions(&self) -> Vec<Option<&Op>> {
        let mut definitions = vec![None; self.types.len()];
        for op in &self.body.ops {
            op.results.iter().for_each(|result| definitions[result.index()] = Some(op));
        }
        definitions
    }

    /// Removes the pure ops whose results nothing uses.
    pub fn remove_dead_ops(&mut self) {
        keep_live_ops(&mut self.body, &mut vec![false; self.types.len()]);
    }
}

/// Drops the dead ops of `block`, and marks what the others use as `live`.
fn keep_live_ops(block: &mut Block, live: &mut [bool]) {
    block.results.iter().for_each(|result| live[result.index()] = true);
    block.ops.reverse();
    block.ops.retain_mut(|op| {
        let needed = op.kind.has_effects() || op.results.iter().any(|result| live[result.index()]);
        if needed {
            op.operands.iter().for_each(|operand| live[operand.index()] = true);
            op.regions.iter_mut().for_each(|region| keep_live_ops(region, live));
        }
        needed
    });
    block.ops.reverse();
}

/// One program, and the groups or kernels that it launches.
#[derive(Clone, Debug, Default)]
pub struct Module {
    /// In any order.
    pub functions: Vec<Function>,
}

impl Module {
    /// The program.
    pub fn main(&self) -> Result<&Function> {
        Ok(&self.functions[self.main_position()?])
    }

    /// The program, to rewrite.
    pub fn main_mut(&mut self) -> Result<&mut Function> {
        let position = self.main_position()?;
        Ok(&mut self.functions[position])
    }

    fn main_position(&self) -> Result<usize> {
        let position = self.functions.iter().position(|function| function.kind == FunctionKind::Program);
        position.ok_or_else(|| Error::invalid("the module has no `func`"))
    }
}

impl From<Function> for Module {
    fn from(function: Function) -> Self {
        Self { functions: vec![function] }
    }
}
