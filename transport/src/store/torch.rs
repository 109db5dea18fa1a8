//! A client of torch's `TCPStore`, which holds `MASTER_PORT` under torchrun.
//!
//! A request is one byte that names it, then its arguments. Keys and values are a 64-bit length and the bytes.
//! Numbers are in the machine's own byte order.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use super::interface::{Store, check_key, check_length};
use super::remote::{ConnectionPool, Exchange, REPLY_TIME, dial_any, resolve};
use super::waiting::{deadline_after, time_until};
use crate::net::Connection;

/// torch's server closes the connection on a longer value.
const MAX_TORCH_VALUE_BYTES: usize = 8 << 20;

/// What a client sends first, to show that it is one.
const GREETING: u32 = 0x3C85_F7CE;

// The requests that we use, from `QueryType` in torch's TCPStoreBackend.hpp.
const VALIDATE: u8 = 0;
const SET: u8 = 1;
const COMPARE_SET: u8 = 2;
const GET: u8 = 3;
const CHECK: u8 = 5;
const WAIT: u8 = 6;
const CANCEL_WAIT: u8 = 12;

/// A client of a running `torch.distributed.TCPStore`. It needs neither torch nor Python.
///
/// torch's protocol has no authentication and no encryption, and its values are at most 8 MiB. It cannot tell an
/// empty value from none, so one that [`set_if_absent`](Store::set_if_absent) writes may lose a race that it seemed
/// to win.
pub struct TorchStore {
    server: SocketAddr,
    local_address: IpAddr,
    pool: ConnectionPool<Connection>,
}

impl TorchStore {
    /// Tries once to connect to the store at `host` and `port`, for at most `patience` once the name is resolved.
    pub fn connect(host: &str, port: u16, patience: Duration) -> io::Result<Self> {
        let (server, connection) = dial_any(&resolve(host, port)?, deadline_after(patience), dial)?;
        Ok(Self { server, local_address: connection.local_address()?.ip(), pool: ConnectionPool::new(connection) })
    }

    fn session<T>(&self, key: &str, run: impl FnOnce(Session) -> io::Result<T>) -> io::Result<T> {
        check_key(key)?;
        let deadline = deadline_after(REPLY_TIME);
        self.pool.with(|| dial(self.server, deadline), |connection| run(Session::new(connection, key, deadline)))
    }
}

impl Store for TorchStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        check_length("value", value.len(), MAX_TORCH_VALUE_BYTES)?;
        self.session(key, |mut session| {
            session.send(SET, &[value])?;
            // A set has no reply. The reply to a later request shows that it has been carried out.
            session.is_present().map(drop)
        })
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<Vec<u8>> {
        check_length("value", value.len(), MAX_TORCH_VALUE_BYTES)?;
        self.session(key, |mut session| {
            // Expecting an empty value matches an absent key, but would also replace an empty value.
            if session.is_present()? { session.fetch(GET, &[]) } else { session.fetch(COMPARE_SET, &[b"", value]) }
        })
    }

    fn get(&self, key: &str, patience: Duration) -> io::Result<Option<Vec<u8>>> {
        self.session(key, |mut session| {
            let present = if patience.is_zero() { session.is_present()? } else { session.wait(patience)? };
            present.then(|| session.fetch(GET, &[])).transpose()
        })
    }

    fn local_address(&self) -> Option<IpAddr> {
        Some(self.local_address)
    }
}

impl fmt::Debug for TorchStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("TorchStore").field("server", &self.server).finish_non_exhaustive()
    }
}

fn dial(server: SocketAddr, deadline: Instant) -> io::Result<Connection> {
    let stream = TcpStream::connect_timeout(&server, time_until(deadline).max(Duration::from_millis(1)))?;
    // A dial to an unused port of this host can be given that very port, and so reach itself.
    if stream.local_addr()? == server {
        socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        return Err(ErrorKind::ConnectionRefused.into());
    }
    let mut connection = Connection::from_tcp(stream)?;
    let mut session = Session::new(&mut connection, "", deadline);
    session.exchange.send(&[&[VALIDATE][..], &GREETING.to_ne_bytes()].concat())?;
    // The greeting has no reply, so ask something to see that a store is there.
    session.is_present()?;
    Ok(connection)
}

/// Requests about one key.
struct Session<'a> {
    exchange: Exchange<'a>,
    key: String,
}

impl<'a> Session<'a> {
    fn new(connection: &'a mut Connection, key: &str, deadline: Instant) -> Self {
        // torch's own clients put the slash there, and so see the same keys as we do.
        Self { exchange: Exchange { connection, deadline }, key: format!("/{key}") }
    }

    fn is_present(&mut self) -> io::Result<bool> {
        self.send(CHECK, &[])?;
        self.receive_answer()
    }

    fn wait(&mut self, patience: Duration) -> io::Result<bool> {
        self.send(WAIT, &[])?;
        self.exchange.deadline = deadline_after(patience);
        let answer = self.receive_answer();
        self.exchange.deadline = deadline_after(REPLY_TIME);
        if !answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
            return answer;
        }
        // The server always confirms the cancellation, but may first say that the key has come.
        self.exchange.send(&[CANCEL_WAIT])?;
        let present = self.receive_answer()?;
        if present {
            self.receive_answer()?;
        }
        Ok(present)
    }

    fn fetch(&mut self, request: u8, values: &[&[u8]]) -> io::Result<Vec<u8>> {
        self.send(request, values)?;
        let length = u64::from_ne_bytes(self.exchange.receive()?);
        self.exchange.receive_value(length)
    }

    fn send(&mut self, request: u8, values: &[&[u8]]) -> io::Result<()> {
        let mut message = vec![request];
        if matches!(request, CHECK | WAIT) {
            let key_count = 1u64;
            message.extend(key_count.to_ne_bytes());
        }
        for field in [self.key.as_bytes()].iter().chain(values) {
            message.extend((field.len() as u64).to_ne_bytes());
            message.extend_from_slice(field);
        }
        self.exchange.send(&message)
    }

    /// Whether the key is there, in answer to a check, a wait or a cancellation.
    fn receive_answer(&mut self) -> io::Result<bool> {
        match self.exchange.receive()? {
            [0] => Ok(true),
            [1] => Ok(false),
            _ => Err(io::Error::new(ErrorKind::InvalidData, "the server does not answer like torch's TCPStore")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Child, Command, Stdio};
    use std::sync::Arc;

    use super::*;
    use crate::rendezvous::StoreLocation;
    use crate::store::conformance;

    /// Serves torch's store on loopback, and copies one key to another when told to.
    const SERVER: &str = r#"
import socket, sys
try:
    from torch.distributed import TCPStore
except ImportError:
    sys.exit(77)
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore("127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach())
print(port, flush=True)
for _ in sys.stdin:
    store.set("from python", store.get("from rust"))
"#;

    struct Python(Child);

    impl Drop for Python {
        fn drop(&mut self) {
            let _ = self.0.kill();
            let _ = self.0.wait();
        }
    }

    fn start_torch() -> Option<(Python, u16)> {
        let program = std::env::var_os("ALLHANDS_TEST_PYTHON").unwrap_or("python3".into());
        let child = Command::new(program).args(["-c", SERVER]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut python = Python(child.ok()?);
        let mut port = String::new();
        BufReader::new(python.0.stdout.take().unwrap()).read_line(&mut port).unwrap();
        if port.is_empty() {
            assert_eq!(python.0.wait().unwrap().code(), Some(77), "torch is there, but its store did not start");
            return None;
        }
        Some((python, port.trim().parse().unwrap()))
    }

    #[test]
    fn works_with_the_real_torch() {
        let Some((python, port)) = start_torch() else {
            return crate::skip::missing("torch, for the Python in ALLHANDS_TEST_PYTHON or PATH,");
        };
        let connect = || TorchStore::connect("127.0.0.1", port, REPLY_TIME).unwrap();
        conformance::check_with_value_limit(|| Arc::new(connect()), MAX_TORCH_VALUE_BYTES);
        crate::rendezvous::tests::forms_twice(&StoreLocation::TorchAddress { host: "127.0.0.1".into(), port });

        connect().set("from rust", b"\0hello").unwrap();
        writeln!(python.0.stdin.as_ref().unwrap()).unwrap();
        assert_eq!(connect().get("from python", REPLY_TIME).unwrap().unwrap(), b"\0hello");
    }
}
