//! The times that several parts of the watch share, or that depend on each other.
//!
//! Counted from the last answer of a host that falls silent, with a silence limit of L:
//!
//! | after | its neighbours |
//! |---|---|
//! | 5 s | drop their links to it, and dial again |
//! | 6 s | suspect it, and tell everyone |
//! | 7.5 s | have had no objection, so it counts as suspected and the user is warned |
//! | L + 1 s | know that the outage is longer than L. If that comes first, so do the first two steps |
//! | L + 3.5 s | have dialled once more, check that they still hear others, and take it for dead |

use std::time::Duration;

/// How long a dial waits for the peer's host. TCP repeats its first packet ever more rarely, and a new dial does not.
pub const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// The time within which a rank notices that the network has healed: a dial's timeout, a pause and a handshake.
pub const HEALING_TIME: Duration = Duration::from_millis(2500);
/// How long a rank whose host refuses connections has to object. It is nearly always dead, which must be told quickly.
pub const REFUSAL_GRACE: Duration = Duration::from_millis(300);
/// How often the kernel asks after a quiet link. An outage may have begun this long after the last answer.
pub const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a link may be silent before it is dropped and dialled again, unless the silence limit is shorter.
pub const LINK_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a peer must have been silent to be suspected. It is longer than a link's timeout, so a rank that is cut off
/// has lost all its links, and knows that it is, before it suspects anybody.
pub const SUSPICION_TIME: Duration = Duration::from_secs(6);
/// The same from the first failure of a dial or a reset, before which the peer was not known to be silent.
pub const SUSPICION_TIME_FROM_FAILURE: Duration = Duration::from_millis(4500);
/// How long a rank has to object before it counts as suspected.
pub const OBJECTION_TIME: Duration = Duration::from_millis(1500);
/// The pause before a dial that failed is repeated.
pub const PAUSE_AFTER_DIAL: Duration = Duration::from_millis(250);
/// How long a rank that timed out waits for the others to say where they are.
pub const CENSUS_PATIENCE: Duration = Duration::from_millis(500);
