//! What a rank does about a link that it has lost. That is a hint and never a verdict, so it dials again.
//!
//! | the link | the new dial | the peer is |
//! |---|---|---|
//! | ended in any way | is answered | alive, and nothing more happens |
//! | was closed in good order | is refused | dead |
//! | was closed in good order | is not answered | dead, unless it objects within half a second |
//! | was reset, or fell silent | is refused | the same, since a firewall can forge both |
//! | was reset, or fell silent | is not answered | suspected, and dead once the silence limit has passed |
//!
//! A peer that objects, through other ranks, is alive but **cut** from this one. If that lasts for the silence limit
//! it fails the groups that hold both, and nobody is taken for dead. The dials go on, so a cut can always heal.

use std::time::{Duration, Instant};

use super::events::Loss;
use super::message::{Departure, Message, Stage, Subject};
use super::state::{Healed, LinkState, Outage, Timer, Watch};
use super::times::{
    HEALING_TIME, KEEP_ALIVE_INTERVAL, LINK_TIMEOUT, OBJECTION_TIME, PAUSE_AFTER_DIAL, REFUSAL_GRACE, SUSPICION_TIME,
    SUSPICION_TIME_FROM_FAILURE,
};

/// How long the host of a peer that closed its link has to refuse a new one. A container may be gone by then.
const REFUSAL_TIME: Duration = Duration::from_millis(200);
/// The pause before a link that was reset is dialled again.
const PAUSE_AFTER_RESET: Duration = Duration::from_millis(20);
/// The pause before a peer that could not yet be given up is looked at again.
const RECHECK_PAUSE: Duration = Duration::from_millis(100);

impl Watch {
    /// For how long the host at the other end of a link may answer nothing before that is a [`Loss::Silent`].
    pub fn link_timeout(&self) -> Duration {
        Duration::from_secs(self.silence_limit.saturating_add(KEEP_ALIVE_INTERVAL).min(LINK_TIMEOUT).as_secs())
    }

    /// The link to `peer` has ended, after all its messages were passed on, or could not be made.
    pub fn link_lost(&mut self, peer: usize, loss: Loss, reason: &str, now: Instant) {
        let state = self.links.state(peer);
        self.hang_up(peer);
        let Some(state) = state else { return };
        if self.leaving.is_some() {
            return self.lose_link_while_leaving(peer, state, loss, now);
        }
        let (was_open, is_acquainted) = (state >= LinkState::Open, self.links.is_acquainted_with(peer));
        let mut pause = if was_open { PAUSE_AFTER_RESET } else { PAUSE_AFTER_DIAL };
        match loss {
            _ if !was_open && !is_acquainted && self.is_starting() => self.doubt_start(peer, loss, reason, now),
            Loss::Closed if state == LinkState::Greeted => {
                self.begin_outage(peer, now, now + REFUSAL_TIME).sign_of_death = Some(Departure::Died);
                self.set_timer(now + REFUSAL_TIME + REFUSAL_GRACE, Timer::DeclareDead(peer, Departure::Died));
                pause = Duration::ZERO;
            }
            Loss::Closed | Loss::Reset if is_acquainted => {
                self.begin_outage(peer, now, now + SUSPICION_TIME_FROM_FAILURE);
            }
            Loss::Silent(silence) if was_open => {
                // If this process was stopped, the kernel gave the link up long ago and nothing is known since.
                let last_heard = now.checked_sub(silence.min(self.link_timeout())).unwrap_or(now);
                self.begin_outage(peer, last_heard, last_heard + SUSPICION_TIME);
            }
            Loss::Silent(_) => {
                self.begin_outage(peer, now, now + SUSPICION_TIME_FROM_FAILURE);
                self.dial_around(now);
            }
            Loss::Refused if self.outages.began_with_a_close(peer) => self.declare_dead(peer, Departure::Died, now),
            Loss::Refused if is_acquainted || self.outages.sign_of_death(peer).is_some() => {
                self.take_refusal_for_death(peer, now);
            }
            Loss::Refused => {
                self.end_outage(peer, now);
                self.links.note_vanished(peer);
                return self.dial_around(now);
            }
            Loss::Closed | Loss::Reset | Loss::Inconclusive => {}
        }
        self.set_timer(now + pause, Timer::Redial(peer));
    }

    /// Starts the clocks of an outage, unless one is under way.
    fn begin_outage(&mut self, peer: usize, began: Instant, suspicion_due: Instant) -> &mut Outage {
        if !self.outages.has(peer) {
            self.set_timer(suspicion_due, Timer::Suspect(peer));
            self.start_silence_limit(peer, began);
        }
        self.outages.by_peer.entry(peer).or_insert(Outage {
            began,
            sign_of_death: None,
            pinged: None,
            is_lasting_cut: false,
        })
    }

    fn start_silence_limit(&mut self, peer: usize, last_heard: Instant) {
        if let Some(due) = (last_heard + KEEP_ALIVE_INTERVAL).checked_add(self.silence_limit) {
            self.set_timer(due, Timer::PassLimit(peer));
        }
    }

    /// Ends the outage of `peer`, if it has one: it has been reached, or it is gone.
    pub(super) fn end_outage(&mut self, peer: usize, now: Instant) {
        self.cancel_timers(|timer| {
            use Timer::{DeclareDead, GiveUpPeer, GiveUpStart, PassLimit, Suspect};
            matches!(*timer, Suspect(rank) | DeclareDead(rank, _) | PassLimit(rank) | GiveUpPeer(rank)
                | GiveUpStart { peer: rank, .. } if rank == peer)
        });
        if let Some(outage) = self.outages.by_peer.remove(&peer) {
            self.outages.healed.insert(peer, Healed { began: outage.began, ended: now, first_try: None });
            self.set_own_suspicion(peer, Subject::Host, Stage::Ended, now);
        }
    }

    /// Notes that the host of `peer` answers, before its link's state says so.
    pub(super) fn note_contact(&mut self, peer: usize, now: Instant) {
        if self.outages.count() == 0 && !self.suspicions.is_any_open() {
            return;
        }
        let reached = self.reached_hosts();
        if reached.contains(&self.hosts[peer]) {
            return;
        }
        self.outages.last_new_contact = Some(now);
        // While this rank reached no other host, it could not know whether its peers were silent or it was deaf.
        if reached.len() == 1 {
            self.cancel_timers(|timer| matches!(timer, Timer::PassLimit(_) | Timer::GiveUpPeer(_)));
            for other in self.outages.peers().collect::<Vec<_>>() {
                self.start_silence_limit(other, now);
            }
        }
    }

    /// Gives `peer`, whose host refuses connections, a short time to object before it is declared dead.
    pub(super) fn take_refusal_for_death(&mut self, peer: usize, now: Instant) {
        if self.begin_outage(peer, now, now).sign_of_death.replace(Departure::Refused).is_some() {
            return;
        }
        // It may have died since it last objected, so it must do so again.
        self.set_own_suspicion(peer, Subject::Host, Stage::Ended, now);
        self.suspect(peer, now);
        self.set_timer(now + PAUSE_AFTER_DIAL, Timer::Redial(peer));
        // It may have said goodbye during an outage, and the ranks that heard it may take a while to reach this one.
        let grace = if self.has_a_silent_peer(now) { HEALING_TIME } else { REFUSAL_GRACE };
        self.set_timer(now + grace, Timer::DeclareDead(peer, Departure::Refused));
    }

    /// Whether this rank has lost a peer of which nothing has been heard since, though it has had time to refuse.
    fn has_a_silent_peer(&self, now: Instant) -> bool {
        self.outages.by_peer.iter().any(|(&peer, outage)| {
            outage.sign_of_death.is_none() && now >= outage.began + REFUSAL_TIME && !self.has_objected(peer)
        })
    }

    pub(super) fn suspect(&mut self, peer: usize, now: Instant) {
        self.set_own_suspicion(peer, Subject::Host, Stage::Silent, now);
        self.dial_around(now);
    }

    /// Announces the death of `peer`, unless it has objected.
    pub(super) fn declare_dead(&mut self, peer: usize, how: Departure, now: Instant) {
        if !self.has_objected(peer) {
            self.depart(None, vec![(peer, how)], now);
        }
    }

    /// The outage has now surely lasted for the silence limit. If it ended just before, the next dial will show that.
    /// The wait for that dial counts from now, as this process may itself have been stopped.
    pub(super) fn pass_limit(&mut self, peer: usize, now: Instant) {
        self.outages.by_peer.entry(peer).and_modify(|outage| outage.pinged = None);
        self.suspect(peer, now);
        self.set_timer(now + HEALING_TIME, Timer::GiveUpPeer(peer));
    }

    pub(super) fn give_up_peer(&mut self, peer: usize, now: Instant) {
        let Some(objected) = self.objection_time(peer) else {
            let suspected_for = self.silence_limit.saturating_sub(SUSPICION_TIME_FROM_FAILURE);
            if !(self.is_in_touch(peer, now) && self.declare_silent(vec![peer], suspected_for.max(OBJECTION_TIME), now))
            {
                self.set_timer(now + RECHECK_PAUSE, Timer::GiveUpPeer(peer));
            }
            return;
        };
        // An outage that has just ended looks like a cut until the next dial. And an objection that came late marks the
        // end of an outage, so a cut that follows it gets the whole limit.
        let began = self.outages.by_peer.get(&peer).map_or(now, |outage| outage.began);
        let was_late = objected > began + SUSPICION_TIME + OBJECTION_TIME;
        let due = objected + HEALING_TIME + if was_late { self.silence_limit } else { Duration::ZERO };
        if now < due {
            self.set_timer(due, Timer::GiveUpPeer(peer));
        } else if self.has_a_silent_peer(now) || self.is_in_doubt(peer, now) {
            // One of the two may be in an outage, which is no cut.
            self.start_silence_limit(peer, now);
        } else {
            self.outages.by_peer.entry(peer).and_modify(|outage| outage.is_lasting_cut = true);
            self.fail_groups_cut_from(peer);
        }
    }

    /// Whether this rank would have heard of it, had `peer` come back. Its links to other hosts may look sound only
    /// because its own outage has just begun. So it pings them, and waits for an answer or for the links to time out.
    fn is_in_touch(&mut self, peer: usize, now: Instant) -> bool {
        let others: Vec<_> =
            self.neighbours(None).filter(|&other| self.hosts[other] != self.hosts[self.rank]).collect();
        match self.outages.by_peer.get_mut(&peer).filter(|_| !others.is_empty()) {
            None => true,
            Some(&mut Outage { pinged: Some(pinged), .. }) => {
                self.outages.last_pong >= Some(pinged) || now >= pinged + self.link_timeout() + KEEP_ALIVE_INTERVAL
            }
            Some(outage) => {
                outage.pinged = Some(now);
                others.into_iter().for_each(|other| self.send(other, Message::Ping));
                false
            }
        }
    }

    /// Has a new group fail if it spans a lasting cut, unless that heals at once.
    pub(super) fn recheck_lasting_cuts(&mut self, is_member: impl Fn(usize) -> bool, now: Instant) {
        let cuts = self.outages.by_peer.iter().filter(|&(&peer, outage)| outage.is_lasting_cut && is_member(peer));
        for peer in cuts.map(|(&peer, _)| peer).collect::<Vec<_>>() {
            self.set_timer(now + HEALING_TIME, Timer::GiveUpPeer(peer));
        }
    }
}
