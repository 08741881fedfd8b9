//! Accesses that the mapping's partners make, and that reach its points through shared memory.

use indexmap::IndexMap;
use primfuse_dialects::{KernelOp, Val};

use super::memory::{Address, Pointer};
use super::{Emitter, Frame};
use crate::group::{Kind, NodeId, Write};
use crate::schedule::mapping::Point;

/// An array in shared memory for each access that makes the detour.
#[derive(Default)]
pub(super) struct Detours<'a, 'b> {
    reads: IndexMap<NodeId, Pointer<'b>>,
    writes: Vec<(&'a Write, Pointer<'b>)>,
}

impl<'b> Detours<'_, 'b> {
    pub fn of_read(&self, read: NodeId) -> Option<&Pointer<'b>> {
        self.reads.get(&read)
    }

    pub fn of_write(&self, write: &Write) -> Option<&Pointer<'b>> {
        self.writes.iter().find(|(own, _)| std::ptr::eq(*own, write)).map(|(_, array)| array)
    }
}

impl<'a, 'b> Emitter<'a, 'b> {
    pub(super) fn allocate_detours(&self) -> Detours<'a, 'b> {
        let Some(detour) = &self.mapping.detour else { return Detours::default() };
        let array = |node: NodeId| self.shared(self.group.nodes[node].dtype, detour.capacity);
        let is_detoured = |&id: &NodeId| self.group.nodes[id].buffer().is_some_and(|own| detour.buffers.contains(&own));
        let writes = self.group.writes.iter().filter(|write| detour.buffers.contains(&write.buffer));
        Detours {
            reads: (0..self.group.nodes.len()).filter(is_detoured).map(|id| (id, array(id))).collect(),
            writes: writes.map(|write| (write, array(write.value))).collect(),
        }
    }

    /// Runs `body` between the partners' reads and their writes.
    pub(super) fn through_detours(&self, body: impl FnOnce(&Self)) {
        let partners = self.mapping.sweeps.iter().flat_map(|sweep| &sweep.partners);
        let frames: Vec<Frame> = partners.map(|point| Frame { point, values: Vec::new() }).collect();
        let barrier = || self.builder.effect(KernelOp::Barrier { cluster: false }, &[]);
        let load = |id: NodeId| -> Vec<Val<'b>> {
            let Kind::Read { buffer, index, guard } = &self.group.nodes[id].kind else { return Vec::new() };
            self.attribute_to(id);
            let addresses =
                Vec::from_iter(frames.iter().map(|frame| Address::at(frame.point, index, guard, &frame.point.mask)));
            self.load(&self.pointers[buffer], &Vec::from_iter(addresses.iter().zip(&frames)))
        };
        let loaded: Vec<Vec<Val>> = self.detours.reads.keys().map(|&id| load(id)).collect();
        for (array, values) in self.detours.reads.values().zip(loaded) {
            frames.iter().zip(values).for_each(|(frame, value)| self.store(array, &held_by(frame.point), value, frame));
        }
        if !self.detours.reads.is_empty() {
            barrier();
        }
        body(self);
        if !self.detours.writes.is_empty() {
            barrier();
        }
        for (write, array) in &self.detours.writes {
            self.attribute_to(write.value);
            let addresses = Vec::from_iter(frames.iter().map(|frame| held_by(frame.point)));
            for (frame, value) in frames.iter().zip(self.load(array, &Vec::from_iter(addresses.iter().zip(&frames)))) {
                self.store(
                    &self.pointers[&write.buffer],
                    &Address::at(frame.point, &write.index, &[], &frame.point.mask),
                    value,
                    frame,
                );
            }
        }
    }

    /// The place in an array of one of the mapping's own points.
    pub(super) fn held_address(&self, frame: &Frame) -> Address {
        Address { index: frame.point.held_at.clone(), guard: self.mask(frame) }
    }
}

/// A partner belongs to no row, so its own mask is all.
fn held_by(partner: &Point) -> Address {
    Address { index: partner.held_at.clone(), guard: partner.mask.clone() }
}
