//! Inputs that differ by rank and position, and what a serial loop makes of them.
//!
//! Every input is a whole number. Those of floats are chosen so that each partial result is exact, in any order.

use std::env;
use std::sync::LazyLock;

use allhands::parse::parse_switch;
use allhands::{DType, Op, bf16, f16};

/// Inputs repeat after this many elements, which makes checking about as cheap as copying. It is prime, so data that
/// is misplaced by a segment or a power of two does not line up.
const PERIOD: usize = 8191;
/// How many ranks' factors in a product of floats are not ±1. All types hold 3⁴.
const LARGE_FACTORS: usize = 4;
/// The 8-bit encoding holds whole numbers of this many binary digits exactly.
const INT8_DIGITS: u32 = 6;

static TRAVELS_AS_BF16: LazyLock<bool> = LazyLock::new(|| is_on("ALLHANDS_BF16_BETWEEN_HOSTS"));
static TRAVELS_AS_INT8: LazyLock<bool> = LazyLock::new(|| is_on("ALLHANDS_INT8_BETWEEN_HOSTS"));

pub struct Reference {
    pub dtype: DType,
    /// How inputs are reduced, if they are.
    pub op: Option<Op>,
    pub ranks: usize,
    /// The most elements that a buffer has.
    pub count: usize,
}

/// One period of an endless row of elements.
pub struct Pattern {
    dtype: DType,
    bytes: Vec<u8>,
    /// The fraction by which a float may differ.
    tolerance: f64,
    /// The amount by which it may differ beyond that.
    slack: f64,
}

impl Reference {
    pub fn input(&self, rank: usize) -> Pattern {
        self.pattern(|index| (self.value(rank, index), 1))
    }

    pub fn ones(&self) -> Pattern {
        self.pattern(|_| (1, 1))
    }

    /// The reduction of the inputs of the first `ranks` ranks.
    pub fn reduction(&self, ranks: usize) -> Pattern {
        let divisor = if self.op == Some(Op::Avg) { ranks as i128 } else { 1 };
        let fold = |index| (1..ranks).fold(self.value(0, index), |a, rank| self.combine(a, self.value(rank, index)));
        let mut pattern = self.pattern(|index| (fold(index), divisor));
        // Only an average is inexact: an algorithm may scale, and so round, at each of its steps.
        if let (Some(Op::Avg), Some(digits)) = (self.op, self.exact_digits()) {
            pattern.tolerance = (ranks as f64).sqrt() * 0.5f64.powi(digits as i32 - 1);
            // The 8-bit encoding rounds an average by a fraction of its greatest neighbour, not of itself.
            if self.travels_as_int8() {
                pattern.slack = f64::from(1 << INT8_DIGITS) / ranks as f64 / 126.0;
            }
        }
        pattern
    }

    /// The pattern whose elements are the quotients that `fraction` gives.
    fn pattern(&self, fraction: impl Fn(usize) -> (i128, i128)) -> Pattern {
        let mut bytes = Vec::new();
        for (dividend, divisor) in (0..self.count.clamp(1, PERIOD)).map(fraction) {
            let real = dividend as f64 / divisor as f64;
            match self.dtype {
                DType::F16 => bytes.extend(f16::from_f64(real).to_ne_bytes()),
                DType::Bf16 => bytes.extend(bf16::from_f64(real).to_ne_bytes()),
                DType::F32 => bytes.extend((real as f32).to_ne_bytes()),
                DType::F64 => bytes.extend(real.to_ne_bytes()),
                DType::I8 | DType::U8 => bytes.push((dividend / divisor) as u8),
                DType::I16 | DType::U16 => bytes.extend(((dividend / divisor) as u16).to_ne_bytes()),
                DType::I32 | DType::U32 => bytes.extend(((dividend / divisor) as u32).to_ne_bytes()),
                _ => bytes.extend(((dividend / divisor) as u64).to_ne_bytes()),
            }
        }
        Pattern { dtype: self.dtype, bytes, tolerance: 0.0, slack: 0.0 }
    }

    fn value(&self, rank: usize, index: usize) -> i128 {
        let random = scramble((rank * PERIOD + index) as u64);
        let Some(digits) = self.exact_digits() else {
            // Random bits would soon make every product, `and` and `or` the same.
            let one_bit = 1 << (random % (8 * self.dtype.bytes() as u64));
            return self.wrap(i128::from(match self.op {
                Some(Op::Product) => random | 1,
                Some(Op::BitAnd) => !one_bit,
                Some(Op::BitOr) => one_bit,
                _ => random,
            }));
        };
        let largest_exact = 1u64 << digits;
        let turn = (rank + index) % self.ranks;
        let sign = if random >> 63 == 0 { 1 } else { -1 };
        match self.op {
            Some(Op::Sum | Op::Avg) if turn as u64 >= largest_exact => 0,
            Some(Op::Sum | Op::Avg) => 1 + i128::from(random % (largest_exact / self.ranks as u64).max(1)),
            Some(Op::Product) if turn >= LARGE_FACTORS => sign,
            Some(Op::Product) => sign * i128::from(2 + random % 2),
            _ => sign * i128::from(1 + random % largest_exact),
        }
    }

    /// How many binary digits of a float survive the call.
    fn exact_digits(&self) -> Option<u32> {
        match self.dtype {
            _ if self.travels_as_int8() => Some(INT8_DIGITS),
            DType::F32 if *TRAVELS_AS_BF16 => mantissa_digits(DType::Bf16),
            dtype => mantissa_digits(dtype),
        }
    }

    fn travels_as_int8(&self) -> bool {
        *TRAVELS_AS_INT8 && matches!(self.dtype, DType::F32 | DType::F16 | DType::Bf16)
    }

    fn combine(&self, a: i128, b: i128) -> i128 {
        self.wrap(match self.op {
            Some(Op::Product) => a.wrapping_mul(b),
            Some(Op::Min) => a.min(b),
            Some(Op::Max) => a.max(b),
            Some(Op::BitAnd) => a & b,
            Some(Op::BitOr) => a | b,
            Some(Op::BitXor) => a ^ b,
            _ => a + b,
        })
    }

    fn wrap(&self, value: i128) -> i128 {
        let spare_bits = 128 - 8 * self.dtype.bytes();
        match self.dtype {
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => value << spare_bits >> spare_bits,
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => ((value as u128) << spare_bits >> spare_bits) as i128,
            _ => value,
        }
    }
}

impl Pattern {
    /// Sets `buffer` to the elements from number `first` on.
    pub fn fill(&self, buffer: &mut [u8], first: usize) {
        let period = self.period_from(first);
        buffer.chunks_mut(period.len()).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
    }

    /// How many elements of `buffer` differ from those from number `first` on.
    pub fn count_wrong(&self, buffer: &[u8], first: usize) -> u64 {
        let (period, width) = (self.period_from(first), self.dtype.bytes());
        let suspects = buffer.chunks(period.len()).filter(|chunk| !period.starts_with(chunk));
        let pairs = suspects.flat_map(|chunk| chunk.chunks(width).zip(period.chunks(width)));
        pairs.filter(|&(found, expected)| found != expected && !self.is_close(found, expected)).count() as u64
    }

    fn period_from(&self, first: usize) -> Vec<u8> {
        let (before, after) = self.bytes.split_at(first * self.dtype.bytes() % self.bytes.len());
        [after, before].concat()
    }

    fn is_close(&self, found: &[u8], expected: &[u8]) -> bool {
        let real = |bytes| match self.dtype {
            DType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).into(),
            DType::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).into(),
            DType::F32 => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
            DType::F64 => bytemuck::pod_read_unaligned::<f64>(bytes),
            _ => f64::NAN,
        };
        (real(found) - real(expected)).abs() < self.tolerance * real(expected).abs() + self.slack
    }
}

fn is_on(variable: &str) -> bool {
    env::var(variable).is_ok_and(|text| parse_switch(&text) == Ok(true))
}

fn mantissa_digits(dtype: DType) -> Option<u32> {
    match dtype {
        DType::F16 => Some(f16::MANTISSA_DIGITS),
        DType::Bf16 => Some(bf16::MANTISSA_DIGITS),
        DType::F32 => Some(f32::MANTISSA_DIGITS),
        DType::F64 => Some(f64::MANTISSA_DIGITS),
        _ => None,
    }
}

/// The output function of SplitMix64.
fn scramble(number: u64) -> u64 {
    let mut bits = number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    const COUNT: usize = 3 * PERIOD;

    fn filled(pattern: &Pattern, first: usize) -> Vec<u8> {
        let mut buffer = vec![0; COUNT * pattern.dtype.bytes()];
        pattern.fill(&mut buffer, first);
        buffer
    }

    #[test]
    fn a_missing_rank_and_misplaced_data_are_noticed() {
        for &dtype in DType::ALL {
            for &op in &Op::ALL[..if dtype.is_float() { 5 } else { 8 }] {
                let reference = Reference { dtype, op: Some(op), ranks: 3, count: COUNT };
                let expected = reference.reduction(3);
                assert_eq!(expected.count_wrong(&filled(&expected, 5), 5), 0);
                for bad in [filled(&reference.reduction(2), 0), filled(&expected, 1024)] {
                    assert!(expected.count_wrong(&bad, 0) > COUNT as u64 / 4, "{op} of {dtype}");
                }
            }
        }
    }

    #[test]
    fn one_flipped_bit_is_one_wrong_element() {
        let expected = Reference { dtype: DType::F32, op: Some(Op::Sum), ranks: 4, count: COUNT }.reduction(4);
        let mut buffer = filled(&expected, 0);
        buffer[4 * (COUNT - 1)] ^= 1;
        assert_eq!(expected.count_wrong(&buffer, 0), 1);
    }

    #[test]
    fn sums_of_many_ranks_stay_exact() {
        let reference = Reference { dtype: DType::Bf16, op: Some(Op::Sum), ranks: 1000, count: 50 };
        assert!((0..50).all(|index| (0..1000).map(|rank| reference.value(rank, index)).sum::<i128>() <= 256));
    }
}
