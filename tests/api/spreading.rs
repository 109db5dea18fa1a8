//! Work spread over threads and connections.

use allhands::testing::Harness;
use allhands::{Group, Op, Transport};

use crate::reference::{assert_same, noise};

fn values(rank: usize, count: usize) -> Vec<u64> {
    (0..count).map(|at| noise(rank, at)).collect()
}

/// Large calls of each kind, in frames that do not divide evenly.
fn large_calls_are_right(group: &Group) {
    let (rank, size, count) = (group.rank(), group.size(), 200_003);
    let mut sums = values(rank, count);
    group.all_reduce(&mut sums, Op::Sum).unwrap();
    let expected: Vec<_> =
        (0..count).map(|at| (0..size).fold(0u64, |sum, from| sum.wrapping_add(noise(from, at)))).collect();
    assert_same(&sums, &expected, "all_reduce");

    let mut gathered = vec![0; size * count];
    group.all_gather(&values(rank, count), &mut gathered).unwrap();
    assert_same(&gathered, &(0..size).flat_map(|from| values(from, count)).collect::<Vec<_>>(), "all_gather");

    let (next, previous, mut passed) = ((rank + 1) % size, (rank + size - 1) % size, vec![0; count]);
    group.send_recv(&values(rank, count), next, &mut passed, previous, 0).unwrap();
    assert_same(&passed, &values(previous, count), "send_recv");
}

#[test]
fn any_number_of_threads_and_streams_gives_the_same_results() {
    for (transport, threads, streams) in
        [(Transport::Auto, 3, 1), (Transport::Tcp, 1, 4), (Transport::Tcp, 3, 7), (Transport::Tcp, 2, 16)]
    {
        for ranks in [2, 3] {
            Harness::new(ranks)
                .configure(move |builder| builder.transport(transport).threads(threads).streams(streams))
                .run(|group| large_calls_are_right(&group));
        }
    }
}
