//! Calls that stay with the host: what they write, and the views that they return.
//!
//! The prims know nothing of how such a view lies in its operand. So it is a *loan*, which holds only while neither
//! side is updated. A program that needs more is refused, and runs in PyTorch.

use std::sync::Arc;

use primfuse_dialects::{Attr, Call, Effects, Error, Function, Location, Op, OpKind, Result, Type, Val, Value};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Counterpart, Decomposer, dispatch, invocation};
use crate::copies::is_library_call;
use crate::eager::Tensor;

/// A call that no ref served.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeptCall {
    /// As in [`Call::name`].
    pub name: Arc<str>,
    /// Where the user wrote it.
    pub location: Location,
    /// Why the host runs it.
    pub reason: String,
}

/// What holds memory: a storage, by its owner, or an object.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Holder {
    Storage(usize),
    Object(Value),
}

impl From<Counterpart<'_>> for Holder {
    fn from(counterpart: Counterpart) -> Self {
        match counterpart {
            Counterpart::Tensor(tensor) => Self::Storage(tensor.storage_id()),
            Counterpart::Host(val) => Self::Object(val.value),
        }
    }
}

/// A storage's owner, with the contents that it had.
#[derive(Clone, Copy)]
struct Snapshot<'b>(Tensor<'b>, Value);

impl<'b> Snapshot<'b> {
    fn of(counterpart: Counterpart<'b>) -> Option<Self> {
        let Counterpart::Tensor(tensor) = counterpart else { return None };
        Some(Self(tensor.owner(), tensor.owner().read().value))
    }

    fn is_outdated(self) -> bool {
        self.0.read().value != self.1
    }
}

#[derive(Clone)]
struct Loan<'b> {
    /// The value of the aten function that lent the memory.
    source: Value,
    lender: Option<Snapshot<'b>>,
    view: Option<Snapshot<'b>>,
    location: Location,
}

impl Loan<'_> {
    fn refusal(&self, problem: &str) -> Error {
        Error::unsupported(format!("only PyTorch can follow this view, and {problem}")).at(&self.location)
    }
}

pub(super) struct Loans<'b> {
    by_view: FxHashMap<Holder, Loan<'b>>,
    /// The values that some call overwrites.
    pub written: FxHashSet<Value>,
}

impl<'b> Loans<'b> {
    pub fn new(function: &Function) -> Self {
        let mut written = FxHashSet::default();
        for op in &function.body.ops {
            if let OpKind::Aten(call) = &op.kind {
                let writes = dispatch::effects(call, op.results.len()).writes;
                written.extend(writes.into_iter().filter_map(|position| op.operands.get(position)));
            }
        }
        Self { by_view: FxHashMap::default(), written }
    }

    /// Fails if `counterpart` is a view that has missed an update.
    pub fn check_read(&self, counterpart: Counterpart<'b>) -> Result<()> {
        match self.by_view.get(&counterpart.into()) {
            Some(loan) if loan.lender.is_some_and(Snapshot::is_outdated) => {
                Err(loan.refusal("it is used after its base is updated"))
            }
            _ => Ok(()),
        }
    }

    /// As [`check_read`](Self::check_read), but a view of an input's own memory sees the write-backs.
    pub fn check_returned(&self, counterpart: Counterpart<'b>) -> Result<()> {
        let Some(loan) = self.by_view.get(&counterpart.into()) else { return Ok(()) };
        match loan.lender.and_then(|Snapshot(owner, lent)| Some(owner.input()? == lent)) {
            Some(true) => Ok(()),
            Some(false) => Err(loan.refusal("it is taken of an input that was updated")),
            None => self.check_read(counterpart),
        }
    }

    /// Fails if any view was written.
    pub fn check_unwritten(&self) -> Result<()> {
        let written = self.by_view.values().filter(|loan| loan.view.is_some_and(Snapshot::is_outdated));
        written.min_by_key(|loan| loan.source).map_or(Ok(()), |loan| Err(loan.refusal("it is updated")))
    }

    /// The loan that a view of `base`, which is the value `source`, is part of.
    fn through(&self, source: Value, base: Counterpart<'b>, location: &Location) -> Loan<'b> {
        let first = || Loan { source, lender: Snapshot::of(base), view: None, location: location.clone() };
        self.by_view.get(&base.into()).cloned().unwrap_or_else(first)
    }
}

impl<'b> Decomposer<'b> {
    /// Emits the call as it is. `reason` says why no ref served.
    pub(super) fn keep_opaque(
        &mut self,
        op: &Op,
        call: &Call,
        counterparts: &[Counterpart<'b>],
        reason: &str,
    ) -> Result<()> {
        let refuse =
            |problem: &str| Error::unsupported(format!("cannot compile `{}`: {reason}, and {problem}", call.name));
        let mut effects = dispatch::effects(call, op.results.len());
        let mut updated = Vec::new();
        for &position in &effects.writes {
            match counterparts[position] {
                Counterpart::Tensor(_) if dispatch::changes_storage(call) => {
                    return Err(refuse("it changes which memory a tensor holds"));
                }
                Counterpart::Tensor(tensor) => updated.push((position, tensor)),
                object if self.loans.by_view.contains_key(&object.into()) => {
                    return Err(refuse("it updates a view that only PyTorch can follow"));
                }
                Counterpart::Host(_) => {}
            }
        }
        // An update goes to a copy, because ops that read the old contents may be scheduled later.
        let operands = counterparts.iter().enumerate().map(|(position, counterpart)| match *counterpart {
            Counterpart::Tensor(tensor) if effects.writes.contains(&position) => tensor.cloned().in_memory(),
            Counterpart::Tensor(tensor) if is_library_call(op) && !tensor.is_reinterpreted() => tensor.for_library(),
            Counterpart::Tensor(tensor) => tensor.for_host(),
            Counterpart::Host(val) => val,
        });
        let operands: Vec<Val> = operands.collect();

        // Each updated copy must be a result, so that what reads it waits for the call.
        for &(position, _) in &updated {
            if !effects.aliases.contains(&Some(position)) {
                effects.aliases.resize(effects.aliases.len().max(op.results.len()), None);
                effects.aliases.push(Some(position));
            }
        }
        let types =
            (0..op.results.len().max(effects.aliases.len())).map(|position| match effects.updated_by(position) {
                Some(operand) => Ok(operands[operand].ty()),
                None => self
                    .opaque_type(op, call, counterparts, position)?
                    .ok_or_else(|| refuse("the types of its results are not known")),
            });
        let types = types.collect::<Result<_>>()?;
        let is_conventional = call.effects.is_none() && effects.aliases.len() <= op.results.len();
        let kind = Call { effects: (!is_conventional).then(|| effects.clone()), ..call.clone() };
        let results = self.context.builder.op_with(kind, &operands, types, Vec::new());

        for (position, val) in results.into_iter().enumerate() {
            let counterpart = self.opaque_result(op, &effects, counterparts, position, val)?;
            if let Some(result) = op.results.get(position) {
                self.counterparts[result.index()] = Some(counterpart);
            }
        }
        Ok(())
    }

    fn opaque_type(
        &self,
        op: &Op,
        call: &Call,
        counterparts: &[Counterpart<'b>],
        position: usize,
    ) -> Result<Option<Type>> {
        let result = op.results[position];
        Ok(match self.function.ty(result) {
            // Tracing is often wrong about side results, such as the bookkeeping of `embedding_bag`.
            _ if position > 0 && !self.used[result.index()] => Some(Type::Object),
            Type::Unknown => {
                invocation(&self.context.builder, self.lowerings, call, counterparts)?.opaque_type(self.context)?
            }
            Type::Tensor(tensor) if tensor.layout.is_none() => Some(tensor.contiguous().into()),
            ty => Some(ty.clone()),
        })
    }

    fn opaque_result(
        &mut self,
        op: &Op,
        effects: &Effects,
        counterparts: &[Counterpart<'b>],
        position: usize,
        val: Val<'b>,
    ) -> Result<Counterpart<'b>> {
        if let Some(Counterpart::Tensor(target)) = effects.updated_by(position).map(|operand| counterparts[operand]) {
            return target.write(val).map(|()| Counterpart::Tensor(target));
        }
        let Some(base) = effects.viewed_by(position) else { return Ok(self.adopt(val)) };
        let mut loan = self.loans.through(op.operands[base], counterparts[base], &op.location);
        // An object is updated in its own memory, which kernels may read at any later time. They get a copy.
        let is_overwritten = loan.lender.is_none() && self.loans.written.contains(&loan.source);
        let val = match val.ty() {
            ty @ Type::Tensor(_) if is_overwritten => {
                let clone = Call::new("aten.clone.default", vec![Attr::Operand(0)], Vec::new());
                self.context.builder.op(clone, &[val], ty)
            }
            _ => val,
        };
        let counterpart = self.adopt(val);
        loan.view = Snapshot::of(counterpart);
        self.loans.by_view.insert(counterpart.into(), loan);
        Ok(counterpart)
    }
}
