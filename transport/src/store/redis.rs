//! A store on a Redis server.

use std::net::{IpAddr, UdpSocket};
use std::time::Duration;
use std::{fmt, io};

use redis::{Client, Connection, ConnectionAddr, RedisError, RedisResult};

use super::interface::{Store, check_entry, check_key};
use super::remote::{ConnectionPool, REPLY_TIME, resolve};
use super::waiting::poll;
use crate::roster::plain_text;

/// A store on a Redis or Valkey server. Keys stay until someone deletes them.
pub struct RedisStore {
    client: Client,
    local_address: Option<IpAddr>,
    pool: ConnectionPool<Connection>,
}

impl RedisStore {
    /// Tries once, for at most `patience`, to connect to `redis://[[user]:password@]host[:port][/database]`,
    /// `redis+unix:///path` or a plain `host:port`.
    pub fn connect(url: &str, patience: Duration) -> io::Result<Self> {
        let url = url.trim();
        let client = if url.contains(":/") { Client::open(url) } else { Client::open(format!("redis://{url}")) };
        // The URL may hold a password, so errors do not repeat it.
        let client = client.map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
        let connection = dial(&client, patience).map_err(|error| locate(&client, &error))?;
        let local_address = match client.get_connection_info().addr() {
            ConnectionAddr::Tcp(host, port) => route_to(host, *port),
            _ => None,
        };
        Ok(Self { client, local_address, pool: ConnectionPool::new(connection) })
    }

    fn query<T>(&self, run: impl FnOnce(&mut Connection) -> RedisResult<T>) -> io::Result<T> {
        self.pool.with(|| dial(&self.client, REPLY_TIME), run).map_err(|error| locate(&self.client, &error))
    }
}

impl Store for RedisStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        check_entry(key, value)?;
        self.query(|connection| redis::cmd("SET").arg(key).arg(value).exec(connection))
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<Vec<u8>> {
        check_entry(key, value)?;
        // `SET` with both `NX` and `GET` would do, but needs Redis 7.
        let mut transaction = redis::pipe();
        transaction.atomic().cmd("SETNX").arg(key).arg(value).ignore().cmd("GET").arg(key);
        self.query(|connection| transaction.query(connection)).map(|(standing,)| standing)
    }

    fn get(&self, key: &str, patience: Duration) -> io::Result<Option<Vec<u8>>> {
        check_key(key)?;
        poll(patience, || self.query(|connection| redis::cmd("GET").arg(key).query(connection)))
    }

    fn local_address(&self) -> Option<IpAddr> {
        self.local_address
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let server = self.client.get_connection_info().addr().to_string();
        formatter.debug_struct("RedisStore").field("server", &server).finish_non_exhaustive()
    }
}

fn dial(client: &Client, patience: Duration) -> RedisResult<Connection> {
    let connection = client.get_connection_with_timeout(patience.clamp(Duration::from_millis(1), REPLY_TIME))?;
    connection.set_read_timeout(Some(REPLY_TIME))?;
    connection.set_write_timeout(Some(REPLY_TIME))?;
    Ok(connection)
}

/// The `redis` crate hides its socket. Connecting a UDP socket picks the same source address, and sends nothing.
fn route_to(host: &str, port: u16) -> Option<IpAddr> {
    resolve(host, port).ok()?.into_iter().find_map(|server| {
        let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect(server).ok()?;
        Some(socket.local_addr().ok()?.ip())
    })
}

fn locate(client: &Client, error: &RedisError) -> io::Error {
    let kind = match error {
        _ if error.is_timeout() => io::ErrorKind::TimedOut,
        _ if error.is_connection_refusal() => io::ErrorKind::ConnectionRefused,
        // The name does not resolve, there is no route, or the connection was dropped.
        _ if error.is_io_error() => io::ErrorKind::NotConnected,
        _ if error.code() == Some("LOADING") => io::ErrorKind::ResourceBusy,
        _ => io::ErrorKind::Other,
    };
    io::Error::new(kind, plain_text(&format!("Redis at {}: {error}", client.get_connection_info().addr())))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Child, Command, Stdio};
    use std::sync::Arc;

    use super::*;
    use crate::rendezvous::StoreLocation;
    use crate::rendezvous::tests::{ReservedPort, forms_twice};
    use crate::store::conformance;

    struct Server(Child);

    impl Drop for Server {
        fn drop(&mut self) {
            let _ = self.0.kill();
            let _ = self.0.wait();
        }
    }

    #[test]
    fn works_with_a_real_server() {
        let (directory, reserved) = (tempfile::tempdir().unwrap(), ReservedPort::new());
        let port = reserved.port();
        let started = Command::new("redis-server")
            .args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", "", "--requirepass", "sesame"])
            .current_dir(&directory)
            .stdout(Stdio::piped())
            .spawn();
        let Ok(mut server) = started.map(Server) else {
            return crate::skip::missing("redis-server");
        };
        let mut log = BufReader::new(server.0.stdout.take().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains("Ready to accept")), "redis-server did not start");

        let connect = |password| RedisStore::connect(&format!(":{password}@127.0.0.1:{port}"), REPLY_TIME);
        conformance::check(|| Arc::new(connect("sesame").unwrap()));
        let store = connect("sesame").unwrap();
        assert_eq!(store.local_address(), Some([127, 0, 0, 1].into()));
        assert!(!format!("{store:?}").contains("sesame"));
        forms_twice(&StoreLocation::Store(Arc::new(store)));

        let refusal = connect("barley").unwrap_err().to_string();
        assert!(refusal.contains(&port.to_string()) && !refusal.contains("barley"), "{refusal}");
    }
}
