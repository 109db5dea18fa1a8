//! The watch's sockets.
//!
//! They have a user timeout, which is how a silent host is found. That timeout also ends a connection whose peer is
//! alive but not reading, as a stopped process is. So no more is written than the peer's kernel will surely take, and
//! the rest waits here until the peer sends credit.
//!
//! The kernel counts that timeout afresh from a write, which could double it. So links that have been written to are
//! also checked here, until the peer's host has acknowledged everything.
//!
//! A link that has failed is reset rather than closed. An orderly close that got through would look like a death.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes, BytesMut};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use crate::net::{Connection, Pipe};
use crate::watch::{Loss, Message};

/// No new message is begun while this much is unread.
const WINDOW_BYTES: u64 = 16 << 10;
const CREDIT_EVERY_BYTES: u64 = WINDOW_BYTES / 4;
/// A peer with this much waiting for it gets only the messages that it must have.
const BACKLOG_BYTES: usize = 1 << 20;
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// The open links, by peer. A link's token is its peer.
#[derive(Default)]
pub struct WatchLinks {
    open: BTreeMap<usize, Link>,
    next_check: Option<Instant>,
}

struct Link {
    connection: Connection,
    /// Messages that the window holds back.
    waiting: VecDeque<Bytes>,
    waiting_bytes: usize,
    outgoing: BytesMut,
    incoming: BytesMut,
    /// How much has passed the window into `outgoing`, in all.
    admitted_bytes: u64,
    /// How much of that the peer has said that it has read.
    credited_bytes: u64,
    /// How much this rank has read, in all.
    read_bytes: u64,
    /// How much of that it has sent credit for.
    acknowledged_bytes: u64,
    /// A failed write takes the socket's error with it, but what was received before must still be read.
    write_error: Option<io::Error>,
}

impl WatchLinks {
    /// Takes in a link, which fails once its peer's host has been silent for `timeout`.
    pub fn open(
        &mut self,
        peer: usize,
        connection: Connection,
        timeout: Duration,
        registry: &Registry,
    ) -> io::Result<()> {
        connection.watch_for_silence(timeout)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        registry.register(&mut SourceFd(&connection.as_raw_fd()), Token(peer), interest)?;
        let link = Link {
            connection,
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            outgoing: BytesMut::new(),
            incoming: BytesMut::new(),
            admitted_bytes: 0,
            credited_bytes: 0,
            read_bytes: 0,
            acknowledged_bytes: 0,
            write_error: None,
        };
        self.open.insert(peer, link);
        Ok(())
    }

    /// Closes a link in good order, after one try at sending what is queued.
    pub fn close(&mut self, peer: usize) {
        if let Some(mut link) = self.open.remove(&peer) {
            link.flush(u64::MAX);
        }
    }

    /// Queues a message for [`flush`](Self::flush).
    pub fn send(&mut self, peers: &[usize], message: &Message) {
        if peers.is_empty() {
            return;
        }
        let encoded = message.encode().freeze();
        for peer in peers {
            if let Some(link) = self.open.get_mut(peer) {
                link.waiting.push_back(encoded.clone());
                link.waiting_bytes += encoded.len();
                if !link.connection.is_local() {
                    self.next_check.get_or_insert_with(|| Instant::now() + CHECK_INTERVAL);
                }
            }
        }
    }

    /// As [`send`](Self::send), to those of `peers` that are not far behind.
    pub fn offer(&mut self, mut peers: Vec<usize>, message: &Message) {
        peers.retain(|peer| self.open.get(peer).is_some_and(|link| link.waiting_bytes < BACKLOG_BYTES));
        self.send(&peers, message);
    }

    pub fn flush(&mut self) {
        self.open.values_mut().for_each(|link| link.flush(WINDOW_BYTES));
    }

    /// When [`drop_silent`](Self::drop_silent) next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_check
    }

    /// Drops the links whose hosts owe an acknowledgement and have been silent for `timeout`, and returns their peers.
    pub fn drop_silent(&mut self, timeout: Duration, now: Instant) -> Vec<usize> {
        let mut silent = Vec::new();
        if self.next_check.take_if(|due| *due <= now).is_none() {
            return silent;
        }
        for (&peer, link) in self.open.iter().filter(|(_, link)| !link.connection.is_delivered()) {
            self.next_check = Some(now + CHECK_INTERVAL);
            if link.connection.silent_for().is_ok_and(|silence| silence >= timeout) {
                silent.push(peer);
            }
        }
        silent.iter().for_each(|&peer| self.reset(peer));
        silent
    }

    /// Writes everything whatever the window, and says whether the links can now be closed without loss.
    pub fn finish_sending(&mut self) -> bool {
        self.open.values_mut().for_each(|link| link.flush(u64::MAX));
        self.open.values().all(|link| link.outgoing.is_empty() && link.connection.is_delivered())
    }

    /// Adds the messages that have come from `peer`. An error says how the link ended after those, and it is then gone.
    pub fn receive(&mut self, peer: usize, messages: &mut Vec<Message>) -> Result<(), (Loss, String)> {
        let Some(link) = self.open.get_mut(&peer) else { return Ok(()) };
        let Err(error) = link.read(messages) else { return Ok(()) };
        let error = link.write_error.take().filter(|error| error.kind() != ErrorKind::BrokenPipe).unwrap_or(error);
        let loss = match error.kind() {
            _ if link.connection.is_local() => Loss::Closed,
            ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe => Loss::Closed,
            ErrorKind::ConnectionReset | ErrorKind::ConnectionAborted | ErrorKind::InvalidData => {
                Loss::reset_after(link.connection.silent_for().unwrap_or_default())
            }
            _ => Loss::Silent(link.connection.silent_for().unwrap_or(Duration::MAX)),
        };
        self.reset(peer);
        Err((loss, error.to_string()))
    }

    fn reset(&mut self, peer: usize) {
        if let Some(link) = self.open.remove(&peer) {
            let _ = rustix::net::sockopt::set_socket_linger(&link.connection, Some(Duration::ZERO));
        }
    }
}

impl Link {
    fn flush(&mut self, window_bytes: u64) {
        while self.admitted_bytes.saturating_sub(self.credited_bytes) < window_bytes {
            let Some(message) = self.waiting.pop_front() else { break };
            self.waiting_bytes -= message.len();
            self.admit(&message);
        }
        while !self.outgoing.is_empty() {
            match self.connection.write(&self.outgoing) {
                Ok(bytes) => self.outgoing.advance(bytes),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    self.write_error.get_or_insert(error);
                    self.outgoing.clear();
                }
            }
        }
        // What TLS could not pass on goes out at the next event.
        let error = self.connection.flush().err().filter(|error| error.kind() != ErrorKind::WouldBlock);
        self.write_error = self.write_error.take().or(error);
    }

    fn admit(&mut self, encoded: &[u8]) {
        self.outgoing.extend_from_slice(encoded);
        self.admitted_bytes += encoded.len() as u64;
    }

    fn read(&mut self, messages: &mut Vec<Message>) -> io::Result<()> {
        let mut chunk = [0; 4096];
        loop {
            match self.connection.read(&mut chunk) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(bytes) => {
                    self.incoming.extend_from_slice(&chunk[..bytes]);
                    self.read_bytes += bytes as u64;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
            let invalid = |error| io::Error::new(ErrorKind::InvalidData, error);
            while let Some(message) = Message::decode(&mut self.incoming).map_err(invalid)? {
                match message {
                    Message::Credit(bytes) => self.credited_bytes = bytes,
                    message => messages.push(message),
                }
            }
        }
        if self.read_bytes - self.acknowledged_bytes >= CREDIT_EVERY_BYTES {
            self.acknowledged_bytes = self.read_bytes;
            self.admit(&Message::Credit(self.read_bytes).encode());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::membership::Membership;
    use crate::watch::{Action, Report, Watch};

    #[test]
    fn a_stopped_peer_has_a_bounded_backlog_that_holds_the_news_of_its_own_groups() {
        let (poll, now) = (mio::Poll::new().unwrap(), Instant::now());
        let (ours, theirs) = Connection::local_pair().unwrap();
        let (mut watch, mut links, mut stopped) =
            (Watch::new(0, 0..2, Duration::MAX), WatchLinks::default(), WatchLinks::default());
        links.open(1, ours, Duration::MAX, poll.registry()).unwrap();
        stopped.open(0, theirs, Duration::MAX, poll.registry()).unwrap();
        watch.link_opened(1, now);

        let mut use_group = |members, attempt| {
            let group = Arc::new(Membership::new(0, members, attempt, 0, Box::new(|| {})).unwrap());
            watch.enter(group.clone(), now);
            watch.report(&group, Report::Closed, now);
            while let Some(action) = watch.next_action() {
                match action {
                    Action::Send(peers, message) => links.send(&peers, &message),
                    Action::Offer(peers, message) => links.offer(peers, &message),
                    _ => {}
                }
            }
            group.id
        };
        (0..50_000).for_each(|attempt| _ = use_group(vec![0], attempt));
        let shared = use_group(vec![0, 1], 0);
        assert!((BACKLOG_BYTES..BACKLOG_BYTES + 200).contains(&links.open[&1].waiting_bytes));

        let mut messages = Vec::new();
        while links.open[&1].waiting_bytes > 0 {
            links.receive(1, &mut Vec::new()).unwrap();
            links.flush();
            stopped.receive(0, &mut messages).unwrap();
            stopped.flush();
        }
        assert!(matches!(messages.last(), Some(&Message::Closed { group, .. }) if group == shared));
    }
}
