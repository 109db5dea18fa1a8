//! How the commands that measure get their ranks: from a launcher, or by starting this program again.

use std::ffi::OsString;

use allhands::{Builder, Group, Transport};
use anyhow::Result;

use crate::launch::Launch;

/// The most ranks that are started on one host, or planned for.
pub const MAX_RANKS: usize = 4096;
const DEFAULT_RANKS: usize = 2;

/// How this process was started.
pub struct Invocation {
    pub args: Vec<OsString>,
    pub relaunch: Vec<OsString>,
    /// Whether it is a rank that [`Job::start`] started.
    pub is_rank: bool,
}

/// The flags that say which ranks take part.
#[derive(clap::Args)]
pub struct Job {
    /// Start this many ranks on this host [default: join the job in the environment, or start 2 if there is none]
    #[arg(long, value_name = "P", value_parser = parse_ranks)]
    ranks: Option<usize>,
    /// Do not pin the ranks that are started to cores of their own
    #[arg(long)]
    no_bind: bool,
    /// auto, which uses shared memory within a host, or tcp [default: ALLHANDS_TRANSPORT, or auto]
    #[arg(long)]
    pub transport: Option<Transport>,
}

/// What this process is to do.
pub enum Role {
    /// Start this many ranks.
    Launcher(usize),
    /// Join a job.
    Rank(Box<Builder>),
}

impl Job {
    pub fn role(&self, invocation: &Invocation) -> Result<Role> {
        if let (Some(ranks), false) = (self.ranks, invocation.is_rank) {
            return Ok(Role::Launcher(ranks));
        }
        Ok(match (Builder::try_from_env()?, self.transport) {
            (Some(builder), Some(transport)) => Role::Rank(builder.transport(transport).into()),
            (Some(builder), None) => Role::Rank(builder.into()),
            (None, _) => Role::Launcher(DEFAULT_RANKS),
        })
    }

    /// Runs the same command as `ranks` ranks, and returns the exit status.
    pub fn start(&self, ranks: usize, invocation: &Invocation) -> Result<u8> {
        let command = [&invocation.relaunch[..], &["--as-rank".into()], &invocation.args].concat();
        Launch { command, ranks, keep_going: false, restarts: 0, labels: false, bind: !self.no_bind }.run()
    }
}

pub fn parse_ranks(text: &str) -> Result<usize, String> {
    let ranks = text.trim().parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("expected a whole number from 1 to {MAX_RANKS}"))
}

/// Those of the group's ranks whose host has the same name as this rank's.
pub fn neighbours(group: &Group) -> impl Iterator<Item = usize> {
    (0..group.size()).filter(|&rank| group.host_name(rank) == group.host_name(group.rank()))
}
