//! Collectives that never leave device memory, for ranks that share a device or have peer access.
//!
//! Each rank has an **exchange buffer** that the others have opened. A call goes in **steps**. In each, a rank's
//! kernel reads what its peers published in the last step and publishes its next data, and then all ranks swap
//! **notices** through their links. Steps use the buffer's two halves in turn, so a half is written again only after
//! every peer has said that it has read it.
//!
//! A rank cannot know where its peers' buffers are, so the first notices are also a **vote**. Unless every rank has
//! published, the call goes through the host as any other. The notices of such calls are how the ranks come to
//! allocate and open the buffers, which they do in the background.
//!
//! Kernels read what to do from lists in pinned memory. So they can be put on a stream before the vote, and the thread
//! that runs the call needs no driver to direct them.

mod buffer;
mod lists;
mod memory;
mod notice;
mod rounds;
mod setup;

pub(super) use self::lists::{Address, ListWriter, Lists};
pub(crate) use self::memory::{ExchangeCounters, ExchangeMemory};
pub(super) use self::notice::Notices;
pub(super) use self::rounds::Rounds;
pub(crate) use self::rounds::is_worth_exchanging;
pub(super) use self::setup::Setup;
