//! Starts ranks that fail again, as newcomers to their job.

use std::collections::HashMap;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io, thread};

use allhands_transport::elastic::{latecomer_key, listing_key};
use allhands_transport::rendezvous::open_store;
use allhands_transport::store::Store;
use anyhow::{Context, Result};
use tempfile::TempDir;

use super::process_tree::ProcessTree;

const STORE_PATIENCE: Duration = Duration::from_secs(10);
/// How often, and at what intervals, the store is asked for the job's list of members. That shows that an elastic job
/// has formed, but is written a moment later.
const LOOKS: usize = 40;
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

/// It holds the ranks' ends of their output pipes open, so it must be dropped before those can end.
#[derive(Default)]
pub struct Restarts {
    left: usize,
    /// By rank.
    commands: Vec<Command>,
    /// Where the ranks meet, if there may be restarts. Unlike a port, it outlasts them.
    store: Option<Arc<dyn Store>>,
    folder: Option<TempDir>,
    /// What the keys of interest held before, since a store may have served earlier jobs.
    earlier: HashMap<String, Option<Vec<u8>>>,
}

impl Restarts {
    pub fn new(count: usize) -> Result<Self> {
        if count == 0 {
            return Ok(Self::default());
        }
        let (name, folder) = match env::var("ALLHANDS_STORE").ok().filter(|name| !name.trim().is_empty()) {
            Some(name) => (name, None),
            None => {
                let folder = TempDir::with_prefix("allhands-").context("cannot make a store")?;
                (folder.path().to_string_lossy().into(), Some(folder))
            }
        };
        let store = Some(open_store(name.trim(), STORE_PATIENCE, &|| false)?);
        let mut restarts = Self { left: count, store, folder, ..Self::default() };
        restarts.remember(listing_key(""));
        Ok(restarts)
    }

    /// Readies a rank's command for its first start.
    pub fn prepare(&self, command: &mut Command) {
        command.envs(self.folder.iter().map(|folder| ("ALLHANDS_STORE", folder.path())));
        if self.store.is_some() {
            // Left by an outer torchrun, these would become part of the keys.
            command.env_remove("TORCHELASTIC_RUN_ID").env_remove("TORCHELASTIC_RESTART_COUNT");
        }
    }

    /// Takes the command of the next rank.
    pub fn keep(&mut self, mut command: Command) {
        if self.store.is_some() {
            command.env("ALLHANDS_JOIN", "1");
            self.commands.push(command);
        }
    }

    /// Gives the new process's id, unless the restarts are used up or there is no elastic job to join.
    pub fn restart(&mut self, rank: usize, processes: &ProcessTree) -> Option<io::Result<u32>> {
        let left = self.left.checked_sub(1)?;
        if !self.has_job_formed() {
            return None;
        }
        self.left = left;
        self.remember(latecomer_key("", rank));
        Some(processes.spawn(&mut self.commands[rank]))
    }

    /// Whether `rank` was restarted, and the job had ended or did not admit it in time.
    pub fn came_too_late(&self, rank: usize) -> bool {
        self.has_changed(&latecomer_key("", rank))
    }

    fn has_job_formed(&self) -> bool {
        (0..LOOKS).any(|look| {
            if look > 0 {
                thread::sleep(LOOK_INTERVAL);
            }
            self.has_changed(&listing_key(""))
        })
    }

    fn remember(&mut self, key: String) {
        let value = self.read(&key);
        self.earlier.insert(key, value);
    }

    fn has_changed(&self, key: &str) -> bool {
        self.earlier.get(key).is_some_and(|earlier| self.read(key).is_some_and(|value| Some(value) != *earlier))
    }

    fn read(&self, key: &str) -> Option<Vec<u8>> {
        self.store.as_ref()?.get(key, Duration::ZERO).ok()?
    }
}
