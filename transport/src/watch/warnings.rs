//! What the user is told while a job waits for its network.
//!
//! All ranks see the same suspicions, so each can tell whether it is the one to speak: the lowest rank on a host that
//! is not suspected.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::events::{Action, Warning};
use super::message::{Stage, Subject, Suspicion};
use super::state::{Timer, Watch};
use super::times::OBJECTION_TIME;

/// How often the warnings are reviewed while any suspicion is open.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);

impl Watch {
    pub(super) fn review_warnings(&mut self, now: Instant) {
        if self.suspicions.is_any_open() {
            self.set_timer(now + REVIEW_INTERVAL, Timer::ReviewWarnings);
        }
        let silent_hosts: BTreeSet<_> =
            self.suspicions.suspects(Duration::ZERO, now).map(|rank| self.hosts[rank]).collect();
        let is_isolated = !silent_hosts.is_empty() && self.reached_hosts().len() == 1;

        let open = [Stage::Silent, Stage::Alive].map(|stage| self.suspicions.in_stage(stage, Duration::ZERO, now));
        let open = open.into_iter().flatten().map(|entry| self.warning_of(entry));
        let lasting: BTreeSet<_> = open.chain(is_isolated.then_some(Warning::Isolated)).collect();
        for warning in self.warnings.difference(&lasting).copied().collect::<Vec<_>>() {
            self.warnings.remove(&warning);
            if self.has_healed(warning) {
                self.actions.push_back(Action::Withdraw(warning));
            }
        }

        let confirmed = self.suspicions.in_stage(Stage::Silent, OBJECTION_TIME, now).chain(self.suspicions.cuts(now));
        let mut due: BTreeSet<_> = confirmed.map(|entry| self.warning_of(entry)).collect();
        // A host that still hears, but is not heard, objects to suspicions as if it were only cut.
        let is_silent = |host| silent_hosts.contains(&host) || is_isolated;
        due.retain(|warning| !matches!(warning, Warning::Cut(hosts) if hosts.iter().copied().any(is_silent)));
        if due.is_empty() || self.outages.is_unsettled(now) {
            return;
        }
        let speaker =
            if is_isolated && self.present_ranks().map(|rank| self.hosts[rank]).collect::<BTreeSet<_>>().len() > 2 {
                // The other hosts will name this one, unless they are all cut off too. Then one rank of the job must speak.
                due = BTreeSet::from([Warning::Isolated]);
                self.present_ranks().next()
            } else {
                let is_heard = |host| host == self.hosts[self.rank] || !silent_hosts.contains(&host);
                self.present_ranks().find(|&rank| is_heard(self.hosts[rank]))
            };
        for warning in due {
            if speaker == Some(self.rank) && self.warnings.insert(warning) {
                self.actions.push_back(Action::Warn(warning));
            }
        }
    }

    fn warning_of(&self, Suspicion { rank, witness, subject, stage, .. }: Suspicion) -> Warning {
        let (one, other) = (self.hosts[rank], self.hosts[witness]);
        match (subject, stage) {
            (Subject::DataLink, _) => Warning::BlackHole([one.min(other), one.max(other)]),
            (Subject::Host, Stage::Silent) => Warning::Silent(one),
            (Subject::Host, _) => Warning::Cut([one.min(other), one.max(other)]),
        }
    }

    /// Whether trouble that is no longer in the table has healed, rather than ended in a departure or an error.
    fn has_healed(&self, warning: Warning) -> bool {
        let is_present = |host| self.present_ranks().any(|rank| self.hosts[rank] == host);
        match warning {
            Warning::Silent(host) => is_present(host),
            Warning::Isolated => self.reached_hosts().len() > 1,
            Warning::Cut(hosts) => hosts.into_iter().all(is_present),
            Warning::BlackHole(hosts) => {
                hosts.into_iter().all(is_present) && self.groups.entered().all(|group| group.fault().is_none())
            }
        }
    }

    fn present_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|&rank| !self.has_departed(rank) && !self.links.has_vanished(rank))
    }
}
