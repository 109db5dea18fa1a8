//! Frames through shared memory, between this rank and one peer.

use std::io::{ErrorKind, Read, Write};
use std::sync::Arc;

use super::cell::{Frame, Place};
use super::incoming::Incoming;
use super::outbox::{CELLS, Control, Layout, Outbox};
use super::queue::Producer;
use super::signals::SleepFlag;
use crate::copy::{CachePolicy, prefetch_for_writing};
use crate::frame::{Header, Run};
use crate::mesh::error::LinkErrorKind;
use crate::mesh::link::{Context, Link};
use crate::net::Connection;

/// A link between two ranks of one host.
pub struct SharedLink {
    pub incoming: Incoming,
    outgoing: Producer<Frame, CELLS>,
    /// This rank's outbox, and the peer's index among its readers.
    own: Arc<Control>,
    reader: usize,
    pub access: Access,
    /// Carries a byte to wake a sleeping peer, and reports the peer's end.
    socket: Connection,
    is_closed: bool,
}

/// From which of this process's memory the peer can take a payload.
#[derive(Clone, Copy)]
pub struct Access {
    pub private_memory: bool,
    pub heap: bool,
}

impl SharedLink {
    pub fn new(incoming: Incoming, own: Arc<Control>, reader: usize, access: Access, socket: Connection) -> Self {
        // SAFETY: the outbox is kept for as long as the queue.
        let outgoing = Producer::new(unsafe { own.queue(reader) });
        Self { incoming, outgoing, own, reader, access, socket, is_closed: false }
    }

    /// Whether the peer's queue has a free cell.
    #[inline(always)]
    pub fn has_room(&mut self) -> bool {
        self.outgoing.has_room()
    }

    /// Queues a frame whose payload is at `place` or, without one, is `runs`. Returns its sequence number.
    ///
    /// # Safety
    /// [`has_room`](Self::has_room) said yes. Without a place, `runs` are readable and fit in a cell.
    #[inline]
    pub unsafe fn post(&mut self, header: Header, place: Option<Place>, runs: &[Run]) -> u32 {
        // SAFETY: the caller's promise.
        let sequence = self.outgoing.push(|frame| unsafe { Frame::write(frame, header, place, runs) });
        prefetch_for_writing(self.outgoing.next_cell().cast());
        sequence
    }

    /// Whether the peer has released the frame of this number, or gone.
    pub fn is_released(&self, sequence: u32) -> bool {
        self.outgoing.is_released(sequence) || self.is_closed
    }

    /// Copies the lent `payload` of the frame of this number into this rank's `outbox` if the peer has asked for that,
    /// and says whether it did. Nothing more is then lent to the peer from private memory.
    ///
    /// # Safety
    /// `payload` is readable, and no longer than a frame.
    pub unsafe fn copy_if_asked(&mut self, sequence: u32, payload: Run, outbox: &mut Outbox) -> bool {
        let request = self.own.copy_request(self.reader);
        if !request.is_open(sequence) {
            return false;
        }
        // With no address space to be had, the request stays open and is tried again.
        let Ok(spare) = outbox.payloads.reach(Layout::spare_place(self.reader), payload.bytes) else { return false };
        // SAFETY: the caller's promise, and the peer reads its spare place only once it is answered.
        unsafe { spare.copy_from_nonoverlapping(payload.data, payload.bytes) };
        request.answer(sequence);
        self.access.private_memory = false;
        SleepFlag::fence();
        self.wake_peer();
        true
    }

    /// Wakes the peer if it sleeps. [`SleepFlag::fence`] must lie between this and the stores that it is to see.
    #[inline]
    pub fn wake_peer(&mut self) {
        if self.incoming.outbox.control.flags().asleep.take() {
            // A full socket has woken the peer already, and a closed one is noticed on reading.
            let _ = self.socket.write(&[0]);
        }
    }

    /// Leaves an unused link as it would be after `count` frames each way.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn skip(&mut self, count: u32) {
        self.outgoing.skip(count);
        self.incoming.queue.skip(count);
    }

    /// Turns "not yet" into an error if the peer has gone. What it sent before that can still be read.
    #[inline]
    fn unless_closed<T>(&self, outcome: Option<T>) -> Result<Option<T>, LinkErrorKind> {
        if outcome.is_none() && self.is_closed { Err(LinkErrorKind::Closed) } else { Ok(outcome) }
    }
}

impl Link for SharedLink {
    /// Only makes sure of a free cell. The mesh then places the payload once for all its readers, and posts the frame.
    #[inline]
    unsafe fn send(&mut self, _: Header, _: &[Run], _: &mut Context) -> Result<bool, LinkErrorKind> {
        match self.has_room() {
            false if self.outgoing.is_corrupt() => Err(LinkErrorKind::Corrupt("a cursor is out of range")),
            false if self.is_closed => Err(LinkErrorKind::Closed),
            has_room => Ok(has_room),
        }
    }

    fn end_send(&mut self) {}

    fn is_send_blocked(&self) -> bool {
        self.outgoing.is_full()
    }

    #[inline]
    fn header(&mut self, _: &mut Context) -> Result<Option<Header>, LinkErrorKind> {
        self.unless_closed(self.incoming.front()?.map(|(_, header)| header))
    }

    #[inline]
    unsafe fn receive(
        &mut self,
        expected: Header,
        runs: &[Run],
        cache_policy: CachePolicy,
        context: &mut Context,
    ) -> Result<bool, LinkErrorKind> {
        // SAFETY: the caller's promise.
        let is_whole = unsafe { self.incoming.receive(expected, runs, cache_policy, context) }?;
        Ok(self.unless_closed(is_whole.then_some(()))?.is_some())
    }

    #[inline]
    fn peek(&mut self, expected: Header, context: &mut Context) -> Result<Option<*const u8>, LinkErrorKind> {
        let payload = self.incoming.peek(expected, false, context)?;
        self.unless_closed(payload)
    }

    fn borrow(&mut self, expected: Header, context: &mut Context) -> Result<Option<*const u8>, LinkErrorKind> {
        let payload = self.incoming.peek(expected, true, context)?;
        self.unless_closed(payload)
    }

    fn has_received(&self) -> bool {
        self.incoming.has_received()
    }

    #[inline(always)]
    fn release(&mut self, context: &mut Context) {
        self.incoming.release(context);
    }

    /// The peer has this rank's outbox mapped, so what was sent outlives this rank.
    fn drain(&mut self) -> bool {
        true
    }

    fn trim(&mut self) -> bool {
        self.incoming.trim()
    }

    /// Empties the socket of wake-ups, and notices if the peer has gone.
    fn on_ready(&mut self) {
        loop {
            match self.socket.read(&mut [0; 64]) {
                Ok(1..) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Ok(0) | Err(_) => return self.is_closed = true,
            }
        }
    }
}
