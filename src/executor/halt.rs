//! The executor's error.

use allhands_transport::LinkError;

use crate::Error;

/// Why an execution cannot go on.
#[derive(Debug)]
pub(crate) enum Halt {
    Link(Box<LinkError>),
    /// Something failed on this rank.
    Local(Error),
}

impl From<Box<LinkError>> for Halt {
    fn from(error: Box<LinkError>) -> Self {
        Self::Link(error)
    }
}
