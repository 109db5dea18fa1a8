//! Why a process did not get into the next epoch.

use std::io;

/// Text that came from other processes has been made plain.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChangeError {
    /// The others have gone on without this process.
    #[error("this rank was given up for dead and replaced: the job has gone on without it; it may join anew")]
    Replaced,
    /// Too few members are left.
    #[error("only {present} of the job's {of} ranks can be reached, which is too few to go on")]
    Minority {
        /// How many took part.
        present: usize,
        /// How many count.
        of: usize,
    },
    /// A setting is wrong, or is not the job's.
    #[error("{0}")]
    Setting(String),
    /// None of the members that a newcomer has heard of is there, for this reason.
    #[error("it has ended, or cannot be reached ({0})")]
    Ended(String),
    /// The job does not take this newcomer.
    #[error("{0}")]
    Refused(String),
    /// A newcomer's time ran out.
    #[error("{0}")]
    TimedOut(String),
    /// The caller gave up.
    #[error("the wait was interrupted")]
    Cancelled,
    /// The store or the operating system failed.
    #[error("{0}")]
    System(String),
}

impl ChangeError {
    pub(super) fn io(attempt: &str, error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::InvalidInput => Self::Setting(error.to_string()),
            _ => Self::System(format!("cannot {attempt}: {error}")),
        }
    }
}
