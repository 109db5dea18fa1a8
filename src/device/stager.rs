//! Copies between device buffers and windows of pinned memory, and knows when a window is idle again.

use smallvec::SmallVec;

use super::context::Device;
use super::copies::DeviceStream;
use super::extents::Extent;
use super::pinned::Span;
use super::stream::CopyStream;
use crate::Result;
use crate::buffer::View;

/// Some windows, numbered from 0, and the streams that copy to and from them.
///
/// Each device has one stream for each direction, made on first use, so that downloads and uploads overlap. Only
/// [`wait`](Self::wait), [`drain`](Self::drain) and what calls them block. Dropping the stager drains it, so it must be
/// dropped before its windows' memory.
pub(super) struct Stager {
    streams: Vec<(Direction, CopyStream)>,
    windows: Vec<Window>,
    high_priority: bool,
}

/// Which way a stream copies, seen from its device.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    FromDevice,
    ToDevice,
}

struct Window {
    memory: Span,
    /// The last batch that used it on each stream.
    batches: SmallVec<[Batch; 2]>,
}

/// Names some copies that were queued together. They are done only after all earlier ones on their stream.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    /// An index into the stager's streams.
    stream: usize,
    number: u64,
}

impl Stager {
    /// A stager with no windows yet.
    pub fn new(high_priority: bool) -> Self {
        Self { streams: Vec::new(), windows: Vec::new(), high_priority }
    }

    /// Forgets the windows, once no copy is using them.
    pub fn clear_windows(&mut self) -> Result<()> {
        self.windows.clear();
        self.drain()
    }

    /// Adds `windows`, whose memory must last until they are cleared or the stager has been drained for the last time.
    pub fn add_windows(&mut self, windows: impl IntoIterator<Item = Span>) {
        self.windows.extend(windows.into_iter().map(|memory| Window { memory, batches: SmallVec::new() }));
    }

    pub fn window_count(&self) -> usize {
        self.windows.len()
    }

    /// The memory of a window. The processor may use it while the window [is idle](Self::is_idle).
    pub fn memory(&self, window: usize) -> Span {
        self.windows[window].memory
    }

    /// Queues copies of `extents` from `buffer` to `window`.
    ///
    /// # Safety
    /// Until the window is idle, `buffer` stays valid, nothing writes its extents, and nothing else uses the window's.
    pub unsafe fn download(&mut self, buffer: &View, window: usize, extents: &[Extent]) -> Result<()> {
        let memory = self.memory(window);
        // SAFETY: the stream is of the buffer's device, and the caller vouches for both ends.
        let batch =
            self.queue(Direction::FromDevice, buffer, |stream| unsafe { stream.download(buffer, memory, extents) })?;
        self.windows[window].note(batch);
        Ok(())
    }

    /// Queues copies of `extents` from `window` to `buffer`.
    ///
    /// # Safety
    /// Until the window is idle, `buffer` stays writable, nothing else uses its extents, and nothing writes the
    /// window's.
    pub unsafe fn upload(&mut self, window: usize, buffer: &View, extents: &[Extent]) -> Result<()> {
        // SAFETY: the window is not idle before the batch is done, and the caller vouches for both ends until then.
        let batch = unsafe { self.upload_from(self.memory(window), buffer, extents) }?;
        self.windows[window].note(batch);
        Ok(())
    }

    /// As [`upload`](Self::upload), from pinned `memory` that is not one of the windows.
    ///
    /// # Safety
    /// As for `upload`, until the batch [is done](Self::is_done).
    pub unsafe fn upload_from(&mut self, memory: Span, buffer: &View, extents: &[Extent]) -> Result<Batch> {
        // SAFETY: the stream is of the buffer's device, and the caller vouches for both ends.
        self.queue(Direction::ToDevice, buffer, |stream| unsafe { stream.upload(memory, buffer, extents) })
    }

    /// Queues a copy of all of `source` straight to `offset` in `buffer`, through no window.
    ///
    /// # Safety
    /// The device of `buffer` is that of `source`, or has peer access to it. Until the stager has been drained, both
    /// stay valid, nothing writes `source`, and nothing else uses that part of `buffer`.
    pub unsafe fn copy_between_devices(&mut self, source: &View, buffer: &View, offset: usize) -> Result<()> {
        let (owner, stream) = (Device::get(ordinal(source))?, self.stream(Direction::ToDevice, ordinal(buffer))?);
        // SAFETY: the stream is of the buffer's device, and the caller vouches for the rest.
        unsafe { self.streams[stream].1.in_batch().copy_from_device(source, owner, buffer, offset) }
    }

    /// Has `work` queue some that uses no window, in order with the uploads to `buffer`.
    pub fn work_on_device(&mut self, buffer: &View, work: impl FnOnce(DeviceStream) -> Result<()>) -> Result<()> {
        self.queue(Direction::ToDevice, buffer, work).map(drop)
    }

    /// Asks the driver which copies are done. The three questions below are answered from what it said.
    pub fn poll(&mut self) -> Result<()> {
        self.streams.iter_mut().try_for_each(|(_, stream)| stream.poll())
    }

    pub fn is_done(&self, batch: Batch) -> bool {
        self.streams[batch.stream].1.batches_done >= batch.number
    }

    /// Whether all copies to and from `window` are done.
    pub fn is_idle(&self, window: usize) -> bool {
        self.windows[window].batches.iter().all(|&batch| self.is_done(batch))
    }

    /// Whether any copy at all is not done.
    pub fn is_busy(&self) -> bool {
        self.streams.iter().any(|(_, stream)| stream.is_busy())
    }

    /// Waits until `window` is idle, and returns its memory.
    pub fn wait(&mut self, window: usize) -> Result<Span> {
        for &Batch { stream, number } in &self.windows[window].batches {
            let (_, stream) = &mut self.streams[stream];
            while stream.batches_done < number {
                stream.poll()?;
                if stream.batches_done < number {
                    std::thread::yield_now();
                }
            }
        }
        Ok(self.memory(window))
    }

    /// Waits for all the streams' work, and returns the first error. Even after an error none is running.
    ///
    /// After any method has failed, this is the only way to know that the copies which it did queue have ended.
    pub fn drain(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for (_, stream) in &mut self.streams {
            outcome = outcome.and(stream.drain());
        }
        outcome
    }

    /// Has `copies` queue one batch on a stream of the device of `buffer`.
    fn queue(
        &mut self,
        direction: Direction,
        buffer: &View,
        copies: impl FnOnce(DeviceStream) -> Result<()>,
    ) -> Result<Batch> {
        let index = self.stream(direction, ordinal(buffer))?;
        let (_, stream) = &mut self.streams[index];
        copies(stream.in_batch())?;
        Ok(Batch { stream: index, number: stream.end_batch()? })
    }

    /// The index of the stream for this direction and device, which is made if there is none.
    fn stream(&mut self, direction: Direction, ordinal: usize) -> Result<usize> {
        let found =
            self.streams.iter().position(|(way, stream)| (*way, stream.device().ordinal) == (direction, ordinal));
        if found.is_none() {
            self.streams.push((direction, CopyStream::new(Device::get(ordinal)?, self.high_priority)?));
        }
        Ok(found.unwrap_or(self.streams.len() - 1))
    }
}

impl Window {
    fn note(&mut self, batch: Batch) {
        self.batches.retain(|earlier| earlier.stream != batch.stream);
        self.batches.push(batch);
    }
}

/// The device that `buffer` is on.
pub(super) fn ordinal(buffer: &View) -> usize {
    buffer.place.device().expect("only device buffers are staged")
}
