//! `abort` unblocks every call, here and on the other ranks.

use std::sync::{Arc, Barrier};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use allhands::ErrorKind::Aborted;
use allhands::{Group, Op, Result};

use crate::job::{Job, MOMENT, on_each_transport};
use crate::workload::{LARGE, start_calls_that_wait, transfer_for_ever};

/// Blocks a thread of rank 0 in each sort of call and aborts from another. Returns how long the slowest took to end.
pub fn abort_blocked_threads(job: &mut Job) -> Duration {
    job.tell([1], |rank| rank.receive(&mut [0u8], 2, 0).map(drop));
    job.tell_with([0], 2, |rank| {
        let calls: [fn(&Group) -> Result<()>; 6] = [
            |group| group.all_reduce(&mut vec![0f32; LARGE], Op::Sum),
            |group| group.barrier(),
            |group| Ok(group.start_barrier()?.wait()?),
            |group| group.send(&vec![0f32; LARGE], 2, 0),
            |group| group.receive(&mut [0u8], None, 0).map(drop),
            |group| group.subgroup(&[0, 2]).map(drop),
        ];
        start_calls_that_wait(rank)?;
        let (group, started) = (rank.clone(), Arc::new(Barrier::new(calls.len() + 1)));
        let threads = calls.map(|call| {
            let (group, started) = (group.clone(), started.clone());
            thread::spawn(move || {
                started.wait();
                call(&group)
            })
        });
        // A subgroup that is begun after the abort is not ended by it.
        started.wait();
        sleep(4 * MOMENT);
        let start = Instant::now();
        group.abort("enough");
        for thread in threads {
            let error = thread.join().unwrap().unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (Aborted, &[0][..]), "{error}");
        }
        assert_eq!(rank.wait_for_all().unwrap_err().kind(), Aborted);
        rank.number = start.elapsed().as_micros() as usize;
        Ok(())
    });
    job.fail([1], Aborted, &[0], &["rank 0 (", "aborted the group: enough"]);
    Duration::from_micros(job.hear(0).number as u64)
}

#[test]
fn abort_unblocks_every_sort_of_call() {
    on_each_transport(3, abort_blocked_threads);
}

#[test]
fn abort_ends_calls_that_are_moving() {
    on_each_transport(3, |job| {
        job.run([1], |rank| {
            let group = rank.clone();
            thread::spawn(move || {
                sleep(MOMENT);
                group.abort("enough");
            });
            Ok(())
        });
        job.tell(job.all(), transfer_for_ever);
        job.fail(job.all(), Aborted, &[1], &["enough"]);
    });
}

#[test]
fn abort_unblocks_a_close() {
    on_each_transport(2, |job| {
        job.tell([0], |rank| {
            rank.broadcast(&mut [0u8], 0)?;
            let group = rank.clone();
            thread::spawn(move || {
                sleep(MOMENT);
                group.abort("enough");
            });
            rank.close()
        });
        job.fail([0], Aborted, &[0], &["enough"]);
    });
}
