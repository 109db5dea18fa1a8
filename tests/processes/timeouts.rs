//! A timeout says who is missing, and a rank that is only slow causes no error.

use std::thread::sleep;
use std::time::Duration;

use allhands::ErrorKind::Timeout;
use allhands::Op;

use crate::job::{Job, MOMENT, TRANSPORTS, on_each_transport, side_by_side};
use crate::workload::every_call;

const SHORT: Duration = Duration::from_millis(500);

/// Runs `case` on new jobs until it returns true, once for each transport. A rank that times out gives the others half
/// a second to say where they are, which on a busy machine they may miss.
fn until_all_answer(size: usize, case: impl Fn(&mut Job) -> bool + Sync) {
    side_by_side(TRANSPORTS, |transport| assert!((0..5).any(|_| case(&mut Job::new(size, transport)))));
}

/// Checks that the step of `rank` times out, and returns whether it blames `culprits` and says all of `phrases`.
#[track_caller]
fn times_out(job: &mut Job, rank: usize, culprits: &[usize], phrases: &[&str]) -> bool {
    let failure = job.hear(rank).failure.expect("the call cannot have succeeded");
    println!("rank {rank} got {failure:?}");
    assert_eq!(failure.kind, "Timeout");
    failure.ranks == culprits && phrases.iter().all(|phrase| failure.text.contains(phrase))
}

#[test]
fn a_timeout_lists_the_absent_and_what_they_last_did() {
    until_all_answer(6, |job| {
        job.run(job.all(), |rank| rank.broadcast(&mut [0u8; 4], 0));
        job.tell([1, 3, 4], |rank| rank.all_reduce(&mut [0f32; 4], Op::Sum));
        sleep(MOMENT);
        job.tell([0], |rank| rank.with_timeout(SHORT).all_reduce(&mut [0f32; 4], Op::Sum));
        let text = "all_reduce #2 timed out after 0.5 s: ranks 2, 5 have not called it \
                    (rank 2 last finished broadcast #1; rank 5 last finished broadcast #1)";
        if !times_out(job, 0, &[2, 5], &[text]) {
            return false;
        }
        job.fail([1, 3, 4], Timeout, &[2, 5], &[text]);

        job.tell([2, 5], |rank| rank.all_reduce(&mut [0f32; 4], Op::Sum));
        job.fail([2, 5], Timeout, &[2, 5], &["#2 timed out after 0.5 s"]);
        true
    });
}

#[test]
fn a_monitored_barrier_names_a_busy_and_a_stopped_rank() {
    until_all_answer(4, |job| {
        job.run(job.all(), |rank| rank.monitored_barrier(Duration::from_secs(60)));
        job.stop(1);
        job.tell([0, 2], |rank| rank.monitored_barrier(2 * SHORT));
        let doings = ["rank 1 does not answer and may be stopped", "rank 3 last finished barrier #1"];
        [0, 2].into_iter().all(|rank| times_out(job, rank, &[1, 3], &doings))
    });
}

#[test]
fn a_rank_that_is_continued_reads_its_answers_before_it_blames() {
    // Rank 0 must be stopped in the half second for which it awaits answers, which a busy machine may miss.
    let has_read_the_answer = |_| {
        let mut job = Job::new(2, "tcp");
        job.stop(1);
        job.tell([0], |rank| rank.monitored_barrier(SHORT));
        sleep(SHORT + MOMENT);
        job.stop(0);
        sleep(MOMENT);
        job.signal(1, libc::SIGCONT);
        sleep(SHORT);
        job.signal(0, libc::SIGCONT);
        job.hear(0).failure.unwrap().text.contains("rank 1 has made no call yet")
    };
    assert!((0..10).any(has_read_the_answer));
}

#[test]
fn a_receive_that_times_out_names_its_sender() {
    on_each_transport(3, |job| {
        job.tell([0], |rank| rank.with_timeout(SHORT).receive(&mut [0u8], 2, 9).map(drop));
        job.fail([0], Timeout, &[2], &["receive from rank 2 with tag 9 timed out after 0.5 s"]);
    });
}

#[test]
fn a_subgroup_that_times_out_names_who_has_not_entered() {
    until_all_answer(4, |job| {
        job.tell([1], |rank| rank.with_timeout(SHORT).subgroup(&[1, 3]).map(drop));
        let is_named = times_out(job, 1, &[3], &["has not entered the group"]);
        job.run(job.all(), |rank| every_call(rank));
        is_named
    });
}
