//! What reductions promise about rounding, special values and order.

use allhands::testing::{self, Harness};
use allhands::{Algorithm, Collective, ErrorKind, Group, Op, Reduction, Transport, bf16, f16};
use bytemuck::Pod;

use crate::reference::{Number, assert_same, noise};
use crate::support::*;

/// Runs `body` with each algorithm of allreduce forced in turn, on five ranks over two hosts.
fn with_each_algorithm(body: fn(Group)) {
    let algorithms = Algorithm::ALL.iter().copied().filter(|algorithm| algorithm.supports(Collective::AllReduce));
    for algorithm in algorithms.map(Some).chain([None]) {
        Harness::on_hosts(&[0, 1, 0, 1, 1]).configure(move |builder| builder.algorithm(algorithm)).run(body);
    }
}

fn reduced<T: Pod>(group: &Group, mut values: Vec<T>, op: impl Into<Reduction>) -> Vec<T> {
    group.all_reduce(&mut values, op).unwrap();
    values
}

/// Values of mixed size and sign, whose sums round differently in different orders.
fn inexact(rank: usize, at: usize) -> f32 {
    let noise = noise(rank, at);
    noise as i32 as f32 / (1u64 << (24 + (noise >> 61))) as f32
}

#[test]
fn sixteen_bit_floats_round_once() {
    for ranks in [5, 16] {
        on_each_transport(ranks, |group| {
            // Element i has its large value on rank i, and ones on the next four ranks.
            let size = group.size();
            let term = |large, at: usize| match (group.rank() + size - at % size) % size {
                0 => large,
                1..=4 => 1.0,
                _ => 0.0,
            };
            for count in [size, 40_000] {
                let sums = reduced(&group, (0..count).map(|at| bf16::from_f32(term(256.0, at))).collect(), Op::Sum);
                assert_same(&sums, &vec![bf16::from_f32(260.0); count], "bf16");
            }
            let sums = reduced(&group, (0..size).map(|at| f16::from_f32(term(2048.0, at))).collect(), Op::Sum);
            assert_same(&sums, &vec![f16::from_f32(2052.0); size], "f16");
        });
    }
}

#[test]
fn an_average_is_finite_wherever_the_true_mean_is() {
    with_each_algorithm(|group| {
        let large = vec![f16::from_f32(60_000.0); 7];
        assert_eq!(reduced(&group, large.clone(), Op::Avg), large);
        assert_eq!(reduced(&group, vec![bf16::MAX, bf16::MIN], Op::Avg), [bf16::MAX, bf16::MIN]);
        assert!(
            reduced(&group, vec![f32::MAX; 7], Op::Avg).iter().all(|mean| (0.999..=1.0).contains(&(mean / f32::MAX)))
        );
        assert!(
            reduced(&group, vec![f64::MIN; 7], Op::Avg).iter().all(|mean| (0.999..=1.0).contains(&(mean / f64::MIN)))
        );
    });
}

#[test]
fn nan_on_any_rank_wins_min_and_max() {
    with_each_algorithm(|group| {
        let values = || (0..6).map(|at| if at == group.rank() { f32::NAN } else { f32::INFINITY });
        let expected = [true, true, true, true, true, false];
        for op in [Op::Min, Op::Max] {
            assert!(reduced(&group, values().collect(), op).into_iter().map(f32::is_nan).eq(expected));
            assert!(reduced(&group, values().map(f64::from).collect(), op).into_iter().map(f64::is_nan).eq(expected));
            assert!(
                reduced(&group, values().map(f16::from_f32).collect(), op).into_iter().map(f16::is_nan).eq(expected)
            );
            assert!(
                reduced(&group, values().map(bf16::from_f32).collect(), op).into_iter().map(bf16::is_nan).eq(expected)
            );
        }
    });
}

#[test]
fn integers_wrap_and_their_average_truncates() {
    with_each_algorithm(|group| {
        assert_eq!(reduced(&group, vec![100u8], Op::Sum), [244]);
        assert_eq!(reduced(&group, vec![4i8], Op::Product), [0]);
        assert_eq!(reduced(&group, if group.rank() == 3 { vec![9, -9] } else { vec![0i32; 2] }, Op::Avg), [1, -1]);
    });
}

#[test]
fn every_rank_gets_the_same_bits_every_time() {
    with_each_algorithm(|group| {
        for (count, op) in [(3, Op::Sum), (1001, Op::Avg), (1001, Op::Product), (50_000, Op::Sum)] {
            let input: Vec<_> = (0..count).map(|at| inexact(group.rank(), at)).collect();
            let mut first = reduced(&group, input.clone(), op);
            group.broadcast(&mut first, 0).unwrap();
            let again = group.start_all_reduce(input, op).unwrap().wait().unwrap();
            assert_same::<u32>(bytemuck::cast_slice(&again), bytemuck::cast_slice(&first), (count, op));
        }
    });
}

#[test]
fn reproducible_mode_gives_the_bits_of_the_serial_loop() {
    let jobs = [
        (&[0, 0][..], Transport::Auto, None),
        (&[0, 0, 0], Transport::Auto, None),
        (&[0, 0, 0], Transport::Tcp, Some(Algorithm::Ring)),
        (&[0, 1, 0, 2, 1], Transport::Auto, Some(Algorithm::Hierarchical)),
        (&[1, 1, 1, 0, 0, 0, 0], Transport::Auto, None),
    ];
    for (hosts, transport, algorithm) in jobs {
        let harness = Harness::on_hosts(hosts).configure(move |builder| {
            builder.reproducible(true).transport(transport).algorithm(algorithm).pinned_memory(1 << 20)
        });
        harness.run(|group| {
            for count in [0, 1, 5, 300] {
                for op in [Op::Sum, Op::Product, Op::Avg] {
                    equals_the_serial_loop(&group, count, op, |value| value);
                    equals_the_serial_loop(&group, count, op, |value| f64::from(value) / 3.0);
                    equals_the_serial_loop(&group, count, op, bf16::from_f32);
                    equals_the_serial_loop(&group, count, op, |value| f16::from_f32(value / 16.0));
                }
            }
            equals_the_serial_loop(&group, 40_000 / group.size(), Op::Sum, |value| value);
        });
    }
}

/// Tries each collective that reduces, with `block` elements for each rank.
fn equals_the_serial_loop<T: Number>(group: &Group, block: usize, op: Op, convert: fn(f32) -> T) {
    let (rank, size) = (group.rank(), group.size());
    let input: Vec<_> = (0..block * size).map(|at| convert(inexact(rank, at))).collect();
    let serial = |ranks| -> Vec<_> {
        (0..input.len()).map(|at| T::reduce((0..ranks).map(|from| convert(inexact(from, at))), op)).collect()
    };
    let (expected, mut output) = (serial(size), input.clone());
    assert_same(&reduced(group, input.clone(), op), &expected, ("all_reduce", op));
    group.reduce(&mut output, op, 1).unwrap();
    assert_same(&output, if rank == 1 { &expected } else { &input }, ("reduce", op));
    group.reduce_scatter(&input, &mut output[..block], op).unwrap();
    assert_same(&output[..block], &expected[rank * block..][..block], ("reduce_scatter", op));
    if op != Op::Avg {
        assert_same(&group.start_scan(input.clone(), op).unwrap().wait().unwrap(), &serial(rank + 1), ("scan", op));
    }
}

#[test]
fn a_users_function_reduces_any_plain_type() {
    with_each_algorithm(|group| {
        // Segments must be cut between these 12-byte elements, and never through one.
        let best = Reduction::custom::<[u32; 3]>(|left, right| {
            left.iter_mut().zip(right).for_each(|(left, right)| *left = (*left).max(*right));
        });
        let entry = |rank: usize, at: usize| [noise(rank, at) as u32, rank as u32, at as u32];
        for count in [1, 12_001] {
            let expected: Vec<_> = (0..count).map(|at| (0..5).map(|rank| entry(rank, at)).max().unwrap()).collect();
            let found = reduced(&group, (0..count).map(|at| entry(group.rank(), at)).collect(), best.clone());
            assert_same(&found, &expected, count);
        }
    });
}

#[test]
fn an_ordered_function_sees_the_ranks_in_order() {
    with_each_algorithm(|group| {
        // An element is a number and the power of ten above it, and the function writes one after the other.
        let append = Reduction::ordered::<[u32; 2]>(|left, right| {
            left.iter_mut()
                .zip(right)
                .for_each(|(left, right)| *left = [left[0] * right[1] + right[0], left[1] * right[1]]);
        });
        for count in [5, 20_000] {
            let (input, whole) = (vec![[group.rank() as u32 + 1, 10]; count], [12_345, 100_000]);
            assert_same(&reduced(&group, input.clone(), append.clone()), &vec![whole; count], "all_reduce");
            let mut output = input.clone();
            group.scan(&mut output, append.clone()).unwrap();
            assert_eq!(output[count - 1][0], [1, 12, 123, 1234, 12_345][group.rank()]);
            group.reduce_scatter(&input, &mut output[..count / 5], append.clone()).unwrap();
            assert_eq!(output[0], whole);
            group.reduce_into(&input, &mut output, append.clone(), 2).unwrap();
            assert!(group.rank() != 2 || output == vec![whole; count]);
        }
    });
}

#[test]
fn a_function_that_panics_fails_its_group_and_no_other() {
    for in_background in [false, true] {
        testing::run(3, move |world| {
            let (group, rank) = (world.split(0, 0).unwrap(), world.rank());
            let faulty = Reduction::custom::<u8>(move |_, _| assert!(rank != 1, "no such luck"));
            let work = group.start_reduce([0u8; 64], faulty, 1).unwrap();
            eventually(|| !in_background || work.is_done());
            let result = work.wait().map_err(Into::into).and_then(|_| group.barrier());
            assert_eq!(assert_fails(result, ErrorKind::Panicked, &["no such luck"]).ranks(), [1]);
            let work = world.start_barrier().unwrap();
            eventually(|| work.is_done());
            work.wait().unwrap();
        });
    }
}
