//! Groups that must form.

use std::sync::Barrier;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;
use crate::net::{Lane, Outcome, Route};
use crate::store::FileStore;

#[test]
fn ranks_start_in_any_order() {
    in_memory_and_by_address(|location| {
        for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
            let mut plans = plans(location, 3);
            for (plan, turn) in plans.iter_mut().zip(order) {
                plan.delay = Duration::from_millis(70) * turn;
            }
            forms(&plans);
        }
    });
}

#[test]
fn ranks_meet_at_localhost_and_in_a_directory() {
    let (reserved, directory) = (ReservedPort::new(), tempfile::tempdir().unwrap());
    forms_twice(&StoreLocation::Address { host: "localhost".into(), port: reserved.port() });
    forms_twice(&StoreLocation::Store(Arc::new(FileStore::open(&directory).unwrap())));
}

#[test]
fn ranks_that_have_met_accept_each_other() {
    for token in [None, Some("sesame")] {
        let mut plans = plans(&in_memory(), 2);
        plans.iter_mut().for_each(|plan| plan.token = token);
        let mut ranks: Vec<_> = run(&plans).into_iter().map(|joined| joined.unwrap().connector).collect();
        ranks[0].dial(Route { group: 0, lane: Lane::Watch, peer: 1 }, false, GENEROUS);
        let (mut outcomes, start) = (Vec::new(), Instant::now());
        while outcomes.len() < 2 {
            assert!(start.elapsed() < GENEROUS);
            ranks.iter_mut().for_each(|rank| rank.advance(Instant::now(), &mut outcomes));
            assert!(outcomes.iter().all(|outcome| matches!(outcome, Outcome::Connected(..))));
        }
    }
}

#[test]
fn a_group_of_one_goes_nowhere() {
    let joined = plans(&StoreLocation::Address { host: String::new(), port: 0 }, 1)[0].join().unwrap();
    assert!(joined.server.is_none() && joined.roster.members.len() == 1);
}

#[test]
fn a_job_that_cannot_leave_the_host_listens_on_loopback() {
    in_memory_and_by_address(|location| {
        let (plans, both_have_joined) = (plans(location, 2), Barrier::new(2));
        let check = |plan: &Plan| {
            let joined = join(JoinOptions { net: NetOptions::default(), ..plan.options(&|| false) });
            both_have_joined.wait();
            let addresses = joined.unwrap().roster.members[plan.rank].addresses.clone();
            assert!(!addresses.is_empty() && addresses.iter().all(|address| address.ip().is_loopback()));
        };
        thread::scope(|scope| plans.iter().for_each(|plan| drop(scope.spawn(|| check(plan)))));
    });
}

#[test]
fn requests_per_rank_grow_with_neither_the_group_nor_the_store() {
    let location = in_memory();
    for size in [2, 64, 2, 2, 2, 16] {
        let mut plans = plans(&location, size);
        let taps: Vec<_> = plans[1..].iter_mut().map(|plan| Tap::insert(plan, usize::MAX)).collect();
        forms(&plans);
        // Seven for the round itself, and two to see that the one before is over.
        assert!(taps.iter().all(|tap| (7..=9).contains(&tap.requests.load(Relaxed))), "size {size}");
    }
}

#[test]
fn remains_of_a_crash_at_any_stage_do_not_break_a_rerun() {
    let rerun_after = |leader_writes, follower_writes, late_rank: usize| {
        let location = in_memory();
        // The second crash interrupts the clearing up of the first.
        for _ in 0..2 {
            let mut crashing = plans(&location, 2);
            for (plan, writes) in crashing.iter_mut().zip([leader_writes, follower_writes]) {
                (plan.patience, plan.transport) = (Duration::from_millis(100), "tcp");
                Tap::insert(plan, writes);
            }
            run(&crashing);
        }
        let mut plans = plans(&location, 2 + leader_writes % 2);
        plans[late_rank].delay = Duration::from_millis(100);
        forms(&plans);
    };
    thread::scope(|scope| {
        for (leader_writes, follower_writes) in (0..=5).flat_map(|leader| (0..=3).map(move |other| (leader, other))) {
            for late_rank in [0, 1] {
                scope.spawn(move || rerun_after(leader_writes, follower_writes, late_rank));
            }
        }
    });
}

#[test]
fn files_emptied_by_a_crash_do_not_break_a_rerun() {
    let directory = tempfile::tempdir().unwrap();
    let location = StoreLocation::Store(Arc::new(FileStore::open(&directory).unwrap()));
    forms_twice(&location);
    for file in std::fs::read_dir(&directory).unwrap() {
        std::fs::write(file.unwrap().path(), b"").unwrap();
    }
    forms_twice(&location);
}

#[test]
fn ranks_with_another_token_displace_nobody() {
    let location = in_memory();
    let mut plans = plans(&location, 2);
    plans.iter_mut().for_each(|plan| plan.token = Some("sesame"));
    for (rank, token) in [(0, Some("barley")), (1, Some("oats")), (1, None)] {
        plans.push(Plan { token, patience: BRIEF, ..plans[rank].clone() });
    }
    plans[1].delay = BRIEF / 2;
    let taps = [0, 1].map(|rank| Tap::insert(&mut plans[rank], usize::MAX));

    let formed: Vec<_> = run(&plans).iter().map(Result::is_ok).collect();
    assert_eq!(formed, [true, true, false, false, false]);
    for tap in taps {
        assert!(!tap.written.lock().unwrap().windows(6).any(|bytes| bytes == b"sesame"));
    }
}

#[test]
fn a_large_group_forms_under_a_low_soft_limit() {
    alone(|| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(256), ..getrlimit(Resource::Nofile) }).unwrap();
        forms(&plans(&ReservedPort::new().location(), 256));
    });
}

#[test]
fn joining_again_at_once_works_and_leaks_nothing() {
    alone(|| {
        let count = || ["/proc/self/fd", "/proc/self/task"].map(|path| std::fs::read_dir(path).unwrap().count());
        let (reserved, all_have_joined) = (ReservedPort::new(), Barrier::new(3));
        let before = count();
        let rejoin = |plan: &Plan| {
            for _ in 0..1000 {
                let _joined = plan.join().unwrap();
                all_have_joined.wait();
            }
        };
        let plans = plans(&reserved.location(), 3);
        thread::scope(|scope| plans.iter().for_each(|plan| drop(scope.spawn(|| rejoin(plan)))));
        // The kernel lists a thread for a moment after it has been joined.
        let deadline = Instant::now() + Duration::from_secs(5);
        while count() != before && Instant::now() < deadline {
            thread::yield_now();
        }
        assert_eq!(count(), before);
    });
}
