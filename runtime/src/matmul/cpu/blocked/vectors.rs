//! The instructions that a blocked product needs, at each width.

use std::arch::x86_64::*;

/// The elements of a cache line.
pub(super) const LINE: usize = 16;

/// Its functions need a CPU that has the type, and addresses that are valid for all the lanes.
pub(super) trait Vector: Copy {
    const LANES: usize;
    /// The columns whose sums, for a microkernel's rows, take three quarters of the registers.
    const PANEL_WIDTH: usize;
    /// The terms in one trip of a microkernel's loop. With about a hundred multiplications in one, Intel's cores slow down.
    const UNROLLED_TERMS: usize;
    /// Whether each element of the left factor meets so many columns at once that its rows need no packing.
    const READS_ROWS_IN_PLACE: bool = Self::PANEL_WIDTH > LINE;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Writes the transpose of a square of vectors that are `from_pitch` apart. `to` gives the place of each new one.
    unsafe fn transpose(from: *const f32, from_pitch: isize, to: impl Fn(usize) -> *mut f32);
}

macro_rules! vector {
    (
        $type:ty { lanes: $lanes:literal, panel: $panel:literal, unrolled: $unrolled:literal },
        $splat:ident, $load:ident, $store:ident, $add:ident, $mul_add:ident, $transpose:ident
    ) => {
        #[expect(unsafe_op_in_unsafe_fn, reason = "each is one instruction, under the trait's conditions")]
        impl Vector for $type {
            const LANES: usize = $lanes;
            const PANEL_WIDTH: usize = $panel;
            const UNROLLED_TERMS: usize = $unrolled;
            #[inline(always)]
            unsafe fn splat(value: f32) -> Self {
                $splat(value)
            }
            #[inline(always)]
            unsafe fn load(from: *const f32) -> Self {
                $load(from)
            }
            #[inline(always)]
            unsafe fn store(self, to: *mut f32) {
                $store(to, self)
            }
            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                $add(self, other)
            }
            #[inline(always)]
            unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
                $mul_add(self, factor, addend)
            }
            #[inline(always)]
            unsafe fn transpose(from: *const f32, from_pitch: isize, to: impl Fn(usize) -> *mut f32) {
                $transpose(from, from_pitch, to)
            }
        }
    };
}

vector! {
    __m256 { lanes: 8, panel: 16, unrolled: 4 },
    _mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_add_ps, _mm256_fmadd_ps, transpose_8
}
vector! {
    __m512 { lanes: 16, panel: 64, unrolled: 1 },
    _mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_add_ps, _mm512_fmadd_ps, transpose_16
}

#[inline(always)]
unsafe fn transpose_16(from: *const f32, from_pitch: isize, to: impl Fn(usize) -> *mut f32) {
    // SAFETY: the caller vouches for both squares, and for AVX-512.
    unsafe {
        let front = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let halves = [front, _mm512_add_epi32(front, _mm512_set1_epi32(8))];
        let mut lines = [_mm512_setzero_ps(); 16];
        for (at, line) in (0..).zip(&mut lines) {
            *line = _mm512_loadu_ps(from.offset(at * from_pitch));
        }
        // Each riffle moves one bit of an element's line into its lane.
        for _ in 0..4 {
            let before = lines;
            for (at, line) in lines.iter_mut().enumerate() {
                *line = _mm512_permutex2var_ps(before[at / 2], halves[at % 2], before[at / 2 + 8]);
            }
        }
        for (at, line) in lines.into_iter().enumerate() {
            line.store(to(at));
        }
    }
}

#[inline(always)]
unsafe fn transpose_8(from: *const f32, from_pitch: isize, to: impl Fn(usize) -> *mut f32) {
    for half in [0, 4] {
        // SAFETY: the caller vouches for both squares, and for AVX.
        unsafe {
            let mut lines = [_mm256_setzero_ps(); 4];
            for (at, line) in (0..).zip(&mut lines) {
                let low = from.offset(at * from_pitch).add(half);
                *line = _mm256_loadu2_m128(low.offset(4 * from_pitch), low);
            }
            let [a, b, c, d] = lines;
            let pairs = [
                [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)],
                [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)],
            ];
            for (at, [front, back]) in [half, half + 2].into_iter().zip(pairs) {
                _mm256_shuffle_ps::<0x44>(front, back).store(to(at));
                _mm256_shuffle_ps::<0xee>(front, back).store(to(at + 1));
            }
        }
    }
}

/// Asks for a line in the first-level cache, or else in the second. No address can fault.
#[inline(always)]
pub(super) fn prefetch<const IS_URGENT: bool>(address: *const f32) {
    // SAFETY: every x86-64 has the instruction.
    unsafe {
        if IS_URGENT {
            _mm_prefetch::<_MM_HINT_T0>(address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(address.cast())
        }
    }
}

/// `pointer`, of which the compiler then knows nothing. A loop that steps it stays as short as it is written.
#[inline(always)]
pub(super) fn opaque(pointer: *const f32) -> *const f32 {
    let mut address = pointer.addr();
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags)) };
    pointer.with_addr(address)
}
