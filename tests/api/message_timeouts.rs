//! A message's timeout runs only while someone waits for it, and neither it nor a message ahead of it moves.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::sleep;
use std::time::{Duration, Instant};

use allhands::{ErrorKind, Group};

use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(2);
const QUEUED: usize = 16;
/// `QUEUED` of these are twice the timeout.
const INTERVAL: Duration = Duration::from_millis(250);

/// Runs `body` with the group and a handle to it that has the short timeout.
fn on_two_ranks(body: fn(&Group, Group)) {
    on_each_transport(2, move |group| body(&group, group.with_timeout(TIMEOUT)));
}

#[test]
fn a_receive_may_be_posted_long_before_its_message() {
    on_two_ranks(|group, hasty| {
        let early = hasty.start_receive(vec![0u8], 1 - group.rank(), 0).unwrap();
        for _ in 0..QUEUED {
            assert_usable(group);
            sleep(INTERVAL);
        }
        group.send(&[7u8], 1 - group.rank(), 0).unwrap();
        assert_eq!(early.wait().unwrap().0, [7]);
    });
}

#[test]
fn a_send_waits_its_turn_behind_others_that_move() {
    on_two_ranks(|group, hasty| {
        if group.rank() == 0 {
            let sends = Vec::from_iter((0..QUEUED).map(|_| hasty.start_send(vec![1u8; 1 << 20], 1, 0).unwrap()));
            sends.into_iter().rev().for_each(|send| drop(send.wait().unwrap()));
        } else {
            receive_slowly(group);
        }
    });
}

#[test]
fn a_receive_waits_its_turn_behind_others_that_move() {
    on_two_ranks(|group, hasty| {
        if group.rank() == 0 {
            let from = |index| (index % 2 == 0).then_some(1);
            let receives = Vec::from_iter((0..QUEUED).map(|index| hasty.start_receive([0u8], from(index), 0).unwrap()));
            receives.into_iter().rev().for_each(|receive| _ = receive.wait().unwrap());
        } else {
            for _ in 0..QUEUED {
                sleep(INTERVAL);
                group.send(&[1u8], 0, 0).unwrap();
            }
        }
    });
}

#[test]
fn a_close_delivers_sends_that_move_and_cancels_a_receive_that_does_not() {
    on_two_ranks(|group, hasty| {
        if group.rank() == 0 {
            let unanswered = hasty.start_receive([0u8], 1, 0).unwrap();
            (0..QUEUED).for_each(|_| drop(hasty.start_send(vec![1u8; 1 << 20], 1, 0).unwrap()));
            group.clone().close().unwrap();
            assert_fails(unanswered.wait(), ErrorKind::Closed, &[]);
        } else {
            receive_slowly(group);
        }
    });
}

fn receive_slowly(group: &Group) {
    for _ in 0..QUEUED {
        sleep(INTERVAL);
        group.receive(&mut vec![0u8; 1 << 20], 0, 0).unwrap();
    }
}

#[test]
fn an_explicit_wait_may_be_longer_than_the_timeout() {
    on_two_ranks(|group, hasty| {
        if group.rank() == 0 {
            let receive = hasty.start_receive([0u8], 1, 0).unwrap();
            assert!(receive.wait_for(GENEROUS));
            assert_eq!(receive.wait().unwrap().0, [7]);
        } else {
            sleep(2 * TIMEOUT);
            group.send(&[7u8], 0, 0).unwrap();
        }
    });
}

#[test]
fn later_messages_do_not_keep_a_lost_one_waiting() {
    on_two_ranks(|group, hasty| {
        let lost = (group.rank() == 0).then(|| hasty.start_receive([0u8], 1, 0).unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| lost.map(|lost| assert_fails(lost.wait(), ErrorKind::Timeout, &["with tag 0 timed out"])));
            let (peer, start) = (1 - group.rank(), Instant::now());
            while group.send_recv(&[0u8], peer, &mut [0u8], peer, 1).is_ok() {
                assert!(start.elapsed() < GENEROUS, "the lost message never timed out");
                sleep(PAUSE);
            }
        });
    });
}

/// Slow wakers make sure that the next message has always come by the time that the progress thread looks.
#[test]
fn a_lost_message_times_out_while_others_leave_no_pause() {
    const LATER: usize = 1500;
    struct Slow;
    impl Wake for Slow {
        fn wake(self: Arc<Self>) {
            sleep(2 * TIMEOUT / LATER as u32);
        }
    }
    allhands::testing::run(2, |group| {
        if group.rank() == 1 {
            group.barrier().unwrap();
            let _ = (0..LATER).try_for_each(|_| group.send(&[0u8], 0, 1));
            return;
        }
        let lost = group.with_timeout(TIMEOUT / 4).start_receive([0u8], 1, 0).unwrap();
        let mut later = Vec::from_iter((0..LATER).map(|_| group.start_receive([0u8], 1, 1).unwrap()));
        let slow = Arc::new(Slow).into();
        later.iter_mut().for_each(|receive| _ = pin!(receive).poll(&mut Context::from_waker(&slow)));
        group.barrier().unwrap();
        eventually(|| later[0].is_done());
        let mut lost = pin!(lost);
        assert!(lost.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        eventually(|| lost.is_done());
        assert_fails(later.pop().unwrap().wait(), ErrorKind::Timeout, &["with tag 0 timed out"]);
    });
}

#[test]
fn short_waits_add_up_to_the_timeout() {
    on_two_ranks(|group, hasty| {
        if group.rank() == 0 {
            let receive = hasty.start_receive([0u8], 1, 0).unwrap();
            eventually(|| receive.wait_for(PAUSE));
            assert_fails(receive.wait(), ErrorKind::Timeout, &["timed out after 2 s"]);
        }
    });
}

/// This is how the Python package waits.
#[test]
fn the_parts_of_a_wait_do_not_extend_a_timeout_that_is_shorter() {
    on_two_ranks(|group, _| {
        if group.rank() == 0 {
            let receive = group.with_timeout(PAUSE).start_receive([0u8], 1, 0).unwrap();
            eventually(|| receive.wait_for_part(INTERVAL));
            assert_fails(receive.wait(), ErrorKind::Timeout, &["timed out after 0.02 s"]);
        }
    });
}

#[test]
fn a_future_times_out() {
    on_two_ranks(|group, hasty| {
        if group.rank() == 0 {
            let (mut receive, mut context) =
                (pin!(hasty.start_receive([0u8], 1, 0).unwrap()), Context::from_waker(Waker::noop()));
            assert!(receive.as_mut().poll(&mut context).is_pending());
            eventually(|| receive.is_done());
            let Poll::Ready(outcome) = receive.poll(&mut context) else { panic!("it is done") };
            assert_fails(outcome, ErrorKind::Timeout, &["timed out after 2 s"]);
        }
    });
}

#[test]
fn a_close_times_out_on_a_send_that_nobody_takes() {
    on_two_ranks(|group, hasty| {
        if group.rank() == 0 {
            let send = hasty.start_send(vec![1u8; 1 << 20], 1, 0).unwrap();
            let _ = group.clone().close();
            assert_fails(send.wait(), ErrorKind::Timeout, &["send to rank 1 with tag 0 timed out after 2 s"]);
        }
    });
}
