//! What differs between processors, and which one this is.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::builtin::{self, Fold};
use super::number::{Float, each_lane};
use super::rules::Rule;
#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Avx512};
use super::{Op, Term};
use crate::DType;

/// An instruction set that kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

impl InstructionSet {
    /// Fastest first.
    pub const ALL: &'static [Self] = &[
        #[cfg(target_arch = "x86_64")]
        Self::Avx512,
        #[cfg(target_arch = "x86_64")]
        Self::Avx2,
        Self::Portable,
    ];

    #[inline]
    pub fn best() -> Self {
        Self::ALL.iter().copied().find(|set| set.is_available()).unwrap_or(Self::Portable)
    }

    #[inline]
    pub fn is_available(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Avx512::is_available(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Avx2::is_available(),
            Self::Portable => true,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => "avx2",
            Self::Portable => "portable",
        }
    }

    /// The kernel of `op` on `dtype`, if there is such a thing. It may only be run where this set is available.
    pub fn find(self, dtype: DType, op: Op) -> Option<Fold> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => builtin::find::<Avx512>(dtype, op),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => builtin::find::<Avx2>(dtype, op),
            Self::Portable => builtin::find::<Portable>(dtype, op),
        }
    }
}

/// The code of one instruction set: an entry point compiled with it, and the conversions that a compiler does not
/// vectorise well unaided.
///
/// Every method needs a processor that has the set. Widening may shuffle lanes, if narrowing puts them back.
/// Narrowing rounds to nearest even, and turns every NaN into the canonical one.
pub(super) trait Instructions: Sized {
    /// [`builtin::fold`], which is inlined here along with all that it calls.
    unsafe fn fold<R: Rule, const LANES: usize>(destination: *mut u8, terms: &[Term], count: usize, ranks: usize);

    unsafe fn widen_f16<const LANES: usize>(narrow: [f16; LANES]) -> [f32; LANES];
    unsafe fn narrow_f16<const LANES: usize>(wide: [f32; LANES]) -> [f16; LANES];
    unsafe fn widen_bf16<const LANES: usize>(narrow: [bf16; LANES]) -> [f32; LANES];
    unsafe fn narrow_bf16<const LANES: usize>(wide: [f32; LANES]) -> [bf16; LANES];
}

/// Whatever the build's target always has: SSE2 on x86-64, NEON on AArch64.
pub(super) struct Portable;

impl Instructions for Portable {
    unsafe fn fold<R: Rule, const LANES: usize>(destination: *mut u8, terms: &[Term], count: usize, ranks: usize) {
        // SAFETY: the caller's promises are the callee's needs.
        unsafe { builtin::fold::<Self, R, LANES>(destination, terms, count, ranks) }
    }

    #[inline(always)]
    unsafe fn widen_f16<const LANES: usize>(narrow: [f16; LANES]) -> [f32; LANES] {
        let mut wide = [0.0; LANES];
        narrow.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    unsafe fn narrow_f16<const LANES: usize>(mut wide: [f32; LANES]) -> [f16; LANES] {
        each_lane!(lane in LANES => wide[lane] = wide[lane].canonical());
        let mut narrow = [f16::ZERO; LANES];
        narrow.convert_from_f32_slice(&wide);
        narrow
    }

    #[inline(always)]
    unsafe fn widen_bf16<const LANES: usize>(narrow: [bf16; LANES]) -> [f32; LANES] {
        let mut wide = [0.0; LANES];
        each_lane!(lane in LANES => wide[lane] = f32::from_bits(u32::from(narrow[lane].to_bits()) << 16));
        wide
    }

    #[inline(always)]
    unsafe fn narrow_bf16<const LANES: usize>(wide: [f32; LANES]) -> [bf16; LANES] {
        let mut narrow = [bf16::ZERO; LANES];
        each_lane!(lane in LANES => {
            // Just under half a unit carries whatever is above half way; the unit's own bit makes odd ties carry too.
            let bits = wide[lane].canonical().to_bits();
            narrow[lane] = bf16::from_bits(((bits + 0x7fff + ((bits >> 16) & 1)) >> 16) as u16);
        });
        narrow
    }
}
