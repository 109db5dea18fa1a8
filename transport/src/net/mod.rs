//! Makes authenticated connections between ranks, and to the TCP store.
//!
//! A rank binds its [`Listeners`], publishes their [`Member`](crate::roster::Member) record, and gives them to a
//! [`Connector`] once the roster is known. The store's server uses a [`StoreListener`] and its clients [`dial_store`].
//! All of them speak the [`handshake`], and hand over a [`Connection`] only once the peer has proved itself.

mod acceptor;
mod addresses;
mod agent_connector;
#[cfg(feature = "tls")]
mod certificates;
mod connection;
mod connector;
mod credentials;
mod dial;
mod dial_error;
pub mod handshake;
mod host_marker;
mod listeners;
mod monitor;
mod negotiation;
mod options;
mod pipe;
mod poller;
mod reservation;
mod route;
mod store_connections;
#[cfg(test)]
mod tests;
#[cfg_attr(not(feature = "tls"), path = "tls_absent.rs")]
mod tls;

pub(crate) use agent_connector::{AgentConnector, AgentOutcome};
pub use connection::Connection;
pub use connector::{Connector, Outcome};
pub use credentials::Credentials;
pub use dial_error::{DialError, DialFailure};
pub(crate) use dial_error::{SHORTAGE_ADVICE, describe};
pub(crate) use host_marker::HostMarker;
pub use listeners::Listeners;
pub use monitor::{BackOff, Monitor};
pub use options::{NetOptions, TlsFiles};
pub use pipe::Pipe;
pub use reservation::Reservation;
pub use route::{Lane, MAX_STREAMS, Route};
pub use store_connections::{StoreListener, dial_store};
