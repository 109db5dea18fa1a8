//! A rendezvous that stops short of forming a group.

use std::sync::Arc;

use allhands_algorithms::CostModel;
use allhands_transport::net::Credentials;
use allhands_transport::rendezvous::{Joined, StoreLocation};
use allhands_transport::roster::Roster;
use allhands_transport::store::{MemoryStore, Store, TcpStore, TcpStoreServer, TorchStore};

use super::joining::{Config, MIN_FORMING_TIMEOUT};
use crate::{Error, Result};

/// Ranks that have met and made no link. The `allhands` program probes a cluster from here, even one in which no group
/// could form. It is no part of the stable API.
pub struct Gathering {
    /// This rank.
    pub rank: usize,
    /// Every rank.
    pub roster: Arc<Roster>,
    /// The store in which they met.
    pub store: Arc<dyn Store>,
    _server: Option<TcpStoreServer>,
}

impl Gathering {
    /// Meets the other ranks, and then opens the store in which they met.
    pub(super) fn new(config: &Config) -> Result<Self> {
        config.check()?;
        let (rank, timeout, net) = (config.rank, config.connect_timeout(), config.net_options());
        let location = config.location(timeout, &|| false)?;
        let credentials = Credentials::new(net.token.as_deref().unwrap_or_default().as_bytes(), net.tls.as_ref());
        let Joined { roster, server, .. } = config.meet(location.clone(), &CostModel::default(), &|| false)?;

        let store = credentials.and_then(|credentials| {
            let connect = |host: &str, port| TcpStore::connect(host, port, &credentials, MIN_FORMING_TIMEOUT);
            Ok::<Arc<dyn Store>, _>(match location {
                _ if config.size == 1 => Arc::new(MemoryStore::new()),
                StoreLocation::Store(store) => store,
                // Behind address translation, a host may not reach itself by the name that others use.
                StoreLocation::Address { host, port } if rank == 0 => {
                    Arc::new(connect(&host, port).or_else(|_| connect("localhost", port))?)
                }
                StoreLocation::Address { host, port } => Arc::new(connect(&host, port)?),
                StoreLocation::TorchAddress { host, port } => Arc::new(TorchStore::connect(&host, port, timeout)?),
            })
        });
        let store = store.map_err(|error| Error::system("return to the store", &error))?;
        Ok(Self { rank, roster, store, _server: server })
    }
}
