//! The ranks that are gone for good.
//!
//! Each rank has a list of them that only grows, and ranks that talk merge their lists, so they agree on who is left.
//! When the network splits, each side lists ranks of the other, and a heal must not merge those lists. Two rules see to
//! that:
//!
//! 1. A rank that finds itself on a peer's list never talks to that peer again. It gives up on every rank that is *not*
//!    on the list, since those are the peer's side.
//! 2. A side that is not the larger lists all other ranks at once, never only some. So any rank that hears its list is
//!    on it, and by the first rule gives up on that side alone.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::message::{Departure, Message, Stage, Subject};
use super::state::{Timer, Watch};
use super::times::OBJECTION_TIME;
use crate::fault::Fault;
use crate::membership::Membership;

/// Whether a timeout is the network's fault.
#[derive(PartialEq)]
pub(super) enum Blame {
    /// It is, and the group has been failed accordingly.
    Network,
    /// That will be known in a moment.
    Undecided,
    NotNetwork,
}

impl Watch {
    /// Whether `rank` is known to be gone.
    pub fn has_departed(&self, rank: usize) -> bool {
        self.departed.contains_key(&rank)
    }

    pub(super) fn has_left(&self, rank: usize) -> bool {
        self.departed.get(&rank) == Some(&Departure::Left)
    }

    pub(super) fn has_died(&self, rank: usize) -> bool {
        self.has_departed(rank) && !self.has_left(rank)
    }

    /// The whole list. A rank that is on it is never sent less, because of the first rule.
    pub(super) fn all_departed(&self) -> Message {
        Message::Departed(self.departed.iter().map(|(&rank, &how)| (rank, how)).collect())
    }

    pub(super) fn take_departed(&mut self, peer: usize, mut ranks: Vec<(usize, Departure)>, now: Instant) {
        match ranks.iter().find(|&&(rank, _)| rank == self.rank) {
            None => self.depart(Some(peer), ranks, now),
            Some((_, Departure::Left)) => self.note_goodbye_heard(peer),
            Some(_) => {
                let listed: BTreeSet<_> = ranks.iter().map(|&(rank, _)| rank).collect();
                let suspects: BTreeSet<_> = self.suspicions.suspects(Duration::ZERO, now).collect();
                let how = |rank| if suspects.contains(&rank) { Departure::Silent } else { Departure::Split };
                // These two are facts, whichever side saw them.
                ranks.retain(|(_, how)| matches!(how, Departure::Left | Departure::Died));
                let its_side = (0..self.size()).filter(|rank| !listed.contains(rank));
                ranks.extend([peer].into_iter().chain(its_side).map(|rank| (rank, how(rank))));
                self.depart(None, ranks, now);
            }
        }
    }

    /// Lists `ranks`, tells everyone, and ends their groups. An error names the first that is a member.
    pub(super) fn depart(&mut self, source: Option<usize>, mut ranks: Vec<(usize, Departure)>, now: Instant) {
        ranks.retain(|&(rank, how)| {
            let is_news = rank < self.size() && rank != self.rank && !self.has_departed(rank);
            is_news && self.departed.insert(rank, how).is_none()
        });
        if ranks.is_empty() {
            return;
        }
        self.suspicions.forget(|rank| self.departed.contains_key(&rank));
        for &(rank, how) in &ranks {
            if how != Departure::Left {
                tracing::warn!(rank, ?how, "a rank is gone");
            }
            // If it lives after all, it must not take the closing of its link for this rank's death.
            if how != Departure::Left && self.links.is_open(rank) {
                self.send(rank, self.all_departed());
            }
            self.hang_up(rank);
            self.end_outage(rank, now);
        }
        self.flood(source, Message::Departed(ranks.clone()));
        for (rank, how) in ranks {
            self.fail_groups_of_departed(rank, how);
        }
        self.dial_around(now);
        if !self.warnings.is_empty() {
            self.set_timer(now, Timer::ReviewWarnings);
        }
    }

    /// Takes the silent `ranks` for dead, together with the suspects on their hosts, and says whether it could.
    ///
    /// If this rank's side is not the larger, it gives up on all other ranks instead, by the second rule. That waits
    /// until most of the hosts that it knows of have been suspected for `age`: before, it may only be in a short outage
    /// of its own, in which it could not have heard `ranks` come back.
    pub(super) fn declare_silent(&mut self, mut ranks: Vec<usize>, age: Duration, now: Instant) -> bool {
        if self.outages.is_unsettled(now) {
            return false;
        }
        let mut own_side = self.reached_hosts();
        let unreached = |ranks: &mut dyn Iterator<Item = usize>| -> BTreeSet<usize> {
            ranks.map(|rank| self.hosts[rank]).filter(|host| !own_side.contains(host)).collect()
        };
        let lost_here = self.outages.peers().filter(|&peer| !self.has_objected(peer));
        let silent = unreached(&mut self.suspicions.suspects(Duration::ZERO, now).chain(lost_here));
        let long_silent = unreached(&mut self.suspicions.suspects(age, now)).len();
        let condemned_hosts = unreached(&mut ranks.iter().copied());
        // Every rank of a small side has lost some neighbour, and so has made itself known as a witness.
        let witnesses = self.suspicions.in_stage(Stage::Silent, Duration::ZERO, now).map(|entry| entry.witness);
        own_side.extend(witnesses.map(|rank| self.hosts[rank]).filter(|host| !silent.contains(host)));

        if silent.len() < own_side.len() {
            let suspects = self.suspicions.suspects(Duration::ZERO, now);
            ranks.extend(suspects.filter(|&rank| condemned_hosts.contains(&self.hosts[rank])));
        } else if long_silent >= own_side.len() + (silent.len() - long_silent) {
            ranks.extend((0..self.size()).filter(|&rank| !own_side.contains(&self.hosts[rank])));
        } else {
            return false;
        }
        self.depart(None, ranks.into_iter().map(|rank| (rank, Departure::Silent)).collect(), now);
        true
    }

    /// Something in `group` has timed out. If a member is suspected it is taken for dead, as it would be at the silence
    /// limit, so that the survivors can go on without it. Likewise, a cut or a black hole is named.
    pub(super) fn blame_network(&mut self, group: &Membership, now: Instant) -> Blame {
        let rank_of = |member| self.active_rank(group, member);
        let suspects = |age| self.suspicions.suspects(age, now).filter(|&member| rank_of(member).is_some());
        if suspects(Duration::ZERO).next().is_some() {
            let ranks: Vec<_> = suspects(OBJECTION_TIME).collect();
            let is_declared = !ranks.is_empty() && self.declare_silent(ranks, OBJECTION_TIME, now);
            return if is_declared { Blame::Network } else { Blame::Undecided };
        }
        let fault = self.suspicions.cuts(now).find_map(|entry| {
            let (from, to) = (rank_of(entry.witness)?, rank_of(entry.rank)?);
            Some(match entry.subject {
                Subject::Host => Fault::cut(from, to),
                Subject::DataLink => Fault::BlackHole { from, to },
            })
        });
        let Some(fault) = fault else { return Blame::NotNetwork };
        self.fail_groups(vec![group.id], fault);
        Blame::Network
    }
}
