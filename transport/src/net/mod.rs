//! Makes authenticated connections between ranks, and to the TCP store.
//!
//! A rank binds its [`Listeners`], publishes their [`Member`](crate::roster::Member) record, and gives them to a
//! [`Connector`] once the roster is known. The store's server uses an [`StoreListener`] and its clients [`dial_store`].
//! All of them speak the [`handshake`], and hand over a [`Connection`] only once the peer has proved itself.

mod acceptor;
mod addresses;
mod connection;
mod connector;
mod credentials;
mod dial;
mod dial_error;
pub mod handshake;
mod listeners;
mod negotiation;
mod options;
mod poller;
mod store_connections;
#[cfg(test)]
mod tests;
#[cfg_attr(not(feature = "tls"), path = "tls_absent.rs")]
mod tls;

pub use connection::Connection;
pub use connector::{Connector, Outcome};
pub use credentials::Credentials;
pub use dial_error::{DialError, DialFailure};
pub(crate) use dial_error::{SHORTAGE_ADVICE, describe};
pub use listeners::Listeners;
pub use options::{NetOptions, TlsFiles};
pub use store_connections::{StoreListener, dial_store};

/// A kind of traffic. No two kinds share a byte stream.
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
