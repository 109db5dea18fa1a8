//! What the cost model picks.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;
use crate::Algorithm::*;
use crate::Collective::*;
use crate::{Order, Sizes};

const SIZES: [u64; 5] = [8, KIB, 64 * KIB, MIB, 128 * MIB];

#[test]
fn two_ranks_exchange_whole_buffers_up_to_a_threshold() {
    for (topology, threshold) in [(cluster(1, 2), 128 * KIB), (loopback(2, false), 512 * KIB)] {
        let rounds = |bytes| choose(&Request::new(AllReduce, bytes), &topology).rounds();
        assert_eq!([0, 8, threshold, threshold + 4, 128 * MIB].map(rounds), [1, 1, 1, 2, 2]);
    }
}

#[test]
fn shared_memory_goes_direct_but_for_the_smallest_calls_and_a_large_all_to_all() {
    let algorithm = |collective, bytes, ranks| choose(&Request::new(collective, bytes), &cluster(1, ranks)).algorithm();
    for collective in [AllReduce, Broadcast, AllGather, ReduceScatter] {
        for (ranks, bytes) in [2, 4, 8].into_iter().flat_map(|ranks| [64 * KIB, 128 * MIB].map(|bytes| (ranks, bytes)))
        {
            assert_eq!(algorithm(collective, bytes, ranks), Direct, "{collective} of {bytes} bytes on {ranks}");
        }
    }
    assert_eq!(algorithm(Broadcast, 8, 8), Tree);
    assert_eq!([32, 16 * MIB].map(|bytes| algorithm(AllToAll, bytes, 8)), [Direct, Pairwise]);
}

#[test]
fn a_broadcast_on_loopback_is_no_chain_of_small_segments() {
    for (ranks, bytes) in [(4, MIB), (4, 16 * MIB), (8, MIB)] {
        assert_eq!(choose(&Request::new(Broadcast, bytes), &loopback(ranks, false)).algorithm(), Tree);
    }
}

#[test]
fn an_allreduce_across_hosts_trades_rounds_for_bytes_as_it_grows() {
    let algorithm = |bytes| choose(&Request::new(AllReduce, bytes), &cluster(32, 1)).algorithm();
    assert_eq!([8, MIB, 1024 * MIB].map(algorithm), [RecursiveDoubling, HalvingDoubling, Ring]);
}

#[test]
fn a_large_broadcast_drains_its_chain_quickly() {
    for crowded in [false, true] {
        let plan = choose(&Request::new(Broadcast, 16 * MIB), &Topology::new(&[0, 1, 2, 3], true, crowded));
        assert_eq!(plan.algorithm(), Ring);
        let held_back = 2 * plan.in_flight() * plan.segment_bytes();
        assert!(held_back as u64 <= MIB, "{plan:?}");
    }
}

#[test]
fn crowding_favours_fewer_rounds() {
    let rounds = |crowded| {
        let topology = Topology::new(&[0; 8], true, crowded);
        choose(&Request::new(AllReduce, 2 * KIB), &topology).rounds()
    };
    assert_eq!([false, true].map(rounds), [2, 1]);
}

#[test]
fn a_crowded_pair_of_hosts_still_crosses_the_wire_only_once() {
    let topology = Topology::new(&[0, 0, 1, 1], true, true);
    for collective in [AllReduce, ReduceScatter, AllGather, Broadcast] {
        let plan = choose(&Request::new(collective, 16 * MIB), &topology);
        assert_eq!(plan.algorithm(), Hierarchical, "{collective}");
    }
}

#[test]
fn large_groups_keep_few_tcp_peers() {
    for topology in [loopback(256, true), loopback(255, false), cluster(256, 1), cluster(32, 8)] {
        let is_tcp = |a: usize, b: usize| !topology.shared_memory || topology.host_of[a] != topology.host_of[b];
        for &collective in Collective::ALL {
            for bytes in if collective == AllToAll { [8, 512 * KIB] } else { [8, 128 * MIB] } {
                let plan = choose(&Request { order: Order::RoundOnce, ..Request::new(collective, bytes) }, &topology);
                assert!(most_peers(&schedules(&plan, &topology), is_tcp) <= 32, "{plan:?}");
            }
        }
    }
}

#[test]
fn a_large_all_to_all_is_not_forwarded() {
    let topology = cluster(256, 1);
    assert_eq!(choose(&Request::new(AllToAll, 256 * MIB), &topology).bytes_sent(0, &topology), 255 * MIB);
}

#[test]
fn sixteen_bit_floats_round_once_for_each_level() {
    for collective in [AllReduce, Reduce, ReduceScatter, Scan] {
        for bytes in SIZES {
            let request = Request { order: Order::RoundOnce, ..Request::new(collective, bytes) };
            for topology in [cluster(1, 16), cluster(16, 1), loopback(5, true)] {
                assert_eq!(choose(&request, &topology).algorithm(), Direct);
            }
            let topology = cluster(4, 4);
            for schedule in schedules(&choose(&request, &topology), &topology) {
                let steps = schedule.rounds.iter().flat_map(|round| &round.steps);
                assert!(steps.filter(|step| step.operands.len() > 1).count() <= 2, "{request:?}");
            }
        }
    }
}

#[test]
fn a_forced_algorithm_is_used_wherever_it_can_be() {
    for topology in [cluster(1, 1), cluster(1, 2), cluster(5, 1), cluster(2, 3)] {
        for &collective in Collective::ALL {
            let request = Request { order: Order::RoundOnce, ..Request::new(collective, MIB) };
            let automatic = choose(&request, &topology).algorithm();
            for &algorithm in Algorithm::ALL {
                let chosen = choose(&Request { forced: Some(algorithm), ..request }, &topology).algorithm();
                assert_eq!(chosen, if algorithm.supports(collective) { algorithm } else { automatic });
            }
        }
    }
}

#[test]
fn a_forced_algorithm_yields_to_what_the_call_needs() {
    let algorithm = |request| choose(&request, &cluster(1, 6)).algorithm();
    assert_eq!(algorithm(Request { order: Order::Serial, ..forced(AllReduce, Ring, MIB) }), Direct);
    assert_eq!(algorithm(Request { order: Order::Serial, ..forced(Broadcast, Ring, MIB) }), Ring);
    assert_eq!(algorithm(Request { sizes: Sizes::Private, ..forced(Gather, Tree, MIB) }), Direct);
    assert_ne!(algorithm(Request { sizes: Sizes::Private, ..forced(AllToAll, Bruck, MIB) }), Bruck);
}

#[test]
fn private_sizes_do_not_sway_the_plan() {
    for topology in [cluster(1, 4), cluster(4, 2)] {
        for collective in [Gather, Scatter, AllToAll] {
            let plan = |bytes| choose(&Request { sizes: Sizes::Private, ..Request::new(collective, bytes) }, &topology);
            assert_eq!(format!("{:?}", plan(0)), format!("{:?}", plan(1024 * MIB)));
        }
    }
}

#[test]
fn threads_get_larger_segments_and_the_same_algorithm() {
    let segment_bytes =
        |threads| choose(&Request::new(AllReduce, MIB), &cluster(1, 2).with_threads(threads)).segment_bytes();
    assert_eq!([1, 2, 8, usize::MAX].map(|threads| segment_bytes(threads) as u64 / KIB), [128, 256, 1024, 1024]);
    for (ranks, bytes) in (2..20).flat_map(|ranks| SIZES.map(|bytes| (ranks, bytes))) {
        let algorithm =
            |threads| choose(&Request::new(AllReduce, bytes), &cluster(1, ranks).with_threads(threads)).algorithm();
        assert_eq!(algorithm(1), algorithm(8));
        let topology = cluster(1, ranks).with_threads(8);
        assert_eq!(choose(&Request::new(AllReduce, bytes), &topology).check(&topology), Ok(()));
    }
}

#[test]
fn segments_meet_their_targets() {
    let cut = |bytes, topology| {
        let plan = choose(&Request::new(AllReduce, bytes), &topology);
        (plan.segment_bytes() as u64, plan.in_flight())
    };
    assert_eq!(cut(MIB, cluster(1, 2)), (128 * KIB, 2));
    assert_eq!(cut(16 * MIB, cluster(1, 2)), (512 * KIB, 2));
    assert_eq!(cut(4 * MIB, loopback(2, false)), (256 * KIB, 4));
    assert_eq!(cut(16 * MIB, loopback(2, false)), (512 * KIB, 2));
    assert_eq!(cut(16 * MIB, cluster(4, 1)), (512 * KIB, 4));
}

#[test]
fn plans_reach_4096_ranks() {
    for topology in [cluster(512, 8), cluster(4096, 1)] {
        let plan = choose(&Request::new(AllReduce, 64 * MIB), &topology);
        assert_eq!(plan.bytes_sent(4095, &topology), 2 * (64 * MIB - 16 * KIB));
    }
}

#[test]
fn constants_load_from_partial_files_and_change_the_choice() {
    let text = serde_json::to_string(&CostModel::default()).unwrap();
    assert_eq!(serde_json::from_str::<CostModel>(&text).unwrap(), CostModel::default());
    assert!(serde_json::from_str::<CostModel>(r#"{"copy_rate": 1}"#).is_err());

    let mut model: CostModel = serde_json::from_str(r#"{"copy_bytes_per_second": 1e9}"#).unwrap();
    let (request, topology) = (Request::new(AllReduce, MIB), cluster(32, 1));
    assert_eq!(model.choose(&request, &topology).algorithm(), HalvingDoubling);
    model.network.latency_seconds = 0.1;
    assert_eq!(model.choose(&request, &topology).algorithm(), RecursiveDoubling);
    model.network.bytes_per_second = f64::NAN;
    assert_eq!(model.choose(&request, &topology).predicted_seconds(), f64::INFINITY);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_request_gets_a_proven_plan_within_its_slice(
        request in any_request(),
        hosts in prop::collection::vec(0..4usize, 0..12),
        (shared_memory, crowded) in any::<(bool, bool)>(),
    ) {
        let topology = Topology::new(&hosts, shared_memory, crowded);
        let plan = choose(&request, &topology);
        prop_assert_eq!(plan.check(&topology), Ok(()));
        prop_assert!(plan.predicted_seconds().is_finite());

        let (segment, element) = (plan.segment_bytes(), request.element_bytes.max(1));
        prop_assert!(segment >= element && segment % element == 0);
        prop_assert!(segment == element || plan.schedule(0, &topology).blocks * segment <= request.slice_bytes);
    }
}

fn any_request() -> impl Strategy<Value = Request> {
    let magnitude = || (any::<u64>(), 0..=64u32).prop_map(|(bits, shift)| bits.checked_shr(shift).unwrap_or(0));
    let shared = magnitude().prop_map(|largest_bytes| Sizes::Shared { largest_bytes });
    let sizes = prop_oneof![Just(Sizes::Even), Just(Sizes::Private), shared];
    let order = select(&[Order::Any, Order::RoundOnce, Order::OneMaker, Order::OneMakerRoundOnce, Order::Serial]);
    let element_bytes = select(&[0, 1, 2, 8, 12, 1 << 20, usize::MAX]);
    let forced = prop::option::of(select(Algorithm::ALL));
    (select(Collective::ALL), any::<usize>(), magnitude(), element_bytes, sizes, order, forced, magnitude()).prop_map(
        |(collective, root, bytes, element_bytes, sizes, order, forced, slice)| Request {
            collective,
            root,
            bytes,
            element_bytes,
            sizes,
            order,
            forced,
            slice_bytes: slice as usize,
        },
    )
}

fn loopback(ranks: usize, crowded: bool) -> Topology {
    Topology::new(&vec![0; ranks], false, crowded)
}
