//! Collectives in three phases: inward within each host, across hosts, and outward within each host.
//!
//! Only **carriers** use the network, and no data crosses a host's wire twice. The data is divided into **lanes**,
//! and each host has one carrier for each lane. Where the phases within hosts work on shares, there are as many lanes
//! as the smallest host has ranks. Where they work on the whole vector there is one.

use std::ops::Range;

use crate::Buffer::{self, Input, Output, Scratch};
use crate::forms::{Cut, Form, direct, halving_doubling, ring, tree};
use crate::team::{Member, Team};
use crate::{Collective, Round, Topology};

/// The forms of the three phases.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Levels {
    /// Reduces each lane onto its carrier.
    pub inward: Option<&'static Form>,
    /// The collective itself, among the carriers of one lane.
    pub across: &'static Form,
    /// Spreads each lane from its carrier.
    pub outward: Option<&'static Form>,
}

/// Inward and outward phases that fit together.
const WITHIN_HOSTS: &[(&Form, &Form)] = &[
    (&direct::REDUCE_SCATTER, &direct::ALL_GATHER),
    (&halving_doubling::REDUCE_SCATTER, &halving_doubling::ALL_GATHER),
    (&direct::REDUCE_WHOLE, &direct::BROADCAST),
    (&tree::REDUCE, &tree::BROADCAST),
    (&ring::REDUCE, &ring::BROADCAST),
];

impl Levels {
    pub fn all(collective: Collective) -> impl Iterator<Item = Self> {
        use Collective::*;
        let (has_inward, has_outward, cuts): (_, _, &[Cut]) = match collective {
            AllReduce => (true, true, &[Cut::Shares, Cut::Whole]),
            Barrier => (true, true, &[Cut::Whole]),
            Reduce => (true, false, &[Cut::Whole]),
            Broadcast => (false, true, &[Cut::Whole]),
            ReduceScatter => (true, false, &[Cut::Shares]),
            AllGather => (false, true, &[Cut::Shares]),
            Gather | Scatter | AllToAll | Scan => (false, false, &[]),
        };
        WITHIN_HOSTS.iter().filter(|(inward, _)| cuts.contains(&inward.cut)).flat_map(move |&(inward, outward)| {
            let (inward, outward) = (has_inward.then_some(inward), has_outward.then_some(outward));
            Form::all(collective).map(move |across| Self { inward, across, outward })
        })
    }

    pub fn within(&self) -> impl Iterator<Item = &'static Form> + use<> {
        self.inward.into_iter().chain(self.outward)
    }

    pub fn lanes(&self, topology: &Topology) -> usize {
        if self.within().all(|form| form.cut == Cut::Shares) { topology.smallest_host } else { 1 }
    }

    pub fn blocks(&self, topology: &Topology) -> usize {
        if self.across.collective.is_sliced() {
            self.lanes(topology) * self.across.blocks(topology.hosts())
        } else {
            topology.ranks()
        }
    }

    pub fn rounds(&self, topology: &Topology) -> usize {
        rounds_within(self.inward, topology)
            + self.across.load(topology.hosts()).rounds
            + usize::from(self.hands_over(topology))
            + rounds_within(self.outward, topology)
    }

    pub fn write(&self, rank: usize, root: usize, topology: &Topology, rounds: &mut Vec<Round>) {
        let layout = Layout { levels: self, topology, root, lanes: self.lanes(topology) };
        let host = topology.host_of[rank];
        let neighbours = &topology.hosts[host];
        let lane = (0..layout.lanes).find(|&lane| layout.carrier(host, lane) == rank);
        // Whether this host has ranks that own a block and carry no lane.
        let passengers = self.hands_over(topology) && neighbours.len() > layout.lanes;
        let mut run = |form: &Form, members, first_round, input, output| {
            let mut team = Team::new(members, rank, root, rounds);
            (team.first_round, team.input, team.output) = (first_round, input, output);
            form.write(&mut team);
        };
        let mut round = 0;
        let mut data: Buffer = Input;

        if let Some(inward) = self.inward {
            if neighbours.len() > 1 {
                run(inward, layout.host_team(host), round, data, Scratch);
                data = Scratch;
            }
            round += rounds_within(self.inward, topology);
        } else if self.hands_over(topology) {
            if passengers {
                run(&direct::GATHER, layout.lane_mates(rank), round, data, Output);
                data = Output;
            }
            round += 1;
        }

        let result = if passengers && self.outward.is_none() { Scratch } else { Output };
        if let Some(lane) = lane {
            run(self.across, layout.lane_team(lane), round, data, result);
        }
        round += self.across.load(topology.hosts()).rounds;

        if let Some(outward) = self.outward {
            if neighbours.len() > 1 {
                let broadcasting = self.across.collective == Collective::Broadcast && rank == root;
                run(outward, layout.host_team(host), round, if broadcasting { Input } else { result }, Output);
            }
        } else if passengers {
            run(&direct::SCATTER, layout.lane_mates(rank), round, result, Output);
        }
    }

    /// Whether some rank owns a block but carries no lane, so that it takes a round to pass the block between them.
    fn hands_over(&self, topology: &Topology) -> bool {
        !self.across.collective.is_sliced() && topology.largest_host > topology.smallest_host
    }
}

/// How many rounds a phase within hosts takes on the slowest of them.
fn rounds_within(form: Option<&Form>, topology: &Topology) -> usize {
    form.filter(|_| topology.largest_host > 1).map_or(0, |form| form.load(topology.largest_host).rounds)
}

/// Who carries which blocks.
struct Layout<'a> {
    levels: &'a Levels,
    topology: &'a Topology,
    root: usize,
    lanes: usize,
}

impl Layout<'_> {
    fn carrier(&self, host: usize, lane: usize) -> usize {
        let rooted_here = self.levels.across.collective.is_rooted() && self.topology.host_of[self.root] == host;
        if rooted_here { self.root } else { self.topology.hosts[host][lane] }
    }

    /// The blocks of `lane` that belong to `host` in the phase across hosts.
    fn share(&self, host: usize, lane: usize) -> Vec<Range<usize>> {
        let across = self.levels.across;
        if across.collective.is_sliced() {
            let lane_blocks = across.blocks(self.topology.hosts());
            let block = lane * lane_blocks + host;
            Vec::from_iter((host < lane_blocks).then_some(block..block + 1))
        } else {
            self.owners(host, lane).map(|rank| rank..rank + 1).collect()
        }
    }

    /// The ranks of `host` whose own blocks travel in `lane`, starting with its carrier.
    fn owners(&self, host: usize, lane: usize) -> impl Iterator<Item = usize> {
        self.topology.hosts[host].iter().copied().skip(lane).step_by(self.lanes)
    }

    /// One host's ranks. Each carrier's share is its whole lane.
    fn host_team(&self, host: usize) -> Vec<Member> {
        let lane_blocks = |lane| (0..self.topology.hosts()).flat_map(|host| self.share(host, lane)).collect();
        let member = |(index, &rank)| {
            let share = if index < self.lanes { lane_blocks(index) } else { Vec::new() };
            Member { rank, share, weight: 1 }
        };
        self.topology.hosts[host].iter().enumerate().map(member).collect()
    }

    /// One lane's carriers, each standing for its host.
    fn lane_team(&self, lane: usize) -> Vec<Member> {
        let member = |(host, ranks): (usize, &Vec<usize>)| Member {
            rank: self.carrier(host, lane),
            share: self.share(host, lane),
            weight: ranks.len(),
        };
        self.topology.hosts.iter().enumerate().map(member).collect()
    }

    /// The ranks of one host whose blocks travel in the same lane as that of `rank`.
    fn lane_mates(&self, rank: usize) -> Vec<Member> {
        let host = self.topology.host_of[rank];
        let lane = self.topology.hosts[host].partition_point(|&other| other < rank) % self.lanes;
        self.owners(host, lane).map(|rank| Member::new(rank, rank..rank + 1)).collect()
    }
}
