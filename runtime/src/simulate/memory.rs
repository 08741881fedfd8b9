//! Memory that knows its bounds, what has been written, and by whom.

use std::ops::Range;

use super::races::{Access, Clock, History, Kind};
use crate::Result;
use crate::tensor::zeros;

/// A tensor's storage, or one block's copy of one `kernel.shared`.
pub(super) struct Memory {
    address: u64,
    element_size: usize,
    elements: usize,
    /// Whether each element has been written. `None` if all have.
    written: Option<Vec<bool>>,
    /// Whether a copy that has not been awaited is filling each element. Empty for a tensor.
    in_flight: Vec<bool>,
    /// Each element's accesses in this launch. Empty unless the launch may write here.
    histories: Vec<History>,
    /// The elements themselves, for shared memory.
    owned: Vec<u128>,
}

/// What is wrong with an access.
pub(super) enum Violation {
    OutOfBounds(Range<i64>),
    Misaligned(usize),
    Unwritten,
    InFlight,
    Race(Access),
}

impl Memory {
    /// # Safety
    ///
    /// `addresses` must be host memory that stays valid, and that no other thread uses, while this is accessed.
    pub(super) unsafe fn global(addresses: Range<u64>, element_size: usize) -> Self {
        let elements = addresses.end.saturating_sub(addresses.start) as usize / element_size;
        Self {
            address: addresses.start,
            element_size,
            elements,
            written: None,
            in_flight: Vec::new(),
            histories: Vec::new(),
            owned: Vec::new(),
        }
    }

    pub(super) fn shared(elements: usize, element_size: usize) -> Result<Self> {
        let mut owned: Vec<u128> = zeros(elements.saturating_mul(element_size).div_ceil(size_of::<u128>()))?;
        let address = owned.as_mut_ptr().expose_provenance() as u64;
        let (written, in_flight, histories) = (Some(zeros(elements)?), zeros(elements)?, zeros(elements)?);
        Ok(Self { address, element_size, elements, written, in_flight, histories, owned })
    }

    /// Treats every element as unwritten, and sets each of its bytes to `filler`.
    pub(super) fn poison(&mut self, filler: u8) -> Result<()> {
        self.written = Some(zeros(self.elements)?);
        if self.elements > 0 {
            // SAFETY: the memory is valid for all its elements.
            unsafe { (self.address as *mut u8).write_bytes(filler, self.elements * self.element_size) };
        }
        Ok(())
    }

    /// Starts to look for races, unless it is doing so already.
    pub(super) fn watch(&mut self) -> Result<()> {
        if self.histories.is_empty() {
            self.histories = zeros(self.elements)?;
        }
        Ok(())
    }

    pub(super) fn end_launch(&mut self) {
        self.histories = Vec::new();
    }

    /// The position here of the element at `address`.
    pub(super) fn position(&self, address: u64) -> i64 {
        address.wrapping_sub(self.address) as i64 / self.element_size as i64
    }

    pub(super) fn check_bounds(&self, position: i64) -> Result<(), Violation> {
        let bounds = 0..self.elements as i64;
        if bounds.contains(&position) { Ok(()) } else { Err(Violation::OutOfBounds(bounds)) }
    }

    pub(super) fn check_alignment(&self, position: i64, align: usize) -> Result<(), Violation> {
        // Shared memory is aligned for any access, wherever its copy happens to lie.
        let start = if self.owned.is_empty() { self.address } else { 0 };
        let address = start.wrapping_add_signed(position.wrapping_mul(self.element_size as i64));
        if address.is_multiple_of(align as u64) { Ok(()) } else { Err(Violation::Misaligned(align)) }
    }

    /// Ends the copy into these elements, which now counts as `write`.
    pub(super) fn land(&mut self, positions: Range<usize>, write: Access) {
        self.in_flight[positions.clone()].fill(false);
        self.histories[positions].iter_mut().for_each(|history| history.land(write));
    }

    /// Does `access` to the element at `position`: replaces its bits by what `update` makes of them, unless it is a
    /// read, and returns the old ones.
    pub(super) fn access(
        &mut self,
        position: i64,
        access: Access,
        clock: &Clock,
        update: impl FnOnce(u64) -> u64,
    ) -> Result<u64, Violation> {
        self.check_bounds(position)?;
        let (position, size) = (position as usize, self.element_size);
        if let Some(in_flight) = self.in_flight.get_mut(position)
            && std::mem::replace(in_flight, access.kind == Kind::Copy)
        {
            return Err(Violation::InFlight);
        }
        let element = (self.address as *mut u8).wrapping_add(position * size);
        let mut bytes = [0; 8];
        // SAFETY: the element is in bounds, and has at most 8 bytes.
        unsafe { element.copy_to_nonoverlapping(bytes.as_mut_ptr(), size) };
        let old = u64::from_le_bytes(bytes);
        let new = update(old);
        if let Some(earlier) = self.histories.get_mut(position).and_then(|past| past.record(access, new == old, clock))
        {
            return Err(Violation::Race(earlier));
        }
        if let Some(written) = &mut self.written {
            if !written[position] && matches!(access.kind, Kind::Read | Kind::Atomic) {
                return Err(Violation::Unwritten);
            }
            written[position] = true;
        }
        if access.kind != Kind::Read {
            // SAFETY: as for the read.
            unsafe { element.copy_from_nonoverlapping(new.to_le_bytes().as_ptr(), size) };
        }
        Ok(old)
    }
}
