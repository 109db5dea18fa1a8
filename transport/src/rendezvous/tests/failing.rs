//! Groups that must not form, and what their ranks are told.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;

use rustix::process::{Resource, Rlimit, setrlimit};

use super::*;
use crate::net::Credentials;
use crate::rendezvous::record_store::{Key, RecordStore};
use crate::rendezvous::records::{Opening, Table, Verdict};
use crate::roster::Member;
use crate::store::TcpStore;

fn assert_says(error: &JoinError, parts: &[&str]) {
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
}

#[test]
fn all_learn_who_is_missing_whoever_runs_out_of_time_first() {
    in_memory_and_by_address(|location| {
        for impatient in [0, 2] {
            let mut plans = plans(location, 5);
            plans[impatient].patience = 2 * BRIEF;
            plans.retain(|plan| plan.rank % 2 == 0);
            let JoinError::Missing { ranks, waited, hint } = fails(&plans) else { panic!("nobody is missing") };
            assert_eq!((ranks, waited), (vec![1, 3], 2 * BRIEF));
            assert_eq!(hint.is_some(), matches!(location, StoreLocation::Address { .. }), "{hint:?}");
        }
        forms_twice(location);
    });
}

#[test]
fn a_missing_rank_0_is_named() {
    in_memory_and_by_address(|location| {
        let error = fails(&[Plan { patience: BRIEF, ..plans(location, 2).remove(1) }]);
        assert!(error.is_timeout() && error.ranks() == [0], "{error}");
        if let StoreLocation::Address { port, .. } = location {
            assert_says(&error, &[&format!("127.0.0.1:{port}"), "Connection refused", "MASTER_ADDR"]);
        }
    });
}

#[test]
fn a_rank_0_that_died_in_its_round_is_named() {
    let mut plans = plans(&in_memory(), 3);
    plans.iter_mut().for_each(|plan| plan.patience = BRIEF);
    Tap::insert(&mut plans[0], 3);
    assert_eq!(run(&plans)[1].as_ref().err().unwrap().ranks(), [0]);
}

#[test]
fn a_rank_claimed_twice_is_named_with_both_processes() {
    let process = Member::of_this_process(Vec::new(), None);
    let process = format!("{}, pid {}", process.host_name, process.pid);
    in_memory_and_by_address(|location| {
        for rank in [0, 1] {
            let mut plans = plans(location, 3);
            plans[2].rank = rank;
            assert_eq!(fails(&plans), JoinError::Duplicate { rank, processes: [process.clone(), process.clone()] });
        }
    });
}

#[test]
fn a_second_rank_0_in_a_store_of_its_own_is_found() {
    let (real, stray) = (ReservedPort::new(), in_memory());
    let plans = plans(&real.location(), 2);
    thread::scope(|scope| {
        let leader = scope.spawn(|| plans[0].join());
        let interest = Arc::new(());
        let attempt = Attempt::new(&plans[0].options(&|| false), Arc::downgrade(&interest)).unwrap();
        let StoreLocation::Store(stray) = &stray else { unreachable!() };
        let member = Member::of_this_process(Vec::new(), None);
        let credentials = Credentials::new(b"", None).unwrap();
        let mut probe = || session::find_rival(&attempt, &credentials, "127.0.0.1", real.port());
        let own = leader::lead(&attempt, &RecordStore::new(&**stray, "test", None), member, &mut probe).err();
        for error in [own, leader.join().unwrap().err()] {
            assert!(matches!(error, Some(JoinError::Duplicate { rank: 0, .. })), "{error:?}");
        }
    });
}

#[test]
fn a_latecomer_to_a_full_group_is_told_who_has_its_rank() {
    let plans = plans(&in_memory(), 2);
    forms(&plans);
    let error = fails(&[Plan { patience: BRIEF, ..plans[1].clone() }]);
    assert_says(&error, &["a group of 2 had already formed", &format!("pid {}) as rank 1", std::process::id())]);
}

#[test]
fn differing_world_sizes_show_both_sides() {
    in_memory_and_by_address(|location| {
        let mut plans = plans(location, 3);
        plans[0].size = 2;
        plans[2].delay = BRIEF / 2;
        let error = fails(&plans);
        // On a busy machine, rank 2 may be the first to object all the same.
        let [0, objector @ (1 | 2)] = error.ranks()[..] else { panic!("{error}") };
        assert_says(&error, &["the world size differs", &format!("has 2, rank {objector}"), "has 3"]);
    });
}

#[test]
fn differing_settings_show_both_sides_as_plain_text() {
    in_memory_and_by_address(|location| {
        let mut plans = plans(location, 3);
        plans[2].transport = "tcp\x1b[2J";
        assert_says(&fails(&plans), &["the transport differs", "has auto, rank 2", r"has tcp\u{1b}[2J"]);
        forms_twice(location);
    });
}

#[test]
fn differing_versions_show_both_sides() {
    let plans = plans(&in_memory(), 2);
    let interest = Arc::new(());
    let mut attempt = Attempt::new(&plans[1].options(&|| false), Arc::downgrade(&interest)).unwrap();
    attempt.terms.version = "99.0.0".into();
    thread::scope(|scope| {
        let leader = scope.spawn(|| plans[0].join());
        for outcome in [session::run(&attempt, &plans[1].location), leader.join().unwrap()] {
            assert_says(&outcome.err().unwrap(), &["version differs", env!("CARGO_PKG_VERSION"), "99.0.0"]);
        }
    });
}

#[test]
fn rank_0_says_that_its_store_refused_another_protocol_version() {
    let reserved = ReservedPort::new();
    let plans = plans(&reserved.location(), 3);
    thread::scope(|scope| {
        let leader = scope.spawn(|| plans[0].join());
        let credentials = Credentials::new(b"", None).unwrap();
        while TcpStore::connect("127.0.0.1", reserved.port(), &credentials, GENEROUS).is_err() {
            assert!(!leader.is_finished(), "rank 0 has served no store");
            thread::sleep(POLL_INTERVAL);
        }
        let mut older = TcpStream::connect(("127.0.0.1", reserved.port())).unwrap();
        older.write_all(b"allhands\x01\x00").unwrap();
        older.read_exact(&mut [0; 10]).unwrap();

        // Rank 1 gives up, which ends rank 0's wait.
        assert!(fails(&[Plan { patience: BRIEF, ..plans[1].clone() }]).is_timeout());
        assert_says(&leader.join().unwrap().err().unwrap(), &["not joined", "protocol version 1,", "one version"]);
    });
}

#[test]
fn a_wrong_token_is_explained_on_both_sides_of_a_store() {
    for (token, complaint) in [(Some("barley"), "a different token"), (None, "no token")] {
        let mut plans = plans(&in_memory(), 2);
        plans.iter_mut().for_each(|plan| plan.patience = 2 * BRIEF);
        (plans[0].token, plans[1].token) = (Some("sesame"), token);
        let errors: Vec<_> = run(&plans).into_iter().map(|outcome| outcome.err().unwrap()).collect();
        assert_says(&errors[0], &["rank 1 has not joined", complaint, "ALLHANDS_TOKEN"]);
        assert_says(&errors[1], &["rank 0 has not joined", "ALLHANDS_TOKEN"]);
    }
}

#[test]
fn a_wrong_token_is_refused_at_an_address_and_the_real_rank_gets_in() {
    let reserved = ReservedPort::new();
    let mut plans = plans(&reserved.location(), 2);
    plans.iter_mut().for_each(|plan| plan.token = Some("sesame"));
    thread::scope(|scope| {
        let leader = scope.spawn(|| plans[0].join());
        for token in [Some("barley"), None] {
            let error = fails(&[Plan { token, ..plans[1].clone() }]);
            assert!(matches!(error, JoinError::Refused { .. }), "{error}");
            assert_says(&error, &["ALLHANDS_TOKEN"]);
        }
        assert_eq!(plans[1].join().unwrap().roster, leader.join().unwrap().unwrap().roster);
    });
}

#[test]
fn a_record_counts_only_with_its_token_and_under_its_key() {
    let store = MemoryStore::new();
    let (records, forger) =
        (RecordStore::new(&store, "test", Some(b"sesame")), RecordStore::new(&store, "test", Some(b"barley")));
    let plant = |from: String, to: String| store.set(&to, &store.get(&from, BRIEF).unwrap().unwrap()).unwrap();
    records.set(Key::Opening(0), &7u64).unwrap();
    forger.set(Key::Opening(1), &7u64).unwrap();
    plant(forger.name(Key::Opening(1)), records.name(Key::Opening(1)));
    plant(records.name(Key::Opening(0)), records.name(Key::Opening(2)));
    let read = [0, 1, 2].map(|round| records.peek::<u64>(Key::Opening(round)).unwrap().record());
    assert_eq!(read, [Some(7), None, None]);
}

#[test]
fn the_table_holds_a_secret_only_when_there_is_no_token() {
    for token in [None, Some("sesame")] {
        let store = Arc::new(MemoryStore::new());
        let mut plans = plans(&StoreLocation::Store(store.clone()), 2);
        plans.iter_mut().for_each(|plan| plan.token = token);
        forms(&plans);
        let records = RecordStore::new(&*store, "test", token.map(str::as_bytes));
        let opening: Opening = records.peek(Key::Opening(0)).unwrap().record().unwrap();
        let verdict = records.peek(Key::Verdict(&opening.leader)).unwrap().record();
        assert!(matches!(verdict, Some(Verdict::Formed(Table { secret, .. })) if secret.is_some() == token.is_none()));
    }
}

#[test]
fn cancelling_tells_the_others_and_a_retry_works() {
    in_memory_and_by_address(|location| {
        for (quitter, other) in [(0, 1), (1, 0)] {
            let plans = plans(location, 3);
            let (start, participant) = (Instant::now(), thread::current().id());
            let cancelled = || {
                assert_eq!(thread::current().id(), participant);
                start.elapsed() > 2 * BRIEF
            };
            thread::scope(|scope| {
                let other = scope.spawn(|| fails(&plans[other..=other]));
                assert_eq!(join(plans[quitter].options(&cancelled)).err(), Some(JoinError::Cancelled));
                let error = other.join().unwrap();
                assert!(matches!(error, JoinError::Abandoned { rank, .. } if rank == quitter), "{error}");
            });
            forms(&plans);
        }
    });
}

#[test]
fn a_store_that_hangs_outlasts_neither_cancellation_nor_the_deadline() {
    struct Frozen(AtomicBool);
    impl Store for Frozen {
        fn set(&self, key: &str, _: &[u8]) -> io::Result<()> {
            self.get(key, GENEROUS).map(drop)
        }
        fn set_if_absent(&self, key: &str, _: &[u8]) -> io::Result<Vec<u8>> {
            self.get(key, GENEROUS).map(Option::unwrap_or_default)
        }
        fn get(&self, _: &str, _: Duration) -> io::Result<Option<Vec<u8>>> {
            while self.0.load(Relaxed) {
                thread::sleep(POLL_INTERVAL);
            }
            Err(io::ErrorKind::Other.into())
        }
    }
    let store = Arc::new(Frozen(true.into()));
    let plan = Plan { patience: BRIEF, ..plans(&StoreLocation::Store(store.clone()), 2).remove(1) };
    let polls = AtomicUsize::new(0);
    assert_eq!(join(plan.options(&|| polls.fetch_add(1, Relaxed) == 2)).err(), Some(JoinError::Cancelled));
    assert!(matches!(plan.join(), Err(JoinError::Io { kind: io::ErrorKind::TimedOut, .. })));
    store.0.store(false, Relaxed);
}

#[test]
fn a_port_that_another_program_holds_is_named() {
    let squatter = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = squatter.local_addr().unwrap().port();
    let error = fails(&plans(&StoreLocation::Address { host: "127.0.0.1".into(), port }, 2)[..1]);
    assert!(matches!(error, JoinError::Setting(_)));
    assert_says(&error, &[&port.to_string(), "in use", "MASTER_PORT"]);
}

#[test]
fn impossible_settings_are_refused() {
    let good = plans(&in_memory(), 2).remove(1);
    let at = |host: &str, port| StoreLocation::Address { host: host.into(), port };
    for (plan, complaint) in [
        (Plan { size: 0, ..good.clone() }, "not 0"),
        (Plan { size: MAX_RANKS + 1, ..good.clone() }, "not 65537"),
        (Plan { rank: 2, ..good.clone() }, "rank 2 is outside"),
        (Plan { location: at("::1", 0), ..good.clone() }, "[::1]:0"),
        (Plan { location: at("a\nb", 1), ..good.clone() }, r"a\nb:1"),
    ] {
        let error = fails(&[plan]);
        assert!(matches!(error, JoinError::Setting(_)));
        assert_says(&error, &[complaint]);
    }
}

#[test]
fn too_low_a_descriptor_limit_gives_the_number_needed() {
    alone(|| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(100), maximum: Some(100) }).unwrap();
        let error = fails(&plans(&ReservedPort::new().location(), 500)[..1]);
        assert_says(&error, &["needs at least 5", "the limit is 100", "ulimit -n"]);
    });
}
