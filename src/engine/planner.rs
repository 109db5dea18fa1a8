//! Turns a call into a program, using only what is equal on every rank.

use std::collections::HashMap;

use allhands_algorithms::{Algorithm, CostModel, Order, Request, Sizes, Topology};
use allhands_transport::roster::Roster;

use crate::DType;
use crate::call::{Call, Caller, Division};
use crate::executor::Program;

/// A group's choice of algorithms.
pub(crate) struct Planner {
    pub caller: Caller,
    pub topology: Topology,
    pub costs: CostModel,
    pub forced: Option<Algorithm>,
    pub reproducible: bool,
}

impl Planner {
    pub fn compile(&self, call: &Call) -> Program {
        let Caller { rank, size, window_bytes } = self.caller;
        let (bytes, sizes) = match &call.division {
            &Division::Sliced(bytes) => (bytes, Sizes::Even),
            &Division::Even(block) => (block * size, Sizes::Even),
            Division::Shared(offsets) => {
                (offsets[size], Sizes::Shared { largest_bytes: call.division.largest_bytes() as u64 })
            }
            Division::Private { .. } => (0, Sizes::Private),
        };
        let order = match call.input.element.dtype {
            _ if self.reproducible || call.reduction.as_ref().is_some_and(|reduction| reduction.is_ordered()) => {
                Order::Serial
            }
            Some(DType::F16 | DType::Bf16) => Order::RoundOnce,
            _ => Order::Any,
        };
        let (element_bytes, bytes, forced) = (call.grain_bytes(), bytes as u64, self.forced);
        let request = Request {
            collective: call.collective,
            root: call.root,
            bytes,
            element_bytes,
            sizes,
            order,
            forced,
            window_bytes,
        };
        let plan = self.costs.choose(&request, &self.topology);
        tracing::debug!(call = %call.signature, algorithm = %plan.algorithm(), segment_bytes = plan.segment_bytes(), "planned");
        Program::new(call.collective, &plan, rank, &self.topology)
    }
}

/// The host of each of `members`, numbered from 0.
pub(crate) fn hosts(roster: &Roster, members: &[usize]) -> Vec<usize> {
    let mut numbers = HashMap::new();
    let number = |&member: &usize| {
        let next = numbers.len();
        *numbers.entry(roster.members[member].host_key).or_insert(next)
    };
    members.iter().map(number).collect()
}

/// For each rank of the roster, whether the ranks of its machine outnumber the cores that they may use.
pub(crate) fn crowding(roster: &Roster) -> Vec<bool> {
    let count = |mask: &[u64]| mask.iter().map(|word| word.count_ones() as usize).sum::<usize>();
    let (mut machines, mut containers) = (HashMap::<_, (usize, Vec<u64>)>::new(), HashMap::<_, usize>::new());
    for member in &roster.members {
        let (ranks, cpus) = machines.entry(member.machine_key).or_default();
        cpus.resize(cpus.len().max(member.cpus.len()), 0);
        cpus.iter_mut().zip(&member.cpus).for_each(|(all, own)| *all |= own);
        *ranks += 1;
        *containers.entry(member.host_key).or_default() += 1;
    }
    (roster.members.iter())
        .map(|member| {
            let (ranks, cpus) = &machines[&member.machine_key];
            // A quota below the affinity comes from a control group, which the ranks of one container share.
            let throttled = member.cpu_quota < count(&member.cpus) && containers[&member.host_key] > member.cpu_quota;
            throttled || *ranks > count(cpus)
        })
        .collect()
}
