//! Notices that a group has made no call for a while, so that it can give its memory back.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::handover::Wakeup;
use super::worker::Need;

/// A group is trimmed after one to two of these. Touching its pages afresh then costs far less than the pause did.
const PERIOD: Duration = Duration::from_secs(2);

/// The group has been used in this period.
const USED: u8 = 0;
/// It was last used in an earlier one.
const UNUSED: u8 = 1;
/// It holds nothing, and the timer is off, so that an idle group wakes no thread.
const TRIMMED: u8 = 2;

/// A timer that calls restart without reading a clock. The progress thread runs it.
pub(super) struct IdleTimer {
    state: AtomicU8,
    period_end: Mutex<Instant>,
}

impl IdleTimer {
    pub fn new() -> Self {
        Self { state: USED.into(), period_end: Mutex::new(Instant::now()) }
    }

    /// The group has been used.
    #[inline]
    pub fn restart(&self, wakeup: &Wakeup) {
        if self.state.load(Relaxed) != USED && self.state.swap(USED, SeqCst) == TRIMMED {
            wakeup.wake();
        }
    }

    /// Calls `trim` if the group has been idle for a whole period. If that says that something is left, it is called
    /// again after each further period.
    pub fn poll(&self, trim: impl FnOnce() -> bool) -> Need {
        if self.state.load(SeqCst) == TRIMMED {
            return Need::Nothing;
        }
        let (now, mut period_end) = (Instant::now(), self.period_end.lock());
        if now >= *period_end {
            *period_end = now + PERIOD;
            let was_idle = self.state.swap(UNUSED, SeqCst) == UNUSED;
            if was_idle && trim() && self.state.compare_exchange(UNUSED, TRIMMED, SeqCst, SeqCst).is_ok() {
                return Need::Nothing;
            }
        }
        Need::After(*period_end - now)
    }
}
