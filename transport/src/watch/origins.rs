//! Ends floods.
//!
//! A rank remembers only so many ended groups, so what it knows cannot tell it whether a message about one is news.
//! The backlog of a rank that was stopped would go round for ever. Each such message therefore has a serial number.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Who began a flood, and how many it had begun by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub(super) rank: usize,
    serial: u64,
}

/// The floods that have been seen from each rank.
#[derive(Default)]
pub(super) struct Origins(BTreeMap<usize, Window>);

/// A new link lets a flood overtake earlier ones, so the latest serial alone will not do.
#[derive(Default)]
struct Window {
    latest: u64,
    /// Bit `n` is for the serial `latest - n`. Any older one counts as seen.
    seen: u128,
}

impl Origins {
    /// The origin of the next flood that `rank` begins.
    pub fn next(&self, rank: usize) -> Origin {
        Origin { rank, serial: self.0.get(&rank).map_or(0, |window| window.latest.saturating_add(1)) }
    }

    /// Counts a flood as seen, and says whether this is the first time.
    pub fn admit(&mut self, Origin { rank, serial }: Origin) -> bool {
        let shifted = |bits: u128, places: u64| if places < u128::BITS.into() { bits << places } else { 0 };
        let window = self.0.entry(rank).or_default();
        window.seen = shifted(window.seen, serial.saturating_sub(window.latest));
        window.latest = window.latest.max(serial);
        let unseen = shifted(1, window.latest - serial) & !window.seen;
        window.seen |= unseen;
        unseen != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_flood_is_admitted_once_even_out_of_order() {
        let mut origins = Origins::default();
        let serials = [0, 0, 3, 1, 3, 1, 2, 500, 4, 499, u64::MAX, 501];
        let admitted = serials.into_iter().filter(|&serial| origins.admit(Origin { rank: 1, serial }));
        assert_eq!(admitted.collect::<Vec<_>>(), [0, 3, 1, 2, 500, 499, u64::MAX]);
        assert!(origins.admit(origins.next(2)) && origins.admit(origins.next(2)));
    }
}
