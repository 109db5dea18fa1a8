//! What a schedule is predicted to cost.
//!
//! Only arithmetic that IEEE 754 defines exactly is used, so every machine computes the same bits and all ranks make
//! the same choice.

use serde::{Deserialize, Serialize};

use crate::forms::{Cut, Form};
use crate::load::{Flow, Load, ceil_log2};
use crate::recipe::Recipe;
use crate::segments::{Pipelining, Segments};
use crate::topology::LinkKind;
use crate::{Collective, Topology};

/// The share of shared memory's latency that one-way traffic does not pay, since its slots are fetched ahead.
const PREFETCHED: f64 = 0.7;

/// The constants from which times are predicted. All ranks of a group must use equal ones.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CostModel {
    /// Shared memory. Its bandwidth is that of one copy, into it or out of it.
    pub shared_memory: LinkCost,
    /// TCP within a host.
    pub loopback: LinkCost,
    /// TCP between hosts. Its bandwidth is that of a host's wire in each direction, which its ranks share.
    pub network: LinkCost,
    /// How fast an operand is reduced, beyond the time that it takes to arrive.
    pub reduce_bytes_per_second: f64,
    /// How fast a rank copies its own memory.
    pub copy_bytes_per_second: f64,
    /// What a round costs in addition where ranks outnumber cores, since each must wait for its turn.
    pub crowded_round_seconds: f64,
    /// How many ranks are taken to share a core there.
    pub crowded_ranks_per_core: f64,
}

/// The constants of one kind of link.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct LinkCost {
    /// The wait in each round, which the round's frames share.
    pub latency_seconds: f64,
    /// The work of sending and receiving one frame.
    pub message_seconds: f64,
    /// The bandwidth.
    pub bytes_per_second: f64,
    /// The fraction by which a transfer slows each time that the connections that share it double.
    pub contention: f64,
    /// The largest allreduce for which two ranks do best to exchange whole buffers.
    pub exchange_bytes: u64,
}

impl Default for CostModel {
    fn default() -> Self {
        Self {
            shared_memory: LinkCost {
                latency_seconds: 0.3e-6,
                message_seconds: 0.12e-6,
                bytes_per_second: 10e9,
                contention: 0.03,
                exchange_bytes: 128 << 10,
            },
            loopback: LinkCost {
                latency_seconds: 3e-6,
                message_seconds: 5e-6,
                bytes_per_second: 4e9,
                contention: 0.02,
                exchange_bytes: 512 << 10,
            },
            network: LinkCost {
                latency_seconds: 25e-6,
                message_seconds: 5e-6,
                bytes_per_second: 1.25e9,
                contention: 0.05,
                exchange_bytes: 512 << 10,
            },
            reduce_bytes_per_second: 16e9,
            copy_bytes_per_second: 8e9,
            crowded_round_seconds: 10e-6,
            crowded_ranks_per_core: 4.0,
        }
    }
}

impl CostModel {
    pub(crate) fn link(&self, kind: LinkKind) -> &LinkCost {
        match kind {
            LinkKind::SharedMemory => &self.shared_memory,
            LinkKind::Loopback => &self.loopback,
            LinkKind::Network => &self.network,
        }
    }

    /// The predicted time of a whole call. It is infinite where the constants make no sense.
    pub(crate) fn seconds(
        &self,
        collective: Collective,
        phases: &Phases,
        segments: &Segments,
        topology: &Topology,
    ) -> f64 {
        let times = phases.iter().map(|phase| self.phase_seconds(phase, segments, topology.crowded));
        let (slowest, sum) = times.fold((0.0, 0.0), |(slowest, sum), time| (time.max(slowest), sum + time));
        // The slowest phase sets the pace, and hides the others but for the first wave. On one host all are work for
        // the same cores.
        let exposed = if topology.hosts() > 1 { segments.wave_fraction() } else { 1.0 };
        let communication = slowest + (sum - slowest) * exposed;

        let ranks = topology.ranks();
        let keeps_own_block = match collective {
            Collective::Broadcast => false,
            _ if collective.reduces() => ranks == 1,
            _ => true,
        };
        let kept_bytes = if keeps_own_block { segments.vector_bytes / ranks as f64 } else { 0.0 };
        let seconds = communication + kept_bytes / self.copy_bytes_per_second;
        if seconds.is_nan() { f64::INFINITY } else { seconds }
    }

    fn phase_seconds(&self, phase: &Phase, segments: &Segments, crowded: bool) -> f64 {
        let Phase { load, kind, .. } = *phase;
        if load.peers == 0 {
            return 0.0;
        }
        let link = self.link(kind);
        let (wait, slowdown) = match crowded {
            true => (self.crowded_round_seconds, (load.activity * self.crowded_ranks_per_core).max(1.0)),
            false => (0.0, 1.0),
        };

        let bytes = segments.vector_bytes * phase.fraction;
        let volume = match kind {
            LinkKind::SharedMemory => load.copied * slowdown,
            // A chain's ranks both read and write each byte, where a tree's root only writes.
            LinkKind::Loopback if matches!(load.flow, Flow::Pipeline { stages: 1.. }) => 2.0 * load.moved * slowdown,
            LinkKind::Loopback => load.moved * slowdown,
            LinkKind::Network => load.moved * phase.wire_users,
        };
        let contention = 1.0 + link.contention * ceil_log2(load.streams) as f64;
        let transfer = bytes * volume * contention / link.bytes_per_second;
        let framing = segments.count as f64 * load.frames as f64 * link.message_seconds;
        let work = transfer + (framing + bytes * load.reduced / self.reduce_bytes_per_second) * slowdown;

        let latency = load.rounds as f64 * (link.latency_seconds + wait);
        match load.flow {
            Flow::Lockstep => work + latency * segments.waves(),
            Flow::Pipeline { stages } => {
                let draining = work * stages as f64 * segments.wave_fraction();
                let hidden = if kind == LinkKind::SharedMemory { PREFETCHED * link.latency_seconds } else { 0.0 };
                work + draining + latency - load.rounds as f64 * hidden + wait * (segments.waves() - 1.0)
            }
        }
    }
}

/// A recipe's loads, each on its kind of link: inward, across and outward.
pub(crate) struct Phases([Option<Phase>; 3]);

#[derive(Clone, Copy)]
struct Phase {
    load: Load,
    kind: LinkKind,
    /// The multiple of the vector to which the load's volumes apply.
    fraction: f64,
    /// How many ranks' worth of that load crosses the busiest host's wire.
    wire_users: f64,
}

impl Phases {
    pub fn of(recipe: &Recipe, topology: &Topology) -> Self {
        let levels = match recipe {
            Recipe::Flat(form) => return Self([None, Some(Phase::flat(form, topology)), None]),
            Recipe::Hierarchical(levels) => levels,
        };
        let lanes = levels.lanes(topology) as f64;
        let within = |form: &Form| Phase {
            load: form.load(topology.largest_host),
            kind: LinkKind::within_hosts(topology),
            // Where only some ranks carry a lane, their shares are that much larger.
            fraction: if form.cut == Cut::Shares { topology.largest_host as f64 / lanes } else { 1.0 },
            wire_users: 0.0,
        };
        let load = levels.across.load(topology.hosts());
        let across = Phase { load, kind: LinkKind::Network, fraction: 1.0 / lanes, wire_users: lanes };
        Self([levels.inward.map(within), Some(across), levels.outward.map(within)])
    }

    /// At most how many TCP connections a rank needs. The phases within a host use the same ones.
    pub fn tcp_peers(&self) -> usize {
        self.peers(LinkKind::Loopback) + self.peers(LinkKind::Network)
    }

    /// At most how many links in shared memory a rank needs.
    pub fn mapped_peers(&self) -> usize {
        self.peers(LinkKind::SharedMemory)
    }

    fn peers(&self, kind: LinkKind) -> usize {
        self.iter().filter(|phase| phase.kind == kind).map(|phase| phase.load.peers).max().unwrap_or(0)
    }

    pub fn pipelining(&self) -> Pipelining {
        if self.iter().any(|phase| matches!(phase.load.flow, Flow::Pipeline { stages: 1.. })) {
            Pipelining::Chain
        } else if self.peers(LinkKind::Network) > 0 && self.iter().filter(|phase| phase.load.peers > 0).count() > 1 {
            Pipelining::Levels
        } else {
            Pipelining::None
        }
    }

    fn iter(&self) -> impl Iterator<Item = &Phase> {
        self.0.iter().flatten()
    }
}

impl Phase {
    fn flat(form: &Form, topology: &Topology) -> Self {
        let ranks = topology.ranks();
        let load = form.load(ranks);
        // Of a host's ranks, those at work use the wire for the fraction of their peers that is elsewhere.
        let users = |here: usize| here as f64 * load.activity * (ranks - here) as f64 / (ranks - 1).max(1) as f64;
        let wire_users = if form.follows_hosts() { 1.0 } else { users(topology.largest_host).max(1.0) };
        Self { load, kind: LinkKind::slowest(topology), fraction: 1.0, wire_users }
    }
}
