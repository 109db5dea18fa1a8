//! Errors, which say who, what and what to do.

mod explain;
mod reporter;

use std::fmt;
use std::sync::Arc;

pub(crate) use self::explain::{Names, list, raised, seconds};
pub(crate) use self::reporter::{Reporter, STALL_INTERVAL};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// After [`ErrorKind::InvalidArgument`] the group is as it was. After [`ErrorKind::Left`] the remaining ranks can still
/// send and receive. Any other error from a call is **sticky**: every later call on the group repeats its cause, and
/// ranks may disagree on whether the call that met it succeeded. Survivors go on with [`Group::subgroup`].
///
/// [`Group::subgroup`]: crate::Group::subgroup
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Arc<Details>);

#[derive(PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    ranks: Vec<usize>,
    message: String,
}

/// The kinds of [`Error`]. Each says which ranks [`Error::ranks`] then holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The call was refused before it began. No ranks.
    InvalidArgument,
    /// A setting is wrong, or differs between ranks. The ranks that differ, if any.
    Settings,
    /// The group could not form. The ranks concerned, if known.
    Connect,
    /// A rank's process ended without closing the group, or its host went silent. That rank.
    Died,
    /// Two live ranks cannot reach each other. Both.
    Unreachable,
    /// A rank closed the group without making this call. That rank.
    Left,
    /// Ranks made different calls. One rank from each side.
    Mismatch,
    /// Nothing happened for too long. The ranks that were waited for.
    Timeout,
    /// A rank called [`Group::abort`](crate::Group::abort), or its wait was interrupted. That rank.
    Aborted,
    /// A rank panicked. That rank.
    Panicked,
    /// CUDA is missing or failed. The rank where it did, once a call had begun.
    Device,
    /// The system refused a resource, such as a descriptor or a thread. The rank where it did, once a call had begun.
    System,
    /// This rank has closed the group. No ranks.
    Closed,
    /// The group belongs to the process from which this one was forked. No ranks.
    Forked,
    /// The other ranks of an [`Elastic`](crate::Elastic) job have gone on without this one. No ranks.
    Replaced,
    /// Too few ranks of an [`Elastic`](crate::Elastic) job remain for it to go on. No ranks.
    Minority,
}

impl Error {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks at fault, in rising order and numbered within the group that was called. See [`ErrorKind`].
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }

    /// Whether a new group may get past it: a rank or a link has gone, hung or given up. Other errors would come again.
    pub fn is_recoverable(&self) -> bool {
        use ErrorKind::{Aborted, Died, Left, Panicked, Timeout, Unreachable};
        matches!(self.kind(), Died | Unreachable | Left | Timeout | Aborted | Panicked)
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, ranks: impl Into<Vec<usize>>, message: impl Into<String>) -> Self {
        let mut ranks = ranks.into();
        ranks.sort_unstable();
        ranks.dedup();
        Self(Arc::new(Details { kind, ranks, message: message.into() }))
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, [], message)
    }

    #[cold]
    pub(crate) fn settings(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Settings, [], message)
    }

    #[cold]
    pub(crate) fn system(attempt: &str, error: &std::io::Error) -> Self {
        Self::new(ErrorKind::System, [], format!("cannot {attempt}: {error}"))
    }

    /// For a panic that was caught, with this `message`.
    #[cold]
    pub(crate) fn panicked(message: &str) -> Self {
        Self::new(ErrorKind::Panicked, [], format!("a panic: {message}"))
    }

    /// The same error, with `context` and a colon in front of its text.
    #[cold]
    pub(crate) fn within(&self, context: impl fmt::Display) -> Self {
        Self::new(self.kind(), self.ranks(), format!("{context}: {self}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.message)
    }
}

/// Reads well too, since `unwrap` and a failing `main` print it.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}

/// The error of a non-blocking call, with the buffers that the call had taken. `?` turns it into an [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffers. Nothing uses them any more; an output's contents are unspecified.
    pub buffers: B,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, formatter)
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, formatter)
    }
}

impl<B> std::error::Error for Failed<B> {}
