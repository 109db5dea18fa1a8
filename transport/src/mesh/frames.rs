//! Sending and receiving, whatever the link.
//!
//! A frame that fits in a slot of shared memory is handled inline, in a few dozen instructions. Every other case, and
//! every error, goes to a method whose name ends in `_any`.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use super::outbox::INLINE_BYTES;
use super::shared::Payload;
use super::{Lend, Link, LinkError, LinkErrorKind, Mesh, Result};
use crate::copy::CachePolicy;
use crate::frame::{Header, MAX_FRAME_BYTES, Run, Stamp};

impl Mesh {
    /// Sends `runs` as one frame to each of `peers`, and says whether it has gone to all.
    ///
    /// # Safety
    /// `runs` are readable, and stay as they are for as long as [`Lend`] says.
    #[inline(always)]
    pub unsafe fn send(&mut self, peers: &[usize], stamp: Stamp, runs: &[Run], lend: Lend) -> Result<bool> {
        let header = Header { stamp, bytes: Run::total(runs) };
        let has_room = |&peer: &usize| match &mut self.links[peer] {
            Link::Shared(link) => matches!(link.has_room(), Ok(true)),
            _ => false,
        };
        if header.bytes <= INLINE_BYTES && peers.iter().all(has_room) {
            for &peer in peers {
                if let Link::Shared(link) = &mut self.links[peer] {
                    // SAFETY: the mailbox has room, the payload fits in a slot, and the caller vouches for the runs.
                    unsafe { link.post(header, None, runs) };
                    self.to_wake.push(peer);
                }
            }
            self.moved = true;
            return Ok(true);
        }
        // SAFETY: the caller's promise.
        unsafe { self.send_any(peers, header, runs, lend) }
    }

    #[inline(never)]
    unsafe fn send_any(&mut self, peers: &[usize], header: Header, runs: &[Run], lend: Lend) -> Result<bool> {
        assert!(header.bytes <= MAX_FRAME_BYTES);
        let (mut ready, mut shared) = (true, 0);
        for &peer in peers {
            self.prepare(peer, header.bytes)?;
            ready &= match &mut self.links[peer] {
                Link::Shared(link) => {
                    shared += 1;
                    link.has_room()
                }
                // SAFETY: the caller's promise.
                Link::Stream(link) => unsafe { link.send(header, runs, &self.pool, &mut self.moved) },
                _ => Ok(false),
            }
            .map_err(on(peer))?;
        }
        // SAFETY: every mailbox has room, and the caller vouches for the runs.
        if !ready || shared > 0 && !unsafe { self.post(peers, header, runs, lend) } {
            return Ok(false);
        }
        if shared < peers.len() {
            for &peer in peers {
                if let Link::Stream(link) = &mut self.links[peer] {
                    link.end_send();
                }
            }
        }
        self.moved = true;
        Ok(true)
    }

    /// The header of the next frame from `peer`, once it has come. The frame stays on the link.
    pub fn header(&mut self, peer: usize) -> Result<Option<Header>> {
        self.prepare(peer, 0)?;
        match &mut self.links[peer] {
            Link::Shared(link) => link.next().map(|frame| frame.map(|(header, _)| header)),
            Link::Stream(link) => link.header(&mut self.moved),
            _ => Ok(None),
        }
        .map_err(on(peer))
    }

    /// Consumes the next frame from `peer` into `runs`, and says whether all of it is there.
    ///
    /// # Safety
    /// `runs` are writable, and overlap each other nowhere.
    #[inline(always)]
    pub unsafe fn receive(
        &mut self,
        peer: usize,
        stamp: Stamp,
        runs: &[Run],
        cache_policy: CachePolicy,
    ) -> Result<bool> {
        let expected = Header { stamp, bytes: Run::total(runs) };
        // SAFETY: the caller's promise, and the payload is as long as the runs.
        unsafe {
            let Some(payload) = self.peek_in_slot(peer, expected) else {
                return self.receive_any(peer, expected, runs, cache_policy);
            };
            Run::scatter(payload, runs);
        }
        self.release(peer);
        Ok(true)
    }

    #[inline(never)]
    unsafe fn receive_any(
        &mut self,
        peer: usize,
        expected: Header,
        runs: &[Run],
        cache_policy: CachePolicy,
    ) -> Result<bool> {
        self.prepare(peer, expected.bytes)?;
        let whole = match &mut self.links[peer] {
            // SAFETY: the caller's promise.
            Link::Shared(link) => unsafe { link.receive(expected, runs, &self.pool, cache_policy) },
            // SAFETY: the caller's promise.
            Link::Stream(link) => unsafe { link.receive(expected, runs, &self.pool, &mut self.moved) },
            _ => Ok(false),
        }
        .map_err(on(peer))?;
        if whole {
            self.release(peer);
        }
        Ok(whole)
    }

    /// The payload of the next frame from `peer`, once it is whole. It can be read until [`release`](Self::release).
    /// It may be unaligned, and a faulty peer may change it meanwhile. A frame that was peeked at over a stream cannot
    /// then be [`receive`](Self::receive)d.
    #[inline(always)]
    pub fn peek(&mut self, peer: usize, expected: Header) -> Result<Option<*const u8>> {
        match self.peek_in_slot(peer, expected) {
            Some(payload) => Ok(Some(payload)),
            None => self.peek_any(peer, expected),
        }
    }

    /// Spins for a frame in shared memory, and returns its payload if that came in its slot.
    #[inline(always)]
    fn peek_in_slot(&mut self, peer: usize, expected: Header) -> Option<*const u8> {
        let Link::Shared(link) = &self.links[peer] else { return None };
        link.linger(&mut self.spins);
        link.peek_in_slot(expected)
    }

    #[inline(never)]
    fn peek_any(&mut self, peer: usize, expected: Header) -> Result<Option<*const u8>> {
        self.prepare(peer, expected.bytes)?;
        match &mut self.links[peer] {
            Link::Shared(link) => link.peek(expected, &self.pool),
            Link::Stream(link) => link.peek(expected, &self.pool, &mut self.moved),
            _ => Ok(None),
        }
        .map_err(on(peer))
    }

    /// Consumes the frame that [`peek`](Self::peek) returned.
    #[inline(always)]
    pub fn release(&mut self, peer: usize) {
        match &mut self.links[peer] {
            Link::Shared(link) => {
                link.release();
                self.to_wake.push(peer);
            }
            Link::Stream(link) => link.release(),
            _ => {}
        }
        self.moved = true;
    }

    /// The ranks that hold up an unfinished [`send`](Self::send) to `peers`: those whose links have no room or, if all
    /// have, the readers whose frames fill the arena.
    pub fn blockers(&self, peers: &[usize]) -> impl Iterator<Item = usize> {
        let lacks_room = |&peer: &usize| match &self.links[peer] {
            Link::Shared(link) => link.is_full(),
            Link::Stream(link) => !link.is_sent,
            _ => true,
        };
        let frames = (!peers.iter().any(lacks_room)).then(|| self.host.arena.frames()).into_iter().flatten();
        let unread = frames.filter(|&(reader, turn)| !self.links[reader].is_released(turn));
        peers.iter().copied().filter(lacks_room).chain(unread.map(|(reader, _)| reader))
    }

    /// Whether a whole frame from `peer` is here and not yet released.
    pub fn has_received(&self, peer: usize) -> bool {
        match &self.links[peer] {
            Link::Shared(link) => matches!(link.next(), Ok(Some(_))),
            Link::Stream(link) => link.is_received,
            _ => false,
        }
    }

    /// Lets the next receives through shared memory spin this many times in all before they give up. A frame that is
    /// about to come is then taken the moment it does, rather than after its caller has come round again.
    #[inline]
    pub fn allow_spins(&mut self, spins: u32) {
        self.spins = spins;
    }

    /// Starts to fetch the next frame from `peer`, so that the cache misses of several peers' frames overlap.
    #[inline]
    pub fn expect(&self, peer: usize) {
        if let Link::Shared(link) = &self.links[peer] {
            link.expect();
        }
    }

    /// Wakes the peers that sleep on what was just sent or released. Call it before any long work or wait.
    #[inline(always)]
    pub fn flush(&mut self) {
        if self.to_wake.is_empty() {
            return;
        }
        // Pairs with the fence in `arm`: either the peer sees the frame, or this sees that it sleeps.
        fence(SeqCst);
        for &peer in &self.to_wake {
            if let Link::Shared(link) = &mut self.links[peer] {
                link.wake_peer();
            }
        }
        self.to_wake.clear();
    }

    /// Whether anything was sent or received since this was last asked.
    #[inline]
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.moved)
    }

    /// Writes a frame once for all of `peers` that are in shared memory, unless the arena is full.
    #[inline]
    unsafe fn post(&mut self, peers: &[usize], header: Header, runs: &[Run], lend: Lend) -> bool {
        let (mut place, mut gap) = (None, None);
        if header.bytes > INLINE_BYTES {
            place = self.loan(peers, runs, lend);
            if place.is_none() {
                gap = self.host.arena.find(header.bytes, |reader, turn| self.links[reader].is_released(turn));
                let (Some(start), Some(outbox)) = (gap, self.host.outbox()) else { return false };
                let start = self.host.layout.arena() + start;
                for (offset, run) in Run::placed(runs) {
                    // SAFETY: the gap is in the arena and nobody reads it.
                    unsafe { self.pool.copy(run.data, outbox.at(start + offset), run.bytes, CachePolicy::Keep) };
                }
                place = Some(Payload::Mapped(start));
            }
        }
        for &peer in peers {
            let Link::Shared(link) = &mut self.links[peer] else { continue };
            // SAFETY: the mailbox has room, and a payload without a place fits in a slot.
            let turn = unsafe { link.post(header, place, runs) };
            if let Some(start) = gap {
                self.host.arena.occupy(start, header.bytes, peer, turn);
            } else if place.is_some() {
                self.host.loans.push_back((peer, turn));
            }
            self.to_wake.push(peer);
        }
        true
    }

    /// Where `peers` can read `runs` without this rank copying them, if anywhere.
    #[inline]
    fn loan(&self, peers: &[usize], runs: &[Run], lend: Lend) -> Option<Payload<usize>> {
        let (&[run], Lend::FromWindows | Lend::FromAnywhere) = (runs, lend) else { return None };
        let may_read = |&peer: &usize| !matches!(&self.links[peer], Link::Shared(link) if !link.is_readable);
        match self.host.outbox()?.offset_in_windows(run) {
            Some(offset) => Some(Payload::Mapped(offset)),
            None => {
                (lend == Lend::FromAnywhere && peers.iter().all(may_read)).then_some(Payload::Lent(run.data.addr()))
            }
        }
    }

    /// Brings the link to `peer` as far as it can now go towards carrying a frame of `bytes`.
    #[inline(always)]
    fn prepare(&mut self, peer: usize, bytes: usize) -> Result<()> {
        match &self.links[peer] {
            Link::Shared(_) => Ok(()),
            Link::Stream(link) if !link.lacks_streams(bytes) => Ok(()),
            _ => self.bring_up(peer, bytes).map_err(on(peer)),
        }
    }
}

#[inline]
fn on(peer: usize) -> impl FnOnce(LinkErrorKind) -> Box<LinkError> {
    move |kind| Box::new(LinkError { peer, kind })
}
