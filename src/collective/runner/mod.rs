//! The runners, and the choice among them. A new one is a file here, a field of [`Runners`] and an arm of its `with`.

mod exchange;
mod host;
mod interface;
mod queued;
mod staged;

use std::sync::Arc;

use allhands_transport::{Mesh, Stamp};

use self::exchange::ExchangeRunner;
use self::host::HostRunner;
pub(super) use self::interface::{LocalWait, Runner};
use self::queued::QueuedRunner;
use self::staged::StagedRunner;
use super::cache::{Entry, Guard};
use super::call::Call;
use crate::Result;
use crate::device::{self, ExchangeMemory};

/// One group's runners.
pub(super) struct Runners {
    host: HostRunner,
    staged: Box<dyn Runner>,
    queued: Box<dyn Runner>,
    exchange: ExchangeRunner,
}

impl Runners {
    pub fn new(device_options: device::Options, rank: usize, memory: Arc<ExchangeMemory>) -> Self {
        let exchange = ExchangeRunner::new(&device_options, memory);
        let staged = Box::new(StagedRunner::new(device_options, rank));
        Self { host: HostRunner::new(), staged, queued: Box::new(QueuedRunner::new(rank)), exchange }
    }

    /// Begins `call` on the runner for where its buffers are. If it has a vote, that comes first.
    #[inline(always)]
    pub fn begin(&mut self, call: &Call, entry: &Entry, stamp: Stamp, mesh: &mut Mesh) -> Result<Option<Guard>> {
        self.exchange.is_active = false;
        let buffers = self.with(
            call,
            #[inline(always)]
            |runner| runner.begin(call, entry, stamp, mesh),
        )?;
        if entry.algorithm().has_vote {
            self.exchange.begin(call, entry, stamp, mesh)?;
        }
        Ok(buffers)
    }

    /// Whether the call that was last begun is in its vote, or has won it.
    #[inline(always)]
    pub fn is_exchanging(&self) -> bool {
        self.exchange.is_active
    }

    /// `call`, which had a vote, has succeeded.
    pub fn finish_vote(&mut self, call: &Call) {
        self.exchange.finish(call);
    }

    pub fn exchange_memory(&self) -> Arc<ExchangeMemory> {
        self.exchange.memory()
    }

    /// Passes the runner of `call` to `action`. Each arm has its own copy of `action`, so that the compiler can inline
    /// the host's runner into the path of a small call.
    #[inline(always)]
    pub fn with<T>(&mut self, call: &Call, action: impl FnOnce(&mut dyn Runner) -> T) -> T {
        if self.is_exchanging() {
            action(&mut self.exchange)
        } else if call.data.is_on_device() {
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
