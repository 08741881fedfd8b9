//! The settings of a compilation.

use std::collections::BTreeSet;

use primfuse_passes::Lowerings;

/// How to compile a program. Start from the default, and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Allows rewrites that change results: `x * 0 -> 0`, reassociation and dropped roundings.
    pub fast_math: bool,
    /// What runs the program.
    pub engine: Engine,
    /// The user's own refs, which come before the built-in ones.
    pub lowerings: Lowerings,
    /// The positions of the inputs that the caller gives up, and that the program may overwrite.
    pub donated_inputs: BTreeSet<usize>,
    /// Which of the runtime's products are faster on this CPU than the host's. On a GPU all take less of its time.
    #[doc(hidden)]
    pub cpu_products: primfuse_passes::Served,
}

impl Default for Options {
    fn default() -> Self {
        let (fast_math, engine, donated_inputs, cpu_products) = Default::default();
        Self { fast_math, engine, lowerings: Lowerings::without_pytorch(), donated_inputs, cpu_products }
    }
}

/// What runs a program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Engine {
    /// Generated code, on each tensor's own device.
    #[default]
    Native,
    /// The GPU's schedules in the simulator, on CPU tensors.
    Simulator,
    /// Nothing is compiled: the host runs each aten op as an opaque one.
    Host,
}
