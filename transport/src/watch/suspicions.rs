//! The table of who cannot reach whom, which all ranks share.
//!
//! A **witness** enters a suspicion of a rank that it cannot reach, and ends it once it can. In between, that rank may
//! object, if it hears of it through others. Of two versions of an entry the later serial wins, and then the later
//! [`Stage`], so tables merge to the same result in any order. A suspicion by itself ends nothing.

use std::time::{Duration, Instant};

use super::message::{Message, Stage, Subject, Suspicion};
use super::state::{Timer, Watch};
use super::times::OBJECTION_TIME;

/// Keeps a message far below its limit.
const SUSPICIONS_PER_MESSAGE: usize = 1024;

impl Watch {
    /// The ranks that are silent and not yet taken for dead, in rising order.
    pub fn suspected(&self, now: Instant) -> Vec<usize> {
        let mut ranks: Vec<_> = self.suspicions.suspects(OBJECTION_TIME, now).collect();
        ranks.dedup();
        ranks
    }

    /// Enters, or ends, this rank's suspicion of `rank`. One that is open is never entered again.
    pub(super) fn set_own_suspicion(&mut self, rank: usize, subject: Subject, stage: Stage, now: Instant) {
        let known = self.suspicions.0.get(&(rank, self.rank, subject)).map(|&(entry, _)| entry);
        let is_open = known.is_some_and(|entry| entry.stage != Stage::Ended);
        let is_change = if stage == Stage::Ended { is_open } else { !is_open };
        if is_change {
            let serial = known.map_or(0, |entry| entry.serial.saturating_add(u64::from(!is_open)));
            self.merge_suspicions(None, vec![Suspicion { rank, witness: self.rank, subject, serial, stage }], now);
        }
    }

    /// When `peer` objected to this rank's suspicion of it, if that is still open.
    pub(super) fn objection_time(&self, peer: usize) -> Option<Instant> {
        let &(entry, since) = self.suspicions.0.get(&(peer, self.rank, Subject::Host))?;
        (entry.stage == Stage::Alive).then_some(since)
    }

    pub(super) fn has_objected(&self, peer: usize) -> bool {
        self.objection_time(peer).is_some()
    }

    /// Whether `peer` is not yet known to be either alive or dead, so that nothing else should be blamed yet.
    pub(super) fn is_in_doubt(&self, peer: usize, now: Instant) -> bool {
        self.outages.has(peer) && !self.has_objected(peer)
            || self.suspicions.suspects(Duration::ZERO, now).any(|rank| rank == peer)
    }

    /// Takes in those of `entries` that are news, objects to any about this rank, and passes them on.
    pub(super) fn merge_suspicions(&mut self, mut source: Option<usize>, mut entries: Vec<Suspicion>, now: Instant) {
        entries.retain_mut(|entry| {
            let Suspicion { rank, witness, subject, .. } = *entry;
            if rank == witness || [rank, witness].iter().any(|&rank| rank >= self.size() || self.has_departed(rank)) {
                return false;
            }
            if rank == self.rank && entry.stage == Stage::Silent {
                // The objection is news to the sender too.
                (entry.stage, source) = (Stage::Alive, None);
            }
            let known = self.suspicions.0.get(&(rank, witness, subject));
            let is_news = known.is_none_or(|(known, _)| (known.serial, known.stage) < (entry.serial, entry.stage));
            if is_news {
                self.suspicions.0.insert((rank, witness, subject), (*entry, now));
            }
            is_news
        });
        if !entries.is_empty() {
            tracing::debug!(?entries, "suspicions changed");
            self.flood(source, Message::Suspicions(entries));
            self.set_timer(now, Timer::ReviewWarnings);
        }
    }

    /// Sends a new neighbour the whole table.
    pub(super) fn repeat_suspicions(&mut self, peer: usize) {
        let entries: Vec<_> = self.suspicions.0.values().map(|&(entry, _)| entry).collect();
        entries.chunks(SUSPICIONS_PER_MESSAGE).for_each(|part| self.send(peer, Message::Suspicions(part.into())));
    }
}
