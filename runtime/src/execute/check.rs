//! Checking what the host hands over, inputs and the results of opaque ops, and binding symbols from it.

use primfuse_dialects::plan::{Binding, Buffer, OpaqueCall, SizeId, Slot, SlotId, Source};
use primfuse_dialects::{Atom, Expr};
use smallvec::SmallVec;

use super::frame::{Frame, object};
use crate::{Error, Host, Refusal, Result, TensorInfo};

/// The alignment that GPU kernels assume of every input that they have not been told is misaligned.
const ASSUMED_ALIGNMENT: u64 = 16;

/// What the host says an object is.
enum Found {
    Tensor(TensorInfo),
    Size(i64),
    /// Something else than its slot holds, or something that the plan does not depend on.
    Other,
}

type Findings = SmallVec<[Found; 4]>;

impl Found {
    fn read(&self, source: Source) -> Option<i64> {
        match (self, source) {
            (Self::Tensor(info), Source::Extent(dim)) => info.geometry.shape.get(dim).copied(),
            (Self::Tensor(info), Source::Stride(dim)) => info.geometry.strides.get(dim).copied(),
            (Self::Tensor(info), Source::Offset) => Some(info.offset),
            (Self::Size(size), Source::Value) => Some(*size),
            _ => None,
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Tensor(info) => info.geometry.to_string(),
            Self::Size(size) => size.to_string(),
            Self::Other => "something else".into(),
        }
    }
}

impl<H: Host> Frame<'_, H> {
    /// Binds the symbols from `inputs`, and decides whether the plan is right for them.
    pub(super) fn admit(
        &mut self,
        inputs: &[H::Object],
        guard_texts: &[String],
    ) -> Result<Result<(), Refusal>, H::Error> {
        if inputs.len() != self.plan.inputs.len() {
            return Ok(Err(Refusal::Count { expected: self.plan.inputs.len(), found: inputs.len() }));
        }
        let mut findings = Findings::with_capacity(inputs.len());
        for (slot, input) in inputs.iter().enumerate() {
            findings.push(self.examine(slot, input)?);
        }
        if let Err(refusal) = self.check_inputs(&findings, guard_texts) {
            return Ok(Err(refusal));
        }
        self.check_overflow()?;
        for (slot, buffer) in self.input_buffers() {
            self.check_reach(slot, buffer, &inputs[slot])?;
        }
        Ok(Ok(()))
    }

    /// Moves an opaque op's results into their slots, in the layout that kernels expect.
    pub(super) fn receive(&mut self, call: &OpaqueCall, results: &mut Vec<H::Object>) -> Result<(), H::Error> {
        let failure = |what: String| Error::Opaque(call.location.clone(), format!("`{}` {what}", call.call.name));
        if results.len() != call.results.len() {
            return Err(failure(format!("returned {} values, not {}", results.len(), call.results.len())).into());
        }
        let Some(&first) = call.results.first() else { return Ok(()) };
        let mut findings = Findings::new();
        for (&slot, result) in call.results.iter().zip(results.iter()) {
            let matters = self.is_addressed(slot) || !call.binding.solutions.is_empty();
            findings.push(if matters { self.examine(slot, result)? } else { Found::Other });
        }
        let mismatch = |frame: &Self, slot: SlotId| {
            failure(format!("returned {}, not {}", findings[slot - first].describe(), frame.describe(slot)))
        };
        self.solve(&call.binding, &findings, first).map_err(|slot| mismatch(self, slot))?;
        self.check_guards(&call.binding.guards)
            .map_err(|refusal| failure(format!("gave sizes that fail: {refusal}")))?;
        self.check_overflow().map_err(|error| error.at(&call.location))?;
        for ((slot, result), found) in (first..).zip(results.drain(..)).zip(&findings) {
            match (&self.plan.slots[slot], found) {
                (Slot::Tensor(buffer), Found::Tensor(info)) if buffer.addressed && self.has_shape(buffer, info) => {
                    self.conform(slot, buffer, result, info)?;
                }
                _ if self.is_addressed(slot) => return Err(mismatch(self, slot).into()),
                _ => self.objects[slot] = Some(result),
            }
        }
        Ok(())
    }

    pub(super) fn check_guards(&self, guards: &[SizeId]) -> Result<(), Refusal> {
        let Some(failed) = self.sizes.first_negative(guards) else { return Ok(()) };
        Err(self.failed_guard(self.plan.expr(failed).to_string()))
    }

    fn failed_guard(&self, guard: String) -> Refusal {
        Refusal::Guard { guard, symbols: self.sizes.symbols.clone() }
    }

    /// Comes after the guards, since a call that fails one is for another plan, which may not need that size.
    pub(super) fn check_overflow(&self) -> Result<()> {
        let Some(size) = self.sizes.overflow() else { return Ok(()) };
        Err(Error::invalid(format!("the size {} does not fit in 64 bits", self.plan.expr(size))))
    }

    /// Checks that the views of the tensor in `slot` lie inside its storage.
    pub(super) fn check_reach(&mut self, slot: SlotId, buffer: &Buffer, tensor: &H::Object) -> Result<(), H::Error> {
        if !buffer.overreaches {
            return Ok(());
        }
        let (reach, start) = (self.reach(slot, buffer), self.addresses[slot]);
        let own_bytes = self.geometry(buffer).span() as u64 * buffer.ty.dtype.size() as u64;
        let lies_in = |memory: std::ops::Range<u64>| memory.start <= reach.start && reach.end <= memory.end;
        if reach.is_empty() || lies_in(start..start + own_bytes) || lies_in(self.host.storage(tensor)?) {
            return Ok(());
        }
        Err(Error::invalid(format!("a view of {} lies outside its storage", self.geometry(buffer))).into())
    }

    fn conform(&mut self, slot: SlotId, buffer: &Buffer, result: H::Object, info: &TensorInfo) -> Result<(), H::Error> {
        if self.has_strides(buffer, info) && is_aligned(buffer, info.address) {
            self.addresses[slot] = info.address;
            self.check_reach(slot, buffer, &result)?;
            self.objects[slot] = Some(result);
            return Ok(());
        }
        self.allocate(slot)?;
        self.host.copy(object(&self.objects, slot)?, &result)
    }

    fn examine(&mut self, slot: SlotId, given: &H::Object) -> Result<Found, H::Error> {
        Ok(match self.plan.slots[slot] {
            Slot::Tensor(_) => self.host.inspect(given)?.map_or(Found::Other, Found::Tensor),
            Slot::Size(_) => self.host.as_size(given).map_or(Found::Other, Found::Size),
            Slot::Object => Found::Other,
        })
    }

    /// Binds symbols from the objects in the slots from `first` on, or returns the slot whose object gives no value.
    fn solve(&mut self, binding: &Binding, findings: &[Found], first: SlotId) -> Result<(), SlotId> {
        for solution in &binding.solutions {
            let (symbol, hint) = &self.plan.symbols[solution.symbol];
            let reading = findings[solution.slot - first].read(solution.source).ok_or(solution.slot)?;
            let scaled = reading.wrapping_sub(self.sizes[solution.rest]);
            let value = scaled.checked_div(self.sizes[solution.scale]).unwrap_or(*hint);
            if symbol.min.is_some_and(|min| value < min) {
                return Err(solution.slot);
            }
            self.sizes.to_mut().bind(solution.symbol, value);
        }
        Ok(())
    }

    fn check_inputs(&mut self, findings: &[Found], guard_texts: &[String]) -> Result<(), Refusal> {
        let mismatch = |frame: &Self, position: usize| Refusal::Input {
            position,
            name: frame.plan.inputs[position].name.clone(),
            expected: frame.describe(position),
            found: findings[position].describe(),
            restrided: match (&frame.plan.slots[position], &findings[position]) {
                (Slot::Tensor(buffer), Found::Tensor(info)) if frame.has_shape(buffer, info) => {
                    (!frame.has_strides(buffer, info)).then(|| frame.geometry(buffer).into())
                }
                _ => None,
            },
        };
        self.solve(&self.plan.binding, findings, 0).map_err(|slot| mismatch(self, slot))?;
        let mut aligned = true;
        for (slot, found) in findings.iter().enumerate() {
            match (&self.plan.slots[slot], found) {
                (Slot::Tensor(buffer), Found::Tensor(info))
                    if self.has_shape(buffer, info) && self.has_strides(buffer, info) =>
                {
                    self.addresses[slot] = info.address;
                    aligned &= is_aligned(buffer, info.address);
                }
                // Only opaque ops see it, and PyTorch's traces misdescribe some, such as attention's random seeds.
                (Slot::Tensor(buffer), _) if !buffer.addressed => {
                    self.addresses[slot] = if let Found::Tensor(info) = found { info.address } else { 0 };
                }
                (&Slot::Size(size), &Found::Size(value)) if self.sizes[size] == value => {}
                (Slot::Object, _) => {}
                _ => return Err(mismatch(self, slot)),
            }
        }
        if let Some(failed) = self.sizes.of(&self.plan.binding.guards).position(|slack| slack < 0) {
            return Err(self.failed_guard(guard_texts[failed].clone()));
        }
        if !aligned {
            let used = self.input_buffers().filter(|(_, buffer)| buffer.addressed).map(|(slot, _)| slot);
            let inputs = used.filter(|&slot| !self.addresses[slot].is_multiple_of(ASSUMED_ALIGNMENT)).collect();
            return Err(Refusal::Misaligned { inputs });
        }
        self.check_overlap()
    }

    fn check_overlap(&self) -> Result<(), Refusal> {
        let inputs = &self.plan.inputs;
        if !inputs.iter().any(|input| input.written) {
            return Ok(());
        }
        let mut ranges = SmallVec::<[_; 8]>::with_capacity(inputs.len());
        ranges.extend(self.input_buffers().map(|(slot, buffer)| (self.reach(slot, buffer), slot)));
        ranges.retain(|(range, _)| !range.is_empty());
        ranges.sort_unstable_by_key(|(range, _)| range.start);
        // Until an overlap is found, no written range reaches past the start of the next, so the range that ends
        // last is the only one to compare with.
        let (mut end, mut owner) = (0, 0);
        for (range, slot) in ranges {
            if range.start < end && (inputs[slot].written || inputs[owner].written) {
                let (written, other) = if inputs[owner].written { (owner, slot) } else { (slot, owner) };
                return Err(Refusal::Overlap {
                    written: inputs[written].name.clone(),
                    other: inputs[other].name.clone(),
                });
            }
            if range.end > end {
                (end, owner) = (range.end, slot);
            }
        }
        Ok(())
    }

    fn is_addressed(&self, slot: SlotId) -> bool {
        matches!(&self.plan.slots[slot], Slot::Tensor(buffer) if buffer.addressed)
    }

    fn has_shape(&self, buffer: &Buffer, TensorInfo { geometry, .. }: &TensorInfo) -> bool {
        (geometry.dtype, geometry.device) == (buffer.ty.dtype, buffer.ty.device)
            && self.sizes.of(&buffer.shape).eq(geometry.shape.iter().copied())
    }

    /// Whether every element lies where the buffer's strides put it.
    fn has_strides(&self, buffer: &Buffer, TensorInfo { geometry, .. }: &TensorInfo) -> bool {
        let mut dims = self.sizes.of(&buffer.strides).zip(&geometry.strides).zip(&geometry.shape);
        dims.all(|((expected, &stride), &extent)| stride == expected || extent == 1) || geometry.shape.contains(&0)
    }

    /// The type of a slot, with what is known of its symbols.
    fn describe(&self, slot: SlotId) -> String {
        let (ty, sizes): (String, Vec<Expr>) = match &self.plan.slots[slot] {
            Slot::Tensor(buffer) => (buffer.ty.to_string(), buffer.ty.shape.clone()),
            Slot::Size(size) => (format!("size<{}>", self.plan.expr(*size)), vec![self.plan.expr(*size)]),
            Slot::Object => ("an object".into(), Vec::new()),
        };
        let facts = self.plan.symbols.iter().zip(&self.sizes.symbols).filter_map(|((symbol, _), value)| {
            let occurs =
                sizes.iter().any(|size| size.contains(|atom| matches!(atom, Atom::Symbol(own) if own == symbol)));
            let minimum = symbol.min.filter(|&min| min > 0).map_or(String::new(), |min| format!(", at least {min}"));
            occurs.then(|| format!(" ({} = {value}{minimum})", symbol.name))
        });
        ty + &facts.collect::<String>()
    }
}

impl<'a, H: Host> Frame<'a, H> {
    fn input_buffers(&self) -> impl Iterator<Item = (SlotId, &'a Buffer)> + use<'a, H> {
        let inputs = self.plan.slots[..self.plan.inputs.len()].iter().enumerate();
        inputs.filter_map(|(slot, held)| if let Slot::Tensor(buffer) = held { Some((slot, buffer)) } else { None })
    }
}

fn is_aligned(buffer: &Buffer, address: u64) -> bool {
    address & (buffer.alignment as u64 - 1) == 0
}
