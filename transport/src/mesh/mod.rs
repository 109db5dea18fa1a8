//! The links of one lane of one group.
//!
//! Nothing here blocks except [`Mesh::sleep`]. An operation that cannot finish says so, and is repeated later with the
//! same arguments; each link has at most one frame under way in each direction. Links are dialled on first use.

mod arena;
mod frames;
mod host;
mod lending;
mod outbox;
mod remote;
#[cfg(any(test, feature = "fuzzing"))]
mod rig;
mod shared;
mod stream;
mod striped;

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};

use self::host::{Host, Pairing};
pub use self::lending::Lend;
pub use self::outbox::{Windows, can_share_memory};
use self::shared::Shared;
pub use self::stream::Pipe;
pub use self::striped::MAX_STREAMS;
use self::striped::Striped;
use crate::frame::Header;
use crate::membership::Membership;
use crate::net::{Connection, Lane};
use crate::pool::ThreadPool;

const WAKER: Token = Token(usize::MAX);

/// The links from this rank to the other members of a group, in one lane.
pub struct Mesh {
    links: Vec<Link>,
    /// The peers whose links are past dialling, in order of arrival.
    linked: Vec<usize>,
    host: Host,
    /// The peers in shared memory that have something new to see.
    to_wake: Vec<usize>,
    /// See [`take_progress`](Self::take_progress) and [`allow_spins`](Self::allow_spins).
    moved: bool,
    spins: u32,
    pool: Arc<ThreadPool>,
    streams: Vec<usize>,
    /// Further streams that came before their link's first: the peer, the stripe and the connection.
    early_streams: Vec<(usize, usize, Connection)>,
    membership: Arc<Membership>,
    lane: Lane,
    seen_news: u64,
    dial: Dial,
    poll: Poll,
    events: Events,
}

/// Asks for a connection to a peer in a lane, and says whether it is to be a Unix socket.
type Dial = Box<dyn Fn(usize, Lane, bool) + Send>;

/// What a mesh has to work with. `window_bytes` must be the same on all ranks, and `streams` at both ends of a link.
pub struct MeshOptions {
    /// The size of [`Mesh::windows`].
    pub window_bytes: usize,
    /// The threads that share large copies.
    pub pool: Arc<ThreadPool>,
    /// For each rank, over how many TCP connections large frames to it are spread, up to [`MAX_STREAMS`].
    pub streams: Vec<usize>,
}

enum Link {
    Idle,
    Dialled,
    Pairing(Box<Pairing>),
    Shared(Box<Shared>),
    Stream(Box<Striped>),
    Broken(Box<LinkErrorKind>),
}

/// What went wrong on the link to one peer.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{kind}")]
pub struct LinkError {
    /// The other end.
    pub peer: usize,
    /// What happened.
    pub kind: LinkErrorKind,
}

/// What can go wrong on a link.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LinkErrorKind {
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

impl From<io::Error> for LinkErrorKind {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}

type Result<T> = std::result::Result<T, Box<LinkError>>;

impl Mesh {
    /// `local` lists, in order, the ranks that may share memory with this one, itself included.
    pub(crate) fn new(
        membership: Arc<Membership>,
        lane: Lane,
        local: Vec<usize>,
        MeshOptions { window_bytes, pool, streams }: MeshOptions,
        dial: Dial,
    ) -> io::Result<Self> {
        let poll = Poll::new()?;
        membership.add_waker(Arc::new(Waker::new(poll.registry(), WAKER)?));
        Ok(Self {
            links: membership.members().iter().map(|_| Link::Idle).collect(),
            linked: Vec::new(),
            host: Host::new(local, membership.rank(), window_bytes),
            to_wake: Vec::new(),
            moved: false,
            spins: 0,
            pool,
            streams,
            early_streams: Vec::new(),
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
        let options = MeshOptions { window_bytes: 0, pool: Arc::new(ThreadPool::new(1)), streams: Vec::new() };
        let mut mesh = Self::new(membership, Lane::Collective, Vec::new(), options, Box::new(|_, _, _| {}))?;
        for (peer, pipe) in pipes {
            mesh.links[peer] = Link::Stream(Box::new(Striped::new(pipe, 1)));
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

    /// The threads that share large copies.
    #[inline]
    pub fn pool(&self) -> &ThreadPool {
        &self.pool
    }

    /// Takes in the links that the endpoint has made since the last call.
    pub fn accept(&mut self) {
        let news = self.membership.news();
        if std::mem::replace(&mut self.seen_news, news) == news {
            return;
        }
        for (lane, peer, connection) in self.membership.take_arrivals(self.lane) {
            connection.tune_for_data(self.streams[peer]);
            // A bell that also reported room to write would ring whenever the peer answered it.
            let interest =
                if connection.is_local() { Interest::READABLE } else { Interest::READABLE | Interest::WRITABLE };
            let registered =
                self.poll.registry().register(&mut SourceFd(&connection.as_raw_fd()), Token(peer), interest);
            let is_new = matches!(self.links[peer], Link::Idle | Link::Dialled);
            match (registered, &mut self.links[peer]) {
                (Err(error), link) => *link = Link::Broken(Box::new(error.into())),
                (Ok(()), Link::Stream(link)) => link.join(lane.stripe(), Box::new(connection)),
                // A peer dials further streams only once the first is up, but this end may hear of that later.
                (Ok(()), _) if lane != self.lane => self.early_streams.push((peer, lane.stripe(), connection)),
                (Ok(()), link) if is_new && connection.is_local() => {
                    *link = Link::Pairing(Box::new(Pairing::new(connection)))
                }
                (Ok(()), link) if is_new => {
                    let mut striped = Striped::new(Box::new(connection), self.streams[peer]);
                    for (_, stripe, connection) in self.early_streams.extract_if(.., |early| early.0 == peer) {
                        striped.join(stripe, Box::new(connection));
                    }
                    *link = Link::Stream(Box::new(striped));
                }
                _ => {}
            }
            if is_new && !matches!(self.links[peer], Link::Idle | Link::Dialled) {
                self.linked.push(peer);
            }
            self.moved = true;
        }
    }

    /// Takes the link to `peer` a step towards carrying a frame of `bytes`, and fails if it is broken.
    #[cold]
    fn bring_up(&mut self, peer: usize, bytes: usize) -> std::result::Result<(), LinkErrorKind> {
        self.accept();
        self.links[peer] = match std::mem::replace(&mut self.links[peer], Link::Dialled) {
            Link::Idle => {
                (self.dial)(peer, self.lane, self.host.has(peer));
                Link::Dialled
            }
            Link::Pairing(pairing) => {
                let link = pairing.advance(peer, &mut self.host, self.poll.registry());
                self.moved |= !matches!(link, Link::Pairing(_));
                link
            }
            Link::Stream(mut link) if link.lacks_streams(bytes) && !link.is_dialled => {
                (1..link.streams()).for_each(|stripe| (self.dial)(peer, self.lane.with_stripe(stripe), false));
                link.is_dialled = true;
                Link::Stream(link)
            }
            link => link,
        };
        if let Link::Broken(kind) = &self.links[peer] { Err((**kind).clone()) } else { Ok(()) }
    }

    /// Asks peers in shared memory to wake this rank. Whatever it waits for must be tried once more afterwards, and
    /// only then is it safe to [`sleep`](Self::sleep). A link that comes up during that try counts as progress.
    pub fn arm(&mut self) {
        if let Some(outbox) = self.host.outbox() {
            outbox.front().asleep.store(1, Relaxed);
            fence(SeqCst);
        }
    }

    /// Spares peers the cost of waking this rank.
    pub fn disarm(&mut self) {
        if let Some(outbox) = self.host.outbox() {
            outbox.front().asleep.store(0, Relaxed);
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
