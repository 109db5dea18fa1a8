//! Where newcomers find the members: one record, in the place where the job first met.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};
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
use crate::store::{Store, TcpStore, TorchStore};
use crate::sync::spawn_thread;
use crate::watch::DIAL_TIMEOUT;

const TAG_BYTES: usize = 32;
/// How long a process that others may be waiting for gives the store.
const BRIEFLY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Directory {
    location: StoreLocation,
    key: String,
    /// With the token alone, as in the rendezvous.
    pub credentials: Credentials,
    mac: Hmac<Sha256>,
    /// What must be equal in all processes. It leads the record, in a layout that never changes.
    terms: Vec<(String, String)>,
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

/// The key that a job writes in its store once it has formed.
pub fn listing_key(run: &str) -> String {
    format!("allhands/{run}/members")
}

/// The key that a newcomer writes when the job has ended or does not admit it in time, for the launcher that started it as `rank`.
pub fn latecomer_key(run: &str, rank: usize) -> String {
    format!("allhands/{run}/late/{rank}")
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
        let key = listing_key(run);
        let mac = Hmac::new_from_slice(token).expect("HMAC takes keys of any length");
        let mut terms = vec![
            ("the allhands version".into(), env!("CARGO_PKG_VERSION").into()),
            ("the wire protocol".into(), format!("version {PROTOCOL_VERSION}")),
            ("TLS".into(), if net.tls.is_some() { "it on" } else { "it off" }.into()),
        ];
        terms.extend_from_slice(agreed);
        Ok(Self { location, key, credentials, mac, terms })
    }

    /// Whether every process that can read it is on this host.
    pub fn is_confined_to_host(&self) -> bool {
        match &self.location {
            StoreLocation::Store(store) => store.is_confined_to_host(),
            StoreLocation::Address { host, .. } => loopback_addresses(host).is_some(),
            StoreLocation::TorchAddress { .. } => false,
        }
    }

    /// Its host and port, if the members serve it themselves.
    pub fn address(&self) -> Option<(&str, u16)> {
        let StoreLocation::Address { host, port } = &self.location else { return None };
        Some((host, *port))
    }

    pub fn seal(&self, listing: &impl Serialize) -> Vec<u8> {
        let mut record = postcard::to_stdvec(&(&self.terms, listing)).expect("a listing is plain data");
        record.extend(self.proof(&record).finalize().into_bytes());
        record
    }

    /// Writes a sealed record. At an address, that is to this host's server.
    pub fn write(&self, record: &[u8]) -> io::Result<()> {
        let store = match self.address() {
            Some((_, port)) if !self.is_confined_to_host() => {
                Arc::new(TcpStore::connect("localhost", port, &self.credentials, DIAL_TIMEOUT)?)
            }
            _ => self.open()?,
        };
        store.set(&self.key, record)
    }

    /// The epoch that is listed, if that can be had soon. A store's calls cannot be cut short, so a thread makes them.
    pub fn glance(&self) -> Option<Epoch> {
        let (directory, (sender, answer)) = (self.clone(), mpsc::channel());
        spawn_thread("allhands-list", move || sender.send(directory.look_up()).is_ok()).ok()?;
        let Ok(Ok(Lookup::Found(listing, _))) = answer.recv_timeout(BRIEFLY) else { return None };
        Some(listing.epoch)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::MemoryStore;

    #[test]
    fn another_version_is_named_whatever_follows_its_terms() {
        let location = StoreLocation::Store(Arc::new(MemoryStore::new()));
        let own = Directory::new(location, "", &NetOptions::default(), &[]).unwrap();
        let mut job = own.clone();
        job.terms[0].1 = "9.9.9".into();
        job.write(&job.seal(&"no listing")).unwrap();
        let Err(ChangeError::Setting(text)) = own.look_up() else { panic!("it was not refused") };
        assert!(text.starts_with("the allhands version differs: the job has 9.9.9"), "{text}");
    }
}
