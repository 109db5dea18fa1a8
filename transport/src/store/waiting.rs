//! Deadlines, and waiting for stores that cannot announce a change.

use std::io;
use std::time::{Duration, Instant};

/// The instant `patience` from now, for any patience up to `Duration::MAX`.
pub(crate) fn deadline_after(patience: Duration) -> Instant {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    Instant::now() + patience.min(CENTURY)
}

pub(crate) fn time_until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

/// Calls `look` until it finds something or `patience` runs out, for stores that cannot announce a change.
///
/// Each pause is an eighth of the time waited so far, which bounds both the delay added and the load.
pub(super) fn poll<T>(patience: Duration, mut look: impl FnMut() -> io::Result<Option<T>>) -> io::Result<Option<T>> {
    let start = Instant::now();
    loop {
        let found = look()?;
        let waited = start.elapsed();
        if found.is_some() || waited >= patience {
            return Ok(found);
        }
        let pause = (waited / 8).clamp(Duration::from_millis(2), Duration::from_millis(100));
        std::thread::sleep(pause.min(patience - waited));
    }
}
