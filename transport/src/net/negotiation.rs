//! Runs the handshake over a socket, without blocking.

use std::io::{self, ErrorKind, Read, Write};

use rustix::io::Errno;
use socket2::{SockAddr, Socket, Type};

use super::connection::Connection;
use super::credentials::Credentials;
use super::handshake::{Handshake, HandshakeError, Identity, MESSAGE_BYTES, Nonce, Request, Step};
use super::tls;

/// A connection whose handshake is under way.
pub struct Negotiation {
    pub connection: Connection,
    handshake: Handshake,
    tls: Option<tls::Config>,
    dialler: bool,
    connected: bool,
    needs_binding: bool,
}

impl Negotiation {
    /// Starts to connect.
    pub fn dial(address: &SockAddr, request: Request, credentials: &Credentials) -> io::Result<Self> {
        let connection = Connection::new(Socket::new(address.domain(), Type::STREAM, None)?, address.is_unix())?;
        match connection.socket().connect(address) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => return Err(error),
            _ => {}
        }
        // A socket that dials a free port of its own host can be given that very port, and connect to itself.
        if !connection.is_local() && connection.socket().local_addr()?.as_socket() == address.as_socket() {
            connection.socket().set_linger(Some(std::time::Duration::ZERO))?;
            return Err(Errno::CONNREFUSED.into());
        }
        let tls = credentials.tls.clone().filter(|_| !connection.is_local());
        let handshake = Handshake::dial(&credentials.key, request, tls.is_some(), nonce()?);
        Ok(Self { connection, handshake, tls, dialler: true, connected: false, needs_binding: false })
    }

    pub fn accept(connection: Connection, identity: Identity, credentials: &Credentials) -> io::Result<Self> {
        let tls = credentials.tls.clone().filter(|_| !connection.is_local());
        let handshake = Handshake::accept(&credentials.key, identity, tls.is_some(), nonce()?);
        Ok(Self { connection, handshake, tls, dialler: false, connected: true, needs_binding: false })
    }

    /// Whether the peer's kernel has accepted the connection.
    pub fn is_connected(&self) -> bool {
        self.connected
    }

    /// Goes as far as the next step, or gives `None` if the socket must be waited for. Call it again after
    /// [`Step::Greeted`]. A [`HandshakeError`] comes inside the I/O error.
    pub fn advance(&mut self) -> io::Result<Option<Step>> {
        match self.next_step() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            step => step.map(Some),
        }
    }

    /// Gives the acceptor's verdict. The socket has carried so little that this cannot find it full.
    pub fn answer(&mut self, admit: bool) -> io::Result<()> {
        // A dialler says nothing between its proof and the verdict. If it has closed, it has given this dial up.
        match self.connection.read(&mut [0]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => return Err(ErrorKind::ConnectionAborted.into()),
        }
        self.handshake.answer(admit);
        self.send()
    }

    pub fn finish(mut self) -> Connection {
        self.connection.allow_read_ahead();
        self.connection
    }

    fn next_step(&mut self) -> io::Result<Step> {
        self.send()?;
        if self.needs_binding {
            match &self.tls {
                Some(config) => self.handshake.bind(&self.connection.establish_tls(config, self.dialler)?),
                None => self.handshake.bind(&[]),
            }
            self.needs_binding = false;
            self.send()?;
        }
        let mut buffer = [0; MESSAGE_BYTES];
        loop {
            let bytes = self.connection.read(&mut buffer[..self.handshake.wanted_bytes()])?;
            if bytes == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            match self.handshake.receive(&buffer[..bytes]) {
                Ok(None) => {}
                Ok(Some(step)) => {
                    self.needs_binding = step == Step::Greeted;
                    return Ok(step);
                }
                Err(error) => {
                    // The refusal is a courtesy: the connection closes whether or not it gets through.
                    let _ = self.send();
                    return Err(io::Error::new(kind_of(&error), error));
                }
            }
        }
    }

    /// While a connect is in progress a write would block, and afterwards it reports how the connect ended.
    fn send(&mut self) -> io::Result<()> {
        while !self.handshake.unsent().is_empty() {
            let bytes = self.connection.write(self.handshake.unsent())?;
            self.handshake.mark_sent(bytes);
            self.connected = true;
        }
        self.connection.flush()
    }
}

/// Whether the other end closed a connection that it had accepted.
pub fn was_dropped(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
}

/// Whether this process or its host has run out of something.
pub fn is_exhaustion(error: &io::Error) -> bool {
    let exhausted = [Errno::MFILE, Errno::NFILE, Errno::NOBUFS, Errno::NOMEM, Errno::NOSPC];
    Errno::from_io_error(error).is_some_and(|errno| exhausted.contains(&errno))
}

fn kind_of(error: &HandshakeError) -> ErrorKind {
    match error {
        HandshakeError::NotAllhands | HandshakeError::WrongPeer => ErrorKind::InvalidData,
        HandshakeError::WrongVersion { .. } => ErrorKind::Unsupported,
        HandshakeError::WrongToken | HandshakeError::TlsOnOneEnd => ErrorKind::PermissionDenied,
    }
}

pub fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce).map_err(|error| io::Error::other(format!("cannot get random bytes: {error}")))?;
    Ok(nonce)
}
