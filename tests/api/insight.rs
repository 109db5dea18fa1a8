//! Counters, flight records and the timeline.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake};
use std::thread::{self, sleep};
use std::time::Duration;

use allhands::testing::{self, Harness};
use allhands::{Algorithm, Collective, ErrorKind, Group, Op, Transport};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{PAUSE, assert_fails, eventually, on_each_transport};

const RANKS: usize = 6;
/// In a tree it is a leaf, whose parent passes its delay on.
const SLOW: usize = 3;
const LATENESS: Duration = Duration::from_millis(400);

fn record(group: &Group) -> Value {
    serde_json::from_str(&group.flight_record().unwrap()).unwrap()
}

/// The JSON files in `directory` whose names start with `prefix`, in the order of their names.
fn files(directory: &Path, prefix: &str) -> Vec<Value> {
    let names = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.filter(|name| name.starts_with(prefix) && name.ends_with(".json")).collect();
    names.sort();
    names.iter().map(|name| serde_json::from_slice(&fs::read(directory.join(name)).unwrap()).unwrap()).collect()
}

#[derive(Debug)]
struct Slice {
    rank: usize,
    name: String,
    number: Option<u64>,
    /// In microseconds.
    begin: f64,
    end: f64,
}

/// The slices of the one timeline in `directory`, which must all have ended.
fn slices(directory: &Path) -> Vec<Slice> {
    let [Value::Array(events)] = &files(directory, "timeline")[..] else { panic!("there is not one timeline") };
    let (mut open, mut slices) = (BTreeMap::<_, Vec<&Value>>::new(), Vec::new());
    for event in events {
        let stack = open.entry(format!("{} {} {}", event["pid"], event["tid"], event["id2"])).or_default();
        match event["ph"].as_str().unwrap() {
            "B" | "b" => stack.push(event),
            "E" | "e" => {
                let first = stack.pop().unwrap();
                let (rank, name) = (first["pid"].as_u64().unwrap() as usize, first["name"].as_str().unwrap().into());
                let [begin, end] = [first, event].map(|event| event["ts"].as_f64().unwrap());
                assert!(begin < end);
                slices.push(Slice { rank, name, number: first["args"]["number"].as_u64(), begin, end });
            }
            _ => {}
        }
    }
    assert!(open.values().all(Vec::is_empty), "{open:?}");
    slices
}

#[test]
fn calls_and_bytes_are_counted_by_kind() {
    on_each_transport(2, |group| {
        group.all_reduce(&mut [0f32; 100], Op::Sum).unwrap();
        group.start_all_reduce(vec![0u8; 7], Op::Max).unwrap().wait().unwrap();
        group.all_gather(&[0u64], &mut [0u64; 2]).unwrap();
        assert_fails(group.broadcast(&mut [0u8], 9), ErrorKind::InvalidArgument, &[]);
        let peer = 1 - group.rank();
        group.send_recv(&vec![0u8; 5 + peer], peer, &mut [0u8; 64], peer, 0).unwrap();

        let stats = group.stats();
        let kinds = [Collective::AllReduce, Collective::AllGather, Collective::Broadcast];
        let counts = kinds.map(|kind| stats.collective(kind)).into_iter().chain([stats.sends, stats.receives]);
        let counts: Vec<_> = counts.map(|totals| (totals.calls, totals.bytes as usize, totals.time)).collect();
        assert_eq!(counts, [(2, 407, None), (1, 16, None), (0, 0, None), (1, 5 + peer, None), (1, 6 - peer, None)]);
        assert_eq!(group.subgroup(&[0, 1]).unwrap().stats().collective(Collective::AllReduce).calls, 0);
    });
}

#[test]
fn timing_covers_the_whole_call() {
    Harness::new(1).configure(|builder| builder.timing(true)).run(|group| {
        group.all_reduce_into(&vec![0u8; 1 << 20], &mut vec![0u8; 1 << 20], Op::Sum).unwrap();
        let totals = group.stats().collective(Collective::AllReduce);
        assert!(totals.time > Some(Duration::ZERO) && totals.waited.is_zero(), "{totals:?}");
        assert!(record(&group)["collectives"][1]["seconds"].as_f64() > Some(0.0));
    });
}

#[test]
fn all_three_point_at_a_slow_rank_and_not_at_those_that_pass_its_delay_on() {
    let algorithms = [Algorithm::Ring, Algorithm::Tree, Algorithm::RecursiveDoubling, Algorithm::Direct];
    thread::scope(|scope| {
        for algorithm in algorithms {
            for transport in [Transport::Auto, Transport::Tcp] {
                scope.spawn(move || find_the_slow_rank(algorithm, transport));
            }
        }
    });
}

fn find_the_slow_rank(algorithm: Algorithm, transport: Transport) {
    let directory = TempDir::new().unwrap();
    let path = directory.path().to_owned();
    let harness = Harness::new(RANKS);
    let harness = harness.configure(move |builder| builder.algorithm(algorithm).transport(transport).timeline(&path));
    let results = harness.run(move |world| {
        // This makes the links, and the subgroup's counters know nothing of that.
        let group = world.named_subgroup(&Vec::from_iter(0..RANKS), "late").unwrap();
        for call in 0..6 {
            if group.rank() == SLOW {
                sleep(LATENESS);
            }
            match call % 2 {
                0 => group.all_reduce(&mut [0f32; 600], Op::Sum).unwrap(),
                _ => _ = group.start_all_reduce(vec![0f32; 600], Op::Sum).unwrap().wait().unwrap(),
            }
        }
        assert_eq!(group.last_algorithm(), Some(algorithm));
        (record(&group), group.delays().unwrap())
    });
    let case = format!("{algorithm} over {transport}");
    let total = 6.0 * LATENESS.as_secs_f64();
    let stands_out = |what, seconds: Vec<f64>| {
        let is_right = |rank| if rank == SLOW { seconds[rank] > total / 2.0 } else { seconds[rank] < total / 3.0 };
        assert!((0..RANKS).all(is_right), "{case}, by the {what}: {seconds:?}");
    };

    assert!(results.iter().all(|(_, delays)| *delays == results[0].1));
    stands_out("counters", results[0].1.iter().map(Duration::as_secs_f64).collect());

    let waited = results.iter().map(|(record, _)| {
        let calls = &record["collectives"].as_array().unwrap()[1..];
        calls.iter().map(|call| call["waited_seconds"].as_f64().unwrap()).sum::<f64>()
    });
    let longest = waited.clone().fold(0.0, f64::max);
    stands_out("flight records", waited.map(|own| longest - own).collect());

    let slices = slices(directory.path());
    let mut lateness = vec![0.0; RANKS];
    for number in 1..=6 {
        let calls: Vec<_> = slices.iter().filter(|slice| slice.number == Some(number)).collect();
        assert_eq!(calls.len(), RANKS);
        let first = calls.iter().map(|call| call.begin).fold(f64::MAX, f64::min);
        calls.iter().for_each(|call| lateness[call.rank] += (call.begin - first) / 1e6);
    }
    stands_out("timeline", lateness);
    assert!(slices.iter().any(|slice| slice.name == "waiting for rank 3" && slice.end - slice.begin > 100e3), "{case}");
}

#[test]
fn a_slow_stage_of_a_pipeline_of_messages_stands_out() {
    on_each_transport(4, |group| {
        let rank = group.rank();
        testing::barrier();
        if rank > 0 {
            group.receive(&mut [0u8], None, 0).unwrap();
        }
        if rank == 1 {
            sleep(5 * LATENESS);
        }
        if rank < 3 {
            group.send(&[0u8], rank + 1, 0).unwrap();
        }
        let delays = group.delays().unwrap();
        assert!(delays[1] > 2 * LATENESS && [0, 2, 3].iter().all(|&rank| delays[rank] < delays[1] / 2), "{delays:?}");
    });
}

/// Slow wakers make sure that other messages are still coming in when the wait begins.
#[test]
fn a_wait_for_a_message_is_counted_although_others_were_moving() {
    const OTHERS: usize = 100;
    struct Slow;
    impl Wake for Slow {
        fn wake(self: Arc<Self>) {
            sleep(Duration::from_millis(1));
        }
    }
    testing::run(2, |group| {
        if group.rank() == 1 {
            testing::barrier();
            (0..OTHERS).for_each(|_| group.send(&[0u8], 0, 1).unwrap());
            testing::barrier();
            return group.send(&[0u8], 0, 0).unwrap();
        }
        let late = group.start_receive([0u8], 1, 0).unwrap();
        let mut others = Vec::from_iter((0..OTHERS).map(|_| group.start_receive([0u8], 1, 1).unwrap()));
        let slow = Arc::new(Slow).into();
        others.iter_mut().for_each(|receive| _ = pin!(receive).poll(&mut Context::from_waker(&slow)));
        testing::barrier();
        eventually(|| others[OTHERS / 4].is_done());
        assert!(!late.wait_for(Duration::ZERO));
        testing::barrier();
        eventually(|| late.is_done());
        assert!(group.stats().waited_for[1] > Duration::ZERO);
    });
}

#[test]
fn another_thread_sees_whom_a_stuck_call_waits_for() {
    on_each_transport(2, |group| {
        let peer = 1 - group.rank();
        let calls: [&(dyn Fn() + Sync); 2] =
            [&|| group.barrier().unwrap(), &|| _ = group.send_recv(&[0u8; 0], peer, &mut [0u8; 0], peer, 7).unwrap()];
        for (call, list) in calls.into_iter().zip(["collectives", "messages"]) {
            if group.rank() == 1 {
                testing::barrier();
                call();
                continue;
            }
            thread::scope(|scope| {
                let before = group.stats().waited_for[1];
                scope.spawn(call);
                eventually(|| group.stats().waited_for[1] > before + PAUSE);
                assert!(group.stats().to_string().contains("waiting for rank 1"));
                let record = record(&group);
                assert_eq!((&record["waiting_for"], &record["error"]), (&json!([1]), &Value::Null));
                assert_eq!(record[list].as_array().unwrap().last().unwrap()["state"], "running");
                testing::barrier();
            });
            assert!(group.stats().waiting_for.is_empty());
        }
    });
}

#[test]
fn every_rank_writes_its_record_on_failure_even_the_one_that_makes_no_call() {
    let directory = TempDir::new().unwrap();
    let (path, name) = (directory.path().join("made/here"), "../\"quoted\"\n");
    let configured = path.clone();
    Harness::new(2).configure(move |builder| builder.flight_recorder(&configured).name(name)).run(move |group| {
        (0..300).for_each(|_| group.barrier().unwrap());
        assert_eq!(fs::read_dir(&path).unwrap().count(), 0);
        testing::barrier();
        if group.rank() == 1 {
            return eventually(|| files(&path, "flight").len() == 2);
        }
        let error =
            assert_fails(group.with_timeout(LATENESS).all_reduce(&mut [0i32; 3], Op::Max), ErrorKind::Timeout, &[]);
        let written = files(&path, "flight").swap_remove(0);
        assert_eq!((&written["version"], &written["rank"]), (&json!(1), &json!(0)));
        assert_eq!((&written["group"]["name"], &written["waiting_for"]), (&json!(name), &json!([1])));
        let calls = written["collectives"].as_array().unwrap();
        let [.., before, last] = &calls[..] else { panic!("{calls:?}") };
        assert_eq!((calls.len(), &before["state"], &last["state"]), (255, &json!("done"), &json!("failed")));
        assert_eq!((&last["number"], &last["call"]), (&json!(301), &json!("all_reduce(max, 3 x i32)")));
        assert_eq!(record(&group)["error"]["ranks"], json!(error.ranks()));
    });
    let records = files(&directory.path().join("made/here"), "flight");
    assert!(
        records.iter().all(|record| record["error"]["kind"] == "Timeout" && record["error"]["ranks"] == json!([1]))
    );
    assert_eq!(records[1]["collectives"].as_array().unwrap().last().unwrap()["number"], 300);
}

#[test]
fn a_failed_message_is_in_the_record() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().to_owned();
    Harness::new(2).configure(move |builder| builder.flight_recorder(&path)).run(|group| match group.rank() {
        0 => _ = assert_fails(group.receive(&mut [0u16; 2], 1, 7), ErrorKind::Left, &[]),
        _ => group.close().unwrap(),
    });
    let [record] = &files(directory.path(), "")[..] else { panic!("only rank 0 has failed") };
    let fields = ["call", "peer", "tag", "bytes", "state"].map(|field| record["messages"][0][field].clone());
    assert_eq!(json!(fields), json!(["receive", 1, 7, 4, "failed"]));
}

#[test]
fn the_timeline_has_subgroups_and_messages_and_outlasts_the_first_group() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().to_owned();
    Harness::on_hosts(&[0, 1, 2]).configure(move |builder| builder.timeline(&path)).run(|world| {
        let reversed = world.named_subgroup(&[2, 1, 0], "\"]}\n").unwrap();
        world.close().unwrap();
        (0..3000).for_each(|_| reversed.barrier().unwrap());
        if reversed.rank() == 0 {
            sleep(LATENESS);
        }
        reversed.broadcast(&mut [0u8], 0).unwrap();
        let rank = reversed.rank();
        reversed.send_recv(&[0u8], (rank + 1) % 3, &mut [0u8], None, 5).unwrap();
    });
    let slices = slices(directory.path());
    let named = |name| slices.iter().filter(move |slice| slice.name == name);
    assert_eq!((named("barrier").count(), named("receive from any rank with tag 5").count()), (3 * 3002, 3));
    assert!(
        named("waiting for rank 2").any(|wait| wait.end - wait.begin > 100e3),
        "ranks are numbered as in the world"
    );
}

#[test]
fn rank_0_is_no_survivor_while_it_waits_for_the_last_events() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().to_owned();
    Harness::new(3).configure(move |builder| builder.timeline(&path)).run(|world| {
        if world.rank() == 0 {
            return world.close().unwrap();
        }
        assert_fails(world.barrier(), ErrorKind::Left, &[]);
        assert_eq!(world.survivors(), [1, 2]);
        world.subgroup(&[1, 2]).unwrap().barrier().unwrap();
    });
}

#[test]
fn the_timeline_marks_a_failure_that_keeps_a_call_from_beginning() {
    let directory = TempDir::new().unwrap();
    let group = Group::builder(0, 1).timeline(directory.path()).connect().unwrap();
    group.abort("on purpose");
    let error = assert_fails(group.barrier(), ErrorKind::Aborted, &[]);
    drop(group);
    let events = files(directory.path(), "timeline").swap_remove(0);
    let errors: Vec<_> =
        events.as_array().unwrap().iter().filter_map(|event| event["args"]["error"].as_str()).collect();
    assert_eq!(errors, [error.to_string()]);
}

#[test]
fn a_directory_that_takes_no_files_and_a_timeline_on_some_ranks_fail_the_start() {
    let (file, builder) = (tempfile::NamedTempFile::new().unwrap(), || Group::builder(0, 1));
    for path in [file.path(), Path::new("/proc")] {
        assert_fails(builder().flight_recorder(path).connect(), ErrorKind::Settings, &["flight_recorder"]);
        assert_fails(builder().timeline(path).connect(), ErrorKind::Settings, &["timeline"]);
    }

    let (directory, store) = (TempDir::new().unwrap(), Arc::new(allhands::store::MemoryStore::new()));
    let other = Group::builder(1, 2).store(store.clone()).timeline("").start_connect().unwrap();
    let first = Group::builder(0, 2).store(store).timeline(directory.path()).connect();
    for outcome in [first, other.wait()] {
        assert_fails(outcome, ErrorKind::Settings, &["ALLHANDS_TIMELINE"]);
    }
}
