//! This rank's goodbye. Once it has gone its host refuses connections, which a rank that missed it takes for a death.
//!
//! A flood is not enough: the neighbours that should pass it on may be leaving too, or be in an outage. So a rank stays
//! until it has told, on links of their own, its neighbours and the last few members of each of its groups.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::events::Loss;
use super::message::{Departure, Message};
use super::state::{Leaving, LinkState, Timer, Watch};
use super::times::{HEALING_TIME, PAUSE_AFTER_DIAL};

/// How long a rank waits to tell a peer that is stopped, that is cut from it, or that it has never had a link to. After
/// a group has failed it waits no longer for anyone, since its user is probably trying to end the job.
const SHORT_WAIT: Duration = Duration::from_secs(2);
/// How long it waits for a neighbour's outage to end, unless the silence limit is shorter.
const LONG_WAIT: Duration = Duration::from_secs(60);

impl Watch {
    /// Tells everyone that this rank is leaving. Serve the watch as before until [`may_exit`](Self::may_exit).
    pub fn say_goodbye(&mut self, now: Instant) {
        self.flood(None, self.goodbye());
        let neighbours = self.outages.peers().filter(|&peer| self.links.is_acquainted_with(peer));
        let is_untold =
            |&peer: &usize| !(self.is_greeted(peer) || self.links.has_vanished(peer) || self.has_departed(peer));
        let untold: BTreeSet<_> = neighbours.chain(self.groups.remaining_members()).filter(is_untold).collect();
        untold.iter().for_each(|&peer| self.redial(peer));

        let long_wait = self.silence_limit.min(LONG_WAIT) + HEALING_TIME;
        let wait = if self.groups.has_closed_a_failed_group { SHORT_WAIT } else { long_wait };
        self.leaving = Some(Leaving { untold, short_deadline: now + SHORT_WAIT, deadline: now + wait });
    }

    /// Stops waiting for the peers that have yet to hear the goodbye.
    pub fn give_up_goodbye(&mut self, now: Instant) {
        self.leaving.iter_mut().for_each(|leaving| leaving.deadline = now);
    }

    /// Whether the goodbye is done with, given whether all that was sent on open links `is_delivered` to their hosts.
    pub fn may_exit(&self, is_delivered: bool, now: Instant) -> bool {
        let Some(Leaving { untold, short_deadline, deadline }) = &self.leaving else { return false };
        let is_in_outage =
            |peer| self.links.is_acquainted_with(peer) && !self.links.reaches(peer) && !self.has_objected(peer);
        let is_awaited = |&peer: &usize| {
            !self.has_departed(peer) && !self.is_greeted(peer) && (now < *short_deadline || is_in_outage(peer))
        };
        now >= *deadline || is_delivered && !untold.iter().any(is_awaited)
    }

    /// The host of `peer` has just answered, perhaps after an outage. Until it has had time to finish the handshake, it
    /// must not be taken for a stopped rank that is not worth waiting for.
    pub(super) fn allow_time_for_goodbye(&mut self, peer: usize, now: Instant) {
        if let Some(leaving) = self.leaving.as_mut().filter(|leaving| leaving.untold.contains(&peer)) {
            leaving.short_deadline = now + SHORT_WAIT;
        }
    }

    /// Ends a new link's first messages with the goodbye, if this rank is leaving.
    pub(super) fn repeat_goodbye(&mut self, peer: usize) {
        if self.leaving.is_some() {
            self.send(peer, self.goodbye());
        }
    }

    pub(super) fn note_goodbye_heard(&mut self, peer: usize) {
        if let Some(leaving) = &mut self.leaving {
            leaving.untold.remove(&peer);
            self.hang_up(peer);
        }
    }

    pub(super) fn lose_link_while_leaving(&mut self, peer: usize, state: LinkState, loss: Loss, now: Instant) {
        let Some(Leaving { untold, .. }) = &mut self.leaving else { return };
        let is_wanted = untold.remove(&peer) || self.links.is_acquainted_with(peer);
        let pause = match loss {
            // A peer that has read the goodbye closes the link.
            Loss::Closed if state == LinkState::Greeted => return,
            Loss::Closed | Loss::Reset if is_wanted => Duration::ZERO,
            Loss::Silent(_) if is_wanted => PAUSE_AFTER_DIAL,
            _ => return,
        };
        untold.insert(peer);
        self.set_timer(now + pause, Timer::Redial(peer));
    }

    /// Whether `peer` has a link that it is known to read.
    fn is_greeted(&self, peer: usize) -> bool {
        self.links.state(peer) == Some(LinkState::Greeted)
    }

    fn goodbye(&self) -> Message {
        Message::Departed(vec![(self.rank, Departure::Left)])
    }
}
