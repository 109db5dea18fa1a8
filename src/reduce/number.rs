//! The arithmetic of each type of number.

use std::ops::{Add, Div, Mul, Neg};

use half::{bf16, f16};

use super::instructions::Instructions;

/// `for lane in 0..count`, but several times faster in a build that is not optimised, where a range is a chain of calls.
macro_rules! each_lane {
    ($lane:ident in $count:expr => $body:expr) => {{
        let mut $lane = 0;
        while $lane < $count {
            $body;
            $lane += 1;
        }
    }};
}
pub(super) use each_lane;

/// A number as buffers hold it. The conversions need a processor that has `I`.
pub(super) trait Element: Copy {
    /// What it is combined in.
    type Wide: Arithmetic;
    /// The greatest finite value.
    const LIMIT: Self::Wide;

    unsafe fn widen<I: Instructions, const LANES: usize>(lanes: [Self; LANES]) -> [Self::Wide; LANES];
    /// Also makes every NaN canonical. Which NaN an operation yields depends on the processor and on the order in which
    /// the compiler happened to put its operands.
    unsafe fn narrow<I: Instructions, const LANES: usize>(lanes: [Self::Wide; LANES]) -> [Self; LANES];
}

/// A number as registers hold it. Nothing here branches or panics, so that it all vectorises.
pub(super) trait Arithmetic: Copy {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
}

/// `f32` or `f64`.
pub(super) trait Float:
    Arithmetic + PartialOrd + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self> + Neg<Output = Self>
{
    /// The canonical NaN, spelt out because the standard library does not promise the bits of its own.
    const QUIET_NAN: Self;
    const INFINITY: Self;

    fn from_count(count: usize) -> Self;
    /// For exponents of normal numbers.
    fn two_to_the(exponent: i32) -> Self;
    fn magnitude(self) -> Self;
    fn canonical(self) -> Self;
}

pub(super) trait Integer: Copy {
    /// Truncates. The divisor need not fit the type, but is at least 1.
    fn divided_by(self, ranks: usize) -> Self;
}

macro_rules! integers {
    ($($integer:ty as $widest:ty),*) => {$(
        impl Element for $integer {
            type Wide = Self;
            const LIMIT: Self = Self::MAX;

            #[inline(always)]
            unsafe fn widen<I: Instructions, const LANES: usize>(lanes: [Self; LANES]) -> [Self; LANES] {
                lanes
            }

            #[inline(always)]
            unsafe fn narrow<I: Instructions, const LANES: usize>(lanes: [Self; LANES]) -> [Self; LANES] {
                lanes
            }
        }

        impl Arithmetic for $integer {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                if other < self { other } else { self }
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                if other > self { other } else { self }
            }
        }

        impl Integer for $integer {
            #[inline(always)]
            fn divided_by(self, ranks: usize) -> Self {
                (self as $widest / ranks as $widest) as Self
            }
        }
    )*};
}
integers!(i8 as i64, i16 as i64, i32 as i64, i64 as i64, u8 as u64, u16 as u64, u32 as u64, u64 as u64);

macro_rules! floats {
    ($($float:ty as $bits:ty),*) => {$(
        impl Element for $float {
            type Wide = Self;
            const LIMIT: Self = Self::MAX;

            #[inline(always)]
            unsafe fn widen<I: Instructions, const LANES: usize>(lanes: [Self; LANES]) -> [Self; LANES] {
                lanes
            }

            #[inline(always)]
            unsafe fn narrow<I: Instructions, const LANES: usize>(mut lanes: [Self; LANES]) -> [Self; LANES] {
                each_lane!(lane in LANES => lanes[lane] = lanes[lane].canonical());
                lanes
            }
        }

        impl Arithmetic for $float {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self * other
            }

            /// The two choices agree unless the operands are zeros or one is NaN, and then they are the two operands:
            /// joining their bits keeps the minus sign or the NaN.
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let one_way = if self < other { self } else { other };
                let other_way = if other < self { other } else { self };
                Self::from_bits(one_way.to_bits() | other_way.to_bits())
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                -(-self).least(-other)
            }
        }

        impl Float for $float {
            const QUIET_NAN: Self = Self::from_bits(Self::INFINITY.to_bits() | 1 << (Self::MANTISSA_DIGITS - 2));
            const INFINITY: Self = Self::INFINITY;

            #[inline(always)]
            fn from_count(count: usize) -> Self {
                count as Self
            }

            #[inline(always)]
            fn two_to_the(exponent: i32) -> Self {
                Self::from_bits(((Self::MAX_EXP - 1 + exponent) as $bits) << (Self::MANTISSA_DIGITS - 1))
            }

            #[inline(always)]
            fn magnitude(self) -> Self {
                self.abs()
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                if self.is_nan() { Self::QUIET_NAN } else { self }
            }
        }
    )*};
}
floats!(f32 as u32, f64 as u64);

macro_rules! halves {
    ($($half:ty: $widen:ident, $narrow:ident);*) => {$(
        impl Element for $half {
            type Wide = f32;
            const LIMIT: f32 = Self::MAX.to_f32_const();

            #[inline(always)]
            unsafe fn widen<I: Instructions, const LANES: usize>(lanes: [Self; LANES]) -> [f32; LANES] {
                // SAFETY: the caller has `I`.
                unsafe { I::$widen(lanes) }
            }

            #[inline(always)]
            unsafe fn narrow<I: Instructions, const LANES: usize>(lanes: [f32; LANES]) -> [Self; LANES] {
                // SAFETY: the caller has `I`.
                unsafe { I::$narrow(lanes) }
            }
        }
    )*};
}
halves!(f16: widen_f16, narrow_f16; bf16: widen_bf16, narrow_bf16);
