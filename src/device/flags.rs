//! The words of pinned memory through which a stream and the host tell each other how far a queued call has got.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::api::{DeviceAddress, Library, device_error};
use super::context::Device;
use super::options::Options;
use super::pinned::{PinnedMemory, Span};
use crate::Result;

/// One call's flags, which start at zero. A stream can write one, or wait until one has reached a value.
#[repr(C, align(16))]
pub(super) struct Flags {
    /// How far the host has got.
    pub host: AtomicU32,
    /// How far the stream has got.
    pub stream: AtomicU32,
    /// Whether a call in a graph may be replayed, because the host has cleared the others.
    pub is_ready: AtomicU32,
    /// In steps, the one whose kernel may run its lists, while any other does nothing. Otherwise, how many segments the
    /// executor has finished.
    pub gate: AtomicU32,
}

/// The flags of all of a group's queued calls.
pub(super) struct FlagPool {
    span: Span,
    /// The indices that no call has. No driver function is called under this lock.
    free: Mutex<Vec<u32>>,
    _memory: Mutex<PinnedMemory>,
}

/// A call's hold on its flags. It is dropped only when no stream will use them again.
pub(super) struct FlagGuard {
    pool: Arc<FlagPool>,
    index: u32,
}

impl FlagPool {
    /// Pins the flags in the context of `device`. Every device can use them.
    pub fn new(options: &Options, device: Device) -> Result<Arc<Self>> {
        let mut memory = PinnedMemory::private(options.flag_bytes(), options.pinned_bytes.clone())?;
        (memory.is_mapped_for_devices, memory.unpins_in_background) = (true, true);
        let span = memory.pin(0..memory.capacity(), device.ordinal)?;
        let free = (0..(span.bytes / size_of::<Flags>()) as u32).rev().collect();
        Ok(Arc::new(Self { span, free: Mutex::new(free), _memory: Mutex::new(memory) }))
    }

    /// Flags that are all zero.
    pub fn take(self: &Arc<Self>) -> Result<FlagGuard> {
        let capacity = self.span.bytes / size_of::<Flags>();
        let exhausted = || device_error(format!("a group has room for {capacity} calls in streams and graphs"));
        let guard = FlagGuard { index: self.free.lock().pop().ok_or_else(exhausted)?, pool: self.clone() };
        guard.set_all(0);
        Ok(guard)
    }
}

impl FlagGuard {
    /// Where `device` finds `flag`, which is one of these.
    pub fn address(&self, flag: &AtomicU32, device: Device) -> Result<DeviceAddress> {
        let (ordering, mut address) = (Library::ordering()?, 0);
        // SAFETY: the flag is in pinned memory, and the result is written to a local.
        device.call("finding a flag", |_| unsafe {
            ordering.cuMemHostGetDevicePointer_v2(&mut address, flag.as_ptr().cast(), 0)
        })?;
        Ok(address)
    }

    fn set_all(&self, value: u32) {
        [&self.host, &self.stream, &self.is_ready, &self.gate].into_iter().for_each(|flag| flag.store(value, SeqCst));
    }
}

impl std::ops::Deref for FlagGuard {
    type Target = Flags;

    fn deref(&self) -> &Flags {
        let run = self.pool.span.part(self.index as usize * size_of::<Flags>(), size_of::<Flags>()).run();
        // SAFETY: the pool keeps the memory mapped, it starts at a page, and any bits are valid atomics.
        unsafe { &*run.data.cast() }
    }
}

impl Drop for FlagGuard {
    fn drop(&mut self) {
        self.pool.free.lock().push(self.index);
    }
}
