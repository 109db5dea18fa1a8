//! Calls take their place among the caller's own work, and disturb none of it.

use std::sync::{Arc, Mutex};

use allhands::cuda::cudarc::driver::{result, sys};
use allhands::testing::{self, Harness};
use allhands::{ErrorKind, Op};
use tracing::field::{Field, Visit};
use tracing::{Event, Metadata, Subscriber, span};

use crate::rig::{self, Hold, MOMENT, assert_says, download, stream, upload};

#[test]
fn a_call_sees_earlier_work_and_later_work_sees_its_result() {
    let _turn = rig::begin();
    testing::run(2, |group| {
        let stream = stream(group.rank());
        let (mut buffer, mut copy) = (upload(&stream, &[-1; 1000]), upload(&stream, &[0; 1000]));
        let fresh = upload(&stream, &[group.rank() as i32 + 1; 1000]);
        Hold::new(&stream).release_soon();
        stream.memcpy_dtod(&fresh, &mut buffer).unwrap();
        group.all_reduce(&mut rig::raw(&buffer, &[(0, 1000)]), Op::Sum).unwrap();
        stream.memcpy_dtod(&buffer, &mut copy).unwrap();
        assert_eq!(download(&copy), [3; 1000]);
    });
}

#[test]
fn a_call_sees_what_cudarc_tracked_on_another_stream() {
    let _turn = rig::begin();
    testing::run(2, |group| {
        let stream = stream(group.rank());
        let (mut buffer, fresh) = (upload(&stream, &[-1]), upload(&stream, &[4]));
        let other = stream.context().new_stream().unwrap();
        Hold::new(&other).release_soon();
        other.memcpy_dtod(&fresh, &mut buffer).unwrap();
        group.all_reduce(&mut buffer, Op::Sum).unwrap();
        assert_eq!(download(&buffer), [8]);
    });
}

#[test]
fn a_started_call_waits_for_earlier_work_but_not_for_later() {
    let _turn = rig::begin();
    testing::run(2, |group| {
        let stream = stream(group.rank());
        let (mut buffer, fresh) = (upload(&stream, &[-1]), upload(&stream, &[4]));
        let earlier = Hold::new(&stream);
        stream.memcpy_dtod(&fresh, &mut buffer).unwrap();
        let work = group.start_all_reduce(buffer, Op::Sum).unwrap();
        let later = Hold::new(&stream);
        assert!(!work.wait_for(MOMENT));
        drop(earlier);
        while !work.is_done() {
            std::thread::sleep(MOMENT / 100);
        }
        drop(later);
        assert_eq!(download(&work.wait().unwrap()), [8]);
    });
}

#[test]
fn a_call_waits_for_no_other_stream() {
    let _turn = rig::begin();
    testing::run(2, |group| {
        let (stream, other) = (stream(group.rank()), stream(group.rank()));
        let mut buffers = [10, 3 << 20].map(|count| upload(&stream, &vec![1; count]));
        testing::barrier();
        let hold = Hold::new(&other);
        buffers.iter_mut().for_each(|buffer| group.all_reduce(buffer, Op::Sum).unwrap());
        testing::barrier();
        drop(hold);
        assert!(buffers.iter().flat_map(download).all(|sum| sum == 2));
    });
}

#[test]
fn the_current_context_stays_as_it_was() {
    let _turn = rig::begin();
    testing::run(2, |group| {
        let (mut buffer, other) = (upload(&stream(group.rank()), &[1]), stream(group.rank() + 1));
        let (mut room, peer) = (buffer.clone(), 1 - group.rank());
        for context in [other.context().cu_ctx(), std::ptr::null_mut()] {
            // SAFETY: the context is live, or none.
            unsafe { result::ctx::set_current(context) }.unwrap();
            group.all_reduce(&mut buffer, Op::Sum).unwrap();
            group.send_recv(&buffer, peer, &mut room, peer, 0).unwrap();
            allhands::cuda::all_reduce(&mut [&mut buffer], Op::Sum).unwrap();
            assert_eq!(result::ctx::get_current().unwrap().unwrap_or_default(), context);
        }
        assert_eq!(download(&room), [4]);
    });
}

#[test]
fn dropping_a_detached_calls_buffer_leaves_the_current_context() {
    let _turn = rig::begin();
    testing::run(1, |group| {
        let stream = stream(0);
        let (buffer, hold) = (upload(&stream, &[1]), Hold::new(&stream));
        drop(group.start_all_reduce(buffer, Op::Sum).unwrap());
        drop(hold);
        group.barrier().unwrap();
        // SAFETY: a thread may have no context.
        unsafe { result::ctx::set_current(std::ptr::null_mut()) }.unwrap();
        let owners = Arc::strong_count(&stream);
        group.start_barrier().unwrap().wait().unwrap();
        assert!(Arc::strong_count(&stream) < owners);
        assert_eq!(result::ctx::get_current(), Ok(None));
    });
}

#[test]
fn a_capturing_stream_is_refused_and_no_capture_is_spoiled() {
    let _turn = rig::begin();
    testing::run(1, |group| {
        let (captured, free) = (stream(0), stream(0));
        let (mut inside, mut outside) = (upload(&captured, &[1]), upload(&free, &[1]));
        let mut output = inside.clone();
        let mut tensor = rig::raw(&outside, &[(0, 1)]);
        captured.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        assert_says(&group.all_reduce(&mut inside, Op::Sum).unwrap_err(), ErrorKind::Device, "capturing a graph");
        assert_says(&group.all_gather(&inside, &mut output).unwrap_err(), ErrorKind::Device, "capturing a graph");
        let error = allhands::cuda::all_gather(&[&inside], &mut [&mut output]).unwrap_err();
        assert_says(&error, ErrorKind::Device, "capturing a graph");
        assert!(!allhands::cuda::is_available(&[&inside]) && allhands::cuda::is_available(&[&outside]));
        group.all_reduce(&mut tensor, Op::Sum).unwrap();
        group.all_reduce(&mut outside, Op::Sum).unwrap();
        rig::stand_in().inspect(|driver| assert_eq!(driver.count(c"captured nodes"), 0));
        // SAFETY: the stream is live. The empty graph is leaked.
        unsafe { result::stream::end_capture(captured.cu_stream()) }.unwrap();
        group.all_reduce(&mut inside, Op::Sum).unwrap();
    });
}

#[test]
fn copies_go_on_high_priority_streams_if_asked() {
    let _turn = rig::begin();
    stream(0).context().bind_to_thread().unwrap();
    let mut highest = 0;
    // SAFETY: the results are written to locals.
    unsafe { sys::cuCtxGetStreamPriorityRange(&mut 0, &mut highest) }.result().unwrap();
    assert!(highest < 0);
    for (high, expected) in [(false, 0), (true, highest.into())] {
        Harness::new(1).configure(move |builder| builder.high_priority_streams(high)).run(move |group| {
            let (mut buffer, priorities) = (upload(&stream(0), &[1]), Priorities::default());
            tracing::subscriber::with_default(priorities.clone(), || group.all_reduce(&mut buffer, Op::Sum)).unwrap();
            assert_eq!(*priorities.0.lock().unwrap(), [expected; 2]);
        });
    }
}

/// The priorities that the library reads back from the driver for its streams, and logs.
#[derive(Clone, Default)]
struct Priorities(Arc<Mutex<Vec<i64>>>);

impl Visit for Priorities {
    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0.lock().unwrap().extend((field.name() == "priority").then_some(value));
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}

impl Subscriber for Priorities {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event) {
        event.record(&mut self.clone());
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
