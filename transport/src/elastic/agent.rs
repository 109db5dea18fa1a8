//! The thread that gives the agreement its sockets and its clock, and answers for a rank that is busy.

use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Waker};

use super::agreement::{Agreement, Outcome};
use super::error::ChangeError;
use super::links::{Links, WAKER};
use crate::fork::{self, Guarded};
use crate::net::AgentConnector;
use crate::store::time_until;
use crate::sync::{lock, spawn_thread};

/// Dropping it closes its port, by which the others know that it is gone.
pub(super) struct Agent {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    generation: u64,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    waker: Waker,
}

struct State {
    agreement: Agreement,
    last_failure: String,
    is_stopping: bool,
}

impl Agent {
    pub fn start(agreement: Agreement, connector: AgentConnector, silence_limit: Duration) -> io::Result<Self> {
        let poll = Guarded::new(Poll::new()?);
        let waker = Waker::new(poll.registry(), WAKER)?;
        let links = Links::new(connector, poll.registry().try_clone()?, silence_limit)?;
        let state = Mutex::new(State { agreement, last_failure: String::new(), is_stopping: false });
        let shared = Arc::new(Shared { state, changed: Condvar::new(), waker });
        let served = shared.clone();
        let thread = spawn_thread("allhands-agent", move || served.serve(poll, links))?;
        Ok(Self { shared, thread: Some(thread), generation: fork::generation() })
    }

    pub fn tell(&self, change: impl FnOnce(&mut Agreement)) {
        change(&mut lock(&self.shared.state).agreement);
        // This fails only when the thread is already woken.
        let _ = self.shared.waker.wake();
    }

    pub fn waiting(&self) -> usize {
        lock(&self.shared.state).agreement.waiting()
    }

    /// Why a peer was last given up.
    pub fn last_failure(&self) -> String {
        lock(&self.shared.state).last_failure.clone()
    }

    /// Waits up to `patience` for an outcome.
    pub fn wait(&self, patience: Duration) -> Result<Option<Outcome>, ChangeError> {
        if self.thread.as_ref().is_none_or(JoinHandle::is_finished) {
            return Err(ChangeError::System("the thread allhands-agent has met a panic".into()));
        }
        let Shared { state, changed, .. } = &*self.shared;
        let waited = changed.wait_timeout_while(lock(state), patience, |state| !state.agreement.has_outcome());
        Ok(waited.unwrap_or_else(PoisonError::into_inner).0.agreement.take_outcome())
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.generation != fork::generation() {
            // The thread is the parent's, and so is whoever the waker would wake.
            return std::mem::forget(thread);
        }
        lock(&self.shared.state).is_stopping = true;
        let _ = self.shared.waker.wake();
        // A panic there has been printed already.
        let _ = thread.join();
    }
}

impl Shared {
    fn serve(&self, mut poll: Guarded<Poll>, mut links: Links) {
        let mut events = Events::with_capacity(256);
        loop {
            let mut state = lock(&self.state);
            if state.is_stopping {
                return;
            }
            let deadline =
                links.advance(&mut state.agreement, events.iter().map(|event| event.token()), Instant::now());
            if state.agreement.has_outcome() {
                state.last_failure.clone_from(&links.last_failure);
                self.changed.notify_all();
            }
            drop(state);
            // What came while this process was stopped must be read before any timer fires.
            let is_interrupted = |error: io::Error| error.kind() == io::ErrorKind::Interrupted;
            while poll.poll(&mut events, deadline.map(time_until)).is_err_and(is_interrupted) {}
        }
    }
}
