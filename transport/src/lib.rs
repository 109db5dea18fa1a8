//! Moves bytes between ranks, and finds out who has failed. It knows no collective and no element type.

mod copy;
mod endpoint;
mod fault;
pub mod fork;
mod frame;
mod journal;
mod membership;
mod mesh;
pub mod net;
pub mod os;
mod pool;
pub mod rendezvous;
pub mod roster;
mod selector;
pub mod store;
pub mod watch;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use copy::CachePolicy;
pub use endpoint::Endpoint;
pub use fault::{Fault, Whereabouts};
pub use frame::{Header, MAX_FRAME_BYTES, Run, Stamp};
pub use journal::{Journal, KEPT_CALLS};
pub use membership::Membership;
pub use mesh::{Lend, LinkError, LinkErrorKind, MAX_STREAMS, Mesh, MeshOptions, Pipe, Windows, can_share_memory};
pub use pool::ThreadPool;
pub use selector::{Selector, SelectorHandle};

/// Locks `mutex` even if a thread panicked with it, so that a group can still be failed and closed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
