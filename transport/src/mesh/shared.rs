//! Frames through shared memory.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Trouble;
use super::outbox::{INLINE_BYTES, Outbox, SLOTS, Slot, Windows};
use crate::frame::{Header, MAX_FRAME_BYTES, Run, Stamp};
use crate::net::Connection;

/// One end of a link: an outbox, and the place in it of the rank that reads.
pub(super) struct End {
    outbox: Arc<Outbox>,
    reader: usize,
    mailbox: *mut Slot,
}

// SAFETY: `mailbox` points into `outbox`, which any thread may use.
unsafe impl Send for End {}

impl End {
    pub fn new(outbox: Arc<Outbox>, reader: usize) -> Self {
        Self { mailbox: outbox.mailbox(reader), outbox, reader }
    }

    /// The slot of the frame that follows `count` others.
    #[inline]
    fn slot(&self, count: u32) -> *mut Slot {
        self.mailbox.wrapping_add((count % SLOTS) as usize)
    }
}

/// A link between two ranks of one host. All its counts wrap.
pub(super) struct Shared {
    outgoing: End,
    incoming: End,
    /// Carries a byte to wake a sleeping peer, and reports the peer's end.
    bell: Connection,
    closed: bool,
    sent: u32,
    /// The peer's cursor as last seen. Reading it anew is a cache miss.
    seen_released: u32,
    read: u32,
    /// The counts before the frames that are read but still in use.
    held: VecDeque<u32>,
}

impl Shared {
    pub fn new(outgoing: End, incoming: End, bell: Connection) -> Self {
        Self { outgoing, incoming, bell, closed: false, sent: 0, seen_released: 0, read: 0, held: VecDeque::new() }
    }

    /// Whether the peer's mailbox has a free slot.
    #[inline]
    pub fn has_room(&mut self) -> Result<bool, Trouble> {
        if self.sent.wrapping_sub(self.seen_released) >= SLOTS {
            self.seen_released = self.outgoing.outbox.cursor(self.outgoing.reader).load(Acquire);
        }
        match self.sent.wrapping_sub(self.seen_released) {
            ..SLOTS => Ok(true),
            SLOTS if self.closed => Err(Trouble::Closed),
            SLOTS => Ok(false),
            _ => Err(Trouble::Corrupt("a cursor is out of range")),
        }
    }

    /// Whether the peer has released the frame of this turn. A turn long past counts as released.
    pub fn is_released(&self, turn: u32) -> bool {
        let released = self.outgoing.outbox.cursor(self.outgoing.reader).load(Acquire);
        self.sent.wrapping_sub(turn) >= self.sent.wrapping_sub(released)
    }

    /// Announces a frame whose payload is at `offset` in the outbox or, without one, is `runs`. Returns its turn.
    ///
    /// # Safety
    /// [`has_room`](Self::has_room) said yes. Without an offset, `runs` are readable and fit in a slot.
    #[inline]
    pub unsafe fn post(&mut self, header: Header, offset: Option<usize>, runs: &[Run]) -> u32 {
        let slot = self.outgoing.slot(self.sent);
        self.sent = self.sent.wrapping_add(1);
        // SAFETY: the slot is mapped, and the peer has released it.
        unsafe {
            match offset {
                Some(offset) => (*slot).body[0] = offset as u64,
                None => Run::gather(runs, (&raw mut (*slot).body).cast()),
            }
            (*slot).bytes = header.bytes as u32;
            (*slot).number = header.stamp.number;
            (*slot).signature = header.stamp.signature;
            (*slot).turn.store(self.sent, Release);
        }
        self.sent
    }

    /// The next frame, once it has come.
    #[inline]
    pub fn next(&self) -> Result<Option<(Header, *const u8)>, Trouble> {
        let slot = self.incoming.slot(self.read);
        // SAFETY: the slot is mapped, and any bits are valid in it. Each field is read once, so that what is checked
        // is what is used.
        unsafe {
            if (*slot).turn.load(Acquire) != self.read.wrapping_add(1) {
                return if self.closed { Err(Trouble::Closed) } else { Ok(None) };
            }
            let stamp = Stamp {
                number: (&raw const (*slot).number).read_volatile(),
                signature: (&raw const (*slot).signature).read_volatile(),
            };
            let bytes = (&raw const (*slot).bytes).read_volatile() as usize;
            let body = (&raw const (*slot).body).cast::<u64>();
            let payload = match bytes {
                ..=INLINE_BYTES => Some(body.cast()),
                ..=MAX_FRAME_BYTES => self.incoming.outbox.payload(body.read_volatile(), bytes),
                _ => None,
            };
            let payload = payload.ok_or(Trouble::Corrupt("a frame lies outside the shared memory"))?;
            Ok(Some((Header { stamp, bytes }, payload)))
        }
    }

    /// Moves on to the next frame.
    #[inline]
    pub fn release(&mut self) {
        self.read = self.read.wrapping_add(1);
        self.publish();
    }

    /// Moves on to the next frame, but keeps this one's payload until [`give_back`](Self::give_back).
    pub fn hold(&mut self) {
        self.held.push_back(self.read);
        self.read = self.read.wrapping_add(1);
    }

    pub fn give_back(&mut self) {
        self.held.pop_front();
        self.publish();
    }

    #[inline]
    fn publish(&self) {
        self.incoming.outbox.cursor(self.incoming.reader).store(*self.held.front().unwrap_or(&self.read), Release);
    }

    /// Wakes the peer if it sleeps. A full fence must lie between this and the stores that it is to see.
    #[inline]
    pub fn wake_peer(&mut self) {
        let asleep = self.incoming.outbox.asleep();
        if asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0 {
            // A full socket has rung already, and a closed one is noticed on reading.
            let _ = self.bell.write(&[0]);
        }
    }

    /// Empties the bell's socket.
    pub fn answer_bell(&mut self) {
        loop {
            match self.bell.read(&mut [0; 64]) {
                Ok(1..) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Ok(0) | Err(_) => return self.closed = true,
            }
        }
    }

    pub fn peer_windows(&self) -> Windows {
        Windows(self.incoming.outbox.clone())
    }
}
