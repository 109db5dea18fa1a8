//! Ranks that measure the links between them two at a time.
//!
//! They form no group of all ranks, which one broken link would fail. They keep in step through the store instead, and
//! each pair forms a group of its own.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, io};

use allhands::store::{PrefixStore, Store};
use allhands::{Builder, Gathering, Group, Op};
use allhands_transport::roster::{Cores, Member};
use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::timing;

/// How long ranks wait for each other to start, unless ALLHANDS_CONNECT_TIMEOUT says otherwise.
const START_PATIENCE: Duration = Duration::from_secs(60);
/// How long a pair waits on a link that carries nothing.
const LINK_PATIENCE: Duration = Duration::from_secs(10);
/// The longest that one pair's turn can be expected to take, if its link is broken.
const TURN_PATIENCE: Duration = Duration::from_secs(30);
/// A transfer grows until it takes this long, or is this large.
const TRANSFER_SECONDS: f64 = 0.05;
const MAX_TRANSFER_BYTES: usize = 16 << 20;

pub struct Survey {
    gathering: Gathering,
    /// Each host's ranks. Hosts are in the order of their first ranks.
    pub hosts: Vec<Vec<usize>>,
}

impl Survey {
    pub fn join(mut builder: Builder) -> Result<Self> {
        if env::var("ALLHANDS_CONNECT_TIMEOUT").unwrap_or_default().trim().is_empty() {
            builder = builder.connect_timeout(START_PATIENCE);
        }
        let gathering = builder.gather()?;
        let members = &gathering.roster.members;
        let mut hosts: Vec<Vec<usize>> = Vec::new();
        for (rank, member) in members.iter().enumerate() {
            match hosts.iter_mut().find(|host| members[host[0]].host_key == member.host_key) {
                Some(host) => host.push(rank),
                None => hosts.push(vec![rank]),
            }
        }
        Ok(Self { gathering, hosts })
    }

    pub fn rank(&self) -> usize {
        self.gathering.rank
    }

    pub fn members(&self) -> &[Member] {
        &self.gathering.roster.members
    }

    pub fn shares_memory(&self, one: usize, other: usize) -> bool {
        self.gathering.roster.shares_memory(one, other)
    }

    /// The cores that limit `rank`.
    pub fn cores(&self, rank: usize) -> Cores {
        self.gathering.roster.cores()[rank]
    }

    /// Leaves `value` for other ranks to fetch.
    pub fn post(&self, topic: &str, value: &impl Serialize) -> Result<()> {
        let (key, value) = (self.key(&format!("{topic}/{}", self.rank())), serde_json::to_vec(value)?);
        self.gathering.store.set(&key, &value).context("lost the store")
    }

    /// Waits for what `rank` posts, for as long as it could be busy with other links.
    pub fn fetch<T: DeserializeOwned>(&self, topic: &str, rank: usize) -> Result<T> {
        let turns = self.hosts.len() + self.hosts.iter().map(Vec::len).max().unwrap_or(0);
        let value = self.gathering.store.get(&self.key(&format!("{topic}/{rank}")), TURN_PATIENCE * turns as u32);
        let silent = || format!("rank {rank} ({}) has stopped taking part", self.members()[rank].host_name);
        Ok(serde_json::from_slice(&value.context("lost the store")?.with_context(silent)?)?)
    }

    /// Waits until `peer` is free, and describes a group of the two. Both give the same `purpose`, once.
    pub fn pair(&self, peer: usize, purpose: &str) -> Result<Builder> {
        let topic = format!("{purpose}/{}-{}", peer.min(self.rank()), peer.max(self.rank()));
        self.post(&topic, &())?;
        self.fetch::<()>(&topic, peer)?;
        let addresses = self.members()[self.rank()].addresses.iter().map(|address| address.ip()).collect();
        let store = PairStore { inner: PrefixStore::new(self.key(&topic), self.gathering.store.clone()), addresses };
        let builder = Group::builder(usize::from(self.rank() > peer), 2).store(Arc::new(store));
        let builder = builder.connect_timeout(LINK_PATIENCE).timeout(LINK_PATIENCE);
        // What is measured must not depend on settings that overrule a choice of algorithm or shrink its frames, nor
        // on an earlier tuning file, which may be the very one to be replaced.
        Ok(builder.algorithm(None).reproducible(false).bf16_between_hosts(false).int8_between_hosts(false).tuning(""))
    }

    /// Gives every rank the exit `status` of rank 0, which keeps the store open until they have it.
    pub fn leave(self, status: u8) -> Result<u8> {
        if self.rank() != 0 {
            let status = self.fetch("status", 0)?;
            // Rank 0 may close the store before the answer to this is on its way.
            _ = self.post("gone", &());
            return Ok(status);
        }
        self.post("status", &status)?;
        (1..self.members().len()).try_for_each(|rank| self.fetch::<()>("gone", rank))?;
        Ok(status)
    }

    fn key(&self, name: &str) -> String {
        format!("allhands/survey/{:x}/{name}", self.gathering.roster.job)
    }
}

/// The seconds that a pair takes to swap and add 8 bytes, which is one trip over its link.
pub fn exchange_seconds(pair: &Group) -> allhands::Result<f64> {
    let mut values = [0u32; 2];
    timing::median_seconds(pair, 20, || pair.all_reduce(&mut values, Op::Sum))
}

/// Has a pair swap blocks that are large enough to show its link's bandwidth. Returns their size and the seconds.
pub fn transfer(pair: &Group) -> allhands::Result<(usize, f64)> {
    let mut bytes = 64 << 10;
    loop {
        let (input, mut output) = (vec![1u8; bytes], vec![1u8; 2 * bytes]);
        let mut swap = || {
            pair.barrier()?;
            let start = Instant::now();
            pair.all_gather(&input, &mut output)?;
            let mut seconds = [start.elapsed().as_secs_f64()];
            pair.all_reduce(&mut seconds, Op::Max).map(|()| seconds[0])
        };
        // The best of several, so that one hiccup neither stops the growth nor counts as the result.
        let seconds = swap()?.min(swap()?).min(swap()?);
        if seconds >= TRANSFER_SECONDS || bytes >= MAX_TRANSFER_BYTES {
            return Ok((bytes, seconds));
        }
        bytes *= 4;
    }
}

/// A pair's corner of the store, in which a rank offers the addresses that it would offer in a real job.
struct PairStore {
    inner: PrefixStore,
    addresses: Vec<IpAddr>,
}

impl Store for PairStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.inner.set(key, value)
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<Vec<u8>> {
        self.inner.set_if_absent(key, value)
    }

    fn get(&self, key: &str, patience: Duration) -> io::Result<Option<Vec<u8>>> {
        self.inner.get(key, patience)
    }

    fn local_address(&self) -> Option<IpAddr> {
        self.addresses.first().copied()
    }

    fn is_confined_to_host(&self) -> bool {
        self.addresses.iter().all(IpAddr::is_loopback)
    }
}
