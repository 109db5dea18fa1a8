//! Shared buffers are read where they lie, and are safe from peers that die, stop or fork.
#![cfg(not(allhands_portable))]

use std::fs;
use std::io::{Read, Write};
use std::thread::{self, sleep};

use allhands::ErrorKind::{Aborted, Died};
use allhands::testing::Harness;
use allhands::{Algorithm, Group, Op, Result, SharedBuffer};

use crate::fork::{fork, succeeded};
use crate::job::{Job, MOMENT, side_by_side};
use crate::rank::Rank;
use crate::resources::{memfd_bytes, set_limit};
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

/// Rank 0 stops while it waits for its only frame. Rank 1 lends that, aborts, and writes other values into it.
#[test]
fn a_stopped_reader_does_not_succeed_with_what_was_taken_back() {
    const COUNT: usize = 16 << 10;
    let mut job = Job::new(2, "auto");
    job.run(job.all(), |rank| rank.barrier());
    job.tell([0], |rank| rank.reduce_scatter(&vec![1u32; 2 * COUNT], &mut vec![0u32; COUNT], Op::Sum));
    sleep(MOMENT);
    job.stop(0);
    while !fs::read_to_string(format!("/proc/{}/status", job.pid(0))).unwrap().contains("(stopped)") {
        sleep(MOMENT / 10);
    }
    job.tell([1], |rank| {
        let (mut input, group) = (filled(2 * COUNT, 1), Group::clone(rank));
        thread::spawn(move || {
            sleep(MOMENT);
            group.abort("enough");
        });
        let outcome = rank.reduce_scatter(&input, &mut vec![0u32; COUNT], Op::Sum);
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
            assert_eq!(touched_kib("r--s"), 0, "the dead rank's buffers are not kept in memory");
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

#[test]
fn a_reader_with_little_address_space_gets_copies() {
    let mut job = Job::spawn(2, "auto", |_, _| {});
    job.run([0], |_| {
        set_limit(libc::RLIMIT_AS, 1 << 40);
        Ok(())
    });
    let mut job = job.connected();
    job.run(job.all(), |rank| {
        let mut buffer = filled(BLOCK, 0);
        checked_sum(rank, &mut buffer)?;
        assert_eq!(touched_kib("r--s") > 0, rank.rank() == 1);
        rank.barrier()
    });
}

#[test]
fn a_buffer_that_a_child_has_is_freed_only_once_the_child_has_ended() {
    Job::spawn(1, "auto", |_, _| {}).run([0], |_| {
        let (_keeps_the_file, buffer) = (filled(1, 0), filled(BLOCK, 7));
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        let child = fork(|| {
            reader.read_exact(&mut [0]).unwrap();
            assert!(buffer[..] == [7; BLOCK]);
        });
        let held_bytes = || memfd_bytes(std::process::id()) as usize;
        drop(buffer);
        drop(filled(BLOCK, 8));
        assert!(held_bytes() >= 4 * BLOCK);
        writer.write_all(&[0]).unwrap();
        assert!(succeeded(child));
        drop(filled(1, 0));
        assert!(held_bytes() < 4 * BLOCK);
        Ok(())
    });
}

#[test]
fn a_child_that_may_not_copy_a_buffer_cannot_write_it() {
    Job::spawn(1, "auto", |_, _| {}).run([0], |_| {
        let mut buffers = [(); 4].map(|()| SharedBuffer::<u8>::zeroed(1 << 30).unwrap());
        set_limit(libc::RLIMIT_DATA, 2 << 30);
        set_limit(libc::RLIMIT_CORE, 0);
        assert!(succeeded(fork(|| assert!(buffers.iter().all(|buffer| buffer[0] == 0)))));
        assert!(!succeeded(fork(|| buffers.iter_mut().for_each(|buffer| buffer[0] = 9))));
        assert!(buffers.iter().all(|buffer| buffer[0] == 0));
        Ok(())
    });
}
