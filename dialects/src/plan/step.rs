//! The things that a call does.

use serde::{Deserialize, Serialize};

use super::{OpaqueCall, Product, SizeId, SlotId, spelling};
use crate::Location;

/// One thing that a call does.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// Fills the slot with fresh storage.
    Allocate(SlotId),
    /// Makes a view, for an opaque op or an output.
    View {
        /// Receives the view.
        slot: SlotId,
        /// Holds the storage.
        base: SlotId,
        /// From the first element of `base`, in elements of the narrower of the two dtypes.
        offset: SizeId,
    },
    /// Fills the slot with the host's object for its size, for an opaque op or an output.
    Size(SlotId),
    /// Runs generated code.
    Launch(Launch),
    /// Multiplies matrices, with the runtime's own library.
    Product(Box<Product>),
    /// Runs other steps if a condition holds, or while it does.
    Body(Body),
    /// Has the host run this one of [`Plan::calls`](super::Plan::calls).
    Call(usize),
    /// Reads one element of host memory into a symbol.
    Capture {
        /// The element.
        from: Pointer,
        /// Its size in bytes.
        bytes: usize,
        /// A position in [`Plan::symbols`](super::Plan::symbols).
        symbol: usize,
        /// Sizes that must not be negative, and are known from now on.
        guards: Vec<SizeId>,
    },
    /// Lets go of the slot's object, after its last use.
    Free(SlotId),
}

/// The steps of a branch or a loop.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Body {
    /// The boolean that says whether they run.
    pub flag: Pointer,
    /// Whether it is read again after each run.
    pub repeats: bool,
    /// What to do, in order.
    pub steps: Vec<Step>,
}

/// Independent kernels that run together: one parallel region on a CPU, and one entry on a GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// At least one.
    pub invocations: Vec<Invocation>,
    /// The elements of all the operands, as a measure of the work.
    pub elements: SizeId,
    /// Where the user wrote one of its ops.
    #[serde(with = "spelling::location")]
    pub location: Location,
}

/// One body of an entry, with its arguments.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invocation {
    /// A position among the plan's entries.
    pub entry: usize,
    /// A position in that entry's bodies.
    pub body: usize,
    /// How many blocks run.
    pub blocks: SizeId,
    /// The body's parameters.
    pub pointers: Vec<Pointer>,
    /// The value of each of the body's symbols.
    pub sizes: Vec<SizeId>,
}

/// An address.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pointer {
    /// The memory that it points into.
    pub region: Region,
    /// In bytes, from the start of that.
    pub offset: SizeId,
}

/// Memory that steps read and write. It belongs to one of the host's objects, or else is lent to the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Region {
    /// The tensor in this slot: an input, an allocation or the result of an opaque op; never a view.
    Slot(SlotId),
    /// The caller's input at this position.
    Input(usize),
    /// The tensor that the caller provides for the output at this position.
    Output(usize),
    /// The weight at this position.
    Weight(usize),
    /// The tensor at this position among those that last from call to call.
    State(usize),
    /// The one block that holds all temporaries.
    Scratch,
}

impl Region {
    /// The slot, unless the memory is lent.
    pub fn slot(self) -> Option<SlotId> {
        if let Self::Slot(slot) = self { Some(slot) } else { None }
    }
}

/// A field by which a step refers to the rest of its plan.
pub enum Reference<'s> {
    /// To a slot's object.
    Slot(&'s mut SlotId),
    /// To memory.
    Pointer(&'s mut Pointer),
    /// To a size.
    Size(&'s mut SizeId),
    /// To one of the entries.
    Entry(&'s mut usize),
}

impl Step {
    /// Whether it computes, where the others only keep the books.
    pub fn is_work(&self) -> bool {
        matches!(self, Self::Launch(_) | Self::Product(_) | Self::Body(_) | Self::Call(_))
    }

    /// How many steps pass `test`, of this one and those inside it.
    pub fn count(&self, test: fn(&Self) -> bool) -> usize {
        let inner = if let Self::Body(body) = self { &body.steps[..] } else { &[] };
        usize::from(test(self)) + inner.iter().map(|step| step.count(test)).sum::<usize>()
    }

    /// Every slot, pointer, size and entry that it names. Checks and rewrites go through this, and so need not know each
    /// kind of step.
    pub fn references(&mut self) -> Vec<Reference<'_>> {
        use Reference::{Entry, Pointer, Size, Slot};
        match self {
            Self::Allocate(slot) | Self::Size(slot) | Self::Free(slot) => vec![Slot(slot)],
            Self::View { slot, base, offset } => vec![Slot(slot), Slot(base), Size(offset)],
            Self::Launch(Launch { invocations, elements, location: _ }) => {
                let each = invocations.iter_mut().flat_map(|Invocation { entry, blocks, pointers, sizes, .. }| {
                    pointers
                        .iter_mut()
                        .map(Pointer)
                        .chain(sizes.iter_mut().chain([blocks]).map(Size))
                        .chain([Entry(entry)])
                });
                each.chain([Size(elements)]).collect()
            }
            Self::Product(product) => {
                let Product { batch, rows, columns, depth, left, right, result, bias, .. } = &mut **product;
                let sizes =
                    [batch, rows, columns, depth].into_iter().chain(&mut left.strides).chain(&mut right.strides);
                let pointers = [&mut left.start, &mut right.start, result].into_iter().chain(bias);
                pointers.map(Pointer).chain(sizes.map(Size)).collect()
            }
            Self::Body(Body { flag, steps, .. }) => {
                steps.iter_mut().flat_map(Self::references).chain([Pointer(flag)]).collect()
            }
            Self::Call(_) => Vec::new(),
            Self::Capture { from, guards, .. } => guards.iter_mut().map(Size).chain([Pointer(from)]).collect(),
        }
    }

    /// The slots whose objects or memory it uses. `calls` are those of its plan.
    pub fn slots(&self, calls: &[OpaqueCall]) -> Vec<SlotId> {
        if let Self::Call(index) = *self {
            return [&calls[index].operands[..], &calls[index].results].concat();
        }
        let slot = |reference| match reference {
            Reference::Slot(slot) => Some(*slot),
            Reference::Pointer(pointer) => pointer.region.slot(),
            Reference::Size(_) | Reference::Entry(_) => None,
        };
        self.clone().references().into_iter().filter_map(slot).collect()
    }
}
