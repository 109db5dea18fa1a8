//! The runner for device buffers: the executor, on windows of pinned memory through which their data is staged.

use allhands_transport::{Mesh, Stamp};

use super::interface::{LocalWait, Runner, leave_cores_free};
use crate::Result;
use crate::collective::cache::{Entry, Guard};
use crate::collective::call::Call;
use crate::device::{Options, StagedMemory};
use crate::executor::{Executor, Halt};
use crate::reduce::Kernel;

pub(super) struct StagedRunner {
    executor: Executor,
    memory: StagedMemory,
    options: Options,
}

impl StagedRunner {
    pub fn new(options: Options, rank: usize) -> Self {
        Self { executor: Executor::default(), memory: StagedMemory::new(&options, rank), options }
    }
}

impl Runner for StagedRunner {
    fn begin(&mut self, call: &Call, entry: &Entry, stamp: Stamp, mesh: &mut Mesh) -> Result<Option<Guard>> {
        let (job, mut buffers) = (entry.job(call), entry.lock());
        self.executor.reset(job, stamp);
        let scratch = buffers.scratch_buffer(job.program.scratch_bytes())?;
        let shared = mesh.lending().windows();
        let layout = StagedMemory::layout(job, &self.options, shared.is_some())?;
        buffers.pin_buffers(&layout, &self.options, shared)?;
        self.memory.begin(
            job,
            &layout,
            [buffers.input_buffer(), buffers.output_buffer()],
            scratch,
            call.fold(),
            mesh.pool().threads(),
        )?;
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
        self.memory.poll_fence(&call.fence).map_err(Halt::Local)?;
        let _limit = self.memory.is_long().then(|| leave_cores_free(entry, mesh));
        self.executor.advance(entry.job(call), kernel, &mut self.memory, mesh, moved)
    }

    fn awaited(&self, call: &Call, entry: &Entry, mesh: &Mesh, emit: &mut dyn FnMut(usize)) {
        self.executor.awaited(entry.job(call), mesh).for_each(emit);
    }

    fn local_wait(&self) -> Option<LocalWait> {
        if self.memory.waits_for_fence() {
            Some(LocalWait::Stream)
        } else {
            self.memory.needs_polling().then_some(LocalWait::Copies)
        }
    }

    fn cancel(&mut self) {
        self.memory.drain();
    }

    fn trim(&mut self) {
        self.executor.trim();
    }
}
