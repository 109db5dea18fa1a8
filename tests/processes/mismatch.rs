//! Calls that differ fail on every rank, and show both sides.

use std::thread::sleep;
use std::time::Duration;

use allhands::ErrorKind::Mismatch;
use allhands::{Op, Result};

use crate::job::{Job, MOMENT, on_each_transport};
use crate::rank::{Rank, Step};
use crate::workload::LARGE;

/// The call of most ranks, the call of the odd one, and how the error shows each.
pub type Case = (Step, Step, [&'static str; 2]);

pub const CASES: [Case; 11] = [
    (sum_of_floats, |rank| rank.barrier(), ["all_reduce(sum, 1024 x f32)", "barrier()"]),
    (sum_of_floats, |rank| rank.all_reduce(&mut [0i32; 1024], Op::Sum), ["1024 x f32", "1024 x i32"]),
    (sum_of_floats, |rank| rank.all_reduce(&mut [0f32; 1024], Op::Max), ["(sum, ", "(max, "]),
    (sum_of_floats, |rank| rank.all_reduce(&mut [0f32; 1023], Op::Sum), ["1024 x f32", "1023 x f32"]),
    (sum_of_floats, |rank| rank.all_reduce(&mut [0f32; 0], Op::Sum), ["1024 x f32", " 0 x f32"]),
    // These sizes take different algorithms.
    (sum_of_floats, |rank| rank.all_reduce(&mut vec![0f32; LARGE], Op::Sum), ["1024 x f32", "4194304 x f32"]),
    (
        |rank| rank.all_reduce(&mut vec![0f32; LARGE], Op::Sum),
        |rank| rank.all_reduce(&mut [0f32], Op::Sum),
        ["4194304 x f32", " 1 x f32"],
    ),
    // Each side waits for the other's root, so no frame ever meets a different call.
    (
        |rank| rank.broadcast(&mut [0u8; 4], 3).and_then(|()| rank.barrier()),
        |rank| rank.broadcast(&mut [0u8; 4], 0).and_then(|()| rank.barrier()),
        ["root 3", "root 0"],
    ),
    // Two roots, which both finish since they only send.
    (
        |rank| rank.broadcast(&mut [0u8; 4], 0).and_then(|()| rank.barrier()),
        |rank| rank.broadcast(&mut [0u8; 4], 3).and_then(|()| rank.barrier()),
        ["root 0", "root 3"],
    ),
    (
        |rank| gather_all(rank, [1, 2, 3, 4, 5]),
        |rank| gather_all(rank, [2, 1, 3, 4, 5]),
        ["all_gather_uneven(15 x u8 in all", "digest"],
    ),
    (
        |rank| rank.all_to_all_uneven(&[0u8; 10], &mut [0u8; 10], &[2; 5], &[2; 5]).and_then(|()| rank.barrier()),
        |rank| {
            rank.all_to_all_uneven(&[0u8; 10], &mut [0u8; 11], &[2; 5], &[2, 3, 2, 2, 2]).and_then(|()| rank.barrier())
        },
        ["2 x u8 between these two", "3 x u8 between these two"],
    ),
];

fn sum_of_floats(rank: &mut Rank) -> Result<()> {
    rank.all_reduce(&mut [0f32; 1024], Op::Sum)
}

fn gather_all(rank: &Rank, counts: [usize; 5]) -> Result<()> {
    rank.all_gather_uneven(&vec![0u8; counts[rank.rank()]], &mut [0u8; 15], &counts)
}

/// Runs a case on five ranks, of which rank 3 is the odd one.
pub fn differ(job: &mut Job, (most, odd, [one, other]): Case) -> Duration {
    job.tell(job.all_but(&[3]), most);
    job.tell([3], odd);
    let pairs: [&[usize]; 4] = [&[0, 3], &[1, 3], &[2, 3], &[3, 4]];
    job.fail_with_any(job.all(), Mismatch, &pairs, &["call #1 differs between ranks", one, other])
}

#[test]
fn every_difference_is_shown_to_every_rank() {
    for case in CASES {
        on_each_transport(5, |job| differ(job, case));
    }
}

#[test]
fn a_rank_that_only_sent_fails_its_next_call_once_the_receiver_has_failed() {
    // Of six ranks, 0 and 3 are not neighbours in the watch.
    on_each_transport(6, |job| {
        job.run([0, 3], |world| {
            let signal = world.subgroup(&[0, 3])?;
            for round in 0..100 {
                let group = world.subgroup(&[0, 3])?;
                let send = || if round % 2 == 0 { group.broadcast(&mut [0f32], 0) } else { group.send(&[0f32], 1, 0) };
                let receive = || match round % 2 {
                    0 => group.broadcast(&mut [0i32], 0),
                    _ => group.receive(&mut [0i32], 0, 0).map(drop),
                };
                let first = if group.rank() == 0 { send() } else { receive() };
                signal.barrier()?;
                let error = if group.rank() == 0 { send() } else { first }.unwrap_err();
                assert_eq!(error.kind(), Mismatch, "{error}");
            }
            Ok(())
        });
    });
}

#[test]
fn the_sender_of_an_uneven_block_learns_at_close() {
    on_each_transport(2, |job| {
        // Rank 1 sends its block and is stopped, so rank 0 finishes before the difference is seen.
        job.tell([1], |rank| rank.all_to_all_uneven(&[0u8; 4], &mut [0u8; 5], &[2, 2], &[3, 2]));
        sleep(MOMENT);
        job.stop(1);
        job.tell([0], |rank| {
            rank.all_to_all_uneven(&[0u8; 4], &mut [0u8; 4], &[2, 2], &[2, 2]).and_then(|()| rank.close())
        });
        sleep(MOMENT);
        job.signal(1, libc::SIGCONT);
        job.fail([0, 1], Mismatch, &[0, 1], &["2 x u8 between these two", "3 x u8 between these two"]);
    });
}

#[test]
fn a_rank_that_only_sent_learns_at_close() {
    on_each_transport(2, |job| {
        job.run([0], |rank| rank.broadcast(&mut [0f32; 4], 0));
        job.tell([0], Rank::close);
        job.tell([1], |rank| rank.broadcast(&mut [0f32; 5], 0));
        job.fail([0, 1], Mismatch, &[0, 1], &["4 x f32", "5 x f32"]);
    });
}

#[test]
fn two_roots_both_learn_at_close() {
    for first in [&[0][..], &[0, 1]] {
        on_each_transport(2, |job| {
            job.run([0, 1], |rank| rank.broadcast(&mut [0u8; 4], rank.rank()));
            for ranks in [first.to_vec(), job.all_but(first)] {
                job.tell(&ranks, Rank::close);
                job.fail(&ranks, Mismatch, &[0, 1], &["root 0", "root 1"]);
            }
        });
    }
}

#[test]
fn a_mismatch_before_the_last_call_is_learnt_at_close() {
    on_each_transport(2, |job| {
        job.run([0, 1], |rank| rank.broadcast(&mut [0u8; 4], rank.rank()));
        job.run([0], |rank| rank.broadcast(&mut [0u8; 4], 0));
        job.tell([0], Rank::close);
        job.tell([1], |rank| rank.broadcast(&mut [0u8; 4], 0));
        job.fail([0, 1], Mismatch, &[0, 1], &["call #1 differs"]);
    });
}

#[test]
fn a_message_of_another_type_fails_its_receiver_and_its_sender() {
    on_each_transport(2, |job| {
        job.run([0], |rank| rank.send(&[0f32; 4], 1, 7));
        job.tell([1], |rank| rank.receive(&mut [0i32; 4], 0, 7).map(drop));
        job.fail([1], Mismatch, &[0, 1], &["4 x f32", "4 x i32"]);
        job.run([1], Rank::close);
        job.tell([0], |rank| {
            while rank.survivors() != [0] {
                sleep(Duration::from_millis(1));
            }
            rank.close()
        });
        job.fail([0], Mismatch, &[0, 1], &["4 x f32", "4 x i32"]);
    });
}
