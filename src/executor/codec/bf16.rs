//! f32 as bf16: half the bytes, with 8 significant bits.

use super::Codec;
use crate::DType;

/// The [`Family`](super::Family) of this encoding.
pub(crate) fn codec(dtype: DType) -> Option<&'static dyn Codec> {
    (dtype == DType::F32).then_some(&Bf16)
}

#[derive(Debug)]
struct Bf16;

impl Codec for Bf16 {
    fn encoded_bytes(&self, plain_bytes: usize) -> usize {
        plain_bytes / 2
    }

    fn encode(&self, plain: &[u8], encoded: &mut [u8]) {
        for (value, code) in plain.as_chunks().0.iter().zip(encoded.as_chunks_mut().0) {
            *code = to_bf16(f32::from_ne_bytes(*value)).to_ne_bytes();
        }
    }

    fn decode(&self, encoded: &[u8], plain: &mut [u8]) {
        for (code, value) in encoded.as_chunks().0.iter().zip(plain.as_chunks_mut().0) {
            *value = from_bf16(u16::from_ne_bytes(*code)).to_ne_bytes();
        }
    }
}

/// Rounds to nearest even, except that a finite value stays finite. It has no branch, so that loops over it vectorise.
#[inline]
fn to_bf16(value: f32) -> u16 {
    let (bits, magnitude) = (value.to_bits(), value.to_bits() & 0x7FFF_FFFF);
    let half = if magnitude < 0x7F7F_0000 { 0x7FFF + (bits >> 16 & 1) } else { 0 };
    let quiet = if magnitude > 0x7F80_0000 { 0x0040_0000 } else { 0 };
    (((bits + half) | quiet) >> 16) as u16
}

#[inline]
fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[test]
    fn it_rounds_as_bf16_does_but_never_overflows() {
        for bits in (0..=0xFFFF).flat_map(|high| [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF].map(|low| high << 16 | low)) {
            let value = f32::from_bits(bits);
            let expected = match bf16::from_f32(value) {
                rounded if rounded.is_infinite() && value.is_finite() => bf16::MAX.copysign(rounded),
                rounded => rounded,
            };
            assert_eq!(to_bf16(value), expected.to_bits(), "{bits:#x}");
        }
    }
}
