//! The peers that this rank cannot reach.

use std::collections::BTreeMap;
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
    /// The last outage that each peer has had.
    pub healed: BTreeMap<usize, Healed>,
}

/// An outage that has ended, after which TCP's back-off may still keep data links quiet.
pub struct Healed {
    pub began: Instant,
    pub ended: Instant,
    /// The first try on a data link that has failed since.
    pub first_try: Option<Instant>,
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

    /// When the back-off ends that follows the last outage of `peer`, on a link that has been stuck `since`.
    pub fn back_off_end(&mut self, peer: usize, since: Instant, last_try: Instant) -> Option<Instant> {
        let Healed { began, ended, first_try } = self.healed.get_mut(&peer)?;
        *first_try = first_try.or((last_try >= *ended).then_some(last_try));
        // TCP doubles its pause at each try, so the last is about as long as all the others together.
        let latest = *ended + ended.saturating_duration_since(since.min(*began));
        Some(first_try.map_or(latest, |first_try| first_try.min(latest)))
    }

    pub fn sign_of_death(&self, peer: usize) -> Option<Departure> {
        self.by_peer.get(&peer)?.sign_of_death
    }
}
