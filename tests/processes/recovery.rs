//! After a failure, the survivors form a new group and go on.

use std::thread::sleep;
use std::time::Duration;

use allhands::ErrorKind::Mismatch;
use allhands::{Op, Result};

use crate::job::{Job, MOMENT, on_each_transport};
use crate::rank::{Rank, Step};
use crate::workload::{checked_call, every_call, transfer_for_ever};

/// Works until the group fails, then regroups until there are [`Rank::number`] ranks.
pub fn work_and_recover(rank: &mut Rank) -> Result<()> {
    transfer_for_ever(rank).unwrap_err();
    regroup(rank)
}

pub fn regroup(rank: &mut Rank) -> Result<()> {
    let mut errors = Vec::new();
    while errors.len() < 10 {
        let attempt = rank.subgroup(&rank.survivors()).and_then(|group| checked_call(&group, 0, 2, 0).map(|()| group));
        match attempt {
            Ok(group) => {
                assert_eq!(group.size(), rank.number);
                rank.group = Some(group);
                return Ok(());
            }
            Err(error) => errors.push(error),
        }
    }
    panic!("{errors:#?}")
}

/// Has `cause` bring down the `victims`. Returns how long the others take to finish a call in a new group.
pub fn recover(job: &mut Job, victims: &[usize], cause: impl FnOnce(&mut Job)) -> Duration {
    let survivors = job.all_but(victims);
    job.tell_with(&survivors, survivors.len(), work_and_recover);
    sleep(MOMENT);
    cause(job);
    let delay = job.succeed(&survivors);
    job.run(&survivors, |rank| every_call(rank));
    delay
}

pub fn from_kills(job: &mut Job, victims: &[usize]) -> Duration {
    job.tell(victims, transfer_for_ever);
    recover(job, victims, |job| victims.iter().for_each(|&victim| job.kill(victim)))
}

pub fn from_a_panic(job: &mut Job) -> Duration {
    recover(job, &[1], |job| job.tell([1], |_| panic!("on purpose")))
}

#[test]
fn survivors_go_on_after_kills() {
    for victims in [&[0][..], &[1, 4], &[0, 1, 2, 4, 5]] {
        on_each_transport(6, |job| from_kills(job, victims));
    }
}

#[test]
fn survivors_go_on_after_a_panic_or_an_exit() {
    on_each_transport(4, from_a_panic);
    on_each_transport(4, |job| recover(job, &[1], |job| job.tell([1], |_| std::process::exit(1))));
}

#[test]
fn survivors_go_on_again_and_again() {
    on_each_transport(9, |job| {
        let victims = [0, 1, 2, 4, 8, 7, 5];
        for (count, &victim) in (1..).zip(&victims) {
            let survivors = job.all_but(&victims[..count]);
            job.tell_with(&survivors, survivors.len(), |rank| {
                rank.barrier().unwrap_err();
                regroup(rank)
            });
            job.kill(victim);
            job.succeed(&survivors);
        }
    });
}

#[test]
fn a_death_during_recovery_is_survived() {
    on_each_transport(5, |job| {
        recover(job, &[1, 3], |job| {
            job.kill(1);
            sleep(2 * MOMENT);
            job.kill(3);
        })
    });
}

#[test]
fn all_go_on_after_an_abort_a_mismatch_or_a_timeout() {
    let causes: [Step; 3] = [
        |rank| {
            rank.abort("enough");
            rank.barrier()
        },
        |rank| rank.all_reduce(&mut [0u8], Op::Max),
        |rank| rank.with_timeout(MOMENT).receive(&mut [0u8], 0, 0).map(drop),
    ];
    for cause in causes {
        on_each_transport(4, |job| {
            job.tell_with([0, 1, 3], 4, work_and_recover);
            job.tell([2], cause);
            assert!(job.hear(2).failure.is_some());
            job.tell_with([2], 4, regroup);
            job.succeed(job.all());
            job.run(job.all(), |rank| every_call(rank));
        });
    }
}

#[test]
fn member_lists_that_differ_are_both_shown() {
    on_each_transport(4, |job| {
        job.tell([0, 1], |rank| rank.subgroup(&[0, 1, 2]).map(drop));
        job.tell([2, 3], |rank| rank.subgroup(&[0, 1, 2, 3]).map(drop));
        let lists = ["members differ", "named ranks 0, 1, 2, 3"];
        let blames: [&[usize]; 6] = [&[0, 2], &[0, 3], &[1, 2], &[1, 3], &[0], &[1]];
        job.fail_with_any(job.all(), Mismatch, &blames, &lists);
        job.run(job.all(), |rank| every_call(&rank.subgroup(&[0, 1, 2, 3])?));
    });
}
