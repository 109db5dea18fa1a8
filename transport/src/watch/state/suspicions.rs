//! This rank's copy of the table of suspicions.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::watch::message::{Stage, Subject, Suspicion};
use crate::watch::times::HEALING_TIME;

/// The latest version of each entry, and when that came, by rank, witness and subject. Ended ones are kept for as long
/// as both ranks are there, so that an earlier version is never taken for news.
#[derive(Default)]
pub struct Suspicions(pub BTreeMap<(usize, usize, Subject), (Suspicion, Instant)>);

impl Suspicions {
    /// The entries that have been in `stage` for `age` or longer.
    pub fn in_stage(&self, stage: Stage, age: Duration, now: Instant) -> impl Iterator<Item = Suspicion> {
        let is_old = move |since| now.saturating_duration_since(since) >= age;
        self.0.values().filter(move |&&(entry, since)| entry.stage == stage && is_old(since)).map(|&(entry, _)| entry)
    }

    /// The ranks of which some witness has heard nothing for `age` since it suspected them. Some may come twice.
    pub fn suspects(&self, age: Duration, now: Instant) -> impl Iterator<Item = usize> {
        self.in_stage(Stage::Silent, age, now).map(|entry| entry.rank)
    }

    /// The entries of pairs that are both alive, and have not reached each other since that became known.
    pub fn cuts(&self, now: Instant) -> impl Iterator<Item = Suspicion> {
        self.in_stage(Stage::Alive, HEALING_TIME, now)
    }

    pub fn is_any_open(&self) -> bool {
        self.0.values().any(|(entry, _)| entry.stage != Stage::Ended)
    }

    /// Forgets all that concerns a rank for which `is_gone` holds.
    pub fn forget(&mut self, is_gone: impl Fn(usize) -> bool) {
        self.0.retain(|&(rank, witness, _), _| !is_gone(rank) && !is_gone(witness));
    }
}
