//! Looks for deadlock in the order in which the executor runs rounds.
//!
//! A **slot** is one round of one segment. The model is stricter than any link: a rank writes a slot's frames only
//! when all its earlier frames have been read, and reads only when it has written and every frame of the slot is
//! there. Nothing that one rank does can hold another back, so if one order of events finishes, all do.

use super::{CheckError, Fault};
use crate::{Round, Schedule};

pub(super) fn check(schedules: &[Schedule], in_flight: usize) -> Result<(), CheckError> {
    let mut ranks: Vec<Rank> = schedules.iter().map(|schedule| Rank::new(schedule, in_flight)).collect();
    let mut moving = true;
    while moving {
        moving = false;
        for rank in 0..ranks.len() {
            while advance(&mut ranks, rank) {
                moving = true;
            }
        }
    }

    // Whatever is stuck in the earliest slot is the cause, and the rest follows from it.
    let unread = ranks.iter().enumerate().filter_map(|(rank, state)| {
        let (slot, reader) = (state.outbox?, *state.unread.first()?);
        Some((slot, 1, rank, Fault::UnreadFrame(reader)))
    });
    let starved = ranks.iter().enumerate().filter_map(|(rank, state)| {
        let (slot, round) = state.slot()?;
        let writer = round.writers().find(|&writer| !ranks[writer].offers(slot, rank))?;
        Some((slot, 0, rank, Fault::Deadlock(writer)))
    });
    match unread.chain(starved).min_by_key(|&(slot, precedence, ..)| (slot, precedence)) {
        Some((slot, _, rank, fault)) => Err(fault.at(rank, Some(slot.round))),
        None => Ok(()),
    }
}

/// Writes or reads the frames of a rank's current slot, and returns whether it could.
fn advance(ranks: &mut [Rank], rank: usize) -> bool {
    let state = &mut ranks[rank];
    let Some((slot, round)) = state.slot() else { return false };
    if !round.sends.is_empty() && state.outbox != Some(slot) {
        if !state.unread.is_empty() {
            return false;
        }
        state.outbox = Some(slot);
        state.unread.extend(round.readers());
        state.unread.sort_unstable();
        return true;
    }
    if !round.writers().all(|writer| ranks[writer].offers(slot, rank)) {
        return false;
    }
    for writer in round.writers() {
        ranks[writer].unread.retain(|&reader| reader != rank);
    }
    ranks[rank].finished += 1;
    true
}

/// Ordered as the executor runs them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Slot {
    wave: usize,
    round: usize,
    segment: usize,
}

struct Rank<'a> {
    rounds: &'a [Round],
    in_flight: usize,
    /// How many slots it has been through.
    finished: usize,
    /// The slot of the last frames that it wrote, and the peers that have yet to read theirs.
    outbox: Option<Slot>,
    unread: Vec<usize>,
}

impl<'a> Rank<'a> {
    fn new(schedule: &'a Schedule, in_flight: usize) -> Self {
        Self { rounds: &schedule.rounds, in_flight, finished: 0, outbox: None, unread: Vec::new() }
    }

    /// Its current slot, in a message of one full wave and then one segment.
    fn slot(&self) -> Option<(Slot, &'a Round)> {
        let (wave, index, segment) = match self.finished.checked_sub(self.rounds.len() * self.in_flight) {
            None => (0, self.finished / self.in_flight, self.finished % self.in_flight),
            Some(index) => (1, index, self.in_flight),
        };
        self.rounds.get(index).map(|round| (Slot { wave, round: round.number, segment }, round))
    }

    fn offers(&self, slot: Slot, reader: usize) -> bool {
        self.outbox == Some(slot) && self.unread.binary_search(&reader).is_ok()
    }
}
