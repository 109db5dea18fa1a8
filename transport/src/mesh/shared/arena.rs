//! Finds room in an outbox for large payloads.
//!
//! It takes the lowest gap that fits, so a steady exchange keeps reusing the same few cache-warm pages, and one slow
//! reader holds up no space but its own frames'. Huge pages are not used: they gained nothing on two ranks, and cost
//! 11 to 26% on eight.

use super::outbox::{ARENA_BYTES, LINE_BYTES};
use crate::frame::MAX_FRAME_BYTES;

/// The most that may be unread at once: what one slot of the executor may send, and as much again so that the next can
/// begin. The arena is larger still, so that a gap is found however the unread payloads are scattered.
const BUDGET_BYTES: usize = 2 * MAX_FRAME_BYTES;
/// Up to here payloads are simply appended. Looking for released ones costs a cache miss for each reader.
const APPEND_BYTES: usize = 32 << 10;

/// A payload that `reader` has yet to release.
#[derive(Clone, Copy, Debug)]
struct Extent {
    start: usize,
    end: usize,
    reader: usize,
    sequence: u32,
}

/// The payloads in use, by rising address. One that has several readers is listed once for each.
#[derive(Debug, Default)]
pub struct Arena(Vec<Extent>);

impl Arena {
    /// The offset of a free gap of `bytes`, unless readers must release something first.
    #[inline]
    pub fn find(&mut self, bytes: usize, is_released: impl Fn(usize, u32) -> bool) -> Option<usize> {
        let top = self.0.last().map_or(0, |extent| extent.end);
        if top + bytes <= APPEND_BYTES {
            return Some(top);
        }
        self.forget_released(is_released);
        let (mut gap, mut end, mut used) = (None, 0, 0);
        for extent in &self.0 {
            if extent.start >= end + bytes {
                gap.get_or_insert(end);
            }
            used += extent.end - extent.start.max(end);
            end = extent.end;
        }
        let start = gap.unwrap_or(end);
        (used + bytes <= BUDGET_BYTES && start + bytes <= ARENA_BYTES).then_some(start)
    }

    /// Frees the payloads whose readers have released them.
    pub fn forget_released(&mut self, is_released: impl Fn(usize, u32) -> bool) {
        self.0.retain(|extent| !is_released(extent.reader, extent.sequence));
    }

    /// The reader and sequence number of each frame that may still take up room.
    pub fn frames(&self) -> impl Iterator<Item = (usize, u32)> {
        self.0.iter().map(|extent| (extent.reader, extent.sequence))
    }

    /// Keeps a gap that [`find`](Self::find) gave until `reader` has released its frame of this `sequence` number.
    #[inline]
    pub fn occupy(&mut self, start: usize, bytes: usize, reader: usize, sequence: u32) {
        let place = self.0.iter().rposition(|extent| extent.start <= start).map_or(0, |index| index + 1);
        self.0.insert(place, Extent { start, end: start + bytes.next_multiple_of(LINE_BYTES), reader, sequence });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn unreleased_payloads_never_overlap(
            frames in prop::collection::vec((prop_oneof![97..3000usize, 97..=MAX_FRAME_BYTES], 0..4usize), 1..200),
        ) {
            let mut arena = Arena::default();
            let mut live: Vec<(u32, std::ops::Range<usize>)> = Vec::new();
            for (sequence, (bytes, releases)) in (0..).zip(frames) {
                for _ in 0..releases.min(live.len()) / 2 {
                    live.swap_remove(bytes % live.len());
                }
                match arena.find(bytes, |_, sequence| live.iter().all(|(held, _)| *held != sequence)) {
                    Some(start) => {
                        prop_assert!(live.iter().all(|(_, held)| held.end <= start || start + bytes <= held.start));
                        (0..2).for_each(|reader| arena.occupy(start, bytes, reader, sequence));
                        live.push((sequence, start..start + bytes));
                    }
                    None => {
                        let held: usize = live.iter().map(|(_, held)| held.len()).sum();
                        prop_assert!(held + bytes > MAX_FRAME_BYTES, "a round's worth must fit");
                    }
                }
            }
        }
    }
}
