//! These are unit tests so that they can reach every form, and not only those that the cost model picks.

mod choices;
mod faults;
mod names;
mod proofs;
mod traffic;

use std::collections::BTreeSet;

use crate::recipe::Recipe;
use crate::{Algorithm, Collective, CostModel, Plan, Request, Schedule, Topology};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// `hosts` hosts of `each` consecutive ranks, with shared memory.
fn cluster(hosts: usize, each: usize) -> Topology {
    layout(hosts * each, |rank| rank / each)
}

fn layout(ranks: usize, host_of: impl Fn(usize) -> usize) -> Topology {
    Topology::new(&Vec::from_iter((0..ranks).map(host_of)), true, false)
}

fn choose(request: &Request, topology: &Topology) -> Plan {
    CostModel::default().choose(request, topology)
}

fn forced(collective: Collective, algorithm: Algorithm, bytes: u64) -> Request {
    Request { forced: Some(algorithm), ..Request::new(collective, bytes) }
}

fn plan(recipe: Recipe, request: &Request, topology: &Topology) -> Plan {
    CostModel::default().plan(recipe, &request.normalised(topology.ranks()), topology, 1)
}

/// The most peers that any rank sends to or receives from, among the pairs that `counts`.
fn most_peers(schedules: &[Schedule], counts: impl Fn(usize, usize) -> bool) -> usize {
    let peers = |(rank, schedule): (usize, &Schedule)| {
        let all = schedule.rounds.iter().flat_map(|round| round.readers().chain(round.writers()));
        BTreeSet::from_iter(all.filter(|&peer| counts(rank, peer))).len()
    };
    schedules.iter().enumerate().map(peers).max().unwrap()
}

fn schedules(plan: &Plan, topology: &Topology) -> Vec<Schedule> {
    (0..topology.ranks()).map(|rank| plan.schedule(rank, topology)).collect()
}
