//! Slow tests, and the times that the manual gives. Run them on a quiet machine:
//!
//! ```sh
//! cargo test --test processes -- --ignored --nocapture --test-threads=1 measure | grep '^measured'
//! ```

use std::thread::sleep;
use std::time::{Duration, Instant};

use allhands::ErrorKind::Died;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::job::{Job, TRANSPORTS, on_each_transport, side_by_side};
use crate::rank::Rank;
use crate::workload::{KINDS, checked_call, every_call};
use crate::{abort, fork, kills, leaving, mismatch, recovery, resources, silence};

pub fn report(what: &str, mut delays: Vec<Duration>) {
    delays.sort_unstable();
    let (median, worst) = (delays[delays.len() / 2], delays[delays.len() - 1]);
    println!("\nmeasured: {what}: median {median:.1?}, worst {worst:.1?} of {}", delays.len());
}

/// Reports on `runs` jobs of five ranks over each transport.
fn time(what: &str, runs: usize, case: impl Fn(&mut Job, usize) -> Duration) {
    for transport in TRANSPORTS {
        report(&format!("{what}, {transport}"), (0..runs).map(|run| case(&mut Job::new(5, transport), run)).collect());
    }
}

#[test]
#[ignore = "prints measurements"]
fn delays() {
    time("kill of an idle rank", 5, kills::while_idle);
    time("kill in mid-transfer", 5, kills::in_mid_transfer);
    time("two kills", 4, |job, run| kills::two_at_once(job, [run, run + 1]));
    time("kill with a surviving child", 3, |job, _| fork::kill_the_parent_of_a_child(job));
    time("mismatch", mismatch::CASES.len(), |job, run| mismatch::differ(job, mismatch::CASES[run]));
    time("call after a leave", 3, |job, _| leaving::call_after_leave(job));
    time("panic", 3, |job, _| leaving::panic_in_mid_transfer(job));
    time("abort", 3, |job, _| abort::abort_blocked_threads(job));
    time("recovery from a kill", 5, |job, run| recovery::from_kills(job, &[run]));
    time("recovery from two kills", 4, |job, run| recovery::from_kills(job, &[run, run + 1]));
    time("recovery from a panic", 3, |job, _| recovery::from_a_panic(job));
    side_by_side(silence::CASES, |(what, case)| case().map(|delay| println!("\nmeasured: {what}: {delay:.1?}")));
    let loads = on_each_transport(5, |job| resources::idle_load(job, Duration::from_secs(10)));
    println!("\nmeasured: idle: {:.4}% of a core", 100.0 * loads.into_iter().fold(0.0, f64::max));
}

#[test]
#[ignore = "slow"]
fn five_hundred_random_kills() {
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
    let mut runner = TestRunner::new(config);
    let cases = (0..TRANSPORTS.len(), 2..=7usize, 0..420usize, 0..KINDS, 0..=18u32, 0..30_000u64);
    let kill = |_| {
        let case @ (transport, size, victim, kind, magnitude, delay_us) =
            cases.new_tree(&mut runner).unwrap().current();
        println!("{case:?}");
        let (mut job, victim) = (Job::new(size, TRANSPORTS[transport]), victim % size);
        let survivors = job.all_but(&[victim]);
        job.tell_with(job.all(), (KINDS << magnitude) + kind, |rank| {
            (0..u32::MAX).try_for_each(|round| checked_call(rank, rank.number % KINDS, rank.number / KINDS, round))
        });
        sleep(Duration::from_micros(delay_us));
        job.kill(victim);
        let delay = job.fail(&survivors, Died, &[victim], &[]);
        job.tell_with(&survivors, size - 1, recovery::regroup);
        job.succeed(&survivors);
        job.run(&survivors, Rank::close);
        delay
    };
    report("random kills", (0..500).map(kill).collect());
}

#[test]
#[ignore = "slow"]
fn a_rank_that_computes_for_minutes_causes_no_error() {
    on_each_transport(3, |job| {
        job.tell([0, 2], |rank| every_call(rank));
        // In parts, since each step has one deadline.
        for _ in 0..5 {
            job.run([1], |_| {
                let start = Instant::now();
                while start.elapsed() < Duration::from_secs(30) {}
                Ok(())
            });
        }
        job.tell([1], |rank| every_call(rank));
        job.succeed(job.all());
    });
}
