//! These are unit tests so that they can reach every form, and not only those that the cost model picks.

mod proofs;

use crate::recipe::Recipe;
use crate::{CostModel, Plan, Request, Schedule, Topology};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// `hosts` hosts of `each` consecutive ranks, with shared memory.
fn cluster(hosts: usize, each: usize) -> Topology {
    layout(hosts * each, |rank| rank / each)
}

fn layout(ranks: usize, host_of: impl Fn(usize) -> usize) -> Topology {
    Topology::new(&Vec::from_iter((0..ranks).map(host_of)), true, false)
}

fn plan(recipe: Recipe, request: &Request, topology: &Topology) -> Plan {
    CostModel::default().plan(recipe, &request.normalised(topology.ranks()), topology)
}

fn schedules(plan: &Plan, topology: &Topology) -> Vec<Schedule> {
    (0..topology.ranks()).map(|rank| plan.schedule(rank, topology)).collect()
}
