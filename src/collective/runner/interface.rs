//! What the engine needs of a runner.

use allhands_transport::{Mesh, Stamp, ThreadLimit};

use crate::Result;
use crate::collective::cache::{Entry, Guard};
use crate::collective::call::Call;
use crate::executor::Halt;
use crate::reduce::Kernel;

/// Runs a cache entry's algorithm on a call's buffers, one call at a time, and never waits.
///
/// Each rank picks its runner alone, by where its own buffers are. So without a vote, a runner must send the frames of
/// the entry's schedule in the schedule's order, and fold in that order too.
pub(crate) trait Runner: Send {
    /// Sets up for `call`, whose frames carry `stamp`. If it uses the entry's buffers it returns their guard, which the
    /// engine keeps until the call has ended.
    fn begin(&mut self, call: &Call, entry: &Entry, stamp: Stamp, mesh: &mut Mesh) -> Result<Option<Guard>>;

    /// Does a bounded amount of work. Says whether the call is complete, and sets `moved` if it got anywhere.
    fn advance(
        &mut self,
        call: &Call,
        entry: &Entry,
        kernel: Option<Kernel>,
        mesh: &mut Mesh,
        moved: &mut bool,
    ) -> Result<bool, Halt>;

    /// Passes to `emit` the ranks that the call is waiting for, some perhaps twice.
    fn awaited(&self, call: &Call, entry: &Entry, mesh: &Mesh, emit: &mut dyn FnMut(usize));

    /// What the call is waiting for on this rank. No link will signal the end of that, so it has to be polled.
    fn local_wait(&self) -> Option<LocalWait> {
        None
    }

    /// Ends a call that has failed. When this returns, nothing refers to the call's memory.
    fn cancel(&mut self) {}

    /// Frees the memory that it keeps between calls.
    fn trim(&mut self);
}

/// Something on its own rank that holds a call up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LocalWait {
    /// The work that the caller gave its CUDA stream before the call.
    Stream,
    /// The runner's own copies or kernels.
    Copies,
}

/// Limits the threads of a call beside which the program's own run on. A helper that lost its core would hold it up.
pub(super) fn leave_cores_free(entry: &Entry, mesh: &Mesh) -> ThreadLimit {
    // Three threads take as long over four stripes as two do.
    let fewest = if entry.algorithm().is_in_shared_memory { 1 } else { mesh.most_stripes() };
    ThreadLimit::new((3 * mesh.pool().threads()).div_ceil(4).max(fewest))
}
