//! The groups of a program that might run in tandem: each needs the one before, and nothing else has to come between them.

use std::collections::BTreeSet;

use primfuse_dialects::{Function, GroupOp, HostOp, Member, OpKind, Prim, Value};
use rustc_hash::FxHashMap;

/// So many groups may lie between two that join, such as those that fill small tables.
const MAX_BETWEEN: usize = 16;

/// One member of one launch.
pub(super) struct Step<'m> {
    /// The launch's position in the program, and the member's in the launch.
    pub place: (usize, usize),
    pub member: &'m Member,
    pub group: &'m Function,
    pub operands: &'m [Value],
    /// How many ops that may do anything run before it.
    segment: usize,
    /// The storages that it only reads, and those that it writes.
    read: BTreeSet<Value>,
    written: BTreeSet<Value>,
}

impl Step<'_> {
    fn must_precede(&self, later: &Self) -> bool {
        !(self.written.is_disjoint(&later.read)
            && self.written.is_disjoint(&later.written)
            && self.read.is_disjoint(&later.written))
    }
}

/// What a program does to its memory.
#[derive(Default)]
pub(super) struct Uses<'m> {
    pub steps: Vec<Step<'m>>,
    /// For a view, the value whose memory it shows.
    storages: FxHashMap<Value, Value>,
    /// The allocations that only launches see, with the numbers of those steps.
    temporaries: FxHashMap<Value, Vec<usize>>,
}

impl<'m> Uses<'m> {
    pub fn new(program: &'m Function, functions: &FxHashMap<&str, &'m Function>) -> Self {
        let (mut uses, mut segment) = (Self::default(), 0);
        for (position, op) in program.body.ops.iter().enumerate() {
            match &op.kind {
                OpKind::Host(HostOp::Alloc) => _ = uses.temporaries.insert(op.results[0], Vec::new()),
                OpKind::Prim(Prim::AsStrided) => _ = uses.storages.insert(op.results[0], uses.storage(op.operands[0])),
                OpKind::Host(HostOp::Launch { members }) => {
                    let mut rest = &op.operands[..];
                    for (number, member) in members.iter().enumerate() {
                        let group = functions[&*member.function];
                        let operands = rest.split_off(..group.body.params.len()).unwrap_or_default();
                        uses.add_step((position, number), member, group, operands, segment);
                    }
                }
                other => {
                    segment += 1;
                    uses.expose(&op.operands);
                    let effects = if let OpKind::Aten(call) = other { call.effects.as_ref() } else { None };
                    for (&result, alias) in op.results.iter().zip(effects.iter().flat_map(|own| &own.aliases)) {
                        let storage = alias.map(|operand| uses.storage(op.operands[operand]));
                        uses.storages.extend(storage.map(|storage| (result, storage)));
                    }
                }
            }
        }
        uses.expose(&program.body.results);
        uses
    }

    fn add_step(
        &mut self,
        place: (usize, usize),
        member: &'m Member,
        group: &'m Function,
        operands: &'m [Value],
        segment: usize,
    ) {
        let writes = group.body.ops.iter().filter(|op| matches!(op.kind, OpKind::Group(GroupOp::Write { .. })));
        let pointers: BTreeSet<Value> = writes.map(|write| write.operands[0]).collect();
        let (mut read, mut written) = (BTreeSet::new(), BTreeSet::new());
        for (param, &operand) in group.body.params.iter().zip(operands) {
            let storage = self.storage(operand);
            self.temporaries.entry(storage).and_modify(|steps| steps.push(self.steps.len()));
            if pointers.contains(param) { &mut written } else { &mut read }.insert(storage);
        }
        self.steps.push(Step { place, member, group, operands, segment, read, written });
    }

    fn expose(&mut self, values: &[Value]) {
        values.iter().for_each(|&value| _ = self.temporaries.remove(&self.storage(value)));
    }

    pub fn storage(&self, value: Value) -> Value {
        self.storages.get(&value).copied().unwrap_or(value)
    }

    /// Whether only the steps of the `run` can see `value`.
    pub fn is_private(&self, value: Value, run: &[usize]) -> bool {
        self.temporaries.get(&self.storage(value)).is_some_and(|steps| steps.iter().all(|step| run.contains(step)))
    }

    /// The first step that must follow one of the `run`. All of these can wait until just before its launch.
    pub fn next_after(&self, run: &[usize]) -> Option<usize> {
        let last = *run.last()?;
        let later = last + 1..self.steps.len().min(last + 2 + MAX_BETWEEN);
        let mut reachable = later.take_while(|&step| self.steps[step].segment == self.steps[last].segment);
        reachable.find(|&step| run.iter().any(|&own| self.steps[own].must_precede(&self.steps[step])))
    }
}
