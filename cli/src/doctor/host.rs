//! One host's part of the report.

use allhands_transport::os;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use crate::survey::Survey;

/// What a host's first rank finds there.
#[derive(Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub ranks: Vec<usize>,
    /// Those that it offers to other hosts, best first.
    pub addresses: Vec<String>,
    pub cores: usize,
    /// The ranks that use those cores, which in containers can be more than the host's own.
    pub ranks_on_cores: usize,
    pub instruction_set: String,
    pub shared_memory: bool,
    pub cuda_devices: usize,
    /// The hard limit, up to which allhands raises the soft one.
    pub descriptor_limit: Option<u64>,
    /// The lesser of the sizes to which a TCP connection's two buffers may grow.
    pub tcp_buffer_bytes: Option<u64>,
}

impl Host {
    pub fn inspect(survey: &Survey, ranks: &[usize]) -> Self {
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
