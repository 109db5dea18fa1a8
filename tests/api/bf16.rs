//! f32 sent as bf16 between hosts.

use allhands::testing::Harness;
use allhands::{Algorithm, Collective, Group, Op};

use crate::reference::{assert_same, noise};

/// The elements for each rank in an encoded call. Two such blocks of f32 are just large enough to be encoded.
const BLOCK: usize = 9001;

/// Values of many magnitudes and both signs, with all their bits in use.
fn gradients(rank: usize, count: usize) -> Vec<f32> {
    (0..count).map(|at| noise(rank, at) as i32 as f32 * 2f32.powi((at % 40) as i32 - 50)).collect()
}

/// Runs `call` on [`gradients`] with bf16 between hosts, for each algorithm of `collective` on even, uneven and
/// interleaved hosts, and passes each job's inputs, results and description to `check`.
fn with_bf16(
    collective: Collective,
    call: impl Fn(&Group, Vec<f32>) -> Vec<f32> + Copy + Send + Sync + 'static,
    check: impl Fn(&[Vec<f32>], &[Vec<f32>], &str),
) {
    let forced = Algorithm::ALL.iter().copied().filter(|algorithm| algorithm.supports(collective));
    for algorithm in forced.map(Some).chain([None]) {
        for hosts in [&[0, 1][..], &[0, 0, 1, 1], &[0, 1, 0, 2, 1]] {
            let count = BLOCK * hosts.len();
            // With the least pinned memory these calls have several segments.
            let results = Harness::on_hosts(hosts)
                .configure(move |builder| builder.bf16_between_hosts(true).algorithm(algorithm).pinned_memory(1 << 20))
                .run(move |group| call(&group, gradients(group.rank(), count)));
            let inputs: Vec<_> = (0..hosts.len()).map(|rank| gradients(rank, count)).collect();
            check(&inputs, &results, &format!("{collective} by {algorithm:?} on {hosts:?}"));
        }
    }
}

/// Asserts that `sums` are those of `inputs`, within the documented bound.
fn assert_within_bound(sums: impl Iterator<Item = f64>, inputs: &[Vec<f32>], job: &str) {
    for (at, sum) in sums.enumerate() {
        let terms = || inputs.iter().map(|input| f64::from(input[at]));
        let bound = inputs.len() as f64 / 256.0 * terms().map(f64::abs).sum::<f64>();
        assert!((sum - terms().sum::<f64>()).abs() <= bound, "{job}, at {at}");
    }
}

fn widened(values: &[f32]) -> impl Iterator<Item = f64> {
    values.iter().copied().map(f64::from)
}

#[test]
fn bf16_between_hosts_gives_all_ranks_the_same_bits_within_its_bound() {
    for op in [Op::Sum, Op::Avg] {
        let call =
            move |group: &Group, mut values: Vec<f32>| group.all_reduce(&mut values, op).map(|()| values).unwrap();
        with_bf16(Collective::AllReduce, call, |inputs, results, job| {
            let bits = |sums: &[f32]| sums.iter().map(|sum| sum.to_bits()).collect::<Vec<_>>();
            results.iter().for_each(|sums| assert_same(&bits(sums), &bits(&results[0]), job));
            assert!(bits(&results[0]).iter().all(|bits| bits & 0xFFFF == 0), "{job} did not round its results");
            let divisor = if op == Op::Avg { inputs.len() as f64 } else { 1.0 };
            assert_within_bound(widened(&results[0]).map(|mean| mean * divisor), inputs, job);
        });
    }
}

#[test]
fn bf16_between_hosts_keeps_the_other_reductions_within_its_bound() {
    let scatter = |group: &Group, values: Vec<f32>| {
        let mut own = vec![0.0; BLOCK];
        group.reduce_scatter(&values, &mut own, Op::Sum).map(|()| own).unwrap()
    };
    with_bf16(Collective::ReduceScatter, scatter, |inputs, results, job| {
        assert_within_bound(widened(&results.concat()), inputs, job);
    });
    let reduce = |group: &Group, mut values: Vec<f32>| group.reduce(&mut values, Op::Sum, 1).map(|()| values).unwrap();
    with_bf16(Collective::Reduce, reduce, |inputs, results, job| {
        assert_within_bound(widened(&results[1]), inputs, job);
    });
    let scan = |group: &Group, mut values: Vec<f32>| group.scan(&mut values, Op::Sum).map(|()| values).unwrap();
    with_bf16(Collective::Scan, scan, |inputs, results, job| {
        for (rank, sums) in results.iter().enumerate() {
            assert_within_bound(widened(sums), &inputs[..=rank], job);
        }
    });
}

#[test]
fn bf16_between_hosts_leaves_other_calls_exact() {
    let largest_of = |harness: Harness, count: usize, op: Op| {
        let results = harness.configure(|builder| builder.bf16_between_hosts(true)).run(move |group| {
            let mut values = vec![if group.rank() == 0 { 1.000_123_f32 } else { 0.0 }; count];
            group.all_reduce(&mut values, op).unwrap();
            values[count - 1]
        });
        results[1]
    };
    assert_eq!(largest_of(Harness::on_hosts(&[0, 1]), 1 << 14, Op::Sum), 1.0);
    assert_eq!(largest_of(Harness::on_hosts(&[0, 1]), (1 << 14) - 1, Op::Sum), 1.000_123);
    assert_eq!(largest_of(Harness::on_hosts(&[0, 1]), 1 << 14, Op::Max), 1.000_123);
    assert_eq!(largest_of(Harness::new(2), 1 << 14, Op::Sum), 1.000_123);
}
