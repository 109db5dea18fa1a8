//! This rank's links: whom it dials, and what it says first on each.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::events::Action;
use super::message::Message;
use super::state::{LinkState, Timer, Watch};

/// The wait before dialling around a rank that went. When a job ends, the others are about to go too.
const DIAL_AROUND_DELAY: Duration = Duration::from_millis(100);
/// With no more links than this, there is no such wait.
const FEW_LINKS: usize = 4;
/// A rank that is cut off would go on to dial the whole roster. It stops once it is redialling this many.
const MOST_OUTAGES: usize = 32;

impl Watch {
    /// Whether every neighbour would now notice this rank's death.
    pub fn is_established(&self) -> bool {
        self.strides()
            .flat_map(|stride| [self.rank + stride, self.rank + self.size() - stride])
            .map(|rank| rank % self.size())
            .all(|rank| self.links.state(rank) == Some(LinkState::Greeted) || !self.is_usable(rank))
    }

    /// The host of `peer` has accepted this rank's dial. That shows it alive even if the process is stopped.
    pub fn host_answered(&mut self, peer: usize, now: Instant) {
        // A process that is ending closes its listener a moment after its links.
        if self.links.state(peer) == Some(LinkState::Dialled) && !self.outages.began_with_a_close(peer) {
            self.reach(peer, LinkState::Answered, now);
        }
    }

    /// A link to `peer` is up, whichever end dialled it. It is told all that it may have missed.
    pub fn link_opened(&mut self, peer: usize, now: Instant) {
        self.send(peer, self.all_departed());
        if self.has_departed(peer) {
            return self.hang_up(peer);
        }
        self.reach(peer, LinkState::Open, now);
        self.repeat_suspicions(peer);
        self.repeat_records(peer);
        self.send_probes(peer);
        self.repeat_goodbye(peer);
    }

    fn reach(&mut self, peer: usize, state: LinkState, now: Instant) {
        self.note_contact(peer, now);
        self.links.vanished.remove(&peer);
        self.links.states.insert(peer, state);
        self.end_outage(peer, now);
        self.allow_time_for_goodbye(peer, now);
    }

    /// This rank's host, and those that answer it.
    pub(super) fn reached_hosts(&self) -> BTreeSet<usize> {
        let peers = self.links.states.keys().copied().filter(|&peer| self.links.reaches(peer));
        peers.chain([self.rank]).map(|rank| self.hosts[rank]).collect()
    }

    /// Replaces a neighbour that is gone or cannot be reached, so that news still gets everywhere.
    pub(super) fn dial_around(&mut self, now: Instant) {
        // A rank that is still at work when its neighbours leave must not miss the goodbyes of the rest.
        if self.groups.is_any_entered() && self.links.states.len() <= FEW_LINKS {
            self.dial_neighbours();
        }
        self.set_timer(now + DIAL_AROUND_DELAY, Timer::DialNeighbours);
    }

    /// Dials, for each power of two, the first usable rank at least that far ahead.
    pub(super) fn dial_neighbours(&mut self) {
        for stride in self.strides() {
            let mut ahead = (stride..self.size()).map(|distance| (self.rank + distance) % self.size());
            if let Some(rank) = ahead.find(|&rank| self.is_usable(rank))
                && self.outages.count() < MOST_OUTAGES
            {
                self.dial(rank);
            }
        }
    }

    fn strides(&self) -> impl Iterator<Item = usize> + use<> {
        let size = self.size();
        (0..usize::BITS).map(|power| 1 << power).take_while(move |&stride| stride < size)
    }

    fn is_usable(&self, rank: usize) -> bool {
        !(self.links.has_vanished(rank) || self.outages.has(rank) || self.has_departed(rank))
    }

    /// Dials `peer`, unless it is known to be out of reach. An outage has its own timer for that.
    pub(super) fn dial(&mut self, peer: usize) {
        if self.is_usable(peer) {
            self.redial(peer);
        }
    }

    pub(super) fn redial(&mut self, peer: usize) {
        if self.links.state(peer).is_none() && !self.has_departed(peer) {
            self.links.states.insert(peer, LinkState::Dialled);
            self.actions.push_back(Action::Dial(peer));
        }
    }

    pub(super) fn hang_up(&mut self, peer: usize) {
        self.links.states.remove(&peer);
        self.inquiries.forget_peer(peer);
        self.actions.push_back(Action::HangUp(peer));
    }

    pub(super) fn send(&mut self, peer: usize, message: Message) {
        self.actions.push_back(Action::Send(vec![peer], message));
    }

    /// Sends `message` to every neighbour but the one that it came from.
    pub(super) fn flood(&mut self, source: Option<usize>, message: Message) {
        self.actions.push_back(Action::Send(self.neighbours(source).collect(), message));
    }

    /// The ranks with an open link, except `source`.
    pub(super) fn neighbours(&self, source: Option<usize>) -> impl Iterator<Item = usize> {
        self.links.states.keys().copied().filter(move |&peer| Some(peer) != source && self.links.is_open(peer))
    }
}
