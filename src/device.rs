//! What the rest of the crate needs of devices, with or without the `cuda` feature.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

#[cfg(not(feature = "cuda-unversioned"))]
pub(crate) use self::absent::{Gate, Pipeline, Relay, device_count, drop_keeping_context};
use crate::collective::Counters;
#[cfg(feature = "cuda-unversioned")]
pub(crate) use crate::cuda::{Gate, Pipeline, Relay, device_count, drop_keeping_context};
use crate::settings::Settings;

/// Sleeps last whole milliseconds, so a wait for a device polls without them until one is a small part of it.
const POLL_WITHOUT_SLEEP: Duration = Duration::from_millis(5);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// How a group stages device buffers.
#[derive(Clone, Default)]
#[cfg_attr(not(feature = "cuda-unversioned"), allow(dead_code))]
pub(crate) struct Options {
    /// The most that collectives and messages together may pin.
    pub pinned_bytes: usize,
    pub high_priority: bool,
    /// Where they count what they have pinned.
    pub meter: Arc<AtomicU64>,
}

impl Options {
    pub fn new(settings: &Settings, counters: &Counters) -> Self {
        let (pinned_bytes, high_priority) = (settings.pinned_bytes, settings.high_priority_streams);
        Self { pinned_bytes, high_priority, meter: counters.pinned_bytes.clone() }
    }
}

#[cfg(feature = "cuda-unversioned")]
impl Options {
    /// A multiple of every page size in use.
    const PAGE_BYTES: usize = 64 << 10;
    const MOST_MESSAGE_BYTES: usize = 4 << 20;
    /// Sixteen of the largest windows.
    const MOST_COLLECTIVE_BYTES: usize = 16 * allhands_transport::MAX_FRAME_BYTES;

    pub fn message_bytes(&self) -> usize {
        (self.pinned_bytes / 8).min(Self::MOST_MESSAGE_BYTES) / Self::PAGE_BYTES * Self::PAGE_BYTES
    }

    pub fn collective_bytes(&self) -> usize {
        (self.pinned_bytes - self.message_bytes()).min(Self::MOST_COLLECTIVE_BYTES) / Self::PAGE_BYTES
            * Self::PAGE_BYTES
    }
}

/// How many devices can be used.
pub(crate) fn count() -> usize {
    device_count().unwrap_or(0)
}

/// How long a thread that has `waited` for a device may sleep. No device can wake it.
pub(crate) fn poll_interval(waited: Duration) -> Duration {
    if waited < POLL_WITHOUT_SLEEP { Duration::ZERO } else { POLL_INTERVAL }
}

/// What a rank did whose stream is stuck.
pub(crate) fn stuck(timeout: Duration) -> String {
    format!("timed out after {} waiting for earlier work on its CUDA stream", crate::error::seconds(timeout))
}

/// A peer's timeout as it reads on the `rank` whose stream is the cause.
pub(crate) fn blame_stream(timeout: &crate::Error, rank: usize) -> crate::Error {
    let text = format!("{timeout}; rank {rank} is still waiting for earlier work on its CUDA stream");
    crate::Error::new(timeout.kind(), [timeout.ranks(), &[rank]].concat(), text)
}

/// Without the feature every gate refuses its device buffers, so the rest is never made.
#[cfg(not(feature = "cuda-unversioned"))]
mod absent {
    use allhands_algorithms::Blocks;
    use allhands_transport::{Mesh, Run};

    use super::Options;
    use crate::buffer::View;
    use crate::collective::Guard;
    use crate::executor::{Job, Memory};
    use crate::{Error, ErrorKind, Place, Result};

    #[derive(Default)]
    pub(crate) struct Gate(());
    pub(crate) enum Pipeline {}
    pub(crate) enum Relay {}

    pub(crate) fn device_count() -> Result<usize> {
        refuse()
    }

    pub(crate) fn drop_keeping_context<T>(_: T) {}

    fn refuse<T>() -> Result<T> {
        Err(Error::new(ErrorKind::Device, [], "CUDA is not available: allhands was built without its `cuda` feature"))
    }

    impl Gate {
        pub fn new(places: &[Place]) -> Result<Self> {
            if places.iter().all(|&place| place == Place::Host) { Ok(Self(())) } else { refuse() }
        }

        pub fn is_open(&self) -> Result<bool> {
            Ok(true)
        }
    }

    impl Pipeline {
        pub fn new(_: &Options, _: usize) -> Result<Self> {
            refuse()
        }

        pub fn begin(&mut self, _: Job, _: &mut Guard, _: Run, _: &mut Mesh) -> Result<()> {
            match *self {}
        }

        pub fn poll_gate(&mut self, _: &Gate) -> Result<()> {
            match *self {}
        }

        pub fn is_gated(&self) -> bool {
            match *self {}
        }

        pub fn needs_polling(&self) -> bool {
            match *self {}
        }

        pub fn drain(&mut self) {
            match *self {}
        }
    }

    // SAFETY: there is none.
    unsafe impl Memory for Pipeline {
        fn locate(&self, _: Job, _: &Blocks, _: usize, _: impl FnMut(Run)) {
            match *self {}
        }
    }

    impl Relay {
        pub fn new(_: &Options) -> Result<Self> {
            refuse()
        }

        pub fn part_bytes(&self) -> usize {
            match *self {}
        }

        pub unsafe fn read(&mut self, _: u64, _: &View, _: usize, _: usize, _: usize) -> Result<Run> {
            match *self {}
        }

        pub unsafe fn write(&mut self, _: Run, _: &View, _: usize, _: usize) -> Result<()> {
            match *self {}
        }

        pub fn drain(&mut self) -> Result<()> {
            match *self {}
        }
    }
}
