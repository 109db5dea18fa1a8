//! One call of `join`: who makes it, on what terms, and how long it may take.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::error::JoinError;
use super::options::JoinOptions;
use super::records::{Candidate, Departure, Participant, Terms};
use crate::mesh::can_share_memory;
use crate::net::handshake::PROTOCOL_VERSION;
use crate::net::{HostMarker, NetOptions};
use crate::roster::Member;
use crate::store::{deadline_after, time_until};
use crate::sync::lock;

/// The longest that anything waits before it looks whether it should still be waiting.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(super) struct Attempt {
    pub participant: Participant,
    pub terms: Terms,
    pub run: String,
    pub net: NetOptions,
    pub patience: Duration,
    pub deadline: Instant,
    /// The calling thread holds the strong reference, and drops it to cancel.
    interest: Weak<()>,
    /// By the nonce of each round's leader. They are kept so that other ranks can find them, and so that a claim that
    /// is made again is the same claim.
    markers: Arc<Mutex<HashMap<u64, HostMarker>>>,
}

impl Attempt {
    pub fn new(options: &JoinOptions, interest: Weak<()>) -> Result<Self, JoinError> {
        let participant = Participant {
            nonce: u64::from_le_bytes(random()?),
            rank: options.rank,
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            pid: std::process::id(),
        };
        let version = env!("CARGO_PKG_VERSION").to_owned();
        let mut agreed = options.agreed.clone();
        agreed.insert(0, ("the wire protocol".into(), format!("version {PROTOCOL_VERSION}")));
        agreed.push(("TLS".into(), if options.net.tls.is_some() { "it on" } else { "it off" }.into()));
        Ok(Self {
            participant,
            terms: Terms { version, size: options.size, agreed },
            run: options.run.clone(),
            net: NetOptions { tcp_only: options.net.tcp_only || !can_share_memory(), ..options.net.clone() },
            patience: options.patience,
            deadline: deadline_after(options.patience),
            interest,
            markers: Arc::default(),
        })
    }

    /// What this rank, whose record is `member`, claims in the round of `leader` if it accepts the terms.
    pub fn candidate(&self, leader: &Participant, member: Member) -> Candidate {
        let find = || HostMarker::find(leader.nonce, self.participant.rank, self.terms.size);
        Candidate {
            member,
            representative: lock(&self.markers).entry(leader.nonce).or_insert_with(find).representative,
        }
    }

    pub fn token(&self) -> Option<&[u8]> {
        self.net.token.as_deref().filter(|token| !token.is_empty()).map(str::as_bytes)
    }

    pub fn is_cancelled(&self) -> bool {
        self.interest.strong_count() == 0
    }

    pub fn is_over(&self) -> bool {
        self.is_cancelled() || self.deadline <= Instant::now()
    }

    /// How long the next wait may last.
    pub fn next_wait(&self) -> Duration {
        if self.is_cancelled() { Duration::ZERO } else { time_until(self.deadline).min(POLL_INTERVAL) }
    }

    /// Sleeps for `duration`, or until the attempt is over.
    pub fn pause(&self, duration: Duration) {
        let end = Instant::now() + duration;
        while Instant::now() < end && !self.is_over() {
            thread::sleep(time_until(end).min(self.next_wait()));
        }
    }

    /// How long rank 0 may take to notice a departure and look up every rank.
    pub fn verdict_patience(&self) -> Duration {
        Duration::from_secs(1) + Duration::from_micros(500) * self.terms.size as u32
    }

    pub fn departure(&self) -> Departure {
        Departure {
            participant: self.participant.clone(),
            timed_out_after: (!self.is_cancelled()).then_some(self.patience),
        }
    }
}

pub(super) fn random<const N: usize>() -> Result<[u8; N], JoinError> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| JoinError::io("get random numbers", &error.into()))?;
    Ok(bytes)
}
