//! Traces a job's first failure to its cause, through all its groups.

use std::collections::BTreeMap;

use super::group::{Difference, Group, Ranks, Wait};
use super::records::Failure;

pub enum Cause<'a> {
    /// The ranks of a group made different calls.
    Difference(&'a Group<'a>, Difference<'a>),
    /// The error of a group, where the records can add nothing to it: a death or an abort, for example.
    Failure(&'a Group<'a>, &'a Failure),
    /// Others waited for these ranks, and no record shows that they were waiting themselves.
    Late(Ranks),
    /// These ranks waited for each other.
    Circle(Ranks),
    /// No group had failed, and no rank was waiting for another.
    Nothing,
}

impl<'a> Cause<'a> {
    /// `groups` are those of one job, oldest first.
    pub fn find(groups: &'a [Group<'a>]) -> Self {
        let failed = groups.iter().find_map(|group| Some((group, group.failure()?)));
        // Records of a job that hangs, rather than fails, may show the trouble in any group.
        let origins = failed.map_or(groups, |(group, _)| std::slice::from_ref(group));
        if let Some(cause) = origins.iter().find_map(|group| Some(Self::Difference(group, group.difference()?))) {
            return cause;
        }
        let is_stall = failed.is_none_or(|(_, failure)| failure.kind == "Timeout");
        if is_stall {
            let awaited = origins.iter().flat_map(Group::waits).flat_map(|wait| wait.held_by).collect();
            if let Some(cause) = Self::follow(awaited, &holders(groups)) {
                return cause;
            }
        }
        failed.map_or(Self::Nothing, |(group, failure)| Self::Failure(group, failure))
    }

    /// Goes from the `awaited` ranks to those for whom they were waiting, and so on.
    fn follow(mut awaited: Ranks, holders: &BTreeMap<usize, Ranks>) -> Option<Self> {
        let mut unvisited = Vec::from_iter(awaited.clone());
        while let Some(rank) = unvisited.pop() {
            unvisited.extend(holders.get(&rank).into_iter().flatten().filter(|&&holder| awaited.insert(holder)));
        }
        let late: Ranks = awaited.iter().copied().filter(|rank| !holders.contains_key(rank)).collect();
        if !late.is_empty() {
            return Some(Self::Late(late));
        }
        // Ranks that merely queue behind a circle are dropped, starting with those for whom nobody waits.
        loop {
            let next: Ranks = awaited.iter().flat_map(|rank| &holders[rank]).copied().collect();
            if next == awaited {
                return (!next.is_empty()).then_some(Self::Circle(next));
            }
            awaited = next;
        }
    }
}

/// For each rank that was waiting when it first made a record, those who held it up.
///
/// A late rank often goes on to a call in another group and waits there for ranks that have given up. That is an
/// effect and no cause. Only times of one process are compared, so the hosts' clocks need not agree.
fn holders(groups: &[Group]) -> BTreeMap<usize, Ranks> {
    let mut first_recorded = BTreeMap::new();
    for (&rank, record) in groups.iter().flat_map(|group| &group.records) {
        if record.error.is_some() {
            let time = first_recorded.entry(rank).or_insert(f64::MAX);
            *time = record.unix_seconds.min(*time);
        }
    }
    let is_early = |wait: &Wait| {
        let began = wait.record.unix_seconds - wait.seconds();
        first_recorded.get(&wait.record.world_rank()).is_none_or(|&time| began <= time)
    };
    let mut holders = BTreeMap::<_, Ranks>::new();
    for wait in groups.iter().flat_map(Group::waits).filter(|wait| !wait.held_by.is_empty() && is_early(wait)) {
        holders.entry(wait.record.world_rank()).or_default().extend(wait.held_by);
    }
    holders
}
