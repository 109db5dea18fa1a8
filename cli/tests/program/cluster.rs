//! `allhands doctor` and `allhands tune`, on this host and on pretend clusters.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Outcome, PROGRAM, allhands, json, outside_jobs, skip};

/// Runs the program on each node after the shell commands `setup`, if pretend clusters can be made here.
fn netlab(layout: &str, setup: &str, args: &str) -> Option<Command> {
    const NETLAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../bench/netlab");
    if !["ip", "tc"].into_iter().all(skip::is_installed) {
        return None;
    }
    if !outside_jobs(NETLAB).args(["1", "1gbit", "true"]).output().is_ok_and(|output| output.status.success()) {
        skip::because("a pretend cluster needs root");
        return None;
    }
    let mut command = outside_jobs(NETLAB);
    command.args(layout.split(' ')).args(["sh", "-ec", &format!("{setup}\nexec \"$@\""), "sh", PROGRAM]);
    command.args(args.split(' '));
    Some(command)
}

fn column(rows: &Value, field: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

#[test]
fn the_doctor_reports_on_one_host() {
    let report = &json("doctor --ranks 3 --transport tcp")[0];
    assert_eq!(column(&report["hosts"], "ranks"), json!([[0, 1, 2]]));
    assert_eq!(column(&report["links"], "ranks"), json!([[0, 1], [0, 2]]));
    let link = &report["links"][1];
    assert_eq!([&link["transport"], &link["addresses"][1]], ["tcp", "127.0.0.1"]);
    assert!(link["latency_us"].is_f64() && link["bytes_per_second"].is_f64() && link["error"].is_null(), "{link}");

    let text = Outcome::of(&mut allhands("doctor --ranks 1")).expect(0).text();
    assert!(text.contains("CUDA devices") && text.ends_with("No problems found.\n"), "{text}");
}

#[test]
fn the_doctor_finds_a_throttled_node_and_a_blocked_pair_at_once() {
    let setup = "case $RANK in
        1) ip neighbour add 10.77.0.4 lladdr 02:00:00:00:00:01 dev eth0;;
        2) tc qdisc replace dev eth0 root tbf rate 2mbit burst 16kb latency 500ms;;
    esac";
    let Some(mut command) = netlab("4 400mbit", setup, "doctor --json") else { return };
    let report = &Outcome::of(&mut command).expect(1).json()[0];
    assert_eq!(report["links"].as_array().unwrap().len(), 6);
    assert_eq!(report["links"][2]["addresses"], json!(["10.77.0.1", "10.77.0.4"]));
    let findings = report["findings"].as_array().unwrap();
    let ranks = |kind: &str| {
        findings.iter().filter(|found| found["kind"] == kind).map(|found| &found["ranks"]).collect::<Vec<_>>()
    };
    assert_eq!(ranks("unreachable"), [&json!([1, 3])], "{report}");
    assert!(ranks("slow_host").contains(&&json!([2])), "{report}");
    assert!(findings[0]["message"].as_str().unwrap().contains("rank 1 (node1) and rank 3 (node3)"));
}

#[test]
fn the_doctor_names_a_rank_that_never_comes() {
    let script = r#"[ $RANK = 1 ] || exec "$0" doctor"#;
    let mut command = allhands("run --ranks 2 -- sh -c");
    let outcome = Outcome::of(command.args([script, PROGRAM]).env("ALLHANDS_CONNECT_TIMEOUT", "1s")).expect(1);
    assert!(outcome.stderr.contains("rank 1"), "{}", outcome.stderr);
}

#[test]
fn tune_replaces_the_file_with_one_that_jobs_load() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("allhands-tuning.json");
    fs::write(&path, "old").unwrap();
    let job = || Outcome::of(allhands("bench barrier -n 1").env("ALLHANDS_TUNING", &path));
    job().expect(1);

    Outcome::of(allhands("tune").current_dir(&folder).env("ALLHANDS_TUNING", &path)).expect(0);
    job().expect(0);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    let file: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let has_rate = |link: &str| file["costs"][link]["bytes_per_second"].is_f64();
    assert_eq!(["shared_memory", "loopback", "network"].map(has_rate), [!cfg!(allhands_portable), true, false]);
}

#[test]
fn tune_finds_a_slow_wire_and_plan_takes_it_into_account() {
    let folder = tempfile::tempdir().unwrap();
    let Some(mut command) = netlab("2 40mbit", "", "tune -o wire.json") else { return };
    Outcome::of(command.current_dir(&folder)).expect(0);
    let mut plan = allhands("plan broadcast --ranks 2 --hosts 2 --size 5000000 --tuning wire.json --json");
    let predicted_us = Outcome::of(plan.current_dir(&folder)).expect(0).json()[0]["predicted_us"].as_f64().unwrap();
    // The wire needs a second, and the built-in constants say 4 ms.
    assert!((0.5e6..20e6).contains(&predicted_us), "{predicted_us}");
}
