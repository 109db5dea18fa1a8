//! A user's code that a group runs is refused, rather than left waiting, when it calls that group.

use std::cell::Cell;
use std::pin::pin;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake};
use std::time::Duration;

use allhands::testing::Harness;
use allhands::{ErrorKind, Group, Op, Reduction};

use crate::support::*;

/// Keeps a group for a callback, and passes on what its calls gave. A panic in a callback may go unseen.
struct Intruder {
    group: Mutex<Option<Group>>,
    outcomes: Sender<allhands::Result<()>>,
}

impl Intruder {
    fn new(group: &Group) -> (Arc<Self>, impl FnOnce(usize) + use<>) {
        let (outcomes, heard) = mpsc::channel();
        let check = move |count| {
            for _ in 0..count {
                assert_fails(heard.recv_timeout(GENEROUS).unwrap(), ErrorKind::InvalidArgument, &["waker"]);
            }
        };
        (Arc::new(Self { group: Mutex::new(Some(group.clone())), outcomes }), check)
    }

    /// Makes three calls, the first time.
    fn intrude(&self) {
        if let Some(group) = self.group.lock().unwrap().take() {
            let outcomes = [group.send(&[0u8], 1 - group.rank(), 0), group.clone().close(), group.barrier()];
            outcomes.into_iter().for_each(|outcome| _ = self.outcomes.send(outcome));
        }
    }
}

impl Wake for Intruder {
    fn wake(self: Arc<Self>) {
        self.intrude();
    }
}

#[test]
fn a_custom_reduction_cannot_call_its_group() {
    on_each_transport(2, |group| {
        for is_started in [false, true] {
            let (intruder, check) = Intruder::new(&group);
            let reduction = Reduction::custom::<u8>(move |_, _| intruder.intrude());
            if is_started {
                let work = group.start_all_reduce(vec![0u8], reduction).unwrap();
                eventually(|| work.is_done());
            } else {
                group.all_reduce(&mut [0u8], reduction).unwrap();
            }
            check(3);
            assert_usable(&group);
        }
    });
}

#[test]
fn a_custom_reduction_can_call_another_group() {
    on_each_transport(2, |group| {
        let other = group.subgroup(&[group.rank()]).unwrap();
        group.all_reduce(&mut [0u8], Reduction::custom::<u8>(move |_, _| assert_usable(&other))).unwrap();
    });
}

#[test]
fn a_custom_reduction_on_the_progress_thread_can_wait_for_a_message_of_another_group() {
    on_each_transport(2, |group| {
        let other = group.subgroup(&[0, 1]).unwrap();
        let (receiver, (outcomes, heard)) = (other.clone(), mpsc::channel());
        let reduction = Reduction::custom::<u8>(move |_, _| {
            if receiver.rank() == 0 {
                let receive = receiver.start_receive(vec![0u8], 1, 0).unwrap();
                let _request = receiver.start_send(vec![0u8], 1, 0).unwrap();
                outcomes.send(receive.wait_for(GENEROUS)).unwrap();
            }
        });
        let work = group.start_all_reduce(vec![0u8], reduction).unwrap();
        if group.rank() == 0 {
            assert!(heard.recv().unwrap());
        } else {
            other.receive(&mut [0u8], 0, 0).unwrap();
            // By then the receiver has stopped spinning.
            std::thread::sleep(Duration::from_millis(200));
            other.send(&[7u8], 0, 0).unwrap();
        }
        work.wait().unwrap();
    });
}

#[test]
fn a_custom_reduction_that_waits_for_a_later_call_panics() {
    on_each_transport(2, |group| {
        let inner = group.clone();
        let reduction = Reduction::custom::<u8>(move |_, _| {
            let work = inner.start_barrier().unwrap();
            assert!(!work.wait_for(GENEROUS * 10));
            drop(work.wait());
        });
        assert_fails(group.all_reduce(&mut [0u8], reduction), ErrorKind::Panicked, &["panic"]);
    });
}

#[test]
fn a_waker_cannot_call_its_group() {
    on_each_transport(2, |group| {
        let signal = group.subgroup(&[0, 1]).unwrap();
        if group.rank() == 1 {
            signal.barrier().and_then(|()| group.barrier()).unwrap();
        } else {
            let (intruder, check) = Intruder::new(&group);
            let work = pin!(group.start_barrier().unwrap());
            assert!(work.poll(&mut Context::from_waker(&intruder.into())).is_pending());
            signal.barrier().unwrap();
            check(3);
        }
        assert_usable(&group);
    });
}

#[test]
fn the_interrupt_hook_cannot_call_its_group() {
    thread_local! {
        static INTRUDER: Cell<Option<Arc<Intruder>>> = const { Cell::new(None) };
    }
    let hook = || INTRUDER.take().map(|intruder| intruder.intrude()).is_some();
    Harness::new(2).configure(move |builder| builder.interrupt(hook)).run(|group| {
        if group.rank() == 1 {
            assert_fails(group.receive(&mut [0u8], 0, 0), ErrorKind::Aborted, &["interrupted"]);
            return;
        }
        let (intruder, check) = Intruder::new(&group);
        INTRUDER.set(Some(intruder));
        assert_fails(group.barrier(), ErrorKind::Aborted, &["interrupted"]);
        check(3);
    });
}

/// A panic's payload that panics again when it is dropped.
struct Explosive;

impl Drop for Explosive {
    fn drop(&mut self) {
        std::panic::panic_any(Explosive);
    }
}

#[test]
fn a_reentrant_hook_finishes_the_interrupted_call_and_then_makes_its_own() {
    thread_local!(static HOOK: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) });
    let hook = || {
        HOOK.take().into_iter().for_each(|hook| hook());
        false
    };
    Harness::new(2).configure(move |builder| builder.reentrant_interrupt(hook)).run(|group| {
        // The second time, the blocking call waits behind a started one.
        for started_calls in 0..2 {
            let (mut first, own) = ([1u32], group.clone());
            let second = move || {
                let mut second = [5u8, 6];
                own.all_reduce(&mut second, Op::Sum).unwrap();
                assert_eq!(second, [10, 12]);
            };
            if group.rank() == 0 {
                let own = group.clone();
                HOOK.set(Some(Box::new(move || (own.send(&[0u8], 1, 0).unwrap(), second()).1)));
                let _started = Vec::from_iter((0..started_calls).map(|_| group.start_barrier().unwrap()));
                group.all_reduce(&mut first, Op::Sum).unwrap();
            } else {
                group.receive(&mut [0u8], 0, 0).unwrap();
                (0..started_calls).for_each(|_| group.barrier().unwrap());
                group.all_reduce(&mut first, Op::Sum).unwrap();
                second();
            }
            assert_eq!(first, [2]);
        }
    });
}

/// Unwinding out of the receive would free a buffer that the library still writes.
#[test]
fn a_hook_whose_panic_panics_does_not_unwind_through_a_receive() {
    thread_local! {
        static IS_ARMED: Cell<bool> = const { Cell::new(false) };
    }
    let hook = || if IS_ARMED.take() { std::panic::panic_any(Explosive) } else { false };
    Harness::new(2).configure(move |builder| builder.interrupt(hook)).run(|group| {
        IS_ARMED.set(group.rank() == 0);
        let receive = std::panic::catch_unwind(|| group.receive(&mut [0u8], 1 - group.rank(), 0));
        let Ok(outcome) = receive.map_err(std::mem::forget) else { panic!("the receive unwound") };
        assert_fails(outcome, ErrorKind::Aborted, &["interrupted"]);
    });
}

#[test]
fn a_reduction_or_a_waker_whose_panic_panics_leaves_the_progress_thread_serving() {
    struct Bomb;
    impl Wake for Bomb {
        fn wake(self: Arc<Self>) {
            std::panic::panic_any(Explosive);
        }
    }
    Harness::new(2).run(|group| {
        let other = group.subgroup(&[0, 1]).unwrap();
        let mut woken = pin!(group.start_receive(vec![0u8], 1 - group.rank(), 0).unwrap());
        assert!(woken.as_mut().poll(&mut Context::from_waker(&Arc::new(Bomb).into())).is_pending());
        allhands::testing::barrier();
        let reduction = Reduction::custom::<u8>(|_, _| std::panic::panic_any(Explosive));
        let reduced = group.start_all_reduce(vec![0u8], reduction).unwrap();
        eventually(|| reduced.is_done() && woken.is_done());
        assert_fails(reduced.wait(), ErrorKind::Panicked, &[]);
        let barrier = other.start_barrier().unwrap();
        eventually(|| barrier.is_done());
        barrier.wait().unwrap();
    });
}
