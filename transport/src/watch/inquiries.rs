//! Finds out why a call is stuck: a probe asks one rank where it is, and a census asks them all.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::departures::Blame;
use super::message::{Answer, Message};
use super::state::{Census, Timer, Watch};
use super::times::{CENSUS_PATIENCE, REFUSAL_GRACE};
use crate::fault::{Fault, Whereabouts};
use crate::frame::Stamp;
use crate::membership::Membership;

/// How many of the ranks that have not answered halfway through a census are dialled.
const MOST_ASKED_DIRECTLY: usize = 64;
/// How long a census may be held open to learn whether a suspected member is dead.
const LONGEST_CENSUS: Duration = Duration::from_secs(6);
/// How many ranks may pass an answer on.
const MOST_HOPS: u8 = 64;

impl Watch {
    /// Whether `peer` has yet to answer a probe about the group of this identity.
    pub fn awaits_answer(&self, peer: usize, id: u128) -> bool {
        self.inquiries.probes.contains(&(peer, id))
    }

    /// Looks into a `rank` that is waited for, in the latest call or in order to confirm it.
    pub(super) fn probe(&mut self, group: &Membership, rank: usize, now: Instant) {
        let (peer, Some(stamp)) = (group.members()[rank], group.journal().latest()) else { return };
        let has_left = self.has_left(peer);
        if let Some(last) = self.groups.last_call(group.id, peer) {
            if let Some(last) = last.filter(|last| last.number == stamp.number && *last != stamp) {
                self.fail_mismatch(group, stamp, rank, last);
            }
        } else if let Some(leaver) = self.leaver_that_never_entered(group) {
            // Nobody else will say that it has left the group. `peer` may have seen it go, and be forming another.
            self.note_closed(group.id, leaver, None);
        } else if stamp.number < group.journal().finished() && (has_left || self.links.has_vanished(peer)) {
            self.set_timer(now + REFUSAL_GRACE, Timer::AssumeFinished { group: group.id, rank });
        } else {
            self.expect(peer, now);
            self.ask(group, peer);
        }
    }

    /// A member of a `group` that is forming, which has left the job without having closed it.
    fn leaver_that_never_entered(&self, group: &Membership) -> Option<usize> {
        let mut departed = self.departed.keys().copied().take_while(|_| group.is_forming());
        departed.find(|&member| self.has_left(member) && self.active_rank(group, member).is_some())
    }

    /// Stops waiting for a rank that is gone to confirm a call that has finished here. Nobody saw it die, so its
    /// goodbye was lost among neighbours that were leaving too.
    pub(super) fn assume_finished(&self, id: u128, rank: usize) {
        if let Some(group) = self.group(id).filter(|group| !self.has_died(group.members()[rank])) {
            group.note_progress(rank, group.journal().finished());
        }
    }

    /// Sends `peer` a probe, now or once it has been dialled, unless one is unanswered or it cannot be reached.
    pub(super) fn ask(&mut self, group: &Membership, peer: usize) {
        self.dial(peer);
        if self.links.state(peer).is_some()
            && self.inquiries.probes.insert((peer, group.id))
            && self.links.is_open(peer)
        {
            self.send_probe(peer, group.id);
        }
    }

    /// Sends the probes that were waiting for the link to `peer`.
    pub(super) fn send_probes(&mut self, peer: usize) {
        let waiting: Vec<_> = self.inquiries.probes.range((peer, 0)..=(peer, u128::MAX)).copied().collect();
        waiting.into_iter().for_each(|(_, id)| self.send_probe(peer, id));
    }

    fn send_probe(&mut self, peer: usize, id: u128) {
        match self.group(id).and_then(|group| Some((group.parent, group.journal().latest()?))) {
            Some((parent, stamp)) => self.send(peer, Message::Probe { group: id, parent, stamp }),
            None => _ = self.inquiries.probes.remove(&(peer, id)),
        }
    }

    pub(super) fn answer_probe(&mut self, peer: usize, id: u128, parent: u128, theirs: Stamp) {
        self.repeat_record(peer, id, self.rank..=self.rank);
        let mut answer = self.answer(peer, id);
        match self.group(id).cloned() {
            Some(group) => {
                if let (Some(ours), Some(rank)) = (group.journal().call(theirs.number), group.rank_of(peer))
                    && ours != theirs
                {
                    self.fail_mismatch(&group, ours, rank, theirs);
                }
            }
            None => {
                let mut siblings = self.groups.entered().filter(|group| group.parent == parent);
                let instead = siblings.find(|group| group.is_forming() && group.rank_of(peer).is_some());
                answer.forming = instead.map(|group| (group.id, group.members().to_vec()));
            }
        }
        self.send(peer, Message::Answer(answer));
    }

    fn answer(&self, to: usize, group: u128) -> Answer {
        let whereabouts = match (self.group(group), self.groups.last_call(group, self.rank)) {
            (Some(group), _) => group.journal().whereabouts(),
            (None, Some(Some(last))) => Whereabouts::After(last),
            (None, _) => Whereabouts::Outside,
        };
        let is_sound = self.group(group).is_some_and(|group| group.fault().is_none());
        Answer { from: self.rank, to, hops_left: MOST_HOPS, group, whereabouts, is_sound, forming: None }
    }

    pub(super) fn take_answer(&mut self, mut answer: Answer, now: Instant) {
        if answer.to != self.rank {
            if let (Some(&(_, via)), Some(hops_left)) =
                (self.inquiries.routes.get(&answer.to), answer.hops_left.checked_sub(1))
            {
                answer.hops_left = hops_left;
                self.send(via, Message::Answer(answer));
            }
            return;
        }
        let was_asked = self.inquiries.probes.remove(&(answer.from, answer.group));
        let Some(group) = self.group(answer.group).cloned() else { return };
        let Some(rank) = group.rank_of(answer.from) else { return };
        group.note_progress(rank, answer.whereabouts.finished_calls());
        // The fault is still on its way there. See `Report::Differs`.
        if was_asked && answer.is_sound && self.groups.has_failed(group.id) {
            self.ask(&group, answer.from);
        }

        // The peer is forming a sibling with other members. That is no mismatch if this rank is in that group too, or
        // if either group holds a rank that is gone, since that group is about to fail.
        if let Some((other, members)) = answer.forming
            && group.is_forming()
            && members != group.members()
            && self.group(other).is_none()
            && !self.has_ended(other)
            && !members.iter().chain(group.members()).any(|&member| self.has_departed(member))
        {
            let sides = [(self.rank, group.members().to_vec()), (answer.from, members)];
            self.fail_groups(vec![group.id, other], Fault::MembersDiffer { sides });
        }
        if let Some(census) = self.inquiries.censuses.get_mut(&group.id) {
            census.answers.insert(rank, answer.whereabouts);
            if census.answers.len() + 1 == group.members().len() {
                self.end_census(group.id, now);
            }
        }
    }

    pub(super) fn start_census(&mut self, group: &Membership, after: Duration, awaited: Vec<usize>, now: Instant) {
        let number = group.journal().begun().saturating_sub(1);
        let is_of_a_close = group.journal().finished() > number;
        if self
            .inquiries
            .censuses
            .get(&group.id)
            .is_some_and(|census| (census.number, census.is_of_a_close) == (number, is_of_a_close))
        {
            return;
        }
        // One that is still open is about a call that has since finished.
        self.end_census(group.id, now);
        self.inquiries
            .censuses
            .insert(group.id, Census { began: now, number, is_of_a_close, after, awaited, answers: BTreeMap::new() });
        self.inquiries.census_serial += 1;
        let serial = self.inquiries.census_serial;
        self.flood_about(&[], None, Message::Census { group: group.id, asker: self.rank, serial });
        self.set_timer(now + CENSUS_PATIENCE / 2, Timer::AskDirectly(group.id));
        self.set_timer(now + CENSUS_PATIENCE, Timer::EndCensus(group.id));
    }

    pub(super) fn answer_census(&mut self, peer: usize, group: u128, asker: usize, serial: u64) {
        let is_new = self.inquiries.routes.get(&asker).is_none_or(|&(latest, _)| latest < serial);
        if is_new && asker != self.rank && asker < self.size() {
            self.inquiries.routes.insert(asker, (serial, peer));
            self.flood_about(&[], Some(peer), Message::Census { group, asker, serial });
            self.send(peer, Message::Answer(self.answer(asker, group)));
        }
    }

    /// Asks directly the ranks that a census has not heard from. The flood misses a rank whose neighbours are stopped
    /// or gone, and only a refusal tells one that has left from one that is stopped.
    pub(super) fn ask_directly(&mut self, id: u128) {
        let (Some(census), Some(group)) = (self.inquiries.censuses.get(&id), self.group(id).cloned()) else { return };
        let unheard = self.laggards(&group, census.number).filter(|rank| !census.answers.contains_key(rank));
        for rank in unheard.take(MOST_ASKED_DIRECTLY).collect::<Vec<_>>() {
            self.ask(&group, group.members()[rank]);
        }
    }

    /// The other ranks that are not known to have finished the call of this number, nor to be gone without a word.
    fn laggards(&self, group: &Membership, number: u64) -> impl Iterator<Item = usize> {
        (0..group.members().len()).filter(move |&rank| {
            rank != group.rank() && group.progress(rank) <= number && !self.links.has_vanished(group.members()[rank])
        })
    }

    /// Fails the group of a call that timed out, naming the ranks that held it up.
    pub(super) fn end_census(&mut self, id: u128, now: Instant) {
        self.cancel_timers(|timer| [Timer::AskDirectly(id), Timer::EndCensus(id)].contains(timer));
        let (Some(census), Some(group)) = (self.inquiries.censuses.remove(&id), self.group(id).cloned()) else {
            return;
        };
        let has_ended = match census.is_of_a_close {
            true => census.awaited.iter().all(|&rank| group.progress(rank) > census.number),
            false => group.journal().finished() > census.number,
        };
        if has_ended {
            return;
        }
        // A call that has failed for another reason meanwhile is no ground for taking anyone for dead.
        if group.obstacle(census.number).is_none() {
            match self.blame_network(&group, now) {
                Blame::Network => return,
                Blame::Undecided if now < census.began + LONGEST_CENSUS => {
                    self.inquiries.censuses.insert(id, census);
                    return self.set_timer(now + CENSUS_PATIENCE / 2, Timer::EndCensus(id));
                }
                Blame::Undecided | Blame::NotNetwork => {}
            }
        }
        let Census { number, after, awaited, answers, .. } = census;
        let absent = self
            .laggards(&group, number)
            .map(|rank| (rank, answers.get(&rank).copied().unwrap_or(Whereabouts::Unknown)))
            .filter(|(_, whereabouts)| !whereabouts.has_begun(number))
            .collect();
        self.fail_groups(vec![id], Fault::Timeout { by: group.rank(), number, after, absent, awaited });
    }
}
