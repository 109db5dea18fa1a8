//! The types of number that built-in reductions know.

use std::any::TypeId;
use std::fmt;
use std::str::FromStr;

use allhands_algorithms::{UnknownName, find_by_name};
use half::{bf16, f16};

/// The type of a buffer's elements, for buffers of numbers.
///
/// It prints as in Rust, and parses from that spelling, nccl-tests' and torch's:
///
/// ```
/// use allhands::DType;
///
/// assert_eq!("bfloat16".parse(), Ok(DType::Bf16));
/// assert_eq!(DType::of::<f32>(), Some(DType::F32));
/// assert_eq!(DType::U64.to_string(), "u64");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision: [`struct@f16`].
    F16,
    /// The upper half of an `f32`: [`bf16`].
    Bf16,
    /// [`f32`].
    F32,
    /// [`f64`].
    F64,
    /// [`i8`].
    I8,
    /// [`i16`].
    I16,
    /// [`i32`].
    I32,
    /// [`i64`].
    I64,
    /// [`u8`].
    U8,
    /// [`u16`].
    U16,
    /// [`u32`].
    U32,
    /// [`u64`].
    U64,
}

impl DType {
    /// Every type.
    pub const ALL: &'static [Self] = &[
        Self::F16,
        Self::Bf16,
        Self::F32,
        Self::F64,
        Self::I8,
        Self::I16,
        Self::I32,
        Self::I64,
        Self::U8,
        Self::U16,
        Self::U32,
        Self::U64,
    ];

    /// The type that describes `T`, or `None` if `T` is no number. `usize` and `isize` count as the integers of their
    /// width.
    #[inline]
    pub fn of<T: 'static>() -> Option<Self> {
        macro_rules! first_match {
            ($($number:ty => $dtype:ident),*) => {
                $(if TypeId::of::<T>() == TypeId::of::<$number>() {
                    return Some(Self::$dtype);
                })*
            };
        }
        first_match!(f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64);
        first_match!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64);
        #[cfg(target_pointer_width = "32")]
        first_match!(isize => I32, usize => U32);
        #[cfg(target_pointer_width = "64")]
        first_match!(isize => I64, usize => U64);
        None
    }

    /// The size of one element.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    fn names(self) -> &'static [&'static str] {
        match self {
            Self::F16 => &["f16", "float16", "half", "fp16"],
            Self::Bf16 => &["bf16", "bfloat16"],
            Self::F32 => &["f32", "float32", "float", "fp32"],
            Self::F64 => &["f64", "float64", "double", "fp64"],
            Self::I8 => &["i8", "int8"],
            Self::I16 => &["i16", "int16", "short"],
            Self::I32 => &["i32", "int32", "int"],
            Self::I64 => &["i64", "int64", "long"],
            Self::U8 => &["u8", "uint8"],
            Self::U16 => &["u16", "uint16"],
            Self::U32 => &["u32", "uint32"],
            Self::U64 => &["u64", "uint64"],
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.names()[0])
    }
}

impl FromStr for DType {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        let text = text.trim();
        find_by_name("element type", text.strip_prefix("torch.").unwrap_or(text), Self::ALL, Self::names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_parses_to_its_own_type() {
        for &dtype in DType::ALL {
            assert_eq!(dtype.to_string(), format!("{dtype:?}").to_lowercase());
            for name in dtype.names() {
                assert_eq!(name.parse(), Ok(dtype));
            }
        }
        assert_eq!(" torch.bfloat16 ".parse(), Ok(DType::Bf16));
        assert_eq!("Half".parse(), Ok(DType::F16));
        let error = "f8".parse::<DType>().unwrap_err().to_string();
        assert!(error.contains("\"f8\"") && error.contains("f16, bf16, f32"), "{error}");
    }

    #[test]
    fn rust_types_map_to_types_of_their_name_and_size() {
        macro_rules! check {
            ($($number:ty),*) => {$(
                let dtype = DType::of::<$number>().unwrap();
                assert_eq!((dtype.to_string().as_str(), dtype.bytes()), (stringify!($number), size_of::<$number>()));
            )*};
        }
        check!(f16, bf16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64);
        assert_eq!(DType::of::<usize>().unwrap().to_string(), format!("u{}", usize::BITS));
        assert_eq!(DType::of::<isize>().unwrap().to_string(), format!("i{}", isize::BITS));
        assert_eq!(DType::of::<[f32; 1]>(), None);
        assert_eq!(DType::of::<u128>(), None);
    }
}
