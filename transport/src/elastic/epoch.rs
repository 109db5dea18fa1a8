//! Who is in a job for a while, and how many of them it takes to decide who is next.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::roster::Member;

/// A process's identity. It is random, and one that joins anew takes another.
pub(super) type Id = u128;

/// One member of an epoch, or one who asks to be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Process {
    pub id: Id,
    /// Where its agent listens.
    pub agent: Member,
    /// Its record in the epoch's roster.
    pub member: Member,
    /// Whether it has been in a group that formed. Until then it does not count, so its death costs the job nothing.
    pub votes: bool,
    /// Whether it may still lack the program's state.
    pub is_new: bool,
}

/// The members between two changes. The default is what a newcomer has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Epoch {
    /// From 1.
    pub number: u64,
    /// The job's identity in the roster. Without the majority rule, two epochs can have one number.
    pub id: u128,
    /// In rank order, which is that of joining.
    pub processes: Vec<Process>,
    /// The newcomers that were invited to it and did not answer.
    pub declined: Vec<Id>,
}

/// How far a rank got in forming an epoch's group, which decides whether the epoch's newcomers count.
///
/// A barrier lies between each stage and the next, so the first and the last are never both reached in one epoch. The
/// stage between needs both kinds of majority. Any two quorums of an epoch therefore overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// The newcomers do not count.
    Agreed,
    /// It passed the first barrier.
    Linked,
    /// It passed the second, or there are no newcomers. All count.
    Formed,
}

/// Who may decide an epoch's successor.
pub(super) struct Quorum<'a> {
    pub needs_majority: bool,
    pub stage: Stage,
    /// Those that left on purpose. None of them has voted in this epoch or ever will, so it is safe not to count them
    /// even if other ranks still do.
    pub left: &'a BTreeSet<Id>,
}

/// That too few members are present.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Shortfall {
    pub present: usize,
    pub of: usize,
}

impl Epoch {
    pub fn rank_of(&self, id: Id) -> Option<usize> {
        self.processes.iter().position(|process| process.id == id)
    }

    pub fn has(&self, id: Id) -> bool {
        self.rank_of(id).is_some()
    }
}

impl Quorum<'_> {
    pub fn check(&self, epoch: &Epoch, is_present: impl Fn(Id) -> bool) -> Result<(), Shortfall> {
        let check = |counts_newcomers: bool| {
            let counts = |process: &&Process| (process.votes || counts_newcomers) && !self.left.contains(&process.id);
            let counted = epoch.processes.iter().filter(counts);
            let (present, of) = (counted.clone().filter(|process| is_present(process.id)).count(), counted.count());
            let least = if self.needs_majority { of / 2 + 1 } else { 1 };
            if present >= least { Ok(()) } else { Err(Shortfall { present, of }) }
        };
        match self.stage {
            Stage::Agreed => check(false),
            Stage::Linked => check(false).and(check(true)),
            Stage::Formed => check(true),
        }
    }
}
