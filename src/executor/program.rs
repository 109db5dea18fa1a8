//! A schedule, with the facts about it that the executor would otherwise work out on every call.

use allhands_algorithms::{self as algorithms, Algorithm, Blocks, Buffer, Collective, Operand, Plan, Source, Topology};
use allhands_transport::CachePolicy;

use super::codec::Codec;
use super::data::Data;
use super::geometry::Geometry;
use super::round::{Round, Send, Step};
use super::shortcut::Shortcut;

/// One rank's schedule for one kind and size of call, ready to run.
#[derive(Debug)]
pub(crate) struct Program {
    pub algorithm: Algorithm,
    pub geometry: Geometry,
    /// How many segments go through a round before the first goes on to the next.
    pub in_flight: usize,
    pub uses_scratch: bool,
    /// At least one.
    pub rounds: Vec<Round>,
    pub shortcut: Option<Shortcut>,
    /// What encodes its frames between hosts, if anything does.
    pub codec: Option<&'static dyn Codec>,
    /// Whether the ranks first vote on exchanging through device memory instead. All take part, wherever their buffers.
    pub has_vote: bool,
    /// Whether all its frames go through shared memory.
    pub is_in_shared_memory: bool,
}

/// What a program is compiled for, beyond its plan.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub collective: Collective,
    /// The unit into which the data may be cut.
    pub grain_bytes: usize,
    pub rank: usize,
    pub topology: &'a Topology,
    /// Whether frames of one peer are lent from the caller's memory where they can be.
    pub lends: bool,
    /// Where copies of final output leave it.
    pub cache_policy: CachePolicy,
    /// What encodes frames between hosts, if anything does.
    pub codec: Option<&'static dyn Codec>,
    pub has_vote: bool,
}

impl Program {
    pub fn new(data: &Data, plan: &Plan, target: Target) -> Self {
        let schedule = plan.schedule(target.rank, target.topology);
        let mut later = LaterRounds::new(schedule.blocks, target);
        let mut rounds: Vec<_> = schedule.rounds.into_iter().rev().map(|round| later.prepend(round)).collect();
        rounds.reverse();
        if rounds.is_empty() {
            rounds.push(Round::default());
        }
        mark_steps_that_follow_loans(&mut rounds, schedule.blocks, target);
        let mut steps = rounds.iter().flat_map(|round| &round.steps);
        let uses_scratch = steps.any(|step| step.destination.buffer == Buffer::Scratch);
        let geometry = Geometry::new(data, target.grain_bytes, schedule.blocks, plan.segment_bytes(), target.rank);
        let (algorithm, in_flight) = (plan.algorithm(), plan.in_flight());
        let shortcut = Shortcut::new(data, &geometry, &rounds);
        Self {
            algorithm,
            geometry,
            in_flight,
            uses_scratch,
            rounds,
            shortcut,
            codec: target.codec,
            has_vote: target.has_vote,
            is_in_shared_memory: target.topology.is_all_shared_memory(),
        }
    }

    /// Whether its one step folds a block that a peer sends unencoded with the same block of the rank's input, which
    /// nothing else reads.
    pub fn only_folds_one_peer(&self) -> bool {
        let [Round { sends, steps }] = &self.rounds[..] else { return false };
        let [step] = &steps[..] else { return false };
        let own = Blocks { buffer: Buffer::Input, ranges: step.destination.ranges.clone() };
        let is_own = |operand: &Operand| matches!(&operand.source, Source::Local(blocks) if *blocks == own);
        matches!(step.operands[..], [Operand { weight: 1, .. }, Operand { weight: 1, .. }])
            && step.operands.iter().any(is_own)
            && step.peers().count() == 1
            && step.encoded_peers.is_empty()
            && sends.iter().flat_map(|send| send.blocks.numbers()).all(|sent| own.numbers().all(|block| block != sent))
    }

    /// The size of a slice of scratch for each segment in flight.
    pub fn scratch_bytes(&self) -> usize {
        if self.uses_scratch { self.geometry.slice_bytes() * self.in_flight.min(self.geometry.segments) } else { 0 }
    }
}

fn mark_steps_that_follow_loans(rounds: &mut [Round], blocks: usize, target: Target) {
    let mut lent = BlockSet::new(blocks);
    for Round { sends, steps } in rounds {
        steps.iter_mut().for_each(|step| step.follows_loans = lent.meets(&step.destination));
        for send in sends.iter().filter(|send| send.is_lent_if_shared) {
            lent.set(&target.in_place(&send.blocks), true);
        }
    }
}

impl Target<'_> {
    /// What `blocks` are called if input and output are the same memory, which they never are in an all-to-all.
    fn in_place(&self, blocks: &Blocks) -> Blocks {
        let is_output = blocks.buffer == Buffer::Input && self.collective != Collective::AllToAll;
        Blocks { buffer: if is_output { Buffer::Output } else { blocks.buffer }, ranges: blocks.ranges.clone() }
    }
}

/// What the later rounds do, for a walk from the last round to the first.
struct LaterRounds<'a> {
    target: Target<'a>,
    read: BlockSet,
    written: BlockSet,
    /// Those written with anything but a copy of their own input, which in place is no write at all.
    changed: BlockSet,
    /// What the round in hand sends, and which of that it then overwrites. Both are empty between rounds.
    sent: BlockSet,
    overwritten: BlockSet,
}

impl<'a> LaterRounds<'a> {
    fn new(blocks: usize, target: Target<'a>) -> Self {
        let [read, written, changed, sent, overwritten] = std::array::from_fn(|_| BlockSet::new(blocks));
        Self { target, read, written, changed, sent, overwritten }
    }

    fn prepend(&mut self, algorithms::Round { sends, steps, .. }: algorithms::Round) -> Round {
        let sent: Vec<_> = sends.iter().map(|send| self.target.in_place(&send.blocks)).collect();
        sent.iter().for_each(|blocks| self.sent.set(blocks, true));
        let steps: Vec<_> = steps.into_iter().map(|step| self.compile_step(step)).collect();
        sent.iter().for_each(|blocks| self.sent.set(blocks, false));

        for step in &steps {
            self.written.set(&step.destination, true);
            if !self.keeps_input(&step.destination, &step.operands) {
                self.changed.set(&step.destination, true);
            }
            for operand in &step.operands {
                if let Source::Local(blocks) = &operand.source {
                    self.read.set(blocks, true);
                }
            }
        }
        sends.iter().for_each(|send| self.read.set(&send.blocks, true));

        let overwriting = || steps.iter().filter(|step| step.follows_sends);
        overwriting().for_each(|step| self.overwritten.set(&step.destination, true));
        let sends = sends.iter().flat_map(|send| self.compile_send(send)).collect();
        overwriting().for_each(|step| self.overwritten.set(&step.destination, false));
        Round { sends, steps }
    }

    fn compile_step(&self, algorithms::Step { destination, operands }: algorithms::Step) -> Step {
        let Target { collective, topology, codec, .. } = self.target;
        let completes =
            operands.len() > 1 && operands.iter().map(|operand| operand.weight).sum::<usize>() == topology.ranks();
        let is_touched_later = self.written.meets(&destination) || self.read.meets(&destination);
        let is_final = destination.buffer == Buffer::Output && !is_touched_later;
        let mut step = Step {
            follows_sends: self.sent.meets(&destination) && !self.keeps_input(&destination, &operands),
            follows_loans: false,
            is_final,
            cache_policy: if is_final { self.target.cache_policy } else { CachePolicy::Keep },
            encoded_peers: Vec::new(),
            rounds_result: codec.is_some() && collective == Collective::AllReduce && completes,
            destination,
            operands,
        };
        step.encoded_peers = step.peers().filter(|&peer| self.is_encoded(peer)).collect();
        step
    }

    /// One send for the peers that get the frame as it is, and one for those that get it encoded.
    fn compile_send(&self, algorithms::Send { blocks, peers }: &algorithms::Send) -> impl Iterator<Item = Send> {
        [false, true].into_iter().filter_map(move |is_encoded| {
            let peers: Vec<_> = peers.iter().copied().filter(|&peer| self.is_encoded(peer) == is_encoded).collect();
            let is_stable = !is_encoded && !self.written.meets(blocks);
            let in_place = self.target.in_place(blocks);
            // Scratch is reused for later segments. And two ranks that each overwrote their own loan to the other in
            // the same round would wait for each other.
            let is_lent_if_shared =
                !is_encoded && blocks.buffer != Buffer::Scratch && !self.overwritten.meets(&in_place);
            // Several readers do better with one copy in shared memory than with one each by the kernel.
            let is_lent = self.target.lends
                && is_lent_if_shared
                && is_stable
                && peers.len() == 1
                && !self.changed.meets(&in_place);
            (!peers.is_empty()).then(|| Send {
                blocks: blocks.clone(),
                peers,
                is_stable,
                is_lent,
                is_lent_if_shared,
                is_encoded,
            })
        })
    }

    fn is_encoded(&self, peer: usize) -> bool {
        self.target.codec.is_some() && !self.target.topology.share_a_host(self.target.rank, peer)
    }

    /// Whether a step only copies input to the same blocks of the output.
    fn keeps_input(&self, destination: &Blocks, operands: &[Operand]) -> bool {
        matches!(operands, [Operand { source: Source::Local(blocks), .. }] if self.target.in_place(blocks) == *destination)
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
