//! The sizes up to which a generated product beats the library's.

use primfuse_dialects::{DType, Expr, Sizes, Target, TensorType};

use super::placement::MAX_UNROLLED_REDUCTION;

/// Two tiles of the tensor cores. Beyond, arithmetic catches up with memory, and the library's larger tiles win.
pub(super) const MAX_ROWS: i64 = 16;
/// Weights that the library would need written out cost it a trip through memory, which pays for this many times the
/// rows.
const COMPUTED_WEIGHTS_FACTOR: i64 = 2;
/// With fewer, as in the attention of small windows, the weights are hardly larger than the other factor.
pub(super) const FEWEST_COMPUTED_COLUMNS: i64 = 128;
/// From this many rows for each term of a sum, the wide factor is data rather than weights.
const MIN_TALLNESS: i64 = 64;
/// Up to this many terms, much of the time goes into joining the lanes of each sum.
const MAX_SHORT_TERMS: i64 = 64;

/// The factor of a product that has more rows.
pub(super) struct Wide {
    pub dtype: DType,
    /// Its rows, if it lies in memory as a library would take it.
    pub rows: Option<i64>,
    pub terms: i64,
    pub is_along_depth: bool,
    pub is_computed: bool,
}

impl Wide {
    /// The rows of the other factor up to which the product is generated.
    pub fn most_narrow_rows(&self, target: &Target) -> i64 {
        let is_data = self.terms > MAX_UNROLLED_REDUCTION && self.rows >= Some(self.terms.saturating_mul(MIN_TALLNESS));
        let (is_short, is_half) = (self.terms <= MAX_SHORT_TERMS, self.dtype.is_half());
        let is_wide_float = self.dtype.is_float() && !is_half;
        match target {
            Target::Gpu(_) if is_data && is_half && is_short => MAX_ROWS,
            Target::Gpu(_) if is_data && is_wide_float => MAX_ROWS / if is_short { 2 } else { 4 },
            // A CPU's library may have no fast kernel for other dtypes.
            Target::Cpu(_) if is_data && is_short && is_wide_float => {
                MAX_ROWS / if self.is_along_depth { 2 } else { 4 }
            }
            Target::Cpu(_) if is_data && is_wide_float => MAX_ROWS,
            _ => MAX_ROWS * if self.is_computed { COMPUTED_WEIGHTS_FACTOR } else { 1 },
        }
    }
}

/// Whether a `result` that is large on both sides has sums that a GPU can unroll, as a low-rank update does.
/// That takes about as long as writing the result and reading it again.
pub(super) fn is_long_outer_product(result: &TensorType, depth: &Expr, sizes: &Sizes) -> bool {
    const MAX_TERMS: i64 = 16;
    const MIN_SIDE: i64 = 128;
    depth.as_const().is_some_and(|depth| depth <= MAX_TERMS)
        && result.shape[result.rank() - 2..].iter().all(|side| sizes.hint(side) >= MIN_SIDE)
}
