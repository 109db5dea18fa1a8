//! Both ends of a connection to the TCP store, with the same handshake and limits as those between ranks.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Instant;

use mio::Interest;

use super::acceptor::Acceptor;
use super::connection::Connection;
use super::credentials::Credentials;
use super::handshake::{HandshakeError, Identity, Request, Step};
use super::listeners::Listener;
use super::negotiation::{Negotiation, was_dropped};
use super::poller::Poller;

/// How often [`dial_store`] tries a server that closes without answering.
const TRIES: usize = 4;

/// A store's listener, which yields only clients that have proved themselves. It never blocks.
///
/// Call [`advance`](Self::advance) when its descriptor is readable and at [`next_deadline`](Self::next_deadline).
pub struct StoreListener {
    poller: Poller,
    acceptor: Acceptor,
    address: SocketAddr,
}

impl StoreListener {
    /// Listens at `address`. An unspecified address, of either family, means every address of both.
    pub fn bind(address: SocketAddr, credentials: Credentials) -> io::Result<Self> {
        let listener = Listener::tcp(address)?;
        let address = listener.address()?;
        let mut poller = Poller::new()?;
        let acceptor = Acceptor::new(vec![listener], Identity::Store, credentials, &mut poller)?;
        Ok(Self { poller, acceptor, address })
    }

    /// Where it listens, with the port that the kernel chose if it was asked to.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// Does what can be done without waiting, and adds newly proven clients to `out`.
    pub fn advance(&mut self, now: Instant, out: &mut Vec<Connection>) {
        let ready = self.poller.take_ready();
        for (_, mut negotiation) in self.acceptor.advance(&mut self.poller, &ready, now) {
            if negotiation.answer(true).is_ok() {
                out.push(negotiation.finish());
            }
        }
    }

    /// When to call [`advance`](Self::advance) even if nothing happens. `None` when idle.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.acceptor.next_deadline()
    }

    /// The protocol version of the last client that was refused for speaking another.
    pub(crate) fn refused_version(&self) -> Option<u16> {
        self.acceptor.refused_version()
    }
}

impl AsFd for StoreListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl AsRawFd for StoreListener {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

/// Connects to a [`StoreListener`], blocking until `deadline` at most. The connection itself is non-blocking.
///
/// # Errors
///
/// | kind | meaning | worth retrying |
/// |---|---|---|
/// | `ConnectionRefused`, and other errors of the OS | nobody listens, or there is no route | yes |
/// | `TimedOut` | no answer by the deadline | yes |
/// | `ConnectionAborted` | something accepts and closes: another program, or a proxy with no server behind it | yes |
/// | `PermissionDenied` | a wrong token or certificate, or TLS on one end only | no |
/// | `Unsupported` | another protocol version | no |
/// | `InvalidData` | not an allhands store | no |
pub fn dial_store(address: SocketAddr, credentials: &Credentials, deadline: Instant) -> io::Result<Connection> {
    for _ in 0..TRIES {
        match dial_once(address, credentials, deadline) {
            Err(error) if was_dropped(&error) => {}
            done => return done,
        }
    }
    let message = "what listens there closes the connection without answering, so it may not be allhands";
    Err(io::Error::new(ErrorKind::ConnectionAborted, message))
}

fn dial_once(address: SocketAddr, credentials: &Credentials, deadline: Instant) -> io::Result<Connection> {
    let mut negotiation = Negotiation::dial(&address.into(), Request::STORE, credentials)?;
    let mut poll = crate::fork::Guarded::new(mio::Poll::new()?);
    let mut events = mio::Events::with_capacity(1);
    poll.registry().register(&mut negotiation.connection, mio::Token(0), Interest::READABLE | Interest::WRITABLE)?;
    loop {
        match negotiation.advance()? {
            Some(Step::Greeted) => continue,
            Some(Step::Admitted) => return Ok(negotiation.finish()),
            Some(_) => return Err(io::Error::new(ErrorKind::InvalidData, HandshakeError::NotAllhands)),
            None => {}
        }
        let Some(left) = deadline.checked_duration_since(Instant::now()) else {
            let message = match negotiation.is_connected() {
                true => "what listens there does not answer; it is stopped, or is not allhands",
                false => "no answer",
            };
            return Err(io::Error::new(ErrorKind::TimedOut, message));
        };
        match poll.poll(&mut events, Some(left)) {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
    }
}
