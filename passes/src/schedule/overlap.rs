//! Lets each GPU launch start while the one before it still runs, by giving its kernels a `kernel.await`.
//!
//! A launch lets the next one start only once it has passed its own await. What precedes an await therefore runs beside
//! one launch at most, and may read whatever that launch does not write. Nothing global is written before the await,
//! so it does not matter what the other launch reads, nor whether its buffers have been freed and handed out again.

use std::sync::Arc;

use indexmap::IndexMap;
use primfuse_dialects::{
    Device, Error, Expr, Function, FunctionKind, HostOp, KernelOp, Member, Module, Op, OpKind, Prim, Result, Sizes,
    Space, Target, Targets, Type, Value,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::facts;

/// With more blocks than this for each multiprocessor, a launch is too long for its start to matter.
const MAX_SHORT_WAVES: i64 = 16;

/// Gives the kernels that a scheduled module launches on sm_90 or later an await.
///
/// Where some kernel uses tensor cores, all await as late as is safe, to load their weights early. Otherwise only short
/// launches do, and before their first access, so that a kernel needs one copy wherever it runs.
pub fn overlap(module: Module, targets: &Targets) -> Result<Module> {
    if ![&targets.cpu, &targets.cuda].into_iter().any(|target| matches!(target, Target::Gpu(gpu) if gpu.sm >= 90)) {
        return Ok(module);
    }
    let mut program = module.main()?.clone();
    let mut placer = Placer {
        loads_early: module.functions.iter().any(Function::uses_tensor_cores),
        sizes: &module.main()?.sizes,
        kernels: module.functions.iter().map(|function| (&*function.name, function)).collect(),
        storages: program.body.params.iter().map(|&param| (param, param)).collect(),
        unfinished: FxHashMap::default(),
        copies: IndexMap::new(),
        names: FxHashSet::default(),
    };
    for op in &mut program.body.ops {
        match &mut op.kind {
            OpKind::Host(HostOp::Launch { members }) => {
                let device = program.types[op.operands[0].index()].as_tensor().map_or(Device::Cpu, |ty| ty.device);
                placer.launch(members, &op.operands, device, targets).map_err(|error| error.at(&op.location))?;
            }
            OpKind::Host(HostOp::Alloc) => placer.storages.extend([(op.results[0], op.results[0])]),
            OpKind::Prim(Prim::AsStrided) => {
                let storage = placer.storages.get(&op.operands[0]).copied();
                placer.storages.extend(storage.map(|storage| (op.results[0], storage)));
            }
            OpKind::Aten(_) => placer.unfinished.clear(),
            _ => {}
        }
    }
    Ok(Module { functions: [program].into_iter().chain(placer.copies.into_values()).collect() })
}

/// The storages that some launches write; `None` if they may write any.
type Writes = Option<FxHashSet<Value>>;

fn union(left: &Writes, right: &Writes) -> Writes {
    Some(left.as_ref()? | right.as_ref()?)
}

struct Placer<'m> {
    loads_early: bool,
    sizes: &'m Sizes,
    kernels: FxHashMap<&'m str, &'m Function>,
    /// The parameter or allocation that a buffer lies in. An opaque op's result has none, as it may alias any.
    storages: FxHashMap<Value, Value>,
    /// What may still be written on a device when its next launch starts. Without an entry, anything may.
    unfinished: FxHashMap<Device, Writes>,
    /// The new kernels, by their original and the position of their await.
    copies: IndexMap<(&'m str, Option<usize>), Function>,
    names: FxHashSet<Arc<str>>,
}

/// A member of a launch.
struct Use<'m, 'o> {
    kernel: &'m Function,
    buffers: &'o [Value],
    blocks: Expr,
}

impl Use<'_, '_> {
    /// The buffer behind one of the kernel's pointers, if that is a parameter.
    fn buffer(&self, pointer: Value) -> Option<Value> {
        self.kernel.body.params.iter().position(|&param| param == pointer).map(|position| self.buffers[position])
    }

    /// The pointer of `op`, if it accesses global memory.
    fn global_pointer(&self, op: &Op) -> Option<Value> {
        op.operands
            .first()
            .copied()
            .filter(|&pointer| matches!(self.kernel.ty(pointer), Type::Pointer(_, Space::Global)))
    }
}

impl<'m> Placer<'m> {
    fn launch(&mut self, members: &mut [Member], operands: &[Value], device: Device, targets: &Targets) -> Result<()> {
        let uses = self.uses(members, operands)?;
        let blocks = uses.iter().map(|used| self.sizes.hint(&used.blocks)).fold(0, i64::saturating_add);
        // Blocks that start early go wherever there is room, so long ones would not spread evenly.
        let loops = uses
            .iter()
            .flat_map(|used| &used.kernel.body.ops)
            .any(|op| op.kind == KernelOp::For.into() && !op.results.is_empty());
        let can_await = matches!(targets.of(device), Target::Gpu(gpu)
            if gpu.sm >= 90 && (self.loads_early || blocks <= if loops { 1 } else { MAX_SHORT_WAVES } * gpu.multiprocessors as i64));
        let own = self.writes(&uses);
        // One op may become several launches, each of which overlaps with the one before it.
        let contested = union(&self.unfinished.remove(&device).flatten(), &own).filter(|_| self.loads_early);
        for (member, used) in members.iter_mut().zip(&uses) {
            let position = can_await.then(|| self.await_position(used, &contested));
            member.function = self.copy(used.kernel, position);
        }
        // A launch without blocks is skipped, and then the next one overlaps with an earlier one.
        let has_blocks = uses.iter().any(|used| (&used.blocks - 1).is_non_negative());
        self.unfinished.insert(device, if has_blocks { own } else { contested });
        Ok(())
    }

    fn uses<'o>(&self, members: &[Member], mut operands: &'o [Value]) -> Result<Vec<Use<'m, 'o>>> {
        let mut uses = Vec::new();
        for member in members {
            let kernel = self.kernels[&*member.function];
            let FunctionKind::Kernel { blocks, .. } = &kernel.kind else {
                return Err(Error::invalid(format!("@{} must be scheduled before it can overlap", kernel.name)));
            };
            let buffers;
            (buffers, operands) = operands.split_at(kernel.body.params.len());
            uses.push(Use { kernel, buffers, blocks: facts::bind(blocks, kernel, &member.sizes) });
        }
        Ok(uses)
    }

    fn storage(&self, used: &Use, pointer: Value) -> Option<Value> {
        self.storages.get(&used.buffer(pointer)?).copied()
    }

    fn writes(&self, uses: &[Use]) -> Writes {
        let mut storages = Vec::new();
        for used in uses {
            used.kernel.body.walk(&mut |op| {
                if let OpKind::Kernel(KernelOp::Store { .. } | KernelOp::Atomic { .. }) = op.kind {
                    storages.extend(used.global_pointer(op).map(|pointer| self.storage(used, pointer)));
                }
            });
        }
        storages.into_iter().collect()
    }

    /// How many of the kernel's outermost ops may run while `contested` is being written.
    fn await_position(&self, used: &Use, contested: &Writes) -> usize {
        let is_settled = |pointer| match (self.storage(used, pointer), contested) {
            (Some(storage), Some(contested)) => !contested.contains(&storage),
            _ => false,
        };
        let may_overlap = |op: &Op| match op.kind {
            OpKind::Kernel(KernelOp::Load { .. }) => used.global_pointer(op).is_none_or(is_settled),
            OpKind::Kernel(KernelOp::Store { .. } | KernelOp::Atomic { .. }) => used.global_pointer(op).is_none(),
            OpKind::Kernel(KernelOp::CopyAsync) => is_settled(op.operands[2]),
            OpKind::Kernel(KernelOp::Assert { .. }) => false,
            _ => true,
        };
        let all_may_overlap = |op: &&Op| {
            let mut holds = true;
            op.walk(&mut |op| holds &= may_overlap(op));
            holds
        };
        without_await(used.kernel).take_while(all_may_overlap).count()
    }

    /// The name of `kernel` with an await at `position`. The first copy keeps the kernel's own.
    fn copy(&mut self, kernel: &'m Function, position: Option<usize>) -> Arc<str> {
        if let Some(copy) = self.copies.get(&(&*kernel.name, position)) {
            return copy.name.clone();
        }
        let name = if self.names.contains(&kernel.name) { self.name_beside(&kernel.name) } else { kernel.name.clone() };
        let mut ops: Vec<Op> = without_await(kernel).cloned().collect();
        if let Some(position) = position {
            let location = ops.get(position).map_or(&kernel.location, |next| &next.location).clone();
            let (operands, results, regions) = Default::default();
            ops.insert(position, Op { kind: KernelOp::Await.into(), operands, results, regions, location });
        }
        let mut copy = Function { name: name.clone(), ..kernel.clone() };
        copy.body.ops = ops;
        self.copies.insert((&kernel.name, position), copy);
        self.names.insert(name.clone());
        name
    }

    /// A new name among those of one group's kernels: `f`, `f_k1` and so on.
    fn name_beside(&self, name: &str) -> Arc<str> {
        let numbered = name.rsplit_once("_k").filter(|(_, number)| number.parse::<usize>().is_ok());
        let stem = numbered.map_or(name, |(stem, _)| stem);
        let is_free = |name: &String| !self.names.contains(&**name) && !self.kernels.contains_key(&**name);
        (1..).map(|number| format!("{stem}_k{number}")).find(is_free).unwrap_or_default().into()
    }
}

fn without_await(kernel: &Function) -> impl Iterator<Item = &Op> {
    kernel.body.ops.iter().filter(|op| !matches!(op.kind, OpKind::Kernel(KernelOp::Await)))
}
