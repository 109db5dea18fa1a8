//! Whatever goes wrong with calls queued, the streams drain and the program can learn of it.

use std::time::Duration;

use allhands::store::FileStore;
use allhands::testing::{self, Harness};
use allhands::{ErrorKind, Group, Op};

use crate::queued::{queue_sum, warm_stream};
use crate::rig::{self, CHILD, Hold, MOMENT, assert_says, child, download, eventually, ordered, stream, upload};

#[test]
fn after_an_abort_the_streams_drain_and_a_new_group_uses_them() {
    let _turn = rig::begin();
    for job in rig::transports(2, ordered) {
        job.run(|group| {
            let stream = warm_stream(&group);
            let mut buffer = upload(&stream, &vec![1; 50_000]);
            if group.rank() == 0 {
                for _ in 0..3 {
                    buffer = queue_sum(&group, buffer).wait_on_stream().unwrap();
                }
            }
            testing::barrier();
            if group.rank() == 1 {
                group.abort("as planned");
            }
            stream.synchronize().unwrap();
            assert_says(&group.check().unwrap_err(), ErrorKind::Aborted, "as planned");
            let next = group.start_all_reduce(buffer, Op::Sum).unwrap().wait_on_stream().unwrap_err();
            assert_says(&next.error, ErrorKind::Aborted, "as planned");

            let (buffer, new) = (upload(&stream, &[2]), group.subgroup(&group.survivors()).unwrap());
            assert_eq!(download(&queue_sum(&new, buffer).wait_on_stream().unwrap()), [4]);
        });
    }
}

#[test]
fn a_pageable_download_that_keeps_a_peer_thread_from_pinning_ends_at_the_timeout() {
    let _turn = rig::begin();
    Harness::new(2).configure(ordered).run(|group| {
        let stream = rig::stream(0);
        let buffer = upload(&stream, &[1]);
        testing::barrier();
        if group.rank() == 0 {
            let buffer = queue_sum(&group.with_timeout(Duration::from_secs(6)), buffer).wait_on_stream().unwrap();
            testing::barrier();
            stream.clone_dtoh(&buffer).unwrap();
            let error = group.check().unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1][..]), "{error}");
        } else {
            testing::barrier();
            // Nothing shows when the peer is inside the driver.
            std::thread::sleep(Duration::from_secs(3));
            // The call may yet succeed, from what the peer sent before it gave up.
            drop(group.start_all_reduce(buffer, Op::Sum).map(|work| work.wait().is_ok()));
            eventually(|| group.check().is_err());
        }
    });
}

#[test]
fn a_mismatch_is_found_by_whoever_has_seen_the_stream_pass() {
    let _turn = rig::begin();
    Harness::new(2).configure(ordered).run(|group| {
        let stream = warm_stream(&group);
        let work = queue_sum(&group, upload(&stream, &vec![1; 10 + group.rank()]));
        stream.synchronize().unwrap();
        assert_says(&group.check().unwrap_err(), ErrorKind::Mismatch, "all_reduce(sum, 11 x i32)");
        assert_eq!(work.wait().unwrap_err().error.ranks(), [0, 1]);
    });
}

#[test]
fn closing_reports_a_failure_that_nothing_else_has() {
    let _turn = rig::begin();
    for is_checked in [false, true] {
        Harness::new(2).configure(ordered).run(move |group| {
            let stream = warm_stream(&group);
            if group.rank() == 1 {
                testing::barrier();
                return group.close().unwrap();
            }
            let _buffer = queue_sum(&group, upload(&stream, &[1])).wait_on_stream().unwrap();
            testing::barrier();
            stream.synchronize().unwrap();
            if is_checked {
                assert_says(&group.check().unwrap_err(), ErrorKind::Left, "rank 1");
                group.close().unwrap();
            } else {
                assert_says(&group.close().unwrap_err(), ErrorKind::Left, "rank 1");
            }
        });
    }
}

#[test]
fn a_failed_call_keeps_its_buffer_until_a_stuck_stream_has_passed_it() {
    let _turn = rig::begin();
    let mut ranks = Harness::new(2).configure(ordered).run(|group| {
        let stream = warm_stream(&group);
        let (mut buffer, peer) = (upload(&stream, &[1; 100]), 1 - group.rank());
        // Closing must not wait to unpin what messages use either.
        group.send_recv(&buffer.clone(), peer, &mut buffer, peer, 0).unwrap();
        testing::barrier();
        let hold = (group.rank() == 1).then(|| Hold::new(&stream));
        let work = queue_sum(&group.with_timeout(Duration::from_secs(if group.rank() == 1 { 1 } else { 60 })), buffer);
        eventually(|| group.check().is_err());
        assert_says(&group.check().unwrap_err(), ErrorKind::Timeout, "waiting for earlier work on its CUDA stream");
        (hold, work)
    });
    // The groups have closed, with the stream still stuck.
    let (hold, work) = ranks.pop().unwrap();
    assert!(!work.wait_for(MOMENT));
    drop(hold);
    assert_eq!(work.wait().unwrap_err().error.ranks(), [1]);
}

#[test]
fn an_error_while_queueing_fails_every_rank() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("an error on demand") else { return };
    let faults = [
        (c"cuMemHostGetDevicePointer_v2", 0, "finding a flag"),
        (c"cuStreamWaitValue32_v2", 2, "queueing a wait"),
        (c"cuStreamWriteValue32_v2", 3, "queueing a signal"),
        (c"cuMemcpyHtoDAsync_v2", 3, "copying from the host"),
        (c"cuMemHostRegister_v2", 0, "pinning"),
    ];
    for (function, grace, words) in faults {
        driver.fail(function, 1, grace, usize::MAX);
        Harness::new(2).configure(ordered).run(move |group| {
            let work = group.start_all_reduce(upload(&stream(group.rank()), &vec![1; 1 << 20]), Op::Sum).unwrap();
            let error = work.wait().unwrap_err().error;
            assert_says(&error, ErrorKind::Device, words);
            assert_eq!(error.ranks(), [1]);
            testing::barrier();
            assert_eq!(driver.count(c"queued copies"), 0);
        });
    }
}

#[test]
fn a_call_ends_although_its_context_has_died() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("an error on demand") else { return };
    Harness::new(1).configure(ordered).run(move |group| {
        let stream = warm_stream(&group);
        let (buffer, _hold) = (upload(&stream, &[1]), Hold::new(&stream));
        let work = queue_sum(&group, buffer);
        driver.kill(0);
        group.abort("its kernel failed");
        let failed = work.wait().unwrap_err();
        driver.kill(usize::MAX);
        assert_says(&failed.error, ErrorKind::Aborted, "its kernel failed");
    });
}

/// Rank 1 makes queued calls until a signal ends or stops it, at a moment that differs from round to round.
#[test]
fn a_peer_that_is_killed_or_stopped_is_named() {
    let _turn = rig::begin();
    let join = |rank, path: &std::path::Path| {
        let store = std::sync::Arc::new(FileStore::open(path).unwrap());
        ordered(Group::builder(rank, 2)).store(store).connect().unwrap()
    };
    let sum_until_failure = |group: &Group, stream| {
        let mut buffer = upload(&stream, &vec![0; 100_000]);
        loop {
            match group.start_all_reduce(buffer, Op::Sum).unwrap().wait_on_stream() {
                Ok(summed) => buffer = summed,
                Err(failed) => break failed.error,
            }
        }
    };
    if let Some(path) = std::env::var_os(CHILD) {
        // Starting CUDA may take longer than the timeout.
        let stream = stream(1);
        panic!("{}", sum_until_failure(&join(1, path.as_ref()), stream));
    }
    let rounds = std::env::var("CUDA_TEST_KILLS").map_or(4, |rounds| rounds.parse().unwrap());
    for round in 0..rounds {
        let (folder, stream) = (tempfile::tempdir().unwrap(), stream(0));
        let mut peer =
            child("queued_failures::a_peer_that_is_killed_or_stopped_is_named", folder.path()).spawn().unwrap();
        let (signal, kind) =
            if round == 1 { (libc::SIGSTOP, ErrorKind::Timeout) } else { (libc::SIGKILL, ErrorKind::Died) };
        let (mut group, pid) = (join(0, folder.path()), peer.id() as i32);
        if kind == ErrorKind::Timeout {
            group = group.with_timeout(Duration::from_secs(3));
        }
        let watched = group.clone();
        let killer = std::thread::spawn(move || {
            eventually(|| watched.stats().cache.hits > 1);
            std::thread::sleep(Duration::from_micros(round * 7919 % 20_000));
            // SAFETY: the child has not been waited for, so the number is still its own.
            unsafe { libc::kill(pid, signal) };
        });
        let error = sum_until_failure(&group, stream.clone());
        assert_eq!((error.kind(), error.ranks()), (kind, &[1][..]), "{error}");
        stream.synchronize().unwrap();
        killer.join().unwrap();
        peer.kill().and_then(|()| peer.wait()).unwrap();
        let alone = group.subgroup(&[0]).unwrap();
        assert_eq!(download(&queue_sum(&alone, upload(&stream, &[7])).wait_on_stream().unwrap()), [7]);
    }
}

#[test]
fn an_exit_lets_the_stream_past_its_queued_calls() {
    let _turn = rig::begin();
    if std::env::var_os(CHILD).is_none() {
        let output = child("queued_failures::an_exit_lets_the_stream_past_its_queued_calls", "1").output().unwrap();
        return assert_eq!(output.status.code(), Some(42), "{output:?}");
    }
    extern "C" fn await_copies() {
        eventually(|| rig::stand_in().is_none_or(|driver| driver.count(c"queued copies") == 0));
    }
    // SAFETY: it is a function of this program. Being registered first, it runs after the library's handler.
    unsafe { libc::atexit(await_copies) };
    Harness::new(2).configure(ordered).run(|group| {
        let stream = warm_stream(&group);
        if group.rank() == 0 {
            let _work = queue_sum(&group, upload(&stream, &[1]));
            std::process::exit(42);
        }
        testing::barrier();
    });
}
