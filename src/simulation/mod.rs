//! Whole jobs on one thread and on virtual time: the real engine, matcher, close, stream links and watch, over a hostile network.
//!
//! A seed makes a `scenario`, `world` runs it, and `verdict` requires of every rank the reference result or an error
//! that is prompt and names the right rank. `rank` and `watcher` stand in for the threads of a process, and
//! `network`, `socket` and `faults` for TCP. `shortcut` borrows the orders for a test of the executor alone.
//!
//! `ALLHANDS_TEST_SEED` is the first seed and `ALLHANDS_TEST_SEEDS` their number, which is one if only the first is set.

mod faults;
mod group;
mod log;
mod messages;
mod network;
mod order;
mod random;
mod rank;
mod scenario;
mod shortcut;
mod socket;
mod trouble;
mod verdict;
mod watcher;
mod world;

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::time::Duration;
use std::{env, panic};

use self::log::Log;
use self::random::Random;
use self::scenario::{Mishap, Scenario};
use self::trouble::Damage;
use self::verdict::judge;
use self::world::History;
use crate::{Algorithm, Error, ErrorKind};

const DEFAULT_SEEDS: u64 = 1000;
const SHOWN_FAILURES: usize = 20;

#[test]
fn every_run_ends_in_the_reference_result_or_a_just_error() {
    let (seeds, mut failures) = (seeds(), Vec::new());
    let (mut endings, mut algorithms) = (BTreeMap::<_, usize>::new(), HashSet::new());
    for seed in seeds.clone() {
        let Ok((scenario, history)) = panic::catch_unwind(|| simulate(seed)) else {
            failures.push(format!("ALLHANDS_TEST_SEED={seed}: a panic"));
            continue;
        };
        if seeds.end - seeds.start == 1 {
            println!("{scenario:?}\nstruck at {:?}", history.struck);
            history.logs.iter().enumerate().for_each(|(rank, log)| println!("rank {rank}: {log:?}"));
        }
        if let Err(complaint) = judge(&scenario, &history) {
            let Scenario { mishap, victim, call, .. } = scenario;
            let (size, mishap) = (scenario.size(), format!("{mishap:?} of rank {victim} at call #{call}"));
            failures.push(format!("ALLHANDS_TEST_SEED={seed}: {size} ranks, {mishap}: {complaint}"));
        }
        let failure = history.logs.iter().find_map(|log| log.failure.as_ref());
        *endings.entry(failure.map_or("no error".into(), |(_, error)| format!("{:?}", error.kind()))).or_default() += 1;
        algorithms.extend(history.logs.iter().flat_map(|log| &log.begun).map(|&(_, algorithm)| algorithm));
    }
    println!("seeds {seeds:?} ended in {endings:?}");
    let shown = failures[..failures.len().min(SHOWN_FAILURES)].join("\n");
    assert!(failures.is_empty(), "{} runs failed:\n{shown}", failures.len());
    if seeds.end - seeds.start >= DEFAULT_SEEDS {
        assert_eq!(endings.len(), 7, "some kind of ending never came up");
        assert_eq!(algorithms.len(), Algorithm::ALL.len(), "some algorithm never ran");
    }
}

#[test]
fn a_seed_replays_its_run_exactly() {
    let histories = || (0..20).map(|seed| simulate(seed).1).collect::<Vec<_>>();
    let first = histories();
    assert_eq!(first, histories());
    assert_eq!(first.iter().map(|history| history.trace).collect::<HashSet<_>>().len(), first.len());
}

#[test]
fn the_verdict_refuses_a_wrong_value_a_wrong_name_a_delay_and_a_hang() {
    let is_witness = |log: &Log| log.failure.is_some() && log.begun.len() > log.results.len();
    let (scenario, history, rank) = (0..)
        .map(simulate)
        .filter(|(scenario, _)| scenario.mishap == Mishap::Death(scenario.victim))
        .find_map(|(scenario, history)| history.logs.iter().position(is_witness).map(|rank| (scenario, history, rank)))
        .unwrap();
    assert_eq!(judge(&scenario, &history), Ok(()));

    let complaint = |tamper: &dyn Fn(&mut Log)| {
        let mut history = history.clone();
        tamper(&mut history.logs[rank]);
        judge(&scenario, &history).unwrap_err()
    };
    let bystander = Error::new(ErrorKind::Died, [rank], "");
    assert!(complaint(&|log| log.results[0].push(1)).contains("got [1]"));
    assert!(complaint(&|log| log.failure.as_mut().unwrap().1 = bystander.clone()).contains("blamed wrongly"));
    assert!(complaint(&|log| log.failure.as_mut().unwrap().0 += scenario.timeout).contains("to fail"));
    assert!(complaint(&|log| log.recovery = Some(Ok(vec![scenario.victim, rank]))).contains("recovered"));
    assert!(complaint(&|log| log.transfers.push((0, Ok(false)))).contains("wrong data"));
    assert!(complaint(&|log| log.ended = None).contains("hung"));
}

#[test]
fn the_verdict_refuses_an_error_an_eviction_and_a_missing_warning_in_a_short_outage() {
    let is_wanted = |scenario: &Scenario| {
        scenario.mishap == Mishap::Network(Damage::Outage)
            && scenario.must_be_survived()
            && scenario.loss_odds.is_none()
    };
    let is_warned = |log: &Log| !log.warnings.is_empty();
    let (scenario, history) = (0..)
        .filter(|&seed| is_wanted(&Scenario::new(&mut Random(seed))))
        .map(simulate)
        .find(|(scenario, history)| {
            let is_late = |log: &Log| log.closed > Some(Duration::from_secs(13));
            scenario.victim > 0 && is_warned(&history.logs[0]) && history.logs.iter().all(is_late)
        })
        .unwrap();
    assert_eq!(judge(&scenario, &history), Ok(()));

    let complaint = |tamper: &dyn Fn(&mut Log)| {
        let mut history = history.clone();
        history.logs.iter_mut().for_each(tamper);
        judge(&scenario, &history).unwrap_err()
    };
    let silent = Error::new(ErrorKind::Died, [scenario.victim], "");
    assert!(complaint(&|log| log.late_failure = Some(silent.clone())).contains("blamed wrongly"));
    assert!(complaint(&|log| log.departed = (0..scenario.size()).collect()).contains("for dead"));
    assert!(complaint(&|log| log.warnings.clear()).contains("warnings"));
}

fn simulate(seed: u64) -> (Scenario, History) {
    let mut random = Random(seed);
    let scenario = Scenario::new(&mut random);
    let history = world::run(&scenario, random);
    (scenario, history)
}

fn seeds() -> Range<u64> {
    let read = |name| {
        let text = env::var(name).ok().filter(|text| !text.trim().is_empty())?;
        let number = text.trim().replace(['_', ','], "").parse::<u64>();
        Some(number.unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}")))
    };
    let first = read("ALLHANDS_TEST_SEED");
    let count = read("ALLHANDS_TEST_SEEDS").unwrap_or(if first.is_some() { 1 } else { DEFAULT_SEEDS });
    first.unwrap_or(0)..first.unwrap_or(0).saturating_add(count)
}
