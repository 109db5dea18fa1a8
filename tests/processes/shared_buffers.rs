//! Shared buffers are read where they lie, and are safe from peers that die, stop or fork.
#![cfg(not(allhands_portable))]

use std::fs;
use std::sync::Once;
use std::thread::{self, sleep};

use allhands::ErrorKind::{Aborted, Died};
use allhands::testing::Harness;
use allhands::{Algorithm, Group, Op, Reduction, Result, SharedBuffer};

use crate::fork::{fork, succeeded};
use crate::job::{Job, MOMENT, side_by_side};
use crate::rank::Rank;
use crate::resources::set_limit;
use crate::workload::LARGE;

const BLOCK: usize = 1 << 18;

fn filled(len: usize, value: u32) -> SharedBuffer<u32> {
    let mut buffer = SharedBuffer::zeroed(len).unwrap();
    buffer.copy_from_slice(&[value].repeat(len));
    buffer
}

fn checked_sum(rank: &Rank, buffer: &mut [u32]) -> Result<()> {
    buffer.copy_from_slice(&[1].repeat(buffer.len()));
    rank.all_reduce(buffer, Op::Sum)?;
    assert!(*buffer == [rank.size() as u32].repeat(buffer.len()));
    Ok(())
}

/// The KiB that this process has touched in the memfds that it maps with `permissions`.
fn touched_kib(permissions: &str) -> usize {
    let (maps, mut is_counted) = (fs::read_to_string("/proc/self/smaps").unwrap(), false);
    let touched = maps.lines().filter_map(|line| {
        let words: Vec<_> = line.split_whitespace().collect();
        if !words[0].ends_with(':') {
            is_counted = words[1] == permissions && line.contains("/memfd:");
        }
        (is_counted && words[0] == "Rss:").then(|| words[1].parse::<usize>().unwrap())
    });
    touched.sum()
}

/// Makes the call of this `kind` on shared buffers, and checks that nothing was copied into an outbox.
fn call_without_copies(rank: &Group, kind: usize) -> Result<()> {
    let (mut input, mut output) = (filled(BLOCK * rank.size(), 1), filled(BLOCK * rank.size(), 0));
    rank.barrier()?;
    let (own_kib, at_root) = (touched_kib("rw-s"), if rank.rank() == 0 { output.len() } else { 0 });
    rank.barrier()?;
    match kind {
        0 => rank.all_reduce(&mut input, Op::Sum),
        1 => rank.all_gather(&input[..BLOCK], &mut output),
        2 => rank.reduce_scatter(&input, &mut output[..BLOCK], Op::Sum),
        3 => rank.broadcast(&mut input, 0),
        4 => rank.all_to_all(&input, &mut output),
        5 => rank.gather(&input[..BLOCK], &mut output[..at_root], 0),
        _ => rank.scatter(&input[..at_root], &mut output[..BLOCK], 0),
    }?;
    let (copied_kib, mut read_kib) = (touched_kib("rw-s").saturating_sub(own_kib), [touched_kib("r--s")]);
    rank.all_reduce(&mut read_kib, Op::Sum)?;
    assert!(copied_kib < 100 && read_kib[0] > 0, "call {kind}: {copied_kib} KiB copied, {read_kib:?} read");
    // No buffer is freed while a peer is counting.
    rank.barrier()
}

#[test]
fn collectives_read_shared_buffers_where_they_lie() {
    let mut job = Job::new(4, "auto");
    job.run(job.all(), |rank| (0..7).try_for_each(|kind| call_without_copies(rank, kind)));
    job.run(job.all(), |_| {
        assert_eq!(touched_kib("r--s"), 0, "freed buffers are gone from their readers too");
        Ok(())
    });
}

#[test]
fn so_do_the_local_levels_of_hierarchical_collectives() {
    // The ranks are threads of one process, in which nothing else touches shared memory.
    Job::spawn(1, "auto", |_, _| {}).run([0], |_| {
        let harness = Harness::on_hosts(&[0, 1, 0, 1]).configure(|builder| builder.algorithm(Algorithm::Hierarchical));
        harness.run(|group| (0..4).try_for_each(|kind| call_without_copies(&group, kind))).into_iter().collect()
    });
}

/// Rank 0 stops in the middle of its only fold. Rank 1 aborts, and writes other values into what rank 0 was reading.
#[test]
fn a_stopped_reader_does_not_succeed_with_what_was_taken_back() {
    const COUNT: usize = 16 << 10;
    fn sum(may_stop: bool) -> Reduction {
        static STOP: Once = Once::new();
        Reduction::custom::<u32>(move |left, right| {
            // SAFETY: it touches no memory.
            STOP.call_once(|| assert!(!may_stop || unsafe { libc::raise(libc::SIGSTOP) } == 0));
            left.iter_mut().zip(right).for_each(|(left, right)| *left += right);
        })
    }
    let mut job = Job::new(2, "auto");
    job.tell([0], |rank| rank.reduce_scatter(&vec![1u32; 2 * COUNT], &mut vec![0u32; COUNT], sum(true)));
    job.tell_with([1], job.pid(0) as usize, |rank| {
        let (mut input, rank) = (filled(2 * COUNT, 1), &*rank);
        let (group, status) = (Group::clone(rank), format!("/proc/{}/status", rank.number));
        thread::spawn(move || {
            while !fs::read_to_string(&status).unwrap().contains("(stopped)") {
                sleep(MOMENT / 10);
            }
            group.abort("enough");
        });
        let outcome = rank.reduce_scatter(&input, &mut vec![0u32; COUNT], sum(false));
        input.fill(1000);
        std::mem::forget(input);
        outcome
    });
    job.fail([1], Aborted, &[1], &["enough"]);
    job.signal(0, libc::SIGCONT);
    job.fail([0], Aborted, &[1], &["enough"]);
}

#[test]
fn a_death_in_mid_call_gives_no_wrong_sum_and_leaves_the_buffers_to_their_owners() {
    side_by_side([0, 2], |victim| {
        let mut job = Job::new(3, "auto");
        job.tell(job.all(), |rank| {
            let mut buffer = filled(LARGE, 0);
            let error = std::iter::repeat_with(|| checked_sum(rank, &mut buffer)).find_map(Result::err).unwrap();
            buffer.copy_from_slice(&[7].repeat(LARGE));
            sleep(MOMENT);
            assert!(buffer[..] == [7].repeat(LARGE));
            Err(error)
        });
        sleep(2 * MOMENT);
        job.kill(victim);
        job.fail(job.all_but(&[victim]), Died, &[victim], &[]);
    });
}

#[test]
fn a_forked_child_can_use_a_shared_buffer_and_cannot_change_its_parents() {
    let mut job = Job::new(2, "auto");
    job.run(job.all(), |rank| {
        let mut buffer = Some(filled(BLOCK, 0));
        checked_sum(rank, buffer.as_mut().unwrap())?;
        assert!(succeeded(fork(|| {
            let mut inherited = buffer.take().unwrap();
            assert!(inherited[..] == [2; BLOCK] && !inherited.is_shared());
            inherited[..BLOCK / 2].fill(5);
            let own = filled(BLOCK, 6);
            assert!(own.is_shared() && (inherited[0], inherited[BLOCK - 1]) == (5, 2));
        })));
        assert!(buffer.as_ref().unwrap()[..] == [2; BLOCK]);
        checked_sum(rank, buffer.as_mut().unwrap())
    });
}

#[test]
fn a_rank_that_cannot_make_a_heap_gets_ordinary_buffers() {
    let mut job = Job::spawn(3, "auto", |_, _| {});
    job.run([1], |_| {
        // That is enough for an outbox.
        set_limit(libc::RLIMIT_FSIZE, 1 << 30);
        Ok(())
    });
    let mut job = job.connected();
    job.run(job.all(), |rank| {
        let mut buffer = filled(BLOCK, 0);
        assert_eq!(buffer.is_shared(), rank.rank() != 1);
        checked_sum(rank, &mut buffer)
    });
}
