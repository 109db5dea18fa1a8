//! What every algorithm's file makes.

use crate::load::Load;
use crate::team::Team;
use crate::{Algorithm, Collective};

/// One way to run one collective.
#[derive(Debug)]
pub(crate) struct Form {
    pub algorithm: Algorithm,
    pub collective: Collective,
    pub cut: Cut,
    /// Writes one member's part, for a team of two or more. A barrier moves one block, which is stripped later.
    write: fn(&mut Team),
    /// The load on a team of two or more.
    load: fn(usize) -> Load,
}

/// How a form divides the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cut {
    /// It moves the vector as one block.
    Whole,
    /// It needs a share for each member.
    Shares,
}

impl Form {
    pub(super) const fn new(
        algorithm: Algorithm,
        collective: Collective,
        cut: Cut,
        write: fn(&mut Team),
        load: fn(usize) -> Load,
    ) -> Self {
        Self { algorithm, collective, cut, write, load }
    }

    pub fn write(&self, team: &mut Team) {
        if team.size() > 1 {
            (self.write)(team);
        } else if self.collective != Collective::Broadcast {
            team.keep_share(0);
        }
    }

    pub fn load(&self, size: usize) -> Load {
        if size > 1 { (self.load)(size) } else { Load { frames: 0, ..Load::exchange(1, 0.0, 0) } }
    }

    /// How many blocks a team of `size` needs.
    pub fn blocks(&self, size: usize) -> usize {
        match self.cut {
            Cut::Whole => 1,
            Cut::Shares => size,
        }
    }

    /// Whether members mostly talk to their neighbours, in an order that is free to choose. Listing them host by
    /// host then keeps most traffic off the network.
    pub fn follows_hosts(&self) -> bool {
        matches!(self.algorithm, Algorithm::Ring | Algorithm::Tree) && self.collective != Collective::Scan
    }
}
