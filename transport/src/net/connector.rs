//! Makes exactly one connection for each route, whichever end dials.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::acceptor::{Acceptor, Proven};
use super::connection::Connection;
use super::credentials::Credentials;
use super::dial::{Dial, Target};
use super::dial_error::DialError;
use super::handshake::{Identity, Request};
use super::listeners::Listeners;
use super::poller::Poller;
use super::route::Route;
use crate::roster::Roster;

/// A rank's listeners and every handshake in progress. It never blocks.
///
/// Call [`advance`](Self::advance) when its descriptor is readable and at [`next_deadline`](Self::next_deadline),
/// which any other call may change. A route is *up* from its [`Outcome::Connected`] until
/// [`hang_up`](Self::hang_up). While it is up at either end it gets no second connection: the peer's dial is declined,
/// and repeated for as long as its patience lasts.
pub struct Connector {
    roster: Arc<Roster>,
    rank: usize,
    credentials: Credentials,
    poller: Poller,
    acceptor: Acceptor,
    dials: BTreeMap<Route, Dial>,
    up: HashSet<Route>,
    /// The address at which each peer was first reached, which is tried first from then on. One that stands in during
    /// an outage may be on a slower network, so it does not take that place.
    worked: HashMap<usize, SocketAddr>,
}

/// What [`Connector::advance`] reports.
#[derive(Debug)]
pub enum Outcome {
    /// A route is up, by this rank's dial or the peer's. The connection is registered with no poll.
    Connected(Route, Connection),
    /// A dial has been given up. The route may be dialled again, and the peer may still dial it.
    Failed(Route, DialError),
}

impl Connector {
    /// Starts to serve as `rank`. If the whole roster is on one host, the TCP listener moves to loopback.
    pub fn new(listeners: Listeners, roster: Arc<Roster>, rank: usize, credentials: Credentials) -> io::Result<Self> {
        let members = roster.members.len();
        let Some(size) = u32::try_from(members).ok().filter(|_| rank < members) else {
            let message = format!("rank {rank} is not in a roster of {members}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        };
        let identity = Identity::Rank { job: roster.job, rank: rank as u32, size };
        let listeners = listeners.into_sockets(roster.is_on_one_host())?;
        let mut poller = Poller::new()?;
        let acceptor = Acceptor::new(listeners, identity, credentials.clone(), &mut poller)?;
        let (dials, up, worked) = Default::default();
        Ok(Self { roster, rank, credentials, poller, acceptor, dials, up, worked })
    }

    /// Asks for a connection, unless the route is up or being dialled. With `local` it is made over the peer's Unix
    /// socket, or over TCP if that cannot be reached.
    ///
    /// `patience` bounds the wait for the peer's host. Once that has accepted, a stopped or busy peer is waited for as
    /// long as its host answers.
    pub fn dial(&mut self, route: Route, local: bool, patience: Duration) {
        if self.up.contains(&route) || self.dials.contains_key(&route) {
            return;
        }
        let me = &self.roster.members[self.rank];
        let peer = self.roster.members.get(route.peer);
        let rail = peer.and_then(|peer| peer.rails.get(route.lane.stripe().checked_rem(peer.rails.len())?));
        let worked = rail.filter(|_| route.lane.stripe() > 0).or(self.worked.get(&route.peer)).copied();
        let targets = peer.map_or_else(Vec::new, |peer| Target::all(me, peer, local, worked));
        let between_hosts = peer.is_some_and(|peer| peer.host_key != me.host_key);
        let (job, from, to) = (self.roster.job, self.rank as u32, route.peer as u32);
        let request = Request { job, group: route.group, lane: Some(route.lane), from, to };
        self.dials.insert(route, Dial::new(request, targets, between_hosts, patience, self.poller.new_token()));
    }

    /// Cancels the route's dial and forgets that it was up. Its connection, if any, is the caller's to close.
    pub fn hang_up(&mut self, route: Route) {
        self.dials.remove(&route);
        self.up.remove(&route);
    }

    /// Whether `route` has been connected and not hung up.
    pub fn is_up(&self, route: Route) -> bool {
        self.up.contains(&route)
    }

    /// The routes whose dials are still under way, and have been accepted by the peer's host.
    pub fn answered(&self) -> impl Iterator<Item = Route> {
        self.dials.iter().filter(|(_, dial)| dial.is_answered()).map(|(&route, _)| route)
    }

    /// Why a connection cannot be accepted, if one is waiting and accepting has failed for `patience`.
    pub fn accept_failure(&self, patience: Duration, now: Instant) -> Option<&io::Error> {
        self.acceptor.accept_failure(patience, now)
    }

    /// Hangs up every route of a group.
    pub fn forget_group(&mut self, group: u128) {
        self.dials.retain(|route, _| route.group != group);
        self.up.retain(|route| route.group != group);
    }

    /// Does what can be done without waiting, and adds the results to `out`.
    pub fn advance(&mut self, now: Instant, out: &mut Vec<Outcome>) {
        let ready = self.poller.take_ready();
        self.dials.retain(|&route, dial| {
            match dial.advance(&self.poller, &ready, &self.credentials, now) {
                None => return true,
                Some(Err(error)) => out.push(Outcome::Failed(route, error)),
                Some(Ok((connection, address))) => {
                    tracing::debug!(?route, ?address, "dialled");
                    if let Some(address) = address.filter(|_| route.lane.stripe() == 0) {
                        self.worked.entry(route.peer).or_insert(address);
                    }
                    self.up.insert(route);
                    out.push(Outcome::Connected(route, connection));
                }
            }
            false
        });
        for proven in self.acceptor.advance(&mut self.poller, &ready, now) {
            out.extend(self.answer(proven));
        }
    }

    /// When to call [`advance`](Self::advance) even if nothing happens. It may have passed. `None` when idle.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.dials.values().filter_map(Dial::next_deadline).chain(self.acceptor.next_deadline()).min()
    }

    /// Admits or declines a peer's dial. Both ranks may be dialling the same route. If this rank's own dial is
    /// committed, meaning that the peer may be about to admit it, the lower rank's dial wins: the lower declines and
    /// the higher admits. If it is not yet committed it is simply dropped, so that a route comes up even if only one
    /// end can reach the other.
    fn answer(&mut self, (request, mut negotiation): Proven) -> Option<Outcome> {
        let route = Route { group: request.group, lane: request.lane?, peer: request.from as usize };
        let mine_wins = self.rank < route.peer && self.dials.get(&route).is_some_and(Dial::is_committed);
        let admit = !mine_wins && !self.up.contains(&route);
        if negotiation.answer(admit).is_err() || !admit {
            return None;
        }
        tracing::debug!(?route, "admitted");
        self.dials.remove(&route);
        self.up.insert(route);
        let connection = negotiation.finish();
        if let Some(address) = self.address_of(route.peer, &connection).filter(|_| route.lane.stripe() == 0) {
            self.worked.entry(route.peer).or_insert(address);
        }
        Some(Outcome::Connected(route, connection))
    }

    /// Where `peer` listens on the address from which it made `connection`, if it offers that one.
    fn address_of(&self, peer: usize, connection: &Connection) -> Option<SocketAddr> {
        let source = connection.socket().peer_addr().ok()?.as_socket()?.ip().to_canonical();
        self.roster.members.get(peer)?.addresses.iter().copied().find(|address| address.ip() == source)
    }
}

impl AsFd for Connector {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl AsRawFd for Connector {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
