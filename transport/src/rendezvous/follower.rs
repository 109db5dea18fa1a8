//! The part of every rank but 0: find the open round, claim a place, wait for the verdict.

use std::time::Duration;

use serde::de::DeserializeOwned;

use super::attempt::Attempt;
use super::error::JoinError;
use super::record_store::{Entry, Key, RecordStore, tampered};
use super::records::{Claim, Departure, Failure, Objection, Opening, Participant, Table, Verdict};
use crate::roster::Member;

/// Goes from round to round until one gives a verdict that is meant for this call.
pub(super) fn follow(attempt: &Attempt, records: &RecordStore, member: &Member) -> Result<Table, JoinError> {
    let mut follower = Follower { attempt, records, member, last_outcome: None };
    let mut round = records.recent_round()?;
    loop {
        if let Entry::Record(opening) = follower.wait(Key::Opening(round))?
            && let Some(table) = follower.take_part(&opening)?
        {
            return Ok(table);
        }
        if attempt.is_over() {
            return Err(follower.rank_0_is_missing());
        }
        round = round.wrapping_add(1);
    }
}

struct Follower<'a> {
    attempt: &'a Attempt,
    records: &'a RecordStore<'a>,
    member: &'a Member,
    /// What became of the latest round that was over when we came. If no other follows, we may just have been late.
    last_outcome: Option<String>,
}

impl Follower<'_> {
    /// Returns `None` if the round turns out to be over, or to have no leader any more.
    fn take_part(&mut self, opening: &Opening) -> Result<Option<Table>, JoinError> {
        let leader = &opening.leader;
        match self.records.peek(Key::Verdict(leader))? {
            Entry::Absent if self.records.peek::<Departure>(Key::Departure(leader))?.is_absent() => {}
            // We have been here before, and lost the connection.
            Entry::Record(Verdict::Formed(table)) if self.is_in(&table) => return Ok(Some(table)),
            entry => {
                self.last_outcome = entry.record().and_then(|verdict| self.describe(verdict));
                return Ok(None);
            }
        }
        // There was no verdict a moment ago, so whichever comes now was written by a living rank 0.
        self.last_outcome = None;
        let own_objection = self.claim(opening)?;
        let mut verdict = self.wait(Key::Verdict(leader))?;
        if verdict.is_absent() {
            verdict = self.depart(leader)?;
        }
        match verdict {
            Entry::Record(Verdict::Formed(table)) if self.is_in(&table) => Ok(Some(table)),
            Entry::Record(Verdict::Failed(failure)) => Err(failure.into()),
            Entry::Record(Verdict::Superseded(_)) | Entry::Absent => Ok(None),
            // The group formed without us before rank 0 saw the objection.
            Entry::Record(Verdict::Formed(_)) | Entry::Junk => {
                Err(own_objection.map_or_else(|| tampered("the verdict"), JoinError::from))
            }
        }
    }

    /// Claims our rank, and objects if something is wrong. The objection is not yet an error, because the round
    /// may be what a crash left behind.
    fn claim(&self, opening: &Opening) -> Result<Option<Failure>, JoinError> {
        let (participant, leader) = (&self.attempt.participant, &opening.leader);
        if participant.rank == 0 {
            return self.object(leader, Failure::Duplicate([leader.clone(), participant.clone()])).map(Some);
        }
        let disagreement = opening.disagreement(participant, &self.attempt.terms);
        let objection = disagreement.map(|failure| self.object(leader, failure)).transpose()?;
        let candidate = objection.is_none().then(|| self.attempt.candidate(leader, self.member.clone()));
        let claim = Claim { participant: participant.clone(), candidate };
        match self.records.offer(Key::Claim(leader, participant.rank), &claim)? {
            Entry::Record(holder) if objection.is_none() => {
                self.object(leader, Failure::Duplicate([holder.participant, claim.participant])).map(Some)
            }
            _ => Ok(objection),
        }
    }

    fn object(&self, leader: &Participant, failure: Failure) -> Result<Failure, JoinError> {
        let objection = Objection { failure, size: self.attempt.terms.size };
        self.records.offer(Key::Objection(leader), &objection)?;
        Ok(objection.failure)
    }

    /// Gives up, which makes rank 0, if it lives, end the round and say who is missing.
    fn depart(&self, leader: &Participant) -> Result<Entry<Verdict>, JoinError> {
        let departure = self.attempt.departure();
        self.records.offer(Key::Departure(leader), &departure)?;
        let patience =
            if departure.timed_out_after.is_some() { self.attempt.verdict_patience() } else { Duration::ZERO };
        self.records.get(Key::Verdict(leader), patience)
    }

    fn wait<T: DeserializeOwned>(&self, key: Key) -> Result<Entry<T>, JoinError> {
        loop {
            let entry = self.records.get(key, self.attempt.next_wait())?;
            if !entry.is_absent() || self.attempt.is_over() {
                return Ok(entry);
            }
        }
    }

    fn is_in(&self, table: &Table) -> bool {
        let (participant, size) = (&self.attempt.participant, self.attempt.terms.size);
        table.nonces.get(participant.rank) == Some(&participant.nonce) && table.members.len() == size
    }

    fn describe(&self, verdict: Verdict) -> Option<String> {
        match verdict {
            Verdict::Formed(table) => {
                let (rank, size) = (self.attempt.participant.rank, table.members.len());
                let holder = table.members.get(rank);
                let holder =
                    holder.map(|holder| format!(", with ({}, pid {}) as rank {rank}", holder.host_name, holder.pid));
                Some(format!("a group of {size} had already formed here{}", holder.unwrap_or_default()))
            }
            Verdict::Failed(failure) => Some(format!("the last attempt here had failed: {}", JoinError::from(failure))),
            Verdict::Superseded(_) => None,
        }
    }

    fn rank_0_is_missing(self) -> JoinError {
        JoinError::Missing { ranks: vec![0], waited: self.attempt.patience, hint: self.last_outcome }
    }
}
