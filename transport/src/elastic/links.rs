//! An agent's sockets. It keeps a link to each peer that the agreement wants, and says when one cannot be had.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, BytesMut};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use super::agreement::Agreement;
use super::epoch::Id;
use super::message::Message;
use super::proposal::MAX_WAITING;
use crate::fork::Guarded;
use crate::net::{AgentConnector, AgentOutcome, Connection, DialError, DialFailure};
use crate::watch::DIAL_TIMEOUT;

/// Links take the tokens that follow.
pub(super) const WAKER: Token = Token(0);
const CONNECTOR: Token = Token(1);

/// The most that a link holds in either direction. A promise with an epoch of the largest job fits.
const MAX_BUFFERED_BYTES: usize = 64 << 20;
/// The longest message from a process that is no member, which has only its own record to send.
const MAX_OUTSIDERS_BYTES: usize = 16 << 10;
/// Enough for those that wait, and for as many again to be told that they cannot.
const MAX_LINKS_TO_OUTSIDERS: usize = 2 * MAX_WAITING;
/// How long a link may be silent before it is dropped, and dialled again if it is wanted.
const LINK_TIMEOUT: Duration = Duration::from_secs(5);
/// The least time from a link's start to the next dial, and from a dial that got no answer to the next.
const PAUSE_AFTER_LINK: Duration = Duration::from_millis(20);
const PAUSE_AFTER_SILENCE: Duration = Duration::from_millis(250);

pub(super) struct Links {
    connector: AgentConnector,
    registry: Guarded<Registry>,
    silence_limit: Duration,
    open: BTreeMap<Token, Link>,
    last_token: Token,
    setbacks: BTreeMap<Id, Setback>,
    /// Why a peer was last given up.
    pub last_failure: String,
}

struct Link {
    peer: Id,
    connection: Connection,
    is_dialled: bool,
    opened: Instant,
    incoming: BytesMut,
    outgoing: BytesMut,
}

struct Setback {
    since: Instant,
    redial_at: Option<Instant>,
}

impl Links {
    pub fn new(connector: AgentConnector, registry: Registry, silence_limit: Duration) -> io::Result<Self> {
        registry.register(&mut SourceFd(&connector.as_raw_fd()), CONNECTOR, Interest::READABLE)?;
        let (registry, (open, setbacks, last_failure)) = (Guarded::new(registry), Default::default());
        Ok(Self { connector, registry, silence_limit, open, last_token: CONNECTOR, setbacks, last_failure })
    }

    /// Serves the sockets whose tokens are `ready` and then all timers, and returns when it next has work.
    pub fn advance(
        &mut self,
        agreement: &mut Agreement,
        ready: impl Iterator<Item = Token>,
        now: Instant,
    ) -> Option<Instant> {
        for token in ready {
            let Some(link) = self.open.get_mut(&token) else { continue };
            let peer = link.peer;
            let is_outsider = !(link.is_dialled || agreement.is_member(peer) || agreement.is_newcomer());
            let limit_bytes = if is_outsider { MAX_OUTSIDERS_BYTES } else { MAX_BUFFERED_BYTES };
            if link
                .flush()
                .and_then(|()| link.read(limit_bytes, |message| agreement.receive(peer, message, now)))
                .is_err()
            {
                self.lose(token, agreement, now);
            }
        }
        for (peer, outcome) in self.connector.advance(now) {
            match outcome {
                AgentOutcome::Dialled(connection) => self.add(peer, connection, true, agreement, now),
                AgentOutcome::Accepted(connection) => self.add(peer, connection, false, agreement, now),
                AgentOutcome::Failed(error) => self.take_failed_dial(peer, &error, agreement, now),
            }
        }
        let deadline = loop {
            let deadline = agreement.advance(now);
            let broken = self.send(agreement.take_outbox());
            if broken.is_empty() {
                break deadline;
            }
            broken.into_iter().for_each(|token| self.lose(token, agreement, now));
        };
        self.dial_and_hang_up(agreement, now);
        let redials = self.setbacks.values().filter_map(|setback| setback.redial_at);
        redials.chain(deadline).chain(self.connector.next_deadline()).min()
    }

    fn add(&mut self, peer: Id, connection: Connection, is_dialled: bool, agreement: &mut Agreement, now: Instant) {
        let outsiders = || self.open.values().filter(|link| !agreement.is_member(link.peer)).count();
        if !is_dialled && !agreement.is_member(peer) && outsiders() >= MAX_LINKS_TO_OUTSIDERS {
            return;
        }
        self.last_token.0 += 1;
        let (token, interest) = (self.last_token, Interest::READABLE | Interest::WRITABLE);
        let register = |()| self.registry.register(&mut SourceFd(&connection.as_raw_fd()), token, interest);
        if connection.watch_for_silence(LINK_TIMEOUT).and_then(register).is_err() {
            return self.pause(peer, now + PAUSE_AFTER_SILENCE, now);
        }
        let (incoming, outgoing) = Default::default();
        self.open.insert(token, Link { peer, connection, is_dialled, opened: now, incoming, outgoing });
        self.setbacks.remove(&peer);
        agreement.linked(peer, now);
    }

    fn lose(&mut self, token: Token, agreement: &mut Agreement, now: Instant) {
        let Some(Link { peer, opened, .. }) = self.open.remove(&token) else { return };
        if self.open.values().any(|link| link.peer == peer) {
            return agreement.linked(peer, now);
        }
        self.pause(peer, opened + PAUSE_AFTER_LINK, now);
        agreement.unlinked(peer);
    }

    fn take_failed_dial(&mut self, peer: Id, error: &DialError, agreement: &mut Agreement, now: Instant) {
        if self.open.values().any(|link| link.peer == peer) {
            return;
        }
        self.pause(peer, now + PAUSE_AFTER_SILENCE, now);
        let is_dead = matches!(error.kind, DialFailure::Refused | DialFailure::Rejected);
        let is_overdue = now.saturating_duration_since(self.setbacks[&peer].since) >= self.silence_limit;
        if is_dead || is_overdue || error.kind == DialFailure::Silent && agreement.is_doubted(peer) {
            self.last_failure = error.reason();
            agreement.give_up_on(peer, now);
        }
    }

    fn pause(&mut self, peer: Id, until: Instant, now: Instant) {
        self.setbacks.entry(peer).or_insert(Setback { since: now, redial_at: None }).redial_at = Some(until);
    }

    /// Returns the links that have broken.
    fn send(&mut self, messages: Vec<(Id, Message)>) -> Vec<Token> {
        let newest: BTreeMap<_, _> = self.open.iter().map(|(&token, link)| (link.peer, token)).collect();
        let mut broken = Vec::new();
        for (peer, message) in messages {
            let Some(&token) = newest.get(&peer) else { continue };
            if self.open.get_mut(&token).is_some_and(|link| link.send(&message).is_err()) {
                broken.push(token);
            }
        }
        broken
    }

    /// Links between members are kept for the next change. One that was accepted is the peer's to close.
    fn dial_and_hang_up(&mut self, agreement: &Agreement, now: Instant) {
        let wanted: BTreeMap<_, _> = agreement.wanted().into_iter().map(|peer| (peer.id, &peer.agent)).collect();
        self.open
            .retain(|_, link| !link.is_dialled || wanted.contains_key(&link.peer) || agreement.is_member(link.peer));
        let linked: BTreeSet<_> = self.open.values().map(|link| link.peer).collect();
        let is_lacking = |peer| wanted.contains_key(&peer) && !linked.contains(&peer);
        self.connector.keep_dials(is_lacking);
        self.setbacks.retain(|&peer, setback| {
            setback.redial_at.take_if(|at| *at <= now);
            is_lacking(peer)
        });
        for (&peer, member) in wanted.iter().filter(|&(&peer, _)| is_lacking(peer)) {
            if self.setbacks.get(&peer).is_none_or(|setback| setback.redial_at.is_none()) {
                self.connector.dial(peer, member, DIAL_TIMEOUT);
            }
        }
    }
}

/// A message is its length in four little-endian bytes, and then itself in postcard's format.
impl Link {
    fn send(&mut self, message: &Message) -> io::Result<()> {
        let body = postcard::to_stdvec(message).expect("messages are plain data");
        if self.outgoing.len() + body.len() > MAX_BUFFERED_BYTES {
            return Err(ErrorKind::OutOfMemory.into());
        }
        self.outgoing.put_u32_le(body.len() as u32);
        self.outgoing.put_slice(&body);
        self.flush()
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut write = || {
            while !self.outgoing.is_empty() {
                let bytes = self.connection.write(&self.outgoing)?;
                self.outgoing.advance(bytes);
            }
            self.connection.flush()
        };
        write().or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(()) } else { Err(error) })
    }

    fn read(&mut self, limit_bytes: usize, mut take: impl FnMut(Message)) -> io::Result<()> {
        let mut chunk = [0; 4096];
        loop {
            match self.connection.read(&mut chunk) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(bytes) => self.incoming.put_slice(&chunk[..bytes]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error),
            }
            while let Some((length, rest)) = self.incoming.split_first_chunk() {
                let length = u32::from_le_bytes(*length) as usize;
                if length > limit_bytes {
                    return Err(ErrorKind::InvalidData.into());
                }
                let Some(body) = rest.get(..length) else { break };
                take(postcard::from_bytes(body).map_err(|_| ErrorKind::InvalidData)?);
                self.incoming.advance(4 + length);
            }
        }
    }
}
