//! The watch's work for groups: which of them a departure ends, and what is remembered of those that ended.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::origins::{Origin, Origins};
use super::{Action, Departure, Message, RESET_GRACE, Timer, Watch};
use crate::fault::Fault;
use crate::frame::Stamp;
use crate::membership::Membership;

/// How long a broken link waits for a better explanation, so that nobody blames a neighbour that merely gave up.
const BROKEN_LINK_GRACE: Duration = Duration::from_secs(2);
/// How many ended groups are remembered for members that come late, beyond those that this rank is in.
const KEPT_RECORDS: usize = 4096;

/// What a group's callers tell the watch. Ranks are numbered within the group.
#[derive(Clone, Debug)]
pub enum Report {
    /// The latest call is waiting for these ranks. Repeat it while that lasts.
    Stalled(Vec<usize>),
    /// A send or receive is waiting for these ranks, or for any if none is listed. Repeat it while that lasts.
    Expecting(Vec<usize>),
    /// The link to this rank broke or could not be made, for this reason.
    Broken(usize, String),
    /// The latest call has waited this long, lately for these ranks, and gives up.
    TimedOut(Duration, Vec<usize>),
    /// The group must fail on all ranks.
    Failed(Fault),
    /// The same, because of what the given rank sent. That may take its call for done, so it is probed until it knows.
    Differs(usize, Fault),
    /// This rank is done with the group.
    Closed,
}

impl Report {
    /// Whether it says that a call has been waiting for a while.
    pub(crate) fn is_of_a_wait(&self) -> bool {
        matches!(self, Self::Stalled(ranks) if !ranks.is_empty()) || matches!(self, Self::Expecting(_))
    }
}

#[derive(Default)]
pub(super) struct Groups {
    entered: BTreeMap<u128, Arc<Membership>>,
    records: BTreeMap<u128, Record>,
    oldest_first: VecDeque<u128>,
    origins: Origins,
}

/// What has been flooded about a group, whether or not this rank is in it.
#[derive(Default)]
struct Record {
    fault: Option<Fault>,
    /// The last call of each rank that closed it.
    closed: BTreeMap<usize, Option<Stamp>>,
}

impl Groups {
    pub fn is_any_entered(&self) -> bool {
        !self.entered.is_empty()
    }

    pub fn entered(&self) -> impl Iterator<Item = &Arc<Membership>> {
        self.entered.values()
    }

    /// Whether a fault of `group` has been flooded.
    pub fn has_failed(&self, group: u128) -> bool {
        self.records.get(&group).is_some_and(|record| record.fault.is_some())
    }

    /// If `member` has closed `group`, the last call that it finished, if any.
    pub fn last_call(&self, group: u128, member: usize) -> Option<Option<Stamp>> {
        self.records.get(&group)?.closed.get(&member).copied()
    }

    fn record(&mut self, group: u128) -> &mut Record {
        if !self.records.contains_key(&group) {
            if self.oldest_first.len() >= KEPT_RECORDS + self.entered.len() {
                let oldest = self.oldest_first.iter().position(|id| !self.entered.contains_key(id));
                oldest.and_then(|place| self.oldest_first.remove(place)).and_then(|id| self.records.remove(&id));
            }
            self.oldest_first.push_back(group);
        }
        self.records.entry(group).or_default()
    }
}

fn calls_through(last: Option<Stamp>) -> u64 {
    last.map_or(0, |stamp| stamp.number.saturating_add(1))
}

/// A group's first call is the barrier in which it forms.
pub(super) fn is_forming(group: &Membership) -> bool {
    group.journal().finished() == 0 && group.obstacle(0).is_none()
}

impl Watch {
    /// Starts following `group`, and applies what is already known about it and its members.
    pub fn enter(&mut self, group: Arc<Membership>) {
        self.groups.entered.insert(group.id, group.clone());
        for (member, how) in self.departed.clone() {
            match (how, group.rank_of(member)) {
                // It cannot have finished the first call, since this rank had not begun it.
                (Departure::Left, Some(rank)) => self.fail(&group, Fault::Left { rank, calls: 0 }),
                _ => self.mourn_in(&group, member, how),
            }
        }
        for cut in self.cuts.clone() {
            self.split_group(&group, cut);
        }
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

    /// Whether some member is known to have failed or closed the group of this identity.
    pub fn has_ended(&self, id: u128) -> bool {
        self.groups.records.contains_key(&id)
    }

    /// Whether the group of this identity has ended in a way that a member who comes late need not hear of.
    ///
    /// After a timeout or an abort, that member's call is taken for the others' next try. But a link that could not be
    /// made would have failed it too had it come in time, and the others may never try again.
    pub fn was_given_up(&self, id: u128) -> bool {
        let lacked_a_link = |fault: &Fault| matches!(fault, Fault::Exhausted { .. } | Fault::Unreachable { .. });
        self.groups.records.get(&id).is_some_and(|record| !record.fault.as_ref().is_some_and(lacked_a_link))
    }

    /// Takes a report about `group`.
    pub fn report(&mut self, group: &Arc<Membership>, report: Report, now: Instant) {
        match report {
            Report::Stalled(ranks) => ranks.into_iter().for_each(|rank| self.probe(group, rank, now)),
            Report::Expecting(ranks) => ranks.into_iter().for_each(|rank| self.expect(group.members()[rank], now)),
            Report::Broken(rank, reason) => {
                let peer = group.members()[rank];
                self.expect(peer, now);
                self.set_timer(now + BROKEN_LINK_GRACE, Timer::Unreachable { group: group.id, peer, reason });
            }
            Report::TimedOut(after, awaited) => self.start_census(group, after, awaited, now),
            Report::Failed(fault) => self.fail_groups(vec![group.id], fault),
            Report::Differs(rank, fault) => {
                self.fail_groups(vec![group.id], fault);
                self.ask(group, group.members()[rank]);
            }
            Report::Closed => {
                let last = group.journal().finished().checked_sub(1).and_then(|number| group.journal().call(number));
                self.note_closed(group.id, self.rank, last);
                self.groups.entered.remove(&group.id);
                self.inquiries.forget_group(group.id);
            }
        }
    }

    /// Makes sure that the loss of `peer`, or of the way to it, will be noticed.
    pub(super) fn expect(&mut self, peer: usize, now: Instant) {
        if self.vanished.contains(&peer) && !self.has_departed(peer) {
            self.suspect(peer, Departure::Died, now + RESET_GRACE);
        } else {
            self.dial(peer);
        }
    }

    /// Blames the link to `peer`, unless a better cause has turned up or is about to.
    pub(super) fn give_up_link(&mut self, id: u128, peer: usize, reason: String, now: Instant) {
        let Some(group) = self.group(id) else { return };
        let Some(to) = group.rank_of(peer) else { return };
        let (begun, finished) = (group.journal().begun(), group.journal().finished());
        let left_first = group.left(to).is_some_and(|calls| calls <= finished || begun == finished);
        // A fault of a later call does not end this one, which would wait for ever.
        if group.fault().is_some() && group.obstacle(finished).is_some() || left_first {
            return;
        }
        if self
            .timers
            .iter()
            .any(|(_, timer)| matches!(timer, Timer::Convict(rank, _) | Timer::Doubt(rank) if *rank == peer))
        {
            return self.set_timer(now + RESET_GRACE, Timer::Unreachable { group: id, peer, reason });
        }
        self.fail_groups(vec![id], Fault::Unreachable { from: group.rank(), to, reason });
    }

    /// While the job is starting, a link that cannot be made is a matter of settings, and its reason must be shown.
    /// Until `due`, ranks whose links to `peer` did work may come with a better cause.
    pub(super) fn fail_start(&mut self, peer: usize, reason: &str, due: Instant) -> bool {
        let world = self.groups.entered.values().find(|group| group.parent == 0 && is_forming(group));
        let Some(group) = world.map(|group| group.id) else { return false };
        self.set_timer(due, Timer::Unreachable { group, peer, reason: reason.to_owned() });
        true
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
        if !is_wanted || member >= self.size || self.groups.record(id).closed.insert(member, last).is_some() {
            return;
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
        ids.truncate(2);
        ids.retain(|&id| is_fresh || self.group(id).is_some());
        let mut news = ids.clone();
        news.retain(|&id| {
            let known = &mut self.groups.record(id).fault;
            let is_news = known.as_ref().is_none_or(|known| fault.first_failed_call() < known.first_failed_call());
            is_news.then(|| *known = Some(fault.clone())).is_some()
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

    /// Floods news of these groups. A neighbour that is not known to be in one is only offered it, as all are if there
    /// are none, so that a stopped rank's backlog does not grow with all that the rest of the job does.
    pub(super) fn flood_about(&mut self, ids: &[u128], source: Option<usize>, message: Message) {
        let is_member =
            |&peer: &usize| ids.iter().any(|&id| self.group(id).and_then(|group| group.rank_of(peer)).is_some());
        let (members, others) = self.neighbours(source).partition(is_member);
        self.actions.extend([Action::Send(members, message.clone()), Action::Offer(others, message)]);
    }

    /// Whether a flood is passing for the first time. Anything else matters only to the members of its group.
    fn is_fresh(&mut self, origin: Option<Origin>) -> bool {
        origin.is_some_and(|origin| origin.rank < self.size && self.groups.origins.admit(origin))
    }

    /// Tells a new neighbour what it may have missed, if all its earlier ones left at once.
    pub(super) fn repeat_records(&mut self, peer: usize) {
        let shared = self.groups.entered.values().filter(|group| group.rank_of(peer).is_some());
        for id in shared.map(|group| group.id).collect::<Vec<_>>() {
            self.repeat_record(peer, id, 0..=self.size);
        }
    }

    /// Tells `peer` of a group's fault, and which of these `members` have closed it.
    pub(super) fn repeat_record(&mut self, peer: usize, id: u128, members: RangeInclusive<usize>) {
        let Some(record) = self.groups.records.get(&id) else { return };
        let failed = record.fault.clone().map(|fault| Message::Failed { origin: None, groups: vec![id], fault });
        let closed =
            record.closed.range(members).map(|(&rank, &last)| Message::Closed { origin: None, group: id, rank, last });
        for message in failed.into_iter().chain(closed).collect::<Vec<_>>() {
            self.send(peer, message);
        }
    }

    pub(super) fn fail_mismatch(&mut self, group: &Membership, ours: Stamp, rank: usize, theirs: Stamp) {
        let sides = [(group.rank(), ours.signature), (rank, theirs.signature)];
        self.fail_groups(vec![group.id], Fault::Mismatch { number: ours.number, sides });
    }

    /// Ends the groups that held `member`.
    pub(super) fn mourn(&mut self, member: usize, how: Departure) {
        if how != Departure::Left {
            self.groups.entered.clone().values().for_each(|group| self.mourn_in(group, member, how));
        }
    }

    fn mourn_in(&mut self, group: &Arc<Membership>, member: usize, how: Departure) {
        // A group has nothing more to get from a rank that closed it.
        let Some(rank) = group.rank_of(member).filter(|_| self.groups.last_call(group.id, member).is_none()) else {
            return;
        };
        match how {
            Departure::Died => self.fail(group, Fault::Died { rank }),
            Departure::Silent => self.fail(group, Fault::Silent { rank }),
            Departure::Left => {}
        }
    }

    /// Ends the groups that hold both `members`.
    pub(super) fn split_groups(&mut self, members: [usize; 2]) {
        self.groups.entered.clone().values().for_each(|group| self.split_group(group, members));
    }

    fn split_group(&mut self, group: &Arc<Membership>, members: [usize; 2]) {
        if let [Some(one), Some(other)] = members.map(|member| group.rank_of(member)) {
            self.fail(group, Fault::Cut { ranks: [one, other] });
        }
    }

    fn fail(&mut self, group: &Arc<Membership>, fault: Fault) {
        self.actions.push_back(Action::Fail(group.clone(), fault));
    }
}
