//! The unit that links carry: a fixed header, then a payload.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The largest payload of one frame.
pub const MAX_FRAME_BYTES: usize = 4 << 20;

/// Says which call a frame belongs to, so that no rank consumes the bytes of another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// The call's place in its group's order.
    pub number: u64,
    /// What the call is. The transport only compares it.
    pub signature: [u64; 2],
}

/// What precedes a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The call that the frame belongs to.
    pub stamp: Stamp,
    /// The length of the payload.
    pub bytes: usize,
}

impl Header {
    /// The length of an encoded header.
    pub const BYTES: usize = 32;

    /// Four little-endian words: number, signature, payload length.
    #[inline]
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let Stamp { number, signature: [first, second] } = self.stamp;
        bytemuck::cast([number, first, second, self.bytes as u64].map(u64::to_le))
    }

    /// Reads a header, unless it announces more than [`MAX_FRAME_BYTES`].
    #[inline]
    pub fn decode(encoded: [u8; Self::BYTES]) -> Option<Self> {
        let [number, first, second, bytes] = bytemuck::cast::<_, [u64; 4]>(encoded).map(u64::from_le);
        let stamp = Stamp { number, signature: [first, second] };
        (bytes <= MAX_FRAME_BYTES as u64).then_some(Self { stamp, bytes: bytes as usize })
    }
}

/// A contiguous piece of a payload. It is only an address: whoever passes it to an `unsafe` function vouches for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The first byte.
    pub data: *mut u8,
    /// The length.
    pub bytes: usize,
}

// SAFETY: a `Run` gives no access to the memory that it names.
unsafe impl Send for Run {}
// SAFETY: as above.
unsafe impl Sync for Run {}

impl Run {
    /// The total length of `runs`.
    #[inline(always)]
    pub fn total(runs: &[Run]) -> usize {
        if let [run] = runs { run.bytes } else { runs.iter().map(|run| run.bytes).sum() }
    }

    /// Whether any byte is in both.
    pub(crate) fn overlaps(self, other: Run) -> bool {
        let end = |run: Run| run.data.addr() + run.bytes;
        self.data.addr().max(other.data.addr()) < end(self).min(end(other))
    }

    /// The parts of `runs` that hold `range` of the payload, none of them empty.
    #[inline]
    pub(crate) fn slice(runs: &[Run], range: Range<usize>) -> impl Iterator<Item = Run> {
        let mut end = 0;
        runs.iter().filter_map(move |run| {
            let start = end;
            end += run.bytes;
            let (from, to) = (range.start.max(start), range.end.min(end));
            (from < to).then(|| Run { data: run.data.wrapping_add(from - start), bytes: to - from })
        })
    }

    /// Each of `runs`, with its offset in the payload.
    #[inline]
    pub(crate) fn placed(runs: &[Run]) -> impl Iterator<Item = (usize, Run)> {
        runs.iter().scan(0, |offset, &run| Some((std::mem::replace(offset, *offset + run.bytes), run)))
    }

    /// Fills `runs`, in order, from `source`.
    ///
    /// # Safety
    /// The runs are writable, and `source` is readable for their total length and overlaps none of them.
    #[inline]
    pub unsafe fn scatter(source: *const u8, runs: &[Run]) {
        for (offset, run) in Run::placed(runs) {
            // SAFETY: the caller's promise.
            unsafe { run.data.copy_from_nonoverlapping(source.add(offset), run.bytes) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encoding_is_four_little_endian_words() {
        let header = Header { stamp: Stamp { number: 0x0102, signature: [3, 4] }, bytes: 5 };
        let mut expected = [0; Header::BYTES];
        (expected[0], expected[1], expected[8], expected[16], expected[24]) = (2, 1, 3, 4, 5);
        assert_eq!(header.encode(), expected);
        assert_eq!(Header::decode(expected), Some(header));
    }

    #[test]
    fn an_oversized_length_is_refused() {
        let sized = |bytes| Header::decode(Header { stamp: Stamp::default(), bytes }.encode());
        assert!(sized(MAX_FRAME_BYTES).is_some());
        assert_eq!(sized(MAX_FRAME_BYTES + 1), None);
    }
}
