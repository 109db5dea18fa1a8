//! The result of a started call, on its way from the thread that ends the call to the one that waits for it.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::Result;
use crate::callback::Source;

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
    /// When a caller began a long wait for these sends or receives.
    pub awaited_since: OnceLock<Instant>,
}

struct State {
    parts_left: usize,
    /// The first error of any part, or else what was received, if anything was.
    result: Result<Received>,
    waker: Option<(Waker, Source)>,
}

impl Completion {
    /// For a call of this many `parts`, such as a send and a receive.
    pub fn new(parts: usize) -> Self {
        let state = State { parts_left: parts, result: Ok(Received { from: 0, count: 0 }), waker: None };
        Self { done: false.into(), state: Mutex::new(state), changed: Condvar::new(), awaited_since: OnceLock::new() }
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
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| waker.wake()));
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

    /// Waits up to `patience` for another thread to complete the call.
    pub fn sleep(&self, patience: Duration) {
        self.changed.wait_while_for(&mut self.state.lock(), |state| state.parts_left > 0, patience);
    }

    /// Only for a call that is done.
    pub fn result(&self) -> Result<Received> {
        self.state.lock().result.clone()
    }
}
