//! What each collective gives a rank, and what it expects back.

use std::ops::Range;

use super::values::Origin;
use crate::Collective::{self, *};
use crate::{Buffer, Order, Request, Sizes};

pub(super) struct Contract {
    pub collective: Collective,
    pub ranks: usize,
    pub blocks: usize,
    pub serial: bool,
    root: usize,
    sizes: Sizes,
}

impl Contract {
    pub fn new(request: &Request, ranks: usize, blocks: usize) -> Self {
        let Request { collective, root, sizes, order, .. } = request.normalised(ranks);
        Self { collective, ranks, blocks, serial: order == Order::Serial, root, sizes }
    }

    /// The blocks that `rank` may name in `buffer`.
    pub fn held(&self, rank: usize, buffer: Buffer) -> Range<usize> {
        let (all, own, none) = (0..self.blocks, rank..rank + 1, 0..0);
        let at_root = rank == self.root;
        match (self.collective, buffer) {
            (Barrier, _) => none,
            (AllGather | Gather, Buffer::Input) | (ReduceScatter | Scatter, Buffer::Output) => own,
            (Broadcast | Scatter, Buffer::Input) | (Reduce | Gather, Buffer::Output) if !at_root => none,
            (Broadcast, Buffer::Output) if at_root => none,
            (Gather | Scatter, Buffer::Scratch) if self.sizes == Sizes::Private && !at_root => own,
            (AllToAll, Buffer::Scratch) if self.sizes != Sizes::Even => none,
            _ => all,
        }
    }

    /// Whose inputs output block `block` of `rank` must hold, and which block of those inputs.
    pub fn expected(&self, rank: usize, block: usize) -> (Range<usize>, usize) {
        match self.collective {
            AllReduce | Reduce | ReduceScatter | Barrier => (0..self.ranks, block),
            Scan => (0..rank + 1, block),
            Broadcast | Scatter => (self.root..self.root + 1, block),
            AllGather | Gather => (block..block + 1, block),
            AllToAll => (block..block + 1, rank),
        }
    }

    /// Whether data from `origin` is sure to be as long as block `block` of `rank`.
    pub fn fits(&self, origin: Origin, rank: usize, block: usize) -> bool {
        match (self.collective, self.sizes) {
            (AllToAll, Sizes::Even) => true,
            (AllToAll, _) => origin == Origin { rank: block, block: rank },
            _ => origin.block == block,
        }
    }

    pub fn may_alias(&self) -> bool {
        !matches!(self.collective, AllToAll | Barrier)
    }

    /// Whether every rank must hear from every other before it finishes.
    pub fn synchronises(&self) -> bool {
        matches!(self.collective, AllReduce | AllGather | ReduceScatter | AllToAll | Barrier)
    }
}
