//! Who runs a group's collectives: its callers, or the progress thread while no caller wants to.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use allhands_transport::Fault;
use parking_lot::MutexGuard;

use super::backoff::{Backoff, CALLER_SPIN};
use super::runtime::Need;
use super::{Driver, INTERRUPT_INTERVAL};
use crate::callback::Callback;
use crate::collective::{Call, Engine, Status, Task};
use crate::completion::Completion;
use crate::unwind::panic_text;
use crate::{ErrorKind, Result};

/// How long a caller that waits for a started call tries to take over from whoever is running it.
const TAKE_OVER_PATIENCE: Duration = Duration::from_millis(1);
/// How many times in all a call's receives may spin before they give up and are tried again: a few microseconds.
const EAGER_SPINS: u32 = 100;
/// A call that keeps moving looks up from its work after this many steps.
const STEPS_PER_LOOK: u32 = 64;

/// The engine, with the started call that it is in the middle of. Whoever has the seat drives.
pub(super) struct Seat {
    pub engine: Engine,
    current: Option<(Queued, Task, Backoff)>,
    /// Whether the mesh wakes the progress thread.
    is_watched: bool,
}

/// A started call.
pub(super) struct Queued {
    call: Call,
    timeout: Duration,
    completion: Arc<Completion>,
}

/// A caller's hold on the seat, which hands what is left to the progress thread.
pub(super) struct Turn<'a> {
    driver: &'a Driver,
    guard: Option<MutexGuard<'a, Option<Seat>>>,
}

impl Seat {
    pub fn new(engine: Engine) -> Self {
        Self { engine, current: None, is_watched: false }
    }
}

impl Driver {
    /// Runs `call` to its end on this thread.
    pub fn run(&self, call: &Call, timeout: Duration) -> Result<()> {
        self.check_open()?;
        let mut turn = self.take_turn()?;
        let Some(seat) = turn.seat() else { return Err(self.closed_error()) };
        for _ in 0..self.outstanding.load(SeqCst) {
            self.finish_next(seat, None);
        }
        let mut task = self.begin(&mut seat.engine, call, timeout)?;
        let outcome = self.drive(&mut seat.engine, &mut task, call, &mut Backoff::new(self.runtime.crowded), None);
        outcome.map(drop)
    }

    /// Queues `call`. Its buffers must be left alone until the completion is done.
    pub fn start(&self, call: Call, timeout: Duration) -> Result<Arc<Completion>> {
        self.check_process()?;
        self.bury_orphans();
        // Counted before the check, so that a concurrent close either is seen here or waits for this call.
        self.outstanding.fetch_add(1, SeqCst);
        self.check_open().inspect_err(|_| _ = self.outstanding.fetch_sub(1, SeqCst))?;
        let completion = Arc::new(Completion::new(1));
        self.queue.push(Queued { call, timeout, completion: completion.clone() });
        self.runtime.wake();
        Ok(completion)
    }

    /// Runs started calls on this thread until `completion` is done, unless another caller is already running them.
    pub(super) fn help_collectives(&self, completion: &Completion, deadline: Option<Instant>) {
        let mut turn = self.contend(|| {
            // The progress thread gives the seat up within a step, which is too soon to be worth sleeping for.
            let mut backoff = Backoff::new(self.runtime.crowded);
            while !completion.is_done() && backoff.spin(TAKE_OVER_PATIENCE) {
                if let Some(guard) = self.seat.try_lock() {
                    return Some(guard);
                }
            }
            None
        });
        if let Some(seat) = turn.seat() {
            while !completion.is_done() && self.finish_next(seat, deadline) {}
        }
    }

    /// Does one step on the progress thread. If it is `drowsy`, it also prepares for that thread's sleep.
    pub(super) fn serve_collectives(&self, drowsy: bool) -> Need {
        if drowsy {
            self.note_fault();
        }
        if self.outstanding.load(SeqCst) == 0 || self.contenders.load(SeqCst) > 0 {
            return Need::Nothing;
        }
        let Some(mut guard) = self.seat.try_lock() else { return Need::Nothing };
        let Some(seat) = &mut *guard else { return Need::Nothing };
        self.load_next(seat);
        let Some((queued, task, backoff)) = &mut seat.current else { return Need::Nothing };
        let engine = &mut seat.engine;
        if drowsy {
            seat.is_watched = seat.is_watched || self.runtime.worker.selector.register(&engine.mesh).is_ok();
            engine.mesh.waiting().sleep(Duration::ZERO);
            engine.mesh.waiting().arm();
        }
        let _callback = self.mark_custom(&queued.call);
        match self.step(engine, task, &queued.call) {
            Ok(Status::Moved) => backoff.reset(),
            Ok(Status::Idle) if !drowsy => return Need::Within(Duration::ZERO),
            Ok(Status::Idle) => {
                let nap = self.tend(engine, task, &queued.call, backoff);
                return Need::Within(if seat.is_watched { nap } else { Duration::ZERO });
            }
            outcome => self.complete(seat, outcome.map(drop)),
        }
        Need::Now
    }

    #[inline]
    fn take_turn(&self) -> Result<Turn<'_>> {
        match self.seat.try_lock() {
            Some(guard) => Ok(Turn { driver: self, guard: Some(guard) }),
            None => self.check_not_calling_back("make a blocking call").map(|()| self.await_turn()),
        }
    }

    #[cold]
    pub(super) fn await_turn(&self) -> Turn<'_> {
        self.contend(|| {
            loop {
                if let Some(guard) = self.seat.try_lock_for(INTERRUPT_INTERVAL) {
                    return Some(guard);
                }
                self.nap(None);
            }
        })
    }

    #[cold]
    pub(super) fn contend<'a>(&'a self, lock: impl FnOnce() -> Option<MutexGuard<'a, Option<Seat>>>) -> Turn<'a> {
        self.contenders.fetch_add(1, SeqCst);
        let guard = lock();
        self.contenders.fetch_sub(1, SeqCst);
        Turn { driver: self, guard }
    }

    /// Runs the oldest started call until it ends or `deadline` comes, and says whether there was one and it ended.
    pub(super) fn finish_next(&self, seat: &mut Seat, deadline: Option<Instant>) -> bool {
        self.unwatch(seat);
        self.load_next(seat);
        let Some((queued, task, backoff)) = &mut seat.current else { return false };
        let outcome = self.drive(&mut seat.engine, task, &queued.call, backoff, deadline);
        let ended = outcome != Ok(false);
        if ended {
            self.complete(seat, outcome.map(drop));
        }
        ended
    }

    /// Begins the next started call, unless one is under way.
    fn load_next(&self, seat: &mut Seat) {
        while seat.current.is_none() {
            let Some(queued) = self.queue.pop() else { return };
            let begun = self.contain(|| self.begin(&mut seat.engine, &queued.call, queued.timeout));
            match begun.unwrap_or_else(|fault| Err(self.reporter.names.explain(queued.call.signature.name(), &fault))) {
                Ok(task) => seat.current = Some((queued, task, Backoff::new(self.runtime.crowded))),
                Err(error) => self.conclude(queued, Err(error)),
            }
        }
    }

    #[inline(always)]
    fn begin(&self, engine: &mut Engine, call: &Call, timeout: Duration) -> Result<Task> {
        let task = engine.begin(call, timeout);
        match &task {
            // An error is cloned so that the task's address does not escape, which would force a copy of it.
            Ok(_) => {
                self.last_algorithm.store(engine.algorithm() as u8, Relaxed);
                self.meter.begin();
            }
            Err(error) => self.note_failure(&error.clone()),
        }
        task
    }

    /// Steps `task`, and tells the meter.
    #[inline(always)]
    fn step(&self, engine: &mut Engine, task: &mut Task, call: &Call) -> Result<Status> {
        let outcome = engine.step(task, call);
        match &outcome {
            Ok(Status::Done) => {
                self.meter.finish(call.data.collective, call.data.input.bytes().max(call.data.output.bytes()))
            }
            Ok(Status::Moved) => self.meter.resume(),
            Ok(Status::Idle) => {}
            Err(error) => {
                self.meter.fail(call.data.collective, error);
                self.note_failure(error);
            }
        }
        outcome
    }

    #[cold]
    fn note_wait(&self, engine: &mut Engine, task: &Task, call: &Call, since: Instant) {
        self.meter.wait(call.data.collective, since, engine.laggards(task, call));
    }

    /// After a panic, the task's next step ends it.
    fn tend(&self, engine: &mut Engine, task: &mut Task, call: &Call, backoff: &mut Backoff) -> Duration {
        let tend = || {
            self.note_wait(engine, task, call, backoff.since());
            engine.tend(task, call, backoff.waited())
        };
        self.contain(tend).unwrap_or(Duration::ZERO)
    }

    /// Turns a panic into the group's fault. Unwinding would end a thread that serves other groups too, and leave
    /// started calls that nobody completes.
    pub(super) fn contain<T>(&self, work: impl FnOnce() -> T) -> Result<T, Fault> {
        catch_unwind(AssertUnwindSafe(work))
            .map_err(|panic| self.reporter.raise(ErrorKind::Panicked, &format!("met a panic: {}", panic_text(&*panic))))
    }

    /// Marks this thread for as long as it may run a user's function for `call`.
    #[inline(always)]
    fn mark_custom(&self, call: &Call) -> Option<Callback> {
        call.reduction.as_ref().is_some_and(|reduction| reduction.op().is_none()).then(|| self.source().enter())
    }

    fn complete(&self, seat: &mut Seat, outcome: Result<()>) {
        if let Some((queued, task, _)) = seat.current.take() {
            drop(task);
            self.conclude(queued, outcome);
        }
        if self.queue.is_empty() {
            self.unwatch(seat);
        }
    }

    fn conclude(&self, Queued { call, completion, .. }: Queued, outcome: Result<()>) {
        // A user's function may own anything, so it too is left for a user's thread to drop.
        if let Some(function) = call.reduction.filter(|reduction| reduction.op().is_none()) {
            self.adopt(completion.clone(), Box::new(function));
        }
        self.outstanding.fetch_sub(1, SeqCst);
        completion.complete(outcome.map(|()| None));
    }

    fn unwatch(&self, seat: &mut Seat) {
        if std::mem::take(&mut seat.is_watched) {
            self.runtime.worker.selector.deregister(&seat.engine.mesh);
            seat.engine.mesh.waiting().disarm();
        }
    }

    /// Steps `task` until it ends, or until `deadline`. Says whether it ended.
    #[inline(always)]
    fn drive(
        &self,
        engine: &mut Engine,
        task: &mut Task,
        call: &Call,
        backoff: &mut Backoff,
        deadline: Option<Instant>,
    ) -> Result<bool> {
        let _callback = self.mark_custom(call);
        engine.mesh.allow_spins(if self.runtime.crowded { 0 } else { EAGER_SPINS });
        match self.step(engine, task, call)? {
            Status::Done => Ok(true),
            status => self.drive_on(engine, task, call, backoff, deadline, status),
        }
    }

    /// The rest of [`drive`](Self::drive), after a step that gave `status`. It is apart so that a call of one step does
    /// not pay for setting up the loop.
    #[inline(never)]
    fn drive_on(
        &self,
        engine: &mut Engine,
        task: &mut Task,
        call: &Call,
        backoff: &mut Backoff,
        deadline: Option<Instant>,
        mut status: Status,
    ) -> Result<bool> {
        let (mut moves, mut last_look) = (0u32, None);
        loop {
            if status == Status::Idle && !backoff.spin(CALLER_SPIN) {
                let Some(nap) = self.look_up(deadline, &mut last_look) else { return Ok(false) };
                engine.mesh.waiting().arm();
                status = self.step(engine, task, call)?;
                if status == Status::Idle {
                    let nap = nap.min(self.tend(engine, task, call, backoff));
                    engine.mesh.waiting().sleep(nap);
                }
                engine.mesh.waiting().disarm();
            } else if let (Status::Idle, Some(since)) = (status, backoff.long_since()) {
                self.note_wait(engine, task, call, since);
            }
            match status {
                Status::Done => return Ok(true),
                Status::Moved => {
                    backoff.reset();
                    moves = moves.wrapping_add(1);
                    if moves.is_multiple_of(STEPS_PER_LOOK) && self.look_up(deadline, &mut last_look).is_none() {
                        return Ok(false);
                    }
                }
                Status::Idle => {}
            }
            status = self.step(engine, task, call)?;
        }
    }

    /// As [`nap`](Self::nap), but it spares the user's hook, which may be slow, when it has run lately.
    #[cold]
    fn look_up(&self, deadline: Option<Instant>, last: &mut Option<Instant>) -> Option<Duration> {
        if deadline.is_none() && last.get_or_insert_with(Instant::now).elapsed() < INTERRUPT_INTERVAL {
            return Some(INTERRUPT_INTERVAL);
        }
        *last = None;
        self.nap(deadline)
    }
}

impl Turn<'_> {
    /// The seat, unless it could not be had or the group is closed.
    #[inline]
    pub fn seat(&mut self) -> Option<&mut Seat> {
        self.guard.as_mut()?.as_mut()
    }

    /// Removes the seat for good.
    pub fn take_seat(&mut self) -> Option<Seat> {
        self.guard.as_mut()?.take()
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        self.guard = None;
        if self.driver.outstanding.load(SeqCst) > 0 {
            self.driver.runtime.wake();
        }
    }
}
