//! What the clients of stores on a network have in common.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use mio::Interest;

use super::interface::MAX_VALUE_BYTES;
use super::waiting::time_until;
use crate::net::Connection;
use crate::sync::lock;

/// How long a server may take over something that it need not wait for.
pub(super) const REPLY_TIME: Duration = Duration::from_secs(60);

/// Connections to one server, each carrying one request at a time, so that a thread that waits holds up no other.
pub(super) struct ConnectionPool<C> {
    idle: Mutex<Vec<C>>,
}

impl<C> ConnectionPool<C> {
    pub fn new(first: C) -> Self {
        Self { idle: Mutex::new(vec![first]) }
    }

    /// Runs `request` on an idle connection or a new one. After an error the connection may be out of step, and is
    /// closed.
    pub fn with<T, E>(
        &self,
        dial: impl FnOnce() -> Result<C, E>,
        request: impl FnOnce(&mut C) -> Result<T, E>,
    ) -> Result<T, E> {
        let idle = lock(&self.idle).pop();
        let mut connection = idle.map_or_else(dial, Ok)?;
        let reply = request(&mut connection)?;
        lock(&self.idle).push(connection);
        Ok(reply)
    }
}

/// Blocking reads and writes on a non-blocking connection, which fail with `TimedOut` at a deadline.
pub(super) struct Exchange<'a> {
    pub connection: &'a mut Connection,
    pub deadline: Instant,
}

impl Exchange<'_> {
    pub fn send(&mut self, message: &[u8]) -> io::Result<()> {
        self.write_all(message)?;
        self.flush()
    }

    pub fn receive<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Reads a value whose length the server has announced. Memory grows only as the bytes arrive.
    pub fn receive_value(&mut self, length: u64) -> io::Result<Vec<u8>> {
        if length > MAX_VALUE_BYTES as u64 {
            return Err(io::Error::new(ErrorKind::InvalidData, format!("the store announced {length} bytes")));
        }
        let mut value = Vec::new();
        self.take(length).read_to_end(&mut value)?;
        Ok(value)
    }

    fn retry<T>(
        &mut self,
        interest: Interest,
        mut call: impl FnMut(&mut Connection) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            match call(self.connection) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.connection.wait(interest, self.deadline)?,
                outcome => return outcome,
            }
        }
    }
}

impl Read for Exchange<'_> {
    /// The end of the stream is an error, since nothing is read unless a reply is due.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.retry(Interest::READABLE, |connection| connection.read(buffer))? {
            0 => Err(io::Error::new(ErrorKind::UnexpectedEof, "the store closed the connection")),
            count => Ok(count),
        }
    }
}

impl Write for Exchange<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(Interest::WRITABLE, |connection| connection.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.retry(Interest::WRITABLE, Connection::flush)
    }
}

/// The addresses of a host name, or of an IP address with or without brackets.
pub(crate) fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    match loopback_addresses(host) {
        Some(addresses) => Ok(addresses.into_iter().map(|address| SocketAddr::new(address, port)).collect()),
        None => Ok((unbracketed(host), port).to_socket_addrs()?.collect()),
    }
}

/// What `host` stands for if it is `localhost` or a loopback address. A name that merely resolves to one does not
/// count: a host's own name often does, while other hosts know it by its real address.
pub(crate) fn loopback_addresses(host: &str) -> Option<Vec<IpAddr>> {
    if host.trim_end_matches('.').eq_ignore_ascii_case("localhost") {
        return Some(vec![std::net::Ipv4Addr::LOCALHOST.into(), std::net::Ipv6Addr::LOCALHOST.into()]);
    }
    let address = unbracketed(host).parse::<IpAddr>().ok()?.to_canonical();
    address.is_loopback().then(|| vec![address])
}

fn unbracketed(host: &str) -> &str {
    host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host)
}

/// Dials each of `addresses` in turn, with an equal share of the time left, so that one that swallows packets does
/// not keep the others from being tried. Of several errors, it returns the first that came from a listener.
pub(super) fn dial_any<C>(
    addresses: &[SocketAddr],
    deadline: Instant,
    mut dial: impl FnMut(SocketAddr, Instant) -> io::Result<C>,
) -> io::Result<(SocketAddr, C)> {
    let mut errors = Vec::new();
    for (index, &address) in addresses.iter().enumerate() {
        let share = time_until(deadline) / (addresses.len() - index) as u32;
        match dial(address, Instant::now() + share) {
            Ok(connection) => return Ok((address, connection)),
            Err(error) => errors.push(io::Error::new(error.kind(), format!("{address}: {error}"))),
        }
    }
    let telling = errors.into_iter().min_by_key(|error| !is_refusal(error.kind()));
    Err(telling.unwrap_or_else(|| io::Error::new(ErrorKind::NotFound, "the name has no address")))
}

/// Whether a server was reached but does not accept us, or is not a store, so that trying again will not help.
pub(crate) fn is_refusal(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::PermissionDenied | ErrorKind::Unsupported | ErrorKind::InvalidData)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_literal_loopback_counts_as_loopback() {
        for host in ["localhost", "LOCALHOST.", "127.0.0.1", "127.0.1.1", "::1", "[::1]", "::ffff:127.0.0.1"] {
            assert!(loopback_addresses(host).is_some(), "{host}");
        }
        for host in ["node7", "localhost.example", "0.0.0.0", "::", "192.0.2.1", ""] {
            assert!(loopback_addresses(host).is_none(), "{host}");
        }
    }
}
