//! What a job that ends badly leaves of its timeline.

use std::fs;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use allhands::ErrorKind::Died;
use allhands::Op;
use serde_json::Value;

use crate::job::{GENEROUS, Job, TRANSPORTS, side_by_side};
use crate::rank::Rank;

/// Three ranks that have made a broadcast, and of which 0 and 1 are stuck in an allreduce. All that is in the file.
fn stuck_job(transport: &str) -> Job {
    let mut job = Job::with_variables(3, transport, &[("ALLHANDS_TIMELINE", "trace")]).connected();
    job.run(job.all(), |rank| rank.broadcast(&mut [0u8], 0));
    job.tell([0, 1], |rank| rank.all_reduce(&mut [0u8], Op::Sum));
    let (start, file) = (Instant::now(), files(&job).remove(0));
    let has_all =
        |events: Vec<Value>| ranks_of(&events, "all_reduce") == [0, 1] && ranks_of(&events, "broadcast").len() == 3;
    while !serde_json::from_slice(&fs::read(&file).unwrap()).is_ok_and(has_all) {
        assert!(start.elapsed() < GENEROUS, "the calls never reached the timeline");
        sleep(Duration::from_millis(20));
    }
    job
}

fn files(job: &Job) -> Vec<PathBuf> {
    fs::read_dir(job.folder.path().join("trace")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The ranks of the events that have this name, or an error that contains it.
fn ranks_of(events: &[Value], text: &str) -> Vec<u64> {
    let has_text = |event: &&Value| {
        event["name"] == text
            || event["args"]["error"].as_str().is_some_and(|error| error.contains(&format!(" {text}")))
    };
    let mut ranks: Vec<_> = events.iter().filter(has_text).map(|event| event["pid"].as_u64().unwrap()).collect();
    ranks.sort_unstable();
    ranks
}

#[test]
fn survivors_go_on_in_files_of_their_own_which_merge() {
    side_by_side(TRANSPORTS, |transport| {
        let mut job = stuck_job(transport);
        job.kill(2);
        job.fail([0, 1], Died, &[2], &[]);
        job.run([0, 1], Rank::close);
        let (parts, merged) = (files(&job), job.folder.path().join("merged.json"));
        allhands::merge_timelines(&parts, &merged).unwrap();
        let events: Vec<Value> = serde_json::from_slice(&fs::read(merged).unwrap()).unwrap();
        assert_eq!(ranks_of(&events, "broadcast"), [0, 1, 2]);
        assert_eq!(ranks_of(&events, "without a goodbye"), [0, 1]);
    });
}

#[test]
fn ranks_that_exit_without_closing_leave_one_whole_file() {
    let mut job = Job::with_variables(3, "auto", &[("ALLHANDS_TIMELINE", "trace")]).connected();
    job.tell(job.all(), |rank| {
        rank.all_reduce(&mut [0u8], Op::Sum)?;
        std::process::exit(0)
    });
    assert!(job.all().into_iter().all(|rank| job.exit_status(rank).success()));
    let [file] = &files(&job)[..] else { panic!("{:?}", files(&job)) };
    let events: Vec<Value> = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    assert_eq!(ranks_of(&events, "all_reduce"), [0, 1, 2]);
}
