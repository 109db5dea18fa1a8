//! How a thread waits: spin, then yield, then sleep.

use std::time::{Duration, Instant};
use std::{hint, thread};

/// For this long a wait keeps its core, since a peer that is running answers within microseconds.
const KEEP_CORE: Duration = Duration::from_micros(20);
/// Reading the clock costs about as much as trying a link in shared memory.
const SPINS_PER_CLOCK: u32 = 16;

/// How long a caller waits before it sleeps. Waking costs tens of microseconds, which is then a small part of the wait.
pub(crate) const CALLER_SPIN: Duration = Duration::from_millis(1);
/// The same for the progress thread, which takes its time from the user's computation.
pub(crate) const WORKER_SPIN: Duration = Duration::from_micros(50);

/// The time since anything last moved. A wait that ends within a few tries never reads the clock.
pub(crate) struct Backoff {
    crowded: bool,
    spins: u32,
    since: Option<Instant>,
    /// Whether the last [`spin`](Self::spin) read the clock, and found the wait long.
    is_long: bool,
}

impl Backoff {
    /// A host is `crowded` if its ranks outnumber its cores, so that the awaited peer may need this thread's.
    #[inline]
    pub fn new(crowded: bool) -> Self {
        Self { crowded, spins: 0, since: None, is_long: false }
    }

    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.crowded
    }

    #[inline]
    pub fn reset(&mut self) {
        (self.spins, self.since) = (0, None);
    }

    pub fn waited(&mut self) -> Duration {
        self.since().elapsed()
    }

    /// When the wait began, if the last [`spin`](Self::spin) found it long enough to be worth measuring.
    #[inline]
    pub fn long_since(&self) -> Option<Instant> {
        self.since.filter(|_| self.is_long)
    }

    /// When the wait began, as far as is known.
    pub fn since(&mut self) -> Instant {
        *self.since.get_or_insert_with(Instant::now)
    }

    /// Lets a moment pass, unless the wait has outlasted `budget` and it is time to sleep.
    #[inline]
    pub fn spin(&mut self, budget: Duration) -> bool {
        self.spins += 1;
        if !self.crowded && self.spins < SPINS_PER_CLOCK {
            self.is_long = false;
            hint::spin_loop();
            return true;
        }
        let waited = self.waited();
        self.is_long = waited >= KEEP_CORE;
        if waited >= budget {
            self.spins = SPINS_PER_CLOCK;
            return false;
        }
        if self.crowded || self.is_long {
            thread::yield_now();
        }
        self.spins = 0;
        true
    }
}
