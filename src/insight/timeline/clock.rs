//! Rank 0's clock, as another rank can know it. Times are in nanoseconds, each from its own rank's epoch.

/// How fast two hosts' clocks are taken to part: 50 µs a second, which is a poor quartz.
const DRIFT_DIVISOR: i64 = 20_000;

/// The best reading so far. Until there is one the two epochs are taken as equal, since ranks start together.
pub(crate) struct Clock {
    offset: i64,
    /// By how much the offset may have been wrong when it was read, and when that was.
    doubt: i64,
    read_at: i64,
    /// Whether rank 0 is on another host.
    drifts: bool,
}

impl Clock {
    pub fn new(drifts: bool) -> Self {
        Self { offset: 0, doubt: i64::MAX, read_at: 0, drifts }
    }

    /// Rank 0's clock showed `theirs` at some time between `asked` and `answered`.
    pub fn observe(&mut self, asked: i64, theirs: i64, answered: i64) {
        let drift = if self.drifts { (answered - self.read_at) / DRIFT_DIVISOR } else { 0 };
        let doubt = (answered - asked) / 2;
        if doubt <= self.doubt.saturating_add(drift) {
            (self.offset, self.doubt, self.read_at) = (theirs.saturating_sub(asked + doubt), doubt, answered);
        }
    }

    /// What rank 0's clock showed when this rank's showed `ours`.
    pub fn translate(&self, ours: i64) -> i64 {
        ours.saturating_add(self.offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000_000;

    #[test]
    fn the_quickest_answer_wins_until_drift_may_have_spoilt_it() {
        for (drifts, expected) in [(false, 7 * SECOND), (true, 7 * SECOND + 300_000)] {
            let mut clock = Clock::new(drifts);
            clock.observe(0, 7 * SECOND + 900_000, 1_000_000);
            clock.observe(2_000_000, 7 * SECOND + 2_010_000, 2_020_000);
            clock.observe(3_000_000, 7 * SECOND + 3_000_100, 3_500_000);
            assert_eq!(clock.translate(0), 7 * SECOND);
            clock.observe(10 * SECOND, 17 * SECOND + 350_000, 10 * SECOND + 100_000);
            assert_eq!(clock.translate(0), expected);
        }
    }
}
