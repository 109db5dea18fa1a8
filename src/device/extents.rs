//! Which bytes of a device buffer go to which bytes of a window.

use allhands_algorithms::{Blocks, Buffer};

use crate::executor::{Job, holds_only_own_block};

/// Bytes that are contiguous both in a device buffer and in pinned memory.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub buffer_offset: usize,
    pub window_offset: usize,
    pub bytes: usize,
}

/// Lists the extents of a collective's segments, in memory that it reuses. Neighbours are joined.
pub(super) struct Extents {
    rank: usize,
    selection: Blocks,
    list: Vec<Extent>,
}

impl Extent {
    /// The `bytes` at `buffer_offset`, at the start of a window.
    pub fn at(buffer_offset: usize, bytes: usize) -> Self {
        Self { buffer_offset, window_offset: 0, bytes }
    }

    /// Adds it to `extents`, as part of the last one if it follows that at both ends. An empty one is left out.
    pub fn append_to(self, extents: &mut Vec<Self>) {
        let ends = |last: &Self| (last.buffer_offset + last.bytes, last.window_offset + last.bytes);
        match extents.last_mut() {
            _ if self.bytes == 0 => {}
            Some(last) if ends(last) == (self.buffer_offset, self.window_offset) => last.bytes += self.bytes,
            _ => extents.push(self),
        }
    }
}

impl Extents {
    pub fn new(rank: usize) -> Self {
        Self { rank, selection: Blocks { buffer: Buffer::Input, ranges: Vec::new() }, list: Vec::new() }
    }

    /// Those of `segment` of the blocks that `buffer` holds and that are `wanted`, in a window that holds a slice.
    pub fn of(&mut self, job: Job, buffer: Buffer, segment: usize, wanted: impl Fn(usize) -> bool) -> &[Extent] {
        let (geometry, only_own) = (&job.program.geometry, holds_only_own_block(job.data.collective, buffer));
        let blocks = if only_own { self.rank..self.rank + 1 } else { 0..geometry.blocks };
        self.selection.buffer = buffer;
        self.selection.ranges.clear();
        self.selection.ranges.extend(blocks.filter(|&block| wanted(block)).map(|block| block..block + 1));
        self.list.clear();
        geometry.pieces(job.data, &self.selection, segment, |piece| {
            let extent = Extent { buffer_offset: piece.offset, window_offset: piece.slice_offset, bytes: piece.bytes };
            extent.append_to(&mut self.list);
        });
        &self.list
    }

    /// Those of `segment` of `blocks` in a frame, where the pieces lie end to end.
    pub fn of_frame(&mut self, job: Job, blocks: &Blocks, segment: usize) -> &[Extent] {
        let mut window_offset = 0;
        self.list.clear();
        job.program.geometry.pieces(job.data, blocks, segment, |piece| {
            Extent { buffer_offset: piece.offset, window_offset, bytes: piece.bytes }.append_to(&mut self.list);
            window_offset += piece.bytes;
        });
        &self.list
    }
}
