//! Device memory is done without where it cannot be had, and calls that fail in it leave no stream waiting.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use allhands::store::FileStore;
use allhands::testing::{self, Harness};
use allhands::{ErrorKind, Group, Op};

use crate::exchange::{LARGE, direct, direct_and_ordered, ready_stream, sum_stays_on_device};
use crate::rig::{self, CHILD, Hold, MOMENT, assert_says, child, download, eventually, stream, upload};

/// Makes calls on each rank's one of `devices` for longer than setting up takes, and returns the device memory held.
fn stay_in_pinned_memory(devices: [usize; 2]) -> Vec<u64> {
    Harness::new(2).configure(direct).run(move |group| {
        let stream = stream(devices[group.rank()]);
        for _ in 0..5 {
            assert!(!sum_stays_on_device(&group, &stream));
            eventually(|| !rig::has_thread("allhands-setup"));
        }
        group.stats().cache.device_bytes
    })
}

#[test]
fn devices_without_peer_access_allocate_nothing() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("several devices") else { return };
    let exports = driver.count(c"cuIpcGetMemHandle");
    assert_eq!(stay_in_pinned_memory([0, 2]), [0, 0]);
    assert_eq!(driver.count(c"cuIpcGetMemHandle"), exports);
}

#[test]
fn peer_access_that_loses_data_is_not_used() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("several devices") else { return };
    Harness::new(2).configure(direct).run(|group| drop(ready_stream(&group, group.rank())));
    driver.set_mode(c"peer access loses data", true);
    stay_in_pinned_memory([0, 1]);
}

#[test]
fn an_error_in_setting_up_fails_no_call() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("an error on demand") else { return };
    for (function, grace) in [(c"cuIpcGetMemHandle", 0), (c"cuLaunchKernel", 0), (c"cuLaunchKernel", 1)] {
        driver.fail(function, 1, grace, 1);
        stay_in_pinned_memory([0, 1]);
    }
}

#[test]
fn an_error_in_a_launch_fails_every_rank() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("an error on demand") else { return };
    for configure in [direct, direct_and_ordered] {
        Harness::new(2).configure(configure).run(move |group| {
            let buffer = upload(&ready_stream(&group, group.rank()), &vec![1; LARGE]);
            if group.rank() == 1 {
                driver.fail(c"cuLaunchKernel", 1, 0, 1);
            }
            let error = group.start_all_reduce(buffer, Op::Sum).unwrap().wait().unwrap_err().error;
            assert_says(&error, ErrorKind::Device, "launching a kernel");
            assert_eq!(error.ranks(), [1]);
        });
    }
}

#[test]
fn calls_that_differ_fail_before_any_output_is_written() {
    let _turn = rig::begin();
    for configure in [direct, direct_and_ordered] {
        for counts in [[LARGE, LARGE + 1], [LARGE, 10]] {
            Harness::new(2).configure(configure).run(move |group| {
                let buffer = upload(&ready_stream(&group, 0), &vec![1; counts[group.rank()]]);
                testing::barrier();
                let failed = group.start_all_reduce(buffer, Op::Sum).unwrap().wait().unwrap_err();
                testing::barrier();
                assert_says(&failed.error, ErrorKind::Mismatch, "differs between ranks");
                assert!(group.rank() == 1 || download(&failed.buffers) == vec![1; LARGE]);
            });
        }
    }
}

#[test]
fn a_stuck_stream_times_out_and_its_buffer_is_never_touched() {
    let _turn = rig::begin();
    Harness::new(2).configure(direct).run(|group| {
        let stream = ready_stream(&group, 0);
        let mut buffer = upload(&stream, &vec![1; LARGE]);
        testing::barrier();
        let hold = (group.rank() == 1).then(|| Hold::new(&stream));
        let hurried = group.with_timeout(Duration::from_secs(if group.rank() == 1 { 1 } else { 60 }));
        let error = hurried.all_reduce(&mut buffer, Op::Sum).unwrap_err();
        assert_says(&error, ErrorKind::Timeout, "waiting for earlier work on its CUDA stream");
        drop(hold);
        assert!(download(&buffer) == vec![1; LARGE]);
    });
}

#[test]
fn after_an_abort_the_stream_drains_and_a_new_group_has_memory_of_its_own() {
    let _turn = rig::begin();
    Harness::new(2).configure(direct_and_ordered).run(|group| {
        let stream = ready_stream(&group, 0);
        let mut buffer = upload(&stream, &vec![1; LARGE]);
        testing::barrier();
        if group.rank() == 0 {
            for _ in 0..3 {
                buffer = group.start_all_reduce(buffer, Op::Sum).unwrap().wait_on_stream().unwrap();
            }
            std::thread::sleep(MOMENT);
        }
        testing::barrier();
        if group.rank() == 1 {
            group.abort("as planned");
        }
        stream.synchronize().unwrap();
        assert_says(&group.check().unwrap_err(), ErrorKind::Aborted, "as planned");
        ready_stream(&group.subgroup(&[0, 1]).unwrap(), 0);
    });
}

/// The ranks are processes, which open each other's memory by handle. Rank 1 is killed at a moment that differs from
/// round to round, and no call that has succeeded may have a wrong result.
#[test]
fn a_peer_that_is_killed_in_device_memory_is_named() {
    let _turn = rig::begin();
    let sum_until_failure = |rank, path: &Path, is_ordered, on_ready: &dyn Fn()| {
        let builder = direct(Group::builder(rank, 2)).stream_ordered(is_ordered);
        let group = builder.store(Arc::new(FileStore::open(path).unwrap())).connect().unwrap();
        let stream = ready_stream(&group, 0);
        on_ready();
        (1..).find_map(|call| {
            let buffer = upload(&stream, &vec![call; LARGE]);
            let outcome = group.start_all_reduce(buffer, Op::Sum).unwrap().wait();
            outcome.map(|buffer| assert!(download(&buffer) == vec![2 * call; LARGE])).err().map(|failed| failed.error)
        })
    };
    if let Some(path) = std::env::var_os(CHILD) {
        panic!("{:?}", sum_until_failure(1, path.as_ref(), true, &|| ()));
    }
    for round in 0..4 {
        let folder = tempfile::tempdir().unwrap();
        let mut peer =
            child("exchange_failures::a_peer_that_is_killed_in_device_memory_is_named", folder.path()).spawn().unwrap();
        let pid = peer.id() as i32;
        let kill_soon = || {
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_micros(100_000 + round * 7919));
                // SAFETY: the child is waited for only once this has ended it, so the number is still its own.
                unsafe { libc::kill(pid, libc::SIGKILL) };
            });
        };
        let error = sum_until_failure(0, folder.path(), round % 2 == 0, &kill_soon).unwrap();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Died, &[1][..]), "{error}");
        peer.wait().unwrap();
    }
}

/// A peer's last step may come after a rank's own call has ended, and so after that rank's process has.
#[test]
fn a_rank_may_exit_straight_after_a_call_that_its_peer_has_yet_to_finish() {
    let _turn = rig::begin();
    let sum = |rank, path: &Path| {
        let builder = direct(Group::builder(rank, 2)).store(Arc::new(FileStore::open(path).unwrap()));
        let group = builder.connect().unwrap();
        let mut buffer = upload(&ready_stream(&group, 0), &vec![1; 4 * LARGE]);
        group.all_reduce(&mut buffer, Op::Sum).unwrap();
        (group, buffer)
    };
    if let Some(path) = std::env::var_os(CHILD) {
        let _open = sum(1, path.as_ref());
        std::process::exit(0);
    }
    let folder = tempfile::tempdir().unwrap();
    let test = "exchange_failures::a_rank_may_exit_straight_after_a_call_that_its_peer_has_yet_to_finish";
    let mut peer = child(test, folder.path()).spawn().unwrap();
    let (_group, buffer) = sum(0, folder.path());
    assert!(peer.wait().unwrap().success() && download(&buffer) == vec![2; 4 * LARGE]);
}

#[test]
fn an_exit_in_the_middle_of_setting_up_is_clean() {
    let _turn = rig::begin();
    if std::env::var_os(CHILD).is_none() {
        let mut child = child("exchange_failures::an_exit_in_the_middle_of_setting_up_is_clean", "1");
        // The driver then compiles the kernels afresh.
        let output = child.env("CUDA_CACHE_DISABLE", "1").output().unwrap();
        return assert_eq!(output.status.code(), Some(42), "{output:?}");
    }
    Harness::new(2).configure(direct).run(|group| {
        group.all_reduce(&mut upload(&stream(0), &vec![1; LARGE]), Op::Sum).unwrap();
        testing::barrier();
        if group.rank() == 0 {
            std::process::exit(42);
        }
        testing::barrier();
    });
}
