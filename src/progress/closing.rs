//! Leaving a group without losing what was sent or hiding what went wrong.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread;
use std::time::{Duration, Instant};

use allhands_transport::watch::Report;
use allhands_transport::{Fault, Mesh, fork};

use super::Driver;
use crate::collective::Engine;
use crate::error::{STALL_INTERVAL, list, raised, seconds};
use crate::message::Matcher;
use crate::{Error, ErrorKind, Result};

/// Nothing signals that a socket's bytes have been acknowledged, so that is polled.
const FIRST_NAP: Duration = Duration::from_micros(100);

impl Driver {
    /// Finishes the started calls, waits up to `patience` for peers to take what was sent, and says goodbye.
    pub fn close(&self, patience: Duration) -> Result<()> {
        self.check_process()?;
        self.check_not_calling_back("close it")?;
        if self.closed.swap(true, SeqCst) {
            return Ok(());
        }
        self.matcher.lock().iter_mut().for_each(Matcher::begin_closing);
        self.runtime.wake();

        let mut turn = self.await_turn();
        while let Some(seat) = turn.seat().filter(|_| self.outstanding.load(SeqCst) > 0) {
            self.finish_next(seat, None);
        }
        let mut seat = turn.take_seat();
        drop(turn);
        // Each send has a timeout of its own.
        self.wait_until(Duration::MAX, || self.matcher.lock().as_ref().is_none_or(|matcher| !matcher.is_busy()));
        self.note_fault();
        let mut matcher = self.matcher.lock().take();

        let mut is_in_doubt = false;
        if let Some(seat) = &mut seat {
            let must_confirm = seat.engine.is_unconfirmed && !IS_EXITING.load(SeqCst);
            is_in_doubt |= must_confirm && !self.confirm(&mut seat.engine, patience);
            seat.engine.check_leftovers();
            is_in_doubt |= !self.deliver(&mut seat.engine.mesh, patience);
        }
        if let Some(matcher) = &mut matcher {
            is_in_doubt |= !self.deliver(&mut matcher.mesh, patience);
        }
        (self.reporter.report)(Report::Closed);

        let error = self.last_word(is_in_doubt).inspect(|error| self.note_failure(error));
        drop((seat, matcher));
        self.runtime.remove(self);
        self.bury_orphans();
        error.map_or(Ok(()), Err)
    }

    /// The error that no call has returned, if it concerns something that this rank took for done.
    fn last_word(&self, is_in_doubt: bool) -> Option<Error> {
        let (membership, finished) = (self.membership(), self.membership().journal().finished());
        let fault = membership.obstacle(finished.saturating_sub(1)).or_else(|| membership.fault());
        let fault = fault.filter(|_| !membership.is_told())?;
        let error = self.reporter.names.explain("close", &fault);
        let is_ours = match fault {
            Fault::Mismatch { number, .. } => number < finished,
            _ => is_in_doubt || error.kind() == ErrorKind::Mismatch && error.ranks().contains(&self.caller.rank),
        };
        is_ours.then_some(error)
    }

    /// After a call in which this rank may only have sent: waits for the ranks that it has links to to finish the same
    /// call, and says whether they did.
    fn confirm(&self, engine: &mut Engine, patience: Duration) -> bool {
        let (membership, calls) = (self.membership(), self.membership().journal().finished());
        let behind = || {
            engine.mesh.linked().iter().copied().filter(|&peer| membership.progress(peer) < calls).collect::<Vec<_>>()
        };
        let is_over = || {
            (self.reporter.report)(Report::Stalled(behind()));
            behind().is_empty() || membership.obstacle(calls - 1).is_some()
        };
        if !self.wait_until(patience, is_over) {
            self.give_up(behind(), patience, &format!("to finish call #{}", calls - 1));
        }
        behind().is_empty()
    }

    /// Waits for the peers' hosts to have all that was sent over `mesh`, and says whether they do. After a fault nobody
    /// will read it.
    fn deliver(&self, mesh: &mut Mesh, patience: Duration) -> bool {
        let membership = self.membership();
        if membership.fault().is_some() {
            return true;
        }
        let mut is_over =
            || mesh.drain().inspect(|&peer| (self.reporter.report)(Report::Expecting(vec![peer]))).is_none();
        if !self.wait_until(patience, || is_over() || membership.fault().is_some()) {
            self.give_up(mesh.drain().into_iter().collect(), patience, "to take what it was sent");
        }
        mesh.drain().is_none()
    }

    fn give_up(&self, ranks: Vec<usize>, patience: Duration, to: &str) {
        let (rank, waited, awaited) = (self.caller.rank, seconds(patience), list(&ranks));
        let text = format!("rank {rank} timed out after {waited} while closing, waiting for {awaited} {to}");
        self.reporter.fail(raised(ErrorKind::Timeout, ranks, text));
    }

    /// Polls `condition`, less and less often, and says whether it came true within `patience`.
    fn wait_until(&self, patience: Duration, mut condition: impl FnMut() -> bool) -> bool {
        let (start, mut nap) = (Instant::now(), FIRST_NAP);
        while !condition() {
            if start.elapsed() >= patience {
                return false;
            }
            thread::sleep(self.stand_in(nap));
            nap = (nap + nap / 4).min(STALL_INTERVAL / 4);
            if start.elapsed() > STALL_INTERVAL && !IS_EXITING.load(SeqCst) {
                self.nap(None);
            }
        }
        true
    }
}

/// Set once the process has begun to exit. Nobody is then left to hear of a mismatch, so it is not waited for, and the
/// user's interrupt hook may belong to an interpreter that has shut down.
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// The groups of this process, each with the fork generation that made it.
static OPEN: Mutex<Vec<(u64, Weak<Driver>)>> = Mutex::new(Vec::new());

/// Has `exit` close the group if nothing else does, so that its peers do not take this rank for dead.
pub(super) fn close_at_exit(driver: &Arc<Driver>) {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| _ = atexit(close_all));
    // The lock is only tried, since a fork may have copied it locked. A group that is missed merely lacks its goodbye.
    if let Some(mut open) = (0..1000).find_map(|_| OPEN.try_lock().inspect_err(|_| thread::yield_now()).ok()) {
        open.retain(|(_, driver)| driver.strong_count() > 0);
        open.push((fork::generation(), Arc::downgrade(driver)));
    }
}

extern "C" fn close_all() {
    IS_EXITING.store(true, SeqCst);
    let Ok(open) = OPEN.try_lock().map(|mut open| std::mem::take(&mut *open)) else { return };
    let ours = open.iter().rev().filter(|(generation, _)| *generation == fork::generation());
    for driver in ours.filter_map(|(_, driver)| driver.upgrade()) {
        // An exit must not wait for calls that may never end, nor run their owners' code while the process is going.
        let is_busy = driver.outstanding.load(SeqCst) > 0 || driver.seat.is_locked();
        if is_busy || driver.matcher.lock().as_ref().is_some_and(Matcher::is_sending) {
            driver.abort(ErrorKind::Aborted, "exited with calls unfinished");
        }
        if !driver.seat.is_locked() {
            std::mem::forget(std::mem::take(&mut *driver.orphans.lock()));
            let _ = driver.close(driver.settings.timeout);
        }
    }
}
