//! The peers that this rank cannot reach.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use crate::watch::message::Departure;
use crate::watch::times::OBJECTION_TIME;

#[derive(Default)]
pub struct Outages {
    pub by_peer: BTreeMap<usize, Outage>,
    /// When this rank last reached a host that it had no link to. More such news may be about to follow.
    pub last_new_contact: Option<Instant>,
    /// When another host last answered a ping.
    pub last_pong: Option<Instant>,
    /// For each peer that has had an outage, the time after it in which TCP's back-off may keep its data links quiet.
    pub back_offs: BTreeMap<usize, Range<Instant>>,
}

/// A time in which this rank cannot reach a peer.
pub struct Outage {
    pub began: Instant,
    /// How the peer will be said to have gone, if there is more than silence against it.
    pub sign_of_death: Option<Departure>,
    /// When the other hosts were pinged, once it had outlasted the silence limit.
    pub pinged: Option<Instant>,
    /// Whether it has outlasted the silence limit with the peer alive.
    pub is_lasting_cut: bool,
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

    /// When the back-off that followed the last outage of `peer` ends. A try that was made after the heal ends it.
    pub fn back_off_end(&mut self, peer: usize, last_try: Instant) -> Option<Instant> {
        let back_off = self.back_offs.get_mut(&peer)?;
        if back_off.contains(&last_try) {
            back_off.end = last_try;
        }
        Some(back_off.end)
    }

    pub fn sign_of_death(&self, peer: usize) -> Option<Departure> {
        self.by_peer.get(&peer)?.sign_of_death
    }
}
