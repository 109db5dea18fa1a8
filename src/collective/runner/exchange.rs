//! The runner for a call's vote and, if that is won, for its exchange through device memory.

use std::sync::Arc;

use allhands_transport::{Mesh, Stamp};

use super::interface::{LocalWait, Runner};
use crate::Result;
use crate::collective::cache::{Entry, Guard};
use crate::collective::call::Call;
use crate::device::{ExchangeMemory, Options, Phase, Steps, StepsCall};
use crate::executor::Halt;
use crate::reduce::Kernel;

/// It goes ahead of the call's other runner, and gives way to that if the vote is lost. Unlike the others it does not
/// follow the entry's schedule, which is why all ranks must agree to use it.
pub(super) struct ExchangeRunner {
    steps: Steps,
    /// Whether it has the call that was last begun.
    pub is_active: bool,
}

impl ExchangeRunner {
    pub fn new(options: &Options, memory: Arc<ExchangeMemory>) -> Self {
        Self { steps: Steps::new(options, memory), is_active: false }
    }

    pub fn memory(&self) -> Arc<ExchangeMemory> {
        self.steps.memory().clone()
    }

    /// `call`, which it began, has succeeded on this runner or on the other.
    #[inline(never)]
    pub fn finish(&mut self, call: &Call) {
        self.steps.finish(steps_call(call));
    }
}

impl Runner for ExchangeRunner {
    #[inline(never)]
    fn begin(&mut self, call: &Call, _: &Entry, stamp: Stamp, _: &mut Mesh) -> Result<Option<Guard>> {
        self.steps.begin(steps_call(call), stamp);
        self.is_active = true;
        Ok(None)
    }

    #[inline(never)]
    fn advance(
        &mut self,
        call: &Call,
        _: &Entry,
        _: Option<Kernel>,
        mesh: &mut Mesh,
        moved: &mut bool,
    ) -> Result<bool, Halt> {
        let phase = self.steps.advance(steps_call(call), mesh, moved)?;
        self.is_active = phase != Phase::Declined;
        Ok(phase == Phase::Done)
    }

    fn awaited(&self, _: &Call, _: &Entry, mesh: &Mesh, emit: &mut dyn FnMut(usize)) {
        self.steps.awaited(mesh).for_each(emit);
    }

    fn local_wait(&self) -> Option<LocalWait> {
        match self.steps.phase() {
            Phase::Stream => Some(LocalWait::Stream),
            Phase::Kernels => Some(LocalWait::Copies),
            Phase::Notices | Phase::Declined | Phase::Done => None,
        }
    }

    fn cancel(&mut self) {
        self.steps.drain();
    }

    fn trim(&mut self) {}
}

fn steps_call(call: &Call) -> StepsCall<'_> {
    StepsCall { data: &call.data, fold: call.fold(), fence: &call.fence, queued: call.queued.as_deref() }
}
