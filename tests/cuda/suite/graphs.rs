//! Collectives that are captured in a graph and run when it is replayed.

use std::sync::Arc;
use std::time::Duration;

use allhands::cuda::cudarc::driver::{CudaGraph, CudaStream, sys};
use allhands::testing::{self, Harness};
use allhands::{ErrorKind, Group, Op, Reduction};

use crate::queued::queue_sum;
use crate::rig::{self, assert_says, cramped, download, eventually, ordered, sums, upload, values};

/// A group for graphs, and a stream on which cudarc tracks nothing.
fn prepare(group: &Group) -> (Group, Arc<CudaStream>) {
    let stream = rig::stream(group.rank());
    // SAFETY: these tests order their streams themselves, and keep their buffers for as long as they replay a graph.
    unsafe {
        stream.context().disable_event_tracking();
        (group.for_graphs().unwrap(), stream)
    }
}

/// The ranks share a process, in which a strict capture would be spoiled by another's work.
fn capture(stream: &Arc<CudaStream>, work: impl FnOnce()) -> CudaGraph {
    testing::barrier();
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    work();
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).unwrap().unwrap();
    testing::barrier();
    graph
}

#[test]
fn a_step_is_replayed_a_thousand_times_on_new_data_among_ordinary_calls() {
    let _turn = rig::begin();
    Harness::new(2).configure(ordered).run(|group| {
        let ((graphs, stream), rank) = (prepare(&group), group.rank() as i32);
        let [mut input, mut hidden, mut output, mut other] =
            [8, 8, 16, 1].map(|count| upload(&stream, &vec![0; count]));
        let mut results = upload(&stream, &vec![0; 16 * 1000]);
        let inputs = upload(&stream, &Vec::from_iter((0..1000).flat_map(|step| [step + rank; 8])));
        let graph = capture(&stream, || {
            stream.memcpy_dtod(&input, &mut hidden).unwrap();
            graphs.all_reduce(&mut hidden, Op::Sum).unwrap();
            graphs.all_reduce(&mut hidden, Op::Sum).unwrap();
            graphs.all_gather(&hidden, &mut output).unwrap();
        });
        for step in 0..1000 {
            stream.memcpy_dtod(&inputs.slice(8 * step..8 * (step + 1)), &mut input).unwrap();
            graph.launch().unwrap();
            stream.memcpy_dtod(&output, &mut results.slice_mut(16 * step..16 * (step + 1))).unwrap();
            match step % 100 {
                30 => other = group.start_all_reduce(other, Op::Sum).unwrap().wait_on_stream().unwrap(),
                60 => group.all_reduce(&mut other, Op::Sum).unwrap(),
                90 => group.barrier().unwrap(),
                _ => {}
            }
        }
        assert!(download(&results) == Vec::from_iter((0..1000).flat_map(|step| [2 * (2 * step + 1); 16])));
        graphs.check().unwrap();
    });
}

#[test]
fn large_calls_in_two_graphs_are_replayed_in_any_agreed_order() {
    let _turn = rig::begin();
    for job in rig::transports(3, cramped) {
        job.run(|group| {
            let (graphs, stream) = prepare(&group);
            let input = upload(&stream, &values(group.rank(), 300_001));
            let [mut summed, mut moved] = [0, 1].map(|_| upload(&stream, &vec![0; 300_001]));
            let sum = capture(&stream, || graphs.all_reduce_into(&input, &mut summed, Op::Sum).unwrap());
            let broadcast = capture(&stream, || {
                stream.memcpy_dtod(&summed, &mut moved).unwrap();
                graphs.broadcast(&mut moved, 1).unwrap();
            });
            [&broadcast, &sum, &sum, &broadcast].into_iter().for_each(|graph| graph.launch().unwrap());
            assert!(download(&moved) == sums(3, 300_001));
        });
    }
}

/// Only rank 1 puts its second call on a branch. Calls of one shape that changed places would not even be a mismatch.
#[test]
fn calls_on_branches_of_a_graph_keep_their_order() {
    let _turn = rig::begin();
    testing::run(2, |group| {
        let (graphs, stream) = prepare(&group);
        let branch = if group.rank() == 1 { stream.context().new_stream().unwrap() } else { stream.clone() };
        let (mut first, mut second) = (upload(&stream, &[1]), upload(&branch, &[10]));
        let graph = capture(&stream, || {
            branch.join(&stream).unwrap();
            graphs.all_reduce(&mut first, Op::Sum).unwrap();
            graphs.all_reduce(&mut second, Op::Sum).unwrap();
            stream.join(&branch).unwrap();
        });
        graph.launch().unwrap();
        assert_eq!([download(&first), download(&second)], [[2], [20]]);
    });
}

#[test]
fn a_replay_that_a_peer_misses_fails_and_drains() {
    let _turn = rig::begin();
    testing::run(2, |group| {
        let (graphs, stream) = prepare(&group);
        let (hasty, mut buffer) = (graphs.with_timeout(Duration::from_secs(1)), upload(&stream, &[1]));
        let graph = capture(&stream, || (0..2).for_each(|_| hasty.all_reduce(&mut buffer, Op::Sum).unwrap()));
        if group.rank() == 0 {
            (0..3).for_each(|_| graph.launch().unwrap());
            stream.synchronize().unwrap();
            assert_says(&graphs.check().unwrap_err(), ErrorKind::Timeout, "rank 1 has not called it");
        }
        testing::barrier();
        group.all_reduce(&mut buffer, Op::Sum).unwrap();
    });
}

#[test]
fn closing_reports_the_replay_that_it_has_cut_short() {
    let _turn = rig::begin();
    testing::run(2, |group| {
        let (graphs, stream) = prepare(&group);
        let mut buffer = upload(&stream, &[1]);
        let graph = capture(&stream, || (0..2).for_each(|_| graphs.all_reduce(&mut buffer, Op::Sum).unwrap()));
        if group.rank() == 0 {
            (0..2).for_each(|_| graph.launch().unwrap());
            std::thread::sleep(rig::MOMENT);
        }
        testing::barrier();
        // Rank 0 is in a call that rank 1 will never replay.
        assert_eq!(graphs.close().is_err(), group.rank() == 0);
        stream.synchronize().unwrap();
    });
}

#[test]
fn a_graph_outlives_its_group_and_then_frees_its_memory() {
    let _turn = rig::begin();
    let pinned = || rig::stand_in().map(|driver| driver.count(c"pinned bytes"));
    let before = pinned();
    testing::run(2, |group| {
        let (graphs, stream) = prepare(&group);
        let mut buffer = upload(&stream, &[1; 1000]);
        let graph = capture(&stream, || graphs.all_reduce(&mut buffer, Op::Sum).unwrap());
        graph.launch().unwrap();
        assert_eq!(download(&buffer), [2; 1000]);
        graphs.clone().close().unwrap();
        assert_eq!(graphs.check().unwrap_err().kind(), ErrorKind::Closed);
        drop(graphs);
        std::thread::sleep(rig::MOMENT);
        (0..2).for_each(|_| graph.launch().unwrap());
        stream.synchronize().unwrap();
    });
    eventually(|| pinned() <= before);
}

#[test]
fn the_flags_of_a_destroyed_graph_are_used_again() {
    let _turn = rig::begin();
    Harness::new(1).configure(cramped).run(|group| {
        let (graphs, stream) = prepare(&group);
        let mut buffer = upload(&stream, &[1]);
        // There are flags for 4096 calls.
        drop(capture(&stream, || {
            (0..4096).for_each(|_| graphs.all_reduce(&mut buffer, Op::Sum).unwrap());
            assert_says(
                &graphs.all_reduce(&mut buffer, Op::Sum).unwrap_err(),
                ErrorKind::Device,
                "room for 4096 calls",
            );
        }));
        let buffer = std::cell::RefCell::new(buffer);
        capture(&stream, || eventually(|| graphs.all_reduce(&mut *buffer.borrow_mut(), Op::Sum).is_ok()));
    });
}

#[test]
fn what_cannot_be_captured_is_refused_and_spoils_nothing() {
    let _turn = rig::begin();
    Harness::new(1).configure(ordered).run(|group| {
        let ((graphs, stream), tracked) = (prepare(&group), rig::stream(0));
        let refused =
            |outcome: allhands::Result<()>, words| assert_says(&outcome.unwrap_err(), ErrorKind::Device, words);
        let [mut buffer, started] = [1, 2].map(|value| upload(&stream, &[value]));
        refused(graphs.all_reduce(&mut buffer, Op::Sum), "all_reduce cannot be captured: its stream is not capturing");
        refused(graphs.barrier(), "one device and one stream");
        let mut started = Some(started);
        let graph = capture(&stream, || {
            refused(graphs.all_gather(&buffer, &mut [0]), "one device and one stream");
            refused(graphs.all_reduce(&mut buffer, Reduction::custom::<i32>(|_, _| ())), "custom reduction");
            let failed = group.start_all_reduce(started.take().unwrap(), Op::Sum).unwrap_err();
            refused(Err(failed.error), "`for_graphs`");
            started = Some(queue_sum(&graphs, failed.buffers).wait().unwrap());
        });
        graph.launch().unwrap();
        assert_eq!(download(&started.unwrap()), [2]);

        let _second_stream = tracked.context().new_stream().unwrap();
        let mut buffer = upload(&tracked, &[1]);
        capture(&tracked, || refused(graphs.all_reduce(&mut buffer, Op::Sum), "disable_event_tracking"));
        graphs.check().unwrap();
    });
}
