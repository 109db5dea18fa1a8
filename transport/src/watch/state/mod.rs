//! All that one rank's watch knows. The files beside this folder act on it.

mod groups;
mod inquiries;
mod links;
mod outages;
mod suspicions;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

pub use self::groups::{Groups, Record};
pub use self::inquiries::{Census, Inquiries};
pub use self::links::{LinkState, Links};
pub use self::outages::{Healed, Outage, Outages};
pub use self::suspicions::Suspicions;
use super::events::{Action, Warning};
use super::message::Departure;

/// One rank's part in the watch. Ranks are numbered as in the roster.
pub struct Watch {
    pub(super) rank: usize,
    /// Each rank's host, named by the lowest rank on it.
    pub(super) hosts: Vec<usize>,
    /// How long a host may be silent before it is taken for dead.
    pub(super) silence_limit: Duration,
    pub(super) links: Links,
    pub(super) outages: Outages,
    pub(super) suspicions: Suspicions,
    pub(super) departed: BTreeMap<usize, Departure>,
    /// The warnings that this rank has given and not yet withdrawn.
    pub(super) warnings: BTreeSet<Warning>,
    pub(super) groups: Groups,
    pub(super) inquiries: Inquiries,
    pub(super) leaving: Option<Leaving>,
    pub(super) timers: Vec<(Instant, Timer)>,
    pub(super) actions: VecDeque<Action>,
}

/// Something to do later. Each is named after the method that it calls.
#[derive(PartialEq)]
pub enum Timer {
    DialNeighbours,
    Redial(usize),
    Suspect(usize),
    DeclareDead(usize, Departure),
    PassLimit(usize),
    GiveUpPeer(usize),
    GiveUpStart { peer: usize, reason: String },
    GiveUpLink { group: u128, peer: usize, reason: String },
    AssumeClosed { group: u128, rank: usize },
    AssumeFinished { group: u128, rank: usize },
    AskDirectly(u128),
    EndCensus(u128),
    ReviewWarnings,
}

/// A goodbye that is under way.
pub struct Leaving {
    /// The peers that must be told, and had no working link for that.
    pub untold: BTreeSet<usize>,
    pub short_deadline: Instant,
    pub deadline: Instant,
}

impl Watch {
    /// How many ranks the roster has.
    pub(super) fn size(&self) -> usize {
        self.hosts.len()
    }

    /// Sets a timer, unless an equal one is already running.
    pub(super) fn set_timer(&mut self, due: Instant, timer: Timer) {
        if self.timers.iter().all(|(_, running)| *running != timer) {
            self.timers.push((due, timer));
        }
    }

    pub(super) fn cancel_timers(&mut self, is_cancelled: impl Fn(&Timer) -> bool) {
        self.timers.retain(|(_, timer)| !is_cancelled(timer));
    }
}
