//! Collectives among the devices of one process. On a machine of one GPU, a list has one buffer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use allhands::cuda::cudarc::driver::{CudaSlice, CudaStream};
use allhands::cuda::{self, Devices, Source};
use allhands::testing::{self, Harness};
use allhands::{DType, ErrorKind, Op, Place, RawBuffer, Reduction};

use crate::rig::{self, Hold, MOMENT, assert_says, download, stream, sums, upload, values};

fn streams() -> Vec<Arc<CudaStream>> {
    (0..cuda::device_count().unwrap().min(4)).map(stream).collect()
}

/// A buffer of [`values`] on each of `streams`, as if for the ranks from `first`.
fn list(streams: &[Arc<CudaStream>], first: usize, count: usize) -> Vec<CudaSlice<i32>> {
    (first..).zip(streams).map(|(rank, stream)| upload(stream, &values(rank, count))).collect()
}

fn contents(buffers: &[CudaSlice<i32>]) -> Vec<Vec<i32>> {
    buffers.iter().map(download).collect()
}

#[test]
fn every_collective_matches_the_serial_loop() {
    let _turn = rig::begin();
    let all = streams();
    let reversed: Vec<_> = all.iter().rev().take(3).cloned().collect();
    for (streams, count) in [(&all[..1], 5), (&all, 0), (&all, 3), (&reversed, 1000), (&all, 300_001)] {
        let (size, root) = (streams.len(), streams.len() - 1);
        let (whole, list) = (size * count, |count| list(streams, 0, count));
        let (inputs, expected) = (list(whole), sums(size, whole));
        let mut originals = contents(&inputs);

        let mut buffers = list(whole);
        cuda::all_reduce(&mut buffers, Op::Sum).unwrap();
        assert!(contents(&buffers) == vec![expected.clone(); size]);
        cuda::all_reduce_into(&inputs, &mut buffers, Op::Avg).unwrap();
        assert!(contents(&buffers) == vec![expected.iter().map(|sum| sum / size as i32).collect::<Vec<_>>(); size]);

        let mut buffers = list(whole);
        cuda::broadcast(&mut buffers, root).unwrap();
        assert!(contents(&buffers) == vec![values(root, whole); size]);
        cuda::all_gather(&list(count), &mut buffers).unwrap();
        assert!(contents(&buffers) == vec![contents(&list(count)).concat(); size]);

        let mut blocks = list(count);
        cuda::reduce_scatter(&inputs, &mut blocks, Op::Sum).unwrap();
        assert!(contents(&blocks).concat() == expected && contents(&inputs) == originals);

        let mut buffers = inputs;
        cuda::reduce(&mut buffers, Op::Sum, root).unwrap();
        originals[root] = expected;
        assert!(contents(&buffers) == originals);
    }
}

#[test]
fn raw_buffers_are_gathered_and_scattered_in_place() {
    let _turn = rig::begin();
    let streams = streams();
    let (size, buffers) = (streams.len(), list(&streams, 0, 10 * streams.len()));
    let mut wholes: Vec<_> = buffers.iter().map(|buffer| rig::raw(buffer, &[(0, 10 * size)])).collect();
    let mut blocks: Vec<_> = (0..size).map(|index| rig::raw(&buffers[index], &[(10 * index, 10)])).collect();
    cuda::reduce_scatter(&wholes, &mut blocks, Op::Sum).unwrap();
    cuda::all_gather(&blocks, &mut wholes).unwrap();
    assert_eq!(contents(&buffers), vec![sums(size, 10 * size); size]);
}

#[test]
fn peers_copy_directly_and_others_through_the_host() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("its four devices") else { return };
    for (other, expected) in [(1, [1, 0]), (2, [0, 1])] {
        let mut buffers = list(&[stream(0), stream(other)], 0, 100);
        let count = || [c"cuMemcpyPeerAsync", c"cuMemcpyDtoHAsync_v2"].map(|function| driver.count(function));
        let before = count();
        cuda::broadcast(&mut buffers, 0).unwrap();
        assert_eq!([0, 1].map(|index| count()[index] - before[index]), expected);
        assert_eq!(download(&buffers[1]), values(0, 100));
    }
}

#[test]
fn state_is_cached_by_device_list_unless_the_caller_has_its_own() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("its count of streams") else { return };
    let mut buffers = list(&[stream(3), stream(0)], 0, 1);
    let mut new_streams = |devices: Option<&Devices>| {
        let before = driver.count(c"cuStreamCreateWithPriority");
        match devices {
            Some(devices) => devices.all_reduce(&mut buffers, Op::Sum).unwrap(),
            None => cuda::all_reduce(&mut buffers, Op::Sum).unwrap(),
        }
        driver.count(c"cuStreamCreateWithPriority") - before
    };
    let own = Devices::new(&[3, 0]).unwrap();
    assert_eq!([None, None, Some(&own), Some(&own)].map(&mut new_streams), [4, 0, 4, 0]);
}

#[test]
fn calls_wait_for_their_buffers_streams_and_for_those_given() {
    let _turn = rig::begin();
    let (own, given) = (streams(), streams());
    let devices = Devices::cached(&(0..own.len()).collect::<Vec<_>>()).unwrap();
    for (busy, devices) in [(&own, devices.clone()), (&given, devices.with_streams(&given).unwrap())] {
        let (mut buffers, last) = (list(&own, 0, 10), own.len() - 1);
        let mut tensors: Vec<_> = buffers.iter().map(|buffer| rig::raw(buffer, &[(0, 10)])).collect();
        let hold = Hold::new(&busy[last]);
        busy[last].memset_zeros(&mut buffers[last]).unwrap();
        let error = devices.with_timeout(MOMENT).all_reduce(&mut tensors, Op::Sum).unwrap_err();
        assert_says(&error, ErrorKind::Timeout, "waiting for earlier work");
        hold.release_soon();
        devices.all_reduce(&mut tensors, Op::Sum).unwrap();
        assert_eq!(contents(&buffers), vec![sums(last, 10); own.len()]);
    }
}

#[test]
fn replicate_returns_a_device_source_as_it_is() {
    let _turn = rig::begin();
    let (streams, data) = (streams(), values(1, 1000));
    let contexts: Vec<_> = streams.iter().map(|stream| stream.context().clone()).collect();
    let source = upload(&streams[0], &data);
    let address = rig::address(&source);
    let (from_device, from_host) =
        (cuda::replicate(source, &contexts).unwrap(), cuda::replicate(&data, &contexts).unwrap());
    assert_eq!(rig::address(&from_device[0]), address);
    for copies in [from_device, from_host] {
        assert!(copies.iter().map(CudaSlice::ordinal).eq(0..streams.len()));
        assert_eq!(contents(&copies), vec![data.clone(); streams.len()]);
    }
    assert_says(&cuda::replicate(&data, &[]).unwrap_err().error, ErrorKind::InvalidArgument, "is empty");
    if let [_, second, ..] = &streams[..] {
        let failed = cuda::replicate(upload(second, &data), &contexts).unwrap_err();
        assert_says(&failed.error, ErrorKind::InvalidArgument, "on device 1, but the first listed is 0");
        assert!(matches!(failed.buffers, Source::Device(source) if download(&source) == data));
    }
}

#[test]
fn each_fault_in_a_list_has_its_own_error() {
    let _turn = rig::begin();
    if rig::stand_in_for("its four devices").is_none() {
        return;
    }
    let on = |device, count, dtype| {
        let place = if device == 9 { Place::Host } else { Place::cuda(device, 0) };
        // SAFETY: every call here is refused before it uses the memory.
        unsafe { RawBuffer::new(&[(0x1000 as *mut u8, count)], dtype, place, ()) }.unwrap()
    };
    let of = |devices: &[usize], count| devices.iter().map(|&device| on(device, count, DType::F32)).collect::<Vec<_>>();
    let refused =
        |outcome: allhands::Result<()>, words| assert_says(&outcome.unwrap_err(), ErrorKind::InvalidArgument, words);
    for (mut buffers, words) in [
        (vec![], "all_reduce: the list of buffers is empty"),
        (of(&[0, 9], 4), "buffer 1 is on the host"),
        (vec![on(0, 4, DType::F32), on(1, 4, DType::I32)], "the types are mixed: buffer 1 holds i32"),
        (of(&[0, 1, 0], 4), "device 0 appears twice"),
        (vec![on(0, 4, DType::F32), on(1, 5, DType::F32)], "the lengths are unequal: buffer 1 is 5 x f32"),
    ] {
        assert!(!cuda::is_available(&buffers));
        refused(cuda::all_reduce(&mut buffers, Op::Sum), words);
    }
    let (mut pair, devices) = (of(&[0, 1], 4), Devices::new(&[1, 0]).unwrap());
    assert!(cuda::is_available(&pair));
    refused(cuda::all_gather(&pair, &mut of(&[0], 8)), "2 inputs but 1 outputs");
    refused(cuda::all_gather(&pair, &mut of(&[1, 0], 8)), "input 0 is on device 0 but output 0 is on device 1");
    refused(cuda::all_gather(&pair, &mut of(&[0, 1], 9)), "an output must be 2 times as long as an input");
    refused(cuda::all_gather(&pair, &mut of(&[0, 1], 8)), "input 1 and output 1 overlap");
    refused(cuda::all_gather(&pair, &mut [0, 1].map(|device| on(device, 8, DType::U32))), "the outputs hold u32");
    refused(cuda::reduce_scatter(&pair, &mut of(&[0, 1], 4), Op::Sum), "an input must be 2 times as long as an output");
    refused(cuda::all_reduce_into(&pair, &mut of(&[0, 1], 3), Op::Sum), "an output must be as long as an input");
    refused(cuda::broadcast(&mut pair, 2), "root 2 is outside a list of 2 buffers");
    refused(cuda::reduce(&mut pair, Op::BitOr, 0), "needs integers");
    refused(devices.broadcast(&mut pair, 0), "the buffers are on devices [0, 1], not on [1, 0]");
    refused(devices.with_streams(&[stream(1)]).map(drop), "1 streams were given for 2 devices");
}

#[test]
fn an_error_or_a_panic_leaves_no_copy_running() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("an error on demand") else { return };
    let mut buffers = list(&streams(), 0, 1 << 20);
    driver.fail(c"cuMemcpyHtoDAsync_v2", 2, 1, 1);
    assert_says(&cuda::all_reduce(&mut buffers, Op::Sum).unwrap_err(), ErrorKind::Device, "CUDA device 2");
    assert_eq!(driver.count(c"queued copies"), 0);
    let call = || cuda::all_reduce(&mut buffers, Reduction::custom::<i32>(|_, _| panic!("as planned")));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).is_err());
    assert_eq!(driver.count(c"queued copies"), 0);
    cuda::all_reduce(&mut buffers, Op::Max).unwrap();
}

#[test]
fn a_list_is_one_ranks_part_in_a_groups_call() {
    let _turn = rig::begin();
    testing::run(3, |group| {
        let (rank, streams) = (group.rank(), streams());
        let size = streams.len();
        let mut buffers = list(&streams, rank * size, 5000);
        // The last rank has a plain buffer on the host.
        let mut plain = values(2 * size, 5000);
        if rank == 2 {
            group.all_reduce(&mut plain, Op::Sum).unwrap();
            assert!(plain == sums(2 * size + 1, 5000));
        } else {
            let error = group.all_reduce_devices(&mut buffers[..0], Op::Sum).unwrap_err();
            assert_says(&error, ErrorKind::InvalidArgument, "is empty");
            group.all_reduce_devices(&mut buffers, Op::Sum).unwrap();
            assert!(contents(&buffers) == vec![sums(2 * size + 1, 5000); size]);
        }
        let mut buffers = list(&streams, rank * size, 5000);
        group.broadcast_devices(&mut buffers, 1).unwrap();
        assert!(contents(&buffers) == vec![values(size, 5000); size]);
    });
}

#[test]
fn an_average_needs_lists_of_one_length() {
    let _turn = rig::begin();
    if rig::stand_in_for("its four devices").is_none() {
        return;
    }
    testing::run(2, |group| {
        let own = |device| upload(&stream(device), &[(group.rank() * 2 + device) as f32]);
        let mut buffers = [own(0), own(1)];
        group.all_reduce_devices(&mut buffers, Op::Avg).unwrap();
        assert_eq!(buffers.each_ref().map(download), [[1.5], [1.5]]);
        testing::barrier();
        let error = group.all_reduce_devices(&mut buffers[group.rank()..], Op::Avg).unwrap_err();
        assert_says(&error, ErrorKind::Mismatch, "on each of 2 devices");
    });
}

#[test]
fn a_panic_in_a_lists_reduction_fails_the_group() {
    let _turn = rig::begin();
    if rig::stand_in_for("its four devices").is_none() {
        return;
    }
    testing::run(2, |group| {
        let mut buffers = list(&streams()[..=group.rank()], 0, 10);
        let error = group.all_reduce_devices(&mut buffers, Reduction::custom::<i32>(|_, _| panic!("as planned")));
        let error = error.unwrap_err();
        assert_says(&error, ErrorKind::Panicked, "as planned");
        assert_eq!(error.ranks(), [1]);
    });
}

#[test]
fn an_abort_or_an_interruption_ends_the_wait_for_a_lists_streams() {
    static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
    let _turn = rig::begin();
    for (interrupts, words) in [(false, "as planned"), (true, "was interrupted")] {
        let job = Harness::new(2).configure(|builder| builder.interrupt(|| IS_INTERRUPTED.load(Ordering::SeqCst)));
        job.run(move |group| {
            if group.rank() == 0 {
                testing::barrier();
                std::thread::sleep(MOMENT);
                IS_INTERRUPTED.store(interrupts, Ordering::SeqCst);
                if !interrupts {
                    group.abort(words);
                }
            } else {
                let streams = streams();
                let (mut buffers, _hold) = (list(&streams, 0, 10), Hold::new(&streams[0]));
                testing::barrier();
                assert_says(&group.all_reduce_devices(&mut buffers, Op::Sum).unwrap_err(), ErrorKind::Aborted, words);
            }
            testing::barrier();
        });
    }
}

#[test]
fn a_list_of_one_is_reduced_without_the_host() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("its counts") else { return };
    let [mut inputs, mut outputs] = [0, 1].map(|first| list(&streams()[..1], first, 100));
    let downloads = driver.count(c"cuMemcpyDtoHAsync_v2");
    cuda::all_reduce(&mut inputs, Op::Sum).unwrap();
    cuda::all_reduce_into(&inputs, &mut outputs, Op::Sum).unwrap();
    assert_eq!(driver.count(c"cuMemcpyDtoHAsync_v2"), downloads);
    assert_eq!(contents(&outputs), [values(0, 100)]);
}

#[test]
fn evicting_a_list_does_not_wait_for_its_devices() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("its four devices") else { return };
    let streams = streams();
    cuda::all_reduce(&mut list(&streams[..2], 0, 10), Op::Sum).unwrap();
    let (hold, (done, is_done)) = (Hold::new(&streams[0]), std::sync::mpsc::channel());
    std::thread::spawn(move || {
        let others = [[1, 0], [1, 2], [1, 3], [2, 0], [2, 1], [2, 3], [3, 1], [3, 2]];
        done.send(others.iter().all(|ordinals| Devices::cached(ordinals).is_ok()))
    });
    assert_eq!(is_done.recv_timeout(100 * MOMENT), Ok(true));
    drop(hold);
    // Only the pages of holds stay pinned.
    let is_unpinned = |_| {
        std::thread::sleep(MOMENT / 10);
        driver.count(c"pinned bytes") < 1 << 20
    };
    assert!((0..1000).any(is_unpinned));
}
