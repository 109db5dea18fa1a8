//! `allhands explain`.

mod cause;
mod group;
mod records;
mod report;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};

use self::group::Group;
use self::records::{Found, Record};
use crate::status::SUCCESS;

/// Say from a job's flight records which rank held up which call, or where the calls first differed
///
/// With ALLHANDS_FLIGHT_RECORDER, each rank writes a record on its own host when a group fails. Copy them to one place.
#[derive(clap::Args)]
pub struct Options {
    /// Flight records, or folders that have them at any depth
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn main(Options { paths }: &Options) -> Result<u8> {
    let Found { records, problems } = Found::under(paths);
    for problem in &problems {
        writeln!(io::stderr(), "allhands: {problem:#}")?;
    }
    ensure!(!records.is_empty(), "found no flight record; ranks write them if ALLHANDS_FLIGHT_RECORDER names a folder");

    let mut jobs = BTreeMap::<_, Vec<&Record>>::new();
    records.iter().for_each(|record| jobs.entry(&record.job).or_default().push(record));
    let mut jobs: Vec<_> = jobs.into_iter().map(|(id, records)| (id, Group::all_in(&records))).collect();
    // The latest job comes last, next to the prompt.
    jobs.sort_by(|(_, one), (_, other)| one[0].earliest.unix_seconds.total_cmp(&other[0].earliest.unix_seconds));
    let reports: Vec<_> = jobs.iter().map(|(id, groups)| report::job(id, groups)).collect();
    io::stdout().write_all(reports.join("\n").as_bytes())?;
    ensure!(problems.is_empty(), "the report leaves out what could not be read");
    Ok(SUCCESS)
}
