//! Forms a job: ranks find each other through a store and come away with the same roster.
//!
//! Rank 0 opens a numbered **round**. Every other rank writes a **claim** to its place in it, and waits for the
//! **verdict**, which rank 0 writes once: the table of all members, or what went wrong.
//!
//! Nothing is ever deleted, so a store may hold any remains of earlier runs. Two rules make them harmless. A rank
//! believes only a verdict that it has seen absent, which a living rank 0 must therefore have written. And rank 0
//! ends every round before its own, which sends ranks that wait in the remains of a crash on to the next.

mod attempt;
mod descriptors;
mod error;
mod follower;
mod leader;
mod record_store;
mod records;
mod session;
#[cfg(test)]
pub(crate) mod tests;

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, panic, thread};

pub use error::JoinError;

use self::attempt::{Attempt, SLICE};
use crate::net::{Connector, NetOptions};
use crate::roster::{Roster, plain_text};
use crate::store::{Store, TcpStoreServer};

/// The largest group.
pub const MAX_RANKS: usize = 65_536;

/// The longest name of a run, which leaves room in a key for the rest and for a store's own prefix.
const MAX_RUN_BYTES: usize = 1024;

/// Where the ranks meet.
#[derive(Clone)]
pub enum StoreLocation {
    /// In a store that every rank has already opened.
    Store(Arc<dyn Store>),
    /// In a TCP store that rank 0 serves. The others try the name and the connection until their time is up.
    Address {
        /// The name or IP address of rank 0's host.
        host: String,
        /// The port on which rank 0 listens.
        port: u16,
    },
    /// In a `TCPStore` of torch's that someone else serves, as torchrun's agent does.
    TorchAddress {
        /// The name or IP address of the server.
        host: String,
        /// Its port.
        port: u16,
    },
}

/// What one rank brings to [`join`].
pub struct JoinOptions<'a> {
    /// This rank.
    pub rank: usize,
    /// How many ranks there are, from 1 to [`MAX_RANKS`].
    pub size: usize,
    /// Where they meet. A group of one does not go there.
    pub location: StoreLocation,
    /// Keeps apart groups that form at the same time in one store. Groups that form one after another may share it.
    pub run: String,
    /// How long to wait for the others. Finding out who is missing can take a second more.
    pub patience: Duration,
    /// Where to listen, and how to prove oneself.
    pub net: NetOptions,
    /// The names and values of settings that must be equal on all ranks.
    pub agreed: Vec<(String, String)>,
    /// Called on the calling thread, at least every 100 ms. Returning true ends the call.
    pub cancelled: &'a dyn Fn() -> bool,
}

/// A rank's place in a job that has formed.
pub struct Joined {
    /// The same on every rank.
    pub roster: Arc<Roster>,
    /// Makes this rank's connections to the others.
    pub connector: Connector,
    /// On rank 0 of a [`StoreLocation::Address`], the store. Keep it until every rank has returned from [`join`], which
    /// a barrier shows.
    pub server: Option<TcpStoreServer>,
}

/// Meets the other ranks, which may start in any order. Once one rank fails or gives up, all that have come fail.
///
/// The store is used from a thread of its own, since neither a name lookup nor a store's method can be interrupted.
/// That thread has ended when this returns, unless it is stuck in such a call; then it ends after the call.
pub fn join(options: JoinOptions) -> Result<Joined, JoinError> {
    check(&options)?;
    if (options.cancelled)() {
        return Err(JoinError::Cancelled);
    }
    let serves_store = options.rank == 0 && matches!(options.location, StoreLocation::Address { .. });
    descriptors::reserve(options.size, serves_store)?;

    let interest = Arc::new(());
    let attempt = Attempt::new(&options, Arc::downgrade(&interest))?;
    let overdue = attempt.deadline + attempt.verdict_patience() + session::LINGER + Duration::from_secs(1);
    let location = options.location.clone();
    // Nothing is sent: the channel closes when the thread ends, be it by a panic.
    let (running, ended) = mpsc::channel::<()>();
    let worker = thread::Builder::new()
        .name("allhands-join".into())
        .spawn(move || {
            let _running = running;
            session::run(&attempt, &location)
        })
        .map_err(|error| JoinError::io("start a thread", &error))?;
    let ends_within = |duration| ended.recv_timeout(duration) == Err(RecvTimeoutError::Disconnected);

    let reason = loop {
        if ends_within(SLICE) {
            return worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
        } else if (options.cancelled)() {
            break JoinError::Cancelled;
        } else if overdue <= Instant::now() {
            break no_answer(&options);
        }
    };
    drop(interest);
    if ends_within(2 * SLICE) {
        let _ = worker.join();
    }
    Err(reason)
}

fn check(JoinOptions { rank, size, location, run, .. }: &JoinOptions) -> Result<(), JoinError> {
    let problem = match location {
        _ if !(1..=MAX_RANKS).contains(size) => format!("the world size must be from 1 to {MAX_RANKS}, not {size}"),
        _ if rank >= size => format!("rank {rank} is outside a group of {size}, whose ranks are 0 to {}", size - 1),
        _ if run.len() > MAX_RUN_BYTES => {
            format!("the name of the run has {} bytes, and the limit is {MAX_RUN_BYTES}", run.len())
        }
        StoreLocation::Address { host, port } | StoreLocation::TorchAddress { host, port }
            if *size > 1 && (*port == 0 || host.is_empty() || !host.bytes().all(|byte| byte.is_ascii_graphic())) =>
        {
            format!("ranks cannot meet at \"{}\": give a host and a port other than 0", show_address(host, *port))
        }
        _ => return Ok(()),
    };
    Err(JoinError::Setting(problem))
}

fn no_answer(JoinOptions { rank, location, patience, .. }: &JoinOptions) -> JoinError {
    match location {
        StoreLocation::Store(_) => JoinError::io("use the store", &io::ErrorKind::TimedOut.into()),
        StoreLocation::Address { host, port } | StoreLocation::TorchAddress { host, port } => JoinError::Unreachable {
            rank: *rank,
            address: show_address(host, *port),
            waited: *patience,
            cause: "no answer from the store or from the name server".into(),
        },
    }
}

fn show_address(host: &str, port: u16) -> String {
    let host = plain_text(host);
    if host.contains(':') && !host.starts_with('[') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
