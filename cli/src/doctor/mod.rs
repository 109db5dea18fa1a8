//! `allhands doctor`.

mod findings;
mod host;
mod links;
mod report;

use anyhow::Result;

use self::findings::Severity;
use self::host::Host;
use self::links::Link;
use self::report::Report;
use crate::job::{Invocation, Job, Role};
use crate::status::{FAILURE, SUCCESS};
use crate::survey::Survey;

/// Check the hosts of a job and the links between them
///
/// Start it on every host as you would start the job. Rank 0 prints the hosts, the latency and bandwidth of the links,
/// and what to change. The exit status is 1 if a job could not run.
#[derive(clap::Args)]
pub struct Options {
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    job: Job,
}

pub fn main(options: &Options, invocation: &Invocation) -> Result<u8> {
    let survey = match options.job.role(invocation)? {
        Role::Launcher(ranks) => return options.job.start(ranks, invocation),
        Role::Rank(builder) => Survey::join(*builder)?,
    };
    let links = links::probe(&survey, options.job.transport)?;
    if let Some(ranks) = survey.hosts.iter().find(|ranks| ranks[0] == survey.rank()) {
        survey.post("results", &(Host::inspect(&survey, ranks), links))?;
    }
    if survey.rank() != 0 {
        return survey.leave(SUCCESS);
    }

    let results = survey.hosts.iter().map(|ranks| survey.fetch::<(Host, Vec<Link>)>("results", ranks[0]));
    let (hosts, links): (Vec<_>, Vec<_>) = results.collect::<Result<_>>()?;
    let mut links: Vec<_> = links.into_iter().flatten().collect();
    links.sort_by_key(|link| link.ranks);
    let findings = findings::of(&hosts, &links);
    let status = if findings.iter().any(|finding| finding.severity == Severity::Error) { FAILURE } else { SUCCESS };
    let printed = Report { hosts, links, findings }.print(options.json);
    let status = survey.leave(status);
    printed?;
    status
}
