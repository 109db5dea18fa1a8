//! What all groups of one rank share: the endpoint, the progress thread and the thread pool.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use allhands_algorithms::CostModel;
use allhands_transport::net::{Connector, Lane};
use allhands_transport::roster::{Cores, Roster};
use allhands_transport::{Endpoint, ForeignPool, Membership, Mesh, MeshOptions, ThreadPool};
use parking_lot::Mutex;

use super::backoff::WORKER_SPIN;
use super::holds::Holds;
use super::worker::Worker;
use crate::error::Reporter;
use crate::insight::timeline::Backlog;
use crate::settings::Settings;
use crate::{Error, Result, unwind};

/// Unless told otherwise, a rank uses no more of its spare cores than this. Memory cannot feed many more.
const MOST_THREADS: usize = 8;
/// Clouds cap a single flow at a quarter or so of what a host may send.
const STREAMS: usize = 4;

/// Set once the process has begun to exit. A user's code may then belong to an interpreter that has shut down.
pub(super) static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Says whether a waiting caller should give up. See [`Builder::interrupt`](crate::Builder::interrupt).
pub(crate) type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;

/// What a rank's program has lent the library.
#[derive(Clone)]
pub(crate) struct Hooks {
    pub interrupt: Interrupt,
    pub is_interrupt_reentrant: bool,
    pub foreign_pool: Option<Arc<dyn ForeignPool>>,
}

/// Whom a group is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    User,
    /// A user's too, but its collectives are only captured in graphs, and run when those are replayed.
    #[cfg_attr(not(feature = "cuda-unversioned"), allow(dead_code))]
    Graphs,
    /// It carries the timeline. It is not on the timeline itself, and it is closed after the last user's group.
    Internal,
}

/// Lives from the first group's forming to the last one's close.
pub(crate) struct Runtime {
    pub endpoint: Arc<Endpoint>,
    pub roster: Arc<Roster>,
    pub costs: CostModel,
    pub interrupt: Interrupt,
    /// See [`Builder::reentrant_interrupt`](crate::Builder::reentrant_interrupt).
    pub is_interrupt_reentrant: bool,
    /// For each rank of the roster, how many cores it can count on.
    pub core_shares: Vec<usize>,
    /// Whether this rank has no core to itself.
    pub crowded: bool,
    pub pool: Arc<ThreadPool>,
    /// What the groups have noted for the timeline, if there is one.
    pub backlog: Option<Arc<Backlog>>,
    /// Set once a call on any of the user's groups has met a recoverable error. It outlasts that group's close.
    pub(super) has_met_recoverable_error: AtomicBool,
    pub(super) worker: Arc<Worker>,
    pub(super) holds: Holds,
    groups: Mutex<OpenGroups>,
}

#[derive(Default)]
struct OpenGroups {
    /// The groups that have yet to finish closing.
    all: Vec<(Reporter, Purpose)>,
    /// What closes the internal one, if there is one.
    close_internal: Option<Box<dyn FnOnce() + Send>>,
}

impl Runtime {
    /// Starts the endpoint and the progress thread, and enters the group of all ranks.
    pub fn start(
        roster: Arc<Roster>,
        rank: usize,
        connector: Connector,
        settings: &Settings,
        costs: CostModel,
        Hooks { interrupt, is_interrupt_reentrant, foreign_pool }: Hooks,
    ) -> Result<(Arc<Self>, Arc<Membership>)> {
        let failed = |error| Error::system("start the endpoint", &error);
        let core_shares = Vec::from_iter(roster.cores().into_iter().map(Cores::share));
        let crowded = core_shares[rank] == 0;
        let worker = Arc::new(Worker::start("allhands-work", WORKER_SPIN, crowded).map_err(failed)?);
        let (endpoint, world) =
            Endpoint::start(roster.clone(), rank, connector, settings.silence_timeout, waker(&worker))
                .map_err(failed)?;
        let pool = ThreadPool::new(settings.threads.unwrap_or(core_shares[rank].min(MOST_THREADS)));
        let runtime = Self {
            endpoint: Arc::new(endpoint),
            roster,
            costs,
            interrupt,
            is_interrupt_reentrant,
            pool: Arc::new(pool.with_foreign_pool(foreign_pool, core_shares[rank])),
            core_shares,
            crowded,
            backlog: settings.timeline.as_ref().map(|_| Arc::new(Backlog::new())),
            has_met_recoverable_error: AtomicBool::new(false),
            worker,
            holds: Holds::default(),
            groups: Mutex::default(),
        };
        Ok((Arc::new(runtime), world))
    }

    /// A function that wakes the progress thread.
    pub fn waker(&self) -> Box<dyn Fn() + Send + Sync> {
        waker(&self.worker)
    }

    /// Has `close` called when the internal group is the only one left, which `close` must then close.
    pub fn close_internal_with(&self, close: impl FnOnce() + Send + 'static) {
        self.groups.lock().close_internal = Some(Box::new(close));
    }

    /// The user's groups that have yet to finish closing.
    pub fn users_groups(&self) -> Vec<Reporter> {
        let groups = self.groups.lock();
        groups.all.iter().filter(|(_, purpose)| *purpose != Purpose::Internal).map(|(group, _)| group.clone()).collect()
    }

    /// Whether any of the user's groups has failed in a way that [is recoverable](Error::is_recoverable): one that is
    /// open, whether or not a call has noticed, or one that was closed after a call had.
    pub fn has_recoverable_failure(&self) -> bool {
        let has_failed = |Reporter { names, .. }: &Reporter| {
            names.membership.fault().is_some_and(|fault| names.describe(&fault).is_recoverable())
        };
        self.has_met_recoverable_error.load(SeqCst) || self.users_groups().iter().any(has_failed)
    }

    /// Makes the mesh of one of a group's lanes, with `window_bytes` of staging memory.
    pub(super) fn mesh(
        &self,
        group: &Arc<Membership>,
        settings: &Settings,
        lane: Lane,
        window_bytes: usize,
    ) -> io::Result<Mesh> {
        let own = group.members()[group.rank()];
        let streams = |&member: &usize| match settings.streams {
            Some(streams) => streams,
            None if self.roster.members[member].host_key != self.roster.members[own].host_key => STREAMS,
            None => self.core_shares[member].min(self.core_shares[own]).clamp(1, STREAMS),
        };
        let streams = group.members().iter().map(streams).collect();
        self.endpoint.mesh(group, lane, MeshOptions { window_bytes, pool: self.pool.clone(), streams })
    }

    pub(super) fn add(&self, group: Reporter, purpose: Purpose) {
        self.groups.lock().all.push((group, purpose));
    }

    /// `group` and then its subgroups that are still forming, or nothing if `group` has finished closing.
    pub(super) fn with_forming_children(&self, group: &Arc<Membership>) -> Vec<Reporter> {
        let groups = self.groups.lock();
        let all = || groups.all.iter().map(|(open, _)| open);
        let Some(parent) = all().find(|open| Arc::ptr_eq(&open.names.membership, group)) else { return Vec::new() };
        let children = all().filter(|open| open.names.membership.is_forming_from(group));
        std::iter::once(parent).chain(children).cloned().collect()
    }

    /// Forgets a group that has closed. After the last one, this rank leaves the job.
    pub(super) fn remove(&self, group: &Arc<Membership>) {
        let mut groups = self.groups.lock();
        groups.all.retain(|(open, _)| !Arc::ptr_eq(&open.names.membership, group));
        let left = groups.all.len();
        let close_internal = groups.close_internal.take_if(|_| left <= 1);
        drop(groups);
        if left == 0 {
            self.stop();
        }
        close_internal.into_iter().for_each(|close| close());
    }

    fn stop(&self) {
        self.worker.stop();
        self.pool.stop();
        self.endpoint.close(|| self.is_interrupted());
    }

    /// Runs the user's interrupt hook. One that panics counts as asking to stop, since a panic must not unwind through
    /// a call that still uses its caller's memory.
    pub(super) fn is_interrupted(&self) -> bool {
        !IS_EXITING.load(SeqCst) && unwind::catch(&*self.interrupt).unwrap_or(true)
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.stop();
    }
}

fn waker(worker: &Worker) -> Box<dyn Fn() + Send + Sync> {
    let wakeup = worker.wakeup.clone();
    Box::new(move || wakeup.wake())
}
