//! The links of one lane of one group.
//!
//! Nothing here blocks except [`Mesh::sleep`]. An operation that cannot finish says so, and is repeated later with the
//! same arguments; each link has at most one frame under way in each direction. Links are dialled on first use.

mod arena;
mod host;
mod outbox;
mod shared;
mod stream;

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};

use self::host::{Host, Pairing};
use self::outbox::INLINE_BYTES;
pub use self::outbox::{Windows, can_share_memory};
use self::shared::Shared;
pub use self::stream::Pipe;
use self::stream::Stream;
use crate::frame::{Header, MAX_FRAME_BYTES, Run, Stamp};
use crate::membership::Membership;
use crate::net::Lane;

const WAKER: Token = Token(usize::MAX);

/// The links from this rank to the other members of a group, in one lane.
pub struct Mesh {
    links: Vec<Link>,
    /// The peers whose links are past dialling, in order of arrival.
    linked: Vec<usize>,
    host: Host,
    /// The peers in shared memory that have something new to see.
    to_wake: Vec<usize>,
    moved: bool,
    membership: Arc<Membership>,
    lane: Lane,
    seen_news: u64,
    /// Asks for a link to a peer, and says whether it is on this host.
    dial: Box<dyn Fn(usize, bool) + Send>,
    poll: Poll,
    events: Events,
}

enum Link {
    Idle,
    Dialled,
    Pairing(Box<Pairing>),
    Shared(Box<Shared>),
    Stream(Box<Stream>),
    Broken(Box<Trouble>),
}

/// What went wrong on the link to one peer.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{trouble}")]
pub struct LinkError {
    /// The other end.
    pub peer: usize,
    /// What happened.
    pub trouble: Trouble,
}

/// What can go wrong on a link.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Trouble {
    /// The peer closed it.
    #[error("the connection was closed")]
    Closed,
    /// The system refused a read or a write.
    #[error("{0}")]
    Io(Arc<io::Error>),
    /// The next frame is not the one that was asked for.
    #[error("a frame of {} bytes for call #{} came out of turn", .0.bytes, .0.stamp.number)]
    Unexpected(Header),
    /// The peer broke the protocol.
    #[error("{0}")]
    Corrupt(&'static str),
}

impl From<io::Error> for Trouble {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}

type Result<T> = std::result::Result<T, Box<LinkError>>;

#[inline]
fn on(peer: usize) -> impl FnOnce(Trouble) -> Box<LinkError> {
    move |trouble| Box::new(LinkError { peer, trouble })
}

/// Frames.
impl Mesh {
    /// Sends `runs` as one frame to each of `peers`, and says whether it has gone to all.
    ///
    /// With `lend`, a payload that lies in this rank's [`windows`](Self::windows) is read from there by peers in
    /// shared memory, and must stay as it is until [`returned_loans`](Self::returned_loans) has caught up.
    ///
    /// # Safety
    /// `runs` are readable.
    #[inline]
    pub unsafe fn send(&mut self, peers: &[usize], stamp: Stamp, runs: &[Run], lend: bool) -> Result<bool> {
        let header = Header { stamp, bytes: Run::total(runs) };
        assert!(header.bytes <= MAX_FRAME_BYTES);
        let (mut ready, mut shared) = (true, 0);
        for &peer in peers {
            ready &= match self.link(peer)? {
                (Link::Shared(link), _) => {
                    shared += 1;
                    link.has_room().map_err(on(peer))?
                }
                // SAFETY: the caller's promise.
                (Link::Stream(link), moved) => unsafe { link.send(header, runs, moved) }.map_err(on(peer))?,
                _ => false,
            };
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

    /// Writes a frame once for all of `peers` that are in shared memory, unless the arena is full.
    #[inline]
    unsafe fn post(&mut self, peers: &[usize], header: Header, runs: &[Run], lend: bool) -> bool {
        let Self { links, host, to_wake, .. } = self;
        let (mut lent, mut placed) = (None, None);
        if header.bytes > INLINE_BYTES {
            if let (true, [run], Some(outbox)) = (lend, runs, host.outbox()) {
                lent = outbox.offset_in_windows(*run);
            }
            if lent.is_none() {
                placed = host.arena.find(header.bytes, |reader, turn| links[reader].is_released(turn));
                let (Some(start), Some(outbox)) = (placed, host.outbox()) else { return false };
                // SAFETY: the gap is in the arena and nobody reads it.
                unsafe { Run::gather(runs, outbox.at(host.layout.arena() + start)) };
            }
        }
        let offset = lent.or(placed.map(|start| host.layout.arena() + start));
        for &peer in peers {
            let Link::Shared(link) = &mut links[peer] else { continue };
            // SAFETY: the mailbox has room, and a payload without an offset fits in a slot.
            let turn = unsafe { link.post(header, offset, runs) };
            if let Some(start) = placed {
                host.arena.occupy(start, header.bytes, peer, turn);
            } else if lent.is_some() {
                host.loans.push_back((peer, turn));
            }
            to_wake.push(peer);
        }
        true
    }

    /// The header of the next frame from `peer`, once it has come. The frame stays on the link.
    pub fn header(&mut self, peer: usize) -> Result<Option<Header>> {
        match self.link(peer)? {
            (Link::Shared(link), _) => link.next().map(|frame| frame.map(|(header, _)| header)),
            (Link::Stream(link), moved) => link.header(moved),
            _ => Ok(None),
        }
        .map_err(on(peer))
    }

    /// Consumes the next frame from `peer` into `runs`, and says whether all of it is there.
    ///
    /// # Safety
    /// `runs` are writable.
    #[inline]
    pub unsafe fn receive(&mut self, peer: usize, stamp: Stamp, runs: &[Run]) -> Result<bool> {
        let expected = Header { stamp, bytes: Run::total(runs) };
        let whole = match self.link(peer)? {
            // SAFETY: the caller's promise.
            (Link::Stream(link), moved) => unsafe { link.receive(expected, runs, moved) }.map_err(on(peer))?,
            // SAFETY: the payload is as long as the runs, and the caller vouches for those.
            _ => self.peek(peer, expected)?.map(|payload| unsafe { Run::scatter(payload, runs) }).is_some(),
        };
        if whole {
            self.release(peer);
        }
        Ok(whole)
    }

    /// The payload of the next frame from `peer`, once it is whole. It can be read until [`release`](Self::release).
    /// It may be unaligned, and a faulty peer may change it meanwhile.
    #[inline]
    pub fn peek(&mut self, peer: usize, expected: Header) -> Result<Option<*const u8>> {
        match self.link(peer)? {
            (Link::Shared(link), _) => link.next().and_then(|frame| match frame {
                Some((found, _)) if found != expected => Err(Trouble::Unexpected(found)),
                _ => Ok(frame.map(|(_, payload)| payload)),
            }),
            (Link::Stream(link), moved) => link.peek(expected, moved),
            _ => Ok(None),
        }
        .map_err(on(peer))
    }

    /// Consumes the frame that [`peek`](Self::peek) returned.
    #[inline]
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

    /// Wakes the peers that sleep on what was just sent or released. Call it before any long work or wait.
    #[inline]
    pub fn flush(&mut self) {
        if self.to_wake.is_empty() {
            return;
        }
        // Pairs with the fence in `arm`: either the peer sees the frame, or this sees that it sleeps.
        fence(SeqCst);
        for peer in self.to_wake.drain(..) {
            if let Link::Shared(link) = &mut self.links[peer] {
                link.wake_peer();
            }
        }
    }

    /// Whether anything was sent or received since this was last asked.
    #[inline]
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.moved)
    }
}

/// Staging in shared memory, which lets a device's copies go in and out with no copy by the processor.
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
    pub fn loans(&self) -> u64 {
        self.host.returned_loans + self.host.loans.len() as u64
    }

    /// How many of the [`loans`](Self::loans), oldest first, are no longer read.
    pub fn returned_loans(&mut self) -> u64 {
        while self.host.loans.front().is_some_and(|&(reader, turn)| self.links[reader].is_released(turn)) {
            self.host.loans.pop_front();
            self.host.returned_loans += 1;
        }
        self.host.returned_loans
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

/// Making links, waiting on them and closing them.
impl Mesh {
    /// `local` lists, in order, the ranks that may share memory with this one, itself included.
    pub(crate) fn new(
        membership: Arc<Membership>,
        lane: Lane,
        local: Vec<usize>,
        window_bytes: usize,
        dial: Box<dyn Fn(usize, bool) + Send>,
    ) -> io::Result<Self> {
        let poll = Poll::new()?;
        membership.add_waker(Arc::new(Waker::new(poll.registry(), WAKER)?));
        Ok(Self {
            links: membership.members().iter().map(|_| Link::Idle).collect(),
            linked: Vec::new(),
            host: Host::new(local, membership.rank(), window_bytes),
            to_wake: Vec::new(),
            moved: false,
            membership,
            lane,
            seen_news: 0,
            dial,
            poll,
            events: Events::with_capacity(64),
        })
    }

    /// A mesh whose links are given rather than dialled, for simulation.
    pub fn over_pipes(membership: Arc<Membership>, pipes: Vec<(usize, Box<dyn Pipe>)>) -> io::Result<Self> {
        let mut mesh = Self::new(membership, Lane::Collective, Vec::new(), 0, Box::new(|_, _| {}))?;
        for (peer, pipe) in pipes {
            mesh.links[peer] = Link::Stream(Box::new(Stream::new(pipe)));
            mesh.linked.push(peer);
        }
        Ok(mesh)
    }

    /// The peers that have a link, whichever end dialled it, in order of arrival.
    pub fn linked(&self) -> &[usize] {
        &self.linked
    }

    /// Whether frames to `peer` go through shared memory, once that is settled.
    pub fn is_shared(&self, peer: usize) -> Option<bool> {
        match self.links[peer] {
            Link::Shared(_) => Some(true),
            Link::Stream(_) => Some(false),
            _ => None,
        }
    }

    /// Takes in the links that the endpoint has made since the last call.
    pub fn accept(&mut self) {
        let news = self.membership.news();
        if std::mem::replace(&mut self.seen_news, news) == news {
            return;
        }
        for (peer, connection) in self.membership.take_arrivals(self.lane) {
            if !matches!(self.links[peer], Link::Idle | Link::Dialled) {
                continue;
            }
            // A bell that also reported room to write would ring whenever the peer answered it.
            let interest =
                if connection.is_local() { Interest::READABLE } else { Interest::READABLE | Interest::WRITABLE };
            let registered =
                self.poll.registry().register(&mut SourceFd(&connection.as_raw_fd()), Token(peer), interest);
            self.links[peer] = match registered {
                Err(error) => Link::Broken(Box::new(error.into())),
                Ok(()) if connection.is_local() => Link::Pairing(Box::new(Pairing::new(connection))),
                Ok(()) => Link::Stream(Box::new(Stream::new(Box::new(connection)))),
            };
            self.linked.push(peer);
            self.moved = true;
        }
    }

    /// The link to `peer`, as far as it can be brought up now.
    #[inline]
    fn link(&mut self, peer: usize) -> Result<(&mut Link, &mut bool)> {
        if !matches!(self.links[peer], Link::Shared(_) | Link::Stream(_)) {
            self.bring_up(peer)?;
        }
        Ok((&mut self.links[peer], &mut self.moved))
    }

    #[cold]
    fn bring_up(&mut self, peer: usize) -> Result<()> {
        self.accept();
        self.links[peer] = match std::mem::replace(&mut self.links[peer], Link::Dialled) {
            Link::Idle => {
                (self.dial)(peer, self.host.has(peer));
                Link::Dialled
            }
            Link::Pairing(pairing) => {
                let link = pairing.advance(peer, &mut self.host, self.poll.registry());
                self.moved |= !matches!(link, Link::Pairing(_));
                link
            }
            link => link,
        };
        if let Link::Broken(trouble) = &self.links[peer] { Err(on(peer)((**trouble).clone())) } else { Ok(()) }
    }

    /// Asks peers in shared memory to wake this rank. Whatever it waits for must be tried once more afterwards, and
    /// only then is it safe to [`sleep`](Self::sleep). A link that comes up during that try counts as progress.
    pub fn arm(&mut self) {
        if let Some(outbox) = self.host.outbox() {
            outbox.asleep().store(1, Relaxed);
            fence(SeqCst);
        }
    }

    /// Spares peers the cost of waking this rank.
    pub fn disarm(&mut self) {
        if let Some(outbox) = self.host.outbox() {
            outbox.asleep().store(0, Relaxed);
        }
    }

    /// Waits up to `patience` for anything to happen on a link or to the group. It may return early.
    pub fn sleep(&mut self, patience: Duration) {
        // The only error that a valid epoll descriptor gives is a signal's interruption.
        let _ = self.poll.poll(&mut self.events, Some(patience));
        for event in &self.events {
            if let Some(Link::Shared(link)) = self.links.get_mut(event.token().0) {
                link.answer_bell();
            }
        }
    }

    /// Discards incoming frames, and returns a peer that has yet to get what was sent to it, if there is one.
    pub fn drain(&mut self) -> Option<usize> {
        let mut undelivered = None;
        for &peer in &self.linked {
            if let Link::Stream(link) = &mut self.links[peer]
                && !link.drain()
            {
                undelivered = Some(peer);
            }
        }
        undelivered
    }
}

/// The descriptor is readable when [`Mesh::sleep`] would return at once, so one thread can wait on many meshes.
impl AsFd for Mesh {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poll.registry().as_fd()
    }
}

impl Link {
    fn is_released(&self, turn: u32) -> bool {
        matches!(self, Link::Shared(link) if link.is_released(turn))
    }
}
