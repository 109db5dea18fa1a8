//! What a plan is asked to do.

use crate::{Algorithm, Collective};

const DEFAULT_SLICE_BYTES: usize = 4 << 20;

/// One call, reduced to what is equal on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    /// The operation.
    pub collective: Collective,
    /// The root, taken modulo the number of ranks. Collectives without one ignore it.
    pub root: usize,
    /// The size of the whole vector: all blocks of the larger buffer. Ignored with [`Sizes::Private`].
    pub bytes: u64,
    /// The size of one element. Segments hold whole elements.
    pub element_bytes: usize,
    /// What the ranks know of each other's block sizes. [Sliced](Collective::is_sliced) collectives ignore it.
    pub sizes: Sizes,
    /// What the reduction's order must guarantee. Collectives that only move bytes ignore it.
    pub order: Order,
    /// The algorithm to use. It is ignored if it cannot serve the collective, `sizes`, or an `order` that is
    /// serial or has one maker.
    pub forced: Option<Algorithm>,
    /// The most that one segment of every block may add up to, unless that leaves less than an element a block.
    pub slice_bytes: usize,
}

impl Request {
    /// A request for even blocks of single bytes, rooted at rank 0, in any order, with a slice of 4 MiB.
    pub fn new(collective: Collective, bytes: u64) -> Self {
        Self {
            collective,
            root: 0,
            bytes,
            element_bytes: 1,
            sizes: Sizes::Even,
            order: Order::Any,
            forced: None,
            slice_bytes: DEFAULT_SLICE_BYTES,
        }
    }

    /// Clears whatever the collective ignores, so that it cannot sway a choice.
    pub(crate) fn normalised(&self, ranks: usize) -> Self {
        let collective = self.collective;
        let sizes = if collective.is_sliced() { Sizes::Even } else { self.sizes };
        Self {
            root: if collective.is_rooted() { self.root % ranks } else { 0 },
            bytes: if sizes == Sizes::Private || collective == Collective::Barrier { 0 } else { self.bytes },
            element_bytes: self.element_bytes.max(1),
            sizes,
            order: if collective.reduces() { self.order } else { Order::Any },
            ..*self
        }
    }
}

/// What the order of a reduction must guarantee.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Order {
    /// Only that every rank gets the same bits.
    #[default]
    Any,
    /// For 16-bit floats: up to 16 ranks, reduce in one step, or in one step within hosts and one across them.
    RoundOnce,
    /// Each block's result is made on one rank and copied to the others, so it may be made from rounded frames.
    OneMaker,
    /// Both of those, for 16-bit floats whose frames are rounded.
    OneMakerRoundOnce,
    /// Every result is one step that folds the inputs in rank order, so its bits depend on nothing else.
    Serial,
}

/// What the ranks know of each other's block sizes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Sizes {
    /// All blocks are equal.
    #[default]
    Even,
    /// Blocks differ, and every rank knows them all, as in an uneven allgather or reduce-scatter.
    Shared {
        /// The size of the largest block.
        largest_bytes: u64,
    },
    /// Blocks differ, and only a block's sender and receiver know its size, as in an uneven gather, scatter or
    /// all-to-all. No third rank can forward it.
    Private,
}
