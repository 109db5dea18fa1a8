//! How transfers reach buffers on a device. An error of the device fails the group, and with it every transfer.

use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use allhands_transport::{Fault, Run};
use parking_lot::Mutex;

use crate::Result;
use crate::buffer::View;
use crate::device::{MessageWindows, Options};
use crate::error::Reporter;

/// A matcher's windows, which its transfers share.
pub(super) struct Staging {
    windows: Mutex<MessageWindows>,
    reporter: Reporter,
    /// Set by the first error of a device.
    fault: OnceLock<Fault>,
    /// How many transfers have used the windows.
    transfers: AtomicU64,
}

/// One transfer's use of the windows. It must be [closed](Self::close) before the transfer ends.
pub(super) struct StagedTransfer {
    staging: Arc<Staging>,
    /// Tells its parts in the windows from those of other transfers.
    number: u64,
}

impl Staging {
    pub fn new(options: &Options, reporter: Reporter) -> Result<Self> {
        MessageWindows::new(options).map(|windows| Self {
            windows: Mutex::new(windows),
            reporter,
            fault: OnceLock::new(),
            transfers: 0.into(),
        })
    }

    pub fn begin_transfer(self: &Arc<Self>) -> StagedTransfer {
        StagedTransfer { staging: self.clone(), number: self.transfers.fetch_add(1, Relaxed) }
    }

    /// Does `action` with the windows. If it fails, so does the group.
    fn attempt<T>(&self, action: impl FnOnce(&mut MessageWindows) -> Result<T>) -> Option<T> {
        let outcome = action(&mut self.windows.lock());
        outcome
            .map_err(|error| self.fault.get_or_init(|| self.reporter.raise(error.kind(), &format!("met {error}"))))
            .ok()
    }
}

impl StagedTransfer {
    /// Up to `bytes` at `offset` in `buffer`, valid until the next use of the windows.
    ///
    /// # Safety
    /// `buffer` is the transfer's, and stays readable until this is closed.
    pub unsafe fn read(&self, buffer: &View, offset: usize, bytes: usize) -> Option<Run> {
        // SAFETY: the caller vouches for the buffer, and no other transfer has this number.
        self.staging
            .attempt(|windows| unsafe { windows.read(self.number, buffer, offset, bytes.min(windows.part_bytes())) })
    }

    /// Starts copying `source` to `offset` in `buffer`.
    ///
    /// # Safety
    /// `source` is readable. `buffer` is the transfer's, and stays writable until this is closed.
    pub unsafe fn write(&self, source: Run, buffer: &View, offset: usize) {
        // SAFETY: the caller vouches for the source and the buffer.
        self.staging.attempt(|windows| unsafe { windows.write(source, buffer, offset) });
    }

    /// Waits for the copies of `transfer`, and says whether all have succeeded.
    pub fn close(&self, transfer: impl Display) -> Result<()> {
        self.staging.attempt(MessageWindows::drain);
        self.staging.fault.get().map_or(Ok(()), |fault| Err(self.staging.reporter.names.explain(transfer, fault)))
    }
}
