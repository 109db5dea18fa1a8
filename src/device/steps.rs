//! Takes one call through its vote and, if that is won, through the steps of an [exchange](super::exchange).

use std::sync::Arc;

use allhands_algorithms::Collective;
use allhands_transport::{Mesh, Stamp};

use super::exchange::{ExchangeMemory, Notices, Rounds, Setup};
use super::fence::Fence;
use super::options::Options;
use super::queued::QueuedCall;
use super::stream::CopyStream;
use crate::executor::{Data, Halt};
use crate::insight::add;
use crate::{DType, Op, Result};

/// A group's calls that have a vote, one at a time. It calls the driver only for one that is on a device and not
/// queued.
pub(crate) struct Steps {
    /// Runs the kernels of such a call. It is dropped first, since they use the memory.
    stream: Option<CopyStream>,
    high_priority: bool,
    setup: Setup,
    notices: Notices,
    stamp: Stamp,
    /// Set if this rank publishes.
    rounds: Option<Rounds>,
    step: usize,
    phase: Phase,
    /// The half in which this rank has last published.
    half: usize,
}

/// What [`Steps`] needs of a call.
#[derive(Clone, Copy)]
pub(crate) struct StepsCall<'a> {
    pub data: &'a Data,
    pub fold: Option<(DType, Op)>,
    pub fence: &'a Fence,
    pub queued: Option<&'a QueuedCall>,
}

/// Where a call is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Its stream has yet to reach it, or to finish its first step.
    Stream,
    Kernels,
    Notices,
    /// The vote was lost, and the call has yet to be run through the host.
    Declined,
    Done,
}

impl Steps {
    pub fn new(options: &Options, memory: Arc<ExchangeMemory>) -> Self {
        Self {
            stream: None,
            high_priority: options.high_priority,
            notices: Notices::new(memory.rank, memory.ranks),
            setup: Setup::new(memory),
            stamp: Stamp::default(),
            rounds: None,
            step: 0,
            phase: Phase::Declined,
            half: 0,
        }
    }

    pub fn memory(&self) -> &Arc<ExchangeMemory> {
        &self.setup.memory
    }

    #[inline(always)]
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Sets up for `call`, whose frames carry `stamp`. A queued call's stream may start its first step.
    pub fn begin(&mut self, call: StepsCall, stamp: Stamp) {
        self.rounds = match call.queued {
            Some(queued) => queued.rounds(),
            None => Rounds::new(call.data, self.memory()),
        };
        (self.stamp, self.step, self.phase) = (stamp, 0, Phase::Stream);
        match (self.rounds, call.queued) {
            (None, _) => self.announce(call, None),
            (Some(rounds), Some(queued)) => self.open_step(call, rounds, queued),
            (Some(_), None) => {}
        }
    }

    /// Does what can be done without waiting, and sets `moved` if that was anything.
    pub fn advance(&mut self, call: StepsCall, mesh: &mut Mesh, moved: &mut bool) -> Result<Phase, Halt> {
        let before = (self.step, self.phase);
        if self.phase == Phase::Stream && call.queued.is_none() && call.fence.has_passed().map_err(Halt::Local)? {
            self.run_step(call)?;
        }
        if self.has_step_ended(call).map_err(Halt::Local)? {
            if self.rounds.is_some_and(|rounds| self.step + 1 < rounds.steps()) {
                self.announce(call, Some(self.half));
            } else {
                add(&self.memory().counters.calls, 1);
                self.phase = Phase::Done;
            }
        }
        if self.phase == Phase::Notices && self.notices.swap(self.stamp, mesh)? {
            if self.step > 0 || self.rounds.is_some() && self.notices.have_all_published() {
                self.step += 1;
                self.run_step(call)?;
            } else {
                self.phase = Phase::Declined;
            }
        }
        *moved |= mesh.take_progress() | ((self.step, self.phase) != before);
        Ok(self.phase)
    }

    /// Goes on with setting up, if `call` has lost its vote and then succeeded. Begun any sooner, it could block the
    /// call, since it may wait for all of the device's streams and hold the driver up meanwhile.
    pub fn finish(&mut self, call: StepsCall) {
        if self.phase != Phase::Declined {
            return;
        }
        let device = device_of(call.data);
        self.setup.advance(&self.notices, device);
        // Through pinned memory, later calls like this one fold their own blocks on the device.
        let may_fold = call.data.collective == Collective::ReduceScatter && self.memory().ranks == 2;
        if let Some(device) = device.filter(|_| may_fold) {
            self.setup.load_kernels(device);
        }
    }

    /// The ranks that the call is waiting for, some perhaps twice.
    pub fn awaited<'a>(&'a self, mesh: &'a Mesh) -> impl Iterator<Item = usize> + 'a {
        (self.phase == Phase::Notices).then(|| self.notices.awaited(mesh)).into_iter().flatten()
    }

    /// Ends a call that has failed: when this returns, no kernel of one that is not queued is running.
    pub fn drain(&mut self) {
        // The call has its error already.
        let _ = self.stream.as_mut().map(CopyStream::drain);
    }

    fn announce(&mut self, call: StepsCall, published: Option<usize>) {
        self.notices.begin(self.setup.memory.notice(device_of(call.data), published));
        self.phase = Phase::Notices;
    }

    fn run_step(&mut self, call: StepsCall) -> Result<(), Halt> {
        let rounds = self.rounds.expect("only a rank that publishes has steps");
        self.phase = Phase::Kernels;
        match call.queued {
            Some(queued) => self.open_step(call, rounds, queued),
            None => self.launch_step(call, rounds).map_err(Halt::Local)?,
        }
        Ok(())
    }

    /// Lets the stream run the step's kernel, which is on it already.
    fn open_step(&mut self, call: StepsCall, rounds: Rounds, queued: &QueuedCall) {
        self.write_lists(call, rounds);
        queued.open_step(self.step, self.step + 1 == rounds.steps());
    }

    fn launch_step(&mut self, call: StepsCall, rounds: Rounds) -> Result<()> {
        self.write_lists(call, rounds);
        let lists = self.setup.memory.ready().expect("a rank that has rounds is ready").lists;
        let stream = match &mut self.stream {
            Some(stream) => stream,
            none => none.insert(CopyStream::new(lists.device, self.high_priority)?),
        };
        // SAFETY: the call's fence has passed, and it ends only when the stream has. The lists stay as they are until
        // then, and so do the peers' halves, since this rank has not sent its next notice.
        unsafe { lists.launch(stream.in_batch(), call.fold) }?;
        stream.end_batch().map(drop)
    }

    fn write_lists(&mut self, call: StepsCall, rounds: Rounds) {
        let ready = self.setup.memory.ready().expect("a rank that has rounds is ready");
        self.half ^= usize::from(self.step + 1 < rounds.steps());
        // SAFETY: the last step has ended, of this call or of the one before, and this one has not been let go.
        unsafe { rounds.write_lists(call.data, ready, self.step, &self.notices, self.half) };
    }

    fn has_step_ended(&mut self, call: StepsCall) -> Result<bool> {
        match (self.phase, call.queued, &mut self.stream) {
            (Phase::Stream | Phase::Kernels, Some(queued), _) => Ok(queued.has_caught_up()),
            (Phase::Kernels, None, Some(stream)) => stream.poll().map(|()| !stream.is_busy()),
            _ => Ok(false),
        }
    }
}

fn device_of(data: &Data) -> Option<usize> {
    data.input.place.device().or(data.output.place.device())
}
