//! The passes that take a program from aten ops to scheduled kernels. None of them does I/O.

mod copies;
mod decompose;
mod eager;
mod fuse;
mod group;
mod layouts;
mod manager;
mod padding;
mod plan;
mod refs;
mod region;
mod schedule;
mod simplify;
mod torchscript;

pub use decompose::{Argument, KeptCall, Lowerings, decompose, has_ref, infer};
pub use eager::ConvolutionLibrary;
pub use fuse::{Fused, Refusal, fuse};
pub use group::traffic::bytes_touched;
pub use layouts::{best_saved_channels_last, choose_layouts, is_tf32_in_doubt};
pub use manager::{Pass, PassManager, initialize};
pub use padding::MatrixProduct;
pub use plan::{
    BodyOperand, Served, is_seed, place_bodies, plan, standalone, take_products, take_suitable_products,
    with_fewer_tensors,
};
pub use refs::panels::panel_order;
pub use refs::{eager_takes, has_few_queries, is_brief_attention, is_cached_attention, ref_names};
pub use schedule::{Scheduling, TANDEM_JOINT, overlap, schedule};
pub use simplify::simplify;
pub use torchscript::{import_torchscript, is_torchscript, read};

/// The columns that lie side by side in a factor of a product, for generated code to read it as fast as a CPU can multiply.
pub const PANEL: i64 = 16;
