//! Calls on device memory.

use crate::call::Call;

/// Refuses a call whose device buffers cannot be used.
pub(crate) fn check(_: &Call) -> Result<(), String> {
    Err("this build of allhands cannot use device buffers".into())
}

/// How many devices can be used.
pub(crate) fn count() -> usize {
    0
}
