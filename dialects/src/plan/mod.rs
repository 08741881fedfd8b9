//! Plans: what the runtime does for one call of a program, as plain data.
//!
//! Everything refers by position to the tables of [`Plan`], so a call looks nothing up by name.
//!
//! A plan's tensors are the host's objects, which slots hold, or lie in memory that the caller lends. A plan with no
//! slots is *standalone*, and a `.pfx` file holds its serialisation. **To change how one serialises is to change that
//! format**: raise its version, and convert the old one as it is read.

mod product;
mod sizes;
pub mod spelling;
mod step;

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::product::{Factor, Product, ProductCall};
pub use self::sizes::{Size, SizeId, SizeTable};
pub use self::step::{Body, Invocation, Launch, Pointer, Reference, Region, Step};
use crate::{Call, Device, Entry, Expr, Location, Symbol, Target, TensorType};

/// A position in [`Plan::slots`].
pub type SlotId = usize;

/// Where tensors start in [`Region::Scratch`], and weights on a GPU, in bytes: as aligned as cuBLASLt can make use of.
pub const BUFFER_ALIGNMENT: usize = 256;

/// A compiled program, less its machine code.
///
/// The fields that hold IR or concern the host's objects are not serialised. A file has its own account of the
/// symbols and the entries, which all its plans share.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    /// The program's symbols with their hints, in the program's order.
    #[serde(skip)]
    pub symbols: Vec<(Symbol, i64)>,
    /// Every integer that a call needs, once.
    pub sizes: Vec<Size>,
    /// What the inputs say about the symbols, and which values this plan serves.
    #[serde(rename = "guards")]
    pub binding: Binding,
    /// Sizes that are negative if a view of lent memory would lie outside its tensor.
    pub bounds: Vec<SizeId>,
    /// The shape of each [`Region::Output`], which is row-major.
    pub output_shapes: Vec<Vec<SizeId>>,
    /// The length of [`Region::Scratch`], if the plan has that.
    pub scratch_bytes: Option<SizeId>,
    /// What to do, in order.
    pub steps: Vec<Step>,
    /// The code that the launches need, each once.
    #[serde(skip)]
    pub entries: Vec<PlacedEntry>,
    /// The places that hold the host's objects during a call. The inputs come first.
    #[serde(skip)]
    pub slots: Vec<Slot>,
    /// The objects to take.
    #[serde(skip)]
    pub inputs: Vec<Input>,
    /// The objects to return.
    #[serde(skip)]
    pub outputs: Vec<SlotId>,
    /// The ops that the host runs.
    #[serde(skip)]
    pub calls: Vec<OpaqueCall>,
}

impl Plan {
    /// A size as an expression over [`Plan::symbols`].
    pub fn expr(&self, id: SizeId) -> Expr {
        sizes::expr(&self.sizes, &self.symbols, id)
    }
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
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Binding {
    /// In order: each may use the symbols before it.
    #[serde(skip)]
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
