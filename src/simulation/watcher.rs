//! Stands in for the endpoint's thread: it gives the real [`Watch`] simulated sockets and time.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::sync::Arc;
use std::time::Instant;

use allhands_transport::Membership;
use allhands_transport::watch::{Action, Loss, Message, Report, Watch};
use bytes::{Buf, BytesMut};

use super::network::{SharedNetwork, Socket, Thread};

/// The handshake, reduced to a byte from the dialler and one of two from the acceptor.
const HELLO: u8 = 0;
const ADMITTED: u8 = 1;
const DECLINED: u8 = 2;

pub struct Watcher {
    pub watch: Watch,
    group: Arc<Membership>,
    network: SharedNetwork,
    /// Where virtual time starts. Only differences from it have any effect.
    origin: Instant,
    links: BTreeMap<usize, Link>,
}

struct Link {
    socket: Socket,
    received: BytesMut,
    is_open: bool,
}

impl Watcher {
    pub fn new(group: Arc<Membership>, network: SharedNetwork) -> Self {
        let mut watch = Watch::new(group.rank(), group.members().len());
        watch.enter(group.clone());
        Self { watch, group, network, origin: Instant::now(), links: BTreeMap::new() }
    }

    /// Does all that can be done now.
    pub fn serve(&mut self) {
        for peer in self.links.keys().copied().collect::<Vec<_>>() {
            self.read(peer);
        }
        self.watch.tick(self.now());
        self.act();
        while let Some((peer, socket)) = Socket::accept(&self.network, self.group.rank()) {
            self.answer(peer, socket);
            self.act();
        }
    }

    pub fn report(&mut self, report: Report) {
        self.watch.report(&self.group, report, self.now());
        self.act();
    }

    pub fn say_goodbye(&mut self) {
        self.watch.say_goodbye();
        self.act();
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
                return self.dial(peer);
            }
            link.is_open = true;
            self.watch.link_opened(peer);
        }
        while let Some(message) = Message::decode(&mut link.received).expect("a watch wrote it") {
            self.watch.receive(peer, message, now);
        }
        let loss = match ending {
            ErrorKind::WouldBlock => return,
            ErrorKind::TimedOut => Loss::Silent,
            ErrorKind::UnexpectedEof if link.is_open => Loss::Closed,
            _ => Loss::Reset,
        };
        self.watch.link_lost(peer, loss, &ending.to_string(), now);
    }

    fn dial(&mut self, peer: usize) {
        let mut link = Link::new(Socket::dial(&self.network, self.group.rank(), peer));
        link.send(&[HELLO]);
        self.links.insert(peer, link);
    }

    /// As in the switchboard, a route gets one connection, and of two dials that cross the lower rank's wins.
    fn answer(&mut self, peer: usize, socket: Socket) {
        let mut link = Link::new(socket);
        if link.fill() != ErrorKind::WouldBlock {
            return;
        }
        if self.links.get(&peer).is_some_and(|own| own.is_open || self.group.rank() < peer) {
            return link.send(&[DECLINED]);
        }
        link.send(&[ADMITTED]);
        self.links.insert(peer, Link { is_open: true, ..Link::new(link.socket) });
        self.watch.link_opened(peer);
    }

    fn act(&mut self) {
        let mut failures = Vec::new();
        while let Some(action) = self.watch.next_action() {
            match action {
                Action::Dial(peer) if self.links.contains_key(&peer) => {}
                Action::Dial(peer) => self.dial(peer),
                Action::Send(peers, message) | Action::Offer(peers, message) => {
                    let encoded = message.encode();
                    let links = self.links.iter_mut().filter(|(peer, link)| link.is_open && peers.contains(peer));
                    links.for_each(|(_, link)| link.send(&encoded));
                }
                Action::HangUp(peer) => _ = self.links.remove(&peer),
                Action::Fail(group, fault) => failures.push((group, fault)),
            }
        }
        failures.into_iter().for_each(|(group, fault)| group.fail(fault));
        if let Some(due) = self.watch.next_deadline() {
            self.network.lock().set_alarm(Thread::Watcher(self.group.rank()), due - self.origin);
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
