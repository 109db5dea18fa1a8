//! `allhands run`.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::process::{ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{Outcome, PROGRAM, Running, allhands, eventually, outside_jobs};

fn ranks(flags: &str, script: &str) -> Command {
    let mut command = allhands(&format!("run {flags} -- sh -c"));
    command.arg(script);
    command
}

/// Starts the job, and returns the process ids on the first line of each of its two ranks.
fn start_two(script: &str) -> (Running, Vec<String>, BufReader<ChildStdout>) {
    let mut job = Running::start(ranks("--ranks 2", script).stdout(Stdio::piped()).stderr(Stdio::null()));
    let mut output = BufReader::new(job.0.stdout.take().unwrap());
    let lines: Vec<_> = (&mut output).lines().take(2).map(Result::unwrap).collect();
    (job, lines.iter().flat_map(|line| line.split(' ').skip(1)).map(String::from).collect(), output)
}

fn signal(job: &Running, signal: Signal) {
    kill_process(Pid::from_child(&job.0), signal).unwrap();
}

fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn ranks_learn_their_place() {
    let script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR$ALLHANDS_ADDR; echo oops >&2";
    let outcome = Outcome::of(ranks("--ranks 2", script).env("ALLHANDS_ADDR", "localhost:1")).expect(0);
    assert_eq!(outcome.sorted_lines(), ["[0] 0 0 2 2 127.0.0.1", "[1] 1 1 2 2 127.0.0.1"]);
    assert!(outcome.stderr.contains("[0] oops\n") && outcome.stderr.contains("[1] oops\n"));
}

#[test]
fn each_job_has_a_token_of_its_own_unless_one_is_given() {
    let token = |given| {
        let lines = Outcome::of(ranks("--ranks 2", "echo $ALLHANDS_TOKEN").env("ALLHANDS_TOKEN", given)).sorted_lines();
        assert_eq!(lines[0][4..], lines[1][4..]);
        lines[0][4..].to_owned()
    };
    assert_ne!(token(""), token(""));
    assert_eq!(token("mine"), "mine");
}

#[test]
fn ranks_share_the_cores_unless_a_number_of_threads_is_given() {
    let threads = |count: usize, given| {
        let mut job = ranks(&format!("-n {count}"), "echo $OMP_NUM_THREADS");
        let lines = Outcome::of(job.env("OMP_NUM_THREADS", given)).expect(0).sorted_lines();
        assert_eq!(lines.len(), count);
        lines[0][4..].parse::<usize>().unwrap()
    };
    let cores = threads(1, "");
    assert!((1..=std::thread::available_parallelism().unwrap().get()).contains(&cores));
    assert_eq!([threads(2, ""), threads(3, " ")], [(cores / 2).max(1), (cores / 3).max(1)]);
    assert_eq!(threads(2, "7"), 7);
}

#[test]
fn the_ranks_can_form_a_group() {
    let outcome = Outcome::of(allhands("run --ranks 3 --").args([PROGRAM, "bench", "barrier", "-n", "1", "--json"]));
    let lines = outcome.expect(0).sorted_lines();
    assert!(lines.len() == 1 && lines[0].starts_with("[0] {") && lines[0].contains(r#""ranks":3"#), "{lines:?}");
}

#[test]
fn arguments_stay_as_they_are_and_rank_0_has_the_input() {
    let outcome = Outcome::of(allhands("run --ranks 1 printf").args(["%s|", "a b", "--ranks", "$HOME"])).expect(0);
    assert_eq!(outcome.text(), "[0] a b|--ranks|$HOME|\n");
    let outcome = Outcome::of(ranks("--ranks 2", "head -n 1").stdin(File::open("Cargo.toml").unwrap())).expect(0);
    assert_eq!(outcome.text(), "[0] [package]\n");
}

#[test]
fn long_partial_and_binary_lines_arrive_with_their_labels() {
    let script = r"head -c 5000000 /dev/zero | tr '\0' $RANK; printf '\n\377\376\nno end'";
    let outcome = Outcome::of(&mut ranks("--ranks 2", script)).expect(0);
    let lines: Vec<_> = outcome.stdout.strip_suffix(b"\n").unwrap().split(|&byte| byte == b'\n').collect();
    assert!(lines.iter().all(|line| line.starts_with(b"[0] ") || line.starts_with(b"[1] ")));
    for digit in *b"01" {
        let own = lines.iter().filter(|line| line[1] == digit).flat_map(|line| &line[4..]);
        assert!(own.eq(vec![digit; 5_000_000].iter().chain(b"\xff\xfeno end")));
    }
}

#[test]
fn many_lines_are_neither_lost_nor_mixed() {
    let outcome = Outcome::of(&mut ranks("--ranks 4", "seq 10000 29999")).expect(0);
    let lines: HashSet<_> = outcome.sorted_lines().into_iter().filter(|line| line.len() == "[0] 10000".len()).collect();
    assert_eq!(lines.len(), 4 * 20_000);
}

#[test]
fn a_prompt_shows_before_its_line_ends() {
    let mut job = Running::start(ranks("--ranks 1", "printf 'ready? '; sleep 170").stdout(Stdio::piped()));
    let mut text = [0; 11];
    job.0.stdout.take().unwrap().read_exact(&mut text).unwrap();
    assert_eq!((&text, job.0.try_wait().unwrap()), (b"[0] ready? ", None));
}

#[test]
fn the_first_failure_gives_the_status_and_ends_even_stubborn_ranks() {
    let script =
        "case $RANK in 0) trap '' TERM; sleep 600;; 1) exit 7;; 2) trap 'exit 9' TERM; sleep 600 & wait;; esac";
    let outcome = Outcome::of(&mut ranks("--ranks 3", script)).expect(7);
    assert!(outcome.stderr.contains("rank 1 (pid ") && outcome.stderr.contains("status 7"), "{}", outcome.stderr);
    let outcome = Outcome::of(&mut ranks("--ranks 1", "kill -KILL $$")).expect(137);
    assert!(outcome.stderr.contains("killed by SIGKILL"), "{}", outcome.stderr);
}

#[test]
fn with_keep_going_the_others_finish() {
    let outcome = Outcome::of(&mut ranks("--ranks 2 --keep-going", "[ $RANK = 0 ] && exit 5; sleep 1.5; echo done"));
    assert_eq!(outcome.expect(5).text(), "[1] done\n");
}

#[test]
fn a_rank_is_not_restarted_before_an_elastic_job_has_formed() {
    let outcome = Outcome::of(&mut ranks("--ranks 2 --restarts 2", "[ $RANK = 0 ] && exit 4; sleep 600")).expect(4);
    assert!(!outcome.stderr.contains("restarting"), "{}", outcome.stderr);
}

#[test]
fn a_job_ends_even_if_all_its_output_has_ended_long_before() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = ranks("--ranks 2 --keep-going", "exec >&- 2>&-; [ $RANK = 0 ] && exit 3; sleep 0.5");
    assert_eq!(Running::start(command.stderr(writer)).wait().code(), Some(3));
}

#[test]
fn descendants_end_with_the_job_even_in_sessions_of_their_own() {
    let (mut job, pids, _output) = start_two("sleep 600 & one=$!; setsid sleep 600 & echo $one $!; sleep 0.2");
    assert!(job.wait().success());
    assert_eq!(pids.len(), 4);
    assert!(!pids.iter().any(|pid| is_alive(pid)));
}

#[test]
fn a_killed_launcher_leaves_no_orphans() {
    let (job, pids, _output) = start_two("sleep 600 & echo $$ $!; wait");
    assert!(pids.len() == 4 && pids.iter().all(|pid| is_alive(pid)));
    signal(&job, Signal::KILL);
    eventually(|| (!pids.iter().any(|pid| is_alive(pid))).then_some(()));
}

#[test]
fn signals_are_passed_on() {
    for (sent, name) in [(Signal::TERM, "TERM"), (Signal::INT, "INT"), (Signal::USR1, "USR1")] {
        let (mut job, _, mut output) = start_two(&format!("trap 'echo saved; exit' {name}; sleep 600 & echo $$; wait"));
        signal(&job, sent);
        job.wait();
        let mut text = String::new();
        output.read_to_string(&mut text).unwrap();
        assert_eq!(text.matches("saved").count(), 2, "{name}");
    }
}

#[test]
fn a_second_interrupt_kills() {
    let (mut job, ..) = start_two("trap '' INT; echo $$; sleep 600");
    let status = eventually(|| {
        signal(&job, Signal::INT);
        job.0.try_wait().unwrap()
    });
    assert_eq!(status.code(), Some(137));
}

#[test]
fn nohup_protects_the_ranks() {
    let mut command = outside_jobs("nohup");
    command.args([PROGRAM, "run", "--ranks", "1", "sh", "-c", "kill -HUP $PPID $$; sleep 0.2; echo alive"]);
    assert_eq!(Outcome::of(&mut command).expect(0).text(), "[0] alive\n");
}

#[test]
fn a_program_that_cannot_start_gets_a_shells_status() {
    let outcome = Outcome::of(&mut allhands("run --ranks 2 -- ./no-such-program")).expect(127);
    assert_eq!(outcome.stderr.matches("no-such-program").count(), 1);
    Outcome::of(&mut allhands("run --ranks 2 -- ./Cargo.toml")).expect(126);
}
