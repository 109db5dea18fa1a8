//! Stands in for the endpoint's thread: it gives the real [`Watch`] simulated sockets and time.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_transport::watch::{Action, Loss, Message, Warning, Watch};
use allhands_transport::{Membership, Pipe};
use bytes::{Buf, BytesMut};

use super::network::{SharedNetwork, Thread};
use super::scenario::Scenario;
use super::socket::Socket;

/// The handshake, reduced to a byte from the dialler and one of two from the acceptor.
const HELLO: u8 = 0;
const ADMITTED: u8 = 1;
const DECLINED: u8 = 2;
/// The pause before a dial that was declined or dropped is repeated.
const REPEAT_PAUSE: Duration = Duration::from_millis(20);
/// How often the watch is told of data links while any is stuck.
const STUCK_INTERVAL: Duration = Duration::from_millis(500);

pub struct Watcher {
    watch: Watch,
    rank: usize,
    network: SharedNetwork,
    /// Where virtual time starts. Only differences from it have any effect.
    origin: Instant,
    links: BTreeMap<usize, Link>,
    /// When the data links are next checked, while any is stuck.
    next_check: Option<Duration>,
    /// When each warning was given.
    pub warnings: Vec<(Duration, Warning)>,
}

struct Link {
    socket: Socket,
    received: BytesMut,
    is_open: bool,
}

impl Watcher {
    pub fn new(world: Arc<Membership>, scenario: &Scenario, network: SharedNetwork) -> Self {
        let (rank, origin) = (world.rank(), Instant::now());
        let mut watch = Watch::new(rank, &scenario.hosts, scenario.silence_limit);
        watch.enter(world, origin);
        let (links, warnings) = Default::default();
        Self { watch, rank, network, origin, links, next_check: None, warnings }
    }

    pub fn watch(&self) -> &Watch {
        &self.watch
    }

    /// Tells the watch something, with the time, and does what it then asks for.
    pub fn with<T>(&mut self, change: impl FnOnce(&mut Watch, Instant) -> T) -> T {
        let now = self.now();
        let result = change(&mut self.watch, now);
        self.act();
        result
    }

    /// Does all that can be done now.
    pub fn serve(&mut self) {
        for peer in self.links.keys().copied().collect::<Vec<_>>() {
            self.read(peer);
            self.act();
        }
        while let Some((peer, socket)) = Socket::accept(&self.network, self.rank) {
            self.answer(peer, socket);
            self.act();
        }
        let stuck = self.network.lock().stuck_links(self.rank, self.origin);
        let next_check = (!stuck.is_empty()).then(|| self.network.lock().now + STUCK_INTERVAL);
        if std::mem::replace(&mut self.next_check, next_check).or(next_check).is_some() {
            self.with(|watch, now| watch.set_stuck_links(&stuck, now));
        }
        self.with(Watch::tick);
    }

    /// Whether the goodbye is done with.
    pub fn may_exit(&self) -> bool {
        let is_delivered = self.links.values().all(|link| !link.is_open || link.socket.is_delivered());
        self.watch.may_exit(is_delivered, self.now())
    }

    fn now(&self) -> Instant {
        self.origin + self.network.lock().now
    }

    fn read(&mut self, peer: usize) {
        let now = self.now();
        let Some(link) = self.links.get_mut(&peer) else { return };
        let ending = link.fill();
        if !link.is_open && !link.received.is_empty() {
            if link.received.get_u8() == DECLINED {
                return self.dial(peer, REPEAT_PAUSE);
            }
            link.is_open = true;
            link.socket.set_timeout(self.watch.link_timeout());
            self.watch.link_opened(peer, now);
        }
        while let Some(message) = Message::decode(&mut link.received).expect("a watch wrote it") {
            self.watch.receive(peer, message, now);
        }
        let loss = match ending {
            ErrorKind::WouldBlock if !link.is_open && link.socket.is_answered() => {
                return self.watch.host_answered(peer, now);
            }
            ErrorKind::WouldBlock => return,
            ErrorKind::TimedOut => Loss::Silent(if link.is_open { self.watch.link_timeout() } else { Duration::ZERO }),
            ErrorKind::ConnectionRefused => Loss::Refused,
            _ if !link.is_open => return self.dial(peer, REPEAT_PAUSE),
            ErrorKind::UnexpectedEof => Loss::Closed,
            _ => Loss::reset_after(link.socket.silence()),
        };
        self.links.remove(&peer).into_iter().for_each(|link| link.socket.reset());
        self.watch.link_lost(peer, loss, &ending.to_string(), now);
    }

    fn dial(&mut self, peer: usize, pause: Duration) {
        let mut link = Link::new(Socket::dial(&self.network, self.rank, peer, pause));
        link.send(&[HELLO]);
        self.links.insert(peer, link);
    }

    /// As in the connector, a route gets one connection, and of two dials that cross the lower rank's wins.
    fn answer(&mut self, peer: usize, socket: Socket) {
        let mut link = Link::new(socket);
        if link.fill() != ErrorKind::WouldBlock {
            return;
        }
        if self.links.get(&peer).is_some_and(|own| own.is_open || self.rank < peer && own.socket.is_answered()) {
            return link.send(&[DECLINED]);
        }
        link.send(&[ADMITTED]);
        link.socket.set_timeout(self.watch.link_timeout());
        self.links.insert(peer, Link { is_open: true, ..Link::new(link.socket) });
        self.watch.link_opened(peer, self.now());
    }

    fn act(&mut self) {
        let (mut failures, now) = (Vec::new(), self.network.lock().now);
        while let Some(action) = self.watch.next_action() {
            match action {
                Action::Dial(peer) if self.links.contains_key(&peer) => {}
                Action::Dial(peer) => self.dial(peer, Duration::ZERO),
                Action::Send(peers, message) | Action::Offer(peers, message) => {
                    let encoded = message.encode();
                    let links = self.links.iter_mut().filter(|(peer, link)| link.is_open && peers.contains(peer));
                    links.for_each(|(_, link)| link.send(&encoded));
                }
                Action::HangUp(peer) => _ = self.links.remove(&peer),
                Action::Fail(group, fault) => failures.push((group, fault)),
                Action::Warn(warning) => self.warnings.push((now, warning)),
                Action::Withdraw(_) => {}
            }
        }
        failures.into_iter().for_each(|(group, fault)| group.fail(fault));
        let timer = self.watch.next_deadline().map(|due| due - self.origin);
        if let Some(due) = timer.into_iter().chain(self.next_check).min() {
            self.network.lock().set_alarm(Thread::Watcher(self.rank), due);
        }
    }
}

impl Link {
    fn new(socket: Socket) -> Self {
        Self { socket, received: BytesMut::new(), is_open: false }
    }

    /// Reads all that has come, and says why there is no more.
    fn fill(&mut self) -> ErrorKind {
        let mut chunk = [0; 256];
        loop {
            match self.socket.read(&mut chunk) {
                Ok(0) => return ErrorKind::UnexpectedEof,
                Ok(bytes) => self.received.extend_from_slice(&chunk[..bytes]),
                Err(error) => return error.kind(),
            }
        }
    }

    fn send(&mut self, bytes: &[u8]) {
        // The socket always has room, and its end shows on reading.
        let _ = self.socket.write_all(bytes);
    }
}
