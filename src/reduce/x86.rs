//! AVX2 and AVX-512.
//!
//! The conversions have no `target_feature` of their own, which would rule out `inline(always)`: they take it from the
//! `fold` that they are inlined into. Each hands arrays too short for its vectors down to the next narrower set.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::instructions::{Instructions, Portable};
use super::number::{Float, each_lane};
use super::rules::Rule;
use super::{Term, builtin};

/// AVX2 with F16C: Haswell, Zen and later.
pub(super) struct Avx2;

impl Avx2 {
    #[inline]
    pub fn is_available() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
    }
}

impl Instructions for Avx2 {
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn fold<R: Rule, const LANES: usize>(destination: *mut u8, terms: &[Term], count: usize, ranks: usize) {
        // SAFETY: the caller's promises are the callee's needs.
        unsafe { builtin::fold::<Self, R, LANES>(destination, terms, count, ranks) }
    }

    #[inline(always)]
    unsafe fn widen_f16<const LANES: usize>(narrow: [f16; LANES]) -> [f32; LANES] {
        let mut wide = [0.0; LANES];
        // SAFETY: the processor has F16C, and each array is a whole number of the vectors that it is cut into.
        unsafe {
            if LANES.is_multiple_of(8) {
                each_lane!(index in LANES / 8 => put(&mut wide, index, _mm256_cvtph_ps(get(&narrow, index))));
            } else {
                each_lane!(lane in LANES => {
                    wide[lane] = _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(narrow[lane].to_bits().into())));
                });
            }
        }
        wide
    }

    #[inline(always)]
    unsafe fn narrow_f16<const LANES: usize>(wide: [f32; LANES]) -> [f16; LANES] {
        let mut narrow = [f16::ZERO; LANES];
        // SAFETY: the processor has F16C, and each array is a whole number of the vectors that it is cut into.
        unsafe {
            if LANES.is_multiple_of(8) {
                each_lane!(index in LANES / 8 => {
                    let vector = canonical_256(get(&wide, index));
                    put(&mut narrow, index, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector));
                });
            } else {
                each_lane!(lane in LANES => {
                    let vector = _mm_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm_set_ss(wide[lane].canonical()));
                    narrow[lane] = f16::from_bits(_mm_cvtsi128_si32(vector) as u16);
                });
            }
        }
        narrow
    }

    /// Splits each vector into its even and its odd elements, which takes no shuffle.
    #[inline(always)]
    unsafe fn widen_bf16<const LANES: usize>(narrow: [bf16; LANES]) -> [f32; LANES] {
        // SAFETY: the processor has AVX2, and each array is a whole number of the vectors that it is cut into.
        unsafe {
            if !LANES.is_multiple_of(16) {
                return Portable::widen_bf16(narrow);
            }
            let mut wide = [0.0; LANES];
            each_lane!(index in LANES / 16 => {
                let pairs = get(&narrow, index);
                put(&mut wide, 2 * index, _mm256_slli_epi32::<16>(pairs));
                put(&mut wide, 2 * index + 1, _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff)));
            });
            wide
        }
    }

    /// Gathers the halves to keep into one vector and those to drop into another, and so rounds sixteen at a time.
    #[inline(always)]
    unsafe fn narrow_bf16<const LANES: usize>(wide: [f32; LANES]) -> [bf16; LANES] {
        // SAFETY: the processor has AVX2, and each array is a whole number of the vectors that it is cut into.
        unsafe {
            if !LANES.is_multiple_of(16) {
                return Portable::narrow_bf16(wide);
            }
            let mut narrow = [bf16::ZERO; LANES];
            each_lane!(index in LANES / 16 => {
                let even = _mm256_castps_si256(canonical_256(get(&wide, 2 * index)));
                let odd = _mm256_castps_si256(canonical_256(get(&wide, 2 * index + 1)));
                let kept = _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(even), odd);
                let dropped = _mm256_blend_epi16::<0xaa>(even, _mm256_slli_epi32::<16>(odd));
                // With the unit's own bit joined to what is dropped, an odd tie is above half way.
                let dropped = _mm256_or_si256(dropped, _mm256_and_si256(kept, _mm256_set1_epi16(1)));
                let above_half = _mm256_xor_si256(dropped, _mm256_set1_epi16(i16::MIN));
                let carries = _mm256_cmpgt_epi16(above_half, _mm256_setzero_si256());
                put(&mut narrow, index, _mm256_sub_epi16(kept, carries));
            });
            narrow
        }
    }
}

/// AVX-512 as of Skylake and Zen 4.
pub(super) struct Avx512;

impl Avx512 {
    #[inline]
    pub fn is_available() -> bool {
        is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    }
}

impl Instructions for Avx512 {
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn fold<R: Rule, const LANES: usize>(destination: *mut u8, terms: &[Term], count: usize, ranks: usize) {
        // SAFETY: the caller's promises are the callee's needs.
        unsafe { builtin::fold::<Self, R, LANES>(destination, terms, count, ranks) }
    }

    #[inline(always)]
    unsafe fn widen_f16<const LANES: usize>(narrow: [f16; LANES]) -> [f32; LANES] {
        // SAFETY: AVX-512 implies AVX2 and F16C, and each array is a whole number of the vectors that it is cut into.
        unsafe {
            if !LANES.is_multiple_of(16) {
                return Avx2::widen_f16(narrow);
            }
            let mut wide = [0.0; LANES];
            each_lane!(index in LANES / 16 => put(&mut wide, index, _mm512_cvtph_ps(get(&narrow, index))));
            wide
        }
    }

    #[inline(always)]
    unsafe fn narrow_f16<const LANES: usize>(wide: [f32; LANES]) -> [f16; LANES] {
        // SAFETY: AVX-512 implies AVX2 and F16C, and each array is a whole number of the vectors that it is cut into.
        unsafe {
            if !LANES.is_multiple_of(16) {
                return Avx2::narrow_f16(wide);
            }
            let mut narrow = [f16::ZERO; LANES];
            each_lane!(index in LANES / 16 => {
                let vector = canonical_512(get(&wide, index));
                put(&mut narrow, index, _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector));
            });
            narrow
        }
    }

    #[inline(always)]
    unsafe fn widen_bf16<const LANES: usize>(narrow: [bf16; LANES]) -> [f32; LANES] {
        // SAFETY: AVX-512 implies AVX2, and each array is a whole number of the vectors that it is cut into.
        unsafe {
            if !LANES.is_multiple_of(32) {
                return Avx2::widen_bf16(narrow);
            }
            let mut wide = [0.0; LANES];
            each_lane!(index in LANES / 32 => {
                let pairs = get(&narrow, index);
                put(&mut wide, 2 * index, _mm512_slli_epi32::<16>(pairs));
                put(&mut wide, 2 * index + 1, _mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff)));
            });
            wide
        }
    }

    /// As for AVX2. The instruction made for this, `vcvtne2ps2bf16`, flushes subnormal numbers to zero.
    #[inline(always)]
    unsafe fn narrow_bf16<const LANES: usize>(wide: [f32; LANES]) -> [bf16; LANES] {
        // SAFETY: AVX-512 implies AVX2, and each array is a whole number of the vectors that it is cut into.
        unsafe {
            if !LANES.is_multiple_of(32) {
                return Avx2::narrow_bf16(wide);
            }
            let mut narrow = [bf16::ZERO; LANES];
            each_lane!(index in LANES / 32 => {
                let even = _mm512_castps_si512(canonical_512(get(&wide, 2 * index)));
                let odd = _mm512_castps_si512(canonical_512(get(&wide, 2 * index + 1)));
                let kept = _mm512_mask_blend_epi16(0xaaaa_aaaa, _mm512_srli_epi32::<16>(even), odd);
                let dropped = _mm512_mask_blend_epi16(0xaaaa_aaaa, even, _mm512_slli_epi32::<16>(odd));
                let one = _mm512_set1_epi16(1);
                let dropped = _mm512_or_si512(dropped, _mm512_and_si512(kept, one));
                let carries = _mm512_cmpgt_epu16_mask(dropped, _mm512_set1_epi16(i16::MIN));
                put(&mut narrow, index, _mm512_mask_add_epi16(kept, carries, kept, one));
            });
            narrow
        }
    }
}

#[inline(always)]
unsafe fn canonical_256(vector: __m256) -> __m256 {
    // SAFETY: the caller has AVX2.
    unsafe { _mm256_blendv_ps(vector, _mm256_set1_ps(f32::QUIET_NAN), _mm256_cmp_ps::<_CMP_UNORD_Q>(vector, vector)) }
}

#[inline(always)]
unsafe fn canonical_512(vector: __m512) -> __m512 {
    // SAFETY: the caller has AVX-512.
    unsafe {
        _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_UNORD_Q>(vector, vector), vector, _mm512_set1_ps(f32::QUIET_NAN))
    }
}

/// Vector number `index` of `lanes`, which must hold it.
#[inline(always)]
unsafe fn get<Vector, T>(lanes: &[T], index: usize) -> Vector {
    // SAFETY: the caller keeps within the array, and any bits make a vector.
    unsafe { lanes.as_ptr().cast::<Vector>().add(index).read_unaligned() }
}

/// Sets vector number `index` of `lanes`, which must hold it.
#[inline(always)]
unsafe fn put<Vector, T>(lanes: &mut [T], index: usize, vector: Vector) {
    // SAFETY: the caller keeps within the array, and any bits make a number.
    unsafe { lanes.as_mut_ptr().cast::<Vector>().add(index).write_unaligned(vector) }
}
