//! Matrix products: the one kind of op that the runtime can run without generated code or a host.

use serde::{Deserialize, Serialize};

use super::{Pointer, SizeId, spelling};
use crate::{Attr, Call, DType};

/// `batch` products of a `rows` by `depth` matrix with a `depth` by `columns` one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Product {
    /// That of both factors.
    #[serde(with = "spelling::dtype")]
    pub dtype: DType,
    /// That of the result.
    #[serde(with = "spelling::dtype")]
    pub result_dtype: DType,
    /// The number of products.
    pub batch: SizeId,
    /// Those of the left factor and the result.
    pub rows: SizeId,
    /// Those of the right factor and the result.
    pub columns: SizeId,
    /// The terms of each sum.
    pub depth: SizeId,
    /// The left factor.
    pub left: Factor,
    /// The right factor.
    pub right: Factor,
    /// The results, which are row-major with no gaps.
    pub result: Pointer,
    /// One element for each column, added to every row before the sums are rounded. No standalone plan has one.
    #[serde(skip)]
    pub bias: Option<Pointer>,
}

/// A batch of matrices in memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Factor {
    /// Its first element.
    pub start: Pointer,
    /// In elements: between matrices, between rows and between columns.
    pub strides: [SizeId; 3],
}

/// A call of `aten.mm` or `aten.bmm`, which a [`Product`] can stand for.
pub struct ProductCall {
    /// The positions of the left and the right factor among the call's operands.
    pub factors: [usize; 2],
    /// Given if it is not that of the factors.
    pub result_dtype: Option<DType>,
}

impl ProductCall {
    /// What `call` multiplies, if it is a bare product.
    pub fn recognize(call: &Call) -> Option<Self> {
        let overload = call.name.strip_prefix("aten.mm").or(call.name.strip_prefix("aten.bmm"))?;
        let (&[Attr::Operand(left), Attr::Operand(right)], rest) = call.args.split_first_chunk()? else { return None };
        let result_dtype = match (overload, rest, &call.keywords[..]) {
            ("" | ".default", [], []) => None,
            (".dtype", [dtype], []) => Some(dtype.as_dtype()?),
            _ => return None,
        };
        Some(Self { factors: [left, right], result_dtype })
    }
}
