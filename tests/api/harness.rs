//! The test harness itself.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use allhands::testing::{self, Harness};
use allhands::{Group, Transport};

use crate::support::*;

fn failure_of(harness: Harness, body: fn(Group)) -> String {
    *catch_unwind(AssertUnwindSafe(|| harness.run(body))).unwrap_err().downcast().unwrap()
}

#[test]
fn results_come_in_rank_order() {
    assert_eq!(testing::run(3, |group| (group.rank(), group.size())), [(0, 3), (1, 3), (2, 3)]);
}

#[test]
fn the_first_panic_is_passed_on_with_its_rank() {
    let failure = failure_of(Harness::new(4), |world| {
        let group = world.split(0, 0).unwrap();
        match world.rank() {
            0 => world.barrier().unwrap(),
            1 => group.barrier().unwrap(),
            2 => panic!("the real cause"),
            _ => testing::barrier(),
        }
    });
    assert_eq!(failure, "rank 2 panicked: the real cause");
}

#[test]
fn a_hang_names_the_ranks_that_are_still_running() {
    let failure = failure_of(Harness::new(3).deadline(Duration::from_secs(3)), |group| {
        if group.rank() != 1 {
            group.receive(&mut [0u8], 1, 0).unwrap();
        }
    });
    assert_eq!(failure, "the job hung: after 3s, ranks 0, 2 had not ended");
}

#[test]
fn a_job_that_cannot_form_says_why() {
    let harness = Harness::new(2).configure(|builder| builder.cache_entries(0));
    assert!(failure_of(harness, drop).contains("could not connect: cache_entries"));
}

#[test]
fn its_barrier_waits_for_every_rank_that_is_still_running() {
    static ARRIVALS: AtomicUsize = AtomicUsize::new(0);
    testing::run(4, |group| {
        for round in (1..=20).filter(|_| group.rank() != 3) {
            ARRIVALS.fetch_add(1, SeqCst);
            testing::barrier();
            assert_eq!(ARRIVALS.load(SeqCst), 3 * round);
            testing::barrier();
        }
    });
}

#[test]
fn no_rank_leaves_before_all_have_ended() {
    Harness::new(2).configure(|builder| builder.transport(Transport::Tcp)).run(|group| {
        if group.rank() == 0 {
            thread::sleep(5 * PAUSE);
            group.send(&[0u8], 1, 0).unwrap();
        }
    });
}

#[test]
fn a_group_barrier_waits_for_every_rank() {
    static ARRIVALS: AtomicUsize = AtomicUsize::new(0);
    on_each_transport(5, |group| {
        for late in 0..5 {
            thread::sleep(if group.rank() == late { PAUSE / 4 } else { Duration::ZERO });
            let before = ARRIVALS.fetch_add(1, SeqCst);
            group.barrier().unwrap();
            assert!(ARRIVALS.load(SeqCst) >= (before / 5 + 1) * 5);
        }
    });
}
