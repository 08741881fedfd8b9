//! The changes that make a function fit to be saved.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use primfuse_dialects::{Atom, Attr, Call, Device, Expr, Function, Op, OpKind, Prim, Type, Value};

/// Makes each result a new row-major tensor, which the caller can then allocate. A copy fuses into its producer.
pub(super) fn copy_results(function: &mut Function) {
    let keywords = vec![("memory_format".into(), Attr::Word("contiguous_format".into()))];
    let clone = Arc::new(Call::new("aten.clone.default", vec![Attr::Operand(0)], keywords));
    for position in 0..function.body.results.len() {
        let result = function.body.results[position];
        if matches!(function.ty(result), Type::Size(_) | Type::Object) {
            continue;
        }
        let producer = function.body.ops.iter().find(|op| op.results.contains(&result));
        let location = producer.map_or(&function.location, |op| &op.location).clone();
        let copy = function.new_value(Type::Unknown);
        let (kind, operands, results) = (OpKind::Aten(clone.clone()), [result][..].into(), [copy].into());
        function.body.ops.push(Op { kind, operands, results, regions: Vec::new(), location });
        function.body.results[position] = copy;
    }
}

/// `function` with all its tensors on `device`, those that it makes itself too, and its parameters in memory.
pub(super) fn placed_on(function: &Function, device: Device) -> Function {
    let mut function = function.clone();
    for ty in &mut function.types {
        if let Type::Tensor(tensor) = ty {
            Arc::make_mut(tensor).device = device;
        }
    }
    for param in &function.body.params {
        if let Some(tensor) = function.types[param.index()].as_tensor().filter(|tensor| tensor.layout.is_none()) {
            function.types[param.index()] = tensor.contiguous().into();
        }
    }
    let attrs = function.body.ops.iter_mut().flat_map(attrs_of);
    attrs.filter(|attr| matches!(attr, Attr::Device(_))).for_each(|attr| *attr = Attr::Device(device));
    function
}

/// The positions of the parameters that a function of prims writes to.
pub(super) fn updated_params(function: &Function) -> BTreeSet<usize> {
    let mut params: HashMap<Value, usize> = function.body.params.iter().copied().zip(0..).collect();
    let mut updated = BTreeSet::new();
    for op in &function.body.ops {
        match (&op.kind, op.operands.first().and_then(|base| params.get(base))) {
            (OpKind::Prim(Prim::AsStrided), Some(&param)) => _ = params.insert(op.results[0], param),
            (OpKind::Prim(Prim::WriteBack), Some(&param)) => _ = updated.insert(param),
            _ => {}
        }
    }
    updated
}

/// `function` with the hints at `point`. The symbols that are `pinned` become those constants.
pub(super) fn at_sizes(mut function: Function, point: &[i64], pinned: &[bool]) -> Function {
    let mut constants = HashMap::new();
    for (((symbol, hint), &value), &is_pinned) in function.sizes.symbols.iter_mut().zip(point).zip(pinned) {
        if is_pinned { _ = constants.insert(symbol.clone(), value) } else { *hint = value }
    }
    if constants.is_empty() {
        return function;
    }
    let constant = |atom: &Atom| if let Atom::Symbol(symbol) = atom { constants.get(symbol).copied() } else { None };
    let pin = |size: &mut Expr| *size = size.substitute(&mut |atom| constant(atom).map(Expr::from));
    function.sizes.guards.iter_mut().for_each(pin);
    for ty in &mut function.types {
        match ty {
            Type::Size(size) => pin(size),
            Type::Tensor(tensor) => {
                let tensor = Arc::make_mut(tensor);
                let layout = tensor.layout.iter_mut().flat_map(|own| own.strides.iter_mut().chain([&mut own.offset]));
                tensor.shape.iter_mut().chain(layout).for_each(pin);
            }
            _ => {}
        }
    }
    for op in &mut function.body.ops {
        let mut attrs = attrs_of(op);
        while let Some(attr) = attrs.pop() {
            match attr {
                Attr::Int(size) => pin(size),
                Attr::List(items) => attrs.extend(items),
                _ => {}
            }
        }
    }
    function
}

/// The arguments of an aten op.
fn attrs_of(op: &mut Op) -> Vec<&mut Attr> {
    let OpKind::Aten(call) = &mut op.kind else { return Vec::new() };
    let Call { args, keywords, .. } = Arc::make_mut(call);
    args.iter_mut().chain(keywords.iter_mut().map(|(_, attr)| attr)).collect()
}
