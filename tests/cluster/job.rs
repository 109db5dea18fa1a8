//! Starts ranks, and reads what they print.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek};
use std::net::TcpListener;
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, thread};

use crate::rank::ROLE;

const DEADLINE: Duration = Duration::from_secs(240);
/// Long enough for a process to start and to find that its peers have not.
pub const HEAD_START: Duration = Duration::from_millis(300);

/// This program as a rank, started through `wrapper`, with none of the caller's variables but `PATH` and `HOME`.
pub fn rank_under<Word: AsRef<OsStr>>(wrapper: impl IntoIterator<Item = Word>) -> Command {
    let mut words =
        wrapper.into_iter().map(|word| word.as_ref().to_owned()).chain([env::current_exe().unwrap().into()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).env_clear().envs(env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME"));
    command.env(ROLE, "join").env("ALLHANDS_CONNECT_TIMEOUT", "2m");
    command
}

/// This program as a rank, with `variables` written as `NAME=value NAME=value`.
pub fn rank(variables: &str) -> Command {
    with(rank_under::<&str>([]), variables)
}

pub fn with(mut command: Command, variables: &str) -> Command {
    command.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
    command
}

/// The plain variables of rank `rank` of `size`, which meet on loopback.
pub fn plain(rank: usize, size: usize, port: u16) -> String {
    format!("RANK={rank} WORLD_SIZE={size} MASTER_ADDR=127.0.0.1 MASTER_PORT={port}")
}

/// A free port that no other test of this process gets. It is below those that the system gives to connections.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || 10_000 + ((process::id() * 64 + TAKEN.fetch_add(1, Relaxed)) % 10_000) as u16;
    std::iter::repeat_with(next).find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

/// A process, which is killed if it is dropped.
pub struct Running {
    child: Child,
    output: File,
}

impl Running {
    pub fn start(mut command: Command) -> Self {
        let output = tempfile::tempfile().unwrap();
        command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output.try_clone().unwrap());
        Self { child: command.spawn().unwrap(), output }
    }

    /// Waits for success, and returns all that was printed.
    #[track_caller]
    pub fn succeeds(self) -> String {
        self.ends_with(0)
    }

    /// Waits for the rank to fail with an error that has all of `parts`.
    #[track_caller]
    pub fn fails(self, parts: &[&str]) {
        let output = self.ends_with(1);
        assert!(parts.iter().all(|part| output.contains(part)), "{output:?} should say {parts:?}");
    }

    #[track_caller]
    fn ends_with(mut self, expected: i32) -> String {
        let start = Instant::now();
        while self.child.try_wait().unwrap().is_none() && start.elapsed() < DEADLINE {
            thread::sleep(Duration::from_millis(5));
        }
        let mut output = String::new();
        self.output.rewind().and_then(|()| self.output.read_to_string(&mut output)).unwrap();
        assert_eq!(self.child.try_wait().unwrap().and_then(|status| status.code()), Some(expected), "{output}");
        output
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub fn start_all(commands: impl IntoIterator<Item = Command>) -> Vec<Running> {
    commands.into_iter().map(Running::start).collect()
}

/// Waits for all `ranks`, checks that each took its place and printed nothing else, and returns what their roles added.
#[track_caller]
pub fn finish(ranks: Vec<Running>) -> Vec<String> {
    let (size, mut details) = (ranks.len(), Vec::new());
    for (rank, running) in ranks.into_iter().enumerate() {
        let output = running.succeeds();
        let detail = output.strip_prefix(&format!("rank {rank} of {size}: ")).filter(|rest| rest.lines().count() == 1);
        details.push(detail.unwrap_or_else(|| panic!("rank {rank} printed {output:?}")).trim().to_owned());
    }
    details
}
