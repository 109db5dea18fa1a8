//! Lets one thread wait on many meshes.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token, Waker};

use crate::mesh::Mesh;

/// The waiting thread's half.
pub struct Selector {
    poll: Poll,
    events: Events,
}

/// The other threads' half: it chooses what wakes the [`Selector`].
pub struct SelectorHandle {
    registry: Registry,
    waker: Waker,
}

impl Selector {
    /// Makes both halves.
    pub fn new() -> io::Result<(Self, SelectorHandle)> {
        let poll = Poll::new()?;
        let handle =
            SelectorHandle { registry: poll.registry().try_clone()?, waker: Waker::new(poll.registry(), Token(0))? };
        Ok((Self { poll, events: Events::with_capacity(64) }, handle))
    }

    /// Waits for [`SelectorHandle::wake`], or for something new on a registered mesh. It may return early.
    pub fn sleep(&mut self, patience: Option<Duration>) {
        // The only error that a valid epoll descriptor gives is a signal's interruption.
        let _ = self.poll.poll(&mut self.events, patience);
    }
}

impl SelectorHandle {
    /// Ends the current or the next sleep.
    pub fn wake(&self) {
        // Writing to an eventfd fails only when it is already signalled.
        let _ = self.waker.wake();
    }

    /// Wakes the selector whenever [`Waiting::sleep`](crate::Waiting::sleep) would wake, until
    /// [`deregister`](Self::deregister) or the mesh's end.
    pub fn register(&self, mesh: &Mesh) -> io::Result<()> {
        self.registry.register(&mut SourceFd(&mesh.as_fd().as_raw_fd()), Token(1), Interest::READABLE)
    }

    /// Undoes [`register`](Self::register).
    pub fn deregister(&self, mesh: &Mesh) {
        // It fails only if the mesh was not registered.
        let _ = self.registry.deregister(&mut SourceFd(&mesh.as_fd().as_raw_fd()));
    }
}
