//! Joining on a thread of its own.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use super::joining::Config;
use crate::{Error, Group, Result};

/// A group that is forming in the background. Dropping this gives up.
#[derive(Debug)]
#[must_use]
pub struct Connecting {
    thread: Option<JoinHandle<Result<Group>>>,
    aborted: Arc<AtomicBool>,
}

impl Connecting {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Gives up, and tells the ranks that have come so far. [`wait`](Self::wait) then returns promptly, with
    /// [`ErrorKind::Aborted`](crate::ErrorKind::Aborted) unless the group had already formed.
    pub fn abort(&self) {
        self.aborted.store(true, Relaxed);
    }

    /// Waits for the group.
    pub fn wait(mut self) -> Result<Group> {
        let thread = self.thread.take().expect("only `wait` and `drop` take the thread");
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub(crate) fn start(config: Config) -> Result<Self> {
        let aborted = Arc::<AtomicBool>::default();
        let flag = aborted.clone();
        let thread = allhands_transport::spawn_thread("allhands-connect", move || config.connect(&flag));
        Ok(Self { thread: Some(thread.map_err(|error| Error::system("join", &error))?), aborted })
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.abort();
            let _ = thread.join();
        }
    }
}
