//! A store that one process serves to the others over TCP.

mod keyspace;
pub mod protocol;
mod server;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

pub use server::TcpStoreServer;

use self::protocol::{Malformed, Operation, Request, Status, parse_reply_header};
use super::interface::{Store, check_entry, check_key};
use super::remote::{ConnectionPool, Exchange, REPLY_TIME, dial_any, resolve};
use super::waiting::deadline_after;
use crate::net::{Connection, Credentials, dial_store};

/// A client of a [`TcpStoreServer`].
pub struct TcpStore {
    server: SocketAddr,
    credentials: Credentials,
    local_address: IpAddr,
    pool: ConnectionPool<Connection>,
}

impl TcpStore {
    /// Tries once to connect to the server at `host` and `port`, for at most `patience` once the name is resolved.
    ///
    /// # Errors
    ///
    /// If the name does not resolve, nothing answers in time, or the server has other credentials.
    pub fn connect(host: &str, port: u16, credentials: &Credentials, patience: Duration) -> io::Result<Self> {
        let dial = |address, deadline| dial_store(address, credentials, deadline);
        let (server, connection) = dial_any(&resolve(host, port)?, deadline_after(patience), dial)?;
        let local_address = connection.local_address()?.ip();
        Ok(Self { server, credentials: credentials.clone(), local_address, pool: ConnectionPool::new(connection) })
    }

    fn request(&self, key: &str, operation: Operation, patience: Duration) -> io::Result<Option<Vec<u8>>> {
        let deadline = deadline_after(patience + REPLY_TIME);
        let ask = |connection: &mut Connection| {
            let mut exchange = Exchange { connection, deadline };
            exchange.send(&Request { operation, key }.encode())?;
            let (status, length) = parse_reply_header(exchange.receive()?)?;
            Ok((status, exchange.receive_value(length as u64)?))
        };
        match self.pool.with(|| dial_store(self.server, &self.credentials, deadline_after(REPLY_TIME)), ask)? {
            (Status::Empty, _) => Ok(None),
            (Status::Value, value) => Ok(Some(value)),
            (Status::Full, _) => {
                let limit = TcpStoreServer::CAPACITY_BYTES;
                Err(io::Error::new(ErrorKind::StorageFull, format!("the store is at its limit of {limit} bytes")))
            }
        }
    }
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        check_entry(key, value)?;
        self.request(key, Operation::Set(value), Duration::ZERO).map(drop)
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<Vec<u8>> {
        check_entry(key, value)?;
        let standing = self.request(key, Operation::SetIfAbsent(value), Duration::ZERO)?;
        Ok(standing.ok_or(Malformed("a reply lacks its value"))?)
    }

    fn get(&self, key: &str, mut patience: Duration) -> io::Result<Option<Vec<u8>>> {
        check_key(key)?;
        loop {
            // A long wait is renewed now and then, which also finds a server whose host has gone silent.
            let part = patience.min(REPLY_TIME);
            patience -= part;
            let patience_ms = part.as_nanos().div_ceil(1_000_000) as u32;
            let value = self.request(key, Operation::Get { patience_ms }, part)?;
            if value.is_some() || patience.is_zero() {
                return Ok(value);
            }
        }
    }

    fn local_address(&self) -> Option<IpAddr> {
        Some(self.local_address)
    }
}

impl fmt::Debug for TcpStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("TcpStore").field("server", &self.server).finish_non_exhaustive()
    }
}

impl From<Malformed> for io::Error {
    fn from(malformed: Malformed) -> Self {
        Self::new(ErrorKind::InvalidData, malformed)
    }
}
