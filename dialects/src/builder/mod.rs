//! Building functions op by op.

mod tensor;
mod val;

use std::cell::{Cell, RefCell, RefMut};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
pub use val::{IntoVal, Val};

use crate::verify::check_op;
use crate::{Block, Error, Function, Location, Op, OpKind, Result, Sizes, Type, Value};

type OpKey = (OpKind, SmallVec<[Value; 3]>, Type);

#[derive(Default)]
struct Scope {
    block: Block,
    shared: FxHashMap<OpKey, Value>,
}

/// Appends ops to a function, checking each and reusing an equal one where there is one.
///
/// The first error is kept for [`Builder::take_error`] or [`Builder::finish`], so that formulas need no `?`.
pub struct Builder {
    function: RefCell<Function>,
    scopes: RefCell<Vec<Scope>>,
    location: RefCell<Location>,
    approximate: Cell<bool>,
    error: RefCell<Option<Error>>,
}

impl Builder {
    /// Starts an empty function with the name, kind, sizes and location of `header`.
    pub fn new(header: &Function) -> Self {
        let function = Function {
            sizes: header.sizes.clone(),
            location: header.location.clone(),
            ..Function::new(&header.name, header.kind.clone())
        };
        let (location, approximate, error) = Default::default();
        Self { function: function.into(), scopes: vec![Scope::default()].into(), location, approximate, error }
    }

    /// Adds a parameter to the function. An empty `name` leaves it numbered.
    pub fn param(&self, name: &str, ty: impl Into<Type>) -> Val<'_> {
        let mut function = self.function.borrow_mut();
        let value = function.new_value(ty.into());
        function.param_names.push(name.into());
        self.scopes.borrow_mut()[0].block.params.push(value);
        self.val(value)
    }

    /// Adds the parameters of `function`, and returns each with its counterpart here.
    pub fn copy_params(&self, function: &Function) -> Vec<(Value, Val<'_>)> {
        let names = function.param_names.iter().map(String::as_str).chain(std::iter::repeat(""));
        let copy = |(&param, name): (&Value, &str)| (param, self.param(name, function.ty(param).clone()));
        function.body.params.iter().zip(names).map(copy).collect()
    }

    /// A handle on a value that this builder made.
    pub fn val(&self, value: Value) -> Val<'_> {
        Val { builder: self, value }
    }

    /// The location that new ops are given.
    pub fn location(&self) -> Location {
        self.location.borrow().clone()
    }

    /// Sets the location of the ops that follow.
    pub fn set_location(&self, location: &Location) {
        self.location.replace(location.clone());
    }

    /// Sets whether the `f32` ops that follow are marked `approx`, and returns the old setting.
    pub fn set_approximate(&self, approximate: bool) -> bool {
        self.approximate.replace(approximate)
    }

    /// The function's symbols, to query and guard. Drop the borrow before building on.
    pub fn sizes(&self) -> RefMut<'_, Sizes> {
        RefMut::map(self.function.borrow_mut(), |function| &mut function.sizes)
    }

    /// Appends an op with one result.
    pub fn op(&self, kind: impl Into<OpKind>, operands: &[Val], ty: impl Into<Type>) -> Val<'_> {
        let (kind, ty) = (kind.into(), ty.into());
        if !kind.is_shareable() {
            return self.op_with(kind, operands, vec![ty], Vec::new())[0];
        }
        let key = (kind, operands.iter().map(|operand| operand.value).collect(), ty);
        if let Some(&value) = self.scopes.borrow().iter().find_map(|scope| scope.shared.get(&key)) {
            return self.val(value);
        }
        let result = self.op_with(key.0.clone(), operands, vec![key.2.clone()], Vec::new())[0];
        if self.error.borrow().is_none() {
            self.innermost().shared.insert(key, result.value);
        }
        result
    }

    /// Appends an op with no result.
    pub fn effect(&self, kind: impl Into<OpKind>, operands: &[Val]) {
        self.op_with(kind, operands, Vec::new(), Vec::new());
    }

    /// Appends an op with any number of results and regions.
    pub fn op_with(
        &self,
        kind: impl Into<OpKind>,
        operands: &[Val],
        types: Vec<Type>,
        regions: Vec<Block>,
    ) -> Vec<Val<'_>> {
        let op = Op {
            kind: kind.into(),
            operands: operands.iter().map(|operand| operand.value).collect(),
            results: types.into_iter().map(|ty| self.function.borrow_mut().new_value(ty)).collect(),
            regions,
            location: self.location.borrow().clone(),
        };
        let results = op.results.iter().map(|&result| self.val(result)).collect();
        let checked = check_op(&self.function.borrow(), &op);
        match checked {
            Ok(()) => self.innermost().block.ops.push(op),
            Err(error) => self.fail(error),
        }
        results
    }

    /// Builds a region with parameters of these types; `body` returns what it yields.
    pub fn region<'b>(&'b self, params: Vec<Type>, body: impl FnOnce(&[Val<'b>]) -> Vec<Val<'b>>) -> Block {
        let params: Vec<Value> = params.into_iter().map(|ty| self.function.borrow_mut().new_value(ty)).collect();
        self.scopes.borrow_mut().push(Scope::default());
        let results = body(&params.iter().map(|&param| self.val(param)).collect::<Vec<_>>());
        let ops = self.scopes.borrow_mut().pop().unwrap_or_default().block.ops;
        Block { params, ops, results: results.iter().map(|result| result.value).collect() }
    }

    /// The kind and operands of the op that defines `val`, if the outermost block holds it.
    pub fn definition(&self, val: Val) -> Option<(OpKind, Vec<Val<'_>>)> {
        let scopes = self.scopes.borrow();
        let mut earlier = scopes[0].block.ops.as_slice();
        // Results are numbered in the order of their ops, but ops without results cannot be searched by them.
        let op = loop {
            let (first_half, second_half) = earlier.split_at(earlier.len() / 2);
            let defining = second_half.iter().position(|op| !op.results.is_empty());
            earlier = match defining.map(|at| (&second_half[at], &second_half[at + 1..])) {
                Some((op, _)) if op.results.contains(&val.value) => break op,
                Some((op, later)) if op.results[0] < val.value => later,
                _ if first_half.is_empty() => return None,
                _ => first_half,
            };
        };
        Some((op.kind.clone(), op.operands.iter().map(|&operand| self.val(operand)).collect()))
    }

    /// Whether `val` comes from one of the last few ops, and none since has used it.
    pub fn is_unused(&self, val: Val) -> bool {
        const REACH: usize = 64;
        let scopes = self.scopes.borrow();
        let mut latest = scopes[0].block.ops.iter().rev().take(REACH);
        let touches =
            |op: &&Op| op.results.contains(&val.value) || op.operands.contains(&val.value) || !op.regions.is_empty();
        latest.find(touches).is_some_and(|op| op.results.contains(&val.value))
    }

    /// Records an error at the current location, unless there is one already.
    pub fn fail(&self, error: Error) {
        self.error.borrow_mut().get_or_insert(error.at(&self.location.borrow()));
    }

    /// Returns and forgets the first error. Values built since it arose must not be used.
    pub fn take_error(&self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// Ends the function, without the pure ops that `results` do not need.
    pub fn finish(&self, results: &[Val]) -> Result<Function> {
        self.take_error()?;
        let mut function = self.function.borrow().clone();
        function.body = std::mem::take(&mut *self.innermost()).block;
        function.body.results = results.iter().map(|result| result.value).collect();
        function.remove_dead_ops();
        Ok(function)
    }

    fn innermost(&self) -> RefMut<'_, Scope> {
        RefMut::map(self.scopes.borrow_mut(), |scopes| scopes.last_mut().expect("the function's own scope stays"))
    }
}
