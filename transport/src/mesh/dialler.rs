//! Makes links on first use: asks the endpoint for connections, and turns those that arrive into links.

use std::collections::HashSet;
use std::io;
use std::mem;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use super::link::Link;
use super::shared::{Host, Paired, Pairing};
use super::state::LinkState;
use super::striped::StreamLink;
use crate::membership::Membership;
use crate::net::{Connection, Lane};

/// Asks for a connection to a peer in a lane, and says whether it is to be a Unix socket.
pub(super) type Dial = Box<dyn Fn(usize, Lane, bool) + Send>;

const BOTH_WAYS: Interest = Interest::READABLE.add(Interest::WRITABLE);

pub(super) struct Dialler {
    /// Where the endpoint leaves this group's connections, whichever end dialled them.
    pub membership: Arc<Membership>,
    /// The peers that have a connection, in order of arrival.
    pub linked: Vec<usize>,
    lane: Lane,
    dial: Dial,
    /// For each rank, over how many connections large frames to it are spread.
    streams: Vec<usize>,
    /// The peers to which this rank has dialled those further connections.
    striped: HashSet<usize>,
    /// Further connections that came before their link's first: the peer, the stripe and the connection.
    early: Vec<(usize, usize, Connection)>,
    /// The value of [`Membership::news`] when arrivals were last taken.
    seen_news: u64,
}

impl Dialler {
    pub fn new(membership: Arc<Membership>, lane: Lane, streams: Vec<usize>, dial: Dial) -> Self {
        let (linked, striped, early) = Default::default();
        Self { membership, linked, lane, dial, streams, striped, early, seen_news: 0 }
    }

    /// Takes in the connections that have arrived since the last call, and says whether there were any.
    pub fn accept(&mut self, links: &mut [LinkState], registry: &Registry) -> bool {
        let news = self.membership.news();
        if mem::replace(&mut self.seen_news, news) == news {
            return false;
        }
        let arrivals = self.membership.take_arrivals(self.lane);
        let any_arrived = !arrivals.is_empty();
        for (lane, peer, connection) in arrivals {
            connection.tune_for_data(self.streams[peer]);
            // A Unix socket will only carry wake-ups. If it also reported room to write, this rank would be woken each
            // time that the peer read one.
            let interest = if connection.is_local() { Interest::READABLE } else { BOTH_WAYS };
            let registered = registry.register(&mut SourceFd(&connection.as_raw_fd()), Token(peer), interest);
            let is_new = matches!(links[peer], LinkState::Idle | LinkState::Dialled);
            match (registered, links[peer].link_mut()) {
                (Err(error), _) => links[peer] = broken(error),
                (Ok(()), Some(link)) => link.add_connection(lane.stripe(), connection),
                // A peer dials further connections only once the first is up, but this end may hear of that later.
                (Ok(()), None) if lane != self.lane => self.early.push((peer, lane.stripe(), connection)),
                (Ok(()), None) if is_new => links[peer] = self.open(peer, connection),
                (Ok(()), None) => {}
            }
            if is_new && !matches!(links[peer], LinkState::Idle | LinkState::Dialled) {
                self.linked.push(peer);
            }
        }
        any_arrived
    }

    /// Takes the link to `peer` a step towards carrying a frame of `bytes`, and says whether its state changed.
    pub fn advance(
        &mut self,
        peer: usize,
        state: &mut LinkState,
        bytes: usize,
        host: &mut Host,
        registry: &Registry,
    ) -> bool {
        let was_pairing = matches!(state, LinkState::Pairing(_));
        *state = match mem::replace(state, LinkState::Dialled) {
            LinkState::Idle => {
                (self.dial)(peer, self.lane, host.has(peer));
                LinkState::Dialled
            }
            LinkState::Pairing(pairing) => match pairing.advance(peer, host) {
                Ok(Paired::NotYet(pairing)) => LinkState::Pairing(pairing),
                Ok(Paired::Shared(link)) => LinkState::Shared(link),
                Ok(Paired::SocketOnly(socket)) => registry
                    .reregister(&mut SourceFd(&socket.as_raw_fd()), Token(peer), BOTH_WAYS)
                    .map_or_else(broken, |()| LinkState::Other(Box::new(StreamLink::new(Box::new(socket), 1)))),
                Err(error) => broken(error),
            },
            LinkState::Other(link) if link.lacks_connections(bytes) && self.striped.insert(peer) => {
                (1..self.streams[peer]).for_each(|stripe| (self.dial)(peer, self.lane.with_stripe(stripe), false));
                LinkState::Other(link)
            }
            unchanged => unchanged,
        };
        was_pairing && !matches!(state, LinkState::Pairing(_))
    }

    /// Chooses the kind of link that a peer's first connection becomes.
    fn open(&mut self, peer: usize, connection: Connection) -> LinkState {
        if connection.is_local() {
            return LinkState::Pairing(Box::new(Pairing::new(connection)));
        }
        let mut link = StreamLink::new(Box::new(connection), self.streams[peer]);
        for (_, stripe, connection) in self.early.extract_if(.., |early| early.0 == peer) {
            link.add_connection(stripe, connection);
        }
        LinkState::Other(Box::new(link))
    }
}

fn broken(error: io::Error) -> LinkState {
    LinkState::Broken(Box::new(error.into()))
}
