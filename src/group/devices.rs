//! Collectives in which a rank has a buffer on each of several devices.

use allhands_algorithms::Collective;

use crate::cuda::{Devices, List, Prepared};
use crate::{BufferMut, Error, Group, Op, Reduction, Result, unwind};

/// Collectives for ranks that drive several devices. Each takes a list as [`cuda::Devices`](crate::cuda::Devices) does,
/// and crosses the network once, with the first buffer. Other ranks may have lists of other lengths, or make the plain
/// call, which counts as a list of one.
impl Group {
    /// Replaces each of `buffers` on every rank with the reduction of all ranks' buffers.
    ///
    /// A rank reduces its own first, so 16-bit floats are rounded once more than in [`all_reduce`](Self::all_reduce).
    /// For the same reason [`Op::Avg`] needs lists of one length on all ranks, or fails with a mismatch.
    pub fn all_reduce_devices(&self, buffers: &mut [impl BufferMut], op: impl Into<Reduction>) -> Result<()> {
        self.context().check_open()?;
        let (length, reduction) = (buffers.len(), op.into());
        let buffers = List::writable("all_reduce_devices", buffers)?.with_usable_streams()?;
        let first = buffers.reduced_by(&reduction)?.first();
        let mut call =
            self.caller().all_reduce_or_scan(Collective::AllReduce, first.clone(), first, reduction.clone())?;
        if reduction.op() == Some(Op::Avg) {
            call.signature = call.signature.over_lists_of(length);
        }
        let devices = self.devices(&buffers)?;
        let local = devices.prepare(&buffers, &buffers)?;
        self.run_locally(&buffers, &local, || local.reduce(&buffers, &reduction, 0))?;
        self.communicator.run(&mut call, self.timeout)?;
        self.run_locally(&buffers, &local, || local.broadcast(&buffers, 0))
    }

    /// Copies the first of the `buffers` of `root` to all the others, on every rank.
    pub fn broadcast_devices(&self, buffers: &mut [impl BufferMut], root: usize) -> Result<()> {
        self.context().check_open()?;
        let buffers = List::writable("broadcast_devices", buffers)?.with_usable_streams()?;
        let mut call = self.caller().broadcast(buffers.first(), root)?;
        let devices = self.devices(&buffers)?;
        let local = devices.prepare(&buffers, &buffers)?;
        self.communicator.run(&mut call, self.timeout)?;
        self.run_locally(&buffers, &local, || local.broadcast(&buffers, 0))
    }

    fn devices(&self, buffers: &List) -> Result<Devices> {
        let devices = Devices::of(buffers).map_err(|error| self.fail_locally(buffers, &error))?;
        Ok(devices.with_timeout(self.timeout))
    }

    /// Waits for the streams of `local` for as long as the group stands, and does `work` among this rank's devices.
    fn run_locally(&self, buffers: &List, local: &Prepared, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let (context, mut last_poll) = (self.context(), None);
        let waited = local.wait(|| {
            context.poll_interrupt_sparingly(&mut last_poll);
            context.membership().fault().is_some()
        });
        let outcome = waited.map_err(|error| error.within(buffers.name)).and_then(|()| {
            unwind::catch(work).unwrap_or_else(|panic| Err(Error::panicked(&panic).within(buffers.name)))
        });
        outcome.map_err(|error| self.fail_locally(buffers, &error))
    }

    /// Fails the group for an error among this rank's devices, so that its peers do not wait for it. An earlier fault
    /// stands, and is the one returned.
    fn fail_locally(&self, buffers: &List, error: &Error) -> Error {
        let reporter = &self.context().reporter;
        reporter.names.explain(buffers.name, &reporter.raise(error.kind(), &format!("failed in {error}")))
    }
}
