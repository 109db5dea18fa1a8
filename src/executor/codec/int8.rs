//! Floats as 8-bit integers, with a scale for each **chunk** of 32: 33 bytes in place of 128 or 64.
//!
//! A chunk is its scale and then a code for each element. The scale is a power of two, written as the exponent field of
//! an f32: the least one by which every finite element rounds to a code from −126 to 126. The three other codes are the
//! infinities and NaN, which so cost their neighbours no precision. A block's last chunk may be shorter.
//!
//! Encoding decoded values again loses nothing. They are multiples of the first scale and at most 126 times it, so the
//! second scale is no greater, and being a power of two it divides them all. The exception is a value that rounded up
//! past its type's greatest and was decoded as that. It calls for the same scale again, and gets the same code.
//!
//! The loops over a chunk have a fixed length and no branches, so that the compiler vectorises them.

use std::fmt::Debug;
use std::marker::PhantomData;

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::Codec;
use crate::DType;

const CHUNK: usize = 32;
const ENCODED_CHUNK_BYTES: usize = 1 + CHUNK;
/// Its negation is the code of −∞.
const INFINITY_CODE: i8 = 127;
const NAN_CODE: i8 = -128;
/// Where the exponent field of an f32 begins.
const MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - 1;

/// The [`Family`](super::Family) of this encoding.
pub(crate) fn codec(dtype: DType) -> Option<&'static dyn Codec> {
    match dtype {
        DType::F32 => Some(&Int8::<f32>(PhantomData)),
        DType::F16 => Some(&Int8::<f16>(PhantomData)),
        DType::Bf16 => Some(&Int8::<bf16>(PhantomData)),
        _ => None,
    }
}

#[derive(Debug)]
struct Int8<F>(PhantomData<F>);

impl<F: Float> Codec for Int8<F> {
    fn encoded_bytes(&self, plain_bytes: usize) -> usize {
        let count = plain_bytes / size_of::<F>();
        count + count.div_ceil(CHUNK)
    }

    fn encode(&self, plain: &[u8], encoded: &mut [u8]) {
        with_wide_vectors(
            #[inline(always)]
            |plain, encoded| encode_block::<F>(plain, encoded),
            plain,
            encoded,
        );
    }

    fn decode(&self, encoded: &[u8], plain: &mut [u8]) {
        with_wide_vectors(
            #[inline(always)]
            |encoded, plain| decode_block::<F>(encoded, plain),
            encoded,
            plain,
        );
    }
}

/// Calls `convert`, compiled for AVX2 if the processor has that. All that it calls must be `inline(always)`.
#[inline(always)]
fn with_wide_vectors(convert: impl Fn(&[u8], &mut [u8]), source: &[u8], destination: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(convert: impl Fn(&[u8], &mut [u8]), source: &[u8], destination: &mut [u8]) {
            convert(source, destination);
        }
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(convert, source, destination) };
    }
    convert(source, destination);
}

#[inline(always)]
fn encode_block<F: Float>(plain: &[u8], encoded: &mut [u8]) {
    let chunks = plain.chunks_exact(size_of::<[F; CHUNK]>());
    let (rest, (whole, encoded_rest)) = (chunks.remainder(), encoded.as_chunks_mut());
    for (chunk, encoded) in chunks.zip(whole) {
        encode_chunk(&F::widen(bytemuck::pod_read_unaligned(chunk)), encoded);
    }
    if !rest.is_empty() {
        let (mut padded, mut encoded) = ([F::zeroed(); CHUNK], [0; ENCODED_CHUNK_BYTES]);
        bytemuck::bytes_of_mut(&mut padded)[..rest.len()].copy_from_slice(rest);
        encode_chunk(&F::widen(padded), &mut encoded);
        encoded_rest.copy_from_slice(&encoded[..encoded_rest.len()]);
    }
}

#[inline(always)]
fn decode_block<F: Float>(encoded: &[u8], plain: &mut [u8]) {
    let (whole, rest) = encoded.as_chunks();
    let (chunks, plain_rest) = plain.split_at_mut(whole.len() * size_of::<[F; CHUNK]>());
    for (encoded, chunk) in whole.iter().zip(chunks.chunks_exact_mut(size_of::<[F; CHUNK]>())) {
        chunk.copy_from_slice(bytemuck::bytes_of(&F::narrow(decode_chunk(encoded, F::GREATEST))));
    }
    if !rest.is_empty() {
        let mut padded = [0; ENCODED_CHUNK_BYTES];
        padded[..rest.len()].copy_from_slice(rest);
        let chunk = F::narrow(decode_chunk(&padded, F::GREATEST));
        plain_rest.copy_from_slice(&bytemuck::bytes_of(&chunk)[..plain_rest.len()]);
    }
}

#[inline(always)]
fn encode_chunk(values: &[f32; CHUNK], [scale, codes @ ..]: &mut [u8; ENCODED_CHUNK_BYTES]) {
    /// Adding this rounds a small number to an integer, with ties to even, and leaves that in the sum's low bits.
    const ROUNDER: f32 = (3 << (MANTISSA_BITS - 1)) as f32;
    /// Adding this to a float's bits raises its exponent if it is 126.5 or more times a power of two, below 128 times.
    const CARRY: u32 = 3 << (MANTISSA_BITS - 7);

    // A code has six bits below its leading one. The least scale is the least normal f32.
    *scale = ((largest_finite(values).to_bits() + CARRY) >> MANTISSA_BITS).saturating_sub(6).max(1) as u8;
    let reciprocal = f32::from_bits((254 - u32::from(*scale)) << MANTISSA_BITS);
    for (code, value) in codes.iter_mut().zip(values) {
        let scaled = (value * reciprocal).clamp(-f32::from(INFINITY_CODE), f32::from(INFINITY_CODE));
        let scaled = if scaled.is_nan() { f32::from(NAN_CODE) } else { scaled };
        *code = (scaled + ROUNDER).to_bits() as u8;
    }
}

/// The greatest magnitude among the finite `values`, or zero.
///
/// The compiler vectorises a maximum only of integers, so it compares bits, which are in the order of their magnitudes.
/// Adding one to the exponent first makes those of infinity and NaN negative.
#[inline(always)]
fn largest_finite(values: &[f32; CHUNK]) -> f32 {
    const ONE: i32 = 1 << MANTISSA_BITS;
    let raised = values.iter().map(|value| (value.abs().to_bits() as i32).wrapping_add(ONE));
    f32::from_bits((raised.fold(ONE, i32::max) - ONE) as u32)
}

/// A finite value stays finite, by going no further from zero than `greatest`.
#[inline(always)]
fn decode_chunk([scale, codes @ ..]: &[u8; ENCODED_CHUNK_BYTES], greatest: f32) -> [f32; CHUNK] {
    let scale = f32::from_bits(u32::from(*scale) << MANTISSA_BITS);
    let mut values = [0.0; CHUNK];
    for (value, &code) in values.iter_mut().zip(codes) {
        let code = f32::from(code as i8);
        let finite = (code * scale).clamp(-greatest, greatest);
        let special = if code == f32::from(NAN_CODE) { f32::NAN } else { f32::INFINITY.copysign(code) };
        *value = if code.abs() < f32::from(INFINITY_CODE) { finite } else { special };
    }
    values
}

/// A float as buffers hold it.
trait Float: Pod + Debug + Sync {
    /// Its greatest finite value.
    const GREATEST: f32;

    fn widen(chunk: [Self; CHUNK]) -> [f32; CHUNK];

    /// Only needs to be right for values that it can hold exactly, as it can all that are decoded.
    fn narrow(chunk: [f32; CHUNK]) -> [Self; CHUNK];
}

impl Float for f32 {
    const GREATEST: f32 = f32::MAX;

    #[inline(always)]
    fn widen(chunk: [f32; CHUNK]) -> [f32; CHUNK] {
        chunk
    }

    #[inline(always)]
    fn narrow(chunk: [f32; CHUNK]) -> [f32; CHUNK] {
        chunk
    }
}

impl Float for f16 {
    const GREATEST: f32 = f16::MAX.to_f32_const();

    #[inline(always)]
    fn widen(chunk: [f16; CHUNK]) -> [f32; CHUNK] {
        let mut wide = [0.0; CHUNK];
        chunk.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    fn narrow(chunk: [f32; CHUNK]) -> [f16; CHUNK] {
        let mut narrow = [f16::ZERO; CHUNK];
        narrow.convert_from_f32_slice(&chunk);
        narrow
    }
}

/// `half` has these conversions too, but with branches that keep them from being vectorised.
impl Float for bf16 {
    const GREATEST: f32 = bf16::MAX.to_f32_const();

    #[inline(always)]
    fn widen(chunk: [bf16; CHUNK]) -> [f32; CHUNK] {
        chunk.map(|value| f32::from_bits(u32::from(value.to_bits()) << 16))
    }

    #[inline(always)]
    fn narrow(chunk: [f32; CHUNK]) -> [bf16; CHUNK] {
        chunk.map(|value| bf16::from_bits((value.to_bits() >> 16) as u16))
    }
}
