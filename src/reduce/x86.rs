//! AVX2 and AVX-512. A [`Vector`] is a pair of registers, since one register of 16-bit floats widens to two.
//!
//! Nothing here but `enter` has a `target_feature`, which would rule out `inline(always)`.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::interface::{Body, Instructions};
use super::term::Term;
use super::vector::{Float, Holds, Vector, pair_arithmetic};

/// AVX2 with F16C: Haswell, Zen and later.
pub(super) struct Avx2;

impl Instructions for Avx2 {
    type Singles = [__m256; 2];
    type Doubles = [__m256d; 2];

    fn is_available() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
    }

    #[target_feature(enable = "avx2,f16c")]
    unsafe fn enter<B: Body>(destination: *mut u8, terms: &[Term], count: usize, ranks: usize) {
        // SAFETY: the contract is the same.
        unsafe { B::fold(destination, terms, count, ranks) }
    }
}

/// AVX-512 as of Skylake and Zen 4. It implies AVX2 and F16C.
pub(super) struct Avx512;

impl Instructions for Avx512 {
    type Singles = [__m512; 2];
    type Doubles = [__m512d; 2];

    fn is_available() -> bool {
        is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn enter<B: Body>(destination: *mut u8, terms: &[Term], count: usize, ranks: usize) {
        // SAFETY: the contract is the same.
        unsafe { B::fold(destination, terms, count, ranks) }
    }
}

/// Implements [`Vector`] for a pair of registers. A comparison gives a mask, which `bits` turns into one bit for each
/// element, and by which `blend` takes its second register rather than its first.
macro_rules! vector {
    (
        $register:ty: $float:ty, $splat:ident, $add:ident, $multiply:ident, $divide:ident, $min:ident, $or:ident,
        $and_not:ident, $compare:ident, bits: $bits:expr, blend: $blend:ident
    ) => {
        impl Vector for [$register; 2] {
            pair_arithmetic!($float, $splat, $add, $multiply, $divide);

            #[inline(always)]
            unsafe fn least(self, other: Self) -> Self {
                // SAFETY: the caller vouches for the processor.
                unsafe { both!(half => $or($min(self[half], other[half]), $min(other[half], self[half]))) }
            }

            #[inline(always)]
            unsafe fn all_within(self, limit: $float) -> bool {
                // SAFETY: the caller vouches for the processor.
                unsafe {
                    let masks = both!(half => $compare::<_CMP_NLE_UQ>($and_not($splat(-0.0), self[half]), $splat(limit)));
                    $bits(masks[0]) | $bits(masks[1]) == 0
                }
            }

            #[inline(always)]
            unsafe fn select_within(self, limit: $float, within: Self, beyond: Self) -> Self {
                // SAFETY: the caller vouches for the processor.
                unsafe {
                    let masks = both!(half => $compare::<_CMP_NLE_UQ>($and_not($splat(-0.0), self[half]), $splat(limit)));
                    both!(half => $blend(masks[half], within[half], beyond[half]))
                }
            }

            #[inline(always)]
            unsafe fn canonical(self) -> Self {
                // SAFETY: the caller vouches for the processor.
                unsafe {
                    // One comparison finds a NaN in either register, and there is seldom one.
                    if $bits($compare::<_CMP_UNORD_Q>(self[0], self[1])) == 0 {
                        return self;
                    }
                    let nan = $splat(<$float>::QUIET_NAN);
                    both!(half => $blend($compare::<_CMP_UNORD_Q>(self[half], self[half]), self[half], nan))
                }
            }
        }
    };
}

vector! {
    __m256: f32, _mm256_set1_ps, _mm256_add_ps, _mm256_mul_ps, _mm256_div_ps, _mm256_min_ps, _mm256_or_ps,
    _mm256_andnot_ps, _mm256_cmp_ps, bits: _mm256_movemask_ps, blend: blend_singles
}
vector! {
    __m256d: f64, _mm256_set1_pd, _mm256_add_pd, _mm256_mul_pd, _mm256_div_pd, _mm256_min_pd, _mm256_or_pd,
    _mm256_andnot_pd, _mm256_cmp_pd, bits: _mm256_movemask_pd, blend: blend_doubles
}
vector! {
    __m512: f32, _mm512_set1_ps, _mm512_add_ps, _mm512_mul_ps, _mm512_div_ps, _mm512_min_ps, _mm512_or_ps,
    _mm512_andnot_ps, _mm512_cmp_ps_mask, bits: u16::from, blend: _mm512_mask_blend_ps
}
vector! {
    __m512d: f64, _mm512_set1_pd, _mm512_add_pd, _mm512_mul_pd, _mm512_div_pd, _mm512_min_pd, _mm512_or_pd,
    _mm512_andnot_pd, _mm512_cmp_pd_mask, bits: u8::from, blend: _mm512_mask_blend_pd
}

/// AVX2's blend, with AVX-512's order of operands.
#[inline(always)]
unsafe fn blend_singles(mask: __m256, clear: __m256, set: __m256) -> __m256 {
    // SAFETY: the caller vouches for the processor.
    unsafe { _mm256_blendv_ps(clear, set, mask) }
}

#[inline(always)]
unsafe fn blend_doubles(mask: __m256d, clear: __m256d, set: __m256d) -> __m256d {
    // SAFETY: the caller vouches for the processor.
    unsafe { _mm256_blendv_pd(clear, set, mask) }
}

impl Holds<f16> for [__m256; 2] {
    #[inline(always)]
    unsafe fn load(source: *const f16) -> Self {
        // SAFETY: the caller vouches for sixteen elements and the processor.
        unsafe { both!(half => _mm256_cvtph_ps(source.cast::<__m128i>().add(half).read_unaligned())) }
    }

    #[inline(always)]
    unsafe fn store(self, destination: *mut f16) {
        // SAFETY: the caller vouches for sixteen elements and the processor.
        unsafe {
            let wide = self.canonical();
            let narrow = both!(half => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide[half]));
            destination.cast::<[__m128i; 2]>().write_unaligned(narrow);
        }
    }
}

impl Holds<f16> for [__m512; 2] {
    #[inline(always)]
    unsafe fn load(source: *const f16) -> Self {
        // SAFETY: the caller vouches for 32 elements and the processor.
        unsafe { both!(half => _mm512_cvtph_ps(source.cast::<__m256i>().add(half).read_unaligned())) }
    }

    #[inline(always)]
    unsafe fn store(self, destination: *mut f16) {
        // SAFETY: the caller vouches for 32 elements and the processor.
        unsafe {
            let wide = self.canonical();
            let narrow = both!(half => _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide[half]));
            destination.cast::<[__m256i; 2]>().write_unaligned(narrow);
        }
    }
}

/// The first register holds the even elements and the second the odd, which takes no shuffle.
impl Holds<bf16> for [__m256; 2] {
    #[inline(always)]
    unsafe fn load(source: *const bf16) -> Self {
        // SAFETY: the caller vouches for sixteen elements and the processor.
        unsafe {
            let pairs = source.cast::<__m256i>().read_unaligned();
            let wide = [_mm256_slli_epi32::<16>(pairs), _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff))];
            both!(half => _mm256_castsi256_ps(wide[half]))
        }
    }

    /// Gathers the bits to keep into one register and those to drop into another, and so rounds all elements at once.
    #[inline(always)]
    unsafe fn store(self, destination: *mut bf16) {
        // SAFETY: the caller vouches for sixteen elements and the processor.
        unsafe {
            let wide = self.canonical();
            let [even, odd] = both!(half => _mm256_castps_si256(wide[half]));
            let kept = _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(even), odd);
            let dropped = _mm256_blend_epi16::<0xaa>(even, _mm256_slli_epi32::<16>(odd));
            // The top dropped bit is the carry, once a tie has been pushed below half way where `kept` is even.
            let dropped = _mm256_subs_epu16(dropped, _mm256_andnot_si256(kept, _mm256_set1_epi16(1)));
            destination.cast::<__m256i>().write_unaligned(_mm256_add_epi16(kept, _mm256_srli_epi16::<15>(dropped)));
        }
    }
}

/// As for AVX2. The instruction made for this, `vcvtne2ps2bf16`, flushes subnormal numbers to zero.
impl Holds<bf16> for [__m512; 2] {
    #[inline(always)]
    unsafe fn load(source: *const bf16) -> Self {
        // SAFETY: the caller vouches for 32 elements and the processor.
        unsafe {
            let pairs = source.cast::<__m512i>().read_unaligned();
            let wide = [_mm512_slli_epi32::<16>(pairs), _mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff))];
            both!(half => _mm512_castsi512_ps(wide[half]))
        }
    }

    #[inline(always)]
    unsafe fn store(self, destination: *mut bf16) {
        // SAFETY: the caller vouches for 32 elements and the processor.
        unsafe {
            let wide = self.canonical();
            let [even, odd] = both!(half => _mm512_castps_si512(wide[half]));
            let kept = _mm512_mask_blend_epi16(0xaaaa_aaaa, _mm512_srli_epi32::<16>(even), odd);
            let dropped = _mm512_mask_blend_epi16(0xaaaa_aaaa, even, _mm512_slli_epi32::<16>(odd));
            let dropped = _mm512_subs_epu16(dropped, _mm512_andnot_si512(kept, _mm512_set1_epi16(1)));
            destination.cast::<__m512i>().write_unaligned(_mm512_add_epi16(kept, _mm512_srli_epi16::<15>(dropped)));
        }
    }
}
