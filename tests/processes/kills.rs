//! A rank that is killed is named by all the others, and nobody else is.

use std::thread::sleep;
use std::time::Duration;

use allhands::ErrorKind::Died;

use crate::job::{Job, MOMENT, TRANSPORTS, on_each_transport, side_by_side};
use crate::rank::Rank;
use crate::workload::{every_call, start_calls_that_wait, transfer_for_ever};

/// Kills `victim`, and checks that the others' steps fail with its rank, host and process.
pub fn kill_and_expect_blame(job: &mut Job, victim: usize) -> Duration {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let name = format!("rank {victim} ({}, pid {})", host.trim(), job.pid(victim));
    job.kill(victim);
    job.fail(job.all_but(&[victim]), Died, &[victim], &[&name])
}

pub fn while_idle(job: &mut Job, victim: usize) -> Duration {
    let others = job.all_but(&[victim]);
    job.tell_with(&others, victim, start_calls_that_wait);
    job.succeed(&others);
    job.tell(&others, Rank::wait_for_all);
    kill_and_expect_blame(job, victim)
}

pub fn in_mid_transfer(job: &mut Job, victim: usize) -> Duration {
    job.tell(job.all(), transfer_for_ever);
    sleep(MOMENT);
    kill_and_expect_blame(job, victim)
}

pub fn two_at_once(job: &mut Job, [one, other]: [usize; 2]) -> Duration {
    job.tell(job.all(), transfer_for_ever);
    sleep(MOMENT);
    job.kill(one);
    job.kill(other);
    job.fail_with_any(job.all_but(&[one, other]), Died, &[&[one], &[other]], &[])
}

#[test]
fn an_idle_victim_fails_current_queued_and_later_calls() {
    for victim in 0..4 {
        on_each_transport(4, |job| {
            while_idle(job, victim);
            let others = job.all_but(&[victim]);
            job.tell(&others, |rank| rank.barrier());
            job.fail(&others, Died, &[victim], &[]);
            job.tell(&others, |rank| rank.send(&[0u8], (rank.rank() + 1) % 4, 0));
            job.fail(&others, Died, &[victim], &[]);
            job.run(&others, Rank::close);
        });
    }
}

#[test]
fn a_victim_in_mid_transfer_is_named() {
    for (size, victim) in [(2, 0), (2, 1), (3, 1), (7, 0), (7, 6)] {
        on_each_transport(size, |job| in_mid_transfer(job, victim));
    }
}

#[test]
fn one_of_two_victims_is_named() {
    for victims in [[0, 1], [2, 5]] {
        on_each_transport(6, |job| two_at_once(job, victims));
    }
}

#[test]
fn a_stopped_victim_with_unread_messages_is_named() {
    on_each_transport(4, |job| {
        job.stop(2);
        job.tell([0, 1, 3], |rank| rank.barrier());
        sleep(2 * MOMENT);
        kill_and_expect_blame(job, 2);
    });
}

#[test]
fn survivors_that_vanish_at_their_first_error_are_not_blamed() {
    on_each_transport(12, |job| {
        job.tell(job.all_but(&[11]), |rank| {
            transfer_for_ever(rank).unwrap_err();
            // SAFETY: it has no preconditions.
            unsafe { libc::_exit(1) }
        });
        job.tell([11], transfer_for_ever);
        sleep(MOMENT);
        // Ranks 0 and 11 would be neighbours in the watch. Ranks 5 and 11 are not.
        job.kill(5);
        job.fail([11], Died, &[5], &[]);
    });
}

#[test]
fn a_subgroup_without_the_victim_goes_on() {
    side_by_side(TRANSPORTS, |transport| {
        let mut job = Job::new(4, transport);
        job.run(job.all(), |rank| rank.split(rank.rank() % 2, 0).map(|half| rank.group = Some(half)));
        job.tell([1], |rank| rank.barrier());
        job.kill(3);
        job.fail([1], Died, &[1], &[&format!("pid {}", job.pid(3))]);
        job.run([0, 2], |rank| every_call(rank));
    });
}

#[test]
fn a_death_while_the_job_forms_ends_the_wait() {
    for victim in [0, 1] {
        side_by_side(TRANSPORTS, |transport| {
            let mut job = Job::with_variables(4, transport, &[("ALLHANDS_CONNECT_TIMEOUT", "3s")]);
            // The time that a process takes to start must not count towards that limit.
            job.run(job.all(), |_| Ok(()));
            job.tell([0, 1, 2], Rank::connect);
            sleep(2 * MOMENT);
            job.kill(victim);
            job.tell([3], Rank::connect);
            for rank in job.all_but(&[victim]) {
                let failure = job.hear(rank).failure.expect("the group cannot have formed");
                println!("{}: {}", failure.kind, failure.text);
                assert!(
                    failure.ranks.contains(&victim) || victim == 0 && failure.text.contains("store"),
                    "{failure:?}"
                );
            }
        });
    }
}
