//! Decides which thread runs a group's calls.
//!
//! A blocking call runs on its caller's thread, after whatever was started before it: there is no hand-off. A started
//! call waits in a queue for the progress thread, or for any caller that comes to wait, who then takes over in
//! mid-call. Calls are numbered as they begin, under the engine's lock, which is therefore the order they were made in.

mod backoff;
mod callback;
mod closing;
mod collectives;
mod inspection;
mod messages;
mod runtime;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::time::{Duration, Instant};

use allhands_algorithms::Topology;
use allhands_transport::{Fault, Membership, fork, net};
use crossbeam::queue::SegQueue;
use parking_lot::Mutex;

use self::collectives::{Queued, Seat};
pub(crate) use self::runtime::{Interrupt, Runtime};
use crate::collective::{Caller, Counters, Engine, Planner, hosts};
use crate::completion::Completion;
use crate::device;
use crate::error::{Names, Reporter};
use crate::insight::Meter;
use crate::insight::timeline::Track;
use crate::message::Matcher;
use crate::settings::Settings;
use crate::{Algorithm, Error, ErrorKind, Received, Result};

/// How often a waiting caller asks whether it has been interrupted.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(100);
/// Staging has an input and an output window for twice the four segments that may be in flight.
const WINDOWS: usize = 16;

/// One rank's state in one group, shared by its handles, its [`Work`](crate::Work) and the progress thread.
pub(crate) struct Driver {
    pub caller: Caller,
    pub reporter: Reporter,
    pub runtime: Arc<Runtime>,
    pub settings: Settings,
    is_internal: bool,
    cache_counters: Arc<Counters>,
    meter: Arc<Meter>,
    /// The first error that a call has met.
    failure: Mutex<Option<Error>>,
    /// For each list of members, how many subgroups with it have been entered.
    pub attempts: Mutex<HashMap<Vec<usize>, u64>>,
    last_algorithm: AtomicU8,

    /// Empty once the group is closed.
    seat: Mutex<Option<Seat>>,
    queue: SegQueue<Queued>,
    /// The started collectives that have not ended.
    outstanding: AtomicUsize,
    /// The callers that want the seat. The progress thread leaves it to them.
    contenders: AtomicUsize,

    /// Made on first use.
    matcher: Mutex<Option<Matcher>>,
    /// The buffers of detached calls, which are kept for a user's thread to drop.
    orphans: Mutex<Vec<Orphan>>,
    closed: AtomicBool,
    generation: u64,
}

type Orphan = (Arc<Completion>, Box<dyn Any + Send>);

/// The two kinds of call, which never wait for each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Collective,
    Message,
}

impl Driver {
    /// Sets up a group that the endpoint has entered. From now on it must be closed.
    pub fn new(
        runtime: &Arc<Runtime>,
        membership: Arc<Membership>,
        settings: Settings,
        is_internal: bool,
    ) -> Result<Arc<Self>> {
        let (members, rank) = (membership.members(), membership.rank());
        let slice_bytes = allhands_transport::MAX_FRAME_BYTES.min(settings.pinned_memory / WINDOWS);
        let caller = Caller { rank, size: members.len(), slice_bytes };
        let crowded = members.iter().any(|&member| runtime.core_shares[member] == 0);
        let hosts = hosts(&runtime.roster, members);
        let topology = Topology::new(&hosts, runtime.roster.shares_memory_within_hosts(members), crowded);
        let (costs, forced, reproducible) = (runtime.costs.clone(), settings.algorithm, settings.reproducible);
        let narrowing_hosts = (settings.bf16_between_hosts && topology.hosts() > 1).then_some(hosts);
        // The kernel's single copy does not speed up with more threads as two plain ones do.
        let lends = runtime.pool.threads() <= 2;
        let planner = Planner { caller, topology, costs, forced, reproducible, lends, narrowing_hosts };

        let (endpoint, group) = (runtime.endpoint.clone(), membership.clone());
        let reporter = Reporter {
            names: Names {
                roster: runtime.roster.clone(),
                membership: membership.clone(),
                group: settings.name.clone(),
            },
            report: Arc::new(move |report| endpoint.report(&group, report)),
        };
        let staging_bytes = settings.pinned_memory.min(WINDOWS * slice_bytes);
        let mesh = runtime.mesh(&membership, &settings, net::Lane::Collective, staging_bytes).map_err(|error| {
            reporter.fail(Fault::exhausted(rank, "setting up the group", &error));
            (reporter.report)(allhands_transport::watch::Report::Closed);
            Error::system("set up a group", &error)
        })?;
        let mut engine = Engine::new(mesh, planner, settings.cache_entries, reporter.clone());
        engine.staging = device::Options::new(&settings, engine.cache.counters().pinned_bytes.clone());
        let backlog = runtime.backlog.as_ref().filter(|_| !is_internal);
        let track = backlog.map(|backlog| Track::new(backlog, reporter.names.clone()));
        let meter = Arc::new(Meter::new(membership.clone(), settings.timing, track));
        let driver = Arc::new(Self {
            caller,
            reporter,
            runtime: runtime.clone(),
            settings,
            is_internal,
            cache_counters: engine.cache.counters(),
            meter,
            failure: Mutex::default(),
            attempts: Mutex::default(),
            last_algorithm: u8::MAX.into(),
            seat: Mutex::new(Some(Seat::new(engine))),
            queue: SegQueue::new(),
            outstanding: 0.into(),
            contenders: 0.into(),
            matcher: Mutex::default(),
            orphans: Mutex::default(),
            closed: false.into(),
            generation: fork::generation(),
        });
        runtime.add(&driver);
        Ok(driver)
    }

    #[inline]
    pub fn membership(&self) -> &Arc<Membership> {
        &self.reporter.names.membership
    }

    pub fn last_algorithm(&self) -> Option<Algorithm> {
        let last = self.last_algorithm.load(Relaxed);
        Algorithm::ALL.iter().copied().find(|&algorithm| algorithm as u8 == last)
    }

    /// Waits for a started call until `deadline`, helping with the work. Without a deadline it can be interrupted.
    pub fn wait(&self, completion: &Completion, lane: Lane, deadline: Option<Instant>) {
        if completion.is_done() || self.is_inherited() {
            return;
        }
        if let Err(error) = self.check_not_calling_back("wait for a call") {
            // No error can be returned while the call has its buffers.
            return assert!(deadline.is_some(), "{error}");
        }
        match lane {
            Lane::Collective => self.help_collectives(completion, deadline),
            Lane::Message => self.help_messages(completion, deadline),
        }
        while !completion.is_done() {
            let Some(nap) = self.nap(deadline) else { return };
            completion.sleep(self.stand_in(nap));
        }
    }

    /// The result of a started call that is done.
    #[inline]
    pub fn result(&self, completion: &Completion) -> Result<Received> {
        completion.result().inspect_err(|error| self.note_failure(error))
    }

    /// Keeps the buffers of a detached call until it has ended.
    pub fn adopt(&self, completion: Arc<Completion>, buffers: Box<dyn Any + Send>) {
        self.orphans.lock().push((completion, buffers));
    }

    /// Fails the group on all ranks, blaming this one, and with it the subgroups that are waiting to form.
    pub fn abort(&self, kind: ErrorKind, did: &str) {
        if !self.is_inherited() && self.runtime.has(self) {
            // They are listed first, since a caller that the abort unblocks may at once form another.
            let forming = self.runtime.forming_from(self);
            self.reporter.raise(kind, did);
            forming.iter().for_each(|child| _ = child.reporter.raise(kind, did));
        }
    }

    /// For a caller that waits outside the engine: whether the group has failed, as an interruption makes it.
    #[cfg(feature = "cuda-unversioned")]
    pub fn has_failed(&self, last_look: &mut Instant) -> bool {
        if last_look.elapsed() >= INTERRUPT_INTERVAL {
            self.nap(None);
            *last_look = Instant::now();
        }
        self.membership().fault().is_some()
    }

    /// Whether this process is a fork of the one that made the group. There, no lock may be taken and nothing freed.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.is_inherited() {
            let text = "this group belongs to the process that this one was forked from; form a new group instead";
            return Err(Error::new(ErrorKind::Forked, [], text));
        }
        Ok(())
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        self.check_process()?;
        if self.closed.load(SeqCst) { Err(self.closed_error()) } else { Ok(()) }
    }

    #[cold]
    fn closed_error(&self) -> Error {
        Error::new(ErrorKind::Closed, [], format!("rank {} has closed this group", self.caller.rank))
    }

    /// Drops the buffers of the detached calls that have ended.
    fn bury_orphans(&self) {
        // They are dropped after the lock, since a buffer's owner may be another `Work`.
        let ended: Vec<_> = self.orphans.lock().extract_if(.., |(completion, _)| completion.is_done()).collect();
        if !ended.is_empty() {
            device::drop_keeping_context(ended);
        }
    }

    /// How long a waiting caller may sleep, unless `deadline` has come. If there is none and the user's hook asks for
    /// it, this aborts the group, which ends the wait.
    fn nap(&self, deadline: Option<Instant>) -> Option<Duration> {
        if let Some(deadline) = deadline {
            return deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        }
        let _callback = self.source().enter();
        // A panic must not unwind through a call that still uses its caller's memory.
        if catch_unwind(AssertUnwindSafe(&*self.runtime.interrupt)).unwrap_or(true) {
            self.reporter.raise(ErrorKind::Aborted, "was interrupted");
        }
        Some(INTERRUPT_INTERVAL)
    }
}
