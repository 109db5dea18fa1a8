//! What a job that ends badly leaves of its timeline and flight records.

use std::fs;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use allhands::ErrorKind::Died;
use allhands::Op;
use serde_json::Value;

use crate::job::{GENEROUS, Job, MOMENT, TRANSPORTS, side_by_side};
use crate::rank::Rank;
use crate::recovery;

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
        assert_eq!(ranks_of(&events, "without a goodbye"), [0, 0, 1, 1], "in each call and each mark");
    });
}

#[test]
fn survivors_of_rank_0_regroup_and_each_has_a_file_and_a_record() {
    let variables = [("ALLHANDS_TIMELINE", "trace"), ("ALLHANDS_FLIGHT_RECORDER", "trace")];
    let mut job = Job::with_variables(4, "auto", &variables).connected();
    recovery::from_kills(&mut job, &[0]);
    job.run([1, 2, 3], Rank::close);
    let names: Vec<_> = files(&job).iter().map(|file| file.file_name().unwrap().display().to_string()).collect();
    for kind in ["timeline", "flight"] {
        let has = |rank| names.iter().any(|name| name.starts_with(kind) && name.ends_with(&format!("rank{rank}.json")));
        assert_eq!([0, 1, 2, 3].map(has), [false, true, true, true], "{names:?}");
    }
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

#[test]
fn a_rank_that_stops_in_the_middle_of_an_update_does_not_hold_up_the_close() {
    side_by_side(TRANSPORTS, |transport| {
        let mut job = Job::with_variables(2, transport, &[("ALLHANDS_TIMELINE", "trace")]).connected();
        sleep(2 * MOMENT);
        job.stop(0);
        // These are too many for one frame, so rank 1 announces them, and is stopped before it is asked for them.
        job.run([1], |rank| {
            let alone = rank.subgroup(&[1])?;
            (0..2000).try_for_each(|_| alone.barrier())
        });
        sleep(2 * MOMENT);
        job.stop(1);
        job.signal(0, libc::SIGCONT);
        sleep(MOMENT);
        job.run([0], Rank::close);
    });
}

#[test]
fn a_disk_that_fills_leaves_a_whole_file_and_a_sound_job() {
    let mut job = Job::with_variables(2, "tcp", &[("ALLHANDS_TIMELINE", "trace")]).connected();
    job.run([0], |_| {
        // SAFETY: neither call has preconditions.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: 20_000, rlim_max: 20_000 });
        }
        Ok(())
    });
    job.run(job.all(), |rank| (0..500).try_for_each(|_| rank.barrier()));
    job.tell(job.all(), Rank::close);
    job.succeed(job.all());
    let read = |file| serde_json::from_slice::<Vec<Value>>(&fs::read(file).unwrap()).unwrap();
    let ranks = ranks_of(&files(&job).into_iter().flat_map(read).collect::<Vec<_>>(), "barrier");
    let count = |rank| ranks.iter().filter(|&&found| found == rank).count();
    assert!(count(0) < 500 && count(1) > 500, "{} and {}", count(0), count(1));
}

#[test]
fn a_record_is_written_where_the_job_started() {
    let mut job = Job::with_variables(1, "auto", &[("ALLHANDS_FLIGHT_RECORDER", "trace")]).connected();
    job.run([0], |rank| {
        std::env::set_current_dir("trace").unwrap();
        rank.abort("on purpose");
        rank.barrier().unwrap_err();
        Ok(())
    });
    assert_eq!(files(&job).len(), 1);
}
