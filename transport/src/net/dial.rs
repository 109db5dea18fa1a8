//! One outgoing connection. The peer's addresses are tried side by side, each starting a little after the one before.
//!
//! Any number of attempts may send a hello, but only the first that the right rank answers goes on to send its
//! proof, so the peer never admits two connections from one dial.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};
use std::{fmt, io, mem};

use mio::Token;

use super::addresses::MAX_ADDRESSES;
use super::connection::Connection;
use super::credentials::Credentials;
use super::dial_error::{DialError, DialFailure, SHORTAGE_ADVICE, describe, interface_advice};
use super::handshake::{Request, Step};
use super::negotiation::{Negotiation, is_exhaustion, was_dropped};
use super::poller::Poller;
use super::route::Lane;
use crate::roster::Member;

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(100);
/// The pause before an attempt is repeated doubles from the first of these to the second.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// An attempt is repeated at least this many times, since its time may all have passed while this process was stopped.
const FEWEST_REPEATS: u32 = 5;
/// How long to wait for a descriptor to come free.
const PATIENCE_WITH_EXHAUSTION: Duration = Duration::from_secs(1);
/// Keeps sums of times from overflowing.
const LONGEST_PATIENCE: Duration = Duration::from_secs(365 * 24 * 3600);

pub struct Dial {
    /// Shared by the sockets of all attempts.
    token: Token,
    request: Request,
    patience: Duration,
    started: Instant,
    /// Best first.
    attempts: Vec<Attempt>,
    between_hosts: bool,
}

/// A connection, and its TCP address if it has one.
pub type Reached = (Connection, Option<SocketAddr>);

/// A place where the peer may be.
#[derive(Clone, PartialEq)]
pub enum Target {
    /// Its Unix socket. The others are tried only if this fails.
    Unix(String),
    /// An address known to lead to the peer's host, so that whatever answer it gives is final.
    Known(SocketAddr),
    /// An address that the peer offers.
    Offered(SocketAddr),
    /// An address that the dialler's host has too, as with a Docker bridge. A failure says nothing of the peer.
    Ambiguous(SocketAddr),
}

struct Attempt {
    target: Target,
    state: State,
    repeats: u32,
    first_setback: Option<Instant>,
}

enum State {
    Waiting { until: Instant },
    Running { negotiation: Box<Negotiation>, connect_by: Option<Instant>, greeted: bool },
    Failed(io::Error),
}

impl Dial {
    /// Plans a dial, which starts at the first [`advance`](Self::advance).
    pub fn new(request: Request, targets: Vec<Target>, between_hosts: bool, patience: Duration, token: Token) -> Self {
        let (started, patience) = (Instant::now(), patience.min(LONGEST_PATIENCE));
        let stagger = STAGGER.min(patience / 2 / targets.len().max(1) as u32);
        let attempts = (0..).zip(targets).map(|(place, target)| {
            let state = State::Waiting { until: started + stagger * place };
            Attempt { target, state, repeats: 0, first_setback: None }
        });
        Self { token, request, patience, started, attempts: attempts.collect(), between_hosts }
    }

    /// Whether the peer may be about to admit this dial.
    pub fn is_committed(&self) -> bool {
        self.attempts.iter().any(|attempt| matches!(attempt.state, State::Running { greeted: true, .. }))
    }

    /// Whether the peer's host has accepted a connection, on which the handshake is not yet done.
    pub fn is_answered(&self) -> bool {
        self.attempts.iter().any(|attempt| match (&attempt.target, &attempt.state) {
            (Target::Ambiguous(_), _) => false,
            (_, State::Running { negotiation, .. }) => negotiation.is_connected(),
            _ => false,
        })
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        if self.attempts.is_empty() {
            return Some(self.started);
        }
        let eligible = if self.attempts[0].holds_back_others() { &self.attempts[..1] } else { &self.attempts };
        let deadlines = eligible.iter().filter_map(|attempt| match attempt.state {
            State::Waiting { until } => Some(until),
            State::Running { connect_by, .. } => connect_by,
            State::Failed(_) => None,
        });
        deadlines.min()
    }

    /// Moves every attempt on, if the dial's token is among the sorted `ready` or its deadline has come. Gives the
    /// result once there is one.
    pub fn advance(
        &mut self,
        poller: &Poller,
        ready: &[Token],
        credentials: &Credentials,
        now: Instant,
    ) -> Option<Result<Reached, DialError>> {
        let is_due = ready.binary_search(&self.token).is_ok() || self.next_deadline().is_some_and(|at| at <= now);
        if !is_due {
            return None;
        }
        let mut all_failed = true;
        let mut index = 0;
        while let Some(attempt) = self.attempts.get_mut(index) {
            if matches!(attempt.state, State::Waiting { until } if until <= now || (all_failed && attempt.repeats == 0))
            {
                // An attempt that starts late, as after this process was stopped, still gets a fair time.
                let connect_by = (self.started + self.patience).max(now + self.patience / 2);
                attempt.state = match attempt.target.dial(self.request, credentials, poller, self.token) {
                    Ok(negotiation) => State::Running { negotiation, connect_by: Some(connect_by), greeted: false },
                    Err(error) => attempt.after(error, self.patience, now),
                };
            }
            match attempt.advance(poller, self.request.lane, self.patience, now) {
                Ok(Some(connection)) => return Some(Ok((connection, attempt.target.address()))),
                Ok(None) => {}
                Err(error) => attempt.state = attempt.after(error, self.patience, now),
            }
            all_failed &= matches!(attempt.state, State::Failed(_));
            if attempt.has_found_the_peer() {
                all_failed = matches!(attempt.state, State::Failed(_));
                self.attempts = vec![self.attempts.swap_remove(index)];
                break;
            }
            if attempt.holds_back_others() {
                break;
            }
            index += 1;
        }
        all_failed.then(|| Err(self.error()))
    }

    fn error(&self) -> DialError {
        let failures = self.attempts.iter().filter_map(|attempt| match &attempt.state {
            State::Failed(error) => Some((&attempt.target, error)),
            _ => None,
        });
        // Wherever the peer may be, silence counts for more than a refusal from some other address: a firewall may
        // refuse on one interface while the other has an outage.
        let doubt = |target: &Target, kind| match (target, kind) {
            (Target::Known(_), _) => 0,
            (Target::Offered(_), DialFailure::Local | DialFailure::Silent) => 1,
            (Target::Offered(_), _) => 2,
            (Target::Ambiguous(_) | Target::Unix(_), _) => 3,
        };
        let weightiest = failures.clone().min_by_key(|(target, error)| {
            let kind = DialFailure::of(error);
            (doubt(target, kind), kind)
        });
        let kind = weightiest.map_or(DialFailure::Silent, |(_, error)| DialFailure::of(error));
        let was_turned_away =
            weightiest.is_some_and(|(_, error)| was_dropped(error) || error.kind() == io::ErrorKind::ResourceBusy);
        let places: Vec<_> = failures.map(|(target, error)| format!("at {target} ({})", describe(error))).collect();
        let places = if places.is_empty() { "as it offers no address".into() } else { places.join(" or ") };
        let only_loopback = |attempt: &Attempt| attempt.target.address().is_some_and(|to| to.ip().is_loopback());
        let advice: String = match kind {
            DialFailure::Local => SHORTAGE_ADVICE.into(),
            // A peer that was found needs no other address, and the handshake's error has its own advice.
            DialFailure::Rejected if self.attempts.iter().any(Attempt::was_denied) => String::new(),
            _ if !self.between_hosts => String::new(),
            _ if self.attempts.iter().all(only_loopback) => {
                "; it is on another host, so give it an ALLHANDS_INTERFACE or ALLHANDS_ADVERTISE other than loopback"
                    .into()
            }
            _ => interface_advice(),
        };
        let Request { from, to, .. } = self.request;
        DialError { kind, was_turned_away, from, to, detail: places + &advice }
    }
}

impl Attempt {
    fn advance(
        &mut self,
        poller: &Poller,
        lane: Option<Lane>,
        patience: Duration,
        now: Instant,
    ) -> io::Result<Option<Connection>> {
        let State::Running { negotiation, connect_by, greeted } = &mut self.state else { return Ok(None) };
        loop {
            match negotiation.advance()? {
                Some(Step::Greeted) => {
                    *greeted = true;
                    self.target.confirm();
                    // The peer may admit this connection and start to use it. A data link cannot then be made again.
                    if lane.is_some_and(|lane| lane != Lane::Watch) && !negotiation.connection.is_local() {
                        *connect_by = None;
                        negotiation.connection.watch_for_silence(patience)?;
                        negotiation.connection.outlast_silence();
                    }
                }
                Some(Step::Admitted) => break,
                Some(_) => {
                    let message = "it still holds an earlier connection for this group and lane";
                    return Err(io::Error::new(io::ErrorKind::ResourceBusy, message));
                }
                None if negotiation.is_connected() => {
                    // From here on the peer may take any time, so long as its host is there.
                    if connect_by.take().is_some() {
                        negotiation.connection.watch_for_silence(2 * patience)?;
                    }
                    return Ok(None);
                }
                None if connect_by.is_some_and(|deadline| deadline <= now) => {
                    return Err(io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {patience:?}")));
                }
                None => return Ok(None),
            }
        }
        poller.remove(&negotiation.connection)?;
        negotiation.connection.tolerate_silence()?;
        match mem::replace(&mut self.state, State::Waiting { until: now }) {
            State::Running { negotiation, .. } => Ok(Some(negotiation.finish())),
            _ => unreachable!("the attempt was running"),
        }
    }

    /// The state that follows `error`: another try if it may pass, and failure otherwise.
    fn after(&mut self, error: io::Error, patience: Duration, now: Instant) -> State {
        let patience = match error.kind() {
            _ if is_exhaustion(&error) => patience.min(PATIENCE_WITH_EXHAUSTION),
            _ if was_dropped(&error) => patience,
            // The dial was declined, or a Unix socket's backlog is full.
            io::ErrorKind::ResourceBusy | io::ErrorKind::WouldBlock => patience,
            _ => return State::Failed(error),
        };
        let since = *self.first_setback.get_or_insert(now);
        if self.repeats >= FEWEST_REPEATS && since + patience <= now {
            return State::Failed(error);
        }
        let pause = LONGEST_PAUSE.min(SHORTEST_PAUSE * (1 << self.repeats.min(8)));
        self.repeats = self.repeats.saturating_add(1);
        State::Waiting { until: now + pause }
    }

    /// Whether this attempt has had an answer from the peer's host, which makes the others pointless.
    fn has_found_the_peer(&self) -> bool {
        match (&self.target, &self.state) {
            (Target::Known(_) | Target::Unix(_), State::Running { negotiation, .. }) => negotiation.is_connected(),
            (Target::Known(_), State::Failed(error)) => DialFailure::of(error) != DialFailure::Silent,
            _ => false,
        }
    }

    fn holds_back_others(&self) -> bool {
        matches!(self.target, Target::Unix(_)) && !matches!(self.state, State::Failed(_))
    }

    fn was_denied(&self) -> bool {
        use io::ErrorKind::{PermissionDenied, ResourceBusy, Unsupported};
        matches!(&self.state, State::Failed(error) if matches!(error.kind(), PermissionDenied | ResourceBusy | Unsupported))
    }
}

impl Target {
    /// Where `me` should look for `peer`, best first. `worked` is the address that first led to it.
    pub fn all(me: &Member, peer: &Member, local: bool, worked: Option<SocketAddr>) -> Vec<Self> {
        let mut targets = Vec::from_iter(peer.local_name.clone().filter(|_| local).map(Self::Unix));
        let offered = peer.addresses.iter().copied().take(MAX_ADDRESSES);
        if me.host_key == peer.host_key {
            // A rank that offers any other address listens on loopback too, in both families.
            match peer.addresses.first() {
                Some(&first) if first.ip().is_loopback() => targets.push(Self::Known(first)),
                Some(first) => targets.extend([
                    Self::Known((Ipv4Addr::LOCALHOST, first.port()).into()),
                    Self::Offered((Ipv6Addr::LOCALHOST, first.port()).into()),
                ]),
                None => {}
            }
            return targets;
        }
        let is_mine = |address: &SocketAddr| me.addresses.iter().any(|mine| mine.ip() == address.ip());
        let (ambiguous, distinct): (Vec<_>, Vec<_>) = offered.filter(|&to| Some(to) != worked).partition(is_mine);
        targets.extend(worked.map(Self::Known));
        targets.extend(distinct.into_iter().map(Self::Offered));
        targets.extend(ambiguous.into_iter().map(Self::Ambiguous));
        targets
    }

    fn address(&self) -> Option<SocketAddr> {
        match *self {
            Self::Unix(_) => None,
            Self::Known(address) | Self::Offered(address) | Self::Ambiguous(address) => Some(address),
        }
    }

    /// Records that the right rank answered here.
    fn confirm(&mut self) {
        if let Some(address) = self.address() {
            *self = Self::Known(address);
        }
    }

    fn dial(
        &self,
        request: Request,
        credentials: &Credentials,
        poller: &Poller,
        token: Token,
    ) -> io::Result<Box<Negotiation>> {
        let address = match self {
            Self::Unix(name) => crate::os::abstract_address(name)?,
            Self::Known(address) | Self::Offered(address) | Self::Ambiguous(address) => (*address).into(),
        };
        let negotiation = Negotiation::dial(&address, request, credentials)?;
        poller.add(&negotiation.connection, token)?;
        Ok(Box::new(negotiation))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address() {
            Some(address) => address.fmt(formatter),
            None => formatter.write_str("its Unix socket"),
        }
    }
}
