//! What all groups of one rank share: the endpoint, and the progress thread that runs started calls.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use allhands_algorithms::CostModel;
use allhands_transport::net::{Connector, Lane};
use allhands_transport::roster::{Cores, Roster};
use allhands_transport::{Endpoint, Membership, Mesh, MeshOptions, Selector, SelectorHandle, ThreadPool};
use parking_lot::Mutex;

use super::Driver;
use super::backoff::{Backoff, WORKER_SPIN};
use crate::error::STALL_INTERVAL;
use crate::group::Exporter;
use crate::insight::timeline::Backlog;
use crate::settings::Settings;
use crate::{Error, Result};

/// Unless told otherwise, a rank uses no more of its spare cores than this. Memory cannot feed many more.
const MOST_THREADS: usize = 8;
/// Clouds cap a single flow at a quarter or so of what a host may send.
const STREAMS: usize = 4;

/// Says whether a waiting caller should give up. See [`Builder::interrupt`](crate::Builder::interrupt).
pub(crate) type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;

/// Lives from the first group's forming to the last one's close.
pub(crate) struct Runtime {
    pub endpoint: Arc<Endpoint>,
    pub roster: Arc<Roster>,
    pub costs: CostModel,
    pub interrupt: Interrupt,
    /// For each rank of the roster, how many cores it can count on; and whether this one has none to itself.
    pub core_shares: Vec<usize>,
    pub crowded: bool,
    pub pool: Arc<ThreadPool>,
    /// What the groups have noted for the timeline, if there is one, and the thread that takes it away.
    pub backlog: Option<Arc<Backlog>>,
    pub exporter: Mutex<Option<Exporter>>,
    pub(super) worker: Arc<Worker>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// The progress thread's shared state.
pub(super) struct Worker {
    pub selector: SelectorHandle,
    /// Set before the thread's last look at its groups, so that whoever then gives it work also rings.
    drowsy: AtomicBool,
    groups: Mutex<Vec<Arc<Driver>>>,
    /// Rises when `groups` changes.
    edition: AtomicU64,
    stopping: AtomicBool,
}

/// What a group wants of the progress thread, most urgent first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    Now,
    /// It waits for something, and must be looked at again within this time even if no link wakes the thread.
    Within(Duration),
    Nothing,
}

impl Runtime {
    /// Starts the endpoint and the progress thread, and enters the group of all ranks.
    pub fn start(
        roster: Arc<Roster>,
        rank: usize,
        connector: Connector,
        settings: &Settings,
        costs: CostModel,
        interrupt: Interrupt,
    ) -> Result<(Arc<Self>, Arc<Membership>)> {
        let failed = |error| Error::system("start the endpoint", &error);
        let (selector, handle) = Selector::new().map_err(failed)?;
        let (drowsy, groups, edition, stopping) = Default::default();
        let worker = Arc::new(Worker { selector: handle, drowsy, groups, edition, stopping });
        let (endpoint, world) = Endpoint::start(roster.clone(), rank, connector, worker.waker()).map_err(failed)?;

        let core_shares = Vec::from_iter(roster.cores().into_iter().map(Cores::share));
        let pool = Arc::new(ThreadPool::new(settings.threads.unwrap_or(core_shares[rank].min(MOST_THREADS))));
        let (crowded, served) = (core_shares[rank] == 0, worker.clone());
        let thread = allhands_transport::spawn_thread("allhands-work", move || served.serve(selector, crowded));
        let thread = Mutex::new(Some(thread.map_err(failed)?));
        let endpoint = Arc::new(endpoint);
        Ok((
            Arc::new(Self {
                endpoint,
                roster,
                costs,
                interrupt,
                core_shares,
                crowded,
                pool,
                backlog: settings.timeline.as_ref().map(|_| Arc::new(Backlog::new())),
                exporter: Mutex::default(),
                worker,
                thread,
            }),
            world,
        ))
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

    /// A function that wakes the progress thread.
    pub fn waker(&self) -> Box<dyn Fn() + Send + Sync> {
        self.worker.waker()
    }

    pub(super) fn wake(&self) {
        self.worker.wake();
    }

    pub(super) fn add(&self, driver: &Arc<Driver>) {
        self.worker.groups.lock().push(driver.clone());
        self.worker.edition.fetch_add(1, SeqCst);
        if !driver.is_internal {
            super::closing::close_at_exit(driver);
        }
        self.wake();
    }

    /// Whether `driver` has yet to finish closing.
    pub(super) fn has(&self, driver: &Driver) -> bool {
        self.worker.groups.lock().iter().any(|group| std::ptr::eq(&**group, driver))
    }

    /// The subgroups of `parent` that are still forming.
    pub(super) fn forming_from(&self, parent: &Driver) -> Vec<Arc<Driver>> {
        let groups = self.worker.groups.lock();
        groups.iter().filter(|group| group.membership().is_forming_from(parent.membership())).cloned().collect()
    }

    /// Forgets a closed group. After the last one, this rank leaves the job.
    pub(super) fn remove(&self, driver: &Driver) {
        let mut groups = self.worker.groups.lock();
        groups.retain(|group| !std::ptr::eq(&**group, driver));
        let was_last = groups.is_empty();
        let exporter = self.exporter.lock().take_if(|_| groups.iter().all(|group| group.is_internal));
        drop(groups);
        self.worker.edition.fetch_add(1, SeqCst);
        if was_last {
            self.stop()
        } else {
            self.wake()
        }
        // The exporter's group outlasts the user's, and then comes here too.
        exporter.into_iter().for_each(Exporter::finish);
    }

    fn stop(&self) {
        self.worker.stopping.store(true, SeqCst);
        self.worker.selector.wake();
        let thread = self.thread.lock().take();
        if let Some(thread) = thread.filter(|thread| thread.thread().id() != thread::current().id()) {
            // A panic there has been printed already, and must not spread to a `Drop`.
            let _ = thread.join();
        }
        self.pool.stop();
        self.endpoint.close();
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Worker {
    fn waker(self: &Arc<Self>) -> Box<dyn Fn() + Send + Sync> {
        let worker = Arc::downgrade(self);
        Box::new(move || worker.upgrade().iter().for_each(|worker| worker.wake()))
    }

    fn wake(&self) {
        if self.drowsy.swap(false, SeqCst) {
            self.selector.wake();
        }
    }

    /// Gives each group one step in turn, so that none can hold up another.
    fn serve(&self, mut selector: Selector, crowded: bool) {
        let (mut groups, mut edition) = (Vec::new(), 0);
        let (mut backoff, mut drowsy, mut last_drowsy) = (Backoff::new(crowded), true, Instant::now());
        while !self.stopping.load(SeqCst) {
            self.drowsy.store(drowsy, SeqCst);
            let latest = self.edition.load(SeqCst);
            if std::mem::replace(&mut edition, latest) != latest {
                groups = self.groups.lock().clone();
            }
            let needs = groups.iter().map(|group| group.serve_collectives(drowsy).min(group.serve_messages(drowsy)));
            let need = needs.min().unwrap_or(Need::Nothing);
            if drowsy {
                last_drowsy = Instant::now();
            }
            drowsy = match need {
                Need::Now => {
                    backoff.reset();
                    // Stalls and timeouts are tended in a drowsy pass, which one busy group must not deny the others.
                    last_drowsy.elapsed() > STALL_INTERVAL / 2
                }
                Need::Within(_) if !drowsy => !backoff.spin(WORKER_SPIN),
                Need::Nothing if !drowsy => true,
                Need::Within(nap) => {
                    selector.sleep(Some(nap));
                    false
                }
                Need::Nothing => {
                    selector.sleep(None);
                    backoff.reset();
                    false
                }
            };
        }
    }
}
