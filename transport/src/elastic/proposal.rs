//! The leader's part in one ballot: gather promises, choose the next epoch, and have it accepted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use super::epoch::{Epoch, Id, Process, Quorum, Shortfall, Stage};
use super::message::{Ballot, Body, Promise};
use crate::rendezvous::MAX_RANKS;

/// How long an agent has for an answer that does not depend on its rank's program.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(2);
/// How many newcomers may wait.
pub(super) const MAX_WAITING: usize = 256;

pub(super) struct Proposal {
    ballot: Ballot,
    needs_majority: bool,
    /// Until when members are waited for, and until when those that never got a group to work in.
    deadline: Instant,
    short_deadline: Instant,
    promises: BTreeMap<Id, Promise>,
    /// What the promises say together.
    stage: Stage,
    left: BTreeSet<Id>,
    invited: BTreeMap<Id, Invitation>,
    vote: Option<Vote>,
}

struct Invitation {
    process: Process,
    /// `None` once it has answered.
    deadline: Option<Instant>,
}

struct Vote {
    next: Epoch,
    accepted: BTreeSet<Id>,
    deadline: Instant,
}

/// What the leader is to do next.
pub(super) enum Step {
    WaitUntil(Instant),
    /// Accept this, and send the new requests.
    Propose(Epoch),
    Decide(Epoch),
    /// Try a higher ballot, since too many have gone in the middle of this one.
    Retry,
    GiveUp(Shortfall),
}

impl Proposal {
    pub fn new(ballot: Ballot, needs_majority: bool, deadline: Instant, now: Instant) -> Self {
        let (promises, left, invited) = Default::default();
        let (short_deadline, stage) = (now + ANSWER_TIME, Stage::Linked);
        let deadline = deadline.max(short_deadline);
        Self { ballot, needs_majority, deadline, short_deadline, promises, stage, left, invited, vote: None }
    }

    /// The processes that take part, or may yet.
    pub fn peers<'a>(&'a self, epoch: &'a Epoch) -> impl Iterator<Item = &'a Process> {
        let members = epoch.processes.iter().filter(|process| !self.left.contains(&process.id));
        members.chain(self.invited.values().map(|invitation| &invitation.process))
    }

    /// What `peer` has yet to answer.
    pub fn request(&self, epoch: &Epoch, peer: Id, now: Instant) -> Option<Body> {
        match (&self.vote, self.promises.contains_key(&peer)) {
            (Some(vote), true) if !vote.accepted.contains(&peer) => Some(Body::Accept(vote.next.clone())),
            (None, false) if epoch.has(peer) => {
                Some(Body::Prepare(self.deadline.saturating_duration_since(now) + 2 * ANSWER_TIME))
            }
            (None, false) => self.invited.get(&peer)?.deadline.map(|_| Body::Invite),
            _ => None,
        }
    }

    /// Returns the newcomers that are to be invited.
    pub fn take_promise(&mut self, epoch: &Epoch, from: Id, mut promise: Promise, now: Instant) -> Vec<Id> {
        let mut invited = Vec::new();
        if self.vote.is_some() {
            return invited;
        }
        let room = MAX_WAITING.min(MAX_RANKS.saturating_sub(epoch.processes.len()));
        for process in promise.waiting.drain(..) {
            if self.invited.len() < room && !self.invited.contains_key(&process.id) && !epoch.has(process.id) {
                invited.push(process.id);
                self.invited.insert(process.id, Invitation { process, deadline: Some(now + ANSWER_TIME) });
            }
        }
        // One rank at either end rules out the other end for all.
        if promise.stage != Stage::Linked {
            self.stage = promise.stage;
        }
        self.left.append(&mut promise.left);
        self.promises.insert(from, promise);
        invited
    }

    pub fn take_presence(&mut self, from: Id) {
        self.invited.entry(from).and_modify(|invitation| invitation.deadline = None);
    }

    pub fn take_acceptance(&mut self, from: Id) {
        self.vote.iter_mut().for_each(|vote| _ = vote.accepted.insert(from));
    }

    pub fn advance(&mut self, epoch: &Epoch, gone: &BTreeSet<Id>, now: Instant) -> Step {
        if let Some(deadline) = self.awaited(epoch, gone).filter(|&deadline| now < deadline).min() {
            return Step::WaitUntil(deadline);
        }
        let quorum = Quorum { needs_majority: self.needs_majority, stage: self.stage, left: &self.left };
        if let Some(Vote { next, accepted, .. }) = &self.vote {
            return quorum
                .check(epoch, |id| accepted.contains(&id))
                .map_or(Step::Retry, |()| Step::Decide(next.clone()));
        }
        if let Err(shortfall) = quorum.check(epoch, |id| self.promises.contains_key(&id) && !gone.contains(&id)) {
            return Step::GiveUp(shortfall);
        }
        // What any member has accepted may have been decided, by a leader that could not say so.
        let accepted = self.promises.values().filter_map(|promise| promise.accepted.as_ref());
        let earlier = accepted.max_by_key(|(ballot, _)| ballot);
        let next = earlier.map_or_else(|| self.successor(epoch, gone), |(_, next)| next.clone());
        self.vote =
            Some(Vote { next: next.clone(), accepted: [self.ballot.leader].into(), deadline: now + ANSWER_TIME });
        Step::Propose(next)
    }

    /// The deadline of each answer that is missing. All who promised are waited for, and not just a quorum, so that
    /// even without the majority rule two leaders that share a live member do not both decide.
    fn awaited<'a>(&'a self, epoch: &'a Epoch, gone: &'a BTreeSet<Id>) -> impl Iterator<Item = Instant> {
        self.peers(epoch).filter(|process| !gone.contains(&process.id)).filter_map(|Process { id, votes, .. }| {
            match (&self.vote, self.promises.contains_key(id), self.invited.get(id)) {
                (Some(vote), has_promised, _) => (has_promised && !vote.accepted.contains(id)).then_some(vote.deadline),
                (None, true, _) => None,
                (None, false, Some(invitation)) => invitation.deadline,
                (None, false, None) if *votes || self.stage == Stage::Formed => Some(self.deadline),
                (None, false, None) => Some(self.short_deadline),
            }
        })
    }

    fn successor(&self, epoch: &Epoch, gone: &BTreeSet<Id>) -> Epoch {
        let present = epoch.processes.iter().filter(|process| !gone.contains(&process.id));
        let members = present.filter_map(|&Process { id, votes, .. }| {
            Some(Process { id, votes: votes || self.stage == Stage::Formed, ..self.promises.get(&id)?.process.clone() })
        });
        let (admitted, declined): (Vec<_>, Vec<_>) =
            self.invited.iter().partition(|(id, invitation)| invitation.deadline.is_none() && !gone.contains(id));
        let newcomers = admitted.iter().map(|(_, invitation)| Process { votes: false, ..invitation.process.clone() });
        let hash = [epoch.id, self.ballot.leader, self.ballot.round.into()].map(u128::to_le_bytes);
        Epoch {
            number: epoch.number.saturating_add(1),
            id: bytemuck::pod_read_unaligned(&Sha256::digest(hash.as_flattened())[..16]),
            processes: members.chain(newcomers).collect(),
            declined: declined.into_iter().map(|(&id, _)| id).collect(),
        }
    }
}
