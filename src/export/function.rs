//! The changes that make a function fit to be saved.

use std::sync::Arc;

use primfuse_dialects::{Attr, Call, Device, Function, Op, OpKind, Type};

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
    for op in &mut function.body.ops {
        let OpKind::Aten(call) = &mut op.kind else { continue };
        let Call { args, keywords, .. } = Arc::make_mut(call);
        let attrs = args.iter_mut().chain(keywords.iter_mut().map(|(_, attr)| attr));
        attrs.filter(|attr| matches!(attr, Attr::Device(_))).for_each(|attr| *attr = Attr::Device(device));
    }
    function
}
