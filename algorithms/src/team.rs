//! The vocabulary in which algorithms write schedules.

use std::ops::Range;

use crate::{Blocks, Buffer, Operand, Round, Send, Source, Step};

/// One rank of a [`Team`].
#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub rank: usize,
    /// The blocks that it gets in a reduce-scatter and gives in an allgather. There may be none.
    pub share: Vec<Range<usize>>,
    /// How many ranks' inputs its own input stands for.
    pub weight: usize,
}

/// The ranks that run an algorithm together, as one of them sees it: a whole group, one host's ranks, or one rank
/// of each host.
///
/// Algorithms speak of members by index and number their rounds from 0. The team translates both, and drops
/// transfers of no blocks.
pub(crate) struct Team<'a> {
    members: Vec<Member>,
    pub me: usize,
    pub root: usize,
    /// Where this member's data starts.
    pub input: Buffer,
    /// Where its result belongs. Partial results go to [`Buffer::Scratch`].
    pub output: Buffer,
    pub first_round: usize,
    rounds: &'a mut Vec<Round>,
}

impl<'a> Team<'a> {
    /// A team that appends to `rounds` the part of `rank`, which must be a member. Its root is the member of rank
    /// `root`, or else the first.
    pub fn new(members: Vec<Member>, rank: usize, root: usize, rounds: &'a mut Vec<Round>) -> Self {
        let index = |rank| members.iter().position(|member| member.rank == rank);
        let (me, root) = (index(rank).expect("a rank is in its own team"), index(root).unwrap_or(0));
        Self { members, me, root, input: Buffer::Input, output: Buffer::Output, first_round: 0, rounds }
    }

    /// Begins a phase that starts `rounds` later, from the result of the one before.
    pub fn next_phase(&mut self, rounds: usize) {
        self.first_round += rounds;
        self.input = self.output;
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The member `distance` places after this one, around the circle.
    pub fn after(&self, distance: usize) -> usize {
        (self.me + distance) % self.size()
    }

    /// The member `distance` places before this one, around the circle.
    pub fn before(&self, distance: usize) -> usize {
        self.after(self.size() - distance % self.size())
    }

    /// Every other member, starting with the next, so that ranks do not all turn to the same peer first.
    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (self.me + 1..self.size()).chain(0..self.me)
    }

    /// How many places after the root this member is.
    pub fn place(&self) -> usize {
        self.before(self.root)
    }

    /// The member `place` places after the root.
    pub fn at_place(&self, place: usize) -> usize {
        (self.root + place) % self.size()
    }

    pub fn weight(&self, members: impl IntoIterator<Item = usize>) -> usize {
        members.into_iter().map(|member| self.members[member].weight).sum()
    }

    /// The shares of `members`, in that order.
    pub fn shares(&self, buffer: Buffer, members: impl IntoIterator<Item = usize>) -> Blocks {
        let mut ranges: Vec<Range<usize>> = Vec::new();
        for range in members.into_iter().flat_map(|member| &self.members[member].share) {
            match ranges.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => ranges.push(range.clone()),
            }
        }
        Blocks { buffer, ranges }
    }

    pub fn share(&self, buffer: Buffer, member: usize) -> Blocks {
        self.shares(buffer, [member])
    }

    /// All the data that the team works on.
    pub fn whole(&self, buffer: Buffer) -> Blocks {
        self.shares(buffer, 0..self.size())
    }

    /// The frame that `member` sends, as an operand.
    pub fn frame(&self, member: usize, weight: usize) -> Operand {
        Operand { source: Source::Peer(self.members[member].rank), weight }
    }

    pub fn send(&mut self, round: usize, blocks: Blocks, to: impl IntoIterator<Item = usize>) {
        let peers: Vec<usize> = to.into_iter().map(|member| self.members[member].rank).collect();
        if !blocks.ranges.is_empty() && !peers.is_empty() {
            self.round(round).sends.push(Send { blocks, peers });
        }
    }

    pub fn receive(&mut self, round: usize, destination: Blocks, from: usize) {
        self.reduce(round, destination, [self.frame(from, 1)]);
    }

    pub fn copy(&mut self, round: usize, destination: Blocks, source: Blocks) {
        if destination != source {
            self.reduce(round, destination, [local(source, 1)]);
        }
    }

    /// Copies this member's share from the input to the output.
    pub fn keep_share(&mut self, round: usize) {
        self.copy(round, self.share(self.output, self.me), self.share(self.input, self.me));
    }

    pub fn reduce(&mut self, round: usize, destination: Blocks, operands: impl Into<Vec<Operand>>) {
        if !destination.ranges.is_empty() {
            self.round(round).steps.push(Step { destination, operands: operands.into() });
        }
    }

    fn round(&mut self, round: usize) -> &mut Round {
        let number = self.first_round + round;
        let index = self.rounds.binary_search_by_key(&number, |round| round.number).unwrap_or_else(|index| {
            self.rounds.insert(index, Round { number, ..Round::default() });
            index
        });
        &mut self.rounds[index]
    }
}

impl Member {
    /// A member that stands only for itself and has one run of blocks.
    pub fn new(rank: usize, share: Range<usize>) -> Self {
        Self { rank, share: Vec::from_iter((!share.is_empty()).then_some(share)), weight: 1 }
    }
}

/// This rank's own `blocks`, as an operand.
pub(crate) fn local(blocks: Blocks, weight: usize) -> Operand {
    Operand { source: Source::Local(blocks), weight }
}
