//! One rank's whole rendezvous: reaches or serves the store, leads or follows there, and makes the rank's connector.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attempt::{Attempt, POLL_INTERVAL, random};
use super::error::JoinError;
use super::options::{Joined, StoreLocation, show_address};
use super::record_store::{Key, RecordStore};
use super::records::{Opening, Participant, Table, Verdict};
use super::{follower, leader};
use crate::net::handshake::PROTOCOL_VERSION;
use crate::net::{Connector, Credentials, Listeners};
use crate::roster::{Member, Roster};
use crate::store::remote::{is_refusal, loopback_addresses, resolve};
use crate::store::{Store, TcpStore, TcpStoreServer, TorchStore, time_until};

/// How long rank 0 goes on serving after a failure, for ranks that have yet to read the verdict.
pub(super) const LINGER: Duration = Duration::from_secs(1);

/// How long rank 0 waits for its port. The server of the group before may be about to let go of it.
const PORT_PATIENCE: Duration = Duration::from_secs(3);

/// How often a rank 0 that may be on the wrong host looks for another.
const RIVAL_INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn run(attempt: &Attempt, location: &StoreLocation) -> Result<Joined, JoinError> {
    let credentials = Credentials::new(attempt.token().unwrap_or_default(), attempt.net.tls.as_ref())
        .map_err(|error| JoinError::Setting(error.to_string()))?;
    let mut session = Session { attempt, credentials: &credentials, listeners: None, server: None };
    let table = match location {
        _ if attempt.terms.size == 1 => session.alone(),
        StoreLocation::Store(store) => session.take_part(&**store, store.is_confined_to_host()),
        StoreLocation::Address { host, port } if attempt.participant.rank == 0 => session.host(host, *port),
        StoreLocation::Address { host, port } => session.keep_trying(host, *port, |session, patience| {
            let store = TcpStore::connect(host, *port, &credentials, patience)?;
            Ok(session.take_part(&store, loopback_addresses(host).is_some()))
        }),
        // torch's server listens everywhere, so other hosts may take part even if we reach it through loopback.
        StoreLocation::TorchAddress { host, port } => session.keep_trying(host, *port, |session, patience| {
            Ok(session.take_part(&TorchStore::connect(host, *port, patience)?, false))
        }),
    };
    session.finish(table.map_err(|error| with_loopback_hint(error, location))?)
}

/// Ranks on other hosts cannot come to a loopback address, so it is a likely reason why some are missing.
fn with_loopback_hint(mut error: JoinError, location: &StoreLocation) -> JoinError {
    if let (JoinError::Missing { hint: hint @ None, .. }, StoreLocation::Address { host, .. }) = (&mut error, location)
        && loopback_addresses(host).is_some()
    {
        *hint = Some(format!(
            "given the address {host}, this rank listens only on loopback, so if any rank is on another host, give \
             every rank a MASTER_ADDR or ALLHANDS_ADDR at which that host can reach rank 0"
        ));
    }
    error
}

/// A rank of another protocol version cannot get into rank 0's store to object, so it only seems to be missing.
fn with_version_hint(mut error: JoinError, server: &TcpStoreServer) -> JoinError {
    if let (JoinError::Missing { hint, .. }, Some(theirs)) = (&mut error, server.refused_version()) {
        *hint = Some(format!(
            "the store refused a process that speaks protocol version {theirs}, and this rank speaks \
             {PROTOCOL_VERSION}: install one version of allhands everywhere"
        ));
    }
    error
}

struct Session<'a> {
    attempt: &'a Attempt,
    credentials: &'a Credentials,
    /// Bound at the first contact with the store, and kept, so that a claim made again is the same claim.
    listeners: Option<Listeners>,
    server: Option<TcpStoreServer>,
}

impl Session<'_> {
    fn alone(&mut self) -> Result<Table, JoinError> {
        let members = vec![self.listen(None, true)?];
        Ok(Table { job: u128::from_le_bytes(random()?), secret: Some(random()?), nonces: Vec::new(), members })
    }

    fn take_part(&mut self, store: &dyn Store, loopback_only: bool) -> Result<Table, JoinError> {
        let member = self.listen(store.local_address(), loopback_only)?;
        with_token_hint(self.attempt, store, |records| match self.attempt.participant.rank {
            0 => leader::lead(self.attempt, records, member, &mut || None),
            _ => follower::follow(self.attempt, records, &member),
        })
    }

    /// Repeats `connect` while it fails to connect or loses its connection. The server may not have started yet, or
    /// may be that of the group before, about to stop.
    fn keep_trying(
        &mut self,
        host: &str,
        port: u16,
        connect: impl Fn(&mut Self, Duration) -> io::Result<Result<Table, JoinError>>,
    ) -> Result<Table, JoinError> {
        let (attempt, start) = (self.attempt, Instant::now());
        let (rank, address) = (attempt.participant.rank, show_address(host, port));
        loop {
            // Dials are short at first, so that one dead address of several costs little, and longer for a busy server.
            let patience =
                (Duration::from_secs(2) + start.elapsed() / 4).min(time_until(attempt.deadline) + 5 * POLL_INTERVAL);
            let cause = match connect(self, patience) {
                Err(error) if is_refusal(error.kind()) => {
                    return Err(JoinError::Refused { rank, address, cause: error.to_string() });
                }
                Err(error) => error.to_string(),
                Ok(Err(error)) if is_lost_connection(&error) => error.to_string(),
                Ok(outcome) => return outcome,
            };
            attempt.pause(backoff(start));
            if attempt.is_over() {
                return Err(JoinError::Unreachable { rank, address, waited: attempt.patience, cause });
            }
        }
    }

    /// Serves the store and leads in it.
    fn host(&mut self, host: &str, port: u16) -> Result<Table, JoinError> {
        let server = self.take_port(host, port)?;
        let outcome = self.lead_in_own_store(host, port).map_err(|error| with_version_hint(error, &server));
        match outcome {
            Ok(_) => self.server = Some(server),
            Err(_) => server.linger(if self.attempt.is_cancelled() { POLL_INTERVAL } else { LINGER }),
        }
        outcome
    }

    fn take_port(&mut self, host: &str, port: u16) -> Result<TcpStoreServer, JoinError> {
        let start = Instant::now();
        let mut brief = self.attempt.clone();
        brief.deadline = brief.deadline.min(start + PORT_PATIENCE);
        let mut may_be_a_store = true;
        loop {
            let error = match TcpStoreServer::bind(host, port, self.credentials) {
                Ok(server) => return Ok(server),
                Err(error) => error,
            };
            if !matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied) {
                return Err(JoinError::io(format_args!("serve the store at {}", show_address(host, port)), &error));
            }
            if error.kind() != ErrorKind::AddrInUse || brief.is_over() {
                return Err(JoinError::Setting(format!(
                    "rank 0 cannot listen on port {port}: {error}; choose another in MASTER_PORT or ALLHANDS_ADDR"
                )));
            }
            // If another rank 0 has the port, taking part in its round tells every rank that there are two.
            if may_be_a_store {
                match TcpStore::connect(own_store_host(host), port, self.credentials, time_until(brief.deadline)) {
                    Ok(store) => {
                        let member = Member::of_this_process(Vec::new(), None);
                        let records = RecordStore::new(&store, &brief.run, brief.token());
                        if let Err(error @ JoinError::Duplicate { .. }) = follower::follow(&brief, &records, &member) {
                            return Err(error);
                        }
                    }
                    Err(error) => may_be_a_store = error.kind() == ErrorKind::ConnectionRefused,
                }
            }
            brief.pause(backoff(start));
        }
    }

    fn lead_in_own_store(&mut self, host: &str, port: u16) -> Result<Table, JoinError> {
        let (attempt, credentials) = (self.attempt, self.credentials);
        let store = TcpStore::connect(own_store_host(host), port, credentials, attempt.patience.max(PORT_PATIENCE))
            .map_err(|error| JoinError::io("reach rank 0's own store", &error))?;
        let named: Vec<_> = resolve(host, port).unwrap_or_default().iter().map(|address| address.ip()).collect();
        let ours: Vec<_> = named.iter().copied().filter(|&address| UdpSocket::bind((address, 0)).is_ok()).collect();
        let route = ours.iter().copied().find(|address| !address.is_loopback() && !address.is_unspecified());
        let member = self.listen(route, loopback_addresses(host).is_some())?;

        // An address that is not ours may be translated to us, or may be the host of a second rank 0.
        let mut next_look = (ours.is_empty() && !named.is_empty()).then(|| Instant::now() + RIVAL_INTERVAL);
        let mut look = || {
            next_look.filter(|&time| time <= Instant::now())?;
            let rival = find_rival(attempt, credentials, host, port);
            next_look = Some(Instant::now() + RIVAL_INTERVAL);
            rival
        };
        with_token_hint(attempt, &store, |records| leader::lead(attempt, records, member, &mut look))
    }

    fn listen(&mut self, store_route: Option<IpAddr>, loopback_only: bool) -> Result<Member, JoinError> {
        if let Some(listeners) = &self.listeners {
            return Ok(listeners.member());
        }
        let listeners = Listeners::bind(&self.attempt.net, store_route, loopback_only).map_err(cannot_listen)?;
        Ok(self.listeners.insert(listeners).member())
    }

    fn finish(self, Table { job, secret, members, .. }: Table) -> Result<Joined, JoinError> {
        let listeners = self.listeners.expect("a rank listens before it claims its place");
        let credentials =
            secret.map_or_else(|| self.credentials.clone(), |secret| self.credentials.with_secret(&secret));
        let roster = Arc::new(Roster { job, members });
        let connector = Connector::new(listeners, Arc::clone(&roster), self.attempt.participant.rank, credentials);
        Ok(Joined { roster, connector: connector.map_err(cannot_listen)?, server: self.server })
    }
}

/// Runs a rank's `part`, as leader or follower, in `store`. If ranks are missing, it looks whether they came with
/// another token.
fn with_token_hint(
    attempt: &Attempt,
    store: &dyn Store,
    part: impl FnOnce(&RecordStore) -> Result<Table, JoinError>,
) -> Result<Table, JoinError> {
    const MOST_RANKS_LOOKED_UP: usize = 4;
    let records = RecordStore::new(store, &attempt.run, attempt.token());
    records.record_presence(&attempt.participant)?;
    let mut outcome = part(&records);
    if let Err(JoinError::Missing { ranks, hint, .. }) = &mut outcome {
        *hint = ranks.iter().take(MOST_RANKS_LOOKED_UP).find_map(|&rank| records.token_hint(rank)).or(hint.take());
    }
    outcome
}

/// Returns the leader of an open round at `host`, and objects there, unless that leader is this very rank.
pub(super) fn find_rival(attempt: &Attempt, credentials: &Credentials, host: &str, port: u16) -> Option<Participant> {
    let store = TcpStore::connect(host, port, credentials, 4 * POLL_INTERVAL).ok()?;
    let records = RecordStore::new(&store, &attempt.run, attempt.token());
    let Opening { leader, .. } = records.peek(Key::Opening(records.recent_round().ok()?)).ok()?.record()?;
    if leader.nonce == attempt.participant.nonce || !records.peek::<Verdict>(Key::Verdict(&leader)).ok()?.is_absent() {
        return None;
    }
    leader::object_to_rival(attempt, &records, &leader).ok()?;
    Some(leader)
}

/// Where this host finds a server that was bound for `host`.
fn own_store_host(host: &str) -> &str {
    if loopback_addresses(host).is_some() { host } else { "localhost" }
}

/// An eighth of the time waited so far, which bounds both the delay added and the load.
fn backoff(start: Instant) -> Duration {
    (start.elapsed() / 8).clamp(Duration::from_micros(500), Duration::from_millis(500))
}

fn is_lost_connection(error: &JoinError) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
    matches!(
        error,
        JoinError::Io { kind: BrokenPipe | ConnectionAborted | ConnectionReset | TimedOut | UnexpectedEof, .. }
    )
}

fn cannot_listen(error: io::Error) -> JoinError {
    match error.kind() {
        ErrorKind::InvalidInput => JoinError::Setting(error.to_string()),
        _ => JoinError::io("listen for other ranks", &error),
    }
}
