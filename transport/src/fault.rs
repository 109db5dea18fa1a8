//! Why a group cannot go on.

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::frame::Stamp;
use crate::net::{SHORTAGE_ADVICE, describe};

/// The cause of a group's failure, as its members tell it to each other. Ranks are numbered within the group, and may
/// be out of range in a fault that came from a peer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// A process ended without a goodbye.
    Died {
        /// The rank that it held.
        rank: usize,
    },
    /// A rank said no goodbye, and its host refuses connections to it.
    Refused {
        /// The rank.
        rank: usize,
    },
    /// A rank's host answers nobody.
    Silent {
        /// The rank on that host.
        rank: usize,
    },
    /// A rank is alive, but it or its side of the network has taken this side for dead.
    Split {
        /// The rank.
        rank: usize,
    },
    /// Two ranks lost each other, though both are alive.
    Cut {
        /// The two.
        ranks: [usize; 2],
    },
    /// A data link carries nothing, though its two ranks reach each other in the watch.
    BlackHole {
        /// The rank whose data is not acknowledged.
        from: usize,
        /// The other end.
        to: usize,
    },
    /// A link could not be made or broke, and the watch found no other cause.
    Unreachable {
        /// The rank that saw it.
        from: usize,
        /// The other end.
        to: usize,
        /// What the system said.
        reason: String,
    },
    /// A rank lacks the means to make a link, such as a descriptor.
    Exhausted {
        /// The rank.
        rank: usize,
        /// What the system said.
        reason: String,
    },
    /// A rank closed the group. This fails only the calls that it did not make.
    Left {
        /// The rank.
        rank: usize,
        /// How many calls it finished.
        calls: u64,
    },
    /// Two ranks made different calls under one number.
    Mismatch {
        /// The number.
        number: u64,
        /// Each rank, with the signature of its call.
        sides: [(usize, [u64; 2]); 2],
    },
    /// Two ranks each wait for the other in a subgroup, with different members. These ranks are numbered as in the
    /// roster, since the two groups share no other numbering.
    MembersDiffer {
        /// Each rank, with the members that it named.
        sides: [(usize, Vec<usize>); 2],
    },
    /// A call made no progress for too long.
    Timeout {
        /// The rank that gave up.
        by: usize,
        /// The call that it was in.
        number: u64,
        /// How long it waited.
        after: Duration,
        /// The ranks that have not made the call, or did not say.
        absent: Vec<(usize, Whereabouts)>,
        /// The ranks whose frames it was waiting for.
        awaited: Vec<usize>,
    },
    /// A rank's watch met a panic, and has stopped.
    WatchPanicked {
        /// The rank.
        rank: usize,
        /// The panic's message.
        text: String,
    },
    /// A failure of the layer above, such as an abort.
    Raised {
        /// Its kind, in that layer's numbering.
        code: u8,
        /// The ranks to blame.
        ranks: Vec<usize>,
        /// What happened.
        text: String,
    },
}

/// What a rank was doing when it was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Whereabouts {
    /// It did not answer: its process is stopped or starved.
    Unknown,
    /// It has not entered the group.
    Outside,
    /// It is in this call.
    Inside(Stamp),
    /// It finished this call and has begun no other.
    After(Stamp),
}

impl Fault {
    /// The fault of a `rank` whose `attempt`, such as "accepting", met `error`.
    pub fn exhausted(rank: usize, attempt: &str, error: &io::Error) -> Self {
        let advice = if error.raw_os_error() == Some(libc::EMFILE) { SHORTAGE_ADVICE } else { "" };
        Self::Exhausted { rank, reason: format!("{attempt} failed ({}){advice}", describe(error)) }
    }

    /// The fault of two ranks that lost each other.
    pub fn cut(one: usize, other: usize) -> Self {
        Self::Cut { ranks: [one.min(other), one.max(other)] }
    }

    /// Whether it is that a link between live ranks could not be made or kept.
    pub(crate) fn is_of_a_link(&self) -> bool {
        matches!(self, Self::Exhausted { .. } | Self::Unreachable { .. } | Self::Cut { .. } | Self::BlackHole { .. })
    }

    /// The number of the first call that this fault fails. Earlier calls may still finish on slower ranks.
    pub fn first_failed_call(&self) -> u64 {
        match *self {
            Self::Left { calls, .. } => calls,
            Self::Mismatch { number, .. } | Self::Timeout { number, .. } => number,
            _ => 0,
        }
    }
}

impl Whereabouts {
    /// Whether the rank has begun the call of this number.
    pub(crate) fn has_begun(self, number: u64) -> bool {
        matches!(self, Self::Inside(stamp) | Self::After(stamp) if stamp.number >= number)
    }

    /// How many calls the rank is known to have finished.
    pub(crate) fn finished_calls(self) -> u64 {
        match self {
            Self::Unknown | Self::Outside => 0,
            Self::Inside(stamp) => stamp.number,
            Self::After(stamp) => stamp.number.saturating_add(1),
        }
    }
}
