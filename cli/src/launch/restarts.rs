//! Starts ranks that fail again, as newcomers to their job.

use std::io;
use std::process::Command;

use tempfile::TempDir;

use super::family::Family;

/// It holds the ranks' ends of their output pipes open, so it must be dropped before those can end.
pub struct Restarts {
    left: usize,
    /// By rank, if there may be restarts.
    commands: Vec<Command>,
    /// Where the ranks meet. Unlike a port, it still tells a newcomer something once the job has ended.
    store: Option<TempDir>,
}

impl Restarts {
    pub fn new(count: usize) -> io::Result<Self> {
        let needs_store = count > 0 && std::env::var_os("ALLHANDS_STORE").is_none_or(|store| store.is_empty());
        let store = needs_store.then(|| TempDir::with_prefix("allhands-")).transpose()?;
        Ok(Self { left: count, commands: Vec::new(), store })
    }

    /// Readies a rank's command for its first start.
    pub fn prepare(&self, command: &mut Command) {
        command.envs(self.store.iter().map(|store| ("ALLHANDS_STORE", store.path())));
    }

    /// Takes the command of the next rank.
    pub fn keep(&mut self, mut command: Command) {
        if self.left > 0 {
            command.env("ALLHANDS_JOIN", "1");
            self.commands.push(command);
        }
    }

    /// Gives the new process's id, unless the restarts are used up.
    pub fn restart(&mut self, rank: usize, family: &Family) -> Option<io::Result<u32>> {
        self.left = self.left.checked_sub(1)?;
        Some(family.spawn(&mut self.commands[rank]))
    }
}
