//! Where the ranks are.

use std::collections::BTreeMap;

/// The layout of a group's ranks on hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// Each host's ranks, rising. Hosts are in the order of their lowest ranks.
    pub(crate) hosts: Vec<Vec<usize>>,
    /// Each rank's index in `hosts`.
    pub(crate) host_of: Vec<usize>,
    pub(crate) smallest_host: usize,
    pub(crate) largest_host: usize,
    pub(crate) shared_memory: bool,
    pub(crate) crowded: bool,
    pub(crate) threads: usize,
}

impl Topology {
    /// Describes a group whose rank `r` is on host `hosts[r]`, in any numbering. An empty list counts as one rank.
    ///
    /// `shared_memory` says whether the ranks of one host use it, and `crowded` whether ranks outnumber cores on
    /// some host.
    pub fn new(hosts: &[usize], shared_memory: bool, crowded: bool) -> Self {
        let labels = if hosts.is_empty() { &[0] } else { hosts };
        let mut indices = BTreeMap::new();
        let mut hosts: Vec<Vec<usize>> = Vec::new();
        let mut host_of = Vec::with_capacity(labels.len());
        for (rank, label) in labels.iter().enumerate() {
            let host = *indices.entry(label).or_insert_with(|| {
                hosts.push(Vec::new());
                hosts.len() - 1
            });
            hosts[host].push(rank);
            host_of.push(host);
        }
        let smallest_host = hosts.iter().map(Vec::len).fold(usize::MAX, usize::min);
        let largest_host = hosts.iter().map(Vec::len).fold(0, usize::max);
        Self { hosts, host_of, smallest_host, largest_host, shared_memory, crowded, threads: 1 }
    }

    /// Says that every rank has the cores for this many `threads`, which share its large copies and reductions.
    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads: threads.max(1), ..self }
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.host_of.len()
    }

    /// The number of hosts.
    pub fn hosts(&self) -> usize {
        self.hosts.len()
    }

    /// Whether every two ranks share memory.
    pub fn is_all_shared_memory(&self) -> bool {
        matches!(LinkKind::slowest(self), LinkKind::SharedMemory)
    }

    /// Whether two ranks are on one host.
    ///
    /// # Panics
    ///
    /// If the topology has no such ranks.
    pub fn share_a_host(&self, first: usize, second: usize) -> bool {
        self.host_of[first] == self.host_of[second]
    }

    /// Whether there are several hosts, and one of them has several ranks.
    pub(crate) fn has_levels(&self) -> bool {
        self.hosts() > 1 && self.largest_host > 1
    }
}

/// What joins two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkKind {
    SharedMemory,
    Loopback,
    Network,
}

impl LinkKind {
    /// The slowest kind that a group has.
    pub fn slowest(topology: &Topology) -> Self {
        if topology.hosts() > 1 { Self::Network } else { Self::within_hosts(topology) }
    }

    pub fn within_hosts(topology: &Topology) -> Self {
        if topology.shared_memory { Self::SharedMemory } else { Self::Loopback }
    }
}
