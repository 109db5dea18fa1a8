//! Tests of the connection layer. Those with sockets use loopback or namespaces of their own, and drive every rank
//! from one thread, so a rank that is not advanced is as good as stopped.

mod connection;
mod connector;
mod handshake;
mod namespaces;
mod store_connections;
mod strangers;
#[cfg(feature = "tls")]
mod tls;

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, Socket, Type};

use super::*;
use crate::roster::{HostKey, Roster};

/// Whether there are abstract Unix sockets. Without them, a dial that asks for one gets TCP.
const HAS_UNIX: bool = cfg!(all(target_os = "linux", not(allhands_portable)));
const GENEROUS: Duration = Duration::from_secs(30);

fn soon() -> Instant {
    Instant::now() + GENEROUS
}

fn credentials(secret: &str) -> Credentials {
    Credentials::new(secret.as_bytes(), None).unwrap()
}

fn to(peer: usize) -> Route {
    Route { group: 7, lane: Lane::Collective, peer }
}

/// Ranks whose connectors are advanced only when an edge-triggered poll or a deadline says so, as in real use.
struct Job {
    roster: Arc<Roster>,
    ranks: Vec<Rank>,
    poll: Poll,
}

struct Rank {
    connector: Connector,
    outcomes: Vec<Outcome>,
    stopped: bool,
    woken: bool,
    /// Where its sockets are made, if not in the test's own network namespace.
    host: Option<namespaces::Host>,
}

impl Job {
    fn new(size: usize) -> Self {
        Self::with(vec![credentials("secret"); size], |_| {})
    }

    /// Ranks that seem to be on a host each, so that they dial the addresses in the roster.
    fn apart(size: usize, edit: impl FnOnce(&mut Roster)) -> Self {
        Self::with(vec![credentials("secret"); size], |roster| {
            for (rank, member) in roster.members.iter_mut().enumerate() {
                member.host_key = HostKey::named(&rank.to_string());
            }
            edit(roster);
        })
    }

    fn with(credentials: Vec<Credentials>, edit: impl FnOnce(&mut Roster)) -> Self {
        let bind = |_| Listeners::bind(&NetOptions::default(), None, true).unwrap();
        let listeners: Vec<_> = credentials.iter().map(bind).collect();
        let mut roster = Roster { job: 42, members: listeners.iter().map(Listeners::member).collect() };
        edit(&mut roster);
        let mut job = Self { roster: Arc::new(roster), ranks: Vec::new(), poll: Poll::new().unwrap() };
        listeners.into_iter().zip(credentials).for_each(|(listeners, credentials)| job.start(listeners, credentials));
        job
    }

    fn start(&mut self, listeners: Listeners, credentials: Credentials) {
        let rank = self.ranks.len();
        let connector = Connector::new(listeners, self.roster.clone(), rank, credentials).unwrap();
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(&connector);
        self.poll.registry().register(&mut SourceFd(&descriptor), Token(rank), Interest::READABLE).unwrap();
        self.ranks.push(Rank { connector, outcomes: Vec::new(), stopped: false, woken: false, host: None });
    }

    fn address(&self, rank: usize) -> SocketAddr {
        *self.roster.members[rank].addresses.last().unwrap()
    }

    fn dial(&mut self, from: usize, peer: usize) {
        self.ranks[from].connector.dial(to(peer), false, GENEROUS);
    }

    fn turn(&mut self, until: Instant) {
        let running = self.ranks.iter().filter(|rank| !rank.stopped);
        let due =
            running.filter_map(|rank| if rank.woken { Some(Instant::now()) } else { rank.connector.next_deadline() });
        let wait = due.fold(until, Instant::min).saturating_duration_since(Instant::now());
        let mut events = Events::with_capacity(64);
        self.poll
            .poll(&mut events, Some(wait))
            .or_else(|error| if error.kind() == ErrorKind::Interrupted { Ok(()) } else { Err(error) })
            .unwrap();
        events.iter().for_each(|event| self.ranks[event.token().0].woken = true);
        for rank in self.ranks.iter_mut().filter(|rank| !rank.stopped) {
            let now = Instant::now();
            if std::mem::take(&mut rank.woken) || rank.connector.next_deadline().is_some_and(|at| at <= now) {
                rank.host.iter().for_each(namespaces::Host::enter);
                rank.connector.advance(now, &mut rank.outcomes);
            }
        }
    }

    #[track_caller]
    fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        let deadline = soon();
        while !done(self) {
            self.turn(deadline);
            assert!(Instant::now() < deadline, "stuck");
        }
    }

    fn run_for(&mut self, duration: Duration) {
        let until = Instant::now() + duration;
        while Instant::now() < until {
            self.turn(until);
        }
    }

    #[track_caller]
    fn outcome(&mut self, rank: usize) -> Outcome {
        self.run_until(|job| !job.ranks[rank].outcomes.is_empty());
        self.ranks[rank].outcomes.remove(0)
    }

    #[track_caller]
    fn failure(&mut self, rank: usize) -> DialError {
        match self.outcome(rank) {
            Outcome::Failed(_, error) => error,
            connected => panic!("{connected:?}"),
        }
    }

    /// The next outcomes of two ranks, which must be the two ends of one connection.
    #[track_caller]
    fn ends(&mut self, one: usize, other: usize) -> [Connection; 2] {
        let [mut near, mut far] = [(one, other), (other, one)].map(|(rank, peer)| match self.outcome(rank) {
            Outcome::Connected(route, connection) if route == to(peer) => connection,
            outcome => panic!("{outcome:?}"),
        });
        assert_joined(&mut near, &mut far);
        [near, far]
    }

    fn is_idle(&self) -> bool {
        self.ranks.iter().filter(|rank| !rank.stopped).all(|rank| {
            let readable = poll(&mut [PollFd::new(&rank.connector, PollFlags::IN)], Some(&Timespec::default()));
            rank.connector.next_deadline().is_none() && readable == Ok(0)
        })
    }

    fn has_no_outcome(&self) -> bool {
        self.ranks.iter().all(|rank| rank.outcomes.is_empty())
    }
}

#[track_caller]
fn assert_joined(one: &mut Connection, other: &mut Connection) {
    one.write_all(b"ping").unwrap();
    assert_eq!(read_some(other), b"ping");
    other.write_all(b"pong").unwrap();
    assert_eq!(read_some(one), b"pong");
}

#[track_caller]
fn read_some(connection: &mut Connection) -> Vec<u8> {
    let mut buffer = [0; 256];
    connection.wait(Interest::READABLE, soon()).unwrap();
    let bytes = connection.read(&mut buffer).unwrap();
    buffer[..bytes].to_vec()
}

/// A listener that accepts in the kernel and says nothing.
fn silent_listener() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// A port that refuses connections, and is kept from other tests.
fn closed_port() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

/// A port that drops attempts to connect, because its backlog is full.
fn black_hole() -> (impl Sized, SocketAddr) {
    let (socket, address) = closed_port();
    socket.listen(0).unwrap();
    ((std::net::TcpStream::connect(address).unwrap(), socket), address)
}
