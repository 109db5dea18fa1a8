//! Makes authenticated connections between ranks, and to the TCP store.
//!
//! A rank binds its [`Listeners`], publishes their [`Member`](crate::roster::Member) record, and gives them to a
//! [`Switchboard`] once the roster is known. The store's server uses an [`Acceptor`] and its clients [`dial_store`].
//! All of them speak the [`handshake`], and hand over a [`Connection`] only once the peer has proved itself.

mod addresses;
mod connection;
mod credentials;
mod dial;
mod dial_error;
pub mod handshake;
mod listeners;
mod lobby;
mod negotiation;
mod options;
mod poller;
mod store_door;
mod switchboard;
#[cfg(test)]
mod tests;
#[cfg_attr(not(feature = "tls"), path = "tls_absent.rs")]
mod tls;

pub use addresses::{Interface, interfaces};
pub use connection::Connection;
pub use credentials::Credentials;
pub use dial_error::{DialError, DialFailure};
pub use listeners::Listeners;
pub use options::{NetOptions, TlsFiles};
pub use store_door::{Acceptor, dial_store};
pub use switchboard::{Outcome, Switchboard};

/// A kind of traffic. No two kinds share a byte stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    /// The frames of collectives, in strict order.
    Collective,
    /// Tagged point-to-point messages.
    Message,
    /// The failure watch.
    Watch,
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
