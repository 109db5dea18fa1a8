//! Whatever goes wrong gives a clear error, and leaves no copy running.

use std::process::Output;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use allhands::store::FileStore;
use allhands::testing::{self, Harness};
use allhands::{DType, ErrorKind, Group, Op, Place, RawBuffer, Reduction, cuda};

use crate::rig::{self, CHILD, Hold, assert_says, child, cramped, download, stream, sums, upload, values};

fn assert_no_copy_is_queued() {
    rig::stand_in().inspect(|driver| assert_eq!(driver.count(c"queued copies"), 0));
}

fn assert_device_is_refused(device: usize, words: &'static str) {
    testing::run(2, move |group| {
        let place = Place::cuda(device, 0);
        // SAFETY: the buffer is refused before its memory is used.
        let mut buffer = unsafe { RawBuffer::new(&[(std::ptr::dangling_mut(), 1)], DType::U8, place, ()) }.unwrap();
        if group.rank() == 0 {
            assert_says(&group.all_reduce(&mut buffer, Op::Sum).unwrap_err(), ErrorKind::Device, words);
            assert_says(&group.send(&buffer, 1, 0).unwrap_err(), ErrorKind::Device, words);
            assert!(!cuda::is_available(&[&buffer]));
            assert_says(&cuda::broadcast(&mut [buffer], 0).unwrap_err(), ErrorKind::Device, words);
        }
        group.barrier().unwrap();
    });
}

#[test]
fn without_a_driver_asking_for_cuda_is_an_error() {
    if std::env::var_os(CHILD).is_none() {
        // A real driver that is shown no device does not start either.
        let output = child("failures::without_a_driver_asking_for_cuda_is_an_error", "1")
            .env("CUDA_VISIBLE_DEVICES", "")
            .output();
        return assert!(output.as_ref().unwrap().status.success(), "{output:?}");
    }
    assert_says(&cuda::device_count().unwrap_err(), ErrorKind::Device, "CUDA is not available");
    assert_eq!(allhands::capabilities().cuda_devices, 0);
    assert_device_is_refused(0, "CUDA is not available");
}

#[test]
fn a_missing_device_is_refused_and_leaves_the_group_usable() {
    let _turn = rig::begin();
    assert_device_is_refused(99, "there is no CUDA device 99");
}

#[test]
fn a_stuck_stream_times_out_and_its_buffer_is_never_touched() {
    let _turn = rig::begin();
    for is_message in [false, true] {
        let mut results = testing::run(2, move |group| {
            let stream = stream(group.rank());
            let mut buffer = upload(&stream, &[1; 100]);
            group.all_reduce(&mut buffer, Op::Sum).unwrap();
            testing::barrier();
            let hold = (group.rank() == 1).then(|| Hold::new(&stream));
            let hasty = group.with_timeout(Duration::from_secs(if group.rank() == 1 { 1 } else { 60 }));
            let error = match (is_message, group.rank()) {
                (false, _) => hasty.all_reduce(&mut buffer, Op::Sum).unwrap_err(),
                (true, 0) => hasty.receive(&mut buffer, 1, 0).unwrap_err(),
                (true, _) => hasty.send(&buffer, 0, 0).unwrap_err(),
            };
            assert_says(&error, ErrorKind::Timeout, "waiting for earlier work on its CUDA stream");
            assert_eq!(error.ranks(), [1]);
            (hold, buffer)
        });
        // The groups have closed, with the stream still stuck.
        let (hold, buffer) = results.pop().unwrap();
        drop(hold);
        assert_eq!(download(&buffer), [2; 100]);
        std::thread::sleep(rig::MOMENT);
    }
}

#[test]
fn a_cuda_error_fails_every_rank() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("an error on demand") else { return };
    let faults = [
        (c"cuMemcpyDtoHAsync_v2", 3, "copying to the host: CUDA_ERROR_ILLEGAL_ADDRESS"),
        (c"cuMemcpyHtoDAsync_v2", 3, "copying from the host"),
        (c"cuEventQuery", 9, "waiting for a stream"),
        (c"cuEventRecord", 2, "recording an event"),
        (c"cuStreamCreateWithPriority", 0, "making a stream"),
        (c"cuMemHostRegister_v2", 0, "pinning"),
    ];
    for ((function, grace, words), is_message) in faults.into_iter().flat_map(|fault| [(fault, false), (fault, true)]) {
        driver.fail(c"", 0, 0, 0);
        Harness::new(2).configure(cramped).run(move |group| {
            let (stream, peer) = (stream(group.rank()), 1 - group.rank());
            let [input, mut output] = [0, 1].map(|_| upload(&stream, &vec![1; 1 << 20]));
            testing::barrier();
            driver.fail(function, 1, grace, usize::MAX);
            testing::barrier();
            let error = match is_message {
                false => group.all_reduce_into(&input, &mut output, Op::Sum).unwrap_err(),
                true => group.send_recv(&input, peer, &mut output, peer, 0).unwrap_err(),
            };
            assert_says(&error, ErrorKind::Device, words);
            assert_eq!(error.ranks(), [1]);
            testing::barrier();
            assert_no_copy_is_queued();
        });
    }
}

#[test]
fn a_cuda_error_before_the_first_copy_fails_every_rank() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("an error on demand") else { return };
    for (function, call) in
        [c"cuStreamQuery", c"cuStreamIsCapturing"].into_iter().flat_map(|f| [0, 1, 2, 3].map(|c| (f, c)))
    {
        driver.fail(function, 1, 0, usize::MAX);
        testing::run(2, move |group| {
            let (stream, peer) = (stream(group.rank()), 1 - group.rank());
            let [mut one, mut other] = [1, 2].map(|blocks| upload(&stream, &vec![1; blocks * 100]));
            let outcome = match call {
                0 => group.all_gather(&one, &mut other),
                1 => group.all_reduce_coalesced(&mut [one, other], Op::Sum),
                2 => group.send_recv(&one, peer, &mut other, peer, 0).map(drop),
                _ => group.all_reduce_devices(&mut [&mut one], Op::Sum),
            };
            let error = outcome.unwrap_err();
            assert_says(&error, ErrorKind::Device, "querying the buffer's stream");
            assert_eq!(error.ranks(), [1]);
        });
    }
}

#[test]
fn an_abort_ends_a_staged_call_and_its_copies() {
    let _turn = rig::begin();
    for job in rig::transports(2, cramped) {
        job.run(|group| {
            let mut buffer = upload(&stream(group.rank()), &values(group.rank(), 1 << 20));
            let (handle, folds) = (group.clone(), AtomicUsize::new(0));
            let aborting = Reduction::custom::<i32>(move |_, _| {
                if handle.rank() == 1 && folds.fetch_add(1, Ordering::Relaxed) == 3 {
                    handle.abort("as planned");
                }
            });
            assert_says(&group.all_reduce(&mut buffer, aborting).unwrap_err(), ErrorKind::Aborted, "as planned");
            testing::barrier();
            assert_no_copy_is_queued();
        });
    }
}

#[test]
fn shared_memory_that_cannot_be_pinned_is_done_without() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("an error on demand") else { return };
    // The first chunk is of the rank's own windows, and the fifth and sixth are of its peer's.
    for grace in [0, 4, 5] {
        driver.fail(c"cuMemHostRegister_v2", 1, grace, 1);
        testing::run(2, move |group| {
            let mut buffer = upload(&stream(group.rank()), &values(group.rank(), 1 << 20));
            testing::barrier();
            let unpinned = driver.count(c"cuMemHostUnregister");
            group.all_reduce(&mut buffer, Op::Sum).unwrap();
            assert!(download(&buffer) == sums(2, 1 << 20));
            let unpinned = driver.count(c"cuMemHostUnregister") - unpinned;
            testing::barrier();
            assert_eq!(unpinned, 0);
        });
    }
}

#[test]
fn a_peer_that_dies_in_a_call_is_named() {
    let _turn = rig::begin();
    let inherited = std::env::var_os(CHILD);
    let path = std::env::temp_dir().join(format!("allhands-cuda-{}", std::process::id()));
    let path = inherited.clone().map_or(path, Into::into);
    let peer =
        inherited.is_none().then(|| child("failures::a_peer_that_dies_in_a_call_is_named", &path).spawn().unwrap());
    let rank = usize::from(peer.is_none());
    let group = Group::builder(rank, 2).store(std::sync::Arc::new(FileStore::open(&path).unwrap())).connect().unwrap();
    let mut buffer = stream(rank).alloc_zeros::<i32>(16 << 20).unwrap();
    let fatal = Reduction::custom::<i32>(move |_, _| {
        if rank == 1 {
            // SAFETY: the process ends at once, with no goodbye.
            unsafe { libc::_exit(0) }
        }
    });
    let error = group.all_reduce(&mut buffer, fatal).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Died, &[1][..]), "{error}");
    assert_no_copy_is_queued();
    peer.unwrap().wait().unwrap();
    std::fs::remove_dir_all(path).unwrap();
}

#[test]
fn exit_with_an_open_group_is_silent() {
    let _turn = rig::begin();
    if std::env::var_os(CHILD).is_none() {
        let Output { status, stderr, .. } = child("failures::exit_with_an_open_group_is_silent", "1").output().unwrap();
        return assert_eq!((status.code(), &*String::from_utf8_lossy(&stderr)), (Some(42), ""));
    }
    testing::run(2, |group| {
        let (mut buffer, peer) = (upload(&stream(group.rank()), &[1; 1000]), 1 - group.rank());
        group.all_reduce(&mut buffer, Op::Sum).unwrap();
        group.send_recv(&buffer.clone(), peer, &mut buffer, peer, 0).unwrap();
        testing::barrier();
        if group.rank() == 0 {
            rig::stand_in().inspect(|driver| driver.unload());
            std::process::exit(42);
        }
        testing::barrier();
    });
}
