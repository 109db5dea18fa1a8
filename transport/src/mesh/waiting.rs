//! Sleeping until a link has something to do.

use std::time::Duration;

use mio::{Events, Poll};

use super::shared::Host;
use super::state::LinkState;

/// A [`Mesh`](super::Mesh) as seen by a thread that has nothing to do until a peer moves.
///
/// Frames in shared memory raise no event by themselves. To sleep without missing one: [`arm`](Self::arm), try once
/// more whatever is waited for, and only if that made no progress [`sleep`](Self::sleep).
pub struct Waiting<'a> {
    pub(super) poll: &'a mut Poll,
    pub(super) events: &'a mut Events,
    pub(super) links: &'a mut [LinkState],
    pub(super) host: &'a Host,
}

impl Waiting<'_> {
    /// Asks peers in shared memory to wake this rank when they next send or release a frame. A link that comes up
    /// during the try that follows counts as progress, so the caller arms again.
    pub fn arm(self) {
        if let Some(outbox) = self.host.outbox() {
            outbox.control.flags().asleep.arm();
        }
    }

    /// Spares peers the cost of waking this rank.
    pub fn disarm(self) {
        if let Some(outbox) = self.host.outbox() {
            outbox.control.flags().asleep.disarm();
        }
    }

    /// Waits up to `patience` for anything to happen on a link or to the group. It may return early.
    pub fn sleep(self, patience: Duration) {
        // The only error that a valid epoll descriptor gives is a signal's interruption.
        let _ = self.poll.poll(self.events, Some(patience));
        for event in self.events.iter() {
            if let Some(link) = self.links.get_mut(event.token().0).and_then(LinkState::link_mut) {
                link.on_ready();
            }
        }
    }
}
