//! A schedule, with the facts about it that the executor would otherwise work out on every call.

use allhands_algorithms::{Algorithm, Blocks, Buffer, Collective, Operand, Plan, Schedule, Source, Topology};

/// One rank's schedule for one kind of call, ready to run.
#[derive(Debug)]
pub(crate) struct Program {
    pub algorithm: Algorithm,
    pub blocks: usize,
    /// How much of each block is in one segment.
    pub segment_bytes: usize,
    /// How many segments go through a round before the first goes on to the next.
    pub in_flight: usize,
    pub uses_scratch: bool,
    /// At least one.
    pub rounds: Vec<Round>,
}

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
}

#[derive(Debug)]
pub(crate) struct Step {
    pub destination: Blocks,
    pub operands: Vec<Operand>,
    /// Whether it may overwrite what its round sends, and so must wait for those sends.
    pub follows_sends: bool,
    /// Whether it writes output that the schedule never touches again.
    pub is_final: bool,
}

impl Program {
    pub fn new(collective: Collective, plan: &Plan, rank: usize, topology: &Topology) -> Self {
        let Schedule { blocks, rounds: source } = plan.schedule(rank, topology);
        let (mut written_later, mut read_later) = (BlockSet::new(blocks), BlockSet::new(blocks));
        let mut sent = BlockSet::new(blocks);
        // Only in an all-to-all can the input never be the output.
        let may_alias = collective != Collective::AllToAll;
        let as_written = |blocks: &Blocks| match blocks.buffer {
            Buffer::Input if may_alias => Blocks { buffer: Buffer::Output, ranges: blocks.ranges.clone() },
            _ => blocks.clone(),
        };

        let mut rounds = Vec::with_capacity(source.len());
        for round in source.into_iter().rev() {
            round.sends.iter().for_each(|send| sent.set(&as_written(&send.blocks), true));
            let steps: Vec<_> = (round.steps.into_iter())
                .map(|step| Step {
                    follows_sends: sent.meets(&step.destination),
                    is_final: step.destination.buffer == Buffer::Output
                        && !written_later.meets(&step.destination)
                        && !read_later.meets(&step.destination),
                    destination: step.destination,
                    operands: step.operands,
                })
                .collect();
            for step in &steps {
                written_later.set(&step.destination, true);
                for operand in &step.operands {
                    if let Source::Local(blocks) = &operand.source {
                        read_later.set(blocks, true);
                    }
                }
            }
            let sends = round.sends.into_iter().map(|send| {
                sent.set(&as_written(&send.blocks), false);
                read_later.set(&send.blocks, true);
                Send { is_stable: !written_later.meets(&send.blocks), blocks: send.blocks, peers: send.peers }
            });
            rounds.push(Round { sends: sends.collect(), steps });
        }
        rounds.reverse();
        if rounds.is_empty() {
            rounds.push(Round::default());
        }
        let uses_scratch =
            rounds.iter().flat_map(|round| &round.steps).any(|step| step.destination.buffer == Buffer::Scratch);
        let (segment_bytes, in_flight) = (plan.segment_bytes(), plan.in_flight());
        Self { algorithm: plan.algorithm(), blocks, segment_bytes, in_flight, uses_scratch, rounds }
    }
}

impl Step {
    /// The ranks whose frames it reads.
    pub fn peers(&self) -> impl Iterator<Item = usize> {
        self.operands
            .iter()
            .filter_map(|operand| if let Source::Peer(peer) = operand.source { Some(peer) } else { None })
    }
}

/// A set of the blocks of all three buffers.
struct BlockSet([Vec<bool>; 3]);

impl BlockSet {
    fn new(blocks: usize) -> Self {
        Self(std::array::from_fn(|_| vec![false; blocks]))
    }

    fn set(&mut self, blocks: &Blocks, value: bool) {
        blocks.ranges.iter().for_each(|range| self.0[blocks.buffer as usize][range.clone()].fill(value));
    }

    fn meets(&self, blocks: &Blocks) -> bool {
        blocks.ranges.iter().any(|range| self.0[blocks.buffer as usize][range.clone()].contains(&true))
    }
}
