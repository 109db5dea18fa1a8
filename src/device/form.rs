//! Chooses what to put on the stream for a queued call. Each rank chooses alone, and any mix of forms works.

use std::sync::Arc;
use std::time::Duration;

use allhands_algorithms::Buffer;

use super::api::device_count;
use super::context::Device;
use super::exchange::{ExchangeMemory, Lists, Rounds};
use super::extents::Extents;
use super::kernels::Kernels;
use super::layout::Layout;
use super::options::Options;
use super::own_block::OwnBlock;
use super::queued::Form;
use crate::buffer::View;
use crate::executor::Job;
use crate::{DType, Op, Result};

/// Up to this size, one block of threads moves a buffer sooner than a copy engine and its flags do.
const MOST_RELAYED_BYTES: usize = 64 << 10;
/// A relay's deadline is for a host that will never answer. One that is running releases the call long before, although
/// the relay also waits for the group's earlier calls.
const DEADLINE_BEYOND_TIMEOUT: Duration = Duration::from_secs(600);
/// A smaller window is copied sooner than its loan would come back.
const LENT_FROM_BYTES: usize = 128 << 10;
/// Each flag idles the link for about as long as 512 KiB take, so batches are large. But the first and the last overlap
/// nothing, so a call has several.
const MOST_BATCH_BYTES: usize = 4 << 20;
const FEWEST_BATCHES: usize = 16;
const MOST_DEPTH: usize = 16;

/// What a rank's choice depends on besides the call.
pub(super) struct Forms {
    pub options: Options,
    pub exchange: Arc<ExchangeMemory>,
    /// Whether peers can map the rank's windows.
    pub has_shared_windows: bool,
    pub neighbours: Neighbours,
}

/// The job's ranks that may be using the same devices as this one, which is among them.
#[derive(Clone, Copy)]
pub(crate) struct Neighbours {
    pub on_machine: usize,
    pub in_process: usize,
}

impl Forms {
    /// The form and the windows of `job`, whose buffers are on `device`.
    pub fn choose(
        &self,
        job: Job,
        device: Device,
        fold: Option<(DType, Op)>,
        timeout: Duration,
        is_captured: bool,
    ) -> Result<(Form, Layout)> {
        // Loading waits for the device's streams, so it is done before the first call can hold one up.
        let kernels = Kernels::get(device).ok();
        if job.program.has_vote
            && let Some(rounds) = Rounds::new(job.data, &self.exchange)
        {
            return self.steps(job, rounds, fold);
        }
        let may_lend = self.has_shared_windows && job.program.geometry.slice_bytes() >= LENT_FROM_BYTES;
        let layout = Layout::new(job, &self.options, may_lend, MOST_DEPTH)?;
        let is_relayed = self.may_relay(is_captured) && self.is_for_relay(job);
        let form = match kernels.filter(|kernels| is_relayed && kernels.share_host_addresses) {
            Some(kernels) => {
                let deadline =
                    timeout.max(self.options.timeout).saturating_mul(2).saturating_add(DEADLINE_BEYOND_TIMEOUT);
                let deadline_ns = self.may_spin().then(|| deadline.as_nanos().try_into().unwrap_or(u64::MAX));
                Form::Relay { kernels, deadline_ns }
            }
            None => {
                let batch = batch(job, &layout);
                let own_block = OwnBlock::kept_on_device(job, self.exchange.rank, kernels.zip(fold));
                Form::Copies { batch, lead: lead(job, &layout, batch), own_block }
            }
        };
        Ok((form, layout))
    }

    /// There are enough steps for either outcome of the vote, so the rings are as deep as they can be.
    fn steps(&self, job: Job, rounds: Rounds, fold: Option<(DType, Op)>) -> Result<(Form, Layout)> {
        let (geometry, in_flight) = (job.program.geometry, job.program.in_flight);
        let layout = Layout::new(job, &self.options, false, Lists::MOST_PIECES / geometry.blocks)?;
        // The executor finishes no segment before it has all that are in flight with it.
        let batch = if layout.depth == geometry.segments { layout.depth } else { layout.depth / in_flight * in_flight };
        let count = rounds.steps().max(geometry.segments.div_ceil(batch) + 2);
        Ok((Form::Steps { count, batch, rounds, fold, memory: self.exchange.clone() }, layout))
    }

    /// Whether downloads may have a stream of their own. Ranks that share a process and a device would run out of
    /// hardware queues sooner, and their copies overlap each other's anyway.
    pub fn may_use_side_stream(&self) -> bool {
        device_count().is_ok_and(|devices| self.neighbours.in_process <= devices)
    }

    /// A kernel that spins would keep the device from the job's other processes.
    fn may_spin(&self) -> bool {
        self.neighbours.in_process == self.neighbours.on_machine
    }

    /// Any kernel waits for its process's turn on a shared device, which a copy engine does not. So other processes
    /// must be likely to have devices of their own, or the call be among kernels anyway, as one in a graph is.
    fn may_relay(&self, is_captured: bool) -> bool {
        is_captured || self.may_spin() || device_count().is_ok_and(|devices| self.neighbours.on_machine <= devices)
    }

    fn is_for_relay(&self, job: Job) -> bool {
        let mut extents = Extents::new(self.exchange.rank);
        let mut is_one_small_run = |buffer, view: &View| {
            view.bytes() == 0
                || view.bytes() <= MOST_RELAYED_BYTES
                    && view.as_run().is_some_and(|run| !run.data.is_null())
                    && extents.of(job, buffer, 0, |_| true).len() == 1
        };
        job.program.geometry.segments == 1
            && is_one_small_run(Buffer::Input, &job.data.input)
            && is_one_small_run(Buffer::Output, &job.data.output)
    }
}

/// How many segments are copied between two flags. A batch of downloads and one of uploads each keep up to `batch - 1`
/// windows idle. The rest must hold twice the segments in flight, or the stream could wait for a segment that needs a
/// download which is queued behind the wait.
fn batch(job: Job, layout: &Layout) -> usize {
    let (segments, in_flight) = (job.program.geometry.segments, job.program.in_flight);
    let most = if layout.depth == segments { segments } else { (layout.depth + 2).saturating_sub(2 * in_flight) / 2 };
    (MOST_BATCH_BYTES / layout.window_bytes.max(1)).min(segments / FEWEST_BATCHES).min(most).max(1)
}

/// How many segments the downloads may run ahead of the executor, or `usize::MAX` if the windows limit them anyway.
///
/// A copy engine runs all the copies that one process has ready before it turns to the next. So a rank that downloaded
/// into all its windows at once would delay its peers' first segments, without which nothing can be reduced.
fn lead(job: Job, layout: &Layout, batch: usize) -> usize {
    Some(2 * job.program.in_flight * batch).filter(|&lead| lead < layout.depth).unwrap_or(usize::MAX)
}
