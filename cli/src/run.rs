//! `allhands run`.

use std::ffi::OsString;

use anyhow::Result;

use crate::job::parse_ranks;
use crate::launch::Launch;

/// Start a program once for each rank, on this host
///
/// Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR, MASTER_PORT and ALLHANDS_TOKEN.
/// OMP_NUM_THREADS, unless it is set, is the rank's share of the cores. When one rank fails the others are ended, and
/// its exit status becomes this command's.
#[derive(clap::Args)]
pub struct Options {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "P", value_parser = parse_ranks)]
    ranks: usize,
    /// Let the other ranks go on when one fails
    #[arg(long)]
    keep_going: bool,
    /// Start a rank that fails again, as a newcomer to an elastic job, up to N times in all
    #[arg(long, value_name = "N", default_value_t = 0)]
    restarts: usize,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn main(Options { ranks, keep_going, restarts, command }: Options) -> Result<u8> {
    Launch { command, ranks, keep_going, restarts, labels: true, bind: false }.run()
}
