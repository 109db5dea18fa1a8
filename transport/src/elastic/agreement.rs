//! How the members of an epoch agree on the next. Events and the time come in as arguments, and messages go out.
//!
//! Each epoch is one instance of Paxos, whose acceptors are its members and whose value is its successor. A member
//! promises only once its rank is ready to change, and the successor is made of those that promised and the newcomers
//! that they know of. The lowest rank that can be reached leads; if it takes too long, any other does.
//!
//! Nothing depends on one message. Whenever a link comes up, or the peer turns out to be behind, the request that it has
//! yet to answer is sent again. One who speaks of an earlier epoch is sent the present one, and so finds out that it
//! has missed a decision or has been replaced.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::{Duration, Instant};

use super::epoch::{Epoch, Id, Process, Shortfall, Stage};
use super::message::{Ballot, Body, Message, Promise, Refusal};
use super::proposal::{ANSWER_TIME, MAX_WAITING, Proposal, Step};

/// Each rank takes the lead this much later than the one before it, so that two seldom compete.
const STAGGER: Duration = Duration::from_millis(50);
/// At how many members a newcomer waits, lest one be stopped or die.
const CONTACTS: usize = 3;

pub(super) struct Agreement {
    /// Its `member` is for the next epoch.
    me: Process,
    needs_majority: bool,
    epoch: Epoch,
    promised: Ballot,
    accepted: Option<(Ballot, Epoch)>,
    /// By when the leader of `promised` should be done.
    leader_due: Option<Instant>,
    change: Option<Change>,
    /// Those that cannot be reached, since this change or this round of knocking began.
    gone: BTreeSet<Id>,
    /// The newcomers that wait here.
    waiting: BTreeMap<Id, Process>,
    /// If this is a newcomer, the members that it knows of.
    contacts: Vec<Process>,
    outbox: Vec<(Id, Message)>,
    outcome: Option<Outcome>,
}

/// What a rank brings to a change.
pub(super) struct Readiness {
    /// Its record for the next epoch. The `member` must be the same at each try within one epoch.
    pub me: Process,
    pub stage: Stage,
    /// See [`Quorum::left`](super::epoch::Quorum::left).
    pub left: BTreeSet<Id>,
    /// Those that have already been waited for, so that one dial without an answer is enough.
    pub doubted: BTreeSet<Id>,
    /// Until when members that live are waited for.
    pub deadline: Instant,
}

/// How a change, or a newcomer's wait, has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Next(Epoch),
    Replaced,
    Minority(Shortfall),
    Refused(Refusal),
    /// None of a newcomer's contacts can be reached.
    Unanswered,
}

struct Change {
    readiness: Readiness,
    /// Set while this rank leads.
    proposal: Option<Proposal>,
    /// Whom it last followed, and under which ballot.
    followed: Option<(Id, Ballot)>,
    /// After being outbid, it does not lead again before this.
    paused_until: Instant,
}

/// What the agent's rank asks.
impl Agreement {
    /// A member of `epoch`, or with the default epoch a newcomer.
    pub fn new(me: Process, epoch: Epoch, needs_majority: bool) -> Self {
        let (promised, accepted, leader_due, change, gone, waiting, contacts, outbox, outcome) = Default::default();
        Self {
            me,
            needs_majority,
            epoch,
            promised,
            accepted,
            leader_due,
            change,
            gone,
            waiting,
            contacts,
            outbox,
            outcome,
        }
    }

    /// Takes part in deciding the next epoch, unless there is an outcome already.
    pub fn begin(&mut self, readiness: Readiness, now: Instant) {
        self.outcome.take_if(|outcome| matches!(outcome, Outcome::Minority(_)));
        if self.outcome.is_none() {
            (self.me, self.gone) = (readiness.me.clone(), readiness.left.clone());
            self.change = Some(Change { readiness, proposal: None, followed: None, paused_until: now });
        }
    }

    /// Stops taking part. The next epoch may still be decided with this rank in it.
    pub fn cancel(&mut self) {
        self.change = None;
    }

    /// Asks to join the job of these members, unless it has been admitted. It is repeated, in case they forget.
    pub fn knock(&mut self, contacts: Vec<Process>, now: Instant) {
        if self.is_newcomer() {
            self.contacts = contacts;
            self.gone.clear();
            self.repeat_all(now);
        }
    }

    /// How many newcomers wait here.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn has_outcome(&self) -> bool {
        self.outcome.is_some()
    }

    /// Being replaced is final, and stays the outcome.
    pub fn take_outcome(&mut self) -> Option<Outcome> {
        if self.is_replaced() { self.outcome.clone() } else { self.outcome.take() }
    }
}

/// What its links ask and report.
impl Agreement {
    /// Those to whom there should be a link.
    pub fn wanted(&self) -> Vec<&Process> {
        let is_possible = |process: &&Process| process.id != self.me.id && !self.gone.contains(&process.id);
        match &self.change {
            None => self.contacts.iter().filter(is_possible).take(CONTACTS).collect(),
            Some(Change { proposal: Some(proposal), .. }) => proposal.peers(&self.epoch).filter(is_possible).collect(),
            // The doubted are dialled at once, rather than one after another as each comes to be the leader.
            Some(_) => {
                let leader = self.leader();
                let is_wanted = |process: &&Process| process.id == leader || self.is_doubted(process.id);
                self.epoch.processes.iter().filter(is_possible).filter(is_wanted).collect()
            }
        }
    }

    pub fn is_newcomer(&self) -> bool {
        self.epoch.number == 0
    }

    pub fn is_member(&self, peer: Id) -> bool {
        self.epoch.has(peer)
    }

    /// Whether one dial without an answer is enough to give up on `peer`.
    pub fn is_doubted(&self, peer: Id) -> bool {
        !self.is_member(peer) || self.change.as_ref().is_some_and(|change| change.readiness.doubted.contains(&peer))
    }

    /// There is a new link to `peer`, and what was sent on an earlier one may be lost.
    pub fn linked(&mut self, peer: Id, now: Instant) {
        self.repeat(peer, now);
    }

    /// The last link to `peer` has ended.
    pub fn unlinked(&mut self, peer: Id) {
        self.waiting.remove(&peer);
    }

    /// `peer` is dead, or has been silent for too long.
    pub fn give_up_on(&mut self, peer: Id, now: Instant) {
        self.gone.insert(peer);
        if self.is_newcomer() {
            self.repeat_all(now);
            if self.wanted().is_empty() {
                self.outcome.get_or_insert(Outcome::Unanswered);
            }
        }
    }

    /// The messages to send. Those for which there is no link may be dropped.
    pub fn take_outbox(&mut self) -> Vec<(Id, Message)> {
        mem::take(&mut self.outbox)
    }

    pub fn receive(&mut self, from: Id, Message { epoch: (number, id), ballot, body }: Message, now: Instant) {
        match body {
            Body::Knock(process) if !self.is_member(from) => self.take_knock(Process { id: from, ..*process }),
            Body::Refuse(refusal) if self.is_newcomer() => self.outcome = Some(Outcome::Refused(refusal)),
            Body::Invite if self.is_newcomer() => self.send(from, Body::Present),
            Body::Present => self.proposal().into_iter().for_each(|proposal| proposal.take_presence(from)),
            // Only a member can say that this rank is out. Anyone else may be on the other side of an old split.
            Body::Epoch(epoch)
                if epoch.number > self.epoch.number && (epoch.has(self.me.id) || self.is_member(from)) =>
            {
                self.adopt(epoch);
            }
            Body::Refuse(_) | Body::Invite | Body::Epoch(_) => {}
            _ if number < self.epoch.number => {
                self.send(from, Body::Epoch(self.epoch.clone()));
                self.repeat(from, now);
            }
            _ if self.is_replaced() => {}
            _ if number > self.epoch.number => self.send(from, Body::Status),
            body if id == self.epoch.id && self.is_member(from) => self.take_part(from, ballot, body, now),
            // It is on the other side of a split.
            body => {
                self.gone.insert(from);
                if !matches!(body, Body::Status) {
                    self.send(from, Body::Status);
                }
            }
        }
    }

    /// Does what is due, and returns when to call it again if nothing happens. Call it after every event.
    pub fn advance(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let Some(proposal) = &mut self.change.as_mut()?.proposal else {
                let due = self.time_to_lead()?;
                if now < due {
                    self.follow(now);
                    return Some(due);
                }
                self.lead(now);
                continue;
            };
            match proposal.advance(&self.epoch, &self.gone, now) {
                Step::WaitUntil(deadline) => return Some(deadline),
                Step::Retry => self.lead(now),
                Step::Propose(next) => {
                    self.accepted = Some((self.promised, next));
                    self.repeat_all(now);
                }
                Step::Decide(next) => {
                    let peers = self.wanted_ids();
                    self.adopt(next);
                    peers.into_iter().for_each(|peer| self.send(peer, Body::Epoch(self.epoch.clone())));
                }
                Step::GiveUp(shortfall) => {
                    self.wanted_ids().into_iter().for_each(|peer| self.send(peer, Body::GiveUp(shortfall)));
                    (self.change, self.outcome) = (None, Some(Outcome::Minority(shortfall)));
                }
            }
        }
    }
}

impl Agreement {
    fn take_knock(&mut self, newcomer: Process) {
        if self.is_newcomer() || self.is_replaced() {
            return;
        }
        if self.waiting.len() >= MAX_WAITING && !self.waiting.contains_key(&newcomer.id) {
            return self.send(newcomer.id, Body::Refuse(Refusal::Full));
        }
        self.waiting.insert(newcomer.id, newcomer);
    }

    /// Takes a message from another member of this epoch.
    fn take_part(&mut self, from: Id, ballot: Ballot, body: Body, now: Instant) {
        self.gone.remove(&from);
        if ballot < self.promised {
            return self.send(from, Body::Status);
        }
        if ballot > self.promised {
            (self.promised, self.leader_due) = (ballot, Some(now + ANSWER_TIME));
            let pause = self.stagger();
            if let Some(change) = self.change.as_mut().filter(|change| change.proposal.is_some()) {
                (change.proposal, change.paused_until) = (None, now + pause);
            }
        }
        match body {
            Body::Prepare(time) => {
                self.leader_due = now.checked_add(time);
                self.repeat(from, now);
            }
            Body::Accept(next) => {
                self.accepted = Some((ballot, next));
                self.send(from, Body::Accepted);
            }
            Body::Promise(promise) => self.take_promise(from, *promise, now),
            Body::Accepted => self.proposal().into_iter().for_each(|proposal| proposal.take_acceptance(from)),
            Body::GiveUp(shortfall) if self.change.is_some() => {
                (self.change, self.outcome) = (None, Some(Outcome::Minority(shortfall)));
            }
            _ => {}
        }
    }

    fn take_promise(&mut self, from: Id, promise: Promise, now: Instant) {
        let Some(Change { proposal: Some(proposal), .. }) = &mut self.change else { return };
        proposal.take_promise(&self.epoch, from, promise, now).into_iter().for_each(|peer| self.repeat(peer, now));
    }

    fn adopt(&mut self, epoch: Epoch) {
        self.outcome = Some(if epoch.has(self.me.id) { Outcome::Next(epoch.clone()) } else { Outcome::Replaced });
        self.epoch = epoch;
        (self.promised, self.accepted, self.leader_due, self.change, self.gone, self.contacts) = Default::default();
        for (id, process) in mem::take(&mut self.waiting) {
            if self.is_member(id) {
                self.send(id, Body::Epoch(self.epoch.clone()));
            } else if self.epoch.declined.contains(&id) {
                self.send(id, Body::Refuse(Refusal::Unanswered));
            } else {
                self.take_knock(process);
            }
        }
    }

    /// The leader of the highest ballot, or else the lowest rank, as far as they can be reached.
    fn leader(&self) -> Id {
        let ranks = self.epoch.processes.iter().map(|process| process.id);
        let highest = Some(self.promised.leader).filter(|&leader| self.is_member(leader));
        highest.into_iter().chain(ranks).find(|id| !self.gone.contains(id)).unwrap_or(self.me.id)
    }

    fn time_to_lead(&self) -> Option<Instant> {
        let Change { readiness, paused_until, .. } = self.change.as_ref()?;
        if self.leader() == self.me.id {
            return Some(*paused_until);
        }
        let due = self.leader_due.map_or(readiness.deadline, |due| due.max(readiness.deadline));
        Some(due.checked_add(self.stagger()).unwrap_or(due))
    }

    fn lead(&mut self, now: Instant) {
        let (Some(promise), Some(change)) = (self.promise(), &mut self.change) else { return };
        self.promised = Ballot { round: self.promised.round.saturating_add(1), leader: self.me.id };
        let mut proposal = Proposal::new(self.promised, self.needs_majority, change.readiness.deadline, now);
        proposal.take_promise(&self.epoch, self.me.id, promise, now);
        change.proposal = Some(proposal);
        self.repeat_all(now);
    }

    fn follow(&mut self, now: Instant) {
        let followed = (self.leader(), self.promised);
        if self.change.as_mut().is_some_and(|change| change.followed.replace(followed) != Some(followed)) {
            self.repeat(followed.0, now);
        }
    }

    fn promise(&self) -> Option<Promise> {
        let Readiness { stage, left, .. } = &self.change.as_ref()?.readiness;
        let (process, waiting) = (self.me.clone(), self.waiting.values().cloned().collect());
        Some(Promise { process, stage: *stage, left: left.clone(), waiting, accepted: self.accepted.clone() })
    }

    /// Sends `peer` what it has yet to answer, if anything.
    fn repeat(&mut self, peer: Id, now: Instant) {
        let request = match &self.change {
            _ if peer == self.me.id => None,
            None => self.wanted_ids().contains(&peer).then(|| Body::Knock(Box::new(self.me.clone()))),
            Some(Change { proposal: Some(proposal), .. }) => proposal.request(&self.epoch, peer, now),
            Some(_) if peer == self.leader() => self.promise().map(|promise| Body::Promise(Box::new(promise))),
            Some(_) => None,
        };
        request.into_iter().for_each(|body| self.send(peer, body));
    }

    fn repeat_all(&mut self, now: Instant) {
        self.wanted_ids().into_iter().for_each(|peer| self.repeat(peer, now));
    }

    fn send(&mut self, peer: Id, body: Body) {
        self.outbox.push((peer, Message { epoch: (self.epoch.number, self.epoch.id), ballot: self.promised, body }));
    }

    fn wanted_ids(&self) -> Vec<Id> {
        self.wanted().into_iter().map(|process| process.id).collect()
    }

    fn proposal(&mut self) -> Option<&mut Proposal> {
        self.change.as_mut()?.proposal.as_mut()
    }

    fn stagger(&self) -> Duration {
        STAGGER * (1 + self.epoch.rank_of(self.me.id).unwrap_or(0) as u32)
    }

    fn is_replaced(&self) -> bool {
        matches!(self.outcome, Some(Outcome::Replaced))
    }
}
