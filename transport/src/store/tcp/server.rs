//! The TCP store's server: one thread that moves bytes between the clients and the keyspace.

use std::collections::HashMap;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytes::buf::Chain;
use bytes::{Buf, Bytes};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};

use super::keyspace::{Keyspace, Reply};
use super::protocol::{Malformed, Request, encode_reply_header};
use crate::fork;
use crate::net::{Connection, Credentials, StoreListener};
use crate::store::remote::loopback_addresses;
use crate::store::{deadline_after, time_until};
use crate::sync::spawn_thread;

const WAKER: Token = Token(0);
const LISTENER: Token = Token(1);

/// The most that all half-received requests may hold together. The client that would exceed it is dropped.
const MAX_UNFINISHED_BYTES: usize = 256 << 20;

/// Serves a store to [`TcpStore`](super::TcpStore) clients that have the same credentials. Dropping it closes every
/// connection, frees the port and ends its thread.
#[derive(Debug)]
pub struct TcpStoreServer {
    address: SocketAddr,
    /// When to stop even if clients remain. From the moment that it is set, the server stops as soon as none does.
    closing_time: Arc<OnceLock<Instant>>,
    refused_version: Arc<OnceLock<u16>>,
    waker: Waker,
    thread: Option<JoinHandle<()>>,
    generation: u64,
}

impl TcpStoreServer {
    /// The most that the store holds, counting keys, values and 128 bytes for each entry.
    pub(super) const CAPACITY_BYTES: usize = 256 << 20;

    /// Starts a server that clients will look for at `host` and `port`. Port 0 takes any that is free.
    ///
    /// If `host` is `localhost` or a loopback address, the server listens only there. Otherwise it listens on every
    /// interface, for IPv4 and IPv6, since what a host's own name resolves to says little about how others reach it.
    pub fn bind(host: &str, port: u16, credentials: &Credentials) -> io::Result<Self> {
        let bind = |address| StoreListener::bind(SocketAddr::new(address, port), credentials.clone());
        let listener = match loopback_addresses(host).as_deref() {
            Some(&[first, second]) => bind(first).or_else(|error| match error.kind() {
                ErrorKind::AddrInUse => Err(error),
                _ => bind(second).or(Err(error)),
            }),
            Some(&[address]) => bind(address),
            _ => bind(Ipv6Addr::UNSPECIFIED.into()),
        }?;
        let address = listener.local_address();
        let poll = Poll::new()?;
        poll.registry().register(&mut SourceFd(&listener.as_raw_fd()), LISTENER, Interest::READABLE)?;
        let waker = Waker::new(poll.registry(), WAKER)?;
        let (closing_time, refused_version) = (Arc::default(), Arc::default());
        let service = Service {
            poll,
            listener,
            closing_time: Arc::clone(&closing_time),
            refused_version: Arc::clone(&refused_version),
            keyspace: Keyspace::new(Self::CAPACITY_BYTES),
            clients: HashMap::new(),
            last_token: LISTENER,
            unfinished_bytes: 0,
        };
        let thread = spawn_thread("allhands-store", || {
            if let Err(error) = service.run() {
                tracing::error!(%error, "the store's server has failed");
            }
        })?;
        Ok(Self { address, closing_time, refused_version, waker, thread: Some(thread), generation: fork::generation() })
    }

    /// Where it listens.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// The protocol version of a client that was refused for speaking another. That client proved nothing, so this can
    /// explain a failure but must never cause one.
    pub(crate) fn refused_version(&self) -> Option<u16> {
        self.refused_version.get().copied()
    }

    /// Stops once every client has left, or after `patience`.
    pub(crate) fn linger(self, patience: Duration) {
        self.closing_time.get_or_init(|| deadline_after(patience));
    }
}

impl Drop for TcpStoreServer {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.generation != fork::generation() {
            // The thread is the parent's, and so is whoever the waker would wake.
            return std::mem::forget(thread);
        }
        self.closing_time.get_or_init(Instant::now);
        if self.waker.wake().is_ok() {
            let _ = thread.join();
        }
    }
}

struct Service {
    poll: Poll,
    listener: StoreListener,
    closing_time: Arc<OnceLock<Instant>>,
    refused_version: Arc<OnceLock<u16>>,
    keyspace: Keyspace,
    clients: HashMap<Token, Client>,
    last_token: Token,
    /// The sum of the clients' `inbox` lengths.
    unfinished_bytes: usize,
}

struct Client {
    connection: Connection,
    /// The start of a request. It grows with the bytes that come, never with the lengths that they announce.
    inbox: Vec<u8>,
    state: State,
}

enum State {
    Asking,
    Waiting,
    /// What is left to send of the header and the value, which is shared with the keyspace.
    Replying(Chain<Bytes, Bytes>),
}

impl Service {
    fn run(mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(256);
        let mut scratch = vec![0; 64 << 10];
        loop {
            let closing_time = self.closing_time.get().copied();
            if closing_time.is_some_and(|time| self.clients.is_empty() || time <= Instant::now()) {
                return Ok(());
            }
            let deadlines = [closing_time, self.keyspace.next_deadline(), self.listener.next_deadline()];
            match self.poll.poll(&mut events, deadlines.into_iter().flatten().min().map(time_until)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                outcome => outcome?,
            }
            let now = Instant::now();
            if events.iter().any(|event| event.token() == LISTENER)
                || self.listener.next_deadline().is_some_and(|deadline| deadline <= now)
            {
                self.admit(now);
            }
            for token in events.iter().map(|event| event.token()) {
                if let Err(error) = self.serve(token, &mut scratch) {
                    self.disconnect(token, &error);
                }
            }
            self.keyspace.expire(now);
            while let Some(reply) = self.keyspace.next_reply() {
                let token = reply.client;
                if let Some(Err(error)) = self.clients.get_mut(&token).map(|client| client.start_reply(reply)) {
                    self.disconnect(token, &error);
                }
            }
        }
    }

    fn admit(&mut self, now: Instant) {
        let mut proven = Vec::new();
        self.listener.advance(now, &mut proven);
        if let Some(version) = self.listener.refused_version() {
            self.refused_version.get_or_init(|| version);
        }
        for mut connection in proven {
            self.last_token.0 += 1;
            let interest = Interest::READABLE | Interest::WRITABLE;
            if self.poll.registry().register(&mut connection, self.last_token, interest).is_ok() {
                self.clients.insert(self.last_token, Client { connection, inbox: Vec::new(), state: State::Asking });
            }
        }
    }

    /// Writes and reads until the socket would block. A client has one request at a time, which bounds the work.
    fn serve(&mut self, token: Token, scratch: &mut [u8]) -> io::Result<()> {
        let Some(client) = self.clients.get_mut(&token) else { return Ok(()) };
        client.continue_reply()?;
        loop {
            let count = match client.connection.read(scratch) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error),
            };
            if !matches!(client.state, State::Asking) {
                return Err(OUT_OF_TURN.into());
            }
            client.inbox.extend_from_slice(&scratch[..count]);
            self.unfinished_bytes += count;
            match Request::parse(&client.inbox)? {
                Some((request, length)) if length == client.inbox.len() => {
                    self.keyspace.handle(token, request, Instant::now());
                    self.unfinished_bytes -= length;
                    (client.inbox, client.state) = (Vec::new(), State::Waiting);
                }
                Some(_) => return Err(OUT_OF_TURN.into()),
                None if self.unfinished_bytes > MAX_UNFINISHED_BYTES => return Err(ErrorKind::OutOfMemory.into()),
                None => {}
            }
        }
    }

    fn disconnect(&mut self, token: Token, error: &io::Error) {
        let Some(mut client) = self.clients.remove(&token) else { return };
        if error.kind() != ErrorKind::UnexpectedEof {
            tracing::debug!(%error, "the store has dropped a client");
        }
        let _ = self.poll.registry().deregister(&mut client.connection);
        self.unfinished_bytes -= client.inbox.len();
        self.keyspace.end_wait(token);
    }
}

const OUT_OF_TURN: Malformed = Malformed("a request came before the last was answered");

impl Client {
    fn start_reply(&mut self, Reply { status, value, .. }: Reply) -> io::Result<()> {
        self.state = State::Replying(Bytes::copy_from_slice(&encode_reply_header(status, value.len())).chain(value));
        self.continue_reply()
    }

    fn continue_reply(&mut self) -> io::Result<()> {
        let State::Replying(unsent) = &mut self.state else { return Ok(()) };
        match send(&mut self.connection, unsent) {
            Ok(()) => self.state = State::Asking,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

fn send(connection: &mut Connection, unsent: &mut Chain<Bytes, Bytes>) -> io::Result<()> {
    while unsent.has_remaining() {
        let count = connection.write_vectored(&[IoSlice::new(unsent.first_ref()), IoSlice::new(unsent.last_ref())])?;
        unsent.advance(count);
    }
    connection.flush()
}
