//! The executor's view of a queued call's windows, which tells the stream what it may do with them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use allhands_algorithms::{Blocks, Buffer};
use allhands_transport::{CachePolicy, Mesh, Run};

use super::api::DeviceAddress;
use super::exchange::{Address, ListWriter, Lists};
use super::extents::{Extent, Extents};
use super::queued::{BEGUN, Form, QueuedCall};
use crate::executor::{Halt, InPlace, Job, Memory};
use crate::reduce::Eviction;

/// How far a queued call had got at the last poll. A group reuses it from call to call.
pub(crate) struct QueuedProgress {
    /// How many segments the stream has downloaded, and how many it has been told that it may upload.
    downloaded: usize,
    freed: usize,
    /// For each segment after those that the executor has finished, how many loans the mesh had made by then.
    loans: VecDeque<u64>,
    extents: Extents,
}

/// The executor's [`Memory`] for one step of a [`QueuedCall`].
pub(crate) struct QueuedMemory<'a> {
    call: &'a QueuedCall,
    progress: &'a mut QueuedProgress,
    host: InPlace,
    lends: bool,
}

impl QueuedProgress {
    pub fn new(rank: usize) -> Self {
        Self { downloaded: 0, freed: 0, loans: VecDeque::new(), extents: Extents::new(rank) }
    }

    pub fn reset(&mut self) {
        (self.downloaded, self.freed) = (0, 0);
        self.loans.clear();
    }
}

impl<'a> QueuedMemory<'a> {
    pub fn new(job: Job, call: &'a QueuedCall, progress: &'a mut QueuedProgress, scratch: Run) -> Self {
        assert_eq!(job.program.geometry.segments, call.windows.segments);
        let lends = call.windows.layout.can_lend(job);
        Self { call, progress, host: InPlace { scratch }, lends }
    }

    /// Whether, at the last poll, the stream was still busy with what came before the call.
    pub fn waits_for_stream(&self) -> bool {
        self.progress.downloaded == 0 && self.call.rounds().is_none()
    }

    /// Whether, at the last poll, the stream had work to do that the executor needs.
    pub fn needs_polling(&self) -> bool {
        let QueuedProgress { downloaded, freed, ref loans, .. } = *self.progress;
        let (segments, depth) = (self.call.windows.segments, self.call.windows.layout.depth);
        let lead = match self.call.form {
            Form::Steps { .. } => return freed == downloaded,
            Form::Copies { lead, .. } => lead,
            Form::Relay { .. } => usize::MAX,
        };
        let finished = freed + loans.len();
        freed == segments || downloaded < segments.min(freed + depth).min(finished.saturating_add(lead))
    }

    /// Frees the segments that are `finished` and that no peer is reading, for a stream that copies by itself.
    fn follow_copies(&mut self, mesh: &mut Mesh, finished: usize) {
        let QueuedProgress { downloaded, freed, loans, .. } = self.progress;
        loans.resize(finished - *freed, mesh.lending().loans());
        let returned = mesh.lending().returned_loans();
        while loans.front().is_some_and(|&made| made <= returned) {
            loans.pop_front();
            *freed += 1;
        }
        for (flag, value) in [(&self.call.flags.host, BEGUN + *freed as u32), (&self.call.flags.gate, finished as u32)]
        {
            if flag.load(SeqCst) != value {
                flag.store(value, SeqCst);
            }
        }
        *downloaded = self.call.windows.segments.min(self.call.progress());
    }

    /// Once a whole batch is `finished`, has the next step upload it and download another. The first step has gone on
    /// the vote, so step k downloads batch k − 1.
    fn direct_steps(&mut self, job: Job, lists: &Lists, batch: usize, finished: usize) {
        let segments = self.call.windows.segments;
        if !self.call.has_caught_up() || self.progress.freed == segments {
            return;
        }
        let step = self.call.progress();
        let downloaded = segments.min((step - 1) * batch);
        self.progress.downloaded = downloaded;
        if finished == downloaded {
            // SAFETY: the stream has run every step that it has been let into.
            let [uploads, downloads] = unsafe { lists.rewrite() };
            self.write_list(job, uploads, Buffer::Output, self.progress.freed..finished);
            self.write_list(job, downloads, Buffer::Input, finished..segments.min(finished + batch));
            self.call.open_step(step, finished == segments);
            self.progress.freed = finished;
        }
    }

    /// Has `list` download those `segments` of the input, or upload those of the output.
    fn write_list(&mut self, job: Job, mut list: ListWriter, buffer: Buffer, segments: Range<usize>) {
        let view = if buffer == Buffer::Input { &job.data.input } else { &job.data.output };
        let Some(ring) = self.call.windows.ring(buffer) else { return };
        let extents = self.progress.extents.of_ring(job, buffer, (segments, &self.call.windows.layout), |_| true);
        for &Extent { buffer_offset, window_offset, bytes } in extents {
            let (own, window) =
                (Address::In(view, buffer_offset), Address::At(ring.address() + window_offset as DeviceAddress));
            let (to, from) = if buffer == Buffer::Input { (window, own) } else { (own, window) };
            list.add(to, &[from], bytes);
        }
    }
}

// SAFETY: the stream leaves a segment's windows alone from when it counts the download until the host frees them. Each
// block has its own part of a window, which is the same for input and output. `InPlace` vouches for the scratch, and an
// empty buffer has no runs.
unsafe impl Memory for QueuedMemory<'_> {
    fn lends(&self) -> bool {
        self.lends
    }

    fn folds_own_input(&self) -> bool {
        matches!(self.call.form, Form::Copies { own_block: Some(block), .. } if block.is_folded())
    }

    /// A result that is not final is copied by the peers' processors, which find it soonest in a cache.
    fn eviction(&self, policy: CachePolicy) -> Option<Eviction> {
        (policy == CachePolicy::Bypass).then_some(Eviction::Result)
    }

    fn poll(&mut self, job: Job, mesh: &mut Mesh, finished: usize) -> Result<usize, Halt> {
        match &self.call.form {
            Form::Copies { .. } | Form::Relay { .. } => self.follow_copies(mesh, finished),
            Form::Steps { batch, memory, .. } => {
                self.direct_steps(
                    job,
                    memory.ready().expect("a call gets steps only once the memory is ready").lists,
                    *batch,
                    finished,
                );
            }
        }
        Ok(self.progress.downloaded)
    }

    fn locate(&self, job: Job, blocks: &Blocks, segment: usize, emit: impl FnMut(Run)) {
        match self.call.windows.of(blocks.buffer, segment) {
            Some(window) => window.locate(job, blocks, segment, emit),
            None => self.host.locate(job, blocks, segment, emit),
        }
    }

    fn is_settled(&self) -> bool {
        self.call.is_done()
    }
}
