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

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::links::LinkState;
use super::message::{Stage, Subject};
use super::suspicions::OBJECTION_TIME;
use super::{Departure, Timer, Watch};

/// How long a dial waits for the peer's host. TCP repeats its first packet ever more rarely, and a new dial does not.
pub const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// The time within which a rank notices that the network has healed: a dial's timeout, a pause and a handshake.
pub(super) const HEALING_TIME: Duration = Duration::from_millis(2500);
/// How long a rank whose host refuses connections has to object. It is nearly always dead, which must be told quickly.
pub(super) const REFUSAL_GRACE: Duration = Duration::from_millis(300);
/// How often the kernel asks after a quiet link. An outage may have begun this long after the last answer.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a link may be silent before it is dropped and dialled again, unless the silence limit is shorter.
const LINK_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a peer must have been silent to be suspected. It is longer than a link's timeout, so a rank that is cut off
/// has lost all its links, and knows of its plight, before it suspects anybody.
const SUSPICION_TIME: Duration = Duration::from_secs(6);
/// The same from the first failure of a dial or a reset, before which the peer was not known to be silent.
const SUSPICION_TIME_FROM_FAILURE: Duration = Duration::from_millis(4500);
/// How long the host of a peer that closed its link has to refuse a new one. A container may be gone by then.
const REFUSAL_TIME: Duration = Duration::from_millis(200);
/// The pauses before dialling again, after a link was reset and after a dial failed.
const PAUSE_AFTER_RESET: Duration = Duration::from_millis(20);
pub(super) const PAUSE_AFTER_DIAL: Duration = Duration::from_millis(250);
/// A link that is reset after this much silence has timed out at the other end.
const LONG_SILENCE: Duration = Duration::from_millis(1500);

/// How a link ended, or why it could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The peer closed the link in good order. A live rank does so only after saying why.
    Closed,
    /// The peer, or something on the way, reset the link.
    Reset,
    /// The peer's host answered nothing. On a link that was for this long; a dial gives zero.
    Silent(Duration),
    /// The peer's host refused the dial, or another process has its port.
    Refused,
    /// The dial failed in a way that says nothing of the peer, such as for want of a descriptor.
    Inconclusive,
}

impl Loss {
    /// The loss of a link that was reset when its peer's host had answered nothing for `silence`.
    pub fn reset_after(silence: Duration) -> Self {
        if silence >= LONG_SILENCE { Self::Silent(silence) } else { Self::Reset }
    }
}

#[derive(Default)]
pub(super) struct Outages {
    by_peer: BTreeMap<usize, Outage>,
    /// When this rank last reached a host that it had no link to. More such news may be about to follow.
    last_new_contact: Option<Instant>,
    /// For each peer that has had an outage, until when TCP's back-off may keep its data links quiet.
    back_off_ends: BTreeMap<usize, Instant>,
}

/// A time in which this rank cannot reach a peer.
struct Outage {
    began: Instant,
    /// How the peer will be said to have gone, if there is more than silence against it.
    sign_of_death: Option<Departure>,
    /// Whether it has outlasted the silence limit with the peer alive.
    is_lasting_cut: bool,
}

impl Outages {
    pub fn has(&self, peer: usize) -> bool {
        self.by_peer.contains_key(&peer)
    }

    pub fn count(&self) -> usize {
        self.by_peer.len()
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> {
        self.by_peer.keys().copied()
    }

    pub fn began_with_a_close(&self, peer: usize) -> bool {
        self.sign_of_death(peer) == Some(Departure::Died)
    }

    /// Whether the network may be healing at this moment, so that this rank's view of it is about to change.
    pub fn is_unsettled(&self, now: Instant) -> bool {
        self.last_new_contact.is_some_and(|contact| now < contact + OBJECTION_TIME)
    }

    pub fn back_off_end(&self, peer: usize) -> Option<Instant> {
        self.back_off_ends.get(&peer).copied()
    }

    fn sign_of_death(&self, peer: usize) -> Option<Departure> {
        self.by_peer.get(&peer)?.sign_of_death
    }
}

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
            return self.lose_link_while_leaving(peer, loss, now);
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
        self.outages.by_peer.entry(peer).or_insert(Outage { began, sign_of_death: None, is_lasting_cut: false })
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
            // TCP doubles its pause at each try, so the last is about as long as all the others together.
            self.outages.back_off_ends.insert(peer, now + now.saturating_duration_since(outage.began));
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
        self.suspect(peer, now);
        self.set_timer(now + PAUSE_AFTER_DIAL, Timer::Redial(peer));
        // It may have said goodbye during an outage, and the ranks that heard it may take a while to reach this one.
        let grace = if self.has_a_silent_peer() { HEALING_TIME } else { REFUSAL_GRACE };
        self.set_timer(now + grace, Timer::DeclareDead(peer, Departure::Refused));
    }

    /// Whether this rank has lost a peer of which nothing at all has been heard since.
    fn has_a_silent_peer(&self) -> bool {
        self.outages.peers().any(|peer| self.outages.sign_of_death(peer).is_none() && !self.has_objected(peer))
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
        self.suspect(peer, now);
        self.set_timer(now + HEALING_TIME, Timer::GiveUpPeer(peer));
    }

    pub(super) fn give_up_peer(&mut self, peer: usize, now: Instant) {
        let Some(objected) = self.objection_time(peer) else {
            let suspected_for = self.silence_limit.saturating_sub(SUSPICION_TIME_FROM_FAILURE);
            if !self.declare_silent(vec![peer], suspected_for.max(OBJECTION_TIME), now) {
                self.set_timer(now + PAUSE_AFTER_DIAL, Timer::GiveUpPeer(peer));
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
        } else if self.has_a_silent_peer() || self.is_in_doubt(peer, now) {
            // One of the two may be in an outage, which is no cut.
            self.start_silence_limit(peer, now);
        } else {
            self.outages.by_peer.entry(peer).and_modify(|outage| outage.is_lasting_cut = true);
            self.fail_groups_cut_from(peer);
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
