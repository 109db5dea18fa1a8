//! What agents tell each other.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::epoch::{Epoch, Id, Process, Shortfall, Stage};

/// Orders the tries at deciding an epoch's successor. The default is below all, and is nobody's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Ballot {
    pub round: u64,
    pub leader: Id,
}

/// Any message may be lost, repeated or overtaken.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Message {
    /// The number and the identity of the sender's epoch.
    pub epoch: (u64, u128),
    /// The highest ballot that it has heard of in that epoch. It accepts nothing under a lower one.
    pub ballot: Ballot,
    pub body: Body,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Body {
    /// Nothing but the epoch and the ballot.
    Status,
    /// The sender's epoch, for one who is behind.
    Epoch(Epoch),

    /// From a leader, which will be done within this time.
    Prepare(Duration),
    Promise(Box<Promise>),
    Accept(Epoch),
    Accepted,
    /// From a leader that has no quorum.
    GiveUp(Shortfall),

    /// From a newcomer, to a few members.
    Knock(Box<Process>),
    Refuse(Refusal),
    /// From a leader, to see that a newcomer is still there.
    Invite,
    Present,
}

/// What a member tells the leader once its rank is ready to change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Promise {
    /// Its record for the next epoch.
    pub process: Process,
    pub stage: Stage,
    pub left: BTreeSet<Id>,
    pub waiting: Vec<Process>,
    pub accepted: Option<(Ballot, Epoch)>,
}

/// Why a newcomer may not wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Refusal {
    Full,
    Unanswered,
}
