//! What reductions should give, by the plainest loop, and inputs on which every order of folding agrees with it.

use std::fmt::Debug;
use std::ops::Range;

use allhands::{DType, Op, bf16, f16};
use bytemuck::Pod;

pub trait Number: Pod + PartialEq + Debug + Send + Sync {
    /// A value that varies with `noise`. Floats are chosen so that reducing up to 8 of them by `op` is exact.
    fn sample(noise: u64, op: Op) -> Self;
    /// The serial loop over ranks.
    fn reduce(values: impl Iterator<Item = Self>, op: Op) -> Self;
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Number for $integer {
            fn sample(noise: u64, op: Op) -> Self {
                (if op == Op::Product { noise | 1 } else { noise }) as Self
            }

            fn reduce(values: impl Iterator<Item = Self>, op: Op) -> Self {
                let mut count = 0;
                let result = values.inspect(|_| count += 1).reduce(|a, b| match op {
                    Op::Sum | Op::Avg => a.wrapping_add(b),
                    Op::Product => a.wrapping_mul(b),
                    Op::Min => a.min(b),
                    Op::Max => a.max(b),
                    Op::BitAnd => a & b,
                    Op::BitOr => a | b,
                    Op::BitXor => a ^ b,
                    _ => unimplemented!("{op}"),
                });
                result.unwrap() / if op == Op::Avg { count } else { 1 }
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, u8, u16, u32, u64);

macro_rules! floats {
    ($($float:ty: $wide:ty, $narrow:expr);*) => {$(
        impl Number for $float {
            fn sample(noise: u64, op: Op) -> Self {
                let factors = [-2.0, -1.0, -0.5, 0.5, 1.0, 2.0];
                $narrow(if op == Op::Product { factors[noise as usize % 6] } else { (noise % 61) as $wide - 30.0 })
            }

            fn reduce(values: impl Iterator<Item = Self>, op: Op) -> Self {
                let mut count = 0.0;
                let result = values.map(<$wide>::from).inspect(|_| count += 1.0).reduce(|a, b| match op {
                    Op::Sum | Op::Avg => a + b,
                    Op::Product => a * b,
                    Op::Min => a.min(b),
                    Op::Max => a.max(b),
                    _ => unimplemented!("{op}"),
                });
                $narrow(result.unwrap() / if op == Op::Avg { count } else { 1.0 })
            }
        }
    )*};
}
floats!(f16: f32, f16::from_f32; bf16: f32, bf16::from_f32; f32: f32, f32::from; f64: f64, f64::from);

/// Calls a function that is generic over [`Number`] with the type that a [`DType`] names.
macro_rules! with_type {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            allhands::DType::F16 => $function::<allhands::f16>($($argument),*),
            allhands::DType::Bf16 => $function::<allhands::bf16>($($argument),*),
            allhands::DType::F32 => $function::<f32>($($argument),*),
            allhands::DType::F64 => $function::<f64>($($argument),*),
            allhands::DType::I8 => $function::<i8>($($argument),*),
            allhands::DType::I16 => $function::<i16>($($argument),*),
            allhands::DType::I32 => $function::<i32>($($argument),*),
            allhands::DType::I64 => $function::<i64>($($argument),*),
            allhands::DType::U8 => $function::<u8>($($argument),*),
            allhands::DType::U16 => $function::<u16>($($argument),*),
            allhands::DType::U32 => $function::<u32>($($argument),*),
            allhands::DType::U64 => $function::<u64>($($argument),*),
            other => unimplemented!("{other}"),
        }
    };
}
pub(crate) use with_type;

/// Bits that differ by rank and position.
pub fn noise(rank: usize, position: usize) -> u64 {
    let mixed = (position as u64 * 65_537 + rank as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ mixed >> 31).wrapping_mul(0xBF58_476D_1CE4_E5B9).rotate_right(23)
}

/// The `value` at each of `positions`, made at the speed of a copy by repeating the first few hundred. Their number is
/// prime, so that a misplaced segment shows.
pub fn tiled<T: Copy>(positions: Range<usize>, value: impl Fn(usize) -> T) -> Vec<T> {
    const PERIOD: usize = 251;
    let period: Vec<_> = positions.clone().take(PERIOD).map(|at| value(at % PERIOD)).collect();
    let mut values = period.repeat(positions.len().div_ceil(PERIOD));
    values.truncate(positions.len());
    values
}

pub fn supports(dtype: DType, op: Op) -> bool {
    !dtype.is_float() || !matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor)
}

/// Like `assert_eq`, but shows only the first difference.
#[track_caller]
pub fn assert_same<T: PartialEq + Debug>(found: &[T], expected: &[T], context: impl Debug) {
    assert_eq!(found.len(), expected.len(), "{context:?}");
    if found != expected {
        let at = found.iter().zip(expected).take_while(|(found, expected)| found == expected).count();
        panic!("element {at} of {} is {:?}, not {:?}, in {context:?}", found.len(), found[at], expected[at]);
    }
}

/// As [`assert_same`], but quick in an unoptimised build when the bits are equal.
#[track_caller]
pub fn assert_same_numbers<T: Number>(found: &[T], expected: &[T], context: impl Debug) {
    if bytemuck::cast_slice::<T, u8>(found) != bytemuck::cast_slice::<T, u8>(expected) {
        assert_same(found, expected, context);
    }
}
