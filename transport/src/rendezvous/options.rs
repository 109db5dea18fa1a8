//! What a rank brings to the rendezvous, and what it comes away with.

use std::sync::Arc;
use std::time::Duration;

use super::error::JoinError;
use crate::net::{Connector, NetOptions};
use crate::roster::{Roster, plain_text};
use crate::store::{Store, TcpStoreServer};

/// The largest group.
pub const MAX_RANKS: usize = 65_536;

/// The longest name of a run, which leaves room in a key for the rest and for a store's own prefix.
const MAX_RUN_BYTES: usize = 1024;

/// Where the ranks meet.
#[derive(Clone)]
pub enum StoreLocation {
    /// In a store that every rank has already opened.
    Store(Arc<dyn Store>),
    /// In a TCP store that rank 0 serves. The others try the name and the connection until their time is up.
    Address {
        /// The name or IP address of rank 0's host.
        host: String,
        /// The port on which rank 0 listens.
        port: u16,
    },
    /// In a `TCPStore` of torch's that someone else serves, as torchrun's agent does.
    TorchAddress {
        /// The name or IP address of the server.
        host: String,
        /// Its port.
        port: u16,
    },
}

/// What one rank brings to [`join`](super::join).
pub struct JoinOptions<'a> {
    /// This rank.
    pub rank: usize,
    /// How many ranks there are, from 1 to [`MAX_RANKS`].
    pub size: usize,
    /// Where they meet. A group of one does not go there.
    pub location: StoreLocation,
    /// Keeps apart groups that form at the same time in one store. Groups that form one after another may share it.
    pub run: String,
    /// How long to wait for the others. Finding out who is missing can take a second more.
    pub patience: Duration,
    /// Where to listen, and how to prove oneself.
    pub net: NetOptions,
    /// The names and values of settings that must be equal on all ranks.
    pub agreed: Vec<(String, String)>,
    /// Called on the calling thread, at least every 100 ms. Returning true ends the call.
    pub cancelled: &'a dyn Fn() -> bool,
}

/// A rank's place in a job that has formed.
pub struct Joined {
    /// The same on every rank.
    pub roster: Arc<Roster>,
    /// Makes this rank's connections to the others.
    pub connector: Connector,
    /// On rank 0 of a [`StoreLocation::Address`], the store. Keep it until every rank has returned from
    /// [`join`](super::join), which a barrier shows.
    pub server: Option<TcpStoreServer>,
}

/// Refuses options with which no group could form.
pub(super) fn check(JoinOptions { rank, size, location, run, .. }: &JoinOptions) -> Result<(), JoinError> {
    let problem = match location {
        _ if !(1..=MAX_RANKS).contains(size) => format!("the world size must be from 1 to {MAX_RANKS}, not {size}"),
        _ if rank >= size => format!("rank {rank} is outside a group of {size}, whose ranks are 0 to {}", size - 1),
        _ if run.len() > MAX_RUN_BYTES => {
            format!("the name of the run has {} bytes, and the limit is {MAX_RUN_BYTES}", run.len())
        }
        StoreLocation::Address { host, port } | StoreLocation::TorchAddress { host, port }
            if *size > 1 && (*port == 0 || host.is_empty() || !host.bytes().all(|byte| byte.is_ascii_graphic())) =>
        {
            format!("ranks cannot meet at \"{}\": give a host and a port other than 0", show_address(host, *port))
        }
        _ => return Ok(()),
    };
    Err(JoinError::Setting(problem))
}

pub(super) fn show_address(host: &str, port: u16) -> String {
    let host = plain_text(host);
    if host.contains(':') && !host.starts_with('[') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
