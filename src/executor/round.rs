//! One round of a program: its sends, and then its steps.

use allhands_algorithms::{Blocks, Operand, Source};
use allhands_transport::CachePolicy;

#[derive(Debug, Default)]
pub(crate) struct Round {
    pub sends: Vec<Send>,
    pub steps: Vec<Step>,
}

#[derive(Debug)]
pub(crate) struct Send {
    pub blocks: Blocks,
    pub peers: Vec<usize>,
    /// Whether the blocks stay as they are to the end of the schedule, if input and output are apart.
    pub is_stable: bool,
    /// Whether they do so in any case, and the peer does best to have the kernel copy them from the caller's memory.
    pub is_lent: bool,
    /// Whether they are the caller's and outlast the round, so that they are lent if they lie in a shared buffer.
    pub is_lent_if_shared: bool,
    /// Whether the frame is encoded.
    pub is_encoded: bool,
}

#[derive(Debug)]
pub(crate) struct Step {
    pub destination: Blocks,
    pub operands: Vec<Operand>,
    /// Whether it may overwrite what its round sends, and so must wait for those sends.
    pub follows_sends: bool,
    /// Whether it may overwrite what an earlier round has lent, and so must wait for those loans.
    pub follows_loans: bool,
    /// Whether it writes output that the schedule never touches again.
    pub is_final: bool,
    pub cache_policy: CachePolicy,
    /// The peers whose frames come encoded.
    pub encoded_peers: Vec<usize>,
    /// Whether it completes a block of an allreduce, and so rounds that to what its encoding can hold.
    pub rounds_result: bool,
}

impl Step {
    /// The peer whose frame can go straight to the destination, if that is all that the step does.
    #[inline(always)]
    pub fn lands_from(&self) -> Option<usize> {
        match (&self.operands[..], self.follows_sends, &self.encoded_peers[..]) {
            (&[Operand { source: Source::Peer(peer), .. }], false, []) => Some(peer),
            _ => None,
        }
    }

    /// Whether the frame from `peer` comes encoded.
    #[inline(always)]
    pub fn is_encoded(&self, peer: usize) -> bool {
        !self.encoded_peers.is_empty() && self.encoded_peers.contains(&peer)
    }

    /// The ranks whose frames it reads.
    #[inline]
    pub fn peers(&self) -> impl Iterator<Item = usize> {
        self.operands.iter().filter_map(Operand::peer)
    }
}
