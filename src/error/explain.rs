//! Puts the transport's faults into words.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use allhands_transport::roster::{Roster, plain_text};
use allhands_transport::{Fault, Membership, Stamp, Whereabouts};

use super::{Error, ErrorKind};
use crate::signature::Signature;

/// A message lists this many ranks at most. [`Error::ranks`] has them all.
const LISTED_RANKS: usize = 32;
/// A timeout says what this many of the absent ranks last did.
const DESCRIBED_RANKS: usize = 8;

/// The kinds that a rank can raise for its whole group, by their code on the wire.
const RAISED_KINDS: [ErrorKind; 6] = [
    ErrorKind::System,
    ErrorKind::Aborted,
    ErrorKind::Panicked,
    ErrorKind::Device,
    ErrorKind::Mismatch,
    ErrorKind::Timeout,
];

/// The fault that gives every rank an error of this kind.
pub(crate) fn raised(kind: ErrorKind, ranks: Vec<usize>, text: String) -> Fault {
    let code = RAISED_KINDS.iter().position(|&known| known == kind).unwrap_or(0) as u8;
    Fault::Raised { code, ranks, text: plain_text(&text) }
}

/// Whether `fault` was [`raised`] with [`ErrorKind::Timeout`].
pub(super) fn is_raised_timeout(fault: &Fault) -> bool {
    matches!(*fault, Fault::Raised { code, .. } if RAISED_KINDS.get(usize::from(code)) == Some(&ErrorKind::Timeout))
}

/// What a group and its ranks are called.
#[derive(Clone)]
pub(crate) struct Names {
    pub roster: Arc<Roster>,
    pub membership: Arc<Membership>,
    pub group: Option<String>,
}

impl Names {
    /// The error for `what`, such as "all_reduce #7", when it meets `fault`.
    #[cold]
    pub fn explain(&self, what: impl Display, fault: &Fault) -> Error {
        if !matches!(fault, Fault::Left { .. }) {
            self.membership.mark_told();
        }
        let (kind, ranks, cause) = self.cause(fault);
        let group = self.group.as_ref().map_or(String::new(), |name| format!(" of group {name:?}"));
        let message = match fault {
            Fault::Timeout { number, .. } if self.is_current(*number) => format!("{what}{group} {cause}"),
            Fault::Timeout { number, .. } => {
                format!("{what} failed on rank {}{group}: call #{number} {cause}", self.membership.rank())
            }
            _ => format!("{what} failed on rank {}{group}: {cause}", self.membership.rank()),
        };
        Error::new(kind, ranks, message)
    }

    /// `fault` as an error of no call in particular, of which the user has not been told.
    pub fn describe(&self, fault: &Fault) -> Error {
        let (kind, ranks, cause) = self.cause(fault);
        match fault {
            Fault::Timeout { number, .. } => Error::new(kind, ranks, format!("call #{number} {cause}")),
            _ => Error::new(kind, ranks, cause),
        }
    }

    /// The error for a collective call.
    #[cold]
    pub fn explain_call(&self, stamp: Stamp, fault: &Fault) -> Error {
        self.explain(label(stamp), fault)
    }

    /// "rank 2 (node7, pid 4411)".
    pub fn rank(&self, rank: usize) -> String {
        match self.membership.members().get(rank).and_then(|&member| self.roster.members.get(member)) {
            Some(member) => format!("rank {rank} ({}, pid {})", member.host_name, member.pid),
            None => format!("rank {rank}"),
        }
    }

    /// Whether this rank is in the call of this number.
    fn is_current(&self, number: u64) -> bool {
        let journal = self.membership.journal();
        number.checked_add(1) == Some(journal.begun()) && journal.finished() == number
    }

    /// The kind of `fault`, the ranks to blame and the text. A peer may have named ranks that do not exist.
    fn cause(&self, fault: &Fault) -> (ErrorKind, Vec<usize>, String) {
        let (kind, mut ranks, text) = self.unchecked_cause(fault);
        ranks.retain(|&rank| rank < self.membership.members().len());
        (kind, ranks, text)
    }

    fn unchecked_cause(&self, fault: &Fault) -> (ErrorKind, Vec<usize>, String) {
        match *fault {
            Fault::Died { rank } => {
                (ErrorKind::Died, vec![rank], format!("{} closed its connection without a goodbye", self.rank(rank)))
            }
            Fault::Refused { rank } => {
                let text = format!("{} is gone without a goodbye: its host refuses connections to it", self.rank(rank));
                (ErrorKind::Died, vec![rank], text)
            }
            Fault::Split { rank } => {
                let text = format!("{} could not reach this side of the network, and has given it up", self.rank(rank));
                (ErrorKind::Died, vec![rank], text)
            }
            Fault::Silent { rank } => {
                let text = format!("{} has gone silent: its host is down or off the network", self.rank(rank));
                (ErrorKind::Died, vec![rank], text)
            }
            Fault::Cut { ranks: [one, other] } => {
                let (one_name, other_name) = (self.rank(one), self.rank(other));
                let text =
                    format!("{one_name} and {other_name} cannot reach each other; check the network between them");
                (ErrorKind::Unreachable, vec![one, other], text)
            }
            Fault::BlackHole { from, to } => {
                let (sender, receiver) = (self.rank(from), self.rank(to));
                let text = format!(
                    "data from {sender} does not reach {receiver}, although its host answers; check the MTU and the \
                     firewalls between them"
                );
                (ErrorKind::Unreachable, vec![from, to], text)
            }
            Fault::WatchPanicked { rank, ref text } => {
                let text = format!("{} met a panic on its watch thread: {}", self.rank(rank), plain_text(text));
                (ErrorKind::Panicked, vec![rank], text)
            }
            Fault::Unreachable { from, to, ref reason } => {
                let text = format!("rank {from} cannot reach {}: {}", self.rank(to), plain_text(reason));
                (ErrorKind::Unreachable, vec![from, to], text)
            }
            Fault::Exhausted { rank, ref reason } => (
                ErrorKind::System,
                vec![rank],
                format!("{} cannot make a link: {}", self.rank(rank), plain_text(reason)),
            ),
            Fault::Left { rank, calls } => {
                let when = match calls {
                    0 => "without entering the group".into(),
                    1 => "the group before its first call".into(),
                    calls => format!("the group after call #{}", calls - 1),
                };
                (ErrorKind::Left, vec![rank], format!("{} left {when}", self.rank(rank)))
            }
            Fault::Mismatch { number, mut sides } => {
                sides.sort_unstable();
                let [one, other] = sides.map(|(rank, words)| format!("rank {rank} called {}", Signature(words)));
                let text = format!("call #{number} differs between ranks: {one}, {other}");
                (ErrorKind::Mismatch, sides.map(|(rank, _)| rank).into(), text)
            }
            Fault::MembersDiffer { ref sides } => {
                let [one, other] =
                    sides.each_ref().map(|(rank, members)| format!("rank {rank} named {}", list(members)));
                let ranks = sides.iter().map(|&(member, _)| member).collect::<Vec<_>>();
                let ranks = ranks.into_iter().filter_map(|member| self.membership.rank_of(member)).collect();
                (
                    ErrorKind::Mismatch,
                    ranks,
                    format!("the members differ: in the first group's numbering, {one}, {other}"),
                )
            }
            Fault::Timeout { by, after, ref absent, ref awaited, .. } => {
                let (ranks, detail) = if absent.is_empty() {
                    (
                        awaited.clone(),
                        format!("all ranks have called it, but rank {by} is waiting for {}", list(awaited)),
                    )
                } else {
                    (absent.iter().map(|&(rank, _)| rank).collect(), describe_absent(absent))
                };
                (ErrorKind::Timeout, ranks, format!("timed out after {}: {detail}", seconds(after)))
            }
            Fault::Raised { code, ref ranks, ref text } => {
                let kind = RAISED_KINDS.get(usize::from(code)).copied().unwrap_or(ErrorKind::System);
                (kind, ranks.clone(), plain_text(text))
            }
        }
    }
}

/// "all_reduce #412". A group's call 0 is the barrier in which it forms.
fn label(stamp: Stamp) -> String {
    match stamp.number {
        0 => "forming the group".into(),
        number => format!("{} #{number}", Signature(stamp.signature).name()),
    }
}

fn describe_absent(absent: &[(usize, Whereabouts)]) -> String {
    let ranks: Vec<_> = absent.iter().map(|&(rank, _)| rank).collect();
    let doings = absent.iter().take(DESCRIBED_RANKS).map(|&(rank, whereabouts)| match whereabouts {
        Whereabouts::After(Stamp { number: 0, .. }) => format!("rank {rank} has made no call yet"),
        Whereabouts::Unknown => format!("rank {rank} does not answer and may be stopped"),
        Whereabouts::Outside => format!("rank {rank} has not entered the group"),
        Whereabouts::Inside(stamp) => format!("rank {rank} is still in {}", label(stamp)),
        Whereabouts::After(stamp) => format!("rank {rank} last finished {}", label(stamp)),
    });
    let verb = if ranks.len() == 1 { "has" } else { "have" };
    format!("{} {verb} not called it ({})", list(&ranks), doings.collect::<Vec<_>>().join("; "))
}

/// "rank 2", or "ranks 2, 5".
pub(crate) fn list(ranks: &[usize]) -> String {
    let shown = ranks.iter().take(LISTED_RANKS).map(usize::to_string).collect::<Vec<_>>().join(", ");
    match ranks.len() {
        0 => "no rank".into(),
        1 => format!("rank {shown}"),
        2..=LISTED_RANKS => format!("ranks {shown}"),
        count => format!("ranks {shown} and {} more", count - LISTED_RANKS),
    }
}

/// "3.504 s": to the millisecond, unless it is less than one.
pub(crate) fn seconds(time: Duration) -> String {
    let milliseconds = time.as_nanos() as f64 / 1e6;
    format!("{} s", if milliseconds < 1.0 { time.as_secs_f64() } else { milliseconds.round() / 1e3 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_short_decimals() {
        let times = [3_503_830_682, 1_800_000_000_000, 1_100_000_000, 300_000_012, 250_000, 0];
        let texts = ["3.504 s", "1800 s", "1.1 s", "0.3 s", "0.00025 s", "0 s"];
        assert_eq!(times.map(|nanoseconds| seconds(Duration::from_nanos(nanoseconds))), texts);
    }
}
