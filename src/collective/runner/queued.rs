//! The runner for a call whose copies are already on its stream: the executor, on the windows that those fill and
//! empty.

use allhands_transport::{Mesh, Run, Stamp};

use super::interface::{LocalWait, Runner, leave_cores_free};
use crate::Result;
use crate::buffer::NO_RUN;
use crate::collective::cache::{Entry, Guard};
use crate::collective::call::Call;
use crate::device::{QueuedMemory, QueuedProgress};
use crate::executor::{Executor, Halt};
use crate::reduce::Kernel;

/// It never calls the driver. So unlike other runners it cannot stop the copies of a call that fails: whoever ends that
/// call releases its stream, and waits for it.
pub(super) struct QueuedRunner {
    executor: Executor,
    progress: QueuedProgress,
    scratch: Run,
    local_wait: Option<LocalWait>,
}

impl QueuedRunner {
    pub fn new(rank: usize) -> Self {
        Self { executor: Executor::default(), progress: QueuedProgress::new(rank), scratch: NO_RUN, local_wait: None }
    }
}

impl Runner for QueuedRunner {
    fn begin(&mut self, call: &Call, entry: &Entry, stamp: Stamp, _: &mut Mesh) -> Result<Option<Guard>> {
        let mut buffers = entry.lock();
        self.executor.reset(entry.job(call), stamp);
        self.progress.reset();
        self.scratch = buffers.scratch_buffer(entry.algorithm().scratch_bytes())?;
        self.local_wait = Some(LocalWait::Stream);
        Ok(Some(buffers))
    }

    fn advance(
        &mut self,
        call: &Call,
        entry: &Entry,
        kernel: Option<Kernel>,
        mesh: &mut Mesh,
        moved: &mut bool,
    ) -> Result<bool, Halt> {
        let queued = call.queued.as_deref().expect("only queued calls have this runner");
        let mut memory = QueuedMemory::new(entry.job(call), queued, &mut self.progress, self.scratch);
        let _limit = leave_cores_free(entry, mesh);
        let outcome = self.executor.advance(entry.job(call), kernel, &mut memory, mesh, moved);
        self.local_wait = if memory.waits_for_stream() {
            Some(LocalWait::Stream)
        } else {
            memory.needs_polling().then_some(LocalWait::Copies)
        };
        outcome
    }

    fn awaited(&self, call: &Call, entry: &Entry, mesh: &Mesh, emit: &mut dyn FnMut(usize)) {
        self.executor.awaited(entry.job(call), mesh).for_each(emit);
    }

    fn local_wait(&self) -> Option<LocalWait> {
        self.local_wait
    }

    fn trim(&mut self) {
        self.executor.trim();
    }
}
