//! Why a group did not form.

use std::fmt::{self, Write};
use std::io;
use std::time::Duration;

/// Why [`join`](super::join) failed. Text that came from other ranks has been made plain.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum JoinError {
    /// Time ran out, here or on another rank, before all ranks had come.
    #[error("{} not joined after {waited:.1?}{}", name_absentees(.ranks), hint_suffix(.hint))]
    Missing {
        /// Those that had not come. Without rank 0, nothing is known of the others.
        ranks: Vec<usize>,
        /// The patience of the rank that gave up.
        waited: Duration,
        /// What the store suggests about the reason.
        hint: Option<String>,
    },

    /// Time ran out before the store answered.
    #[error(
        "rank {rank} cannot reach the store at {address} after {waited:.1?} ({cause}); check that rank 0 is \
         running, and that MASTER_ADDR and MASTER_PORT, or ALLHANDS_ADDR, name its host and an open port"
    )]
    Unreachable {
        /// This rank.
        rank: usize,
        /// The host and port dialled.
        address: String,
        /// How long it was tried.
        waited: Duration,
        /// The last error.
        cause: String,
    },

    /// The caller cancelled.
    #[error("joining was cancelled")]
    Cancelled,

    /// Another rank stopped joining.
    #[error("rank {rank} ({process}) gave up before the group had formed")]
    Abandoned {
        /// The rank that stopped.
        rank: usize,
        /// Its host and process id.
        process: String,
    },

    /// Two processes claim one rank.
    #[error(
        "rank {rank} is claimed twice, by ({}) and by ({}); give each process its own rank",
        .processes[0], .processes[1]
    )]
    Duplicate {
        /// The rank claimed.
        rank: usize,
        /// The host and process id of each claimant, the earlier first.
        processes: [String; 2],
    },

    /// The version, the world size or an agreed setting is not the same everywhere.
    #[error(
        "{setting} differs between ranks: rank 0 ({}) has {}, rank {rank} ({}) has {}",
        .processes[0], .values[0], .processes[1], .values[1]
    )]
    Disagreement {
        /// What differs.
        setting: String,
        /// The first rank found to differ from rank 0.
        rank: usize,
        /// The value on rank 0, and on `rank`.
        values: Box<[String; 2]>,
        /// The host and process id of rank 0, and of `rank`.
        processes: [String; 2],
    },

    /// The store's server and this rank do not accept each other's token, certificate or protocol.
    #[error("rank {rank} cannot use the store at {address}: {cause}")]
    Refused {
        /// This rank.
        rank: usize,
        /// The host and port dialled.
        address: String,
        /// What the handshake found.
        cause: String,
    },

    /// A setting or a limit of this process rules the group out.
    #[error("{0}")]
    Setting(String),

    /// The store or the operating system failed.
    #[error("{message}")]
    Io {
        /// The kind of the underlying error.
        kind: io::ErrorKind,
        /// What was tried, and what came of it.
        message: String,
    },
}

impl JoinError {
    /// The ranks at fault, in order. Empty when the fault is this rank's or the store's.
    pub fn ranks(&self) -> Vec<usize> {
        match self {
            Self::Missing { ranks, .. } => ranks.clone(),
            Self::Unreachable { rank: 1.., .. } => vec![0],
            Self::Abandoned { rank, .. } | Self::Duplicate { rank, .. } => vec![*rank],
            Self::Disagreement { rank, .. } => vec![0, *rank],
            _ => Vec::new(),
        }
    }

    /// Whether time ran out, so that more patience might have helped.
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Missing { .. } | Self::Unreachable { .. })
    }

    pub(super) fn io(attempt: impl fmt::Display, error: &io::Error) -> Self {
        Self::Io { kind: error.kind(), message: format!("cannot {attempt}: {error}") }
    }
}

/// Gives "rank 2 has" or "ranks 2, 5 to 9 have", and stays short however many there are.
fn name_absentees(ranks: &[usize]) -> String {
    const MOST_RUNS_NAMED: usize = 16;
    if let [rank] = ranks {
        return format!("rank {rank} has");
    }
    let mut runs = ranks.chunk_by(|rank, next| rank.checked_add(1) == Some(*next));
    let named = runs.by_ref().take(MOST_RUNS_NAMED).map(|run| match run {
        [first, _, .., last] => format!("{first} to {last}"),
        [first, second] => format!("{first}, {second}"),
        _ => run[0].to_string(),
    });
    let mut text = named.collect::<Vec<_>>().join(", ");
    if let unnamed @ 1.. = runs.map(<[_]>::len).sum::<usize>() {
        let _ = write!(text, " and {unnamed} more");
    }
    format!("ranks {text} have")
}

fn hint_suffix(hint: &Option<String>) -> String {
    hint.as_ref().map(|hint| format!("; {hint}")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_ranks_read_well() {
        let text = |ranks| JoinError::Missing { ranks, waited: Duration::from_secs(30), hint: None }.to_string();
        assert_eq!(text(vec![2]), "rank 2 has not joined after 30.0s");
        assert_eq!(text(vec![1, 2, 4, 6, 7, 8, 9]), "ranks 1, 2, 4, 6 to 9 have not joined after 30.0s");
        assert!(text((0..1000).map(|half| 2 * half).collect()).contains(", 30 and 984 more have"));
    }
}
