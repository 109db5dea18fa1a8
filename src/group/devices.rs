//! Collectives in which a rank has a buffer on each of several devices.

use allhands_algorithms::Collective;

use crate::cuda::List;
use crate::{BufferMut, Error, Group, Reduction, Result};

/// Collectives for ranks that drive several devices. Each takes a list as [`cuda::Devices`](crate::cuda::Devices) does,
/// and crosses the network once, with the first buffer. Other ranks may have lists of other lengths, or make the plain
/// call.
impl Group {
    /// Replaces each of `buffers` on every rank with the reduction of all ranks' buffers.
    ///
    /// A rank reduces its own first. An average is therefore that of the ranks' averages, and 16-bit floats are rounded
    /// once more than in [`all_reduce`](Self::all_reduce).
    pub fn all_reduce_devices(&self, buffers: &mut [impl BufferMut], op: impl Into<Reduction>) -> Result<()> {
        self.driver.check_open()?;
        let (buffers, reduction) = (List::writable("all_reduce_devices", buffers)?, op.into());
        let devices = buffers.reduced_by(&reduction)?.devices()?.with_timeout(self.timeout);
        let local = devices.prepare(&buffers, &buffers)?;
        let call = self.caller().fold(Collective::AllReduce, buffers.first(), buffers.first(), reduction.clone())?;
        local.reduce(&buffers, &reduction, 0).map_err(|error| self.fail_locally(&error))?;
        self.driver.run(&call, self.timeout)?;
        local.broadcast(&buffers, 0).map_err(|error| self.fail_locally(&error))
    }

    /// Copies the first of the `buffers` of `root` to all the others, on every rank.
    pub fn broadcast_devices(&self, buffers: &mut [impl BufferMut], root: usize) -> Result<()> {
        self.driver.check_open()?;
        let buffers = List::writable("broadcast_devices", buffers)?;
        let devices = buffers.devices()?.with_timeout(self.timeout);
        let local = devices.prepare(&buffers, &buffers)?;
        self.driver.run(&self.caller().broadcast(buffers.first(), root)?, self.timeout)?;
        local.broadcast(&buffers, 0).map_err(|error| self.fail_locally(&error))
    }

    /// Fails the group for an error among this rank's devices, so that its peers do not wait for it.
    fn fail_locally(&self, error: &Error) -> Error {
        self.driver.abort(error.kind(), &format!("failed in {error}"));
        Error::new(error.kind(), [self.rank()], error.to_string())
    }
}
