//! A private stream of copies, and how far it has got.

use std::collections::VecDeque;
use std::ptr::null_mut;

use allhands_transport::Run;
use cudarc::driver::sys::{self, CUdeviceptr, CUresult};

use super::driver::{Device, Event};
use super::pinned::Span;
use crate::Result;
use crate::buffer::View;

/// The driver gives a copy to the device of fewer bytes than about this to the compute engine.
const COPY_ENGINE_FROM_BYTES: usize = 32 << 10;

/// Stands for all the copies that a [`Copier`] had been given at some time. Later ones are greater.
pub(super) type Ticket = u64;

/// Runs copies in order on one device. It waits for no other stream, so its copies end unless the driver has put it on
/// one hardware queue with a stream that is stuck. Nothing can cancel them then, and they are waited for without limit.
pub(super) struct Copier {
    pub device: Device,
    stream: sys::CUstream,
    /// The greatest ticket that is known to have landed, and an event for each later one.
    landed: Ticket,
    pending: VecDeque<Event>,
    spare: Vec<Event>,
    /// Whether there are copies that no ticket stands for yet.
    has_news: bool,
}

// SAFETY: any thread may use a stream.
unsafe impl Send for Copier {}

/// The copiers of one direction, by device, each made on first use.
pub(super) struct Copiers {
    by_device: Vec<Option<Copier>>,
    high_priority: bool,
}

impl Copier {
    pub fn new(device: Device, high_priority: bool) -> Result<Self> {
        let _visit = device.visit()?;
        let (mut stream, mut priority, mut highest) = (null_mut(), 0, 0);
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: all results are written to locals.
        unsafe {
            device.check(sys::cuCtxGetStreamPriorityRange(&mut 0, &mut highest), "making a stream")?;
            let wanted = if high_priority { highest } else { 0 };
            device.check(sys::cuStreamCreateWithPriority(&mut stream, flags, wanted), "making a stream")?;
            sys::cuStreamGetPriority(stream, &mut priority);
        }
        tracing::debug!(device = device.ordinal, priority, "made a stream for copies");
        Ok(Self { device, stream, landed: 0, pending: VecDeque::new(), spare: Vec::new(), has_news: false })
    }

    /// Queues a copy that fills `window` from `offset` in `buffer`.
    ///
    /// # Safety
    /// `buffer` is on this device. Both stay valid, and are left alone, until the copy has landed or been drained.
    pub unsafe fn fetch(&mut self, buffer: &View, offset: usize, window: Span) -> Result<()> {
        // SAFETY: the caller's promise.
        self.copy("copying to the host", buffer, offset, window.runs(), |device, host, stream| unsafe {
            sys::cuMemcpyDtoHAsync_v2(host.data.cast(), device, host.bytes, stream)
        })
    }

    /// Queues a copy of `window` to `offset` in `buffer`.
    ///
    /// # Safety
    /// As for [`fetch`](Self::fetch), and `buffer` is writable.
    pub unsafe fn store(&mut self, window: Span, buffer: &View, offset: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.copy("copying from the host", buffer, offset, window.runs(), |device, host, stream| unsafe {
            upload(device, host, stream)
        })
    }

    /// Pairs each of `others` with the next bytes of `buffer`, and has `queue` copy each contiguous part.
    pub fn copy(
        &mut self,
        doing: &str,
        buffer: &View,
        mut offset: usize,
        others: impl IntoIterator<Item = Run>,
        queue: impl Fn(CUdeviceptr, Run, sys::CUstream) -> CUresult,
    ) -> Result<()> {
        self.device.call(doing, || {
            let mut status = CUresult::CUDA_SUCCESS;
            for Run { mut data, bytes } in others {
                buffer.locate(offset, bytes, |own| {
                    if status == CUresult::CUDA_SUCCESS {
                        self.has_news = true;
                        status = queue(own.data as CUdeviceptr, Run { data, bytes: own.bytes }, self.stream);
                    }
                    data = data.wrapping_add(own.bytes);
                });
                offset += bytes;
            }
            status
        })
    }

    /// The ticket for all copies so far.
    pub fn ticket(&mut self) -> Result<Ticket> {
        if self.has_news {
            let event = self.spare.pop().map_or_else(|| Event::new(self.device), Ok)?;
            // SAFETY: the stream is live, and of the event's device.
            unsafe { event.record(self.stream) }?;
            self.pending.push_back(event);
            self.has_news = false;
        }
        Ok(self.landed + self.pending.len() as Ticket)
    }

    /// The greatest ticket whose copies are done.
    pub fn landed(&mut self) -> Result<Ticket> {
        while self.pending.front().map_or(Ok(false), Event::has_fired)? {
            self.spare.extend(self.pending.pop_front());
            self.landed += 1;
        }
        Ok(self.landed)
    }

    /// Waits for the copies of `ticket`.
    pub fn wait(&mut self, ticket: Ticket) -> Result<()> {
        while self.landed < ticket && self.landed()? < ticket {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Whether any copy has not been seen to land.
    pub fn is_busy(&self) -> bool {
        self.has_news || !self.pending.is_empty()
    }

    /// Waits for every copy. Even after an error none is running, since such an error ends all work in the context.
    pub fn drain(&mut self) -> Result<()> {
        if !self.is_busy() {
            return Ok(());
        }
        (self.landed, self.has_news) = (self.landed + self.pending.len() as Ticket, false);
        self.spare.extend(self.pending.drain(..));
        // SAFETY: the stream is live.
        self.device.call("waiting for copies", || unsafe { sys::cuStreamSynchronize(self.stream) })
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        let _ = self.drain();
        // SAFETY: the stream is live.
        let _ = self.device.call("destroying a stream", || unsafe { sys::cuStreamDestroy_v2(self.stream) });
    }
}

impl Copiers {
    pub fn new(high_priority: bool) -> Self {
        Self { by_device: Vec::new(), high_priority }
    }

    pub fn on(&mut self, ordinal: usize) -> Result<&mut Copier> {
        let device = Device::get(ordinal)?;
        self.by_device.resize_with(self.by_device.len().max(ordinal + 1), || None);
        match &mut self.by_device[ordinal] {
            Some(copier) => Ok(copier),
            slot => Ok(slot.insert(Copier::new(device, self.high_priority)?)),
        }
    }

    pub fn is_busy(&self) -> bool {
        self.by_device.iter().flatten().any(Copier::is_busy)
    }

    /// Drains every copier, and returns the first error.
    pub fn drain(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for copier in self.by_device.iter_mut().flatten() {
            outcome = outcome.and(copier.drain());
        }
        outcome
    }
}

/// Queues a copy from the host on a copy engine.
///
/// Processes that share a device take turns at its compute engine, so a small copy there waits some 200 µs for a switch
/// of contexts. One of two rows always goes to a copy engine, which all processes can use at once.
///
/// # Safety
/// As for [`Copier::store`].
unsafe fn upload(device: CUdeviceptr, host: Run, stream: sys::CUstream) -> CUresult {
    let two_rows = |offset: usize, row_bytes: usize| {
        let copy = sys::CUDA_MEMCPY2D {
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_HOST,
            srcHost: host.data.wrapping_add(offset).cast(),
            srcPitch: row_bytes,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstDevice: device + offset as CUdeviceptr,
            dstPitch: row_bytes,
            WidthInBytes: row_bytes,
            Height: 2,
            srcXInBytes: 0,
            srcY: 0,
            srcDevice: 0,
            srcArray: null_mut(),
            dstXInBytes: 0,
            dstY: 0,
            dstHost: null_mut(),
            dstArray: null_mut(),
        };
        // SAFETY: the rows lie within what the caller vouches for.
        unsafe { sys::cuMemcpy2DAsync_v2(&copy, stream) }
    };
    if !(2..COPY_ENGINE_FROM_BYTES).contains(&host.bytes) {
        // SAFETY: the caller's promise.
        return unsafe { sys::cuMemcpyHtoDAsync_v2(device, host.data.cast(), host.bytes, stream) };
    }
    match two_rows(0, host.bytes / 2) {
        CUresult::CUDA_SUCCESS if host.bytes % 2 == 1 => two_rows(host.bytes - 2, 1),
        status => status,
    }
}
