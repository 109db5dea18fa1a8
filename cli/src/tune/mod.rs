//! `allhands tune`.

mod fit;

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use allhands::tuning;
use allhands_algorithms::CostModel;
use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use self::fit::Kind;
use crate::job::{Invocation, Job, Role};
use crate::status::SUCCESS;
use crate::survey::Survey;
use crate::units;

/// Measure a cluster, and write the cost constants by which later jobs choose algorithms
///
/// Start it as you would start the job. Jobs load the file that ALLHANDS_TUNING names.
#[derive(clap::Args)]
pub struct Options {
    /// The file that rank 0 writes
    #[arg(short, long, value_name = "FILE", default_value = "allhands-tuning.json")]
    output: PathBuf,
    #[command(flatten)]
    job: Job,
}

pub fn main(options: &Options, invocation: &Invocation) -> Result<u8> {
    let survey = match options.job.role(invocation)? {
        Role::Launcher(ranks) => {
            ensure!(ranks > 1, "tune needs two ranks");
            draft(&options.output)?;
            return options.job.start(ranks, invocation);
        }
        Role::Rank(builder) => Survey::join(*builder)?,
    };
    ensure!(survey.members().len() > 1, "tune needs two ranks");

    let links = links(&survey);
    if survey.rank() != 0 {
        for (kind, _) in links.into_iter().filter(|&(_, peer)| peer == survey.rank()) {
            fit::measure(&survey, 0, kind)?;
        }
    } else {
        lead(&survey, &links, &options.output)?;
    }
    survey.leave(SUCCESS)
}

/// One link of each kind that the job has, from rank 0 to a peer.
fn links(survey: &Survey) -> Vec<(Kind, usize)> {
    let neighbour = survey.hosts[0].get(1).copied();
    let sharer = neighbour.filter(|&neighbour| survey.shares_memory(0, neighbour));
    let remote = survey.hosts.get(1).map(|ranks| ranks[0]);
    let kinds = [(Kind::SharedMemory, sharer), (Kind::Loopback, neighbour), (Kind::Network, remote)];
    kinds.into_iter().filter_map(|(kind, peer)| Some((kind, peer?))).collect()
}

fn lead(survey: &Survey, links: &[(Kind, usize)], path: &Path) -> Result<()> {
    // A file that cannot be written is better found before the measuring.
    draft(path)?;
    let mut costs = CostModel::default();
    costs.copy_bytes_per_second = fit::copy_bytes_per_second();
    let cores = survey.cores(0);
    if cores.share() == 0 {
        costs.crowded_ranks_per_core = cores.ranks as f64 / cores.count.max(1) as f64;
    }
    let mut summary = String::new();
    for &(kind, peer) in links {
        let times = fit::measure(survey, peer, kind).with_context(|| format!("{kind} to rank {peer}"))?;
        times.apply(kind, &mut costs);
        let (latency, rate) = (units::seconds(times.exchange_seconds), units::rate(times.bytes_per_second()));
        summary += &format!("{kind} to rank {peer}: {latency}, {rate} each way\n");
    }

    let (mut file, target) = draft(path)?;
    (file.write_all(tuning::render(&costs).as_bytes()).and_then(|()| file.as_file().sync_all()))
        .and_then(|()| Ok(file.persist(&target)?))
        .with_context(|| format!("cannot write {path:?}"))?;
    Ok(writeln!(io::stdout(), "{summary}To use it, give every rank ALLHANDS_TUNING={}", target.display())?)
}

/// A temporary file, and the path that it is to replace in one step, so that no job loads half a file.
fn draft(path: &Path) -> Result<(NamedTempFile, PathBuf)> {
    let failed = || format!("cannot write {path:?}");
    let target = fs::canonicalize(path).or_else(|_| path::absolute(path)).with_context(failed)?;
    ensure!(target.is_file() || !target.exists(), "{}: it is not a regular file", failed());
    let folder = target.parent().with_context(failed)?;
    let file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    Ok((file.with_context(failed)?, target))
}
