//! What a connection is for.

/// The most connections that one link can have.
pub const MAX_STREAMS: usize = 16;

/// One of a group's independent sets of links, and which connection of such a link is meant. No two lanes share a
/// byte stream, so none can hold up another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    /// The frames of collectives, in strict order.
    Collective,
    /// Tagged point-to-point messages.
    Message,
    /// The failure watch.
    Watch,
    /// A further connection for large frames of the collective lane, numbered from 1.
    CollectiveStripe(u8),
    /// The same for the message lane.
    MessageStripe(u8),
}

impl Lane {
    /// Which of its lane's connections this is, from 0.
    pub fn stripe(self) -> usize {
        if let Self::CollectiveStripe(stripe) | Self::MessageStripe(stripe) = self { stripe.into() } else { 0 }
    }

    /// Another of its lane's connections. The watch has only one.
    pub fn with_stripe(self, stripe: usize) -> Self {
        match (self, stripe as u8) {
            (Self::Collective | Self::CollectiveStripe(_), 0) => Self::Collective,
            (Self::Collective | Self::CollectiveStripe(_), stripe) => Self::CollectiveStripe(stripe),
            (Self::Message | Self::MessageStripe(_), 0) => Self::Message,
            (Self::Message | Self::MessageStripe(_), stripe) => Self::MessageStripe(stripe),
            (Self::Watch, _) => Self::Watch,
        }
    }
}

/// Names one connection of a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Route {
    /// The group that the connection serves.
    pub group: u128,
    /// What it carries.
    pub lane: Lane,
    /// The rank at the other end, counted in the roster.
    pub peer: usize,
}
