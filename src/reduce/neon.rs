//! NEON, which every AArch64 processor has. A [`Vector`] is a pair of registers, since one register of 16-bit floats
//! widens to two.

use std::arch::aarch64::*;
use std::arch::asm;
use std::convert::identity;

use half::{bf16, f16};

use super::interface::{Body, Instructions};
use super::term::Term;
use super::vector::{Float, Holds, Vector, pair_arithmetic};

pub(super) struct Neon;

impl Instructions for Neon {
    type Singles = [float32x4_t; 2];
    type Doubles = [float64x2_t; 2];

    fn is_available() -> bool {
        cfg!(target_feature = "neon")
    }

    unsafe fn enter<B: Body>(destination: *mut u8, terms: &[Term], count: usize, ranks: usize) {
        // SAFETY: the contract is the same.
        unsafe { B::fold(destination, terms, count, ranks) }
    }
}

/// Implements [`Vector`] for a pair of registers. A comparison gives a mask, which `words` views as 32-bit words, and
/// by which `select` takes its first register rather than its second.
macro_rules! vector {
    (
        $register:ty: $float:ty, $splat:ident, $add:ident, $multiply:ident, $divide:ident, $min:ident, $max:ident,
        $equal:ident, within: $within:ident, words: $words:ident, select: $select:ident
    ) => {
        impl Vector for [$register; 2] {
            pair_arithmetic!($float, $splat, $add, $multiply, $divide);

            /// Unlike x86's, `fmin` and `fmax` already let NaN win and tell the zeros apart.
            #[inline(always)]
            unsafe fn least(self, other: Self) -> Self {
                // SAFETY: the caller vouches for the processor.
                unsafe { both!(half => $min(self[half], other[half])) }
            }

            #[inline(always)]
            unsafe fn greatest(self, other: Self) -> Self {
                // SAFETY: the caller vouches for the processor.
                unsafe { both!(half => $max(self[half], other[half])) }
            }

            #[inline(always)]
            unsafe fn all_within(self, limit: $float) -> bool {
                // SAFETY: the caller vouches for the processor.
                unsafe {
                    let masks = both!(half => $words($within(self[half], $splat(limit))));
                    vminvq_u32(vandq_u32(masks[0], masks[1])) != 0
                }
            }

            #[inline(always)]
            unsafe fn select_within(self, limit: $float, within: Self, beyond: Self) -> Self {
                // SAFETY: the caller vouches for the processor.
                unsafe { both!(half => $select($within(self[half], $splat(limit)), within[half], beyond[half])) }
            }

            #[inline(always)]
            unsafe fn canonical(self) -> Self {
                // SAFETY: the caller vouches for the processor.
                unsafe {
                    both!(half => $select($equal(self[half], self[half]), self[half], $splat(<$float>::QUIET_NAN)))
                }
            }
        }
    };
}

vector! {
    float32x4_t: f32, vdupq_n_f32, vaddq_f32, vmulq_f32, vdivq_f32, vminq_f32, vmaxq_f32, vceqq_f32,
    within: vcaleq_f32, words: identity, select: vbslq_f32
}
vector! {
    float64x2_t: f64, vdupq_n_f64, vaddq_f64, vmulq_f64, vdivq_f64, vminq_f64, vmaxq_f64, vceqq_f64,
    within: vcaleq_f64, words: vreinterpretq_u32_u64, select: vbslq_f64
}

/// In assembly, because the oldest Rust that is supported has no stable intrinsics for these conversions.
impl Holds<f16> for [float32x4_t; 2] {
    #[inline(always)]
    unsafe fn load(source: *const f16) -> Self {
        let (low, high);
        // SAFETY: the caller vouches for eight elements and the processor, and the instructions touch only registers.
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {narrow:v}.4h",
                "fcvtl2 {high:v}.4s, {narrow:v}.8h",
                narrow = in(vreg) source.cast::<uint16x8_t>().read_unaligned(),
                low = out(vreg) low,
                high = lateout(vreg) high,
                options(pure, nomem, nostack),
            );
        }
        [low, high]
    }

    #[inline(always)]
    unsafe fn store(self, destination: *mut f16) {
        let narrow: uint16x8_t;
        // SAFETY: as for `load`.
        unsafe {
            let [low, high] = self.canonical();
            asm!(
                "fcvtn {narrow:v}.4h, {low:v}.4s",
                "fcvtn2 {narrow:v}.8h, {high:v}.4s",
                low = in(vreg) low,
                high = in(vreg) high,
                narrow = out(vreg) narrow,
                options(pure, nomem, nostack),
            );
            destination.cast::<uint16x8_t>().write_unaligned(narrow);
        }
    }
}

/// With integer instructions, since `bfcvtn` is missing from processors as recent as Graviton 2 and Ampere Altra.
impl Holds<bf16> for [float32x4_t; 2] {
    #[inline(always)]
    unsafe fn load(source: *const bf16) -> Self {
        // SAFETY: the caller vouches for eight elements and the processor.
        unsafe {
            let narrow = source.cast::<uint16x8_t>().read_unaligned();
            let wide = [vshll_n_u16::<16>(vget_low_u16(narrow)), vshll_high_n_u16::<16>(narrow)];
            both!(half => vreinterpretq_f32_u32(wide[half]))
        }
    }

    #[inline(always)]
    unsafe fn store(self, destination: *mut bf16) {
        // SAFETY: the caller vouches for eight elements and the processor.
        unsafe {
            let wide = self.canonical();
            let bits = both!(half => vreinterpretq_u32_f32(wide[half]));
            // Just under half a unit carries whatever is above half way, and the unit's own bit makes odd ties carry.
            let bias =
                both!(half => vsraq_n_u32::<16>(vdupq_n_u32(0x7fff), vandq_u32(bits[half], vdupq_n_u32(1 << 16))));
            let narrow = vaddhn_high_u32(vaddhn_u32(bits[0], bias[0]), bits[1], bias[1]);
            destination.cast::<uint16x8_t>().write_unaligned(narrow);
        }
    }
}
