//! The `allhands` program, run as its users run it.

mod bench;
mod cluster;
mod explain;
mod formats;
mod plan;
mod run;
#[path = "../../../tests/common/skip.rs"]
mod skip;
mod usage;

use std::io::{Read, Seek};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_allhands");
const PATIENCE: Duration = Duration::from_secs(180);

/// The program with the space-separated `args`, outside any job.
fn allhands(args: &str) -> Command {
    let mut command = outside_jobs(PROGRAM);
    command.args(args.split_whitespace());
    command
}

fn outside_jobs(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(["PATH", "TMPDIR"].into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    command.stdin(Stdio::null());
    command
}

struct Outcome {
    status: Option<i32>,
    stdout: Vec<u8>,
    stderr: String,
}

impl Outcome {
    fn of(command: &mut Command) -> Self {
        let files = [(); 2].map(|()| tempfile::tempfile().unwrap());
        command.stdout(files[0].try_clone().unwrap()).stderr(files[1].try_clone().unwrap());
        let status = Running::start(command).wait().code();
        let [stdout, stderr] = files.map(|mut file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
            bytes
        });
        Self { status, stdout, stderr: String::from_utf8_lossy(&stderr).into() }
    }

    #[track_caller]
    fn expect(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}{}", self.text(), self.stderr);
        self
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    fn sorted_lines(&self) -> Vec<String> {
        let mut lines: Vec<_> = self.text().lines().map(String::from).collect();
        lines.sort();
        lines
    }

    fn json(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// The JSON lines of a command that must succeed.
#[track_caller]
fn json(args: &str) -> Vec<Value> {
    Outcome::of(allhands(args).arg("--json")).expect(0).json()
}

/// A process that does not outlive its test.
struct Running(Child);

impl Running {
    fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    fn wait(&mut self) -> ExitStatus {
        eventually(|| self.0.try_wait().unwrap())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[track_caller]
fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "waited in vain");
        thread::sleep(Duration::from_millis(5));
    }
}
