//! Host memory that devices can copy to and from while the processor does something else.
//!
//! Unpinning waits for the whole device, so memory is pinned a chunk at a time as it is needed, and stays so.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, thread};

use allhands_transport::{Mesh, Run};
use cudarc::driver::sys;
use memmap2::{MmapMut, MmapRaw};

use super::driver::Device;
use super::gate::is_any_stream_stuck;
use crate::device::Options;
use crate::{Error, Result};

const CHUNK_BYTES: usize = 2 << 20;

/// The memory behind the input and output buffers of all of a group's cache entries.
#[derive(Default)]
pub(crate) struct Windows {
    pub input: Span,
    pub output: Span,
    memory: Option<Pinned>,
}

/// A mapping, of which the first so many chunks are pinned. No copy may be using it when it is dropped.
pub(super) struct Pinned {
    memory: Run,
    chunks: Chunks,
    /// Where the pinned bytes are counted.
    meter: Arc<AtomicU64>,
    /// Whether it is dropped in the course of some call, which must not wait for the device.
    pub unpins_in_background: bool,
}

/// A part of some [`Pinned`] memory.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Span {
    /// The address of the whole memory, with its provenance exposed.
    origin: usize,
    offset: usize,
    pub bytes: usize,
}

/// Unpins its chunks before their mapping goes.
#[derive(Default)]
struct Chunks {
    pinned: Vec<(Device, Run)>,
    _mapping: Option<Box<dyn Send>>,
}

impl Windows {
    /// Lays out an input and an output buffer of these sizes. They lie in shared memory if `mesh` has any that can be
    /// pinned.
    pub fn resize(
        &mut self,
        [input, output]: [usize; 2],
        device: usize,
        options: &Options,
        mesh: &mut Mesh,
    ) -> Result<()> {
        let (limit, meter) = (options.collective_bytes(), || options.meter.clone());
        let memory = match &mut self.memory {
            Some(memory) => memory,
            slot => {
                let shared = mesh.windows().map(|windows| Pinned::shared(windows, limit, meter()));
                let shared = shared.and_then(|mut shared| match shared.pin(0..1, device) {
                    Ok(_) => Some(shared).filter(|shared| shared.memory.bytes == limit),
                    Err(error) => {
                        tracing::warn!(%error, "cannot pin shared memory; staging will use private memory");
                        None
                    }
                });
                slot.insert(shared.map_or_else(|| Pinned::private(limit, meter()), Ok)?)
            }
        };
        let both = memory.pin(0..input + output, device)?;
        (self.input, self.output) = (both.part(0, input), both.part(input, output));
        Ok(())
    }
}

impl Pinned {
    /// Up to `bytes` that no other process sees.
    pub fn private(bytes: usize, meter: Arc<AtomicU64>) -> Result<Self> {
        let mapping = MmapMut::map_anon(bytes).map_err(|error| Error::system("map memory for staging", &error))?;
        // Only a hint, which some kernels refuse.
        let _ = allhands_transport::os::prefer_huge_pages(&mapping);
        let mapping = MmapRaw::from(mapping);
        Ok(Self::new(Run { data: mapping.as_mut_ptr(), bytes }, Box::new(mapping), meter))
    }

    /// Up to `bytes` of a rank's shared memory.
    pub fn shared(windows: allhands_transport::Windows, bytes: usize, meter: Arc<AtomicU64>) -> Self {
        let whole = windows.run();
        Self::new(Run { bytes: bytes.min(whole.bytes), ..whole }, Box::new(windows), meter)
    }

    fn new(memory: Run, mapping: Box<dyn Send>, meter: Arc<AtomicU64>) -> Self {
        Self {
            memory,
            chunks: Chunks { pinned: Vec::new(), _mapping: Some(mapping) },
            meter,
            unpins_in_background: false,
        }
    }

    /// The place in this memory of the `bytes` at `address`, if they lie in it.
    pub fn find(&self, address: *const u8, bytes: usize) -> Option<Range<usize>> {
        let start = address.addr().checked_sub(self.memory.data.addr())?;
        (start + bytes <= self.memory.bytes).then_some(start..start + bytes)
    }

    /// Pins the memory up to the end of `range` for all devices, by way of the device of this `ordinal`.
    pub fn pin(&mut self, range: Range<usize>, ordinal: usize) -> Result<Span> {
        assert!(range.end <= self.memory.bytes);
        for start in (self.chunks.pinned.len() * CHUNK_BYTES..range.end).step_by(CHUNK_BYTES) {
            let device = Device::get(ordinal)?;
            let (data, bytes) = (self.memory.data.wrapping_add(start), CHUNK_BYTES.min(self.memory.bytes - start));
            let doing = format!("pinning {bytes} bytes of host memory (ALLHANDS_PINNED_MEMORY sets the limit)");
            let portable = sys::CU_MEMHOSTREGISTER_PORTABLE;
            // SAFETY: the chunk is mapped until it has been unpinned.
            device.call(&doing, || unsafe { sys::cuMemHostRegister_v2(data.cast(), bytes, portable) })?;
            self.chunks.pinned.push((device, Run { data, bytes }));
            self.meter.fetch_add(bytes as u64, Relaxed);
        }
        Ok(Span { origin: self.memory.data as usize, offset: range.start, bytes: range.len() })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let chunks = mem::take(&mut self.chunks);
        self.meter.fetch_sub(chunks.pinned.iter().map(|(_, run)| run.bytes as u64).sum(), Relaxed);
        // Closing a group must not wait for the stream that made it fail.
        if !chunks.pinned.is_empty() && (self.unpins_in_background || is_any_stream_stuck()) {
            let _ = thread::Builder::new().name("allhands-unpin".into()).spawn(move || drop(chunks));
        }
    }
}

impl Drop for Chunks {
    fn drop(&mut self) {
        for (device, run) in &self.pinned {
            // SAFETY: the chunk was pinned at this address, and no copy uses it.
            let _ = device.call("unpinning memory", || unsafe { sys::cuMemHostUnregister(run.data.cast()) });
        }
    }
}

impl Span {
    /// The `bytes` at `offset` in this span.
    pub fn part(self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.bytes);
        Self { offset: self.offset + offset, bytes, ..self }
    }

    pub fn run(self) -> Run {
        Run { data: (self.origin + self.offset) as *mut u8, bytes: self.bytes }
    }

    /// The span cut where chunks end, since the driver refuses a copy that crosses from one into the next.
    pub(super) fn runs(mut self) -> impl Iterator<Item = Run> {
        std::iter::from_fn(move || {
            let bytes = self.bytes.min(CHUNK_BYTES - self.offset % CHUNK_BYTES);
            let run = self.part(0, bytes).run();
            self = self.part(bytes, self.bytes - bytes);
            (bytes > 0).then_some(run)
        })
    }
}
