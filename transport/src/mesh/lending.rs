//! Payloads that readers on this host take from where they lie, so that the sender does not copy them.
//!
//! Such a payload is **lent**, and the **loan** is returned when its reader releases the frame.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use super::link::Context;
use super::shared::{Host, Place, Windows};
use super::state::LinkState;
use crate::frame::Run;

/// From where a send may lend its payload rather than copy it. What is lent must stay readable and unchanged until
/// [`Lending::returned_loans`] has caught up, or until [`Lending::recall_loans`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lend {
    /// It is copied.
    Never,
    /// From this rank's [`windows`](Lending::windows), which peers can map. A device's copies then go in and out with
    /// no copy by the processor.
    FromWindows,
    /// From there, or from any memory if the reader may ask the kernel to copy it.
    FromAnywhere,
}

/// The loans that a mesh has made.
#[derive(Default)]
pub(super) struct Loans {
    /// Those that may still be read, oldest first.
    open: VecDeque<Loan>,
    /// How many came before those.
    returned: u64,
}

struct Loan {
    reader: usize,
    sequence: u32,
    /// The payload, if it is in this process's own memory and has not been recalled.
    private: Option<Run>,
}

/// A [`Mesh`](super::Mesh) as seen by a caller that lends memory to its peers, or borrows theirs.
pub struct Lending<'a> {
    pub(super) loans: &'a mut Loans,
    pub(super) host: &'a mut Host,
    pub(super) links: &'a mut [LinkState],
    pub(super) context: &'a mut Context,
}

impl Loans {
    /// The peer that has the oldest loan.
    pub fn oldest_borrower(&self) -> Option<usize> {
        self.open.front().map(|loan| loan.reader)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Notes that `reader` was sent the frame of this number, whose `payload` is lent at `place`.
    pub fn add(&mut self, reader: usize, sequence: u32, place: Place, payload: Run) {
        let private = matches!(place, Place::Private(_)).then_some(payload);
        self.open.push_back(Loan { reader, sequence, private });
    }
}

impl Lending<'_> {
    /// This rank's staging memory, if other ranks can map it.
    pub fn windows(self) -> Option<Windows> {
        self.host.create_outbox()?.0.windows().ok()?.cloned()
    }

    /// The staging memory of `peer`, if it can be mapped here.
    pub fn peer_windows(self, peer: usize) -> Option<Windows> {
        self.links[peer].shared_mut()?.incoming.outbox.windows().ok()?.cloned()
    }

    /// How many frames have ever been lent.
    #[inline]
    pub fn loans(self) -> u64 {
        self.loans.returned + self.loans.open.len() as u64
    }

    /// How many of the [`loans`](Self::loans), oldest first, are no longer read.
    #[inline]
    pub fn returned_loans(mut self) -> u64 {
        self.answer_copy_requests();
        while self.loans.open.front().is_some_and(|loan| self.links[loan.reader].is_released(loan.sequence)) {
            self.loans.open.pop_front();
            self.loans.returned += 1;
            self.context.moved = true;
        }
        self.loans.returned
    }

    /// Takes back all lent memory, for good. From now on a peer that reads the caller's memory gets an error. The
    /// windows stay mapped, and nothing writes to them again.
    pub fn recall_loans(self) {
        if let Some(outbox) = self.host.outbox().filter(|_| !self.loans.is_empty()) {
            self.loans.open.iter_mut().for_each(|loan| loan.private = None);
            outbox.control.flags().recalled.store(1, SeqCst);
            fence(SeqCst);
        }
    }

    /// Like [`Mesh::release`](super::Mesh::release), for a frame whose payload lies in the
    /// [windows of `peer`](Self::peer_windows). The payload stays readable until [`give_back`](Self::give_back), and
    /// until then the peer sees no later frame as released either.
    pub fn hold(self, peer: usize) {
        if let Some(link) = self.links[peer].shared_mut() {
            link.incoming.hold();
            self.context.moved = true;
        }
    }

    /// Ends the oldest [`hold`](Self::hold) on a frame from `peer`.
    pub fn give_back(self, peer: usize) {
        if let Some(link) = self.links[peer].shared_mut() {
            link.incoming.queue.give_back();
            self.context.to_wake.push(peer);
        }
    }

    /// Where all of `peers` that share memory with this rank can read `runs` without a copy, if anywhere.
    #[inline]
    pub(super) fn place(self, peers: &[usize], runs: &[Run], lend: Lend) -> Option<Place> {
        let (&[run], Lend::FromWindows | Lend::FromAnywhere) = (runs, lend) else { return None };
        if let Some(offset) = self.host.outbox()?.offset_in_windows(run) {
            return Some(Place::Windows(offset));
        }
        let may_read = |&peer: &usize| self.links[peer].shared().is_none_or(|link| link.peer_reads_private_memory);
        (lend == Lend::FromAnywhere && peers.iter().all(may_read)).then_some(Place::Private(run.data.addr()))
    }

    /// Copies lent payloads into shared memory for the readers that have asked for that. A reader asks when the kernel
    /// no longer lets it read this process, as after either has called `setuid`.
    #[inline]
    pub(super) fn answer_copy_requests(&mut self) {
        if !self.loans.is_empty()
            && self.host.outbox().is_some_and(|outbox| outbox.control.flags().copies_wanted.load(Relaxed) != 0)
        {
            self.copy_loans();
        }
    }

    #[cold]
    fn copy_loans(&mut self) {
        let Some((outbox, _)) = self.host.create_outbox() else { return };
        for loan in &self.loans.open {
            if let (Some(payload), Some(link)) = (loan.private, self.links[loan.reader].shared_mut()) {
                // SAFETY: the loan is neither returned nor recalled, so its payload is readable.
                self.context.moved |= unsafe { link.copy_if_asked(loan.sequence, payload, outbox) };
            }
        }
    }
}
