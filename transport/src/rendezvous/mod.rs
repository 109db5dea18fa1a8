//! Forms a job: ranks find each other through a store and come away with the same roster.
//!
//! Rank 0 opens a numbered **round**. Every other rank writes a **claim** to its place in it, and waits for the
//! **verdict**, which rank 0 writes once: the table of all members, or what went wrong.
//!
//! Nothing is ever deleted, so a store may hold rounds of earlier runs, finished or not. Two rules make them harmless.
//! A rank believes a verdict only if the key was empty when it first looked, since a living rank 0 must then have
//! written it. And rank 0 marks every round before its own as superseded, so a rank that is waiting in the round of a
//! crashed run moves on to the next.

mod attempt;
mod descriptors;
mod error;
mod follower;
mod leader;
mod named_store;
mod options;
mod record_store;
mod records;
mod session;
#[cfg(test)]
pub(crate) mod tests;

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, panic};

use self::attempt::{Attempt, POLL_INTERVAL};
pub(crate) use self::descriptors::reserve as reserve_descriptors;
pub use self::error::JoinError;
pub use self::named_store::open_store;
pub use self::options::{JoinOptions, Joined, MAX_RANKS, StoreLocation};
use self::options::{check, show_address};
use crate::sync::spawn_thread;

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
    let worker = spawn_thread("allhands-join", move || {
        let _running = running;
        session::run(&attempt, &location)
    })
    .map_err(|error| JoinError::io("join", &error))?;
    let ends_within = |duration| ended.recv_timeout(duration) == Err(RecvTimeoutError::Disconnected);

    let reason = loop {
        if ends_within(POLL_INTERVAL) {
            return worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
        } else if (options.cancelled)() {
            break JoinError::Cancelled;
        } else if overdue <= Instant::now() {
            break no_answer(&options);
        }
    };
    drop(interest);
    if ends_within(2 * POLL_INTERVAL) {
        let _ = worker.join();
    }
    Err(reason)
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
