//! Giving calls the effects that their operators' schemas declare, where no trace has.

use std::sync::Arc;

use primfuse::ir::{Attr, Effects, Function, OpKind};
use pyo3::prelude::*;

use crate::torch::Torch;

/// Asks PyTorch about each call of `function`. One that it has no schema for stays as it is.
pub fn annotate(py: Python, mut function: Function) -> PyResult<Function> {
    let module = Torch::get(py)?.module.bind(py);
    for op in &mut function.body.ops {
        let OpKind::Aten(call) = &mut op.kind else { continue };
        let args: Vec<Vec<usize>> = call.args.iter().map(Attr::operands).collect();
        let declared = module.call_method1("declared_effects", (&*call.name, args, op.results.len()))?;
        if let Some((writes, aliases)) = declared.extract()? {
            Arc::make_mut(call).effects = Some(Effects { writes, aliases });
        }
    }
    Ok(function)
}
