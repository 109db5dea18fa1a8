//! Makes authenticated connections between ranks, and to the TCP store.

mod connection;
mod options;

pub use connection::Connection;
pub use options::{NetOptions, TlsFiles};
