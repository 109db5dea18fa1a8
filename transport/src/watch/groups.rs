//! The watch's work for groups: their callers' reports, news of their closes and faults, and which a departure ends.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::departures::Blame;
use super::events::{Action, Report};
use super::message::{Departure, Message};
use super::origins::Origin;
use super::state::{Record, Timer, Watch};
use super::times::REFUSAL_GRACE;
use crate::fault::Fault;
use crate::frame::Stamp;
use crate::membership::Membership;

/// How long a broken link waits for a better explanation, so that nobody blames a neighbour that merely gave up.
const BROKEN_LINK_GRACE: Duration = Duration::from_secs(2);
/// How many of the groups that this rank has closed are repeated to new neighbours.
const KEPT_CLOSED: usize = 64;
/// A group with no more members left than this may be too few to carry a flood, if the rest of the job is leaving.
const FEW_MEMBERS: usize = 16;

/// How many calls a rank finished, if the last of them was `last`.
fn calls_through(last: Option<Stamp>) -> u64 {
    last.map_or(0, |stamp| stamp.number.saturating_add(1))
}

impl Watch {
    /// Starts following `group`, and applies what is already known about it and its members.
    pub fn enter(&mut self, group: Arc<Membership>, now: Instant) {
        self.groups.entered.insert(group.id, group.clone());
        for (member, how) in self.departed.clone() {
            match (how, group.rank_of(member)) {
                // It cannot have finished the first call, since this rank had not begun it.
                (Departure::Left, Some(rank)) => self.fail(&group, Fault::Left { rank, calls: 0 }),
                _ => self.fail_group_of_departed(&group, member, how),
            }
        }
        self.recheck_lasting_cuts(|member| group.rank_of(member).is_some(), now);
        let Some(record) = self.groups.records.get(&group.id) else { return };
        let closed = record.closed.keys().filter_map(|&member| group.rank_of(member));
        let faults: Vec<_> =
            record.fault.clone().into_iter().chain(closed.map(|rank| Fault::Left { rank, calls: 0 })).collect();
        faults.into_iter().for_each(|fault| self.fail(&group, fault));
    }

    /// The group of this identity, between [`enter`](Self::enter) and [`Report::Closed`].
    pub fn group(&self, id: u128) -> Option<&Arc<Membership>> {
        self.groups.entered.get(&id)
    }

    /// The groups between [`enter`](Self::enter) and [`Report::Closed`].
    pub fn groups(&self) -> impl Iterator<Item = &Arc<Membership>> {
        self.groups.entered()
    }

    /// Whether some member is known to have failed or closed the group of this identity.
    pub fn has_ended(&self, id: u128) -> bool {
        self.groups.records.contains_key(&id)
    }

    /// Enters a child of `parent` with these `members`, unless this rank is not among them. See [`Membership::new`].
    ///
    /// `attempts` counts the children of `parent` that had the same members. An attempt that the others are known to
    /// have given up, by a timeout or an abort, is skipped, so that a rank that comes late meets them in their next. One
    /// that failed for want of a link is not: it would have failed this rank too, and the others may never try again.
    pub fn enter_child(
        &mut self,
        parent: &Membership,
        members: Vec<usize>,
        attempts: &mut u64,
        notify: Box<dyn Fn() + Send + Sync>,
        now: Instant,
    ) -> Option<Arc<Membership>> {
        let was_given_up = |record: &Record| !record.fault.as_ref().is_some_and(Fault::is_of_a_link);
        while self.groups.records.get(&Membership::derive_id(parent.id, &members, *attempts)).is_some_and(was_given_up)
        {
            *attempts += 1;
        }
        let group = Arc::new(Membership::new(parent.id, members, *attempts, self.rank, notify)?);
        *attempts += 1;
        self.enter(group.clone(), now);
        Some(group)
    }

    /// Takes a report about `group`.
    pub fn report(&mut self, group: &Arc<Membership>, report: Report, now: Instant) {
        match report {
            Report::Stalled(ranks) => ranks.into_iter().for_each(|rank| self.probe(group, rank, now)),
            Report::Expecting(ranks) => {
                for rank in ranks {
                    self.expect(group.members()[rank], now);
                    if self.has_left(group.members()[rank]) {
                        self.set_timer(now + REFUSAL_GRACE, Timer::AssumeClosed { group: group.id, rank });
                    }
                }
            }
            Report::Broken(rank, reason) => {
                let peer = group.members()[rank];
                self.expect(peer, now);
                self.set_timer(now + BROKEN_LINK_GRACE, Timer::GiveUpLink { group: group.id, peer, reason });
            }
            Report::TimedOut(after, awaited) => self.start_census(group, after, awaited, now),
            Report::GaveUp(_) if self.blame_network(group, now) == Blame::Network => {}
            Report::GaveUp(fault) | Report::Failed(fault) => self.fail_groups(vec![group.id], fault),
            Report::Differs(rank, fault) => {
                self.fail_groups(vec![group.id], fault);
                self.ask(group, group.members()[rank]);
            }
            Report::Closed => self.close_group(group),
        }
    }

    fn close_group(&mut self, group: &Membership) {
        let last = group.journal().finished().checked_sub(1).and_then(|number| group.journal().call(number));
        self.note_closed(group.id, self.rank, last);
        self.groups.entered.remove(&group.id);
        self.inquiries.forget_group(group.id);

        let remains = |&member: &usize| !self.has_departed(member) && self.groups.last_call(group.id, member).is_none();
        let remaining: Vec<_> = group.members().iter().copied().filter(remains).take(FEW_MEMBERS + 1).collect();
        if !remaining.is_empty() {
            if self.groups.closed_here.len() == KEPT_CLOSED {
                self.groups.closed_here.pop_front();
            }
            let few = if remaining.len() <= FEW_MEMBERS { remaining } else { Vec::new() };
            self.groups.closed_here.push_back((group.id, few));
        }
        self.groups.has_closed_a_failed_group |= group.fault().is_some();
    }

    /// Makes sure that the loss of `peer`, or of the way to it, will be noticed.
    pub(super) fn expect(&mut self, peer: usize, now: Instant) {
        if self.links.has_vanished(peer) && !self.has_departed(peer) && !self.outages.has(peer) {
            self.take_refusal_for_death(peer, now);
        } else {
            self.dial(peer);
        }
    }

    /// Counts a `rank` that has left the job as having closed the group, if the news of that close was lost.
    pub(super) fn assume_closed(&mut self, id: u128, rank: usize) {
        if let Some(group) = self.group(id).filter(|group| group.left(rank).is_none()).cloned() {
            self.fail(&group, Fault::Left { rank, calls: group.journal().finished() });
        }
    }

    pub(super) fn note_closed(&mut self, id: u128, member: usize, last: Option<Stamp>) {
        self.take_closed(None, Some(self.groups.origins.next(self.rank)), id, member, last);
    }

    pub(super) fn fail_groups(&mut self, ids: Vec<u128>, fault: Fault) {
        self.take_failed(None, Some(self.groups.origins.next(self.rank)), ids, fault);
    }

    pub(super) fn take_closed(
        &mut self,
        source: Option<usize>,
        origin: Option<Origin>,
        id: u128,
        member: usize,
        last: Option<Stamp>,
    ) {
        let is_wanted = self.is_fresh(origin) || self.group(id).is_some();
        if !is_wanted || member >= self.size() || self.groups.record(id).closed.insert(member, last).is_some() {
            return;
        }
        let record = self.groups.record(id);
        if record.first_leaver.is_none_or(|first| calls_through(last) < calls_through(record.closed[&first])) {
            record.first_leaver = Some(member);
        }
        self.flood_about(&[id], source, Message::Closed { origin, group: id, rank: member, last });
        let Some(group) = self.group(id).filter(|_| member != self.rank).cloned() else { return };
        let Some(rank) = group.rank_of(member) else { return };
        if let Some(last) = last
            && let Some(ours) = group.journal().call(last.number).filter(|ours| *ours != last)
        {
            self.fail_mismatch(&group, ours, rank, last);
        }
        self.fail(&group, Fault::Left { rank, calls: calls_through(last) });
    }

    /// Floods a fault that is the first of its groups, or that reaches further back than the one before.
    pub(super) fn take_failed(
        &mut self,
        source: Option<usize>,
        origin: Option<Origin>,
        mut ids: Vec<u128>,
        fault: Fault,
    ) {
        let is_fresh = self.is_fresh(origin);
        // No real fault ends more than two groups: those whose members differ.
        ids.truncate(2);
        ids.retain(|&id| is_fresh || self.group(id).is_some());
        let mut news = ids.clone();
        news.retain(|&id| {
            let known = &mut self.groups.record(id).fault;
            let is_news = known.as_ref().is_none_or(|known| fault.first_failed_call() < known.first_failed_call());
            if is_news {
                *known = Some(fault.clone());
            }
            is_news
        });
        if !news.is_empty() {
            self.flood_about(&news, source, Message::Failed { origin, groups: ids, fault: fault.clone() });
        }
        for id in news {
            if let Some(group) = self.group(id).cloned() {
                self.fail(&group, fault.clone());
            }
        }
    }

    /// Floods news of the groups `ids`. Neighbours that are known to be members must get it. The others are only
    /// offered it, so that a stopped rank's backlog does not grow with all that the rest of the job does.
    pub(super) fn flood_about(&mut self, ids: &[u128], source: Option<usize>, message: Message) {
        let is_member =
            |&peer: &usize| ids.iter().any(|&id| self.group(id).and_then(|group| group.rank_of(peer)).is_some());
        let (members, others) = self.neighbours(source).partition(is_member);
        self.actions.extend([Action::Send(members, message.clone()), Action::Offer(others, message)]);
    }

    /// Whether a flood is passing for the first time. Anything else matters only to the members of its group.
    fn is_fresh(&mut self, origin: Option<Origin>) -> bool {
        origin.is_some_and(|origin| origin.rank < self.size() && self.groups.origins.admit(origin))
    }

    /// Tells a new neighbour what it may have missed in an outage, or if all its earlier neighbours left at once.
    pub(super) fn repeat_records(&mut self, peer: usize) {
        let shared = self.groups.entered.values().filter(|group| group.rank_of(peer).is_some());
        for id in shared.map(|group| group.id).collect::<Vec<_>>() {
            self.repeat_record(peer, id, 0..=self.size());
        }
        for id in self.groups.closed_here.iter().map(|&(id, _)| id).collect::<Vec<_>>() {
            self.repeat_record(peer, id, self.rank..=self.rank);
        }
    }

    /// Tells `peer` of a group's fault, who left it first, and which of these `members` have closed it.
    pub(super) fn repeat_record(&mut self, peer: usize, id: u128, members: RangeInclusive<usize>) {
        let Some(record) = self.groups.records.get(&id) else { return };
        let failed = record.fault.clone().map(|fault| Message::Failed { origin: None, groups: vec![id], fault });
        let first = record.first_leaver.and_then(|first| record.closed.get_key_value(&first));
        let others = record.closed.range(members).filter(|&(&rank, _)| Some(rank) != record.first_leaver);
        let closed = first.into_iter().chain(others);
        let closed = closed.map(|(&rank, &last)| Message::Closed { origin: None, group: id, rank, last });
        for message in failed.into_iter().chain(closed).collect::<Vec<_>>() {
            self.send(peer, message);
        }
    }

    pub(super) fn fail_mismatch(&mut self, group: &Membership, ours: Stamp, rank: usize, theirs: Stamp) {
        let sides = [(group.rank(), ours.signature), (rank, theirs.signature)];
        self.fail_groups(vec![group.id], Fault::Mismatch { number: ours.number, sides });
    }

    /// Ends the groups that held `member`. Every rank does so for itself, as it hears of the departure.
    pub(super) fn fail_groups_of_departed(&mut self, member: usize, how: Departure) {
        if how != Departure::Left {
            self.groups.entered.clone().values().for_each(|group| self.fail_group_of_departed(group, member, how));
        }
    }

    fn fail_group_of_departed(&mut self, group: &Arc<Membership>, member: usize, how: Departure) {
        let Some(rank) = self.active_rank(group, member) else { return };
        match how {
            Departure::Died => self.fail(group, Fault::Died { rank }),
            Departure::Refused => self.fail(group, Fault::Refused { rank }),
            Departure::Silent => self.fail(group, Fault::Silent { rank }),
            Departure::Split => self.fail(group, Fault::Split { rank }),
            Departure::Left => {}
        }
    }

    /// Ends, on all their ranks, the groups that hold both this rank and `peer`.
    pub(super) fn fail_groups_cut_from(&mut self, peer: usize) {
        for group in self.groups.entered.clone().values() {
            if let Some(rank) = self.active_rank(group, peer) {
                self.fail_groups(vec![group.id], Fault::cut(group.rank(), rank));
            }
        }
    }

    /// The rank of `member` in `group`, unless it has closed the group, which then has nothing more to get from it.
    pub(super) fn active_rank(&self, group: &Membership, member: usize) -> Option<usize> {
        group.rank_of(member).filter(|_| self.groups.last_call(group.id, member).is_none())
    }

    fn fail(&mut self, group: &Arc<Membership>, fault: Fault) {
        self.actions.push_back(Action::Fail(group.clone(), fault));
    }
}
