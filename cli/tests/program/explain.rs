//! `allhands explain`, on the records of jobs that really fail or hang. `formats` has more, a killed rank among them.

use std::fs;
use std::path::Path;
use std::time::Duration;

use allhands::testing::{self, Harness};
use allhands::{Algorithm, Group, Op};
use serde_json::json;
use tempfile::TempDir;

use crate::formats::{files_in, read, released};
use crate::{Outcome, allhands, eventually};

const SHORT: Duration = Duration::from_millis(500);
/// The released records of a job whose rank 2 was late, but for the rank and the extension.
const LATE: &str = "flight/flight-8d507398-b225dcc0-rank";

/// Runs a job whose ranks write `records` files between them, and returns their folder. A rank is given a function
/// that waits for some number of those.
fn fail(ranks: usize, records: usize, rank: fn(&Group, &dyn Fn(usize))) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let [path, watched] = [(); 2].map(|()| folder.path().to_owned());
    let harness =
        Harness::new(ranks).configure(move |builder| builder.flight_recorder(&path).algorithm(Algorithm::Ring));
    harness.run(move |world| {
        let written = || files_in(&watched).iter().filter(|path| path.extension() == Some("json".as_ref())).count();
        let await_records = |count| eventually(|| (written() >= count).then_some(()));
        testing::barrier();
        rank(&world, &await_records);
        await_records(records);
    });
    folder
}

fn explain(path: &Path) -> String {
    Outcome::of(allhands("explain").arg(path)).expect(0).text()
}

/// The first line, without the job, and without a rank's host and process.
fn cause(report: &str) -> String {
    let cause = report.lines().next().unwrap().split_once(": ").unwrap().1;
    cause.split_once(" (").map_or(cause.into(), |(rank, rest)| format!("{rank}{}", rest.split_once(')').unwrap().1))
}

#[test]
fn in_a_ring_the_late_rank_is_blamed_and_not_its_neighbours() {
    let folder = fail(5, 5, |world, _| {
        if world.rank() != 2 {
            world.with_timeout(4 * SHORT).all_reduce(&mut [0f32; 1000], Op::Sum).unwrap_err();
        }
    });
    let report = explain(folder.path());
    assert_eq!(cause(&report), "rank 2 held up the others", "{report}");
    assert!(report.contains(" for rank 2 in #1 all_reduce(sum, 1000 x f32)\n"), "{report}");
}

#[test]
fn a_wait_that_follows_the_failure_is_not_taken_for_a_deadlock() {
    let folder = fail(2, 4, |world, await_records| {
        let other = world.subgroup(&[1, 0]).unwrap();
        if world.rank() == 0 {
            world.with_timeout(SHORT).barrier().unwrap_err();
            await_records(4);
        } else {
            await_records(2);
            std::thread::sleep(SHORT);
            other.with_timeout(SHORT).barrier().unwrap_err();
        }
    });
    let report = explain(folder.path());
    assert_eq!(cause(&report), "rank 1 held up the others", "{report}");
}

#[test]
fn an_abort_is_traced_to_its_rank_in_the_first_group_and_its_text_stays_text() {
    let folder = fail(3, 2, |world, await_records| {
        if world.rank() > 0 {
            let pair = world.named_subgroup(&[2, 1], "a\x1b[2J\n").unwrap();
            if world.rank() == 2 {
                pair.receive(&mut [0u8], 1, 0).unwrap();
                pair.abort("bad\x1b[2J\nbatch");
            } else {
                pair.send(&[0u8], 0, 0).unwrap();
            }
            pair.barrier().unwrap_err();
            await_records(2);
        }
    });
    let report = explain(folder.path());
    assert_eq!(cause(&report), r#"rank 2 made the group "a\u{1b}[2J\n" of ranks 1, 2 fail"#, "{report}");
    assert!(report.contains("in the group's own numbering") && !report.contains('\x1b'), "{report}");
}

#[test]
fn a_deadlock_across_groups_shows_in_records_that_were_printed_to_one_file() {
    let records = testing::run(3, |world| {
        let pair = (world.rank() < 2).then(|| world.subgroup(&[0, 1]).unwrap());
        // Ranks 0 and 1 take the groups in opposite orders, and rank 2 queues behind them.
        let mut groups: Vec<_> = pair.iter().chain([&world]).collect();
        groups.rotate_left(world.rank() % 2);
        std::thread::scope(|scope| {
            scope.spawn(|| groups.iter().for_each(|group| _ = group.barrier()));
            eventually(|| groups[0].flight_record().unwrap().contains("running").then_some(()));
            testing::barrier();
            let records: String = groups.iter().map(|group| group.flight_record().unwrap()).collect();
            testing::barrier();
            groups.iter().for_each(|group| group.abort("the test is over"));
            records
        })
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, records.concat()).unwrap();
    let report = explain(file.path());
    assert_eq!(cause(&report), "ranks 0, 1 waited for each other", "{report}");
}

#[test]
fn a_rank_is_not_blamed_for_a_file_that_was_left_behind() {
    for (ranks, missing) in [(&[0, 2][..], "rank 1"), (&[0, 1], "rank 2"), (&[1], "ranks 0, 2"), (&[2], "ranks 0, 1")] {
        let files = ranks.iter().map(|rank| released(&format!("{LATE}{rank}.json")));
        let report = Outcome::of(allhands("explain").args(files)).expect(0).text();
        assert_eq!(cause(&report), "rank 2 held up the others", "{report}");
        assert!(report.ends_with(&format!("no record from {missing}\n")), "{report}");
    }
}

#[test]
fn bad_files_are_named_and_the_rest_is_still_explained() {
    let (folder, good) = (tempfile::tempdir().unwrap(), released(&format!("{LATE}0.json")));
    let with = |field: &str, value| {
        let mut record = read(&good);
        record[field] = value;
        record.to_string()
    };
    let bad = [
        (String::new(), "it is empty"),
        (fs::read_to_string(&good).unwrap()[..500].into(), "it is damaged, or not"),
        ("[1]".into(), "it is not a flight record"),
        (with("version", json!(2)), "its version is 2"),
        (with("rank", json!(3)), "it is damaged: rank 3 is outside"),
        (with("waiting_for", json!([u64::MAX])), "it is damaged: rank"),
        (with("collectives", json!(null)), "it is damaged"),
    ];
    for (index, (text, _)) in bad.iter().enumerate() {
        fs::write(folder.path().join(format!("flight-{index}.json")), text).unwrap();
    }
    fs::create_dir(folder.path().join("node0")).unwrap();
    fs::write(folder.path().join("node0/flight-0.json"), "\u{feff}".to_owned() + &with("new", json!(1))).unwrap();
    fs::write(folder.path().join("train.log"), "not looked at").unwrap();
    std::os::unix::fs::symlink(folder.path(), folder.path().join("circle")).unwrap();

    let outcome = Outcome::of(allhands("explain").arg(folder.path())).expect(1);
    assert_eq!(cause(&outcome.text()), "rank 2 held up the others");
    assert_eq!(outcome.stderr.lines().count(), bad.len() + 1, "{}", outcome.stderr);
    for (index, (_, reason)) in bad.iter().enumerate() {
        assert!(outcome.stderr.contains(&format!("flight-{index}.json\": {reason}")), "{}", outcome.stderr);
    }
}
