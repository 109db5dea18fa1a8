//! Payloads that readers take from where they lie.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use super::{Link, Mesh, Windows};

/// From where a send may lend its payload rather than copy it. What is lent must stay as it is until
/// [`Mesh::returned_loans`] has caught up, or [`Mesh::recall_loans`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lend {
    /// It is copied.
    Never,
    /// From this rank's [`windows`](Mesh::windows), which peers have mapped. A device's copies then go in and out with
    /// no copy by the processor.
    FromWindows,
    /// From there, or from any memory if the reader may ask the kernel to copy it.
    FromAnywhere,
}

impl Mesh {
    /// This rank's staging memory, if other ranks can map it.
    pub fn windows(&mut self) -> Option<Windows> {
        self.host.prepare().map(|(outbox, _)| Windows(outbox.clone()))
    }

    /// The staging memory of `peer`, if it is mapped here.
    pub fn peer_windows(&self, peer: usize) -> Option<Windows> {
        if let Link::Shared(link) = &self.links[peer] { Some(link.peer_windows()) } else { None }
    }

    /// How many frames have ever been lent.
    #[inline]
    pub fn loans(&self) -> u64 {
        self.host.returned_loans + self.host.loans.len() as u64
    }

    /// How many of the [`loans`](Self::loans), oldest first, are no longer read.
    #[inline]
    pub fn returned_loans(&mut self) -> u64 {
        while self.host.loans.front().is_some_and(|&(reader, turn)| self.links[reader].is_released(turn)) {
            self.host.loans.pop_front();
            self.host.returned_loans += 1;
            self.moved = true;
        }
        self.host.returned_loans
    }

    /// Takes back all lent memory, for good. From now on a peer that reads the caller's memory gets an error. The
    /// windows stay mapped, and nothing writes to them again.
    pub fn recall_loans(&mut self) {
        if let Some(outbox) = self.host.outbox().filter(|_| !self.host.loans.is_empty()) {
            outbox.front().recalled.store(1, SeqCst);
            fence(SeqCst);
        }
    }

    /// The peer that has the oldest loan.
    pub fn borrower(&self) -> Option<usize> {
        self.host.loans.front().map(|&(reader, _)| reader)
    }

    /// Like [`release`](Self::release) for a frame in shared memory, but its payload stays readable until
    /// [`give_back`](Self::give_back). Until then the peer sees no later frame as released either.
    pub fn hold(&mut self, peer: usize) {
        if let Link::Shared(link) = &mut self.links[peer] {
            link.hold();
            self.moved = true;
        }
    }

    /// Ends the oldest [`hold`](Self::hold) on a frame from `peer`.
    pub fn give_back(&mut self, peer: usize) {
        if let Link::Shared(link) = &mut self.links[peer] {
            link.give_back();
            self.to_wake.push(peer);
        }
    }
}
