//! What the checker can find.

use std::fmt;

use crate::Buffer;

/// The first fault that [`check`](crate::check) found, and where.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CheckError {
    /// Whose schedule shows it.
    pub rank: usize,
    /// The round's number, unless the fault is in the whole schedule or its result.
    pub round: Option<usize>,
    /// Whether it shows only when the input and the output are the same memory.
    pub in_place: bool,
    /// What is wrong.
    pub fault: Fault,
}

/// A way in which a schedule can be wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// The number of blocks is 0 or absurd, differs between ranks or does not suit the collective.
    #[error("the data is cut into {0} blocks, which does not suit the collective or the other ranks")]
    BlockCount(usize),
    /// A round's number is not above that of the one before.
    #[error("the round's number does not rise")]
    RoundOrder,
    /// A peer is the rank itself or outside the group.
    #[error("{0} is not the rank of a peer")]
    NoSuchPeer(usize),
    /// A round sends two frames to this peer, or reads its frame twice.
    #[error("more than one frame goes to or comes from rank {0}")]
    RepeatedFrame(usize),
    /// The rank has no such block, or cannot know its size.
    #[error("there is no block {1} in {0:?}")]
    AbsentBlock(Buffer, usize),
    /// A step's destination is the input.
    #[error("a step writes to the input")]
    WritesInput,
    /// A step has nothing to read, or reduces in a collective that only moves bytes.
    #[error("a step cannot have {0} operands")]
    OperandCount(usize),
    /// This block is written while another step, or another part of the same step, uses it.
    #[error("block {1} of {0:?} is written while it is in use")]
    Conflict(Buffer, usize),
    /// A round sends this many blocks, which is more than a link buffers.
    #[error("the round sends {0} blocks, which is more than one slice")]
    Overflow(usize),
    /// The rank waits for ever for this peer to send a frame.
    #[error("deadlock: the frame from rank {0} never comes")]
    Deadlock(usize),
    /// This peer does not read its frame in the round in which it is sent.
    #[error("rank {0} does not read its frame")]
    UnreadFrame(usize),
    /// An operand has other blocks than its step's destination, so their sizes may differ.
    #[error("an operand's blocks do not match the destination's")]
    BlockMismatch,
    /// This block is read before it is written, or left out of the result.
    #[error("block {1} of {0:?} has not been written")]
    Unwritten(Buffer, usize),
    /// An operand's weight is not the number of inputs in it.
    #[error("an operand of weight {stated} holds {actual} inputs")]
    Weight {
        /// What the schedule says.
        stated: usize,
        /// What the operand holds.
        actual: usize,
    },
    /// An output block lacks an input.
    #[error("block {block} of the result lacks the input of rank {from}")]
    MissingInput {
        /// The output block.
        block: usize,
        /// Whose input.
        from: usize,
    },
    /// An output block holds an input twice, or one that does not belong in it.
    #[error("block {block} of the result holds an extra input from rank {from}")]
    ExtraInput {
        /// The output block.
        block: usize,
        /// Whose input.
        from: usize,
    },
    /// This block of an allreduce may get other bits than on rank 0.
    #[error("block {0} of the result is reduced in another order than on rank 0")]
    DivergentOrder(usize),
    /// This block is not one step over the inputs in rank order.
    #[error("block {0} of the result is not the serial fold")]
    NotSerial(usize),
    /// The rank can finish before this one has started.
    #[error("it can finish without hearing from rank {0}")]
    Unsynchronised(usize),
}

impl Fault {
    pub(super) fn at(self, rank: usize, round: Option<usize>) -> CheckError {
        CheckError { rank, round, in_place: false, fault: self }
    }
}

impl fmt::Display for CheckError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "rank {}", self.rank)?;
        if let Some(round) = self.round {
            write!(formatter, ", round {round}")?;
        }
        if self.in_place {
            write!(formatter, ", in place")?;
        }
        write!(formatter, ": {}", self.fault)
    }
}

impl std::error::Error for CheckError {}
