//! Data links that carry nothing although the watch reaches the same peer.
//!
//! A firewall may have forgotten one connection, or the path may drop only large packets, which the watch never sends.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::Watch;
use super::message::{Stage, Subject};
use crate::fault::Fault;

/// How long a data link must be stuck to be suspected. In an outage, the watch's own link times out before.
const SUSPICION_TIME: Duration = Duration::from_millis(5500);
/// By how much the times of a stuck link may be off, since they are only checked now and then.
const CHECK_TIME: Duration = Duration::from_millis(500);

/// A data link on which the peer's host acknowledges nothing, or that cannot be made for want of an answer. A link is
/// not stuck merely because its peer does not read.
#[derive(Clone, Copy, Debug)]
pub struct StuckLink {
    /// The identity of its group.
    pub group: u128,
    /// The other end.
    pub peer: usize,
    /// Since when it has been so.
    pub since: Instant,
    /// When a try was last made that is known to have failed. TCP may pause for long between tries.
    pub last_try: Instant,
}

impl Watch {
    /// Takes all the data links that are stuck now. Repeat it, about twice a second, until there are none.
    pub fn set_stuck_links(&mut self, links: &[StuckLink], now: Instant) {
        // In an outage, the watch's own link must time out first.
        let limit = self.silence_limit.max(self.link_timeout()).saturating_add(CHECK_TIME);
        let mut suspected = BTreeSet::new();
        for &StuckLink { group: id, peer, since, last_try } in links {
            let Some(group) = self.group(id).filter(|group| group.fault().is_none()) else { continue };
            let (from, Some(to)) = (group.rank(), group.rank_of(peer)) else { continue };
            self.dial(peer);
            // Otherwise it is an outage, which has clocks of its own.
            if self.links.reaches(peer) {
                let since = self.outages.back_off_end(peer).map_or(since, |end| end.max(since));
                if last_try.saturating_duration_since(since) >= limit {
                    self.fail_groups(vec![id], Fault::BlackHole { from, to });
                } else if now.saturating_duration_since(since) >= SUSPICION_TIME {
                    suspected.insert(peer);
                }
            }
        }
        let open = self.suspicions.in_stage(Stage::Alive, Duration::ZERO, now);
        let own = open.filter(|entry| entry.witness == self.rank && entry.subject == Subject::DataLink);
        for peer in own.map(|entry| entry.rank).chain(suspected.iter().copied()).collect::<Vec<_>>() {
            let stage = if suspected.contains(&peer) { Stage::Alive } else { Stage::Ended };
            self.set_own_suspicion(peer, Subject::DataLink, stage, now);
        }
    }
}
