//! A host that is silent for less than the limit causes a warning and no error. Beyond it, all agree on who is gone.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use allhands::ErrorKind::{Died, Unreachable};
use allhands::{Builder, Result};

use crate::job::{GENEROUS, Job, MOMENT, side_by_side};
use crate::network::Network;
use crate::rank::Rank;
use crate::recovery::regroup;
use crate::workload::{LARGE, checked_call, every_call};

/// The warnings that all ranks have printed, in order of rank.
pub fn warnings(job: &Job) -> Vec<String> {
    let output: String = job.all().into_iter().map(|rank| job.output(rank)).collect();
    output.lines().filter_map(|line| line.split_once("allhands: warning: ")).map(|(_, text)| text.into()).collect()
}

fn await_warnings(job: &Job, count: usize) -> Vec<String> {
    let start = Instant::now();
    while warnings(job).len() < count {
        assert!(start.elapsed() < GENEROUS, "only these warnings came: {:?}", warnings(job));
        sleep(Duration::from_millis(20));
    }
    warnings(job)
}

/// Waits until the ranks that are suspected are those whose bits are set in [`Rank::number`].
fn await_suspects(rank: &mut Rank) -> Result<()> {
    let expected = Vec::from_iter((0..rank.size()).filter(|other| rank.number >> other & 1 == 1));
    while rank.stats().suspected != expected {
        sleep(Duration::from_millis(20));
    }
    let record: serde_json::Value = serde_json::from_str(&rank.flight_record()?).unwrap();
    assert_eq!(record["suspected"], serde_json::json!(expected));
    Ok(())
}

type Case = fn() -> Option<()>;

#[test]
#[cfg_attr(allhands_portable, ignore = "needs TCP's user timeout and counters")]
fn outages_are_waited_out_or_end_in_one_group() {
    let cases: [Case; 11] = [
        idle_host_of_two_ranks,
        || in_mid_transfer(Network::isolate, Network::reconnect),
        || in_mid_transfer(Network::pull_cable, Network::plug_cable),
        stopped_rank_behind_a_closed_window,
        leave_during_an_outage,
        interrupt_a_goodbye,
        || timeout_comes_first(|rank| rank.barrier()),
        || timeout_comes_first(|rank| rank.receive(&mut [0u8], 2, 0).map(drop)),
        return_after_the_limit,
        black_hole,
        watch_links_reset,
    ];
    side_by_side(cases, |case| case());
}

fn idle_host_of_two_ranks() -> Option<()> {
    let network = Network::new(4)?;
    let mut job = network.job(&[0, 1, 2, 2, 3]);
    network.isolate(2);
    job.tell_with([0, 1, 4], 0b1100, await_suspects);
    job.succeed([0, 1, 4]);
    await_warnings(&job, 1);
    network.reconnect(2);
    job.run(job.all(), await_suspects);
    job.run(job.all(), |rank| every_call(rank));
    let silent = "node2 (ranks 2, 3) has gone silent; the job waits for up to 60 s (ALLHANDS_SILENCE_TIMEOUT)";
    assert_eq!(await_warnings(&job, 2), [silent, "node2 (ranks 2, 3) is back"]);
    Some(())
}

/// The links for the stripes and for messages are first dialled during the outage.
fn in_mid_transfer(damage: fn(&Network, usize), repair: fn(&Network, usize)) -> Option<()> {
    let network = Network::new(3)?;
    let mut job = network.job(&[0, 1, 2]);
    job.run(job.all(), |rank| checked_call(rank, 0, LARGE / 4, 0));
    job.tell([0, 1], |rank| checked_call(rank, 0, LARGE / 4, 1));
    sleep(MOMENT);
    damage(&network, 1);
    job.tell([2], |rank| checked_call(rank, 0, LARGE / 4, 1));
    job.tell([0], |rank| rank.send(&[7u8; 9], 1, 0));
    await_warnings(&job, 1);
    repair(&network, 1);
    job.succeed(job.all());
    job.run([1], |rank| rank.receive(&mut [0u8; 9], 0, 0).map(drop));
    job.succeed([0]);
    Some(())
}

/// With the shortest cap on its back-off, TCP would give this link up after 15 s. And only the kernel of the stopped
/// rank can show that its host is back.
fn stopped_rank_behind_a_closed_window() -> Option<()> {
    let network = Network::new(2)?;
    let mut job = network.job_with(&[0, 1], &[("ALLHANDS_SILENCE_TIMEOUT", "30s")]);
    job.run(job.all(), |rank| rank.broadcast(&mut vec![0u32; LARGE], 0));
    job.stop(1);
    job.tell([0], |rank| rank.broadcast(&mut vec![7u32; 4 * LARGE], 0));
    sleep(Duration::from_secs(3));
    network.isolate(1);
    sleep(Duration::from_secs(20));
    network.reconnect(1);
    assert!(await_warnings(&job, 2)[1].ends_with("is back"));
    job.signal(1, libc::SIGCONT);
    job.run([1], |rank| {
        let mut values = vec![0u32; 4 * LARGE];
        rank.broadcast(&mut values, 0).map(|()| assert!(values == vec![7; 4 * LARGE]))
    });
    job.succeed([0]);
    Some(())
}

fn leave_during_an_outage() -> Option<()> {
    let network = Network::new(3)?;
    let mut job = network.job(&[0, 1, 2]);
    job.run(job.all(), |rank| rank.barrier());
    sleep(MOMENT);
    network.isolate(2);
    job.tell([2], |_| std::process::exit(0));
    job.tell([0, 1], |rank| rank.barrier());
    assert!(await_warnings(&job, 2)[1].starts_with("rank 2 waits for a silent host"));
    network.reconnect(2);
    job.fail([0, 1], allhands::ErrorKind::Left, &[2], &[]);
    assert!(job.exit_status(2).success());
    Some(())
}

/// With no silence limit the goodbye would last a minute.
fn interrupt_a_goodbye() -> Option<()> {
    static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
    let network = Network::new(2)?;
    let mut job = network.job_with(&[0, 1], &[("ALLHANDS_SILENCE_TIMEOUT", "never")]);
    job.run(job.all(), |rank| {
        rank.close()?;
        rank.group = Some(Builder::from_env()?.interrupt(|| IS_INTERRUPTED.load(SeqCst)).connect()?);
        rank.barrier()
    });
    sleep(MOMENT);
    network.isolate(1);
    let start = Instant::now();
    job.run([0], |rank| {
        std::thread::spawn(|| (sleep(Duration::from_secs(5)), IS_INTERRUPTED.store(true, SeqCst)));
        rank.close()
    });
    assert!(start.elapsed() < Duration::from_secs(45) && job.output(0).contains("rank 0 waits for a silent host"));
    Some(())
}

fn timeout_comes_first(call: crate::rank::Step) -> Option<()> {
    let network = Network::new(3)?;
    let mut job = network.job_with(&[0, 1, 2], &[("ALLHANDS_SILENCE_TIMEOUT", "never"), ("ALLHANDS_TIMEOUT", "10s")]);
    network.isolate(2);
    await_warnings(&job, 1);
    job.tell([0, 1], call);
    job.fail([0, 1], Died, &[2], &["silent"]);
    job.tell_with([0, 1], 2, regroup);
    job.succeed([0, 1]);
    Some(())
}

/// The host that was cut off has taken all others for dead, and none of them may believe it.
fn return_after_the_limit() -> Option<()> {
    let network = Network::new(8)?;
    let mut job = network.job_with(&[0, 1, 2, 3, 4, 5, 6, 7], &[("ALLHANDS_SILENCE_TIMEOUT", "2s")]);
    network.isolate(7);
    job.tell(job.all(), |rank| rank.barrier());
    let failure = job.hear(7).failure.unwrap();
    network.reconnect(7);
    assert!(failure.kind == "Died" && failure.ranks != [7], "{failure:?}");
    job.fail(job.all_but(&[7]), Died, &[7], &[]);
    sleep(Duration::from_secs(3));
    job.tell_with(job.all_but(&[7]), 7, regroup);
    job.tell_with([7], 1, regroup);
    job.succeed(job.all());
    Some(())
}

/// The path from host 0 to host 2 drops large packets. Rank 1 does not read for as long, and is not blamed.
fn black_hole() -> Option<()> {
    let network = Network::new(3)?;
    let mut job = network.job_with(&[0, 1, 2], &[("ALLHANDS_SILENCE_TIMEOUT", "8s")]);
    job.run(job.all(), |rank| every_call(rank));
    job.tell([0], |rank| rank.scatter(&vec![0u32; 6 * LARGE], &mut vec![0u32; 2 * LARGE], 0));
    sleep(Duration::from_secs(13));
    assert_eq!(warnings(&job), [""; 0]);
    job.run([1, 2], |rank| rank.scatter(&[0u32; 0], &mut vec![0u32; 2 * LARGE], 0));
    job.succeed([0]);

    network.drop_large_packets(0, 2).then_some(())?;
    job.tell(job.all(), |rank| checked_call(rank, 7, 10_000, 0).and_then(|()| rank.barrier()));
    job.fail(job.all(), Unreachable, &[0, 2], &["data from rank 0 (node0", "does not reach rank 2 (node2", "MTU"]);
    Some(())
}

/// A firewall resets all that rank 1 hears from rank 0, and forges refusals, while no data passes between them.
fn watch_links_reset() -> Option<()> {
    let network = Network::new(3)?;
    let mut job = network.job(&[0, 1, 2]);
    (network.reject_packets(0, 1) && network.reject_packets(1, 0)).then_some(())?;
    assert!(await_warnings(&job, 1)[0].starts_with("node0 (rank 0) and node1 (rank 1) cannot reach each other"));
    (0..2).for_each(|host| network.clear_firewall(host));
    assert_eq!(await_warnings(&job, 2)[1..], ["node0 (rank 0) and node1 (rank 1) reach each other again"]);
    job.run(job.all(), |rank| every_call(rank));
    Some(())
}
