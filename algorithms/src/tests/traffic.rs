//! How much the schedules send, and to whom.

use super::*;
use crate::Algorithm::*;
use crate::Collective::*;
use crate::load::ceil_log2;

#[test]
fn bandwidth_optimal_forms_send_the_least_possible() {
    let rings = [Ring, HalvingDoubling, Direct];
    let cases: [(_, &[_], _); 4] = [
        (ReduceScatter, &rings, 1),
        (AllGather, &rings, 1),
        (AllReduce, &rings, 2),
        (AllToAll, &[Pairwise, Direct], 1),
    ];
    for ranks in 1..=33 {
        let topology = cluster(ranks, 1);
        for (collective, algorithms, phases) in cases {
            for &algorithm in algorithms {
                let plan = choose(&forced(collective, algorithm, ranks as u64 * MIB), &topology);
                for rank in 0..ranks {
                    let least = phases * (ranks as u64 - 1) * MIB;
                    assert_eq!(plan.bytes_sent(rank, &topology), least, "{algorithm} {collective} on {ranks}");
                }
            }
        }
    }
}

#[test]
fn a_chain_sends_the_vector_once_from_each_rank() {
    let topology = cluster(7, 1);
    for collective in [Broadcast, Reduce, Scan] {
        let plan = choose(&forced(collective, Ring, MIB), &topology);
        let mut sent = Vec::from_iter((0..7).map(|rank| plan.bytes_sent(rank, &topology)));
        sent.sort_unstable();
        assert_eq!(sent, [0, MIB, MIB, MIB, MIB, MIB, MIB]);
    }
}

#[test]
fn every_collective_has_a_form_of_logarithmic_rounds_and_peers() {
    let forms = [
        (AllReduce, RecursiveDoubling),
        (Broadcast, Tree),
        (Reduce, Tree),
        (AllGather, HalvingDoubling),
        (ReduceScatter, HalvingDoubling),
        (Gather, Tree),
        (Scatter, Tree),
        (AllToAll, Bruck),
        (Scan, RecursiveDoubling),
        (Barrier, Dissemination),
    ];
    for ranks in [2, 63, 64, 100] {
        let topology = cluster(ranks, 1);
        for (collective, algorithm) in forms {
            let plan = choose(&forced(collective, algorithm, KIB), &topology);
            assert!(plan.rounds() <= ceil_log2(ranks) + usize::from(collective == AllReduce));
            assert!(most_peers(&schedules(&plan, &topology), |_, _| true) <= 4 * ceil_log2(ranks));
        }
    }
}

#[test]
fn hierarchical_forms_cross_each_wire_as_little_as_possible() {
    for (hosts, each) in [(2, 2), (3, 4), (4, 3)] {
        let bytes = 48 * MIB;
        let foreign = bytes / hosts as u64 * (hosts as u64 - 1);
        for topology in [cluster(hosts, each), layout(hosts * each, |rank| rank % hosts)] {
            for (collective, least) in
                [(AllReduce, 2 * foreign), (AllGather, foreign), (ReduceScatter, foreign), (Broadcast, bytes)]
            {
                let plan = choose(&Request::new(collective, bytes), &topology);
                assert_eq!(plan.algorithm(), Hierarchical);
                assert_eq!(wire_bytes(&plan, bytes, &topology).into_iter().max(), Some(least), "{collective}");
            }
        }
    }
}

#[test]
fn an_uneven_host_sends_only_the_blocks_of_other_hosts() {
    let topology = Topology::new(&[5, 2, 5, 5, 9, 2], true, false);
    let plan = choose(&forced(ReduceScatter, Hierarchical, 60 * MIB), &topology);
    assert_eq!(wire_bytes(&plan, 60 * MIB, &topology), [30 * MIB, 40 * MIB, 50 * MIB]);
}

#[test]
fn a_ring_leaves_each_host_once_however_ranks_are_placed() {
    let topology = layout(12, |rank| rank % 3);
    let plan = choose(&forced(AllGather, Ring, 12 * MIB), &topology);
    assert_eq!(wire_bytes(&plan, 12 * MIB, &topology), [11 * MIB; 3]);
}

#[test]
fn closed_form_loads_match_the_schedules() {
    for ranks in 2..=33 {
        let topology = cluster(ranks, 1);
        for form in Collective::ALL.iter().flat_map(|&collective| crate::forms::Form::all(collective)) {
            let bytes = ranks as u64 * KIB;
            let plan = plan(Recipe::Flat(form), &Request::new(form.collective, bytes), &topology);
            let (schedules, load) = (schedules(&plan, &topology), form.load(ranks));
            let rounds = schedules.iter().flat_map(|schedule| &schedule.rounds).map(|round| round.number + 1).max();
            assert_eq!(rounds, Some(load.rounds), "{form:?} on {ranks}");
            assert!(most_peers(&schedules, |_, _| true) <= load.peers, "{form:?} on {ranks}");
            let most_sent = (0..ranks).map(|rank| plan.bytes_sent(rank, &topology)).max().unwrap();
            assert!(most_sent <= (load.moved * bytes as f64).round() as u64, "{form:?} on {ranks}");
        }
    }
}

#[test]
fn one_rank_only_copies() {
    let alone = cluster(1, 1);
    for &collective in Collective::ALL {
        for recipe in Recipe::all(collective) {
            let schedule = plan(recipe, &Request::new(collective, MIB), &alone).schedule(0, &alone);
            let steps = schedule.rounds.iter().flat_map(|round| &round.steps).count();
            assert_eq!(steps, usize::from(!matches!(collective, Broadcast | Barrier)), "{recipe:?}");
        }
    }
}

/// How many bytes leave each host.
fn wire_bytes(plan: &Plan, bytes: u64, topology: &Topology) -> Vec<u64> {
    let mut sent = vec![0; topology.hosts()];
    for (schedule, &host) in schedules(plan, topology).iter().zip(&topology.host_of) {
        for send in schedule.rounds.iter().flat_map(|round| &round.sends) {
            let elsewhere = send.peers.iter().filter(|&&peer| topology.host_of[peer] != host).count();
            sent[host] += (elsewhere * send.blocks.numbers().count()) as u64 * bytes / schedule.blocks as u64;
        }
    }
    sent
}
