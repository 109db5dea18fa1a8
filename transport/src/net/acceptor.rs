//! Accepts connections, and holds them until they have proved themselves.
//!
//! At most [`MAX_PENDING`] handshakes are pending. Beyond that, new connections stay in the kernel's backlog until a
//! pending one finishes or may be evicted. One that has sent nothing may be evicted soon, so idle connections cannot
//! keep ranks out. One that has sent a valid hello is safe for longer, so a burst of real ranks is served in turn. A
//! rank that is evicted anyway dials again.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use mio::Token;

use super::connection::Connection;
use super::credentials::Credentials;
use super::handshake::{HandshakeError, Identity, Request, Step};
use super::listeners::Listener;
use super::negotiation::{Negotiation, is_exhaustion, was_dropped};
use super::poller::Poller;

/// The most handshakes that are pending at once.
pub const MAX_PENDING: usize = 128;
/// How long a handshake may take, even if no other is waiting.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection is safe from eviction before a valid hello, and after one.
const SAFE_WHILE_SILENT: Duration = Duration::from_millis(50);
const SAFE_ONCE_GREETED: Duration = Duration::from_secs(2);
/// The pause after `accept` has failed, as it does while the descriptor table is full.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// Bounds the work of one call, so that a flood cannot hold up the owner's thread.
const ACCEPTS_AT_ONCE: usize = 64;

pub struct Acceptor {
    identity: Identity,
    credentials: Credentials,
    listeners: Vec<Listener>,
    listeners_token: Token,
    /// In order of arrival.
    pending: BTreeMap<Token, Pending>,
    /// Set while a backlog may hold connections that no event will announce again.
    accept_at: Option<Instant>,
    /// Since when accepting has failed, and why.
    accept_failure: Option<(Instant, io::Error)>,
    refused_version: Option<u16>,
}

struct Pending {
    negotiation: Negotiation,
    arrived: Instant,
    safe_until: Instant,
}

/// A dialler that has proved itself, and waits for [`Negotiation::answer`].
pub type Proven = (Request, Negotiation);

impl Acceptor {
    pub fn new(
        listeners: Vec<Listener>,
        identity: Identity,
        credentials: Credentials,
        poller: &mut Poller,
    ) -> io::Result<Self> {
        let listeners_token = poller.new_token();
        for listener in &listeners {
            poller.add(listener, listeners_token)?;
        }
        Ok(Self {
            identity,
            credentials,
            listeners,
            listeners_token,
            pending: BTreeMap::new(),
            accept_at: None,
            accept_failure: None,
            refused_version: None,
        })
    }

    /// Serves the sockets in `ready` that are the acceptor's, then its timers.
    pub fn advance(&mut self, poller: &mut Poller, ready: &[Token], now: Instant) -> Vec<Proven> {
        let mut proven = Vec::new();
        let before = self.pending.len();
        for &token in ready {
            proven.extend(self.serve(poller, token, now));
        }
        self.pending.retain(|_, entry| now < entry.arrived + HANDSHAKE_TIMEOUT);
        let has_new_room = self.pending.len() < before;
        if ready.contains(&self.listeners_token) || self.accept_at.is_some_and(|at| at <= now || has_new_room) {
            self.accept_at = None;
            for listener in 0..self.listeners.len() {
                let again = self.accept(listener, poller, now, &mut proven);
                self.accept_at = self.accept_at.into_iter().chain(again).min();
            }
        }
        proven
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let expiry = self.pending.values().next().map(|oldest| oldest.arrived + HANDSHAKE_TIMEOUT);
        expiry.into_iter().chain(self.accept_at).min()
    }

    /// Why a connection cannot be accepted, if one is waiting and accepting has failed for `patience`.
    pub fn accept_failure(&self, patience: Duration, now: Instant) -> Option<&io::Error> {
        let (since, error) = self.accept_failure.as_ref()?;
        (now >= *since + patience && self.listeners.iter().any(Listener::has_backlog)).then_some(error)
    }

    /// The protocol version of the last dialler that was refused for speaking another.
    pub fn refused_version(&self) -> Option<u16> {
        self.refused_version
    }

    /// Takes connections from one backlog. Says when to come back, unless it was emptied.
    fn accept(
        &mut self,
        listener: usize,
        poller: &mut Poller,
        now: Instant,
        proven: &mut Vec<Proven>,
    ) -> Option<Instant> {
        for _ in 0..ACCEPTS_AT_ONCE {
            let next_out = self.pending.iter().map(|(&token, entry)| (entry.safe_until, token)).min();
            let evicted = next_out.filter(|_| self.pending.len() >= MAX_PENDING);
            if let Some((safe_until, _)) = evicted.filter(|&(safe_until, _)| now < safe_until) {
                return Some(safe_until);
            }
            match self.listeners[listener].accept().and_then(|connection| self.add_pending(connection, poller, now)) {
                Ok(token) => {
                    self.accept_failure = None;
                    if let Some((_, evicted)) = evicted {
                        self.pending.remove(&evicted);
                    }
                    proven.extend(self.serve(poller, token, now));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.accept_failure = None;
                    return None;
                }
                Err(error) if was_dropped(&error) || error.kind() == ErrorKind::Interrupted => {}
                Err(error) => {
                    let is_shortage = is_exhaustion(&error);
                    if self.accept_failure.is_none() {
                        tracing::warn!(%error, "cannot accept a connection; will keep trying");
                        self.accept_failure = Some((now, error));
                    }
                    // Connections that have proved nothing must not hold the process's last descriptors.
                    match next_out {
                        Some((safe_until, token)) if safe_until <= now && is_shortage => self.pending.remove(&token),
                        _ => return Some(now + ACCEPT_PAUSE),
                    };
                }
            }
        }
        Some(now)
    }

    fn add_pending(&mut self, connection: Connection, poller: &mut Poller, now: Instant) -> io::Result<Token> {
        let negotiation = Negotiation::accept(connection, self.identity, &self.credentials)?;
        let token = poller.new_token();
        poller.add(&negotiation.connection, token)?;
        self.pending.insert(token, Pending { negotiation, arrived: now, safe_until: now + SAFE_WHILE_SILENT });
        Ok(token)
    }

    fn serve(&mut self, poller: &Poller, token: Token, now: Instant) -> Option<Proven> {
        let entry = self.pending.get_mut(&token)?;
        let request = loop {
            match entry.negotiation.advance() {
                Ok(None) => return None,
                Ok(Some(Step::Proven(request))) => break Some(request),
                Ok(Some(_)) => entry.safe_until = now + SAFE_ONCE_GREETED,
                Err(error) => {
                    tracing::debug!(%error, "dropped a connection that failed the handshake");
                    if let Ok(HandshakeError::WrongVersion { theirs }) = error.downcast::<HandshakeError>() {
                        self.refused_version = Some(theirs);
                    }
                    break None;
                }
            }
        };
        let negotiation = self.pending.remove(&token)?.negotiation;
        poller.remove(&negotiation.connection).ok()?;
        Some((request?, negotiation))
    }
}
