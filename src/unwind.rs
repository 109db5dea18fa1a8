//! Stops a panic before it unwinds through a call that still uses its caller's memory, or ends a shared thread.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `work`, and gives the message of its panic if it has one. Unlike `catch_unwind`, it lets nothing through: the
/// panic's payload is a user's value, whose `Drop` may panic too.
#[inline(always)]
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(into_message)
}

#[cold]
fn into_message(payload: Box<dyn Any + Send>) -> String {
    let text = payload.downcast_ref::<&str>().copied();
    let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str)).unwrap_or("(not text)").to_owned();
    // A second payload is leaked, since dropping it could go on for ever.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
    text
}
