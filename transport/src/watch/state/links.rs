//! How far each of this rank's links has got.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Links {
    pub states: BTreeMap<usize, LinkState>,
    /// The peers that have ever sent a message. Each knows this rank, and would not leave without a goodbye to it.
    pub acquainted: BTreeSet<usize>,
    /// Other peers, whose hosts refused a link. Whether they left or died is not known here.
    pub vanished: BTreeSet<usize>,
}

/// How far a link has got.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkState {
    Dialled,
    /// The peer's host has accepted the connection. The peer has not, and may be stopped.
    Answered,
    /// The handshake is done, but the peer may not know that yet.
    Open,
    /// The peer has sent a message on it.
    Greeted,
}

impl Links {
    pub fn state(&self, peer: usize) -> Option<LinkState> {
        self.states.get(&peer).copied()
    }

    pub fn is_open(&self, peer: usize) -> bool {
        self.state(peer) >= Some(LinkState::Open)
    }

    /// Whether the host of `peer` answers this rank, as far as is known.
    pub fn reaches(&self, peer: usize) -> bool {
        self.state(peer) >= Some(LinkState::Answered)
    }

    pub fn is_acquainted_with(&self, peer: usize) -> bool {
        self.acquainted.contains(&peer)
    }

    pub fn has_vanished(&self, peer: usize) -> bool {
        self.vanished.contains(&peer)
    }

    pub fn note_vanished(&mut self, peer: usize) {
        self.vanished.insert(peer);
    }

    /// Counts `peer` as having spoken, and says whether it has a link at all.
    pub fn note_message_from(&mut self, peer: usize) -> bool {
        let Some(state) = self.states.get_mut(&peer) else { return false };
        if std::mem::replace(state, LinkState::Greeted) != LinkState::Greeted {
            self.acquainted.insert(peer);
        }
        true
    }
}
