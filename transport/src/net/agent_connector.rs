//! Connections between processes that know each other by an identity, and need share no roster.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use super::acceptor::Acceptor;
use super::connection::Connection;
use super::credentials::Credentials;
use super::dial::{Dial, Target};
use super::dial_error::DialError;
use super::handshake::{Identity, Request};
use super::listeners::Listeners;
use super::poller::Poller;
use super::route::Lane;
use crate::roster::Member;

/// An agent's listener and its handshakes in progress. It never blocks.
///
/// The handshake is that of ranks, with each agent as rank 1 of a job that has its identity. So another process that
/// comes to listen on the same port is never taken for it. Dials that cross give two connections.
pub struct AgentConnector {
    id: u128,
    member: Member,
    credentials: Credentials,
    poller: Poller,
    acceptor: Acceptor,
    dials: BTreeMap<u128, Dial>,
}

/// What [`AgentConnector::advance`] reports about a peer.
pub enum AgentOutcome {
    Dialled(Connection),
    Accepted(Connection),
    Failed(DialError),
}

impl AgentConnector {
    pub fn new(listeners: Listeners, id: u128, member: Member, credentials: Credentials) -> io::Result<Self> {
        let (identity, mut poller) = (Identity::Rank { job: id, rank: 1, size: 2 }, Poller::new()?);
        let acceptor = Acceptor::new(listeners.into_sockets(false)?, identity, credentials.clone(), &mut poller)?;
        Ok(Self { id, member, credentials, poller, acceptor, dials: BTreeMap::new() })
    }

    /// Dials `peer`, which listens where `member` says, unless that is under way. `patience` bounds the wait for its host.
    pub fn dial(&mut self, peer: u128, member: &Member, patience: Duration) {
        self.dials.entry(peer).or_insert_with(|| {
            let request = Request { job: peer, group: self.id, lane: Some(Lane::Watch), from: 0, to: 1 };
            let (targets, between_hosts) =
                (Target::all(&self.member, member, false, None), member.host_key != self.member.host_key);
            Dial::new(request, targets, between_hosts, patience, self.poller.new_token())
        });
    }

    /// Cancels the dials to peers that are no longer wanted.
    pub fn keep_dials(&mut self, is_wanted: impl Fn(u128) -> bool) {
        self.dials.retain(|&peer, _| is_wanted(peer));
    }

    /// Does what can be done without waiting. Call it when the descriptor is readable, and at the next deadline.
    pub fn advance(&mut self, now: Instant) -> Vec<(u128, AgentOutcome)> {
        let (ready, mut outcomes) = (self.poller.take_ready(), Vec::new());
        self.dials.retain(|&peer, dial| {
            let Some(result) = dial.advance(&self.poller, &ready, &self.credentials, now) else {
                return true;
            };
            outcomes.push((peer, result.map_or_else(AgentOutcome::Failed, |reached| AgentOutcome::Dialled(reached.0))));
            false
        });
        for (request, mut negotiation) in self.acceptor.advance(&mut self.poller, &ready, now) {
            if negotiation.answer(true).is_ok() {
                outcomes.push((request.group, AgentOutcome::Accepted(negotiation.finish())));
            }
        }
        outcomes
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.dials.values().filter_map(Dial::next_deadline).chain(self.acceptor.next_deadline()).min()
    }
}

impl AsRawFd for AgentConnector {
    fn as_raw_fd(&self) -> RawFd {
        self.poller.as_fd().as_raw_fd()
    }
}
