//! Plans a call when it is made, so that its copies can go on its stream long before the engine gets to it.

use std::sync::Arc;
use std::time::Duration;

use super::cache::Cache;
use super::call::Call;
use super::planner::Planner;
use crate::device::{QueuedCall, StreamQueue};
use crate::{Error, ErrorKind, Result};

/// The callers' side of a group's queued calls. Its planner is a copy of the engine's, so both find the same programs.
pub(crate) struct Queue {
    planner: Planner,
    programs: Cache,
    streams: StreamQueue,
}

impl Queue {
    pub(super) fn new(planner: Planner, cache_entries: usize, streams: StreamQueue) -> Self {
        Self { planner, programs: Cache::new(cache_entries), streams }
    }

    /// Pins what `call` needs, or says why it cannot be queued. See [`StreamQueue::prepare`].
    pub fn prepare(&mut self, call: &Call, timeout: Duration) -> Result<Arc<QueuedCall>> {
        check_reduction(call)?;
        let job = self.programs.find(call, || self.planner.compile(call)).job(call);
        self.streams.prepare(job, call.fold(), timeout)
    }

    /// Puts `call` on its stream. If that fails, `fail` must make the call fail, and this waits for the part that is
    /// there.
    ///
    /// # Safety
    /// `queued` is what [`prepare`](Self::prepare) last returned, for `call`, which has been started. It and the call's
    /// buffers last until it has succeeded or is drained.
    pub unsafe fn put(&mut self, call: &Call, queued: &QueuedCall, fail: impl FnOnce(&Error)) {
        let job = self.programs.latest().job(call);
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { self.streams.put(queued, job) } {
            fail(&error);
            self.streams.abandon(queued, job);
        }
    }

    /// Adds `call` to the graph that its stream is capturing. See [`StreamQueue::capture`].
    ///
    /// # Safety
    /// Its buffers are valid whenever the graph runs.
    pub unsafe fn capture(&mut self, call: &Call, timeout: Duration) -> Result<Arc<QueuedCall>> {
        check_reduction(call)?;
        let job = self.programs.find(call, || self.planner.compile(call)).job(call);
        // SAFETY: the caller's promise.
        unsafe { self.streams.capture(job, call.fold(), timeout) }
    }
}

/// A user's function could call the driver, or wait for a thread that does, while the stream waits for it.
fn check_reduction(call: &Call) -> Result<()> {
    call.custom_reduction().map_or(Ok(()), |_| Err(Error::new(ErrorKind::Device, [], "it has a custom reduction")))
}
