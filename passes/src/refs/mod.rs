//! The refs: what each of PyTorch's ops means, in prims.
//!
//! A ref is a plain function. Its parameter types say how it reads its arguments, and its return type says whether
//! its results are computed ([`Val`](primfuse_dialects::Val)) or views ([`Tensor`](crate::eager::Tensor)). One
//! row of its family's table gives its names and signature. Overloads are told apart by their arguments: the first
//! row that takes them wins. A ref that meets a case it cannot express returns `Error::Unsupported`, and the op
//! stays opaque.

#![allow(clippy::too_many_arguments, reason = "a ref has the parameters of its op's schema")]

#[macro_use]
mod table;

mod activation;
mod antialiasing;
mod arguments;
mod arithmetic;
mod attention;
mod bags;
mod bessel;
mod complex;
mod composite;
mod convolution;
mod depthwise;
mod dtypes;
mod factory;
mod few_channels;
mod flex;
mod histograms;
mod indexing;
mod interpolation;
mod inverted_scatters;
mod library;
mod loss;
mod movement;
mod normalization;
mod one_hot_scatters;
mod order;
mod overlaps;
pub(crate) mod panels;
mod patch_products;
mod patches;
mod pivots;
mod pooling;
mod promotion;
mod random;
mod reduction;
mod sampling;
mod search;
mod series;
mod single_taps;
mod slides;
mod special;
mod standalone;
mod stencils;
mod torch_prims;
mod unary;
mod view;
mod windows;

use std::sync::LazyLock;

pub(crate) use arguments::{Arguments, Output, named_dtype};
pub(crate) use attention::MAX_QUERIES;
pub use attention::{has_few_queries, is_brief_attention, is_cached_attention};
pub use dtypes::eager_takes;
pub(crate) use dtypes::{eager_fills_with, takes_limited};
use table::Table;
pub(crate) use table::{Row, Strides};

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    // What is built at its first use must exist before a fork.
    LazyLock::force(&dtypes::RULES_BY_NAME);
    let mut table = Table::default();
    activation::register(&mut table);
    antialiasing::register(&mut table);
    arithmetic::register(&mut table);
    attention::register(&mut table);
    bags::register(&mut table);
    bessel::register(&mut table);
    complex::register(&mut table);
    composite::register(&mut table);
    convolution::register(&mut table);
    factory::register(&mut table);
    flex::register(&mut table);
    histograms::register(&mut table);
    indexing::register(&mut table);
    interpolation::register(&mut table);
    library::register(&mut table);
    loss::register(&mut table);
    movement::register(&mut table);
    normalization::register(&mut table);
    order::register(&mut table);
    overlaps::register(&mut table);
    pivots::register(&mut table);
    pooling::register(&mut table);
    random::register(&mut table);
    reduction::register(&mut table);
    sampling::register(&mut table);
    search::register(&mut table);
    special::register(&mut table);
    standalone::register(&mut table);
    unary::register(&mut table);
    view::register(&mut table);
    // Last, because it borrows rows from the others.
    torch_prims::register(&mut table);
    table
});

/// The namespace of the rows that give only the result types of aten ops that stay opaque.
pub(crate) const OPAQUE: &str = "opaque";

/// The namespace of the rows that replace those of aten ops where there is no PyTorch to run them.
pub(crate) const STANDALONE: &str = "standalone";

/// The namespace of the rows that replace those of aten ops where an operand is complex.
pub(crate) const COMPLEX: &str = "complex";

/// The rows of an op, in the order in which to try them.
pub(crate) fn rows<'n>(namespace: &'n str, name: &'n str) -> &'n [Row] {
    TABLE.rows(namespace, name)
}

/// The ops that have a ref of their own, as sorted `namespace.name`s. Their in-place, `_copy` and `_foreach_` forms
/// are derived, and not listed.
pub fn ref_names() -> Vec<String> {
    let is_listed = |name: &String| ![OPAQUE, STANDALONE, COMPLEX].iter().any(|own| name.starts_with(own));
    let mut names: Vec<String> = TABLE.names().filter(is_listed).collect();
    names.sort();
    names
}

/// What every family of refs uses.
mod prelude {
    pub(super) use primfuse_dialects::{
        Combine, DType, Device, Error, Expr, Fault, IntoVal, Layout, Reduction, Result, Scalar, ScalarOp, TensorType,
        Val, ensure,
    };

    pub(super) use super::arguments::{Ignored, Options, Output};
    pub(super) use super::promotion::{Operand, axis, compared, float_type, promoted, result_type, widened};
    pub(super) use super::table::Table;
    pub(super) use crate::eager::layout::MemoryFormat;
    pub(super) use crate::eager::{Context, SizeQueries, Tensor};
}
