//! Floats in registers, and their portable form: a plain array.

use std::ops::{Add, Div, Mul, Neg};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Several floats side by side. Every method needs a processor that has the type's instructions.
pub(super) trait Vector: Copy {
    type Float: Float;
    const COUNT: usize;

    unsafe fn splat(value: Self::Float) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn multiply(self, other: Self) -> Self;
    unsafe fn divide(self, other: Self) -> Self;

    /// NaN wins, and −0 is less than +0.
    ///
    /// Where no instruction does that, it joins the bits of `a < b ? a : b` and `b < a ? b : a`. They agree unless the
    /// operands are zeros or one is NaN, and then they are the two operands, whose union keeps the minus sign or the NaN.
    unsafe fn least(self, other: Self) -> Self;

    #[inline(always)]
    unsafe fn greatest(self, other: Self) -> Self {
        // SAFETY: the caller vouches for the processor.
        unsafe {
            let minus_one = Self::splat(-Self::Float::from_count(1));
            self.multiply(minus_one).least(other.multiply(minus_one)).multiply(minus_one)
        }
    }

    /// Whether every element is between `-limit` and `limit`. NaN is not.
    unsafe fn all_within(self, limit: Self::Float) -> bool;
    /// `within` in the elements that are between `-limit` and `limit`, and `beyond` in the others.
    unsafe fn select_within(self, limit: Self::Float, within: Self, beyond: Self) -> Self;

    /// Gives every NaN the same bits. Which NaN an operation yields depends on the processor, and on the order in which
    /// the compiler happened to put its operands.
    unsafe fn canonical(self) -> Self;
}

/// The part of a [`Vector`] for a pair of registers that is alike in every instruction set, given its intrinsics.
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
macro_rules! pair_arithmetic {
    ($float:ty, $splat:ident, $add:ident, $multiply:ident, $divide:ident) => {
        type Float = $float;
        const COUNT: usize = size_of::<Self>() / size_of::<$float>();

        #[inline(always)]
        unsafe fn splat(value: $float) -> Self {
            // SAFETY: the caller vouches for the processor.
            unsafe { [$splat(value); 2] }
        }

        #[inline(always)]
        unsafe fn add(self, other: Self) -> Self {
            // SAFETY: the caller vouches for the processor.
            unsafe { both!(half => $add(self[half], other[half])) }
        }

        #[inline(always)]
        unsafe fn multiply(self, other: Self) -> Self {
            // SAFETY: the caller vouches for the processor.
            unsafe { both!(half => $multiply(self[half], other[half])) }
        }

        #[inline(always)]
        unsafe fn divide(self, other: Self) -> Self {
            // SAFETY: the caller vouches for the processor.
            unsafe { both!(half => $divide(self[half], other[half])) }
        }
    };
}
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
pub(super) use pair_arithmetic;

/// A vector that can be moved from and to `COUNT` elements `E`, which need not be aligned.
pub(super) trait Holds<E: Element>: Vector<Float = E::Float> {
    /// May shuffle the elements, if `store` puts them back.
    unsafe fn load(source: *const E) -> Self;
    /// Rounds to nearest even, and makes NaN canonical.
    unsafe fn store(self, destination: *mut E);
}

/// A float as buffers hold it.
pub(super) trait Element: Copy {
    /// What it is combined in.
    type Float: Float;
    /// The greatest finite value.
    const LIMIT: Self::Float;
}

impl Element for f16 {
    type Float = f32;
    const LIMIT: f32 = Self::MAX.to_f32_const();
}

impl Element for bf16 {
    type Float = f32;
    const LIMIT: f32 = Self::MAX.to_f32_const();
}

impl<F: Float> Element for F {
    type Float = F;
    const LIMIT: F = F::MAX;
}

/// `f32` or `f64`.
pub(super) trait Float:
    Copy + PartialOrd + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self> + Neg<Output = Self>
{
    const MAX: Self;
    /// The canonical NaN, spelt out because the standard library does not promise the bits of its own.
    const QUIET_NAN: Self;

    fn from_count(count: usize) -> Self;
    /// For exponents of normal numbers.
    fn two_to_the(exponent: i32) -> Self;
    fn abs(self) -> Self;
    fn is_nan(self) -> bool;
    fn join_bits(self, other: Self) -> Self;
}

macro_rules! floats {
    ($($float:ty as $bits:ty),*) => {$(
        impl Float for $float {
            const MAX: Self = <$float>::MAX;
            const QUIET_NAN: Self = Self::from_bits(Self::INFINITY.to_bits() | 1 << (Self::MANTISSA_DIGITS - 2));

            #[inline(always)]
            fn from_count(count: usize) -> Self {
                count as Self
            }

            #[inline(always)]
            fn two_to_the(exponent: i32) -> Self {
                Self::from_bits(((Self::MAX_EXP - 1 + exponent) as $bits) << (Self::MANTISSA_DIGITS - 1))
            }

            #[inline(always)]
            fn abs(self) -> Self {
                <$float>::abs(self)
            }

            #[inline(always)]
            fn is_nan(self) -> bool {
                <$float>::is_nan(self)
            }

            #[inline(always)]
            fn join_bits(self, other: Self) -> Self {
                Self::from_bits(self.to_bits() | other.to_bits())
            }
        }
    )*};
}
floats!(f32 as u32, f64 as u64);

impl<F: Float, const COUNT: usize> Vector for [F; COUNT] {
    type Float = F;
    const COUNT: usize = COUNT;

    #[inline(always)]
    unsafe fn splat(value: F) -> Self {
        [value; COUNT]
    }

    #[inline(always)]
    unsafe fn add(mut self, other: Self) -> Self {
        each!(element in COUNT => self[element] = self[element] + other[element]);
        self
    }

    #[inline(always)]
    unsafe fn multiply(mut self, other: Self) -> Self {
        each!(element in COUNT => self[element] = self[element] * other[element]);
        self
    }

    #[inline(always)]
    unsafe fn divide(mut self, other: Self) -> Self {
        each!(element in COUNT => self[element] = self[element] / other[element]);
        self
    }

    #[inline(always)]
    unsafe fn least(mut self, other: Self) -> Self {
        let lesser = |left, right| if left < right { left } else { right };
        each!(element in COUNT => self[element] = F::join_bits(lesser(self[element], other[element]), lesser(other[element], self[element])));
        self
    }

    #[inline(always)]
    unsafe fn all_within(self, limit: F) -> bool {
        let mut all = true;
        each!(element in COUNT => all &= self[element].abs() <= limit);
        all
    }

    #[inline(always)]
    unsafe fn select_within(mut self, limit: F, within: Self, beyond: Self) -> Self {
        each!(element in COUNT => self[element] = if self[element].abs() <= limit { within[element] } else { beyond[element] });
        self
    }

    #[inline(always)]
    unsafe fn canonical(mut self) -> Self {
        each!(element in COUNT => self[element] = if self[element].is_nan() { F::QUIET_NAN } else { self[element] });
        self
    }
}

/// `f32` and `f64` need no conversion.
impl<F: Float, L: Vector<Float = F>> Holds<F> for L {
    #[inline(always)]
    unsafe fn load(source: *const F) -> Self {
        // SAFETY: the caller vouches for `COUNT` floats, and a vector is nothing else.
        unsafe { source.cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, destination: *mut F) {
        // SAFETY: as for `load`, and the caller vouches for the processor.
        unsafe { destination.cast::<Self>().write_unaligned(self.canonical()) }
    }
}

impl<const COUNT: usize> Holds<f16> for [f32; COUNT] {
    #[inline(always)]
    unsafe fn load(source: *const f16) -> Self {
        // SAFETY: the caller vouches for `COUNT` elements.
        let narrow = unsafe { source.cast::<[f16; COUNT]>().read_unaligned() };
        let mut wide = [0.0; COUNT];
        match COUNT {
            1 => wide[0] = widen(narrow[0]),
            _ => narrow.convert_to_f32_slice(&mut wide),
        }
        wide
    }

    #[inline(always)]
    unsafe fn store(self, destination: *mut f16) {
        // SAFETY: arrays need no special instructions.
        let wide = unsafe { self.canonical() };
        let mut narrow = [f16::ZERO; COUNT];
        match COUNT {
            1 => narrow[0] = round(wide[0]),
            _ => narrow.convert_from_f32_slice(&wide),
        }
        // SAFETY: the caller vouches for `COUNT` elements.
        unsafe { destination.cast::<[f16; COUNT]>().write_unaligned(narrow) }
    }
}

/// Out of line, like [`round`]: `half` brings along a test of the processor and a fallback, too long to repeat.
#[inline(never)]
fn widen(value: f16) -> f32 {
    value.to_f32()
}

#[inline(never)]
fn round(value: f32) -> f16 {
    f16::from_f32(value)
}

/// `half` has these conversions too, but with branches that keep them from being vectorised.
impl<const COUNT: usize> Holds<bf16> for [f32; COUNT] {
    #[inline(always)]
    unsafe fn load(source: *const bf16) -> Self {
        // SAFETY: the caller vouches for `COUNT` elements.
        let narrow = unsafe { source.cast::<[u16; COUNT]>().read_unaligned() };
        let mut wide = [0.0; COUNT];
        each!(element in COUNT => wide[element] = f32::from_bits(u32::from(narrow[element]) << 16));
        wide
    }

    #[inline(always)]
    unsafe fn store(self, destination: *mut bf16) {
        // SAFETY: arrays need no special instructions.
        let wide = unsafe { self.canonical() };
        let mut narrow = [0; COUNT];
        each!(element in COUNT => {
            // Just under half a unit carries whatever is above half way, and the unit's own bit makes odd ties carry.
            let bits = wide[element].to_bits();
            narrow[element] = ((bits + 0x7fff + ((bits >> 16) & 1)) >> 16) as u16;
        });
        // SAFETY: the caller vouches for `COUNT` elements.
        unsafe { destination.cast::<[u16; COUNT]>().write_unaligned(narrow) }
    }
}
