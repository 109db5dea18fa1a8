//! Links that broke or cannot be made. Each is blamed only once no death, leave or outage can explain it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::events::Loss;
use super::state::{Timer, Watch};
use super::times::REFUSAL_GRACE;
use crate::fault::Fault;
use crate::membership::Membership;

/// How long the first dials of a job may go on failing for want of an answer.
const START_TIME: Duration = Duration::from_secs(6);

impl Watch {
    /// Blames the data link to `peer`, unless a better cause has turned up or is about to.
    pub(super) fn give_up_link(&mut self, id: u128, peer: usize, reason: String, now: Instant) {
        let Some(group) = self.group(id) else { return };
        let (from, Some(to)) = (group.rank(), group.rank_of(peer)) else { return };
        let (begun, finished) = (group.journal().begun(), group.journal().finished());
        let left_first = group.left(to).is_some_and(|calls| calls <= finished || begun == finished);
        // A fault of a later call does not end this one, which would wait for ever.
        if group.fault().is_some() && group.obstacle(finished).is_some() || left_first {
            return;
        }
        if self.has_left(peer) && group.left(to).is_none() {
            self.assume_closed(id, to);
        } else if self.is_in_doubt(peer, now) {
            self.set_timer(now + REFUSAL_GRACE, Timer::GiveUpLink { group: id, peer, reason });
        } else if self.has_objected(peer) {
            self.fail_groups(vec![id], Fault::cut(from, to));
        } else {
            self.fail_groups(vec![id], Fault::Unreachable { from, to, reason });
        }
    }

    /// Whether the group of all ranks has yet to form.
    pub(super) fn is_starting(&self) -> bool {
        self.forming_world().is_some()
    }

    /// While the job is starting, a link that has never worked is a matter of settings rather than an outage. The
    /// reason must be shown soon, whatever the silence limit.
    pub(super) fn doubt_start(&mut self, peer: usize, loss: Loss, reason: &str, now: Instant) {
        let wait = if loss == Loss::Refused { REFUSAL_GRACE } else { START_TIME };
        self.set_timer(now + wait, Timer::GiveUpStart { peer, reason: reason.to_owned() });
    }

    pub(super) fn give_up_start(&mut self, peer: usize, reason: String, now: Instant) {
        let Some(id) = self.forming_world().map(|world| world.id) else { return };
        if self.is_in_doubt(peer, now) {
            // A rank whose link to it did work will find out whether it is dead.
            self.set_timer(now + START_TIME, Timer::GiveUpStart { peer, reason });
        } else {
            self.give_up_link(id, peer, reason, now);
        }
    }

    fn forming_world(&self) -> Option<&Arc<Membership>> {
        self.groups.entered().find(|group| group.parent == 0 && group.is_forming())
    }
}
