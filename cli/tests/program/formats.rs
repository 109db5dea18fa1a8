//! The files that releases have written, which must open whole for ever.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::{Outcome, allhands};

pub fn released(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/formats").join(name)
}

pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

pub fn read(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Every number, text and null in `value`, under its JSON pointer.
fn leaves(pointer: String, value: &Value) -> Vec<(String, &Value)> {
    match value {
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, value)| leaves(format!("{pointer}/{key}"), value)).collect()
        }
        _ => vec![(pointer, value)],
    }
}

#[test]
fn a_tuning_file_gives_every_constant_its_value() {
    // `tune` does not measure these, but people may set them.
    let mut by_hand = read(&released("tuning.json"));
    by_hand["costs"]["crowded_round_seconds"] = json!(0.5);
    by_hand["costs"]["network"]["exchange_bytes"] = json!(12345);
    for link in ["shared_memory", "loopback", "network"] {
        by_hand["costs"][link]["contention"] = json!(0.25);
    }
    let edited = tempfile::NamedTempFile::new().unwrap();
    fs::write(&edited, by_hand.to_string()).unwrap();

    for (path, count) in [(&*released("tuning.json"), 14), (edited.path(), 19)] {
        let (file, loaded) = (read(path), json!(allhands::tuning::load(path).unwrap()));
        let constants = leaves(String::new(), &file["costs"]);
        assert_eq!(constants.len(), count);
        for (pointer, value) in constants {
            assert_eq!(loaded.pointer(&pointer), Some(value), "{pointer}");
        }
        Outcome::of(allhands("bench all_reduce --ranks 2 --sizes 8 -n 1").env("ALLHANDS_TUNING", path)).expect(0);
    }
}

#[test]
fn a_timeline_is_merged_with_every_event_and_field() {
    let (folder, parts) = (tempfile::tempdir().unwrap(), files_in(&released("timeline")));
    let merged = folder.path().join("merged.json");
    Outcome::of(allhands("merge -o").arg(&merged).args(&parts)).expect(0);
    let [later, first] = [0, 1].map(|part| read(&parts[part]).as_array().unwrap().clone());
    // The two files have one header between them.
    assert_eq!(read(&merged), json!([&first[..], &later[1..]].concat()));
}

#[test]
fn flight_records_are_explained() {
    let outcome = Outcome::of(allhands("explain").arg(released("flight"))).expect(0);
    assert_eq!((outcome.text().as_str(), outcome.stderr.as_str()), (include_str!("explained.txt"), ""));
}

/// Other programs than ours read records.
#[test]
fn a_flight_record_still_has_every_field() {
    let old = read(&released("flight/flight-8d507398-b225dcc0-rank0.json"));
    let new = allhands::testing::run(2, |group| {
        group.broadcast(&mut [0u8], 0).unwrap();
        group.all_reduce(&mut [0u8], allhands::Op::Sum).unwrap();
        group.send_recv(&[0u8], 1 - group.rank(), &mut [0u8], None, 0).unwrap();
        allhands::testing::barrier();
        if group.rank() == 0 {
            group.abort("for its error");
        }
        group.all_reduce(&mut [0u8], allhands::Op::Sum).unwrap_err();
        serde_json::from_str::<Value>(&group.flight_record().unwrap()).unwrap()
    });
    assert_eq!((&new[0]["format"], &new[0]["version"]), (&old["format"], &old["version"]));
    for part in ["", "/collectives/0", "/messages/0"] {
        for (pointer, was) in leaves(part.into(), old.pointer(part).unwrap()) {
            // The old job had timing on, which turns some nulls into numbers.
            let is_like = |now: &Value| now.is_null() || std::mem::discriminant(now) == std::mem::discriminant(was);
            assert!(new[0].pointer(&pointer).is_some_and(is_like), "{pointer}");
        }
    }
}
