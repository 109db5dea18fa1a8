//! A test's hold on its ranks: it tells each what to do, hears how that went, and kills or stops it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use allhands::ErrorKind;
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use crate::rank::{MARK, Order, Rank, Reply, Step};

/// Whatever takes this long has hung. Calls time out much later, so no timeout stands in for a missed failure.
pub const GENEROUS: Duration = Duration::from_secs(60);
/// Time for a step that cannot reply to get under way. No test fails if it is too short.
pub const MOMENT: Duration = Duration::from_millis(300);
/// The values of `ALLHANDS_TRANSPORT` for TCP and for shared memory.
pub const TRANSPORTS: [&str; 2] = ["tcp", "auto"];

/// The processes of a job. Dropping it kills them.
pub struct Job {
    processes: Vec<Process>,
    transport: String,
    /// Where rank 0 serves the store.
    pub address: SocketAddr,
    /// Holds each rank's output.
    pub folder: TempDir,
    /// When the latest order or signal was sent.
    since: SystemTime,
    /// Bound but not listening, which keeps the port from other tests and leaves it to the store.
    _reservation: Socket,
}

struct Process {
    child: Child,
    line: BufReader<UnixStream>,
}

/// Runs `test` on every case at once, so that their waits overlap.
pub fn side_by_side<C: Send, T: Send>(cases: impl IntoIterator<Item = C>, test: impl Fn(C) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = cases.into_iter().map(|case| scope.spawn(|| test(case))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a case failed")).collect()
    })
}

/// Runs `test` on a job of `size` ranks over each transport.
pub fn on_each_transport<T: Send>(size: usize, test: impl Fn(&mut Job) -> T + Sync) -> Vec<T> {
    side_by_side(TRANSPORTS, |transport| test(&mut Job::new(size, transport)))
}

impl Job {
    /// A job whose group has formed.
    pub fn new(size: usize, transport: &str) -> Self {
        Self::spawn(size, transport, |_, _| {}).connected()
    }

    /// Starts the processes, each once `prepare` has seen its command. They join no group yet.
    pub fn spawn(size: usize, transport: &str, prepare: impl Fn(usize, &mut Command)) -> Self {
        let reservation = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        reservation.set_reuse_address(true).unwrap();
        reservation.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        let address = reservation.local_addr().unwrap().as_socket().unwrap();
        let folder = TempDir::new().unwrap();

        let (processes, transport, since) = (Vec::new(), transport.into(), SystemTime::now());
        let mut job = Self { processes, transport, address, folder, since, _reservation: reservation };
        job.processes = (0..size).map(|rank| job.start(rank, size, |command| prepare(rank, command))).collect();
        job
    }

    /// Kills the process of `rank`, and starts another in its place.
    pub fn restart(&mut self, rank: usize, prepare: impl FnOnce(&mut Command)) {
        let process = self.start(rank, self.processes.len(), prepare);
        let Process { mut child, .. } = std::mem::replace(&mut self.processes[rank], process);
        let _ = child.kill();
        child.wait().unwrap();
    }

    fn start(&self, rank: usize, size: usize, prepare: impl FnOnce(&mut Command)) -> Process {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(GENEROUS)).unwrap();
        let output = File::create(self.folder.path().join(rank.to_string())).unwrap();
        let mut command = Command::new("/proc/self/exe");
        command.args(["rank::serve", "--exact", "--ignored", "--nocapture", "--test-threads=1"]);
        command.env_clear().env(MARK, "1").env("ALLHANDS_TRANSPORT", &self.transport).env("ALLHANDS_LOG", "warn");
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", self.address.port().to_string());
        command.current_dir(&self.folder).env("TMPDIR", self.folder.path());
        command.stdin(OwnedFd::from(theirs)).stdout(output.try_clone().unwrap()).stderr(output);
        prepare(&mut command);
        Process { child: command.spawn().unwrap(), line: BufReader::new(ours) }
    }

    /// As [`spawn`](Self::spawn), with the same variables for all.
    pub fn with_variables(size: usize, transport: &str, variables: &[(&str, impl AsRef<OsStr>)]) -> Self {
        Self::spawn(size, transport, |_, command| _ = command.envs(variables.iter().map(|(name, value)| (name, value))))
    }

    pub fn connected(mut self) -> Self {
        self.run(self.all(), Rank::connect);
        self
    }

    pub fn all(&self) -> Vec<usize> {
        self.all_but(&[])
    }

    pub fn all_but(&self, excepted: &[usize]) -> Vec<usize> {
        (0..self.processes.len()).filter(|rank| !excepted.contains(rank)).collect()
    }

    pub fn pid(&self, rank: usize) -> u32 {
        self.processes[rank].child.id()
    }

    /// All that `rank` has printed and logged.
    pub fn output(&self, rank: usize) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join(rank.to_string())).unwrap()).into()
    }

    /// Has `ranks` begin `step`, after their earlier ones.
    pub fn tell(&mut self, ranks: impl AsRef<[usize]>, step: Step) {
        self.tell_with(ranks, 0, step);
    }

    /// As [`tell`](Self::tell), with a value for [`Rank::number`].
    pub fn tell_with(&mut self, ranks: impl AsRef<[usize]>, number: usize, step: Step) {
        self.start_clock();
        let order = serde_json::to_string(&Order::new(step, number)).unwrap() + "\n";
        for &rank in ranks.as_ref() {
            self.processes[rank].line.get_mut().write_all(order.as_bytes()).unwrap();
        }
    }

    /// Has `ranks` run `step`, which must succeed. Returns how long the slowest took.
    #[track_caller]
    pub fn run(&mut self, ranks: impl AsRef<[usize]>, step: Step) -> Duration {
        self.tell(&ranks, step);
        self.succeed(ranks)
    }

    /// The reply of `rank` to its oldest step.
    #[track_caller]
    pub fn hear(&mut self, rank: usize) -> Reply {
        let mut line = String::new();
        let outcome = self.processes[rank].line.read_line(&mut line);
        assert!(outcome.as_ref().is_ok_and(|&bytes| bytes > 0), "rank {rank} has hung or ended: {outcome:?}");
        serde_json::from_str(&line).unwrap()
    }

    /// Checks that `ranks` finish their steps. Returns how long the slowest took after the latest order or signal.
    #[track_caller]
    pub fn succeed(&mut self, ranks: impl AsRef<[usize]>) -> Duration {
        let mut slowest = Duration::ZERO;
        for &rank in ranks.as_ref() {
            let reply = self.hear(rank);
            assert!(reply.failure.is_none(), "rank {rank} got {:?}", reply.failure);
            slowest = slowest.max(self.delay(&reply));
        }
        slowest
    }

    /// As [`succeed`](Self::succeed), for steps that fail with `kind`, blame `culprits` and say all of `phrases`.
    #[track_caller]
    pub fn fail(
        &mut self,
        ranks: impl AsRef<[usize]>,
        kind: ErrorKind,
        culprits: &[usize],
        phrases: &[&str],
    ) -> Duration {
        self.fail_with_any(ranks, kind, &[culprits], phrases)
    }

    /// As [`fail`](Self::fail), where there are several right ways to blame.
    #[track_caller]
    pub fn fail_with_any(
        &mut self,
        ranks: impl AsRef<[usize]>,
        kind: ErrorKind,
        blames: &[&[usize]],
        phrases: &[&str],
    ) -> Duration {
        let mut slowest = Duration::ZERO;
        for &rank in ranks.as_ref() {
            let reply = self.hear(rank);
            let is_right = reply.failure.as_ref().is_some_and(|failure| {
                failure.kind == format!("{kind:?}")
                    && blames.contains(&&failure.ranks[..])
                    && phrases.iter().all(|phrase| failure.text.contains(phrase))
            });
            assert!(is_right, "rank {rank} got {:?}, not {kind:?} of {blames:?} with {phrases:?}", reply.failure);
            println!("{kind:?}: {}", reply.failure.as_ref().unwrap().text);
            slowest = slowest.max(self.delay(&reply));
        }
        slowest
    }

    /// Counts delays from now.
    pub fn start_clock(&mut self) {
        self.since = SystemTime::now();
    }

    pub fn signal(&mut self, rank: usize, signal: libc::c_int) {
        self.start_clock();
        assert!(self.processes[rank].child.try_wait().unwrap().is_none(), "rank {rank} has ended");
        // SAFETY: the child has not been reaped, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.pid(rank) as libc::pid_t, signal) }, 0);
    }

    /// Returns once every thread of `rank` has stopped.
    pub fn stop(&mut self, rank: usize) {
        self.signal(rank, libc::SIGSTOP);
        let is_running =
            |task: fs::DirEntry| fs::read_to_string(task.path().join("stat")).is_ok_and(|stat| !stat.contains(") T "));
        while fs::read_dir(format!("/proc/{}/task", self.pid(rank))).unwrap().flatten().any(is_running) {
            thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn kill(&mut self, rank: usize) {
        self.signal(rank, libc::SIGKILL);
    }

    #[track_caller]
    pub fn exit_status(&mut self, rank: usize) -> ExitStatus {
        let start = Instant::now();
        loop {
            if let Some(status) = self.processes[rank].child.try_wait().unwrap() {
                return status;
            }
            assert!(start.elapsed() < GENEROUS, "rank {rank} does not end");
            thread::sleep(Duration::from_millis(5));
        }
    }

    /// How long after the latest order or signal `reply` came.
    pub fn delay(&self, reply: &Reply) -> Duration {
        reply.at.duration_since(self.since).unwrap_or_default()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if thread::panicking() {
            for rank in self.all() {
                // A rank often hangs because another has failed, whose reply the test had not come to.
                let (line, mut unheard) = (&mut self.processes[rank].line, String::new());
                let _ = line.get_ref().set_nonblocking(true).and_then(|()| line.read_to_string(&mut unheard));
                eprintln!("--- rank {rank}: {}\n{unheard}", self.output(rank).trim());
            }
        }
        // Neither fails except for a process that has ended.
        self.processes.iter_mut().for_each(|process| _ = process.child.kill());
        self.processes.iter_mut().for_each(|process| _ = process.child.wait());
    }
}
