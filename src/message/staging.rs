//! How transfers reach buffers on a device. An error of the device fails the group, and with it every transfer.

use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use allhands_transport::{Fault, Run};
use parking_lot::Mutex;

use crate::Result;
use crate::buffer::View;
use crate::device::{Options, Relay};
use crate::error::Reporter;

/// A matcher's relay, which its transfers share.
pub(super) struct Staging {
    relay: Mutex<Relay>,
    reporter: Reporter,
    /// Set by the relay's first error.
    fault: OnceLock<Fault>,
    passages: AtomicU64,
}

/// One transfer's use of the relay. It must be [closed](Self::close) before the transfer ends.
pub(super) struct Passage {
    staging: Arc<Staging>,
    device: usize,
    number: u64,
}

impl Staging {
    pub fn new(options: &Options, reporter: Reporter) -> Result<Self> {
        Relay::new(options).map(|relay| Self {
            relay: Mutex::new(relay),
            reporter,
            fault: OnceLock::new(),
            passages: 0.into(),
        })
    }

    pub fn passage(self: &Arc<Self>, device: usize) -> Passage {
        Passage { staging: self.clone(), device, number: self.passages.fetch_add(1, Relaxed) }
    }

    fn attempt<T>(&self, action: impl FnOnce(&mut Relay) -> Result<T>) -> Option<T> {
        let outcome = action(&mut self.relay.lock());
        outcome
            .map_err(|error| self.fault.get_or_init(|| self.reporter.raise(error.kind(), &format!("met {error}"))))
            .ok()
    }
}

impl Passage {
    /// Up to `bytes` at `offset` in `buffer`, valid until the next use of any passage.
    ///
    /// # Safety
    /// `buffer` is the transfer's, and stays readable until the passage is closed.
    pub unsafe fn read(&self, buffer: &View, offset: usize, bytes: usize) -> Option<Run> {
        // SAFETY: the caller's promise, and no other transfer has this number.
        self.staging.attempt(|relay| unsafe {
            relay.read(self.number, buffer, self.device, offset, bytes.min(relay.part_bytes()))
        })
    }

    /// Starts copying `source` to `offset` in `buffer`.
    ///
    /// # Safety
    /// `source` is readable. `buffer` is the transfer's, and stays writable until the passage is closed.
    pub unsafe fn write(&self, source: Run, buffer: &View, offset: usize) {
        // SAFETY: the caller's promise.
        self.staging.attempt(|relay| unsafe { relay.write(source, buffer, self.device, offset) });
    }

    /// Waits for the copies of `transfer`, and says whether all have succeeded.
    pub fn close(&self, transfer: impl Display) -> Result<()> {
        self.staging.attempt(Relay::drain);
        self.staging.fault.get().map_or(Ok(()), |fault| Err(self.staging.reporter.names.explain(transfer, fault)))
    }
}
