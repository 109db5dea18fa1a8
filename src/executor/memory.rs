//! How the executor reaches a call's data.

use allhands_algorithms::{Blocks, Buffer};
use allhands_transport::{CachePolicy, Header, Mesh, Run};

use super::data::Data;
use super::geometry::Piece;
use super::{Halt, Program};
use crate::reduce::Eviction;

/// What is being run, as [`Memory`] needs to see it.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub data: &'a Data,
    pub program: &'a Program,
}

/// A call's data as the processor sees it: the caller's own memory, or windows through which a device's is staged.
///
/// # Safety
/// The runs that `locate` gives for a segment are valid from when `poll` admits it until `poll` is told that it is
/// finished. Those of different blocks never overlap, except that a block of the input may be that of the output.
pub(crate) unsafe trait Memory {
    /// Whether the input and output are the caller's own, which last as long as the call.
    const IS_IN_PLACE: bool = false;

    /// Whether peers may read stable blocks from the mesh's windows. See [`Mesh::send`].
    fn lends(&self) -> bool {
        false
    }

    /// Whether it folds the rank's input into the output by itself, once that has the peer's. Only the memory of a
    /// program that [only folds one peer](Program::only_folds_one_peer) may.
    fn folds_own_input(&self) -> bool {
        false
    }

    /// What a fold should keep out of the cores' caches, in a step whose copies would have this `policy`.
    fn eviction(&self, _policy: CachePolicy) -> Option<Eviction> {
        None
    }

    /// Learns that the first `finished` segments have been through every round, and returns how many may be used.
    fn poll(&mut self, job: Job, _mesh: &mut Mesh, _finished: usize) -> Result<usize, Halt> {
        Ok(job.program.geometry.segments)
    }

    /// Passes to `emit`, in order and with no empty run, the memory of `segment` of `blocks`.
    fn locate(&self, job: Job, blocks: &Blocks, segment: usize, emit: impl FnMut(Run));

    /// What `locate` would give, if that is plainly one run, which here may be empty. It spares the making of a list.
    fn only_run(&self, _: Job, _: &Blocks, _segment: usize) -> Option<Run> {
        None
    }

    /// The input, the output and the scratch of the first segment, if each is contiguous and can be used at once.
    fn whole_buffers(&self, _: Job) -> Option<[Run; 3]> {
        None
    }

    /// Offers the frame `expected` from `peer`, which is final output for `segment` of `blocks`. Memory that can take
    /// it more directly than through `locate` says whether it has consumed it yet.
    fn adopt(
        &mut self,
        _: Job,
        _: &mut Mesh,
        _peer: usize,
        _expected: Header,
        _blocks: &Blocks,
        _segment: usize,
    ) -> Result<Option<bool>, Halt> {
        Ok(None)
    }

    /// Whether, once all segments are finished, the output is complete and nothing refers to the call's memory.
    fn is_settled(&self) -> bool {
        true
    }
}

/// Host buffers, which are sent from and received into where they lie.
#[derive(Clone, Copy)]
pub(crate) struct InPlace {
    /// A slice for each segment in flight, if the program uses scratch.
    pub scratch: Run,
}

// SAFETY: a call's buffers outlive it and overlap only block for block, and segments that are in flight together use
// different slices of the scratch.
unsafe impl Memory for InPlace {
    const IS_IN_PLACE: bool = true;

    #[inline]
    fn locate(&self, job: Job, blocks: &Blocks, segment: usize, mut emit: impl FnMut(Run)) {
        job.program.geometry.pieces(job.data, blocks, segment, |piece| match blocks.buffer {
            Buffer::Input => job.data.input.locate(piece.offset, piece.bytes, &mut emit),
            Buffer::Output => job.data.output.locate(piece.offset, piece.bytes, &mut emit),
            Buffer::Scratch if piece.bytes == 0 => {}
            Buffer::Scratch => emit(self.in_scratch(job, piece, segment)),
        });
    }

    #[inline(always)]
    fn only_run(&self, job: Job, blocks: &Blocks, segment: usize) -> Option<Run> {
        let piece = job.program.geometry.only_piece(job.data, blocks, segment)?;
        match blocks.buffer {
            Buffer::Input => job.data.input.only_run(piece.offset, piece.bytes),
            Buffer::Output => job.data.output.only_run(piece.offset, piece.bytes),
            Buffer::Scratch => Some(self.in_scratch(job, piece, segment)),
        }
    }

    #[inline(always)]
    fn whole_buffers(&self, job: Job) -> Option<[Run; 3]> {
        Some([job.data.input.as_run()?, job.data.output.as_run()?, self.scratch])
    }
}

impl InPlace {
    fn in_scratch(&self, job: Job, piece: Piece, segment: usize) -> Run {
        let offset = segment % job.program.in_flight * job.program.geometry.slice_bytes() + piece.slice_offset;
        assert!(piece.bytes == 0 || offset + piece.bytes <= self.scratch.bytes);
        Run { data: self.scratch.data.wrapping_add(offset), bytes: piece.bytes }
    }
}

/// Appends the memory of `segment` of `blocks` to `runs`, joining neighbours.
#[inline(never)]
pub(super) fn locate(job: Job, memory: &impl Memory, blocks: &Blocks, segment: usize, runs: &mut Vec<Run>) {
    let first = runs.len();
    memory.locate(job, blocks, segment, |run| match runs[first..].last_mut() {
        Some(last) if last.data.wrapping_add(last.bytes) == run.data => last.bytes += run.bytes,
        _ => runs.push(run),
    });
}
