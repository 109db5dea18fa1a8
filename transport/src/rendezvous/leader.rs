//! Rank 0's part: open a round, gather the claims, publish the verdict.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use super::attempt::{Attempt, POLL_INTERVAL, random};
use super::error::JoinError;
use super::options::MAX_RANKS;
use super::record_store::{Entry, Key, RecordStore, tampered};
use super::records::{Candidate, Claim, Departure, Failure, Objection, Opening, Participant, Table, Verdict};
use crate::roster::{HostKey, Member};

/// How long a round that is bound to fail stays open, so that ranks still on their way can be told why.
const GRACE: Duration = Duration::from_secs(2);

/// Runs a round. While it is idle it calls `find_rival`, which may know of a rank 0 that leads in another store.
pub(super) fn lead(
    attempt: &Attempt,
    records: &RecordStore,
    member: Member,
    find_rival: &mut dyn FnMut() -> Option<Participant>,
) -> Result<Table, JoinError> {
    let leader = &attempt.participant;
    let candidate = Some(attempt.candidate(leader, member));
    open_round(attempt, records)?;
    let round = Round { attempt, records, claims: vec![Claim { participant: leader.clone(), candidate }] };
    let verdict = round.decide(find_rival).inspect_err(|_| {
        let _ = records.offer(Key::Verdict(leader), &Verdict::Failed(Failure::Abandoned(leader.clone())));
    })?;
    let standing = match records.offer(Key::Verdict(leader), &verdict)? {
        Entry::Absent => verdict,
        Entry::Record(earlier) => earlier,
        Entry::Junk => return Err(tampered("the verdict")),
    };
    match standing {
        Verdict::Formed(table) => Ok(table),
        Verdict::Failed(failure) => Err(failure.into()),
        Verdict::Superseded(_) if attempt.is_cancelled() => Err(JoinError::Cancelled),
        // A second rank 0 took this round for that of a crashed run. Only this rank knows that there are two.
        Verdict::Superseded(successor) => Err(object_to_rival(attempt, records, &successor)?.into()),
    }
}

/// Objects, in the round that `rival` leads, that there is a second rank 0.
pub(super) fn object_to_rival(
    attempt: &Attempt,
    records: &RecordStore,
    rival: &Participant,
) -> Result<Failure, JoinError> {
    let failure = Failure::Duplicate([attempt.participant.clone(), rival.clone()]);
    records.offer(Key::Objection(rival), &Objection { failure: failure.clone(), size: attempt.terms.size })?;
    Ok(failure)
}

/// Takes the first free round number, and ends the rounds before it, which sends their waiting ranks on to this one.
fn open_round(attempt: &Attempt, records: &RecordStore) -> Result<(), JoinError> {
    let opening = Opening { leader: attempt.participant.clone(), terms: attempt.terms.clone() };
    let mut round = records.recent_round()?;
    loop {
        match records.offer(Key::Opening(round), &opening)? {
            Entry::Absent => return records.set(Key::RecentRound, &round),
            Entry::Record(earlier) => {
                records.offer(Key::Verdict(&earlier.leader), &Verdict::Superseded(attempt.participant.clone()))?;
            }
            Entry::Junk if attempt.is_over() => return Err(tampered("every round")),
            Entry::Junk => {}
        }
        round = round.wrapping_add(1);
    }
}

struct Round<'a> {
    attempt: &'a Attempt,
    records: &'a RecordStore<'a>,
    /// Those of ranks 0, 1, 2 and so on, up to the first that has not come.
    claims: Vec<Claim>,
}

impl Round<'_> {
    fn decide(mut self, find_rival: &mut dyn FnMut() -> Option<Participant>) -> Result<Verdict, JoinError> {
        let (attempt, records, leader) = (self.attempt, self.records, &self.attempt.participant);
        let mut expected = attempt.terms.size;
        // After an objection: its reason, and until when the round stays open for ranks that have yet to come.
        let mut pending_failure: Option<(Failure, Instant)> = None;
        loop {
            self.gather(expected)?;
            // A rank objects to the terms before it claims, so looking in this order misses no such objection.
            if pending_failure.is_none()
                && let Some(Objection { failure, size }) = self.objection(find_rival)?
            {
                expected = expected.max(size.min(MAX_RANKS));
                pending_failure = Some((failure, Instant::now() + GRACE));
            }
            if let Entry::Record(verdict) = records.peek(Key::Verdict(leader))? {
                return Ok(verdict);
            }
            let departure = records.peek(Key::Departure(leader))?.record();
            let departure = departure.or_else(|| attempt.is_over().then(|| attempt.departure()));
            let complete = self.claims.len() == expected;
            return match (&pending_failure, departure) {
                (Some((failure, end)), departure) if complete || departure.is_some() || *end <= Instant::now() => {
                    Ok(Verdict::Failed(failure.clone()))
                }
                (None, Some(departure)) => self.explain(departure).map(Verdict::Failed),
                (None, None) if complete => self.table().map(Verdict::Formed),
                _ => continue,
            };
        }
    }

    /// Collects claims in rank order, for about one [`POLL_INTERVAL`].
    fn gather(&mut self, expected: usize) -> Result<(), JoinError> {
        let start = Instant::now();
        while self.claims.len() < expected && start.elapsed() < POLL_INTERVAL {
            let rank = self.claims.len();
            match self.records.get(Key::Claim(&self.attempt.participant, rank), self.attempt.next_wait())? {
                Entry::Record(claim) => self.claims.push(claim),
                Entry::Junk => return Err(tampered(&format!("the claim of rank {rank}"))),
                Entry::Absent => break,
            }
        }
        Ok(())
    }

    fn objection(&self, find_rival: &mut dyn FnMut() -> Option<Participant>) -> Result<Option<Objection>, JoinError> {
        let (leader, size) = (&self.attempt.participant, self.attempt.terms.size);
        let filed = self.records.peek(Key::Objection(leader))?.record();
        if filed.is_some() || self.claims.len() == size {
            return Ok(filed);
        }
        Ok(find_rival().map(|rival| Objection { failure: Failure::Duplicate([leader.clone(), rival]), size }))
    }

    /// A rank whose time ran out is not at fault while others are missing.
    fn explain(&self, departure: Departure) -> Result<Failure, JoinError> {
        let Some(waited) = departure.timed_out_after else { return Ok(Failure::Abandoned(departure.participant)) };
        let mut ranks = Vec::new();
        for rank in self.claims.len()..self.attempt.terms.size {
            if self.records.peek::<Claim>(Key::Claim(&self.attempt.participant, rank))?.is_absent() {
                ranks.push(rank);
            }
        }
        Ok(if ranks.is_empty() {
            Failure::Abandoned(departure.participant)
        } else {
            Failure::Missing { ranks, waited }
        })
    }

    fn table(self) -> Result<Table, JoinError> {
        let nonces = self.claims.iter().map(|claim| claim.participant.nonce).collect();
        let candidates = self.claims.into_iter().map(|claim| claim.candidate).collect::<Option<_>>();
        Ok(Table {
            job: u128::from_le_bytes(random()?),
            secret: if self.records.has_token() { None } else { Some(random()?) },
            nonces,
            members: separate_hosts(candidates.ok_or_else(|| tampered("an objection"))?),
        })
    }
}

/// The members' records, with new keys for those whose systems describe themselves alike but are not one host. Virtual
/// machines that were restored from one snapshot do that.
fn separate_hosts(candidates: Vec<Candidate>) -> Vec<Member> {
    let (mut first_representatives, mut cloned_machines) = (HashMap::new(), HashSet::new());
    for Candidate { member, representative } in &candidates {
        if representative.is_some_and(|own| *first_representatives.entry(member.host_key).or_insert(own) != own) {
            cloned_machines.insert(member.machine_key);
        }
    }
    let separate = |Candidate { mut member, representative }| {
        if cloned_machines.contains(&member.machine_key) {
            member.host_key = HostKey::named(&format!("{:?} {representative:?}", member.host_key));
            member.machine_key = member.host_key;
        }
        member
    };
    candidates.into_iter().map(separate).collect()
}
