//! Keeps a user's code that a group runs from waiting for that group, or for the thread that it is holding up.
//!
//! A custom reduction, a waker and the interrupt hook may each run while their thread holds the group's locks. They are
//! marked here, so that taking a lock need not record who has it.

use std::time::Duration;

use super::Driver;
use super::runtime::Need;
use crate::callback::{CALLING_BACK, Source};
use crate::{Error, Result};

/// No link wakes a thread that stands in for the progress thread, so it polls.
const STAND_IN_NAP: Duration = Duration::from_millis(1);

impl Driver {
    pub fn source(&self) -> Source {
        Source(std::ptr::from_ref(self).addr())
    }

    /// Refuses `what`, such as "close", if this thread is in one of the group's callbacks.
    pub(super) fn check_not_calling_back(&self, what: &str) -> Result<()> {
        // A thread that is ending has lost its list, and is in no callback.
        if CALLING_BACK.try_with(|sources| sources.borrow().contains(&self.source())) != Ok(true) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "a group's own custom reduction, waker or interrupt hook cannot {what}: the group is waiting for it to return"
        )))
    }

    /// How much of `nap` a thread that waits for this group may sleep. In another group's callback it may be the
    /// progress thread, or hold a lock that that needs, so it first does that thread's work for this group.
    pub(super) fn stand_in(&self, nap: Duration) -> Duration {
        if CALLING_BACK.try_with(|sources| sources.borrow().is_empty()) != Ok(false) {
            return nap;
        }
        let need = self.serve_collectives(true).min(self.serve_messages(true));
        self.runtime.wake();
        if need == Need::Now { Duration::ZERO } else { nap.min(STAND_IN_NAP) }
    }
}
