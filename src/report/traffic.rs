//! The bytes that a launch really touches, which for a gather are far fewer than its tensors hold.

use std::collections::{HashMap, HashSet};

use primfuse_dialects::{Function, HostOp, Member, Module, Op, OpKind, Sizes, Type, Value};
use primfuse_passes::bytes_touched;

use crate::Result;

/// What each group reads and writes at most, for the groups that became one kernel.
pub(super) struct Traffic<'m>(HashMap<&'m Member, [i64; 2]>);

impl<'m> Traffic<'m> {
    pub fn new(fused: &'m Module, scheduled: &Module) -> Result<Self> {
        let groups: HashMap<_, _> = fused.functions.iter().map(|group| (&*group.name, group)).collect();
        let later_kernels = scheduled.functions.iter().filter(|kernel| !groups.contains_key(&*kernel.name));
        let split: HashSet<&str> = later_kernels.filter_map(|kernel| Some(kernel.name.rsplit_once("_k")?.0)).collect();
        let (program, mut known) = (fused.main()?, HashMap::<_, [i64; 2]>::new());
        for op in &program.body.ops {
            let mut operands = op.operands.iter();
            for member in members(op) {
                let group = groups[&*member.function];
                let whole: Vec<i64> =
                    operands.by_ref().take(group.body.params.len()).map(|&own| bytes(program, own)).collect();
                let limits = bytes_touched(group, &member_sizes(program, member, group));
                if let Some(limits) = limits.filter(|_| !split.contains(&*member.function)) {
                    let total =
                        |side: usize| limits.iter().zip(&whole).map(|(limit, &whole)| limit[side].min(whole)).sum();
                    let earlier = *known.entry(member).or_default();
                    known.insert(member, [0, 1].map(|side| earlier[side].max(total(side))));
                }
            }
        }
        Ok(Self(known))
    }

    /// The most that an op of the scheduled program reads and writes.
    pub fn of(&self, op: &Op) -> [i64; 2] {
        let each = members(op).iter().map(|member| self.0.get(member).copied().unwrap_or([i64::MAX; 2]));
        each.reduce(|sum, own| [0, 1].map(|side| sum[side].saturating_add(own[side]))).unwrap_or([i64::MAX; 2])
    }
}

fn members(op: &Op) -> &[Member] {
    if let OpKind::Host(HostOp::Launch { members }) = &op.kind { members } else { &[] }
}

/// The sizes of `function`, with the hints that `member` gives them.
pub(super) fn member_sizes(program: &Function, member: &Member, function: &Function) -> Sizes {
    let mut sizes = function.sizes.clone();
    sizes.symbols.iter_mut().zip(&member.sizes).for_each(|((_, hint), size)| *hint = program.sizes.hint(size));
    sizes
}

/// The size of a tensor's distinct elements.
pub(super) fn bytes(program: &Function, value: Value) -> i64 {
    let Type::Tensor(tensor) = program.ty(value) else { return 0 };
    let strides = tensor.layout.iter().flat_map(|layout| &layout.strides);
    let extents = tensor.shape.iter().zip(strides).filter(|(_, stride)| **stride != 0);
    extents.map(|(extent, _)| program.sizes.hint(extent)).product::<i64>() * tensor.dtype.size() as i64
}
