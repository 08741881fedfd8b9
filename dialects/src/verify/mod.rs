//! The verifier: scoping, and each op's type rule. Every pass may rely on it, and must keep it true.

mod kernel;
mod mapping;
mod prims;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{
    Block, DType, Error, Expr, Function, FunctionKind, HostOp, Module, Op, OpKind, Prim, Result, Stage, Type, Value,
    ensure, interrupt, limits,
};

/// Checks a whole module.
pub fn verify(module: &Module) -> Result<()> {
    let (mut functions, mut programs) = (Functions::default(), 0);
    for function in &module.functions {
        let refuse = |message: String| Err(Error::invalid(message).at(&function.location));
        programs += usize::from(function.kind == FunctionKind::Program);
        if functions.insert(&function.name, function).is_some() {
            return refuse(format!("@{} is defined twice", function.name));
        } else if programs > 1 {
            return refuse("a module holds only one `func`".into());
        }
    }
    let check =
        |function: &Function| check_function(&functions, function).map_err(|error| error.at(&function.location));
    module.functions.iter().try_for_each(check)
}

type Functions<'m> = FxHashMap<&'m str, &'m Function>;

fn check_function(functions: &Functions, function: &Function) -> Result<()> {
    let is_program = |function: &Function| function.kind == FunctionKind::Program;
    ensure!(function.sizes.symbols.len() <= limits::SYMBOLS, "a function has at most {} symbols", limits::SYMBOLS);
    if let FunctionKind::Group { parallel, reduced, remaining, stage } = &function.kind {
        check_extents(function, &[&parallel[..], reduced].concat())?;
        if let Some(remaining) = remaining {
            ensure!(*stage >= Stage::Split, "only a group that is split has `remaining`");
            ensure!(kernel::is_over(remaining, parallel, 0), "`remaining` may name only the parallel axes");
        }
        if *stage == Stage::Mapped {
            mapping::check_mapping(function, parallel.len(), reduced.len())?;
        }
    }
    for &param in &function.body.params {
        let ty = function.ty(param);
        let accepted = match ty {
            Type::Tensor(tensor) => is_program(function) && tensor.layout.is_some(),
            Type::Size(_) | Type::Object => is_program(function),
            Type::Pointer(..) => !is_program(function),
            Type::Unknown | Type::Vector(..) => false,
        };
        ensure!(accepted, "{ty} cannot be a parameter of @{}", function.name);
        check_type(function, ty)?;
    }
    if let FunctionKind::Kernel { threads, cluster, .. } = function.kind {
        ensure!((1..=1024).contains(&threads) && (1..=16).contains(&cluster), "no GPU runs such a block or cluster");
        kernel::check_awaits(function)?;
    }
    ensure!(is_program(function) || function.body.results.is_empty(), "only a `func` returns values");
    check_block(functions, function, &function.body, &mut vec![false; function.types.len()])
}

fn check_block(functions: &Functions, function: &Function, block: &Block, visible: &mut [bool]) -> Result<()> {
    let all_visible = |values: &[Value], visible: &[bool]| {
        ensure!(values.iter().all(|value| visible[value.index()]), "a value is used where it is not defined");
        Ok::<(), Error>(())
    };
    block.params.iter().for_each(|param| visible[param.index()] = true);
    for op in &block.ops {
        let checked = all_visible(&op.operands, visible).and_then(|()| check_op(function, op));
        checked.and_then(|()| check_launch(functions, function, op)).map_err(|error| error.at(&op.location))?;
        op.regions.iter().try_for_each(|region| check_block(functions, function, region, visible))?;
        op.results.iter().for_each(|result| visible[result.index()] = true);
    }
    all_visible(&block.results, visible)?;
    for value in block.params.iter().chain(block.ops.iter().flat_map(|op| &op.results)) {
        visible[value.index()] = false;
    }
    Ok(())
}

fn check_type(function: &Function, ty: &Type) -> Result<()> {
    let Type::Tensor(tensor) = ty else {
        ensure!(!ty.dtype().is_some_and(DType::is_complex), "only a tensor can be complex, not {ty}");
        return Ok(());
    };
    check_extents(function, &tensor.shape)?;
    let strides = tensor.layout.as_ref().map_or(tensor.rank(), |layout| layout.strides.len());
    ensure!(strides == tensor.rank(), "{ty} needs one stride for each dimension");
    for (stride, extent) in tensor.layout.iter().flat_map(|layout| layout.strides.iter().zip(&tensor.shape)) {
        let distance = function.sizes.hint(stride).saturating_mul((function.sizes.hint(extent) - 1).max(0));
        ensure!(
            (0..=limits::ELEMENTS).contains(&distance),
            "{ty} has a stride that is negative, or spans over 2^48 elements"
        );
    }
    Ok(())
}

fn check_extents(function: &Function, shape: &[Expr]) -> Result<()> {
    limits::check_shape(shape)?;
    let mut elements: i64 = 1;
    for extent in shape {
        let hint = function.sizes.hint(extent);
        ensure!(hint >= 0 && !extent.has_vars(), "{extent} cannot be the extent of a dimension");
        elements = elements.saturating_mul(hint.max(1));
    }
    ensure!(elements <= limits::ELEMENTS, "the shape {shape:?} has more than 2^48 elements");
    Ok(())
}

fn check_launch(functions: &Functions, function: &Function, op: &Op) -> Result<()> {
    let OpKind::Host(HostOp::Launch { members }) = &op.kind else { return Ok(()) };
    let mut expected = Vec::new();
    for member in members {
        let name = &member.function;
        let callee = functions.get(&**name).filter(|callee| callee.kind != FunctionKind::Program);
        let callee = callee.ok_or_else(|| Error::invalid(format!("no group or kernel is named @{name}")))?;
        let symbols = callee.sizes.symbols.len();
        ensure!(member.sizes.len() == symbols, "@{name} takes {symbols} sizes, not {}", member.sizes.len());
        expected.extend(callee.body.params.iter().map(|&param| callee.ty(param).dtype()));
    }
    let given = op.operands.iter().map(|&operand| function.ty(operand).dtype());
    ensure!(given.eq(expected), "the tensors of a launch must match its members' parameters");
    Ok(())
}

/// An op's operand and result types, with the questions that type rules ask of them.
struct Signature<'f> {
    function: &'f Function,
    op: &'f Op,
    operands: SmallVec<[&'f Type; 4]>,
    results: SmallVec<[&'f Type; 4]>,
}

impl<'f> Signature<'f> {
    fn require(&self, holds: bool, rule: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.broken(rule)) }
    }

    fn broken(&self, rule: &str) -> Error {
        let list = |types: &[&Type]| types.iter().map(|ty| ty.to_string()).collect::<Vec<_>>().join(", ");
        let (name, operands, results) = (self.op.kind.name(), list(&self.operands), list(&self.results));
        Error::invalid(format!("`{name}` {rule}, but has the type ({operands}) -> ({results})"))
    }

    fn counts(&self, operands: impl std::ops::RangeBounds<usize>, results: usize) -> Result<()> {
        let holds = operands.contains(&self.operands.len()) && self.results.len() == results;
        self.require(holds, "needs another number of operands or results")
    }

    fn dtype(&self, ty: &Type) -> Result<DType> {
        ty.dtype().ok_or_else(|| self.broken("works on elements"))
    }
}

/// Checks one op's type rule, and that it belongs in this kind of function.
pub(crate) fn check_op(function: &Function, op: &Op) -> Result<()> {
    interrupt::checkpoint();
    let types = |values: &[Value]| values.iter().map(|&value| function.ty(value)).collect();
    let signature = Signature { function, op, operands: types(&op.operands), results: types(&op.results) };
    signature.results.iter().try_for_each(|ty| check_type(function, ty))?;
    let regions = match op.kind {
        OpKind::Kernel(crate::KernelOp::For) => 1,
        OpKind::Kernel(crate::KernelOp::If) => 2,
        _ => 0,
    };
    ensure!(op.regions.len() == regions, "`{}` has {regions} regions", op.kind.name());
    match (&op.kind, &function.kind) {
        (OpKind::Aten(call), FunctionKind::Program) => {
            call.effects.as_ref().map_or(Ok(()), |effects| effects.check(op.operands.len(), op.results.len()))
        }
        (OpKind::Scalar { op, .. }, _) => prims::check_scalar(&signature, *op),
        (OpKind::Prim(prim), FunctionKind::Program) => prims::check_tensor_prim(&signature, prim),
        (OpKind::Prim(prim @ (Prim::Constant { .. } | Prim::Size { .. } | Prim::Iota { .. })), _) => {
            kernel::check_source(&signature, prim)
        }
        (OpKind::Host(op), FunctionKind::Program) => kernel::check_host(&signature, op),
        (OpKind::Group(op), FunctionKind::Group { parallel, reduced, .. }) => {
            kernel::check_group(&signature, op, &[&parallel[..], reduced].concat())
        }
        (OpKind::Map(op), FunctionKind::Group { parallel, reduced, stage: Stage::Mapped, .. }) => {
            mapping::check_op(&signature, op, &[&parallel[..], reduced].concat())
        }
        (OpKind::Kernel(op), FunctionKind::Kernel { .. }) => kernel::check_kernel(&signature, op),
        _ => Err(Error::invalid(format!("`{}` cannot appear in this kind of function", op.kind.name()))),
    }
}
