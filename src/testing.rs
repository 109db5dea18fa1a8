//! Runs ranks as threads of one process, over real links, for tests of code that uses a [`Group`].
//!
//! ```
//! use allhands::{Op, Transport, testing::Harness};
//!
//! let sums = Harness::new(4).configure(|builder| builder.transport(Transport::Tcp)).run(|group| {
//!     let mut value = [group.rank() as u32];
//!     group.all_reduce(&mut value, Op::Sum).unwrap();
//!     value[0]
//! });
//! assert_eq!(sums, [6; 4]);
//! ```

use std::cell::RefCell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use crossbeam::channel;
use parking_lot::{Condvar, Mutex};

use crate::error::list;
use crate::store::MemoryStore;
use crate::unwind::panic_text;
use crate::{Builder, Group};

/// How long the other ranks get to end once one has panicked or hung.
const GRACE: Duration = Duration::from_secs(5);

/// Runs `body` on each of `ranks` ranks with the default [`Harness`], and returns what each returned.
pub fn run<T: Send + 'static>(ranks: usize, body: impl Fn(Group) -> T + Send + Sync + 'static) -> Vec<T> {
    Harness::new(ranks).run(body)
}

/// Waits for every rank that is still in its body to call this too. It uses no link, so it works on a group that has
/// failed, and leaves no trace in the group's calls.
///
/// # Panics
/// On a thread that is not a rank of a harness.
pub fn barrier() {
    let stage = STAGE.with_borrow(Clone::clone).expect("testing::barrier is for the ranks of a harness");
    stage.meet();
}

/// A job of threads.
#[derive(Clone)]
#[must_use]
pub struct Harness {
    ranks: usize,
    hosts: Option<Vec<usize>>,
    deadline: Duration,
    configure: Arc<dyn Fn(Builder) -> Builder + Send + Sync>,
}

impl Harness {
    /// A job of `ranks` ranks on one host, with a deadline of two minutes.
    pub fn new(ranks: usize) -> Self {
        Self { ranks, hosts: None, deadline: Duration::from_secs(120), configure: Arc::new(|builder| builder) }
    }

    /// A job whose rank r pretends to be on host `hosts[r]`. Ranks of different hosts use TCP.
    pub fn on_hosts(hosts: &[usize]) -> Self {
        Self { hosts: Some(hosts.into()), ..Self::new(hosts.len()) }
    }

    /// Passes each rank's builder through `configure`.
    pub fn configure(self, configure: impl Fn(Builder) -> Builder + Send + Sync + 'static) -> Self {
        Self { configure: Arc::new(configure), ..self }
    }

    /// How long the job may take before it counts as hung.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Runs `body` on every rank, and returns what each returned. Ranks start together, and none leaves the group
    /// before all bodies have ended, unless its body closes the group.
    ///
    /// # Panics
    /// With the rank and the message of the first body that panics; and, naming the ranks that are still running, when
    /// the deadline passes. Either way the group is aborted, and a thread that still does not end is left behind.
    pub fn run<T: Send + 'static>(&self, body: impl Fn(Group) -> T + Send + Sync + 'static) -> Vec<T> {
        assert!(self.ranks > 0, "a job needs at least one rank");
        let (body, store) = (Arc::new(body), Arc::new(MemoryStore::new()));
        let stage = Arc::new(Stage {
            cast: Mutex::new(Cast { playing: self.ranks, ..Cast::default() }),
            changed: Condvar::new(),
        });
        let (sender, outcomes) = channel::unbounded();
        let mut threads = Vec::new();
        for rank in 0..self.ranks {
            let mut builder = (self.configure)(Group::builder(rank, self.ranks).store(store.clone()));
            builder.plan.hosts = self.hosts.clone();
            let (body, stage, sender) = (body.clone(), stage.clone(), sender.clone());
            let play = move || _ = sender.send((rank, stage.play(rank, builder, &*body)));
            threads.push(thread::Builder::new().name(format!("rank {rank}")).spawn(play).expect("cannot start a rank"));
        }

        let mut results: Vec<Option<Option<T>>> = (0..self.ranks).map(|_| None).collect();
        let (start, mut deadline) = (Instant::now(), self.deadline);
        for _ in 0..self.ranks {
            let (rank, result) = loop {
                if let Ok(outcome) = outcomes.recv_timeout(Duration::from_millis(100)) {
                    break outcome;
                }
                let mut cast = stage.cast.lock();
                match (&cast.failure, start.elapsed() >= deadline) {
                    (Some(failure), true) => panic!("{failure}"),
                    (Some(_), false) => deadline = deadline.min(start.elapsed() + GRACE),
                    (None, false) => {}
                    (None, true) => {
                        let running: Vec<_> = (0..self.ranks).filter(|rank| !cast.ended.contains(rank)).collect();
                        cast.fail(format!("the job hung: after {:?}, {} had not ended", self.deadline, list(&running)));
                        deadline += GRACE;
                    }
                }
            };
            results[rank] = Some(result);
        }
        threads.into_iter().for_each(|thread| _ = thread.join());
        if let Some(failure) = &stage.cast.lock().failure {
            panic!("{failure}");
        }
        results.into_iter().flatten().flatten().collect()
    }
}

impl fmt::Debug for Harness {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Harness");
        fields.field("ranks", &self.ranks).field("hosts", &self.hosts).finish_non_exhaustive()
    }
}

thread_local! {
    static STAGE: RefCell<Option<Arc<Stage>>> = const { RefCell::new(None) };
}

/// Keeps `group` open until this rank's body has ended. Were a panic to close a subgroup on its way up, the other ranks
/// could fail, and be reported, before the rank that is to blame.
pub(crate) fn hold(group: &Group) {
    if let Ok(Some(stage)) = STAGE.try_with(|stage| stage.borrow().clone()) {
        stage.cast.lock().groups.push((thread::current().id(), group.clone()));
    }
}

/// What the ranks of one run share.
struct Stage {
    cast: Mutex<Cast>,
    changed: Condvar,
}

#[derive(Default)]
struct Cast {
    /// How many ranks are in their bodies, how many of those are at the barrier, and how often it has opened.
    playing: usize,
    waiting: usize,
    openings: u64,
    ended: Vec<usize>,
    /// The groups to abort on a failure, each with the thread that is to close it.
    groups: Vec<(ThreadId, Group)>,
    failure: Option<String>,
}

impl Stage {
    fn play<T>(self: &Arc<Self>, rank: usize, builder: Builder, body: &dyn Fn(Group) -> T) -> Option<T> {
        STAGE.set(Some(self.clone()));
        let group = builder.connect();
        let result = group.clone().map_err(|error| format!("could not connect: {error}")).and_then(|group| {
            // A handle that is dropped by a panic would fail the others' calls before this rank has told its story.
            let group = group.ignoring_panics();
            hold(&group);
            self.meet();
            catch_unwind(AssertUnwindSafe(|| body(group))).map_err(|panic| format!("panicked: {}", panic_text(&*panic)))
        });

        let mut cast = self.cast.lock();
        if let Err(text) = &result {
            cast.fail(format!("rank {rank} {text}"));
        }
        cast.playing -= 1;
        cast.ended.push(rank);
        self.changed.notify_all();
        self.changed.wait_while(&mut cast, |cast| cast.playing > 0 && cast.failure.is_none());
        // Closing may wait for a peer to close, so each rank must close its own.
        let groups: Vec<_> = cast.groups.extract_if(.., |(owner, _)| *owner == thread::current().id()).collect();
        drop(cast);
        STAGE.take();
        drop(groups);
        drop(group);
        result.ok()
    }

    fn meet(&self) {
        let mut cast = self.cast.lock();
        let openings = cast.openings;
        cast.waiting += 1;
        self.changed.wait_while(&mut cast, |cast| cast.openings == openings && cast.waiting < cast.playing);
        if cast.openings == openings {
            (cast.waiting, cast.openings) = (0, openings + 1);
            self.changed.notify_all();
        }
    }
}

impl Cast {
    /// Records the first failure, and unblocks every rank's calls.
    fn fail(&mut self, failure: String) {
        self.groups.iter().for_each(|(_, group)| group.abort(&failure));
        self.failure.get_or_insert(failure);
    }
}
