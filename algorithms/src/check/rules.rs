//! The rules that one rank's rounds keep, whatever its peers do.

use super::{CheckError, Contract, Fault};
use crate::{Blocks, Buffer, Round, Schedule, Source, Step};

/// More blocks than this, and than there are ranks, are a mistake and not worth the memory to replay.
const MOST_BLOCKS: usize = 1 << 16;

pub(super) fn check(contract: &Contract, rank: usize, schedule: &Schedule) -> Result<(), CheckError> {
    let blocks = schedule.blocks;
    let suits_collective = if contract.collective.is_sliced() {
        (1..=MOST_BLOCKS.max(contract.ranks)).contains(&blocks)
    } else {
        blocks == contract.ranks
    };
    if blocks != contract.blocks || !suits_collective {
        return Err(Fault::BlockCount(blocks).at(rank, None));
    }
    if let Some(pair) = schedule.rounds.windows(2).find(|pair| pair[0].number >= pair[1].number) {
        return Err(Fault::RoundOrder.at(rank, Some(pair[1].number)));
    }
    let rules = Rules { contract, rank };
    for round in &schedule.rounds {
        let locate = |fault: Fault| fault.at(rank, Some(round.number));
        rules.sends(round).and_then(|()| rules.steps(round)).map_err(locate)?;
        conflicts(round, |buffer| buffer).map_err(locate)?;
        if contract.may_alias() {
            let aliased = |buffer| if buffer == Buffer::Input { Buffer::Output } else { buffer };
            conflicts(round, aliased).map_err(|fault| CheckError { in_place: true, ..locate(fault) })?;
        }
    }
    Ok(())
}

struct Rules<'a> {
    contract: &'a Contract,
    rank: usize,
}

impl Rules<'_> {
    fn sends(&self, round: &Round) -> Result<(), Fault> {
        self.peers(round.readers())?;
        round.sends.iter().try_for_each(|send| self.held(&send.blocks))?;
        let written = round.sends.iter().map(|send| send.blocks.numbers().count()).sum();
        if written > self.contract.blocks { Err(Fault::Overflow(written)) } else { Ok(()) }
    }

    fn steps(&self, round: &Round) -> Result<(), Fault> {
        self.peers(round.writers())?;
        for step in &round.steps {
            if step.destination.buffer == Buffer::Input {
                return Err(Fault::WritesInput);
            }
            let operands = step.operands.len();
            if operands == 0 || (operands > 1 && !self.contract.collective.reduces()) {
                return Err(Fault::OperandCount(operands));
            }
            self.held(&step.destination)?;
            local_operands(step).try_for_each(|blocks| self.held(blocks))?;
        }
        Ok(())
    }

    fn peers(&self, peers: impl Iterator<Item = usize>) -> Result<(), Fault> {
        let mut peers: Vec<usize> = peers.collect();
        if let Some(&peer) = peers.iter().find(|&&peer| peer == self.rank || peer >= self.contract.ranks) {
            return Err(Fault::NoSuchPeer(peer));
        }
        peers.sort_unstable();
        peers.windows(2).find(|pair| pair[0] == pair[1]).map_or(Ok(()), |pair| Err(Fault::RepeatedFrame(pair[0])))
    }

    fn held(&self, blocks: &Blocks) -> Result<(), Fault> {
        let held = self.contract.held(self.rank, blocks.buffer);
        let absent = blocks.numbers().find(|block| !held.contains(block));
        absent.map_or(Ok(()), |block| Err(Fault::AbsentBlock(blocks.buffer, block)))
    }
}

/// Steps run in any order and piece by piece, so a written block may only be read by the piece that overwrites it.
/// `memory` maps buffers that are the same memory to one of them.
fn conflicts(round: &Round, memory: impl Fn(Buffer) -> Buffer) -> Result<(), Fault> {
    let mut writes = Vec::new();
    for (index, Step { destination, .. }) in round.steps.iter().enumerate() {
        let pieces = destination.numbers().enumerate();
        writes.extend(pieces.map(|(position, block)| (block, destination.buffer, (index, position))));
    }
    writes.sort_unstable_by_key(|&(block, buffer, _)| (block, buffer as u8));

    for (index, step) in round.steps.iter().enumerate() {
        for blocks in local_operands(step).chain([&step.destination]) {
            let buffer = memory(blocks.buffer);
            for (position, block) in blocks.numbers().enumerate() {
                let from_here = &writes[writes.partition_point(|write| write.0 < block)..];
                let mut same_block = from_here.iter().take_while(|write| write.0 == block);
                if same_block.any(|&(_, written, piece)| written == buffer && piece != (index, position)) {
                    return Err(Fault::Conflict(buffer, block));
                }
            }
        }
    }
    Ok(())
}

fn local_operands(step: &Step) -> impl Iterator<Item = &Blocks> {
    step.operands.iter().filter_map(|operand| match &operand.source {
        Source::Local(blocks) => Some(blocks),
        Source::Peer(_) => None,
    })
}
