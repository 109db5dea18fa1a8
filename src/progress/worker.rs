//! The progress thread, which gives each of a rank's groups a step in turn so that none can hold up another.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use allhands_transport::{Selector, SelectorHandle, spawn_thread};
use parking_lot::Mutex;

use super::backoff::Backoff;
use super::handover::Wakeup;
use crate::error::STALL_INTERVAL;

/// What the progress thread works on.
pub(super) trait Serve: Send + Sync {
    /// Does a bounded amount of work without waiting. In a pass after which the thread `may_sleep`, it also arranges
    /// to be woken by its links, and sees to stalls and timeouts.
    fn serve(&self, may_sleep: bool) -> Need;
}

/// When a group next needs the progress thread, most urgent first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    Now,
    /// A call is waiting for something that may come at any moment. It must be looked at within this time even if no
    /// link wakes the thread.
    Within(Duration),
    /// No call is under way, but there is something to do after this time.
    After(Duration),
    Nothing,
}

/// The handle to the thread. Dropping it stops the thread.
pub(super) struct Worker {
    /// Chooses the meshes that wake the thread.
    pub selector: Arc<SelectorHandle>,
    pub wakeup: Arc<Wakeup>,
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Shared {
    groups: Mutex<Vec<Arc<dyn Serve>>>,
    /// Rises when `groups` changes, so that the thread can work from a copy of it.
    version: AtomicU64,
    is_stopping: AtomicBool,
}

impl Worker {
    /// Starts the thread, which waits for a call for as long as `spin` before it sleeps. See [`Backoff::new`] for
    /// `crowded`.
    pub fn start(name: &str, spin: Duration, crowded: bool) -> io::Result<Self> {
        let (selector, handle) = Selector::new()?;
        let (handle, shared) = (Arc::new(handle), Arc::<Shared>::default());
        // The wakeup may outlive the thread, since the endpoint has it too. It must not keep the selector's files open.
        let weak_handle = Arc::downgrade(&handle);
        let wakeup = Arc::new(Wakeup::new(move || weak_handle.upgrade().iter().for_each(|handle| handle.wake())));
        let (served, armed) = (shared.clone(), wakeup.clone());
        let thread = spawn_thread(name, move || served.run(selector, &armed, spin, crowded))?;
        Ok(Self { selector: handle, wakeup, shared, thread: Mutex::new(Some(thread)) })
    }

    pub fn add(&self, group: Arc<dyn Serve>) {
        self.change_groups(|groups| groups.push(group));
    }

    pub fn remove(&self, group: &dyn Serve) {
        self.change_groups(|groups| groups.retain(|served| !std::ptr::addr_eq(&**served, group)));
    }

    /// Ends the thread, and waits for it unless this is that thread. It then lets go of its groups.
    pub fn stop(&self) {
        self.shared.is_stopping.store(true, SeqCst);
        self.selector.wake();
        let thread = self.thread.lock().take();
        if let Some(thread) = thread.filter(|thread| thread.thread().id() != thread::current().id()) {
            // A panic there has been printed already, and must not spread to a `Drop`.
            let _ = thread.join();
        }
        let _groups = std::mem::take(&mut *self.shared.groups.lock());
    }

    fn change_groups(&self, change: impl FnOnce(&mut Vec<Arc<dyn Serve>>)) {
        change(&mut self.shared.groups.lock());
        self.shared.version.fetch_add(1, SeqCst);
        self.wakeup.wake();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    fn run(&self, mut selector: Selector, wakeup: &Wakeup, spin: Duration, crowded: bool) {
        let (mut groups, mut version) = (Vec::new(), 0);
        let (mut backoff, mut may_sleep, mut last_full_pass) = (Backoff::new(crowded), true, Instant::now());
        while !self.is_stopping.load(SeqCst) {
            wakeup.set_armed(may_sleep);
            let latest = self.version.load(SeqCst);
            if std::mem::replace(&mut version, latest) != latest {
                groups = self.groups.lock().clone();
            }
            let need = groups.iter().map(|group| group.serve(may_sleep)).min().unwrap_or(Need::Nothing);
            if may_sleep {
                last_full_pass = Instant::now();
            }
            may_sleep = match need {
                Need::Now => {
                    backoff.reset();
                    // One busy group must not keep the others' stalls and timeouts from being seen.
                    last_full_pass.elapsed() > STALL_INTERVAL / 2
                }
                Need::Within(_) if !may_sleep => !backoff.spin(spin),
                Need::After(_) | Need::Nothing if !may_sleep => true,
                Need::Within(limit) => {
                    selector.sleep(Some(limit));
                    false
                }
                Need::After(_) | Need::Nothing => {
                    selector.sleep(if let Need::After(limit) = need { Some(limit) } else { None });
                    backoff.reset();
                    false
                }
            };
        }
    }
}
