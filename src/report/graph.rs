//! Reads the launches and opaque ops, and what flows between them, off a scheduled program.

use std::collections::{BTreeSet, HashMap};

use primfuse_dialects::{
    Function, FunctionKind, GroupOp, HostOp, KernelOp, Location, Member, Op, OpKind, Prim, Reducer, Space, TensorType,
    Type, Value, interrupt,
};
use primfuse_passes::TANDEM_JOINT;

use super::traffic::{Traffic, bytes, member_sizes};
use crate::pipeline::Stages;
use crate::{Result, is_library_work, op_label, runs_bodies};

/// One launch or opaque op.
pub(super) struct Node {
    pub work: Work,
    pub location: Location,
    /// Those of the tensors that it reads, and of those that it writes.
    pub shapes: String,
    /// Read and written. A tensor of which it takes a few rows counts only those.
    pub bytes: [i64; 2],
    /// The positions of the earlier nodes whose results it reads.
    pub sources: BTreeSet<usize>,
}

pub(super) enum Work {
    Launch {
        kernels: Vec<String>,
        ops: String,
        schedule: String,
    },
    /// A product, convolution or attention.
    Library {
        name: String,
    },
    Opaque {
        name: String,
        reason: String,
    },
    Bodies {
        name: String,
    },
}

impl Node {
    pub fn title(&self) -> String {
        match &self.work {
            Work::Launch { kernels, .. } => format!("kernel {}", kernels.join(" + ")),
            Work::Library { name } => format!("a library runs {name}"),
            Work::Opaque { name, .. } => format!("PyTorch runs {name}"),
            Work::Bodies { name } => format!("{name} calls compiled bodies"),
        }
    }

    pub fn details(&self) -> Vec<(&'static str, String)> {
        let mut details = match &self.work {
            Work::Launch { ops, schedule, .. } => vec![("ops", ops.clone()), ("schedule", schedule.clone())],
            Work::Opaque { reason, .. } => vec![("reason", reason.clone())],
            Work::Library { .. } | Work::Bodies { .. } => Vec::new(),
        };
        details.extend(self.location.is_known().then(|| ("source", line(&self.location))));
        let [read, written] = self.bytes;
        details.extend([("shapes", self.shapes.clone()), ("bytes", format!("{read} read, {written} written"))]);
        details
    }
}

/// A place without the number of its node, so that it is the same in every layer.
pub(super) fn line(location: &Location) -> String {
    let within_package = |file: &str| file.rsplit("site-packages/").next().map(Into::into);
    let place = Location { file: location.file.as_deref().and_then(within_package), node: None, ..location.clone() };
    match location.op() {
        Some(op) if place.is_known() => format!("{place} ({op})"),
        op => op.map_or_else(|| place.to_string(), String::from),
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
    let (traffic, mut nodes) = (Traffic::new(&stages.fused, &stages.scheduled)?, Vec::new());
    for op in &program.body.ops {
        interrupt::checkpoint();
        let (work, touched) = match &op.kind {
            OpKind::Host(HostOp::Launch { members }) => launch(program, op, members, &kernels),
            OpKind::Aten(call) => {
                let name: String = op_label(&call.name).into();
                let reason = reasons.get(&(&call.name, op.location.to_string())).copied();
                let reason = match primfuse_passes::has_ref(&name) {
                    true => reason.unwrap_or("its ref leaves this call to PyTorch").into(),
                    false => "it has no ref".into(),
                };
                let work = match name {
                    name if runs_bodies(&call.name) => Work::Bodies { name },
                    name if is_library_work(&name) => Work::Library { name },
                    name => Work::Opaque { name, reason },
                };
                (work, [op.operands.iter().copied().collect(), op.results.iter().copied().collect()])
            }
            OpKind::Prim(Prim::AsStrided) => {
                bases[op.results[0].index()] = bases[op.operands[0].index()];
                continue;
            }
            _ => continue,
        };
        let [read, written]: &[Touched; 2] = &touched;
        let sources = read.iter().flat_map(|value| &writers[bases[value.index()]]).copied().collect();
        for value in written {
            let writers = &mut writers[bases[value.index()]];
            // An update in place stands for the earlier writers, which are its own sources.
            if read.contains(value) {
                writers.clear();
            }
            writers.insert(nodes.len());
        }
        let shapes = format!("{} -> {}", shapes(program, read), shapes(program, written));
        let most = traffic.of(op);
        let bytes =
            [0, 1].map(|side| touched[side].iter().map(|&value| bytes(program, value)).sum::<i64>().min(most[side]));
        nodes.push(Node { work, location: op.location.clone(), shapes, bytes, sources });
    }
    Ok(nodes)
}

type Touched = BTreeSet<Value>;

/// The launch's description, and what it reads and writes.
fn launch(program: &Function, op: &Op, members: &[Member], kernels: &HashMap<&str, Summary>) -> (Work, [Touched; 2]) {
    let (mut touched, mut blocks) = ([Touched::new(), Touched::new()], 0);
    let mut operands = op.operands.iter();
    for member in members {
        let kernel = &kernels[&*member.function];
        for (param, &operand) in kernel.function.body.params.iter().zip(&mut operands) {
            touched[0].extend(kernel.loaded.contains(param).then_some(operand));
            touched[1].extend(kernel.stored.contains(param).then_some(operand));
        }
        let sizes = member_sizes(program, member, kernel.function);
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
    (Work::Launch { kernels: names.iter().map(|&name| name.into()).collect(), ops: ops.join("; "), schedule }, touched)
}

/// The types of the first few tensors.
fn shapes(program: &Function, tensors: &Touched) -> String {
    const MAX_SHOWN: usize = 4;
    let spell = |ty: &TensorType| {
        let extents: Vec<i64> = ty.shape.iter().map(|extent| program.sizes.hint(extent)).collect();
        format!("{}{extents:?}", ty.dtype)
    };
    let types: Vec<&TensorType> = tensors.iter().filter_map(|&value| Some(&**program.ty(value).as_tensor()?)).collect();
    let more = (types.len() > MAX_SHOWN).then(|| format!("and {} more", types.len() - MAX_SHOWN));
    types.into_iter().take(MAX_SHOWN).map(spell).chain(more).collect::<Vec<_>>().join(" ")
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
        let mut own = Vec::from_iter(stem.split(TANDEM_JOINT).filter_map(|name| groups.get(name)));
        own.dedup_by_key(|group| &group.name);
        let own = groups.get(&*function.name).map_or(own, |group| vec![group]);
        let ops = Vec::from_iter(own.into_iter().map(|group| ops_of(group))).join("; then ");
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
            OpKind::Group(GroupOp::Sort) => "sort".into(),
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
