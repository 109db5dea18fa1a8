//! The groups that this rank is in, and what it remembers of those that ended.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::fault::Fault;
use crate::frame::Stamp;
use crate::membership::Membership;
use crate::watch::origins::Origins;

/// How many ended groups are remembered for members that come late, beyond those that this rank is in.
const KEPT_RECORDS: usize = 4096;

#[derive(Default)]
pub struct Groups {
    pub entered: BTreeMap<u128, Arc<Membership>>,
    pub records: BTreeMap<u128, Record>,
    /// The keys of `records`, in the order in which they are forgotten.
    oldest_first: VecDeque<u128>,
    /// The groups that this rank closed last, each with the members that were still in it, if those were few.
    pub closed_here: VecDeque<(u128, Vec<usize>)>,
    pub has_closed_a_failed_group: bool,
    pub origins: Origins,
}

/// What has been flooded about a group, whether or not this rank is in it.
#[derive(Default)]
pub struct Record {
    pub fault: Option<Fault>,
    /// The last call of each rank that closed it.
    pub closed: BTreeMap<usize, Option<Stamp>>,
    /// The first of those with the fewest calls. The others may have left only because of it.
    pub first_leaver: Option<usize>,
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

    /// The ranks that may still be in a group that this rank has closed, for each group in which few are left.
    pub fn remaining_members(&self) -> impl Iterator<Item = usize> {
        self.closed_here.iter().flat_map(move |(id, members)| {
            members.iter().copied().filter(move |&member| self.last_call(*id, member).is_none())
        })
    }

    /// The record of `group`. Making a new one may forget the oldest of a group that this rank is not in.
    pub fn record(&mut self, group: u128) -> &mut Record {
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
