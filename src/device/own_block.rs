//! The block of a rank's input that ends in its own output, and so need not cross the link.

use allhands_algorithms::{Buffer, Collective};

use super::api::DeviceAddress;
use super::copies::DeviceStream;
use super::kernels::Kernels;
use crate::executor::{Data, Job, extent, holds_only_own_block};
use crate::{DType, Op, Result};

/// Work within a device waits for its process's turn there, which takes as long as moving this much over the link.
const KEPT_FROM_BYTES: usize = 4 << 20;

/// A rank's own block that its device copies or folds into the output.
#[derive(Clone, Copy)]
pub(super) struct OwnBlock {
    rank: usize,
    /// Where it is in the input and in the output.
    offsets: [usize; 2],
    bytes: usize,
    role: Role,
}

#[derive(Clone, Copy)]
enum Role {
    Copied,
    CopiedAndSent,
    /// The output gets the peer's block through the windows, and this one is then folded into it.
    ///
    /// Only a reduce-scatter of two ranks gains by that. More ranks would upload more than they spare, and an allreduce
    /// would have to download the result.
    Folded(&'static Kernels, (DType, Op)),
}

impl OwnBlock {
    /// That of `rank`, if both buffers are on one device and the block is in place already or large. `fold` is what
    /// can run the job's reduction there, if anything can.
    pub fn kept_on_device(job: Job, rank: usize, fold: Option<(&'static Kernels, (DType, Op))>) -> Option<Self> {
        use Collective::*;
        let Data { collective, input, output, .. } = job.data;
        if !matches!(collective, AllGather | Gather | Scatter | AllToAll | ReduceScatter)
            || input.place.device().is_none()
            || input.place.device() != output.place.device()
        {
            return None;
        }
        let block = |buffer| extent(job.data, buffer, rank);
        let offset = |buffer| if holds_only_own_block(*collective, buffer) { 0 } else { block(buffer).start };
        let (offsets, bytes) = ([Buffer::Input, Buffer::Output].map(offset), block(Buffer::Input).len());
        let is_in_place = bytes > 0 && input.run_at(offsets[0]).data == output.run_at(offsets[1]).data;
        let is_large = bytes >= KEPT_FROM_BYTES;
        let role = match collective {
            // In place, the peer's block would land on this one.
            ReduceScatter if is_large && !is_in_place && job.program.only_folds_one_peer() => {
                let is_one_run = [input, output].iter().all(|view| view.as_run().is_some() && !view.lacks_address());
                let (kernels, fold) = fold.filter(|_| is_one_run)?;
                Role::Folded(kernels, fold)
            }
            ReduceScatter => return None,
            AllGather => Role::CopiedAndSent,
            _ => Role::Copied,
        };
        (is_large || is_in_place).then_some(Self { rank, offsets, bytes, role })
    }

    /// Tells which blocks of `buffer` pass through the windows, given the one that is `kept` on the device.
    pub fn passes_through_windows(kept: Option<Self>, buffer: Buffer) -> impl Fn(usize) -> bool {
        let skipped = kept.filter(|kept| match kept.role {
            Role::Copied => true,
            Role::CopiedAndSent => buffer == Buffer::Output,
            Role::Folded(..) => buffer == Buffer::Input,
        });
        let skipped = skipped.map(|kept| kept.rank);
        move |block| Some(block) != skipped
    }

    /// Whether it is folded, which must follow the call's last upload. A copy may be made at any time.
    pub fn is_folded(self) -> bool {
        matches!(self.role, Role::Folded(..))
    }

    /// Queues its fold, or its copy unless it is in place.
    ///
    /// # Safety
    /// `stream` is of the buffers' device. They stay valid, and nothing else writes the block, until that is done.
    pub unsafe fn write_output(self, data: &Data, stream: DeviceStream) -> Result<()> {
        let (from, to) = ((&data.input, self.offsets[0]), (&data.output, self.offsets[1]));
        // SAFETY: the caller's promise. A block that is folded is one run in each buffer, and those lie apart.
        unsafe {
            match self.role {
                Role::Copied | Role::CopiedAndSent => stream.copy_within(from, to, self.bytes),
                Role::Folded(kernels, fold) => {
                    let addresses = [to, from].map(|(view, offset)| view.run_at(offset).data as DeviceAddress);
                    kernels.fold_into(stream, addresses, self.bytes, fold)
                }
            }
        }
    }
}
