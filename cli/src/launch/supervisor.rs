//! Follows the ranks until all have ended: passes signals on, restarts or ends ranks, and finds the job's status.

use std::ffi::c_int;
use std::io::{PipeWriter, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGTSTP};
use signal_hook::low_level::{emulate_default_handler, signal_name};

use super::process_tree::ProcessTree;
use super::restarts::Restarts;
use crate::status::SUCCESS;

/// How long the ranks have to end by themselves after one has failed. Those that use allhands name the cause.
const REPORT_TIME: Duration = Duration::from_millis(500);
/// How long they then have between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(3);
/// The signals that ask a job to end.
pub const ENDING: [c_int; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

pub enum Event {
    Signal(c_int),
    OutputEnded,
}

/// What follows the failure of a rank.
pub struct Policy {
    /// Whether the other ranks go on.
    pub keep_going: bool,
    /// Whether a rank that exits gets a notice, as one that is killed does. This program's own ranks say why they exit.
    pub reports_every_failure: bool,
}

pub struct Supervisor {
    policy: Policy,
    processes: ProcessTree,
    /// By rank, while it runs. An orphan may be given the id of a rank that has ended.
    pids: Vec<Option<u32>>,
    restarts: Restarts,
    notices: PipeWriter,
    /// Whether this process has had one of the [`ENDING`] signals.
    was_asked_to_end: bool,
    /// Once a failure is ending the job, the signal that the remaining ranks get next, and when.
    next_signal: Option<(Instant, c_int)>,
    /// The status of the rank that is blamed.
    failure: Option<u8>,
    /// That of a rank that was restarted. It counts unless some rank succeeds after it.
    restarted_failure: Option<u8>,
    /// Whether a rank was killed by a signal that did not come from this process.
    has_crashed: bool,
}

impl Supervisor {
    pub fn new(
        policy: Policy,
        processes: ProcessTree,
        pids: Vec<u32>,
        restarts: Restarts,
        notices: PipeWriter,
    ) -> Self {
        Self {
            policy,
            processes,
            pids: pids.into_iter().map(Some).collect(),
            restarts,
            notices,
            was_asked_to_end: false,
            next_signal: None,
            failure: None,
            restarted_failure: None,
            has_crashed: false,
        }
    }

    /// Returns the job's status. By then no process of the job is left, and nothing holds the output pipes open.
    pub fn run(mut self, events: &Receiver<Event>) -> u8 {
        while self.has_running_ranks() {
            let patience =
                self.next_signal.map_or(Duration::MAX, |(time, _)| time.saturating_duration_since(Instant::now()));
            match events.recv_timeout(patience) {
                Ok(Event::Signal(SIGCHLD) | Event::OutputEnded) => {}
                Ok(Event::Signal(signal)) => self.pass_on(signal),
                Err(_) => self.send_next_signal(),
            }
            while let Some((pid, status)) = self.processes.reap() {
                if let Some(rank) = self.pids.iter().position(|&started| started == Some(pid)) {
                    self.pids[rank] = None;
                    self.handle_end(rank, pid, status);
                }
            }
        }
        self.failure.or(self.restarted_failure).unwrap_or(SUCCESS)
    }

    fn has_running_ranks(&self) -> bool {
        self.pids.iter().any(Option::is_some)
    }

    /// Ctrl-C kills a job that has already been asked to end.
    fn pass_on(&mut self, signal: c_int) {
        if signal == SIGINT && self.was_asked_to_end {
            return self.processes.signal(SIGKILL);
        }
        self.was_asked_to_end |= ENDING.contains(&signal);
        self.processes.signal(signal);
        if signal == SIGTSTP {
            _ = emulate_default_handler(signal);
        }
    }

    fn send_next_signal(&mut self) {
        if let Some((_, signal)) = self.next_signal {
            self.processes.signal(signal);
            self.next_signal = Some((Instant::now() + GRACE, SIGKILL));
        }
    }

    fn handle_end(&mut self, rank: usize, pid: u32, status: ExitStatus) {
        if status.success() {
            self.restarted_failure = None;
            return;
        }
        let was_signalled = self.was_asked_to_end || matches!(self.next_signal, Some((_, SIGKILL)));
        let is_crash = status.signal().is_some() && !was_signalled;
        // After the first failure only a crash counts. Ranks are not reaped in the order they ended, so one that
        // crashed may come after one that failed because of it.
        if self.next_signal.is_some() && !is_crash {
            return;
        }
        if self.restarts.came_too_late(rank) {
            _ = writeln!(self.notices, "rank {rank} (pid {pid}) was restarted too late to be admitted");
        } else if self.restart(rank) {
            _ = writeln!(self.notices, "rank {rank} (pid {pid}) {}; restarting it", describe(status));
            self.restarted_failure.get_or_insert(shell_status(status));
        } else {
            self.count_failure(status, is_crash);
            if self.policy.reports_every_failure || (status.signal().is_some() && !self.was_asked_to_end) {
                _ = writeln!(self.notices, "rank {rank} (pid {pid}) {}", describe(status));
            }
        }
    }

    /// Says whether `rank` runs again. That needs a job that goes on.
    fn restart(&mut self, rank: usize) -> bool {
        if !self.has_running_ranks() || self.was_asked_to_end || self.next_signal.is_some() {
            return false;
        }
        match self.restarts.restart(rank, &self.processes) {
            Some(Ok(pid)) => self.pids[rank] = Some(pid),
            Some(Err(error)) => _ = writeln!(self.notices, "cannot restart rank {rank}: {error}"),
            None => {}
        }
        self.pids[rank].is_some()
    }

    /// The first failure is blamed. But if a failure ends the job, the first crash is the likelier cause.
    fn count_failure(&mut self, status: ExitStatus, is_crash: bool) {
        let is_first_crash = is_crash && !self.has_crashed;
        if self.failure.is_none() || (is_first_crash && !self.policy.keep_going) {
            self.failure = Some(shell_status(status));
        }
        self.has_crashed |= is_crash;
        if !self.policy.keep_going {
            self.next_signal.get_or_insert((Instant::now() + REPORT_TIME, SIGTERM));
        }
    }
}

fn shell_status(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8
}

fn describe(status: ExitStatus) -> String {
    match status.signal().map(|signal| signal_name(signal).ok_or(signal)) {
        Some(Ok(name)) => format!("was killed by {name}"),
        Some(Err(number)) => format!("was killed by signal {number}"),
        None => format!("exited with status {}", shell_status(status)),
    }
}
