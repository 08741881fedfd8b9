//! Plans: what the runtime does for one call of a program, as plain data.
//!
//! Everything refers by position to the tables of [`Plan`], so a call looks nothing up by name.

use std::ops::Range;
use std::sync::Arc;

use crate::{Call, Device, Entry, Expr, Location, Symbol, Target, TensorType};

/// A position in [`Plan::sizes`].
pub type SizeId = usize;

/// A position in [`Plan::slots`].
pub type SlotId = usize;

/// A compiled program, less its machine code.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The program's symbols with their hints, in the program's order.
    pub symbols: Vec<(Symbol, i64)>,
    /// Every integer that a call needs, once.
    pub sizes: Vec<Expr>,
    /// The places that hold the host's objects during a call. The inputs come first.
    pub slots: Vec<Slot>,
    /// The program's parameters.
    pub inputs: Vec<Input>,
    /// What the inputs say about the symbols.
    pub binding: Binding,
    /// What to do, in order.
    pub steps: Vec<Step>,
    /// What to return.
    pub outputs: Vec<SlotId>,
    /// The ops that the host runs.
    pub calls: Vec<OpaqueCall>,
    /// The code that the launches need, each once.
    pub entries: Vec<PlacedEntry>,
}

/// A parameter of the program.
#[derive(Clone, Debug)]
pub struct Input {
    /// The user's name for it, or else its position.
    pub name: String,
    /// Whether a kernel writes to it.
    pub written: bool,
}

/// What a slot holds.
#[derive(Clone, Debug)]
pub enum Slot {
    /// A tensor.
    Tensor(Buffer),
    /// An integer with this value.
    Size(SizeId),
    /// Something that only the host understands.
    Object,
}

/// A tensor in memory.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// Its type in the program.
    pub ty: Arc<TensorType>,
    /// The extent of each dimension.
    pub shape: Vec<SizeId>,
    /// In elements. Empty if the type has no layout.
    pub strides: Vec<SizeId>,
    /// The elements that it and its views cover, counted from its first.
    pub reach: Range<SizeId>,
    /// Whether a view may lie outside the tensor itself, elsewhere in its storage.
    pub overreaches: bool,
    /// Whether a kernel, view or capture relies on its layout.
    pub addressed: bool,
    /// The number of bytes that kernels need its address to be a multiple of; 1 if elements' alignment will do.
    pub alignment: usize,
}

/// Symbols that become known at one point of a call, and the guards that can be checked from then on.
#[derive(Clone, Debug, Default)]
pub struct Binding {
    /// In order: each may use the symbols before it.
    pub solutions: Vec<Solution>,
    /// Sizes that must not be negative.
    pub guards: Vec<SizeId>,
}

/// How to find one symbol: what `source` reads from `slot` equals `scale * symbol + rest`.
#[derive(Clone, Debug)]
pub struct Solution {
    /// A position in [`Plan::symbols`].
    pub symbol: usize,
    /// The object to read.
    pub slot: SlotId,
    /// What to read of it.
    pub source: Source,
    /// The symbol's factor.
    pub scale: SizeId,
    /// The other terms.
    pub rest: SizeId,
}

/// An integer that can be read from one of the host's objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The extent of this dimension of a tensor.
    Extent(usize),
    /// The stride of this dimension.
    Stride(usize),
    /// The position of a tensor's first element in its storage.
    Offset,
    /// The object itself, which is an integer.
    Value,
}

/// An address inside the tensor that a slot holds.
#[derive(Clone, Copy, Debug)]
pub struct Pointer {
    /// An input, an allocation or the result of an opaque op; never a view.
    pub slot: SlotId,
    /// In bytes, from the tensor's first element.
    pub offset: SizeId,
}

/// One thing that a call does.
#[derive(Clone, Debug)]
pub enum Step {
    /// Fills the slot with fresh storage.
    Allocate(SlotId),
    /// Makes a view, for an opaque op or an output.
    View {
        /// Receives the view.
        slot: SlotId,
        /// Holds the storage.
        base: SlotId,
        /// In elements, from the first element of `base`.
        offset: SizeId,
    },
    /// Fills the slot with the host's object for its size, for an opaque op or an output.
    Size(SlotId),
    /// Runs generated code.
    Launch(Launch),
    /// Has the host run this one of [`Plan::calls`].
    Call(usize),
    /// Reads one element of host memory into a symbol.
    Capture {
        /// The element.
        from: Pointer,
        /// Its size in bytes.
        bytes: usize,
        /// A position in [`Plan::symbols`].
        symbol: usize,
        /// Sizes that must not be negative, and are known from now on.
        guards: Vec<SizeId>,
    },
    /// Lets go of the slot's object, after its last use.
    Free(SlotId),
}

/// Independent kernels that run together: one parallel region on a CPU, and one entry on a GPU.
#[derive(Clone, Debug)]
pub struct Launch {
    /// At least one.
    pub tasks: Vec<Task>,
    /// The elements of all the operands, as a measure of the work.
    pub elements: SizeId,
    /// Where the user wrote one of its ops.
    pub location: Location,
}

/// One member of a launch.
#[derive(Clone, Debug)]
pub struct Task {
    /// A position in [`Plan::entries`].
    pub entry: usize,
    /// A position in that entry's bodies.
    pub body: usize,
    /// How many blocks run.
    pub blocks: SizeId,
    /// The kernel's parameters.
    pub pointers: Vec<Pointer>,
    /// The value of each of the kernel's symbols.
    pub sizes: Vec<SizeId>,
}

/// An op that the host runs.
#[derive(Clone, Debug)]
pub struct OpaqueCall {
    /// The op and its arguments.
    pub call: Arc<Call>,
    /// What each [`Attr::Operand`](crate::Attr::Operand) stands for.
    pub operands: Vec<SlotId>,
    /// The distinct integer arguments that are not constant. The host receives their values in this order.
    pub sizes: Vec<(Expr, SizeId)>,
    /// Receive the leaves of what the op returns.
    pub results: Vec<SlotId>,
    /// What the results say about symbols that depend on data.
    pub binding: Binding,
    /// Where the user wrote it.
    pub location: Location,
}

/// An entry, and where it runs.
#[derive(Clone, Debug)]
pub struct PlacedEntry {
    /// What to generate code for.
    pub entry: Entry,
    /// The machine to generate it for.
    pub target: Target,
    /// Where its tensors live.
    pub device: Device,
}
