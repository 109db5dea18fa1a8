//! Every collective against the serial reference.

use std::ops::Range;
use std::thread;

use allhands::testing::Harness;
use allhands::{Algorithm, Collective, DType, Group, Op, Transport};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::reference::{Number, assert_same_numbers, noise, supports, tiled, with_type};
use crate::support::PAUSE;

/// With the least pinned memory a segment of all blocks is 64 KiB, so short buffers already have many.
const PINNED_BYTES: usize = 1 << 20;
const WINDOW_BYTES: usize = 64 << 10;

#[derive(Clone, Debug)]
struct Case {
    collective: Collective,
    dtype: DType,
    op: Op,
    length: Length,
    root: usize,
    is_uneven: bool,
    in_place: bool,
    blocks: bool,
}

#[derive(Clone, Copy, Debug)]
enum Length {
    Exactly(usize),
    /// This many segments, and then a few elements more or less.
    NearEdge(usize, isize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Links {
    Shared,
    Tcp,
    Mixed,
}

impl Case {
    /// A blocking, even call on `count` of `u64`, in place where it can be and rooted at rank 1.
    fn sum(collective: Collective, count: usize) -> Self {
        let (dtype, op, length) = (DType::U64, Op::Sum, Length::Exactly(count));
        Self { collective, dtype, op, length, root: 1, is_uneven: false, in_place: true, blocks: true }
    }
}

fn cases(collective: Collective) -> impl Strategy<Value = Case> {
    let kinds = DType::ALL.iter().flat_map(|&dtype| Op::ALL.iter().map(move |&op| (dtype, op)));
    let kinds = kinds.filter(|&(dtype, op)| supports(dtype, op) && (collective, op) != (Collective::Scan, Op::Avg));
    let length = prop_oneof![
        3 => (0..9usize).prop_map(Length::Exactly),
        3 => (9..3000usize).prop_map(Length::Exactly),
        2 => (select(&[1, 1, 1, 2, 2, 3, 5][..]), -2..=2isize).prop_map(|(segments, more)| Length::NearEdge(segments, more)),
    ];
    (select(kinds.collect::<Vec<_>>()), length, 0..840usize, any::<[bool; 3]>()).prop_map(
        move |((dtype, op), length, root, [is_uneven, in_place, blocks])| Case {
            collective,
            dtype,
            op,
            length,
            root,
            is_uneven,
            in_place,
            blocks,
        },
    )
}

fn harness(hosts: &[usize], links: Links, algorithm: Option<Algorithm>) -> Harness {
    let transport = if links == Links::Tcp { Transport::Tcp } else { Transport::Auto };
    let harness = if links == Links::Mixed { Harness::on_hosts(hosts) } else { Harness::new(hosts.len()) };
    harness.configure(move |builder| builder.transport(transport).algorithm(algorithm).pinned_memory(PINNED_BYTES))
}

/// Runs random calls on random groups, with each algorithm that can do `collective` and on each kind of link.
fn matches_the_reference(collective: Collective) {
    let algorithms = Algorithm::ALL.iter().copied().filter(|algorithm| algorithm.supports(collective));
    let mut seed = 0;
    for algorithm in algorithms.map(Some).chain([None]) {
        for links in [Links::Shared, Links::Tcp, Links::Mixed] {
            seed += 1;
            let config = Config {
                cases: 4,
                max_shrink_iters: 30,
                rng_seed: RngSeed::Fixed(seed),
                failure_persistence: None,
                ..Config::default()
            };
            let jobs = (prop::collection::vec(0..3usize, 1..=8), prop::collection::vec(cases(collective), 1..10));
            let outcome = TestRunner::new(config).run(&jobs, |(hosts, cases)| {
                harness(&hosts, links, algorithm).run(move |group| cases.iter().for_each(|case| check(&group, case)));
                Ok(())
            });
            outcome.unwrap_or_else(|error| panic!("{algorithm:?} over {links:?}: {error}"));
        }
    }
}

macro_rules! each_collective {
    ($($name:ident: $collective:ident),*) => {$(
        #[test]
        fn $name() {
            matches_the_reference(Collective::$collective);
        }
    )*};
}
each_collective!(all_reduce: AllReduce, broadcast: Broadcast, reduce: Reduce, scan: Scan, all_gather: AllGather);
each_collective!(reduce_scatter: ReduceScatter, gather: Gather, scatter: Scatter, all_to_all: AllToAll);

#[test]
fn all_reduce_takes_every_algorithm_type_op_and_transport() {
    for &algorithm in Algorithm::ALL.iter().filter(|algorithm| algorithm.supports(Collective::AllReduce)) {
        for links in [Links::Shared, Links::Tcp, Links::Mixed] {
            harness(&[0, 1, 0, 1, 1], links, Some(algorithm)).run(move |group| {
                for (dtype, op) in DType::ALL.iter().flat_map(|&dtype| Op::ALL.iter().map(move |&op| (dtype, op))) {
                    for count in [3, 211].into_iter().filter(|_| supports(dtype, op)) {
                        check(
                            &group,
                            &Case { dtype, op, in_place: count == 3, ..Case::sum(Collective::AllReduce, count) },
                        );
                        assert_eq!(group.last_algorithm(), Some(algorithm));
                    }
                }
            });
        }
    }
}

#[test]
fn segments_of_the_default_size_are_right_too() {
    for transport in [Transport::Auto, Transport::Tcp] {
        Harness::new(3).configure(move |builder| builder.transport(transport)).run(|group| {
            for &collective in Collective::ALL.iter().filter(|&&collective| collective != Collective::Barrier) {
                check(&group, &Case::sum(collective, if collective.is_sliced() { 900_001 } else { 300_001 }));
            }
        });
    }
}

/// Ranks that only send run ahead of a late one until its queue is full, so small calls have to wait in mid-round.
#[test]
fn small_calls_that_fill_a_late_ranks_queue_lose_and_repeat_nothing() {
    const CALLS: usize = 80;
    for algorithm in [Algorithm::Direct, Algorithm::Tree] {
        harness(&[0; 4], Links::Shared, Some(algorithm)).run(|group| {
            // One size fits in a cell and the other does not.
            for (late, count) in (0..group.size()).flat_map(|late| [(late, 2), (late, 50)]) {
                for collective in [Collective::Scatter, Collective::Broadcast, Collective::Reduce] {
                    group.barrier().unwrap();
                    if group.rank() == late {
                        thread::sleep(PAUSE);
                    }
                    (0..CALLS).for_each(|_| check(&group, &Case::sum(collective, count)));
                }
            }
        });
    }
}

fn check(group: &Group, case: &Case) {
    with_type!(case.dtype, check_as(group, case));
}

fn check_as<T: Number>(group: &Group, case: &Case) {
    use Collective::*;
    let &Case { collective, op, is_uneven, in_place, .. } = case;
    let (rank, size, root) = (group.rank(), group.size(), case.root % group.size());
    let count = match case.length {
        Length::Exactly(count) => count,
        Length::NearEdge(segments, more) => {
            let segment = WINDOW_BYTES / size_of::<T>() / if collective.is_sliced() { 1 } else { size };
            (segments * segment).saturating_add_signed(more)
        }
    };
    let values = |from: usize, positions: Range<usize>| tiled(positions, |at| T::sample(noise(from, at), op));
    let reduced = |ranks: usize, positions: Range<usize>| {
        tiled(positions, |at| T::reduce((0..ranks).map(|from| T::sample(noise(from, at), op)), op))
    };
    // The size of the block between two ranks; a quarter of the uneven ones are empty.
    let between =
        |from: usize, to: usize| if is_uneven { count * (noise(from + case.root, to) % 4) as usize / 3 } else { count };
    let counts_from = |from: usize| (0..size).map(|to| between(from, to)).collect::<Vec<_>>();
    let block = |counts: &[usize], of: usize| counts[..of].iter().sum::<usize>()..counts[..=of].iter().sum();
    let (counts, received): (_, Vec<_>) = (counts_from(0), (0..size).map(|from| between(from, rank)).collect());
    let (own, total) = (block(&counts, rank), counts.iter().sum());
    let on_root = |values: Vec<T>| if rank == root { values } else { Vec::new() };
    let gathered = || (0..size).map(|from| values(from, 0..counts[from])).collect::<Vec<_>>().concat();

    let (input, expected) = match collective {
        AllReduce => (values(rank, 0..count), reduced(size, 0..count)),
        Broadcast => (values(rank, 0..count), values(root, 0..count)),
        Reduce if in_place && rank != root => (values(rank, 0..count), values(rank, 0..count)),
        Reduce => (values(rank, 0..count), on_root(reduced(size, 0..count))),
        Scan => (values(rank, 0..count), reduced(rank + 1, 0..count)),
        AllGather => (values(rank, 0..own.len()), gathered()),
        Gather => (values(rank, 0..own.len()), on_root(gathered())),
        ReduceScatter => (values(rank, 0..total), reduced(size, own)),
        Scatter => (on_root(values(root, 0..total)), values(root, own)),
        AllToAll => {
            let expected = (0..size).map(|from| values(from, block(&counts_from(from), rank)));
            (values(rank, 0..counts_from(rank).iter().sum()), expected.collect::<Vec<_>>().concat())
        }
        _ => unimplemented!("{collective}"),
    };

    let mut output = values(size, 0..expected.len());
    macro_rules! in_place {
        ($call:ident, $start:ident $(, $argument:expr)*) => {{
            output = input.clone();
            match case.blocks {
                true => group.$call(&mut output $(, $argument)*).unwrap(),
                false => output = group.$start(output $(, $argument)*).unwrap().wait().unwrap(),
            }
        }};
    }
    macro_rules! apart {
        ($call:ident, $start:ident $(, $argument:expr)*) => {{
            let mut copy = input.clone();
            match case.blocks {
                true => group.$call(&copy, &mut output $(, $argument)*).unwrap(),
                false => (copy, output) = group.$start(copy, output $(, $argument)*).unwrap().wait().unwrap(),
            }
            assert_same_numbers(&copy, &input, ("the input", case));
        }};
    }
    let root_counts = if rank == root { &counts[..] } else { &[] };
    match collective {
        AllReduce if in_place => in_place!(all_reduce, start_all_reduce, op),
        AllReduce => apart!(all_reduce_into, start_all_reduce_into, op),
        Broadcast => in_place!(broadcast, start_broadcast, root),
        Reduce if in_place => in_place!(reduce, start_reduce, op, root),
        Reduce => apart!(reduce_into, start_reduce_into, op, root),
        Scan => in_place!(scan, start_scan, op),
        AllGather if is_uneven => apart!(all_gather_uneven, start_all_gather_uneven, &counts),
        AllGather => apart!(all_gather, start_all_gather),
        Gather if is_uneven => apart!(gather_uneven, start_gather_uneven, root_counts, root),
        Gather => apart!(gather, start_gather, root),
        ReduceScatter if is_uneven => apart!(reduce_scatter_uneven, start_reduce_scatter_uneven, &counts, op),
        ReduceScatter => apart!(reduce_scatter, start_reduce_scatter, op),
        Scatter if is_uneven => apart!(scatter_uneven, start_scatter_uneven, root_counts, root),
        Scatter => apart!(scatter, start_scatter, root),
        AllToAll if is_uneven => apart!(all_to_all_uneven, start_all_to_all_uneven, &counts_from(rank), &received),
        _ => apart!(all_to_all, start_all_to_all),
    }
    assert_same_numbers(&output, &expected, (rank, size, case));
}
