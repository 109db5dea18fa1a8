//! What can go wrong on a link.

use std::io;
use std::sync::Arc;

use crate::frame::Header;

/// What went wrong on the link to one peer.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{kind}")]
pub struct LinkError {
    /// The other end.
    pub peer: usize,
    /// What happened.
    pub kind: LinkErrorKind,
}

/// What can go wrong on a link.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LinkErrorKind {
    /// The peer closed it.
    #[error("the connection was closed")]
    Closed,
    /// The system refused a read, a write or a mapping.
    #[error("{0}")]
    Io(Arc<io::Error>),
    /// The next frame is not the one that was asked for.
    #[error("a frame of {} bytes for call #{} came out of turn", .0.bytes, .0.stamp.number)]
    Unexpected(Header),
    /// The peer broke the protocol.
    #[error("{0}")]
    Corrupt(&'static str),
}

impl LinkErrorKind {
    /// The error of the link to `peer`. It is boxed to keep the results of successful calls small.
    #[cold]
    pub(super) fn on(self, peer: usize) -> Box<LinkError> {
        Box::new(LinkError { peer, kind: self })
    }
}

impl From<io::Error> for LinkErrorKind {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}
