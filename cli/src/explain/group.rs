//! Compares the records of one group's ranks. All ranks here are numbered as in the job's first group.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::records::{Collective, Failure, Message, Record, State};

pub type Ranks = BTreeSet<usize>;

/// One group, as its records show it.
pub struct Group<'a> {
    /// The record that was made first.
    pub earliest: &'a Record,
    /// Each rank's latest.
    pub records: BTreeMap<usize, &'a Record>,
}

/// The first call on which ranks disagree.
pub struct Difference<'a> {
    pub number: u64,
    /// What was called and by whom, the largest side first.
    pub sides: Vec<(&'a str, Ranks)>,
}

/// A call in which one rank was held up.
pub struct Wait<'a> {
    pub record: &'a Record,
    pub call: Call<'a>,
    /// Those who held it up. A receive from any rank has none.
    pub held_by: Ranks,
}

#[derive(Clone, Copy)]
pub enum Call<'a> {
    Collective(&'a Collective),
    Message(&'a Message),
}

impl<'a> Group<'a> {
    /// Sorts `records` into their groups, in the order in which those were first recorded.
    pub fn all_in(records: &[&'a Record]) -> Vec<Self> {
        let mut records = records.to_vec();
        records.sort_by(|one, other| one.unix_seconds.total_cmp(&other.unix_seconds));
        let (mut groups, mut places) = (Vec::new(), BTreeMap::new());
        for record in records {
            let place = *places.entry((&record.group.id, &record.group.world_ranks)).or_insert(groups.len());
            if place == groups.len() {
                groups.push(Self { earliest: record, records: BTreeMap::new() });
            }
            groups[place].records.insert(record.world_rank(), record);
        }
        groups
    }

    pub fn members(&self) -> &'a [usize] {
        &self.earliest.group.world_ranks
    }

    /// The members that have no record.
    pub fn missing(&self) -> Ranks {
        self.members().iter().copied().filter(|rank| !self.records.contains_key(rank)).collect()
    }

    /// The error that was recorded first.
    pub fn failure(&self) -> Option<&'a Failure> {
        let failed = self.records.values().filter(|record| record.error.is_some());
        failed.min_by(|one, other| one.unix_seconds.total_cmp(&other.unix_seconds))?.error.as_ref()
    }

    pub fn difference(&self) -> Option<Difference<'a>> {
        let mut calls = BTreeMap::<u64, BTreeMap<&str, Ranks>>::new();
        for (&rank, record) in &self.records {
            for Collective { number, call, .. } in &record.collectives {
                calls.entry(*number).or_default().entry(call).or_default().insert(rank);
            }
        }
        let (number, sides) = calls.into_iter().find(|(_, sides)| sides.len() > 1)?;
        let mut sides = Vec::from_iter(sides);
        sides.sort_by_key(|(_, ranks)| (Reverse(ranks.len()), ranks.first().copied()));
        Some(Difference { number, sides })
    }

    pub fn waits(&self) -> Vec<Wait<'a>> {
        let (mut waits, mut absent) = (Vec::new(), BTreeMap::new());
        for &record in self.records.values() {
            if let Some(call) = record.unfinished() {
                // In a ring or a tree a rank waits for its neighbours, which may only be waiting in turn.
                let absent = absent.entry(call.number).or_insert_with(|| self.absent_from(call.number));
                let held_by = if absent.is_empty() { self.in_world(&record.waiting_for) } else { absent.clone() };
                waits.push(Wait { record, call: Call::Collective(call), held_by });
            }
            // A message that was started, and for which nobody has waited yet, holds nothing up.
            let is_awaited = |message: &&Message| message.state != State::Done && message.waited_seconds > 0.0;
            for message in record.messages.iter().filter(is_awaited) {
                let held_by = self.in_world(message.peer.as_slice());
                waits.push(Wait { record, call: Call::Message(message), held_by });
            }
        }
        waits
    }

    pub fn in_world(&self, ranks: &[usize]) -> Ranks {
        ranks.iter().map(|&rank| self.members()[rank]).collect()
    }

    /// The ranks that had not begun a call. A missing record alone proves nothing, since its file may only have been
    /// left behind, so such a rank counts only if the error names it.
    fn absent_from(&self, number: u64) -> Ranks {
        let behind = self.records.iter().filter(|(_, record)| !record.has_begun(number)).map(|(&rank, _)| rank);
        let blamed = self.failure().map(|failure| self.in_world(&failure.ranks)).unwrap_or_default();
        blamed.into_iter().filter(|rank| !self.records.contains_key(rank)).chain(behind).collect()
    }
}

impl Wait<'_> {
    pub fn seconds(&self) -> f64 {
        match self.call {
            Call::Collective(call) => call.waited_seconds,
            Call::Message(message) => message.waited_seconds,
        }
    }
}
