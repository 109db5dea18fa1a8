//! Takes a group's collective calls, one at a time, from their number to their result.
//!
//! The engine never blocks and reads no clock. Whichever thread holds it calls [`Engine::step`] until the call ends,
//! and [`Engine::tend`] when it has waited for a while.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use allhands_algorithms::Algorithm;
use allhands_transport::watch::Report;
use allhands_transport::{Fault, LinkError, LinkErrorKind, Membership, Mesh, Run, Stamp};

use super::cache::{Cache, Guard};
use super::call::Call;
use super::planner::Planner;
use crate::device::{self, Layout, StagedMemory};
use crate::error::{Reporter, STALL_INTERVAL};
use crate::executor::{Executor, Halt, InPlace, Job, Memory};
use crate::unwind::panic_text;
use crate::{Error, ErrorKind, Result};

/// Runs a group's collectives.
pub(crate) struct Engine {
    /// Made by the first call on a device. It is dropped first, which ends its copies.
    staged: Option<Box<StagedMemory>>,
    pub staging: device::Options,
    pub mesh: Mesh,
    pub cache: Cache,
    planner: Planner,
    executor: Executor,
    reporter: Reporter,
    membership: Arc<Membership>,
    /// Whether the last call succeeded here without showing that the other ranks made the same one.
    pub is_unconfirmed: bool,
}

/// A call that has begun. No other may begin until it has ended.
pub(crate) struct Task {
    stamp: Stamp,
    memory: InPlace,
    /// Whether the data goes through the engine's staged memory instead.
    is_staged: bool,
    timeout: Duration,
    /// The wait after which the watch is next told.
    next_report: Duration,
    timed_out: bool,
    /// The peer whose link has broken. The call then only waits for the watch to say why.
    broken: Option<usize>,
    _buffers: Option<Guard>,
}

/// What one step achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Done,
    Moved,
    Idle,
}

impl Engine {
    pub fn new(mesh: Mesh, planner: Planner, cache_entries: usize, reporter: Reporter) -> Self {
        let (cache, membership) = (Cache::new(cache_entries), reporter.names.membership.clone());
        Self {
            staged: None,
            staging: device::Options::default(),
            mesh,
            cache,
            planner,
            executor: Executor::default(),
            reporter,
            membership,
            is_unconfirmed: false,
        }
    }

    /// Numbers `call` and looks up its entry. It times out once nothing has moved for `timeout`.
    #[inline(always)]
    pub fn begin(&mut self, call: &Call, timeout: Duration) -> Result<Task> {
        let (journal, signature) = (self.membership.journal(), call.signature.0);
        self.check(Stamp { number: journal.begun(), signature })?;
        let stamp = self.membership.journal().begin(signature);

        let entry = self.cache.find(call, || self.planner.compile(call));
        let (program, is_staged) = (entry.algorithm(), call.data.is_on_device());
        // Contiguous host data needs none of the entry's buffers.
        let mut buffers = (program.uses_scratch || is_staged).then(|| entry.lock());
        self.executor.reset(Job { data: &call.data, program }, stamp);
        let scratch = match buffers.as_mut().filter(|_| program.uses_scratch) {
            Some(buffers) => buffers.scratch_buffer(program.scratch_bytes()),
            None => Ok(Run { data: std::ptr::null_mut(), bytes: 0 }),
        };
        let memory = InPlace { scratch: scratch.map_err(|error| self.raise(stamp, &error))? };
        if let Some(buffers) = buffers.as_mut().filter(|_| is_staged) {
            self.stage(call, buffers, memory.scratch).map_err(|error| self.raise(stamp, &error))?;
        }
        Ok(Task {
            stamp,
            memory,
            is_staged,
            timeout,
            next_report: STALL_INTERVAL,
            timed_out: false,
            broken: None,
            _buffers: buffers,
        })
    }

    /// The algorithm of the call last begun.
    #[inline]
    pub fn algorithm(&self) -> Algorithm {
        self.cache.latest().algorithm().algorithm
    }

    /// Does a bounded amount of the work of `task`, which was begun for `call`. After an error, as when it is done,
    /// nothing refers to the call's memory.
    #[inline]
    pub fn step(&mut self, task: &mut Task, call: &Call) -> Result<Status> {
        match self.staged.take_if(|_| task.is_staged) {
            Some(staged) => self.step_staged(task, call, staged),
            None => self.step_in(&mut { task.memory }, task, call),
        }
    }

    #[inline(never)]
    fn step_staged(&mut self, task: &mut Task, call: &Call, mut staged: Box<StagedMemory>) -> Result<Status> {
        let opened = staged.poll_fence(&call.fence).map_err(|error| self.raise(task.stamp, &error));
        let outcome = opened.and_then(|()| self.step_in(&mut *staged, task, call)).map_err(|error| {
            staged.drain();
            match error.kind() {
                // A peer's clock may have run out first, and it cannot know why this rank is late.
                ErrorKind::Timeout if staged.waits_for_fence() && !task.timed_out => {
                    device::blame_stream(&error, self.membership.rank())
                }
                _ => error,
            }
        });
        self.staged = Some(staged);
        outcome
    }

    #[inline]
    fn step_in(&mut self, memory: &mut impl Memory, task: &mut Task, call: &Call) -> Result<Status> {
        let mut moved = false;
        if task.broken.is_none() {
            let job = Job { data: &call.data, program: self.cache.latest().algorithm() };
            let (element, size) = (call.data.input.element, self.planner.caller.size);
            let kernel =
                call.reduction.as_ref().and_then(|reduction| reduction.kernel(element.dtype, element.bytes, size).ok());
            // A user's function may panic, on a thread that serves other groups too.
            let advance = || self.executor.advance(job, kernel, memory, &mut self.mesh, &mut moved);
            match catch_unwind(AssertUnwindSafe(advance)) {
                Ok(Ok(true)) => {
                    self.membership.journal().finish();
                    self.is_unconfirmed = !call.synchronises();
                    return Ok(Status::Done);
                }
                Ok(Ok(false)) => {}
                Ok(Err(Halt::Link(error))) => self.break_off(task, call, &error),
                Ok(Err(Halt::Local(error))) => return Err(self.raise(task.stamp, &error)),
                Err(panic) => {
                    let error = Error::new(ErrorKind::Panicked, [], format!("a panic: {}", panic_text(&*panic)));
                    return Err(self.raise(task.stamp, &error));
                }
            }
        }
        self.check(task.stamp)?;
        if moved {
            (task.next_report, task.timed_out) = (STALL_INTERVAL, false);
        }
        Ok(if moved { Status::Moved } else { Status::Idle })
    }

    /// Tells the watch what it should know now that nothing has moved for `waited`, and returns how much longer the
    /// task can be left alone.
    pub fn tend(&mut self, task: &mut Task, call: &Call, waited: Duration) -> Duration {
        let staged = self.staged.as_ref().filter(|_| task.is_staged && task.broken.is_none());
        if waited >= task.timeout && !task.timed_out && staged.is_some_and(|staged| staged.waits_for_fence()) {
            task.timed_out = true;
            self.reporter.raise(ErrorKind::Timeout, &device::stuck(task.timeout));
        }
        let longest = if staged.is_some_and(|staged| staged.needs_polling()) {
            device::poll_interval(waited)
        } else {
            Duration::MAX
        };
        // Loans that have come back are forgotten, so that their borrowers are not blamed.
        self.mesh.lending().returned_loans();
        let awaited = |task: &Task| Vec::from_iter(self.awaited(task, call).collect::<BTreeSet<_>>());
        if waited >= task.next_report {
            task.next_report = waited + STALL_INTERVAL;
            (self.reporter.report)(Report::Stalled(awaited(task)));
        }
        if waited >= task.timeout && !task.timed_out {
            task.timed_out = true;
            (self.reporter.report)(Report::TimedOut(task.timeout, awaited(task)));
        }
        longest.min((if task.timed_out { task.next_report } else { task.next_report.min(task.timeout) }) - waited)
    }

    /// The ranks that hold `task` up, some perhaps twice. There are none while it waits for this rank's own stream.
    pub fn laggards<'a>(&'a mut self, task: &'a Task, call: &'a Call) -> impl Iterator<Item = usize> + 'a {
        self.mesh.lending().returned_loans();
        let waits_for_fence = task.is_staged && self.staged.as_ref().is_some_and(|staged| staged.waits_for_fence());
        self.awaited(task, call).filter(move |_| !waits_for_fence)
    }

    /// Fails the group if a frame is left over from a call that this rank has finished. Only a call that differed
    /// between the two ranks leaves one.
    pub fn check_leftovers(&mut self) {
        for peer in self.mesh.linked().to_vec() {
            if let Ok(Some(found)) = self.mesh.header(peer)
                && let Some(ours) = self.membership.journal().call(found.stamp.number)
                && ours.number < self.membership.journal().finished()
            {
                self.compare(ours, peer, found.stamp);
            }
        }
    }

    fn awaited<'a>(&'a self, task: &'a Task, call: &'a Call) -> impl Iterator<Item = usize> + 'a {
        let job = Job { data: &call.data, program: self.cache.latest().algorithm() };
        let others = self.executor.awaited(job, &self.mesh).chain(self.mesh.borrower());
        task.broken.into_iter().chain(others.filter(|_| task.broken.is_none()))
    }

    #[inline(never)]
    fn stage(&mut self, call: &Call, buffers: &mut Guard, scratch: Run) -> Result<()> {
        let job = Job { data: &call.data, program: self.cache.latest().algorithm() };
        let layout = Layout::new(job, &self.staging, &mut self.mesh)?;
        buffers.pin_buffers(&layout, &self.staging, &mut self.mesh)?;
        let new = || Box::new(StagedMemory::new(&self.staging, self.membership.rank()));
        let staged = self.staged.get_or_insert_with(new);
        staged.begin(job, &layout, [buffers.input_buffer(), buffers.output_buffer()], scratch)
    }

    #[inline]
    fn check(&mut self, stamp: Stamp) -> Result<()> {
        let Some(fault) = self.membership.obstacle(stamp.number) else { return Ok(()) };
        self.is_unconfirmed = false;
        self.mesh.lending().recall_loans();
        Err(self.reporter.names.explain_call(stamp, &fault))
    }

    /// Hands a link's error to the watch. The rank at its other end may only have given up because of a third.
    #[cold]
    fn break_off(&mut self, task: &mut Task, call: &Call, error: &LinkError) {
        task.broken = Some(error.peer);
        if let LinkErrorKind::Unexpected(found) = error.kind
            && let Some(mut ours) = self.membership.journal().call(found.stamp.number)
        {
            if ours == task.stamp {
                ours = call.stamp_from(ours, error.peer, self.membership.rank());
            }
            if self.compare(ours, error.peer, found.stamp) {
                return;
            }
        }
        (self.reporter.report)(Report::Broken(error.peer, error.to_string()));
        (self.reporter.report)(Report::Stalled(vec![error.peer]));
    }

    /// Fails the group if two stamps of one number differ, and says whether they did.
    fn compare(&self, ours: Stamp, peer: usize, theirs: Stamp) -> bool {
        if ours != theirs {
            let sides = [(self.membership.rank(), ours.signature), (peer, theirs.signature)];
            (self.reporter.report)(Report::Differs(peer, Fault::Mismatch { number: ours.number, sides }));
        }
        ours != theirs
    }

    #[cold]
    fn raise(&mut self, stamp: Stamp, error: &Error) -> Error {
        self.is_unconfirmed = false;
        self.mesh.lending().recall_loans();
        self.reporter.names.explain_call(stamp, &self.reporter.raise(error.kind(), &format!("met {error}")))
    }
}
