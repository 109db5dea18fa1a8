//! Starts ranks on this host and sees them to their end.

mod cores;
mod family;
mod port;
mod relay;
mod restarts;

use std::ffi::{OsString, c_int};
use std::io::{self, IsTerminal, PipeWriter, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{emulate_default_handler, signal_name};

use self::family::Family;
use self::port::Port;
use self::relay::{Relay, Stream};
use self::restarts::Restarts;
use crate::status::SUCCESS;

/// How long the ranks have to end by themselves after one has failed. Those that use allhands name the cause.
const REPORT_TIME: Duration = Duration::from_millis(500);
/// How long they then have between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(3);
/// The signals that ask a job to end.
const ENDING: [c_int; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
// A shell's statuses for a program that it cannot start.
const NOT_STARTED: u8 = 126;
const NOT_FOUND: u8 = 127;

/// A job on this host.
pub struct Launch {
    pub command: Vec<OsString>,
    pub ranks: usize,
    /// Whether the other ranks go on when one fails.
    pub keep_going: bool,
    /// How many times in all a rank that fails is started again, as a newcomer to the running job.
    pub restarts: usize,
    /// Whether each line of output gets its rank in front. Otherwise ranks write straight to this process's output.
    pub labels: bool,
    /// Whether each rank is pinned to a share of the cores, if there are enough.
    pub bind: bool,
}

enum Event {
    Signal(c_int),
    OutputEnded,
}

impl Launch {
    /// Returns the status of the first rank that failed, once nothing that the ranks started is left.
    pub fn run(&self) -> Result<u8> {
        let mut family = Family::new().context("cannot start the ranks")?;
        let (sender, events) = mpsc::channel();
        catch_signals(sender.clone())?;

        let port = Port::reserve().context("cannot find a free port")?;
        let mut relay = Relay::default();
        let (mut pids, mut restarts) = (Vec::new(), Restarts::new(self.restarts)?);
        for (rank, mut command) in self.commands(port.number)?.into_iter().enumerate() {
            restarts.prepare(&mut command);
            match self.spawn(rank, &mut command, &family, &mut relay) {
                Ok(pid) => pids.push(pid),
                Err(error) => {
                    _ = writeln!(io::stderr(), "allhands: cannot start {:?} as rank {rank}: {error}", self.command[0]);
                    return Ok(if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { NOT_STARTED });
                }
            }
            restarts.keep(command);
        }
        // Through the relay, a notice neither lands inside a rank's line nor overtakes its last words.
        let notices = relay.pipe(Stream::Error, "allhands: ".into())?;
        let relaying = thread::Builder::new().spawn(move || relay.run())?;

        let status = self.supervise(&mut family, &pids, &mut restarts, &events, notices);
        drop((family, restarts));
        // Whatever reads the output may take its time, but must not make this process deaf.
        thread::Builder::new().spawn(move || {
            _ = relaying.join();
            _ = sender.send(Event::OutputEnded);
        })?;
        events.iter().find(|event| !matches!(event, Event::Signal(signal) if !ENDING.contains(signal)));
        Ok(status)
    }

    fn commands(&self, port: u16) -> Result<Vec<Command>> {
        let (program, args) = self.command.split_first().context("there is no program to start")?;
        let token = token()?;
        let shares = if self.bind { cores::shares(self.ranks) } else { Vec::new() };
        // Left alone, OpenMP would start a thread for every core in every rank.
        let threads = given("OMP_NUM_THREADS").unwrap_or_else(|| cores::threads_each(self.ranks).to_string().into());

        let command = |rank: usize| {
            let mut command = Command::new(program);
            command.args(args);
            command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
            command.envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, self.ranks.to_string())));
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string()).env("ALLHANDS_TOKEN", &token);
            // Left by an outer launcher, these would send the ranks to its job.
            command.env_remove("ALLHANDS_ADDR").env_remove("ALLHANDS_JOIN").env_remove("TORCHELASTIC_USE_AGENT_STORE");
            // Python holds back what it prints to a pipe, and loses it when it is ended.
            command.env("PYTHONUNBUFFERED", env::var_os("PYTHONUNBUFFERED").unwrap_or("1".into()));
            command.env("OMP_NUM_THREADS", &threads);
            // Ranks are not in the terminal's foreground, so reading from it would stop them.
            if rank != 0 || io::stdin().is_terminal() {
                command.stdin(Stdio::null());
            }
            if let Some(share) = shares.get(rank) {
                allhands_transport::os::bind_to_cpus(&mut command, share);
            }
            command
        };
        Ok((0..self.ranks).map(command).collect())
    }

    fn spawn(&self, rank: usize, command: &mut Command, family: &Family, relay: &mut Relay) -> io::Result<u32> {
        if self.labels {
            command.stdout(relay.pipe(Stream::Output, format!("[{rank}] "))?);
            command.stderr(relay.pipe(Stream::Error, format!("[{rank}] "))?);
        }
        family.spawn(command)
    }

    fn supervise(
        &self,
        family: &mut Family,
        pids: &[u32],
        restarts: &mut Restarts,
        events: &Receiver<Event>,
        mut notices: PipeWriter,
    ) -> u8 {
        let mut running = pids.len();
        // The second is of a rank that was restarted. It counts unless some rank succeeds after it.
        let (mut failure, mut restarted_failure) = (None, None);
        let (mut pids, mut was_asked_to_end, mut has_crashed) = (pids.to_vec(), false, false);
        let mut next_blow: Option<(Instant, c_int)> = None;
        while running > 0 {
            let patience = next_blow.map_or(Duration::MAX, |(time, _)| time.saturating_duration_since(Instant::now()));
            match events.recv_timeout(patience) {
                Ok(Event::Signal(SIGCHLD) | Event::OutputEnded) => {}
                Ok(Event::Signal(SIGINT)) if was_asked_to_end => family.signal(SIGKILL),
                Ok(Event::Signal(signal)) => {
                    was_asked_to_end |= ENDING.contains(&signal);
                    family.signal(signal);
                    if signal == SIGTSTP {
                        _ = emulate_default_handler(signal);
                    }
                }
                Err(_) => {
                    if let Some((_, signal)) = next_blow.take() {
                        family.signal(signal);
                        next_blow = Some((Instant::now() + GRACE, SIGKILL));
                    }
                }
            }

            while let Some((pid, status)) = family.reap() {
                let Some(rank) = pids.iter().position(|&started| started == pid) else { continue };
                // An orphan may be given the same id later.
                (pids[rank], running) = (0, running - 1);
                // Ranks are not reaped in the order they ended, so one that crashed may come after one that it failed.
                let is_untouched = !was_asked_to_end && !matches!(next_blow, Some((_, SIGKILL)));
                let is_crash = status.signal().is_some() && is_untouched;
                restarted_failure.take_if(|_| status.success());
                if status.success() || next_blow.is_some() && !is_crash {
                    continue;
                }
                if restarts.came_too_late(rank) {
                    _ = writeln!(notices, "rank {rank} (pid {pid}) was restarted too late to be admitted");
                    continue;
                }
                if running > 0 && !was_asked_to_end && next_blow.is_none() {
                    match restarts.restart(rank, family) {
                        Some(Ok(new)) => {
                            _ = writeln!(notices, "rank {rank} (pid {pid}) {}; restarting it", describe(status));
                            restarted_failure.get_or_insert(shell_status(status));
                            (pids[rank], running) = (new, running + 1);
                            continue;
                        }
                        Some(Err(error)) => _ = writeln!(notices, "cannot restart rank {rank}: {error}"),
                        None => {}
                    }
                }
                if failure.is_none() || is_crash && !has_crashed && !self.keep_going {
                    failure = Some(shell_status(status));
                }
                has_crashed |= is_crash;
                // This program's own ranks have said why they exit.
                if self.labels || status.signal().is_some() && !was_asked_to_end {
                    _ = writeln!(notices, "rank {rank} (pid {pid}) {}", describe(status));
                }
                if !self.keep_going {
                    next_blow.get_or_insert((Instant::now() + REPORT_TIME, SIGTERM));
                }
            }
        }
        failure.or(restarted_failure).unwrap_or(SUCCESS)
    }
}

fn catch_signals(events: Sender<Event>) -> io::Result<()> {
    let mut signals = Signals::new([SIGCHLD, SIGCONT, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2])?;
    // Under nohup the ranks must inherit its being ignored, which a handler would undo.
    if !is_ignored(SIGHUP) {
        signals.add_signal(SIGHUP)?;
    }
    thread::Builder::new()
        .spawn(move || signals.forever().try_for_each(|signal| events.send(Event::Signal(signal))))?;
    Ok(())
}

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills that in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// The value of a variable, unless it is unset or blank.
fn given(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.to_string_lossy().trim().is_empty())
}

/// The user's token, or else a random one.
fn token() -> Result<OsString> {
    if let Some(token) = given("ALLHANDS_TOKEN") {
        return Ok(token);
    }
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("cannot make a token: {error}"))?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)).into())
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
