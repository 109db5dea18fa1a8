//! What a group's collectives and messages share: its identity, its settings, and the rules for running users' code.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use allhands_transport::{Fault, Membership, fork};

use super::detached::Detached;
use super::draining::Draining;
use super::failure::FirstError;
use super::runtime::{Purpose, Runtime};
use crate::callback::Source;
use crate::error::{Names, Reporter};
use crate::insight::Meter;
use crate::insight::timeline::Track;
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result, unwind};

/// How often a waiting caller asks whether it has been interrupted.
pub(super) const INTERRUPT_INTERVAL: Duration = Duration::from_millis(100);

/// One rank's state in one group, apart from the calls that are under way.
pub(crate) struct Context {
    pub reporter: Reporter,
    pub runtime: Arc<Runtime>,
    pub settings: Settings,
    pub(super) purpose: Purpose,
    pub(super) meter: Arc<Meter>,
    pub(super) first_error: FirstError,
    pub(super) detached: Detached,
    pub(super) draining: Draining,
    /// Set when a close begins.
    pub(super) is_closed: AtomicBool,
    fork_generation: u64,
}

impl Context {
    pub(super) fn new(runtime: &Arc<Runtime>, group: Arc<Membership>, settings: Settings, purpose: Purpose) -> Self {
        let names = Names { roster: runtime.roster.clone(), membership: group.clone(), group: settings.name.clone() };
        let backlog = runtime.backlog.as_ref().filter(|_| purpose != Purpose::Internal);
        let track = backlog.map(|backlog| Track::new(backlog, names.clone()));
        let (meter, endpoint) = (Meter::new(group.clone(), settings.timing, track), runtime.endpoint.clone());
        Self {
            reporter: Reporter { names, report: Arc::new(move |report| endpoint.report(&group, report)) },
            runtime: runtime.clone(),
            settings,
            purpose,
            meter: Arc::new(meter),
            first_error: FirstError::default(),
            detached: Detached::default(),
            draining: Draining::default(),
            is_closed: false.into(),
            fork_generation: fork::generation(),
        }
    }

    #[inline]
    pub fn membership(&self) -> &Arc<Membership> {
        &self.reporter.names.membership
    }

    #[inline]
    pub fn source(&self) -> Source {
        Source::of(self.membership())
    }

    /// Fails the group on all ranks, blaming this one, and with it the subgroups that are waiting to form.
    pub fn abort(&self, kind: ErrorKind, did: &str) {
        if !self.is_inherited() {
            // They are listed first, since a caller that the abort unblocks may at once form another.
            self.runtime.with_forming_children(self.membership()).iter().for_each(|group| _ = group.raise(kind, did));
        }
    }

    /// Whether this process is a fork of the one that made the group. There, no lock may be taken and nothing freed.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.fork_generation != fork::generation()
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
        if self.is_closed.load(SeqCst) { Err(self.closed_error()) } else { Ok(()) }
    }

    /// Runs the user's interrupt hook, and aborts the group if that asks for it. The abort ends every wait.
    #[cold]
    pub fn poll_interrupt(&self) {
        let _callback = self.source().enter();
        self.poll_interrupt_unlocked();
    }

    /// As [`poll_interrupt`](Self::poll_interrupt), for a thread that holds none of the group's locks, so that the hook
    /// may use the group.
    #[cold]
    pub(super) fn poll_interrupt_unlocked(&self) {
        if self.runtime.is_interrupted() {
            self.reporter.raise(ErrorKind::Aborted, "was interrupted");
        }
    }

    /// As [`poll_interrupt`](Self::poll_interrupt), for a loop that comes round too often to run the hook, which may be
    /// slow, every time. `last` is the loop's own note of when it last did, and starts as `None`.
    #[cold]
    pub fn poll_interrupt_sparingly(&self, last: &mut Option<Instant>) {
        if last.take_if(|last| last.elapsed() >= INTERRUPT_INTERVAL).is_some() {
            self.poll_interrupt();
        }
        last.get_or_insert_with(Instant::now);
    }

    /// How long a caller that waits until `deadline` may sleep, unless that has come. A wait that has no deadline can
    /// be interrupted instead; see [`poll_interrupt_sparingly`](Self::poll_interrupt_sparingly) for `last_poll`.
    #[cold]
    pub(super) fn sleep_limit(&self, deadline: Option<Instant>, last_poll: &mut Option<Instant>) -> Option<Duration> {
        let Some(deadline) = deadline else {
            self.poll_interrupt_sparingly(last_poll);
            return Some(INTERRUPT_INTERVAL);
        };
        deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero())
    }

    #[cold]
    pub(super) fn closed_error(&self) -> Error {
        Error::new(ErrorKind::Closed, [], format!("rank {} has closed this group", self.membership().rank()))
    }

    /// Refuses `what`, such as "close it", if this thread is in one of the group's callbacks.
    pub(super) fn check_not_in_callback(&self, what: &str) -> Result<()> {
        if !self.source().is_entered() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "a group's own custom reduction, waker or interrupt hook cannot {what}: the group is waiting for it to return"
        )))
    }

    /// Turns a panic into the group's fault. Unwinding would end a thread that serves other groups too, and leave
    /// started calls that nobody completes.
    pub(super) fn contain<T>(&self, work: impl FnOnce() -> T) -> Result<T, Fault> {
        unwind::catch(work).map_err(|panic| self.reporter.raise(ErrorKind::Panicked, &format!("met a panic: {panic}")))
    }

    /// Keeps the first error that a call has met, and marks it on the timeline.
    #[cold]
    pub(super) fn note_error(&self, error: &Error) {
        if self.purpose != Purpose::Internal && error.is_recoverable() {
            self.runtime.has_met_recoverable_error.store(true, SeqCst);
        }
        if self.first_error.offer(error) {
            self.meter.track.iter().for_each(|track| track.fail(Instant::now(), error));
        }
    }
}
