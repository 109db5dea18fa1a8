//! The store as the rendezvous sees it: typed records under typed keys, each proven with the token.

use std::io;
use std::time::Duration;

use hmac::{Hmac, Mac};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::Sha256;

use super::error::JoinError;
use super::records::{Participant, Presence};
use crate::store::Store;

const TAG_BYTES: usize = 32;

/// Where a record is kept. Those of a round are filed under its leader's nonce, which no other round has.
#[derive(Clone, Copy)]
pub(super) enum Key<'a> {
    /// A round number that is not above the newest. It only spares ranks from reading every round from 0.
    RecentRound,
    Opening(u64),
    Claim(&'a Participant, usize),
    Objection(&'a Participant),
    Departure(&'a Participant),
    Verdict(&'a Participant),
}

/// What stands under a key.
pub(super) enum Entry<T> {
    Absent,
    /// Something that fails its proof or cannot be decoded, such as a file cut short by a crash.
    Junk,
    Record(T),
}

pub(super) struct RecordStore<'a> {
    store: &'a dyn Store,
    run: &'a str,
    token: Option<&'a [u8]>,
    /// Part of every key, and derived from the token, so that ranks with different tokens never meet.
    namespace: String,
}

impl<'a> RecordStore<'a> {
    pub fn new(store: &'a dyn Store, run: &'a str, token: Option<&'a [u8]>) -> Self {
        let digest = keyed(token, "realm").chain_update(run).finalize().into_bytes();
        Self { store, run, token, namespace: format!("{digest:.32x}") }
    }

    pub fn has_token(&self) -> bool {
        self.token.is_some()
    }

    pub fn get<T: DeserializeOwned>(&self, key: Key, patience: Duration) -> Result<Entry<T>, JoinError> {
        let key = self.name(key);
        let found = self.store.get(&key, patience).map_err(store_failed)?;
        Ok(found.map_or(Entry::Absent, |sealed| self.unseal(&key, &sealed)))
    }

    pub fn peek<T: DeserializeOwned>(&self, key: Key) -> Result<Entry<T>, JoinError> {
        self.get(key, Duration::ZERO)
    }

    pub fn set(&self, key: Key, record: &impl Serialize) -> Result<(), JoinError> {
        let key = self.name(key);
        self.store.set(&key, &self.seal(&key, record)).map_err(store_failed)
    }

    /// Writes `record` if the key is free, and returns what was in its way, if anything.
    pub fn offer<T: Serialize + DeserializeOwned>(&self, key: Key, record: &T) -> Result<Entry<T>, JoinError> {
        let key = self.name(key);
        let sealed = self.seal(&key, record);
        let standing = self.store.set_if_absent(&key, &sealed).map_err(store_failed)?;
        Ok(if standing == sealed { Entry::Absent } else { self.unseal(&key, &standing) })
    }

    pub fn recent_round(&self) -> Result<u64, JoinError> {
        Ok(self.peek(Key::RecentRound)?.record().unwrap_or(0))
    }

    /// Leaves a trace that ranks with another token can see.
    pub fn record_presence(&self, participant: &Participant) -> Result<(), JoinError> {
        let presence = Presence {
            participant: participant.clone(),
            namespace: self.namespace.clone(),
            has_token: self.has_token(),
        };
        self.store.set(&self.presence_name(participant.rank), &encode(&presence)).map_err(store_failed)
    }

    /// Says so if the last process to claim `rank` had another token. It may belong to an earlier run, or to a
    /// stranger, so this can explain a failure but must never cause one.
    pub fn token_hint(&self, rank: usize) -> Option<String> {
        let presence = self.store.get(&self.presence_name(rank), Duration::ZERO).ok()??;
        let presence =
            postcard::from_bytes::<Presence>(&presence).ok().filter(|presence| presence.namespace != self.namespace)?;
        let difference = match (presence.has_token, self.has_token()) {
            (true, true) => "a different token",
            (true, false) => "a token, and this one has none",
            (false, _) => "no token",
        };
        Some(format!(
            "the last process to come as rank {rank} ({}) had {difference}: give all ranks the same ALLHANDS_TOKEN",
            presence.participant
        ))
    }

    pub fn name(&self, key: Key) -> String {
        let leaf = match key {
            Key::RecentRound => "recent".to_owned(),
            Key::Opening(round) => format!("round/{round}"),
            Key::Claim(leader, rank) => format!("{:016x}/claim/{rank}", leader.nonce),
            Key::Objection(leader) => format!("{:016x}/objection", leader.nonce),
            Key::Departure(leader) => format!("{:016x}/departure", leader.nonce),
            Key::Verdict(leader) => format!("{:016x}/verdict", leader.nonce),
        };
        format!("allhands/{}/{}/{leaf}", self.run, self.namespace)
    }

    fn presence_name(&self, rank: usize) -> String {
        format!("allhands/{}/visit/{rank}", self.run)
    }

    fn seal(&self, key: &str, record: &impl Serialize) -> Vec<u8> {
        let mut sealed = encode(record);
        let tag = self.proof(key, &sealed).finalize().into_bytes();
        sealed.extend(tag);
        sealed
    }

    fn unseal<T: DeserializeOwned>(&self, key: &str, sealed: &[u8]) -> Entry<T> {
        sealed
            .split_last_chunk::<TAG_BYTES>()
            .filter(|(body, tag)| self.proof(key, body).verify_slice(*tag).is_ok())
            .and_then(|(body, _)| postcard::from_bytes(body).ok())
            .map_or(Entry::Junk, Entry::Record)
    }

    /// Covers the key too, so that a true record cannot be copied to another rank or round.
    fn proof(&self, key: &str, body: &[u8]) -> Hmac<Sha256> {
        keyed(self.token, "record").chain_update((key.len() as u64).to_le_bytes()).chain_update(key).chain_update(body)
    }
}

impl<T> Entry<T> {
    pub fn is_absent(&self) -> bool {
        matches!(self, Self::Absent)
    }

    pub fn record(self) -> Option<T> {
        match self {
            Self::Record(record) => Some(record),
            Self::Absent | Self::Junk => None,
        }
    }
}

/// The error for junk where only a rank of this very round should have written.
pub(super) fn tampered(what: &str) -> JoinError {
    let message = format!("{what} in the store is damaged, or was written without the job's token");
    JoinError::Io { kind: io::ErrorKind::InvalidData, message }
}

fn keyed(token: Option<&[u8]>, purpose: &str) -> Hmac<Sha256> {
    let mac = Hmac::<Sha256>::new_from_slice(token.unwrap_or_default()).expect("HMAC takes keys of any length");
    mac.chain_update("allhands rendezvous ").chain_update(purpose)
}

fn encode(record: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(record).expect("records are plain data")
}

fn store_failed(error: io::Error) -> JoinError {
    JoinError::io("use the store", &error)
}
