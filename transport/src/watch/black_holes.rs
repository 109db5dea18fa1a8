//! Data links that carry nothing although the watch reaches the same peer.
//!
//! A firewall may have forgotten one connection, or the path may drop only large packets, which the watch never sends.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::events::StuckLink;
use super::message::{Stage, Subject};
use super::state::Watch;
use crate::fault::Fault;

/// How long a data link must be stuck to be suspected. In an outage, the watch's own link times out before.
const STUCK_TIME: Duration = Duration::from_millis(5500);
/// By how much the times of a stuck link may be off, since they are only checked now and then.
const CHECK_TIME: Duration = Duration::from_millis(500);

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
                let earliest_try = last_try.checked_sub(CHECK_TIME).unwrap_or(last_try);
                let since = self.outages.back_off_end(peer, since, earliest_try).map_or(since, |end| end.max(since));
                if last_try.saturating_duration_since(since) >= limit {
                    self.fail_groups(vec![id], Fault::BlackHole { from, to });
                } else if now.saturating_duration_since(since) >= STUCK_TIME {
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
