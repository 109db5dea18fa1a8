//! The runners, and the choice among them. A new one is a file here, a field of [`Runners`] and an arm of its `with`.

mod host;
mod interface;
mod queued;
mod staged;

use self::host::HostRunner;
pub(super) use self::interface::{LocalWait, Runner};
use self::queued::QueuedRunner;
use self::staged::StagedRunner;
use super::call::Call;
use crate::device;

/// One group's runners.
pub(super) struct Runners {
    host: HostRunner,
    staged: Box<dyn Runner>,
    queued: Box<dyn Runner>,
}

impl Runners {
    pub fn new(device_options: device::Options, rank: usize) -> Self {
        let staged = Box::new(StagedRunner::new(device_options, rank));
        Self { host: HostRunner::new(), staged, queued: Box::new(QueuedRunner::new()) }
    }

    /// Passes the runner of `call` to `action`. Each arm has its own copy of `action`, so that the compiler can inline
    /// the host's runner into the path of a small call.
    #[inline(always)]
    pub fn with<T>(&mut self, call: &Call, action: impl FnOnce(&mut dyn Runner) -> T) -> T {
        if call.data.is_on_device() {
            action(if call.queued.is_some() { &mut *self.queued } else { &mut *self.staged })
        } else {
            action(&mut self.host)
        }
    }

    pub fn trim(&mut self) {
        self.host.trim();
        self.staged.trim();
        self.queued.trim();
    }
}
