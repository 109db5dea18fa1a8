//! Finds out who is gone and why a call is stuck, and tells everyone the first cause.
//!
//! Each rank keeps links to ranks r ± 2^k, and to any other that it has had to wait for. [`Watch`] is the protocol
//! alone: events and the time come in as arguments, and [`Action`]s go out. This file follows ranks; `groups` follows
//! groups and `inquiries` their calls; `links` is the sockets.

mod groups;
mod inquiries;
pub(crate) mod links;
mod message;
mod origins;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::groups::Groups;
pub use self::groups::Report;
use self::inquiries::Inquiries;
pub use self::message::{Answer, Departure, MAX_MESSAGE_BYTES, Malformed, Message};
pub use self::origins::Origin;
use crate::fault::Fault;
use crate::membership::Membership;

/// How long a host may answer nothing before its link is given up.
pub const SILENCE: Duration = Duration::from_secs(6);
/// How long a silent rank has to object, through others, before it is taken for dead.
const SILENT_GRACE: Duration = Duration::from_millis(1500);
/// The same for a rank that reset or refused a connection. That is nearly always a death, which must be told quickly.
const RESET_GRACE: Duration = Duration::from_millis(300);
/// The wait before dialling around a rank that went. When a job ends, the others are about to go too.
const REDIAL_DELAY: Duration = Duration::from_millis(100);
/// With no more links than this, there is no such wait.
const FEW_LINKS: usize = 4;

/// One rank's part in the watch. Ranks are numbered as in the roster.
pub struct Watch {
    rank: usize,
    size: usize,
    links: BTreeMap<usize, LinkState>,
    departed: BTreeMap<usize, Departure>,
    /// Ranks that refused a link. Whether they left or died is not known here.
    vanished: BTreeSet<usize>,
    /// Each suspect, with its witness.
    suspicions: BTreeSet<(usize, usize)>,
    cuts: BTreeSet<[usize; 2]>,
    groups: Groups,
    inquiries: Inquiries,
    timers: Vec<(Instant, Timer)>,
    actions: VecDeque<Action>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LinkState {
    Dialled,
    /// The peer may not know of the link yet, and so may leave without a goodbye on it.
    Open,
    Greeted,
}

#[derive(PartialEq)]
enum Timer {
    Redial,
    Convict(usize, Departure),
    /// Runs while another rank may be about to convict this one.
    Doubt(usize),
    Unreachable {
        group: u128,
        peer: usize,
        reason: String,
    },
    Excuse {
        group: u128,
        rank: usize,
    },
    Canvass(u128),
    EndCensus(u128),
}

/// What the watch wants done.
pub enum Action {
    /// Make a link to this rank, then call [`Watch::link_opened`] or [`Watch::link_lost`].
    Dial(usize),
    /// Send a message on the links to these ranks.
    Send(Vec<usize>, Message),
    /// The same, but leave out any rank that is far behind with its reading.
    Offer(Vec<usize>, Message),
    /// Drop the link to this rank, after one try at sending what is queued for it.
    HangUp(usize),
    /// Call [`Membership::fail`], but only after the messages so far are out. A process may exit as soon as its call
    /// fails, and its neighbours must hear the cause first or they would blame it.
    Fail(Arc<Membership>, Fault),
}

/// How a link ended, or why it could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The peer closed it.
    Closed,
    /// The peer, or something on the way, reset it.
    Reset,
    /// Nothing answered.
    Silent,
    /// This rank lacked the means.
    Local,
}

impl Watch {
    /// Starts dialling the neighbours of `rank` in a roster of `size`.
    pub fn new(rank: usize, size: usize) -> Self {
        let mut watch = Self {
            rank,
            size,
            links: BTreeMap::new(),
            departed: BTreeMap::new(),
            vanished: BTreeSet::new(),
            suspicions: BTreeSet::new(),
            cuts: BTreeSet::new(),
            groups: Groups::default(),
            inquiries: Inquiries::default(),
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

    /// Whether every neighbour would now notice this rank's death.
    pub fn is_established(&self) -> bool {
        self.strides()
            .flat_map(|stride| [self.rank + stride, self.rank + self.size - stride])
            .map(|rank| rank % self.size)
            .all(|rank| self.links.get(&rank) == Some(&LinkState::Greeted) || !self.is_usable(rank))
    }

    /// Whether `rank` is known to be gone.
    pub fn has_departed(&self, rank: usize) -> bool {
        self.departed.contains_key(&rank)
    }

    /// A link to `peer` is up, whichever end dialled it.
    pub fn link_opened(&mut self, peer: usize) {
        if self.has_departed(peer) {
            return self.hang_up(peer);
        }
        self.vanished.remove(&peer);
        self.links.insert(peer, LinkState::Open);
        self.send(peer, Message::Departed(self.departed.iter().map(|(&rank, &how)| (rank, how)).collect()));
        for cut in self.cuts.clone() {
            self.send(peer, Message::Cut(cut));
        }
        self.repeat_records(peer);
        self.send_probes(peer);
    }

    /// The link to `peer` has ended, after all its messages were passed on, or could not be made.
    pub fn link_lost(&mut self, peer: usize, loss: Loss, reason: &str, now: Instant) {
        let state = self.links.get(&peer).copied();
        self.hang_up(peer);
        if state.is_none() || !self.is_usable(peer) {
            return;
        }
        let greeted = state == Some(LinkState::Greeted);
        // Silence on a link that was made is no matter of settings.
        let has_worked = greeted || state == Some(LinkState::Open) && loss == Loss::Silent;
        let grace = if loss == Loss::Silent { SILENT_GRACE } else { RESET_GRACE };
        if !has_worked && self.fail_start(peer, reason, now + grace) {
            return;
        }
        match loss {
            Loss::Closed if greeted => self.depart(None, vec![(peer, Departure::Died)], now),
            Loss::Reset if greeted => self.suspect(peer, Departure::Died, now + RESET_GRACE),
            Loss::Silent => self.suspect(peer, Departure::Silent, now + SILENT_GRACE),
            Loss::Closed | Loss::Reset => {
                self.vanished.insert(peer);
                self.set_timer(now + REDIAL_DELAY, Timer::Redial);
            }
            Loss::Local => self.set_timer(now + REDIAL_DELAY, Timer::Redial),
        }
    }

    /// Takes a message that came on the link to `peer`.
    pub fn receive(&mut self, peer: usize, message: Message, now: Instant) {
        let Some(state) = self.links.get_mut(&peer) else { return };
        *state = LinkState::Greeted;
        match message {
            Message::Departed(ranks) => self.depart(Some(peer), ranks, now),
            Message::Suspect { rank, witness } if rank.max(witness) >= self.size => {}
            Message::Suspect { rank, witness } if rank == self.rank => self.cut(None, [rank, witness], now),
            Message::Suspect { rank, witness } => {
                if self.suspicions.insert((rank, witness)) {
                    self.flood(Some(peer), message);
                    self.set_timer(now + SILENT_GRACE + RESET_GRACE, Timer::Doubt(rank));
                }
            }
            Message::Cut(ranks) => self.cut(Some(peer), ranks, now),
            Message::Closed { origin, group, rank, last } => self.take_closed(Some(peer), origin, group, rank, last),
            Message::Failed { origin, groups, fault } => self.take_failed(Some(peer), origin, groups, fault),
            Message::Probe { group, parent, stamp } => self.answer_probe(peer, group, parent, stamp),
            Message::Census { group, asker, serial } => self.answer_census(peer, group, asker, serial),
            Message::Answer(answer) => self.take_answer(answer),
            Message::Credit(_) => {}
        }
    }

    /// Does what has fallen due.
    pub fn tick(&mut self, now: Instant) {
        while let Some(index) = self.timers.iter().position(|(due, _)| *due <= now) {
            match self.timers.remove(index).1 {
                Timer::Redial => self.dial_neighbours(),
                Timer::Convict(rank, how) if !self.is_cut_from(rank) => self.depart(None, vec![(rank, how)], now),
                Timer::Convict(..) | Timer::Doubt(_) => {}
                Timer::Unreachable { group, peer, reason } => self.give_up_link(group, peer, reason, now),
                Timer::Excuse { group, rank } => self.excuse(group, rank),
                Timer::Canvass(group) => self.canvass(group),
                Timer::EndCensus(group) => self.end_census(group),
            }
        }
    }

    /// Tells everyone that this rank is leaving.
    pub fn say_goodbye(&mut self) {
        self.flood(None, Message::Departed(vec![(self.rank, Departure::Left)]));
    }

    fn depart(&mut self, source: Option<usize>, mut ranks: Vec<(usize, Departure)>, now: Instant) {
        ranks.retain(|&(rank, how)| {
            rank < self.size && !self.has_departed(rank) && self.departed.insert(rank, how).is_none()
        });
        if ranks.is_empty() {
            return;
        }
        for &(rank, how) in &ranks {
            if how != Departure::Left {
                tracing::warn!(rank, ?how, "a rank is gone");
                // If it lives after all, it must not take the ranks that hang up on it for dead.
                self.send(rank, Message::Departed(vec![(rank, how)]));
            }
            self.hang_up(rank);
        }
        self.flood(source, Message::Departed(ranks.clone()));
        for (rank, how) in ranks {
            self.mourn(rank, how);
        }
        // A rank that is still at work when its neighbours leave must not miss the goodbyes of the rest.
        if self.groups.is_any_entered() && self.links.len() <= FEW_LINKS {
            self.dial_neighbours();
        }
        self.set_timer(now + REDIAL_DELAY, Timer::Redial);
    }

    fn suspect(&mut self, rank: usize, how: Departure, verdict_due: Instant) {
        if self.suspicions.insert((rank, self.rank)) {
            self.flood(None, Message::Suspect { rank, witness: self.rank });
            self.set_timer(verdict_due, Timer::Convict(rank, how));
        }
    }

    fn cut(&mut self, source: Option<usize>, mut ranks: [usize; 2], now: Instant) {
        ranks.sort_unstable();
        if ranks[0] < ranks[1] && ranks[1] < self.size && self.cuts.insert(ranks) {
            self.flood(source, Message::Cut(ranks));
            self.split_groups(ranks);
            self.set_timer(now + REDIAL_DELAY, Timer::Redial);
        }
    }

    /// Dials, for each power of two, the first usable rank at least that far ahead.
    fn dial_neighbours(&mut self) {
        for stride in self.strides() {
            let mut ahead = (stride..self.size).map(|distance| (self.rank + distance) % self.size);
            if let Some(rank) = ahead.find(|&rank| self.is_usable(rank)) {
                self.dial(rank);
            }
        }
    }

    fn strides(&self) -> impl Iterator<Item = usize> + use<> {
        let size = self.size;
        (0..usize::BITS).map(|power| 1 << power).take_while(move |&stride| stride < size)
    }

    fn is_usable(&self, rank: usize) -> bool {
        let lost = self.vanished.contains(&rank) || self.suspicions.contains(&(rank, self.rank));
        !(lost || self.has_departed(rank) || self.is_cut_from(rank))
    }

    fn has_died(&self, rank: usize) -> bool {
        self.departed.get(&rank).is_some_and(|&how| how != Departure::Left)
    }

    fn is_cut_from(&self, rank: usize) -> bool {
        self.cuts.contains(&[rank.min(self.rank), rank.max(self.rank)])
    }

    fn is_open(&self, peer: usize) -> bool {
        self.links.get(&peer).is_some_and(|&state| state != LinkState::Dialled)
    }

    fn dial(&mut self, peer: usize) {
        if self.is_usable(peer) && !self.links.contains_key(&peer) {
            self.links.insert(peer, LinkState::Dialled);
            self.actions.push_back(Action::Dial(peer));
        }
    }

    fn hang_up(&mut self, peer: usize) {
        self.links.remove(&peer);
        self.inquiries.forget_peer(peer);
        self.actions.push_back(Action::HangUp(peer));
    }

    fn send(&mut self, peer: usize, message: Message) {
        self.actions.push_back(Action::Send(vec![peer], message));
    }

    fn flood(&mut self, source: Option<usize>, message: Message) {
        self.actions.push_back(Action::Send(self.neighbours(source).collect(), message));
    }

    /// The ranks with an open link, except `source`.
    fn neighbours(&self, source: Option<usize>) -> impl Iterator<Item = usize> {
        self.links.keys().copied().filter(move |&peer| Some(peer) != source && self.is_open(peer))
    }

    /// Sets a timer, unless an equal one is already running.
    fn set_timer(&mut self, due: Instant, timer: Timer) {
        if self.timers.iter().all(|(_, running)| *running != timer) {
            self.timers.push((due, timer));
        }
    }
}
