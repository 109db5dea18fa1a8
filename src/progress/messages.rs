//! Runs a group's sends and receives: on any caller's thread for a moment, and on the progress thread otherwise.
//!
//! Peers may send at any time, so a thread that is done with the matcher **arms** its mesh: it asks the peers to wake
//! the progress thread with their next frame.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_transport::Fault;
use allhands_transport::net::Lane;
use parking_lot::Mutex;

use super::backoff::{Backoff, CALLER_SPIN};
use super::closing;
use super::context::{Context, INTERRUPT_INTERVAL};
use super::queued_messages::QueuedMessages;
use super::worker::{Need, Worker};
use crate::completion::Completion;
use crate::insight::{Message, MessageLog};
use crate::message::{Matcher, Transfer};
use crate::{Result, device};

/// How long a thread that only wants to read the matcher waits for its lock. The lock is held for longer only while a
/// waker runs under it, and that waker may be the very code that asks.
const INSPECTION_TIMEOUT: Duration = Duration::from_secs(1);

/// One group's sends and receives.
pub(super) struct Messages {
    context: Arc<Context>,
    /// Made on first use, and gone once the group is closed.
    matcher: Mutex<Option<Matcher>>,
    device_options: device::Options,
    /// Set if the group puts its messages on streams.
    pub queued: Option<QueuedMessages>,
}

impl Messages {
    pub fn new(context: Arc<Context>, device_options: device::Options, queued: Option<QueuedMessages>) -> Self {
        Self { context, matcher: Mutex::default(), device_options, queued }
    }

    /// Posts `transfers`, whose buffers must be left alone until `completion` is done. With `will_help`, the caller
    /// promises to call [`help`](Self::help) next unless it is done already.
    pub fn post<const N: usize>(
        &self,
        transfers: [Transfer; N],
        completion: &Arc<Completion>,
        will_help: bool,
    ) -> Result<()> {
        let mut guard = self.matcher.lock();
        self.context.check_open()?;
        let names = &self.context.reporter.names;
        let matcher = self.open(&mut guard).map_err(|fault| names.explain(&transfers[0], &fault))?;
        self.allow_staging(matcher);
        self.contain(matcher, |matcher| matcher.post(transfers, completion));
        // A receive that found its message waiting may owe the sender credit, and nobody will come to help.
        if !will_help || completion.is_done() && matcher.has_replies() {
            self.hand_over(matcher);
        }
        Ok(())
    }

    /// Works on this thread from `now` until `completion` is done or nothing has moved for a while.
    pub fn help(&self, completion: &Completion, now: Instant, deadline: Option<Instant>) {
        let mut backoff = Backoff::new(self.context.runtime.crowded);
        let until = deadline.map_or(now + INTERRUPT_INTERVAL, |deadline| deadline.min(now + INTERRUPT_INTERVAL));
        loop {
            let mut guard = self.matcher.lock();
            let Some(matcher) = &mut *guard else { return };
            matcher.mesh.waiting().disarm();
            let moved = self.step(matcher);
            if completion.is_done() || moved && Instant::now() >= until {
                return self.hand_over(matcher);
            }
            drop(guard);
            if moved {
                backoff.reset();
                continue;
            }
            let is_spinning = backoff.spin(CALLER_SPIN);
            backoff.long_since().inspect(|&since| _ = completion.awaited_since.set(since));
            if !is_spinning {
                return self.matcher.lock().iter_mut().for_each(|matcher| self.hand_over(matcher));
            }
        }
    }

    /// Does one pass on the progress thread. See [`Serve`](super::worker::Serve).
    pub fn serve(&self, may_sleep: bool) -> Need {
        let mut guard = self.matcher.lock();
        let has_sender = || self.context.membership().has_arrival(Lane::Message) && self.context.check_open().is_ok();
        if guard.is_none() && !(may_sleep && has_sender()) {
            return Need::Nothing;
        }
        let Ok(matcher) = self.open(&mut guard) else { return Need::Nothing };
        if may_sleep {
            matcher.mesh.waiting().sleep(Duration::ZERO);
            matcher.mesh.waiting().arm();
        }
        let moved = self.step(matcher);
        let need = match matcher.is_busy() {
            // This is done also if something has moved, or steady traffic would keep a lost message from timing out.
            true if may_sleep => {
                matcher.stream_timeout_factor = self.context.runtime.holds.stream_timeout_factor();
                Need::Within(self.contain(matcher, |matcher| matcher.handle_stalls(Instant::now())))
            }
            true => Need::Within(Duration::ZERO),
            false => Need::Nothing,
        };
        if moved {
            Need::Now
        } else {
            need.min(self.queued.as_ref().map_or(Need::Nothing, QueuedMessages::handle_stalls))
        }
    }

    /// Does the part of the rank's progress thread. If the messages have a thread of their own, that is only to wake it
    /// for a peer's first link.
    pub fn serve_for_rank(&self, may_sleep: bool) -> Need {
        let Some(queued) = &self.queued else { return self.serve(may_sleep) };
        if may_sleep && self.context.membership().has_arrival(Lane::Message) {
            queued.worker.wakeup.wake();
        }
        Need::Nothing
    }

    /// See [`Matcher::begin_closing`].
    pub fn begin_closing(&self) {
        self.matcher.lock().iter_mut().for_each(Matcher::begin_closing);
        self.worker().wakeup.wake();
    }

    /// Whether any send or receive is unfinished.
    pub fn is_busy(&self) -> bool {
        self.matcher.lock().as_ref().is_some_and(Matcher::is_busy) || self.has_queued()
    }

    /// Whether a stream has yet to pass a queued receive.
    pub fn holds_streams(&self) -> bool {
        self.queued.as_ref().is_some_and(QueuedMessages::has_receives_on_streams)
    }

    /// See [`Matcher::has_unqueued_sends`]. It is `None` if a waker does not let go of the matcher.
    pub fn has_unqueued_sends(&self) -> Option<bool> {
        Some(self.matcher.try_lock_for(INSPECTION_TIMEOUT)?.as_mut().is_some_and(Matcher::has_unqueued_sends))
    }

    /// For an exit: begins to close, and says whether all sends end within `limit`.
    pub fn finish_sends(&self, limit: Duration) -> bool {
        self.begin_closing();
        let began = Instant::now();
        while self.matcher.try_lock_for(limit).is_none_or(|matcher| matcher.as_ref().is_some_and(Matcher::is_sending)) {
            if began.elapsed() >= limit {
                return false;
            }
            std::thread::sleep(closing::poll_interval(began.elapsed()));
        }
        true
    }

    /// For a close: takes the matcher away for good.
    pub fn take_matcher(&self) -> Option<Matcher> {
        self.queued.iter().for_each(QueuedMessages::stop);
        self.matcher.lock().take()
    }

    /// Gives back memory, and says whether none is left.
    pub fn trim(&self) -> bool {
        self.matcher.try_lock().is_some_and(|mut matcher| matcher.as_mut().is_none_or(Matcher::trim))
    }

    /// The recent sends and receives that have ended, and all that have not.
    pub fn inspect(&self) -> (Vec<Message>, Vec<Message>) {
        let mut guard = self.matcher.try_lock_for(INSPECTION_TIMEOUT);
        let matcher = guard.as_mut().and_then(|guard| guard.as_mut());
        matcher.map(|matcher| (matcher.log.ended(), matcher.unfinished())).unwrap_or_default()
    }

    #[cfg(test)]
    pub fn replace_matcher(&self, matcher: Matcher) {
        *self.matcher.lock() = Some(matcher);
    }

    /// Makes sure that the progress thread sees to whatever the matcher still has to do, or is sent later.
    fn hand_over(&self, matcher: &mut Matcher) {
        // A frame that came before the mesh was armed wakes nobody, so a step follows. If that moves, it may have made
        // a link that is not armed yet, so both are done once more.
        let is_moving = (0..2).all(|_| {
            matcher.mesh.waiting().arm();
            self.step(matcher)
        });
        if is_moving || matcher.is_busy() || self.has_queued() {
            self.worker().wakeup.wake();
        }
    }

    fn step(&self, matcher: &mut Matcher) -> bool {
        self.allow_staging(matcher);
        self.contain(matcher, Matcher::step) | self.queued.as_ref().is_some_and(QueuedMessages::step)
    }

    fn allow_staging(&self, matcher: &mut Matcher) {
        matcher.may_stage = self.queued.as_ref().is_none_or(|queued| queued.may_stage(matcher));
    }

    fn has_queued(&self) -> bool {
        self.queued.as_ref().is_some_and(QueuedMessages::has_any_on_streams)
    }

    /// The progress thread: the rank's, or one of these messages' own.
    fn worker(&self) -> &Worker {
        self.queued.as_ref().map_or(&self.context.runtime.worker, |queued| &queued.worker)
    }

    /// As [`Context::contain`], but a panic also ends every transfer, since a later pass may not get that far.
    fn contain<T: Default>(&self, matcher: &mut Matcher, work: impl FnOnce(&mut Matcher) -> T) -> T {
        self.context.contain(|| work(matcher)).unwrap_or_else(|fault| {
            let _ = self.context.contain(|| matcher.fail_all(&fault));
            T::default()
        })
    }

    /// A matcher that cannot be made fails the group, since peers may be waiting for this rank's messages.
    fn open<'a>(&self, matcher: &'a mut Option<Matcher>) -> Result<&'a mut Matcher, Fault> {
        if let Some(matcher) = matcher {
            return Ok(matcher);
        }
        let (Context { reporter, runtime, settings, meter, .. }, group) = (&*self.context, self.context.membership());
        let mesh = runtime.mesh(group, settings, Lane::Message, 0);
        let mesh = mesh.and_then(|mesh| self.worker().selector.register(&mesh).map(|()| mesh));
        let mesh =
            mesh.map_err(|error| reporter.fail(Fault::exhausted(group.rank(), "setting up for messages", &error)))?;
        let log = MessageLog::new(meter.clone());
        Ok(matcher.insert(Matcher::new(mesh, reporter.clone(), log, self.device_options.clone())))
    }
}
