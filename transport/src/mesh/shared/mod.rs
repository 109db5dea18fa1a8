//! Links between ranks of one host, through shared memory.
//!
//! Each rank writes frames into its own [outbox], which its peers map. A frame is a cell in the [queue] of its
//! reader. A small payload is in the cell, and a large one is wherever the cell says.

mod arena;
mod atomic;
mod cell;
mod copier;
mod host;
mod incoming;
mod link;
mod mapping;
mod outbox;
mod pairing;
mod peer_process;
mod queue;
mod signals;

pub(super) use self::cell::{Extents, INLINE_BYTES, Place};
pub(super) use self::host::Host;
pub(super) use self::link::SharedLink;
pub use self::mapping::Windows;
#[cfg(all(test, target_os = "linux", not(allhands_portable)))]
pub(super) use self::outbox::CELLS;
pub use self::outbox::can_share_memory;
pub(super) use self::pairing::{Paired, Pairing};
pub(super) use self::signals::SleepFlag;
