//! Non-blocking calls.

use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::task::{Context, Poll, Wake};
use std::thread::{self, ThreadId};
use std::time::Duration;

use allhands::{
    Builder, Connecting, DType, Error, ErrorKind, Failed, Group, Op, Place, RawBuffer, Reduction, Work, testing,
};

use crate::reference::noise;
use crate::support::*;

/// Polls `future` once, and again only when it has woken this thread.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Bell(Sender<()>);
    impl Wake for Bell {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let (sender, rings) = mpsc::channel();
    let (waker, mut future) = (Arc::new(Bell(sender)).into(), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => rings.recv_timeout(GENEROUS).expect("the future was never woken"),
        }
    }
}

#[test]
fn two_hundred_outstanding_calls_can_be_waited_for_in_any_order() {
    on_each_transport(3, |group| {
        let count = |index: usize| if index.is_multiple_of(50) { 100_000 } else { index };
        let start = |index: usize| (index, group.start_all_reduce(vec![index as u64; count(index)], Op::Sum).unwrap());
        let mut works: Vec<_> = (0..200).map(start).collect();
        works.sort_by_key(|&(index, _)| [noise(0, index), !(index as u64), index as u64][group.rank()]);
        for (index, work) in works {
            assert!(work.wait().unwrap() == vec![3 * index as u64; count(index)], "call {index}");
        }
    });
}

#[test]
fn a_blocking_call_runs_after_those_that_were_started() {
    on_each_transport(2, |group| {
        let works: Vec<_> = (0..20).map(|root| group.start_broadcast([group.rank()], root % 2).unwrap()).collect();
        assert_usable(&group);
        assert!(works.iter().all(Work::is_done));
        assert!(works.into_iter().map(|work| work.wait().unwrap()).eq((0..20).map(|root| [root % 2])));
    });
}

#[test]
fn work_is_a_future() {
    on_each_transport(2, |group| {
        let peer = 1 - group.rank();
        let outcome = block_on(async {
            thread::sleep(PAUSE * group.rank() as u32);
            let sum = group.start_all_reduce(vec![1u64; 100_000], Op::Sum)?.await?;
            thread::sleep(PAUSE * peer as u32);
            let (_, passed, _) = group.start_send_recv([group.rank()], peer, [9], peer, 0)?.await?;
            Ok::<_, Error>((sum[99_999], passed))
        });
        assert_eq!(outcome, Ok((2, [peer])));
    });
}

#[test]
fn a_wait_that_runs_out_leaves_the_call_going() {
    on_each_transport(2, |group| {
        if group.rank() == 1 {
            testing::barrier();
            group.send(&[5u8], 0, 0).unwrap();
            return group.all_reduce(&mut [1u8], Op::Sum).unwrap();
        }
        let (sum, receive) =
            (group.start_all_reduce([1u8], Op::Sum).unwrap(), group.start_receive([0u8], 1, 0).unwrap());
        assert!([Duration::ZERO, PAUSE].iter().all(|&patience| !sum.wait_for(patience) && !receive.wait_for(patience)));
        testing::barrier();
        eventually(|| sum.is_done());
        assert!(receive.wait_for(Duration::MAX));
        assert_eq!((sum.wait().unwrap(), receive.wait().unwrap().0), ([2], [5]));
    });
}

#[test]
fn peers_get_the_part_of_work_that_was_dropped_or_forgotten() {
    on_each_transport(2, |group| {
        let start = || group.start_all_reduce(vec![group.rank() as u64 + 1; 200_000], Op::Sum).unwrap();
        if group.rank() == 0 {
            drop(start());
            std::mem::forget(start());
            std::mem::forget(group.start_send([7u8; 50_000], 1, 0).unwrap());
            return group.close().unwrap();
        }
        thread::sleep(PAUSE);
        assert!([start(), start()].into_iter().all(|work| work.wait().unwrap() == vec![3; 200_000]));
        assert!(group.start_receive(vec![0u8; 50_000], 0, 0).unwrap().wait().unwrap().0 == [7; 50_000]);
    });
}

#[test]
fn a_detached_buffer_is_kept_while_in_use_and_freed_on_a_callers_thread() {
    struct Owner(Vec<u8>, Sender<(ThreadId, u8)>);
    impl Drop for Owner {
        fn drop(&mut self) {
            self.1.send((thread::current().id(), self.0[0])).unwrap();
        }
    }
    testing::run(2, |group| {
        let (sender, drops) = mpsc::channel();
        let mut owner = Owner(vec![1], sender);
        // SAFETY: the owner holds the memory.
        let buffer = unsafe { RawBuffer::new(&[(owner.0.as_mut_ptr(), 1)], DType::U8, Place::Host, owner) }.unwrap();
        if group.rank() == 1 {
            testing::barrier();
        }
        drop(group.start_all_reduce(buffer, Op::Sum).unwrap());
        if group.rank() == 0 {
            testing::barrier();
        }
        group.barrier().unwrap();
        group.start_barrier().unwrap().wait().unwrap();
        assert_eq!(drops.try_recv(), Ok((thread::current().id(), 2)));
    });
}

#[test]
fn a_failure_gives_the_buffers_back() {
    on_each_transport(2, |group| {
        if group.rank() == 0 {
            let works = [1u8, 2].map(|value| group.start_all_gather(vec![value], vec![0u8; 2]).unwrap());
            group.abort("never mind");
            let failures = works.map(|work| block_on(work).unwrap_err());
            assert_eq!(
                failures.map(|failed| (failed.error.kind(), failed.buffers.0[0])),
                [1, 2].map(|value| (ErrorKind::Aborted, value))
            );
        }
    });
}

#[test]
fn handles_move_between_threads() {
    fn shareable<T: Send + Sync + Unpin>() {}
    let _ = (shareable::<Group>, shareable::<Builder>, shareable::<Connecting>, shareable::<Work<Vec<u8>>>);
    let _ = (shareable::<Error>, shareable::<Failed<RawBuffer>>, shareable::<Reduction>, shareable::<testing::Harness>);
    testing::run(2, |group| {
        let work = group.start_all_reduce([1u8], Op::Sum).unwrap();
        assert_eq!(thread::spawn(|| work.wait().unwrap()).join().unwrap(), [2]);
    });
}
