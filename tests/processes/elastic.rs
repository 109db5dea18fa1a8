//! Ranks leave and join a running job.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use allhands::ErrorKind::{Closed, Connect, Minority, Replaced, Settings};
use allhands::{Elastic, Op, Result};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::job::{Job, MOMENT, TRANSPORTS, side_by_side};
use crate::network::Network;
use crate::rank::Rank;
use crate::workload::{KINDS, checked_call};

type Variables<'a> = &'a [(&'a str, &'a str)];

const MAJORITY: (&str, &str) = ("ALLHANDS_MAJORITY", "1");
/// Newcomers find the job in a directory, rather than at its address.
const STORE: (&str, &str) = ("ALLHANDS_STORE", "./store");

impl Rank {
    fn job(&mut self) -> &mut Elastic {
        self.elastic.as_mut().unwrap()
    }
}

/// A job of `founders` ranks, and after those some processes that may join it.
fn start(founders: usize, spare: usize, transport: &str, variables: Variables) -> Job {
    let mut job = Job::spawn(founders + spare, transport, |rank, command| {
        command.env("WORLD_SIZE", founders.to_string()).envs(variables.iter().copied());
        if rank >= founders {
            as_newcomer(command);
        }
    });
    job.run(Vec::from_iter(0..founders), connect);
    job
}

fn as_newcomer(command: &mut Command) -> &mut Command {
    command.env_remove("RANK").env_remove("WORLD_SIZE").env("ALLHANDS_JOIN", "1")
}

fn connect(rank: &mut Rank) -> Result<()> {
    rank.elastic = Some(Elastic::from_env()?);
    Ok(())
}

/// Checks that the group has [`Rank::number`] ranks, and works.
fn check(rank: &mut Rank) -> Result<()> {
    let (size, job) = (rank.number, rank.job());
    assert_eq!(job.group().size(), size);
    (0..KINDS).try_for_each(|kind| checked_call(job.group(), kind, 2, job.epoch() as u32))
}

fn recover(rank: &mut Rank) -> Result<()> {
    rank.job().recover()?;
    check(rank)
}

fn fail_and_recover(rank: &mut Rank) -> Result<()> {
    rank.job().group().barrier().unwrap_err();
    recover(rank)
}

/// Waits until [`Rank::number`] newcomers do.
fn await_waiting(rank: &mut Rank) -> Result<()> {
    while rank.job().waiting()? != rank.number {
        sleep(Duration::from_millis(2));
    }
    Ok(())
}

/// Has `newcomers` wait, and `members` admit them all at once.
fn admit(job: &mut Job, members: &[usize], newcomers: &[usize]) {
    job.tell(newcomers, connect);
    job.tell_with(members, newcomers.len(), await_waiting);
    job.succeed(members);
    job.run(members, |rank| rank.job().admit().map(|has_changed| assert!(has_changed)));
    job.succeed(newcomers);
    expect_order(job, &[members, newcomers].concat(), members.len());
}

/// Checks that `processes` are one group, whose first `kept` ranks are in this order.
fn expect_order(job: &mut Job, processes: &[usize], kept: usize) {
    job.tell_with(processes, processes.len(), |rank| {
        check(rank)?;
        rank.number = rank.job().group().rank();
        Ok(())
    });
    for (place, &process) in processes.iter().enumerate() {
        let reply = job.hear(process);
        assert!(reply.failure.is_none() && reply.number.min(kept) == place.min(kept), "process {process}: {reply:?}");
    }
}

fn kill(job: &mut Job, victims: &[usize], survivors: &[usize]) {
    job.tell_with(survivors, survivors.len(), fail_and_recover);
    victims.iter().for_each(|&victim| job.kill(victim));
    job.succeed(survivors);
}

#[test]
fn every_founder_is_replaced_in_turn() {
    let cases: [(_, Variables); 2] = [("tcp", &[MAJORITY]), ("auto", &[MAJORITY, STORE, ("ALLHANDS_TOKEN", "a")])];
    side_by_side(cases, |(transport, variables)| {
        let mut job = start(3, 4, transport, variables);
        for first in 0..4 {
            kill(&mut job, &[first], &[first + 1, first + 2]);
            admit(&mut job, &[first + 1, first + 2], &[first + 3]);
            job.tell_with([first + 1, first + 2, first + 3], 2 * first + 2, |rank| {
                assert_eq!(rank.job().epoch() as usize, rank.number);
                assert_eq!(rank.job().newcomers(), [2]);
                rank.job().admit().map(|has_changed| assert!(!has_changed))
            });
            job.succeed([first + 1, first + 2, first + 3]);
        }
    });
}

#[test]
fn a_rank_is_new_until_it_has_called_admit() {
    let mut job = start(2, 2, "auto", &[]);
    admit(&mut job, &[0, 1], &[2, 3]);
    kill(&mut job, &[0], &[1, 2, 3]);
    job.run([1, 2, 3], |rank| {
        assert_eq!(rank.job().newcomers(), [1, 2]);
        let old = rank.job().group().clone();
        rank.job().admit()?;
        rank.job().recover()?;
        assert_eq!((rank.job().newcomers(), old.barrier().unwrap_err().kind()), (&[][..], Closed));
        Ok(())
    });
}

#[test]
fn deaths_during_recovery_are_survived() {
    side_by_side(TRANSPORTS, |transport| {
        let mut job = start(7, 0, transport, &[MAJORITY]);
        // Rank 1 leads, and dies while it waits for rank 6, which dies without coming.
        job.tell_with([1, 2, 3, 4, 5], 4, fail_and_recover);
        for victim in [0, 1, 6] {
            job.kill(victim);
            sleep(MOMENT);
        }
        job.succeed([2, 3, 4, 5]);
        expect_order(&mut job, &[2, 3, 4, 5], 4);
    });
}

#[test]
fn recovering_wakes_the_ranks_that_wait_for_this_one_in_a_subgroup() {
    let mut job = start(4, 0, "auto", &[MAJORITY]);
    job.run(job.all(), |rank| {
        let world = rank.job().group().clone();
        rank.subgroups = vec![world.split(world.rank() / 2, 0)?, world.split(world.rank() % 2, 0)?];
        Ok(())
    });
    job.tell_with([0, 2, 3], 3, |rank| {
        assert!(rank.subgroups.iter().try_for_each(|group| group.barrier()).unwrap_err().is_recoverable());
        recover(rank)
    });
    sleep(MOMENT);
    job.kill(1);
    job.succeed([0, 2, 3]);
}

#[test]
fn a_minority_goes_on_only_without_the_majority_rule() {
    let mut job = start(4, 0, "auto", &[MAJORITY]);
    job.tell([1, 3], fail_and_recover);
    [0, 2].into_iter().for_each(|victim| job.kill(victim));
    job.fail([1, 3], Minority, &[], &["recover: only 2 of the job's 4 ranks"]);
    kill(&mut start(4, 0, "auto", &[]), &[0, 1, 2], &[3]);
}

#[test]
fn ranks_that_leave_cause_no_error_and_no_longer_count() {
    let mut job = start(5, 1, "auto", &[MAJORITY]);
    job.tell([0, 1, 2, 4], |rank| rank.elastic.take().unwrap().leave());
    job.run([3], |rank| rank.job().admit().map(|has_changed| assert!(has_changed)));
    job.succeed([0, 1, 2, 4]);
    admit(&mut job, &[3], &[5]);
    assert!(job.all().into_iter().all(|rank| !job.output(rank).contains("allhands")));
}

#[test]
fn a_rank_that_wakes_hears_that_it_was_replaced_and_joins_anew() {
    side_by_side([0, 2], |sleeper| {
        let mut job = start(3, 0, "auto", &[("ALLHANDS_TIMEOUT", "3s"), STORE]);
        let others = job.all_but(&[sleeper]);
        job.stop(sleeper);
        job.tell([sleeper], |rank| rank.job().group().all_reduce(&mut [7u32; 6], Op::Sum));
        job.tell_with(&others, 2, recover);
        job.succeed(&others);
        job.signal(sleeper, libc::SIGCONT);
        assert!(job.hear(sleeper).failure.is_some());
        for _ in 0..2 {
            job.tell([sleeper], recover);
            job.fail([sleeper], Replaced, &[], &["replaced"]);
        }
        expect_order(&mut job, &others, 2);

        job.tell([sleeper], |rank| rank.job().rejoin());
        job.tell_with(&others, 1, await_waiting);
        job.succeed(&others);
        job.run(&others, |rank| rank.job().admit().map(drop));
        job.succeed([sleeper]);
        expect_order(&mut job, &[others[0], others[1], sleeper], 3);
    });
}

#[test]
fn a_rank_that_wakes_after_all_others_were_replaced_does_not_go_on_alone() {
    let mut job = start(2, 1, "auto", &[("ALLHANDS_TIMEOUT", "3s"), STORE]);
    job.stop(1);
    job.tell_with([0], 1, recover);
    job.succeed([0]);
    admit(&mut job, &[0], &[2]);
    kill(&mut job, &[0], &[2]);
    job.signal(1, libc::SIGCONT);
    job.tell([1], recover);
    job.fail([1], Replaced, &[], &[]);
}

#[test]
fn newcomers_that_do_not_fit_are_told_why_and_the_job_does_not_notice() {
    let cases: [Variables; 2] = [&[("ALLHANDS_TOKEN", "right")], &[("ALLHANDS_TOKEN", "right"), STORE]];
    side_by_side(cases, |variables| {
        let mut job = start(2, 1, "auto", variables);
        let misfits = [
            (("ALLHANDS_TOKEN", "wrong"), Connect, "the tokens differ"),
            (("ALLHANDS_TOKEN", ""), Connect, "the tokens differ"),
            (("ALLHANDS_REPRODUCIBLE", "1"), Settings, "ALLHANDS_REPRODUCIBLE differs"),
            (MAJORITY, Settings, "ALLHANDS_MAJORITY differs"),
        ];
        for ((name, value), kind, reason) in misfits {
            job.restart(2, |command| _ = as_newcomer(command).envs(variables.iter().copied()).env(name, value));
            job.tell([2], connect);
            job.fail([2], kind, &[], &["cannot join the job", reason]);
            job.run([0, 1], |rank| rank.job().admit().map(|has_changed| assert!(!has_changed)));
        }
        job.tell([2], Rank::connect);
        job.fail([2], Settings, &[], &["ALLHANDS_JOIN"]);
    });
}

#[test]
fn a_newcomer_that_dies_or_stops_while_it_waits_costs_even_one_rank_no_majority() {
    let mut job = start(1, 2, "auto", &[MAJORITY]);
    job.tell([1, 2], connect);
    job.tell_with([0], 2, await_waiting);
    job.succeed([0]);
    job.kill(1);
    job.stop(2);
    job.run([0], |rank| rank.job().admit().map(drop));
    job.run([0], |rank| rank.job().admit().map(|has_changed| assert!(!has_changed)));
    expect_order(&mut job, &[0], 1);
    job.signal(2, libc::SIGCONT);
    job.tell([0], |rank| rank.job().admit().map(drop));
    job.fail([2], Connect, &[], &["did not answer"]);
}

#[test]
fn newcomers_that_die_once_they_have_been_agreed_on_cause_no_error() {
    let mut job = start(2, 2, "auto", &[MAJORITY]);
    job.tell([2, 3], connect);
    job.tell_with([0, 1], 2, await_waiting);
    job.succeed([0, 1]);
    // They answer rank 0's invitation while it waits for rank 1, and never come to the first barrier.
    job.tell_with([0], 2, recover);
    sleep(MOMENT);
    [2, 3].into_iter().for_each(|newcomer| job.stop(newcomer));
    job.tell_with([1], 2, recover);
    sleep(MOMENT);
    [2, 3].into_iter().for_each(|newcomer| job.kill(newcomer));
    job.succeed([0, 1]);
}

#[test]
fn a_newcomer_hears_that_the_job_has_ended() {
    let mut job = start(1, 1, "auto", &[]);
    job.tell([1], connect);
    job.tell_with([0], 1, await_waiting);
    job.succeed([0]);
    job.kill(0);
    job.fail([1], Connect, &[], &["it has ended"]);
}

#[test]
fn of_a_split_network_only_the_larger_side_goes_on_and_the_other_rejoins_at_another_host() {
    let Some(network) = Network::new(3) else { return };
    let mut job = network.spawn(&[0, 1, 2], |command| _ = command.envs([MAJORITY, ("ALLHANDS_SILENCE_TIMEOUT", "2s")]));
    job.run(job.all(), connect);
    network.isolate(0);
    job.tell_with(job.all(), 2, fail_and_recover);
    job.succeed([1, 2]);
    job.fail([0], Minority, &[], &["only 1 of"]);
    network.reconnect(0);
    job.tell([0], |rank| {
        // The host's neighbour table takes a moment to heal.
        while rank.job().recover().unwrap_err().kind() != Replaced {}
        let newcomer =
            allhands::Builder::newcomer().address(&format!("10.9.0.3:{}", std::env::var("MASTER_PORT").unwrap()));
        rank.elastic = Some(newcomer.connect_elastic()?);
        Ok(())
    });
    job.tell_with([1, 2], 1, await_waiting);
    job.succeed([1, 2]);
    job.run([1, 2], |rank| rank.job().admit().map(drop));
    job.succeed([0]);
    expect_order(&mut job, &[1, 2, 0], 3);
}

/// The descriptors, threads and resident KiB of a process.
fn usage(pid: u32) -> [usize; 3] {
    let count = |folder| fs::read_dir(format!("/proc/{pid}/{folder}")).unwrap().count();
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
    [count("fd"), count("task"), resident.unwrap().parse().unwrap()]
}

/// Has a third rank join and then die or leave, which is two changes, and gives the usage of all three before and after.
fn churn(warm_up: usize, changes: usize) -> [Vec<[usize; 3]>; 2] {
    let mut job = start(2, 1, "auto", &[MAJORITY]);
    [warm_up, changes].map(|changes| {
        for round in 0..changes / 2 {
            admit(&mut job, &[0, 1], &[2]);
            if round % 2 == 0 {
                kill(&mut job, &[2], &[0, 1]);
                job.restart(2, |command| _ = as_newcomer(command).envs([MAJORITY]));
            } else {
                job.tell([2], |rank| rank.elastic.take().unwrap().leave());
                job.run([0, 1], |rank| rank.job().admit().map(drop));
                job.succeed([2]);
            }
        }
        sleep(MOMENT);
        job.all().into_iter().map(|rank| usage(job.pid(rank))).collect()
    })
}

fn check_level([before, after]: [Vec<[usize; 3]>; 2]) {
    println!("measured descriptors, threads and KiB: {before:?} before, {after:?} after");
    for (before, after) in before.into_iter().zip(after) {
        // Dials that cross leave a second link.
        assert!(after[0] <= before[0] + 2 && after[1] <= before[1] && after[2] <= before[2] + 1024);
    }
}

#[test]
fn changes_leave_nothing_behind() {
    check_level(churn(4, 20));
}

#[test]
#[ignore = "slow"]
fn a_thousand_changes_leave_nothing_behind() {
    check_level(churn(100, 1000));
}

/// Takes steps, each with a checked sum, until the file `stop` exists. The reply has the count of steps.
fn work_until_stopped(rank: &mut Rank) -> Result<()> {
    let (job, mut step) = (rank.job(), 0);
    let mut work = |job: &mut Elastic| loop {
        let mut most = [step, fs::exists("stop").unwrap().into(), job.epoch()];
        job.group().all_reduce(&mut most, Op::Max)?;
        step = most[0];
        assert_eq!(most[2], job.epoch());
        if most[1] == 1 {
            return Ok::<_, allhands::Error>(());
        }
        checked_call(job.group(), 0, [2, 5000][step as usize % 2], step as u32)?;
        step += 1;
        job.admit()?;
        sleep(Duration::from_millis(2));
    };
    while work(job).is_err() {
        job.recover()?;
    }
    rank.number = step as usize;
    Ok(())
}

/// Kills one or two of seven ranks at a time, and some of those that replace them while they join.
fn kill_at_random(kills: usize, variables: Variables) {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut below = |bound: usize| random.next_u32() as usize % bound;
    let mut job = start(7, 0, "auto", variables);
    job.tell(job.all(), work_until_stopped);
    let mut killed = 0;
    while killed < kills {
        let mut victims = Vec::from_iter((0..1 + below(2)).map(|_| below(7)));
        victims.dedup();
        for &victim in victims.iter().cycle().take(victims.len() + below(2)) {
            sleep(Duration::from_micros(below(60_000) as u64));
            job.kill(victim);
            job.restart(victim, |command| _ = as_newcomer(command).envs(variables.iter().copied()));
            job.tell([victim], connect);
            job.tell([victim], work_until_stopped);
            killed += 1;
        }
        job.succeed(&victims);
    }
    fs::write(job.folder.path().join("stop"), "").unwrap();
    let replies = Vec::from_iter(job.all().into_iter().map(|rank| job.hear(rank)));
    println!("measured {killed} kills and joins in {} steps", replies[0].number);
    assert!(replies.iter().all(|reply| reply.failure.is_none() && reply.number == replies[0].number), "{replies:#?}");
}

#[test]
fn random_kills_and_joins_give_no_wrong_sum() {
    // With so few ports, the dead ranks' are soon taken by listeners that nobody serves yet.
    let first = 12_000 + std::process::id() % 200 * 21;
    kill_at_random(12, &[MAJORITY, ("ALLHANDS_PORTS", &format!("{first}-{}", first + 20))]);
}

#[test]
#[ignore = "slow"]
fn five_hundred_random_kills_and_joins() {
    kill_at_random(500, &[MAJORITY]);
}
