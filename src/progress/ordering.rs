//! A group whose collectives take their place in streams or graphs, and the thread that runs them.
//!
//! A stream that is waiting for such a call can block any thread that calls the driver, or that needs a lock which
//! such a thread holds. The rank's progress thread does call it, for other groups and for messages. So this group's
//! collectives have a thread of their own.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::backoff::CALLER_SPIN;
use super::collectives::Collectives;
use super::context::Context;
use super::replays::{Captured, Replays};
use super::worker::{Need, Worker};
use crate::collective::{Call, Queue};
use crate::completion::Completion;
use crate::device::QueuedCall;
use crate::{Error, Result, callback};

pub(super) struct StreamOrder {
    context: Arc<Context>,
    pub worker: Arc<Worker>,
    /// It is locked while a call is queued, so that streams get calls in the order in which the engine does. The
    /// worker never locks it. This and the next are gone once the group is closed.
    queue: Mutex<Option<Queue>>,
    /// No driver function is called under this lock.
    replays: Mutex<Option<Replays>>,
}

impl StreamOrder {
    pub fn start(context: Arc<Context>, queue: Queue) -> io::Result<Self> {
        // A stream waits for this thread as a program does for a caller.
        let worker = Arc::new(Worker::start("allhands-queue", CALLER_SPIN, context.runtime.crowded)?);
        Ok(Self { context, worker, queue: Mutex::new(Some(queue)), replays: Mutex::new(Some(Replays::new())) })
    }

    /// Starts `call` and puts it on its stream, unless it has to be staged. Its buffers must last until it has ended.
    pub fn try_queue(
        &self,
        call: &Call,
        timeout: Duration,
        collectives: &Collectives,
    ) -> Result<Option<Arc<Completion>>> {
        check_not_in_callback()?;
        // A staged call shows the error, where a queued one would hide it.
        if self.context.membership().fault().is_some() || self.context.draining.error().is_some() {
            return Ok(None);
        }
        let mut queue = self.queue.lock();
        let queue = queue.as_mut().ok_or_else(|| self.context.closed_error())?;
        let staged = |reason: &Error| tracing::debug!(call = %call.signature, %reason, "staged, not queued");
        let Ok(queued) = queue.prepare(call, timeout).inspect_err(staged) else { return Ok(None) };
        let completion = queued_completion(&queued, timeout);
        // The host's side comes first, since a stream with a lot of work takes more only as that is done.
        collectives.start(Call { queued: Some(queued.clone()), ..call.clone() }, completion.clone())?;
        let fail = |error: &Error| _ = self.context.reporter.raise(error.kind(), &format!("met {error}"));
        // SAFETY: it was just prepared. The call ends only when it has succeeded or is drained, and keeps `queued`.
        unsafe { queue.put(call, &queued, fail) };
        Ok(Some(completion))
    }

    /// Adds `call` to the graph that its stream is capturing, and returns a completion that is done.
    pub fn capture(&self, call: &Call, timeout: Duration) -> Result<Arc<Completion>> {
        check_not_in_callback()?;
        let mut queue = self.queue.lock();
        let queue = queue.as_mut().ok_or_else(|| self.context.closed_error())?;
        // SAFETY: whoever made a group for graphs has vouched for the buffers of its calls.
        let queued = unsafe { queue.capture(call, timeout) }
            .map_err(|error| error.within(format_args!("{} cannot be captured", call.signature.name())))?;
        let completion = queued_completion(&queued, timeout);
        match &mut *self.replays.lock() {
            Some(replays) => replays.add(Captured { call: call.clone(), queued, timeout }),
            None => {
                queued.release();
                return Err(self.context.closed_error());
            }
        }
        self.worker.wakeup.wake();
        completion.complete(Ok(None));
        Ok(completion)
    }

    /// Does one step on the worker. See [`Serve`](super::worker::Serve).
    pub fn serve(&self, may_sleep: bool, collectives: &Collectives) -> Need {
        let need = collectives.serve(may_sleep);
        if collectives.has_started_calls() {
            return need;
        }
        let mut replays = self.replays.lock();
        match replays.as_mut().map_or(Err(Need::Nothing), Replays::poll) {
            Ok(Captured { call, queued, timeout }) => {
                let call = Call { queued: Some(queued.clone()), ..call.clone() };
                if collectives.start(call, queued_completion(queued, *timeout)).is_err() {
                    self.context.draining.release(&**queued, &self.cut_replay_error());
                }
                Need::Now
            }
            Err(later) => need.min(later),
        }
    }

    /// Ends the worker, and frees the graphs from waiting for it. No call may be left, nor be started any more.
    pub fn stop(&self) {
        self.worker.stop();
        let replays = self.replays.lock().take();
        for queued in replays.iter().flat_map(Replays::calls) {
            if queued.take_replay() {
                self.context.draining.release(queued, &self.cut_replay_error());
            }
            queued.release();
        }
        // A caller that has the queue may be blocked in the driver.
        drop(self.queue.try_lock().and_then(|mut queue| queue.take()));
    }

    fn cut_replay_error(&self) -> Error {
        self.context.closed_error().within("a graph's replay failed")
    }
}

/// A callback may be running on the worker, which must not call the driver.
fn check_not_in_callback() -> Result<()> {
    if !callback::is_running() {
        return Ok(());
    }
    Err(Error::invalid("a custom reduction, waker or interrupt hook cannot start a call in stream order"))
}

fn queued_completion(call: &QueuedCall, timeout: Duration) -> Arc<Completion> {
    let mut completion = Completion::new(1, timeout);
    (completion.is_queued, completion.takes_turns) = (true, call.takes_turns());
    Arc::new(completion)
}
