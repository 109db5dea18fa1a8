//! Closes the groups that the program does not: when Python drops one, and when the process exits.
//!
//! Closing may wait for peers, which the garbage collector must never do. So each such group is closed on a thread of
//! its own, and exit waits for those threads.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io::Write;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Once, OnceLock};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::Duration;
use std::{io, mem};

use allhands_transport::fork;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use pyo3::prelude::*;

use crate::signals;

/// How often a wait for the closing threads looks at them, and for Ctrl-C.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// It is only locked under the interpreter's lock, or once the interpreter has gone, and so never at a fork.
static GROUPS: Mutex<Option<Groups>> = Mutex::new(None);
/// The thread that is shutting the interpreter down, once one is.
static EXITING_THREAD: OnceLock<ThreadId> = OnceLock::new();
static HAS_CRASHED: AtomicBool = AtomicBool::new(false);

/// The groups of this process that have not finished closing.
#[derive(Default)]
struct Groups {
    fork_generation: u64,
    open: BTreeMap<u64, allhands::Group>,
    closing: Vec<JoinHandle<()>>,
}

/// Keeps a group open. All of a group's Python objects share one, so it goes with the last of them.
pub struct KeepOpen(u64);

impl KeepOpen {
    pub fn new(group: &allhands::Group) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        static INSTALL: Once = Once::new();
        // Exit handlers run last to first. The library has by now installed its own, which is to come after this one.
        INSTALL.call_once(install_exit_handler);
        let number = NEXT.fetch_add(1, Relaxed);
        groups().open.insert(number, group.clone());
        Self(number)
    }

    /// For a group that the program has closed.
    pub fn forget(&self) {
        let _closed = groups().open.remove(&self.0);
    }
}

impl Drop for KeepOpen {
    fn drop(&mut self) {
        // An interpreter that shuts down drops everything, but how to close depends on the exit status.
        if EXITING_THREAD.get().is_none() {
            groups().start_closing(self.0);
        }
    }
}

impl Groups {
    /// If no thread can be started, the group stays open.
    fn start_closing(&mut self, number: u64) {
        let Some(group) = self.open.get(&number).cloned() else { return };
        self.closing.retain(|thread| !thread.is_finished());
        if let Ok(thread) = thread::Builder::new().name("allhands-close".into()).spawn(move || close(group)) {
            self.open.remove(&number);
            self.closing.push(thread);
        }
    }
}

/// Closes all groups now, and waits for that. It is for a process that will end without running C's exit handlers.
/// If it `has_failed`, a group that would have to wait is aborted.
#[pyfunction]
pub fn close_all(py: Python<'_>, has_failed: bool) {
    let threads = start_closing_all(has_failed);
    py.detach(|| {
        while !threads.iter().all(JoinHandle::is_finished) {
            thread::sleep(POLL_INTERVAL);
            if signals::is_interrupted() {
                signals::give_up();
            }
        }
    });
    // The program has ended, so an interruption has nothing left to stop.
    let _ = signals::take_raised();
}

/// Says that the interpreter is about to shut down. The groups are closed after that, because only C's exit handlers
/// are told the exit status. It also lets a rank that fails be gone before the peers that fail because of it, so that
/// its launcher reports the cause.
#[pyfunction]
pub fn close_all_at_exit(has_crashed: bool) {
    HAS_CRASHED.store(has_crashed, SeqCst);
    let _ = EXITING_THREAD.set(thread::current().id());
}

/// Never returns on a daemon thread once the interpreter shuts down. Python would end that thread when it next asked
/// for the interpreter's lock, by unwinding through native code, which aborts the process.
#[inline]
pub fn stop_daemon_thread_at_exit() {
    while EXITING_THREAD.get().is_some_and(|&exiting| exiting != thread::current().id()) {
        thread::park();
    }
}

/// A forked child starts with none: its parent's groups are not its to close, and their threads do not exist in it.
fn groups() -> MappedMutexGuard<'static, Groups> {
    MutexGuard::map(GROUPS.lock(), |groups| {
        let fork_generation = fork::generation();
        mem::forget(groups.take_if(|groups| groups.fork_generation != fork_generation));
        groups.get_or_insert_with(|| Groups { fork_generation, ..Groups::default() })
    })
}

/// All close side by side, since a peer may be waiting in one group for what this rank's closing of another awaits.
fn start_closing_all(has_failed: bool) -> Vec<JoinHandle<()>> {
    if has_failed {
        signals::give_up();
    }
    let mut groups = groups();
    for number in Vec::from_iter(groups.open.keys().copied()) {
        groups.start_closing(number);
    }
    mem::take(&mut groups.closing)
}

fn close(group: allhands::Group) {
    // A program that has failed has said why, and the aborts that follow would only bury that.
    if let Err(error) = group.close()
        && !signals::has_given_up()
    {
        let _ = io::stderr().write_all(format!("allhands: warning: {error}\n").as_bytes());
    }
}

fn exit(status: c_int) {
    // If something else than Python's own exit called `exit`, the library's handler does what can be done.
    if EXITING_THREAD.get().is_some() {
        for thread in start_closing_all(status != 0 || HAS_CRASHED.load(SeqCst)) {
            let _ = thread.join();
        }
    }
    signals::give_up();
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn install_exit_handler() {
    use std::ffi::c_void;
    unsafe extern "C" {
        safe fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        exit(status);
    }
    on_exit(handler, std::ptr::null_mut());
}

/// Only glibc tells the status.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn install_exit_handler() {
    extern "C" fn handler() {
        exit(0);
    }
    // SAFETY: Python never unloads an extension module, so the handler stays valid.
    unsafe { libc::atexit(handler) };
}
