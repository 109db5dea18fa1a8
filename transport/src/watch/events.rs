//! What goes into the watch and what comes out, besides messages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::message::Message;
use crate::fault::Fault;
use crate::membership::Membership;

/// A link that is reset after this much silence has timed out at the other end.
const LONG_SILENCE: Duration = Duration::from_millis(1500);

/// What a group's callers tell the watch. Ranks are numbered within the group.
#[derive(Clone, Debug)]
pub enum Report {
    /// The latest call is waiting for these ranks. Repeat it while that lasts.
    Stalled(Vec<usize>),
    /// A send or receive is waiting for these ranks, or for any if none is listed. Repeat it while that lasts.
    Expecting(Vec<usize>),
    /// The link to this rank broke or could not be made, for this reason.
    Broken(usize, String),
    /// The latest call has waited this long, lately for these ranks, and gives up. Or it has finished here, and a close
    /// gives up waiting for these ranks to finish it.
    TimedOut(Duration, Vec<usize>),
    /// Something other than a collective has timed out. The group must fail on all ranks: with this fault, unless the
    /// network is to blame.
    GaveUp(Fault),
    /// The group must fail on all ranks.
    Failed(Fault),
    /// The same, because of a frame that the given rank sent. That rank may believe that its call succeeded, so it is
    /// probed until it answers that it knows of the fault.
    Differs(usize, Fault),
    /// This rank is done with the group.
    Closed,
}

impl Report {
    /// Whether it says that a call has been waiting for a while.
    pub(crate) fn is_of_a_wait(&self) -> bool {
        matches!(self, Self::Stalled(ranks) if !ranks.is_empty()) || matches!(self, Self::Expecting(_))
    }
}

/// How a link ended, or why it could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The peer closed the link in good order. A live rank does so only after saying why.
    Closed,
    /// The peer, or something on the way, reset the link.
    Reset,
    /// The peer's host answered nothing: for this long on a link that was open, and for zero on a dial.
    Silent(Duration),
    /// The peer's host refused the dial, or another process has its port.
    Refused,
    /// The dial failed in a way that says nothing of the peer, such as for want of a descriptor.
    Inconclusive,
}

impl Loss {
    /// The loss of a link that was reset when its peer's host had answered nothing for `silence`.
    pub fn reset_after(silence: Duration) -> Self {
        if silence >= LONG_SILENCE { Self::Silent(silence) } else { Self::Reset }
    }
}

/// A data link on which the peer's host acknowledges nothing, or that cannot be made for want of an answer. A link is
/// not stuck merely because its peer does not read.
#[derive(Clone, Copy, Debug)]
pub struct StuckLink {
    /// The identity of its group.
    pub group: u128,
    /// The other end.
    pub peer: usize,
    /// Since when it has been so.
    pub since: Instant,
    /// When a try was last made that is known to have failed. TCP may pause for long between tries.
    pub last_try: Instant,
}

/// What the watch wants done.
pub enum Action {
    /// Make a link to this rank, then call [`link_opened`](super::Watch::link_opened) or
    /// [`link_lost`](super::Watch::link_lost). Wait for its host for [`DIAL_TIMEOUT`](super::DIAL_TIMEOUT), and call
    /// [`host_answered`](super::Watch::host_answered) if that answers before the link is up.
    Dial(usize),
    /// Send a message on the links to these ranks.
    Send(Vec<usize>, Message),
    /// The same, but leave out any rank that is far behind with its reading.
    Offer(Vec<usize>, Message),
    /// Drop the link or the dial to this rank, after one try at sending what is queued for it.
    HangUp(usize),
    /// Call [`Membership::fail`], but only after the messages so far are out. A process may exit as soon as its call
    /// fails, and its neighbours must hear the cause first or they would blame it.
    Fail(Arc<Membership>, Fault),
    /// Tell the user of this trouble. No other rank that this one can reach will.
    Warn(Warning),
    /// Tell the user that it is over.
    Withdraw(Warning),
}

/// Trouble that has not ended anything yet. A host is named by the lowest rank on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Warning {
    /// This host is silent.
    Silent(usize),
    /// This rank reaches none of the several other hosts.
    Isolated,
    /// These two hosts are alive, and cannot reach each other.
    Cut([usize; 2]),
    /// These two hosts reach each other, but a data link between them is stuck.
    BlackHole([usize; 2]),
}
