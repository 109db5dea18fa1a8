//! The runner for host buffers: the executor, on the caller's own memory.

use allhands_transport::{Mesh, Stamp};

use super::interface::Runner;
use crate::Result;
use crate::buffer::NO_RUN;
use crate::collective::cache::{Entry, Guard};
use crate::collective::call::Call;
use crate::executor::{Executor, Halt, InPlace};
use crate::reduce::Kernel;

pub(super) struct HostRunner {
    executor: Executor,
    memory: InPlace,
}

impl HostRunner {
    pub fn new() -> Self {
        Self { executor: Executor::default(), memory: InPlace { scratch: NO_RUN } }
    }
}

impl Runner for HostRunner {
    #[inline(always)]
    fn begin(&mut self, call: &Call, entry: &Entry, stamp: Stamp, _: &mut Mesh) -> Result<Option<Guard>> {
        self.executor.reset(entry.job(call), stamp);
        if !entry.algorithm().uses_scratch {
            self.memory.scratch = NO_RUN;
            return Ok(None);
        }
        let mut buffers = entry.lock();
        self.memory.scratch = buffers.scratch_buffer(entry.algorithm().scratch_bytes())?;
        Ok(Some(buffers))
    }

    #[inline(always)]
    fn advance(
        &mut self,
        call: &Call,
        entry: &Entry,
        kernel: Option<Kernel>,
        mesh: &mut Mesh,
        moved: &mut bool,
    ) -> Result<bool, Halt> {
        self.executor.advance(entry.job(call), kernel, &mut self.memory, mesh, moved)
    }

    fn awaited(&self, call: &Call, entry: &Entry, mesh: &Mesh, emit: &mut dyn FnMut(usize)) {
        self.executor.awaited(entry.job(call), mesh).for_each(emit);
    }

    fn trim(&mut self) {
        self.executor.trim();
    }
}
