//! Started collectives in the order of their stream.

use std::sync::Arc;

use allhands::cuda::cudarc::driver::{CudaSlice, CudaStream};
use allhands::testing::{self, Harness};
use allhands::{Algorithm, BufferMut, DType, Group, Op, Place, RawBuffer, Reduction, Work};

use crate::rig::{self, Hold, MOMENT, download, eventually, ordered, stream, sums, upload, values};

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: usize = 2;

/// The rest of a started call: it gives what the call left in its output.
type Ending = Box<dyn FnOnce() -> Vec<i32>>;

/// Starts every collective with blocks of `count`, on buffers that `put` makes beforehand and `get` reads.
fn start_every_call<B: BufferMut + Send + 'static>(
    group: &Group,
    count: usize,
    put: impl Fn(Vec<i32>) -> B,
    get: fn(B) -> Vec<i32>,
) -> Vec<(&'static str, bool, Ending)> {
    let (rank, size, root) = (group.rank(), group.size(), group.size() - 1);
    let counts: Vec<_> = (0..size).map(|peer| count * (peer % 3) / 2).collect();
    let pairs: Vec<_> = (0..size).map(|peer| count * ((peer + rank) % 3) / 2).collect();
    let (whole, own, total, paired) = (count * size, counts[rank], counts.iter().sum(), pairs.iter().sum());
    let mut started: Vec<(_, _, Ending)> = Vec::new();
    macro_rules! calls {
        (|$input:ident, $output:ident| $([$given:expr, $taken:expr] $name:ident $arguments:tt $(.$field:tt)?;)*) => {
            let mut buffers = [$((put(values(rank, $given)), put(values(rank + size, $taken)))),*].into_iter();
            $(
                #[allow(unused_variables)]
                let ($input, $output) = buffers.next().unwrap();
                let work = group.$name $arguments.unwrap();
                let is_queued = work.is_queued();
                started.push((stringify!($name), is_queued, Box::new(move || get(work.wait().unwrap()$(.$field)?))));
            )*
        };
    }
    calls! { |input, output|
        [0, whole] start_all_reduce(output, Op::Sum);
        [whole, whole] start_all_reduce_into(input, output, Op::Max).1;
        [0, whole] start_broadcast(output, root);
        [0, whole] start_reduce(output, Op::Sum, root);
        [whole, whole] start_reduce_into(input, output, Op::Avg, 0).1;
        [0, whole] start_scan(output, Op::Sum);
        [count, whole] start_all_gather(input, output).1;
        [own, total] start_all_gather_uneven(input, output, &counts).1;
        [whole, count] start_reduce_scatter(input, output, Op::Sum).1;
        [total, own] start_reduce_scatter_uneven(input, output, &counts, Op::Min).1;
        [count, whole] start_gather(input, output, root).1;
        [own, total] start_gather_uneven(input, output, &counts, root).1;
        [whole, count] start_scatter(input, output, root).1;
        [total, own] start_scatter_uneven(input, output, &counts, root).1;
        [whole, whole] start_all_to_all(input, output).1;
        [paired, paired] start_all_to_all_uneven(input, output, &pairs, &pairs).1;
    }
    started
}

/// The ranks from `first_on_host` on have their buffers on the host.
fn compare(job: Harness, counts: &'static [usize], first_on_host: usize) {
    job.run(move |group| {
        let stream = stream(group.rank());
        for &count in counts {
            let on_host = || start_every_call(&group, count, |values| values, |values| values);
            let expected: Vec<_> = on_host().into_iter().map(|(_, _, ending)| ending()).collect();
            let is_on_device = group.rank() < first_on_host;
            let found = if is_on_device {
                start_every_call(&group, count, |values| upload(&stream, &values), |buffer| download(&buffer))
            } else {
                on_host()
            };
            for ((name, is_queued, ending), expected) in found.into_iter().zip(expected) {
                assert_eq!(is_queued, is_on_device, "{name} with blocks of {count}");
                assert!(ending() == expected, "{name} differs with blocks of {count}");
            }
        }
    });
}

/// Starts a sum, which must be queued.
pub fn queue_sum(group: &Group, buffer: CudaSlice<i32>) -> Work<CudaSlice<i32>> {
    let work = group.start_all_reduce(buffer, Op::Sum).unwrap();
    assert!(work.is_queued());
    work
}

/// A stream, once a first call has pinned what later ones need. Pinning may wait for a stream that is held.
pub fn warm_stream(group: &Group) -> Arc<CudaStream> {
    let stream = stream(group.rank());
    let buffer = upload(&stream, &vec![0; 1 << 18]);
    // Among threads, making a stream or allocating could wait for a peer's stream, which waits for this rank.
    testing::barrier();
    queue_sum(group, buffer).wait().unwrap();
    testing::barrier();
    stream
}

#[test]
fn every_collective_is_queued_and_gives_what_the_host_does() {
    let _turn = rig::begin();
    for job in [1, 2, 3].into_iter().flat_map(|ranks| rig::transports(ranks, ordered)) {
        compare(job, &[0, 1, 257, 60_001], usize::MAX);
    }
}

#[test]
fn ranks_mix_queued_calls_and_host_buffers() {
    let _turn = rig::begin();
    compare(Harness::on_hosts(&[0, 0, 1, 1]).configure(ordered), &[3, 40_001], 3);
}

#[test]
fn every_algorithm_runs_with_all_work_in_one_hardware_queue() {
    let _turn = rig::begin();
    rig::stand_in().inspect(|driver| driver.set_mode(c"one hardware queue", true));
    for &algorithm in Algorithm::ALL {
        Harness::on_hosts(&[0, 0, 1, 1]).configure(move |builder| ordered(builder).algorithm(algorithm)).run(|group| {
            let streams = [stream(group.rank()), stream(group.rank())];
            let buffers = streams.map(|stream| upload(&stream, &values(group.rank(), 300_001)));
            let works = buffers.map(|buffer| queue_sum(&group, buffer));
            assert!(works.into_iter().all(|work| download(&work.wait().unwrap()) == sums(4, 300_001)));
        });
    }
}

/// Only a real driver gives such streams one hardware queue unless they are prepared.
#[test]
fn threads_on_one_device_make_their_first_calls_on_new_streams_at_once() {
    let _turn = rig::begin();
    Harness::new(4).configure(ordered).run(|group| {
        let context = stream(0).context().clone();
        for _ in 0..20 {
            let stream = context.new_stream().unwrap();
            testing::prepare_stream(&stream).unwrap();
            testing::barrier();
            let buffer = upload(&stream, &values(group.rank(), 100_000));
            testing::barrier();
            let buffer = queue_sum(&group, buffer).wait().unwrap();
            testing::barrier();
            assert!(download(&buffer) == sums(4, 100_000));
        }
    });
}

#[test]
fn a_queued_call_meets_staged_and_blocking_ones() {
    let _turn = rig::begin();
    Harness::new(2).configure(|builder| builder.stream_ordered(true)).run(|group| {
        let buffer = upload(&stream(group.rank()), &values(group.rank(), 3 << 20));
        for turn in 0..2 {
            // The ranks share a process, so the queued call must come first.
            let is_queued = group.rank() == turn;
            let work = is_queued.then(|| queue_sum(&group, buffer.clone()));
            testing::barrier();
            let found = work.map_or_else(
                || {
                    let mut copy = buffer.clone();
                    group.all_reduce(&mut copy, Op::Sum).map(|()| copy).unwrap()
                },
                |work| work.wait().unwrap(),
            );
            assert!(download(&found) == sums(2, 3 << 20));
            testing::barrier();
        }
    });
}

#[test]
fn calls_and_their_waits_return_while_the_stream_is_busy() {
    let _turn = rig::begin();
    Harness::new(2).configure(ordered).run(|group| {
        let stream = warm_stream(&group);
        let [mut buffer, fresh, mut copy] =
            [-1, group.rank() as i32 + 1, 0].map(|value| upload(&stream, &[value; 1000]));
        testing::barrier();
        let hold = Hold::new(&stream);
        stream.memcpy_dtod(&fresh, &mut buffer).unwrap();
        for _ in 0..3 {
            buffer = queue_sum(&group, buffer).wait_on_stream().unwrap();
        }
        stream.memcpy_dtod(&buffer, &mut copy).unwrap();
        drop(hold);
        assert_eq!(download(&copy), [12; 1000]);
        group.check().unwrap();
    });
}

#[test]
fn cudarc_orders_another_stream_behind_a_queued_call() {
    let _turn = rig::begin();
    Harness::new(2).configure(ordered).run(|group| {
        let stream = warm_stream(&group);
        let (buffer, other) = (upload(&stream, &[4]), stream.context().new_stream().unwrap());
        testing::barrier();
        // Only the peer is late, so that nothing but the call itself is on rank 0's stream.
        if group.rank() == 1 {
            std::thread::sleep(MOMENT);
        }
        let buffer = queue_sum(&group, buffer).wait_on_stream().unwrap();
        // This waits inside the driver, which does no harm since the peer has nothing left to pin.
        let found = other.clone_dtoh(&buffer).unwrap();
        other.synchronize().unwrap();
        assert_eq!(found, [8]);
    });
}

#[test]
fn queued_calls_end_while_no_driver_call_returns() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("calls that block") else { return };
    Harness::new(2).configure(ordered).run(move |group| {
        let (stream, other) = (warm_stream(&group), stream(group.rank()));
        let (buffer, message) = (upload(&stream, &values(group.rank(), 200_000)), upload(&other, &[1]));
        let holds = [Hold::new(&stream), Hold::new(&other)];
        let work = queue_sum(&group, buffer);
        testing::barrier();
        // The thread of the messages keeps asking the driver about the staged receive, and so gets stuck there.
        let peer = 1 - group.rank();
        let (send, receive) =
            (group.start_send(vec![1], peer, 0).unwrap(), group.start_receive(message, None, 0).unwrap());
        testing::barrier();
        driver.set_mode(c"calls block", true);
        std::thread::sleep(MOMENT);
        drop(holds);
        eventually(|| work.is_done());
        testing::barrier();
        driver.set_mode(c"calls block", false);
        assert!(download(&work.wait().unwrap()) == sums(2, 200_000));
        assert!(send.wait().is_ok() && receive.wait().is_ok());
    });
}

/// Rank 1 makes its second call only after its first, which needs rank 0's copies. Those would be behind rank 0's wait.
#[test]
fn no_call_is_queued_ahead_of_a_staged_calls_copies() {
    let _turn = rig::begin();
    rig::stand_in().inspect(|driver| driver.set_mode(c"one hardware queue", true));
    Harness::new(2).configure(ordered).run(|group| {
        let (stream, other_group) = (warm_stream(&group), group.subgroup(&[0, 1]).unwrap());
        let [mut first, second] = [1, 2].map(|value| upload(&stream, &[value; 100_000]));
        let mut whole = vec![0; 200_000];
        if group.rank() == 0 {
            let gather = other_group.start_all_gather(first, whole).unwrap();
            let sum = group.start_all_reduce(second, Op::Sum).unwrap();
            assert!(!gather.is_queued() && !sum.is_queued());
            testing::barrier();
            (first, whole) = gather.wait().unwrap();
            assert!(download(&sum.wait_on_stream().unwrap()) == [4; 100_000]);
        } else {
            testing::barrier();
            other_group.all_gather(&first, &mut whole).unwrap();
            group.start_all_reduce(second, Op::Sum).unwrap().wait().unwrap();
        }
        assert!(whole == [1; 200_000]);
        testing::barrier();
        queue_sum(&group, first).wait().unwrap();
    });
}

/// The queued call is held in the first loading of kernels, which takes a new process. Meanwhile the blocking call gets
/// ahead of it, and fills the window that both have.
#[test]
fn a_queued_call_leaves_the_windows_to_a_staged_call_that_overtakes_it() {
    let _turn = rig::begin();
    let Some(_) = rig::stand_in_for("holding up one thread alone") else { return };
    let Ok(count) = std::env::var(rig::CHILD).map(|count| count.parse().unwrap()) else {
        for count in ["100", "20000"] {
            let test = "queued::a_queued_call_leaves_the_windows_to_a_staged_call_that_overtakes_it";
            let output = rig::child(test, count).output().unwrap();
            assert!(output.status.success(), "{output:?}");
        }
        return;
    };
    Harness::new(2).configure(ordered).run(move |group| {
        if group.rank() == 1 {
            testing::barrier();
            return (0..2).for_each(|_| group.all_reduce(&mut vec![10; count], Op::Sum).unwrap());
        }
        let (stream, other_stream) = (stream(0), stream(0));
        let [mut staged, queued] = [1, 2].map(|value| upload(&stream, &vec![value; count]));
        let hold = Hold::new(&other_stream);
        std::thread::scope(|scope| {
            let queueing = scope.spawn(|| queue_sum(&group, queued));
            std::thread::sleep(MOMENT);
            scope.spawn(|| group.all_reduce(&mut staged, Op::Sum).unwrap());
            std::thread::sleep(MOMENT);
            drop(hold);
            let work = queueing.join().unwrap();
            std::thread::sleep(MOMENT);
            testing::barrier();
            assert!(download(&work.wait().unwrap()) == vec![12; count]);
        });
        assert!(download(&staged) == vec![11; count]);
    });
}

/// All threads' default streams have one handle.
#[test]
fn calls_on_the_default_streams_of_two_threads_keep_their_order() {
    let _turn = rig::begin();
    for count in [100, 20_000] {
        Harness::new(2).configure(ordered).run(move |group| {
            let stream = warm_stream(&group);
            if group.rank() == 1 {
                testing::barrier();
                return (0..2).for_each(|_| group.all_reduce(&mut vec![10; count], Op::Sum).unwrap());
            }
            let buffers = [1, 2].map(|value| upload(&stream, &vec![value; count]));
            let (works, all_queued) = (std::sync::Mutex::new(Vec::new()), std::sync::Barrier::new(3));
            std::thread::scope(|scope| {
                for (index, buffer) in buffers.iter().enumerate() {
                    let (group, works, all_queued) = (&group, &works, &all_queued);
                    scope.spawn(move || {
                        let place = Place::cuda(0, PER_THREAD);
                        // SAFETY: the buffer outlives the call, and is left alone during it.
                        let raw =
                            unsafe { RawBuffer::new(&[(rig::address(buffer) as _, count)], DType::I32, place, ()) };
                        works.lock().unwrap().push(group.start_all_reduce(raw.unwrap(), Op::Sum).unwrap());
                        // A thread's stream ends with it.
                        all_queued.wait();
                    });
                    eventually(|| works.lock().unwrap().len() > index);
                }
                std::thread::sleep(MOMENT);
                testing::barrier();
                let works = std::mem::take(&mut *works.lock().unwrap());
                let are_queued =
                    works.into_iter().map(|work| work.is_queued() & work.wait().is_ok()).collect::<Vec<_>>();
                all_queued.wait();
                assert_eq!(are_queued, [true; 2]);
            });
            assert!(buffers.each_ref().map(download) == [11, 12].map(|sum| vec![sum; count]));
        });
    }
}

/// The call is long enough for batches of several segments, and has more windows than its downloads may run ahead by.
#[test]
fn paced_batches_run_in_one_hardware_queue() {
    let _turn = rig::begin();
    rig::stand_in().inspect(|driver| driver.set_mode(c"one hardware queue", true));
    for job in rig::transports(2, |builder| builder.stream_ordered(true).device_memory(false).threads(1)) {
        job.run(|group| {
            let (stream, count) = (stream(group.rank()), 9_000_001);
            let buffer = upload(&stream, &values(group.rank(), count));
            testing::barrier();
            assert!(download(&queue_sum(&group, buffer).wait().unwrap()) == sums(2, count));
        });
    }
}

#[test]
fn what_cannot_be_queued_is_staged() {
    let _turn = rig::begin();
    Harness::new(1).configure(ordered).run(|group| {
        let (one, other) = (stream(0), stream(0));
        let work = group.start_all_gather(upload(&one, &[1]), upload(&other, &[0])).unwrap();
        assert!(!work.is_queued() && download(&work.wait_on_stream().unwrap().1) == [1]);
        let work = group.start_all_reduce(upload(&one, &[1]), Reduction::custom::<i32>(|_, _| ())).unwrap();
        assert!(!work.is_queued() && download(&work.wait_on_stream().unwrap()) == [1]);
    });
    testing::run(1, |group| assert!(!group.start_all_reduce(upload(&stream(0), &[1]), Op::Sum).unwrap().is_queued()));
}

#[test]
fn a_custom_reduction_can_neither_hold_a_queued_call_up_nor_make_one() {
    let _turn = rig::begin();
    Harness::new(2).configure(ordered).run(|group| {
        let stream = warm_stream(&group);
        let (buffer, handle) = (upload(&stream, &[1]), group.clone());
        let inner = std::sync::Mutex::new(Some(upload(&stream, &[1])));
        let synchronising = Reduction::custom::<i32>(move |_, _| {
            std::thread::sleep(MOMENT);
            stream.synchronize().unwrap();
            if let Some(inner) = inner.lock().unwrap().take() {
                let refused = handle.start_all_reduce(inner, Op::Sum).unwrap_err().error;
                rig::assert_says(&refused, allhands::ErrorKind::InvalidArgument, "in stream order");
            }
        });
        let first = group.start_all_reduce(vec![1], synchronising).unwrap();
        assert_eq!(download(&group.start_all_reduce(buffer, Op::Sum).unwrap().wait_on_stream().unwrap()), [2]);
        first.wait().unwrap();
    });
}

#[test]
fn flags_are_reused_and_pinned_memory_keeps_its_bound() {
    let _turn = rig::begin();
    Harness::new(1).configure(ordered).run(|group| {
        let stream = warm_stream(&group);
        let mut buffers = vec![upload(&stream, &[1]), upload(&stream, &[2, 3])];
        // There are flags for 4096 calls.
        for _ in 0..5000 {
            let work = group.start_all_reduce_coalesced(buffers, Op::Sum).unwrap();
            assert!(work.is_queued());
            buffers = work.wait_on_stream().unwrap();
        }
        assert_eq!(buffers.iter().flat_map(download).collect::<Vec<_>>(), [1, 2, 3]);
        group.all_reduce(&mut upload(&stream, &vec![0; 1 << 20]), Op::Sum).unwrap();
        assert!((1..=1 << 20).contains(&group.stats().cache.pinned_bytes));
    });
}
