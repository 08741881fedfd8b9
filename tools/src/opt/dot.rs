//! A program's data flow, for Graphviz.

use primfuse::ir::{Function, HostOp, Op, OpKind, Value};

/// One node for each input, op and output. A launch updates its buffers in place, so its edges have no direction.
pub(super) fn render(program: &Function) -> String {
    let mut lines = vec![format!("digraph {} {{", quote(&program.name)), "  node [shape=box, style=filled];".into()];
    let mut producers = vec![String::new(); program.types.len()];
    let mut add = |id: String, label: String, colour: &str, uses: &[Value], defines: &[Value], style: &str| {
        let label = defines.iter().fold(label, |label, &value| format!("{label}\n{}", program.ty(value)));
        lines.push(format!("  {id} [label={}, fillcolor={colour}];", quote(&label)));
        lines.extend(uses.iter().map(|value| format!("  {} -> {id}{style};", producers[value.index()])));
        defines.iter().for_each(|value| producers[value.index()] = id.clone());
    };
    for (position, &param) in program.body.params.iter().enumerate() {
        let name = program.param_label(position);
        add(format!("input{position}"), format!("%{name}"), "lightgrey", &[], &[param], "");
    }
    for (position, op) in program.body.ops.iter().enumerate() {
        let (colour, style) = match op.kind {
            OpKind::Aten(_) => ("lightsalmon", ""),
            OpKind::Host(HostOp::Launch { .. }) => ("lightblue", " [dir=none]"),
            _ => ("white", ""),
        };
        add(format!("op{position}"), label(op), colour, &op.operands, &op.results, style);
    }
    for (position, &result) in program.body.results.iter().enumerate() {
        add(format!("output{position}"), format!("output {position}"), "lightgrey", &[result], &[], "");
    }
    lines.join("\n") + "\n}\n"
}

fn label(op: &Op) -> String {
    let OpKind::Host(HostOp::Launch { members }) = &op.kind else { return op.kind.name().into() };
    let runs = members.chunk_by(|a, b| a.function == b.function);
    runs.fold("kernel.launch".into(), |label, run| format!("{label}\n{} x @{}", run.len(), run[0].function))
}

fn quote(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}
