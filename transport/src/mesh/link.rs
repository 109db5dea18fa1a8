//! The interface that every kind of link implements.

use std::sync::Arc;

use super::error::LinkErrorKind;
use crate::copy::CachePolicy;
use crate::frame::{Header, Run};
use crate::net::Connection;
use crate::pool::ThreadPool;

/// Carries frames between this rank and one peer, in order and in both directions.
///
/// No method blocks. One that cannot finish says so, and is called again later with the same arguments, so at most one
/// frame is under way in each direction. Whenever such a call could get further, a descriptor that the link has
/// registered with the mesh's poll must become ready.
///
/// The executor's proof against deadlock needs one more thing. Once the peer has released all earlier frames, a frame
/// must get through given only that the peer keeps calling [`peek`](Self::peek) or [`receive`](Self::receive) for it.
pub(super) trait Link: Send {
    /// Works on sending a frame, and says whether the link's part is done. It goes on saying so, and sends nothing
    /// more, until [`end_send`](Self::end_send): the same frame may still be on its way to other peers.
    ///
    /// # Safety
    /// `runs` are readable, and as long as `header` says.
    unsafe fn send(&mut self, header: Header, runs: &[Run], context: &mut Context) -> Result<bool, LinkErrorKind>;

    /// Makes ready for the next frame, once [`send`](Self::send) has succeeded on the links to all its readers.
    fn end_send(&mut self);

    /// Whether the send that is under way waits for this peer.
    fn is_send_blocked(&self) -> bool;

    /// The header of the next incoming frame, once it has come. The frame stays on the link.
    fn header(&mut self, context: &mut Context) -> Result<Option<Header>, LinkErrorKind>;

    /// Works on copying the next frame, which must be `expected`, into `runs`. Says whether all of it is there.
    ///
    /// # Safety
    /// `runs` are writable, are as long as `expected` says, and overlap each other nowhere.
    unsafe fn receive(
        &mut self,
        expected: Header,
        runs: &[Run],
        cache_policy: CachePolicy,
        context: &mut Context,
    ) -> Result<bool, LinkErrorKind>;

    /// Works on receiving the next frame, which must be `expected`, in the link's own memory. Returns its payload once
    /// that is whole. The payload stays readable until [`release`](Self::release).
    fn peek(&mut self, expected: Header, context: &mut Context) -> Result<Option<*const u8>, LinkErrorKind>;

    /// As [`peek`](Self::peek), but see [`Mesh::borrow`](super::Mesh::borrow).
    fn borrow(&mut self, expected: Header, context: &mut Context) -> Result<Option<*const u8>, LinkErrorKind> {
        self.peek(expected, context)
    }

    /// Whether a whole incoming frame is here and not yet released.
    fn has_received(&self) -> bool;

    /// Moves on from the frame that was received or peeked at.
    fn release(&mut self, context: &mut Context);

    /// Throws away what has come, and says whether the link can now be closed without losing what was sent on it.
    fn drain(&mut self) -> bool;

    /// Gives back the memory that no frame is using, and says whether that was all of it.
    fn trim(&mut self) -> bool;

    /// Learns that the mesh's poll has reported one of the link's descriptors.
    fn on_ready(&mut self) {}

    /// Whether a frame of `bytes` needs more connections than the link has. The mesh then dials them.
    fn lacks_connections(&self, _bytes: usize) -> bool {
        false
    }

    /// Takes a further connection, which either end may have dialled. They are numbered from 1.
    fn add_connection(&mut self, _stripe: usize, _connection: Connection) {}
}

/// What all links of a mesh work with, and report to.
pub(super) struct Context {
    /// The threads that share large copies.
    pub pool: Arc<ThreadPool>,
    /// Set by whatever moves any byte, so that the caller knows to try again at once rather than wait.
    pub moved: bool,
    /// The peers in shared memory that have something new to see, and are to be woken if they sleep.
    pub to_wake: Vec<usize>,
}
