//! Puts the watch's warnings on standard error. They need no logging to be turned on: a job that waits for its network
//! looks hung, and its user must learn why.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::roster::Roster;
use crate::watch::Warning;

/// A host's name is followed by at most this many of its ranks.
const LISTED_RANKS: usize = 8;
/// A longer silence limit is not shown as a number.
const AS_GOOD_AS_NEVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// What the watch of `rank` says when `warning` begins.
pub fn onset(roster: &Roster, rank: usize, warning: Warning, silence_limit: Duration) -> String {
    let host = |rank| host(roster, rank);
    let trouble = match warning {
        Warning::Silent(silent) => format!("{} has gone silent", host(silent)),
        Warning::Isolated => format!("{} reaches no other host", host(rank)),
        Warning::Cut([one, other]) => format!("{} and {} cannot reach each other", host(one), host(other)),
        Warning::BlackHole([one, other]) => format!("a data link between {} and {} is stuck", host(one), host(other)),
    };
    let limit = match silence_limit {
        limit if limit < AS_GOOD_AS_NEVER => format!("for up to {} s", limit.as_secs_f64()),
        _ => "until a call times out".into(),
    };
    format!("{trouble}; the job waits {limit} (ALLHANDS_SILENCE_TIMEOUT)")
}

/// What it says when that is over.
pub fn end(roster: &Roster, rank: usize, warning: Warning) -> String {
    let host = |rank| host(roster, rank);
    match warning {
        Warning::Silent(silent) => format!("{} is back", host(silent)),
        Warning::Isolated => format!("{} is back", host(rank)),
        Warning::Cut([one, other]) => format!("{} and {} reach each other again", host(one), host(other)),
        Warning::BlackHole([one, other]) => format!("the data link between {} and {} is back", host(one), host(other)),
    }
}

/// Writes one line, in one piece. It is dropped if standard error is full or closed, since the watch must not block.
pub fn print(text: &str) {
    let stderr = std::io::stderr();
    let mut polled = [PollFd::new(&stderr, PollFlags::OUT)];
    if rustix::event::poll(&mut polled, Some(&Timespec::default())).is_ok() && polled[0].revents() == PollFlags::OUT {
        let _ = rustix::io::write(&stderr, format!("allhands: warning: {text}\n").as_bytes());
    }
}

/// "node7 (ranks 14, 15)", for the host of `rank`.
fn host(roster: &Roster, rank: usize) -> String {
    let member = &roster.members[rank];
    let ranks: Vec<_> =
        (0..roster.members.len()).filter(|&it| roster.members[it].host_key == member.host_key).collect();
    let listed = ranks.iter().take(LISTED_RANKS).map(usize::to_string).collect::<Vec<_>>().join(", ");
    match ranks.len() {
        1 => format!("{} (rank {listed})", member.host_name),
        2..=LISTED_RANKS => format!("{} (ranks {listed})", member.host_name),
        count => format!("{} (ranks {listed} and {} more)", member.host_name, count - LISTED_RANKS),
    }
}
