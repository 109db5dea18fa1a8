//! Ranks as threads, which meet in memory and on loopback.

mod failing;
mod forming;

use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use socket2::{Domain, Socket, Type};

use super::*;
use crate::net::NetOptions;
use crate::store::{MemoryStore, Store};
use crate::testing::alone;

const GENEROUS: Duration = Duration::from_secs(60);
const BRIEF: Duration = Duration::from_millis(500);

/// A loopback port that servers can listen on, but that the kernel gives to nobody else.
pub(crate) struct ReservedPort(Socket);

impl ReservedPort {
    pub fn new() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        Self(socket)
    }

    pub fn port(&self) -> u16 {
        self.0.local_addr().unwrap().as_socket().unwrap().port()
    }

    fn location(&self) -> StoreLocation {
        StoreLocation::Address { host: "127.0.0.1".into(), port: self.port() }
    }
}

/// One rank of a test.
#[derive(Clone)]
struct Plan {
    rank: usize,
    size: usize,
    location: StoreLocation,
    delay: Duration,
    patience: Duration,
    token: Option<&'static str>,
    transport: &'static str,
}

impl Plan {
    fn options<'a>(&self, cancelled: &'a dyn Fn() -> bool) -> JoinOptions<'a> {
        JoinOptions {
            rank: self.rank,
            size: self.size,
            location: self.location.clone(),
            run: "test".into(),
            patience: self.patience,
            net: NetOptions { token: self.token.map(Into::into), interface: Some("lo".into()), ..Default::default() },
            agreed: vec![("the transport".into(), self.transport.into())],
            cancelled,
        }
    }

    fn join(&self) -> Result<Joined, JoinError> {
        thread::sleep(self.delay);
        join(self.options(&|| false))
    }
}

fn plans(location: &StoreLocation, size: usize) -> Vec<Plan> {
    let (delay, patience) = (Duration::ZERO, GENEROUS);
    let plan = |rank| Plan { rank, size, location: location.clone(), delay, patience, token: None, transport: "auto" };
    (0..size).map(plan).collect()
}

fn run(plans: &[Plan]) -> Vec<Result<Joined, JoinError>> {
    thread::scope(|scope| {
        let ranks: Vec<_> = plans.iter().map(|plan| scope.spawn(|| plan.join())).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

/// Returns the job's id.
fn forms(plans: &[Plan]) -> u128 {
    let joined: Vec<_> = run(plans).into_iter().map(Result::unwrap).collect();
    let roster = &joined[0].roster;
    assert_eq!(roster.members.len(), plans.len());
    assert!(joined.iter().all(|other| other.roster == *roster));
    roster.job
}

/// Returns the error, which all ranks must share.
fn fails(plans: &[Plan]) -> JoinError {
    let errors: Vec<_> = run(plans).into_iter().map(|outcome| outcome.err().expect("the group formed")).collect();
    assert!(errors.iter().all(|error| *error == errors[0]), "{errors:#?}");
    errors[0].clone()
}

pub(crate) fn forms_twice(location: &StoreLocation) {
    assert_ne!(forms(&plans(location, 3)), forms(&plans(location, 3)));
}

fn in_memory() -> StoreLocation {
    StoreLocation::Store(Arc::new(MemoryStore::new()))
}

fn in_memory_and_by_address(test: impl Fn(&StoreLocation) + Sync) {
    thread::scope(|scope| {
        scope.spawn(|| test(&in_memory()));
        test(&ReservedPort::new().location());
    });
}

/// One rank's view of a shared store. It keeps accounts, and can fail for good as if the rank had been killed.
struct Tap {
    inner: Arc<dyn Store>,
    writes_left: AtomicUsize,
    /// Requests, but for waits that came to nothing.
    requests: AtomicUsize,
    written: Mutex<Vec<u8>>,
}

impl Tap {
    fn insert(plan: &mut Plan, writes: usize) -> Arc<Self> {
        let StoreLocation::Store(inner) = plan.location.clone() else { panic!("not a store") };
        let tap = Arc::new(Self { inner, writes_left: writes.into(), requests: 0.into(), written: Mutex::default() });
        plan.location = StoreLocation::Store(tap.clone());
        tap
    }

    fn note_write(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.writes_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).or(Err(io::ErrorKind::Other))?;
        self.requests.fetch_add(1, Relaxed);
        self.written.lock().unwrap().extend([key.as_bytes(), value].concat());
        Ok(())
    }
}

impl Store for Tap {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.note_write(key, value).and_then(|()| self.inner.set(key, value))
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<Vec<u8>> {
        self.note_write(key, value).and_then(|()| self.inner.set_if_absent(key, value))
    }

    fn get(&self, key: &str, patience: Duration) -> io::Result<Option<Vec<u8>>> {
        let value = self.inner.get(key, patience)?;
        self.requests.fetch_add(usize::from(value.is_some() || patience.is_zero()), Relaxed);
        Ok(value)
    }
}
