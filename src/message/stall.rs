//! When a send or a receive times out.
//!
//! Its timeout runs only while someone waits for it, and starts afresh whenever it or a transfer **ahead** of it moves.
//! Until it is matched, those ahead are the earlier transfers with the same peer and direction. From then on the later
//! ones count too, since the data of matched messages crosses a link one message at a time, in the order of matching.

use std::time::{Duration, Instant};

use crate::completion::Completion;

/// How long one transfer has been standing still. Only the progress thread measures it, before it sleeps or about ten
/// times a second, so that moving data needs no clock.
#[derive(Default)]
pub(super) struct Stall(Option<Start>);

struct Start {
    at: Instant,
    /// How long the call had been waited for by then. It is cleared while the timeout is extended, and read afresh
    /// after that.
    waited: Option<Duration>,
}

/// The length of a stall.
#[derive(Default)]
pub(super) struct Stalled {
    pub total: Duration,
    /// The part that counts towards the timeout.
    pub counted: Duration,
}

/// The oldest transfer that has moved in one direction of a link, by its number, since stalls were last measured.
#[derive(Clone, Copy, Default)]
pub(super) struct Movement(Option<u64>);

impl Stall {
    /// Ends the stall.
    pub fn reset(&mut self) {
        self.0 = None;
    }

    /// Measures the stall of a transfer that ends in `completion`. If a close is waiting for the transfer,
    /// `closing_since` is when that began.
    pub fn measure(&mut self, completion: &Completion, closing_since: Option<Instant>, now: Instant) -> Stalled {
        let waited = completion.waited(now);
        let start = self.0.get_or_insert(Start { at: now, waited });
        let by_callers = match waited {
            Some(waited) => waited.saturating_sub(*start.waited.get_or_insert(waited)),
            None => {
                start.waited = None;
                Duration::ZERO
            }
        };
        let by_close = closing_since.map_or(Duration::ZERO, |since| now - since.max(start.at));
        Stalled { total: now - start.at, counted: by_callers.max(by_close) }
    }
}

impl Movement {
    /// The transfer of this `number` has moved.
    #[inline]
    pub fn note(&mut self, number: u64) {
        self.0 = Some(self.0.map_or(number, |oldest| oldest.min(number)));
    }

    /// Whether any transfer has moved.
    pub fn is_any(self) -> bool {
        self.0.is_some()
    }

    /// Whether the transfer of this `number` has moved, or an earlier one.
    pub fn reaches(self, number: u64) -> bool {
        self.0.is_some_and(|oldest| oldest <= number)
    }
}
