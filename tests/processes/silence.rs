//! Once the silence limit has passed, a silent host is named and a cut is told from a death. A rank that is only
//! stopped is neither.

use std::thread::sleep;
use std::time::{Duration, Instant};

use allhands::ErrorKind::{Died, Unreachable};

use crate::job::{Job, MOMENT, TRANSPORTS, side_by_side};
use crate::network::Network;
use crate::rank::Rank;
use crate::recovery::regroup;
use crate::workload::{checked_call, every_call, transfer_for_ever};

/// Gives the time from the damage to the last error, unless it had to be skipped.
type Case = fn() -> Option<Duration>;

pub const CASES: [(&str, Case); 9] = [
    ("link down, in mid-transfer", link_down_in_mid_transfer),
    ("packets dropped, two ranks on the host", host_of_two_isolated),
    ("packets dropped, first call 2 s later", call_just_before_the_verdict),
    ("cut between neighbours", || cut([0, 1], true)),
    ("cut between ranks that are not neighbours", || cut([0, 3], true)),
    ("cut in one direction", || cut([1, 2], false)),
    ("cut from a rank that is stopped", cut_from_a_stopped_rank),
    ("firewall resets between neighbours", || reset([0, 1])),
    ("firewall resets between ranks that are not neighbours", || reset([0, 3])),
];

const SHORT_LIMIT: &[(&str, &str)] = &[("ALLHANDS_SILENCE_TIMEOUT", "2s")];
/// Longer than it takes to suspect a silent host, and than a handshake may last.
const LONG_STOP: Duration = Duration::from_secs(12);

fn link_down_in_mid_transfer() -> Option<Duration> {
    let network = Network::new(3)?;
    let mut job = network.job_with(&[0, 1, 2], SHORT_LIMIT);
    job.tell(job.all(), transfer_for_ever);
    sleep(MOMENT);
    network.pull_cable(0);
    job.start_clock();
    let delay = job.fail([1, 2], Died, &[0], &["rank 0 (node0, pid", "silent"]);
    job.fail_with_any([0], Died, &[&[1], &[2]], &["silent"]);
    job.tell_with([1, 2], 2, regroup);
    job.succeed([1, 2]);
    Some(delay)
}

fn host_of_two_isolated() -> Option<Duration> {
    let network = Network::new(3)?;
    let mut job = network.job_with(&[0, 0, 1, 1, 2, 2], SHORT_LIMIT);
    job.run(job.all(), |rank| every_call(rank));
    network.isolate(1);
    let others = job.all_but(&[2, 3]);
    job.tell(&others, |rank| rank.receive(&mut [0u8], None, 1).map(drop));
    let delay = job.fail_with_any(&others, Died, &[&[2], &[3]], &["(node1, pid", "silent"]);
    job.tell_with(&others, 4, regroup);
    job.succeed(&others);
    Some(delay)
}

/// The kernel's own timer starts afresh at a write, so here it alone would take twice as long.
fn call_just_before_the_verdict() -> Option<Duration> {
    let network = Network::new(2)?;
    let mut job = network.job_with(&[0, 1], SHORT_LIMIT);
    network.isolate(1);
    job.tell([0], |rank| {
        sleep(Duration::from_secs(2));
        rank.barrier()
    });
    Some(job.fail([0], Died, &[1], &["silent"]))
}

/// Of six ranks, only those that are three apart are not neighbours in the watch.
fn cut(pair: [usize; 2], both_ways: bool) -> Option<Duration> {
    let network = Network::new(6)?;
    let mut job = network.job_with(&[0, 1, 2, 3, 4, 5], SHORT_LIMIT);
    job.run(job.all(), |rank| rank.barrier());
    network.drop_packets(pair[0], pair[1]);
    if both_ways {
        network.drop_packets(pair[1], pair[0]);
    }
    let delay = expect_cut(&mut job, pair);
    network.pass_packets(pair[0], pair[1]);
    if both_ways {
        network.pass_packets(pair[1], pair[0]);
    }
    job.run(job.all(), |rank| every_call(&rank.subgroup(&rank.survivors())?));
    Some(delay)
}

/// It cannot object, so it is taken for dead. When it wakes it must blame neither itself nor a closed connection.
fn cut_from_a_stopped_rank() -> Option<Duration> {
    let network = Network::new(4)?;
    let mut job = network.job_with(&[0, 1, 2, 3], SHORT_LIMIT);
    job.stop(1);
    network.drop_packets(0, 1);
    job.tell([0, 2, 3], |rank| rank.barrier());
    let delay = job.fail([0, 2, 3], Died, &[1], &[]);
    job.signal(1, libc::SIGCONT);
    job.tell([1], |rank| rank.barrier().and_then(|()| rank.barrier()));
    let failure = job.hear(1).failure.unwrap();
    assert!(failure.kind == "Died" && failure.ranks != [1] && !failure.text.contains("goodbye"), "{failure:?}");
    job.tell_with([0, 2, 3], 3, regroup);
    job.succeed([0, 2, 3]);
    Some(delay)
}

fn reset(pair: [usize; 2]) -> Option<Duration> {
    let network = Network::new(6)?;
    let mut job = network.job_with(&[0, 1, 2, 3, 4, 5], SHORT_LIMIT);
    let is_walled = network.reject_packets(pair[0], pair[1]) && network.reject_packets(pair[1], pair[0]);
    is_walled.then(|| expect_cut(&mut job, pair))
}

/// Checks that all ranks name the pair, and can go on without its second.
fn expect_cut(job: &mut Job, pair: [usize; 2]) -> Duration {
    job.tell(job.all(), |rank| {
        rank.all_to_all_uneven(&[0u8; 6], &mut [0u8; 6], &[1; 6], &[1; 6]).and_then(|()| rank.barrier())
    });
    let hosts = pair.map(|rank| format!("rank {rank} (node{rank}, pid"));
    let delay = job.fail(job.all(), Unreachable, &pair, &[&hosts[0], &hosts[1]]);
    job.tell_with(job.all_but(&pair[1..]), pair[1], |rank| {
        let mut members = rank.survivors();
        assert_eq!(members.len(), 6);
        members.remove(rank.number);
        every_call(&rank.subgroup(&members)?)
    });
    job.succeed(job.all_but(&pair[1..]));
    delay
}

#[test]
#[cfg_attr(allhands_portable, ignore = "needs TCP's user timeout and counters")]
fn silent_hosts_and_cuts_are_named() {
    side_by_side(CASES, |(_, case)| case());
}

#[test]
fn a_stopped_rank_causes_no_error_while_others_fill_its_sockets() {
    side_by_side(TRANSPORTS, |transport| {
        let mut job = Job::with_variables(4, transport, SHORT_LIMIT).connected();
        job.stop(2);
        let start = Instant::now();
        job.run([0, 1, 3], |rank| {
            rank.keep(|group| group.start_all_reduce(vec![0f32; 4 << 20], allhands::Op::Sum))?;
            rank.keep(|group| group.start_send(vec![0u8; 100], 2, 1))
        });
        // Every rank hears of each failure and close: over a megabyte, about more groups than the watch remembers.
        for _ in 0..10 {
            job.run([0, 1, 3], |rank| {
                (0..200).try_for_each(|_| rank.subgroup(&[rank.rank()]).map(|alone| alone.abort(&"x".repeat(200))))
            });
        }
        sleep(LONG_STOP.saturating_sub(start.elapsed()));
        job.signal(2, libc::SIGCONT);
        job.run([2], |rank| {
            rank.all_reduce(&mut vec![0f32; 4 << 20], allhands::Op::Sum)?;
            (0..3).try_for_each(|_| rank.receive(&mut [0u8; 100], None, 1).map(drop))
        });
        job.run([0, 1, 3], Rank::wait_for_all);
        job.run(job.all(), |rank| checked_call(rank, 0, 100, 0));

        // The backlog must die down, and not go round for ever.
        let start = Instant::now();
        while crate::resources::idle_load(&mut job, MOMENT) > 0.02 {
            assert!(start.elapsed() < crate::job::GENEROUS, "the watch stays busy");
        }
        job.tell([0, 1, 2], |rank| rank.barrier());
        crate::kills::kill_and_expect_blame(&mut job, 3);
    });
}
