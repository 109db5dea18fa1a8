//! What a rank publishes and collects in each step.
//!
//! A call is cut into segments that fit half a buffer, and each goes through one or two rounds. Step k collects the
//! slot, a round of a segment, that step k − 1 published, and publishes the next. A result is always one fold of all
//! inputs in rank order, as in the direct algorithm.

use allhands_algorithms::{Buffer, Collective};
use smallvec::SmallVec;

use super::buffer::HALF_BYTES;
use super::lists::{Address, ListWriter, Lists};
use super::memory::{ExchangeMemory, Ready};
use super::notice::Notices;
use crate::device::api::DeviceAddress;
use crate::device::kernels::MoveList;
use crate::executor::{Data, Geometry};

/// Processes that share a device wait for their turns in each step. Below these sizes, the copy engines and the host
/// finish sooner.
const EXCHANGED_FROM_BYTES: u64 = 8 << 20;
const EXCHANGED_FROM_BYTES_A_RANK: u64 = 2 << 20;
const SEGMENT_ALIGNMENT: usize = 256;

/// Whether a vector of `bytes` among so many `ranks` is large enough to vote on.
pub(crate) fn is_worth_exchanging(bytes: u64, ranks: usize) -> bool {
    (2..=MoveList::MOST_SOURCES).contains(&ranks)
        && bytes >= EXCHANGED_FROM_BYTES.max(EXCHANGED_FROM_BYTES_A_RANK * ranks as u64)
}

/// One call's slots.
#[derive(Clone, Copy)]
pub(in crate::device) struct Rounds {
    geometry: Geometry,
    rounds: &'static [Round],
}

#[derive(Clone, Copy)]
enum Round {
    /// Every rank publishes its whole input, and folds everyone's.
    AllReduce,
    /// Every rank publishes the others' blocks, and folds its own from everyone's.
    ReduceScatter,
    /// Every rank publishes its own block of this buffer, and copies everyone's.
    AllGather(Buffer),
    /// Every rank publishes the others' blocks, and copies its own from everyone's.
    AllToAll,
}

impl Round {
    /// The block that `rank` folds or contributes.
    fn own_block(self, rank: usize) -> usize {
        if matches!(self, Self::AllReduce) { 0 } else { rank }
    }
}

impl Rounds {
    /// Those of a call that has a vote, if this rank's `memory` is in use and its buffers suit that.
    pub fn new(data: &Data, memory: &ExchangeMemory) -> Option<Self> {
        let ready = memory.ready().filter(|_| !memory.is_refused())?;
        let (views, ranks) = ([&data.input, &data.output], ready.ranks());
        let regions: usize = views.iter().map(|view| view.region_count()).sum();
        let is_elsewhere = views.iter().any(|view| view.place.device() != Some(ready.lists.device.ordinal));
        if is_elsewhere || regions > Lists::MOST_REGIONS || views.iter().any(|view| view.lacks_address()) {
            return None;
        }
        let share_bytes = HALF_BYTES / ranks / SEGMENT_ALIGNMENT * SEGMENT_ALIGNMENT;
        let (rounds, blocks, segment_bytes): (&[Round], _, _) = match data.collective {
            // On one device a step costs more than reading everything. Between devices, the links are what is scarce.
            Collective::AllReduce if ranks == 2 || ready.opened.is_one_device => (&[Round::AllReduce], 1, HALF_BYTES),
            Collective::AllReduce => (&[Round::ReduceScatter, Round::AllGather(Buffer::Output)], ranks, share_bytes),
            Collective::ReduceScatter => (&[Round::ReduceScatter], ranks, share_bytes),
            Collective::AllGather => (&[Round::AllGather(Buffer::Input)], ranks, HALF_BYTES),
            Collective::AllToAll => (&[Round::AllToAll], ranks, share_bytes),
            _ => return None,
        };
        Some(Self {
            geometry: Geometry::new(data, data.input.element.bytes, blocks, segment_bytes, ready.rank),
            rounds,
        })
    }

    /// How many steps the call takes.
    pub fn steps(&self) -> usize {
        self.geometry.segments * self.rounds.len() + 1
    }

    /// Writes the lists of `step`, counted from 0. It collects from the halves that `notices` name, and publishes in
    /// `half`.
    ///
    /// # Safety
    /// As for [`Lists::rewrite`].
    pub unsafe fn write_lists(&self, data: &Data, ready: Ready, step: usize, notices: &Notices, half: usize) {
        // SAFETY: the caller's promise.
        let [mut collects, mut publishes] = unsafe { ready.lists.rewrite() };
        if step > 0 {
            let published = |rank: usize| ready.half(rank, notices.all[rank].half as usize);
            self.collect(data, ready, step - 1, published, &mut collects);
        }
        if step + 1 < self.steps() {
            self.publish(data, ready, step, ready.half(ready.rank, half), &mut publishes);
        }
    }

    fn publish(&self, data: &Data, ready: Ready, slot: usize, half: DeviceAddress, list: &mut ListWriter) {
        let (segment, round) = self.locate(slot);
        match round {
            Round::AllReduce | Round::AllGather(Buffer::Input) => {
                let piece = self.geometry.piece(data, Buffer::Input, round.own_block(ready.rank), segment);
                list.add(Address::At(half), &[Address::In(&data.input, piece.offset)], piece.bytes);
            }
            Round::AllGather(buffer) => {
                let piece = self.geometry.piece(data, buffer, ready.rank, segment);
                list.add(Address::At(half), &[Address::In(&data.output, piece.offset)], piece.bytes);
            }
            Round::ReduceScatter | Round::AllToAll => {
                for peer in (0..ready.ranks()).filter(|&peer| peer != ready.rank) {
                    let piece = self.geometry.piece(data, Buffer::Input, peer, segment);
                    let place = Address::At(half + piece.slice_offset as DeviceAddress);
                    list.add(place, &[Address::In(&data.input, piece.offset)], piece.bytes);
                }
            }
        }
    }

    fn collect(
        &self,
        data: &Data,
        ready: Ready,
        slot: usize,
        published: impl Fn(usize) -> DeviceAddress,
        list: &mut ListWriter,
    ) {
        let (segment, round) = self.locate(slot);
        let piece = |buffer, block| self.geometry.piece(data, buffer, block, segment);
        let own_block = round.own_block(ready.rank);
        let input = piece(Buffer::Input, own_block);
        let source = |rank| match round {
            Round::AllGather(Buffer::Output) if rank == ready.rank => {
                Address::In(&data.output, piece(Buffer::Output, rank).offset)
            }
            _ if rank == ready.rank => Address::In(&data.input, input.offset),
            Round::AllReduce | Round::AllGather(_) => Address::At(published(rank)),
            Round::ReduceScatter | Round::AllToAll => {
                Address::At(published(rank) + input.slice_offset as DeviceAddress)
            }
        };
        let mut write = |block, sources: &[Address]| {
            let output = piece(Buffer::Output, block);
            list.add(Address::In(&data.output, output.offset), sources, output.bytes);
        };
        match round {
            Round::AllReduce | Round::ReduceScatter => {
                write(own_block, &(0..ready.ranks()).map(source).collect::<SmallVec<[_; MoveList::MOST_SOURCES]>>());
            }
            Round::AllGather(_) | Round::AllToAll => (0..ready.ranks()).for_each(|rank| write(rank, &[source(rank)])),
        }
    }

    /// The segment and the round of `slot`.
    fn locate(&self, slot: usize) -> (usize, Round) {
        (slot / self.rounds.len(), self.rounds[slot % self.rounds.len()])
    }
}
