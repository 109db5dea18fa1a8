//! Starts ranks on this host and sees them to their end.

mod cores;
mod port;
mod process_tree;
mod relay;
mod restarts;
mod supervisor;

use std::ffi::{OsString, c_int};
use std::io::{self, IsTerminal, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use self::port::Port;
use self::process_tree::ProcessTree;
use self::relay::{Relay, Stream};
use self::restarts::Restarts;
use self::supervisor::{ENDING, Event, Policy, Supervisor};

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

impl Launch {
    /// Returns the status of the first rank that failed, once nothing that the ranks started is left.
    pub fn run(&self) -> Result<u8> {
        let processes = ProcessTree::new().context("cannot start the ranks")?;
        let (sender, events) = mpsc::channel();
        catch_signals(sender.clone())?;

        let port = Port::reserve().context("cannot find a free port")?;
        let mut relay = Relay::default();
        let (mut pids, mut restarts) = (Vec::new(), Restarts::new(self.restarts)?);
        for (rank, mut command) in self.commands(port.number)?.into_iter().enumerate() {
            restarts.prepare(&mut command);
            match self.spawn(rank, &mut command, &processes, &mut relay) {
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

        let policy = Policy { keep_going: self.keep_going, reports_every_failure: self.labels };
        let status = Supervisor::new(policy, processes, pids, restarts, notices).run(&events);
        // Whatever reads the output may take its time, and a signal must still end this process meanwhile.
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

    fn spawn(&self, rank: usize, command: &mut Command, processes: &ProcessTree, relay: &mut Relay) -> io::Result<u32> {
        if self.labels {
            command.stdout(relay.pipe(Stream::Output, format!("[{rank}] "))?);
            command.stderr(relay.pipe(Stream::Error, format!("[{rank}] "))?);
        }
        processes.spawn(command)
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
