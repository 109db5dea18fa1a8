use half::{bf16, f16};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::{Codec, int8};
use crate::DType;

const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::Bf16];

fn round(codec: &dyn Codec, plain: &[u8]) -> Vec<u8> {
    let (mut encoded, mut decoded) = (vec![0xAA; codec.encoded_bytes(plain.len())], vec![0xAA; plain.len()]);
    assert!(encoded.len() <= plain.len());
    codec.encode(plain, &mut encoded);
    codec.decode(&encoded, &mut decoded);
    decoded
}

fn numbers(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    let number = |bytes| match dtype {
        DType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).into(),
        DType::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).into(),
        _ => f64::from(bytemuck::pod_read_unaligned::<f32>(bytes)),
    };
    bytes.chunks(dtype.bytes()).map(number).collect()
}

/// Elements of `dtype` that are the top bits of `words`.
fn elements(dtype: DType, words: &[u32]) -> Vec<u8> {
    match dtype {
        DType::F32 => bytemuck::cast_slice(words).to_vec(),
        _ => words.iter().flat_map(|word| ((word >> 16) as u16).to_ne_bytes()).collect(),
    }
}

/// Checks all that the manual says of one crossing, and that a second changes nothing.
fn assert_int8_keeps_its_promises(dtype: DType, plain: &[u8]) {
    let codec = int8::codec(dtype).unwrap();
    let rounded = round(codec, plain);
    assert_eq!(round(codec, &rounded), rounded, "{dtype}: a second rounding changed {plain:x?}");
    for (before, after) in numbers(dtype, plain).chunks(32).zip(numbers(dtype, &rounded).chunks(32)) {
        let largest = before.iter().filter(|value| value.is_finite()).fold(0.0, |most, value| value.abs().max(most));
        let bound = (largest / 126.0).max(0.5f64.powi(127));
        for (before, after) in before.iter().zip(after) {
            let is_kept = before == after || before.is_nan() && after.is_nan() || (before - after).abs() <= bound;
            assert!(is_kept, "{dtype}: {before:e} became {after:e} beside {largest:e}");
        }
    }
}

/// Bits of floats that lie within a few powers of two of each other, of any that there are, and of the extremes.
fn words() -> impl Strategy<Value = Vec<u32>> {
    let centre = prop_oneof![0..1u32 << 31, select(&[0x0400_0000, 0x7C00_0000, 0x7F80_0000][..])];
    let extremes = &[0, 1, 0x7BFF_0000, 0x7C00_0000, 0x7F7F_FFFF, 0x7F80_0000, 0x7F80_0001, 0x7FFF_FFFF][..];
    (centre, 16..32u32).prop_flat_map(move |(centre, spread)| {
        let near = (0..1u32 << spread).prop_map(move |distance| centre.saturating_sub(distance));
        let magnitude = prop_oneof![60 => near, 1 => select(extremes)];
        vec((magnitude, 0..2u32).prop_map(|(magnitude, sign)| sign << 31 | magnitude), 0..100)
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn int8_is_within_its_bound_and_rounds_only_once(words in words()) {
        FLOATS.iter().for_each(|&dtype| assert_int8_keeps_its_promises(dtype, &elements(dtype, &words)));
    }

    #[test]
    fn bf16_rounds_only_once(words in words()) {
        let codec = super::bf16::codec(DType::F32).unwrap();
        let rounded = round(codec, &elements(DType::F32, &words));
        prop_assert_eq!(round(codec, &rounded), rounded);
    }
}

/// The scale depends only on the top 16 bits of the largest element.
#[test]
fn int8_keeps_its_promises_at_every_scale() {
    for &dtype in FLOATS {
        for word in (0..0x8000).map(|top| top << 16 | 0xFFFF) {
            assert_int8_keeps_its_promises(
                dtype,
                &elements(dtype, &[word, word.saturating_sub(0x0123_4567) | 1 << 31]),
            );
        }
    }
}

#[test]
fn int8_takes_33_bytes_for_32_elements() {
    assert_eq!(int8::codec(DType::F32).unwrap().encoded_bytes(4 * 65), 33 + 33 + 2);
    assert_eq!(int8::codec(DType::F16).unwrap().encoded_bytes(2 * 64), 33 + 33);
}

/// A faulty peer may send what no encoder makes.
#[test]
fn int8_decodes_every_code_at_every_scale() {
    for &dtype in FLOATS {
        for scale in 0..=255 {
            let codes = Vec::from_iter(0..=255);
            let encoded = Vec::from_iter(codes.chunks(32).flat_map(|codes| [&[scale], codes].concat()));
            let mut plain = vec![0; 256 * dtype.bytes()];
            int8::codec(dtype).unwrap().decode(&encoded, &mut plain);
            let numbers = numbers(dtype, &plain);
            assert!(numbers[127] == f64::INFINITY && numbers[128].is_nan() && numbers[129] == f64::NEG_INFINITY);
        }
    }
}
