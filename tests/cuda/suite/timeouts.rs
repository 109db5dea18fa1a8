//! The timeouts of calls that are behind a queued call on their stream, while that waits for a peer.

use std::sync::Arc;
use std::time::Duration;

use allhands::cuda::cudarc::driver::{CudaSlice, CudaStream};
use allhands::testing::{self, Harness};
use allhands::{Error, ErrorKind, Group, Op, Reduction, Work};

use crate::queued::{queue_sum, warm_stream};
use crate::rig::{self, Hold, MOMENT, assert_says, download, ordered, upload};

const TIMEOUT: Duration = Duration::from_secs(3);

/// The rest of a started call.
type Ending = Box<dyn FnOnce() -> Result<(), Error>>;
type Start = fn(&Group, CudaSlice<i32>) -> Ending;

fn ending<T: 'static>(work: Work<CudaSlice<i32>, T>) -> Ending {
    assert!(work.is_queued());
    Box::new(|| work.wait().map(drop).map_err(|failed| failed.error))
}

fn sum(group: &Group, buffer: CudaSlice<i32>) -> Ending {
    ending(queue_sum(group, buffer))
}

fn send(group: &Group, buffer: CudaSlice<i32>) -> Ending {
    ending(group.start_send(buffer, 1, 0).unwrap())
}

fn receive(group: &Group, buffer: CudaSlice<i32>) -> Ending {
    ending(group.start_receive(buffer, 1, 0).unwrap())
}

fn receive_unsent(group: &Group, buffer: CudaSlice<i32>) -> Ending {
    ending(group.start_receive(buffer, 1, 2).unwrap())
}

/// A queued sum that cannot begin, since it follows a call on the host.
fn sum_after_barrier(group: &Group, buffer: CudaSlice<i32>) -> Ending {
    let (barrier, sum) = (group.start_barrier().unwrap(), sum(group, buffer));
    Box::new(|| sum().inspect_err(|_| drop(barrier)))
}

/// A stream for `groups` that have queued a collective and a message, since a first one may wait for a held stream.
fn prepared_stream(groups: [&Group; 2]) -> Arc<CudaStream> {
    let [stream, _] = groups.map(|group| {
        let (stream, peer) = (warm_stream(group), 1 - group.rank());
        group.start_send(upload(&stream, &[1]), peer, 1).unwrap().wait().unwrap();
        group.receive(&mut [0][..], peer, 1).unwrap();
        stream
    });
    testing::barrier();
    stream
}

/// Another group of the two ranks, a stream that is prepared for both groups, and two buffers on it.
fn second_group(group: &Group) -> (Group, Arc<CudaStream>, [CudaSlice<i32>; 2]) {
    let other = group.subgroup(&[0, 1]).unwrap();
    let stream = prepared_stream([group, &other]);
    let buffers = [(); 2].map(|()| upload(&stream, &[1]));
    testing::barrier();
    (other, stream, buffers)
}

/// Rank 1 never answers the `holder`. The call `behind` it is of another group, and begins to wait sooner.
fn check_peer_is_named(holder: Start, behind: Start) {
    Harness::new(2).configure(ordered).run(move |group| {
        let (other, stream, [first, second]) = second_group(&group);
        if group.rank() == 1 {
            let _send = other.start_send(vec![1], 0, 0).unwrap();
            return testing::barrier();
        }
        let hold = Hold::new(&stream);
        let holder = holder(&group.with_timeout(TIMEOUT), first);
        let behind = behind(&other.with_timeout(TIMEOUT - MOMENT), second);
        hold.release_soon();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                rig::eventually(|| group.check().is_err());
                assert_eq!(other.check(), Ok(()));
                other.abort("as planned");
            });
            drop(behind());
        });
        assert_eq!(holder().unwrap_err().ranks(), [1]);
        testing::barrier();
    });
}

#[test]
fn a_queued_collective_names_its_peer_first() {
    let _turn = rig::begin();
    [sum, send, receive, receive_unsent].into_iter().for_each(|behind| check_peer_is_named(sum, behind));
}

#[test]
fn a_queued_receive_names_its_peer_first() {
    let _turn = rig::begin();
    check_peer_is_named(receive_unsent, sum);
}

#[test]
fn a_host_call_that_a_queued_one_follows_names_its_peer_first() {
    let _turn = rig::begin();
    check_peer_is_named(sum_after_barrier, sum);
}

#[test]
fn a_receive_behind_a_stuck_stream_blames_no_peer() {
    let _turn = rig::begin();
    Harness::new(2).configure(ordered).run(|group| {
        let (_other, stream, [first, second]) = second_group(&group);
        if group.rank() == 0 {
            let (hurried, hold) = (group.with_timeout(MOMENT * 3), Hold::new(&stream));
            let endings = [sum(&hurried, first), receive_unsent(&hurried, second)];
            rig::eventually(|| group.check().is_err());
            drop(hold);
            for ending in endings {
                assert_says(&ending().unwrap_err(), ErrorKind::Timeout, "earlier work on its CUDA stream");
            }
        }
        testing::barrier();
    });
}

#[test]
fn a_longer_wait_extends_the_timeout_of_a_receive_that_its_stream_has_not_reached() {
    let _turn = rig::begin();
    Harness::new(2).configure(ordered).run(|group| {
        let stream = prepared_stream([&group, &group]);
        if group.rank() == 1 {
            testing::barrier();
            return (0..2).for_each(|tag| group.send(&[5][..], 0, tag).unwrap());
        }
        let ([first, second], hurried) = ([(); 2].map(|()| upload(&stream, &[1])), group.with_timeout(TIMEOUT / 2));
        let (early, delivery) = hurried.start_early_receive(rig::raw(&second, &[(0, 1)]), 1, 1).unwrap();
        let hold = Hold::new(&stream);
        let work = hurried.start_receive(first, 1, 0).unwrap();
        // SAFETY: the buffer is kept until it has been downloaded.
        assert_eq!(unsafe { delivery.unwrap().try_put() }, Ok(true));
        early.extend_timeout(2 * TIMEOUT);
        assert!(!work.wait_for(TIMEOUT));
        drop(hold);
        testing::barrier();
        assert_eq!([&work.wait().unwrap().0, &second].map(download), [[5], [5]]);
        assert_eq!(group.check(), Ok(()));
    });
}

#[test]
fn a_longer_wait_that_has_ended_hides_no_stuck_stream() {
    let _turn = rig::begin();
    Harness::new(2).configure(ordered).run(|group| {
        let stream = prepared_stream([&group, &group]);
        if group.rank() == 1 {
            testing::barrier();
            group.send(&[5][..], 0, 0).unwrap();
            return testing::barrier();
        }
        let (buffer, hurried) = (upload(&stream, &[1]), group.with_timeout(TIMEOUT / 2));
        let (early, delivery) = hurried.start_early_receive(rig::raw(&buffer, &[(0, 1)]), 1, 0).unwrap();
        let hold = Hold::new(&stream);
        early.extend_timeout(Duration::from_secs(3600));
        // SAFETY: the buffer is kept until the stream has been synchronized.
        assert_eq!(unsafe { delivery.unwrap().try_put() }, Ok(true));
        testing::barrier();
        rig::eventually(|| group.check().is_err());
        assert!(early.wait().is_ok());
        assert_says(&group.check().unwrap_err(), ErrorKind::Timeout, "earlier work on its CUDA stream");
        drop(hold);
        stream.synchronize().unwrap();
        testing::barrier();
    });
}

#[test]
fn a_call_behind_one_with_a_far_longer_timeout_still_times_out() {
    let _turn = rig::begin();
    Harness::new(2).configure(ordered).run(|group| {
        let (other, _stream, [first, second]) = second_group(&group);
        if group.rank() == 0 {
            let holder = sum(&group.with_timeout(Duration::from_secs(600)), first);
            let behind = sum(&other.with_timeout(MOMENT * 3), second);
            rig::eventually(|| other.check().is_err());
            assert_says(&other.check().unwrap_err(), ErrorKind::Timeout, "earlier work on its CUDA stream");
            group.abort("as planned");
            assert!(holder().is_err() && behind().is_err());
        }
        testing::barrier();
    });
}

/// The holder ends after more than the others' timeout, and their peers come a little later still.
#[test]
fn calls_have_their_whole_timeout_once_the_stream_has_reached_them() {
    let _turn = rig::begin();
    Harness::new(3).configure(ordered).run(|group| {
        let [queued, staged, messages] = [(); 3].map(|()| group.subgroup(&[0, 1, 2]).unwrap());
        let [stream, _] = [&group, &queued].map(warm_stream);
        let [first, second, third, sent, received] = [(); 5].map(|()| upload(&stream, &[1]));
        let add = || Reduction::custom::<i32>(|sums, terms| sums.iter_mut().zip(terms).for_each(|(a, b)| *a += b));
        testing::barrier();
        let third = staged.start_all_reduce(third, add()).unwrap().wait().unwrap();
        if group.rank() == 2 {
            messages.receive(&mut [0][..], 0, 0).unwrap();
        }
        if group.rank() > 0 {
            testing::barrier();
            std::thread::sleep(2 * TIMEOUT + TIMEOUT / 3);
            group.all_reduce(&mut [1][..], Op::Sum).unwrap();
            std::thread::sleep(TIMEOUT / 3);
            if group.rank() == 2 {
                messages.send(&[9][..], 0, 0).unwrap();
            }
            queued.broadcast(&mut [7][..], 1).unwrap();
            staged.all_reduce(&mut [1][..], add()).unwrap();
            if group.rank() == 1 {
                messages.receive(&mut [0][..], 0, 0).unwrap();
            }
            return testing::barrier();
        }
        // This pins memory but makes no link to rank 1, so the next send cannot move as soon as it is reached.
        let sent = messages.start_send(sent, 2, 0).unwrap().wait().unwrap();
        testing::barrier();
        let holder = sum(&group, first);
        let send = messages.with_timeout(2 * TIMEOUT).start_send(sent, 1, 0).unwrap();
        let receive = messages.with_timeout(2 * TIMEOUT).start_receive(received, 2, 0).unwrap();
        let second = queued.with_timeout(2 * TIMEOUT).start_broadcast(second, 1).unwrap();
        let third = staged.with_timeout(2 * TIMEOUT).start_all_reduce(third, add()).unwrap();
        assert!(send.is_queued() && receive.is_queued() && second.is_queued() && !third.is_queued());
        send.wait().unwrap();
        holder().unwrap();
        assert_eq!(download(&receive.wait().unwrap().0), [9]);
        assert_eq!([second, third].map(|work| download(&work.wait().unwrap())), [[7], [5]]);
        testing::barrier();
    });
}
