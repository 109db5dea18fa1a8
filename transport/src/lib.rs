//! Moves bytes between ranks, and finds out who has failed. It knows no collective and no element type.

mod copy;
pub mod elastic;
mod endpoint;
mod fault;
pub mod fork;
mod frame;
mod heap;
mod journal;
mod membership;
mod mesh;
pub mod net;
pub mod os;
mod pool;
pub mod rendezvous;
pub mod roster;
mod selector;
#[cfg(test)]
#[path = "../../tests/common/skip.rs"]
mod skip;
pub mod store;
mod sync;
#[cfg(test)]
mod testing;
pub mod watch;

pub use copy::{CachePolicy, copy, demote, is_amd};
pub use endpoint::Endpoint;
pub use fault::{Fault, Whereabouts};
pub use frame::{Header, MAX_FRAME_BYTES, Run, Stamp};
pub use heap::Allocation;
pub use journal::{Journal, KEPT_CALLS};
pub use membership::Membership;
pub use mesh::{Lend, Lending, LinkError, LinkErrorKind, Mesh, MeshOptions, Waiting, Windows, can_share_memory};
pub use net::{MAX_STREAMS, Pipe};
pub use pool::{ForeignPool, ThreadLimit, ThreadPool};
pub use selector::{Selector, SelectorHandle};
use sync::lock;
pub use sync::spawn_thread;
