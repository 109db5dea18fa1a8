//! The built-in reductions, by name.

use std::fmt;
use std::str::FromStr;

use allhands_algorithms::{UnknownName, find_by_name};

/// A built-in way to combine the ranks' numbers, element by element.
///
/// Integers wrap. `f16` and `bf16` are combined in `f32`, and rounded to nearest even when they are stored. Every NaN
/// that a reduction yields has the bits of its type's `NAN` constant, so results do not depend on the processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The least. NaN wins, and −0 is less than +0.
    Min,
    /// The greatest. NaN wins, and +0 is greater than −0.
    Max,
    /// The mean. Of floats it is finite wherever the true mean is, even if the sum is not. Of integers it is the
    /// wrapped sum divided by the number of ranks, truncated towards zero.
    Avg,
    /// Bitwise and, of integers only.
    BitAnd,
    /// Bitwise or, of integers only.
    BitOr,
    /// Bitwise exclusive or, of integers only.
    BitXor,
}

impl Op {
    /// Every op.
    pub const ALL: &'static [Self] =
        &[Self::Sum, Self::Product, Self::Min, Self::Max, Self::Avg, Self::BitAnd, Self::BitOr, Self::BitXor];

    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Sum => &["sum", "add"],
            Self::Product => &["product", "prod", "mul"],
            Self::Min => &["min", "minimum"],
            Self::Max => &["max", "maximum"],
            Self::Avg => &["avg", "average", "mean"],
            Self::BitAnd => &["bit-and", "band", "and"],
            Self::BitOr => &["bit-or", "bor", "or"],
            Self::BitXor => &["bit-xor", "bxor", "xor"],
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.names()[0])
    }
}

impl FromStr for Op {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        find_by_name("op", text, Self::ALL, Self::names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_parses_to_its_own_op() {
        for &op in Op::ALL {
            assert_eq!(format!("{op:?}").parse(), Ok(op));
            for name in op.names() {
                assert_eq!(name.to_uppercase().parse(), Ok(op));
            }
        }
        let error = "median".parse::<Op>().unwrap_err().to_string();
        assert!(error.contains("\"median\"") && error.contains("sum, product"), "{error}");
    }
}
