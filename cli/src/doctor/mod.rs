//! `allhands doctor`.

mod findings;
mod links;
mod report;

use allhands_transport::os;
use anyhow::Result;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use self::findings::Severity;
use self::links::Link;
use self::report::Report;
use crate::job::{Invocation, Job, Role};
use crate::survey::Survey;
use crate::{FAILURE, SUCCESS};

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

/// What a host's first rank finds there.
#[derive(Serialize, Deserialize)]
struct Host {
    name: String,
    ranks: Vec<usize>,
    /// Those that it offers to other hosts, best first.
    addresses: Vec<String>,
    cores: usize,
    /// The ranks that use those cores, which in containers can be more than the host's own.
    ranks_on_cores: usize,
    instruction_set: String,
    shared_memory: bool,
    cuda_devices: usize,
    /// The hard limit, up to which allhands raises the soft one.
    descriptor_limit: Option<u64>,
    /// The lesser of the sizes to which a TCP connection's two buffers may grow.
    tcp_buffer_bytes: Option<u64>,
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

impl Host {
    fn inspect(survey: &Survey, ranks: &[usize]) -> Self {
        let (member, able) = (&survey.members()[survey.rank()], allhands::capabilities());
        let cores = survey.cores(survey.rank());
        Self {
            name: member.host_name.clone(),
            ranks: ranks.into(),
            addresses: member.addresses.iter().map(|address| address.ip().to_string()).collect(),
            cores: cores.count,
            ranks_on_cores: cores.ranks,
            instruction_set: able.instruction_set.into(),
            shared_memory: able.shared_memory,
            cuda_devices: able.cuda_devices,
            descriptor_limit: getrlimit(Resource::Nofile).maximum,
            tcp_buffer_bytes: os::tcp_buffer_limit_bytes(),
        }
    }
}
