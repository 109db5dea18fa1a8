//! The element types of arrays and tensors, in terms of the library's numbers.

use allhands::{DType, Op};
use pyo3::prelude::*;

/// An element type, as some `scalars` of `dtype`: two for a complex number, the bytes of an opaque type, or else one.
#[pyclass(frozen, from_py_object, module = "allhands._native")]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Element {
    pub dtype: DType,
    pub scalars: usize,
    family: Family,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Signed,
    Unsigned,
    Float,
    BrainFloat,
    Complex,
    Bool,
    /// Bytes that can be moved but not reduced, such as 8-bit floats.
    Opaque,
}

#[pymethods]
impl Element {
    /// The type that NumPy or torch calls `name`, whose elements take `bytes`.
    #[new]
    fn named(name: &str, bytes: usize) -> Self {
        let family = match name.trim_end_matches(|letter: char| letter.is_ascii_digit()) {
            "int" => Family::Signed,
            "uint" => Family::Unsigned,
            "float" => Family::Float,
            "bfloat" => Family::BrainFloat,
            "complex" => Family::Complex,
            "bool" => Family::Bool,
            _ => Family::Opaque,
        };
        Self::new(family, bytes)
    }

    /// Why a call from elements of this type to those of `output` would be refused, if it would. It reduces with `op`,
    /// if there is one.
    fn refusal(&self, output: Self, op: Option<&str>) -> Option<String> {
        if (self.dtype, self.scalars) != (output.dtype, output.scalars) {
            return Some("the output holds another type than the input".into());
        }
        match self.op(op?) {
            Ok(op @ (Op::BitAnd | Op::BitOr | Op::BitXor)) if self.dtype.is_float() => {
                Some(format!("{op} needs integers"))
            }
            outcome => outcome.err(),
        }
    }
}

impl Element {
    pub fn new(family: Family, bytes: usize) -> Self {
        use {DType::*, Family::*};
        let dtype = match (family, bytes) {
            (Signed, 1) => I8,
            (Signed, 2) => I16,
            (Signed, 4) => I32,
            (Signed, 8) => I64,
            (Unsigned | Bool, 1) => U8,
            (Unsigned, 2) => U16,
            (Unsigned, 4) => U32,
            (Unsigned, 8) => U64,
            (BrainFloat, 2) => Bf16,
            (Float, 2) | (Complex, 4) => F16,
            (Float, 4) | (Complex, 8) => F32,
            (Float, 8) | (Complex, 16) => F64,
            _ => return Self { dtype: U8, scalars: bytes.max(1), family: Opaque },
        };
        Self { dtype, scalars: bytes / dtype.bytes(), family }
    }

    /// The op on this type's scalars that does the op called `name` to its elements.
    #[inline]
    pub fn op(self, name: &str) -> Result<Op, String> {
        let op = name.parse::<Op>().map_err(|error| error.to_string())?;
        match (self.family, op) {
            (Family::Opaque, _) => {
                Err(format!("elements of this {}-byte type can be moved but not reduced", self.scalars))
            }
            (Family::Complex, Op::Sum | Op::Avg) => Ok(op),
            (Family::Complex, _) => Err(format!("{op} is not defined for complex numbers; only sum and avg are")),
            // Like a sum, a mean is true if it is not zero.
            (Family::Bool, Op::Sum | Op::Avg) => Ok(Op::Max),
            _ => Ok(op),
        }
    }

    /// Whether an element is one integer or float.
    pub fn is_real(self) -> bool {
        !matches!(self.family, Family::Complex | Family::Bool | Family::Opaque)
    }

    /// Counts of elements as counts of scalars. One that overflows stays too large for any buffer.
    pub fn in_scalars(self, counts: Vec<usize>) -> Vec<usize> {
        counts.into_iter().map(|count| count.saturating_mul(self.scalars)).collect()
    }
}
