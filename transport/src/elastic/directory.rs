//! Where newcomers find the members: one record, in the place where the job first met.
//!
//! In a store, rank 0 of each epoch writes it. At an address there is no store that outlives a rank, so on each host
//! whichever member can take the port serves one.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::epoch::Epoch;
use super::error::ChangeError;
use crate::net::handshake::PROTOCOL_VERSION;
use crate::net::{Credentials, NetOptions};
use crate::rendezvous::StoreLocation;
use crate::roster::plain_text;
use crate::store::remote::{is_refusal, loopback_addresses};
use crate::store::{Store, TcpStore, TcpStoreServer, TorchStore};
use crate::watch::DIAL_TIMEOUT;

const TAG_BYTES: usize = 32;

pub(super) struct Directory {
    location: StoreLocation,
    key: String,
    /// With the token alone, as in the rendezvous.
    pub credentials: Credentials,
    mac: Hmac<Sha256>,
    /// What must be equal in all processes. It leads the record, in a layout that never changes.
    terms: Vec<(String, String)>,
    server: Option<TcpStoreServer>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Listing {
    /// What the members prove to each other if they have no token.
    pub secret: Option<[u8; 32]>,
    pub epoch: Epoch,
}

pub(super) enum Lookup {
    /// With this host's address on the way to the store.
    Found(Listing, Option<IpAddr>),
    /// Nothing yet, for this reason.
    Missing(String),
}

impl Directory {
    pub fn new(
        location: StoreLocation,
        run: &str,
        net: &NetOptions,
        agreed: &[(String, String)],
    ) -> Result<Self, ChangeError> {
        let token = net.token.as_deref().unwrap_or_default().as_bytes();
        let credentials =
            Credentials::new(token, net.tls.as_ref()).map_err(|error| ChangeError::Setting(error.to_string()))?;
        // A port belongs to one job, whichever launcher started the newcomer.
        let run = if matches!(location, StoreLocation::Address { .. }) { "" } else { run };
        let key = format!("allhands/{run}/members");
        let mac = Hmac::new_from_slice(token).expect("HMAC takes keys of any length");
        let mut terms = vec![
            ("the allhands version".into(), env!("CARGO_PKG_VERSION").into()),
            ("the wire protocol".into(), format!("version {PROTOCOL_VERSION}")),
            ("TLS".into(), if net.tls.is_some() { "it on" } else { "it off" }.into()),
        ];
        terms.extend_from_slice(agreed);
        Ok(Self { location, key, credentials, mac, terms, server: None })
    }

    /// Whether every process that can read it is on this host.
    pub fn is_confined_to_host(&self) -> bool {
        match &self.location {
            StoreLocation::Store(store) => store.is_confined_to_host(),
            StoreLocation::Address { host, .. } => loopback_addresses(host).is_some(),
            StoreLocation::TorchAddress { .. } => false,
        }
    }

    /// Whether this process could come to serve it, once another lets go of the port.
    pub fn may_take_over(&self) -> bool {
        matches!(self.location, StoreLocation::Address { .. }) && self.server.is_none()
    }

    /// Writes `listing`, if that falls to `rank`.
    pub fn publish(&mut self, listing: &Listing, rank: usize) -> io::Result<()> {
        let store = match &self.location {
            StoreLocation::Address { host, port } => {
                self.server = self.server.take().or_else(|| TcpStoreServer::bind(host, *port, &self.credentials).ok());
                if self.server.is_none() {
                    return Ok(());
                }
                let host = if self.is_confined_to_host() { host } else { "localhost" };
                Arc::new(TcpStore::connect(host, *port, &self.credentials, DIAL_TIMEOUT)?)
            }
            _ if rank == 0 => self.open()?,
            _ => return Ok(()),
        };
        let mut record = postcard::to_stdvec(&(&self.terms, listing)).expect("a listing is plain data");
        record.extend(self.proof(&record).finalize().into_bytes());
        store.set(&self.key, &record)
    }

    /// Reads the listing, and refuses one of a job that this process could not be part of.
    pub fn look_up(&self) -> Result<Lookup, ChangeError> {
        let read = |store: Arc<dyn Store>| Ok((store.get(&self.key, Duration::ZERO)?, store.local_address()));
        let (record, route) = match self.open().and_then(read) {
            Ok((Some(record), route)) => (record, route),
            Ok((None, _)) => return Ok(Lookup::Missing(format!("the store has no key {:?}", self.key))),
            Err(error) if is_refusal(error.kind()) => return Err(ChangeError::Refused(error.to_string())),
            Err(error) => return Ok(Lookup::Missing(error.to_string())),
        };
        let damaged = || ChangeError::Refused("its record in the store is damaged".into());
        let (body, tag) = record.split_last_chunk::<TAG_BYTES>().ok_or_else(damaged)?;
        if self.proof(body).verify_slice(tag).is_err() {
            return Err(ChangeError::Refused("the tokens differ; give every rank the same ALLHANDS_TOKEN".into()));
        }
        let (terms, rest): (Vec<_>, _) = postcard::take_from_bytes(body).map_err(|_| damaged())?;
        self.check_terms(&terms)?;
        Ok(Lookup::Found(postcard::from_bytes(rest).map_err(|_| damaged())?, route))
    }

    fn check_terms(&self, theirs: &[(String, String)]) -> Result<(), ChangeError> {
        let value = |terms: &[(String, String)], name: &str| {
            plain_text(terms.iter().find(|term| term.0 == name).map_or("no value", |term| &term.1))
        };
        self.terms.iter().chain(theirs).try_for_each(|(name, _)| {
            match (value(theirs, name), value(&self.terms, name)) {
                (job, own) if job == own => Ok(()),
                (job, own) => Err(ChangeError::Setting(format!(
                    "{} differs: the job has {job}, and this process has {own}",
                    plain_text(name)
                ))),
            }
        })
    }

    fn open(&self) -> io::Result<Arc<dyn Store>> {
        Ok(match &self.location {
            StoreLocation::Store(store) => store.clone(),
            StoreLocation::Address { host, port } => {
                Arc::new(TcpStore::connect(host, *port, &self.credentials, DIAL_TIMEOUT)?)
            }
            StoreLocation::TorchAddress { host, port } => Arc::new(TorchStore::connect(host, *port, DIAL_TIMEOUT)?),
        })
    }

    fn proof(&self, body: &[u8]) -> Hmac<Sha256> {
        self.mac.clone().chain_update("allhands members ").chain_update(&self.key).chain_update([0]).chain_update(body)
    }
}
