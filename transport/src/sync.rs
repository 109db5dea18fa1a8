//! Locks and threads, as this project uses them.

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

/// Locks `mutex` even if a thread panicked with it, so that a group can still be failed and closed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread of this `name`. The system's own error says only that a resource is unavailable, so the one
/// returned here says which, and where its limits are set.
pub fn spawn_thread<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    thread::Builder::new().name(name.into()).spawn(body).map_err(|error| {
        let text = format!(
            "the system refused the thread {name}: {error}; raise the limit on threads (`ulimit -u`, or a \
             container's pids limit) or on memory"
        );
        io::Error::new(error.kind(), text)
    })
}
