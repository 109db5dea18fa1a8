//! Frames through shared memory, between this rank and one peer.

use std::io::{ErrorKind, Read, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use super::cell::{Frame, INLINE_BYTES, Place};
use super::mapping::{OUTSIDE, Windows};
use super::outbox::{CELLS, Control, Layout, Outbox};
use super::peer_process::PeerProcess;
use super::queue::{Cell, Consumer, Producer};
use super::signals::SleepFlag;
use crate::copy::{CachePolicy, prefetch, prefetch_for_writing};
use crate::frame::{Header, MAX_FRAME_BYTES, Run};
use crate::mesh::error::LinkErrorKind;
use crate::mesh::link::{Context, Link};
use crate::mesh::receive_buffer::ReceiveBuffer;
use crate::net::Connection;

/// The two outboxes of a link, and each rank's index as a reader in the other's.
pub struct Ends {
    pub own: Arc<Control>,
    pub own_index: usize,
    pub theirs: Outbox,
    pub peer_index: usize,
}

/// A link between two ranks of one host.
pub struct SharedLink {
    peer: usize,
    outgoing: Producer<Frame, CELLS>,
    incoming: Consumer<Frame, CELLS>,
    ends: Ends,
    /// Carries a byte to wake a sleeping peer, and reports the peer's end.
    socket: Connection,
    is_closed: bool,
    /// The peer's process, while this one may read its private memory.
    process: Option<PeerProcess>,
    pub peer_reads_private_memory: bool,
    /// The payload that [`Link::peek`] has given out for the next frame, if that is outside its cell.
    peeked: Option<Run>,
    /// Takes a payload from the peer's private memory that is to be peeked at.
    fetched: ReceiveBuffer,
}

/// Where the reader finds a payload.
enum Source {
    Mapped(*const u8),
    /// At this address in the peer's process.
    Private(usize),
}

impl SharedLink {
    pub fn new(peer: usize, ends: Ends, socket: Connection, process: Option<PeerProcess>, is_readable: bool) -> Self {
        // SAFETY: the link keeps both outboxes for as long as it has the queues.
        let (outgoing, incoming) =
            unsafe { (ends.own.queue(ends.peer_index), ends.theirs.control.queue(ends.own_index)) };
        Self {
            peer,
            outgoing: Producer::new(outgoing),
            incoming: Consumer::new(incoming),
            ends,
            socket,
            is_closed: false,
            process,
            peer_reads_private_memory: is_readable,
            peeked: None,
            fetched: ReceiveBuffer::EMPTY,
        }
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

    /// Copies the lent `payload` of the frame of this number into `own` outbox if the peer has asked for that, and says
    /// whether it did. Nothing more is then lent to the peer from private memory.
    ///
    /// # Safety
    /// `payload` is readable, and no longer than a frame.
    pub unsafe fn copy_if_asked(&mut self, sequence: u32, payload: Run, own: &mut Outbox) -> bool {
        let (request, spare) =
            (self.ends.own.copy_request(self.ends.peer_index), Layout::spare_place(self.ends.peer_index));
        if !request.is_open(sequence) {
            return false;
        }
        // With no address space to be had, the request stays open and is tried again.
        let Ok(destination) = own.payloads.reach(spare, payload.bytes) else { return false };
        // SAFETY: the caller's promise, and the peer reads its spare place only once it is answered.
        unsafe { destination.copy_from_nonoverlapping(payload.data, payload.bytes) };
        request.answer(sequence);
        self.peer_reads_private_memory = false;
        SleepFlag::fence();
        self.wake_peer();
        true
    }

    /// Wakes the peer if it sleeps. [`SleepFlag::fence`] must lie between this and the stores that it is to see.
    #[inline]
    pub fn wake_peer(&mut self) {
        if self.ends.theirs.control.flags().asleep.take() {
            // A full socket has woken the peer already, and a closed one is noticed on reading.
            let _ = self.socket.write(&[0]);
        }
    }

    /// Starts to fetch the cell of the next frame.
    #[inline]
    pub fn prefetch(&self) {
        prefetch(self.incoming.next_cell().cast(), size_of::<Cell<Frame>>());
    }

    /// Waits for the next frame, using up `spins`. Returns its payload if it is `expected` and lies in its cell. Any
    /// error is left for [`Link::peek`] to report.
    #[inline(always)]
    pub fn peek_in_cell(&self, expected: Header, spins: &mut u32) -> Option<*const u8> {
        self.incoming.spin(spins);
        if expected.bytes > INLINE_BYTES {
            return None;
        }
        let frame = self.incoming.front()?;
        // SAFETY: the frame is in a cell.
        (unsafe { Frame::header(frame) } == expected).then(|| Frame::inline_payload(frame))
    }

    /// Moves on to the next frame, but keeps the peer from reusing this one's payload until
    /// [`give_back`](Self::give_back).
    pub fn hold(&mut self) {
        self.peeked = None;
        self.incoming.hold();
    }

    pub fn give_back(&mut self) {
        self.incoming.give_back();
    }

    pub fn peer_windows(&mut self) -> Option<Windows> {
        self.ends.theirs.windows().ok()?.cloned()
    }

    /// The next frame and its header, once it has come.
    #[inline]
    fn front(&self) -> Result<Option<(*const Frame, Header)>, LinkErrorKind> {
        let Some(frame) = self.incoming.front() else {
            return if self.is_closed { Err(LinkErrorKind::Closed) } else { Ok(None) };
        };
        // SAFETY: the frame is in a cell.
        let header = unsafe { Frame::header(frame) };
        if header.bytes > MAX_FRAME_BYTES { Err(OUTSIDE) } else { Ok(Some((frame, header))) }
    }

    /// Where the payload of the frame `expected` is, once it has come.
    #[inline]
    fn locate(&mut self, expected: Header) -> Result<Option<Source>, LinkErrorKind> {
        let Some((frame, header)) = self.front()? else { return Ok(None) };
        if header != expected {
            return Err(LinkErrorKind::Unexpected(header));
        }
        let payload = match self.peeked {
            // The place is not read again: a faulty peer could change it, and so move the mapping under the caller.
            Some(peeked) if peeked.bytes == header.bytes => peeked.data.cast_const(),
            Some(_) => return Err(LinkErrorKind::Corrupt("a frame changed while it was being read")),
            None if header.bytes <= INLINE_BYTES => Frame::inline_payload(frame),
            // SAFETY: the frame is in a cell.
            None => match unsafe { Frame::place(frame) }.ok_or(OUTSIDE)? {
                Place::Arena(offset) => self.ends.theirs.payloads.reach(offset, header.bytes)?,
                Place::Windows(offset) => self.ends.theirs.reach_in_windows(offset, header.bytes)?,
                Place::Private(address) if self.process.is_some() => return Ok(Some(Source::Private(address))),
                Place::Private(_) => return self.ask_for_copy(header.bytes),
            },
        };
        Ok(Some(Source::Mapped(payload)))
    }

    /// Fills `runs`, which are writable, from `address` in the peer's process, and says whether it could. If the kernel
    /// refuses, this link asks for copies from now on.
    unsafe fn fetch(&mut self, address: usize, runs: &[Run], context: &Context) -> Result<bool, LinkErrorKind> {
        // SAFETY: the caller's promise.
        let outcome = self.process.map(|process| unsafe { process.read_runs(address, runs, &context.pool) });
        self.check_not_recalled()?;
        if let Some(Err(error)) = outcome {
            tracing::debug!(peer = self.peer, %error, "cannot read a peer's memory; it will copy its frames");
            self.process = None;
            self.ask_for_copy(Run::total(runs))?;
        }
        Ok(self.process.is_some())
    }

    /// Asks the peer to copy the `bytes` that it has lent in the next frame, and returns the copy once it is made.
    #[cold]
    fn ask_for_copy(&mut self, bytes: usize) -> Result<Option<Source>, LinkErrorKind> {
        let (control, sequence) = (&self.ends.theirs.control, self.incoming.sequence());
        let request = control.copy_request(self.ends.own_index);
        if request.is_answered(sequence) {
            let copy = self.ends.theirs.payloads.reach(Layout::spare_place(self.ends.own_index), bytes)?;
            return Ok(Some(Source::Mapped(copy)));
        }
        if request.ask(sequence) {
            control.flags().copies_wanted.store(1, Relaxed);
            SleepFlag::fence();
            self.wake_peer();
        }
        self.check_not_recalled()?;
        if self.is_closed { Err(LinkErrorKind::Closed) } else { Ok(None) }
    }

    /// Fails if the peer's call has failed, since it then no longer keeps what it lent as it was. Check after reading.
    fn check_not_recalled(&self) -> Result<(), LinkErrorKind> {
        fence(SeqCst);
        if self.ends.theirs.control.flags().recalled.load(SeqCst) == 0 { Ok(()) } else { Err(LinkErrorKind::Closed) }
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
        Ok(self.front()?.map(|(_, header)| header))
    }

    #[inline]
    unsafe fn receive(
        &mut self,
        expected: Header,
        runs: &[Run],
        cache_policy: CachePolicy,
        context: &mut Context,
    ) -> Result<bool, LinkErrorKind> {
        match self.locate(expected)? {
            None => Ok(false),
            Some(Source::Mapped(payload)) => {
                for (offset, run) in Run::placed(runs) {
                    // SAFETY: the payload is mapped, and is as long as the runs.
                    unsafe { context.pool.copy(payload.add(offset), run.data, run.bytes, cache_policy) };
                }
                Ok(true)
            }
            // SAFETY: the caller's promise.
            Some(Source::Private(address)) => unsafe { self.fetch(address, runs, context) },
        }
    }

    #[inline]
    fn peek(&mut self, expected: Header, context: &mut Context) -> Result<Option<*const u8>, LinkErrorKind> {
        let (source, bytes) = (self.locate(expected)?, expected.bytes);
        let data = match source {
            None => return Ok(None),
            Some(Source::Mapped(payload)) => {
                prefetch(payload, bytes);
                payload.cast_mut()
            }
            Some(Source::Private(address)) => {
                let data = self.fetched.reserve(bytes)?;
                // SAFETY: the buffer is at least that long.
                if !unsafe { self.fetch(address, &[Run { data, bytes }], context) }? {
                    return Ok(None);
                }
                data
            }
        };
        self.peeked = Some(Run { data, bytes });
        Ok(Some(data))
    }

    fn has_received(&self) -> bool {
        let request = self.ends.theirs.control.copy_request(self.ends.own_index);
        matches!(self.front(), Ok(Some(_))) && !request.is_open(self.incoming.sequence())
    }

    #[inline(always)]
    fn release(&mut self, context: &mut Context) {
        self.peeked = None;
        self.incoming.pop();
        context.to_wake.push(self.peer);
    }

    /// The peer has this rank's outbox mapped, so what was sent outlives this rank.
    fn drain(&mut self) -> bool {
        true
    }

    fn trim(&mut self) -> bool {
        if self.peeked.is_none() {
            self.ends.theirs.payloads.shrink();
            self.fetched = ReceiveBuffer::EMPTY;
        }
        self.peeked.is_none()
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

#[cfg(any(test, feature = "fuzzing"))]
impl SharedLink {
    /// Leaves an unused link as it would be after `count` frames each way.
    pub fn skip(&mut self, count: u32) {
        self.outgoing.skip(count);
        self.incoming.skip(count);
    }

    pub fn lose_access(&mut self) {
        self.process = None;
    }
}
