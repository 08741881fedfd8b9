//! The order of a CPU kernel's ops.
//!
//! Each op of a polynomial waits several cycles for the one before it. A core looks only a few dozen ops ahead for other work,
//! and LLVM assumes that it finds some. So where the next op would wait, a later one that is ready goes first, for as
//! long as the values fit the registers. Nothing moves past a store, a loop or a branch.

use std::collections::BTreeSet;

use primfuse_dialects::{Block, CpuTarget, DType, Function, Op, OpKind, ScalarOp, Type, Value};

/// The ops that are tried for each place. This bounds the time that a large block takes.
const CANDIDATES: usize = 32;

/// That of arithmetic on floats, in the time that it takes to start one instruction: four cycles, in each of which two start.
const LATENCY: usize = 8;

pub(crate) fn interleave(kernel: &mut Function, cpu: &CpuTarget) {
    let mut uses = vec![0; kernel.types.len()];
    kernel.body.walk(&mut |op| {
        let yielded = op.regions.iter().flat_map(|region| &region.results);
        op.operands.iter().chain(yielded).for_each(|value| uses[value.index()] += 1);
    });
    let places = vec![None; uses.len()];
    let registers = if cpu.vector_bytes == 64 { 20 } else { 11 };
    Values { types: &kernel.types, vector_bytes: cpu.vector_bytes, registers, uses, places }.reorder(&mut kernel.body);
}

struct Values<'f> {
    types: &'f [Type],
    vector_bytes: usize,
    /// Those that results may take. The rest are left to constants, and to what LLVM adds.
    registers: usize,
    /// Of each value, by the ops that have not been placed.
    uses: Vec<usize>,
    /// Where each is defined, if that is in the run of ops that is being ordered.
    places: Vec<Option<usize>>,
}

impl Values<'_> {
    fn reorder(&mut self, block: &mut Block) {
        for ops in block.ops.split_inclusive_mut(|op| op.kind.has_effects()) {
            ops.iter_mut().flat_map(|op| &mut op.regions).for_each(|region| self.reorder(region));
            let movable = ops.len() - usize::from(ops.last().is_some_and(|op| op.kind.has_effects()));
            let ordered = Vec::from_iter(self.order(&ops[..movable]).into_iter().map(|at| ops[at].clone()));
            ops[..movable].clone_from_slice(&ordered);
        }
    }

    fn order(&mut self, ops: &[Op]) -> Vec<usize> {
        let results = || ops.iter().enumerate().flat_map(|(at, op)| op.results.iter().map(move |&value| (at, value)));
        results().for_each(|(at, value)| self.places[value.index()] = Some(at));
        let order = Run::new(self, ops).finish();
        results().for_each(|(_, value)| self.places[value.index()] = None);
        order
    }

    fn registers_of(&self, value: Value) -> usize {
        match self.types[value.index()] {
            Type::Vector(DType::Bool, _) if self.vector_bytes == 64 => 0,
            Type::Vector(DType::Bool, lanes) if lanes > 1 => (4 * lanes).div_ceil(self.vector_bytes),
            Type::Vector(dtype, lanes) if lanes > 1 => (dtype.size() * lanes).div_ceil(self.vector_bytes),
            _ => 0,
        }
    }

    fn latency(&self, op: &Op) -> usize {
        let is_float = op.results.iter().any(|value| self.types[value.index()].dtype().is_some_and(DType::is_float));
        match op.kind {
            OpKind::Scalar { op: ScalarOp::Bitcast, .. } => 0,
            OpKind::Scalar { op: ScalarOp::Div | ScalarOp::Sqrt, .. } => 3 * LATENCY,
            _ if is_float => LATENCY,
            _ => LATENCY / 2,
        }
    }
}

/// Ops without effects that are being put in order.
struct Run<'a, 'f> {
    values: &'a mut Values<'f>,
    ops: &'a [Op],
    /// Loads, constants and arithmetic on scalars wait for nothing, so they go just before their first user.
    is_on_demand: Vec<bool>,
    users: Vec<Vec<usize>>,
    /// For each op, how many of its operands have yet to be placed, and when the others are ready.
    waits: Vec<(usize, usize)>,
    /// Those whose operands all have their places, or get them on demand.
    free: BTreeSet<usize>,
    is_placed: Vec<bool>,
    order: Vec<usize>,
    now: usize,
    live_registers: usize,
}

impl<'a, 'f> Run<'a, 'f> {
    fn new(values: &'a mut Values<'f>, ops: &'a [Op]) -> Self {
        let (mut is_on_demand, mut waits, mut users) = (Vec::<bool>::new(), Vec::new(), vec![Vec::new(); ops.len()]);
        for (at, op) in ops.iter().enumerate() {
            let own = op.operands.iter().filter_map(|operand| values.places[operand.index()]);
            let awaited = own.filter(|&operand| !is_on_demand[operand]).inspect(|&operand| users[operand].push(at));
            let count = awaited.count();
            let is_vector = |value: &Value| matches!(values.types[value.index()], Type::Vector(_, lanes) if lanes > 1);
            let is_cheap =
                !matches!(op.kind, OpKind::Scalar { op, .. } if op != ScalarOp::Convert && op != ScalarOp::Bitcast);
            is_on_demand.push(count == 0 && (is_cheap || !op.results.iter().any(is_vector)));
            waits.push((count, 0));
        }
        let free = (0..ops.len()).filter(|&at| !is_on_demand[at] && waits[at].0 == 0).collect();
        let (is_placed, order) = (vec![false; ops.len()], Vec::new());
        Self { values, ops, is_on_demand, users, waits, free, is_placed, order, now: 0, live_registers: 0 }
    }

    fn finish(mut self) -> Vec<usize> {
        while let Some(&first) = self.free.first() {
            let candidates = self.free.iter().copied().take(CANDIDATES).filter(|&at| at == first || self.fits(at));
            let next = candidates.min_by_key(|&at| self.waits[at].1.max(self.now)).unwrap_or(first);
            self.free.remove(&next);
            self.place(next);
        }
        (0..self.ops.len()).for_each(|at| self.place(at));
        self.order
    }

    /// The registers that a result of the op `at` holds. A constant can be an operand in memory.
    fn held_by(&self, at: usize) -> usize {
        let op = &self.ops[at];
        if op.operands.is_empty() { 0 } else { op.results.iter().map(|&value| self.values.registers_of(value)).sum() }
    }

    /// Whether there are registers for the op `at` to go out of turn.
    fn fits(&self, at: usize) -> bool {
        let (mut taken, mut freed) = (self.held_by(at), 0);
        for operand in &self.ops[at].operands {
            let Some(own) = self.values.places[operand.index()] else { continue };
            match (self.is_placed[own], self.values.uses[operand.index()] == 1) {
                (true, true) => freed += self.held_by(own),
                (false, false) => taken += self.held_by(own),
                _ => {}
            }
        }
        taken <= freed || self.live_registers + taken - freed <= self.values.registers
    }

    fn place(&mut self, at: usize) {
        if std::mem::replace(&mut self.is_placed[at], true) {
            return;
        }
        let op = &self.ops[at];
        for operand in &op.operands {
            if let Some(own) = self.values.places[operand.index()] {
                self.place(own);
                self.values.uses[operand.index()] -= 1;
                self.live_registers -= if self.values.uses[operand.index()] == 0 { self.held_by(own) } else { 0 };
            }
        }
        self.order.push(at);
        self.live_registers += self.held_by(at);
        if self.is_on_demand[at] {
            return;
        }
        let (start, latency) = (self.now.max(self.waits[at].1), self.values.latency(op));
        self.now = start + if latency == 0 { 0 } else { self.held_by(at).max(1) };
        for &user in &self.users[at] {
            self.waits[user] = (self.waits[user].0 - 1, self.waits[user].1.max(start + latency));
            if self.waits[user].0 == 0 {
                self.free.insert(user);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use pretty_assertions::assert_eq;
    use primfuse_dialects::{Builder, FunctionKind, KernelOp, Space, Val};

    use super::*;

    const STEPS: usize = 6;

    /// A kernel with chains of squarings, written one after the other. Gives the chain of each squaring, in their new order.
    fn turns(chains: usize, stores_each_at_once: bool) -> Vec<usize> {
        let kind = FunctionKind::Kernel { blocks: 1.into(), threads: 1, cluster: 1 };
        let builder = Builder::new(&Function::new("k", kind));
        let pointer = builder.param("", Type::Pointer(DType::F32, Space::Global));
        let place = |chain: usize| builder.constant(8 * chain as i64, Type::scalar(DType::I64));
        let store = |chain, x: Val| builder.effect(KernelOp::Store { align: 4 }, &[pointer, place(chain), x]);
        let (mut squares, mut total) = (Vec::new(), builder.constant(0, Type::Vector(DType::F32, 8)));
        for chain in 0..chains {
            let mut x = builder.op(KernelOp::Load { align: 4 }, &[pointer, place(chain)], Type::Vector(DType::F32, 8));
            for _ in 0..STEPS {
                x = x * x;
                squares.push(x.value);
            }
            if stores_each_at_once { store(chain, x) } else { total = total + x }
        }
        store(0, total);
        let mut kernel = builder.finish(&[]).unwrap();
        interleave(&mut kernel, &CpuTarget { vector_bytes: 32 });
        let results = kernel.body.ops.iter().flat_map(|op| &op.results);
        results.filter_map(|result| Some(squares.iter().position(|square| square == result)? / STEPS)).collect()
    }

    #[test]
    fn independent_chains_take_turns() {
        assert_eq!(turns(3, false), [0, 1, 2].repeat(STEPS));
    }

    #[test]
    fn nothing_passes_a_store() {
        assert_eq!(turns(2, true), [[0; STEPS], [1; STEPS]].concat());
    }

    #[test]
    fn no_more_chains_are_under_way_than_there_are_registers() {
        let turns = turns(40, false);
        let is_under_way = |chain: &usize, at: usize| turns[..at].contains(chain) && turns[at..].contains(chain);
        let most = (0..turns.len()).map(|at| (0..40).filter(|chain| is_under_way(chain, at)).count()).max().unwrap();
        assert!((4..=11).contains(&most), "{most}");
    }
}
