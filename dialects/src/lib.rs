//! The IR of primfuse: one core, with one parser, printer and verifier, under four dialects.
//!
//! - **aten** ([`Call`]): PyTorch's ops, by name.
//! - **prims** ([`ScalarOp`], [`Prim`]): a small functional op set with no implicit broadcast or conversion.
//! - **kernel** ([`HostOp`], [`GroupOp`], [`KernelOp`]): buffers and launches, fusion groups, and scheduled code.
//! - **map** ([`MapOp`]): how a group is laid onto a machine.

mod attr;
mod builder;
mod dtype;
mod error;
mod expr;
mod float8;
pub mod interrupt;
mod ir;
pub mod limits;
mod ops;
pub mod plan;
mod scalar;
mod target;
mod text;
mod types;
mod verify;

pub use attr::Attr;
pub use builder::{Builder, IntoVal, Val};
pub use dtype::{Category, DType};
pub use error::{Error, Location, Result};
pub use expr::{Atom, Binary, Expr, Linear, Symbol, Term, Var, VarKind};
pub use float8::Float8;
pub use ir::{Block, Function, FunctionKind, Module, Op, Sizes, Value};
pub use ops::{Call, Combine, Counter, Effects, Fault, GroupOp, HostOp, KernelOp, MapOp, Member, OpKind, Prim};
pub use ops::{GroupProduct, Multiplier};
pub use ops::{Reducer, Reduction, ScalarOp, Stage};
pub use plan::Plan;
pub use scalar::Scalar;
pub use target::{CpuTarget, Entry, GpuTarget, TableLayout, Target, Targets};
pub use text::{Cursor, parse};
pub use types::{Device, Layout, Space, TensorType, Type};
pub use verify::verify;
