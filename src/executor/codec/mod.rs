//! Lossy encodings, in which sums and averages cross between hosts when the group has asked for that.
//!
//! Only frames are encoded: folding is done in the buffers' own type. The rank that completes a block of an allreduce
//! also **rounds** it, by encoding and decoding it. From then on encoding loses nothing, so every rank ends with the
//! same bits, however many hosts the block crosses on its way there.
//!
//! A codec is one file that implements [`Codec`] and has a [`Family`]. The executor's `converter` applies it to frames.

pub(crate) mod bf16;
pub(crate) mod int8;
#[cfg(test)]
mod tests;

use std::fmt::Debug;

use crate::DType;

/// An encoding of one block of one element type. Nothing that it is given needs to be aligned.
///
/// Values that have been decoded must come through a second encoding and decoding with the same bits.
pub(crate) trait Codec: Debug + Sync {
    /// The size of the encoding of `plain_bytes` of elements. It is never larger than they are.
    fn encoded_bytes(&self, plain_bytes: usize) -> usize;

    /// Fills `encoded`, which is [`encoded_bytes`](Self::encoded_bytes) long.
    fn encode(&self, plain: &[u8], encoded: &mut [u8]);

    /// Fills `plain`. The bytes of `encoded` come from a peer, and may be any.
    fn decode(&self, encoded: &[u8], plain: &mut [u8]);
}

/// Gives an encoding's codec for each element type that it serves.
pub(crate) type Family = fn(DType) -> Option<&'static dyn Codec>;
