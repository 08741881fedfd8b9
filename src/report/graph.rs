//! Reads the launches and opaque ops, and what flows between them, off a scheduled program.

use std::collections::{BTreeSet, HashMap};

use primfuse_dialects::{
    Function, FunctionKind, GroupOp, HostOp, KernelOp, Location, Member, Op, OpKind, Prim, Reducer, Space, Type, Value,
    interrupt,
};

use crate::pipeline::Stages;
use crate::{Result, op_label, runs_bodies};

/// One launch or opaque op.
pub(super) struct Node {
    pub work: Work,
    pub location: Location,
    /// The positions of the earlier nodes whose results it reads.
    pub sources: BTreeSet<usize>,
}

pub(super) enum Work {
    Launch { kernels: Vec<String>, ops: String, schedule: String, bytes_read: i64, bytes_written: i64 },
    Opaque { name: String, reason: String },
    Bodies { name: String },
}

impl Node {
    pub fn title(&self) -> String {
        match &self.work {
            Work::Launch { kernels, .. } => format!("kernel {}", kernels.join(" + ")),
            Work::Opaque { name, .. } => format!("PyTorch runs {name}"),
            Work::Bodies { name } => format!("{name} calls compiled bodies"),
        }
    }

    pub fn details(&self) -> Vec<(&'static str, String)> {
        let mut details = match &self.work {
            Work::Launch { ops, schedule, bytes_read, bytes_written, .. } => vec![
                ("ops", ops.clone()),
                ("schedule", schedule.clone()),
                ("bytes", format!("{bytes_read} read, {bytes_written} written")),
            ],
            Work::Opaque { reason, .. } => vec![("reason", reason.clone())],
            Work::Bodies { .. } => Vec::new(),
        };
        details.extend(self.location.is_known().then(|| ("source", self.location.to_string())));
        details
    }
}

pub(super) fn nodes(stages: &Stages) -> Result<Vec<Node>> {
    let program = stages.scheduled.main()?;
    let groups: HashMap<_, _> = stages.fused.functions.iter().map(|group| (&*group.name, group)).collect();
    let kernels = stages.scheduled.functions.iter().map(|function| (&*function.name, Summary::new(function, &groups)));
    let kernels: HashMap<_, _> = kernels.collect();
    let mut bases: Vec<usize> = (0..program.types.len()).collect();
    let mut writers: Vec<BTreeSet<usize>> = vec![BTreeSet::new(); program.types.len()];
    let kept = stages.kept_calls.iter();
    let reasons: HashMap<_, _> = kept.map(|kept| ((&kept.name, kept.location.to_string()), &*kept.reason)).collect();
    let mut nodes = Vec::new();
    for op in &program.body.ops {
        interrupt::checkpoint();
        let (work, read, written): (_, Vec<Value>, Vec<Value>) = match &op.kind {
            OpKind::Host(HostOp::Launch { members }) => launch(program, op, members, &kernels),
            OpKind::Aten(call) => {
                let name = op_label(&call.name).into();
                let reason = reasons.get(&(&call.name, op.location.to_string())).copied();
                let reason = match primfuse_passes::has_ref(op_label(&call.name)) {
                    true => reason.unwrap_or("its ref leaves this call to PyTorch").into(),
                    false => "it has no ref".into(),
                };
                let work = if runs_bodies(&call.name) { Work::Bodies { name } } else { Work::Opaque { name, reason } };
                (work, op.operands.to_vec(), op.results.to_vec())
            }
            OpKind::Prim(Prim::AsStrided) => {
                bases[op.results[0].index()] = bases[op.operands[0].index()];
                continue;
            }
            _ => continue,
        };
        let sources = read.iter().flat_map(|value| &writers[bases[value.index()]]).copied().collect();
        for value in written {
            let writers = &mut writers[bases[value.index()]];
            // An update in place stands for the earlier writers, which are its own sources.
            if read.contains(&value) {
                writers.clear();
            }
            writers.insert(nodes.len());
        }
        nodes.push(Node { work, location: op.location.clone(), sources });
    }
    Ok(nodes)
}

/// The launch's description, and the tensors that it reads and writes.
fn launch(
    program: &Function,
    op: &Op,
    members: &[Member],
    kernels: &HashMap<&str, Summary>,
) -> (Work, Vec<Value>, Vec<Value>) {
    let (mut read, mut written, mut blocks) = (BTreeSet::new(), BTreeSet::new(), 0);
    let mut operands = op.operands.iter();
    for member in members {
        let kernel = &kernels[&*member.function];
        for (param, &operand) in kernel.function.body.params.iter().zip(&mut operands) {
            read.extend(kernel.loaded.contains(param).then_some(operand));
            written.extend(kernel.stored.contains(param).then_some(operand));
        }
        let mut sizes = kernel.function.sizes.clone();
        sizes.symbols.iter_mut().zip(&member.sizes).for_each(|((_, hint), size)| *hint = program.sizes.hint(size));
        if let FunctionKind::Kernel { blocks: own, .. } = &kernel.function.kind {
            blocks += sizes.hint(own);
        }
    }
    let names: BTreeSet<&str> = members.iter().map(|member| &*member.function).collect();
    let ops: Vec<&str> = names.iter().map(|name| kernels[name].ops.as_str()).collect();
    let mut schedule = format!("{blocks} × {}", names.first().map_or("", |name| &kernels[name].block));
    if members.len() > 1 {
        schedule += &format!(", for {} members", members.len());
    }
    let bytes = |values: &BTreeSet<Value>| values.iter().map(|&value| bytes(program, value)).sum();
    let work = Work::Launch {
        kernels: names.iter().map(|&name| name.into()).collect(),
        ops: ops.join("; "),
        schedule,
        bytes_read: bytes(&read),
        bytes_written: bytes(&written),
    };
    (work, read.into_iter().collect(), written.into_iter().collect())
}

/// The size of a tensor's distinct elements.
fn bytes(program: &Function, value: Value) -> i64 {
    let Type::Tensor(tensor) = program.ty(value) else { return 0 };
    let strides = tensor.layout.iter().flat_map(|layout| &layout.strides);
    let extents = tensor.shape.iter().zip(strides).filter(|(_, stride)| **stride != 0);
    extents.map(|(extent, _)| program.sizes.hint(extent)).product::<i64>() * tensor.dtype.size() as i64
}

/// What a report says of one scheduled kernel.
struct Summary<'m> {
    function: &'m Function,
    loaded: BTreeSet<Value>,
    stored: BTreeSet<Value>,
    /// What its group computes.
    ops: String,
    /// What one of its blocks is like.
    block: String,
}

impl<'m> Summary<'m> {
    fn new(function: &'m Function, groups: &HashMap<&str, &Function>) -> Self {
        let (mut loaded, mut stored, mut lanes, mut shared_bytes) = (BTreeSet::new(), BTreeSet::new(), 1, 0);
        function.body.walk(&mut |op| match op.kind {
            OpKind::Kernel(KernelOp::Load { .. }) => {
                loaded.insert(op.operands[0]);
                lanes = function.ty(op.results[0]).lanes().max(lanes);
            }
            OpKind::Kernel(KernelOp::CopyAsync) => {
                loaded.insert(op.operands[2]);
            }
            OpKind::Kernel(KernelOp::Store { .. } | KernelOp::Atomic { .. }) => {
                stored.insert(op.operands[0]);
                lanes = function.ty(op.operands[2]).lanes().max(lanes);
            }
            OpKind::Kernel(KernelOp::Shared { elements }) => {
                if let Type::Pointer(dtype, Space::Shared) = function.ty(op.results[0]) {
                    shared_bytes += elements * dtype.size();
                }
            }
            _ => {}
        });
        let FunctionKind::Kernel { threads, cluster, .. } = function.kind else {
            return Self { function, loaded, stored, ops: String::new(), block: String::new() };
        };
        let facts = [
            Some(if threads > 1 { format!("block of {threads} threads") } else { "block".into() }),
            (cluster > 1).then(|| format!("clusters of {cluster}")),
            (lanes > 1).then(|| format!("vectors of {lanes}")),
            (shared_bytes > 0).then(|| format!("{shared_bytes} bytes on chip")),
        ];
        // A group's second and later kernels have a suffix.
        let stem = function.name.rsplit_once("_k").map_or(&*function.name, |(stem, _)| stem);
        let ops = groups.get(&*function.name).or(groups.get(stem)).map_or(String::new(), |group| ops_of(group));
        Self { function, loaded, stored, ops, block: facts.into_iter().flatten().collect::<Vec<_>>().join(", ") }
    }
}

/// The group's ops in order of first use, with their counts.
fn ops_of(group: &Function) -> String {
    let mut counts: Vec<(String, usize)> = Vec::new();
    for op in &group.body.ops {
        let name = match &op.kind {
            OpKind::Scalar { op, .. } => op.to_string(),
            OpKind::Group(GroupOp::Reduce { kind }) => format!("reduce {kind}"),
            OpKind::Group(GroupOp::State { reducer: Reducer::Dot, .. }) => "product".into(),
            OpKind::Group(GroupOp::Scan { combine }) => format!("scan {combine}"),
            _ => continue,
        };
        match counts.iter_mut().find(|(own, _)| *own == name) {
            Some((_, count)) => *count += 1,
            None => counts.push((name, 1)),
        }
    }
    let words = counts.into_iter().map(|(name, count)| if count > 1 { format!("{name} ×{count}") } else { name });
    Some(words.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty()).unwrap_or("copy".into())
}
