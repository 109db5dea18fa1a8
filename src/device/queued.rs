//! A collective in the order of its buffers' stream, which the host runs by flags alone.
//!
//! All of the call's copies are put on the stream when the call is made, between waits for the host:
//!
//! | the stream | the host |
//! |---|---|
//! | waits until the call has begun | begins it, when the group's earlier calls have ended |
//! | downloads segments until all windows are taken, counting each | admits those that are counted to the executor |
//! | waits for the oldest segment, uploads it, and downloads another into its windows | counts the segments that the executor has finished |
//! | says that it is done | ends the call |
//!
//! The host's side never calls the driver. Freeing memory, loading a kernel and the like may hold the driver's locks
//! until the stream is idle, and the stream is waiting for the host.
//!
//! A call that fails **releases** its stream, whose waits then all pass. The copies still run, on whatever the windows
//! hold. So windows are never lent to peers here, who could not tell that they had changed.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use allhands_algorithms::{Blocks, Buffer};
use allhands_transport::{Mesh, Run};

use super::context::Device;
use super::copies::DeviceStream;
use super::extents::Extents;
use super::flags::FlagGuard;
use super::layout::{Layout, WindowMemory};
use super::pinned::Span;
use crate::Result;
use crate::executor::{Halt, InPlace, Job, Memory};

/// The host's flag once the call has begun. It then rises by one for each segment that the executor finishes.
const BEGUN: u32 = 1;
/// The stream's flag once a replay has reached the call. It is this plus the number of segments that are downloaded,
/// and one more when the last is uploaded.
const REACHED: u32 = 1;
/// Passes every wait. The driver compares by the sign of a 32-bit difference, so a larger value would pass fewer.
const RELEASED: u32 = i32::MAX as u32;

/// The pinned memory of one queued call. Whoever queues the call keeps this until the stream has finished with it.
/// Dropping it never calls the driver.
pub(crate) struct QueuedCall {
    device: Device,
    flags: FlagGuard,
    layout: Layout,
    /// The rings of the input and the output.
    rings: [Span; 2],
    segments: usize,
    /// Whether it is in a graph, which may replay it any number of times.
    pub is_captured: bool,
    /// Set if only some of its work could be queued, once that has run.
    is_abandoned: AtomicBool,
    _memory: WindowMemory,
}

/// The executor's [`Memory`] for one step of a [`QueuedCall`].
pub(crate) struct QueuedMemory<'a> {
    call: &'a QueuedCall,
    host: InPlace,
    /// How many segments the executor had finished at the last poll, and how many the stream had downloaded.
    finished: usize,
    downloaded: usize,
}

/// The stream's side.
impl QueuedCall {
    /// `rings` lie in `memory`, and were sized for `layout`.
    pub(super) fn new(
        job: Job,
        device: Device,
        flags: FlagGuard,
        (layout, rings, memory): (Layout, [Span; 2], WindowMemory),
        is_captured: bool,
    ) -> Self {
        flags.is_ready.store(1, SeqCst);
        let (segments, is_abandoned) = (job.program.geometry.segments, AtomicBool::new(false));
        Self { device, flags, layout, rings, segments, is_captured, is_abandoned, _memory: memory }
    }

    /// Puts the waits and copies of `job` on `stream`. It may block if the stream has a lot of work, so the host's side
    /// must already be on its way.
    ///
    /// # Safety
    /// This call was made for `job`, whose buffers belong to `stream`. They and this call last until the stream, or the
    /// graph that it is capturing, has finished with them.
    pub(super) unsafe fn put_on(&self, stream: DeviceStream, job: Job, rank: usize) -> Result<()> {
        let address = |flag| self.flags.address(flag, self.device);
        let (host_flag, stream_flag) = (address(&self.flags.host)?, address(&self.flags.stream)?);
        let (depth, mut extents) = (self.layout.depth, Extents::new(rank));
        // SAFETY: the caller vouches for the buffers and for this call's memory. From when the call has begun the
        // windows are its own, and the executor uses a segment's only between its download and its upload.
        unsafe {
            if self.is_captured {
                stream.wait_for_flag(address(&self.flags.is_ready)?, 1)?;
                stream.write_flag(stream_flag, REACHED)?;
            }
            stream.wait_for_flag(host_flag, BEGUN)?;
            for step in 0..self.segments + depth {
                if let Some(segment) = step.checked_sub(depth) {
                    stream.wait_for_flag(host_flag, BEGUN + 1 + segment as u32)?;
                    if let Some(window) = self.window(Buffer::Output, segment) {
                        stream.upload(window, &job.data.output, extents.of(job, Buffer::Output, segment, |_| true))?;
                    }
                }
                if step < self.segments {
                    if let Some(window) = self.window(Buffer::Input, step) {
                        stream.download(&job.data.input, window, extents.of(job, Buffer::Input, step, |_| true))?;
                    }
                    stream.write_flag(stream_flag, REACHED + 1 + step as u32)?;
                }
            }
            stream.write_flag(stream_flag, self.done_value())
        }
    }

    /// Says that the stream has run the part of this call that could be put on it, and will never get the rest.
    pub(super) fn abandon(&self) {
        self.is_abandoned.store(true, SeqCst);
    }

    /// The window for `segment` of `buffer`, unless that buffer is empty.
    fn window(&self, buffer: Buffer, segment: usize) -> Option<Span> {
        let Layout { devices: [input, output], is_in_place, depth, window_bytes } = self.layout;
        let ring = match buffer {
            Buffer::Input => input.map(|_| self.rings[0]),
            Buffer::Output => output.map(|_| self.rings[usize::from(!is_in_place)]),
            Buffer::Scratch => None,
        };
        Some(ring?.part(segment % depth * window_bytes, window_bytes))
    }

    fn done_value(&self) -> u32 {
        REACHED + self.segments as u32 + 1
    }
}

/// The host's side.
impl QueuedCall {
    /// Says, once for each replay, that a graph has reached this call.
    pub fn take_replay(&self) -> bool {
        self.flags.stream.load(SeqCst) == REACHED && self.flags.is_ready.compare_exchange(1, 0, SeqCst, SeqCst).is_ok()
    }

    /// Lets a graph replay this call again, after a replay has succeeded.
    pub fn reset(&self) {
        self.flags.host.store(0, SeqCst);
        self.flags.stream.store(0, SeqCst);
        self.flags.is_ready.store(1, SeqCst);
    }

    /// Lets the stream past this call, in every later replay too. The executor must have stopped running it.
    pub fn release(&self) {
        self.flags.host.store(RELEASED, SeqCst);
        self.flags.is_ready.store(RELEASED, SeqCst);
    }

    /// Whether the stream has finished with the call's memory. Unlike the other methods here, it calls the driver.
    pub fn is_drained(&self) -> bool {
        self.is_done() || self.is_abandoned.load(SeqCst) || self.device.is_dead()
    }

    fn is_done(&self) -> bool {
        self.flags.stream.load(SeqCst) == self.done_value()
    }
}

impl<'a> QueuedMemory<'a> {
    pub fn new(call: &'a QueuedCall, scratch: Run) -> Self {
        Self { call, host: InPlace { scratch }, finished: 0, downloaded: 0 }
    }

    /// Whether, at the last poll, the stream was still busy with what came before the call.
    pub fn waits_for_stream(&self) -> bool {
        self.downloaded == 0
    }

    /// Whether, at the last poll, the stream had copies to make that the executor needs.
    pub fn needs_polling(&self) -> bool {
        let QueuedCall { segments, layout, .. } = *self.call;
        self.finished == segments || self.downloaded < segments.min(self.finished + layout.depth)
    }
}

// SAFETY: the stream leaves a segment's windows alone from when it counts the download until the host counts the
// segment as finished. Each block has its own part of a window, which is the same for input and output. `InPlace`
// vouches for the scratch, and an empty buffer has no runs.
unsafe impl Memory for QueuedMemory<'_> {
    fn poll(&mut self, job: Job, _: &mut Mesh, finished: usize) -> Result<usize, Halt> {
        let QueuedCall { ref flags, segments, .. } = *self.call;
        assert_eq!(job.program.geometry.segments, segments);
        if flags.host.load(SeqCst) != BEGUN + finished as u32 {
            flags.host.store(BEGUN + finished as u32, SeqCst);
        }
        self.finished = finished;
        self.downloaded = segments.min(flags.stream.load(SeqCst).saturating_sub(REACHED) as usize);
        Ok(self.downloaded)
    }

    fn locate(&self, job: Job, blocks: &Blocks, segment: usize, emit: impl FnMut(Run)) {
        match self.call.window(blocks.buffer, segment) {
            Some(window) => window.locate(job, blocks, segment, emit),
            None => self.host.locate(job, blocks, segment, emit),
        }
    }

    fn is_settled(&self) -> bool {
        self.call.is_done()
    }
}
