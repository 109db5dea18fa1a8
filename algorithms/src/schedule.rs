//! What an algorithm makes for one rank.
//!
//! A call's data is cut into [`Schedule::blocks`] numbered **blocks**. Block `b` has one size in every buffer and on
//! every rank, except in an all-to-all, where it is what goes to rank `b` in the input and what comes from rank `b`
//! in the output. A buffer need not hold every block: an allgather's input holds only the rank's own.
//!
//! The executor takes a large message through the schedule one **segment** of each block at a time, so nothing here
//! depends on the message's size.

use std::ops::Range;

/// One rank's part in a collective.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// How many blocks the data is cut into; the same on every rank.
    pub blocks: usize,
    /// The rounds in which this rank does anything, by rising number.
    pub rounds: Vec<Round>,
}

/// Work that may happen in any order.
///
/// Everything in a round reads what earlier rounds left. A step may overwrite its own operands and blocks that the
/// round sends, but nothing that another step of the round reads or writes. At most one frame goes from one rank to
/// another in a round, and it is consumed in the round of the same number.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Round {
    /// The round's place in the order that all ranks share.
    pub number: usize,
    /// The frames that leave.
    pub sends: Vec<Send>,
    /// What is written.
    pub steps: Vec<Step>,
}

impl Round {
    /// The peers that get a frame.
    pub fn readers(&self) -> impl Iterator<Item = usize> {
        self.sends.iter().flat_map(|send| &send.peers).copied()
    }

    /// The peers whose frames are consumed.
    pub fn writers(&self) -> impl Iterator<Item = usize> {
        self.steps.iter().flat_map(|step| &step.operands).filter_map(Operand::peer)
    }
}

/// One frame, holding `blocks` end to end, for each of `peers`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Send {
    /// What the frame holds.
    pub blocks: Blocks,
    /// Who gets it. Shared memory writes it once for all of them.
    pub peers: Vec<usize>,
}

/// Sets `destination` to the reduction of `operands`, from left to right. With one operand it is a receive or a copy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// What is written; never the input.
    pub destination: Blocks,
    /// What is read. Each is as long as the destination.
    pub operands: Vec<Operand>,
}

/// One value that a [`Step`] reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operand {
    /// Where it is.
    pub source: Source,
    /// How many ranks' inputs have been reduced into each of its blocks. An average scales partial results by it.
    /// It means nothing in a step of one operand.
    pub weight: usize,
}

impl Operand {
    /// The peer whose frame it is, unless it is local.
    #[inline]
    pub fn peer(&self) -> Option<usize> {
        if let Source::Peer(peer) = self.source { Some(peer) } else { None }
    }
}

/// Where an [`Operand`] is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// In this rank's memory.
    Local(Blocks),
    /// In the frame that this peer sends in this round.
    Peer(usize),
}

/// An ordered list of one buffer's blocks. It may be empty, as in a barrier.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blocks {
    /// The buffer that holds them.
    pub buffer: Buffer,
    /// Their numbers, each below [`Schedule::blocks`].
    pub ranges: Vec<Range<usize>>,
}

impl Blocks {
    /// The blocks' numbers, in order.
    pub fn numbers(&self) -> impl Iterator<Item = usize> {
        self.ranges.iter().flat_map(Range::clone)
    }
}

/// The memory that a schedule can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// The caller's input, which is only read. A block of it may be the same memory as that block of the output,
    /// except in an all-to-all.
    Input,
    /// The caller's output.
    Output,
    /// The executor's own memory, with room for one segment of every block.
    Scratch,
}
