//! Frames through shared memory.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, OnceLock};

use super::LinkErrorKind;
use super::outbox::{INLINE_BYTES, Outbox, SLOTS, Slot, Windows};
use super::remote::Remote;
use crate::copy::{CachePolicy, prefetch, prefetch_for_writing};
use crate::frame::{Header, MAX_FRAME_BYTES, Run, Stamp};
use crate::net::Connection;
use crate::pool::ThreadPool;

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

/// Where a frame's payload is.
#[derive(Clone, Copy)]
pub(super) enum Payload<T> {
    /// In the outbox: at this offset for the sender, and at this address for the reader.
    Mapped(T),
    /// At this address in the sender's own memory.
    Lent(usize),
}

/// A link between two ranks of one host. All its counts wrap.
pub(super) struct Shared {
    outgoing: End,
    incoming: End,
    /// Carries a byte to wake a sleeping peer, and reports the peer's end.
    bell: Connection,
    closed: bool,
    /// The peer's process, if this one may read its memory; and whether it may read this one's.
    remote: Option<Remote>,
    pub is_readable: bool,
    /// A copy of a lent payload that is to be read in place, once `is_fetched`.
    fetched: Vec<u8>,
    is_fetched: bool,
    sent: u32,
    /// The peer's cursor as last seen. Reading it anew is a cache miss.
    seen_released: u32,
    read: u32,
    /// The counts before the frames that are read but still in use.
    held: VecDeque<u32>,
}

impl Shared {
    pub fn new(outgoing: End, incoming: End, bell: Connection, remote: Option<Remote>, is_readable: bool) -> Self {
        Self {
            outgoing,
            incoming,
            bell,
            closed: false,
            remote,
            is_readable,
            fetched: Vec::new(),
            is_fetched: false,
            sent: 0,
            seen_released: 0,
            read: 0,
            held: VecDeque::new(),
        }
    }

    /// Whether the peer's mailbox has a free slot.
    #[inline]
    pub fn has_room(&mut self) -> Result<bool, LinkErrorKind> {
        if self.sent.wrapping_sub(self.seen_released) >= SLOTS {
            self.seen_released = self.outgoing.outbox.cursor(self.outgoing.reader).load(Acquire);
        }
        match self.sent.wrapping_sub(self.seen_released) {
            ..SLOTS => Ok(true),
            SLOTS if self.closed => Err(LinkErrorKind::Closed),
            SLOTS => Ok(false),
            _ => Err(LinkErrorKind::Corrupt("a cursor is out of range")),
        }
    }

    /// Whether every slot holds a frame that the peer has not released.
    pub fn is_full(&self) -> bool {
        self.sent.wrapping_sub(self.outgoing.outbox.cursor(self.outgoing.reader).load(Acquire)) >= SLOTS
    }

    /// Whether the peer has released the frame of this turn, or gone. A turn long past counts as released.
    pub fn is_released(&self, turn: u32) -> bool {
        let released = self.outgoing.outbox.cursor(self.outgoing.reader).load(Acquire);
        self.sent.wrapping_sub(turn) >= self.sent.wrapping_sub(released) || self.closed
    }

    /// Announces a frame whose payload is at `place` or, without one, is `runs`. Returns its turn.
    ///
    /// # Safety
    /// [`has_room`](Self::has_room) said yes. Without a place, `runs` are readable and fit in a slot.
    #[inline]
    pub unsafe fn post(&mut self, header: Header, place: Option<Payload<usize>>, runs: &[Run]) -> u32 {
        let slot = self.outgoing.slot(self.sent);
        self.sent = self.sent.wrapping_add(1);
        // SAFETY: the slot is mapped, and the peer has released it.
        unsafe {
            let body = &raw mut (*slot).body;
            match place {
                Some(Payload::Mapped(offset)) => body.cast::<[u64; 2]>().write([offset as u64, 0]),
                Some(Payload::Lent(address)) => body.cast::<[u64; 2]>().write([0, address as u64]),
                None => Run::placed(runs).for_each(|(offset, run)| {
                    run.data.copy_to_nonoverlapping(body.cast::<u8>().add(offset), run.bytes)
                }),
            }
            (*slot).bytes = header.bytes as u32;
            (*slot).number = header.stamp.number;
            (*slot).signature = header.stamp.signature;
            (*slot).turn.store(self.sent, Release);
        }
        prefetch_for_writing(self.outgoing.slot(self.sent).cast());
        self.sent
    }

    /// The next frame, once it has come.
    #[inline]
    pub fn next(&self) -> Result<Option<(Header, Payload<*const u8>)>, LinkErrorKind> {
        let slot = self.incoming.slot(self.read);
        // SAFETY: the slot is mapped, and any bits are valid in it.
        unsafe {
            if (*slot).turn.load(Acquire) != self.read.wrapping_add(1) {
                return if self.closed { Err(LinkErrorKind::Closed) } else { Ok(None) };
            }
            let Header { stamp, bytes } = Self::header_in(slot);
            let body = (&raw const (*slot).body).cast::<u64>();
            let payload = match bytes {
                _ if bytes <= INLINE_BYTES => Some(Payload::Mapped(body.cast())),
                ..=MAX_FRAME_BYTES => match [body.read_volatile(), body.add(1).read_volatile()] {
                    [offset, 0] => self.incoming.outbox.payload(offset, bytes).map(Payload::Mapped),
                    [_, address] => Some(Payload::Lent(address as usize)),
                },
                _ => None,
            };
            let payload = payload.ok_or(LinkErrorKind::Corrupt("a frame lies outside the shared memory"))?;
            Ok(Some((Header { stamp, bytes }, payload)))
        }
    }

    /// Starts to fetch the slot of the next frame.
    #[inline]
    pub fn expect(&self) {
        prefetch(self.incoming.slot(self.read).cast(), size_of::<Slot>());
    }

    /// Waits for the next frame, using up `spins`.
    #[inline]
    pub fn linger(&self, spins: &mut u32) {
        // SAFETY: the slot is mapped.
        let turn = unsafe { &(*self.incoming.slot(self.read)).turn };
        while *spins > 0 && turn.load(Relaxed) != self.read.wrapping_add(1) {
            *spins -= 1;
            std::hint::spin_loop();
        }
    }

    /// The payload of the frame `expected`, if that has come and is in its slot. It reports no error.
    #[inline(always)]
    pub fn peek_in_slot(&self, expected: Header) -> Option<*const u8> {
        let slot = self.incoming.slot(self.read);
        // SAFETY: the slot is mapped, and any bits are valid in it.
        unsafe {
            let is_here = expected.bytes <= INLINE_BYTES
                && (*slot).turn.load(Acquire) == self.read.wrapping_add(1)
                && Self::header_in(slot) == expected;
            is_here.then_some((&raw const (*slot).body).cast())
        }
    }

    /// The payload of the frame `expected`, once it has come.
    #[inline]
    pub fn peek(&mut self, expected: Header, pool: &ThreadPool) -> Result<Option<*const u8>, LinkErrorKind> {
        match self.next_as(expected)? {
            None => Ok(None),
            Some(Payload::Mapped(payload)) => {
                prefetch(payload, expected.bytes);
                Ok(Some(payload))
            }
            Some(Payload::Lent(address)) => {
                if !self.is_fetched {
                    self.fetched.resize(self.fetched.len().max(expected.bytes), 0);
                    let copy = Run { data: self.fetched.as_mut_ptr(), bytes: expected.bytes };
                    // SAFETY: the vector is at least that long.
                    unsafe { self.fetch(address, &[copy], pool) }?;
                    self.is_fetched = true;
                }
                Ok(Some(self.fetched.as_ptr()))
            }
        }
    }

    /// Copies the frame `expected` into `runs`, and says whether it had come.
    ///
    /// # Safety
    /// `runs` are writable, and as long as `expected` says.
    #[inline]
    pub unsafe fn receive(
        &self,
        expected: Header,
        runs: &[Run],
        pool: &ThreadPool,
        cache_policy: CachePolicy,
    ) -> Result<bool, LinkErrorKind> {
        match self.next_as(expected)? {
            None => return Ok(false),
            Some(Payload::Mapped(payload)) => {
                // SAFETY: the payload lies in the mapping and is as long as the runs.
                Run::placed(runs).for_each(|(offset, run)| unsafe {
                    pool.copy(payload.add(offset), run.data, run.bytes, cache_policy)
                });
            }
            // SAFETY: the caller's promise.
            Some(Payload::Lent(address)) => unsafe { self.fetch(address, runs, pool) }?,
        }
        Ok(true)
    }

    /// Reads each field of a mapped `slot` once, so that what is checked is what is used.
    #[inline(always)]
    unsafe fn header_in(slot: *const Slot) -> Header {
        // SAFETY: the caller's promise, and any bits are valid in a slot.
        unsafe {
            let signature = (&raw const (*slot).signature).cast::<u64>();
            let stamp = Stamp {
                number: (&raw const (*slot).number).read_volatile(),
                signature: [signature.read_volatile(), signature.add(1).read_volatile()],
            };
            Header { stamp, bytes: (&raw const (*slot).bytes).read_volatile() as usize }
        }
    }

    #[inline]
    fn next_as(&self, expected: Header) -> Result<Option<Payload<*const u8>>, LinkErrorKind> {
        match self.next()? {
            Some((found, _)) if found != expected => Err(LinkErrorKind::Unexpected(found)),
            frame => Ok(frame.map(|(_, payload)| payload)),
        }
    }

    /// Fills `runs`, which are writable, from `address` in the peer's own memory.
    unsafe fn fetch(&self, address: usize, runs: &[Run], pool: &ThreadPool) -> Result<(), LinkErrorKind> {
        let remote = self.remote.ok_or(LinkErrorKind::Corrupt("a frame was lent that cannot be read"))?;
        let failure = OnceLock::new();
        pool.split(Run::total(runs), |part| {
            let mut address = address.wrapping_add(part.start);
            for run in Run::slice(runs, part) {
                // SAFETY: the caller's promise.
                if let Err(error) = unsafe { remote.read(address, run) } {
                    return drop(failure.set(error));
                }
                address = address.wrapping_add(run.bytes);
            }
        });
        // A sender whose call has failed no longer keeps the memory as it was.
        fence(SeqCst);
        if self.incoming.outbox.front().recalled.load(SeqCst) != 0 {
            return Err(LinkErrorKind::Closed);
        }
        failure.into_inner().map_or(Ok(()), |error| {
            let text =
                format!("process_vm_readv cannot read its buffer ({error}); set ALLHANDS_THREADS=3 to copy instead");
            Err(std::io::Error::new(error.kind(), text).into())
        })
    }

    /// Moves on to the next frame.
    #[inline]
    pub fn release(&mut self) {
        (self.read, self.is_fetched) = (self.read.wrapping_add(1), false);
        self.publish();
    }

    /// Moves on to the next frame, but keeps this one's payload until [`give_back`](Self::give_back).
    pub fn hold(&mut self) {
        self.held.push_back(self.read);
        (self.read, self.is_fetched) = (self.read.wrapping_add(1), false);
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
        let asleep = &self.incoming.outbox.front().asleep;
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

#[cfg(any(test, feature = "fuzzing"))]
impl Shared {
    /// Leaves an unused link as it would be after `count` frames each way.
    pub fn skip(&mut self, count: u32) {
        (self.sent, self.seen_released, self.read) = (count, count, count);
        self.publish();
        for earlier in (1..=SLOTS).map(|back| count.wrapping_sub(back)) {
            // SAFETY: the slot is mapped.
            unsafe { (*self.outgoing.slot(earlier)).turn.store(earlier.wrapping_add(1), Release) };
        }
    }
}
