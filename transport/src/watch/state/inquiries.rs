//! The questions that this rank has asked about stuck calls.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::fault::Whereabouts;

#[derive(Default)]
pub struct Inquiries {
    /// The peer and group of each unanswered probe. With one at most for each, a stopped peer's socket never fills.
    /// One for a link that is being dialled goes out when that opens.
    pub probes: BTreeSet<(usize, u128)>,
    pub censuses: BTreeMap<u128, Census>,
    /// For each rank, the serial of its latest census and the neighbour by which that came.
    pub routes: BTreeMap<usize, (u64, usize)>,
    pub census_serial: u64,
}

pub struct Census {
    pub began: Instant,
    /// The call that timed out.
    pub number: u64,
    /// Whether that had finished here, so that it is a close that waits for the others to finish it.
    pub is_of_a_close: bool,
    pub after: Duration,
    pub awaited: Vec<usize>,
    pub answers: BTreeMap<usize, Whereabouts>,
}

impl Inquiries {
    pub fn forget_peer(&mut self, peer: usize) {
        self.probes.retain(|&(probed, _)| probed != peer);
    }

    pub fn forget_group(&mut self, id: u128) {
        self.probes.retain(|&(_, group)| group != id);
        self.censuses.remove(&id);
    }
}
