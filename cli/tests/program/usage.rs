//! What every command does with bad flags and a closed output.

use crate::{Outcome, Running, allhands};

#[test]
#[cfg_attr(allhands_portable, ignore = "needs the amount of free memory")]
fn bad_flags_are_refused_once_and_by_name() {
    let refusals = [
        ("", 2, "Usage"),
        ("run --ranks 0 -- true", 2, "from 1 to 4096"),
        ("run --ranks 99999999 -- true", 2, "from 1 to 4096"),
        ("run --ranks 2", 2, "required"),
        ("bench all_shuffle", 2, "all_reduce_coalesced"),
        ("bench all_reduce --sizes 8,lots", 2, "not a size"),
        ("bench all_reduce --sizes 99999999999T", 2, "too large"),
        ("bench all_reduce --sizes 8,1000T", 1, "MiB available"),
        ("bench all_to_all -e 18446744073709551615", 1, "MiB available"),
        ("bench all_reduce -f 1", 2, "1 is not in 2.."),
        ("bench all_reduce -n 0", 2, "0 is not in 1.."),
        ("bench all_reduce -b 1M -e 1K", 1, "above the limit"),
        ("bench all_reduce -d f8", 2, "bf16"),
        ("bench all_reduce -o xor", 1, "bit-xor needs an integer type, not f32"),
        ("bench all_reduce --algorithm bruck", 1, "bruck cannot do all_reduce"),
        ("bench scan -o avg", 1, "not defined"),
        ("bench broadcast --ranks 3 -r 3", 1, "the root is 3"),
        ("bench send_recv --ranks 1", 1, "needs two ranks"),
        ("bench all_reduce --device cuda", 1, "--device cuda"),
        ("plan all_reduce --ranks 2 --hosts 3", 1, "cannot fill"),
        ("plan all_reduce --ranks 17 --draw", 1, "up to 16 ranks"),
        ("plan all_reduce --ranks 4 --tuning Cargo.toml", 1, "cannot use the tuning file"),
        ("merge -o merged.json Cargo.toml", 1, "not an allhands timeline"),
        ("explain src", 1, "found no flight record"),
        ("explain /dev/zero", 1, "too large"),
        ("tune --ranks 1", 1, "needs two ranks"),
        ("tune -o no/such/folder", 1, "cannot write"),
        ("tune -o src", 1, "not a regular file"),
    ];
    for (args, status, text) in refusals {
        let outcome = Outcome::of(allhands(args).env("CUDA_VISIBLE_DEVICES", "")).expect(status);
        assert_eq!(
            (outcome.stderr.matches(text).count(), outcome.text().as_str()),
            (1, ""),
            "{args}: {}",
            outcome.stderr
        );
    }
}

#[test]
fn a_closed_output_ends_a_command_quietly() {
    for args in ["--version", "plan barrier --ranks 2", "bench broadcast -n 1", "doctor --ranks 1", "run --ranks 2 yes"]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let errors = tempfile::NamedTempFile::new().unwrap();
        let status = Running::start(allhands(args).stdout(writer).stderr(errors.reopen().unwrap())).wait();
        let errors = std::fs::read_to_string(errors).unwrap();
        assert_eq!(status.code(), Some(141), "{args}: {errors}");
        assert!(errors.lines().all(|line| line.ends_with("killed by SIGPIPE")), "{args}: {errors}");
    }
}

#[test]
fn the_version_comes_with_capabilities() {
    let text = Outcome::of(&mut allhands("--version")).expect(0).text();
    assert!(
        text.starts_with(&format!("allhands {}\n", allhands::version())) && text.contains("CUDA devices: "),
        "{text}"
    );
}

#[test]
fn a_timeline_is_asked_for_in_the_environment_and_can_be_merged() {
    let directory = tempfile::tempdir().unwrap();
    Outcome::of(allhands("bench broadcast --sizes 8 -n 1").env("ALLHANDS_TIMELINE", directory.path())).expect(0);
    let parts: Vec<_> = std::fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    Outcome::of(allhands("merge -o merged.json").args(parts).current_dir(&directory)).expect(0);
    let merged = std::fs::read(directory.path().join("merged.json")).unwrap();
    let events: Vec<serde_json::Value> = serde_json::from_slice(&merged).unwrap();
    assert!((0..2).all(|rank| events.iter().any(|event| event["pid"] == rank && event["name"] == "broadcast")));
}

#[test]
fn the_log_is_set_from_the_environment() {
    let log = |level| Outcome::of(allhands("bench barrier -n 1").env("ALLHANDS_LOG", level));
    assert!(log("info").expect(0).stderr.contains("joined"));
    assert!(log("allhands=loud").expect(1).stderr.contains("ALLHANDS_LOG"));
}
