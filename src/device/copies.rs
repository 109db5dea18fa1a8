//! What can be put on a stream: copies, and waits for the host.

use allhands_transport::Run;

use super::api::{self, Api, Copy2D, DeviceAddress, Library, Rows, Status, Stream};
use super::context::{Device, Event};
use super::extents::Extent;
use super::pinned::Span;
use crate::Result;
use crate::buffer::View;

/// The driver gives an upload of fewer bytes than about this to the compute engine.
const COPY_ENGINE_FROM_BYTES: usize = 32 << 10;

/// A stream that someone else owns, and its device.
#[derive(Clone, Copy)]
pub(super) struct DeviceStream {
    pub device: Device,
    handle: Stream,
}

impl DeviceStream {
    /// # Safety
    /// `handle` is a stream of `device`, and lives for as long as the result is used.
    pub unsafe fn new(device: Device, handle: Stream) -> Self {
        Self { device, handle }
    }

    pub fn handle(self) -> Stream {
        self.handle
    }

    /// Whether work on it would go into a graph, or invalidate one.
    pub fn is_capturing(self) -> Result<bool> {
        // SAFETY: the stream is live, and of this device.
        unsafe { self.device.is_capturing(self.handle) }
    }

    /// Waits for all its work.
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is live.
        self.device.call("waiting for copies", |api| unsafe { api.cuStreamSynchronize(self.handle) })
    }

    /// Returns once none of its work is running, whatever errors the driver gives meanwhile.
    pub fn drain(self) {
        while self.synchronize().is_err() && !self.device.is_dead() {
            std::thread::yield_now();
        }
    }

    /// Queues copies of `extents` from `buffer` to `window`.
    ///
    /// # Safety
    /// `buffer` is on this device. Both stay valid, and their extents are left alone, until the copies are done.
    pub unsafe fn download(self, buffer: &View, window: Span, extents: &[Extent]) -> Result<()> {
        // SAFETY: the caller vouches for both ends.
        self.copy_extents("copying to the host", buffer, window, extents, |api, device, host| unsafe {
            api.cuMemcpyDtoHAsync_v2(host.data, device, host.bytes, self.handle)
        })
    }

    /// Queues copies of `extents` from `window` to `buffer`.
    ///
    /// # Safety
    /// As for [`download`](Self::download), and `buffer` is writable.
    pub unsafe fn upload(self, window: Span, buffer: &View, extents: &[Extent]) -> Result<()> {
        // SAFETY: the caller vouches for both ends.
        self.copy_extents("copying from the host", buffer, window, extents, |api, device, host| unsafe {
            upload_on_copy_engine(api, device, host, self.handle)
        })
    }

    /// Queues a copy of all of `source`, which is on `owner`, to `offset` in `buffer`.
    ///
    /// # Safety
    /// As for [`upload`](Self::upload), and this device is `owner` or has peer access to it.
    pub unsafe fn copy_from_device(self, source: &View, owner: Device, buffer: &View, offset: usize) -> Result<()> {
        let (context, mut runs) = (self.device.context, Vec::new());
        source.locate(0, source.bytes(), |run| runs.push(run));
        // SAFETY: the caller vouches for both ends.
        self.copy("copying from a device", buffer, offset, runs, |api, to, from| unsafe {
            api.cuMemcpyPeerAsync(to, context, from.data as DeviceAddress, owner.context, from.bytes, self.handle)
        })
    }

    /// Queues a copy of `bytes` from an offset in one buffer to an offset in another, but for what is there already.
    ///
    /// # Safety
    /// Both buffers are on this device and stay valid, and those parts are left alone, until the copies are done.
    pub unsafe fn copy_within(self, from: (&View, usize), to: (&View, usize), bytes: usize) -> Result<()> {
        let mut runs = Vec::new();
        from.0.locate(from.1, bytes, |run| runs.push(run));
        self.copy("copying on a device", to.0, to.1, runs, |api, to, from| match from.data as DeviceAddress {
            address if address == to => Status::SUCCESS,
            // SAFETY: the caller vouches for both ends.
            address => unsafe { api.cuMemcpyDtoDAsync_v2(to, address, from.bytes, self.handle) },
        })
    }

    /// Queues a write of zeros to the `bytes` at `address`.
    ///
    /// # Safety
    /// They are on this device, and stay valid and are left alone until the write is done.
    pub unsafe fn clear(self, address: DeviceAddress, bytes: usize) -> Result<()> {
        let api = Library::kernels()?;
        // SAFETY: the stream is live, and the caller vouches for the memory.
        self.device.call("clearing memory", |_| unsafe { api.cuMemsetD8Async(address, 0, bytes, self.handle) })
    }

    /// Holds back its later work until `flag` is at least `value`.
    ///
    /// # Safety
    /// `flag` is a word that this device can reach, and stays so until the wait has passed.
    pub unsafe fn wait_for_flag(self, flag: DeviceAddress, value: u32) -> Result<()> {
        let ordering = Library::ordering()?;
        // SAFETY: the stream is live, and the caller vouches for the flag.
        self.device.call("queueing a wait", |_| unsafe {
            ordering.cuStreamWaitValue32_v2(self.handle, flag, value, api::WAIT_UNTIL_AT_LEAST)
        })
    }

    /// Queues a write of `value` to `flag`. Whoever sees it also sees the stream's earlier writes.
    ///
    /// # Safety
    /// As for [`wait_for_flag`](Self::wait_for_flag).
    pub unsafe fn write_flag(self, flag: DeviceAddress, value: u32) -> Result<()> {
        let ordering = Library::ordering()?;
        // SAFETY: the stream is live, and the caller vouches for the flag.
        self.device.call("queueing a signal", |_| unsafe {
            ordering.cuStreamWriteValue32_v2(self.handle, flag, value, api::WRITE_AFTER_BARRIER)
        })
    }

    /// Holds back its later work until the work before `event` is done.
    pub fn wait_for_event(self, event: &Event) -> Result<()> {
        let ordering = Library::ordering()?;
        // SAFETY: the stream and the event are live.
        self.device.call("queueing a wait", |_| unsafe { ordering.cuStreamWaitEvent(self.handle, event.handle(), 0) })
    }

    fn copy_extents(
        self,
        doing: &str,
        buffer: &View,
        window: Span,
        extents: &[Extent],
        copy: impl Fn(&Api, DeviceAddress, Run) -> Status,
    ) -> Result<()> {
        extents.iter().try_for_each(|&Extent { buffer_offset, window_offset, bytes }| {
            self.copy(doing, buffer, buffer_offset, window.part(window_offset, bytes).runs(), &copy)
        })
    }

    /// Pairs `runs` with the bytes of `buffer` from `offset` on, and has `copy` queue each part that is contiguous in
    /// both.
    fn copy(
        self,
        doing: &str,
        buffer: &View,
        mut offset: usize,
        runs: impl IntoIterator<Item = Run>,
        copy: impl Fn(&Api, DeviceAddress, Run) -> Status,
    ) -> Result<()> {
        self.device.call(doing, |api| {
            let mut status = Status::SUCCESS;
            for Run { mut data, bytes } in runs {
                buffer.locate(offset, bytes, |own| {
                    status = status.and_then(|| copy(api, own.data as DeviceAddress, Run { data, bytes: own.bytes }));
                    data = data.wrapping_add(own.bytes);
                });
                offset += bytes;
            }
            status
        })
    }
}

/// Queues an upload in a form that the driver gives to a copy engine.
///
/// Processes that share a device take turns at its compute engine, so a small copy there waits some 200 µs for a switch
/// of contexts. A two-dimensional copy always goes to a copy engine, which all processes can use at once. So a small
/// upload is sent as two rows, and if its length is odd, its last two bytes follow as two more.
///
/// # Safety
/// As for [`DeviceStream::upload`].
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
