//! Closing, exiting and panicking.

use std::sync::Arc;
use std::task::{Context, Wake};
use std::thread::sleep;
use std::time::Duration;

use allhands::ErrorKind::{Aborted, Left, Panicked};
use allhands::Op;

use crate::job::{Job, MOMENT, on_each_transport};
use crate::rank::{Rank, Step};
use crate::workload::{KINDS, checked_call, every_call, transfer_for_ever};

const EXIT: Step = |_| std::process::exit(0);

pub fn call_after_leave(job: &mut Job) -> Duration {
    job.run([1], Rank::close);
    job.tell(job.all_but(&[1]), |rank| rank.barrier());
    job.fail(job.all_but(&[1]), Left, &[1], &["rank 1 (", "left the group"])
}

pub fn panic_in_mid_transfer(job: &mut Job) -> Duration {
    job.tell(job.all_but(&[2]), transfer_for_ever);
    sleep(MOMENT);
    job.tell([2], |_| panic!("on purpose"));
    job.fail(job.all_but(&[2]), Panicked, &[2], &["rank 2 (", "panicked"])
}

#[test]
fn a_call_that_needs_a_rank_that_left_says_so() {
    on_each_transport(4, |job| {
        call_after_leave(job);
        job.tell([0], |rank| rank.receive(&mut [0u8], 1, 0).map(drop));
        job.tell([2], |rank| rank.send(&[0u8], 1, 0));
        job.fail([0, 2], Left, &[1], &[]);

        job.tell([0], |rank| rank.send(&[0u8], 3, 0));
        job.tell([3], |rank| rank.receive(&mut [0u8], 0, 0).map(drop));
        job.succeed([0, 3]);
    });
}

#[test]
fn calls_that_wait_for_a_rank_fail_when_it_leaves() {
    on_each_transport(3, |job| {
        job.tell([0], |rank| rank.barrier());
        job.tell([2], |rank| rank.receive(&mut [0u8], 1, 0).map(drop));
        sleep(MOMENT);
        job.run([1], Rank::close);
        job.fail([0, 2], Left, &[1], &[]);
    });
}

#[test]
fn ranks_may_exit_straight_after_any_call() {
    for kind in 0..KINDS {
        on_each_transport(5, |job| {
            job.tell_with(job.all(), kind, |rank| {
                checked_call(rank, rank.number, 100_000, 0).unwrap();
                if rank.rank() % 2 == 0 {
                    rank.close().unwrap();
                }
                std::process::exit(0)
            });
            job.all().into_iter().for_each(|rank| assert!(job.exit_status(rank).success()));
        });
    }
}

#[test]
fn what_a_rank_sent_before_it_exited_is_delivered() {
    on_each_transport(2, |job| {
        job.run([0], |rank| rank.send(&[7u8; 1000], 1, 0).and_then(|()| rank.broadcast(&mut [9u8; 1000], 0)));
        job.tell([0], EXIT);
        assert!(job.exit_status(0).success());
        job.run([1], |rank| {
            let (mut message, mut broadcast) = ([0u8; 1000], [0u8; 1000]);
            rank.receive(&mut message, 0, 0)?;
            rank.broadcast(&mut broadcast, 0)?;
            assert_eq!((message, broadcast), ([7; 1000], [9; 1000]));
            Ok(())
        });
        job.tell([1], |rank| rank.barrier());
        job.fail([1], Left, &[0], &["left the group after call #1"]);
    });
}

#[test]
fn close_waits_for_a_stopped_receiver_to_take_what_its_socket_has_no_room_for() {
    const MESSAGES: usize = 15;
    let mut job = Job::new(2, "tcp");
    job.run(job.all(), |rank| checked_call(rank, 9, 1, 0));
    job.stop(1);
    job.run([0], |rank| (0..MESSAGES).try_for_each(|_| rank.send(&[7u8; 16_000], 1, 0)));
    job.tell([0], Rank::close);
    sleep(MOMENT);
    job.signal(1, libc::SIGCONT);
    // A reply to a socket that is closed resets it, and what the sender's kernel still held is lost.
    job.run([1], |rank| {
        drop(rank.send(&[0u8], 0, 0));
        (0..MESSAGES).try_for_each(|_| rank.receive(&mut [0u8; 16_000], 0, 0).map(drop))
    });
    job.succeed([0]);
}

#[test]
fn close_finishes_detached_calls() {
    on_each_transport(3, |job| {
        job.tell([0], |rank| {
            drop(rank.start_all_reduce(vec![1u32; 1 << 20], Op::Sum)?);
            drop(rank.start_send(vec![5u32; 1 << 20], 1, 0)?);
            rank.close()
        });
        sleep(MOMENT);
        job.run([1, 2], |rank| {
            let mut values = vec![1u32; 1 << 20];
            rank.all_reduce(&mut values, Op::Sum).map(|()| assert!(values == vec![3; 1 << 20]))
        });
        job.run([1], |rank| {
            let mut values = vec![0u32; 1 << 20];
            rank.receive(&mut values, 0, 0).map(|_| assert!(values == vec![5; 1 << 20]))
        });
        job.succeed([0]);
    });
}

#[test]
fn an_exit_with_open_subgroups_is_clean() {
    on_each_transport(4, |job| {
        job.run(job.all(), |rank| {
            let half = rank.split(rank.rank() % 2, 0)?;
            every_call(Box::leak(Box::new(half)))?;
            rank.keep(|group| group.start_receive(vec![0u8], None, 0))
        });
        job.tell([0], EXIT);
        assert!(job.exit_status(0).success());
        job.tell([1, 2, 3], |rank| rank.barrier());
        job.fail([1, 2, 3], Left, &[0], &[]);
    });
}

#[test]
fn an_exit_with_unfinished_calls_neither_hangs_nor_is_hidden() {
    let in_the_background: Step = |rank| rank.keep(|group| group.start_barrier());
    let on_another_thread: Step = |rank| {
        let group = rank.clone();
        std::thread::spawn(move || group.barrier());
        while rank.stats().cache.hits == 0 {
            sleep(Duration::from_millis(1));
        }
        Ok(())
    };
    for begin in [in_the_background, on_another_thread] {
        on_each_transport(3, |job| {
            job.tell([1], |rank| rank.barrier());
            job.run([0], begin);
            job.tell([0], EXIT);
            assert!(job.exit_status(0).success());
            job.fail([1], Aborted, &[0], &["exited with calls unfinished"]);
        });
    }
}

#[test]
fn a_panic_fails_the_others() {
    on_each_transport(4, |job| {
        panic_in_mid_transfer(job);
        assert_eq!(job.exit_status(2).code(), Some(101));
    });
}

#[test]
fn a_second_close_waits_for_the_first() {
    on_each_transport(2, |job| {
        job.tell([0], |rank| {
            rank.broadcast(&mut [9u8; 1000], 0)?;
            let first = rank.clone();
            std::thread::spawn(move || first.close());
            sleep(MOMENT);
            rank.close()?;
            std::process::exit(0)
        });
        sleep(4 * MOMENT);
        job.run([1], |rank| {
            let mut values = [0u8; 1000];
            rank.broadcast(&mut values, 0).map(|()| assert_eq!(values, [9; 1000]))
        });
        assert!(job.exit_status(0).success());
        job.tell([1], |rank| rank.barrier());
        job.fail([1], Left, &[0], &["left the group after call #1"]);
    });
}

/// The exit handler then runs on the thread that is closing, and must not wait for that close.
#[test]
fn a_signal_handler_may_exit_during_a_close() {
    extern "C" fn exit(_: libc::c_int) {
        std::process::exit(7);
    }
    let mut job = Job::new(2, "tcp");
    job.tell([0], |rank| {
        rank.broadcast(&mut [9u8; 1000], 0)?;
        // SAFETY: both are plain calls, and the handler has the right type.
        let (closer, _) = unsafe { (libc::pthread_self(), libc::signal(libc::SIGUSR1, exit as *const () as usize)) };
        std::thread::spawn(move || {
            sleep(2 * MOMENT);
            // SAFETY: that thread is alive, since its close waits for a rank that never makes the call.
            unsafe { libc::pthread_kill(closer, libc::SIGUSR1) }
        });
        rank.close()
    });
    assert_eq!(job.exit_status(0).code(), Some(7));
}

#[test]
fn a_waker_may_exit_the_process() {
    struct Exit;
    impl Wake for Exit {
        fn wake(self: Arc<Self>) {
            std::process::exit(7);
        }
    }
    fn exit_after(work: impl Future) {
        assert!(
            Box::leak(Box::new(Box::pin(work)))
                .as_mut()
                .poll(&mut Context::from_waker(&Arc::new(Exit).into()))
                .is_pending()
        );
    }
    let receive: [Step; 2] =
        [|rank| Ok(rank.start_receive([0u8], 1, 0).map(exit_after)?), |rank| rank.send(&[1u8], 0, 0)];
    let barrier: [Step; 2] = [|rank| Ok(rank.start_barrier().map(exit_after)?), |rank| rank.barrier()];
    for [wait, wake] in [receive, barrier] {
        on_each_transport(2, |job| {
            job.run([0], wait);
            job.tell([1], wake);
            assert_eq!(job.exit_status(0).code(), Some(7));
            job.hear(1);
            job.tell([1], |rank| rank.barrier());
            job.fail([1], Aborted, &[0], &["exited"]);
        });
    }
}

/// Ranks 4 and 11 are no neighbours in the watch, and those that should pass the goodbye on are leaving too.
pub fn leave_among_leavers(pause: Duration) {
    let mut job = Job::new(16, "tcp");
    job.tell(job.all_but(&[4, 11]), |rank| rank.barrier().and_then(|()| std::process::exit(0)));
    job.tell_with([4, 11], pause.as_micros() as usize, |rank| {
        let pair = rank.subgroup(&[11, 4])?;
        rank.barrier()?;
        sleep(Duration::from_micros(rank.number as u64));
        pair.barrier()?;
        if rank.rank() == 4 {
            std::process::exit(0);
        }
        pair.barrier()
    });
    job.fail([11], Left, &[1], &[]);
}

#[test]
fn a_goodbye_arrives_when_nearly_all_ranks_leave_at_once() {
    [0, 5, 10, 20].map(Duration::from_millis).into_iter().for_each(leave_among_leavers);
}

/// A user's subscriber that panics on the thread of this name.
struct Panicker(&'static str);

impl Panicker {
    fn install(self) -> allhands::Result<()> {
        tracing::subscriber::set_global_default(self).unwrap();
        Ok(())
    }
}

impl tracing::Subscriber for Panicker {
    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        assert!(std::thread::current().name() != Some(self.0), "on purpose");
        false
    }
    fn register_callsite(&self, _: &tracing::Metadata<'_>) -> tracing::subscriber::Interest {
        tracing::subscriber::Interest::sometimes()
    }
    fn new_span(&self, _: &tracing::span::Attributes<'_>) -> tracing::Id {
        tracing::Id::from_u64(1)
    }
    fn record(&self, _: &tracing::Id, _: &tracing::span::Record<'_>) {}
    fn record_follows_from(&self, _: &tracing::Id, _: &tracing::Id) {}
    fn event(&self, _: &tracing::Event<'_>) {}
    fn enter(&self, _: &tracing::Id) {}
    fn exit(&self, _: &tracing::Id) {}
}

#[test]
fn a_panic_on_the_watch_thread_fails_the_group_on_all_ranks() {
    let mut job = Job::with_variables(3, "tcp", &[("ALLHANDS_LOG", "off")]).connected();
    job.run([1], |_| Panicker("allhands-watch").install());
    // The new link for this message is logged.
    job.tell([0], |rank| rank.send(&[0u8], 1, 0).and_then(|()| rank.barrier()));
    job.tell([1, 2], |rank| rank.barrier());
    job.fail(job.all(), Panicked, &[1], &["on its watch thread: on purpose"]);
    job.tell([1], |rank| rank.subgroup(&[1]).map(drop));
    job.fail([1], Panicked, &[1], &[]);
    job.tell_with([0, 2], 2, crate::recovery::regroup);
    job.succeed([0, 2]);
    job.run([1], Rank::close);
}

/// The progress thread writes the flight record of a group that nobody is waiting on, and logs that it has.
#[test]
fn a_panic_while_a_flight_record_is_written_leaves_the_progress_thread_serving() {
    let variables = [("ALLHANDS_LOG", "off"), ("ALLHANDS_FLIGHT_RECORDER", "records")];
    let mut job = Job::with_variables(2, "tcp", &variables).connected();
    job.run(job.all(), |rank| rank.subgroup(&[0, 1]).map(|pair| rank.subgroups.push(pair)));
    job.run([0], |_| Panicker("allhands-work").install());
    job.run([1], |rank| {
        rank.subgroups[0].abort("on purpose");
        Ok(())
    });
    job.run([0], |_| {
        while std::fs::read_dir("records").map_or(0, Iterator::count) < 2 {
            sleep(Duration::from_millis(1));
        }
        Ok(())
    });
    job.run([0], |rank| rank.keep(|group| group.start_barrier()));
    job.run([1], |rank| rank.barrier());
}
