//! Launches: which entry serves each member, and what the kernels need of their operands.

use std::rc::Rc;

use indexmap::{IndexMap, IndexSet};
use primfuse_dialects::plan::{Invocation, Launch, PlacedEntry, Step};
use primfuse_dialects::{
    Atom, Device, Entry, Error, Expr, Function, FunctionKind, KernelOp, Member, Module, Op, OpKind, Result,
    TableLayout, Target, Value, ensure,
};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Planner;

/// The most alignment that a kernel may assume of a tensor's first element, in bytes.
const MAX_ALIGNMENT: usize = 16;

/// A module's kernels, and the entries made of them so far.
pub(super) struct Entries<'m> {
    by_name: FxHashMap<&'m str, Rc<Body<'m>>>,
    entries: IndexMap<EntryKey<'m>, PlacedEntry, FxBuildHasher>,
    /// How many entries have been named after each stem.
    namesakes: FxHashMap<String, usize>,
}

type EntryKey<'m> = (Vec<&'m str>, Option<TableLayout>, Device);

/// A scheduled function, which an entry may have among its bodies.
struct Body<'m> {
    function: &'m Function,
    blocks: &'m Expr,
    threads: usize,
    cluster: usize,
    /// One for each parameter.
    uses: Vec<Use>,
}

/// How a kernel uses a pointer.
#[derive(Clone, Copy, Default)]
struct Use {
    written: bool,
    alignment: usize,
}

/// A member whose entry is not chosen yet.
struct Pending<'m> {
    body: Rc<Body<'m>>,
    operands: &'m [Value],
    invocation: Invocation,
}

impl<'m> Body<'m> {
    fn new(function: &'m Function) -> Option<Self> {
        let FunctionKind::Kernel { ref blocks, threads, cluster } = function.kind else { return None };
        let mut uses = vec![Use::default(); function.types.len()];
        function.body.walk(&mut |op| {
            let (pointer, written, alignment) = match op.kind {
                OpKind::Kernel(KernelOp::Load { align }) => (0, false, align),
                OpKind::Kernel(KernelOp::CopyAsync) => (2, false, KernelOp::CHUNK_BYTES),
                OpKind::Kernel(KernelOp::PrefetchRange { .. }) => (0, false, KernelOp::CHUNK_BYTES),
                OpKind::Kernel(KernelOp::Store { align }) => (0, true, align),
                OpKind::Kernel(KernelOp::Atomic { .. }) => (0, true, function.atomic_alignment(op)),
                _ => return,
            };
            let known = &mut uses[op.operands[pointer].index()];
            *known = Use { written: known.written || written, alignment: known.alignment.max(alignment) };
        });
        let uses = function.body.params.iter().map(|param| uses[param.index()]).collect();
        Some(Self { function, blocks, threads, cluster, uses })
    }

    fn name(&self) -> &'m str {
        &self.function.name
    }

    /// The number of blocks, over the program's symbols.
    fn blocks(&self, member: &Member) -> Expr {
        self.blocks.substitute(&mut |atom| {
            let Atom::Symbol(symbol) = atom else { return None };
            let position = self.function.sizes.symbols.iter().position(|(own, _)| own == symbol)?;
            member.sizes.get(position).cloned()
        })
    }
}

impl<'m> Entries<'m> {
    pub(super) fn new(module: &'m Module) -> Self {
        let bodies = module.functions.iter().filter_map(Body::new);
        Self {
            by_name: bodies.map(|body| (body.name(), Rc::new(body))).collect(),
            entries: IndexMap::default(),
            namesakes: FxHashMap::default(),
        }
    }

    pub(super) fn into_entries(self) -> Vec<PlacedEntry> {
        self.entries.into_values().collect()
    }

    /// Gives `members` one entry, which has a table if there are several.
    fn share_entry(&mut self, members: &mut [Pending<'m>], target: &Target, device: Device) {
        let mut names: IndexSet<&str, FxBuildHasher> = members.iter().map(|member| member.body.name()).collect();
        names.sort();
        let bodies = || names.iter().map(|name| self.by_name[name].function);
        let table = (members.len() > 1).then(|| TableLayout::new(bodies(), members.len()));
        let place = self.entries.entry((names.iter().copied().collect(), table, device));
        for member in members {
            member.invocation.entry = place.index();
            member.invocation.body = names.get_index_of(member.body.name()).unwrap_or_default();
        }
        place.or_insert_with(|| {
            let stem = names[0].replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
            let stem = if table.is_some() { stem + "_packed" } else { stem };
            let earlier = self.namesakes.entry(stem.clone()).and_modify(|count| *count += 1).or_default();
            let name = if *earlier == 0 { format!("primfuse_{stem}") } else { format!("primfuse{earlier}_{stem}") };
            let entry = Entry { name: name.into(), bodies: bodies().cloned().collect(), table };
            PlacedEntry { entry, target: target.clone(), device }
        });
    }
}

impl<'m> Planner<'m> {
    pub(super) fn add_launch(&mut self, op: &'m Op, members: &[Member]) -> Result<()> {
        let device = self.tensor(op.operands[0])?.device;
        for &operand in &op.operands {
            ensure!(self.tensor(operand)?.device == device, "the tensors of a launch must be on one device");
        }
        let target = self.targets.of(device);
        let mut pending = self.members_with_blocks(&op.operands, members)?;
        if let Target::Cpu(_) = target {
            for member in pending.chunks_mut(1) {
                let body = &member[0].body;
                ensure!(body.threads == 1, "@{} is scheduled for a GPU, but runs on a CPU", body.name());
                self.entries.share_entry(member, target, device);
            }
            return self.push_launch(op, &pending);
        }
        let can_share =
            |a: &Pending, b: &Pending| a.body.cluster == 1 && b.body.cluster == 1 && a.body.threads == b.body.threads;
        pending.sort_by_key(|member| (member.body.cluster, member.body.threads));
        for together in pending.chunk_by_mut(can_share) {
            self.entries.share_entry(together, target, device);
            self.push_launch(op, together)?;
        }
        Ok(())
    }

    fn members_with_blocks(&mut self, mut remaining: &'m [Value], members: &[Member]) -> Result<Vec<Pending<'m>>> {
        let mut pending = Vec::new();
        for member in members {
            let body = self.entries.by_name.get(&*member.function).cloned();
            let unscheduled = || Error::invalid(format!("@{} must be scheduled before planning", member.function));
            let body = body.ok_or_else(unscheduled)?;
            let operands = remaining.split_off(..body.uses.len());
            let operands = operands.ok_or_else(|| Error::invalid("the launch has too few tensors"))?;
            let blocks = body.blocks(member);
            if blocks == 0 {
                continue;
            }
            let pointers = operands.iter().map(|&operand| self.pointer(operand)).collect::<Result<Vec<_>>>()?;
            for (&operand, used) in operands.iter().zip(&body.uses) {
                let (slot, _) = self.place(operand)?;
                let buffer = self.buffer(slot)?;
                if used.alignment > buffer.ty.dtype.part().size() {
                    buffer.alignment = buffer.alignment.max(used.alignment.min(MAX_ALIGNMENT));
                }
                if let Some(input) = self.plan.inputs.get_mut(slot) {
                    input.written |= used.written;
                }
            }
            let (blocks, sizes) = (self.sizes.id(&blocks)?, self.sizes.ids(&member.sizes)?);
            pending.push(Pending {
                body,
                operands,
                invocation: Invocation { entry: 0, body: 0, blocks, pointers, sizes },
            });
        }
        Ok(pending)
    }

    fn push_launch(&mut self, op: &Op, members: &[Pending]) -> Result<()> {
        if members.is_empty() {
            return Ok(());
        }
        let mut elements = Vec::new();
        for &operand in members.iter().flat_map(|member| member.operands) {
            elements.extend(self.tensor(operand)?.numel().summands());
        }
        let elements = self.sizes.id(&Expr::from_terms(elements))?;
        let invocations = members.iter().map(|member| member.invocation.clone()).collect();
        self.plan.steps.push(Step::Launch(Launch { invocations, elements, location: op.location.clone() }));
        Ok(())
    }
}
