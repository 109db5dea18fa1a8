//! A private stream of copies, and how far it has got.

use std::collections::VecDeque;

use allhands_transport::Run;

use super::api::{self, Api, Copy2D, DeviceAddress, Rows, Status, Stream};
use super::context::{Device, Event};
use super::pinned::Span;
use crate::Result;
use crate::buffer::View;

/// The driver gives an upload of fewer bytes than about this to the compute engine.
const COPY_ENGINE_FROM_BYTES: usize = 32 << 10;

/// Runs copies in order on one device. They are followed in **batches**, numbered from 1, each ended by an event.
///
/// It waits for no other stream, so its copies end unless the driver has put it on one hardware queue with a stream
/// that is stuck. Nothing can cancel them then, and they are waited for without limit.
pub(super) struct CopyStream {
    pub device: Device,
    stream: Stream,
    /// How many batches have been seen to be done.
    pub batches_done: u64,
    /// The event of each later batch.
    pending: VecDeque<Event>,
    spare: Vec<Event>,
    /// Whether copies have been queued since the last batch was ended.
    has_open_batch: bool,
}

impl CopyStream {
    pub fn new(device: Device, high_priority: bool) -> Result<Self> {
        let (mut stream, mut priority, mut highest) = (Stream::default(), 0, 0);
        // SAFETY: all results are written to locals.
        device.call("making a stream", |api| unsafe {
            let status = api.cuCtxGetStreamPriorityRange(&mut 0, &mut highest).and_then(|| {
                let wanted = if high_priority { highest } else { 0 };
                api.cuStreamCreateWithPriority(&mut stream, api::STREAM_NON_BLOCKING, wanted)
            });
            if status == Status::SUCCESS {
                api.cuStreamGetPriority(stream, &mut priority);
            }
            status
        })?;
        tracing::debug!(device = device.ordinal, priority, "made a stream for copies");
        Ok(Self { device, stream, batches_done: 0, pending: VecDeque::new(), spare: Vec::new(), has_open_batch: false })
    }

    /// Queues a copy that fills `span` from `offset` in `buffer`.
    ///
    /// # Safety
    /// `buffer` is on this device. Both stay valid, and are left alone, until the copy is done.
    pub unsafe fn download(&mut self, buffer: &View, offset: usize, span: Span) -> Result<()> {
        // SAFETY: the caller vouches for both ends.
        self.queue("copying to the host", buffer, offset, span.runs(), |api, device, host, stream| unsafe {
            api.cuMemcpyDtoHAsync_v2(host.data, device, host.bytes, stream)
        })
    }

    /// Queues a copy of `span` to `offset` in `buffer`.
    ///
    /// # Safety
    /// As for [`download`](Self::download), and `buffer` is writable.
    pub unsafe fn upload(&mut self, span: Span, buffer: &View, offset: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ends.
        self.queue("copying from the host", buffer, offset, span.runs(), |api, device, host, stream| unsafe {
            upload_on_copy_engine(api, device, host, stream)
        })
    }

    /// Queues a copy of all of `source`, which is on `owner`, to `offset` in `buffer`.
    ///
    /// # Safety
    /// As for [`upload`](Self::upload), and this device is `owner` or has peer access to it.
    pub unsafe fn copy_from_device(
        &mut self,
        source: &View,
        owner: Device,
        buffer: &View,
        offset: usize,
    ) -> Result<()> {
        let (context, mut runs) = (self.device.context, Vec::new());
        source.locate(0, source.bytes(), |run| runs.push(run));
        // SAFETY: the caller vouches for both ends.
        self.queue("copying from a device", buffer, offset, runs, |api, to, from, stream| unsafe {
            api.cuMemcpyPeerAsync(to, context, from.data as DeviceAddress, owner.context, from.bytes, stream)
        })
    }

    /// Ends the batch of the copies queued so far, and returns its number. With no new copy, that is the last batch's.
    pub fn end_batch(&mut self) -> Result<u64> {
        if self.has_open_batch {
            let event = self.spare.pop().map_or_else(|| Event::new(self.device), Ok)?;
            // SAFETY: the stream is live, and of the event's device.
            unsafe { event.record(self.stream) }?;
            self.pending.push_back(event);
            self.has_open_batch = false;
        }
        Ok(self.batches_done + self.pending.len() as u64)
    }

    /// Asks the driver which batches are done.
    pub fn poll(&mut self) -> Result<()> {
        while self.pending.front().map_or(Ok(false), Event::is_done)? {
            self.spare.extend(self.pending.pop_front());
            self.batches_done += 1;
        }
        Ok(())
    }

    /// Whether any copy has not been seen to be done.
    pub fn is_busy(&self) -> bool {
        self.has_open_batch || !self.pending.is_empty()
    }

    /// Waits for every copy. Even after an error none is running, since such an error ends all work in the context.
    pub fn drain(&mut self) -> Result<()> {
        if !self.is_busy() {
            return Ok(());
        }
        (self.batches_done, self.has_open_batch) = (self.batches_done + self.pending.len() as u64, false);
        self.spare.extend(self.pending.drain(..));
        // SAFETY: the stream is live.
        self.device.call("waiting for copies", |api| unsafe { api.cuStreamSynchronize(self.stream) })
    }

    /// Pairs `runs` with the bytes of `buffer` from `offset` on, and has `copy` queue each part that is contiguous in
    /// both.
    fn queue(
        &mut self,
        doing: &str,
        buffer: &View,
        mut offset: usize,
        runs: impl IntoIterator<Item = Run>,
        copy: impl Fn(&Api, DeviceAddress, Run, Stream) -> Status,
    ) -> Result<()> {
        self.device.call(doing, |api| {
            let mut status = Status::SUCCESS;
            for Run { mut data, bytes } in runs {
                buffer.locate(offset, bytes, |own| {
                    self.has_open_batch = true;
                    let other = Run { data, bytes: own.bytes };
                    status = status.and_then(|| copy(api, own.data as DeviceAddress, other, self.stream));
                    data = data.wrapping_add(own.bytes);
                });
                offset += bytes;
            }
            status
        })
    }
}

impl Drop for CopyStream {
    fn drop(&mut self) {
        let _ = self.drain();
        // SAFETY: the stream is live.
        let _ = self.device.call("destroying a stream", |api| unsafe { api.cuStreamDestroy_v2(self.stream) });
    }
}

/// Queues an upload in a form that the driver gives to a copy engine.
///
/// Processes that share a device take turns at its compute engine, so a small copy there waits some 200 µs for a switch
/// of contexts. A two-dimensional copy always goes to a copy engine, which all processes can use at once. So a small
/// upload is sent as two rows, and if its length is odd, its last two bytes follow as two more.
///
/// # Safety
/// As for [`CopyStream::upload`].
unsafe fn upload_on_copy_engine(api: &Api, device: DeviceAddress, host: Run, stream: Stream) -> Status {
    if !(2..COPY_ENGINE_FROM_BYTES).contains(&host.bytes) {
        // SAFETY: the caller vouches for both ends.
        return unsafe { api.cuMemcpyHtoDAsync_v2(device, host.data, host.bytes, stream) };
    }
    let two_rows = |offset: usize, row_bytes: usize| {
        let rows = |memory_type| Rows { memory_type, pitch: row_bytes, ..Rows::default() };
        let source = Rows { host: host.data as usize + offset, ..rows(api::MEMORY_TYPE_HOST) };
        let destination = Rows { device: device + offset as DeviceAddress, ..rows(api::MEMORY_TYPE_DEVICE) };
        // SAFETY: the rows lie within what the caller vouches for.
        unsafe { api.cuMemcpy2DAsync_v2(&Copy2D { source, destination, row_bytes, rows: 2 }, stream) }
    };
    match two_rows(0, host.bytes / 2) {
        Status::SUCCESS if host.bytes % 2 == 1 => two_rows(host.bytes - 2, 1),
        status => status,
    }
}
