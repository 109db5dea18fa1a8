//! Looks after the data links to other hosts, from the side: it never reads or writes them, so calls pay nothing.
//!
//! TCP carries a link through an outage by itself, but doubles its pause at each try, so a link may stay idle after the
//! heal for as long as the outage lasted. Linux can cap that pause. A cap also makes it give up sooner, in one of two
//! ways, so each link gets the cap that suits its state:
//!
//! - While it repeats data, it gives up after a time that is worked out from the cap, unless a user timeout replaces
//!   that. So it gets a short cap and a long user timeout.
//! - While it probes a closed window, it gives up after a number of unanswered probes, whatever the user timeout. So
//!   the cap spreads those probes over the silence limit. A user timeout must not be set, because it would also end a
//!   link whose peer merely does not read.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use crate::net::{BackOff, Monitor, Route};
use crate::os::{self, SendState};
use crate::watch::StuckLink;

/// How often the links are checked: at rest, and while a call waits or some link is in trouble.
const SLOW_CHECK: Duration = Duration::from_secs(2);
const QUICK_CHECK: Duration = Duration::from_millis(500);
/// The pause before a dial that had no answer is repeated.
const DIAL_PAUSE: Duration = Duration::from_millis(250);
/// A link is stuck once this many tries in a row have had no answer. Fewer are lost on any lossy network.
const UNANSWERED_TRIES: u8 = 3;
/// How much longer than the silence limit the probes of a closed window must last, so that the watch speaks first.
const PROBING_MARGIN: Duration = Duration::from_secs(10);
/// Probes that are not counted on: one may be under way, and the first few come sooner than the cap.
const SPARE_PROBES: u32 = 2;

pub struct DataLinks {
    silence_limit: Duration,
    /// After how many unanswered probes the kernel gives up.
    most_probes: u32,
    links: BTreeMap<Route, Link>,
    failing_dials: BTreeMap<Route, FailingDial>,
    next_check: Option<Instant>,
}

struct Link {
    monitor: Monitor,
    back_off: BackOff,
    acknowledged_bytes: u64,
    /// Set while tries have had no answer.
    stall: Option<Stall>,
}

/// Tries in a row that have had no answer, with the times of the checks that found them.
struct Stall {
    since: Instant,
    /// The later of `since` and the last time that the watch made a new link to the peer.
    last_contact: Instant,
    /// The kernel's count of unanswered tries at the last check. It wraps round.
    count: u8,
    /// When `count` last changed.
    latest_try: Instant,
    /// The latest try that has had time to be answered, once there have been enough to call the link stuck.
    failed_try: Option<Instant>,
}

struct FailingDial {
    since: Instant,
    failed_try: Instant,
    /// When to dial again, unless a dial is under way.
    due: Option<Instant>,
}

impl DataLinks {
    pub fn new(silence_limit: Duration) -> Self {
        let (links, failing_dials) = Default::default();
        Self { silence_limit, most_probes: os::tcp_retries().unwrap_or(15), links, failing_dials, next_check: None }
    }

    /// Notes that `route` is up. With a `monitor`, it is looked after until its connection is dropped.
    pub fn add(&mut self, route: Route, monitor: Option<Monitor>, now: Instant) {
        self.failing_dials.remove(&route);
        if let Some(monitor) = monitor {
            self.links.insert(route, Link { monitor, back_off: BackOff::Default, acknowledged_bytes: 0, stall: None });
            self.next_check.get_or_insert(now + SLOW_CHECK);
        }
    }

    /// Notes that a dial had no answer. It counts as a stuck link until it is answered or given up.
    pub fn dial_again(&mut self, route: Route, now: Instant) {
        let since = self.failing_dials.get(&route).map_or(now, |dial| dial.since);
        self.failing_dials.insert(route, FailingDial { since, failed_try: now, due: Some(now + DIAL_PAUSE) });
        self.check_soon(now);
    }

    pub fn forget_dial(&mut self, route: Route) {
        self.failing_dials.remove(&route);
    }

    /// Notes that the host of `peer` has just been reached. Another outage gets the whole silence limit, even if no try
    /// on a link falls between the two.
    pub fn note_contact(&mut self, peer: usize, now: Instant) {
        let links = self.links.iter_mut().filter(|(route, _)| route.peer == peer);
        links.filter_map(|(_, link)| link.stall.as_mut()).for_each(|stall| stall.last_contact = now);
    }

    pub fn forget_group(&mut self, group: u128) {
        self.failing_dials.retain(|route, _| route.group != group);
    }

    /// The routes that must now be dialled again.
    pub fn due_dials(&mut self, now: Instant) -> Vec<Route> {
        let dials = self.failing_dials.iter_mut();
        dials.filter_map(|(&route, dial)| dial.due.take_if(|due| *due <= now).map(|_| route)).collect()
    }

    pub fn check_soon(&mut self, now: Instant) {
        if !self.links.is_empty() || !self.failing_dials.is_empty() {
            self.next_check = self.next_check.into_iter().chain([now + QUICK_CHECK]).min();
        }
    }

    /// When [`due_dials`](Self::due_dials) or [`check`](Self::check) next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.failing_dials.values().filter_map(|dial| dial.due).chain(self.next_check).min()
    }

    /// If a check is due, adjusts each link's back-off, and returns the links that are stuck.
    pub fn check(&mut self, now: Instant) -> Option<Vec<StuckLink>> {
        self.next_check.take_if(|due| *due <= now)?;
        let (silence_limit, most_probes) = (self.silence_limit, self.most_probes);
        self.links.retain(|_, link| {
            let Ok(state) = link.monitor.send_state() else { return false };
            link.note(&state, now);
            link.adjust(&state, silence_limit, most_probes, now);
            true
        });

        let is_troubled = self.links.values().any(|link| link.stall.is_some());
        self.next_check = (!self.links.is_empty()).then_some(now + SLOW_CHECK);
        if is_troubled || !self.failing_dials.is_empty() {
            self.check_soon(now);
        }
        let stalls = self.links.iter().filter_map(|(route, link)| Some((route, link.stall.as_ref()?)));
        let links = stalls.filter_map(|(route, stall)| Some((route, stall.since, stall.failed_try?)));
        let dials = self.failing_dials.iter().map(|(route, dial)| (route, dial.since, dial.failed_try));
        let stuck = |(&Route { group, peer, .. }, since, last_try)| StuckLink { group, peer, since, last_try };
        Some(links.chain(dials).map(stuck).collect())
    }
}

impl Link {
    fn note(&mut self, state: &SendState, now: Instant) {
        let count = state.unanswered_tries;
        let has_moved =
            mem::replace(&mut self.acknowledged_bytes, state.acknowledged_bytes) != state.acknowledged_bytes;
        // While data is in flight, a count of zero may only have wrapped round.
        if has_moved || count == 0 && !(state.has_data_in_flight && state.is_window_open) {
            self.stall = None;
        }
        match &mut self.stall {
            None if count > 0 => {
                self.stall = Some(Stall { since: now, last_contact: now, count, latest_try: now, failed_try: None })
            }
            None => {}
            Some(stall) => {
                if stall.count >= UNANSWERED_TRIES {
                    stall.failed_try = Some(stall.latest_try);
                }
                if mem::replace(&mut stall.count, count) != count {
                    stall.latest_try = now;
                }
            }
        }
    }

    fn adjust(&mut self, state: &SendState, silence_limit: Duration, most_probes: u32, now: Instant) {
        let unanswered_for = self.stall.as_ref().map(|stall| now.saturating_duration_since(stall.last_contact));
        let back_off = suitable_back_off(state, unanswered_for, silence_limit, most_probes);
        // A kernel that has no cap refuses this, which costs only time after a heal.
        if mem::replace(&mut self.back_off, back_off) != back_off {
            let _ = self.monitor.set_back_off(back_off);
        }
        // With no route to the peer, as when this host's cable is out, data stays unsent and the kernel probes too.
        if unanswered_for.is_some() && state.is_window_open && !state.has_data_in_flight {
            let _ = self.monitor.push();
        }
    }
}

/// The back-off for a link in `state`, whose tries have been `unanswered_for` some time or else are answered.
fn suitable_back_off(
    state: &SendState,
    unanswered_for: Option<Duration>,
    silence_limit: Duration,
    most_probes: u32,
) -> BackOff {
    match (state.has_data_in_flight, state.has_unsent_data) {
        (true, _) if unanswered_for.is_some() && state.is_window_open => BackOff::Shortest,
        (false, true) => {
            let time_left =
                silence_limit.saturating_add(PROBING_MARGIN).saturating_sub(unanswered_for.unwrap_or_default());
            let probes_left = most_probes.saturating_sub(u32::from(state.unanswered_tries) + SPARE_PROBES);
            BackOff::AtMost(time_left / probes_left.max(1))
        }
        _ => BackOff::Default,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_secs(60);
    const IDLE: SendState = SendState {
        acknowledged_bytes: 0,
        unanswered_tries: 0,
        has_data_in_flight: false,
        has_unsent_data: false,
        is_window_open: true,
    };

    #[test]
    fn only_data_that_goes_unanswered_is_repeated_quickly() {
        let (sending, a_while) = (SendState { has_data_in_flight: true, ..IDLE }, Some(Duration::from_secs(1)));
        assert_eq!(suitable_back_off(&IDLE, None, LIMIT, 15), BackOff::Default);
        assert_eq!(suitable_back_off(&sending, None, LIMIT, 15), BackOff::Default);
        assert_eq!(suitable_back_off(&sending, a_while, LIMIT, 15), BackOff::Shortest);
        // Its user timeout would end the link to a peer that only does not read.
        let unread = SendState { is_window_open: false, ..sending };
        assert_eq!(suitable_back_off(&unread, a_while, LIMIT, 15), BackOff::Default);
    }

    #[test]
    fn the_probes_of_a_closed_window_come_often_and_still_outlast_the_limit() {
        let mut elapsed = Duration::ZERO;
        for unanswered_tries in 0..15 - SPARE_PROBES as u8 {
            let state = SendState { unanswered_tries, has_unsent_data: true, is_window_open: false, ..IDLE };
            let BackOff::AtMost(pause) = suitable_back_off(&state, Some(elapsed), LIMIT, 15) else { panic!("no cap") };
            assert!(pause < LIMIT / 10, "{pause:?}");
            elapsed += pause;
        }
        assert!(elapsed > LIMIT, "{elapsed:?}");
    }
}
