//! Everything about a call that must be equal on all ranks, in the two words that every frame carries.
//!
//! ```text
//! first word, from bit 0:  collective 4 | dtype 4 | op 4 | shape 2 | root 16 | digest 34
//! second word:             count
//! ```
//!
//! An allreduce has no root. In an average over lists of devices, that field holds the length of a list, less one.
//!
//! The codes are places in the tables below. They are part of the wire protocol: add to a table only at its end.

use std::fmt;
use std::ops::Range;

use allhands_algorithms::Collective;

use crate::{DType, Op, Reduction};

/// The fields of the first word.
const COLLECTIVE_BITS: Range<u32> = 0..4;
const DTYPE_BITS: Range<u32> = 4..8;
const OP_BITS: Range<u32> = 8..12;
const SHAPE_BITS: Range<u32> = 12..14;
const ROOT_BITS: Range<u32> = 14..30;
const DIGEST_BITS: Range<u32> = 30..64;

const COLLECTIVES: [Collective; 10] = {
    use Collective::*;
    [AllReduce, Broadcast, Reduce, AllGather, ReduceScatter, Gather, Scatter, AllToAll, Scan, Barrier]
};
const DTYPES: [DType; 12] = {
    use DType::*;
    [F16, Bf16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64]
};
const OPS: [Op; 8] = [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Avg, Op::BitAnd, Op::BitOr, Op::BitXor];
const CUSTOM: u64 = 13;
const ORDERED: u64 = 14;
/// No op, or elements that are no numbers.
const NONE: u64 = 15;

/// How a call's data is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    /// Evenly, if at all. The count is of one rank's block where ranks have blocks.
    Even,
    /// By counts that every rank knows. The count is their sum.
    Shared,
    /// By counts that only the two ends of each block know. In a frame, the count is that of its block.
    Private,
    /// Into the buffers of a coalesced call. The count is their sum.
    Coalesced,
}

/// A call's signature. Any two words can be printed as one, since they may come from a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Signature(pub [u64; 2]);

#[inline]
fn code<T: PartialEq>(table: &[T], value: T) -> u64 {
    table.iter().position(|known| *known == value).map_or(NONE, |place| place as u64)
}

/// The code of an element type, below 16.
#[inline]
pub(crate) fn dtype_code(dtype: Option<DType>) -> u64 {
    dtype.map_or(NONE, |dtype| code(&DTYPES, dtype))
}

/// "1024 x f32" or, for elements that are no numbers, "4096 bytes".
pub(crate) fn describe_data(dtype_code: u64, bytes: u64) -> String {
    match DTYPES.get(dtype_code as usize) {
        Some(dtype) => format!("{} x {dtype}", bytes / dtype.bytes() as u64),
        None => format!("{bytes} bytes"),
    }
}

impl Signature {
    /// A signature of even shape, whose count is in bytes.
    #[inline]
    pub fn new(
        collective: Collective,
        dtype: Option<DType>,
        reduction: Option<&Reduction>,
        root: usize,
        bytes: usize,
    ) -> Self {
        let op = match reduction.map(|reduction| (reduction.op(), reduction.is_ordered())) {
            None => NONE,
            Some((Some(op), _)) => code(&OPS, op),
            Some((None, false)) => CUSTOM,
            Some((None, true)) => ORDERED,
        };
        let fields = code(&COLLECTIVES, collective) << COLLECTIVE_BITS.start
            | dtype_code(dtype) << DTYPE_BITS.start
            | op << OP_BITS.start
            | (root as u64) << ROOT_BITS.start;
        Self([fields, bytes as u64])
    }

    /// Adds a shape, and a digest of `values` that must also agree.
    pub fn with(self, shape: Shape, values: impl IntoIterator<Item = usize>) -> Self {
        let mix =
            |digest: u64, value: usize| (digest.rotate_left(29) ^ value as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let digest = values.into_iter().fold(1, mix) >> DIGEST_BITS.start << DIGEST_BITS.start;
        Self([self.0[0] ^ digest | (shape as u64) << SHAPE_BITS.start, self.0[1]])
    }

    /// Makes an allreduce match only those whose ranks have `length` buffers each.
    #[cfg(feature = "cuda-unversioned")]
    pub fn over_lists_of(self, length: usize) -> Self {
        Self([self.0[0] | ((length - 1) as u64 & 0xFFFF) << ROOT_BITS.start, self.0[1]])
    }

    /// The name of the method that makes such a call.
    pub fn name(self) -> String {
        let suffix = ["", "_uneven", "_uneven", "_coalesced"][self.field(SHAPE_BITS) as usize];
        self.collective().map_or("an unknown call".into(), |collective| format!("{collective}{suffix}"))
    }

    fn collective(self) -> Option<Collective> {
        COLLECTIVES.get(self.field(COLLECTIVE_BITS) as usize).copied()
    }

    fn field(self, bits: Range<u32>) -> u64 {
        self.0[0] >> bits.start & ((1 << bits.len()) - 1)
    }
}

/// "all_reduce(sum, 1024 x f32)".
impl fmt::Display for Signature {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Collective::*;
        let (shape, digest, mut parts) = (self.field(SHAPE_BITS), self.field(DIGEST_BITS), Vec::new());
        match self.field(OP_BITS) {
            CUSTOM => parts.push("a custom function".into()),
            ORDERED => parts.push("an ordered function".into()),
            code => parts.extend(OPS.get(code as usize).map(Op::to_string)),
        }
        let data = describe_data(self.field(DTYPE_BITS), self.0[1]);
        match self.collective() {
            Some(Barrier) => {}
            _ if shape == Shape::Private as u64 => parts.push(format!("{data} between these two")),
            _ if shape != Shape::Even as u64 => parts.push(format!("{data} in all, with counts of digest {digest:x}")),
            _ if self.field(DTYPE_BITS) == NONE && digest != 0 => {
                parts.push(format!("{data}, element size of digest {digest:x}"))
            }
            Some(AllGather | ReduceScatter | Gather | Scatter | AllToAll) => parts.push(format!("{data} a rank")),
            _ => parts.push(data),
        }
        if self.collective().is_some_and(Collective::is_rooted) {
            parts.push(format!("root {}", self.field(ROOT_BITS)));
        } else if self.field(ROOT_BITS) > 0 {
            parts.push(format!("on each of {} devices", self.field(ROOT_BITS) + 1));
        }
        write!(formatter, "{}({})", self.name(), parts.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_collective_type_and_op_has_a_code() {
        assert!(Collective::ALL.iter().all(|collective| COLLECTIVES.contains(collective)));
        assert!(DType::ALL.iter().all(|dtype| DTYPES.contains(dtype)));
        assert!(Op::ALL.iter().all(|op| OPS.contains(op)));
    }

    #[test]
    fn the_wire_form_is_fixed_and_reads_like_the_call() {
        let signature = Signature::new(Collective::Reduce, Some(DType::F32), Some(&Op::Max.into()), 65_535, 4096);
        assert_eq!(signature.0, [0x3FFF_C322, 4096]);
        assert_eq!(signature.to_string(), "reduce(max, 1024 x f32, root 65535)");
        assert_eq!(Signature([u64::MAX; 2]).name(), "an unknown call");
    }

    #[test]
    fn counts_in_another_order_give_another_signature() {
        let plain = Signature::new(Collective::AllGather, None, None, 0, 6);
        assert_ne!(plain.with(Shape::Shared, [1, 2, 3]), plain.with(Shape::Shared, [3, 2, 1]));
    }
}
