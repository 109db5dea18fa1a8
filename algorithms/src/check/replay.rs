//! Runs every rank's schedule on symbolic values, and judges the results.
//!
//! Segments share no data, so one stands for all.

use std::ops::Range;

use super::values::{Origin, Reductions, Value};
use super::{CheckError, Contract, Fault};
use crate::{Blocks, Buffer, Collective, Round, Schedule, Source};

/// Whether the input and the output are the same memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Placement {
    Apart,
    InPlace,
}

pub(super) fn check(contract: &Contract, schedules: &[Schedule], placement: Placement) -> Result<(), CheckError> {
    let memories = (0..contract.ranks).map(|rank| Memory::new(contract, rank, placement)).collect();
    let mut replay = Replay { contract, memories, reductions: Reductions::default(), frames: Frames::new(contract) };
    let outcome = replay.run(schedules).and_then(|()| {
        (0..contract.ranks).try_for_each(|rank| replay.judge(rank).map_err(|fault| fault.at(rank, None)))
    });
    outcome.map_err(|error| CheckError { in_place: placement == Placement::InPlace, ..error })
}

struct Replay<'a> {
    contract: &'a Contract,
    memories: Vec<Memory>,
    reductions: Reductions,
    frames: Frames,
}

impl Replay<'_> {
    fn run(&mut self, schedules: &[Schedule]) -> Result<(), CheckError> {
        let by_rank = schedules.iter().enumerate();
        let mut rounds: Vec<(usize, &Round)> =
            by_rank.flat_map(|(rank, schedule)| schedule.rounds.iter().map(move |round| (rank, round))).collect();
        rounds.sort_by_key(|(_, round)| round.number);
        for together in rounds.chunk_by(|(_, first), (_, second)| first.number == second.number) {
            self.frames.values.clear();
            for &(rank, round) in together {
                self.send(rank, round).map_err(|fault| fault.at(rank, Some(round.number)))?;
            }
            for &(rank, round) in together {
                self.step(rank, round).map_err(|fault| fault.at(rank, Some(round.number)))?;
            }
        }
        Ok(())
    }

    fn send(&mut self, rank: usize, round: &Round) -> Result<(), Fault> {
        let memory = &self.memories[rank];
        self.frames.heard[rank].clone_from(&memory.heard);
        for send in &round.sends {
            let frame = memory.read(&send.blocks, &mut self.frames.values)?;
            for &peer in &send.peers {
                self.frames.between[rank][peer] = frame.clone();
            }
        }
        Ok(())
    }

    /// No step touches what another writes, so they can run one after another.
    fn step(&mut self, rank: usize, round: &Round) -> Result<(), Fault> {
        let (memory, frames) = (&mut self.memories[rank], &mut self.frames);
        for writer in round.writers() {
            memory.heard.iter_mut().zip(&frames.heard[writer]).for_each(|(heard, news)| *heard |= news);
        }

        let (mut sources, mut operands) = (Vec::new(), Vec::new());
        for step in &round.steps {
            sources.clear();
            for operand in &step.operands {
                sources.push(match &operand.source {
                    Source::Local(blocks) => memory.read(blocks, &mut frames.values)?,
                    Source::Peer(peer) => frames.between[*peer][rank].clone(),
                });
            }
            let length = step.destination.numbers().count();
            if sources.iter().any(|source| source.len() != length) {
                return Err(Fault::BlockMismatch);
            }

            for (position, block) in step.destination.numbers().enumerate() {
                operands.clear();
                operands.extend(sources.iter().map(|source| frames.values[source.start + position]));
                for (value, operand) in operands.iter().zip(&step.operands) {
                    if !self.contract.fits(value.origin, rank, block) {
                        return Err(Fault::BlockMismatch);
                    }
                    if operands.len() > 1 && operand.weight != value.weight {
                        return Err(Fault::Weight { stated: operand.weight, actual: value.weight });
                    }
                }
                memory.write(step.destination.buffer, block, self.reductions.reduce(&operands));
            }
        }
        Ok(())
    }

    /// Checks what `rank` is left with. Rank 0 is judged first.
    fn judge(&self, rank: usize) -> Result<(), Fault> {
        let memory = &self.memories[rank];
        for block in self.contract.held(rank, Buffer::Output) {
            let value = memory.get(Buffer::Output, block)?;
            let shared = rank > 0 && self.contract.collective == Collective::AllReduce;
            if shared && self.reductions.same_expression(value, self.memories[0].get(Buffer::Output, block)?) {
                continue;
            }
            self.count_inputs(value, rank, block)?;
            if shared {
                return Err(Fault::DivergentOrder(block));
            }
            if self.contract.serial && !self.reductions.is_serial(value) {
                return Err(Fault::NotSerial(block));
            }
        }
        match memory.heard.iter().position(|heard| !heard) {
            Some(silent) if self.contract.synchronises() => Err(Fault::Unsynchronised(silent)),
            _ => Ok(()),
        }
    }

    fn count_inputs(&self, value: Value, rank: usize, block: usize) -> Result<(), Fault> {
        let (ranks, input_block) = self.contract.expected(rank, block);
        let mut seen = vec![false; ranks.len()];
        for input in self.reductions.inputs(value) {
            let belongs = input.block == input_block && ranks.contains(&input.rank);
            if !belongs || std::mem::replace(&mut seen[input.rank - ranks.start], true) {
                return Err(Fault::ExtraInput { block, from: input.rank });
            }
        }
        let missing = seen.iter().position(|seen| !seen);
        missing.map_or(Ok(()), |index| Err(Fault::MissingInput { block, from: ranks.start + index }))
    }
}

/// What is sent in the current round. The search for deadlock has shown that every frame that is read is here.
struct Frames {
    /// The contents of all frames and local operands, end to end.
    values: Vec<Value>,
    /// Where in `values` the frame from one rank to another is.
    between: Vec<Vec<Range<usize>>>,
    /// Whom each sender had heard from when the round began.
    heard: Vec<Vec<bool>>,
}

impl Frames {
    fn new(&Contract { ranks, .. }: &Contract) -> Self {
        Self { values: Vec::new(), between: vec![vec![0..0; ranks]; ranks], heard: vec![Vec::new(); ranks] }
    }
}

/// One rank's state.
struct Memory {
    placement: Placement,
    /// For each block, its value in each buffer.
    blocks: Vec<[Option<Value>; 3]>,
    /// Which ranks it knows to have started, from them or through others.
    heard: Vec<bool>,
}

impl Memory {
    fn new(contract: &Contract, rank: usize, placement: Placement) -> Self {
        let heard = (0..contract.ranks).map(|other| other == rank).collect();
        let mut memory = Self { placement, blocks: vec![[None; 3]; contract.blocks], heard };
        for block in contract.held(rank, Buffer::Input) {
            memory.write(Buffer::Input, block, Value::input(Origin { rank, block }));
        }
        memory
    }

    /// Appends the values of `blocks` to `values`, and says where they are.
    fn read(&self, blocks: &Blocks, values: &mut Vec<Value>) -> Result<Range<usize>, Fault> {
        let start = values.len();
        for block in blocks.numbers() {
            values.push(self.get(blocks.buffer, block)?);
        }
        Ok(start..values.len())
    }

    fn get(&self, buffer: Buffer, block: usize) -> Result<Value, Fault> {
        self.blocks[block][self.index(buffer)].ok_or(Fault::Unwritten(buffer, block))
    }

    fn write(&mut self, buffer: Buffer, block: usize, value: Value) {
        let index = self.index(buffer);
        self.blocks[block][index] = Some(value);
    }

    fn index(&self, buffer: Buffer) -> usize {
        match (buffer, self.placement) {
            (Buffer::Input, Placement::InPlace) => Buffer::Output as usize,
            _ => buffer as usize,
        }
    }
}
