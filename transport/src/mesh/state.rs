//! How far the link to one peer has got.

use super::error::LinkErrorKind;
use super::link::Link;
use super::shared::{Pairing, SharedLink};

/// The link to one peer, or the stage that making it has reached.
pub(super) enum LinkState {
    /// Neither end has needed it.
    Idle,
    Dialled,
    /// The two ends have a Unix socket, and are exchanging their shared memory.
    Pairing(Box<Pairing>),
    /// Shared memory is a [`Link`] like any other. It has a variant of its own so that small frames can skip dynamic
    /// dispatch, and so that one copy of a payload can serve all its readers.
    Shared(Box<SharedLink>),
    Other(Box<dyn Link>),
    Broken(Box<LinkErrorKind>),
}

impl LinkState {
    /// The link, if it is up.
    pub fn link(&self) -> Option<&dyn Link> {
        match self {
            Self::Shared(link) => Some(&**link),
            Self::Other(link) => Some(&**link),
            _ => None,
        }
    }

    /// The link, if it is up.
    #[inline]
    pub fn link_mut(&mut self) -> Option<&mut dyn Link> {
        match self {
            Self::Shared(link) => Some(&mut **link),
            Self::Other(link) => Some(&mut **link),
            _ => None,
        }
    }

    /// The link, if it is up and goes through shared memory.
    #[inline(always)]
    pub fn shared(&self) -> Option<&SharedLink> {
        if let Self::Shared(link) = self { Some(link) } else { None }
    }

    /// The link, if it is up and goes through shared memory.
    #[inline(always)]
    pub fn shared_mut(&mut self) -> Option<&mut SharedLink> {
        if let Self::Shared(link) = self { Some(link) } else { None }
    }

    /// Whether the peer is done with the frame of this number, which was sent to it through shared memory.
    pub fn is_released(&self, sequence: u32) -> bool {
        self.shared().is_some_and(|link| link.is_released(sequence))
    }
}
