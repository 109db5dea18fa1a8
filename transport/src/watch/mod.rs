//! Finds out who is gone and why a call is stuck, and tells everyone the first cause.
//!
//! Each rank keeps links to ranks r ± 2^k, and to any other that it has had to wait for. [`Watch`] is the protocol
//! alone: events and the time come in as arguments, and [`Action`]s go out. The endpoint has the sockets.
//!
//! | file | follows |
//! |---|---|
//! | `links` | this rank's links, and whom it dials |
//! | `outages` | the peers whose links it has lost, from the first redial to the silence limit |
//! | `suspicions` | the outages of all ranks, as a table that they share |
//! | `departures` | the ranks that are gone for good, and how ranks come to agree on them |
//! | `broken_links` | links that broke or cannot be made, with no other cause in sight |
//! | `black_holes` | data links that carry nothing while the watch's links work |
//! | `warnings` | what the user is told meanwhile |
//! | `groups`, `inquiries` | groups, and their calls |
//! | `leaving` | this rank's goodbye |

mod black_holes;
mod broken_links;
mod departures;
mod groups;
mod inquiries;
mod leaving;
mod links;
mod message;
mod origins;
mod outages;
mod suspicions;
#[cfg(test)]
mod tests;
mod warnings;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::black_holes::StuckLink;
use self::groups::Groups;
pub use self::groups::Report;
use self::inquiries::Inquiries;
use self::leaving::Leaving;
use self::links::Links;
pub use self::message::{Answer, Departure, MAX_MESSAGE_BYTES, Malformed, Message, Suspicion};
pub use self::origins::Origin;
use self::outages::Outages;
pub use self::outages::{DIAL_TIMEOUT, Loss};
use self::suspicions::Suspicions;
pub use self::warnings::Warning;
use crate::fault::Fault;
use crate::membership::Membership;

/// One rank's part in the watch. Ranks are numbered as in the roster.
pub struct Watch {
    rank: usize,
    /// Each rank's host, named by the lowest rank on it.
    hosts: Vec<usize>,
    /// How long a host may be silent before it is taken for dead.
    silence_limit: Duration,
    links: Links,
    outages: Outages,
    suspicions: Suspicions,
    departed: BTreeMap<usize, Departure>,
    /// The warnings that this rank has given and not yet withdrawn.
    warnings: BTreeSet<Warning>,
    groups: Groups,
    inquiries: Inquiries,
    leaving: Option<Leaving>,
    timers: Vec<(Instant, Timer)>,
    actions: VecDeque<Action>,
}

/// Something to do later. Each is named after the method that it calls.
#[derive(PartialEq)]
enum Timer {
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

/// What the watch wants done.
pub enum Action {
    /// Make a link to this rank, then call [`Watch::link_opened`] or [`Watch::link_lost`]. Wait for its host for
    /// [`DIAL_TIMEOUT`], and call [`Watch::host_answered`] if that answers before the link is up.
    Dial(usize),
    /// Send a message on the links to these ranks.
    Send(Vec<usize>, Message),
    /// The same, but leave out any rank that is far behind with its reading.
    Offer(Vec<usize>, Message),
    /// Drop the link or the dial to this rank, after one try at sending what is queued for it.
    HangUp(usize),
    /// Call [`Membership::fail`], but only after the messages so far are out. A process may exit as soon as its call
    /// fails, and its neighbours must hear the cause first or they would blame it.
    Fail(Arc<Membership>, Fault),
    /// Tell the user of this trouble. No other rank that this one can reach will.
    Warn(Warning),
    /// Tell the user that it is over.
    Withdraw(Warning),
}

impl Watch {
    /// Starts dialling the neighbours of `rank`. `hosts` has a key for each rank of the roster, which is equal for the
    /// ranks of one host. With a `silence_limit` of [`Duration::MAX`], silence alone never ends anything.
    pub fn new(rank: usize, hosts: impl IntoIterator<Item = impl Ord>, silence_limit: Duration) -> Self {
        let mut lowest_ranks = BTreeMap::new();
        let hosts = hosts.into_iter().zip(0..).map(|(key, rank)| *lowest_ranks.entry(key).or_insert(rank)).collect();
        let mut watch = Self {
            rank,
            hosts,
            silence_limit,
            links: Links::default(),
            outages: Outages::default(),
            suspicions: Suspicions::default(),
            departed: BTreeMap::new(),
            warnings: BTreeSet::new(),
            groups: Groups::default(),
            inquiries: Inquiries::default(),
            leaving: None,
            timers: Vec::new(),
            actions: VecDeque::new(),
        };
        watch.dial_neighbours();
        watch
    }

    /// The next thing to do.
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When [`tick`](Self::tick) next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.iter().map(|(due, _)| *due).min()
    }

    /// Takes a message that came on the link to `peer`.
    pub fn receive(&mut self, peer: usize, message: Message, now: Instant) {
        if !self.links.note_message_from(peer) {
            return;
        }
        match message {
            Message::Departed(ranks) => self.take_departed(peer, ranks, now),
            Message::Suspicions(suspicions) => self.merge_suspicions(Some(peer), suspicions, now),
            Message::Closed { origin, group, rank, last } => self.take_closed(Some(peer), origin, group, rank, last),
            Message::Failed { origin, groups, fault } => self.take_failed(Some(peer), origin, groups, fault),
            Message::Probe { group, parent, stamp } => self.answer_probe(peer, group, parent, stamp),
            Message::Census { group, asker, serial } => self.answer_census(peer, group, asker, serial),
            Message::Answer(answer) => self.take_answer(answer, now),
            Message::Credit(_) => {}
        }
    }

    /// Does what has fallen due. Pass on all that has arrived first, since timers blame ranks for want of news.
    pub fn tick(&mut self, now: Instant) {
        while let Some(index) = self.timers.iter().position(|(due, _)| *due <= now) {
            match self.timers.remove(index).1 {
                Timer::Redial(peer) => self.redial(peer),
                // A rank that has said goodbye has no groups, and passes no judgement on others.
                _ if self.leaving.is_some() => {}
                Timer::DialNeighbours => self.dial_neighbours(),
                Timer::Suspect(peer) => self.suspect(peer, now),
                Timer::DeclareDead(peer, how) => self.declare_dead(peer, how, now),
                Timer::PassLimit(peer) => self.pass_limit(peer, now),
                Timer::GiveUpPeer(peer) => self.give_up_peer(peer, now),
                Timer::GiveUpStart { peer, reason } => self.give_up_start(peer, reason, now),
                Timer::GiveUpLink { group, peer, reason } => self.give_up_link(group, peer, reason, now),
                Timer::AssumeClosed { group, rank } => self.assume_closed(group, rank),
                Timer::AssumeFinished { group, rank } => self.assume_finished(group, rank),
                Timer::AskDirectly(group) => self.ask_directly(group),
                Timer::EndCensus(group) => self.end_census(group, now),
                Timer::ReviewWarnings => self.review_warnings(now),
            }
        }
    }

    /// How many ranks the roster has.
    fn size(&self) -> usize {
        self.hosts.len()
    }

    /// Sets a timer, unless an equal one is already running.
    fn set_timer(&mut self, due: Instant, timer: Timer) {
        if self.timers.iter().all(|(_, running)| *running != timer) {
            self.timers.push((due, timer));
        }
    }

    fn cancel_timers(&mut self, is_cancelled: impl Fn(&Timer) -> bool) {
        self.timers.retain(|(_, timer)| !is_cancelled(timer));
    }
}
