//! The result of a started call, on its way from the thread that ends the call to the one that waits for it.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::callback::Source;
use crate::{Result, unwind};

/// What a receive got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The sender.
    pub from: usize,
    /// How many elements came. They are at the start of the buffer, and the rest of it is as it was.
    pub count: usize,
}

/// Where the result of a call is left. It is done only once nothing refers to the call's memory.
pub(crate) struct Completion {
    done: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
    /// How long the call may go without moving.
    pub timeout: Duration,
    /// Whether the call is on its buffers' stream, or in a graph.
    pub is_queued: bool,
    /// Whether it is queued as kernels, which wait for those of other processes on the same device.
    pub takes_turns: bool,
    /// What a queued receive gets if it succeeds, which is known from the start.
    pub expected: Received,
    /// When a caller began a long wait for these sends or receives.
    pub awaited_since: OnceLock<Instant>,
}

struct State {
    parts_left: usize,
    /// The first error of any part, or else what was received, if anything was.
    result: Result<Received>,
    waker: Option<(Waker, Source)>,
    /// How many are waiting for the call, and when the first of them began.
    waiters: Option<(usize, Instant)>,
    /// How long it was waited for before that.
    waited: Duration,
    /// The end of the latest wait whose own limit is longer than the timeout.
    extended_until: Option<Instant>,
}

impl Completion {
    /// For a call of this many `parts`, such as a send and a receive.
    pub fn new(parts: usize, timeout: Duration) -> Self {
        let nothing = Received { from: 0, count: 0 };
        let state = State {
            parts_left: parts,
            result: Ok(nothing),
            waker: None,
            waiters: None,
            waited: Duration::ZERO,
            extended_until: None,
        };
        Self {
            done: false.into(),
            state: Mutex::new(state),
            changed: Condvar::new(),
            timeout,
            is_queued: false,
            takes_turns: false,
            expected: nothing,
            awaited_since: OnceLock::new(),
        }
    }

    /// Ends one part.
    pub fn complete(&self, outcome: Result<Option<Received>>) {
        let mut state = self.state.lock();
        if let (Ok(_), Some(result)) = (&state.result, outcome.transpose()) {
            state.result = result;
        }
        state.parts_left -= 1;
        if state.parts_left > 0 {
            return;
        }
        self.done.store(true, Release);
        let waker = state.waker.take();
        drop(state);
        self.changed.notify_all();
        if let Some((waker, source)) = waker {
            let _callback = source.enter();
            // A waker's panic must not unwind through calls that still use their callers' memory.
            let _ = unwind::catch(|| waker.wake());
        }
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.done.load(Acquire)
    }

    /// Has `waker` called, as a callback of `source`, when the call ends.
    pub fn set_waker(&self, waker: Waker, source: Source) {
        // The previous waker's `Drop` is a user's code, so it runs after the lock is released.
        let _previous = self.state.lock().waker.replace((waker, source));
    }

    /// Waits up to `limit` for another thread to complete the call.
    pub fn sleep(&self, limit: Duration) {
        self.changed.wait_while_for(&mut self.state.lock(), |state| state.parts_left > 0, limit);
    }

    /// Only for a call that is done.
    pub fn result(&self) -> Result<Received> {
        self.state.lock().result.clone()
    }
}

/// The time for which anyone has waited. A message's timeout counts only that, since programs post receives long before
/// they expect a message.
impl Completion {
    /// A thread or a task waits from `now` until it calls [`end_wait`](Self::end_wait).
    pub fn begin_wait(&self, now: Instant) {
        self.state.lock().waiters.get_or_insert((0, now)).0 += 1;
    }

    pub fn end_wait(&self, now: Instant) {
        let state = &mut *self.state.lock();
        match &mut state.waiters {
            Some((count @ 2.., _)) => *count -= 1,
            waiters => state.waited += waiters.take().map_or(Duration::ZERO, |(_, since)| now - since),
        }
    }

    /// A caller has chosen to wait for `limit` from `now`. If that is longer than the timeout, it takes its place.
    pub fn extend_timeout(&self, now: Instant, limit: Duration) {
        if limit > self.timeout {
            let until = &mut self.state.lock().extended_until;
            *until = now.checked_add(limit).max(*until);
        }
    }

    /// The time for which anyone has waited so far, unless the timeout is extended at present.
    pub fn waited(&self, now: Instant) -> Option<Duration> {
        let state = self.state.lock();
        let current = state.waiters.map_or(Duration::ZERO, |(_, since)| now - since);
        state.extended_until.is_none_or(|until| until < now).then_some(state.waited + current)
    }
}
