//! `allhands merge`.

use std::path::PathBuf;

use anyhow::Result;

use crate::status::SUCCESS;

/// Join the files of a timeline that a failure has split
///
/// With ALLHANDS_TIMELINE, rank 0 writes all ranks' calls to one file. Once a rank has died, the others go on in files
/// of their own, which are on the same clock.
#[derive(clap::Args)]
pub struct Options {
    /// The file to make, which must not exist
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The timeline files of one job, in any order
    #[arg(required = true, value_name = "FILE")]
    parts: Vec<PathBuf>,
}

pub fn main(Options { output, parts }: &Options) -> Result<u8> {
    allhands::merge_timelines(parts, output)?;
    Ok(SUCCESS)
}
