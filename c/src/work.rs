//! Calls that have been started.

use std::ffi::c_int;

use allhands::{Received, Started, Work};

use crate::arguments::required;
use crate::error::{Result, allhands_error, guard};

/// A call in progress. Each must be passed to `allhands_wait` once, which may be after its group is closed.
pub struct allhands_work(Box<dyn Pending>);

/// What a receive got.
#[repr(C)]
pub struct allhands_received {
    /// The sender.
    pub from: c_int,
    /// How many elements came. They are at the start of the buffer.
    pub count: usize,
}

/// Whether `allhands_wait` would return at once.
#[unsafe(no_mangle)]
pub extern "C" fn allhands_is_done(work: Option<&allhands_work>) -> bool {
    work.is_none_or(|work| work.0.is_done())
}

/// Waits for a call to end, and frees `work` even if it failed. A receive fills `received`, unless that is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_wait(
    work: Option<Box<allhands_work>>,
    received: *mut allhands_received,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    guard(|| required("work", work)?.0.wait().map(|result| unsafe { report(result, received) }))
}

/// `place` must be null or writable.
pub(crate) unsafe fn report(received: Option<Received>, place: *mut allhands_received) {
    if let Some(received) = received.filter(|_| !place.is_null()) {
        // SAFETY: the caller's promise.
        unsafe { place.write(allhands_received { from: received.from as c_int, count: received.count }) };
    }
}

/// Leaves the call in `place`, if it began. `received` finds what a receive got in the call's result.
pub(crate) fn hand_over<B: Send + 'static, T: 'static>(
    started: Started<B, T>,
    received: fn(T) -> Option<Received>,
    place: &mut *mut allhands_work,
) -> Result<()> {
    *place = Box::into_raw(Box::new(allhands_work(Box::new((started?, received)))));
    Ok(())
}

/// A [`Work`] with the types of its buffers erased.
trait Pending {
    fn is_done(&self) -> bool;
    fn wait(self: Box<Self>) -> Result<Option<Received>>;
}

impl<B: Send + 'static, T> Pending for (Work<B, T>, fn(T) -> Option<Received>) {
    fn is_done(&self) -> bool {
        self.0.is_done()
    }

    fn wait(self: Box<Self>) -> Result<Option<Received>> {
        let (work, received) = *self;
        Ok(received(work.wait()?))
    }
}
