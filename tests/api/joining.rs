//! The builder: connecting in the background, interruption, stores and tuning.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use allhands::store::{Credentials, FileStore, MemoryStore, PrefixStore, Store, TcpStore, TcpStoreServer};
use allhands::testing::{self, Harness};
use allhands::{Builder, ErrorKind, Group, Op};

use crate::support::*;

fn pair(store: Arc<dyn Store>) -> [Builder; 2] {
    [0, 1].map(|rank| Group::builder(rank, 2).store(store.clone()).connect_timeout(GENEROUS))
}

/// Forms a group from one thread, which only works if nothing blocks, and reduces in it.
fn form_and_reduce(builders: [Builder; 2]) {
    let connecting = builders.map(|builder| builder.start_connect().unwrap());
    eventually(|| connecting.iter().all(|connecting| connecting.is_done()));
    let groups = connecting.map(|connecting| connecting.wait().unwrap());
    let works = groups.each_ref().map(|group| group.start_all_reduce([group.rank() as u8 + 1], Op::Sum).unwrap());
    assert_eq!(works.map(|work| work.wait().unwrap()), [[3]; 2]);
}

#[test]
fn one_thread_can_connect_every_rank_through_any_store() {
    let (directory, credentials) = (tempfile::tempdir().unwrap(), Credentials::new(b"secret", None).unwrap());
    let server = TcpStoreServer::bind("127.0.0.1", 0, &credentials).unwrap();
    let client = TcpStore::connect("127.0.0.1", server.local_address().port(), &credentials, GENEROUS).unwrap();
    let memory = Arc::new(MemoryStore::new());
    form_and_reduce(pair(Arc::new(client)));
    form_and_reduce(pair(Arc::new(FileStore::open(directory.path()).unwrap())));
    form_and_reduce(pair(Arc::new(PrefixStore::new("job", memory.clone()))));
    form_and_reduce(pair(memory));
}

#[test]
fn connecting_can_be_aborted_or_dropped_and_then_tried_again() {
    let builders = pair(Arc::new(MemoryStore::new()));
    for builder in &builders {
        let connecting = builder.clone().start_connect().unwrap();
        thread::sleep(PAUSE);
        assert!(!connecting.is_done());
        connecting.abort();
        assert_fails(connecting.wait(), ErrorKind::Aborted, &[]);
        drop(builder.clone().start_connect().unwrap());
    }
    form_and_reduce(builders);
}

#[test]
fn an_abort_after_the_group_has_formed_means_nothing() {
    let connecting = pair(Arc::new(MemoryStore::new())).map(|builder| builder.start_connect().unwrap());
    eventually(|| connecting.iter().all(|connecting| connecting.is_done()));
    connecting[0].abort();
    let [first, second] = connecting.map(|connecting| connecting.wait().unwrap());
    let waiting = thread::spawn(move || first.barrier());
    thread::sleep(Duration::from_millis(300));
    assert_eq!((second.barrier(), waiting.join().unwrap()), (Ok(()), Ok(())));
}

#[test]
fn bad_settings_are_refused_at_once() {
    let alone = || Group::builder(0, 1);
    assert_fails(Group::builder(2, 2).connect(), ErrorKind::InvalidArgument, &["rank 2", "2 ranks"]);
    assert_fails(Group::builder(0, 0).connect(), ErrorKind::InvalidArgument, &["not 0"]);
    for size in [65_537, usize::MAX] {
        assert_fails(Group::builder(0, size).connect(), ErrorKind::InvalidArgument, &["1 to 65536 ranks"]);
    }
    assert_fails(Group::builder(0, 2).connect(), ErrorKind::Settings, &["address or a store"]);
    assert_fails(alone().address("localhost:http").connect(), ErrorKind::Settings, &["localhost:http"]);
    assert_fails(alone().pinned_memory(5).connect(), ErrorKind::Settings, &["pinned_memory", "not 5"]);
    assert_fails(alone().timeout(Duration::ZERO).connect(), ErrorKind::Settings, &["timeout"]);
    assert_fails(alone().interface("nonesuch0").connect(), ErrorKind::Settings, &["nonesuch0", "lo"]);
    assert!(!format!("{:?}", alone().token("hunter2")).contains("hunter2"));
}

#[test]
fn timeouts_may_be_endless() {
    let harness = Harness::new(2).configure(|builder| builder.timeout(Duration::MAX).connect_timeout(Duration::MAX));
    harness.run(|group| {
        let (peer, dawdle) = (1 - group.rank(), || thread::sleep(PAUSE * group.rank() as u32));
        dawdle();
        assert_usable(&group.split(0, 0).unwrap());
        dawdle();
        assert_eq!(group.send_recv(&[0u8], peer, &mut [0u8], peer, 0).unwrap().from, peer);
    });
}

#[test]
fn the_interrupt_hook_ends_every_kind_of_wait() {
    thread_local!(static IS_INTERRUPTED: Cell<bool> = const { Cell::new(false) });
    let waits: [fn(&Group) -> allhands::Result<()>; 4] = [
        Group::barrier,
        |group| Ok(group.start_barrier()?.wait()?),
        |group| group.receive(&mut [0u8], 1, 0).map(drop),
        |group| group.subgroup(&[0, 1]).map(drop),
    ];
    for wait in waits {
        Harness::new(2).configure(|builder| builder.interrupt(|| IS_INTERRUPTED.get())).run(move |group| {
            if group.rank() == 0 {
                IS_INTERRUPTED.set(true);
                assert_eq!(assert_fails(wait(&group), ErrorKind::Aborted, &["interrupted"]).ranks(), [0]);
            }
            testing::barrier();
        });
    }
    let [first, _] = pair(Arc::new(MemoryStore::new()));
    assert_fails(first.interrupt(|| IS_INTERRUPTED.replace(true)).connect(), ErrorKind::Aborted, &[]);
}

#[test]
fn a_tuning_file_steers_the_choice_of_algorithm() {
    let directory = tempfile::tempdir().unwrap();
    let file = |name: &str, network: &str| {
        let path = directory.path().join(name);
        fs::write(&path, format!(r#"{{"version": 1, "costs": {{"network": {{{network}}}}}}}"#)).unwrap();
        path
    };
    let (far, narrow) = (file("far", r#""latency_seconds": 1"#), file("narrow", r#""bytes_per_second": 1000"#));
    let choices = [far.clone(), narrow.clone()].map(|path| {
        Harness::on_hosts(&[0, 1, 2, 3]).configure(move |builder| builder.tuning(&path)).run(|group| {
            group.broadcast(&mut [0u8; 500_000], 0).unwrap();
            group.last_algorithm()
        })
    });
    assert_ne!(choices[0], choices[1]);

    let [first, second] = pair(Arc::new(MemoryStore::new()));
    for connecting in [first.tuning(far), second.tuning(narrow)].map(|builder| builder.start_connect().unwrap()) {
        assert_fails(connecting.wait(), ErrorKind::Settings, &["ALLHANDS_TUNING differs"]);
    }
    let result = Group::builder(0, 1).tuning(file("typo", r#""latency": 1"#)).connect();
    assert_fails(result, ErrorKind::Settings, &["typo", "network.latency"]);
}

#[test]
fn the_build_describes_itself() {
    let capabilities = allhands::capabilities();
    assert_eq!(allhands::version(), env!("CARGO_PKG_VERSION"));
    assert_eq!((capabilities.tls, capabilities.redis), (cfg!(feature = "tls"), cfg!(feature = "redis")));
    assert_eq!(capabilities.shared_memory, cfg!(all(target_os = "linux", not(allhands_portable))));
}
