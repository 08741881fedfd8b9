//! When to pad the operands of a library's matrix product.
//!
//! cuBLAS is several times slower on 16-bit matrices whose rows do not start at multiples of 16 bytes. Take a language
//! model's logits, 4096 by 768 times 768 by 50257: with 7 more columns every row is aligned, and the padding and the
//! final slice fuse with the ops around them.
//!
//! This is a decision and not a pass. The caller applies it while it traces, before forward is split from backward, so
//! that the padded result is the one that gets saved.

use primfuse_dialects::{DType, Device};

/// The bytes that cuBLAS's fast kernels load at once.
const ALIGNMENT: u64 = 16;
/// With a shorter side, a product is bound by memory, and a copy costs what alignment gains.
const SHORTEST_SIDE: u64 = 128;
/// A smaller product takes about as long as the launches that would pad it.
const FEWEST_MULTIPLICATIONS: u64 = 1 << 30;

/// The product of a matrix of `rows` by `depth` and one of `depth` by `columns`. Its result is row-major.
#[derive(Clone, Copy, Debug)]
pub struct MatrixProduct {
    /// Of both operands.
    pub dtype: DType,
    /// Where it runs.
    pub device: Device,
    /// The rows, the depth and the columns.
    pub sides: [u64; 3],
    /// Whether the left and the right operand are column-major.
    pub transposed: [bool; 2],
}

impl MatrixProduct {
    /// What to add to each of the [`sides`](Self::sides), if padding pays.
    pub fn padding(&self) -> Option<[u64; 3]> {
        let is_large = self.sides.iter().all(|&side| side >= SHORTEST_SIDE)
            && self.sides.into_iter().fold(1, u64::saturating_mul) >= FEWEST_MULTIPLICATIONS;
        if self.device == Device::Cpu || !self.dtype.is_half() || !is_large {
            return None;
        }
        let ([rows, depth, columns], [left_is_transposed, right_is_transposed]) = (self.sides, self.transposed);
        let multiple = ALIGNMENT / self.dtype.size() as u64;
        let missing = |side: u64, runs_along_memory: bool| {
            if runs_along_memory { side.next_multiple_of(multiple) - side } else { 0 }
        };
        let padding = [
            missing(rows, left_is_transposed),
            missing(depth, !left_is_transposed || right_is_transposed),
            // They do in the result, whatever the operands' layouts.
            missing(columns, true),
        ];
        (padding != [0; 3]).then_some(padding)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNALIGNED: MatrixProduct = MatrixProduct {
        dtype: DType::BF16,
        device: Device::Cuda(0),
        sides: [1025, 1026, 1027],
        transposed: [false; 2],
    };

    #[test]
    fn only_the_sides_that_run_along_memory_are_padded() {
        let padding = |transposed| MatrixProduct { transposed, ..UNALIGNED }.padding();
        assert_eq!(padding([false, false]), Some([0, 6, 5]));
        assert_eq!(padding([false, true]), Some([0, 6, 5]));
        assert_eq!(padding([true, false]), Some([7, 0, 5]));
        assert_eq!(padding([true, true]), Some([7, 6, 5]));
        assert_eq!(MatrixProduct { sides: [1025, 1024, 1032], ..UNALIGNED }.padding(), None);
    }

    #[test]
    fn only_large_16_bit_products_on_a_gpu_are_padded() {
        let is_padded = |sides| MatrixProduct { sides, ..UNALIGNED }.padding().is_some();
        assert!(is_padded([128, 4096, 50257]) && !is_padded([127, 4096, 50257]));
        assert!(is_padded([1024, 1024, 1025]) && !is_padded([1024, 1024, 1023]));
        assert!(MatrixProduct { dtype: DType::F16, ..UNALIGNED }.padding().is_some());
        assert_eq!(MatrixProduct { dtype: DType::F32, ..UNALIGNED }.padding(), None);
        assert_eq!(MatrixProduct { device: Device::Cpu, ..UNALIGNED }.padding(), None);
    }
}
